"""The functions that neural networks are made of. Under `function`, each fuses with its neighbours."""

import math

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, describe
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops import exponentials, reductions
from tensorrt_lite._ops.activations import RELU
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.gathering import check_index
from tensorrt_lite._ops.logic import cast, keep_where
from tensorrt_lite._ops.shaping import RESHAPE
from tensorrt_lite._ops.transcendental import erf, exp, log, sqrt, tanh
from tensorrt_lite.errors import DTypeError, ShapeError


def widened(name: str, x: TensorLike) -> tuple[Tensor, dtypes.DType]:
    """`x` in the dtype to compute in, and the dtype of the result."""
    x = as_tensor(x)
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real numbers, got {x.dtype}.")
    dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.float64
    return cast(x, dtypes.accumulator(dtype)), dtype


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`, with a slope of 0 at 0."""
    return RELU(x)


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function at `x`, or with `approximate` its tanh form."""
    x, dtype = widened("gelu", x)
    curve = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))) if approximate else erf(x * math.sqrt(0.5))
    return cast(x * (0.5 + 0.5 * curve), dtype)


def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    x, dtype = widened("softmax", x)
    return cast(exponentials.softmax(x, axis), dtype)


def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    x, dtype = widened("log_softmax", x)
    return cast(exponentials.log_softmax(x, axis), dtype)


def layer_norm(x: TensorLike, weight: TensorLike, bias: TensorLike, eps: float = 1e-5) -> Tensor:
    """Normalise the trailing axes that `weight` and `bias` have. If both are None, the last axis."""
    x, dtype = widened("layer_norm", x)
    weight, bias = (None if part is None else as_tensor(part) for part in (weight, bias))
    given = [part for part in (weight, bias) if part is not None]
    shape = given[0].shape if given else x.shape[-1:]
    if not shape or x.shape[-len(shape) :] != shape or (given[-1:] and given[-1].shape != shape):
        shapes = " and ".join(str(part.shape) for part in given) or "neither"
        raise ShapeError(f"layer_norm: weight and bias must match the last axes of shape {x.shape}, got {shapes}.")
    axes = tuple(range(-len(shape), 0))
    centred = x - reductions.mean(x, axes, keepdims=True)
    result = centred * (1 / sqrt(reductions.mean(centred * centred, axes, keepdims=True) + eps))
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return cast(result, promote(dtype, *[part.dtype for part in given]))


def cross_entropy(logits: TensorLike, labels: TensorLike) -> Tensor:
    """The mean negative log-probability of integer `labels`. The classes are the last axis of `logits`."""
    (logits, dtype), labels = widened("cross_entropy", logits), as_tensor(labels)
    if labels.dtype.kind not in "iu":
        raise DTypeError(f"cross_entropy: expected integer class labels, got {describe(labels)}.")
    if not logits.shape or labels.shape != logits.shape[:-1]:
        raise ShapeError(
            f"cross_entropy: logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, "
            f"got {labels.shape}."
        )
    shifted, classes = exponentials.below_peak("cross_entropy", logits, -1), logits.shape[-1]
    home = None if labels.device is not None else current_scope().device or shifted.device
    labels = check_index(labels, lowest=0, length=classes, device=home)
    is_label = iota((classes,), shifted.device) == apply(RESHAPE, labels, shape=(*labels.shape, 1))
    losses = log(reductions.sum(exp(shifted), -1)) - reductions.sum(keep_where(is_label, shifted), -1)
    return cast(reductions.mean(losses), dtype)
