"""The two primitives on NumPy or CuPy, for where their CUDA cannot run: a function saved on a GPU may load on a CPU."""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np

from tensorrt_lite._attention import blocks
from tensorrt_lite._attention.operands import DIGITS, mask_and_dropout, saved_width
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._runtime.backend import Array


def _weights(
    xp: ModuleType, batch: Shape, q: Array, k: Array, scale: Array, others: Sequence[Array], causal: bool
) -> Iterator[tuple[slice, Array, Array, Array]]:
    """For each block of queries: its rows, its weights, what dropout multiplies them by, and its normalisers."""
    (mask, dropout), queries, keys = mask_and_dropout(others), q.shape[-2], k.shape[-2]
    size = max(blocks.MAX_SCORES // max(math.prod(batch) * keys, 1), blocks.MIN_QUERIES)
    for first in range(0, queries if keys else 0, size):
        part = slice(first, min(first + size, queries))
        rows, columns = xp.arange(part.start, part.stop)[:, None], xp.arange(keys)
        scores, gains = q[..., part, :] @ k.swapaxes(-2, -1) * scale, 1
        if mask is not None:
            own = xp.broadcast_to(mask, (*batch, queries, keys))[..., part, :]
            scores = xp.where(own, scores, -math.inf) if own.dtype.kind == "b" else scores + own.astype(scale.dtype)
        if causal:
            scores = xp.where(columns <= rows, scores, -math.inf)
        peak = scores.max(axis=-1, keepdims=True)
        peak = xp.where(peak == -math.inf, 0, peak)
        weights = xp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        inverse = xp.where(total == 0, 0, 1 / total)
        if dropout is not None:
            bits = philox.kernel(xp, dropout.seed, dropout.seed, (dropout.members * queries + rows) * keys + columns)
            fraction = (bits >> np.uint64(64 - DIGITS)).astype(np.float32) * 2.0**-DIGITS
            gains = xp.where(fraction >= dropout.rate, dropout.gain, 0)
        yield part, weights * inverse, gains, xp.concatenate([peak, inverse], axis=-1)


def attend(xp: ModuleType, batch: Shape, operands: Sequence[Array], causal: bool) -> list[Array]:
    q, k, v, scale, *others = operands
    dtype, width, kept = q.dtype, v.shape[-1], saved_width(v)
    found = xp.zeros((*batch, q.shape[-2], 2 + width), scale.dtype)
    q, k, v = (x.astype(scale.dtype, copy=False) for x in (q, k, v))
    for part, weights, gains, normalisers in _weights(xp, batch, q, k, scale, others, causal):
        found[..., part, :2], found[..., part, 2:] = normalisers, (weights * gains) @ v
    return [found[..., 2:].astype(dtype, "C"), found[..., :kept].copy()]


def pull_back(xp: ModuleType, batch: Shape, operands: Sequence[Array], causal: bool) -> list[Array]:
    # What the forward pass found would save little here.
    _, _, g, q, k, v, scale, *others = operands
    dtype = q.dtype
    g, q, k, v = (x.astype(scale.dtype, copy=False) for x in (g, q, k, v))
    by_q, by_k, by_v = (xp.zeros((*batch, *x.shape[-2:]), scale.dtype) for x in (q, k, v))
    for part, weights, gains, _ in _weights(xp, batch, q, k, scale, others, causal):
        by_v += (weights * gains).swapaxes(-2, -1) @ g[..., part, :]
        terms = g[..., part, :] @ v.swapaxes(-2, -1) * gains * weights
        by_scores = (terms - weights * terms.sum(axis=-1, keepdims=True)) * scale
        by_q[..., part, :] = by_scores @ k
        by_k += by_scores.swapaxes(-2, -1) @ q[..., part, :]
    return [x.astype(dtype, copy=False) for x in (by_q, by_k, by_v)]
