"""NumPy's values, each with a bound on its distance from what any correct implementation gives.

A bound of 0 asks for the same number, with the same sign if it is a zero. An infinite one means that any result may be
correct, as after comparing two numbers that are within rounding of each other. Integers have only those two.
"""

import functools
import itertools

import ml_dtypes
import numpy as np

# The distance between the two zeros.
SIGN = 5e-324
_GRAIN = 16
limits = functools.cache(ml_dtypes.finfo)


class Bounded:
    def __init__(self, value, error=0.0):
        self.value = value = np.asarray(value)
        self.shape, self.ndim, self.size, self.dtype = value.shape, value.ndim, value.size, value.dtype
        self.is_exact = not np.any(error)
        if not self.is_exact:
            # What may or may not overflow is unknown.
            fits = size(value) + error < float(limits(self.dtype).max) if is_inexact(self.dtype) else False
            error = np.where(fits | (error == 0), error, np.inf)
        self.error = np.broadcast_to(error, value.shape)

    @property
    def is_unknown(self):
        return self.error == np.inf

    @property
    def is_vague(self):
        """Where the bound is too wide to tell much."""
        return ~(self.error <= np.fmax(size(self.value), 1) / 16) | self.is_unknown


def is_inexact(dtype):
    return dtype.kind in "fVc"


def is_float(dtype):
    return dtype.kind in "fV"


def is_half(dtype):
    return is_float(dtype) and dtype.itemsize == 2


def accumulator(dtype):
    return np.dtype(np.float32) if is_half(dtype) else dtype


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def size(array):
    return np.abs(wide(array))


def unknown_where(mask):
    return np.where(mask, np.inf, 0)


def distance(a, b):
    if not is_inexact(a.dtype):
        return unknown_where(a != b)
    if a.dtype.kind == "c":
        return np.hypot(distance(a.real, b.real), distance(a.imag, b.imag))
    a, b = wide(a), wide(b)
    gap = np.abs(a - b)
    gap = np.where(np.isnan(gap), unknown_where((a != b) & (np.isnan(a) != np.isnan(b))), gap)
    return np.where((gap == 0) & (a == 0) & (np.signbit(a) != np.signbit(b)), SIGN, gap)


def rounding(value, spread, ulps):
    """`ulps` last places of a number within `spread` of `value`. Infinities and NaN have none."""
    info, sizes = limits(value.dtype), size(value)
    return np.where(np.isfinite(sizes), ulps * (float(info.eps) * (sizes + spread) + float(info.smallest_subnormal)), 0)


def ends(x):
    """The lowest and the highest that each element may be."""
    if x.is_exact or not is_float(x.dtype):
        return x.value, x.value
    reach = x.error * (1 + 2**-50)  # A bound is itself a rounded difference.
    return [np.where(x.error > 0, (wide(x.value) + side * reach).astype(x.dtype), x.value) for side in (-1, 1)]


def _probes(x):
    """Where a function that is monotonic on each side of zero takes its extremes."""
    if not isinstance(x, Bounded):
        return [x]
    if x.is_exact or not is_float(x.dtype):
        return [x.value]
    straddles = (x.error > 0) & (size(x.value) <= x.error)
    zeros = [np.where(straddles, x.dtype.type(zero), x.value) for zero in (0.0, -0.0)] if straddles.any() else []
    return [*ends(x), *zeros]


def pointwise(f, operands, ulps=0, extra=None):
    """`f` is monotonic on each side of zero, and two implementations of it differ by `ulps` at most.

    Where that is not so, `extra(result, *operands)` adds to the bound. An operand may be a Python number.
    """
    value = np.asarray(f(*[x.value if isinstance(x, Bounded) else x for x in operands]))
    error = np.zeros(value.shape)
    if inexact := [x for x in operands if isinstance(x, Bounded) and not x.is_exact]:
        for probe in itertools.product(*map(_probes, operands)):
            error = np.maximum(error, distance(np.asarray(f(*probe)), value))
        for x in inexact:
            error = error + unknown_where(x.is_unknown if is_float(x.dtype) else x.error > 0)
    if not ulps and extra is None:
        return Bounded(value, error)
    arrays = [x if isinstance(x, Bounded) else Bounded(x) for x in operands]
    if ulps and is_inexact(value.dtype):
        # Halves are computed in float32, and then differ by one rounding at most.
        slack = rounding(value, error, 1 if is_half(value.dtype) else ulps)
        # C fixes the zeros that come of 0, 1 and infinity, signs included.
        is_fixed = (value == 0) & (error == 0) & is_float(value.dtype)
        for x in arrays if is_fixed.any() else ():
            is_fixed = is_fixed & np.isin(size(x.value), (0, 1, np.inf))
        error = error + np.where(is_fixed, 0, slack)
    return Bounded(value, error if extra is None else error + extra(value, *arrays))


def cast(x, dtype):
    def is_undefined(result, x):
        info, whole = np.iinfo(dtype), np.trunc(wide(x.value))
        return unknown_where(~((whole >= info.min) & (whole < float(info.max + 1))))

    if x.dtype.kind == "c" == dtype.kind:
        value = x.value.astype(dtype)
        return Bounded(value, x.error + np.where(x.error > 0, rounding(value, x.error, 1), 0))
    is_truncated = is_float(x.dtype) and dtype.kind in "iu"
    return pointwise(lambda value: value.astype(dtype), [x], extra=is_undefined if is_truncated else None)


def moved(f, *operands):
    """`f` only copies elements, or gives zeros."""
    value = f(*[x.value for x in operands])
    return Bounded(value, 0.0 if all(x.is_exact for x in operands) else f(*[x.error for x in operands]))


def _finite_size(x):
    sizes = size(x.value)
    return np.where(np.isfinite(sizes), sizes, 0)


def _is_fine(x):
    """1 for each element that has more than a few digits after the point."""
    scaled = wide(x.value) * _GRAIN
    return (np.isfinite(scaled) & (scaled != np.rint(scaled))).astype(np.float64)


def _total(value, mass, spread, count, fine, grain, dtype, adding):
    """In any order, `count` terms whose sizes add up to `mass` are summed to within count * eps / 2 of that.

    If none is `fine`, all are multiples of 1 / `grain`. If also `mass` is small, no partial sum is rounded at all.
    """
    info, mass = limits(adding), mass + spread
    is_exact = (fine == 0) & (spread == 0) & (mass * grain * float(info.eps) < 1)
    error = spread + np.where(is_exact, 0, count * (float(info.eps) * mass + float(info.smallest_subnormal)))
    # Rounding does not move an infinity, but may move the other part of a complex one.
    error = np.where(np.isfinite(value), error, unknown_where(dtype.kind == "c")) + unknown_where(
        ~(mass + error < float(info.max))
    )
    return cast(Bounded(value, error), dtype)


def summed(f, operands, adding=None):
    """`f` adds up elements of its operands, which have one dtype. The partial sums have the dtype `adding`."""
    dtype = operands[0].dtype
    if not is_inexact(dtype):
        return Bounded(np.asarray(f(*[x.value for x in operands])).astype(dtype), f(*[x.error for x in operands]))
    parts = lambda x: wide(x.value), _finite_size, lambda x: x.error, lambda x: np.ones(x.shape), _is_fine
    value, mass, *rest = (np.asarray(f(*map(part, operands))) for part in parts)
    return _total(value, mass, *rest, _GRAIN, dtype, adding or accumulator(dtype))


def multiplied(f, x, y):
    """`f` adds up products of an element of `x` and one of `y`."""
    ones = np.ones(x.shape), np.ones(y.shape)
    if not is_inexact(x.dtype):
        return Bounded(f(x.value, y.value), f(x.error, ones[1]) + f(ones[0], y.error))
    value, sizes = np.asarray(f(wide(x.value), wide(y.value))), (_finite_size(x), _finite_size(y))
    spread = f(x.error, sizes[1] + y.error) + f(sizes[0], y.error)
    fine = f(_is_fine(x), ones[1]) + f(ones[0], _is_fine(y))
    count = f(*ones) + (2 if x.dtype.kind == "c" else 0)
    total = _total(value, f(*sizes), spread, count, fine, _GRAIN**2, x.dtype, accumulator(x.dtype))
    # The sign of an infinite term may be in doubt, and that of a zero depends on what a sum starts from.
    is_doubtful = f(1.0 * (x.error > 0), ones[1]) + f(ones[0], 1.0 * (y.error > 0)) > 0
    doubt = unknown_where(~np.isfinite(value) & (is_doubtful | (x.dtype.kind == "c")))
    return Bounded(total.value, total.error + doubt + SIGN * (has_zero(total.value) & np.isfinite(value)))


def has_zero(array):
    return (array.real == 0) | (array.imag == 0) if array.dtype.kind == "c" else array == 0


def product(f, add, x):
    """`f` multiplies the elements that `add` would add up."""
    if not is_inexact(x.dtype):
        return Bounded(np.asarray(f(x.value)).astype(x.dtype), add(x.error))
    value, sizes, info = np.asarray(f(wide(x.value))), _finite_size(x), limits(accumulator(x.dtype))
    # In some order, a partial product gets this large or this small.
    largest, smallest = f(np.maximum(sizes + x.error, 1)), f(np.where(sizes > 0, np.minimum(sizes, 1), 1))
    growth = (1 + float(info.eps)) ** add(np.ones(x.shape))
    error = f(sizes + x.error) * growth - f(sizes) + SIGN * (add(x.error) > 0)
    is_safe = (largest * growth < float(info.max)) & (smallest > 2 * float(info.smallest_normal))
    return cast(Bounded(value, error + unknown_where(~is_safe)), x.dtype)


def extreme(f, x):
    """`f` picks the largest or the smallest of some elements. Of two zeros, it may pick either."""
    value = np.asarray(f(x.value))
    error = 0.0 if x.is_exact else np.maximum(*[distance(np.asarray(f(end)), value) for end in ends(x)])
    # A NaN wins either way.
    error = error + unknown_where(np.isnan(f(np.where(x.is_unknown, np.nan, 0))))
    has_both = is_float(x.dtype) and len(np.unique(np.signbit(x.value[x.value == 0]))) == 2
    return Bounded(value, error + SIGN * ((value == 0) & has_both))
