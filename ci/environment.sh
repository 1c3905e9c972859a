# Sourced by the scripts beside it, from the root of the checkout.

# use_environment FOLDER EXTRAS: install the project there, unless that is up to date, and put it on the PATH.
use_environment() {
    stamp="$1/installed-$2"
    if ! cmp -s pyproject.toml "$stamp"; then
        python="${PYTHON:-python3}"
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            { echo "Python 3.11 or later is needed. Name one with PYTHON=..." >&2; exit 1; }
        echo "Setting up $1 with [$2]" >&2
        [ -x "$1/bin/pip" ] || "$python" -m venv "$1"
        # Most of the time would go into bytecode for modules that are never imported.
        "$1/bin/python" -m pip install --quiet --no-compile --editable ".[$2]" >&2
        cp pyproject.toml "$stamp"
    fi
    PATH="$PWD/$1/bin:$PATH"
    # The first import writes what is needed, and hundreds of later processes read it.
    unset PYTHONDONTWRITEBYTECODE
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
