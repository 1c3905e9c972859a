"""The distributions of whole numbers."""

from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import DeviceLike, asarray, home_of
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite.errors import ArgumentError, DTypeError
from tensorrt_lite.random._parameters import (
    Parameter,
    Size,
    doubled,
    not_negative,
    parameter,
    shape_for,
    without_gradient,
)
from tensorrt_lite.random._stream import Stream

# Its counts still fit int64.
_HIGHEST_RATE = 9.2e18


def _bound(given: TensorLike) -> Parameter:
    bound = parameter("integers", given)
    if type(bound) is not int and getattr(bound, "dtype", dtypes.float64).kind not in "biu":
        raise DTypeError(f"integers: expected integers as bounds, got {getattr(bound, 'dtype', 'a float')}.")
    return int(bound) if isinstance(bound, np.ndarray) and not bound.ndim else bound


def _wrapped(bound: Parameter) -> Tensor:
    """Modulo 2**64."""
    return cast(asarray(np.uint64(bound % (1 << 64)) if type(bound) is int else bound), dtypes.uint64)


class Discrete(Stream):
    __slots__ = ()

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
