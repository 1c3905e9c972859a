"""Scaled dot-product attention."""

import math

from tensorrt_lite._attention.blocks import DropoutInputs, in_blocks
from tensorrt_lite._attention.fused import fused, has_kernels_for
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, broadcast, check_broadcasts_to, describe
from tensorrt_lite._core.dispatch import as_tensor, to_value
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops.creation import home_of, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.families import promote
from tensorrt_lite.errors import DTypeError, ShapeError
from tensorrt_lite.nn._functions import as_fraction, as_number, float_dtype, generator_of
from tensorrt_lite.random import Generator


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
    q, k, v = as_tensor(q), as_tensor(k), as_tensor(v)
    dtype = promote(*[float_dtype("attention", x) for x in (q, k, v)])
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention: expected (batch, heads, length, dim), with one dim for q and k and one length for "
            f"k and v; got {q.shape}, {k.shape} and {v.shape}."
        )
    dropout, generator = as_fraction("attention", "dropout", dropout), generator_of("attention", rng)
    batch, queries, keys = broadcast("attention", *[x.shape[:-2] for x in (q, k, v)]), q.shape[-2], k.shape[-2]
    mask = None if mask is None else _checked_mask(as_tensor(mask), (*batch, queries, keys))
    factor = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else as_number("attention", "scale", scale)
    wide, home = dtypes.accumulator(dtype), home_of(q) or current_scope().settings.device
    operands = [cast(q, dtype), cast(k, dtype), cast(v, dtype), _number(factor, wide)]
    if mask is not None:
        operands.append(mask)
    if dropout:
        rate, gain = _number(dropout, dtypes.float32), _number(1 / (1 - dropout) if dropout < 1 else 0, wide)
        operands += DropoutInputs(generator._bits((), q.device), iota((*batch, 1, 1), home), rate, gain)
    is_on_gpus = all(device.kind == "gpu" for device in getattr(home, "components", [home]))
    return (fused if is_on_gpus and has_kernels_for(*operands[:3]) else in_blocks)(*operands, causal=bool(causal))


def _number(value: float, dtype: dtypes.DType) -> Tensor:
    return wrap(to_value(value, dtype))


def _checked_mask(mask: Tensor, shape: Shape) -> Tensor:
    if mask.dtype.kind != "b" and not dtypes.is_float(mask.dtype):
        raise DTypeError(f"attention: expected a bool or float mask, got {describe(mask)}. Try `mask != 0`.")
    check_broadcasts_to("attention's mask", mask.shape, shape)
    return mask
