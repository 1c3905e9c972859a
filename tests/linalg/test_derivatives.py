"""Derivatives of `linalg` against closed forms, finite differences and PyTorch, above all at degenerate matrices."""

import itertools
import math

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import linalg
from tensorrt_lite.numpy import linalg as drop_in
from tests.support import assert_close, assert_equal
from tests.support.matrices import KINDS, adjoint, hermitian, normal, with_singular_values

each_kind = pytest.mark.parametrize("dtype", KINDS)


def along(f, direction):
    return lambda x: rt.jvp(f, [x], [rt.asarray(direction)])[1]


def pulled_along(f, direction):
    return lambda x: rt.real(rt.sum(rt.grad(f)(x) * np.conj(direction)))


def weighted(f):
    def loss(x):
        y = f(x)
        return rt.real(rt.sum(y * normal(y.shape, y.dtype, 3)))

    return loss


def difference(f, a, directions, step):
    if not directions:
        return f(a).item()
    above, below = (difference(f, a + sign * step * directions[0], directions[1:], step) for sign in (1, -1))
    return (above - below) / (2 * step)


def assert_smooth(f, a, order=2):
    """Every mixture of the two modes agrees with extrapolated differences of the values, along random directions."""
    a, loss, directions = rt.asarray(a), weighted(f), []
    derivatives = [loss]
    for level in range(order):
        directions.append(normal(a.shape, a.dtype, 10 + level) / a.size**0.5)
        fine, coarse = (difference(loss, a, directions, step * 3**level) for step in (5e-4, 1e-3))
        derivatives = [mode(g, directions[-1]) for g in derivatives for mode in (along, pulled_along)]
        expected = [(4 * fine - coarse) / 3] * len(derivatives)
        assert [g(a).item() for g in derivatives] == pytest.approx(expected, rel=1e-6, abs=1e-7)


def is_nan(x):
    return np.isnan(x.numpy()).any()


def projector(vectors):
    return vectors @ adjoint(vectors)


def leibniz(a):
    total = 0
    for order in itertools.permutations(range(len(a))):
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(order, 2))
        total = total + sign * math.prod(a[row, column] for row, column in enumerate(order))
    return total


@each_kind
@pytest.mark.parametrize("rank", range(5))
@pytest.mark.parametrize("is_exact", [True, False])
def test_the_determinant_has_the_derivatives_of_its_polynomial_at_every_rank(rank, is_exact, dtype):
    values = [3, 2, 2, 0.5][:rank] + [0] * (4 - rank)
    a = np.diag(values).astype(dtype)[::-1] if is_exact else with_singular_values((4, 4), values, dtype)
    directions = [normal((4, 4), dtype, seed) for seed in range(5)]
    forward = reverse = lambda x: rt.real(linalg.det(x))
    for order, direction in enumerate(directions, 1):
        # Each term of the derivative replaces one row by each direction's.
        expected = 0
        for rows in itertools.permutations(range(4), order):
            replaced = a.copy()
            replaced[list(rows)] = [directions[i][row] for i, row in enumerate(rows)]
            expected += leibniz(replaced).real
        forward, reverse = along(forward, direction), pulled_along(reverse, direction)
        assert [f(rt.asarray(a)).item() for f in (forward, reverse)] == pytest.approx([expected] * 2, abs=1e-11)


def test_cofactors_keep_their_digits_where_the_determinant_loses_them():
    gradient = rt.grad(linalg.det)
    for values in ([1e-200, 1e-200], [1e200, 1e200], [1, 1e-30, 1e-60], [1e-20, 1e20, 0]):
        others = [math.prod(values[:i] + values[i + 1 :]) for i in range(len(values))]
        np.testing.assert_allclose(gradient(np.diag(values)).numpy(), np.diag(others), rtol=1e-12)
    assert_close(rt.hessian(linalg.det)(np.diag([1, 1e-20])), rt.hessian(leibniz)(np.eye(2)))
    assert is_nan(rt.hessian(linalg.det)(np.full((3, 3), np.nan)))


@each_kind
@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: linalg.cholesky(x + 9 * np.eye(3), upper=True), (2, 3, 3)),
        (lambda x: linalg.cholesky(x / 9 + 9 * np.eye(66)), (66, 66)),
        (lambda x: linalg.solve(x[0] + 30 * np.eye(66), x[:, :, :2]), (2, 66, 66)),
        (lambda x: linalg.qr(x).R, (90, 66)),
        *[(lambda x: linalg.qr(x, mode="complete").Q, shape) for shape in [(2, 5, 3), (3, 3), (2, 4)]],
        *[(lambda x: linalg.qr(x, mode="complete").R, shape) for shape in [(5, 3), (2, 4)]],
        # LAPACK's choice of a sign jumps about. Its phase does not.
        (lambda x: linalg.eig(x).eigenvectors ** 2, (2, 4, 4)),
        (linalg.eigvals, (4, 4)),
        (lambda x: abs(drop_in.eigh(x, "U").eigenvectors) ** 2, (2, 4, 4)),
        (lambda x: ((r := linalg.eigh(x))[1] * r[0]) @ adjoint(r[1]), (3, 3)),
        (lambda x: ((r := linalg.svd(x, full_matrices=False))[0] * r[1]) @ r[2], (2, 4)),
        *[(lambda x: (r := linalg.svd(x, full_matrices=False)).U @ r.Vh, shape) for shape in [(2, 5, 3), (3, 4)]],
        (lambda x: projector(linalg.svd(x).U[:, 2:]), (5, 2)),
        (lambda x: linalg.pinv(x, rtol=0.5), (3, 5)),
        (lambda x: drop_in.lstsq(x[:, :3], x[:, 3:])[1], (6, 5)),
        (lambda x: drop_in.cond(x) + drop_in.cond(x, 1), (3, 3)),
        (lambda x: linalg.cross(x, linalg.diagonal(x) ** 2), (3, 3)),
    ],
)
def test_ordinary_matrices(f, shape, dtype):
    assert_smooth(f, normal(shape, dtype))


@each_kind
@pytest.mark.parametrize(
    ("f", "shape", "values"),
    [
        *[(lambda x: linalg.pinv(x, rtol=0.1), shape, [2, 2, 0]) for shape in [(4, 3), (3, 5), (3, 3)]],
        (lambda x: linalg.pinv(x, rtol=0.4), (5, 4), [2, 2, 0.5, 0.5]),
        (linalg.pinv, (4, 3), [1, 1, 1]),
        (lambda x: drop_in.lstsq(x, x[:, 0] ** 2, 0.1)[0], (4, 3), [2, 2, 0]),
        (lambda x: drop_in.lstsq(x, x[:, 0] ** 2, 0.1)[0], (3, 4), [2, 2, 0]),
        (lambda x: linalg.matrix_power(x, 5), (3, 3), [1, 0, 0]),
        (lambda x: projector(linalg.svd(x).U[:, :2]), (4, 3), [2, 2, 1]),
        *[(lambda x: (r := linalg.svd(x, full_matrices=False)).U @ r.Vh, s, [1, 1, 1]) for s in [(3, 3), (3, 4)]],
    ],
)
def test_repeated_and_dropped_singular_values(f, shape, values, dtype):
    assert_smooth(f, with_singular_values(shape, values, dtype))


@each_kind
@pytest.mark.parametrize("shape", [(5, 4), (4, 4), (4, 6)])
def test_first_derivatives_of_a_matrix_of_low_rank(shape, dtype):
    def truncated(x):
        u, s, vh = linalg.svd(x, full_matrices=False)
        return u[:, :2] * s[:2] @ vh[:2]

    a = with_singular_values(shape, [3, 1, 0, 0], dtype)
    assert_smooth(truncated, a, order=1)
    assert_smooth(lambda x: projector(linalg.svd(x).U[:, 2:]), a, order=1)
    assert_smooth(lambda x: projector(adjoint(linalg.svd(x).Vh[2:])), a, order=1)
    assert is_nan(along(rt.grad(weighted(truncated)), a + 1)(rt.asarray(a)))


@each_kind
def test_a_repeated_eigenspace_is_smooth_to_third_order(dtype):
    a = hermitian([1, 1, 1, 3, 4, 4], dtype)
    assert_smooth(lambda x: projector(linalg.eigh(x).eigenvectors[:, :3]), a, order=3)


def test_a_repeated_eigenspace_of_a_general_matrix():
    def spectral_projector(x):
        values, vectors = linalg.eig(x)
        return rt.where(abs(values - 1) < 0.5, vectors, 0) @ linalg.inv(vectors)

    basis = normal((3, 3)) + 3 * np.eye(3)
    assert_smooth(spectral_projector, basis * [1, 1, 3] @ np.linalg.inv(basis))


@each_kind
@pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "traced"])
@pytest.mark.parametrize("values", [[1, 1, 1], [0, 0, 2]])
def test_symmetric_functions_of_repeated_values(values, wrap, dtype):
    a, direction = rt.asarray(hermitian(values, dtype)), normal((3, 3), dtype)
    for values_of in (linalg.eigvalsh, linalg.svdvals, linalg.eigvals):
        f = wrap(lambda x, values_of=values_of: rt.real(rt.sum(rt.cosh(values_of(x)))))
        assert_smooth(f, a, order=1)
        for inner, outer in itertools.product((along, pulled_along), repeat=2):
            assert is_nan(outer(inner(f, direction), direction)(a))
    expected = rt.grad(lambda x: rt.sum(linalg.eigvalsh(x) ** 2))(a)
    assert_close(rt.grad(lambda x: rt.sum(wrap(linalg.eigh)(x)[0] ** 2))(a), expected)
    assert_close(rt.grad(lambda x: rt.sum((r := linalg.eigh(x))[0] ** 2 + 0 * abs(r[1][0])))(a), expected)


def of_matrix(function):
    def f(x):
        values, vectors = linalg.eigh(x)
        return vectors * function(values) @ adjoint(vectors)

    return f


def rebuilt(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return u * s @ vh


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (of_matrix(rt.sqrt), np.eye(3)),
        (of_matrix(rt.log), np.eye(3)),
        (lambda x: of_matrix(rt.exp)(x)[0, 1], np.eye(3)),
        (rebuilt, np.eye(3)),
        (rebuilt, np.zeros((2, 2))),
        (rebuilt, with_singular_values((4, 2), [1, 0])),
        (lambda x: projector(linalg.svd(x, full_matrices=False).U), with_singular_values((4, 2), [1, 0])),
        (linalg.eigvals, np.array([[1.0, 1], [0, 1]])),
        (lambda x: linalg.slogdet(x).logabsdet, np.ones((2, 2))),
        (lambda x: linalg.qr(x).Q, np.zeros((3, 2))),
    ],
)
def test_what_the_chain_rule_cannot_give_is_not_finite_in_any_mode(f, a):
    a = rt.asarray(a)
    for result in (rt.grad(weighted(f))(a), along(f, normal(a.shape))(a), rt.jacobian(f)(a)):
        assert not np.isfinite(result.numpy()).all()


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda x: linalg.eigh(x).eigenvectors[:, 0], hermitian([1, 1, 2])),
        (lambda x: linalg.eigh(x).eigenvectors, np.diag([1, 2, 3 + 0j])),
        (lambda x: linalg.eig(x).eigenvectors[:, 0], np.eye(2)),
        (lambda x: linalg.svd(x).Vh[0], np.eye(2)),
        (lambda x: linalg.svd(x).U, normal((4, 2))),
    ],
)
def test_what_depends_on_an_arbitrary_basis_has_no_derivative(f, a):
    direction = normal(a.shape, a.dtype)
    assert is_nan(rt.grad(weighted(f))(a)) and is_nan(along(f, direction)(rt.asarray(a)))
    assert is_nan(rt.jacobian(lambda step: rt.tile(f(a + step * direction), 2))(0.0))


def test_a_traced_function_has_no_tangent_for_an_arbitrary_vector():
    vectors = rt.function(lambda x: linalg.eigh(x).eigenvectors)
    tangent = along(vectors, np.ones((3, 3)))(rt.asarray(np.diag([1.0, 1, 2])))
    assert is_nan(tangent[:, 0]) and not is_nan(tangent[:, 2])


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: linalg.eigh(x).eigenvectors, (2, 4, 4)),
        (lambda x: drop_in.eigh(x, "U").eigenvectors, (2, 2)),
        *[(lambda x: linalg.svd(x, full_matrices=False).U, shape) for shape in [(3, 3), (9, 2), (3, 4), (2, 9)]],
        (lambda x: linalg.svd(x).Vh, (4, 3)),
    ],
)
def test_the_phase_of_a_complex_vector_has_the_derivatives_of_the_one_that_is_computed(f, shape):
    # The square hides LAPACK's choice of a sign, which jumps about.
    assert_smooth(lambda x: f(x) ** 2, normal(shape, "complex128"))


def through_svd(function):
    def f(x):
        u, s, vh = linalg.svd(x, full_matrices=False)
        return u * function(s) @ vh

    return f


def through_eig(x):
    values, vectors = linalg.eig(x)
    return rt.real(vectors * rt.log(values) @ linalg.inv(vectors))


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (of_matrix(rt.log), np.diag([1.0, 1, 2])),
        (of_matrix(rt.expm1), np.zeros((3, 3), "float32")),
        (through_svd(rt.log), np.eye(3)),
        (through_svd(rt.tanh), np.zeros((3, 3))),
        (through_eig, np.eye(3)),
    ],
)
def test_a_matrix_function_that_is_zero_at_a_repeated_value_does_not_lose_terms_unseen(f, a):
    for weights in (np.eye(3, k=-1), np.ones((3, 3))):
        assert is_nan(rt.grad(lambda x, weights=weights: rt.sum(f(x) * weights))(a))


def test_repeated_values_of_a_diagonal_matrix_do_no_harm_unless_they_are_used():
    def leading(x):
        values, vectors = linalg.eigh(x)
        return vectors[:, 2:] * rt.log(values[2:]) @ vectors[:, 2:].mT

    assert_smooth(leading, np.diag([0.0, 0, 1, 3]), order=1)
    whole = rt.function(of_matrix(rt.log))
    assert is_nan(rt.grad(lambda x: whole(x)[0, 1])(np.eye(2)))


def test_the_hessian_at_a_minimum_is_not_a_plausible_part_of_itself():
    def loss(x):
        return rt.sum((linalg.eigvalsh(x) - 1) ** 2)

    assert is_nan(rt.hessian(loss)(np.eye(2)))
    assert is_nan(rt.grad(along(loss, np.ones((2, 2))))(np.eye(2)))


def test_real_square_matrices_that_lack_one_rank():
    a = with_singular_values((3, 3), [2, 1, 0])
    assert_smooth(rebuilt, a)
    assert_smooth(lambda x: linalg.qr(x).R, np.array([[3.0, 0], [4, 0]]))
    assert_smooth(lambda x: projector(linalg.qr(x, mode="complete").Q[:, 2:]), np.eye(4, 2))


@each_kind
@pytest.mark.parametrize("size", [5, 40])
def test_ties_are_found_however_rounding_splits_them(size, dtype):
    stack = np.stack([hermitian([1] * size, dtype, seed) for seed in range(1000 // size)])
    gradient = rt.grad(weighted(lambda x: projector(linalg.eigh(x).eigenvectors)))(stack)
    assert_equal(abs(gradient), np.zeros(stack.shape))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_single_precision_finds_the_same_ties(dtype):
    a = hermitian([1] * 10 + list(range(2, 22)), np.promote_types(dtype, float))
    gradient = rt.grad(lambda x: rt.sum(abs(projector(linalg.eigh(x).eigenvectors[:, :10])[0])))
    assert_close(gradient(a.astype(dtype)), gradient(a).astype(dtype), ulps=1024)


@each_kind
def test_gradients_and_subgradients_are_pytorchs(dtype):
    import torch

    a, sparse = normal((2, 3, 3), dtype), np.array([[0, 0, 0], [2, 0, -2], [0, 1, 3]], dtype)
    calls = [(name, a, {}) for name in ("det", "inv", "pinv", "svdvals")]
    calls += [("vector_norm", sparse, {"ord": order}) for order in (1, 2, 3, 0.5, np.inf, -np.inf)]
    calls += [("vector_norm", 0 * sparse, {"ord": order}) for order in (1, 2, 4, 1.5, 0.5, np.inf)]
    calls += [
        ("matrix_norm", x, {"ord": order}) for order in ("fro", "nuc", 2, -1) for x in (a, np.eye(3, dtype=dtype))
    ]
    for name, x, options in calls:
        leaf = torch.tensor(x, requires_grad=True)
        expected = getattr(torch.linalg, name)(leaf, **options)
        upstream = normal(expected.shape, expected.detach().numpy().dtype)
        expected.backward(torch.tensor(upstream))
        pullback = rt.vjp(lambda y, name=name, options=options: getattr(linalg, name)(y, **options), x)[1]
        assert_close(pullback(upstream)[0], leaf.grad.resolve_conj().numpy(), ulps=256)
    # PyTorch spreads over both triangles what belongs to the one that is read.
    for name in ("cholesky", "eigvalsh"):
        leaf = torch.tensor(hermitian([1, 2, 4], dtype), requires_grad=True)
        getattr(torch.linalg, name)(leaf).abs().pow(3).sum().backward()
        gradient = rt.grad(lambda x, name=name: rt.sum(abs(getattr(linalg, name)(x)) ** 3))(leaf.detach().numpy())
        assert_close((gradient + adjoint(gradient)) / 2, leaf.grad.numpy(), ulps=256)


def test_even_norms_are_smooth_at_a_zero_element():
    f = lambda x: linalg.vector_norm(x, ord=4)  # noqa: E731
    for _ in range(4):
        f = along(f, np.array([0.0, 1]))
    assert_equal(f(rt.asarray([1.0, 0])), 6.0)
