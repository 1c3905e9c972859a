"""Inputs and programs that put generated code to the test, on any target."""

import itertools

import ml_dtypes
import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._ops.families import Elementwise
from tests.support.examples import CASES

ELEMENTWISE = [case for case in CASES if isinstance(case.op, Elementwise) and case.name.endswith("-0")]


def awkward_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        chosen = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, limits.max]
        return np.array([number for number in chosen if number >= limits.min], dtype)
    sizes = [0, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 7, 30, 200, np.inf]
    return np.array([np.nan, *sizes, *(-float(size) for size in sizes)], dtype)


def every_combination(dtype, count):
    return [grid.ravel() for grid in np.meshgrid(*[awkward_values(dtype)] * count)]


def assert_same_values(actual, expected, label, ulps=4):
    """Each element is within `ulps` of its own size, and every NaN, infinity and signed zero is the same."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, label)
        return
    limits = ml_dtypes.finfo(expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    rtol, atol = ulps * float(limits.eps), ulps * float(limits.smallest_subnormal)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=label)
    if label.startswith(("maximum", "minimum", "clip")):
        return  # Which of two zeros NumPy picks depends on the processor.
    zeros = (expected == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), label)


def elementwise_calls(dtype):
    """Each elementwise op that takes `dtype` and cannot fail on it, with every combination of awkward values."""
    for case in ELEMENTWISE:
        arrays = every_combination(dtype, len(case.inputs))
        try:
            case.op.infer(*arrays, **case.params)
        except TypeError:
            continue
        if case.op.can_fail and case.op.can_fail(*arrays, **case.params):
            small = (np.arange(arrays[-1].size) % 3).astype(dtype)
            arrays[-1] = np.where(case.op.refuses.test(small, **case.params), np.zeros_like(small), small)
        if case.op.name != "philox" or np.dtype(dtype).kind in "iu":
            yield case, arrays


def random_program(seed):
    """A function of arrays for NumPy or this library, and its inputs: views, broadcasts, maps and reductions."""
    random = np.random.default_rng(seed)
    shape = tuple(int(n) for n in random.choice([1, 2, 3, 5, 8, 17, 33], random.integers(1, 5)))
    if seed % 5 == 0:
        shape = (*shape[:1], int(random.choice([1030, 2500])))
    shapes = [shape, shape, shape[-1:], (*shape[:-1], 1)]
    inputs = [random.uniform(-1, 1, each) for each in shapes]

    def program(xp, *values):
        choose = np.random.default_rng(seed + 1)
        values = list(values)
        for _ in range(14):
            x = values[-1] if choose.random() < 0.6 else values[choose.integers(len(values))]
            values.append(_random_step(xp, choose, x, values))
        return [values[-1], *(values[i] for i in choose.integers(len(inputs), len(values), 3))]

    return program, inputs


def _random_step(xp, choose, x, values):
    axis = int(choose.integers(x.ndim)) if x.ndim else None
    kind = choose.choice(["map", "pair", "pair", "pair", "reduce", "reduce", "roll", "permute", "slice", "reshape"])
    if kind == "pair":
        fitting = [y for y in values if _broadcasts_within(x.shape, y.shape)]
        y = fitting[choose.integers(len(fitting))]
        return [x + y, x * y, xp.maximum(x, y), x - 0.5 * y][choose.integers(4)]
    if kind == "map" or axis is None:
        return xp.tanh(x) if choose.random() < 0.5 else 1 - x
    if kind == "reduce":
        axes = tuple(
            sorted(
                {
                    axis if choose.random() < 0.5 else x.ndim - 1,
                    *choose.integers(x.ndim, size=choose.integers(2)).tolist(),
                }
            )
        )
        return [xp.mean, xp.max][choose.integers(2)](x, axis=axes, keepdims=bool(choose.random() < 0.7))
    if kind == "roll":
        return xp.roll(x, int(choose.integers(-3, 4)), axis=axis)
    if kind == "permute":
        return xp.permute_dims(x, tuple(choose.permutation(x.ndim).tolist()))
    if kind == "slice":
        parts = [slice(None, None, -1), slice(None, None, 2), slice(x.shape[axis] // 2, None)]
        return x[(slice(None),) * axis + (parts[choose.integers(3)],)]
    return xp.reshape(x, (-1, x.shape[-1]) if choose.random() < 0.5 else (x.shape[0], -1))


def _broadcasts_within(first, second):
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    return all(b in (a, 1) for a, b in pairs) or all(a in (b, 1) for a, b in pairs)


def pointwise(x):
    return rt.sum(x * rt.tanh(x) + rt.exp(-x * x) + rt.sqrt(x * x + 1))


def rows(x, weight, bias, mix):
    return rt.sum(rt.nn.softmax(rt.nn.layer_norm(x, weight, bias)) * mix)
