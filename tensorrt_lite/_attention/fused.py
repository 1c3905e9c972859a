"""Attention and its gradient as one primitive each. Their other derivatives are those of `in_blocks`.

Their kernels on NumPy or CuPy are for where the CUDA cannot run: a function saved on a GPU may load on a CPU.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._attention import blocks, cuda
from tensorrt_lite._attention.blocks import DIGITS, DropoutInputs, batch_of, in_blocks, mask_and_dropout
from tensorrt_lite._autodiff.transforms import jvp, vjp
from tensorrt_lite._autodiff.transposing import zeros_for
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, check_broadcasts_to
from tensorrt_lite._compiler.cuda.custom_call import CudaOp
from tensorrt_lite._core.dispatch import apply_values
from tensorrt_lite._core.op import BROADCASTS, Params, example
from tensorrt_lite._core.schema import FLAG, one_dtype, require
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.shape.shaping import broadcast_to
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.gpu.features import ATTENTION_KERNELS
from tensorrt_lite.errors import DTypeError


def _saved_width(v: Shaped) -> int:
    """For each query the gradient is left two normalisers, and a result in halves as it was before rounding."""
    return 2 + (v.shape[-1] if v.dtype.itemsize == 2 else 0)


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


def _attend(xp: ModuleType, q: Array, k: Array, v: Array, scale: Array, *others: Array, causal: bool) -> list[Array]:
    dtype, width, kept, batch = q.dtype, v.shape[-1], _saved_width(v), batch_of((q, k, v, scale, *others))
    found = xp.zeros((*batch, q.shape[-2], 2 + width), scale.dtype)
    q, k, v = (x.astype(scale.dtype, copy=False) for x in (q, k, v))
    for part, weights, gains, normalisers in _weights(xp, batch, q, k, scale, others, causal):
        found[..., part, :2], found[..., part, 2:] = normalisers, (weights * gains) @ v
    return [found[..., 2:].astype(dtype, "C"), found[..., :kept].copy()]


def _pull_back(xp: ModuleType, *operands: Array, causal: bool) -> list[Array]:
    # What the forward pass found would save little here.
    _, _, g, q, k, v, scale, *others = operands
    dtype, batch = q.dtype, batch_of(operands)
    g, q, k, v = (x.astype(scale.dtype, copy=False) for x in (g, q, k, v))
    by_q, by_k, by_v = (xp.zeros((*batch, *x.shape[-2:]), scale.dtype) for x in (q, k, v))
    for part, weights, gains, _ in _weights(xp, batch, q, k, scale, others, causal):
        by_v += (weights * gains).swapaxes(-2, -1) @ g[..., part, :]
        terms = g[..., part, :] @ v.swapaxes(-2, -1) * gains * weights
        by_scores = (terms - weights * terms.sum(axis=-1, keepdims=True)) * scale
        by_q[..., part, :] = by_scores @ k
        by_k += by_scores.swapaxes(-2, -1) @ q[..., part, :]
    return [x.astype(dtype, copy=False) for x in (by_q, by_k, by_v)]


def has_kernels_for(q: Shaped, k: Shaped, v: Shaped) -> bool:
    """Whether a head's rows fit a warp's registers, and its lengths 32 bits."""
    widest = max(q.shape[-1], v.shape[-1]) * q.dtype.itemsize
    return widest <= cuda.MAX_ROW_BYTES and max(q.shape[-2], k.shape[-2]) <= cuda.MAX_LENGTH


def _check_others(scale: Shaped, others: Sequence[Shaped], scores: Shape) -> None:
    """The kernels trust every shape and dtype."""
    mask, dropout = mask_and_dropout(others)
    require(len(others) == (mask is not None) + len(dropout or ()), "it has too many or too few inputs")
    rate = dtypes.float64 if dropout and dropout.rate.dtype == dtypes.float64 else dtypes.float32
    kinds = scale.dtype, dtypes.uint64, dtypes.int64, rate, scale.dtype
    for x, dtype in zip((scale, *(dropout or ())), kinds, strict=False):
        require(set(x.shape[-2:]) <= {1}, "{} is not one number for each matrix", x)
        one_dtype(x, Spec((), dtype))
    if mask is not None:
        if mask.dtype.kind != "b" and not dtypes.is_float(mask.dtype):
            raise DTypeError(f"attention: a mask cannot be {mask.dtype}.")
        check_broadcasts_to("attention", mask.shape[-2:], scores)


def _infer(q: Shaped, k: Shaped, v: Shaped, scale: Shaped, *others: Shaped, causal: bool) -> list[Spec]:
    if not dtypes.is_float(q.dtype) or not q.dtype == k.dtype == v.dtype or scale.dtype != dtypes.accumulator(q.dtype):
        raise DTypeError(f"attention: expected floats of one dtype, got {q.dtype}, {k.dtype} and {v.dtype}.")
    fits = min(len(x.shape) for x in (q, k, v)) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    require(fits and has_kernels_for(q, k, v), "{}, {} and {} do not fit its kernels", q, k, v)
    _check_others(scale, others, (q.shape[-2], k.shape[-2]))
    rows = (*batch_of((q, k, v, scale, *others)), q.shape[-2])
    return [Spec((*rows, v.shape[-1]), q.dtype), Spec((*rows, _saved_width(v)), scale.dtype)]


def _infer_gradient(out: Shaped, saved: Shaped, g: Shaped, *inputs: Shaped, causal: bool) -> list[Spec]:
    result, found = _infer(*inputs, causal=causal)
    for x, like in ((out, result), (saved, found), (g, result)):
        one_dtype(x, like)
        require(x.shape[-2:] == like.shape[-2:], "{} does not suit its other inputs", x)
    return [Spec((*batch_of((out, saved, g, *inputs)), *x.shape[-2:]), x.dtype) for x in inputs[:3]]


def _composed(*inputs: Tensor, causal: bool) -> list[Tensor]:
    return [broadcast_to(in_blocks(*inputs, causal=causal), _infer(*inputs, causal=causal)[0].shape)]


def _composed_gradient(out: Tensor, saved: Tensor, g: Tensor, *inputs: Tensor, causal: bool) -> list[Tensor]:
    specs = _infer_gradient(out, saved, g, *inputs, causal=causal)
    spread = [broadcast_to(x, spec.shape) for x, spec in zip(inputs, specs, strict=False)]
    result, pullback = vjp(lambda *qkv: in_blocks(*qkv, *inputs[3:], causal=causal), *spread)
    return list(pullback(broadcast_to(g, result.shape)))


def _self_check(backend: Any) -> None:
    """Halves, since they take the instructions that only a card has."""
    g, *qkv = np.sin(np.arange(4 * 20 * 16.0) ** 2).reshape(4, 20, 16).astype(np.float16)
    scale, (upstream, *given) = np.array(0.5, np.float32), map(backend.upload, (g, *qkv))
    results = ATTENTION.launch(backend, *given, scale, causal=True)
    results += ATTENTION_GRADIENT.launch(backend, *results, upstream, *given, scale, causal=True)
    expected = _attend(np, *qkv, scale, causal=True)
    expected += _pull_back(np, *expected, g, *qkv, scale, causal=True)
    for result, wanted in zip(results, expected, strict=True):
        if not np.abs(backend.download(result) - wanted).max() <= 4 * np.finfo(np.float16).eps * np.abs(wanted).max():
            raise ArithmeticError("its self-check gave other numbers than NumPy")


class _Fused(CudaOp):
    """`composed(*inputs, causal)` gives the leading results with other ops."""

    def __init__(self, name: str, composed: Callable[..., list[Tensor]], **rest: Any) -> None:
        self._composed = composed
        super().__init__(
            name, params={"causal": FLAG}, feature=ATTENTION_KERNELS, self_check=_self_check, batch=BROADCASTS, **rest
        )
        # `forward` does the work of these.
        self.jvp = self.vjp

    def __call__(self, *inputs: Tensor, causal: bool) -> list[Tensor]:
        return list(map(wrap, apply_values(self, inputs, [x._value for x in inputs], {"causal": causal})))

    def _of_some(self, inputs: Sequence[Any], given: Sequence[Any], params: Params) -> tuple[Any, dict[int, Any]]:
        """`composed` as a function of the inputs that have something `given`, and those by their places."""

        def function(some: dict[int, Tensor]) -> list[Tensor]:
            return self._composed(*[some.get(place, x) for place, x in enumerate(inputs)], **params)

        return function, {place: inputs[place] for place, x in enumerate(given) if x is not None}

    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Params) -> list[Tensor | None]:
        results, pullback = vjp(*self._of_some(inputs, likes, params))
        (found,) = pullback([zeros_for(y) if g is None else g for g, y in zip(upstream, results, strict=False)])
        return [found.get(place) for place in range(len(inputs))]

    def forward(self, tangents: Any, inputs: Any, outputs: Any, params: Params) -> list[Sequence[Any]]:
        function, some = self._of_some(inputs, tangents, params)
        found = jvp(function, (some,), ({place: tangents[place] for place in some},))[1]
        return [[*found, *[None] * (len(outputs) - len(found))]]


@final
class _Attention(_Fused):
    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Params) -> list[Tensor | None]:
        if upstream[0] is None:
            return [None] * len(inputs)
        # A learned mask's gradient is as large as the scores, so no kernel could spare their memory.
        if any(like is not None for like in likes[3:]):
            return super().backward(upstream, inputs, outputs, likes, params)
        found = ATTENTION_GRADIENT(*outputs, upstream[0], *inputs, **params)
        return [None if like is None else found[place] for place, like in enumerate(likes)]


_SCALE = np.array(0.7)
_DROPOUT = DropoutInputs(np.array(5, np.uint64), np.zeros((1, 1), np.int64), np.array(0.3, np.float32), np.array(1.5))
_GIVEN = (*np.sin(np.arange(18.0)).reshape(3, 3, 2), _SCALE)

# Only the gradient reads the second result.
ATTENTION = _Attention(
    "attention",
    _composed,
    kernel=_attend,
    inputs="q k v scale *others",
    infer=_infer,
    launches=cuda.forward,
    vjp=[lambda q, k, v, scale, others, out: None] * 5,
    examples=[
        example((2, 3, 2), (4, 2), (4, 3), _SCALE, causal=True, observe=lambda out, _: out),
        example((3, 2), (5, 2), (5, 2), _SCALE, (3, 5), *_DROPOUT, causal=False, observe=lambda out, _: out),
    ],
)
# Its first two inputs are the results of attention on its last ones, which stand for them in derivatives.
ATTENTION_GRADIENT = _Fused(
    "attention_gradient",
    _composed_gradient,
    kernel=_pull_back,
    inputs="result saved upstream q k v scale *others",
    infer=_infer_gradient,
    launches=cuda.backward,
    vjp=[None, None, *[lambda result, saved, upstream, q, k, v, scale, others: None] * 6],
    examples=[example(*_attend(np, *_GIVEN, causal=True), (3, 2), *_GIVEN, causal=True)],
)


def fused(*inputs: Tensor, causal: bool) -> Tensor:
    return ATTENTION(*inputs, causal=causal)[0]
