"""Weighted means, covariances and quantiles."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import into, laid_out, named, refuse
from tensorrt_lite._numpy.creation import full
from tensorrt_lite._numpy.indexing import diagonal
from tensorrt_lite._numpy.operands import beside, check_rank, inexact, tensor, tensors
from tensorrt_lite._numpy.shaping import atleast_2d
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.elementwise import arithmetic
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.families import reduced_shape
from tensorrt_lite._ops.handles.views import as_array
from tensorrt_lite._ops.indexing import subscripts
from tensorrt_lite._ops.inspection import is_weak
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape import shaping
from tensorrt_lite._ops.statistics import sorting
from tensorrt_lite._ops.statistics.reductions import lanes
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "average", "corrcoef", "cov", "median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile",
]  # fmt: skip


def average(a: Any, axis: Axes = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    if weights is None:
        x = tensor(a)
        mean = x.mean(axis, keepdims=keepdims)
        return (mean, fresh(full(mean.shape, x.size / max(mean.size, 1), mean.dtype, like=x))) if returned else mean
    x, w = tensors(a, weights)
    axes, dtype = as_axes("average", axis, x.ndim), np.promote_types(dtypes.inexact(x.dtype), w.dtype)
    if w.shape != x.shape:
        if axis is None or w.shape != tuple(x.shape[along] for along in axes):
            raise ShapeError(f"average: weights of shape {w.shape} fit neither shape {x.shape} nor its axis={axis}.")
        w = shaping.moveaxis(w.reshape(w.shape + (1,) * (x.ndim - w.ndim)), range(w.ndim), axes)
    total = w.sum(axis, dtype, keepdims=keepdims)
    divisor = refusing(total, total == 0, "average: the weights must not sum to zero.")
    mean = (cast(x, dtype) * w).sum(axis, keepdims=keepdims) / divisor
    return (mean, fresh(full(mean.shape, total))) if returned else mean


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    given = [check_rank("cov", part, 0, 2) for part in tensors(m, *[] if y is None else [y])]
    x = shaping.concat([atleast_2d(part) if rowvar or part.ndim < 2 else part.T for part in given])
    x = cast(x, np.promote_types(x.dtype, dtypes.float64) if dtype is None else dtypes.as_dtype(dtype))
    lost, real = (0 if bias else 1) if ddof is None else ddof, dtypes.real_part(x.dtype)
    if fweights is None and aweights is None:
        weighted = centred = x - x.mean(1, keepdims=True)
        freedom: Any = max(x.shape[1] - lost, 0)
    else:
        f, a = (beside(x, np.ones(x.shape[1]) if w is None else w, real) for w in (fweights, aweights))
        if not f.shape == a.shape == x.shape[1:]:
            raise ShapeError(f"cov: expected a weight for each of {x.shape[1]} samples, got {f.shape} and {a.shape}.")
        is_bad = (f < 0) | (a < 0) | (f % 1 != 0)
        w = refusing(f * a, is_bad, "cov: weights must not be negative, and fweights must be whole.")
        centred = x - average(x, 1, w, keepdims=True)
        weighted, freedom = centred * w, arithmetic.clip(w.sum() - lost * (w * a).sum() / w.sum(), 0)
    return as_array(fresh(shaping.squeeze(centred @ weighted.T.conj() / freedom)))


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = sqrt(diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return arithmetic.from_parts(c.real.clip(-1, 1), c.imag.clip(-1, 1)) if c.dtype.kind == "c" else c.clip(-1, 1)


def _ordered(name: str, a: Any, axis: Axes, keepdims: bool) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Sorted lanes, how many of each count (none if a NaN spoils it), and the shape of one number for each."""
    x = tensor(a)
    axes = as_axes(name, axis, x.ndim)
    rows = sorting.sort(lanes(x, axes))
    if not rows.shape[-1]:
        rows = full((*rows.shape[:-1], 1), math.nan, dtypes.inexact(x.dtype), like=x)
    if name.startswith("nan"):
        count = (rows == rows).sum(-1, keepdims=True)
    else:
        count = (rows[..., -1:] == rows[..., -1:]) * rows.shape[-1]
    return rows, count, reduced_shape(x.shape, axes, keepdims)


def _at(rows: Tensor, count: Tensor, places: Tensor) -> Tensor:
    # Where nothing counts this reads the last element, which is a NaN.
    return subscripts.take_along_axis(rows, arithmetic.clip(cast(places, dtypes.int64), 0, count - 1))


def _median(name: str) -> Callable[..., Tensor]:
    def median(
        a: Any, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Tensor:
        rows, count, shape = _ordered(name, a, axis, keepdims)
        middle = inexact(_at(rows, count, shaping.concat([(count - 1) // 2, count // 2], axis=-1)))
        return into(name, out, where(count[..., 0] % 2 == 1, middle[..., 0], middle.mean(-1)).reshape(shape))

    return named(name, median)


median, nanmedian = _median("median"), _median("nanmedian")

# Hyndman and Fan's alpha and beta.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDING = {"lower": arithmetic.floor, "higher": arithmetic.ceil, "nearest": arithmetic.round}


def _interpolate(rows: Tensor, count: Tensor, q: Tensor, method: str, dtype: dtypes.DType) -> Tensor:
    place = (count - 1) * q
    if method in _ROUNDING:
        return _at(rows, count, _ROUNDING[method](place))
    if method == "inverted_cdf":
        return _at(rows, count, arithmetic.ceil(count * q - 1))
    if method == "midpoint":
        place = (arithmetic.floor(place) + arithmetic.ceil(place)) / 2
    elif method != "linear":
        alpha, beta = _CONTINUOUS[method]
        place = arithmetic.clip(count * q + (alpha + q * (1 - alpha - beta)) - 1, 0, count - 1)
    below = arithmetic.floor(place)
    low, high = (inexact(_at(rows, count, at)) for at in (below, below + 1))
    rise, share = high - low, cast(place - below, dtype)
    # Each end is met exactly.
    return cast(where(share < 0.5, low + rise * share, high - rise * (1 - share)), dtype)


def _quantile(name: str, whole: int) -> Callable[..., Tensor]:
    def quantile(
        a: Any,
        q: Any,
        axis: Axes = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Any = None,
    ) -> Tensor:
        is_known = method in (*_CONTINUOUS, *_ROUNDING, "linear", "midpoint", "inverted_cdf")
        refuse(name, weights=weights is not None, method=not is_known)
        x, levels = tensors(a, q)
        if x.dtype.kind == "c":
            raise DTypeError(f"{name}: complex numbers have no order. Use real() or abs().")
        if is_weak(q) and not 0 <= q <= whole:
            raise ArgumentError(f"{name}: q must be from 0 to {whole}, got {q}.")
        dtype = dtypes.inexact(x.dtype) if is_weak(q) else np.promote_types(x.dtype, dtypes.inexact(levels.dtype))
        levels = cast(levels / whole, dtypes.float64)
        levels = refusing(levels, ~((levels >= 0) & (levels <= 1)), f"{name}: q must be from 0 to {whole}.")
        rows, count, shape = _ordered(name, x, axis, keepdims)
        found = _interpolate(rows, count, levels.reshape(-1), method, dtype)
        result = shaping.moveaxis(found, -1, 0).reshape(levels.shape + shape)
        return into(name, out, laid_out(name, result, "K" if name.startswith("nan") else "C"))

    return named(name, quantile)


quantile, nanquantile = _quantile("quantile", 1), _quantile("nanquantile", 1)
percentile, nanpercentile = _quantile("percentile", 100), _quantile("nanpercentile", 100)
