"""Finding the C compiler, and turning sources into callable addresses."""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._compiler import disk_cache
from tensorrt_lite._compiler.loops.writer import read_source
from tensorrt_lite._runtime import timeline
from tensorrt_lite._runtime.forking import no_fork
from tensorrt_lite.errors import ConfigError

THREADS_VARIABLE = "TENSORRT_LITE_THREADS"
MAX_THREADS = 1024
BUILD_SECONDS = 600
_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-pipe", "-w"),
    # Integers wrap, and floats keep NaN, infinity and signed zero. Only errno and the trap flags are given up.
    *("-fwrapv", "-fno-math-errno", "-fno-trapping-math"),
    # GCC would merge these into sincos, which it cannot vectorise.
    *(f"-fno-builtin-{name}" for name in ("sin", "cos", "sinf", "cosf")),
)
# At -O2, GCC vectorises only loops that need no scalar remainder. The rest keeps independent chains interleaved.
_GCC_FLAGS = ("-fvect-cost-model=dynamic", "-fno-tree-ter", "-fschedule-insns", "-fsched-pressure")
# A call that has sunk into a branch of `where` cannot be vectorised.
_GCC_FUSED_FLAGS = ("-fno-tree-sink",)
# These cast scratch memory to structs, and GCC 12 would take some reads and writes of one field for unrelated.
_STANDALONE_FLAGS = ("-ffp-contract=fast", "-fno-strict-aliasing", "-pthread")
# Reading the C library and the start files is a fifth of a small build. A fused kernel needs only libm.
_BARE_LINK_FLAGS = ("-nostdlib", "-fno-use-linker-plugin")
# Starting the compiler takes as long as compiling this many characters of kernels.
_WORTH_A_BUILD = 4000

_lock = new_lock()
_addresses: dict[str, int] = {}


class BuildError(Exception):
    """There is no compiler, or it failed."""


def prelude() -> str:
    return read_source("loops/types.h", "cpu/cpu.h", "loops/helpers.h")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    if chosen := os.environ.get(THREADS_VARIABLE, "").strip():
        if not chosen.isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
            raise ConfigError(f"{THREADS_VARIABLE} must be an integer from 1 to {MAX_THREADS}, got {chosen!r}.")
        return int(chosen)
    shared = os.environ.get("OMP_NUM_THREADS", "").strip()
    return min(cores(), int(shared) if shared.isdecimal() and int(shared) else MAX_THREADS)


def find_compiler() -> list[str]:
    """The command that `CC` gives, or else the first of cc, gcc and clang on the PATH."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BuildError(f"CC cannot be read as a command ({error})") from None
    for name, *arguments in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return [path, *arguments]
    raise BuildError(f"CC names {chosen[0]!r}, which was not found" if chosen else "no C compiler is on the PATH")


@functools.cache
def _processor() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            first = file.read(1 << 14).split("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return "\n".join(line for line in first if line.startswith(("model", "flags", "Features", "CPU part", "isa")))


def _is_clang(compiler: list[str]) -> bool:
    return "clang" in os.path.basename(os.path.realpath(compiler[0])) or platform.system() == "Darwin"


def _command(compiler: list[str]) -> list[str]:
    tuning = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    costs = () if _is_clang(compiler) else _GCC_FLAGS
    has_target = any(argument.startswith(("-march=", "-mcpu=")) for argument in compiler)
    return [*compiler, *_FLAGS, *costs, *([] if has_target else [tuning])]


def _fused_flags(compiler: list[str]) -> list[str]:
    if _is_clang(compiler):
        return ["-ffp-contract=off"]
    # The user's own flags, such as a sanitizer's, may need libraries.
    is_plain = len(compiler) == 1 and platform.libc_ver()[0] == "glibc"
    return ["-ffp-contract=off", *_GCC_FUSED_FLAGS, *(_BARE_LINK_FLAGS if is_plain else ())]


def load(fused: Sequence[str], standalone: Sequence[str]) -> dict[str, int]:
    """The address of each source's `RT_KERNEL`.

    Fused kernels share a few builds, and round each product as NumPy does. A standalone source is built
    alone, and may fuse a multiplication with an addition.
    """
    compiler = find_compiler()
    command, fused_flags = _command(compiler), _fused_flags(compiler)
    status = os.stat(command[0])
    flags = command, fused_flags, _STANDALONE_FLAGS
    setting = repr((flags, status.st_size, status.st_mtime_ns, _processor(), platform.libc_ver(), prelude()))
    stamp = disk_cache.digest(setting.encode())
    keys = {source: disk_cache.digest((stamp + source).encode()) for source in (*standalone, *fused)}
    with _lock:
        for key, path in disk_cache.find([key for key in keys.values() if key not in _addresses]).items():
            with contextlib.suppress(OSError, AttributeError):
                _open(path, [key])
        alone = [{keys[source]: source} for source in dict.fromkeys(standalone) if keys[source] not in _addresses]
        shared = sorted({source for source in fused if keys[source] not in _addresses}, key=len, reverse=True)
        count = min(cores(), len(shared), 1 + sum(map(len, shared)) // _WORTH_A_BUILD)
        builds = [([*command, *_STANDALONE_FLAGS], batch) for batch in alone]
        builds += [([*command, *fused_flags], {keys[s]: s for s in shared[i::count]}) for i in range(count)]
        if builds:
            with timeline.span("compile", "C compiler", kernels=len(alone) + len(shared)):
                _build_all(builds)
        return {source: _addresses[key] for source, key in keys.items()}


def _open(path: str, keys: Sequence[str]) -> None:
    library = ctypes.CDLL(path)
    for key in keys:
        _addresses[key] = ctypes.cast(library[f"rt_{key}"], ctypes.c_void_p).value or 0


def _build_all(builds: list[tuple[list[str], dict[str, str]]]) -> None:
    import subprocess
    import tempfile
    from subprocess import DEVNULL, PIPE, STDOUT

    # The cache comes first, since many systems forbid running code from the temporary folder.
    home = disk_cache.folder()
    running: list[subprocess.Popen[bytes]] = []
    try:
        with tempfile.TemporaryDirectory(dir=home if home and os.access(home, os.W_OK) else None) as folder:
            paths = [os.path.join(folder, next(iter(batch))) for _, batch in builds]
            for path, (command, batch) in zip(paths, builds, strict=True):
                kernels = [f"#undef RT_KERNEL\n#define RT_KERNEL rt_{key}\n{text}" for key, text in batch.items()]
                Path(f"{path}.c").write_text("".join([prelude(), *kernels]), "utf-8")
                arguments = [*command, f"{path}.c", "-o", f"{path}.so", "-lm"]
                # A child that was forked meanwhile would hold the pipes open.
                with no_fork:
                    running.append(subprocess.Popen(arguments, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT))
            for path, (command, batch), process in zip(paths, builds, running, strict=True):
                log = process.communicate(timeout=BUILD_SECONDS)[0].decode(errors="replace")
                if process.returncode:
                    raise BuildError(f"{command[0]} failed with status {process.returncode}: {log[:600].strip()}")
                _open(f"{path}.so", list(batch))
                disk_cache.store(batch, Path(f"{path}.so").read_bytes())
    except (OSError, AttributeError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"kernels could not be built or loaded ({error})") from None
    finally:
        for process in running:
            with process:
                process.kill()
