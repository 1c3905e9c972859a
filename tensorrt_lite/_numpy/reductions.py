"""Totals, extrema and moments, over all elements or over those that `where` picks or that are not NaN."""

import math
from collections.abc import Callable
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import into, mask_for, named
from tensorrt_lite._numpy.operands import beside, tensor
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise import arithmetic, logic
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape import shaping
from tensorrt_lite._ops.statistics import reductions, sets
from tensorrt_lite.errors import ArgumentError

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "max", "mean", "min", "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean",
    "nanmin", "nanprod", "nanstd", "nansum", "nanvar", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip


def _counted(name: str, x: Tensor, where: Any) -> Tensor | None:
    """Which elements take part, or None if all do."""
    mask = None if where is True else mask_for(name, x, where)
    if name.startswith("nan") and dtypes.is_differentiable(x.dtype):
        return x == x if mask is None else mask & (x == x)
    return mask


def _filled_in(name: str, x: Tensor, where: Any, neutral: bool) -> Tensor:
    """`x`, with `neutral` in place of the elements that take no part."""
    mask = _counted(name, x, where)
    return x if mask is None else logic.where(mask, x, neutral)


def _total(name: str, fold: Callable[..., Tensor], combine: Callable[..., Tensor], neutral: bool) -> Any:
    counts_nan = not name.startswith("nan")

    def total(
        a: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        if type(a) is Tensor and where is True and initial is None and out is None and counts_nan:
            return fold(a, axis, dtype=dtype, keepdims=keepdims)
        x = _filled_in(name, tensor(a), where, neutral)
        result = fold(x, axis, dtype=dtype, keepdims=keepdims)
        return into(name, out, result if initial is None else combine(result, beside(x, initial, result.dtype)))

    return shortened(named(name, total))


sum, nansum = (_total(name, reductions.sum, arithmetic.add, False) for name in ("sum", "nansum"))
prod, nanprod = (_total(name, reductions.prod, arithmetic.multiply, True) for name in ("prod", "nanprod"))


def _extremum(name: str, fold: Callable[..., Tensor], worst: float) -> Any:
    def extremum(
        a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Tensor:
        x = tensor(a)
        mask = _counted(name, x, where)
        if initial is not None:
            axes, first = as_axes(name, axis, x.ndim), beside(x, initial, x.dtype)
            rows = reductions.lanes(x if mask is None else logic.where(mask, x, first), axes)
            result = fold(shaping.concat([rows, full((*rows.shape[:-1], 1), first)], axis=-1), -1)
            return into(name, out, shaping.expand_dims(result, axes) if keepdims else result)
        if where is not True:
            raise ArgumentError(f"{name}: `where` may leave nothing to compare, so it needs `initial`.")
        if mask is None:
            return into(name, out, fold(x, axis, keepdims=keepdims))
        result = fold(logic.where(mask, x, worst), axis, keepdims=keepdims)
        return into(name, out, logic.where(reductions.any(mask, axis, keepdims=keepdims), result, math.nan))

    return shortened(named(name, extremum))


max, amax, nanmax = (_extremum(name, reductions.max, -math.inf) for name in ("max", "amax", "nanmax"))
min, amin, nanmin = (_extremum(name, reductions.min, math.inf) for name in ("min", "amin", "nanmin"))


def _position(name: str, find: Callable[..., Tensor], worst: float) -> Any:
    def position(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
        x = tensor(a)
        if (mask := _counted(name, x, True)) is not None:
            is_empty = ~reductions.any(mask, axis, keepdims=True)
            x = refusing(logic.where(mask, x, worst), is_empty, f"{name} has no answer for a slice that is all NaN.")
        return into(name, out, find(x, axis, keepdims=keepdims))

    return shortened(named(name, position))


argmax, nanargmax = (_position(name, reductions.argmax, -math.inf) for name in ("argmax", "nanargmax"))
argmin, nanargmin = (_position(name, reductions.argmin, math.inf) for name in ("argmin", "nanargmin"))


def _truth(name: str, fold: Callable[..., Tensor], neutral: bool) -> Any:
    def truth(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Tensor:
        return into(name, out, fold(_filled_in(name, tensor(a), where, neutral), axis, keepdims=keepdims))

    return shortened(named(name, truth))


any, all = _truth("any", reductions.any, False), _truth("all", reductions.all, True)


def _running(name: str, accumulate: Callable[..., Tensor], neutral: bool) -> Any:
    def running(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        x = shaping.reshape(tensor(a), -1) if axis is None else tensor(a)
        return into(name, out, accumulate(_filled_in(name, x, True, neutral), axis=axis, dtype=dtype))

    return shortened(named(name, running))


cumsum, nancumsum = (_running(name, reductions.cumulative_sum, False) for name in ("cumsum", "nancumsum"))
cumprod, nancumprod = (_running(name, reductions.cumulative_prod, True) for name in ("cumprod", "nancumprod"))


def _cumulative(accumulate: Callable[..., Tensor]) -> Any:
    def cumulative(
        x: Any, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Tensor:
        result = accumulate(tensor(x), axis=axis, dtype=dtype, include_initial=include_initial)
        return into(accumulate.__name__, out, result)

    return named(accumulate.__name__, cumulative)


cumulative_sum, cumulative_prod = _cumulative(reductions.cumulative_sum), _cumulative(reductions.cumulative_prod)


def _mean_of(x: Tensor, mask: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    count = reductions.sum(mask, axis, dtype=dtypes.real_part(x.dtype), keepdims=keepdims)
    return reductions.sum(logic.keep_where(mask, x), axis, keepdims=keepdims) / count


def _mean(name: str) -> Any:
    def mean(
        a: Any, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Tensor:
        x = tensor(a)
        if (mask := _counted(name, x, where)) is None:
            return into(name, out, reductions.mean(x, axis, dtype=dtype, keepdims=keepdims))
        x, dtype = reductions.widened(x, dtype)
        return into(name, out, logic.cast(_mean_of(x, mask, axis, keepdims), dtype))

    return shortened(named(name, mean))


mean, nanmean = _mean("mean"), _mean("nanmean")


def _spread(name: str) -> Any:
    def spread(
        a: Any,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Tensor:
        if correction is not None and ddof != 0:
            raise ArgumentError(f"{name}: `ddof` and `correction` mean the same. Give one of them.")
        x, lost = tensor(a), ddof if correction is None else correction
        mask = _counted(name, x, where)
        if mask is None and mean is None and dtype is None:
            plain = reductions.std if name.endswith("std") else reductions.var
            return into(name, out, plain(x, axis, correction=lost, keepdims=keepdims))
        mask = mask_for(name, x, True) if mask is None else mask
        x, dtype = reductions.widened(x, dtype)
        centred = logic.keep_where(mask, x - (_mean_of(x, mask, axis, True) if mean is None else beside(x, mean)))
        freedom = reductions.sum(mask, axis, dtype=dtypes.real_part(centred.dtype), keepdims=keepdims) - lost
        freedom = logic.where(freedom > 0, freedom, math.nan if name.startswith("nan") else 0)
        dtype = dtypes.real_part(dtype)
        if name.endswith("std"):
            return into(name, out, reductions.length(centred, as_axes(name, axis, x.ndim), keepdims, dtype, freedom))
        return into(name, out, logic.cast(reductions.sum_of_squares(centred, axis, keepdims) / freedom, dtype))

    return shortened(named(name, spread))


var, std, nanvar, nanstd = (_spread(name) for name in ("var", "std", "nanvar", "nanstd"))


def ptp(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    x = tensor(a)
    return into("ptp", out, max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims))


def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sets.count_nonzero(tensor(a), axis=axis, keepdims=keepdims)
