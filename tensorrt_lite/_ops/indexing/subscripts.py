"""NumPy's indexing: what an index selects, and reads and writes composed of windows, reshapes, gathers and scatters."""

import math
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Layout, Window
from tensorrt_lite._base.shapes import Shape, as_axis, broadcast, check_broadcasts_to, describe, replace_axis
from tensorrt_lite._core import order, overwriting
from tensorrt_lite._core.dispatch import apply, as_tensor, to_value
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.sequences import is_sequence
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ops.creation import FULL, asarray, iota
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.handles.views import (
    COMPACT,
    Change,
    Origin,
    Store,
    acts_as_scalar,
    as_array,
    layout_of,
    root_of,
    tie,
    up_to_date,
    write_lock,
)
from tensorrt_lite._ops.handles.writes import check_writable, modify, place_in_root, prepare_write, write
from tensorrt_lite._ops.indexing.gather_scatter import ADD_AT, GATHER, SCATTER, check_index, selected_shape
from tensorrt_lite._ops.inspection import is_weak, kind_of
from tensorrt_lite._ops.shape.shaping import ADD_TO_WINDOW, RESHAPE, UPDATE, moveaxis, read_window, reshape, take_window
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, Error, IndexingError, ShapeError

# An element that is named on every axis costs about as much as copying this many.
_SPARSE = 32


class Selection(NamedTuple):
    """An index as a window, a reshape that drops and adds axes, and index tensors on `axes` of that."""

    window: Window
    shape: Shape
    indices: list[Tensor]
    axes: list[int]
    # Where NumPy puts the axes of the broadcast index tensors in the result.
    destination: int
    is_element: bool


def as_index(part: Any) -> Any:
    if part is None or part is ... or type(part) is slice or type(part) is int:
        return part
    if isinstance(part, np.integer):
        return int(part)
    try:
        index = as_tensor(np.zeros(0, np.int64) if isinstance(part, list | tuple) and not part else part)
    except Error:
        index = None
    if index is None or index.dtype.kind not in "iub":
        got = type(part).__name__ if index is None else index.dtype
        raise IndexingError(f"An index is made of integers, slices, ..., None and integer or bool arrays; got {got}.")
    return index


def is_mask(part: Any) -> TypeGuard[Tensor]:
    return isinstance(part, Tensor) and part.dtype.kind == "b"


def _axes_taken(part: Any) -> int:
    return 0 if part is None or part is ... else part.ndim if is_mask(part) else 1


def _positions_in(mask: Tensor, shape: Shape) -> list[Tensor]:
    # An empty axis of a mask fits any length.
    if any(length not in (0, wanted) for length, wanted in zip(mask.shape, shape, strict=True)):
        raise IndexingError(f"A mask of shape {mask.shape} cannot index axes of lengths {shape}.")
    if mask.device is None and type(mask._value.data) is np.ndarray:
        numbers = mask._value.data
    else:
        numbers = mask._on_host("Indexing with a mask", is_deliberate=True)
    return [as_tensor(positions) for positions in np.nonzero(np.atleast_1d(numbers))]


def _slice_window(part: slice, length: int) -> tuple[int, int, int]:
    try:
        positions = range(*part.indices(length))
    except Error:
        raise
    except (TypeError, ValueError) as error:
        kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
        raise kind(f"Cannot index with {part}: {error}.") from None
    return (positions.start, len(positions), positions.step) if positions else (0, 0, 1)


def checked(index: Tensor, x: Tensor, axis: int) -> Tensor:
    # Host data would go to the default device, which need not be the one that the gather runs on.
    home = None if index.device is not None else current_scope().device or x.device
    return check_index(index, lowest=-x.shape[axis], length=x.shape[axis], device=home)


def select(x: Tensor, key: Any) -> Selection:
    shape = x.shape
    parts = [as_index(part) for part in (key if isinstance(key, tuple) else (key,))]
    ellipses, spare = sum(part is ... for part in parts), len(shape) - sum(map(_axes_taken, parts))
    if ellipses > 1:
        raise IndexingError("An index can hold only one '...'.")
    if spare < 0:
        raise IndexingError(f"Too many indices: {len(shape) - spare} for a tensor of shape {shape}.")
    window: list[tuple[int, int, int]] = []
    lengths: list[int] = []
    indices: list[Tensor] = []
    axes: list[int] = []
    # The place among `indices`, and the axis of `x`, of each index that may be out of range.
    unchecked: list[tuple[int, int]] = []
    # Beside an index tensor, a plain integer counts as one too in deciding where the result's axes go.
    advanced: list[int] = []
    destination = 0
    for place, part in enumerate(parts if ellipses else [*parts, ...]):
        axis = len(window)
        if part is None:
            lengths.append(1)
        elif type(part) is slice:
            window.append(_slice_window(part, shape[axis]))
            lengths.append(window[-1][1])
        else:
            if part is not ...:
                destination = destination if advanced else len(lengths)
                advanced.append(place)
            if type(part) is int:
                if not -shape[axis] <= part < shape[axis]:
                    raise IndexingError(f"Index {part} is out of range for axis {axis} of shape {shape}.")
                window.append((part % shape[axis], 1, 1))
                continue
            whole = shape[axis : axis + (spare if part is ... else _axes_taken(part))]
            if is_mask(part):
                indices += _positions_in(part, whole)
            elif part is not ...:
                unchecked.append((len(indices), axis))
                indices.append(part)
            axes += range(len(lengths), len(lengths) + len(indices) - len(axes))
            window += [(0, length, 1) for length in whole]
            # A mask with no axes indexes a new axis of length 1.
            lengths += whole if whole or part is ... else (1,)
    if advanced and advanced[-1] - advanced[0] >= len(advanced):
        destination = 0
    is_empty = bool(indices) and 0 in shape_of(indices)
    for place, axis in unchecked:
        # As in NumPy, positions that are broadcast to nothing are never looked at.
        index = indices[place]
        is_unused = is_empty and index.shape
        indices[place] = as_tensor(np.zeros(index.shape, np.int64)) if is_unused else checked(index, x, axis)
    is_element = len(lengths) == len(indices) and not ellipses and not any(index.shape for index in indices)
    return Selection(tuple(window), tuple(lengths), indices, axes, destination, is_element)


def shape_of(indices: list[Tensor]) -> Shape:
    try:
        return broadcast("indexing", *[index.shape for index in indices])
    except ShapeError as error:
        raise IndexingError(str(error)) from None


def _basic_view(x: Tensor, selection: Selection) -> tuple[Tensor, int]:
    """What the index tensors pick from, and the first of the neighbouring axes that they pick along."""
    axes = selection.axes
    is_whole = bool(axes) and all(part == (0, n, 1) for part, n in zip(selection.window, x.shape, strict=True))
    view = x if is_whole else take_window(x, selection.window)
    view = view if view.shape == selection.shape else reshape(view, selection.shape)
    start = selection.destination if axes else 0
    places = list(range(start, start + len(axes)))
    return view if axes == places else moveaxis(view, axes, places), start


def getitem(x: Tensor, key: Any) -> Tensor:
    selection = select(x, key)
    if not selection.indices:
        if selection.is_element:
            return apply(RESHAPE, read_window(x, selection.window), shape=())
        return _basic_view(x, selection)[0]
    parts = key if isinstance(key, tuple) else (key,)
    scalars = sum(isinstance(part, Tensor) and not is_mask(part) and acts_as_scalar(part) for part in parts)
    if scalars == len(selection.indices) and not selection.is_element:
        return _view_at(*_basic_view(x, selection), selection.indices)
    result = _gather(x, selection)
    if not selection.is_element:
        as_array(result)
    if result.ndim < 2 or not (selection.destination or x._strides or any(i._strides for i in selection.indices)):
        return result
    view, axis = _basic_view(x, selection)
    return order.ordered(result, _picked, [view, *selection.indices], axis)


def _picked(array: Any, *indices_and_axis: Any) -> Any:
    return array[(slice(None),) * indices_and_axis[-1] + indices_and_axis[:-1]]


def _view_at(x: Tensor, axis: int, indices: list[Tensor]) -> Tensor:
    """A scalar such as `argmax` gives is an integer to NumPy, so what it selects is a view."""
    positions, axes = tuple(index._value for index in indices), layout_of(x).axes
    layout = Layout(axes[:axis] + axes[axis + len(indices) :])

    def put(shape: Shape, new: Value, params: Params) -> Change:
        return Change(SCATTER, [new, *positions], params)

    origin = Origin(x, GATHER, {"axis": axis}, put, layout, positions)
    return up_to_date(x, lambda: tie(apply(GATHER, x, *indices, axis=axis), origin))


def _picking(x: Tensor, selection: Selection) -> tuple[Tensor, int, list[Tensor]]:
    """The tensor, axis and indices of a gather or scatter.

    A few elements of a large view are named in `x` itself. By way of the view, each write and each gradient would
    cost as much as all of it.
    """
    window, lengths, indices, axes, start, _ = selection
    others = [axis for axis in range(len(lengths)) if axis not in axes]
    picks, size = shape_of(indices), math.prod(lengths)
    is_plain = lengths == x.shape and axes == list(range(start, start + len(axes)))
    is_few = 0 < _SPARSE * math.prod(picks) <= math.prod(lengths[axis] for axis in axes)
    if is_plain or not is_few or size <= overwriting.MIN_REUSED_SIZE or 1 in [lengths[axis] for axis in axes]:
        return *_basic_view(x, selection), indices
    rank, after = len(others) + len(picks), (1,) * (len(others) - start)
    # The window and `lengths` differ only in axes of length 1.
    longer, named = (axis for axis, length in enumerate(lengths) if length != 1), []
    for first, count, step in window:
        axis = None if count == 1 else next(longer)
        if axis in axes:
            index = indices[axes.index(axis)]
            named.append(apply(RESHAPE, index, shape=(1,) * (rank - index.ndim - len(after)) + index.shape + after))
        else:
            place = 0 if axis is None else others.index(axis)
            shape = () if axis is None else replace_axis((1,) * rank, place + len(picks) * (place >= start), count)
            named.append(as_tensor((first + step * np.arange(count)).reshape(shape)))
    return x, 0, named


def _gather(x: Tensor, selection: Selection) -> Tensor:
    view, axis, indices = _picking(x, selection)
    return apply(GATHER, view, *indices, axis=axis)


def _for_writing(new: TensorLike, dtype: DType) -> Tensor:
    if type(new) in (bool, int, float, complex) or isinstance(new, WeakFloat):
        return wrap(to_value(new, dtype))
    return asarray(new, dtype=dtype) if is_sequence(new) else cast(as_tensor(new), dtype)


def setitem(x: Tensor, key: Any, new: TensorLike) -> None:
    # The write travels through a view, which only an array can have.
    prepare_write(as_array(x))
    with Override(device=x.device):
        source = _for_writing(new, x.dtype)
        mask = None if isinstance(key, tuple) or source.size != 1 else as_index(key)
        if mask is not None and is_mask(mask) and mask.shape == x.shape[: mask.ndim]:
            # No shape depends on the mask, so there is no need to wait for it.
            spread = apply(RESHAPE, mask, shape=mask.shape + (1,) * (x.ndim - mask.ndim))
            number = apply(RESHAPE, source, shape=())
            with write_lock(x):
                prepare_write(x)
                write(x, where(spread, number, x)._value)
            return
        _put(x, key, source, SCATTER)


def _fitted(source: Tensor, shape: Shape, name: str) -> Tensor:
    """What is written, on the current device, in `shape` or with no axes."""
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = apply(RESHAPE, source, shape=source.shape[1:])
    check_broadcasts_to(name, source.shape, shape)
    if source.shape == shape and source.device is current_scope().device:
        return source
    return apply(FULL, source, shape=shape if source.shape else ())


def _put(x: Tensor, key: Any, source: Tensor, op: Op) -> None:
    selection, name = select(x, key), "setitem" if op is SCATTER else op.name
    if selection.indices:
        view, axis, indices = _picking(x, selection)
        new = _fitted(source, selected_shape(view.shape, indices, axis), name)
        modify(view, Change(op, [new._value, *[index._value for index in indices]], {"axis": axis}))
        return
    new, window = _fitted(source, selection.shape, name), selection.window
    if root_of(new) is root_of(x):
        # A snapshot may hold other numbers than its place does by now.
        here, there = place_in_root(x), None if isinstance(root_of(x), Store) else place_in_root(new)
        if op is SCATTER and here and there and (here := here.slice(window)) and here.squeeze() == there.squeeze():
            # This ends every `x[key] += y`, whose view has carried the write already.
            return check_writable(x)
        new = apply(COMPACT, new)
    shape = tuple(count for _, count, _ in window)
    new = apply(RESHAPE, new, shape=shape) if new.shape not in ((), shape) else new
    modify(x, Change(UPDATE if op is SCATTER else ADD_TO_WINDOW, [new._value], {"window": window}))


def add_at(x: Tensor, key: Any, values: TensorLike) -> None:
    """`x[key] += values`, except that a position which is named twice gets both, as from `np.add.at`."""
    prepare_write(as_array(x))
    given = promote(x.dtype, kind_of(values)) if is_weak(values) else as_tensor(values).dtype
    if not np.can_cast(given, x.dtype, "same_kind") and not (dtypes.is_float(given) and dtypes.is_float(x.dtype)):
        raise DTypeError(f"scatter_add: {given} values cannot be added to {describe(x)}. Use astype.")
    with Override(device=x.device):
        _put(x, key, _for_writing(values, x.dtype), ADD_AT)


def scatter_add(x: TensorLike, index: Any, values: TensorLike, /) -> Tensor:
    """A copy of `x` with `values` added at `x[index]`. Any index will do, and repeated positions add up."""
    result = asarray(x, copy=True)
    add_at(result, index, values)
    return result


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor if there is no axis."""
    x = reshape(x, -1) if axis is None else as_tensor(x)
    before = (slice(None),) * as_axis("take", axis or 0, x.ndim)
    return _gather(x, select(x, (*before, _integers("take", indices))))


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    """For each line along `axis`, the elements that the same line of `indices` names."""
    x, chosen = as_tensor(x), _integers("take_along_axis", indices)
    along = as_axis("take_along_axis", axis, x.ndim)
    if chosen.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: expected indices with {x.ndim} axes, got shape {chosen.shape}.")
    broadcast("take_along_axis", replace_axis(x.shape, along, 1), chosen.shape)
    chosen = checked(chosen, x, along)
    grids = [iota(replace_axis((1,) * x.ndim, i, n), chosen.device) for i, n in enumerate(x.shape)]
    return order.elementwise(apply(GATHER, x, *grids[:along], chosen, *grids[along + 1 :], axis=0), chosen)


def _integers(name: str, indices: TensorLike) -> Tensor:
    index = as_index(np.asarray(indices) if isinstance(indices, int | np.integer) else indices)
    if not isinstance(index, Tensor) or index.dtype.kind == "b":
        raise IndexingError(f"{name}: expected integer indices, got {indices!r}.")
    return index
