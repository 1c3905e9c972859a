"""First values for parameters. Each function gives a new tensor on the current device.

A weight's shape is PyTorch's: (outputs, inputs, *kernel).
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.arguments import check_choice
from tensorrt_lite._base.shapes import Shape, as_shape
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import DeviceLike, asarray, iota
from tensorrt_lite._ops.elementwise.arithmetic import clip
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.shape.shaping import concat, reshape
from tensorrt_lite._runtime.failures import as_ours
from tensorrt_lite.errors import ArgumentError, ShapeError
from tensorrt_lite.nn._functions import as_number, generator_of
from tensorrt_lite.random import Generator
from tensorrt_lite.random._distributions import Distributions, float_dtype, rounded_into

__all__ = [
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

# A fused draw is some twenty times quicker than an eager one. Blocks of one size share one compiled kernel.
_BLOCK = 1 << 18
_FLOAT = dtypes.float32
_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


@final
class _Keyed(Distributions):
    """A stream that is a pure function of its key."""

    def __init__(self, key: Tensor) -> None:
        self._key, self._draws = key, itertools.count()

    def _bits(self, shape: Shape, device: DeviceLike) -> Tensor:
        return philox(self._key, next(self._draws), iota(shape, self._key.device))


@functools.lru_cache(maxsize=32)
def _block_kernel(method: str, dtype: dtypes.DType, _setting: Any) -> Callable[[Tensor, float, float], Tensor]:
    """One function for each setting, so that none warns of retracing."""
    from tensorrt_lite._tracing.function import Function

    return Function(lambda key, a, b: getattr(_Keyed(key), method)(a, b, _BLOCK, dtype=dtype), name=f"init.{method}")


def _draw(method: str, shape: int | Shape, a: float, b: float, rng: Generator | None, dtype: Any) -> Tensor:
    generator, shape, dtype = generator_of(method, rng), as_shape(method, shape), float_dtype(method, dtype)
    wide, size = dtypes.accumulator(dtype), math.prod(shape)
    if size < _BLOCK:
        return cast(getattr(generator, method)(a, b, shape, dtype=wide), dtype)
    scope = current_scope()
    try:
        # Each block alone would fit. They and the whole are there together.
        (scope.device or scope.settings.device)._backend.weigh(2 * size * wide.itemsize)
    except MemoryError as error:
        raise as_ours(error, f"{method} of shape {shape}") from None
    keys = generator._bits((-(-size // _BLOCK),), None)
    kernel = _block_kernel(method, wide, (scope.settings.key, scope.device, scope.placement))
    blocks = [kernel(key, a, b) for key in keys]
    blocks[-1] = blocks[-1][: size - _BLOCK * (len(blocks) - 1)]
    return asarray(reshape(concat(blocks), shape), dtype=dtype, copy=True)


def uniform(
    shape: int | Shape, low: float = 0.0, high: float = 1.0, *, rng: Generator | None = None, dtype: Any = _FLOAT
) -> Tensor:
    """Uniform numbers from `low` up to `high`."""
    low, dtype = as_number("uniform", "low", low), float_dtype("uniform", dtype)
    high = as_number("uniform", "high", high, low)
    wide = _draw("uniform", shape, low, high, rng, dtypes.accumulator(dtype))
    return wide if wide.dtype == dtype else rounded_into(wide, low, high, dtype)


def normal(
    shape: int | Shape, mean: float = 0.0, std: float = 1.0, *, rng: Generator | None = None, dtype: Any = _FLOAT
) -> Tensor:
    """Normal numbers with this mean and standard deviation."""
    return _draw("normal", shape, as_number("normal", "mean", mean), as_number("normal", "std", std, 0), rng, dtype)


def trunc_normal(
    shape: int | Shape,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    rng: Generator | None = None,
    dtype: Any = _FLOAT,
) -> Tensor:
    """Normal numbers from `a` to `b`. As in PyTorch, these are values, and not multiples of `std`."""
    from tensorrt_lite.special import ndtri

    dtype, mean = float_dtype("trunc_normal", dtype), as_number("trunc_normal", "mean", mean)
    if not (as_number("trunc_normal", "std", std) > 0 and a < b):
        raise ArgumentError(f"trunc_normal: expected std > 0 and a < b, got {std}, {a} and {b}.")
    # Only the lower tail of the distribution function keeps its digits.
    scale = -std if a > mean else std
    low, high = sorted(math.erfc((mean - bound) / scale / math.sqrt(2)) / 2 for bound in (a, b))
    if low == high:
        raise ArgumentError(f"trunc_normal: there is no mass from {a} to {b}, with a mean of {mean} and std {std}.")
    levels = clip(uniform(shape, low, high, rng=rng, dtype=dtypes.float64), math.ulp(0), 1 - 2**-53)
    return cast(clip(ndtri(levels) * scale + mean, a, b), dtype)


def _fans(name: str, shape: Shape) -> dict[str, int]:
    if len(shape := as_shape(name, shape)) < 2 or 0 in shape:
        raise ShapeError(f"{name}: expected a shape (outputs, inputs, ...) with no length of 0, got {shape}.")
    return {"fan_in": math.prod(shape[1:]), "fan_out": shape[0] * math.prod(shape[2:])}


def _xavier_std(name: str, shape: Shape, gain: float) -> float:
    return as_number(name, "gain", gain, 0) * math.sqrt(2 / sum(_fans(name, shape).values()))


def _kaiming_std(name: str, shape: Shape, a: float, mode: str, nonlinearity: str) -> float:
    fans, gains = _fans(name, shape), _GAINS | {"leaky_relu": math.sqrt(2 / (1 + as_number(name, "a", a) ** 2))}
    check_choice(name, "mode", mode, fans)
    check_choice(name, "nonlinearity", nonlinearity, gains)
    return gains[nonlinearity] / math.sqrt(fans[mode])


def xavier_uniform(shape: Shape, *, gain: float = 1.0, rng: Generator | None = None, dtype: Any = _FLOAT) -> Tensor:
    """Uniform, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform", shape, gain)
    return uniform(shape, -bound, bound, rng=rng, dtype=dtype)


def xavier_normal(shape: Shape, *, gain: float = 1.0, rng: Generator | None = None, dtype: Any = _FLOAT) -> Tensor:
    """Normal, with the standard deviation of `xavier_uniform`."""
    return normal(shape, std=_xavier_std("xavier_normal", shape, gain), rng=rng, dtype=dtype)


def kaiming_uniform(
    shape: Shape,
    *,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    rng: Generator | None = None,
    dtype: Any = _FLOAT,
) -> Tensor:
    """Uniform, with a standard deviation of the nonlinearity's gain over `sqrt(fan)`. `a` is leaky_relu's slope."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform", shape, a, mode, nonlinearity)
    return uniform(shape, -bound, bound, rng=rng, dtype=dtype)


def kaiming_normal(
    shape: Shape,
    *,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    rng: Generator | None = None,
    dtype: Any = _FLOAT,
) -> Tensor:
    """Normal, with the standard deviation of `kaiming_uniform`."""
    return normal(shape, std=_kaiming_std("kaiming_normal", shape, a, mode, nonlinearity), rng=rng, dtype=dtype)


def orthogonal(shape: Shape, *, gain: float = 1.0, rng: Generator | None = None, dtype: Any = _FLOAT) -> Tensor:
    """As a matrix of `shape[0]` rows, `gain` times one whose rows or columns, whichever are fewer, are orthonormal."""
    from tensorrt_lite.linalg import diagonal, qr

    columns, dtype = _fans("orthogonal", shape)["fan_in"], float_dtype("orthogonal", dtype)
    gain, rows = as_number("orthogonal", "gain", gain), shape[0]
    q, r = qr(normal((max(rows, columns), min(rows, columns)), rng=rng, dtype=dtypes.accumulator(dtype)))
    # The factorisation's choice of signs would bias the draw.
    q = where(diagonal(r) < 0, -q, q) * gain
    return asarray(reshape(q if rows >= columns else q.mT, shape), dtype=dtype, copy=True)


expose(globals())
