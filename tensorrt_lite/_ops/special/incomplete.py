"""The incomplete gamma and beta functions, and Student's distribution."""

import functools
import math
import sys
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import example
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.arithmetic import clip
from tensorrt_lite._ops.elementwise.logic import keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import exp, expm1, log, log1p, sqrt
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.special.elementary import XLOG1PY, XLOGY
from tensorrt_lite._ops.special.family import double, no_derivative, special
from tensorrt_lite._ops.special.gamma import BETALN, DIGAMMA, GAMMALN
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array, HostArray, special_functions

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
    end = apply(STOP_GRADIENT, where(is_upper, upper, -lower))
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
