"""The rules of fused attention, whose kernels trust every shape and dtype."""

from tensorrt_lite._attention.fused import ATTENTION, has_kernels_for
from tensorrt_lite._attention.operands import mask_and_dropout
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import broadcast, describe
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._saving.fields import need
from tensorrt_lite._saving.rules import rule


@rule("attention")
def _attention(q: Symbol, k: Symbol, v: Symbol, scale: Symbol, *others: Symbol, causal: bool) -> None:
    fits = min(len(x.shape) for x in (q, k, v)) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    need(fits and has_kernels_for(q, k, v), f"{describe(q)}, {describe(k)} and {describe(v)} do not fit its kernels")
    mask, dropout = mask_and_dropout(others)
    need(len(others) == (mask is not None) + len(dropout or ()), "it has too many or too few inputs")
    numbers = [scale, *(dropout or ())]
    need(all(set(x.shape[-2:]) <= {1} for x in numbers), "its settings should be one number for each matrix")
    kinds = [scale.dtype, dtypes.uint64, dtypes.int64, dtypes.float32, scale.dtype]
    need(all(x.dtype == kind for x, kind in zip(numbers, kinds, strict=False)), "its dropout has the wrong dtypes")
    if mask is not None:
        scores = q.shape[-2], k.shape[-2]
        is_sound = mask.dtype.kind == "b" or dtypes.is_float(mask.dtype)
        need(is_sound and broadcast("attention", mask.shape[-2:], scores) == scores, f"{describe(mask)} is no mask")


@rule("attention_gradient")
def _attention_gradient(out: Symbol, saved: Symbol, g: Symbol, *inputs: Symbol, causal: bool) -> None:
    _attention(*inputs, causal=causal)
    result, found = ATTENTION.infer(*inputs, causal=causal)
    for x, like in ((out, result), (saved, found), (g, result)):
        need((x.shape[-2:], x.dtype) == (like.shape[-2:], like.dtype), f"{describe(x)} does not suit its other inputs")
