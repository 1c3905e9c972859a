# Sourced by the scripts beside it, from the root of the checkout.

# install_project PYTHON EXTRAS. Bytecode is left out, since most modules are never imported.
install_project() {
    case "$2" in
    test | bench)
        # uv resolves these 150 packages in a fifth of pip's time. It does not read pip's settings, which may name a
        # mirror or a small build of PyTorch, so pip fetches that, and does the rest if uv cannot.
        "$1" -m pip install --quiet --no-compile uv "$(grep -o -m 1 'torch==[0-9.]*' pyproject.toml)"
        "$1" -m uv pip install --quiet --no-cache --python "$1" --editable ".[$2]" && return
        ;;
    test-core)
        [ -x .venv/bin/uv ] && .venv/bin/uv pip install --quiet --no-cache --python "$1" --editable ".[$2]" && return
        ;;
    esac
    "$1" -m pip install --quiet --no-compile --editable ".[$2]"
}

# use_environment FOLDER EXTRAS: install the project there, unless that is up to date, and put it on the PATH.
use_environment() {
    stamp="$1/installed-$2"
    if ! cmp -s pyproject.toml "$stamp"; then
        python="${PYTHON:-python3}"
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            { echo "Python 3.11 or later is needed. Name one with PYTHON=..." >&2; exit 1; }
        echo "Setting up $1 with [$2]" >&2
        [ -x "$1/bin/pip" ] || "$python" -m venv "$1"
        install_project "$1/bin/python" "$2" >&2
        cp pyproject.toml "$stamp"
    fi
    PATH="$PWD/$1/bin:$PATH"
    # The first import writes what is needed, and hundreds of later processes read it.
    unset PYTHONDONTWRITEBYTECODE
}

# find_python VERSION prints a Python of that version: the PATH's, or else one that micromamba or uv installs.
find_python() {
    home="$PWD/.venv-python$1"
    if "python$1" -c '' 2>/dev/null; then
        echo "python$1"
    elif command -v micromamba >/dev/null; then
        [ -x "$home/bin/python" ] || micromamba create --yes --quiet --prefix "$home" -c conda-forge "python=$1" >&2
        echo "$home/bin/python"
    else
        .venv/bin/uv python install --quiet --no-bin "$1" >&2
        .venv/bin/uv python find --managed-python "$1"
    fi
}

# Prints the extra that suits the NVIDIA driver and card, or nothing if there is no driver.
cuda_extra() {
    report=$(nvidia-smi 2>/dev/null) || return 0
    cuda=$(echo "$report" | sed -n 's/.*CUDA[A-Za-z ]*Version: *\([0-9]*\).*/\1/p' | head -n 1)
    oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -cd '0-9\n' | sort -n | head -n 1)
    # CUDA 13 has dropped the cards before compute capability 7.5.
    if [ "${cuda:-12}" -ge 13 ] && [ "${oldest:-75}" -ge 75 ]; then echo cuda13; else echo cuda12; fi
}

# Prints the Python whose packages the GPU targets use: $PYTHON, or else the checkout's, or else the system's.
installed_python() {
    if [ -n "${PYTHON:-}" ]; then echo "$PYTHON"; elif [ -x .venv/bin/python ]; then echo .venv/bin/python; else echo python3; fi
}
