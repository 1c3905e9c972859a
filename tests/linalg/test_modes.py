"""How `linalg` fails, places its work and keeps its results apart."""

import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import linalg
from tensorrt_lite.numpy import linalg as drop_in
from tests.support import assert_close, assert_equal
from tests.support.matrices import normal, with_singular_values

pytestmark = pytest.mark.usefixtures("mode")

# Large enough for its factors to be kept on any device.
LARGE = 257
SINGULAR = np.stack([np.eye(2), np.ones((2, 2))])
FAILURES = [
    (linalg.inv, SINGULAR, "Singular"),
    (lambda a: linalg.solve(a, a), SINGULAR, "Singular"),
    (lambda a: linalg.solve(a, a[0]), np.ones((LARGE, LARGE)), "Singular"),
    (lambda a: linalg.matrix_power(a, -2), SINGULAR[1], "Singular"),
    (linalg.cholesky, SINGULAR, "not positive definite"),
    (linalg.svdvals, np.full((2, 2), np.nan), "did not converge"),
    (linalg.eig, np.full((2, 2), np.inf), "did not converge"),
]
FUNCTIONS = [
    *[getattr(linalg, name) for name in ("cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "pinv", "qr")],
    *[getattr(linalg, name) for name in ("matrix_norm", "matrix_rank", "slogdet", "svd", "svdvals", "trace")],
    lambda a: linalg.matrix_power(a, 0),
    lambda a: linalg.matrix_power(a, 1),
    lambda a: linalg.solve(rt.stack([a] * 2), [1, 2]),
    lambda a: linalg.solve([[1, 2], [3, 4]], rt.stack([a] * 2)),
    lambda a: linalg.cross([1, 2, 3], rt.take(a, [0, 1, 1], axis=1)),
    lambda a: linalg.outer([1, 2], linalg.vector_norm(a, axis=0)),
    lambda a: linalg.pinv(a, rtol=0.5),
    lambda a: drop_in.lstsq(a, [1, 2]),
    lambda a: drop_in.cond(a, 1),
    drop_in.eig,
]


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


@pytest.mark.parametrize(("f", "a", "words"), FAILURES)
def test_a_failure_is_raised_at_the_call_and_from_traced_code_that_drops_the_result(f, a, words):
    with pytest.raises(rt.errors.LinAlgError, match=words):
        f(rt.asarray(a))
    with warnings.catch_warnings(), pytest.raises(np.linalg.LinAlgError, match=words):
        # CuPy warns as well, when it factorises a large singular matrix.
        warnings.simplefilter("ignore", RuntimeWarning)
        rt.synchronize(rt.function(lambda x: (f(x), x + 1)[1])(rt.asarray(a)))


def test_a_singular_member_spoils_no_other_gradient_and_raises_nothing():
    gradient = rt.grad(lambda a: rt.sum(linalg.slogdet(a).logabsdet))(SINGULAR)
    assert_equal(gradient[0], np.eye(2))
    assert not np.isfinite(gradient[1].numpy()).any()
    assert_close(rt.grad(lambda a: rt.sum(linalg.det(a)))(SINGULAR), [np.eye(2), [[1, -1], [-1, 1]]])


def test_every_kind_of_input_gives_new_tensors_on_its_device(mode):
    numbers = [[3.0, 1.0], [1.0, 2.0]]
    with mode.context(placement="explicit"):
        a = rt.asarray(numbers, device=rt.devices()[-1] if mode.on_gpu else "cpu:1")
        for f in FUNCTIONS:
            results = as_list(f(a))
            for others in (f(numbers), f(rt.Variable(a))):
                for result, other in zip(results, as_list(others), strict=True):
                    assert (result.device, other.device is None) == (a.device, False)
                    assert_close(abs(result), abs(other))
            before = [x.numpy() for x in results]
            for result, expected in zip(results, before, strict=True):
                assert_equal(result, expected)
                if result.ndim:
                    result[...] = 7
            assert_equal(a, numbers)


def test_a_diagonal_is_a_read_only_view():
    a = rt.reshape(rt.arange(6.0), (2, 3))
    above = linalg.diagonal(a, offset=1)
    a[1, 2] = -1
    assert_equal(above, [1.0, -1.0])
    assert_equal(rt.function(lambda x: linalg.diagonal(x[::-1].T, offset=-1) * 2)(a), [8.0, 4.0])
    with pytest.raises(ValueError, match="read-only"):
        above[0] = 0


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_large_system_and_its_gradient(dtype):
    a, b, g = normal((LARGE, LARGE), dtype) + 60 * np.eye(LARGE), normal((LARGE,), dtype, 1), normal((LARGE,), dtype, 2)
    x, pullback = rt.vjp(linalg.solve, a, b)
    by_b = np.linalg.solve(a.conj().T, g)
    assert_close(x, np.linalg.solve(a, b))
    for actual, expected in zip(pullback(g), (-np.outer(by_b, x.numpy().conj()), by_b), strict=True):
        assert_close(actual, expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("size", "library", "name"), [(3, "numpy.linalg", "solve"), (70, "scipy.linalg", "get_lapack_funcs")]
)
def test_a_shared_matrix_is_factorised_once(size, library, name, monkeypatch):
    module, calls = pytest.importorskip(library), []
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    a, b = rt.asarray(normal((size, size))), rt.asarray(normal((5, size)))
    x, pullback = rt.vjp(rt.vmap(linalg.solve, (None, 0)), a, b)
    assert_close(x @ a.T, b, ulps=4096)
    assert len(calls) == 1
    rt.synchronize(*pullback(b))
    assert len(calls) == (2 if size == 3 else 1)


def test_degenerate_gradients_are_those_of_the_cpu():
    def loss(a):
        return rt.sum(abs(linalg.pinv(a, rtol=0.1)[0])) + rt.real(linalg.det(a)) + rt.sum(linalg.eigvalsh(a) ** 2)

    a = with_singular_values((3, 3), [2, 2, 0], "complex128")
    with rt.Context("cpu"):
        expected = rt.grad(loss)(a)
    assert_close(rt.grad(loss)(a), expected, ulps=64)


def test_vmap_gives_each_large_triangular_system_its_pivots():
    a = np.random.default_rng(0).normal(size=(2, 70, 70))
    a = a @ a.mT + 70 * np.eye(70)
    gradient = rt.grad(lambda x: rt.linalg.cholesky(x).sum())
    assert_close(rt.vmap(gradient)(a), np.stack([gradient(x).numpy() for x in a]))
