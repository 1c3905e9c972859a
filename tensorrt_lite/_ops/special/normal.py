"""The relatives of the error function, and the normal distribution."""

import math

from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.transcendental import exp
from tensorrt_lite._ops.special.family import double, piecewise, polynomial, special

_ROOT_OF_PI, _ROOT_OF_TWO_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)
_TERMS = 24
# Far out, the upper tail of the normal distribution is density(t) / t times this series in 1 / t**2.
_TAIL = [float(math.prod(range(-1, -2 * k, -2))) for k in range(_TERMS)]


def _reciprocal_series(series: list[float]) -> list[float]:
    result = [1.0]
    for k in range(1, len(series)):
        result.append(-sum(series[j] * result[k - j] for j in range(1, k + 1)))
    return result


_HAZARD = _reciprocal_series(_TAIL)


def _density(x: Tensor) -> Tensor:
    return exp(-0.5 * (x * x)) / _ROOT_OF_TWO_PI


def _erfcx_slope(x: Tensor) -> Tensor:
    # The closed form is the difference of two ever closer numbers.
    def far(x: Tensor) -> Tensor:
        small = 0.5 / x / x
        slope: Tensor = small * polynomial(small, _TAIL[1:])
        return slope

    return piecewise(x, x > 8, (far, 8), (lambda x: _ROOT_OF_PI * x * ERFCX(x) - 1, 0)) * (2 / _ROOT_OF_PI)


def _log_ndtr_slope(x: Tensor) -> Tensor:
    far = (lambda x: -x - polynomial(1 / x / x, _HAZARD[1:]) / x, -12)
    left = (lambda x: 2 / _ROOT_OF_TWO_PI / ERFCX(x * -math.sqrt(0.5)), 0)
    near = (lambda x: piecewise(x, x < 0, left, (lambda x: _density(x) / NDTR(x), 0)), 0)
    return piecewise(x, x < -12, far, near)


ERFC = special("erfc", lambda g, x: g * (exp(-(x * x)) * (-2 / _ROOT_OF_PI)))
ERFCX = special("erfcx", lambda g, x: g * _erfcx_slope(double(x)), domain=(-0.5, 2))
ERFINV = special("erfinv", lambda g, out: g * (exp(out * out) * (_ROOT_OF_PI / 2)), domain=(-0.7, 0.7))
ERFCINV = special("erfcinv", lambda g, out: g * (exp(out * out) * (-_ROOT_OF_PI / 2)), domain=(0.3, 1.7))
NDTR = special("ndtr", lambda g, x: g * _density(x))
LOG_NDTR = special("log_ndtr", lambda g, x: g * _log_ndtr_slope(double(x)))
NDTRI = special("ndtri", lambda g, out: g / _density(out), domain=(0.2, 0.8))
