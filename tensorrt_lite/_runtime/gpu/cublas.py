"""cuBLAS, called directly.

CuPy's own product is refused inside a capture, copies batched transposes, has no batched halves, and reads
its TF32 switch once for the whole process.
"""

import ctypes
import functools
import importlib
import math
from typing import Any, NamedTuple, final

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._base.shapes import Shape, broadcast
from tensorrt_lite.errors import KernelError

# What NVIDIA recommends for Hopper. Having one keeps cuBLAS from allocating during a capture.
WORKSPACE_BYTES = 32 << 20
MAX_LENGTH = (1 << 31) - 1

# By NumPy's character for the dtype.
DATA_TYPES = {"f": 0, "d": 1, "e": 2, "E": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16

_INT, _LONG, _ADDRESS = ctypes.c_int, ctypes.c_longlong, ctypes.c_void_p
_HEAD, _MATRIX = [_ADDRESS, *[_INT] * 5, _ADDRESS], [_ADDRESS, _INT, _INT]
_PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [_ADDRESS],
    "cublasSetStream_v2": [_ADDRESS, _ADDRESS],
    "cublasSetWorkspace_v2": [_ADDRESS, _ADDRESS, ctypes.c_size_t],
    "cublasSetMathMode": [_ADDRESS, _INT],
    "cublasGemmEx": [*_HEAD, *_MATRIX, *_MATRIX, _ADDRESS, *_MATRIX, _INT, _INT],
    "cublasGemmStridedBatchedEx": [*_HEAD, *[*_MATRIX, _LONG] * 2, _ADDRESS, *_MATRIX, _LONG, _INT, _INT, _INT],
}
_ONE_AND_ZERO: dict[bool, Any] = {False: (ctypes.c_float * 2)(1, 0), True: (ctypes.c_double * 2)(1, 0)}


class CUBLASError(KernelError):
    """It has the name and the `status` of CuPy's, so that both are read alike."""

    def __init__(self, call: str, status: int | None = None) -> None:
        super().__init__(call if status is None else f"{call} failed with cuBLAS status {status}")
        self.status = status


class Matrices(NamedTuple):
    """A batch of matrices as cuBLAS can read it."""

    is_transposed: bool
    line_stride: int
    batch_stride: int


def as_matrices(layout: Layout) -> Matrices | None:
    *batch, rows, columns = layout.axes
    merged = Layout(tuple(batch)).reshape((math.prod(axis.length for axis in batch),))
    if merged is None or merged.axes[0].stride < 0:
        return None
    for is_transposed, line, across in ((False, columns, rows), (True, rows, columns)):
        line_stride = line.length if across.length == 1 else across.stride
        if (line.length == 1 or line.stride == 1) and line.length <= line_stride <= MAX_LENGTH:
            return Matrices(is_transposed, line_stride, merged.axes[0].stride)
    return None


def takes(dtype: DType, left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    lengths = (*left[-2:], right[-1], math.prod(left[:-2]) * math.prod(right[:-2]))
    return dtype.char in DATA_TYPES and min(lengths) > 0 and max(lengths) <= MAX_LENGTH


class Gemm(NamedTuple):
    """A product whose result is dense. All but its addresses is worked out once."""

    rows: int
    columns: int
    depth: int
    batches: int
    left: Matrices
    right: Matrices
    data_type: int
    result_type: int
    compute_type: int

    @staticmethod
    def of(left: Layout, right: Layout, dtype: DType, result: DType, tf32: bool) -> "Gemm":
        """The layouts have the same batch axes, and `as_matrices` takes both."""
        *batch, rows, depth = left.shape
        factors = as_matrices(left), as_matrices(right)
        assert factors[0] is not None and factors[1] is not None
        compute = _COMPUTE_64F if dtype.char == "d" else _COMPUTE_TF32 if tf32 and dtype.char == "f" else _COMPUTE_32F
        types = DATA_TYPES[dtype.char], DATA_TYPES[result.char], compute
        return Gemm(rows, right.shape[-1], depth, math.prod(batch), factors[0], factors[1], *types)


class Plan(NamedTuple):
    """How to multiply two arrays. A factor that cuBLAS cannot read is first copied into the shape in `copies`."""

    gemm: Gemm
    shape: Shape
    copies: tuple[Shape | None, Shape | None]


@functools.lru_cache(4096)
def plan(left: tuple[Shape, Shape], right: tuple[Shape, Shape], dtype: DType, result: DType, tf32: bool) -> Plan | None:
    """Each factor is given by its shape and its strides in bytes."""
    if not takes(dtype, left[0], right[0]):
        return None
    batch, size = broadcast("matmul", left[0][:-2], right[0][:-2]), dtype.itemsize
    layouts, copies = [], []
    for shape, strides in (left, right):
        layout = Layout.of(shape, tuple(stride // size for stride in strides)).broadcast(batch + shape[-2:])
        is_readable = as_matrices(layout) is not None and not any(stride % size for stride in strides)
        layouts.append(layout if is_readable else Layout.dense(layout.shape))
        copies.append(None if is_readable else layout.shape)
    gemm = Gemm.of(layouts[0], layouts[1], dtype, result, tf32)
    return Plan(gemm, (*batch, gemm.rows, gemm.columns), (copies[0], copies[1]))


@final
class Cublas:
    """One handle, for the compute stream of the current device. The backend's lock guards it."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path
        library = ctypes.CDLL(path)
        self._functions = {name: ctypes.CFUNCTYPE(_INT, *types)((name, library)) for name, types in _PROTOTYPES.items()}
        self._workspace = cupy.empty(WORKSPACE_BYTES, "uint8")
        self._handle = ctypes.c_void_p()
        self._call("cublasCreate_v2", ctypes.addressof(self._handle))
        # In this order, because setting the stream resets the workspace.
        self._call("cublasSetStream_v2", self._handle, stream.ptr)
        self._call("cublasSetWorkspace_v2", self._handle, self._workspace.data.ptr, WORKSPACE_BYTES)
        self._call("cublasSetMathMode", self._handle, _NO_REDUCED_PRECISION_REDUCTION)

    def _call(self, name: str, *args: Any) -> None:
        if status := self._functions[name](*args):
            raise CUBLASError(name, status)

    def multiply(self, gemm: Gemm, left: int, right: int, result: int) -> None:
        rows, columns, depth, batches, a, b, kind, result_kind, compute = gemm
        numbers = _ONE_AND_ZERO[compute == _COMPUTE_64F]
        one = ctypes.addressof(numbers)
        zero = one + ctypes.sizeof(numbers) // 2
        # cuBLAS reads columns where we store rows, so it is asked for the transposed product.
        head = (self._handle, b.is_transposed, a.is_transposed, columns, rows, depth, one)
        first, second, out = (right, kind, b.line_stride), (left, kind, a.line_stride), (result, result_kind, columns)
        if batches == 1:
            self._call("cublasGemmEx", *head, *first, *second, zero, *out, compute, _DEFAULT_ALGORITHM)
        else:
            factors = (*first, b.batch_stride, *second, a.batch_stride)
            tail = (rows * columns, batches, compute, _DEFAULT_ALGORITHM)
            self._call("cublasGemmStridedBatchedEx", *head, *factors, zero, *out, *tail)
