"""Checks that every declared op gets, from its own examples."""

import itertools

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.op import REGISTRY
from tests.examples import CASES, call, sample
from tests.support import assert_close, assert_equal

DIFFERENTIABLE = [case for case in CASES if case.op.has_gradient and case.params.get("dtype", rt.float64).kind == "f"]


def test_every_op_has_an_example():
    # These two carry a Python object, and have tests of their own.
    assert {name for name, op in REGISTRY.items() if not op.examples} == {"call", "custom_gradient"}


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_what_was_inferred_and_what_numpy_computes(case):
    arrays = sample(case)
    with np.errstate(all="ignore"):
        expected = np.asarray(case.op.kernel(np, *arrays, **case.params))
    result = call(case, *map(rt.asarray, arrays))
    assert (result.shape, result.dtype) == tuple(case.op.infer(*arrays, **case.params))
    assert_close(result, expected)


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_takes_any_strides_and_leaves_its_inputs_alone(case):
    arrays = sample(case)
    strided = [rt.asarray(np.repeat(array[..., None], 2, axis=-1))[..., 1] for array in arrays]
    assert_close(call(case, *strided), call(case, *map(rt.asarray, arrays)))
    for tensor, array in zip(strided, arrays, strict=True):
        assert_equal(tensor, array)


@pytest.mark.parametrize("case", CASES)
def test_traced_equals_eager(case):
    tensors = [rt.asarray(array) for array in sample(case)]
    assert_close(rt.function(lambda *xs: call(case, *xs))(*tensors), call(case, *tensors))


def differentiated(case):
    if case.op.name == "stand_in":
        # It stands for an equal value, so its two inputs move together.
        return lambda x, _: call(case, x, x)
    return lambda *xs: call(case, *xs)


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_gradients_match_finite_differences(case, mode):
    rt.check_gradients(differentiated(case), sample(case), order=2 if mode.name == "default" else 1)


def takes_complex(case):
    try:
        spec = case.op.infer(*sample(case, np.complex128), **case.params)
    except TypeError:
        return False
    # An order on complex numbers is a convention, and has no derivative worth the name.
    return case.op.name not in ("max", "min", "maximum", "minimum", "clip") and spec.dtype.kind in "fc"


@pytest.mark.parametrize("case", [c for c in (x.as_dtype(rt.complex128) for x in DIFFERENTIABLE) if takes_complex(c)])
def test_complex_gradients_match_finite_differences(case, mode):
    rt.check_gradients(differentiated(case), sample(case, np.complex128), order=2 if mode.name == "default" else 1)


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_gradients_inside_and_through_a_trace_equal_eager_ones(case):
    tensors = [rt.asarray(array) for array in sample(case)]
    floats = tuple(i for i, tensor in enumerate(tensors) if tensor.dtype.kind == "f")
    weight = rt.asarray(np.random.default_rng(1).standard_normal(call(case, *tensors).shape))

    def loss(*xs):
        return rt.sum(call(case, *xs) * weight)

    expected = rt.grad(loss, floats)(*tensors)
    inside, through = rt.function(rt.grad(loss, floats))(*tensors), rt.grad(rt.function(loss), floats)(*tensors)
    for actual, wanted in itertools.chain(zip(inside, expected, strict=True), zip(through, expected, strict=True)):
        assert_close(actual, wanted)
