"""Shapes, axes, and the description of an array that has no data."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, AxisError, ShapeError

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None
# NumPy's limit.
MAX_AXES = 64


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


def describe(array: Shaped) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def count_bytes(array: Shaped) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def as_integers(name: str, numbers: Any) -> tuple[int, ...]:
    """Read one integer or a sequence of them."""
    try:
        if isinstance(numbers, Iterable) and getattr(numbers, "ndim", None) != 0:
            return tuple(map(operator.index, numbers))
        return (operator.index(numbers),)
    except TypeError as error:
        if type(error) is not TypeError:
            raise
        raise ArgumentTypeError(f"{name}: expected an integer or integers, got {numbers!r}.") from None


def as_integer(name: str, what: str, number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError as error:
        if type(error) is not TypeError:
            raise
        raise ArgumentTypeError(f"{name}: expected one integer as {what}, got {number!r}.") from None


def as_shape(name: str, shape: Any) -> Shape:
    lengths = as_integers(name, shape)
    if lengths and min(lengths) < 0:
        raise ShapeError(f"{name}: a shape cannot have a negative length, got {lengths}.")
    return lengths


def as_axis(name: str, axis: int, ndim: int) -> int:
    axis = as_integer(name, "the axis", axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"{name}: axis {axis} is out of range for a tensor of {ndim} dimensions.")
    return axis % ndim


def as_axes(name: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """Return distinct, non-negative axes in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int and -ndim <= axes < ndim:
        return (axes % ndim,)
    result = tuple(as_axis(name, axis, ndim) for axis in as_integers(name, axes))
    if len(set(result)) != len(result):
        raise ArgumentError(f"{name}: the axes {axes} repeat. Name each axis once.")
    return result


def broadcast(name: str, *shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape == result or not shape:
            continue
        if not result:
            result = shape
            continue
        pairs = list(zip(pad_left(result, len(shape)), pad_left(shape, len(result)), strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise ShapeError(
                f"{name}: the shapes {' and '.join(map(str, shapes))} do not broadcast. "
                "Counted from the last axis, lengths must be equal or 1."
            )
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def check_broadcasts_to(name: str, shape: Shape, target: Shape) -> None:
    if broadcast(name, shape, target) != target:
        raise ShapeError(f"{name}: a value of shape {shape} does not broadcast to shape {target}.")


def pad_left(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def replace_axis(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def last_two_swapped(ndim: int) -> tuple[int, ...]:
    """The order of axes that transposes each matrix of a batch."""
    return (*range(ndim - 2), ndim - 1, ndim - 2)
