"""Attention composed of ops. Long inputs go in blocks of queries, whose scores a gradient computes again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorrt_lite._autodiff.rematerialisation import recompute_grad
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, broadcast
from tensorrt_lite._control.scan import scan
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import exp
from tensorrt_lite._ops.gradient_control import constant
from tensorrt_lite._ops.linalg.products import matmul
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.shape.shaping import concat, moveaxis, reshape
from tensorrt_lite._ops.statistics import reductions

_DROPOUT_INPUTS = 4
# The leading bits of a draw that are compared with the rate, as a float32.
DIGITS = 24


class DropoutInputs(NamedTuple):
    """What is dropped depends on one draw and on a weight's place, so any block can find it again."""

    seed: Any
    # The number of each member of the batch, from which places are counted.
    members: Any
    rate: Any
    # What the weights that stay are multiplied by.
    gain: Any


def mask_and_dropout(others: Sequence[Any]) -> tuple[Any, DropoutInputs | None]:
    """`others` is the mask, if there is one, and then the fields of the dropout, if there is one."""
    mask = others[0] if len(others) % _DROPOUT_INPUTS else None
    return mask, DropoutInputs(*others[-_DROPOUT_INPUTS:]) if len(others) >= _DROPOUT_INPUTS else None


def batch_of(inputs: Sequence[Shaped]) -> Shape:
    return broadcast("attention", *[x.shape[:-2] for x in inputs])


# The most scores that are held at once, unless that leaves a block too few queries for fast products.
MAX_SCORES = 1 << 22
MIN_QUERIES = 64
# Causal queries go in stages, each of which leaves out the keys that come after it. Each is compiled on its own.
MAX_STAGES = 4
MIN_STAGE_QUERIES, MIN_STAGE_SCORES = 128, 1 << 18


def in_blocks(q: Tensor, k: Tensor, v: Tensor, scale: Tensor, *others: Tensor, causal: bool) -> Tensor:
    """`q`, `k` and `v` have one dtype, and `scale` the one in which that accumulates."""
    dtype, (mask, dropout) = q.dtype, mask_and_dropout(others)
    q, k, v = (cast(x, scale.dtype) for x in (q, k, v))
    batch = batch_of((q, k, v, scale, *others))
    queries, keys = q.shape[-2], k.shape[-2]

    def attend(k: Tensor, v: Tensor, q: Tensor, mask: Tensor | None, first: Tensor | int) -> Tensor:
        scores = (q @ k.mT) * scale
        rows, columns = iota((q.shape[-2], 1), scores.device), iota((k.shape[-2],), scores.device)
        if mask is not None:
            scores = where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + cast(mask, scores.dtype)
        if causal:
            scores = where(columns <= rows + first, scores, -math.inf)
        weights = _softmax_or_zeros(scores) if keys else scores
        if dropout is not None:
            bits = philox(dropout.seed, dropout.seed, (dropout.members * queries + first + rows) * keys + columns)
            fraction = cast(cast(bits >> (64 - DIGITS), dtypes.int32), dtypes.float32) * 2.0**-DIGITS
            weights = keep_where(fraction >= dropout.rate, weights * dropout.gain)
        return matmul(weights, v)

    def stage(start: int, end: int) -> Tensor:
        seen = min(end, keys) if causal else keys
        queried, masked = _part(q, -2, start, end), mask
        if masked is not None:
            masked = _part(masked, -2, start, end) if _has_rows(masked) else masked
            masked = _part(masked, -1, 0, seen) if masked.shape[-1:] == (keys,) else masked
        over_keys = functools.partial(attend, _part(k, -2, 0, seen), _part(v, -2, 0, seen))
        if queries <= size:
            return over_keys(queried, masked, start)
        return _scanned(over_keys, queried, masked, start, min(size, end - start))

    per_query = max(math.prod(batch) * keys, 1)
    size = max(MAX_SCORES // per_query, MIN_QUERIES)
    unit = size if queries > size else MIN_STAGE_QUERIES
    count = min(MAX_STAGES, queries // unit, queries * per_query // MIN_STAGE_SCORES) if causal else 1
    starts = [0, *(queries // unit * n // count * unit for n in range(1, count))]
    if queries > size and queries % size:
        starts.append(queries - queries % size)
    parts = list(map(stage, starts, [*starts[1:], queries]))
    return cast(concat(parts, axis=-2) if parts[1:] else parts[0], dtype)


def _part(x: Tensor, axis: int, start: int, end: int) -> Tensor:
    return x if end - start == x.shape[axis] else x[..., start:end, :] if axis == -2 else x[..., start:end]


def _has_rows(mask: Tensor) -> bool:
    return mask.shape[-2:-1] not in ((), (1,))


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    peak = reductions.max(constant(scores), -1, keepdims=True)
    is_blind = peak == -math.inf
    weights = exp(scores - where(is_blind, 0, peak))
    return weights * (1 / where(is_blind, 1, reductions.sum(weights, -1, keepdims=True)))


def _scanned(attend: Callable[..., Tensor], q: Tensor, mask: Tensor | None, first: int, size: int) -> Tensor:
    """The gradient of a traced scan computes each step again. An eager one needs `recompute_grad` for that."""
    count = q.shape[-2] // size

    def blocks(x: Tensor) -> Tensor:
        return moveaxis(reshape(x, (*x.shape[:-2], count, size, x.shape[-1])), -3, 0)

    @recompute_grad
    def step(_: None, block: tuple[Tensor, Tensor | None, Tensor]) -> tuple[None, Tensor]:
        return None, attend(block[0], mask if masks is None else block[1], block[2])

    masks = blocks(mask) if mask is not None and _has_rows(mask) else None
    ys = scan(step, None, (blocks(q), masks, first + size * iota((count,), q.device)))[1]
    return reshape(moveaxis(ys, 0, -3), (*ys.shape[1:-2], count * size, ys.shape[-1]))
