"""Sorting and searching, and sets."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base.shapes import as_axis, as_integers
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import named, one_of, refuse
from tensorrt_lite._numpy.operands import operand, tensor, tensors
from tensorrt_lite._numpy.shaping import ravel
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.indexing import subscripts
from tensorrt_lite._ops.shape import shaping
from tensorrt_lite._ops.statistics import sets, sorting
from tensorrt_lite.errors import ArgumentError, ShapeError

__all__ = [
    "argpartition", "argsort", "intersect1d", "isin", "lexsort", "partition", "searchsorted", "setdiff1d", "setxor1d",
    "sort", "sort_complex", "union1d", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip


def _sorter(name: str, arrange: Callable[..., Tensor]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Every kind of sort is the stable one, and a partition is a whole sort, which meets its promise."""

    def whole(
        a: Any,
        axis: int | None = -1,
        kind: Any = None,
        order: Any = None,
        *,
        stable: Any = None,
        descending: Any = None,
    ) -> Tensor:
        refuse(f"{name}sort", order=order is not None)
        one_of(f"{name}sort", "kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
        return arrange(ravel(a) if axis is None else tensor(a), axis=axis or 0, descending=bool(descending))

    def part(
        a: Any, kth: Any, axis: int | None = -1, kind: Any = "introselect", order: Any = None, descending: Any = None
    ) -> Tensor:
        one_of(f"{name}partition", "kind", kind, "introselect", None)
        result = whole(a, axis, None, order, descending=descending)
        length = result.shape[axis or 0]
        if not all(-length <= k < length for k in as_integers(f"{name}partition", kth)):
            raise ArgumentError(f"{name}partition: kth={kth} is out of range for an axis of length {length}.")
        return result

    return named(f"{name}sort", whole), named(f"{name}partition", part)


sort, partition = _sorter("", sorting.sort)
argsort, argpartition = _sorter("arg", sorting.argsort)


def sort_complex(a: Any) -> Tensor:
    x = tensor(a)
    is_narrow = x.dtype == np.complex64 or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2)
    return sort(x).astype(np.complex64 if is_narrow else np.complex128)


def lexsort(keys: Any, axis: int = -1) -> Tensor:
    columns = tensors(*keys)
    if len({column.shape for column in columns}) != 1:
        raise ShapeError(f"lexsort: expected one or more keys of one shape, got {[key.shape for key in columns]}.")
    order = sorting.argsort(columns[0], axis=axis)
    for column in columns[1:]:
        within = sorting.argsort(subscripts.take_along_axis(column, order, axis=axis), axis=axis)
        order = subscripts.take_along_axis(order, within, axis=axis)
    return order


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    return sorting.searchsorted(*tensors(a, v), side=side, sorter=operand(sorter))


def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> Tensor:
    one_of("isin", "kind", kind, None, "sort", "table")
    return sets.isin(*tensors(element, test_elements), invert=invert)


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = tensor(ar)
    if axis is None and not (return_index or return_inverse):
        values, counts = sets.counted("unique", x, equal_nan)
        return (values, counts) if return_counts else values
    items = ravel(x) if axis is None else shaping.moveaxis(x, as_axis("unique", axis, x.ndim), 0)
    order = lexsort(items.reshape(len(items), math.prod(items.shape[1:])).T[::-1])
    values, *others = sets.grouped("unique", items, order, x.shape if axis is None else order.shape, equal_nan)
    values = fresh(shaping.moveaxis(values, 0, axis or 0))
    wanted = list(itertools.compress(others, (return_index, return_inverse, return_counts)))
    return (values, *wanted) if wanted else values


def unique_values(x: Any) -> Tensor:
    return sets.unique_values(tensor(x))


def unique_counts(x: Any) -> sets.UniqueCounts:
    return sets.unique_counts(tensor(x))


def unique_inverse(x: Any) -> sets.UniqueInverse:
    return sets.unique_inverse(tensor(x))


def unique_all(x: Any) -> sets.UniqueAll:
    return sets.unique_all(tensor(x))


def union1d(ar1: Any, ar2: Any) -> Tensor:
    return unique(shaping.concat(tensors(ar1, ar2), axis=None))  # type: ignore[no-any-return]


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    (x, in_x), (y, in_y) = (unique(z, return_index=True) for z in tensors(ar1, ar2))
    is_shared = isin(x, y)
    shared = x[is_shared].astype(np.promote_types(x.dtype, y.dtype))
    return (shared, in_x[is_shared], in_y[searchsorted(y, shared)]) if return_indices else shared


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    x, y = tensors(ar1, ar2)
    x = ravel(x) if assume_unique else unique(x)
    return x[isin(x, y, invert=True)]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    x, y = tensors(ar1, ar2)
    return sort(shaping.concat([setdiff1d(x, y), setdiff1d(y, x)]))
