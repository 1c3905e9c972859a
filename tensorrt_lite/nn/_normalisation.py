"""Layer, RMS and batch normalisation, as functions and as layers."""

import math

import numpy as np

from tensorrt_lite._autodiff.composites import composite
from tensorrt_lite._base.arguments import as_count
from tensorrt_lite._base.shapes import Shape, as_shape
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Locked
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.handles.variable import Variable, commit
from tensorrt_lite._ops.shape.shaping import RESHAPE
from tensorrt_lite._ops.statistics.reductions import mean
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError
from tensorrt_lite.nn._functions import as_fraction, as_number, widened
from tensorrt_lite.nn._module import Module, filled


def layer_norm(x: TensorLike, weight: TensorLike, bias: TensorLike, eps: float = 1e-5) -> Tensor:
    """Normalise the trailing axes that `weight` and `bias` have. If both are None, the last axis."""
    return _over_last_axes("layer_norm", x, None, weight, bias, eps)


def rms_norm(x: TensorLike, weight: TensorLike | None = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square over the trailing axes that `weight` has, or else over the last axis.

    By default `eps` is the spacing of float32 at 1, or of float64 for doubles.
    """
    return _over_last_axes("rms_norm", x, None, weight, None, eps)


@composite
def _over_last_axes(
    name: str, x: TensorLike, shape: Shape | None, weight: TensorLike, bias: TensorLike, eps: float | None
) -> Tensor:
    x, dtype = widened(name, x)
    weight, bias = (None if part is None else as_tensor(part) for part in (weight, bias))
    given = [part for part in (weight, bias) if part is not None]
    shapes = ([shape] if shape else []) + [part.shape for part in given] or [x.shape[-1:]]
    if not shapes[0] or x.shape[-len(shapes[0]) :] != shapes[0] or len(set(shapes)) > 1:
        got = " and ".join(map(str, dict.fromkeys(shapes)))
        raise ShapeError(f"{name}: weight and bias must match the last axes of shape {x.shape}, got {got}.")
    axes = tuple(range(-len(shapes[0]), 0))
    if name == "layer_norm":
        x = x - mean(x, axes, keepdims=True)
    eps = float(np.finfo(x.dtype).eps) if eps is None else as_number(name, "eps", eps, 0)
    result = x * (1 / sqrt(mean(x * x, axes, keepdims=True) + eps))
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return cast(result, promote(dtype, *[part.dtype for part in given]))


def batch_norm(
    x: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of (batch, channels, ...) by the running statistics.

    With `training` it goes by the batch's own, and moves the running ones, variables or None, towards those.
    """
    return _batch_norm(x, [running_mean, running_var, weight, bias], training, momentum, eps, None)


def _batch_norm(
    x: TensorLike, given: list[TensorLike], training: bool, momentum: float | None, eps: float, count: Variable | None
) -> Tensor:
    x, dtype = widened("batch_norm", x)
    centre, variance, weight, bias = parts = [None if part is None else as_tensor(part) for part in given]
    for label, part in zip(("running_mean", "running_var", "weight", "bias"), parts, strict=True):
        if x.ndim < 2 or (part is not None and part.shape != x.shape[1:2]):
            raise ShapeError(
                f"batch_norm: expected x of shape (batch, channels, ...) and a {label} of shape (channels,), got "
                f"{x.shape} and {part if part is None else part.shape}."
            )

    def per_channel(values: Tensor) -> Tensor:
        return apply(RESHAPE, values, shape=(*values.shape, *[1] * (x.ndim - 2)))

    if training:
        axes, size = (0, *range(2, x.ndim)), math.prod((x.shape[0], *x.shape[2:]))
        if size < 2:
            raise ShapeError(f"batch_norm: training needs at least 2 values for each channel, got shape {x.shape}.")
        running, centre = [centre, variance], mean(x, axes)
        centred = x - per_channel(centre)
        variance = mean(centred * centred, axes)
        if any(part is not None for part in running):
            _track(running, [centre, variance * (size / (size - 1))], momentum, count)
    elif centre is None or variance is None:
        raise ArgumentError("batch_norm: without training=True, running_mean and running_var cannot be None.")
    else:
        centred = x - per_channel(cast(centre, x.dtype))
    scale = 1 / sqrt(cast(variance, x.dtype) + as_number("batch_norm", "eps", eps, 0))
    result = centred * per_channel(scale if weight is None else scale * weight)
    if bias is not None:
        result = result + per_channel(bias)
    return cast(result, promote(dtype, *[part.dtype for part in (weight, bias) if part is not None]))


def _track(running: list[Tensor | None], seen: list[Tensor], momentum: float | None, count: Variable | None) -> None:
    variables = [part for part in running if isinstance(part, Variable)]
    if len(variables) != len(running):
        raise ArgumentTypeError("batch_norm: to train, running_mean and running_var must be variables, or both None.")
    cells = [variable._cell for variable in (*variables, count) if variable is not None]
    with Locked(cells), Override(device=variables[0].device):
        counted = [] if count is None else [count + 1]
        is_average = momentum is None and counted
        share = 1 / counted[0] if is_average else as_fraction("batch_norm", "momentum", momentum)  # type: ignore[arg-type]
        new = [
            cast((1 - share) * cast(old, x.dtype) + share * apply(STOP_GRADIENT, x), old.dtype)
            for old, x in zip(variables, seen, strict=True)
        ]
        commit(cells, new + counted)


def _normalized_shape(name: str, given: int | Shape) -> Shape:
    if not (shape := as_shape(name, given)):
        raise ShapeError(f"{name}: normalized_shape needs at least one axis.")
    return shape


class LayerNorm(Module):
    """`layer_norm` over the last axes, which have `normalized_shape`."""

    @entry_point
    def __init__(
        self, normalized_shape: int | Shape, *, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _normalized_shape("LayerNorm", normalized_shape), eps
        self.weight = filled(self.normalized_shape, 1) if elementwise_affine else None
        self.bias = filled(self.normalized_shape, 0) if elementwise_affine and bias else None

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        return _over_last_axes("layer_norm", x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` over the last axes, which have `normalized_shape`."""

    @entry_point
    def __init__(
        self, normalized_shape: int | Shape, *, eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _normalized_shape("RMSNorm", normalized_shape), eps
        self.weight = filled(self.normalized_shape, 1) if elementwise_affine else None

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        return _over_last_axes("rms_norm", x, self.normalized_shape, self.weight, None, self.eps)


class _BatchNorm(Module):
    _accumulators = ("running_mean", "running_var")
    _ranks: tuple[int, ...]

    @entry_point
    def __init__(
        self,
        num_features: int,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        name = type(self).__name__
        self.num_features, self.eps = as_count(name, "num_features", num_features), eps
        self.momentum = None if momentum is None else as_fraction(name, "momentum", momentum)
        shape = (self.num_features,)
        self.weight = filled(shape, 1) if affine else None
        self.bias = filled(shape, 0) if affine else None
        self.running_mean = filled(shape, 0, trainable=False) if track_running_stats else None
        self.running_var = filled(shape, 1, trainable=False) if track_running_stats else None
        self.num_batches_tracked = Variable(0, trainable=False) if track_running_stats else None

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}: expected {' or '.join(map(str, self._ranks))} axes, the second of length "
                f"{self.num_features}, got shape {x.shape}."
            )
        given = [self.running_mean, self.running_var, self.weight, self.bias]
        training = self.training or self.running_mean is None
        return _batch_norm(x, given, training, self.momentum, self.eps, self.num_batches_tracked)


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of (batch, channels) or (batch, channels, length). A momentum of None averages all batches."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of (batch, channels, height, width). A momentum of None averages all batches."""

    _ranks = (4,)
