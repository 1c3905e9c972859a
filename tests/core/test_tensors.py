"""Array functions, operators and conversions, against NumPy."""

import copy
import itertools
import operator
import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

DTYPES = "bool int8 uint8 int32 int64 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
UNARY = """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor imag isfinite isinf
    isnan log log10 log1p log2 logical_not negative positive real reciprocal round sign sin sinh sqrt square tan tanh
    trunc""".split()  # noqa: SIM905
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor divide equal
    floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum
    minimum multiply not_equal pow remainder subtract""".split()  # noqa: SIM905
ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
NUMBERS = [True, 3, -2, 300, 0.5, 1e300, 1 + 2j, np.float32(1.5), np.int16(2)]


def numbers(dtype, shape=(2, 3), seed=0):
    random, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind in "biu":
        return np.asarray(random.integers(-3 if kind == "i" else 0, 2 if kind == "b" else 6, shape), dtype)
    real = random.uniform(-2, 2, shape)
    return np.asarray(real + 1j * random.uniform(-2, 2, shape) if kind == "c" else real, dtype)


def edges(dtype):
    kind = np.dtype(dtype).kind
    if kind in "iu":
        return np.array([np.iinfo(dtype).min, 0, 1, 5, np.iinfo(dtype).max], dtype)
    return np.array([-np.inf, -1.5, -0.0, 0, 0.5, 2.5, np.inf, np.nan] if kind != "b" else [0, 1], dtype)


def compare(ours, theirs, *operands, check=assert_equal):
    """Both give the same result, or both raise the same built-in error."""
    tensors = [rt.asarray(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = theirs(*map(copy.copy, operands))
    except (TypeError, ValueError, OverflowError, IndexError) as error:
        kind = next(kind for kind in (TypeError, OverflowError, IndexError, ValueError) if isinstance(error, kind))
        with pytest.raises(kind) as raised:
            ours(*tensors).numpy()
        assert isinstance(raised.value, rt.errors.Error)
        return
    try:
        result = ours(*tensors)
        assert (result.shape, result.dtype) == (np.shape(expected), np.asarray(expected).dtype)
        # Comparing bytes first saves most of this file's time.
        if result.numpy().tobytes() != np.asarray(expected).tobytes():
            check(result, expected)
    except Exception as error:
        error.add_note(f"operands: {operands!r}")
        raise


def standard_floor_divide(x, y):
    result = np.floor_divide(x, y)
    if result.dtype.kind != "f":
        return result
    x, y = np.asarray(x, result.dtype), np.asarray(y, result.dtype)
    return np.where(np.isinf(x) | np.isinf(y), np.floor(x / y), result)


def standard_expm1(x):
    return np.where(np.isfinite(x), np.expm1(x), np.exp(x) - 1) if x.dtype.kind == "c" else np.expm1(x)


def oracle(name):
    """NumPy's function, with the standard's values where the two differ at infinities."""
    return {"floor_divide": standard_floor_divide, "expm1": standard_expm1}.get(name) or getattr(np, name)


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions(name, mode):
    for dtype in DTYPES:
        # On a GPU, complex expm1 is composed of real functions, which round in their own way.
        is_composed = mode.on_gpu and name == "expm1" and "complex" in dtype
        if (name, dtype) != ("round", "bool"):
            for x in (edges(dtype), numbers(dtype), numbers(dtype, ()), numbers(dtype, (0, 2))):
                compare(getattr(rt, name), oracle(name), x, check=assert_close if is_composed else assert_equal)


@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_promote_and_broadcast(name):
    ours, theirs = getattr(rt, name), oracle(name)
    for left, right in itertools.product(DTYPES, DTYPES):
        compare(ours, theirs, numbers(left, (2, 1)), numbers(right, 3, seed=1))
    for dtype in DTYPES:
        compare(ours, theirs, edges(dtype)[:, None], edges(dtype))
        compare(ours, theirs, numbers(dtype, (0, 3)), numbers("float32", ()))
    compare(ours, theirs, numbers("int64", 2), numbers("int64", 3))


@pytest.mark.parametrize("name", BINARY)
def test_python_numbers_yield_to_a_tensors_dtype(name):
    ours, theirs = getattr(rt, name), oracle(name)
    for dtype, number in itertools.product(["bool", "uint8", "int64", "float32", "complex64"], NUMBERS):
        compare(ours, theirs, numbers(dtype), number, check=assert_close)
        compare(ours, theirs, number, numbers(dtype, ()), check=assert_close)
    if not name.startswith("logical"):
        compare(ours, theirs, edges("int64"), 2**63)


@pytest.mark.parametrize("name", [*ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", *["i" + op for op in ARITHMETIC]])
def test_operators(name):
    function = getattr(operator, f"__{name}__")
    for dtype in ("int32", "float32"):
        x = numbers(dtype)
        for other in (2, 1.5, [1, 2, 3], numbers("float64", 3), numbers("uint8", (2, 1)), numbers("bool", (4, 1, 3))):
            compare(function, function, x, other)
        if name[0] != "i":
            for other in (2, 1.5, np.float64(2), np.array([1, 2, 3])):
                compare(lambda x, other=other: function(other, x), lambda x, other=other: function(other, x), abs(x))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"])
def test_reductions(name):
    axes = [None, 0, -1, (0, 2), (), 3, (0, 0)]
    for dtype, axis in itertools.product(DTYPES, axes):
        for shape, keepdims in [((2, 3, 2), False), ((2, 3, 2), True), ((0, 1, 2), False)]:
            call = operator.methodcaller(name, axis, keepdims=keepdims)
            compare(call, call, numbers(dtype, shape), check=lambda a, b: assert_close(a, b, ulps=4))
    for x in (numbers("float32", ()), edges("float64"), edges("float32")[1:-1], edges("int8")):
        compare(getattr(rt, name), getattr(np, name), x, check=assert_close)


CALLS = [
    lambda xp, x: xp.sum(x, axis=1, dtype=xp.complex128),
    lambda xp, x: xp.prod(x, axis=(0, 1), dtype=xp.complex128),
    lambda xp, x: xp.mean(x, dtype=xp.complex128),
    lambda xp, x: xp.var(x, axis=0, correction=1),
    lambda xp, x: x.std(ddof=1.5),
    lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True),
    lambda xp, x: xp.cumulative_prod(x, axis=-1, include_initial=True),
    lambda xp, x: xp.cumulative_sum(x),
    lambda xp, x: x.cumsum(),
    lambda xp, x: x.cumprod(0),
    lambda xp, x: xp.reshape(x, (4, -1)),
    lambda xp, x: xp.reshape(x, (-1, -1)),
    lambda xp, x: x.reshape(5),
    lambda xp, x: x.T.reshape(2, 12),
    lambda xp, x: x.mT.ravel(),
    lambda xp, x: x.transpose(1, 0, 2).flatten(),
    lambda xp, x: xp.permute_dims(x, (2, 0, -2)),
    lambda xp, x: xp.permute_dims(x, (0, 1)),
    lambda xp, x: xp.matrix_transpose(x),
    lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    lambda xp, x: xp.expand_dims(x, axis=(0, -1)),
    lambda xp, x: xp.squeeze(x[:1, :, :1]),
    lambda xp, x: xp.squeeze(x, axis=0),
    lambda xp, x: xp.broadcast_to(x[:, :1], (5, 2, 3, 4)),
    lambda xp, x: xp.broadcast_to(x, (3, 4)),
    lambda xp, x: xp.flip(x),
    lambda xp, x: xp.flip(x[:0], axis=(0, 2)),
    lambda xp, x: xp.roll(x, 5),
    lambda xp, x: xp.roll(x, (1, -7), axis=(0, 2)),
    lambda xp, x: xp.roll(x, 1, axis=(1, 2)),
    lambda xp, x: xp.roll(x, (1, 2), axis=2),
    lambda xp, x: xp.roll(x, 1, axis=()),
    lambda xp, x: xp.roll(x[:0], 1, axis=0),
    lambda xp, x: xp.concat([x, x[:, :0], np.ones((2, 1, 4), np.int16)], axis=1),
    lambda xp, x: xp.concat([x, [1, 2]], axis=None),
    lambda xp, x: xp.concat([x, x[0]]),
    lambda xp, x: xp.stack([x, np.ones(x.shape, np.float32)], axis=-1),
    lambda xp, x: xp.stack([x, x], axis=4),
    lambda xp, x: xp.take(x, [[3, -1], [0, 0]], axis=2),
    lambda xp, x: xp.take(x, 23),
    lambda xp, x: xp.take(x, [9], axis=1),
    lambda xp, x: xp.take_along_axis(x, np.array([[[2, 0, -1, 1]]]), axis=1),
    lambda xp, x: xp.where(x != 0, x, 1.5),
    lambda xp, x: xp.where(x, 1, x[0]),
    lambda xp, x: xp.clip(x.real, 0, 1),
    lambda xp, x: xp.clip(x.real, max=0.5),
    lambda xp, x: x.real.clip(x[0].real, -1.0),
    lambda xp, x: x @ x[0].T,
    lambda xp, x: x[0, :, 0] @ x,
    lambda xp, x: x @ np.arange(4, dtype=np.int8),
    lambda xp, x: x[0, 0] @ x[1, 1],
    lambda xp, x: xp.matmul(x[:, None], x.mT),
    lambda xp, x: x[..., :0] @ x.mT[:, :0],
    lambda xp, x: x @ x,
    lambda xp, x: x.astype(xp.complex64),
    lambda xp, x: xp.astype(x, xp.bool),
    lambda xp, x: x.real.astype("int16"),
    lambda xp, x: xp.zeros_like(x),
    lambda xp, x: xp.ones_like(x, dtype=xp.int8),
    lambda xp, x: xp.full_like(x, 2.5),
    lambda xp, x: xp.asarray([[x[0, 0, 0], 2], [np.float32(1), x[1, 1, 1]]]),
    lambda xp, x: xp.asarray([x[0, 0], [1, 2, 3, 4], np.ones(4)], dtype=xp.complex64),
    lambda xp, x: abs(x).conj().copy(),
    lambda xp, x: ~x,
    lambda xp, x: +(-x),
]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32", "complex128"])
def test_shapes_products_and_other_functions(dtype):
    x = numbers(dtype, (2, 3, 4))
    for call in CALLS:
        compare(lambda x, call=call: call(rt, x), lambda x, call=call: call(np, x), x, check=assert_close)


def test_creation():
    for call in [
        lambda xp: xp.asarray([[1, 2.5]]),
        lambda xp: xp.asarray([True, 2]),
        lambda xp: xp.asarray([]),
        lambda xp: xp.asarray(2**63),
        lambda xp: xp.asarray(range(3), dtype=xp.float16),
        lambda xp: xp.asarray([[1], [1, 2]]),
        lambda xp: xp.asarray([300], dtype=xp.int8),
        lambda xp: xp.asarray(np.array([300]), dtype=xp.int8),
        lambda xp: xp.zeros(()),
        lambda xp: xp.zeros((2, -1)),
        lambda xp: xp.zeros(2.0),
        lambda xp: xp.ones((2, 0), dtype=bool),
        lambda xp: xp.full((2, 2), [1, 2]),
        lambda xp: xp.full(2, True),
        lambda xp: xp.full(2, -0.0, dtype=xp.float32),
        lambda xp: xp.arange(5),
        lambda xp: xp.arange(5, step=2),
        lambda xp: xp.arange(1, 0, -0.3, dtype=xp.float32),
        lambda xp: xp.linspace(0, 1j, 4, endpoint=False),
        lambda xp: xp.linspace(0, 1, -1),
        lambda xp: xp.eye(2),
        lambda xp: xp.eye(3, 4, k=-1, dtype=xp.int8),
    ]:
        compare(lambda call=call: call(rt), lambda call=call: call(np))


@pytest.mark.parametrize("data", ["text", [None], np.ma.masked_array([1.0], [True]), np.zeros(1, "M8[s]")], ids=str)
def test_what_is_not_numbers_is_refused(data):
    with pytest.raises(rt.errors.DTypeError):
        rt.asarray(data)


def test_halves_accumulate_in_single_precision():
    x = rt.ones((4096, 2), dtype=rt.float16)
    assert_equal(x.sum(0), np.full(2, 4096, np.float16))
    assert_equal(x.cumsum(0)[-1], np.full(2, 4096, np.float16))
    assert_equal((x * 100).mean(), np.float16(100))


def test_no_outside_write_changes_a_tensor():
    source = np.zeros(3)
    x = rt.asarray(source)
    doubled, joined = x + source, rt.concat([x, source])
    source[:] = x.numpy()[:] = np.asarray(x)[:] = 7
    assert (x.tolist(), doubled.tolist(), joined.tolist()) == ([0] * 3, [0] * 3, [0] * 6)


@pytest.mark.cpu_only
def test_sharing_is_by_request():
    source = np.zeros(3)
    x = rt.asarray(source, copy=False)
    assert np.shares_memory(x.numpy(copy=False), source)
    assert not x.numpy(copy=False).flags.writeable
    x += 1
    assert not source.any()
    with pytest.raises(ValueError, match="cannot be shared"):
        rt.asarray(source, dtype=rt.float32, copy=False)


def test_host_data_goes_where_the_tensors_beside_it_lie(mode):
    with mode.context(placement="explicit"):
        x, host = rt.ones(2, device="cpu:1"), np.ones(2, np.float32)
        results = [
            host + x,
            rt.concat([host, x]),
            rt.stack([host, x]),
            rt.asarray([1.0, x[0]]),
            x[[0, 1]],
            x[[True, False]],
            rt.take(x, 0),
            rt.random.default_rng(0).normal(x),
        ]
    assert {str(result.device) for result in results} == {"cpu:1"}


def test_the_shortcut_records_a_python_number_as_the_general_path_does(mode):
    def slopes(function, number):
        x = rt.asarray(np.float32([0.5, 1.5]))
        with rt.GradientTape() as tape:
            tape.watch(x)
            results = [function(x, number), function(number, x)]
        return tape.gradient(results, x, unconnected_gradients="zero")

    for name, number in itertools.product([name for name in BINARY if "bitwise" not in name], (3, 0.1)):
        with mode.context(inline_below=0):
            general = slopes(getattr(rt, name), number)
        assert_equal(slopes(getattr(rt, name), number), general)


def test_python_protocols():
    x = rt.asarray([[1.5, 2], [3, 4]])
    assert (len(x), x.ndim, x.size, [row.tolist() for row in x]) == (2, 2, 4, [[1.5, 2], [3, 4]])
    assert (float(x[0, 0]), int(x[0, 0]), complex(x[0, 1]), x[1, 1].item(), bool(x[0, 0])) == (1.5, 1, 2, 4, True)
    assert 3 in x
    assert 5 not in x
    assert "abc"[rt.asarray(1)] == "b"
    assert f"{x[0, 0]:.2f} {x[1]}" == "1.50 [3. 4.]"
    assert repr(x[1]) == f"Tensor([3., 4.], dtype=float64, device='{x.device}')"
    assert operator.eq(x, None) is False
    for misuse, kind in [(bool, ValueError), (hash, TypeError), (operator.index, TypeError), (rt.Tensor, TypeError)]:
        with pytest.raises(kind):
            misuse(x)
    with pytest.raises(TypeError):
        iter(x[0, 0])
