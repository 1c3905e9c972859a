"""The quantile functions that have no closed form.

Inversion takes one uniform number for each sample and a fixed amount of work. So it needs no loop that waits for
a device, the stream does not depend on the parameters, and a continuous sample moves smoothly with them.
"""

from collections.abc import Callable

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import clip, floor, minimum
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.special import BETAINC, GAMMAINCC, GAMMAINCINV, NDTRI

# From this variance on, the expansion is within 1e-12 of the distribution function, and the libraries' are not.
_WIDE = 1e5
# A count lies at most 15 below its estimate, and 16 above: five halvings find it.
_HALVINGS = 5


def _deviation(z: Tensor, variance: Tensor, third: Tensor, fourth: Tensor, fifth: Tensor) -> Tensor:
    """The expansion of Cornish and Fisher: a quantile's distance from the mean, from the normal one and cumulants."""
    a, b, c, zz = third / variance, fourth / variance, fifth / variance, z * z
    second = z * (b * (zz - 3) / 24 - a * a * (2 * zz - 5) / 36)
    last = c * ((zz - 6) * zz + 3) / 120 - a * b * ((zz - 5) * zz + 2) / 24 + a**3 * ((12 * zz - 53) * zz + 17) / 324
    spread = sqrt(variance)
    return spread * z + a * (zz - 1) / 6 + second / spread + last / variance


def gamma(shape: Tensor, level: Tensor) -> Tensor:
    is_wide = shape >= _WIDE
    a = where(is_wide, shape, _WIDE)
    expanded = a + _deviation(NDTRI(level), a, 2 * a, 6 * a, 24 * a)
    return where(is_wide, expanded, GAMMAINCINV(where(is_wide, 1, shape), level))


def _count(level: Tensor, cumulants: list[Tensor], is_enough: Callable[[Tensor], Tensor]) -> Tensor:
    """The least count that `is_enough`, which is asked of narrow distributions only."""
    (mean, variance, third, fourth, fifth), z = cumulants, NDTRI(level)
    is_wide, whole = variance >= _WIDE, floor(mean)
    # With Sheppard's corrections, these are the cumulants of a continuous variable that rounds to the count.
    deviation = _deviation(z, where(is_wide, variance, _WIDE) - 1 / 12, third, fourth + 1 / 120, fifth)
    expanded = cast(whole, dtypes.int64) + cast(floor(mean - whole + deviation + 0.5), dtypes.int64)
    estimate = mean + sqrt(variance) * z + keep_where(variance >= 1, third / variance * (z * z - 1) / 6)
    count = keep_where(~is_wide, clip(floor(estimate) - (2 ** (_HALVINGS - 1) - 1), 0))
    for halving in reversed(range(_HALVINGS)):
        count = where(is_enough(count + (2**halving - 1)), count, count + 2**halving)
    return where(is_wide, expanded, cast(count, dtypes.int64))


def poisson(rate: Tensor, level: Tensor) -> Tensor:
    narrow = keep_where(rate < _WIDE, rate)
    return _count(level, [rate] * 5, lambda count: GAMMAINCC(count + 1, narrow) >= level)


def binomial(trials: Tensor, chance: Tensor, level: Tensor) -> Tensor:
    """`trials` is int64. The rarer outcome is the one that is counted."""
    n, p = cast(trials, dtypes.float64), minimum(chance, 1 - chance)
    pq = p * (1 - p)
    variance, skew = n * pq, 1 - 2 * p
    cumulants = [n * p, variance, variance * skew, variance * (1 - 6 * pq), variance * skew * (1 - 12 * pq)]
    narrow = keep_where(variance < _WIDE, p)
    count = _count(level, cumulants, lambda k: (k >= n) | (BETAINC(k + 1, clip(n - k, 1), narrow) <= 1 - level))
    return where(chance > 0.5, trials - count, count)
