"""Diagonals, triangles and the other small tools that the rules of linear algebra are written with."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, broadcast, last_two_swapped
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import BROADCASTS, LINEAR, Like, Op, example
from tensorrt_lite._core.schema import between, require
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import eye, full, home_of
from tensorrt_lite._ops.elementwise.arithmetic import real
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.inspection import finfo, in_dtype
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.shape.arranging import tril
from tensorrt_lite._ops.shape.shaping import BROADCAST, EMBED, PERMUTE, RESHAPE, SLICE, concat, window_along
from tensorrt_lite.errors import DTypeError, LinAlgError

MATRIX_AXES = (-2, -1)


def as_matrices(name: str, x: TensorLike, *, square: bool = False) -> Tensor:
    a = as_tensor(x)
    if a.ndim < 2 or (square and a.shape[-2] != a.shape[-1]):
        raise LinAlgError(f"{name}: expected a {'square ' * square}matrix or a stack of them, got shape {a.shape}.")
    return a


def working_dtype(name: str, *operands: Shaped) -> DType:
    """The dtype of a factorisation's results. Integers count as float64, as they do in NumPy."""
    for x in operands:
        if dtypes.is_half(x.dtype):
            raise DTypeError(f"{name} is not defined for {x.dtype}. Convert with astype(float32) first.")
    return np.result_type(*[dtypes.inexact(x.dtype) for x in operands])


def to_factorise(name: str, x: TensorLike, *, square: bool = False) -> Tensor:
    x = as_matrices(name, x, square=square)
    return in_dtype(x, working_dtype(name, x))


def as_tolerance(name: str, given: TensorLike, a: Tensor) -> Tensor:
    """A bound on the singular values of each matrix of `a`. None stands for the standard's relative one."""
    limit = as_tensor(max(a.shape[-2:]) * epsilon(a) if given is None else given)
    if limit.dtype.kind == "c":
        raise DTypeError(f"{name}: a tolerance is real, got {limit.dtype}.")
    broadcast(name, a.shape[:-2], limit.shape)
    return in_dtype(limit, dtypes.float64)


def require_matrices(x: Shaped, *, square: bool = False) -> None:
    fits = len(x.shape) >= 2 and (not square or x.shape[-2] == x.shape[-1])
    require(fits, "expected {}matrices, got {}", "square " * square, x)


def epsilon(x: Shaped) -> float:
    return float(finfo(x.dtype).eps)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Host data stays on the host, so that it has no say in where an op runs."""
    if x.device is None and type(data := x._value.data) is np.ndarray:
        return wrap(Value(data.reshape(shape), None))
    return apply(RESHAPE, x, shape=shape)


def expanded(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else apply(BROADCAST, x, shape=shape)


def transposed(x: Tensor) -> Tensor:
    return apply(PERMUTE, x, order=last_two_swapped(x.ndim))


def hermitian_part(x: Tensor) -> Tensor:
    return (x + adjoint(x)) * 0.5


def skew_part(x: Tensor) -> Tensor:
    return (x - adjoint(x)) * 0.5


def identity(x: Tensor, dtype: DType | None = None) -> Tensor:
    """One identity matrix with as many columns as `x`."""
    return eye(x.shape[-1], dtype=x.dtype if dtype is None else dtype, device=home_of(x))


def on_diagonal(x: Tensor) -> Tensor:
    return identity(x, dtypes.bool_)


def from_lower(x: Tensor) -> Tensor:
    """The Hermitian matrix that LAPACK sees in the lower triangle."""
    below = tril(x, k=-1)
    return where(on_diagonal(x), real(x), below + adjoint(below))


def onto_lower(g: Tensor) -> Tensor:
    """The adjoint of `from_lower`."""
    return where(on_diagonal(g), real(g), tril(g + adjoint(g)))


def nan_where(mask: Tensor, x: Tensor) -> Tensor:
    """`x`, with NaN for the masked numbers and for all their derivatives."""
    return x * where(mask, full((), math.nan, dtype=dtypes.real_part(x.dtype), device=home_of(x)), 1)


def _diagonal_length(shape: Shape, offset: int) -> int:
    return max(min(shape[-2] + min(offset, 0), shape[-1] - max(offset, 0)), 0)


def _infer_diagonal(x: Shaped, *, offset: int) -> Spec:
    require_matrices(x)
    return Spec((*x.shape[:-2], _diagonal_length(x.shape, offset)), x.dtype)


def _diagonal_gradient(g: Tensor, like: Like, offset: int) -> Tensor:
    *batch, rows, columns = like.shape
    start = max(offset, -offset * columns) if g.shape[-1] else 0
    window = (*[(0, length, 1) for length in batch], (start, g.shape[-1], columns + 1))
    return apply(RESHAPE, apply(EMBED, g, window=window, shape=(*batch, rows * columns)), shape=like.shape)


def _diagonal_layout(layout: Layout, offset: int) -> Layout | None:
    *batch, rows, columns = layout.axes
    if rows.shift or columns.shift:
        return None
    length = _diagonal_length(layout.shape, offset)
    start = (offset * columns.stride if offset > 0 else -offset * rows.stride) if length else 0
    return Layout((*batch, Axis(length, rows.stride + columns.stride if length > 1 else 0)), layout.offset + start)


DIAGONAL = Op(
    "diagonal",
    # NumPy takes it as a C int.
    params={"offset": between(1 - 2**31, 2**31 - 1)},
    infer=_infer_diagonal,
    kernel=lambda xp, x, offset: xp.diagonal(x, offset, x.ndim - 2, x.ndim - 1),
    vjp=[_diagonal_gradient],
    jvp=LINEAR,
    batch=BROADCASTS,
    view=_diagonal_layout,
    is_free=True,
    examples=[example(shape, offset=k) for shape, k in [((2, 3, 4), 1), ((4, 2), -1), ((3, 1), 0), ((2, 2), 3)]],
    reorders=True,
)
diagonal_of = functools.partial(apply, DIAGONAL, offset=0)


def pack(*matrices: Tensor) -> Tensor:
    """As the result of a `PackedOp` holds them."""
    return concat([apply(RESHAPE, x, shape=(*x.shape[:-2], x.shape[-2] * x.shape[-1])) for x in matrices], axis=-1)


def unpack(packed: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    parts = []
    for start, shape in zip(starts, shapes, strict=False):
        part = apply(SLICE, packed, window=window_along(packed.shape, packed.ndim - 1, start, math.prod(shape)))
        parts.append(apply(RESHAPE, part, shape=(*packed.shape[:-1], *shape)))
    return parts
