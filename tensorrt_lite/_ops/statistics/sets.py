"""Nonzero elements, distinct elements and membership."""

from typing import NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, Shape, as_axes
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import asarray, full_like, home_of, iota, numbers_of
from tensorrt_lite._ops.elementwise.arithmetic import minimum
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.inspection import in_dtype, promoted
from tensorrt_lite._ops.shape.arranging import diff, flattened, part_along
from tensorrt_lite._ops.shape.shaping import RESHAPE, concat
from tensorrt_lite._ops.statistics.reductions import any, cumulative_sum, sum
from tensorrt_lite._ops.statistics.sorting import argsort, ranks, search, sort
from tensorrt_lite.errors import ShapeError


def count_nonzero(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero. NaN is not."""
    x = as_tensor(x)
    return sum(cast(x, dtypes.bool_), as_axes("count_nonzero", axis, x.ndim), keepdims=keepdims)


def _nonzero(name: str, x: Tensor) -> tuple[Tensor, ...]:
    if x.device is None or x.device._is_host or not x.size:
        return tuple(asarray(places, device=home_of(x)) for places in np.nonzero(numbers_of(x, name)))
    # Only the count leaves the device. The k-th hit is where the running count first exceeds k.
    running = cumulative_sum(flattened(cast(x, dtypes.bool_)))
    flat = search(running, iota((int(numbers_of(running[-1], name)),), running.device), "right")
    places = []
    for length in reversed(x.shape[1:]):
        places.append(flat % length)
        flat = flat // length
    return (flat, *reversed(places))


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero, in row-major order. It waits for `x`."""
    x = as_tensor(x)
    if not x.ndim:
        raise ShapeError("nonzero: expected at least one axis, got none. Use reshape(x, -1).")
    return _nonzero("nonzero", x)


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`. NaN equals nothing."""
    given = [as_tensor(x1), as_tensor(x2)]
    # A signed integer and a uint64 promote to float64, which would merge large neighbours.
    is_mixed = {x.dtype.kind for x in given} == {"i", "u"} and dtypes.uint64 in [x.dtype for x in given]
    x, members = [in_dtype(x, dtypes.int64) for x in given] if is_mixed else promoted("isin", *given)
    if not members.size:
        return full_like(x, bool(invert), dtype=dtypes.bool_, device=home_of(x) or members.device)
    members = apply(RESHAPE, members, shape=(members.size,), device=home_of(members) or x.device)
    table = sort(members)
    found = apply(GATHER, table, minimum(search(table, x, "left"), table.size - 1), axis=0) == x
    found = found & (x >= 0) if is_mixed else found
    return ~found if invert else found


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _runs(name: str, ordered: Tensor, equal_nan: bool) -> tuple[Tensor, Tensor]:
    """Which of the sorted items along the first axis differ from the one before, and their positions."""
    pairs, lead = max(len(ordered) - 1, 0), min(len(ordered), 1)
    after, before = part_along(ordered, 0, lead, pairs), part_along(ordered, 0, 0, pairs)
    differs = after != before
    if ordered.ndim > 1:
        differs = any(differs, range(1, ordered.ndim))
    elif equal_nan and dtypes.is_differentiable(ordered.dtype):
        differs = differs & ((after == after) | (before == before))
    is_first = concat([np.ones(lead, dtypes.bool_), differs])
    return is_first, _nonzero(name, is_first)[0]


def _pick(x: Tensor, positions: Tensor) -> Tensor:
    return apply(GATHER, x, positions, axis=0)


def grouped(name: str, items: Tensor, order: Tensor, shape: Shape, equal_nan: bool = False) -> UniqueAll:
    """The distinct items along the first axis, which `order` sorts. `shape` is that of the inverse."""
    is_first, starts = _runs(name, _pick(items, order), equal_nan)
    indices = _pick(order, starts)
    inverse = apply(RESHAPE, _pick(cumulative_sum(is_first) - 1, ranks(order, 0)), shape=shape)
    return UniqueAll(_pick(items, indices), indices, inverse, diff(starts, append=len(items)))


def counted(name: str, x: Tensor, equal_nan: bool = False) -> UniqueCounts:
    """Without positions, a sort of the values will do, which is several times as fast."""
    ordered = sort(flattened(x))
    _, starts = _runs(name, ordered, equal_nan)
    return UniqueCounts(_pick(ordered, starts), diff(starts, append=x.size))


def _unique_all(name: str, x: Tensor) -> UniqueAll:
    return grouped(name, flat := flattened(x), argsort(flat), x.shape)


def unique_all(x: TensorLike, /) -> UniqueAll:
    """`unique_values`, where each first occurs, which of them each element is, and how often each occurs."""
    return _unique_all("unique_all", as_tensor(x))


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """`unique_values`, and which of them each element of `x` is."""
    found = _unique_all("unique_inverse", as_tensor(x))
    return UniqueInverse(found.values, found.inverse_indices)


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    return counted("unique_counts", as_tensor(x))


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct elements, in ascending order. It waits for `x`.

    Every NaN is distinct. A value's gradient goes to its first occurrence.
    """
    return counted("unique_values", as_tensor(x)).values
