"""Scaled dot-product attention."""

import math

from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.logic import cast, where
from tensorrt_lite.errors import ShapeError
from tensorrt_lite.nn._functions import softmax, widened


def attention(q: TensorLike, k: TensorLike, v: TensorLike, causal: bool = False) -> Tensor:
    """Scaled dot-product attention on (batch, heads, length, dim).

    With `causal`, query `i` sees keys 0 to `i`.
    """
    (q, q_dtype), (k, k_dtype), (v, v_dtype) = (widened("attention", x) for x in (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention: expected (batch, heads, length, dim), with one dim for q and k and one length for "
            f"k and v; got {q.shape}, {k.shape} and {v.shape}."
        )
    scores = (q @ k.mT) * (1 / math.sqrt(max(q.shape[-1], 1)))
    if causal:
        queries, keys = scores.shape[-2:]
        scores = where(iota((keys,), scores.device) <= iota((queries, 1), scores.device), scores, -math.inf)
    return cast(softmax(scores) @ v, promote(q_dtype, k_dtype, v_dtype))
