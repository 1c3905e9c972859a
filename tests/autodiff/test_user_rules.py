"""The other mode, and higher orders, of rules that iterate, are not linear or compute in NumPy."""

import functools
import itertools
import math

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._autodiff.linearity import Linearity
from tensorrt_lite._core.scope import Override, peek_scope
from tests.support import examples

SIZE = 5
BASE = 2.5 * np.eye(SIZE) - np.eye(SIZE, k=1) - np.eye(SIZE, k=-1)
LOAD, WEIGHTS, WAY = np.random.default_rng(0).normal(size=(3, SIZE))
K = np.array([0.3, 0.8])
# Each parameter stiffens its own part of the chain.
PARTS = np.stack([np.diag([1.0, 1, 0, 0, 0]), np.diag([0.0, 0, 1, 1, 1])])


def conjugate_gradients(a, b):
    def step(state):
        x, r, p = state
        size = (r @ r) / (p @ a @ p)
        new = r - size * (a @ p)
        return x + size * p, new, new + (new @ new) / (r @ r) * p

    return rt.while_loop(lambda state: state[1] @ state[1] > 1e-26, step, (rt.zeros_like(b), b, b))[0]


def jacobi(a, b):
    def step(state):
        return state[0] + state[1] / 4, b - a @ (state[0] + state[1] / 4)

    return rt.while_loop(lambda state: abs(state[1]).max() > 1e-13, step, (rt.zeros_like(b), b))[0]


def in_numpy(a, b):
    return rt.asarray(np.linalg.solve(a.numpy(), np.asarray(b)))


def implicit(solver):
    @rt.custom_gradient
    def solve(a, b):
        u = solver(a, b)

        def backward(g):
            adjoint = solver(a, g)
            return -rt.linalg.outer(adjoint, u), adjoint

        return u, backward

    return solve


@rt.custom_gradient
def by_itself(a, b):
    """Its rule calls it again, so every order has the rule, although the numbers come from NumPy."""
    u = in_numpy(a, b)

    def backward(g):
        adjoint = by_itself(a, g)
        return -rt.linalg.outer(adjoint, u), adjoint

    return u, backward


def solve_back(g, a, b, out):
    adjoint = conjugate_gradients(a, g)
    return -rt.linalg.outer(adjoint, out), adjoint


SOLVES = {
    "conjugate gradients": implicit(conjugate_gradients),
    "jacobi": implicit(jacobi),
    "op": rt.define_op("iterated_solve", cpu=np.linalg.solve, like=lambda a, b: b, vjp=solve_back),
    "by itself": by_itself,
    "numpy": implicit(in_numpy),
}
TRACEABLE = ["conjugate gradients", "op"]


def field(solve, k):
    return solve(BASE + rt.tensordot(k, PARTS, axes=1), rt.asarray(LOAD))


def exact_jacobian(k):
    a = BASE + np.tensordot(k, PARTS, 1)
    return -np.linalg.solve(a, (PARTS @ np.linalg.solve(a, LOAD)).T)


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", SOLVES)
def test_jacobian_and_jvp_go_through_any_linear_rule(name):
    f = functools.partial(field, SOLVES[name])
    close(rt.jacobian(f)(K), exact_jacobian(K))
    close(rt.jvp(f, (K,), (WAY[:2],))[1], exact_jacobian(K) @ WAY[:2])
    close(rt.vmap(lambda way: rt.jvp(f, (K,), (way,))[1], out_axes=1)(np.eye(2)), exact_jacobian(K))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TRACEABLE)
def test_and_through_a_traced_or_mapped_one(name):
    f, k = functools.partial(field, SOLVES[name]), rt.asarray(K)
    close(rt.jacobian(rt.function(f))(k), exact_jacobian(K))
    close(rt.function(rt.jacobian(f))(k), exact_jacobian(K))
    close(rt.jvp(rt.function(f), (k,), (WAY[:2],))[1], exact_jacobian(K) @ WAY[:2])
    each = rt.vmap(lambda k: rt.jvp(f, (k,), (WAY[:2],))[1])(np.stack([K, 2 * K]))
    close(each, [exact_jacobian(K) @ WAY[:2], exact_jacobian(2 * K) @ WAY[:2]])


def test_an_iterative_rule_on_a_gpu(gpu):
    f = functools.partial(field, SOLVES["conjugate gradients"])
    close(rt.jvp(f, (K,), (WAY[:2],))[1], exact_jacobian(K) @ WAY[:2])
    close(rt.hessian(lambda k: f(k) @ WEIGHTS)(K), differences(lambda k: WEIGHTS @ exact_jacobian(k), K), 1e-7)


def differences(f, x):
    return np.stack([(f(x + step) - f(x - step)) / 2e-5 for step in 1e-5 * np.eye(len(x))], axis=-1)


SECOND = {
    "hessian": rt.hessian,
    "forward over reverse": lambda f: lambda k: rt.stack([rt.jvp(rt.grad(f), (k,), (t,))[1] for t in np.eye(2)]),
    "reverse over forward": lambda f: rt.jacobian(lambda k: rt.stack([rt.jvp(f, (k,), (t,))[1] for t in np.eye(2)])),
}


def misfit(solve, offset):
    """Least squares, and its gradient. With no offset the fit is perfect, and the adjoint solve is given zeros."""
    target = field(solve, rt.asarray(K)).numpy() + offset

    def gradient(k):
        return (np.linalg.solve(BASE + np.tensordot(k, PARTS, 1), LOAD) - target) @ exact_jacobian(k)

    return lambda k: ((field(solve, k) - target) ** 2).sum() / 2, gradient


@pytest.mark.sampled(5)
@pytest.mark.parametrize("offset", [0, WEIGHTS], ids=["fitted", "unfitted"])
@pytest.mark.parametrize(
    ("name", "how"),
    [*itertools.product(["conjugate gradients", "by itself"], SECOND), ("jacobi", "hessian"), ("op", "hessian")],
)
def test_second_derivatives_go_through_an_iterative_rule(name, how, offset):
    loss, gradient = misfit(SOLVES[name], offset)
    close(SECOND[how](loss)(rt.asarray(K)), differences(gradient, K), 1e-7)


@pytest.mark.sampled(0)
def test_a_traced_hessian_keeps_its_terms_at_a_perfect_fit():
    loss, gradient = misfit(SOLVES["conjugate gradients"], 0)
    close(rt.function(rt.hessian(loss))(rt.asarray(K)), differences(gradient, K), 1e-7)
    with pytest.raises(errors.TracingError, match="function outermost"):
        rt.hessian(rt.function(loss))(rt.asarray(K))


def test_iterations_that_end_before_their_derivative_is_right_are_refused():
    # One step solves a multiple of the identity, and tells nothing of other matrices.
    def loss(k):
        return SOLVES["conjugate gradients"](2 * np.eye(SIZE) + rt.tensordot(k, PARTS, axes=1), rt.asarray(LOAD)) @ WAY

    with pytest.raises(errors.GradientCutError, match="derivative of its iterations"):
        rt.hessian(loss)(np.zeros(2))


BUFFER, NOTES = np.zeros(()), {}


def through_an_array(x):
    numbers = x.numpy()
    return np.sin(numbers), lambda g: g * np.cos(numbers)


def through_a_float(x):
    slope = math.cos(x.item())
    return rt.sin(x), lambda g: g * slope


def through_a_tensor(x):
    slope = rt.asarray(np.cos(x.numpy()))
    return rt.sin(x), lambda g: g * slope


def through_a_buffer(x):
    np.cos(x.numpy(), out=BUFFER)
    return rt.sin(x), lambda g: g * BUFFER


def through_a_dict(x):
    NOTES["slope"] = math.cos(x.item())
    return rt.sin(x), lambda g: g * NOTES["slope"]


def in_the_rule(x):
    return rt.sin(x), lambda g: g * np.cos(x.numpy())


def with_the_gradient(x):
    return rt.sin(x), lambda g: (g * rt.cos(x)).numpy()


HIDING = [through_an_array, through_a_float, through_a_tensor, through_a_buffer, through_a_dict, in_the_rule]
HIDING += [with_the_gradient]
BY_NUMPY_RULE = rt.define_op("numpy_rule", cpu=np.sin, vjp=lambda g, x: g * np.cos(x.numpy()))


@pytest.mark.parametrize("how", SECOND)
@pytest.mark.parametrize("sine", [*map(rt.custom_gradient, HIDING), BY_NUMPY_RULE], ids=lambda f: f.__name__)
def test_numbers_that_left_are_no_constants_to_a_higher_order(sine, how):
    def f(k):
        return sine(k[0]) * k[1] + k[0] ** 2

    close(rt.grad(f)(K), [np.cos(K[0]) * K[1] + 2 * K[0], np.sin(K[0])])
    with pytest.raises(errors.GradientCutError, match="taken out of a tensor"):
        SECOND[how](f)(rt.asarray(K))
    close(rt.grad(lambda y: rt.grad(lambda x: sine(x) * y**2)(0.3))(2.0), 4 * np.cos(0.3))


def by_its_argument(x):
    return np.exp(x.numpy()), lambda g: g * rt.exp(x) * 1.0


def by_its_result(x):
    y = rt.asarray(np.exp(x.numpy()))
    return y, lambda g: g * y


def detached(x):
    y = rt.exp(rt.stop_gradient(x))
    return y, lambda g: g * y


def by_bisection(x):
    y = rt.zeros_like(x)
    for step in 2.0 ** np.arange(3, -40, -1):
        y = rt.where(rt.log(y + step) < x, y + step, y)
    return y, lambda g: g * y


@pytest.mark.parametrize("body", [detached, by_bisection])
def test_a_result_whose_own_ops_have_no_slope_gets_that_of_its_rule(body):
    f, expected = rt.custom_gradient(body), np.diag(np.exp(K) * WEIGHTS[:2])
    for second in (*SECOND.values(), lambda loss: rt.function(rt.hessian(loss))):
        close(second(lambda k: f(k) @ WEIGHTS[:2])(rt.asarray(K)), expected)
    close(rt.hessian(rt.function(lambda k: f(k) @ WEIGHTS[:2]))(rt.asarray(K)), expected)
    close(rt.grad(rt.grad(rt.grad(f)))(0.3), np.exp(0.3))


@pytest.mark.parametrize("how", SECOND)
@pytest.mark.parametrize("body", [by_its_argument, by_its_result])
def test_a_body_in_numpy_with_a_rule_on_tensors_has_every_order(body, how):
    f = rt.custom_gradient(body)
    close(SECOND[how](lambda k: f(k) @ WEIGHTS[:2])(rt.asarray(K)), np.diag(np.exp(K) * WEIGHTS[:2]))
    close(rt.grad(rt.grad(rt.grad(f)))(0.3), np.exp(0.3))


@pytest.mark.parametrize("how", SECOND)
def test_a_linear_function_in_numpy_has_every_order(how):
    matrix = np.stack([LOAD, WAY], axis=1)
    product = rt.custom_gradient(lambda x: (matrix @ x.numpy(), lambda g: matrix.T @ np.asarray(g)))
    close(SECOND[how](lambda k: (product(k) ** 2).sum())(rt.asarray(K)), 2 * matrix.T @ matrix)


def test_a_complex_rule_in_numpy_has_a_tangent():
    transform = rt.custom_gradient(lambda z: (np.fft.fft(z.numpy()), lambda g: np.fft.ifft(g.numpy()) * SIZE))
    close(rt.jvp(transform, (LOAD + 0j,), (WAY + 1j * WEIGHTS,))[1], np.fft.fft(WAY + 1j * WEIGHTS))


NOT_LINEAR = {
    "wide clip": lambda g: rt.clip(g, -1e4, 1e4),
    "traced clip": rt.function(lambda g: rt.clip(g, -0.5, 0.5)),
    "where": lambda g: rt.where(g > 0, g, 0),
    "sign": rt.sign,
    "offset": lambda g: g + 0.5,
    "norm": lambda g: g / rt.linalg.vector_norm(g),
    "branch": lambda g: rt.cond(abs(g).max() > 0.5, lambda: g / abs(g).max() / 2, lambda: g),
    "sort": rt.sort,
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_rule_that_is_not_linear_has_its_rows_as_jacobian_and_no_tangent(name):
    same = rt.custom_gradient(lambda x: (x * 1, lambda g: NOT_LINEAR[name](g)))
    matrix = np.stack([LOAD, WAY], axis=1)

    def f(k):
        return matrix @ same(k)

    rows = [NOT_LINEAR[name](rt.asarray(row)).numpy() for row in matrix]
    for each in f, rt.function(f):
        close(rt.jacobian(each)(rt.asarray(K)), rows)
        with pytest.raises((errors.GradientCutError, errors.ArgumentError), match="not linear"):
            rt.jvp(each, (K,), (WAY[:2],))[1].numpy()


@pytest.mark.parametrize("rule", [lambda g: np.clip(g, -4, 4), lambda g: np.maximum(g, 0), lambda g: np.minimum(g, 0)])
def test_a_scalar_rule_in_numpy_that_is_not_linear_has_no_tangent(rule):
    with pytest.raises(errors.GradientCutError, match="not linear"):
        rt.jvp(rt.custom_gradient(lambda x: (x * 1, lambda g: rule(g.numpy()))), (1.0,), (1.0,))


def test_a_higher_order_follows_the_ops_of_a_rule_that_clips():
    same = rt.custom_gradient(lambda x: (x * 1, lambda g: rt.clip(g, -1, 1)))
    close(rt.hessian(lambda k: 0.4 * (same(k) ** 2).sum())(2 * K), [[0.8, 0], [0, 0]])


def test_a_rule_that_is_linear_only_in_effect_is_called_a_few_times():
    calls = []
    tidy = rt.custom_gradient(lambda x: (3 * x, lambda g: calls.append(1) or rt.where(rt.isnan(g), 0, 3 * g)))
    line = np.linspace(0, 1, 1000)
    close(rt.jacobian(lambda k: tidy(k * line))(2.0), 3 * line)
    close(rt.jvp(tidy, (line,), (line,))[1], 3 * line)
    assert len(calls) < 50


def followed(function, tensors):
    """Whether the ops of `function` are seen to be linear in `tensors`, and its results."""
    seen = Linearity(peek_scope().interpreter, [x._value for x in tensors])
    with Override(interpreter=seen):
        results = function(*tensors)
    seen.close()
    return seen.finds_linear([y._value for y in results]), results


@pytest.mark.parametrize("case", [case for case in examples.CASES if case.op.has_gradient])
def test_an_op_is_taken_for_linear_only_if_it_is(case):
    inputs = list(map(rt.asarray, examples.sample(case)))
    places = [place for place, x in enumerate(inputs) if x.dtype.kind in "fc" and case.op.differentiates(place)]
    for chosen in [places, *[[place] for place in places]] if places else []:

        def f(*given, chosen=chosen):
            return examples.outputs(case, *(dict(enumerate(inputs)) | dict(zip(chosen, given, strict=True))).values())

        is_linear, results = followed(f, [inputs[place] for place in chosen])
        for scaled, y in zip(f(*[-2.3 * inputs[i] for i in chosen]), results, strict=True) if is_linear else []:
            close(scaled, -2.3 * y.numpy())
