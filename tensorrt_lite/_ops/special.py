"""The primitives behind `tensorrt_lite.special`, with derivatives that keep their digits.

They compute in single or double precision.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import Rule, example
from tensorrt_lite._core.schema import between
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.arithmetic import clip, sign
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import cos, exp, expm1, log, log1p, sin, sqrt
from tensorrt_lite._ops.families import Elementwise, Kind, Loop, promote
from tensorrt_lite._ops.gradient_control import constant
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array, HostArray, special_functions
from tensorrt_lite.errors import NoGradientError

# A formula, and a point at which it and its derivatives are finite.
Branch: TypeAlias = tuple[Callable[[Tensor], Tensor], float]


def special(
    name: str, *partials: Rule, scalar: str | None = None, takes_complex: bool = False, **options: Any
) -> Elementwise:
    """Declare an op. Unless `compute` is given, its kernel is the function of this name in SciPy and in CuPy."""

    def loop(*kinds: Kind, **_: Any) -> Loop:
        dtype = dtypes.accumulator(dtypes.inexact(promote(*kinds)))
        if dtype.kind == "c" and not takes_complex:
            raise TypeError
        return (dtype,) * (len(kinds) + 1)

    def from_library(xp: ModuleType, *arrays: Array) -> Array:
        return getattr(special_functions(xp), name)(*arrays)

    usual: dict[str, Any] = {"compute": from_library, "inputs": "x y" if len(partials) == 2 else "x"}
    return Elementwise(name, scalar, *partials, loop=loop, **usual | options)


def no_derivative(name: str, parameter: str) -> Rule:
    def refuse() -> Tensor:
        raise NoGradientError(f"{name} has no derivative by {parameter} here. Pass stop_gradient({parameter}).")

    return refuse


def double(x: Tensor) -> Tensor:
    """For formulas that cancel more digits than single precision can spare."""
    return cast(x, dtypes.float64)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Of a tensor or an array, with the constant term first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def piecewise(x: Tensor, condition: Tensor, inside: Branch, outside: Branch) -> Tensor:
    """Each formula sees its own elements only, since a NaN in the other one would reach the next derivative."""
    (first, first_safe), (second, second_safe) = inside, outside
    return where(condition, first(where(condition, x, first_safe)), second(where(condition, second_safe, x)))


# Quotients and products of elementary functions, at whose edges the plain formula fails.

_POSITIVE = (0.5, 2)
_PI = f"({{T}}){math.pi}"
# Taylor's series of the slopes. They are longer than the slopes need, for the sake of higher derivatives.
_SINC_SLOPE = [(-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 13)]
_EXPREL_SLOPE = [k / math.factorial(k + 1) for k in range(1, 23)]


def _sinc_slope(x: Tensor) -> Tensor:
    angle = math.pi * x
    near_zero = (lambda y: y * polynomial(y * y, _SINC_SLOPE), 0)
    return math.pi * piecewise(angle, abs(angle) < 1.5, near_zero, (lambda y: (cos(y) - sin(y) / y) / y, 2))


SINC = special(
    "sinc",
    lambda g, x: g * _sinc_slope(x),
    scalar=f"{{x}} == 0 ? 1 : sin{{f}}({_PI} * {{x}}) / ({_PI} * {{x}})",
    compute=lambda xp, x: xp.where(x == 0, 1, xp.sin(math.pi * x) / (math.pi * x)),
    takes_complex=True,
)


def _exprel(xp: ModuleType, x: Array) -> Array:
    # The exponential overflows before the quotient does.
    root = xp.exp(x / 2)
    return xp.where(x > 64, xp.where(x == np.inf, x, root / x * root), xp.where(x == 0, 1, xp.expm1(x) / x))


def _exprel_slope(x: Tensor) -> Tensor:
    def far(x: Tensor) -> Tensor:
        rising = (lambda x: EXPREL(x) * (1 - 1 / x) + 1 / x, 2)
        return piecewise(x, x > 0, rising, (lambda x: (exp(x) - EXPREL(x)) / x, -2))

    return piecewise(x, abs(x) < 1, (lambda x: polynomial(x, _EXPREL_SLOPE), 0), (far, 2))


EXPREL = special(
    "exprel",
    lambda g, x: g * _exprel_slope(x),
    scalar="{x} == 0 ? 1 : {x} == RT_INFINITY ? {x} : {x} > 64 ? exp{f}({x} / 2) / {x} * exp{f}({x} / 2) "
    ": expm1{f}({x}) / {x}",
    compute=_exprel,
)
LOGIT = special(
    "logit",
    lambda g, x: g / (x * (1 - x)),
    # Near a half, the logarithm of the odds has lost its digits.
    scalar="fabs{f}(2 * {x} - 1) < ({T})0.5 ? 2 * atanh{f}(2 * {x} - 1) : rt_log{f}({x} / (1 - {x}))",
    compute=lambda xp, x: xp.where(abs(2 * x - 1) < 0.5, 2 * xp.arctanh(2 * x - 1), xp.log(x / (1 - x))),
    domain=(0.2, 0.8),
)


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    """`x / y`, but 0 for 0 / 0: there, these functions do not depend on `y`."""
    return x / where((x == 0) & (y == 0), 1, y)


def _xlog1py(xp: ModuleType, x: Array, y: Array) -> Array:
    if xp is np and y.dtype.kind == "c":
        # NumPy's complex log1p is only log(1 + y).
        return special_functions(np).xlog1py(x, y)
    return xp.where((x == 0) & (y == y), 0, x * xp.log1p(y))


def _is_undefined(x: Tensor, argument: Tensor) -> Tensor:
    """Where a factor of 0 hides a logarithm that has no finite value. The slope by `x` is then 0, as in PyTorch."""
    return (x == 0) & (argument == 0 if argument.dtype.kind == "c" else argument <= 0)


XLOGY = special(
    "xlogy",
    lambda g, x, y: g * log(where(_is_undefined(x, y), 1, y)),
    lambda g, x, y: g * _quotient(x, y),
    scalar="({x} == 0) & ({y} == {y}) ? 0 : {x} * rt_log{f}({y})",
    compute=lambda xp, x, y: xp.where((x == 0) & (y == y), 0, x * xp.log(y)),
    takes_complex=True,
    domain=_POSITIVE,
)
XLOG1PY = special(
    "xlog1py",
    lambda g, x, y: g * log1p(where(_is_undefined(x, 1 + y), 0, y)),
    lambda g, x, y: g * _quotient(x, 1 + y),
    scalar="({x} == 0) & ({y} == {y}) ? 0 : {x} * log1p{f}({y})",
    compute=_xlog1py,
    takes_complex=True,
    domain=_POSITIVE,
)
ENTR = special(
    "entr",
    lambda g, x: -g * (1 + log(x)),
    scalar="{x} == 0 ? 0 : {x} < 0 ? -RT_INFINITY : -{x} * rt_log{f}({x})",
    compute=lambda xp, x: xp.where(x == 0, 0, xp.where(x < 0, -np.inf, -x * xp.log(x))),
    domain=_POSITIVE,
)


def _rel_entr(xp: ModuleType, x: Array, y: Array) -> Array:
    ratio = x / y
    apart = xp.where((ratio > 1e-30) & (ratio < 1e30), xp.log(ratio), xp.log(x) - xp.log(y))
    inside = x * xp.where((ratio > 0.5) & (ratio < 2), xp.log1p((x - y) / y), apart)
    return xp.where((x > 0) & (y > 0) | (x != x) | (y != y), inside, xp.where((x == 0) & (y >= 0), 0, np.inf))


REL_ENTR = special(
    "rel_entr",
    lambda g, x, y: g * (1 + (log(x) - log(y))),
    lambda g, x, y: -g * _quotient(x, y),
    # A ratio near 1 has lost digits, and an extreme one may have overflowed.
    scalar="(({x} > 0) & ({y} > 0)) | ({x} != {x}) | ({y} != {y}) ? {x} * ("
    "({x} / {y} > ({T})0.5) & ({x} / {y} < 2) ? log1p{f}(({x} - {y}) / {y}) : "
    "({x} / {y} > ({T})1e-30) & ({x} / {y} < ({T})1e30) ? rt_log{f}({x} / {y}) : rt_log{f}({x}) - rt_log{f}({y})"
    ") : ({x} == 0) & ({y} >= 0) ? 0 : RT_INFINITY",
    compute=_rel_entr,
    domain=_POSITIVE,
)


# The relatives of the error function, and the normal distribution.

_ROOT_OF_PI, _ROOT_OF_TWO_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)
# Far out, the upper tail of the normal distribution is density(t) / t times this series in 1 / t**2.
_TAIL = [float(math.prod(range(-1, -2 * k, -2))) for k in range(24)]


def _reciprocal_series(series: list[float]) -> list[float]:
    result = [1.0]
    for k in range(1, len(series)):
        result.append(-sum(series[j] * result[k - j] for j in range(1, k + 1)))
    return result


_HAZARD = _reciprocal_series(_TAIL)


def _normal_density(x: Tensor) -> Tensor:
    return exp(-0.5 * (x * x)) / _ROOT_OF_TWO_PI


def _erfcx_slope(x: Tensor) -> Tensor:
    # The closed form is the difference of two ever closer numbers.
    far = (lambda x: (small := 0.5 / x / x) * polynomial(small, _TAIL[1:]), 8)
    return piecewise(x, x > 8, far, (lambda x: _ROOT_OF_PI * x * ERFCX(x) - 1, 0)) * (2 / _ROOT_OF_PI)


def _log_ndtr_slope(x: Tensor) -> Tensor:
    far = (lambda x: -x - polynomial(1 / x / x, _HAZARD[1:]) / x, -12)
    left = (lambda x: 2 / _ROOT_OF_TWO_PI / ERFCX(x * -math.sqrt(0.5)), 0)
    near = (lambda x: piecewise(x, x < 0, left, (lambda x: _normal_density(x) / NDTR(x), 0)), 0)
    return piecewise(x, x < -12, far, near)


ERFC = special("erfc", lambda g, x: g * (exp(-(x * x)) * (-2 / _ROOT_OF_PI)))
ERFCX = special("erfcx", lambda g, x: g * _erfcx_slope(double(x)), domain=(-0.5, 2))
ERFINV = special("erfinv", lambda g, out: g * (exp(out * out) * (_ROOT_OF_PI / 2)), domain=(-0.7, 0.7))
ERFCINV = special("erfcinv", lambda g, out: g * (exp(out * out) * (-_ROOT_OF_PI / 2)), domain=(0.3, 1.7))
NDTR = special("ndtr", lambda g, x: g * _normal_density(x))
LOG_NDTR = special("log_ndtr", lambda g, x: g * _log_ndtr_slope(double(x)))
NDTRI = special("ndtri", lambda g, out: g / _normal_density(out), domain=(0.2, 0.8))


# Bessel functions of orders 0 and 1, plain, modified and scaled.

# The slope of i1 as a series in x**2. That of j1 is the same in -x**2.
_BESSEL_SLOPE = [(k + 0.5) / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(12)]
_BESSEL_FAR = 25


def _asymptotic_series(order: int) -> list[float]:
    """Beyond `_BESSEL_FAR`, a scaled function is this series in 1 / x, divided by the root of x."""
    series = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 24):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return series


def _first_order_slope(x: Tensor, zeroth: Elementwise, first: Elementwise) -> Tensor:
    """`zeroth(x) - first(x) / x`, with a series where that is 0 / 0."""

    def series(x: Tensor) -> Tensor:
        total: Tensor = polynomial(-(x * x) if first is J1 else x * x, _BESSEL_SLOPE)
        return total * exp(-abs(x)) if first is I1E else total

    return piecewise(x, abs(x) < 1.5, (series, 0), (lambda x: zeroth(x) - first(x) / x, 2))


def _scaled_slope(x: Tensor, order: int) -> Tensor:
    def near(x: Tensor) -> Tensor:
        return _first_order_slope(x, I0E, I1E) - sign(x) * I1E(x) if order else I1E(x) - sign(x) * I0E(x)

    # There, the closed form is the difference of two ever closer numbers.
    def far(x: Tensor) -> Tensor:
        series = [-(k + 0.5) * term for k, term in enumerate(_asymptotic_series(order))]
        slope: Tensor = polynomial(1 / abs(x), series) / abs(x) / sqrt(abs(x))
        return slope if order else sign(x) * slope

    return piecewise(x, abs(x) > _BESSEL_FAR, (far, _BESSEL_FAR), (near, 2))


def _scaled(order: int, xp: ModuleType, x: Array) -> Array:
    function = getattr(special_functions(xp), f"i{order}e")
    if xp is np:
        return function(x)
    # CuPy scales the plain function, which overflows.
    far = polynomial(1 / abs(x), _asymptotic_series(order)) / xp.sqrt(abs(x))
    return xp.where(abs(x) > _BESSEL_FAR, xp.copysign(far, x) if order else far, function(x))


J0: Elementwise = special("j0", lambda g, x: -g * J1(x))
J1: Elementwise = special("j1", lambda g, x: g * _first_order_slope(x, J0, J1))
I0: Elementwise = special("i0", lambda g, x: g * I1(x))
I1: Elementwise = special("i1", lambda g, x: g * _first_order_slope(x, I0, I1))
I0E = special("i0e", lambda g, x: g * _scaled_slope(double(x), 0), compute=functools.partial(_scaled, 0))
I1E = special("i1e", lambda g, x: g * _scaled_slope(double(x), 1), compute=functools.partial(_scaled, 1))


# The gamma and beta functions, and the derivatives of their logarithms.

_GAMMA_DOMAIN = (0.5, 3)
# Those of even index, from the second on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _hurwitz_zeta(xp: ModuleType, power: int, x: Array) -> Array:
    """The sum of (x + k) ** -power over k from 0, for an `x` that is not near the negative real axis."""
    if x.dtype.kind != "c":
        return special_functions(xp).zeta(float(power), x)
    # Neither library takes complex numbers. The formula of Euler and Maclaurin does, after a few terms.
    terms = 12 + 2 * power
    small = 1 / (x + terms)
    series = [number * math.comb(power + 2 * k, 2 * k + 1) / (2 * k + 2) for k, number in enumerate(_BERNOULLI)]
    rest = small ** (power - 1) * (1 / (power - 1) + small * (0.5 + small * polynomial(small * small, series)))
    return rest + sum((1 / (x + k)) ** power for k in range(terms))


def _cotangent_derivative(xp: ModuleType, x: Array, order: int) -> Array:
    """Of pi cot(pi x). It is a polynomial in the cotangent, whose own slope is -(1 + cot**2)."""
    coefficients = np.array([0.0, math.pi])
    for _ in range(order):
        coefficients = -math.pi * np.convolve(coefficients[1:] * np.arange(1, coefficients.size), [1, 0, 1])
    x = x - xp.rint(x.real)
    cotangent = xp.where(abs(x) < 0.25, 1 / xp.tan(math.pi * x), xp.tan(math.pi * (xp.copysign(0.5, x.real) - x)))
    return polynomial(cotangent, coefficients.tolist())


def _polygamma(xp: ModuleType, x: Array, *, order: int) -> Array:
    x = x.astype(np.result_type(x.dtype, dtypes.float64), copy=False)
    # Without the reflection, the libraries would add a term for each integer between x and 0.
    is_reflected = (x.real < 0) & (abs(x.imag) < 20 + 2 * order)
    total = _hurwitz_zeta(xp, order + 1, xp.where(is_reflected, 1 - x, x)) * float(math.factorial(order))
    return xp.where(is_reflected, -total - _cotangent_derivative(xp, x, order), total if order % 2 else -total)


POLYGAMMA: Elementwise = special(
    "polygamma",
    lambda g, x, order: g * POLYGAMMA(x, order=order + 1),
    # Beyond it the factorial overflows.
    params={"order": between(1, 170)},
    compute=_polygamma,
    takes_complex=True,
    domain=_GAMMA_DOMAIN,
    examples=[example((2, 3), order=2)],
)
DIGAMMA = special("digamma", lambda g, x: g * POLYGAMMA(x, order=1), takes_complex=True, domain=_GAMMA_DOMAIN)
GAMMA = special("gamma", lambda g, x, out: g * (out * DIGAMMA(x)), takes_complex=True, domain=_GAMMA_DOMAIN)
GAMMALN = special("gammaln", lambda g, x: g * DIGAMMA(x), domain=_GAMMA_DOMAIN)


def _betaln_slope(a: Tensor, b: Tensor) -> Tensor:
    """digamma(a) - digamma(a + b), which for a large `a` is had from their asymptotic series."""
    a, b = double(a), double(b)
    is_far = (a > 1e4) & (b > -1e3)
    large, step = where(is_far, a, 1), keep_where(is_far, b)
    first, second = 1 / large, 1 / (large + step)
    far = -log1p(step * first) - step * first * second * (0.5 + (first + second) / 12)
    return where(is_far, far, DIGAMMA(a) - DIGAMMA(a + b))


BETALN = special(
    "betaln",
    lambda g, a, b: g * _betaln_slope(a, b),
    lambda g, a, b: g * _betaln_slope(b, a),
    inputs="a b",
    domain=_GAMMA_DOMAIN,
)
BETA = special(
    "beta",
    lambda g, a, b, out: g * (out * _betaln_slope(a, b)),
    lambda g, a, b, out: g * (out * _betaln_slope(b, a)),
    inputs="a b",
    domain=_GAMMA_DOMAIN,
)


# The incomplete gamma and beta functions, and Student's distribution.

_SERIES_BELOW, _SERIES_TERMS = 2, 28
# The integral is cut where its integrand has fallen to exp(-_DEPTH).
_DEPTH, _NODES = 42, 40


def _power_at_zero(x: Tensor, exponent: Tensor) -> Tensor:
    """`x ** exponent` where `x` is 0, and 1 elsewhere. As an exponential it would have no derivatives there."""
    return where(x == 0, x, 1) ** exponent


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    a, x = double(a), clip(double(x), max=sys.float_info.max)
    return exp(XLOGY(a - 1, where(x == 0, 1, x)) - x - GAMMALN(a)) * _power_at_zero(x, a - 1)


def _growth_by_series(a: Tensor, x: Tensor) -> Tensor:
    """From gammainc's power series, differentiated term by term."""
    shapes = a + iota((_SERIES_TERMS,), x.device)
    terms = reductions.cumulative_prod(x / (shapes + 1), axis=-1) * (DIGAMMA(shapes + 2) - log(x))
    return (DIGAMMA(a + 1) - log(x) + reductions.sum(terms, -1, keepdims=True)) / a


@functools.cache
def _gauss_legendre() -> tuple[HostArray, HostArray]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return (nodes + 1) / 2, weights / 2


def _growth_by_quadrature(a: Tensor, x: Tensor) -> Tensor:
    """The integral of (log t - digamma(a)) density(t) over the smaller tail, with t = x exp(+-s)."""
    (nodes, weights), gap, is_upper = _gauss_legendre(), abs(x - a), x > a
    # These bound the exponent by parabolas, to find where it passes the depth.
    upper = clip(2 * _DEPTH / (gap + sqrt(gap * gap + 2 * _DEPTH * x)), max=3.3)
    lower = 4 * _DEPTH / (2 * gap - _DEPTH + sqrt((2 * gap - _DEPTH) ** 2 + 8 * _DEPTH * a))
    end = constant(where(is_upper, upper, -lower))
    s = end * nodes
    return end * reductions.sum((log(x) - DIGAMMA(a) + s) * exp(a * s - x * expm1(s)) * weights, -1, keepdims=True)


def _quantile_growth(a: Tensor, x: Tensor) -> Tensor:
    """How `x` moves with `a` while gammainc(a, x) is held: a sum with a fixed number of terms along a new axis."""
    is_inside = (x != 0) & (x != math.inf)
    x = where(is_inside, double(x), 1)[..., None]
    a, is_small = double(a)[..., None], x < _SERIES_BELOW
    small, large = where(is_small, x, 1), where(is_small, _SERIES_BELOW, x)
    relative = where(is_small, _growth_by_series(a, small), _growth_by_quadrature(a, large))
    return keep_where(is_inside, (x * relative)[..., 0])


def _gammainc_by_shape(a: Tensor, x: Tensor) -> Tensor:
    return -_quantile_growth(a, x) * _gamma_density(a, where(x == 0, 1, x))


GAMMAINC = special(
    "gammainc",
    lambda g, a, x: g * _gammainc_by_shape(a, x),
    lambda g, a, x: g * _gamma_density(a, x),
    inputs="a x",
    domain=(0.5, 4),
)
GAMMAINCC = special(
    "gammaincc",
    lambda g, a, x: -g * _gammainc_by_shape(a, x),
    lambda g, a, x: -g * _gamma_density(a, x),
    inputs="a x",
    domain=(0.5, 4),
)
GAMMAINCINV = special(
    "gammaincinv",
    lambda g, a, out: g * _quantile_growth(a, out),
    lambda g, a, out: g / _gamma_density(a, out),
    inputs="a y",
    domain=(0.4, 0.8),
)


def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    a, b, x = double(a), double(b), double(x)
    logarithm = XLOGY(a - 1, where(x == 0, 1, x)) + XLOG1PY(b - 1, -keep_where(x != 1, x)) - BETALN(a, b)
    return exp(logarithm) * _power_at_zero(x, a - 1) * _power_at_zero(1 - x, b - 1)


BETAINC = special(
    "betainc",
    no_derivative("betainc", "a"),
    no_derivative("betainc", "b"),
    lambda g, a, b, x: g * _beta_density(a, b, x),
    inputs="a b x",
    domain=(0.2, 0.8),
    examples=[example(np.array([1, 2, 5]), np.array([[1], [3]]), (2, 3))],
)


def _stdtr(xp: ModuleType, df: Array, t: Array) -> Array:
    """CuPy lacks it, and SciPy's loses digits in single precision. Each form gives the two tails together."""
    library = special_functions(xp)
    df, t = df.astype(dtypes.float64, copy=False), t.astype(dtypes.float64, copy=False)
    ratio = t * t / df
    inside, outside = ratio / (1 + ratio), 1 / (1 + ratio)
    # Near 1, `outside` has lost digits that `inside` still has. A step along the slope makes up for them.
    slope = xp.exp((1 - df / 2) * xp.log1p(ratio) - library.betaln(df / 2, 0.5)) / xp.sqrt(inside)
    tails = library.betainc(df / 2, 0.5, outside) + xp.where(ratio < 1, ((1 - outside) - inside) * slope, 0)
    tails = xp.where((ratio < 1) & (abs(t) < 1), 1 - library.betainc(0.5, df / 2, inside), tails)
    # Hill's expansion, as a normal deviate.
    z = xp.sqrt(xp.where(df == np.inf, t * t, (df - 0.5) * xp.log1p(ratio)))
    z = z * (1 + (xp.minimum(z * z, 1e4) + 3) / 48 / (df - 0.5) / (df - 0.5))
    tails = xp.where(df > 1e6, library.erfc(z * math.sqrt(0.5)), tails)
    return xp.where(df > 0, xp.where(t < 0, tails / 2, 1 - tails / 2), np.nan)


def _student_density(df: Tensor, t: Tensor) -> Tensor:
    df, t = clip(double(df), max=1e30), double(t)
    return exp(-(df + 1) / 2 * log1p(t * t / df) - BETALN(df / 2, 0.5)) / sqrt(df)


STDTR = special(
    "stdtr",
    no_derivative("stdtr", "df"),
    lambda g, df, t: g * _student_density(df, t),
    compute=_stdtr,
    inputs="df t",
    examples=[example(np.array([1, 2, 30]), (2, 3))],
)
