"""Generated CUDA against NumPy: on the emulator in both schedule orders, or with --gpu on the card."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._base import tree
from tensorrt_lite._compiler.cuda import geometry
from tests.gpu.programs import DTYPES, KERNELS, OPS, every_elementwise_op, in_each_order
from tests.support import assert_close, assert_equal
from tests.support.programs import assert_same_values, pointwise, rows

pytestmark = pytest.mark.not_core


def run_in_both_orders(program, gpu):
    traced, tensors = rt.function(program.function), program.tensors()
    for _ in in_each_order(gpu):
        results = tree.flatten(traced(*tensors))[0]
        rt.synchronize()
        yield results


def check(program, gpu):
    expected = tree.flatten(program.expected())[0]
    for results in run_in_both_orders(program, gpu):
        for result, wanted in zip(results, expected, strict=True):
            assert result.device.kind == "gpu"
            assert_close(result, wanted, program.ulps)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("program", [*OPS, *KERNELS])
def test_a_program_gives_what_numpy_gives(program, gpu):
    check(program, gpu)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_op_on_awkward_values(dtype, gpu):
    cases, program = every_elementwise_op(dtype)
    for results in run_in_both_orders(program, gpu):
        for case, result, expected in zip(cases, results, program.expected(), strict=True):
            assert_same_values(result.numpy(), expected.numpy(), case.name)


@pytest.mark.parametrize("name", ["rows-float32-21x1024", "reductions-float32-9x110x36", "stencil"])
def test_wide_indices_give_the_same(name, gpu, monkeypatch):
    monkeypatch.setattr(geometry, "MAX_NARROW_INDEX", 0)
    program = next(program for program in KERNELS if program.name == name)
    assert "typedef i64 ix;" in program.sources()[0]
    check(program, gpu)


@pytest.mark.parametrize("name", ["rows-float32-300x33", "pointwise-70001", "reductions-float32-130x67"])
def test_threads_stride_when_the_grid_is_smaller_than_the_work(name, gpu, monkeypatch):
    monkeypatch.setattr(geometry, "MAX_BLOCKS", 2)
    monkeypatch.setattr(geometry, "FILLING_BLOCKS", 2)
    check(next(program for program in KERNELS if program.name == name), gpu)


def test_subnormals_survive(gpu):
    tiny = np.array([1e-45, 1e-40, -3e-39], np.float32)
    assert_equal(rt.function(lambda x: x + x)(rt.asarray(tiny)), tiny + tiny)


def test_an_input_that_starts_out_of_alignment(gpu):
    numbers = np.arange(1025, dtype=np.float32)
    assert_equal(rt.function(lambda x: x * 2)(rt.asarray(numbers)[1:]), numbers[1:] * 2)


def cuda_of(f, *shapes, dtype=rt.float32):
    arguments = [rt.broadcast_to(rt.zeros((), dtype=dtype), shape) for shape in shapes]
    return rt.function(f).lower(*arguments).kernels("cuda")


def test_the_workloads_take_few_kernels():
    assert len(cuda_of(rt.grad(pointwise), (4 << 20,))) == 1
    assert len(cuda_of(rt.grad(rows, (0, 1, 2)), (2048, 1024), (1024,), (1024,), (2048, 1024))) == 2


def test_each_network_function_and_its_gradient_take_at_most_three_kernels():
    labels = rt.zeros(512, dtype=rt.int64)
    for loss in (
        lambda x, weight: rt.sum(rt.nn.softmax(x) * weight),
        lambda x, weight: rt.sum(rt.nn.layer_norm(x, weight, None) * x),
        lambda x, weight: rt.nn.cross_entropy(x + weight, labels),
    ):
        # One for the matrix, one for the weight's totals, and at most one for work on vectors and scalars.
        assert len(cuda_of(rt.grad(loss, (0, 1)), (512, 1000), (1000,))) <= 3


def test_indices_are_wide_only_when_they_must_be():
    assert "typedef i32 ix;" in cuda_of(rt.exp, (1 << 29,))[0]
    assert "typedef i64 ix;" in cuda_of(rt.exp, (1 << 16, 1 << 16))[0]


def test_an_optimizer_step_is_one_kernel_for_each_shape_of_parameter():
    params = [rt.Variable(rt.ones(shape, dtype=rt.float32)) for shape in [(8, 8), (8, 8), (8,)]]
    optimizer = rt.optim.Adam(params)
    # The scalar work, such as the bias corrections, is one more.
    assert len(cuda_of(lambda *grads: optimizer.update(grads), (8, 8), (8, 8), (8,))) == 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_eager_ops_on_awkward_values(dtype, gpu):
    cases, program = every_elementwise_op(dtype)
    for case, result, expected in zip(cases, program.function(*program.tensors()), program.expected(), strict=True):
        assert_same_values(result.numpy(), expected.numpy(), case.name)


def test_eager_ops_where_cupy_departs_from_numpy(gpu):
    assert ((rt.asarray(1.0) // 0.1).item(), (rt.asarray(1.0) % 0.1).item()) == (1.0 // 0.1, 1.0 % 0.1)
    assert_equal(rt.full(2, -0.0), np.full(2, -0.0))
    assert_equal(rt.where(rt.asarray([True, False]), 1.0, -0.0), [1.0, -0.0])
    assert rt.argmax(rt.asarray([1, np.nan, np.nan, 1])).item() == 1
