"""Turning CUDA sources into loaded kernels. CuPy's RawKernel is of no use here: it flushes subnormals to zero."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from tensorrt_lite._compiler import disk_cache
from tensorrt_lite._compiler.cpu.toolchain import BuildError, cores
from tensorrt_lite._compiler.cuda.kernels import NAME
from tensorrt_lite._runtime import timeline
from tensorrt_lite._runtime.gpu.backend import CuPyBackend

# Each product is rounded before it is added, as in eager code.
_OPTIONS = ("--std=c++17", "--fmad=false", "-default-device", "-w")


def _nvrtc() -> Any:
    return importlib.import_module("cupy_backends.cuda.libs.nvrtc")


def options_for(source: str, architecture: str) -> list[str]:
    options = [f"-arch={architecture}", *_OPTIONS]
    if source.startswith("#include"):
        options.append(f"-I{importlib.import_module('cuda.pathfinder').find_nvidia_header_directory('cudart')}")
    return options


def compile_source(source: str, architecture: str, extra: Sequence[str] = ()) -> tuple[bytes, str]:
    """The machine code of one source, and the compiler's log."""
    nvrtc, options = _nvrtc(), [*options_for(source, architecture), *extra]
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        # CuPy drops the last byte, which is zero.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise BuildError(f"NVRTC failed ({error}): {nvrtc.getProgramLog(program)[:600].strip()}") from None
    finally:
        nvrtc.destroyProgram(program)


def load(sources: Sequence[str], backend: CuPyBackend) -> dict[str, Any]:
    """Each source's kernel, to be called as `kernel(grid, block, args)` on the backend's device."""
    keys = {source: _key(source, backend.architecture, _nvrtc()) for source in sources}
    missing = {key: source for source, key in keys.items() if key not in backend.kernels}
    if missing:
        _load_missing(missing, backend)
    return {source: backend.kernels[key] for source, key in keys.items()}


@functools.lru_cache(256)
def _key(source: str, architecture: str, nvrtc: Any) -> str:
    return disk_cache.digest((repr((nvrtc.getVersion(), architecture, _OPTIONS)) + source).encode())


def _load_missing(missing: dict[str, str], backend: CuPyBackend) -> None:
    from concurrent.futures import ThreadPoolExecutor

    binaries = disk_cache.read(missing)

    def build(key: str) -> None:
        with timeline.span("compile", "NVRTC"):
            binaries[key] = compile_source(missing[key], backend.architecture)[0]
        disk_cache.store([key], binaries[key])

    def open_binary(binary: bytes) -> Any:
        module = backend.xp.cuda.Module()
        module.load(binary)
        return module.get_function(NAME)

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(build, [key for key in missing if key not in binaries]))
    for key, binary in binaries.items():
        backend.kernels[key] = backend.run(open_binary, binary)
