"""Losses."""

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops import exponentials, reductions
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.gathering import check_index
from tensorrt_lite._ops.logic import cast, keep_where
from tensorrt_lite._ops.shaping import RESHAPE
from tensorrt_lite._ops.transcendental import exp, log
from tensorrt_lite.errors import DTypeError, ShapeError
from tensorrt_lite.nn._functions import widened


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
