"""The continuous distributions. Each sample is a smooth function of its parameters, so gradients reach them."""

import math
from collections.abc import Callable
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_shape
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import DeviceLike, home_of
from tensorrt_lite._ops.elementwise.arithmetic import clip, maximum, minimum, nextafter, sign
from tensorrt_lite._ops.elementwise.logic import cast, isinf, where
from tensorrt_lite._ops.elementwise.transcendental import cos, exp, expit, log, log1p, sqrt, tan
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT, with_derivatives_of
from tensorrt_lite._ops.nn import activations
from tensorrt_lite.errors import ShapeError
from tensorrt_lite.random._covariance import check_options, factor_of
from tensorrt_lite.random._parameters import (
    Parameter,
    Size,
    doubled,
    float_dtype,
    not_negative,
    parameter,
    positive,
    shape_for,
    shape_of,
)
from tensorrt_lite.random._stream import Stream, unit_interval


def _with_location(name: str, quantile: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """The method that draws `loc + quantile(levels, scale)`."""

    def draw(
        self: Any,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        given = [parameter(name, loc), not_negative(name, "scale", scale)]
        return Continuous._draw(self, name, lambda u, loc, scale: loc + quantile(u, scale), given, size, dtype, device)

    draw.__name__ = draw.__qualname__ = name
    return entry_point(draw)


class Continuous(Stream):
    __slots__ = ()

    @entry_point
    def random(self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
        """Uniform numbers from 0 up to, but without, 1."""
        dtype = float_dtype("random", dtype)
        bits = self._bits(shape_for("random", size), device)
        with Override(device=bits.device):
            return unit_interval(bits, dtype)

    @entry_point
    def standard_normal(self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
        dtype, shape = float_dtype("standard_normal", dtype), shape_for("standard_normal", size)
        wide, bits = dtypes.accumulator(dtype), self._bits(shape, device)
        with Override(device=bits.device):
            more_bits = self._bits(shape, None) if wide == dtypes.float64 else bits << 32
            # The method of Box and Muller.
            radius = sqrt(-2 * log(1 - unit_interval(bits, wide)))
            return cast(radius * cos(2 * math.pi * unit_interval(more_bits, wide)), dtype)

    @entry_point
    def uniform(
        self,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Uniform numbers from `low` up to, but without, `high`."""
        low, high, dtype = parameter("uniform", low), parameter("uniform", high), float_dtype("uniform", dtype)
        shape, device = shape_for("uniform", size, low, high), device or home_of(low, high)
        unit = self.random(shape, dtypes.accumulator(dtype), device=device)
        with Override(device=unit.device):
            # In halves, since the width may overflow.
            return rounded_into((unit * (high / 2 - low / 2) + low / 2) * 2, low, high, dtype)

    @entry_point
    def normal(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        loc, scale = parameter("normal", loc), not_negative("normal", "scale", scale)
        noise = self.standard_normal(shape_for("normal", size, loc, scale), dtype, device=device or home_of(loc, scale))
        with Override(device=noise.device):
            return cast(noise * scale + loc, noise.dtype)

    def _draw(
        self,
        name: str,
        formula: Callable[..., Tensor],
        parameters: list[Parameter],
        size: Size,
        dtype: Any,
        device: DeviceLike,
    ) -> Tensor:
        """`formula(levels, *parameters)`, in double precision so that the tails are whole."""
        dtype = float_dtype(name, dtype)
        levels = self._levels(shape_for(name, size, *parameters), device or home_of(*parameters))
        with Override(device=levels.device):
            return cast(formula(levels, *map(doubled, parameters)), dtype)

    def _another(self, levels: Tensor) -> Tensor:
        return self._levels(levels.shape, None)

    def _gamma_parts(self, levels: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        """A gamma variate as a factor and an exponent, since for a small shape their product underflows."""
        from tensorrt_lite.random import _quantiles

        exponent = log(self._another(levels)) / where(shape == 0, 1, shape)
        return _quantiles.gamma(shape + 1, levels), where(shape == 0, -math.inf, exponent)

    def _gamma(self, levels: Tensor, shape: Tensor) -> Tensor:
        factor, exponent = self._gamma_parts(levels, shape)
        return factor * exp(exponent)

    def _log_gamma(self, levels: Tensor, shape: Tensor) -> Tensor:
        factor, exponent = self._gamma_parts(levels, shape)
        return log(factor) + exponent

    def _normal(self, levels: Tensor) -> Tensor:
        return sqrt(-2 * log(levels)) * cos(2 * math.pi * self._another(levels))

    @entry_point
    def standard_exponential(self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
        return self._draw("standard_exponential", lambda u: -log(u), [], size, dtype, device)

    @entry_point
    def exponential(
        self, scale: TensorLike = 1.0, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
    ) -> Tensor:
        given = [not_negative("exponential", "scale", scale)]
        return self._draw("exponential", lambda u, scale: -scale * log(u), given, size, dtype, device)

    laplace = _with_location("laplace", lambda u, scale: scale * sign(0.5 - u) * log(2 * minimum(u, 1 - u)))
    logistic = _with_location("logistic", lambda u, scale: scale * (log(u) - log1p(-u)))
    gumbel = _with_location("gumbel", lambda u, scale: -scale * log(-log(u)))

    @entry_point
    def lognormal(
        self,
        mean: TensorLike = 0.0,
        sigma: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        def formula(u: Tensor, mean: Tensor, sigma: Tensor) -> Tensor:
            return exp(mean + sigma * self._normal(u))

        given = [parameter("lognormal", mean), not_negative("lognormal", "sigma", sigma)]
        return self._draw("lognormal", formula, given, size, dtype, device)

    @entry_point
    def rayleigh(
        self, scale: TensorLike = 1.0, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
    ) -> Tensor:
        given = [not_negative("rayleigh", "scale", scale)]
        return self._draw("rayleigh", lambda u, scale: scale * sqrt(-2 * log(u)), given, size, dtype, device)

    @entry_point
    def standard_cauchy(self, size: Size = None, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
        return self._draw("standard_cauchy", lambda u: tan(math.pi * (u - 0.5)), [], size, dtype, device)

    @entry_point
    def standard_gamma(
        self, shape: TensorLike, size: Size = None, dtype: Any = None, *, device: DeviceLike = None
    ) -> Tensor:
        given = [not_negative("standard_gamma", "shape", shape)]
        return self._draw("standard_gamma", self._gamma, given, size, dtype, device)

    @entry_point
    def gamma(
        self,
        shape: TensorLike,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        def formula(u: Tensor, shape: Tensor, scale: Tensor) -> Tensor:
            return scale * self._gamma(u, shape)

        given = [not_negative("gamma", "shape", shape), not_negative("gamma", "scale", scale)]
        return self._draw("gamma", formula, given, size, dtype, device)

    @entry_point
    def chisquare(self, df: TensorLike, size: Size = None, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
        given = [positive("chisquare", "df", df)]
        return self._draw("chisquare", lambda u, df: 2 * self._gamma(u, df / 2), given, size, dtype, device)

    @entry_point
    def beta(
        self, a: TensorLike, b: TensorLike, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
    ) -> Tensor:
        def formula(u: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return expit(self._log_gamma(u, a) - self._log_gamma(self._another(u), b))

        given = [positive("beta", "a", a), positive("beta", "b", b)]
        return self._draw("beta", formula, given, size, dtype, device)

    @entry_point
    def standard_t(self, df: TensorLike, size: Size = None, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
        def formula(u: Tensor, df: Tensor) -> Tensor:
            return self._normal(u) * exp((log(df / 2) - self._log_gamma(self._another(u), df / 2)) / 2)

        given = [positive("standard_t", "df", df)]
        return self._draw("standard_t", formula, given, size, dtype, device)

    @entry_point
    def dirichlet(
        self, alpha: TensorLike, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
    ) -> Tensor:
        """Vectors that add up to 1, along a last axis that comes after `size`."""
        alpha = not_negative("dirichlet", "alpha", alpha)
        if len(shape_of(alpha)) != 1:
            raise ShapeError(f"dirichlet: expected alpha to be a vector, got shape {shape_of(alpha)}.")

        def formula(u: Tensor, alpha: Tensor) -> Tensor:
            return activations.softmax(self._log_gamma(u, alpha), -1)

        return self._draw("dirichlet", formula, [alpha], _with_last("dirichlet", size, alpha), dtype, device)

    @entry_point
    def multivariate_normal(
        self,
        mean: TensorLike,
        cov: TensorLike,
        size: Size = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        """Normal vectors, along a last axis that comes after `size`. `cov` may be singular, except for "cholesky"."""
        name = "multivariate_normal"
        mean, cov = parameter(name, mean), parameter(name, cov)
        check_options(shape_of(mean), shape_of(cov), check_valid, method)
        shape, dtype = _with_last(name, size, mean), float_dtype(name, dtype)
        with Override(device=resolve_device(device or home_of(mean, cov))):
            factor = factor_of(cov, None if check_valid == "ignore" else tol, is_definite=method == "cholesky")
        noise = self.standard_normal(shape, device=factor.device)
        with Override(device=noise.device):
            return cast(noise @ factor.mT + mean, dtype)


def rounded_into(x: Tensor, low: Parameter, high: Parameter, dtype: dtypes.DType) -> Tensor:
    """`x` in `dtype`, where rounding has taken it neither out beyond `low` nor as far as `high`."""
    start, stop = doubled(low), doubled(high)
    first, end = cast(start, dtype), cast(stop, dtype)
    # A range that the dtype cannot hold is left to overflow.
    last = where(isinf(end), end, nextafter(end, first))
    first = where(where(start < stop, first < start, first > start) & ~isinf(first), nextafter(first, end), first)
    bounds = [apply(STOP_GRADIENT, bound(first, last)) for bound in (minimum, maximum)]
    return with_derivatives_of(lambda: cast(x, dtype), lambda x: clip(cast(x, dtype), *bounds), x)


def _with_last(name: str, size: Size, vector: Parameter) -> tuple[int, ...]:
    return (*as_shape(name, () if size is None else size), *shape_of(vector))
