"""Counting in bins. Gradients reach the weights."""

import math
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_integer, describe, replace_axis
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.sequences import is_sequence
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import refuse
from tensorrt_lite._numpy.calculus import diff
from tensorrt_lite._numpy.operands import beside, check_rank, in_common, inexact, on_host, operand, tensors
from tensorrt_lite._numpy.shaping import ravel
from tensorrt_lite._numpy.sorting import searchsorted
from tensorrt_lite._ops.creation import fresh, linspace, zeros
from tensorrt_lite._ops.elementwise import logic
from tensorrt_lite._ops.indexing.gather_scatter import ADD_AT
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["bincount", "digitize", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def _tally(name: str, places: Tensor, weights: Any, length: int, shape: tuple[int, ...]) -> Tensor:
    """Counts, or sums of weights that have `shape`."""
    if weights is None:
        terms = beside(places, 1, dtypes.int64)
    elif (w := beside(places, weights)).shape == shape:
        terms = logic.cast(ravel(w), np.promote_types(w.dtype, dtypes.int64))
    else:
        raise ShapeError(f"{name}: expected weights of shape {shape}, got {w.shape}.")
    # The places are in range, so they need not pass through indexing's checks.
    return apply(ADD_AT, zeros(length, dtype=terms.dtype, device=places.device), terms, places, axis=0)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    places = check_rank("bincount", tensors(x, *[] if weights is None else [weights])[0], 1, 1)
    if places.dtype.kind not in "iub" and places.size:
        raise DTypeError(f"bincount: expected integers, got {describe(places)}. Use astype or histogram.")
    places = logic.cast(places, dtypes.int64)
    lowest, highest = on_host("bincount", [places.min(initial=0), places.max(initial=-1)]).tolist()
    if min(lowest, minlength) < 0:
        raise ArgumentError(f"bincount: neither x nor minlength may be negative, got {min(lowest, minlength)}.")
    counts = _tally("bincount", places, weights, max(highest + 1, minlength), places.shape)
    return counts if weights is None else logic.cast(counts, dtypes.float64)


def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    values, edges = tensors(x, bins)
    side, after, before = "left" if right else "right", check_rank("digitize", edges, 1, 1)[1:], edges[:-1]
    falls = (after < before).any()
    is_mixed = falls & (after > before).any()
    edges = refusing(logic.where(falls, edges[::-1], edges), is_mixed, "digitize: the edges of bins must be in order.")
    found = searchsorted(edges, values, side)
    return logic.where(falls, len(edges) - found, found)


def _edges(name: str, x: Tensor, bins: Any, limits: Any) -> Tensor:
    refuse(name, bins=isinstance(bins, str))
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: complex numbers have no order. Use real() or abs().")
    if np.ndim(bins := operand(bins)):
        edges = check_rank(name, beside(x, bins), 1, 1)
        return refusing(edges, (edges[1:] < edges[:-1]).any(), f"{name}: the edges of bins must be in order.")
    if (count := as_integer(name, "bins", bins)) < 1:
        raise ArgumentError(f"{name}: expected at least one bin, got {count}.")
    if limits is None and x.size:
        low, high = inexact(x.min()), inexact(x.max())
    else:
        low, high = (beside(x, end, dtypes.float64) for end in ((0, 1) if limits is None else limits))
    problem = f"{name}: the range must be finite and must not decrease. Pass `range`, or drop NaN and inf."
    low = refusing(low, ~(logic.isfinite(low) & logic.isfinite(high) & (low <= high)), problem)
    low, high = logic.where(low == high, low - 0.5, low), logic.where(low == high, high + 0.5, high)
    return linspace(low, high, count + 1, dtype=dtypes.inexact(x.dtype))


def _count(name: str, columns: list[Tensor], edges: list[Tensor], weights: Any, density: Any) -> Tensor:
    # Each axis has one more bin at either end, for what lies outside.
    shape, places = tuple(len(line) + 1 for line in edges), None
    for x, line in zip(map(ravel, columns), edges, strict=True):
        found = logic.where(x == line[-1], len(line) - 1, searchsorted(line, x, "right"))
        places = found if places is None else places * (len(line) + 1) + found
    assert places is not None
    tally = _tally(name, places, weights, math.prod(shape), columns[0].shape)
    counts = tally.reshape(shape)[(slice(1, -1),) * len(shape)]
    if not density:
        return fresh(counts)
    counts = counts / counts.sum()
    for axis, line in enumerate(edges):
        counts = counts / diff(line).reshape(replace_axis((1,) * len(shape), axis, -1))
    return counts


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    return _edges("histogram_bin_edges", tensors(a, *[bins] if isinstance(bins, Tensor) else [])[0], bins, range)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    x = tensors(a, *[part for part in (bins, weights) if isinstance(part, Tensor)])[0]
    edges = _edges("histogram", x, bins, range)
    counts = _count("histogram", [x], [edges], weights, density)
    return counts if weights is None or density else logic.cast(counts, beside(x, weights).dtype), edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, list[Tensor]]:
    if getattr(sample, "ndim", None) == 2:
        sample = tensors(sample)[0].T
    columns = in_common(*sample) if len(sample) and np.ndim(operand(sample[0])) else tensors(sample)
    each = [bins] * len(columns) if not is_sequence(bins) and not np.ndim(bins) else bins
    limits = [None] * len(columns) if range is None else range
    if not len(each) == len(limits) == len(columns):
        raise ArgumentError(f"histogramdd: expected bins and a range for each of {len(columns)} dimensions.")
    edges = [_edges("histogramdd", *parts) for parts in zip(columns, each, limits, strict=True)]
    return logic.cast(_count("histogramdd", columns, edges, weights, density), dtypes.float64), edges


def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, ...]:
    are_edges = (is_sequence(bins) or np.ndim(bins)) and len(bins) > 2
    counts, edges = histogramdd([x, y], [bins, bins] if are_edges else bins, range, density, weights)
    return counts, *edges
