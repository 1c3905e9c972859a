"""Sorting and searching on NumPy or CuPy arrays. NaN is greater than every number."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._runtime.backend import Array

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


def argsort(xp: ModuleType, x: Array, *, axis: int, stable: bool) -> Array:
    if not x.size:
        return xp.empty(x.shape, np.int64)
    keys = _keys(xp, x)
    if stable and xp is np and x.ndim == 1 and _MANY <= x.size < 2**31 and keys.dtype.kind in "iuf":
        return _stable_order(keys)
    return xp.argsort(keys, axis, "stable" if stable else None).astype(np.int64, copy=False)


def sort(xp: ModuleType, x: Array, *, axis: int) -> Array:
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


def search(xp: ModuleType, table: Array, x: Array, *, side: str) -> Array:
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
