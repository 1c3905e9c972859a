"""Matrix products through the direct cuBLAS binding."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_all_close, assert_equal

pytestmark = pytest.mark.not_core

BOTH_WAYS = pytest.mark.parametrize("way", [lambda f: f, rt.function], ids=["eager", "traced"])


def whole_numbers(seed, dtype, *shapes):
    random = np.random.default_rng(seed)
    return [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]


@BOTH_WAYS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "complex64"])
@pytest.mark.parametrize(
    ("batches", "sizes"),
    [(((), ()), (5, 7, 3)), (((3,), (3,)), (1, 4, 6)), (((2, 1), (3,)), (4, 1, 2)), (((), (2,)), (3, 5, 1))],
)
def test_every_layout_of_the_factors(gpu, way, dtype, batches, sizes):
    rows, depth, columns = sizes
    shapes = (*batches[0], 2 * rows, 2 * depth), (*batches[1], 2 * depth, 2 * columns)
    left, right = whole_numbers(0, getattr(rt, dtype), *shapes)
    arrays = left, right, np.ascontiguousarray(left.mT), np.ascontiguousarray(right.mT)

    def products(left, right, left_t, right_t):
        lefts = left[..., :rows, 1 : depth + 1], left_t.mT[..., :rows, :depth], left[..., ::-2, ::2]
        rights = right[..., :depth, :columns], right_t.mT[..., 1 : depth + 1, :columns], right[..., ::2, ::-2]
        return [a @ b for a in lefts for b in rights]

    for result, expected in zip(way(products)(*map(rt.asarray, arrays)), products(*arrays), strict=True):
        assert_equal(result, expected.astype(left.dtype))


@BOTH_WAYS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_accumulate_in_float32(gpu, way, dtype):
    ones = rt.ones((2, 1, 4096), dtype=dtype)
    assert way(lambda x: x @ x.mT)(ones).tolist() == [[[4096.0]]] * 2


@BOTH_WAYS
def test_tf32_is_off_until_it_is_asked_for_and_reaches_the_gradient(gpu, way):
    x = rt.full((256, 256), 1 + 2.0**-13, dtype=rt.float32)
    both = way(rt.value_and_grad(lambda y: rt.mean(x @ y) / 256))
    value, gradient = both(rt.ones_like(x))
    assert (value.item(), gradient[0, 0].item()) == pytest.approx((1 + 2.0**-13, (1 + 2.0**-13) / 65536), rel=1e-5)
    if int(gpu.cuda.Device(0).compute_capability) >= 80:
        with rt.Context("gpu:0", tf32=True):
            value, gradient = both(rt.ones_like(x))
        assert (value.item(), gradient[0, 0].item()) == (1, 1 / 65536)


def test_a_batch_of_transposed_halves_is_one_call_and_no_copy(cupy, gpu):
    x, y = map(rt.asarray, whole_numbers(0, rt.bfloat16, (6, 4, 3), (6, 5, 4)))
    rt.synchronize(x.mT @ y.mT)
    cupy.double.reset_counters()
    calls = len(cupy.double.gemms)
    rt.synchronize(x.mT @ y.mT)
    assert (len(cupy.double.gemms) - calls, cupy.double.launches[0], cupy.double.allocations[0]) == (1, 1, 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_convolution_hands_cublas_halves_and_takes_float32_back(cupy, gpu, dtype):
    x = rt.ones((1, 512, 3, 3), dtype=dtype)
    assert rt.nn.conv2d(x, x).item() == 512 * 9
    call = cupy.double.gemms[-1]
    assert (call.a_type, call.b_type, call.c_type) == {"float16": (2, 2, 0), "bfloat16": (14, 14, 0)}[dtype]


def test_a_stack_of_large_systems_waits_once_and_its_gradient_never(cupy, gpu):
    def waits():
        return cupy.double.syncs[0] + cupy.double.event_waits[0]

    a, b = rt.stack([rt.eye(257) * n for n in (1, 2, 4)]), rt.ones((3, 257, 1))
    rt.synchronize(b.mT @ b)
    cupy.double.reset_counters()
    x, pull = rt.vjp(rt.linalg.solve, a, b)
    by_b = pull(b)[1]
    assert waits() == 1
    assert x[:, 0, 0].tolist() == by_b[:, 0, 0].tolist() == [1, 0.5, 0.25]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_large_systems_with_exchanged_rows_and_their_gradients(gpu, dtype):
    a, b, g = np.random.default_rng(0).standard_normal((3, 2, 260, 260, 2)) @ [1, 1j]
    a, b, g = ((x if dtype[0] == "c" else x.real).astype(dtype) for x in (a + 60 * np.eye(260)[::-1], b[..., :3], g))
    x, pull = rt.vjp(rt.linalg.solve, rt.asarray(a), rt.asarray(b))
    expected = np.linalg.solve(a, b), np.linalg.solve(a.conj().mT, g[..., :3])
    assert_all_close([x, pull(rt.asarray(g[..., :3]))[1]], expected, ulps=64)


def test_a_large_op_is_launched_by_its_caller(cupy, gpu, monkeypatch):
    x = rt.ones((600, 600))
    rt.synchronize(x @ x)
    monkeypatch.setattr(type(x.device._executor), "submit", lambda *args: pytest.fail("it was queued"))
    y = rt.function(rt.exp)((x @ x * 0).sum(0) + x)
    y[1:] = 2
    assert y[:2, 0].tolist() == pytest.approx([np.e, 2])
