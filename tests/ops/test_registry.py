"""Checks that every declared op gets from its own examples, in each mode. `test_rules.py` has the transforms'."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.op import REGISTRY
from tests.support import assert_all_close, assert_equal
from tests.support.examples import CASES, HOLD_PROGRAMS, as_list, observed, outputs, results, sample

pytestmark = pytest.mark.usefixtures("mode")


def test_every_op_has_an_example():
    assert {name for name, op in REGISTRY.items() if not op.examples} <= HOLD_PROGRAMS


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_what_was_inferred_and_what_numpy_computes(case):
    arrays = sample(case)
    with np.errstate(all="ignore"):
        expected = [rt.asarray(array) for array in as_list(case, case.op.kernel(np, *arrays, **case.params))]
    made = outputs(case, *map(rt.asarray, arrays))
    assert [(y.shape, y.dtype) for y in made] == as_list(case, case.op.infer(*arrays, **case.params))
    assert_all_close(observed(case, made), observed(case, expected))


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_takes_any_strides_and_leaves_its_inputs_alone(case):
    arrays = sample(case)
    strided = [rt.asarray(np.repeat(array[..., None], 2, axis=-1))[..., 1] for array in arrays]
    assert_all_close(results(case, *strided), results(case, *map(rt.asarray, arrays)))
    for tensor, array in zip(strided, arrays, strict=True):
        assert_equal(tensor, array)


# gpu/test_kernels.py runs each op's CUDA.
@pytest.mark.sampled(only={"default"})
@pytest.mark.parametrize("case", CASES)
def test_traced_results_and_gradients_equal_those_of_eager_code_on_the_cpu(case):
    arrays = sample(case)
    floats = [i for i, array in enumerate(arrays) if array.dtype.kind in "fc"]

    def with_gradients(function, *xs):
        with rt.GradientTape() as tape:
            tape.watch([xs[i] for i in floats])
            ys = function(*xs)
        weights = [np.random.default_rng(1).standard_normal(y.shape) for y in ys]
        return [*ys, *tape.gradient(ys, [xs[i] for i in floats], weights, "zero")]

    def function(*xs):
        return results(case, *xs)

    with rt.Context("cpu"):
        expected = with_gradients(function, *map(rt.asarray, arrays))
    tensors = [rt.asarray(array) for array in arrays]
    assert_all_close(with_gradients(function, *tensors), expected)
    assert_all_close(rt.function(lambda *xs: with_gradients(function, *xs))(*tensors), expected)
    assert_all_close(with_gradients(rt.function(function), *tensors), expected)
