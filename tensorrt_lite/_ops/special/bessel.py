"""Bessel functions of orders 0 and 1, plain, modified and scaled."""

import functools
import math
from types import ModuleType

import numpy as np

from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import sign
from tensorrt_lite._ops.elementwise.transcendental import exp, sqrt
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._ops.special.family import double, piecewise, polynomial, special
from tensorrt_lite._runtime.backend import Array, special_functions

# The slope of i1 as a series in x**2. That of j1 is the same in -x**2.
_SLOPE = [(k + 0.5) / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(12)]
_FAR = 25


def _asymptotic_series(order: int) -> list[float]:
    """Beyond `_FAR`, a scaled function is this series in 1 / x, divided by the root of x."""
    series = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 24):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return series


def _first_order_slope(x: Tensor, zeroth: Elementwise, first: Elementwise) -> Tensor:
    """`zeroth(x) - first(x) / x`, with a series where that is 0 / 0."""

    def series(x: Tensor) -> Tensor:
        total: Tensor = polynomial(-(x * x) if first is J1 else x * x, _SLOPE)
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

    return piecewise(x, abs(x) > _FAR, (far, _FAR), (near, 2))


def _scaled(order: int, xp: ModuleType, x: Array) -> Array:
    function = getattr(special_functions(xp), f"i{order}e")
    if xp is np:
        return function(x)
    # CuPy scales the plain function, which overflows.
    far = polynomial(1 / abs(x), _asymptotic_series(order)) / xp.sqrt(abs(x))
    return xp.where(abs(x) > _FAR, xp.copysign(far, x) if order else far, function(x))


J0: Elementwise = special("j0", lambda g, x: -g * J1(x))
J1: Elementwise = special("j1", lambda g, x: g * _first_order_slope(x, J0, J1))
I0: Elementwise = special("i0", lambda g, x: g * I1(x))
I1: Elementwise = special("i1", lambda g, x: g * _first_order_slope(x, I0, I1))
I0E = special("i0e", lambda g, x: g * _scaled_slope(double(x), 0), compute=functools.partial(_scaled, 0))
I1E = special("i1e", lambda g, x: g * _scaled_slope(double(x), 1), compute=functools.partial(_scaled, 1))
