"""What each op needs of its inputs and params. Ops trust their callers, and a file is not one to trust.

A rule's keyword-only parameters are the op's params, whose types have been checked by name. It holds the op to
what its callers guarantee, so that its kernel gives just what `infer` says, and its view stays inside its buffer.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Window
from tensorrt_lite._base.shapes import Shape, broadcast, describe, replace_axis
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._saving.fields import check_shape, need, need_alike

Rule: TypeAlias = Callable[..., None]
Axes: TypeAlias = tuple[int, ...]

# Beyond it the factorial overflows.
MAX_POLYGAMMA_ORDER = 170

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def need_one_dtype(*inputs: Symbol) -> None:
    need(len({x.dtype for x in inputs}) == 1, "its inputs should have one dtype")


def _need_axes(x: Symbol, axes: Sequence[int]) -> None:
    is_sound = len(set(axes)) == len(axes) and all(0 <= axis < len(x.shape) for axis in axes)
    need(is_sound, f"{tuple(axes)} are not distinct axes of {describe(x)}")


def _window_shape(window: Window, shape: Shape) -> Shape:
    need(len(window) == len(shape), f"a window of {len(window)} axes does not fit shape {shape}")
    for (start, count, step), length in zip(window, shape, strict=True):
        ends = (start, start + (count - 1) * step)
        is_inside = all(0 <= end < length for end in ends) if count else 0 <= start <= length
        need(step and count >= 0 and is_inside, f"the window {window} does not lie inside shape {shape}")
    return tuple(count for _, count, _ in window)


@rule("copy", "compact", "stop_gradient", "barrier")
def as_inferred(*inputs: Symbol) -> None:
    """Also the rule of every elementwise op that has no params."""


@rule("broadcast_to", "full", "iota")
def _to_a_shape(*inputs: Symbol, shape: Shape) -> None:
    pass


@rule("astype")
def _astype(x: Symbol, *, dtype: DType) -> None:
    need(x.dtype.kind != "c" or dtype.kind in "cb", "it would drop an imaginary part")


@rule("check_argument")
def _check_argument(x: Symbol, verdict: Symbol, *, message: str) -> None:
    pass


@rule("check_index")
def _check_index(x: Symbol, *, lowest: int, length: int) -> None:
    need(x.dtype.kind in "biu", f"an index cannot be {x.dtype}")
    need(-length <= lowest <= 0 and (length or not x.size), f"{lowest} up to {length} is no range of indices")


@rule("polygamma")
def _polygamma(x: Symbol, *, order: int) -> None:
    need(1 <= order <= MAX_POLYGAMMA_ORDER, f"the order should be from 1 to {MAX_POLYGAMMA_ORDER}, got {order}")


@rule("stand_in")
def _stand_in(x: Symbol, original: Symbol) -> None:
    need_alike("inputs", [original], [x])


@rule("update_part")
def _update_part(x: Symbol, new: Symbol, *, part: str) -> None:
    need(x.dtype.kind == "c" and new.dtype.kind != "c", "expected a complex tensor and a real part")


@rule("reshape")
def _reshape(x: Symbol, *, shape: Shape) -> None:
    need(math.prod(shape) == x.size, f"{describe(x)} cannot take shape {shape}")


@rule("permute_dims")
def _permute(x: Symbol, *, order: Axes) -> None:
    need(sorted(order) == list(range(len(x.shape))), f"{order} is not an order of the axes of {describe(x)}")


@rule("roll")
def _roll(x: Symbol, *, shifts: Axes) -> None:
    need(len(shifts) == len(x.shape), f"expected a shift for each axis of {describe(x)}, got {shifts}")


@rule("slice")
def _slice(x: Symbol, *, window: Window) -> None:
    _window_shape(window, x.shape)


@rule("embed")
def _embed(x: Symbol, *, window: Window, shape: Shape) -> None:
    need(_window_shape(window, shape) == x.shape, f"{describe(x)} does not fill the window {window}")


@rule("update_slice", "add_to_slice")
def _update_slice(x: Symbol, new: Symbol, *, window: Window) -> None:
    _window_shape(window, x.shape)
    need_one_dtype(x, new)


@rule("concat")
def _concat(*parts: Symbol, axis: int, starts: Axes) -> None:
    need_one_dtype(*parts)
    for part in parts:
        _need_axes(part, [axis])
    need(len({replace_axis(part.shape, axis, 0) for part in parts}) == 1, f"shapes may differ on axis {axis} only")
    true_starts = (0, *itertools.accumulate(part.shape[axis] for part in parts))
    need(starts == true_starts, "its starts are not those of its parts")


def _reduction(takes: Callable[[DType, DType], bool]) -> Rule:
    def check(x: Symbol, *, axes: Axes, keepdims: bool, dtype: DType) -> None:
        _need_axes(x, axes)
        need(list(axes) == sorted(axes), f"the axes {axes} are out of order")
        need(takes(x.dtype, dtype), f"it cannot take {x.dtype} to {dtype}")

    return check


rule("sum", "prod")(_reduction(lambda given, result: result.kind == "c" or given.kind != "c"))
rule("max", "min")(_reduction(lambda given, result: result == given))
rule("any", "all")(_reduction(lambda given, result: result == dtypes.bool_))


@rule("argmax", "argmin", "cumsum", "cumprod", "sort")
def _along_an_axis(x: Symbol, *, axis: int) -> None:
    _need_axes(x, [axis])


@rule("prod_slopes", "cumprod_gradient", "cumprod_tangent")
def _product_derivative(weights: Symbol, x: Symbol, *, axis: int) -> None:
    _need_axes(x, [axis])
    need_one_dtype(weights, x)
    need(dtypes.is_differentiable(x.dtype) and len(weights.shape) == len(x.shape), "expected floats of one rank")


@rule("length")
def _length(x: Symbol, *, axes: Axes) -> None:
    _need_axes(x, axes)
    need(dtypes.is_differentiable(x.dtype), f"{describe(x)} has no length")


@rule("argsort")
def _argsort(x: Symbol, *, axis: int, stable: bool) -> None:
    _need_axes(x, [axis])


@rule("searchsorted")
def _searchsorted(table: Symbol, x: Symbol, *, side: str) -> None:
    need(table.shape and x.shape, "its inputs need an axis")
    need_one_dtype(table, x)


def _need_indices(indices: Sequence[Symbol], lengths: Shape) -> Shape:
    """Their numbers are seen to in `positions.py`."""
    need(indices and len(indices) == len(lengths), "expected one or more indices, each with an axis to index")
    need(all(index.dtype == np.int64 for index in indices), "indices should be int64")
    shape = broadcast("indexing", *[index.shape for index in indices])
    check_shape(shape)
    need(0 in shape or 0 not in lengths, "it indexes an axis of length 0")
    return shape


@rule("gather")
def _gather(x: Symbol, *indices: Symbol, axis: int) -> None:
    _need_indices(indices, x.shape[axis : axis + len(indices)])


@rule("scatter", "scatter_add")
def _scatter(x: Symbol, new: Symbol, *indices: Symbol, axis: int) -> None:
    end = axis + len(indices)
    check_shape((*x.shape[:axis], *_need_indices(indices, x.shape[axis:end]), *x.shape[end:]))
    need_one_dtype(x, new)


@rule("is_last_write")
def _is_last_write(*indices: Symbol, lengths: Shape, shared: int) -> None:
    shape = _need_indices(indices, lengths)
    need(shared <= len(shape), f"its indices have fewer than {shared} axes")
    check_shape((math.prod(shape[:shared]), *lengths))


def _need_signal(x: Symbol, axes: Axes) -> None:
    _need_axes(x, axes)
    need(axes and all(x.shape[axis] for axis in axes), "expected one or more axes, none of them empty")


@rule("fft")
def _fft(x: Symbol, *, axes: Axes, inverse: bool, norm: str) -> None:
    _need_signal(x, axes)


@rule("rfft")
def _rfft(x: Symbol, *, axes: Axes, norm: str) -> None:
    _need_signal(x, axes)


@rule("irfft")
def _irfft(x: Symbol, *, axes: Axes, length: int, norm: str) -> None:
    _need_signal(x, axes)
    need(length and x.shape[axes[-1]] == length // 2 + 1, f"{describe(x)} is no spectrum of {length} numbers")


def param_names(check: Any) -> list[str]:
    code = check.__code__
    return list(code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount])
