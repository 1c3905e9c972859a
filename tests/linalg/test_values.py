"""The values, dtypes and signatures of `linalg` and its drop-in, against NumPy's."""

import inspect

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.numpy import linalg as ours
from tests.support import assert_close, assert_equal
from tests.support.matrices import KINDS, adjoint, normal, with_singular_values

DTYPES = ["int32", "float32", "float64", "complex64", "complex128"]
SQUARES = [(4, 4), (2, 1, 3, 3), (1, 1), (0, 0), (2, 0, 0), (0, 3, 3)]
RECTANGLES = [*SQUARES, (5, 2), (2, 2, 4), (3, 0), (2, 0, 3)]
MATRIX_ORDERS = ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]
VECTOR_ORDERS = [0, 1, 2, 3, 4, 0.5, 1.5, -1, -2.5, np.inf, -np.inf]


def sample(shape, dtype, seed=0):
    return (normal(shape, np.promote_types(dtype, float), seed) * 9).astype(dtype)


def assert_as_numpy(name, *args, ulps=64, **options):
    """The same results, or an error of the class that NumPy raises."""
    tensors = [rt.asarray(x) if isinstance(x, np.ndarray) else x for x in args]
    try:
        with np.errstate(all="ignore"):
            expected = getattr(np.linalg, name)(*args, **options)
    except (ValueError, TypeError) as error:
        with pytest.raises(type(error)) as caught:
            getattr(ours, name)(*tensors, **options)
        assert isinstance(caught.value, rt.errors.Error)
        return
    actual = getattr(ours, name)(*tensors, **options)
    assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
    for one, other in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        assert_close(one, other, ulps)


def as_seen_by_callers(parameter):
    return parameter.kind is parameter.POSITIONAL_ONLY or parameter.name, parameter.kind, parameter.default


def test_the_names_and_signatures_are_numpys():
    assert sorted(ours.__all__) == sorted(np.linalg.__all__)
    for name in set(ours.__all__) - {"LinAlgError"}:
        found, expected = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, np.linalg))
        assert list(map(as_seen_by_callers, found)) == list(map(as_seen_by_callers, expected)), name


@pytest.mark.parametrize("dtype", [*DTYPES, "float16"])
@pytest.mark.parametrize("shape", [*SQUARES, (2, 3), (3,)])
def test_functions_of_square_matrices(shape, dtype):
    a = sample(shape, dtype)
    for name in ("det", "slogdet", "inv", "eig", "eigvals", "eigh", "eigvalsh", "cholesky"):
        assert_as_numpy(name, a)
    for power in (-3, 0, 1, 2, 5, 1.0) if dtype != "float16" else (0, 1, 2):
        assert_as_numpy("matrix_power", a, power, ulps=512)
    for order in [None, *MATRIX_ORDERS] if a.size or dtype != "float16" else ():
        assert_as_numpy("cond", a, order)


@pytest.mark.parametrize("dtype", KINDS)
def test_one_triangle_is_read(dtype):
    a = sample((2, 3, 3), dtype) + 60 * np.eye(3)
    for upper in (False, True):
        assert_as_numpy("cholesky", a, upper=upper)
    for triangle in ("L", "u", "X"):
        assert_as_numpy("eigvalsh", a, triangle)
    (values, vectors), expected = ours.eigh(a, "U"), np.linalg.eigh(a, "U")
    assert_close(values, expected.eigenvalues)
    assert_close(abs(adjoint(vectors) @ expected.eigenvectors), np.stack([np.eye(3)] * 2), ulps=256)
    assert_as_numpy("svd", a, compute_uv=False, hermitian=True)
    assert_as_numpy("pinv", a, hermitian=True)
    assert_as_numpy("matrix_rank", np.triu(np.ones((3, 3))), hermitian=True, tol=0.6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", RECTANGLES)
def test_functions_of_any_matrix(shape, dtype):
    a = sample(shape, dtype)
    for name in ("svd", "svdvals", "matrix_rank", "trace", "matrix_transpose", "norm", "vector_norm"):
        assert_as_numpy(name, a)
    assert_as_numpy("svd", a, False)
    assert_as_numpy("pinv", a if a.size else a + 0.0)
    for mode in ("reduced", "complete", "r", "none"):
        assert_as_numpy("qr", a, mode)
    for order in [*MATRIX_ORDERS, 3]:
        assert_as_numpy("matrix_norm", a, ord=order, keepdims=order == 2)
    for offset in (-9, -1, 0, 1, 2):
        assert_as_numpy("diagonal", a, offset=offset)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "complex128"])
def test_norms_over_any_axes(dtype):
    x = sample((2, 3, 4), dtype) / 9 if dtype != "bool" else normal((2, 3, 4)) > 0
    x[0, 1], x[1, 2, 3] = 0, 0
    for order in [*VECTOR_ORDERS, "fro"]:
        for axis, keepdims in [(None, False), (-1, True), ((2, 0), False)]:
            assert_as_numpy("vector_norm", x, axis=axis, keepdims=keepdims, ord=order)
        assert_as_numpy("norm", x[0, 0], order)
        assert_as_numpy("norm", x[0, 0, :0], order)
    for order in [None, *MATRIX_ORDERS] if dtype != "float16" else ("fro", 1):
        for axis in [(0, 1), (-1, 0), (1, 1), None, (0, 1, 2)]:
            assert_as_numpy("norm", x, order, axis, axis == (0, 1))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_numbers_that_are_not_finite(bad):
    a = 3 * np.eye(3) + 1
    a[0, 0] = bad
    for name in ("det", "slogdet", "inv", "cholesky", "qr", "eig", "eigvals", "eigvalsh", "norm"):
        assert_as_numpy(name, a)
    for order in VECTOR_ORDERS:
        assert_as_numpy("norm", a[0], order)
    # From an infinity, NumPy's own may never return.
    for function in (ours.svd, ours.svdvals, ours.pinv):
        with pytest.raises(ours.LinAlgError, match="did not converge"):
            function(a)


@pytest.mark.parametrize(("left", "right"), [("float32", "float32"), ("float32", "int8"), ("float64", "complex64")])
@pytest.mark.parametrize("size", [0, 3, 70])
def test_systems_broadcast(size, left, right):
    for batch, shape in [
        ((), (size,)),
        ((2,), (size,)),
        ((), (2, 3, size, 2)),
        ((2, 1), (3, size, 1)),
        ((1, 2), (3, 1, size, 2)),
        ((1,), (0, size, 1)),
        ((2,), (size, 0)),
        ((2,), (3, size, 1)),
        ((), (size + 1,)),
        ((), ()),
    ]:
        assert_as_numpy("solve", sample((*batch, size, size), left), sample(shape, right, 1), ulps=256)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3), (3, 3), (2, 4), (0, 2), (3, 0)])
def test_least_squares(shape, dtype):
    a = sample(shape, dtype)
    for columns in [(), (2,), (0,), (1, 1)]:
        for rcond in (None, -1, 0.6):
            if columns != (0,) or a.size:
                assert_as_numpy("lstsq", a, sample((shape[0], *columns), dtype, 2), rcond, ulps=256)


def test_least_squares_leaves_as_small_a_residual_as_numpys():
    points = np.linspace(0, 1, 60)
    a, b = np.vander(points, 16), np.exp(points)
    assert np.linalg.norm(a @ (np.linalg.pinv(a) @ b) - b) > 1e-8
    assert np.linalg.norm(a @ ours.lstsq(a, b)[0].numpy() - b) < 1e-13


def test_tolerances_broadcast():
    a = np.stack([with_singular_values((4, 3), [4, 2, 1]), with_singular_values((4, 3), [4, 1, 0])])
    for limit in (None, 0.3, np.array([0.1, 0.6])):
        assert_as_numpy("pinv", a, rtol=limit)
        assert_as_numpy("pinv", a.mT, limit)
        assert_as_numpy("matrix_rank", a, rtol=limit)
        assert_as_numpy("matrix_rank", a, limit)
    assert_as_numpy("pinv", a, 0.1, rtol=0.1)
    assert_as_numpy("matrix_rank", a, 0.1, rtol=0.1)
    assert_as_numpy("matrix_rank", np.array([0, 2]))
    assert_close(rt.linalg.pinv(a[0], rtol=[0.1, 0.6]), np.stack([np.linalg.pinv(a[0], x) for x in (0.1, 0.6)]))


def test_the_condition_of_a_singular_matrix_is_infinite():
    a = np.stack([np.zeros((2, 2)), np.diag([1.0, 0]), np.diag([2.0, 1])])
    for order in (None, -2, 1, "fro", np.inf):
        assert_as_numpy("cond", a, order)
    assert_equal(ours.cond(a, "nuc"), [np.inf, np.inf, 4.5])


def test_products_and_tensor_equations():
    x, y = sample((2, 3, 1), "int32"), sample((3, 4), "float32", 1)
    assert_as_numpy("cross", x, y, axis=-2)
    assert_as_numpy("cross", x, y)
    assert_as_numpy("outer", y[0], x[0, :, 0])
    assert_as_numpy("outer", x, y)
    a, b = normal((2, 6, 3)), normal((6,), seed=1)
    assert_as_numpy("tensorsolve", a, b, (0, 2))
    assert_as_numpy("tensorsolve", a, b)
    for ind in (0, 1, 2):
        assert_as_numpy("tensorinv", a.reshape(6, 2, 3), ind)
    for shapes in [
        [(3,), (3, 4), (4,)],
        [(2, 9), (9, 1), (1, 7), (7, 3)],
        [(2,), (2,)],
        [(2, 2)],
        [(2, 2), (2,), (2,)],
    ]:
        assert_as_numpy("multi_dot", [normal(shape) for shape in shapes])


def test_multi_dot_takes_the_cheap_order_and_fills_out():
    column, out = rt.ones((1_000_000, 1)), rt.zeros((1_000_000, 1))
    # From the left, the first product would need eight terabytes.
    assert ours.multi_dot([column, column.T, column], out=out) is out
    assert_equal(out, np.full(out.shape, 1e6))


def test_what_depends_on_the_numbers_under_function():
    a = rt.asarray([[2.0, 1], [0, 1], [1, 1]])
    if (expected := np.linalg.eigvals(a[:2].numpy())).dtype.kind == "c":
        assert_close(rt.function(ours.eigvals)(a[:2]), expected)
    else:
        with pytest.raises(rt.errors.TracingError, match="always complex"):
            rt.function(ours.eigvals, strict=True)(a[:2])
    for traced, eager in zip(rt.function(ours.lstsq)(a, a[:, 0] ** 2), ours.lstsq(a, a[:, 0] ** 2), strict=True):
        assert_close(traced, eager)
    assert_close(rt.function(ours.norm)(a[0], 3.0), ours.norm(a[0], 3.0))
    assert_close(rt.function(ours.pinv)(a, 0.5), ours.pinv(a, 0.5))
