"""`recompute_grad` changes what is kept, and nothing else."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_all_close, assert_close

pytestmark = pytest.mark.usefixtures("mode")

CALLS = []


def _noted_sine(x):
    CALLS.append(x.shape)
    return np.sin(x)


noted_sine = rt.define_op("noted_sine", cpu=_noted_sine, vjp=lambda g, x: g * rt.cos(x))


def scenario(keep, seed=0):
    """Gradients through a block with a variable, a closure, random draws, a write and a value that escapes."""
    rng, w, extras = rt.random.default_rng(seed), rt.Variable([0.5, -1.0, 2.0]), []
    x, closed = rt.asarray([0.1, 0.2, 0.3]), rt.asarray([1.0, 2.0, 3.0])
    settings = {"power": 2}

    @rt.custom_gradient
    def doubled_slope(x):
        y = rt.exp(x)
        return y, lambda g: 2 * g * y

    def block(x):
        hidden = rt.tanh(x * w) * rng.normal(size=3) * closed
        extras.append(rt.sin(hidden).sum())
        w.assign_add(1.0)
        hidden[0] = doubled_slope(hidden[1])
        return rt.cos(hidden * w) ** settings["power"]

    with rt.GradientTape() as outer:
        outer.watch([x, closed])
        with rt.GradientTape() as tape:
            tape.watch([x, closed])
            loss = keep(block)(keep(block)(x)).sum() + extras[0]
            w.assign(0.0)
            settings["power"] = 3
        first = tape.gradient(loss, [x, w, closed])
        penalty = sum((g * g).sum() for g in first)
    return [loss, *first, *outer.gradient(penalty, [x, w, closed]), extras[1], rng.random()]


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_variables_closures_and_draws_are_those_of_the_call(run):
    expected = scenario(lambda f: f)
    assert_all_close(run(lambda: scenario(rt.recompute_grad))(), expected, 256)
    assert_all_close(run(lambda: scenario(lambda f: rt.recompute_grad(rt.recompute_grad(f))))(), expected, 256)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: rt.grad(rt.recompute_grad(f)),
        lambda f: rt.grad(rt.recompute_grad(rt.function(f))),
        lambda f: rt.function(rt.grad(rt.recompute_grad(f))),
    ],
    ids=["eager", "around", "inside"],
)
def test_the_ops_run_once_more_and_python_does_not(differentiate):
    bodies = []

    def f(x):
        bodies.append(None)
        return rt.sin(noted_sine(x)).sum()

    x = rt.asarray([0.3, 0.4], device="cpu:0")
    CALLS.clear()
    assert_close(differentiate(f)(x), np.cos(np.sin([0.3, 0.4])) * np.cos([0.3, 0.4]))
    assert (len(CALLS), len(bodies)) == (2, 1)


def test_every_transform_sees_through_it():
    def f(x):
        return rt.sin(rt.exp(x) * x[::-1])

    x = np.array([[0.1, 0.2], [0.3, 0.5]])
    rt.check_gradients(rt.recompute_grad(f), [x], order=2, traced=True)
    rt.check_gradients(rt.vmap(rt.recompute_grad(f)), [x])
    assert_close(rt.vmap(rt.hessian(rt.recompute_grad(f)))(x), rt.vmap(rt.hessian(f))(x))
