"""A stand-in `libcublas.so.13`, which both CuPy's own wrapper and a ctypes binding load."""

import ctypes
import dataclasses
import functools
import importlib.util
import re
import traceback
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

from tests.doubles.dry_cupy import gemm, scratch

_SONAME = "libcublas.so.13"
_NOT_INITIALIZED, _INVALID_VALUE, _EXECUTION_FAILED, _NOT_SUPPORTED = 1, 7, 13, 15
_C_TYPES = {c_int: "int", c_longlong: "long long", c_size_t: "unsigned long", c_void_p: "void *"}

_SIZES = [c_void_p, *[c_int] * 5]  # The handle, both transposes, m, n and k.
_MATRIX = [c_void_p, c_int, c_int]  # The address, the type and the leading dimension.
_STRIDED = [*_MATRIX, c_longlong]
_POINTERS = [c_void_p, c_int]
_POINTER_BATCH = [*_SIZES, c_void_p, *_POINTERS, *_POINTERS, c_void_p, *_POINTERS, c_int]
_SIGNATURES = {
    "cublasCreate_v2": [c_void_p],
    "cublasDestroy_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasGetMathMode": [c_void_p, c_void_p],
    "cublasGemmEx": [*_SIZES, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_SIZES, c_void_p, *_STRIDED, *_STRIDED, c_void_p, *_STRIDED, c_int, c_int, c_int],
    **{f"cublas{letter}gemmBatched": _POINTER_BATCH for letter in "SDCZ"},
}
_callbacks = []  # C holds only their addresses.


@dataclass
class _Handle:
    device: int
    stream: int = 0
    workspace: int = 0
    math_mode: int = 0


class _Library:
    def __init__(self, streams, memory):
        self._streams = streams
        self._memory = memory
        self._handles = {}
        for letter in "SDCZ":
            name = f"cublas{letter}gemmBatched"
            setattr(self, name, functools.partial(self._pointer_batch, name))

    def call(self, name, *args):
        args = [arg or 0 for arg in args]  # ctypes gives None for a null pointer.
        if name != "cublasCreate_v2" and args[0] not in self._handles:
            return _NOT_INITIALIZED
        try:
            getattr(self, name)(*args)
        except Exception as error:
            traceback.print_exc()  # A status is all that the caller can be told.
            return {ValueError: _INVALID_VALUE, NotImplementedError: _NOT_SUPPORTED}.get(type(error), _EXECUTION_FAILED)
        return 0

    def _set(self, name, handle, args, **changes):
        self._handles[handle] = dataclasses.replace(self._handles[handle], **changes)
        self._streams.log.add("blas_call", name=name, handle=handle, args=args)

    def cublasCreate_v2(self, result):
        self._streams.require_relaxed()
        handle = c_void_p.from_address(result).value = self._streams.register(None)
        self._handles[handle] = _Handle(self._streams.current.device)
        self._set("cublasCreate_v2", handle, [])

    def cublasDestroy_v2(self, handle):
        self._set("cublasDestroy_v2", handle, [])
        del self._handles[handle]

    def cublasSetStream_v2(self, handle, stream):
        # As in cuBLAS, this forgets the workspace.
        self._set("cublasSetStream_v2", handle, [stream], stream=stream, workspace=0)

    def cublasSetWorkspace_v2(self, handle, address, size):
        if address % 256 or (size and self._memory.device_of(address, size) != self._handles[handle].device):
            raise ValueError("the workspace is not aligned memory of the handle's device")
        self._set("cublasSetWorkspace_v2", handle, [address, size], workspace=size)

    def cublasSetMathMode(self, handle, mode):
        self._set("cublasSetMathMode", handle, [mode], math_mode=mode)

    def cublasGetMathMode(self, handle, result):
        c_int.from_address(result).value = self._handles[handle].math_mode

    def cublasGemmEx(self, *args):
        sizes, alpha, a, b, beta, c, rest = args[:6], args[6], args[7:10], args[10:13], args[13], args[14:17], args[17:]
        self._product("cublasGemmEx", *sizes, alpha, (*a, 0), (*b, 0), beta, (*c, 0), 1, *rest)

    def cublasGemmStridedBatchedEx(self, *args):
        sizes, alpha, a, b, beta, c, rest = args[:6], args[6], args[7:11], args[11:15], args[15], args[16:20], args[20:]
        self._product("cublasGemmStridedBatchedEx", *sizes, alpha, a, b, beta, c, *rest)

    def _product(self, name, handle, transa, transb, m, n, k, alpha, a, b, beta, c, batch, compute_type, algorithm):
        matrices = [
            gemm.Matrices(*a, batch, m, k, transa),
            gemm.Matrices(*b, batch, k, n, transb),
            gemm.Matrices(*c, batch, m, n, 0),
        ]
        work = gemm.prepare(self._memory, self._handles[handle].device, alpha, beta, *matrices, compute_type)
        types = [matrix.type for matrix in matrices]
        self._submit(name, handle, transa, transb, m, n, k, batch, types, compute_type, work)

    def _pointer_batch(self, name, *args):
        # CuPy fills the arrays of pointers with kernels of its own, so there is nothing to compute from.
        self._submit(name, *args[:6], args[-1], None, None, lambda: None)

    def _submit(self, name, handle, transa, transb, m, n, k, batch, types, compute_type, work):
        state, streams = self._handles[handle], self._streams
        if not state.device == streams.current.device == streams.stream(state.stream).device:
            raise RuntimeError("the handle, its stream and the current device do not agree")
        shape = {"transa": transa, "transb": transb, "m": m, "n": n, "k": k, "batch": batch}
        precision = {"types": types, "compute_type": compute_type, "math_mode": state.math_mode}
        streams.submit(
            state.stream, "gemm", work, name=name, handle=handle, workspace=state.workspace, **shape, **precision
        )


def _build():
    lines = []
    for name, types in _SIGNATURES.items():
        declared = ", ".join(f"{_C_TYPES[kind]} a{index}" for index, kind in enumerate(types))
        passed = ", ".join(f"a{index}" for index in range(len(types)))
        lines.append(f"int (*stub_{name})({declared}); int {name}({declared}) {{ return stub_{name}({passed}); }}")
    # CuPy's wrapper loads only if every symbol that it links to is there, under the library's version.
    wrapper = Path(importlib.util.find_spec("cupy_backends.cuda.libs.cublas").origin).read_bytes()
    linked = {name.decode() for name in re.findall(rb"\0(cublas[A-Z]\w+)(?=\0)", wrapper)}
    lines += [f"int {name}(void) {{ return {_NOT_SUPPORTED}; }}" for name in sorted(linked - _SIGNATURES.keys())]
    return scratch.build_library("\n".join(lines), f"-Wl,-soname,{_SONAME},--default-symver")


def install(streams, memory):
    from cuda import pathfinder

    path, stubs = _build(), _Library(streams, memory)
    library = ctypes.CDLL(path)
    for name, types in _SIGNATURES.items():
        _callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(functools.partial(stubs.call, name)))
        c_void_p.in_dll(library, f"stub_{name}").value = ctypes.cast(_callbacks[-1], c_void_p).value
    load = pathfinder.load_nvidia_dynamic_lib
    loaded = pathfinder.LoadedDL(path, False, library._handle, "dry CuPy")
    pathfinder.load_nvidia_dynamic_lib = lambda name: loaded if name == "cublas" else load(name)
