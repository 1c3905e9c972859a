"""Reading an index of NumPy's: what it selects, as a window and index tensors."""

from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensorrt_lite._base.layout import Window
from tensorrt_lite._base.shapes import Shape, broadcast
from tensorrt_lite._core.dispatch import as_tensor
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.indexing.gather_scatter import check_index
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, Error, IndexingError, ShapeError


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
