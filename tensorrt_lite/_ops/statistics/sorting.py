"""Sorting, and searching in what is sorted. NaN is greater than every number."""

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, as_axis, broadcast
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import ALONG_AXES, BROADCASTS, Op, example
from tensorrt_lite._core.order import like
from tensorrt_lite._core.schema import AXIS, FLAG, one_dtype, one_of, require
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.indexing.subscripts import take, take_along_axis
from tensorrt_lite._ops.inspection import in_dtype, promoted
from tensorrt_lite._ops.shape.shaping import RESHAPE
from tensorrt_lite._ops.statistics import sorting_kernels
from tensorrt_lite.errors import ArgumentError, ShapeError


def ranks(order: Tensor, axis: int) -> Tensor:
    """The inverse of the permutations along `axis`."""
    return apply(ARGSORT, order, axis=axis, stable=False)


def _sort_gradient(g: Tensor, x: Tensor, axis: int) -> Tensor:
    return take_along_axis(g, ranks(apply(ARGSORT, x, axis=axis, stable=True), axis), axis=axis)


ARGSORT = Op(
    "argsort",
    params={"axis": AXIS, "stable": FLAG},
    infer=lambda x, axis, stable: Spec(x.shape, dtypes.int64),
    kernel=sorting_kernels.argsort,
    batch=ALONG_AXES,
    examples=[example((3, 4), axis=0, stable=True), example((5,), axis=0, stable=False)],
)
SORT = Op(
    "sort",
    params={"axis": AXIS},
    kernel=sorting_kernels.sort,
    vjp=[_sort_gradient],
    jvp=[lambda t, x, axis: take_along_axis(t, apply(ARGSORT, x, axis=axis, stable=True), axis=axis)],
    batch=ALONG_AXES,
    examples=[example((3, 4), axis=0), example((5,), axis=0), example((2, 0), axis=1)],
)


def _mirrored(x: Tensor) -> Tensor:
    """Values in the opposite order. Ties stay ties, NaN stays last, and doing it twice restores `x`."""
    return -x if dtypes.is_differentiable(x.dtype) else ~x


def argsort(x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort `x` along `axis`. NaN comes last in both directions."""
    x = as_tensor(x)
    along = as_axis("argsort", axis, x.ndim)
    return apply(ARGSORT, _mirrored(x) if descending else x, axis=along, stable=bool(stable))


def sort(x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`. NaN comes last in both directions, and ties keep their order even unasked."""
    x = as_tensor(x)
    along = as_axis("sort", axis, x.ndim)
    result = _mirrored(apply(SORT, _mirrored(x), axis=along)) if descending else apply(SORT, x, axis=along)
    return like(result, x)


def _infer_search(table: Shaped, x: Shaped, *, side: str) -> Spec:
    one_dtype(table, x)
    require(table.shape and x.shape, "its inputs need an axis")
    return Spec((*broadcast("searchsorted", table.shape[:-1], x.shape[:-1]), x.shape[-1]), dtypes.int64)


# Each row of `x` is looked up in its row of `table`. Both have one dtype.
SEARCHSORTED = Op(
    "searchsorted",
    inputs="table x",
    params={"side": one_of("left", "right")},
    infer=_infer_search,
    kernel=sorting_kernels.search,
    batch=BROADCASTS,
    examples=[
        example(lambda draw: np.sort(draw((5,))), (3,), side="left"),
        example(lambda draw: np.sort(draw((2, 5))), (1, 3), side="right"),
    ],
)


def search(table: Tensor, x: Tensor, side: str) -> Tensor:
    """Where each element of `x` belongs in a sorted vector of the same dtype."""
    if x.ndim == 1:
        return apply(SEARCHSORTED, table, x, side=side)
    row = apply(RESHAPE, x, shape=(x.size,), device=x.device or table.device)
    return apply(RESHAPE, apply(SEARCHSORTED, table, row, side=side), shape=x.shape)


def _beside(x: TensorLike, dtype: dtypes.DType) -> TensorLike:
    """A Python number takes the table's dtype if it can, as it would in a comparison."""
    fits = type(x) is int and dtype.kind in "iu" and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
    return in_dtype(x, dtype) if fits or (x.__class__ in (int, float) and dtypes.is_differentiable(dtype)) else x


def searchsorted(x1: TensorLike, x2: TensorLike, /, *, side: str = "left", sorter: TensorLike = None) -> Tensor:
    """Where to insert each element of `x2` so that the vector `x1`, or `x1[sorter]`, stays sorted."""
    table = as_tensor(x1)
    table, x = promoted("searchsorted", table, _beside(x2, table.dtype))
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: expected side 'left' or 'right', got {side!r}.")
    if table.ndim != 1:
        raise ShapeError(f"searchsorted: expected a vector to search in, got shape {table.shape}. Use vmap for many.")
    if sorter is not None:
        if (order := as_tensor(sorter)).shape != table.shape:
            raise ShapeError(f"searchsorted: expected a sorter of shape {table.shape}, got {order.shape}.")
        table = take(table, order, axis=0)
    return search(table, x, side)
