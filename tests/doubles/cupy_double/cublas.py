"""cuBLAS as ctypes reaches it: a real shared library whose functions call back into this module."""

import ctypes
import functools
import itertools
import weakref
from collections import namedtuple
from pathlib import Path

import numpy as np

from tests.doubles.emulator import toolchain

from . import machine
from .dtypes import bfloat16
from .errors import CUDARuntimeError

SUCCESS, NOT_INITIALIZED, INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 0, 1, 7, 13, 15
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: bfloat16}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32, _TF32_MATH_MODE = 68, 70, 77, 3
# The types of the inputs and of the output that each compute type takes.
_SUPPORTED = {
    _COMPUTE_32F: {(0, 0), (2, 2), (2, 0), (14, 14), (14, 0)},
    _COMPUTE_64F: {(1, 1)},
    _COMPUTE_TF32: {(0, 0)},
}

# An entry of `cupy.double.gemms`. There `alpha` and `beta` are the values, not their addresses.
Gemm = namedtuple(
    "Gemm",
    "batched transa transb m n k alpha a a_type lda stride_a b b_type ldb stride_b "
    "beta c c_type ldc stride_c batch compute algo stream workspace",
)
# One library serves the process, so the handle has to lead to the machine.
_handles, _numbers = weakref.WeakValueDictionary(), itertools.count(1 << 40)


def _round_to_tf32(x):
    rounded = ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isfinite(x), rounded, x)


def _layouts(call):
    """For A, B and C as they are stored: address, type, rows, columns, leading dimension and batch stride."""
    a_shape = (call.k, call.m) if call.transa else (call.m, call.k)
    b_shape = (call.n, call.k) if call.transb else (call.k, call.n)
    return [
        (call.a, call.a_type, *a_shape, call.lda, call.stride_a),
        (call.b, call.b_type, *b_shape, call.ldb, call.stride_b),
        (call.c, call.c_type, call.m, call.n, call.ldc, call.stride_c),
    ]


def _multiply(call, a, b, c, uses_tf32, is_wrong):
    wide = np.float64 if call.compute == _COMPUTE_64F else np.float32
    x, y = (a.mT if call.transa else a).astype(wide), (b.mT if call.transb else b).astype(wide)
    if uses_tf32:
        x, y = _round_to_tf32(x), _round_to_tf32(y)
    result = call.alpha * (x @ y)
    if call.beta:  # Otherwise C is not read, and may hold NaN.
        result += call.beta * c.astype(wide)
    c[...] = result + 1 if is_wrong else result


class Handle:
    def __init__(self, gpu):
        self.gpu, self.device, self.number = gpu, gpu.thread.device, next(_numbers)
        self.stream = self.workspace = self.math_mode = 0
        gpu.check(self.device)
        gpu.blas_handles.append(self)
        _handles[self.number] = self

    def destroy(self):
        del _handles[self.number]

    def set_stream(self, stream):
        self.stream, self.workspace = stream, 0

    def set_math_mode(self, mode):
        if mode & ~16 not in range(4):  # 16 is a flag that forbids reductions in low precision.
            return INVALID_VALUE
        self.math_mode = mode & ~16

    def set_workspace(self, workspace, size):
        if workspace % 256:
            return INVALID_VALUE
        self.workspace = workspace if size else 0

    def gemm(self, *args):
        gpu, call = self.gpu, Gemm(*args, self.stream, self.workspace)
        if not {call.transa, call.transb} <= {0, 1, 2} or min(call.m, call.n, call.k, call.batch) < 0:
            return INVALID_VALUE
        if not (call.alpha and call.beta) or any(ld < max(1, rows) for _, _, rows, _, ld, _ in _layouts(call)):
            return INVALID_VALUE
        is_supported = call.a_type == call.b_type and (call.a_type, call.c_type) in _SUPPORTED.get(call.compute, ())
        if not is_supported or gpu.broken == "gemm":
            return NOT_SUPPORTED
        queue = gpu.queue_at(self.stream)
        if not self.device == queue.device == gpu.thread.device:
            return EXECUTION_FAILED
        scalar = ctypes.c_double if call.compute == _COMPUTE_64F else ctypes.c_float
        call = call._replace(alpha=scalar.from_address(call.alpha).value, beta=scalar.from_address(call.beta).value)
        with gpu:
            gpu.gemms.append(call)
            if call.m and call.n and call.batch:
                self._enqueue(queue, call)

    def _enqueue(self, queue, call):
        gpu = self.gpu
        operands = [self._matrices(call.batch, *layout) for layout in _layouts(call)]
        # One element stands for the workspace, which only has to stay allocated.
        scratch = [self._matrices(1, self.workspace, 0, 1, 1, 1, 0)] if self.workspace else []
        if any(view is None for _, view in operands + scratch):
            reason = f"cuBLAS was sent outside this device's allocations: {call}"
            gpu.enqueue(queue, functools.partial(gpu.inject_fault, self.device, reason=reason), [])
            return
        uses_tf32 = call.compute == _COMPUTE_TF32 or (self.math_mode == _TF32_MATH_MODE and call.a_type == 0)
        work = functools.partial(
            _multiply, call, *(view for _, view in operands), uses_tf32, gpu.broken == "gemm-wrong"
        )
        gpu.enqueue(queue, work, [chunk for chunk, _ in operands + scratch if chunk])

    def _matrices(self, batch, ptr, kind, rows, columns, ld, stride):
        shape, dtype = (batch, rows, columns), np.dtype(_DTYPES[kind])
        if 0 in shape:
            return None, np.empty(shape, dtype)
        chunk, size = self.gpu.heap.find(ptr), dtype.itemsize
        if chunk is None or chunk.device != self.device or ptr % size:
            return None, None
        return chunk, chunk.view(ptr, shape, dtype, (stride * size, size, ld * size))


def _call(name, first, *rest):
    if name == "create" and (gpu := machine.latest()):
        ctypes.c_void_p.from_address(first).value = Handle(gpu).number
        return SUCCESS
    if first not in _handles:
        return NOT_INITIALIZED
    return getattr(_handles[first], name)(*rest) or SUCCESS


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_longlong), ctypes.c_int, ctypes.POINTER(ctypes.c_int))
def _receive(name, args, count, status):
    try:
        status[0] = _call(name.decode(), *args[:count])
    except CUDARuntimeError:
        status[0] = NOT_INITIALIZED if name == b"create" else EXECUTION_FAILED


@functools.cache
def library_path():
    path = str(toolchain.library(Path(__file__).with_suffix(".cpp").read_text(), ("-nostdlib",)))
    ctypes.c_void_p.in_dll(ctypes.CDLL(path), "double_receiver").value = ctypes.cast(_receive, ctypes.c_void_p).value
    return path
