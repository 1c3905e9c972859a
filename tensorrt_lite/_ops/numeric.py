"""Primitives that only `tensorrt_lite.numpy` needs."""

from enum import IntEnum, auto
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import example
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.arithmetic import round
from tensorrt_lite._ops.families import Elementwise, Refusal
from tensorrt_lite._ops.logic import where
from tensorrt_lite._ops.shortcuts import binary, unary
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import ArgumentError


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


class Fault(IntEnum):
    """What can be wrong with the numbers in an argument. Graphs hold these values, so add new ones at the end."""

    ALL_NAN = auto()
    QUANTILE = auto()
    UNSORTED_BINS = auto()
    RANGE = auto()
    POSITION = auto()
    WEIGHTS = auto()


_COMPLAINTS = {
    Fault.ALL_NAN: "nanargmax and nanargmin have no answer for a slice that is all NaN.",
    Fault.QUANTILE: "A quantile must be from 0 to 1, and a percentile from 0 to 100.",
    Fault.UNSORTED_BINS: "The edges of bins must be in order.",
    Fault.RANGE: "A histogram's range must be finite and must not decrease. Pass `range`, or drop NaN and inf.",
    Fault.POSITION: "An index is out of range for the given shape or choices.",
    Fault.WEIGHTS: "Weights must not sum to zero. Those of cov must not be negative, and fweights must be whole.",
}
_CHECK_FAULT = Elementwise(
    "check_fault",
    "{x}",
    compute=lambda xp, x: x,
    loop=lambda x: (dtypes.int64, dtypes.int64),
    refuses=Refusal("{x} != 0", lambda x: x != 0, lambda fault: ArgumentError(_COMPLAINTS[Fault(fault)])),
    examples=[example(np.zeros(2, np.int64))],
)


def unless(is_wrong: Tensor, fault: Fault, x: Tensor) -> Tensor:
    """`x`, which fails if `is_wrong` holds anywhere. Unlike an `if`, this does not wait, and can be traced."""
    return where(_CHECK_FAULT(is_wrong.any() * int(fault)) == 0, x, False)
