"""Primitives that only `tensorrt_lite.numpy` needs."""

from types import ModuleType

from tensorrt_lite._base import dtypes
from tensorrt_lite._ops.elementwise.arithmetic import round
from tensorrt_lite._ops.shortcut.ufuncs import binary, unary
from tensorrt_lite._runtime.backend import Array


def _exact_fmod(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy takes integers through float64, which loses the low bits of large ones."""
    if dtypes.is_float(x.dtype):
        return xp.fmod(x, y)
    rest = xp.remainder(x, y)
    return xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


cbrt = unary("cbrt", "cbrt{f}({x})", lambda g, out: g / (3 * (out * out)), domain=(0.5, 2))
fmod = binary(
    "fmod",
    {"f": "fmod{f}({x}, {y})", "i": "{y} == 0 || {y} == -1 ? 0 : {x} % {y}", "u": "{y} == 0 ? 0 : {x} % {y}"},
    lambda g: g,
    lambda g, x, y, out: -g * round((x - out) / y),
    on_cupy=_exact_fmod,
    domain=(0.5, 2),
)
