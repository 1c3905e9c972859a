"""Sorting, and searching in what is sorted. NaN is greater than every number."""

import math
from types import ModuleType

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
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import ArgumentError, ShapeError

# From this many elements on, a few more calls of NumPy cost nothing.
_MANY = 1 << 12
# A search makes several passes, so it works on pieces that stay in the cache.
_PIECE = 1 << 14


def _widened(x: Array) -> Array:
    """CuPy cannot sort bfloat16, and NumPy leaves its NaNs anywhere."""
    return x.astype(dtypes.accumulator(x.dtype), copy=False)


def _keys(xp: ModuleType, x: Array) -> Array:
    x = _widened(x)
    # CuPy sorts a vector by its bits, which puts a NaN first if its sign is set.
    return xp.where(xp.isnan(x), math.nan, x) if xp is not np and x.dtype.kind == "f" else x


def _stable_order(keys: Array) -> Array:
    """Of a vector. NumPy's stable sort takes several times as long as its unstable one, unless it is a radix sort."""
    if keys.dtype.kind in "iu" and int(keys.max()) - int(low := keys.min()) < 1 << 16:
        return np.argsort((keys - low).astype(np.uint16), kind="stable")
    order = np.argsort(keys)
    ordered = keys.take(order)
    differs = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
    if differs.all():
        return order
    # Each run of ties is moved to a range of its own, so one sort orders them all.
    offsets = np.concatenate([[0], np.cumsum(differs)]) * keys.size
    return np.sort(order + offsets) - offsets


def _argsort(xp: ModuleType, x: Array, *, axis: int, stable: bool) -> Array:
    if not x.size:
        return xp.empty(x.shape, np.int64)
    keys = _keys(xp, x)
    if stable and xp is np and x.ndim == 1 and _MANY <= x.size < 2**31 and keys.dtype.kind in "iuf":
        return _stable_order(keys)
    return xp.argsort(keys, axis, "stable" if stable else None).astype(np.int64, copy=False)


def _sort(xp: ModuleType, x: Array, *, axis: int) -> Array:
    if not x.size:
        return x
    keys = _keys(xp, x)
    # Equal values differ only in the sign of a zero. Without such, NumPy's far faster unstable sort will do.
    is_plain = xp is np and (x.dtype.kind in "biu" or (x.dtype.kind != "c" and not np.signbit(keys[keys == 0]).any()))
    return xp.sort(keys, axis, None if is_plain else "stable").astype(x.dtype, copy=False)


def _search_by_buckets(table: Array, x: Array, side: str) -> Array | None:
    """An interpolation search: even buckets over the table's range leave a step or two of bisection for each element.

    NumPy's own search mispredicts a branch at every step. None if the table has no finite range to divide.
    """
    low, count = float(table[0]), 2 * table.size
    scale = count / (float(table[-1]) - low or math.inf)
    if not (0 < scale < math.inf and (table[1:] >= table[:-1]).all()):
        return None

    def bucket_of(values: Array) -> Array:
        # It never falls as a value rises, so rounding cannot make the search miss.
        return np.fmin((np.subtract(values, low, dtype=np.float64) * scale).clip(0, count), count).astype(np.int64)

    sizes = np.bincount(bucket_of(table), minlength=count + 1)
    starts, steps = np.cumsum(sizes) - sizes, int(sizes.max()).bit_length()
    padded, stops_at = np.pad(table, (0, 1 << steps), "edge"), np.less_equal if side == "left" else np.less
    result = np.empty(x.size, np.int64)
    for start in range(0, x.size, _PIECE):
        piece = x[start : start + _PIECE]
        found = starts.take(bucket_of(piece))
        for reach in (1 << step for step in reversed(range(steps))):
            passes = ~stops_at(piece, padded[reach - 1 :].take(found))
            found += passes if reach == 1 else passes * reach
        found.clip(0, table.size, out=result[start : start + _PIECE])
    return result


def _precedes(xp: ModuleType, x: Array, y: Array) -> Array:
    return (x < y) | (xp.isnan(y) & ~xp.isnan(x))


def _search(xp: ModuleType, table: Array, x: Array, *, side: str) -> Array:
    shape, length = (*np.broadcast_shapes(table.shape[:-1], x.shape[:-1]), x.shape[-1]), table.shape[-1]
    table, x = _widened(table), _widened(x)
    if not table.size or not x.size:
        return xp.zeros(shape, np.int64)
    if table.size == length:
        table, is_worthwhile = table.reshape(-1), xp is np and x.dtype.kind in "iuf" and x.size >= max(_MANY, length)
        found = _search_by_buckets(table, x.reshape(-1), side) if is_worthwhile else None
        return (xp.searchsorted(table, x, side) if found is None else found).reshape(shape).astype(np.int64, copy=False)
    # Neither library searches many tables at once, so all answers are found together, one bit at a time.
    table, found = xp.broadcast_to(table, (*shape[:-1], length)), xp.zeros(shape, np.int64)
    for bit in reversed(range(length.bit_length())):
        further = xp.minimum(found + (1 << bit), length)
        passed = xp.take_along_axis(table, further - 1, -1)
        found = xp.where(_precedes(xp, passed, x) if side == "left" else ~_precedes(xp, x, passed), further, found)
    return found


def ranks(order: Tensor, axis: int) -> Tensor:
    """The inverse of the permutations along `axis`."""
    return apply(ARGSORT, order, axis=axis, stable=False)


ARGSORT = Op(
    "argsort",
    params={"axis": AXIS, "stable": FLAG},
    infer=lambda x, axis, stable: Spec(x.shape, dtypes.int64),
    kernel=_argsort,
    batch=ALONG_AXES,
    examples=[example((3, 4), axis=0, stable=True), example((5,), axis=0, stable=False)],
)
SORT = Op(
    "sort",
    params={"axis": AXIS},
    kernel=_sort,
    vjp=[lambda g, x, axis: take_along_axis(g, ranks(argsort(x, axis=axis), axis), axis=axis)],
    jvp=[lambda t, x, axis: take_along_axis(t, argsort(x, axis=axis), axis=axis)],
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
    kernel=_search,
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
