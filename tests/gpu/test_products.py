"""Matrix products through the direct cuBLAS binding."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_equal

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
