"""`cuda.pathfinder`, which leads to the emulator's headers and the double's cuBLAS."""

from pathlib import Path
from types import SimpleNamespace

from tests.doubles import emulator

from . import cublas
from .errors import DynamicLibNotFoundError


def find_nvidia_header_directory(libname):
    return str(Path(emulator.__file__).with_name("native")) if libname == "cudart" else None


def bind(gpu):
    def load_nvidia_dynamic_lib(libname):
        if libname == "nccl" and gpu.thread.device not in gpu.nccl.missing:
            return SimpleNamespace(abs_path="libnccl.so.2")
        if libname != "cublas" or gpu.broken == "cublas":
            raise DynamicLibNotFoundError(f'Failure finding "lib{libname}.so.13": No such file')
        gpu.become_latest()
        return SimpleNamespace(abs_path=cublas.library_path())

    return {f.__name__: f for f in (DynamicLibNotFoundError, find_nvidia_header_directory, load_nvidia_dynamic_lib)}
