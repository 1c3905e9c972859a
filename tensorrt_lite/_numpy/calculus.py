"""Differences, sums and interpolation of sampled functions."""

import math
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes, as_axis
from tensorrt_lite._core import order
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import check_cast, one_of
from tensorrt_lite._numpy.operands import beside, inexact, operand, tensor, tensors
from tensorrt_lite._numpy.shaping import ravel
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.elementwise import arithmetic, logic
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.inspection import is_weak, kind_of
from tensorrt_lite._ops.shape import arranging, shaping
from tensorrt_lite._ops.statistics import sorting
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


@shortened
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n == 0:
        return viewed(a)
    return arranging.diff(tensor(a), axis=axis, n=n, prepend=operand(prepend), append=operand(append))


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tensor:
    x = ravel(ary)
    parts = [ravel(beside(x, part)) for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    for part in parts:
        check_cast("ediff1d", part.dtype, x.dtype, "same_kind")
    return shaping.concat([cast(part, x.dtype) for part in parts])


def _even_slopes(f: Tensor, step: Any, edge_order: int) -> list[Tensor]:
    inside = (f[..., 2:] - f[..., :-2]) / (2.0 * step)
    if edge_order == 1:
        return [(f[..., 1:2] - f[..., :1]) / step, inside, (f[..., -1:] - f[..., -2:-1]) / step]
    first = -1.5 * f[..., :1] + 2.0 * f[..., 1:2] - 0.5 * f[..., 2:3]
    return [first / step, inside, (0.5 * f[..., -3:-2] - 2.0 * f[..., -2:-1] + 1.5 * f[..., -1:]) / step]


def _uneven_slopes(f: Tensor, places: Tensor, edge_order: int) -> list[Tensor]:
    """The slopes of the parabola through each three neighbours."""
    steps = diff(places)
    chords = diff(f) / steps
    bends = diff(chords) / (steps[1:] + steps[:-1])
    first, inside, last = chords[..., :1], chords[..., :-1] + bends * steps[:-1], chords[..., -1:]
    if edge_order == 1:
        return [first, inside, last]
    return [first - bends[..., :1] * steps[:1], inside, last + bends[..., -1:] * steps[-1:]]


def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    one_of("gradient", "edge_order", edge_order, 1, 2)
    x = inexact(tensors(f, *[part for part in varargs if isinstance(part, Tensor)])[0])
    axes, spacings = as_axes("gradient", axis, x.ndim), [s if is_weak(s) else inexact(beside(x, s)) for s in varargs]
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or [1.0]) * len(axes)
    if len(spacings) != len(axes):
        raise ArgumentTypeError(f"gradient: expected one spacing, or one for each of {len(axes)} axes.")
    results = []
    for along, spacing in zip(axes, spacings, strict=True):
        length, shape = x.shape[along], () if is_weak(spacing) else spacing.shape
        if length <= edge_order:
            raise ShapeError(f"gradient: axis {along} needs at least {edge_order + 1} elements, got shape {x.shape}.")
        if shape not in ((), (length,)):
            raise ShapeError(f"gradient: expected a step or {length} coordinates for axis {along}, got shape {shape}.")
        parts = (_uneven_slopes if shape else _even_slopes)(shaping.moveaxis(x, along, -1), spacing, edge_order)
        slopes = shaping.concat([shaping.moveaxis(part, -1, along) for part in parts], axis=along)
        results.append(order.like(cast(slopes, x.dtype), x))
    return results[0] if len(results) == 1 else tuple(results)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    values, *places = tensors(y, *[] if x is None else [x])
    along = as_axis("trapezoid", axis, values.ndim)
    if places and places[0].ndim == 1:
        dx = diff(places[0]).reshape(-1, *[1] * (values.ndim - 1 - along))
    elif places:
        dx = diff(places[0], axis=axis)
    before = (slice(None),) * along
    areas: Tensor = (values[(*before, slice(1, None))] + values[(*before, slice(-1))]) * operand(dx) / 2.0
    return areas.sum(axis)


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Tensor:
    x = shaping.moveaxis(phases := tensor(p), axis, -1)
    jumps, dtype = diff(x), promote(x.dtype, kind_of(period))
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (jumps + half) % period - half
    wrapped = where((wrapped == -half) & (jumps > 0) & (2 * half == period), half, wrapped)
    turns = keep_where(~(abs(jumps) < (period / 2 if discont is None else discont)), wrapped - jumps)
    result = shaping.concat([x[..., :1], x[..., 1:] + turns.cumsum(-1, dtype)], axis=-1)
    return order.ordered(fresh(shaping.moveaxis(result, -1, axis)), np.unwrap, [phases], None, int(axis))


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """At a knot, the derivative by `x` is the slope to its right, and at the last one the slope to its left."""
    at, knots, values = tensors(x, xp, fp)
    if knots.ndim != 1 or values.shape != knots.shape or not knots.size:
        raise ShapeError(f"interp: xp and fp must be vectors of one length, got {knots.shape} and {values.shape}.")
    at, knots = cast(at, dtypes.float64), cast(knots, dtypes.float64)
    values = cast(values, np.promote_types(values.dtype, dtypes.float64))
    if period is not None:
        if is_weak(period) and period == 0:
            raise ArgumentError("interp: the period cannot be 0.")
        period, left, right = abs(period), None, None
        at, order = at % period, sorting.argsort(knots % period)
        knots, values = (knots % period)[order], values[order]
        knots = shaping.concat([knots[-1:] - period, knots, knots[:1] + period])
        values = shaping.concat([values[-1:], values, values[:1]])
    is_left, is_right = at < knots[0], at > knots[-1]
    knot = arithmetic.maximum(sorting.search(knots, at, "right") - 1, 0)
    result = values[knot]
    if len(knots) > 1:
        # What is not finite stays out of the line, or it would spoil the derivatives of the other points.
        is_known, part = logic.isfinite(values), arithmetic.minimum(knot, len(knots) - 2)
        widths, offset = diff(knots), keep_where(~(is_left | is_right) & (at == at), at - knots[knot])
        line = (diff(keep_where(is_known, values)) / where(widths == 0, 1, widths))[part] * offset + result
        # Beside an infinity or a NaN the line is lost. A knot keeps its value, and elsewhere the two ends decide.
        ends = where(offset == 0, result, result + values[part + 1])
        result = where(at == at, where(logic.isnan(line) | ~(is_known[1:] & is_known[:-1])[part], ends, line), math.nan)
    result = where(is_left, values[0] if left is None else beside(at, left, values.dtype), result)
    return where(is_right, values[-1] if right is None else beside(at, right, values.dtype), result)
