"""ReLU, and sums of exponentials that do not overflow, whose operands are in single or double precision."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._base.shapes import Axes, as_axes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import real, sign
from tensorrt_lite._ops.elementwise.logic import cast, isfinite, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import exp, expm1, log, log1p
from tensorrt_lite._ops.families import Elementwise, promote
from tensorrt_lite._ops.gradient_control import constant
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array


def _relu(xp: ModuleType, x: Array) -> Array:
    if xp is np:
        # NumPy's vector loop needs two whole arrays, and is four times as fast.
        result = np.empty_like(x)
        result.fill(0)
        np.maximum(x, result, out=result)
    else:
        result = xp.maximum(x, False)
    # Which of two zeros `maximum` picks depends on the dtype and the processor.
    result += False
    return result


RELU = Elementwise(
    "relu",
    "{x} <= 0 ? 0 : {x}",
    lambda g, out: keep_where(out != 0, g),
    compute=_relu,
    loop=lambda x: np.floor.resolve_dtypes((promote(x), None)),
    is_exact=True,
)


def _peak(name: str, x: Tensor, axis: Axes) -> Tensor | None:
    """The largest real part, if there is one. As a shift it cancels out, so no gradient flows through it."""
    if any(x.shape[position] == 0 for position in as_axes(name, axis, x.ndim)):
        return None
    return reductions.max(real(constant(x)), axis, keepdims=True)


def below_peak(name: str, x: Tensor, axis: Axes) -> Tensor:
    peak = _peak(name, x, axis)
    return x if peak is None else x - peak


def softmax(x: Tensor, axis: Axes) -> Tensor:
    weights = exp(below_peak("softmax", x, axis))
    return weights * (1 / reductions.sum(weights, axis, keepdims=True))


def log_softmax(x: Tensor, axis: Axes) -> Tensor:
    shifted = below_peak("log_softmax", x, axis)
    return shifted - log(reductions.sum(exp(shifted), axis, keepdims=True))


def log_sum_exp(x: Tensor, weights: Tensor | None, axis: Axes, *, is_signed: bool) -> tuple[Tensor, Tensor]:
    """The logarithm of the weighted sum, or with `is_signed` of its size, and its sign. The axes are kept."""
    peak = _peak("logsumexp", x if weights is None else where(weights == 0, -math.inf, x), axis)
    shift = 0 if peak is None else keep_where(isfinite(peak), peak)
    x = x - shift
    if weights is not None:
        # A weight of 0 hides even an infinity or a NaN. Other terms stay, for the gradient of that weight.
        x = where((weights != 0) | (real(x) < math.log(np.finfo(x.dtype).max) - 1), x, -math.inf)

    def total_of(terms: Tensor) -> Tensor:
        return reductions.sum(terms if weights is None else weights * terms, axis, keepdims=True)

    # The 1 of each largest term is summed apart, since it would swamp the small ones.
    is_peak = x == 0
    ones, rest = total_of(cast(is_peak, x.dtype)), total_of(where(is_peak, expm1(keep_where(is_peak, x)), exp(x)))
    total = ones + rest
    excess = where(real(ones) < 0, (-ones - 1) - rest, (ones - 1) + rest) if is_signed else (ones - 1) + rest
    is_near_one, is_zero = abs(excess) < 0.5, total == 0
    near_one, other = log1p(keep_where(is_near_one, excess)), where(is_zero, 1, total)
    if is_signed:
        near_one, other = real(near_one), abs(other)
    # A sum of nothing has a gradient of 0, so that it can be a masked term of another sum.
    return where(is_zero, -math.inf, where(is_near_one, near_one, log(other)) + shift), sign(total)
