"""`grad`, the values of gradients at awkward points, and the checker."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

import tensorrt_lite as rt
from tensorrt_lite.errors import GradientCheckError, GradientCutError
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

eager_and_traced = pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
Pair = collections.namedtuple("Pair", "first second")
INF, NAN = np.inf, np.nan


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    bias: object = None


def pullback(f):
    return rt.grad(lambda x, upstream: rt.real(f(x) * rt.conj(upstream)).sum())


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_a_gradient_is_nested_as_its_argument_is():
    def f(pytree, scale):
        return pytree["layer"].weight.sum() * pytree["pair"].first * scale

    pytree = {"layer": Layer(np.float32([1, 2])), "pair": Pair(2.0, [rt.ones(3)])}
    value, (found, by_scale) = rt.value_and_grad(f, (0, -1))(pytree, 5.0)
    assert (value.item(), by_scale.item(), found["pair"].first.item(), found["layer"].bias) == (30, 6, 15, None)
    assert_equal(found["layer"].weight, np.float32([10, 10]))
    assert_equal(found["pair"].second[0], np.zeros(3))


def test_aux_keywords_and_variables():
    v, other = rt.Variable(3.0), rt.Variable(2.0)
    gradient, aux = rt.grad(lambda w, *, k: (w * v * k * float(other), {"k": k}), has_aux=True)(v, k=5)
    assert (gradient.item(), aux) == (60, {"k": 5})


def test_one_tensor_as_two_arguments_has_two_gradients():
    x = rt.asarray(3.0)
    assert [g.item() for g in rt.grad(lambda a, b: a * b * b * x, (0, 1))(x, x)] == [27, 54]


def test_nested_derivatives_are_not_confused():
    assert rt.grad(lambda x: x * rt.grad(lambda y: x + y)(x))(1.0).item() == 1
    assert rt.grad(lambda x: rt.grad(lambda y: x * y * y)(x))(3.0).item() == 12


def test_writes_to_arguments_stay_inside():
    def f(x, other):
        x *= x
        other[0] = x[0]
        return other.sum()

    x, other = rt.asarray([3.0]), rt.zeros(1)
    assert (rt.grad(f)(x, other).tolist(), x.tolist(), other.tolist()) == ([6], [3], [0])


@pytest.mark.parametrize("number", [3.0, np.float64(3)], ids=repr)
def test_a_number_is_not_written_to_through_another_name(number):
    def f(x):
        total = x
        total += 1
        return total * x

    assert [part.item() for part in rt.value_and_grad(f)(number)] == [f(number), 7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.grad(rt.sin)(np.ones(2)), r"real scalar, got float64\[2\]"),
        (lambda: rt.grad(lambda x: x * 1j)(1.0), "real scalar, got complex128"),
        (lambda: rt.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: rt.grad(rt.sin, has_aux=True)(1.0), "pair"),
        (lambda: rt.grad(rt.sum)({"n": 1}), r"args\[0\]\['n'\] is int64"),
        (lambda: rt.grad(rt.sin, 1)(1.0), "argnums"),
        (lambda: rt.grad(rt.add, (0, -2))(1.0, 1.0), "distinct"),
    ],
)
def test_grad_explains_misuse(call, message):
    with pytest.raises(rt.errors.Error, match=message):
        call()


AWKWARD = {
    "abs": (lambda xp, x: xp.abs(x), [-1, 0, 1]),
    "sign": (lambda xp, x: xp.sign(x) + xp.floor(x) + xp.round(x), [0, 0.5, 1]),
    "maximum": (lambda xp, x: xp.maximum(x[:3], x[3:]), [1, 2, NAN, 1, 3, 1]),
    "minimum": (lambda xp, x: xp.minimum(x[:3], x[3:]), [1, 2, NAN, 1, 3, 1]),
    "max": (lambda xp, x: x.max(), [1, 3, 3]),
    "min": (lambda xp, x: x.min(), [-INF, 3, -INF]),
    "max-nan": (lambda xp, x: x.max(), [1, NAN, 3]),
    "clip": (lambda xp, x: xp.clip(x[2:], x[0], x[1]), [0, 1, -1, 0, 0.5, 1, 2]),
    "clip-crossed": (lambda xp, x: xp.clip(x[2:], x[0], x[1]), [1, 0, -1, 0.5, 2]),
    "relu": (lambda xp, x: (rt.nn if xp is rt else torch).relu(x), [-1, 0, 1, NAN]),
    "sqrt": (lambda xp, x: xp.sqrt(x), [0, 4]),
    "log": (lambda xp, x: xp.log(x), [0, -1]),
    "asin": (lambda xp, x: xp.asin(x), [1, 0]),
    "reciprocal": (lambda xp, x: 1 / x, [0, 2]),
    "pow": (lambda xp, x: x[:5] ** x[5:], [0, 0, 0, 0, 2, 0, 0.5, 1, 2, 0]),
    "pow-constant": (lambda xp, x: x**0 + x**1 + x**2 + x**3, [0, -2]),
    "prod": (lambda xp, x: x.reshape(3, 3).prod(1), [2, 0, 3, 0, 0, 3, 1, 2, 3]),
    "cumprod": (lambda xp, x: x.cumprod(0), [2, 0, 3, 0, 5]),
    "std": (lambda xp, x: x.std(), [2, 2, 2]),
    "atan2": (lambda xp, x: xp.atan2(x[:2], x[2:]), [0, 0, 0, 1]),
    "remainder": (lambda xp, x: x[:2] % x[2:], [5, -5, 2, 2]),
    "logaddexp": (lambda xp, x: xp.logaddexp(x[:3], x[3:]), [-INF, 1000, 0, 0, -1000, 0]),
    "where": (lambda xp, x: xp.where(x > 0, xp.log(x), 0), [0, 2]),
    "complex-abs": (lambda xp, x: xp.abs(x[:2] + 1j * x[2:]), [0, 3, 0, 4]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_subgradients_are_pytorchs(name):
    f, point = AWKWARD[name]
    theirs = torch.tensor(point, dtype=torch.float64, requires_grad=True)
    result = f(torch, theirs)
    upstream = np.asarray(noise(*result.shape))
    result.backward(torch.from_numpy(upstream))
    assert_close(pullback(lambda x: f(rt, x))(np.array(point, float), upstream), theirs.grad.numpy())


@pytest.mark.sampled(only={"default"})
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.var(0, ddof=1) * x.std(1, keepdims=True),
        lambda x: x.mean() * x.prod(0) + x.cumprod(1) + x.cumsum(0),
        lambda x: rt.cumulative_prod(x, axis=0, include_initial=True).prod(()),
        lambda x: rt.stack([x[0] @ x.T, x @ x[1], rt.roll(x, 2)[:, 0]], axis=1) ** 2,
        lambda x: rt.take_along_axis(x, [[1, 1], [2, 0]], axis=1) * rt.asarray([x[0, 0], 2.0]),
        lambda x: rt.full((2, 3), x[0]) * x[:0].sum(0) + x[:, :0].prod(1, keepdims=True) * x,
    ],
)
def test_compositions_to_second_order(f):
    x = noise(2, 3)
    x[1, 1] = 0
    rt.check_gradients(f, [x], order=2)
    rt.check_gradients(f, [x + 1j * x[::-1, ::-1]])


@eager_and_traced
def test_no_rule_divides_by_an_input(run):
    g, slope = noise(3), run(pullback(rt.cumulative_prod))
    assert_equal(slope(rt.asarray([3.0, 0, 5]), np.ones(3)), [1.0, 18, 0])
    assert_close(slope(rt.asarray([3.0, 0, 5]), g), [g[0], 3 * g[1] + 15 * g[2], 0])


@eager_and_traced
def test_no_nan_at_higher_order(run):
    def derivatives(x, upstream):
        functions = [lambda x: upstream * rt.exp(-(x**2))]
        for _ in range(4):
            functions.append(rt.grad(functions[-1]))
        return rt.stack([f(x) for f in functions[1:]])

    assert_close(run(derivatives)(rt.asarray(0.0), noise()), noise() * np.array([0.0, -2, 0, 12]))


@eager_and_traced
def test_a_stable_formula_has_no_false_kink(run):
    assert_equal(run(pullback(lambda x: rt.logaddexp(0, x)))(rt.zeros(3), noise(3)), 0.5 * noise(3))


@eager_and_traced
def test_a_repeated_gather_adds_up(run):
    g = noise(3)
    assert_close(run(pullback(lambda x: x[[1, 1, 0]] * [2, 5, 1]))(rt.ones(2), g), [g[2], 2 * g[0] + 5 * g[1]])


@eager_and_traced
def test_an_overwritten_value_gets_no_gradient(run):
    def f(new, upstream):
        x = rt.zeros(2)
        x[[0, 0]] = new
        return (x * upstream).sum()

    g = noise(2)
    value, gradient = run(rt.value_and_grad(f))(rt.asarray([3.0, 8]), g)
    assert (value.item(), gradient.tolist()) == (8 * g[0], [0, g[0]])


@eager_and_traced
def test_complex_gradients_are_conjugated(run):
    g = np.asarray(complex(*noise(2)))
    assert_close(run(pullback(rt.prod))(rt.asarray([1 + 2j, 3 - 1j]), g), g * np.array([3 + 1j, 1 - 2j]))


@eager_and_traced
def test_a_gradient_is_never_cut_unseen(run):
    with pytest.raises(GradientCutError, match=r"float\(\)"):
        run(rt.grad(lambda x: (x / float(x.max())).sum()))(rt.ones(2))


def with_rule(forward, rule):
    return rt.custom_gradient(lambda x: (forward(x), lambda g: rule(g, x)))


def all_but_one(g, x):
    slope = g * rt.cos(x)
    slope[7, 7] = 0
    return slope


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (with_rule(rt.sin, lambda g, x: g * rt.cos(x) * 1.001), noise(3)),
        (with_rule(rt.sin, lambda g, x: g * g * rt.cos(x)), noise(3)),
        (with_rule(rt.sin, lambda g, x: None), noise(3)),
        (with_rule(rt.sin, lambda g, x: g * NAN), noise(3)),
        (with_rule(rt.sin, lambda g, x: g * INF), noise(3)),
        (with_rule(rt.sin, lambda g, x: g * rt.cos(x)), noise(3) + 1j),
        (with_rule(rt.sin, all_but_one), noise(40, 40)),
        (with_rule(rt.flip, lambda g, x: g), noise(3)),
        (lambda x: x * rt.stop_gradient(x), noise(3).astype(np.float32)),
    ],
    ids=["scale", "squared", "absent", "nan", "inf", "conjugate", "one-element", "order", "cut"],
)
def test_the_checker_catches_a_wrong_rule(f, x):
    with pytest.raises(GradientCheckError, match=r"order 1 .* args\[0\]"):
        rt.check_gradients(f, [x])


def test_the_checker_catches_a_rule_that_is_wrong_at_second_order_only():
    f = with_rule(rt.sin, lambda g, x: g * rt.stop_gradient(rt.cos(x)))
    rt.check_gradients(f, [noise(3)])
    with pytest.raises(GradientCheckError, match="order 2"):
        rt.check_gradients(f, [noise(3)], order=2)


def test_the_checker_accepts_right_rules_at_any_scale_and_in_any_pytree():
    rt.check_gradients(rt.sin, [np.array([0, 1e-9, 5e3])])
    rt.check_gradients(rt.log, [np.array([1e-4, 1e9])])
    arguments = {"x": rt.Variable(np.float32([1, 2])), "n": 3}, np.array([1, 0]), np.float64
    rt.check_gradients(lambda pytree, rows, dtype: [pytree["x"][rows].astype(dtype) ** pytree["n"], rows], arguments)
    with pytest.raises(ValueError, match="nothing to check"):
        rt.check_gradients(rt.sin, [np.arange(3)])
