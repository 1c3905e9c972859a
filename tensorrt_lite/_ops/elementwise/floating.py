"""Ops on the bits of floats."""

from types import ModuleType

import numpy as np

from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.elementwise.arithmetic import sign
from tensorrt_lite._ops.shortcut.ufuncs import binary, unary
from tensorrt_lite._runtime.backend import Array

signbit = unary("signbit", "copysign{f}(({T})1, {x}) < 0")
copysign = binary(
    "copysign", "copysign{f}({x}, {y})", lambda g, x, out: g * (sign(x) * sign(out)), lambda g: zeros_like(g)
)


def _next_by_bits(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy flushes subnormal float32 to zero, so the step is taken on integers."""
    bits = np.dtype(f"i{x.itemsize}")
    sign_bit, magnitude = np.iinfo(bits).min, np.iinfo(bits).max
    start, goal = x.view(bits), y.view(bits)
    here, there = (xp.where(part < 0, -(part & magnitude), part) for part in (start, goal))
    moved = xp.where((here < there) == (here > 0), start + 1, start - 1)
    result = xp.where(here == there, goal, xp.where(here == 0, (goal & sign_bit) | 1, moved))
    return xp.where(xp.isnan(x) | xp.isnan(y), magnitude, result).view(x.dtype)


def _next_on_numpy(x: Array, y: Array) -> Array:
    """Between two zeros, NumPy's float16 alone keeps the sign of `x`."""
    result = np.nextafter(x, y)
    return np.where(result == x, np.asarray(y, result.dtype), result) if result.dtype.char == "e" else result


nextafter = binary(
    "nextafter",
    {
        "f": "rt_nextafter{f}({x}, {y})",
        "e": "rt_from_f16(rt_next_f16(rt_to_f16({x}), rt_to_f16({y})))",
        "V": "rt_from_bf16(rt_next_bf16(rt_to_bf16({x}), rt_to_bf16({y})))",
    },
    lambda g: g,
    lambda g: zeros_like(g),
    on_cupy=_next_by_bits,
    on_numpy=_next_on_numpy,
    is_stepped=True,
)
