"""The distributions. A continuous sample is a smooth function of its parameters, so gradients reach them.

Parameters on the host are checked at the call, and tensors on their device.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._autodiff.custom import refusing_gradient
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, as_shape, broadcast, check_broadcasts_to
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.creation import DeviceLike, asarray, eye, home_of
from tensorrt_lite._ops.elementwise.arithmetic import clip, maximum, minimum, nextafter, sign
from tensorrt_lite._ops.elementwise.logic import cast, isinf, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import cos, exp, expit, log, log1p, sqrt, tan
from tensorrt_lite._ops.gradient_control import constant, with_derivatives_of
from tensorrt_lite._ops.nn import activations
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError
from tensorrt_lite.random._stream import Stream, unit_interval

Size: TypeAlias = int | Shape | None
# A Python number, a NumPy array or a tensor.
Parameter: TypeAlias = Any

# A Poisson distribution's counts still fit int64.
_HIGHEST_RATE = 9.2e18


def parameter(name: str, given: TensorLike) -> Parameter:
    if type(given) in (int, float) or isinstance(given, WeakFloat):
        return given
    if isinstance(given, Tensor):
        # A variable is read once, so that what is checked is what is used.
        read: Any = wrap(given._value)
    else:
        read = value.data if (value := to_value(given)).device is None else wrap(value)
    if read.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real parameters, got {read.dtype}.")
    return read


def not_negative(name: str, label: str, given: TensorLike) -> Parameter:
    x = parameter(name, given)
    return refusing(x, x < 0, f"{name}: {label} cannot be negative.")


def positive(name: str, label: str, given: TensorLike) -> Parameter:
    x = parameter(name, given)
    return refusing(x, x <= 0, f"{name}: {label} has to be positive.")


def without_gradient(name: str, label: str, given: TensorLike) -> Parameter:
    x = parameter(name, given)
    message = (
        f"{name}: {label} is being differentiated, but a discrete draw passes no gradient on to it. "
        f"Pass stop_gradient({label}) if that is meant."
    )
    return wrap(refusing_gradient(x._value, message)) if isinstance(x, Tensor) else x


def doubled(x: Parameter) -> Tensor:
    """In double precision, on the device of the enclosing draw."""
    return cast(x, dtypes.float64) if isinstance(x, Tensor) else asarray(x, dtype=dtypes.float64)


def shape_of(x: Parameter) -> Shape:
    return x.shape if isinstance(x, Tensor | np.ndarray) else ()


def shape_for(name: str, size: Size, *parameters: Parameter) -> Shape:
    least = broadcast(name, *map(shape_of, parameters))
    if size is None:
        return least
    check_broadcasts_to(name, least, as_shape(name, size))
    return as_shape(name, size)


def float_dtype(name: str, dtype: Any) -> dtypes.DType:
    result = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(result):
        raise DTypeError(f"{name}: expected a float dtype, got {result}.")
    return result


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
        return Distributions._draw(
            self, name, lambda u, loc, scale: loc + quantile(u, scale), given, size, dtype, device
        )

    draw.__name__ = draw.__qualname__ = name
    return entry_point(draw)


class Distributions(Stream):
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
        given = [not_negative("gamma", "shape", shape), not_negative("gamma", "scale", scale)]
        return self._draw("gamma", lambda u, shape, scale: scale * self._gamma(u, shape), given, size, dtype, device)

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
        vector, matrix = shape_of(mean), shape_of(cov)
        if len(vector) != 1 or matrix != vector * 2 or not vector[0]:
            raise ShapeError(f"{name}: expected shapes (n,) and (n, n) for n >= 1, got {vector} and {matrix}.")
        if check_valid not in ("warn", "raise", "ignore"):
            raise ArgumentError(f"{name}: check_valid is 'warn', 'raise' or 'ignore', got {check_valid!r}.")
        if method not in ("svd", "eigh", "cholesky"):
            raise ArgumentError(f"{name}: method is 'svd', 'eigh' or 'cholesky', got {method!r}.")
        shape, dtype = _with_last(name, size, mean), float_dtype(name, dtype)
        with Override(device=resolve_device(device or home_of(mean, cov))):
            factor = _covariance_factor(cov, None if check_valid == "ignore" else tol, is_definite=method == "cholesky")
        noise = self.standard_normal(shape, device=factor.device)
        with Override(device=noise.device):
            return cast(noise @ factor.mT + mean, dtype)

    @entry_point
    def integers(
        self,
        low: TensorLike,
        high: TensorLike = None,
        size: Size = None,
        dtype: Any = None,
        endpoint: bool = False,
        *,
        device: DeviceLike = None,
    ) -> Tensor:
        """Uniform integers from `low` up to, but without, `high`; or from 0 up to `low`. The bounds broadcast."""
        dtype = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype)
        if dtype.kind not in "biu":
            raise DTypeError(f"integers: expected an integer dtype, got {dtype}.")
        first, stop = map(_bound, (0, low) if high is None else (low, high))
        shape, device = shape_for("integers", size, first, stop), device or home_of(first, stop)
        if 0 in shape:
            # As in NumPy, any range will do for no numbers.
            first, stop = 0, 1
        lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        is_bad = (stop < first if endpoint else stop <= first) | (first < lowest) | (stop > highest + (not endpoint))
        if type(first) is int and type(stop) is int:
            if is_bad:
                raise ArgumentError(f"integers: the range from {first} to {stop} is empty or does not fit {dtype}.")
            offset = self._below(stop + bool(endpoint) - first, shape, device)
            with Override(device=offset.device):
                return cast(offset + first % (1 << 64), dtype)
        with Override(device=resolve_device(device)):
            start = refusing(_wrapped(first), is_bad, f"integers: a range is empty or does not fit {dtype}.")
        with Override(device=start.device):
            return cast(self._below(_wrapped(stop) + int(bool(endpoint)) - start, shape, None) + start, dtype)

    @entry_point
    def poisson(self, lam: TensorLike = 1.0, size: Size = None, *, device: DeviceLike = None) -> Tensor:
        """Counts of events whose mean is `lam`, as int64."""
        from tensorrt_lite.random import _quantiles

        lam = without_gradient("poisson", "lam", lam)
        with np.errstate(over="ignore"):  # For a half, the limit is infinity.
            is_bad = (lam < 0) | (lam != lam) | (lam >= _HIGHEST_RATE)
        lam = refusing(lam, is_bad, f"poisson: lam has to be from 0 to {_HIGHEST_RATE}, and not NaN.")
        levels = self._levels(shape_for("poisson", size, lam), device or home_of(lam))
        with Override(device=levels.device):
            return _quantiles.poisson(doubled(lam), levels)

    @entry_point
    def binomial(self, n: TensorLike, p: TensorLike, size: Size = None, *, device: DeviceLike = None) -> Tensor:
        """Counts of successes in `n` trials that each have the chance `p`, as int64."""
        from tensorrt_lite.random import _quantiles

        n, p = not_negative("binomial", "n", without_gradient("binomial", "n", n)), without_gradient("binomial", "p", p)
        if type(n) is not int and getattr(n, "dtype", dtypes.float64).kind not in "biu":
            n = refusing(n, n % 1 != 0, "binomial: n has to be a whole number.")
        p = refusing(p, (p < 0) | (p > 1) | (p != p), "binomial: p has to be from 0 to 1, and not NaN.")
        levels = self._levels(shape_for("binomial", size, n, p), device or home_of(n, p))
        with Override(device=levels.device):
            return _quantiles.binomial(asarray(n, dtype=dtypes.int64), doubled(p), levels)


def rounded_into(x: Tensor, low: Parameter, high: Parameter, dtype: dtypes.DType) -> Tensor:
    """`x` in `dtype`, where rounding has taken it neither out beyond `low` nor as far as `high`."""
    start, stop = doubled(low), doubled(high)
    first, end = cast(start, dtype), cast(stop, dtype)
    # A range that the dtype cannot hold is left to overflow.
    last = where(isinf(end), end, nextafter(end, first))
    first = where(where(start < stop, first < start, first > start) & ~isinf(first), nextafter(first, end), first)
    bounds = [constant(bound(first, last)) for bound in (minimum, maximum)]
    return with_derivatives_of(lambda: cast(x, dtype), lambda x: clip(cast(x, dtype), *bounds), x)


def _with_last(name: str, size: Size, vector: Parameter) -> tuple[int, ...]:
    return (*as_shape(name, () if size is None else size), *shape_of(vector))


def _bound(given: TensorLike) -> Parameter:
    bound = parameter("integers", given)
    if type(bound) is not int and getattr(bound, "dtype", dtypes.float64).kind not in "biu":
        raise DTypeError(f"integers: expected integers as bounds, got {getattr(bound, 'dtype', 'a float')}.")
    return int(bound) if isinstance(bound, np.ndarray) and not bound.ndim else bound


def _wrapped(bound: Parameter) -> Tensor:
    """Modulo 2**64."""
    return cast(asarray(np.uint64(bound % (1 << 64)) if type(bound) is int else bound), dtypes.uint64)


def _covariance_factor(given: Parameter, tolerance: float | None, *, is_definite: bool) -> Tensor:
    """Always Cholesky's: eigenvectors differ between devices, and have no derivative at repeated eigenvalues."""
    from tensorrt_lite import linalg

    cov, identity = doubled(given), eye(given.shape[0])
    variances = reductions.sum(keep_where(identity, constant(cov)), -1, keepdims=True)
    scales = sqrt(where(variances > 0, variances, 1))
    unit = cov / scales / scales.mT
    symmetric = (unit + unit.mT) / 2
    digits = dtypes.significant_bits(given.dtype if dtypes.is_float(given.dtype) else dtypes.float64)
    rounding = given.shape[0] * 2.0 ** (2 - digits)
    fault = constant(reductions.max(abs(unit - symmetric)))
    if not is_definite:
        # A singular matrix is lifted just clear of rounding.
        shortfall = clip(-reductions.min(linalg.eigvalsh(constant(symmetric))), 0)
        symmetric, fault = symmetric + (shortfall + rounding) * identity, fault + shortfall
    factor: Tensor = keep_where(variances != 0, scales) * linalg.cholesky(symmetric)
    if tolerance is not None:
        message = "multivariate_normal: cov is not symmetric and positive semidefinite, to within tol."
        factor = refusing(factor, fault > tolerance + rounding, message)
    return factor
