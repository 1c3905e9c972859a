"""`pad`, composed of slices and joins."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, as_axis, replace_axis
from tensorrt_lite._core.dispatch import COPY, apply, as_tensor
from tensorrt_lite._core.order import fortran_if
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import FULL, asarray, home_of, linspace, numbers_of
from tensorrt_lite._ops.elementwise import arithmetic
from tensorrt_lite._ops.elementwise.logic import cast, isnan, where
from tensorrt_lite._ops.handles.views import as_array, is_fortran
from tensorrt_lite._ops.shape.arranging import part_along
from tensorrt_lite._ops.shape.shaping import BROADCAST, EMBED, UPDATE, concat, flip, moveaxis, squeeze
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._ops.statistics.sorting import sort
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError

# Each of these functions gives what follows `x` along `axis`, in a shape that broadcasts to `width` slices.
# `option` is the mode's keyword argument, for this end of this axis.


def _constant(x: Tensor, axis: int, width: int, option: Tensor) -> Tensor:
    return option


def _edge(x: Tensor, axis: int, width: int = 1, option: None = None) -> Tensor:
    return part_along(x, axis, x.shape[axis] - 1, 1)


def _ramp(x: Tensor, axis: int, width: int, option: Tensor) -> Tensor:
    inward = linspace(option, squeeze(_edge(x, axis), axis), width, endpoint=False, dtype=x.dtype)
    return moveaxis(flip(inward, axis=0), 0, axis)


def _periodic(mode: str, x: Tensor, axis: int, width: int, option: str | None) -> Tensor:
    length, skipped = x.shape[axis], int(mode == "reflect")
    if length == 1:
        return x
    # What has been added so far is whole periods, so a pad that is wider than `x` can double at each turn.
    while True:
        count = min(x.shape[axis] - skipped, length + width - x.shape[axis])
        piece = part_along(x if mode == "wrap" else flip(x, axis=axis), axis, skipped, count)
        piece = cast(2 * _edge(x, axis) - piece, x.dtype) if option == "odd" else piece
        if count == width:
            return piece
        x = concat([x, piece], axis=axis)
        if x.shape[axis] == length + width:
            return part_along(x, axis, length, width)


def _median(x: Tensor, axis: int, *, keepdims: bool) -> Tensor:
    ordered, length = sort(x, axis=axis), x.shape[axis]
    middle = reductions.mean(part_along(ordered, axis, (length - 1) // 2, 2 - length % 2), axis, keepdims=keepdims)
    return where(isnan(_edge(ordered, axis)), np.nan, middle)


def _statistic(function: Callable[..., Tensor], x: Tensor, axis: int, width: int, option: int | None) -> Tensor:
    count = x.shape[axis] if option is None else min(option, x.shape[axis])
    if not count:
        raise ArgumentError("pad: a stat_length of 0 leaves nothing to take a statistic of.")
    value = function(part_along(x, axis, x.shape[axis] - count, count), axis, keepdims=True)
    return cast(arithmetic.round(value) if x.dtype.kind in "iu" else value, x.dtype)


# Each mode's function, and the keyword argument that it takes.
_MODES: dict[str, tuple[Callable[..., Tensor], str | None]] = {
    "constant": (_constant, "constant_values"),
    "empty": (_constant, None),
    "edge": (_edge, None),
    "linear_ramp": (_ramp, "end_values"),
    "reflect": (functools.partial(_periodic, "reflect"), "reflect_type"),
    "symmetric": (functools.partial(_periodic, "symmetric"), "reflect_type"),
    "wrap": (functools.partial(_periodic, "wrap"), None),
    "maximum": (functools.partial(_statistic, reductions.max), "stat_length"),
    "minimum": (functools.partial(_statistic, reductions.min), "stat_length"),
    "mean": (functools.partial(_statistic, reductions.mean), "stat_length"),
    "median": (functools.partial(_statistic, _median), "stat_length"),
}


def _check_pairs(name: str, shape: Shape, ndim: int) -> None:
    if len(shape) > 2 or any(n not in (1, full) for n, full in zip(reversed(shape), (2, ndim), strict=False)):
        raise ShapeError(
            f"pad: expected {name} as one value, one (before, after) pair or a pair for each of {ndim} axes, "
            f"got shape {shape}."
        )


def _counts(name: str, given: Any, ndim: int) -> list[list[int]]:
    """A pair of counts for each axis."""
    if isinstance(given, Mapping):
        pairs = {as_axis("pad", axis, ndim): _counts(name, pair, 1)[0] for axis, pair in given.items()}
        return [pairs.get(axis, [0, 0]) for axis in range(ndim)]
    counts = numbers_of(as_tensor(given), "pad")
    if not counts.size and not ndim:
        return []
    if counts.dtype.kind not in "iu":
        raise ArgumentTypeError(f"pad: expected integers as {name}, got {given!r}.")
    _check_pairs(name, counts.shape, ndim)
    if (counts < 0).any():
        raise ArgumentError(f"pad: {name} cannot be negative, got {given!r}. Slice to crop.")
    return np.broadcast_to(counts, (ndim, 2)).tolist()  # type: ignore[no-any-return]


def _constants(x: Tensor, given: TensorLike) -> Tensor:
    # NumPy refuses a number that the dtype cannot hold, except that it wraps one into an unsigned dtype.
    return cast(asarray(given, dtype=None if x.dtype.kind == "u" else x.dtype, device=home_of(x)), x.dtype)


def _options(x: Tensor, keyword: str | None, given: Any) -> Any:
    """A pair of values of a mode's keyword argument for each axis."""
    if keyword in ("constant_values", "end_values"):
        given = 0 if given is None else given
        values = _constants(x, given) if keyword == "constant_values" else asarray(given, device=home_of(x))
        _check_pairs(keyword, values.shape, x.ndim)
        return apply(BROADCAST, values, shape=(x.ndim, 2))
    if keyword == "stat_length" and given is not None:
        return _counts(keyword, given, x.ndim)
    if given not in (None, "even", "odd"):
        raise ArgumentError(f"pad: expected reflect_type 'even' or 'odd', got {given!r}.")
    return [(given, given)] * x.ndim


def _framed(x: Tensor, widths: list[list[int]], fill: TensorLike) -> Tensor:
    """`x` amid one value, with one copy for all axes."""
    window = tuple((before, length, 1) for (before, _), length in zip(widths, x.shape, strict=True))
    shape = tuple(sum(pair) + length for pair, length in zip(widths, x.shape, strict=True))
    if fill is None or (type(fill) is int and fill == 0):
        return apply(EMBED, x, window=window, shape=shape)
    background = apply(FULL, _constants(x, fill), shape=shape)
    return apply(UPDATE, background, x, window=window)


def pad(
    x: TensorLike,
    /,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: TensorLike = None,
    end_values: TensorLike = None,
    stat_length: Any = None,
    reflect_type: str | None = None,
) -> Tensor:
    """`x` extended at both ends of each axis, with the modes and arguments of `numpy.pad`.

    Gradients reach `x`, `constant_values` and `end_values`. The mode "empty" pads with zeros.
    """
    if not isinstance(mode, str) or mode not in _MODES:
        raise ArgumentError(f"pad: {mode!r} is not a mode. Use one of: {', '.join(_MODES)}.")
    x, (extend, keyword) = as_tensor(x), _MODES[mode]
    keywords = {
        "constant_values": constant_values,
        "end_values": end_values,
        "stat_length": stat_length,
        "reflect_type": reflect_type,
    }
    if stray := [name for name, value in keywords.items() if value is not None and name != keyword]:
        raise ArgumentError(f"pad: the mode {mode!r} takes no {stray[0]}.")
    widths, given = _counts("pad_width", pad_width, x.ndim), keywords.get(keyword or "")
    if extend is _constant and not isinstance(given, list | tuple) and (given is None or not as_tensor(given).ndim):
        return as_array(fortran_if(_framed(x, widths, given), is_fortran(x)))
    dtype, was_fortran = x.dtype, is_fortran(x)
    # These modes repeat elements, whose gradients are added up over several ops and should be rounded once.
    is_repeating = mode in ("edge", "reflect", "symmetric", "wrap") and reflect_type != "odd"
    x = cast(apply(COPY, x), dtypes.accumulator(dtype) if is_repeating else dtype)
    for axis, ((before, after), (first, last)) in enumerate(zip(widths, _options(x, keyword, given), strict=True)):
        if not before and not after:
            continue
        if not x.shape[axis] and extend is not _constant:
            raise ShapeError(f"pad: axis {axis} of shape {x.shape} is empty, so only a constant can extend it.")
        ends = [
            apply(BROADCAST, extend(side, axis, width, option), shape=replace_axis(x.shape, axis, width))
            if width
            else part_along(x, axis, 0, 0)
            for side, width, option in ((flip(x, axis=axis), before, first), (x, after, last))
        ]
        x = concat([flip(ends[0], axis=axis), x, ends[1]], axis=axis)
    return as_array(fortran_if(cast(x, dtype), was_fortran))
