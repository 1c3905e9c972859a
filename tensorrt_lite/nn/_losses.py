"""Losses. Each takes `reduction`: "mean", "sum", or "none" for the loss of each example."""

import math

from tensorrt_lite._autodiff.composites import composite
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.arguments import check_choice
from tensorrt_lite._base.shapes import as_integer, check_broadcasts_to, describe
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import asarray, iota
from tensorrt_lite._ops.elementwise.arithmetic import clip
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import exp, log, logaddexp
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.indexing.gather_scatter import check_index
from tensorrt_lite._ops.nn import activations
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape.shaping import RESHAPE, moveaxis
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError
from tensorrt_lite.nn._functions import as_fraction, as_number, home_of, widened

_REDUCTIONS = ("mean", "sum", "none")
# How far from 1 the total of probabilities may be. Those in bfloat16 are off by up to 0.4%.
_SLACK = 0.02


def _reduced(name: str, losses: Tensor, dtype: dtypes.DType, reduction: str, counts: Tensor | None = None) -> Tensor:
    """`counts` says which examples count."""
    check_choice(name, "reduction", reduction, _REDUCTIONS)
    if counts is not None:
        losses = keep_where(counts, losses)
    if reduction == "sum":
        losses = reductions.sum(losses)
    elif reduction == "mean" and counts is not None:
        losses = reductions.sum(losses) / cast(reductions.sum(counts), losses.dtype)
    elif reduction == "mean":
        losses = reductions.mean(losses)
    return cast(losses, dtype)


def _classes_last(name: str, x: Tensor, axis: int | None) -> Tensor:
    return x if axis is None else moveaxis(x, as_integer(name, "axis", axis), -1)


def _at_labels(name: str, scores: Tensor, labels: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    """Each example's score for its label, and which examples count."""
    if labels.dtype.kind not in "iu":
        raise DTypeError(f"{name}: expected integer labels for scores {describe(scores)}, got {describe(labels)}.")
    if not scores.shape or labels.shape != scores.shape[:-1]:
        raise ShapeError(
            f"{name}: scores of shape {scores.shape} need labels of shape {scores.shape[:-1]}, got {labels.shape}. "
            "If the classes are not the last axis, say which with axis=."
        )
    home, counts = home_of(labels, scores), None
    if ignore_index is not None:
        labels = labels if home is None else asarray(labels, device=home)
        counts = labels != as_integer(name, "ignore_index", ignore_index)
        labels = keep_where(counts, labels)
    labels = check_index(labels, lowest=0, length=scores.shape[-1], device=home)
    # A mask fuses with its neighbours, and a gather would not.
    is_label = iota(scores.shape[-1:], scores.device) == apply(RESHAPE, labels, shape=(*labels.shape, 1))
    return reductions.sum(keep_where(is_label, scores), -1), counts


def _smoothed(losses: Tensor, shifted: Tensor, smoothing: float) -> Tensor:
    if not smoothing:
        return losses
    uniform = log(reductions.sum(exp(shifted), -1)) - reductions.mean(shifted, -1)
    return (1 - smoothing) * losses + smoothing * uniform


def _against_probabilities(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    shifted = activations.below_peak("cross_entropy", logits, -1)
    surprise = log(reductions.sum(exp(shifted), -1, keepdims=True)) - shifted
    # A masked class that has no probability adds nothing.
    surprise_or_zero = keep_where((labels != 0) | (surprise != math.inf), surprise)
    return _smoothed(reductions.sum(labels * surprise_or_zero, -1), shifted, smoothing)


def _fit(labels: Tensor, axis: int) -> Tensor:
    """2 if the labels add up to 1 along `axis`, 1 if they do except where they are blank, and else 0."""
    totals = reductions.sum(cast(labels, dtypes.accumulator(labels.dtype)), axis)
    is_one = ~(abs(totals - 1) > _SLACK)
    return where(reductions.all(is_one), 2, where(reductions.all(is_one | (totals == 0)), 1, 0))


def _by_own_axis(logits: Tensor, labels: Tensor, smoothing: float, dtype: dtypes.DType, reduction: str) -> Tensor:
    """Sequences have their classes last and images on axis 1, and only the labels' numbers tell them apart.

    Both losses are computed, so that the host need not wait for those.
    """
    home = home_of(labels, logits)
    labels = labels if home is None else asarray(labels, device=home)
    last, second = _fit(labels, -1), _fit(labels, 1)
    is_second = second > last
    neither = "cross_entropy: the labels add up to 1 neither along the last axis nor along axis 1."
    logits = refusing(logits, (last == 0) & (second == 0), f"{neither} Say which has the classes with axis=.")
    if reduction == "none":
        # The shape of the result cannot depend on numbers.
        logits = refusing(logits, is_second, "cross_entropy: the labels have their classes on axis 1. Pass axis=1.")
        return cast(_against_probabilities(logits, labels, smoothing), dtype)

    def loss(is_chosen: Tensor, axis: int) -> Tensor:
        # The other loss must be finite, or its gradient would be NaN and not zero.
        scores, shares = (moveaxis(keep_where(is_chosen, x), axis, -1) for x in (logits, labels))
        return _reduced("cross_entropy", _against_probabilities(scores, shares, smoothing), dtype, reduction)

    return where(is_second, loss(is_second, 1), loss(~is_second, -1))


@composite
def cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    *,
    axis: int | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-probability of `labels`, which are integers, or probabilities of the logits' shape.

    The classes are on `axis`: by default the last, or axis 1 if that is where the probabilities add up to 1. A label
    that is `ignore_index` does not count, also in the mean. `label_smoothing` is the share of each label that is
    spread evenly over all classes.
    """
    name = "cross_entropy"
    (logits, dtype), labels = widened(name, logits), as_tensor(labels)
    smoothing = as_fraction(name, "label_smoothing", label_smoothing)
    if dtypes.is_float(labels.dtype) and logits.shape and labels.shape == logits.shape:
        if ignore_index is not None:
            raise ArgumentError(f"{name}: ignore_index needs integer labels, and these are probabilities.")
        dtype = promote(dtype, labels.dtype)
        if axis is None and logits.ndim > 2 and logits.size:
            return _by_own_axis(logits, labels, smoothing, dtype, reduction)
        losses = _against_probabilities(_classes_last(name, logits, axis), _classes_last(name, labels, axis), smoothing)
        return _reduced(name, losses, dtype, reduction)
    shifted = activations.below_peak(name, _classes_last(name, logits, axis), -1) if logits.shape else logits
    picked, counts = _at_labels(name, shifted, labels, ignore_index)
    losses = log(reductions.sum(exp(shifted), -1)) - picked
    return _reduced(name, _smoothed(losses, shifted, smoothing), dtype, reduction, counts)


@composite
def nll_loss(
    log_probabilities: TensorLike,
    labels: TensorLike,
    *,
    axis: int | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the entry of `axis`, by default the last, that each integer label picks."""
    scores, dtype = widened("nll_loss", log_probabilities)
    picked, counts = _at_labels("nll_loss", _classes_last("nll_loss", scores, axis), as_tensor(labels), ignore_index)
    return _reduced("nll_loss", -picked, dtype, reduction, counts)


def _paired(name: str, x: TensorLike, target: TensorLike) -> tuple[Tensor, Tensor, dtypes.DType]:
    (x, dtype), target = widened(name, x), as_tensor(target)
    if x.shape != target.shape:
        # Broadcasting (n, 1) against (n,) would quietly compare every pair.
        raise ShapeError(f"{name}: expected a target of shape {x.shape}, got {target.shape}. Reshape or broadcast it.")
    if target.dtype.kind in "biu":
        return x, cast(target, x.dtype, home_of(target, x)), dtype
    target, target_dtype = widened(name, target)
    return x, target, promote(dtype, target_dtype)


@composite
def mse_loss(x: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    x, target, dtype = _paired("mse_loss", x, target)
    error = x - target
    return _reduced("mse_loss", error * error, dtype, reduction)


@composite
def l1_loss(x: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    x, target, dtype = _paired("l1_loss", x, target)
    return _reduced("l1_loss", abs(x - target), dtype, reduction)


@composite
def huber_loss(x: TensorLike, target: TensorLike, *, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    x, target, dtype = _paired("huber_loss", x, target)
    delta, error = as_number("huber_loss", "delta", delta, 0), x - target
    slope = clip(error, -delta, delta)
    return _reduced("huber_loss", slope * (error - 0.5 * slope), dtype, reduction)


@composite
def binary_cross_entropy_with_logits(
    logits: TensorLike, target: TensorLike, *, pos_weight: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of `sigmoid(logits)` and probabilities `target`. `pos_weight` weights the positive term."""
    name = "binary_cross_entropy_with_logits"
    logits, target, dtype = _paired(name, logits, target)
    positive = target * logaddexp(-logits, 0)
    if pos_weight is not None:
        check_broadcasts_to(name, as_tensor(pos_weight).shape, logits.shape)
        positive = positive * pos_weight
    return _reduced(name, positive + (1 - target) * logaddexp(logits, 0), dtype, reduction)
