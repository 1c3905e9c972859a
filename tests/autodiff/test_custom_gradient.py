import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import GradientCutError
from tests.autodiff.test_gradients import eager_and_traced, noise, pullback
from tests.autodiff.test_tape import is_freed, memory_of, no_collector  # noqa: F401
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


@rt.custom_gradient
def clipped(x, limit=0.5):
    return x, lambda g: rt.clip(g, -limit, limit)


@rt.custom_gradient
def exponential(x):
    y = rt.exp(x)
    return y, lambda g: g * y


@eager_and_traced
def test_the_rule_replaces_the_bodys_gradient(run):
    expected = 3 * np.clip(noise(5), -0.5, 0.5)
    assert_close(run(pullback(lambda x: clipped(3 * x)))(rt.ones(5), noise(5)), expected)
    assert_close(pullback(run(lambda x: clipped(3 * x)))(rt.ones(5), noise(5)), expected)


def test_higher_orders_reach_what_the_rule_closed_over():
    rt.check_gradients(exponential, [noise(2)], order=3)
    rt.check_gradients(rt.function(exponential), [noise(2)], order=2)


def test_the_body_and_the_rule_may_use_numpy():
    @rt.custom_gradient
    def sine(x):
        array = np.asarray(x)
        return np.sin(array), lambda g: np.asarray(g) * np.cos(array)

    rt.check_gradients(sine, [noise(3)])


def test_each_output_gets_a_gradient_and_unused_ones_zeros():
    @rt.custom_gradient
    def split(x, scale, y):
        def rule(by_sum, by_position, by_difference):
            assert_equal(by_difference, np.zeros(2))
            return by_sum * scale, None, None

        return {"sum": x + y, "rest": (x.argmax(), x - y)}, rule

    by_x, by_y = rt.grad(lambda x, y: split(x, 4, y)["sum"].sum(), (0, 1))(np.ones(2), np.ones(2))
    assert (by_x.tolist(), by_y.tolist()) == ([4, 4], [0, 0])


def test_a_dict_of_gradients_is_matched_by_key():
    @rt.custom_gradient
    def product(pytree):
        return pytree["a"] * pytree["b"], lambda g: {"b": g * pytree["a"], "a": g * pytree["b"]}

    found = rt.grad(product)({"a": 2.0, "b": 3.0})
    assert (found["a"].item(), found["b"].item()) == (3, 2)


@eager_and_traced
@pytest.mark.parametrize("read", [lambda w: w, rt.stop_gradient], ids=["plain", "stopped"])
def test_variables_get_the_gradients_that_the_rule_gives(run, read):
    w, frozen = rt.Variable(2.4), rt.Variable(1.0, trainable=False)

    @rt.custom_gradient
    def quantised(x):
        def rule(g, variables):
            assert len(variables) == 1 and variables[0] is w
            return g * rt.round(w), [(g * x).sum()]

        return x * rt.round(read(w)) * frozen, rule

    x = rt.Variable([1.0, 2.0])
    with rt.GradientTape() as tape:
        y = run(quantised)(x)
    assert [g.tolist() for g in tape.gradient(y, [x, w], [3.0, 5.0])] == [[6, 10], 13]


def test_a_rule_that_needs_variables_may_get_none():
    double = rt.custom_gradient(lambda x: (2 * x, lambda g, variables: (2 * g, variables)))
    assert rt.grad(double)(1.0).item() == 2


@eager_and_traced
@pytest.mark.parametrize("make", [rt.asarray, rt.Variable], ids=["tensor", "variable"])
def test_a_gradient_that_the_rule_leaves_out_is_an_error(run, make):
    x, outside = rt.Variable(1.0), make(2.0)
    scaled = run(rt.custom_gradient(lambda x: (x * outside, lambda g: g * outside)))
    with rt.GradientTape(persistent=True) as tape:
        tape.watch(outside)
        y = scaled(x) + outside
    assert tape.gradient(y, x).item() == 2
    with pytest.raises(GradientCutError, match="not a positional argument"):
        tape.gradient(y, outside)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x, r"expected \(result, grad_fn\)"),
        (lambda x: (x, lambda g: (g, g)), "each of 1 tensors, got 2"),
        (lambda x: (x, lambda g: g.sum()), r"shape \(2,\), got \(\)"),
        (lambda x: (x, lambda g: g * 1j), "real gradient"),
    ],
)
def test_a_malformed_rule_is_an_error(body, message):
    with pytest.raises(rt.errors.Error, match=message):
        rt.grad(lambda x: rt.custom_gradient(body)(x).sum())(np.ones(2))


def test_a_rule_may_write_to_its_upstream_gradient():
    @rt.custom_gradient
    def doubled(x):
        def rule(g):
            g *= 2
            return g

        return 2 * x, rule

    assert_close(pullback(lambda x: x + doubled(x))(np.ones(3), noise(3)), 3 * noise(3))


@eager_and_traced
@pytest.mark.usefixtures("no_collector")
def test_a_rule_that_keeps_its_own_output_does_not_leak(run):
    x, f = rt.Variable([1.0, 2.0]), run(exponential)
    with rt.GradientTape(persistent=True):
        y = f(x)
        memory = memory_of(y)
        assert not is_freed(memory)
        del y
        assert is_freed(memory)


@pytest.mark.usefixtures("no_collector")
def test_a_cycle_through_the_returned_tensor_ends_with_its_tape():
    def record():
        kept = []
        with rt.GradientTape():
            kept.append(rt.custom_gradient(lambda x: (rt.exp(x), lambda g: g * kept[0]))(rt.Variable([1.0])))
        return memory_of(kept[0])

    assert is_freed(record())
