"""The array API standard's sorting, sets, arranging and products against NumPy, on the CPU and on the GPU path."""

import itertools
import operator

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.support import assert_all_close, assert_close, assert_equal
from tests.support.programs import assert_same_values, awkward_values

DTYPES = ["bool", "uint8", "int64", "float16", "float32", "float64", "complex128"]


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return rt.current_context().device


def draw(shape, dtype="float64", seed=0):
    """Small whole numbers, so that there are ties and zeros, and sums are exact."""
    real, imag = np.random.default_rng(seed).integers(0 if dtype in ("bool", "uint8") else -3, 4, (2, *shape))
    return np.asarray(real + 1j * imag if "complex" in dtype else real % 2 if dtype == "bool" else real, dtype)


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def agree(call, *arrays):
    """`call(xp, ...)` gives the same with tensors and with host data as it does on NumPy."""
    expected = as_list(call(np, *arrays))
    for operands in (map(rt.asarray, arrays), arrays):
        for actual, wanted in zip(as_list(call(rt, *operands)), expected, strict=True):
            assert actual.device is rt.current_context().device
            np.testing.assert_array_equal(actual.numpy(), wanted, strict=True)


# Each call, and the shapes of its inputs. No result's shape depends on data.
STATIC = {
    "tril": (lambda xp, x: [xp.tril(x, k=k) for k in (-5, -1, 0, 2)], (2, 3, 4)),
    "triu": (lambda xp, x: [xp.triu(x, k=k) for k in (-1, 0, 2, 9)], (4, 3)),
    "tile": (lambda xp, x: [xp.tile(x, n) for n in (2, (), (2, 1), (2, 1, 3), (0, 2))], (2, 3)),
    "repeat": (lambda xp, x: [xp.repeat(x, n, axis=axis) for n in (0, 2, [3]) for axis in (None, 0, -1)], (2, 3)),
    "repeat-each": (lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1), (2, 3)),
    "unstack": (lambda xp, x: [*xp.unstack(x, axis=1), *xp.unstack(x[0])], (2, 3)),
    "meshgrid": (lambda xp, *xs: [*xp.meshgrid(*xs), *xp.meshgrid(*xs, indexing="ij")], (2,), (3,), (1,)),
    "broadcast_arrays": (lambda xp, *xs: xp.broadcast_arrays(*xs), (2, 1), (3,), (), (2, 3)),
    "diff": (lambda xp, x: [xp.diff(x, n=n, axis=axis) for n in (0, 1, 2, 5) for axis in (0, -1)], (3, 4)),
    "diff-ends": (lambda xp, x, a, b: xp.diff(x, n=2, prepend=a, append=b), (2, 3), (), (2, 2)),
    "sort": (lambda xp, x: [xp.sort(x, axis=axis) for axis in (0, -1)], (3, 5)),
    "argsort": (lambda xp, x: [xp.argsort(x, axis=axis, stable=True) for axis in (0, -1)], (3, 20)),
    "searchsorted": (
        lambda xp, a, x: [xp.searchsorted(xp.sort(a), x, side=s) for s in ("left", "right")],
        (7,),
        (2, 4),
    ),
    "sorter": (lambda xp, a, x: xp.searchsorted(a, x, sorter=xp.argsort(a)), (6,), ()),
    "isin": (lambda xp, x, y: [xp.isin(x, y), xp.isin(x, y, invert=True)], (3, 4), (2, 2)),
    "count_nonzero": (lambda xp, x: [xp.count_nonzero(x), xp.count_nonzero(x, axis=(0, 2), keepdims=True)], (2, 3, 2)),
    "tensordot": (lambda xp, x, y: [xp.tensordot(x, y, axes=n) for n in (0, 1, ((0, -1), (1, 0)))], (2, 4, 3), (3, 2)),
    "tensordot-all": (lambda xp, x, y: xp.tensordot(x, y), (2, 3), (2, 3)),
    "vecdot": (lambda xp, x, y: [xp.vecdot(x, y), xp.vecdot(x, y, axis=-2)], (2, 3, 4), (3, 4)),
}


@pytest.mark.parametrize("name", STATIC)
def test_values_and_dtypes_are_numpys(name, device):
    call, *shapes = STATIC[name]
    for dtype in DTYPES:
        agree(call, *[draw(shape, dtype, seed) for seed, shape in enumerate(shapes)])
    agree(call, *[draw(shape, DTYPES[1 + 3 * (seed % 2)], seed) for seed, shape in enumerate(shapes)])


@pytest.mark.parametrize("name", STATIC)
def test_gradients_vmap_and_function(name):
    call, *shapes = STATIC[name]

    def function(*xs):
        return as_list(call(rt, *xs))

    batch = [draw((3, *shape), seed=seed) for seed, shape in enumerate(shapes)]
    for axes in {(0,) * len(batch), (0, *[None] * (len(batch) - 1)), (*[None] * (len(batch) - 1), 0)}:
        members = [[x[0 if axis is None else i] for x, axis in zip(batch, axes, strict=True)] for i in range(3)]
        looped = [np.stack(ys) for ys in zip(*[as_list(call(np, *xs)) for xs in members], strict=True)]
        operands = [rt.asarray(x[0] if axis is None else x) for x, axis in zip(batch, axes, strict=True)]
        assert_all_close(rt.vmap(function, axes)(*operands), looped)
    firsts = [x[0] for x in batch]
    assert_all_close(rt.function(function)(*map(rt.asarray, firsts)), as_list(call(np, *firsts)))
    if function(*firsts)[0].dtype == rt.float64:
        random = np.random.default_rng(0)
        rt.check_gradients(function, [random.normal(size=x) + 1j * random.normal(size=x) for x in shapes])


def test_no_elements_and_no_axes(device):
    none, one = np.zeros((2, 0)), np.array(2.0)
    agree(lambda xp, x: [xp.sort(x), xp.argsort(x, axis=0), xp.tril(x), xp.diff(x), xp.diff(x, axis=0)], none)
    agree(lambda xp, x: [xp.tile(x, 2), xp.repeat(x, 2), xp.count_nonzero(x), *xp.unique_all(x)], none)
    agree(lambda xp, x: [xp.tile(x, 2), xp.repeat(x, 2), xp.count_nonzero(x), *xp.unique_all(x)], one)
    agree(lambda xp, x, y: [xp.isin(x, y), xp.isin(y, x), xp.isin(y, y), xp.searchsorted(x[0], y)], none, one)
    agree(lambda xp, x: [*xp.nonzero(x), xp.vecdot(x, x), xp.tensordot(x, x.T, axes=1), xp.repeat(x[0], [])], none)
    assert rt.meshgrid() == rt.broadcast_arrays() == rt.unstack(none, axis=1) == rt.broadcast_shapes() == ()
    assert rt.broadcast_shapes((2, 1), 3, ()) == (2, 3)
    assert_equal(rt.empty((2, 0), dtype=rt.int8), np.zeros((2, 0), np.int8))
    assert_equal(rt.empty_like(one), np.zeros(()))
    assert_equal(rt.eye(2, k=2**70) + rt.triu(np.ones((2, 2)), k=2**70), np.zeros((2, 2)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_shapes_that_depend_on_data(dtype, device):
    x = draw((3, 2, 4), dtype)
    agree(lambda xp, x: [*xp.nonzero(x), *xp.nonzero(x[0, 0]), *xp.nonzero(xp.zeros_like(x))], x)
    agree(lambda xp, x: [*xp.unique_all(x), *xp.unique_counts(x), *xp.unique_inverse(x)], x)
    agree(lambda xp, x, counts: xp.repeat(x, counts, axis=0), x, np.array([2, 0, 1], np.uint8))
    assert_equal(rt.unique_values(x), np.unique(x))


@pytest.mark.parametrize("transform", [rt.function(strict=True), rt.vmap], ids=["function", "vmap"])
@pytest.mark.parametrize("name", ["nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"])
def test_such_shapes_are_refused_under_transforms(name, transform, device):
    with pytest.raises(errors.TracingError, match=f"{name}, whose result's shape depends on data"):
        transform(getattr(rt, name))(rt.ones((2, 3)))


def test_a_unique_value_gives_its_gradient_to_its_first_occurrence(device):
    x = rt.asarray([[3.0, 1.0], [3.0, 2.0]])
    for values in (rt.unique_values, lambda x: rt.unique_all(x).values, lambda x: rt.unique_counts(x).values):
        assert_equal(rt.vjp(values, x)[1](rt.asarray([2.0, 5.0, 7.0]))[0], [[7.0, 2.0], [0.0, 5.0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nan_sorts_last_and_ties_keep_their_order(dtype, device):
    array = np.array([0.0, -np.nan, 2, -0.0, np.nan, -np.inf, 2, 0.0] * 5)
    x, places = rt.asarray(array).astype(dtype), np.arange(array.size)
    for descending, sign in ((False, 1), (True, -1)):
        order = sorted(places, key=lambda i: (np.isnan(array[i]), np.nan_to_num(sign * array[i])))
        assert_equal(rt.argsort(x, descending=descending), order)
        assert_equal(rt.sort(x, descending=descending).astype(rt.float64), array[order])
    for side in ("left", "right"):
        expected = np.searchsorted(np.sort(array), array, side)
        assert_equal(rt.searchsorted(rt.sort(x), x, side=side), expected)
        many = rt.vmap(lambda row, side=side: rt.searchsorted(rt.sort(row), x, side=side))(rt.stack([x, x]))
        assert_equal(many, [expected] * 2)
    assert_equal(rt.isin(x, x), ~np.isnan(array))
    assert rt.unique_counts(x).counts.tolist() == [5, 15, 10, *[1] * 10]


def test_integers_keep_all_their_digits(device):
    for array in (np.array([0, -128, 127, -128], np.int8), np.array([1, 0, 2**64 - 1, 0], np.uint64)):
        assert_equal(rt.argsort(array, descending=True), [2, 0, 1, 3])
    large = np.array([2**62, 2**62 + 1, 2**64 - 1], np.uint64)
    assert_equal(rt.isin(np.array([2**62 + 1, 2**62 + 2, -1]), large), [True, False, False])
    assert [rt.searchsorted(large, number).item() for number in (2**62 + 1, -1)] == [1, 0]
    assert rt.searchsorted(np.float32([0.1]), 0.1, side="right") == 1


def test_only_numpys_views_are_views():
    x = rt.zeros((2, 2))
    fresh = [rt.tile(x, 1), rt.repeat(x, 1, axis=0), rt.diff(x, n=0), rt.sort(x), rt.tril(x), *rt.meshgrid(x[0])]
    for result in (*fresh, rt.pad(x, 0), rt.pad(x, 0, "edge"), rt.tensordot(x, 1.0, axes=0), rt.unique_values(x)):
        result[...] = 1
    assert_equal(x, np.zeros((2, 2)))
    rt.unstack(x, axis=1)[1][0] = 5
    assert_equal(x, [[0.0, 5.0], [0.0, 0.0]])


@pytest.mark.parametrize("name", STATIC)
def test_helpers_are_made_where_the_input_lies(name):
    call, *shapes = STATIC[name]
    with rt.Context("cpu:0", logical_cpus=2, placement="explicit"):
        xs = [rt.asarray(draw(shape), device="cpu:1") for shape in shapes]
        results = [*as_list(call(rt, *xs)), *rt.unique_all(xs[0]), rt.isin(1, xs[0]), rt.isin(xs[0], [1, 2])]
        results += [rt.linspace(0, xs[0], 3), rt.arange(xs[0].max()), rt.pad(xs[0], 1, "linear_ramp")]
        assert {str(result.device) for result in results} == {"cpu:1"}


X = np.zeros((2, 3))
REFUSED = [
    (errors.ShapeError, "tril", lambda: rt.tril(X[0])),
    (errors.ArgumentTypeError, "triu", lambda: rt.triu(X, k=0.5)),
    (errors.ShapeError, "tile", lambda: rt.tile(X, -1)),
    (errors.ArgumentError, "repeat", lambda: rt.repeat(X, -1)),
    (errors.DTypeError, "repeat", lambda: rt.repeat(X, 1.5)),
    (errors.ShapeError, "repeat", lambda: rt.repeat(X, [1, 2], axis=1)),
    (errors.AxisError, "unstack", lambda: rt.unstack(1.0)),
    (errors.ArgumentError, "meshgrid", lambda: rt.meshgrid(X, indexing="yx")),
    (errors.ShapeError, "broadcast_arrays", lambda: rt.broadcast_arrays(X, X.T)),
    (errors.ShapeError, "broadcast_shapes", lambda: rt.broadcast_shapes(2, 3)),
    (errors.ArgumentError, "diff", lambda: rt.diff(X, n=-1)),
    (errors.AxisError, "sort", lambda: rt.sort(1.0)),
    (errors.ShapeError, "searchsorted", lambda: rt.searchsorted(X, 1)),
    (errors.ArgumentError, "searchsorted", lambda: rt.searchsorted(X[0], 1, side="middle")),
    (errors.ShapeError, "searchsorted", lambda: rt.searchsorted(X[0], 1, sorter=[0])),
    (errors.ShapeError, "nonzero", lambda: rt.nonzero(1)),
    (errors.ShapeError, "tensordot", lambda: rt.tensordot(X, X, axes=1)),
    (errors.ArgumentError, "tensordot", lambda: rt.tensordot(X, X, axes=3)),
    (errors.ShapeError, "vecdot", lambda: rt.vecdot(X, X[:, :1])),
    (errors.ArgumentError, "linspace", lambda: rt.linspace(0, 1, -1)),
    (errors.ArgumentTypeError, "linspace", lambda: rt.linspace(0, 1, 2.5)),
    (errors.ArgumentError, "arange", lambda: rt.arange(0, 1, rt.zeros(()))),
    (errors.ArgumentError, "arange", lambda: rt.arange(np.nan)),
    (errors.ShapeError, "arange", lambda: rt.arange(X)),
    (errors.DTypeError, "finfo", lambda: rt.finfo(rt.int8)),
    (errors.DTypeError, "iinfo", lambda: rt.iinfo(X)),
    (errors.ArgumentError, "isdtype", lambda: rt.isdtype(rt.int8, ("integral", "integer"))),
    (errors.ArgumentError, "result_type", rt.result_type),
    (errors.ArgumentError, "to_device", lambda: rt.zeros(1).to_device("cpu", stream=1)),
    (errors.ArgumentError, "__array_namespace__", lambda: rt.zeros(1).__array_namespace__(api_version="2020.10")),
]


@pytest.mark.parametrize(("kind", "name", "call"), REFUSED)
def test_bad_input_names_the_function(kind, name, call):
    with pytest.raises(kind, match=f"^{name}: "):
        call()


def test_questions_about_dtypes_get_numpys_answers():
    for first, second in itertools.product(map(np.dtype, DTYPES), repeat=2):
        x = rt.zeros(1, dtype=first)
        assert rt.can_cast(x, second) is np.can_cast(first, second)
        assert rt.result_type(x, second) == np.result_type(first, second)
        assert rt.result_type(x, second.type(1).item()) == (x * second.type(1).item()).dtype
        for kind in ("bool", "integral", "real floating", "numeric", ("unsigned integer", second)):
            assert rt.isdtype(first, kind) is np.isdtype(first, kind if type(kind) is str else (kind[0], second.type))
    assert rt.isdtype(rt.bfloat16, "real floating")
    assert (rt.finfo(rt.bfloat16).eps, rt.finfo(rt.bfloat16).bits) == (2.0**-7, 16)
    info = rt.finfo(rt.zeros(1, dtype=rt.complex64))
    assert (info.dtype, info.eps, info.tiny, info.min) == (rt.float32, 2.0**-23, 2.0**-126, np.finfo("f4").min)
    assert type(info.max) is float
    assert (rt.iinfo(rt.int8).min, rt.iinfo(rt.uint64).max) == (-128, 2**64 - 1)


def test_the_namespace_describes_itself():
    assert rt.Variable(1.0).__array_namespace__(api_version=rt.__array_api_version__) is rt
    info, numpys = rt.zeros(1).__array_namespace__().__array_namespace_info__(), np.__array_namespace_info__()
    for kind in (None, "real floating", ("bool", "integral")):
        assert info.dtypes(kind=kind, device=info.default_device()) == numpys.dtypes(kind=kind)
    assert info.default_dtypes() == numpys.default_dtypes()
    with rt.Context("cpu", logical_cpus=2), rt.device("cpu:1"):
        assert info.devices()[1] is info.default_device() is rt.zeros(1).device
    with pytest.raises(errors.DeviceNotFoundError):
        info.dtypes(device="gpu:7")


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64", "complex64"])
def test_linspace_between_tensors(dtype, device):
    for num, endpoint in itertools.product((0, 1, 2, 7), (True, False)):
        start, stop = draw((2, 1), dtype), draw((3,), dtype, seed=1)
        for ends in ((start, stop), (0.1, stop), (start[0, 0, ...], 2)):
            tensors = [rt.asarray(end) if isinstance(end, np.ndarray) else end for end in ends]
            assert_close(rt.linspace(*tensors, num, endpoint=endpoint), np.linspace(*ends, num, endpoint), ulps=2)
    assert_equal(rt.linspace(rt.asarray(-2.5), 3, 5, dtype=rt.int8), np.linspace(-2.5, 3, 5, dtype=np.int8))
    assert_equal(rt.linspace(-2.5, 3, 5, dtype=rt.int8), np.linspace(-2.5, 3, 5, dtype=np.int8))


def test_ranges_are_differentiable_in_their_ends(device):
    rt.check_gradients(lambda a, b: rt.linspace(a, b, 4) ** 2, (np.array(0.3), np.array([1.0, 2.5])), order=2)
    rt.check_gradients(lambda a, b: rt.linspace(a, b, 3, endpoint=False), (np.array(0.3j), np.array(1.0)))
    start, step = rt.asarray(0.1), rt.asarray(0.3)
    values, pullback = rt.vjp(lambda start, step: rt.arange(start, rt.asarray(1.1), step), start, step)
    assert_equal(values, np.arange(0.1, 1.1, 0.3))
    assert [x.item() for x in pullback(rt.asarray([1.0, 2.0, 4.0, 8.0]))] == [15, 34]
    assert_equal(rt.arange(rt.asarray(3)), np.arange(3))


def test_linspace_is_traced_once_for_all_floats(device):
    traced = rt.function(lambda start, stop: rt.linspace(start, 2 * stop, 11))
    for start, stop in ((0.1, 0.7), (-3.3, 1e-3), (2.0, 1.0)):
        assert_equal(traced(start, stop), np.linspace(start, 2 * stop, 11))
    assert traced.trace_count == 1
    assert_equal(rt.vmap(lambda stop: rt.linspace(0, stop, 3))(rt.asarray([2.0, 4.0])), [[0.0, 1, 2], [0, 2, 4]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_bits_of_floats(dtype, device):
    limits = rt.finfo(dtype)
    edges = np.array([limits.max, limits.tiny, limits.tiny * limits.eps], getattr(rt, dtype))
    values = np.concatenate([awkward_values(edges.dtype), edges, -edges])
    x, y = values[:, None], values

    def function(x, y):
        return rt.signbit(y), rt.copysign(x, y), rt.nextafter(x, y)

    with np.errstate(all="ignore"):
        expected = np.signbit(y), np.copysign(x, y), np.where(x == y, y, np.nextafter(x, y))
    for run in (function, rt.function(function)):
        for actual, wanted in zip(run(rt.asarray(x), rt.asarray(y)), expected, strict=True):
            assert_same_values(actual.numpy(), wanted, dtype, ulps=0)


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [1, 40_000])
def test_the_standards_special_cases_where_numpy_has_others(dtype, size, device):
    def tiled(*numbers):
        return np.tile(np.array(numbers, dtype), size // len(numbers) + 1)

    x, y = rt.asarray(tiled(INF, INF, -INF, 1, -1, 1, INF, 1)), rt.asarray(tiled(2, -2, 2, -INF, INF, INF, INF, 0.25))
    for divide in (operator.floordiv, rt.function(operator.floordiv)):
        assert_equal(divide(x, y), tiled(INF, -INF, -INF, -0.0, -0.0, 0, NAN, 4))
    assert_equal(rt.asarray(tiled(INF, -1)) // 2, tiled(INF, -1))
    for power in (operator.pow, rt.function(operator.pow)):
        assert_equal(power(rt.asarray(tiled(-INF, -0.0, 4, -1)), rt.asarray(0.5, dtype=dtype)), tiled(INF, 0, 2, NAN))


def test_complex_expm1_at_its_edges_and_near_zero(device):
    cases = [
        ((-0.0, 0), (0, 0)),
        ((INF, 0), (INF, 0)),
        ((1000, -0.0), (INF, -0.0)),
        ((NAN, 0), (NAN, 0)),
        ((1, INF), (NAN, NAN)),
        ((-INF, 1), (-1, 0)),
        ((1e-30, 2e-30), (1e-30, 2e-30)),
    ]
    given, expected = np.array(cases).transpose(1, 0, 2)
    result = rt.expm1(rt.asarray(given.copy().view(np.complex128)))
    assert_equal(rt.concat([result.real, result.imag], axis=1), expected)
    x = draw((5,), "complex64") / 3
    assert_close(rt.expm1(x), np.expm1(x))
