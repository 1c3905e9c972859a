"""Generated C against NumPy."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_close, assert_equal, run_python
from tests.support.examples import call
from tests.support.programs import assert_same_values, awkward_values, elementwise_calls, random_program

NATIVE = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]


@pytest.mark.sampled(without={"int8", "int16", "uint16", "uint32", "uint64"})
@pytest.mark.parametrize("dtype", [*NATIVE, "float16", "bfloat16"])
def test_every_elementwise_op_on_awkward_values(dtype):
    calls = list(elementwise_calls(getattr(rt, dtype)))
    tensors = [[rt.asarray(array) for array in arrays] for _, arrays in calls]
    cases = [case for case, _ in calls]
    fused = rt.function(lambda groups: [call(case, *group) for case, group in zip(cases, groups, strict=True)])
    for (case, arrays), result in zip(calls, fused(tensors), strict=True):
        with np.errstate(all="ignore"):
            expected = case.op.kernel(np, *arrays, **case.params)
        assert_same_values(result.numpy(), expected, case.name)


def test_every_cast():
    # What becomes of a float that an integer dtype cannot hold is undefined in NumPy too.
    arrays = [np.array([0, 0.9, 1, 2.5, 127], name) if "float" in name else awkward_values(name) for name in NATIVE]
    results = rt.function(lambda xs: [[x.astype(name) for name in NATIVE] for x in xs])(list(map(rt.asarray, arrays)))
    for array, row in zip(arrays, results, strict=True):
        for name, result in zip(NATIVE, row, strict=True):
            assert_equal(result, array.astype(name))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_convert_bit_for_bit(dtype):
    dtype = getattr(rt, dtype)
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    # Every float that lies on a half or midway between two, and its neighbours.
    floats = ((np.arange(1 << 20, dtype=np.uint32) << 12)[:, None] + np.array([0, 1, 4095], np.uint32)).view(np.float32)
    widened, narrowed = rt.function(lambda x, y: (x.astype(rt.float32), y.astype(dtype)))(halves, floats)
    with np.errstate(all="ignore"):
        assert_equal(widened, halves.astype(np.float32))
        assert_equal(rt.asarray(narrowed.numpy().astype(np.float32)), floats.astype(dtype).astype(np.float32))


def test_mixed_signs_compare_exactly():
    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)
    less, equal = rt.function(lambda a, b: (a < b, a == b))(rt.asarray(signed), rt.asarray(unsigned))
    assert_equal(less, [True, True, False])
    assert_equal(equal, [False, False, True])


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(120))
def test_random_programs(seed):
    program, arrays = random_program(seed)
    results = rt.function(lambda *xs: program(rt, *xs))(*map(rt.asarray, arrays))
    for result, expected in zip(results, program(np, *arrays), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-11, atol=1e-13, strict=True)


@pytest.mark.parametrize("shape", [(7,), (3, 5), (700, 300), (3, 40_000), (40_000, 3), (9, 1100, 35), (5, 1, 4, 2100)])
@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_every_reduction_over_every_set_of_axes(shape, dtype):
    random = np.random.default_rng(0)
    array = (random.uniform(0, 1, shape) < 0.999) if dtype == "bool" else random.uniform(-300, 300, shape).astype(dtype)
    sets = [tuple(i for i in range(len(shape)) if mask >> i & 1) for mask in range(2 ** len(shape))]
    names = ["any", "all", "sum"] if dtype == "bool" else ["sum", "max", "min"]
    results = rt.function(lambda x: [[getattr(rt, name)(x, axis=axes) for axes in sets] for name in names])(array)
    for name, row in zip(names, results, strict=True):
        for axes, result in zip(sets, row, strict=True):
            if name == "sum" and dtype == "float32":
                bound = 2 * np.finfo(np.float32).eps * np.abs(array).sum(axes, np.float64)
                assert result.dtype == dtype
                assert (np.abs(result.numpy() - array.sum(axes, np.float64)) <= bound).all()
            else:
                assert_equal(result, getattr(np, name)(array, axis=axes))


@pytest.mark.parametrize("length", [17, 75, 1151, 2200])
def test_a_strip_that_reaches_back_changes_and_counts_nothing_twice(length):
    def program(xp, x):
        previous, u = x * 2, x + 1
        for shift in (1, -20, 1):
            previous, u = u, xp.roll(u, shift, axis=1) - previous
        centred = u - xp.max(u, axis=1, keepdims=True)
        return centred, xp.sum(centred, axis=0), xp.sum(xp.roll(previous, 3, axis=1) * x)

    x = np.random.default_rng(0).integers(-2, 3, (67, length)).astype(np.float32)
    for result, expected in zip(rt.function(lambda x: program(rt, x))(x), program(np, x), strict=True):
        assert_equal(result, expected)


@pytest.mark.parametrize("place", [0, 31, 1024, 4999])
def test_one_nan_decides_a_maximum(place):
    array = np.zeros((2, 5000), np.float32)
    array[1, place] = np.nan
    results = rt.function(lambda x: (x.max(), x.min(axis=1), x.max(axis=0)))(array)
    for result, expected in zip(results, (array.max(), array.min(axis=1), array.max(axis=0)), strict=True):
        assert_equal(result, expected)


def test_a_long_float32_sum_keeps_its_digits():
    array = np.random.default_rng(0).uniform(0, 1, 10_000_000).astype(np.float32)
    assert_close(rt.function(rt.sum)(array), np.float32(array.sum(dtype=np.float64)), ulps=1)


def test_a_long_column_keeps_its_digits():
    array = np.full((4, 1 << 20), 0.1, np.float32)
    assert_close(rt.function(lambda x: x.T.sum(axis=0))(array), array.sum(axis=1), ulps=4)


# Thin products, at the edges of their vectors, slices and blocks. The other sizes are drawn.
THIN = [(1, 4131, 43), (3, 263, 2053), (4, 32, 32), (1, 777, 225), (67, 259, 1), (1, 4099, 1), (2, 1, 33), (45, 7, 1)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("seed", "sizes"), [*((seed, None) for seed in range(25)), *enumerate(THIN)])
def test_products_of_odd_sizes_and_any_strides(dtype, seed, sizes):
    random = np.random.default_rng(seed)
    rows, depth, columns = sizes or (int(n) for n in random.choice([1, 2, 5, 6, 13, 16, 49, 97, 257, 530], 3))
    batches = [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,))][seed % 4]
    # Whole numbers make every sum exact, in whatever order it is taken.
    shapes = (*batches[0], 2 * rows, 2 * depth), (*batches[1], 2 * depth, 2 * columns)
    left, right = (random.integers(-8, 9, shape).astype(dtype) for shape in shapes)
    turned = [np.ascontiguousarray(array.mT) for array in (left, right)]

    def products(left, right, left_t, right_t):
        lefts = left[..., :rows, :depth], left_t.mT[..., :rows, :depth], left[..., ::-2, ::2]
        rights = right[..., :depth, :columns], right_t.mT[..., :depth, :columns], right[..., ::2, ::-2]
        return [a @ b for a in lefts for b in rights] + [(lefts[0] @ rights[2]).mT]

    arrays = left, right, *turned
    for result, expected in zip(rt.function(products)(*arrays), products(*arrays), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)


@pytest.mark.parametrize(("rows", "columns"), [(7, 3), (2, 37)])
def test_padding_in_a_product_does_not_leak_nan(rows, columns):
    left, right = np.ones((rows, 5), np.float32), np.ones((5, columns), np.float32)
    left[-1, 0], right[1, -1] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_equal(rt.function(rt.matmul)(left, right), left @ right)


def test_empty_tensors():
    def program(xp, x, y):
        return x + 1, xp.sum(x, axis=0), xp.sum(x, axis=1) * 2, x.T @ x + y, xp.roll(x, 1, axis=0)

    arrays = np.zeros((0, 3)), np.ones(3)
    for result, expected in zip(rt.function(lambda *xs: program(rt, *xs))(*arrays), program(np, *arrays), strict=True):
        assert_equal(result, expected)


def test_results_do_not_depend_on_the_number_of_threads():
    code = """
        import hashlib, numpy as np, tensorrt_lite as rt
        x = np.random.default_rng(0).standard_normal((700, 900), np.float32)
        results = rt.function(lambda x: (x.sum(), x.sum(0), x.sum(1), x @ x.T, x[:3, :700] @ x, x @ x[0]))(x)
        print(hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest())
    """
    runs = [run_python(code, env={"TENSORRT_LITE_THREADS": count}) for count in ("1", "2", "7")]
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 3
    assert len({run.stdout for run in runs}) == 1
