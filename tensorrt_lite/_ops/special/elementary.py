"""Quotients and products of elementary functions, at whose edges the plain formula fails."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.elementwise.transcendental import cos, exp, log, log1p, sin
from tensorrt_lite._ops.special.family import piecewise, polynomial, special
from tensorrt_lite._runtime.backend import Array, special_functions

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
    inputs="x y",
    takes_complex=True,
    domain=_POSITIVE,
)
XLOG1PY = special(
    "xlog1py",
    lambda g, x, y: g * log1p(where(_is_undefined(x, 1 + y), 0, y)),
    lambda g, x, y: g * _quotient(x, 1 + y),
    scalar="({x} == 0) & ({y} == {y}) ? 0 : {x} * log1p{f}({y})",
    compute=_xlog1py,
    inputs="x y",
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
    inputs="x y",
    domain=_POSITIVE,
)
