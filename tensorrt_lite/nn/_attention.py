"""Scaled dot-product attention. Long inputs go in blocks of queries, whose scores a gradient computes again."""

import functools
import math
from collections.abc import Callable

from tensorrt_lite._autodiff.recompute import recompute_grad
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, broadcast, check_broadcasts_to, describe
from tensorrt_lite._control.scan import scan
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops import reductions
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.logic import cast, keep_where, where
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.products import matmul
from tensorrt_lite._ops.shaping import concat, moveaxis, reshape
from tensorrt_lite._ops.transcendental import exp
from tensorrt_lite.errors import DTypeError, ShapeError
from tensorrt_lite.nn._functions import as_fraction, as_number, generator_of, widened
from tensorrt_lite.random import Generator
from tensorrt_lite.random._stream import unit_interval

# The most scores that are held at once, unless that leaves a block too few queries for fast products.
MAX_SCORES = 1 << 22
MIN_QUERIES = 64
# Causal queries go in stages, each of which leaves out the keys that come after it. Each is compiled on its own.
MAX_STAGES = 4
MIN_STAGE_QUERIES, MIN_STAGE_SCORES = 128, 1 << 18


def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    causal: bool = False,
    *,
    mask: TensorLike | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    rng: Generator | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v` on (batch, heads, length, dim). `scale` is `dim ** -0.5` by default.

    With `causal`, query `i` sees keys 0 to `i`. `mask` broadcasts to (batch, heads, queries, keys): a bool one is
    True where a query may look, and a float one is added to the scores. A query that sees no key gives zeros.
    `dropout` is the chance that a weight is dropped. Long inputs never hold all of their scores at once.
    """
    (q, q_dtype), (k, k_dtype), (v, v_dtype) = (widened("attention", x) for x in (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention: expected (batch, heads, length, dim), with one dim for q and k and one length for "
            f"k and v; got {q.shape}, {k.shape} and {v.shape}."
        )
    dropout, generator = as_fraction("attention", "dropout", dropout), generator_of("attention", rng)
    batch, queries, keys = broadcast("attention", *[x.shape[:-2] for x in (q, k, v)]), q.shape[-2], k.shape[-2]
    mask = None if mask is None else _checked_mask(as_tensor(mask), (*batch, queries, keys))
    factor = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else as_number("attention", "scale", scale)
    # What is dropped depends on this one draw and on a weight's place, so any block can find it again.
    seed = generator._bits((), q.device) if dropout else None

    def attend(k: Tensor, v: Tensor, q: Tensor, mask: Tensor | None, first: Tensor | int) -> Tensor:
        scores = (q @ k.mT) * factor
        rows, columns = iota((q.shape[-2], 1), scores.device), iota((k.shape[-2],), scores.device)
        if mask is not None:
            scores = where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + cast(mask, scores.dtype)
        if causal:
            scores = where(columns <= rows + first, scores, -math.inf)
        weights = _softmax_or_zeros(scores) if keys else scores
        if seed is not None:
            places = (iota((*batch, 1, 1), scores.device) * queries + first + rows) * keys + columns
            is_kept = unit_interval(philox(seed, seed, places), dtypes.float32) >= dropout
            weights = keep_where(is_kept, weights * (1 / (1 - dropout) if dropout < 1 else 0))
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
        return _in_blocks(over_keys, queried, masked, start, min(size, end - start))

    per_query = max(math.prod(batch) * keys, 1)
    size = max(MAX_SCORES // per_query, MIN_QUERIES)
    unit = size if queries > size else MIN_STAGE_QUERIES
    count = min(MAX_STAGES, queries // unit, queries * per_query // MIN_STAGE_SCORES) if causal else 1
    starts = [0, *(queries // unit * n // count * unit for n in range(1, count))]
    if queries > size and queries % size:
        starts.append(queries - queries % size)
    parts = list(map(stage, starts, [*starts[1:], queries]))
    return cast(concat(parts, axis=-2) if parts[1:] else parts[0], promote(q_dtype, k_dtype, v_dtype))


def _part(x: Tensor, axis: int, start: int, end: int) -> Tensor:
    return x if end - start == x.shape[axis] else x[..., start:end, :] if axis == -2 else x[..., start:end]


def _has_rows(mask: Tensor) -> bool:
    return mask.shape[-2:-1] not in ((), (1,))


def _checked_mask(mask: Tensor, shape: Shape) -> Tensor:
    if mask.dtype.kind != "b" and not dtypes.is_float(mask.dtype):
        raise DTypeError(f"attention: expected a bool or float mask, got {describe(mask)}. Try `mask != 0`.")
    check_broadcasts_to("attention's mask", mask.shape, shape)
    return mask


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    peak = reductions.max(apply(STOP_GRADIENT, scores), -1, keepdims=True)
    is_blind = peak == -math.inf
    weights = exp(scores - where(is_blind, 0, peak))
    return weights * (1 / where(is_blind, 1, reductions.sum(weights, -1, keepdims=True)))


def _in_blocks(attend: Callable[..., Tensor], q: Tensor, mask: Tensor | None, first: int, size: int) -> Tensor:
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
