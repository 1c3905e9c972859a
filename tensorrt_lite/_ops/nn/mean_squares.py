"""Running means of squares, which have twice the range of the numbers that are squared.

A mean of squares is never negative, so its sign is free. One that is too large for its dtype is held as
`-mean * shrink ** 2`, where `shrink` is a power of two. So no digit is lost, and an ordinary mean is held as itself.
"""

from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import example
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.families import Elementwise, Kind, Loop, loop_of, promote
from tensorrt_lite._runtime.backend import Array

# By item size. `helpers.h` has the same.
_SHRINK = {4: 2.0**-66, 8: 2.0**-514}


def _loop(*kinds: Kind) -> Loop:
    return (dtypes.accumulator(loop_of(np.cbrt)(promote(*kinds))[0]),) * (len(kinds) + 1)


def _add_square(xp: ModuleType, kept: Array, weight: Array, x: Array) -> Array:
    shrink = _SHRINK[x.itemsize]
    # As a call, since with `+` NumPy would reuse the temporary, and a transposed gradient would pass its order on.
    plain = xp.add(weight * x * x, kept)
    if xp is np and not np.count_nonzero((kept < 0) | (plain == np.inf)):
        return plain
    # With the terms that `helpers.h` adds, so that the two agree in every case.
    small = (xp.abs(x) + 1e6) * shrink
    shrunk = weight * small * small + xp.where(kept < 0, -kept, (kept + 1e12) * shrink * shrink)
    return xp.where(
        (kept < 0) | (plain == np.inf), xp.where(shrunk < 2.0**-8, shrunk / shrink / shrink, -shrunk), plain
    )


def _root(xp: ModuleType, x: Array) -> Array:
    if xp is np and not np.count_nonzero(x < 0):
        return np.sqrt(x)
    root = xp.sqrt(xp.abs(x))
    return xp.where(x < 0, root / _SHRINK[x.itemsize], root)


def _scale(held: Tensor) -> Tensor:
    """A mean is held as itself, times this, times the size of this."""
    return where(held < 0, full((), -_SHRINK[held.dtype.itemsize], dtype=held.dtype, device=held.device), 1)


def _by_kept(g: Tensor, kept: Tensor, out: Tensor) -> Tensor:
    ratio = _scale(out) / _scale(kept.astype(out.dtype))
    return g * ratio * abs(ratio)


# `kept + weight * x ** 2`, for a weight of at most 1. `kept` may be a mean times a factor that is not negative.
add_square = Elementwise(
    "add_square",
    "rt_add_square{f}({kept}, {weight}, {x})",
    _by_kept,
    lambda g, x, out: g * (x * _scale(out)) * (x * abs(_scale(out))),
    lambda g, weight, x, out: g * (2 * weight * _scale(out)) * (x * abs(_scale(out))),
    inputs="kept weight x",
    compute=_add_square,
    loop=_loop,
    domain=(0.5, 1),
    examples=[example((2, 3), (), (3,))],
    is_exact=True,
)
root_of_mean = Elementwise(
    "root_of_mean",
    "rt_root_of_mean{f}({x})",
    lambda g, x, out: g * where(x == 0, np.inf, out / (2 * x)),
    compute=_root,
    loop=_loop,
    domain=(0.5, 2),
    is_exact=True,
)
