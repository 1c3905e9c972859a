"""Joining and splitting, and inserting and deleting."""

import itertools
from collections.abc import Callable
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_axis, replace_axis
from tensorrt_lite._core.order import fortran_if
from tensorrt_lite._core.sequences import check_depth
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import check_cast, into, laid_out, refuse
from tensorrt_lite._numpy.creation import array, full, plain_slice
from tensorrt_lite._numpy.operands import beside, check_rank, in_common, on_host, operand, tensor, tensors
from tensorrt_lite._numpy.shaping import atleast_1d, atleast_2d, atleast_3d, ravel
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops.elementwise import logic
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.views import is_fortran
from tensorrt_lite._ops.indexing import subscripts
from tensorrt_lite._ops.shape import arranging, shaping
from tensorrt_lite._runtime.room import check_room
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, IndexingError

__all__ = [
    "append", "array_split", "block", "c_", "column_stack", "concat", "concatenate", "delete", "dsplit", "dstack",
    "hsplit", "hstack", "insert", "r_", "split", "stack", "trim_zeros", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _join(name: str, join: Any, arrays: Any, axis: int | None, out: Any, dtype: Any, casting: str) -> Tensor:
    if dtype is not None and out is not None:
        raise ArgumentTypeError(f"{name}: `out` has a dtype already, so leave out `dtype`.")
    parts = [operand(part) for part in arrays]
    if dtype is not None or casting != "same_kind":
        parts = tensors(*parts)
        target = dtypes.as_dtype(np.result_type(*[x.dtype for x in parts]) if dtype is None else dtype)
        for part in parts:
            check_cast(name, part.dtype, target, casting)
        parts = [logic.cast(part, target) for part in parts]
    return into(name, out, join(parts, axis=axis), casting)


@shortened
def concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Tensor:
    return _join("concatenate", shaping.concat, arrays, axis, out, dtype, casting)


concat = concatenate


@shortened
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    return _join("stack", shaping.stack, arrays, axis, out, dtype, casting)


@shortened
def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    return concatenate(map(atleast_2d, tensors(*tup)), dtype=dtype, casting=casting)


@shortened
def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    parts = [atleast_1d(x) for x in tensors(*tup)]
    return concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0, dtype=dtype, casting=casting)


def dstack(tup: Any) -> Tensor:
    return concatenate(map(atleast_3d, tensors(*tup)), 2)


def column_stack(tup: Any) -> Tensor:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in tensors(*tup)], 1)


def _depth(blocks: Any, above: int = 0) -> int:
    if isinstance(blocks, tuple):
        raise ArgumentTypeError("block: blocks are arranged in lists, not in tuples.")
    if not isinstance(blocks, list):
        return 0
    check_depth(above)
    if len(depths := {_depth(part, above + 1) for part in blocks}) != 1:
        raise ArgumentError("block: no list may be empty, and all blocks must be nested equally deep.")
    return depths.pop() + 1


def block(arrays: Any) -> Tensor:
    def leaves(blocks: Any) -> list[Any]:
        return [leaf for part in blocks for leaf in leaves(part)] if isinstance(blocks, list) else [blocks]

    def join(blocks: Any, depth: int) -> Tensor:
        if not depth:
            return array(parts.pop(0), ndmin=ndim)
        return shaping.concat([join(part, depth - 1) for part in blocks], axis=-depth)

    depth, parts = _depth(arrays), tensors(*leaves(arrays))
    ndim = max(depth, *[part.ndim for part in parts])
    return join(arrays, depth) if depth else laid_out("block", join(arrays, depth), "C")


@final
class _Joiner:
    """Indexed with arrays, numbers and slices, it joins them. A slice stands for what `mgrid` makes of it."""

    def __init__(self, name: str, join: Callable[[list[Tensor]], Tensor]) -> None:
        self._name, self._join = name, join

    def __getitem__(self, key: Any) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        refuse(self._name, directive=any(isinstance(part, str) for part in parts))
        parts = tuple(np.r_[plain_slice(self._name, part)] if isinstance(part, slice) else part for part in parts)
        return self._join(in_common(*parts))


r_ = _Joiner("r_", lambda parts: concatenate(map(atleast_1d, parts)))
c_ = _Joiner("c_", lambda parts: concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in parts], -1))


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return arranging.unstack(viewed(x), axis=axis)


_BYTES_OF_A_VIEW = 1000


def _split(name: str, x: Tensor, cuts: Any, axis: int) -> list[Tensor]:
    along, cuts = as_axis(name, axis, x.ndim), on_host(name, cuts)
    if not cuts.ndim:
        if (count := int(cuts)) < 1:
            raise ArgumentError(f"{name}: expected at least one section, got {count}.")
        check_room(f"{name} into {count} parts", count * _BYTES_OF_A_VIEW)
        size, longer = divmod(x.shape[along], count)
        if longer and name != "array_split":
            raise ArgumentError(f"{name}: {x.shape[along]} does not divide into {count} equal parts. Use array_split.")
        cuts = np.array([size * part + min(part, longer) for part in range(1, count)])
    bounds = itertools.pairwise([0, *cuts.tolist(), None])
    return [x[(*[slice(None)] * along, slice(start, stop))] for start, stop in bounds]


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return _split("array_split", viewed(ary), indices_or_sections, axis)


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return _split("split", viewed(ary), indices_or_sections, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    x = check_rank("hsplit", viewed(ary), 1)
    return _split("hsplit", x, indices_or_sections, min(x.ndim - 1, 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return _split("vsplit", check_rank("vsplit", viewed(ary), 2), indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return _split("dsplit", check_rank("dsplit", viewed(ary), 3), indices_or_sections, 2)


def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return concatenate([arr, values], axis)


def _edit_positions(name: str, edit: Any, length: int, obj: Any, *values: Any) -> Any:
    """The places that are named decide a shape, so they are worked out on the host."""
    try:
        return edit(np.arange(length), obj if isinstance(obj, slice | int | list) else on_host(name, obj), *values)
    except (IndexError, ValueError) as error:
        raise (IndexingError if isinstance(error, IndexError) else ArgumentError)(f"{name}: {error}.") from None


def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    x = ravel(arr) if axis is None else tensor(arr)
    along = as_axis("delete", axis or 0, x.ndim)
    kept = _edit_positions("delete", np.delete, x.shape[along], obj)
    if isinstance(obj, slice) or np.size(obj) == 1:
        return fortran_if(subscripts.take(x, kept, axis=along), is_fortran(x))
    return x[(*[slice(None)] * along, kept)]


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    x = ravel(arr) if axis is None else tensor(arr)
    along = as_axis("insert", axis or 0, x.ndim)
    length, new = x.shape[along], array(beside(x, values, x.dtype), ndmin=x.ndim)
    count = len(_edit_positions("insert", np.insert, length, obj, 0)) - length
    if count == 1:
        new = shaping.moveaxis(new, 0, along) if not isinstance(obj, slice) and np.ndim(obj) == 0 else new
        count = new.shape[along]
    order = _edit_positions("insert", np.insert, length, obj, np.arange(length, length + count))
    joined = shaping.concat([x, full(replace_axis(x.shape, along, count), new)], axis=along)
    return fortran_if(subscripts.take(joined, order, axis=along), is_fortran(x))


def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Tensor:
    x = viewed(filt)
    if not trim or set(trim.lower()) - {"f", "b"}:
        raise ArgumentError(f"trim_zeros: `trim` must be 'f', 'b' or 'fb', got {trim!r}.")
    key, found = [slice(None)] * x.ndim, (x != 0).nonzero()
    for along in range(x.ndim) if axis is None else [as_axis("trim_zeros", i, x.ndim) for i in np.atleast_1d(axis)]:
        start, stop = (int(found[along].min()), int(found[along].max()) + 1) if found[0].size else (x.size, 0)
        key[along] = slice(start if "f" in trim.lower() else None, stop if "b" in trim.lower() else None)
    return x[tuple(key)]
