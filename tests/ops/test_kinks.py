"""Second derivatives at the zero of a length, where the chain rule alone would lose a term."""

import functools

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._compiler import body
from tests.diagnosis.test_numerics_of_composites import OpByOp
from tests.support import assert_close

A, B = np.random.default_rng(0).standard_normal((2, 3, 3))
U, V = np.random.default_rng(1).standard_normal((2, 3))
CENTRING = np.eye(3) - 1 / 3
norm = rt.linalg.vector_norm


def forward(f, direction):
    return lambda x: rt.jvp(f, [x], [rt.asarray(direction)])[1]


def reverse(f, direction):
    return lambda x: rt.grad(f)(x) @ direction


# Each gives `U @ hessian @ V`.
WAYS = {
    "hessian": lambda f: lambda x: U @ rt.hessian(f)(x) @ V,
    "forward over reverse": lambda f: forward(reverse(f, U), V),
    "forward over forward": lambda f: forward(forward(f, U), V),
    "reverse over forward": lambda f: reverse(forward(f, U), V),
    "traced": lambda f: rt.function(reverse(reverse(f, U), V)),
    "of a traced function": lambda f: reverse(reverse(rt.function(f), U), V),
    "forward over a traced function": lambda f: forward(reverse(rt.function(f), U), V),
    "mapped": lambda f: lambda x: rt.vmap(reverse(reverse(f, U), V))(rt.stack([x, x + 1]))[0],
}


@pytest.fixture
def uncompiled(monkeypatch):
    """The graphs are what matters here, and each would be a new kernel to build."""
    monkeypatch.setattr(body, "Executable", OpByOp)


def assert_hessian(f, expected):
    for name, way in WAYS.items():
        assert way(f)(rt.zeros(3)).item() == pytest.approx(U @ expected @ V, rel=1e-12, abs=1e-100), name


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda w: np.linalg.norm(A @ w - U) ** 2 + 10 * np.linalg.norm(w) ** 2, 2 * A.T @ A + 20 * np.eye(3)),
        (lambda w: rt.exp(-0.5 * norm(w) * norm(w)) + rt.square(norm(A @ w) / 2), A.T @ A / 2 - np.eye(3)),
        (lambda w: (abs((A + 1j * B) @ w) ** 2).sum() + norm(w) ** 3, 2 * (A.T @ A + B.T @ B)),
        (lambda w: ((U * abs(w)) ** 2).sum() + rt.hypot(w[0], w[2]) ** 2, 2 * np.diag(U**2 + [1, 0, 1])),
        (lambda w: rt.std(w) ** 2 + tnp.nanstd(w, ddof=1) ** 2, CENTRING * 5 / 3),
        (lambda w: rt.linalg.matrix_norm(A * w) ** 2, 2 * np.diag((A**2).sum(0))),
    ],
)
def test_a_power_of_a_length_has_its_true_hessian_at_zero(f, expected, uncompiled):
    assert_hessian(f, expected)


@pytest.mark.parametrize("device", ["cpu", "gpu:0"])
def test_ridge_regression_from_zeros_in_fused_kernels(device, gpu):
    def loss(w):
        return norm(A @ w - U) ** 2 + 10 * norm(w) ** 2

    with rt.device(device):
        assert_close(rt.function(rt.hessian(loss))(rt.zeros(3)), 2 * A.T @ A + 20 * np.eye(3))


def test_an_even_power_is_smooth_to_every_order():
    f = lambda w: (2 * norm(w)) ** 4  # noqa: E731
    for mode in (reverse, forward, reverse, reverse):
        f = mode(f, U)
    assert f(rt.zeros(3)).item() == pytest.approx(16 * 24 * (U @ U) ** 2)


def test_a_zero_that_is_not_selected_or_does_not_move_adds_nothing(uncompiled):
    assert_hessian(lambda w: rt.where(abs(w) < 1, w * w / 2, abs(w) - 0.5).sum(), np.eye(3))
    assert_hessian(lambda w: rt.sum(w * w) + rt.cosh(norm(w - w)), 2 * np.eye(3))
    assert_hessian(lambda w: rt.sum((w / rt.maximum(norm(w), 0.5)) ** 2), 8 * np.eye(3))
    assert not rt.hessian(lambda w: abs(w).sum() + norm(w))(rt.zeros(3)).any()


@pytest.mark.parametrize("length", [norm, rt.std, lambda w: abs(w)[0], lambda w: rt.hypot(w[0], w[1])])
def test_another_smooth_function_of_a_length_is_not_taken_for_flat(length, uncompiled):
    for name in WAYS.keys() - {"reverse over forward"}:
        assert rt.isnan(WAYS[name](lambda w: rt.cosh(length(w)))(rt.zeros(3))), name


def test_the_first_derivative_at_zero_is_exactly_zero(uncompiled):
    assert forward(rt.function(norm), U)(rt.zeros(3)) == rt.function(forward(norm, U))(rt.zeros(3)) == 0


def test_a_length_that_is_squared_still_has_a_gradient_of_its_own():
    @rt.function
    def gradients(x):
        with rt.GradientTape() as tape:
            tape.watch(x)
            size = abs(x)
            loss = (size**2).sum()
        return tape.gradient(loss, [x, size])

    assert [g.tolist() for g in gradients(rt.asarray([-3.0, 0]))] == [[-6, 0], [6, 0]]


@pytest.mark.parametrize(("size", "dtype"), [(1e20, "float32"), (1e-30, "float32"), (1e200, "f8"), (1e-200, "f8")])
def test_the_slope_of_a_length_does_not_depend_on_its_scale(size, dtype):
    x = rt.asarray(U * size, dtype=dtype)
    cases = [
        (functools.partial(norm, ord=p), np.sign(U) * abs(U / np.linalg.norm(U, p)) ** (p - 1)) for p in (2, 3, -1)
    ]
    for f, direction in [*cases, (rt.std, CENTRING @ U / U.std() / 3)]:
        assert_close(rt.grad(f)(x), direction.astype(dtype))
        assert forward(f, V.astype(dtype))(x).item() == pytest.approx(direction @ V, rel=1e-5)
