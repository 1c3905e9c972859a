"""Gradients taken inside a traced call, and through one."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import GradientCutError, NoGradientError
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

UPSTREAM = np.array([0.5, -2.0, 3.0])


def vector():
    return rt.asarray([1.0, 2.0, 3.0])


def pull_back(f, *sources, **options):
    with rt.GradientTape() as tape:
        tape.watch(sources)
        result = f()
    return tape.gradient(result, list(sources), rt.asarray(UPSTREAM), **options)


def test_derivatives_nest_with_tracing_in_any_order():
    def f(a):
        return a * a * a

    x, function, grad = rt.asarray(2.0), rt.function, rt.grad
    assert [g(x).item() for g in (grad(function(f)), function(grad(f)))] == [12, 12]
    second = (grad(grad(function(f))), grad(function(grad(f))), function(grad(function(grad(f)))))
    assert [g(rt.asarray(3.0)).item() for g in second] == [18, 18, 18]
    assert grad(grad(grad(function(f))))(x).item() == 6


def test_second_derivatives_pass_through_kept_reductions():
    def f(a):
        return (a * a).sum() ** 2

    def curvature(g):
        return rt.grad(lambda a: (rt.grad(g)(a) * UPSTREAM).sum())(vector())

    assert_close(curvature(rt.function(f)), curvature(f))


def test_arguments_variables_and_reached_tensors_get_gradients_from_one_trace():
    x, w, v = vector(), vector() + 1, rt.Variable(vector() + 2)
    f = rt.function(lambda a: a * w * v)
    f(x)
    for _ in range(2):
        for actual, factor in zip(pull_back(lambda: f(x), x, w, v), (w * v, x * v, x * w), strict=True):
            assert_equal(actual, factor * UPSTREAM)
        w += 1
        v.assign_add(1)
    assert f.trace_count == 1


def test_a_tape_inside_follows_variables_and_reached_tensors():
    w, v = vector(), rt.Variable(vector() + 2)
    f = rt.function(lambda: pull_back(lambda: w * v, w, v))
    for _ in range(2):
        for actual, factor in zip(f(), (v, w), strict=True):
            assert_equal(actual, factor * UPSTREAM)
        w += 1
        v.assign_add(1)


def test_a_gradient_uses_the_values_of_its_own_call():
    x, v = vector(), rt.Variable(vector())

    @rt.function
    def f(a):
        before = a * v
        v.assign(a * 2)
        return before + a * v

    for_x, for_v = pull_back(lambda: f(x), x, v)
    assert_equal(for_x, 5 * x * UPSTREAM)
    assert_equal(for_v, 2 * x * UPSTREAM)


def test_a_write_to_an_argument_is_differentiable():
    @rt.function
    def square(a):
        a *= a

    def run():
        y = x.copy()
        square(y)
        return y

    x = vector()
    assert_equal(pull_back(run, x)[0], 2 * x * UPSTREAM)


def test_a_returned_view_is_differentiable():
    x = vector()
    assert_equal(pull_back(lambda: rt.function(lambda a: a[::-1])(x), x)[0], UPSTREAM[::-1])


@pytest.mark.parametrize("body", [lambda a, b: a * 2, lambda a, b: a * rt.stop_gradient(b)])
def test_an_unconnected_input_has_no_gradient(body):
    f, x, y = rt.function(body), vector(), vector()
    assert pull_back(lambda: f(x, y), x, y, unconnected_gradients="none")[1] is None
    with pytest.raises(NoGradientError):
        pull_back(lambda: f(x, y), y)


def test_an_unused_output_behind_log_of_zero_gives_no_nan():
    f, x = rt.function(lambda a: (a * 2, rt.log(a))), rt.zeros(3)
    assert_equal(pull_back(lambda: f(x)[0], x)[0], 2 * UPSTREAM)


def test_the_backward_pass_sees_the_same_random_numbers():
    rng, x, seen = rt.random.default_rng(0), rt.ones(3), []
    f = rt.function(lambda a: a * rng.random(3))
    for _ in range(2):
        (gradient,) = pull_back(lambda: seen.append(f(x)) or seen[-1], x)
        assert_equal(gradient, seen[-1] * UPSTREAM)


def test_a_gradient_crosses_devices_and_comes_home():
    @rt.function
    def f(a):
        with rt.device("cpu:1"):
            far = a * 2
        return far.to_device(a.device) * a

    x = vector()
    (gradient,) = pull_back(lambda: f(x), x)
    assert_equal(gradient, 4 * x * UPSTREAM)
    assert gradient.device == x.device


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_custom_gradient_holds_in_a_trace_and_is_never_stale(is_inside):
    w, x = vector(), vector()

    def body(a, k):
        @rt.custom_gradient
        def skewed(b):
            doubled = b * 2
            return doubled, lambda g: g * doubled * w * k

        return skewed(a)

    f = rt.function((lambda a, k: pull_back(lambda: body(a, k), a)) if is_inside else body)
    for k in (2.0, 4.0):
        (gradient,) = f(x, k) if is_inside else pull_back(lambda k=k: f(x, k), x)
        assert_equal(gradient, 2 * x * w * k * UPSTREAM)
        w += 1
    assert f.trace_count == 1


def test_a_traced_function_inside_a_custom_gradient():
    double, x = rt.function(lambda a: a * 2), vector()
    f = rt.custom_gradient(lambda a: (double(a), lambda g: double(double(g))))
    assert_equal(pull_back(lambda: f(x), x)[0], 4 * UPSTREAM)


def test_a_cached_trace_does_not_hide_a_cut_gradient():
    w = rt.asarray(2.0)
    f = rt.function(lambda a: a * float(w))
    f(vector())
    with pytest.raises(GradientCutError):
        pull_back(lambda: f(vector()), w)
