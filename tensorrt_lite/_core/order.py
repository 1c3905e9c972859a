"""The memory order that NumPy would give a tensor, which decides what `reshape` copies and how a sum is grouped.

A handle's `_strides` count elements, and are None for C's order. They need not be those of its buffer, which a GPU or a
compiled kernel lays out as it likes. NumPy's rules for a result's order are many, so NumPy itself is asked: the same
function is run once on arrays of at most two elements a side.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base.layout import Layout, Strides
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.sequences import is_cupy_array
from tensorrt_lite._core.tensor import Tensor

_NUMBERS = frozenset([bool, int, float, complex, list, tuple])


def unless_in_c_order(shape: Shape, strides: Sequence[int]) -> Strides:
    kept = tuple([0 if length == 1 else abs(stride) for length, stride in zip(shape, strides, strict=True)])
    longer = [stride for length, stride in zip(shape, kept, strict=True) if length != 1]
    is_falling = all(outer > inner > 0 for outer, inner in itertools.pairwise(longer))
    return None if is_falling or 0 in shape else kept


def outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def packed(shape: Shape, axes: Sequence[int]) -> Strides:
    """The strides of a new array whose `axes` lie in memory from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis], step = step, step * shape[axis]
    return unless_in_c_order(shape, strides)


@functools.lru_cache(maxsize=1024)
def strides_in(layout: Layout) -> Strides:
    return unless_in_c_order(layout.shape, [axis.stride for axis in layout.axes])


@functools.lru_cache(maxsize=1024)
def _in_elements(shape: Shape, strides: tuple[int, ...], itemsize: int) -> Strides:
    return unless_in_c_order(shape, [stride // itemsize for stride in strides])


def strides_of_array(array: Any) -> Strides:
    """The order of an array that NumPy itself has made or taken."""
    return None if array.ndim < 2 else _in_elements(array.shape, array.strides, array.itemsize)


def strides_of(operand: Any) -> Strides:
    if isinstance(operand, Tensor):
        return operand._strides
    if type(operand) in _NUMBERS or len(getattr(operand, "shape", ())) < 2:
        return None
    if not isinstance(operand, np.ndarray) and not is_cupy_array(operand):
        # A data frame keeps its columns whole.
        return strides_of(np.asarray(operand)) if hasattr(operand, "columns") else None
    return None if operand.flags.c_contiguous else unless_in_c_order(operand.shape, operand.strides)


def _miniature(shape: Shape, strides: Strides) -> Any:
    small = tuple([min(length, 2) for length in shape])
    if strides is None:
        return np.zeros(small, np.intp)
    sizes = sorted({0, *map(abs, strides)})
    steps = [(1 << sizes.index(abs(stride))) >> 1 for stride in strides]
    memory = np.zeros(sum(steps) + 1, np.intp)
    return np.ndarray(small, np.intp, memory, 0, [step * memory.itemsize for step in steps])


@functools.lru_cache(maxsize=4096)
def _answer(imitate: Callable[..., Any], shape: Shape, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Strides:
    if 0 in shape or len(shape) - shape.count(1) < 2 or any(0 in lengths for lengths, _ in operands):
        return None
    return packed(shape, outermost_first(imitate(*itertools.starmap(_miniature, operands), *options).strides))


def _shape_of(operand: Any) -> Shape:
    if isinstance(operand, list | tuple) and operand:
        return (len(operand), *_shape_of(operand[0]))
    return tuple(getattr(operand, "shape", ()))


def ordered(result: Tensor, imitate: Callable[..., Any], operands: Sequence[Any], *options: Hashable) -> Tensor:
    """Give a new tensor the order of `imitate(*operands, *options)`, which is NumPy code that lasts, so no lambda."""
    known = tuple([(_shape_of(x), strides_of(x)) for x in operands])
    result._strides = _answer(imitate, result.shape, known, options)
    return result


def _iterated(*arrays: Any) -> Any:
    return np.nditer([*arrays, None]).operands[-1]


def elementwise(result: Tensor, *operands: Any) -> Tensor:
    """Give a new tensor the order of a ufunc's result."""
    for x in operands:
        if x._strides if type(x) is Tensor else strides_of(x):
            return ordered(result, _iterated, operands)
    return result


def fortran_if(result: Tensor, is_fortran: bool) -> Tensor:
    """Give a new tensor Fortran's order or C's."""
    result._strides = packed(result.shape, range(result.ndim)[::-1]) if is_fortran else None
    return result


def iterated_axes(x: Tensor) -> list[int]:
    """The axes as NumPy loops over them, from the outermost to the innermost."""
    strides = x._strides and _answer(_iterated, x.shape, ((x.shape, x._strides),), ())
    if strides is None:
        return list(range(x.ndim))
    return sorted(outermost_first(strides), key=lambda axis: x.shape[axis] != 1)


@functools.lru_cache(maxsize=1024)
def _kept(shape: Shape, strides: tuple[int, ...]) -> Strides:
    return packed(shape, outermost_first(strides)) if len(shape) == len(strides) else None


def row_like(result: Tensor, whole: Tensor) -> Tensor:
    """Give a new tensor the order of a part of `whole` along the first axis."""
    result._strides = whole._strides and _kept(result.shape, whole._strides[1:])
    return result


def like(result: Tensor, original: Any) -> Tensor:
    """Give a new tensor the order of an operand with as many axes, as `order="K"` does."""
    strides = strides_of(original)
    result._strides = strides and _kept(result.shape, strides)
    return result
