"""The gamma and beta functions, and the derivatives of their logarithms."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import example
from tensorrt_lite._core.schema import between
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import log1p
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._ops.special.family import double, polynomial, special
from tensorrt_lite._runtime.backend import Array, special_functions

_POSITIVE = (0.5, 3)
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
    domain=_POSITIVE,
    examples=[example((2, 3), order=2)],
)
DIGAMMA = special("digamma", lambda g, x: g * POLYGAMMA(x, order=1), takes_complex=True, domain=_POSITIVE)
GAMMA = special("gamma", lambda g, x, out: g * (out * DIGAMMA(x)), takes_complex=True, domain=_POSITIVE)
GAMMALN = special("gammaln", lambda g, x: g * DIGAMMA(x), domain=_POSITIVE)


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
    domain=_POSITIVE,
)
BETA = special(
    "beta",
    lambda g, a, b, out: g * (out * _betaln_slope(a, b)),
    lambda g, a, b, out: g * (out * _betaln_slope(b, a)),
    inputs="a b",
    domain=_POSITIVE,
)
