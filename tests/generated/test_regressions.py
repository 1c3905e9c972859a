"""Each kind of difference that generated programs have found, reduced."""

import numpy as np
import pytest

from tests.generated import targets
from tests.generated.program import Program

pytestmark = pytest.mark.not_core


def check(gpu, arrays, *expressions):
    """The arrays are called a0, a1 and so on, and the results v0, v1 and so on."""
    steps = {f"v{i}": f"v{i} = {text}" for i, text in enumerate(expressions)}
    inputs = {f"a{i}": (array, "x") for i, array in enumerate(arrays)}
    found = targets.failures([Program(0, inputs, tuple(steps.values()), tuple(steps))], gpu)
    assert [complaints for _, complaints in found] == []


def test_a_cast_to_a_half_rounds_once(cupy):
    def near_ties(dtype, top):
        """Numbers at and beside those that are midway between two halves."""
        ties = [2**top + odd * 2 ** (top - digits) for digits in (8, 11) for odd in (1, 3)]
        numbers = np.array([0, 1, 2049, *(tie + step for tie in ties for step in (-1, 0, 1, 2047, 2048))], dtype)
        return np.concat([numbers, -numbers])

    floats = np.concat(
        [near_ties("float64", 40) * 2.0**-40, [65519.9999999, 2**-25 + 2**-60, 1e300, 1e-300, -np.inf, np.nan]]
    )
    arrays = floats, near_ties("int32", 30), near_ties("uint32", 31), near_ties("int64", 62), near_ties("uint64", 63)
    check(cupy.double, arrays, *(f"xp.astype(a{i}, '{half}')" for i in range(5) for half in ("float16", "bfloat16")))


def test_a_zero_that_was_an_integer_has_no_sign(cupy):
    arrays = [np.linspace(-0.9, 3, 70).astype(dtype) for dtype in ("float16", "float32", "float64")]
    pairs = [(i, whole) for i in range(3) for whole in ("int8", "uint8", "int16", "int32", "int64")]
    check(cupy.double, arrays, *(f"xp.astype(xp.astype(a{i}, '{whole}'), a{i}.dtype)" for i, whole in pairs))


def test_a_write_to_an_empty_window(cupy):
    copy = "xp.asarray(a0, copy=True)"
    steps = f"{copy}; v0[1:1] = 7", f"{copy}; v1[:, 3:] += 7", "xp.scatter_add(a0, slice(0, 0), a1)"
    check(cupy.double, [np.arange(6.0).reshape(2, 3), np.array(7.0)], *steps)


def test_a_literal_zero_less_a_zero_is_positive(cupy):
    arrays = [np.zeros(70, np.float32), np.zeros(70, np.uint16), np.zeros(70, bool)]
    check(cupy.double, arrays, "xp.imag(a0) - a1", "xp.imag(a0) - a2", "xp.imag(a0) - xp.abs(a0)")
