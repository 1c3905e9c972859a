"""Calling the program that `lower` gives."""

import dataclasses

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

X = np.array([0.5, 1.0, 2.0])


def lowered(f, *args, **kwargs):
    return rt.function(f).lower(*args, **kwargs)


def wave(x, rate):
    return rt.sin(x * (1 - rate))


def test_it_takes_other_numbers_in_the_same_pytrees():
    def affine(x, params, *, power):
        return {"y": x**power * params["gain"] + params["bias"][0]}

    program = lowered(affine, rt.ones(3), {"gain": 1.0, "bias": [rt.ones(3)]}, power=2)
    assert program.name == "affine"
    for x in (X, rt.asarray(X), rt.Variable(X)):
        assert_close(program(x, {"bias": (rt.asarray(X),), "gain": 3.0}, power=2)["y"], X**2 * 3 + X)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"x": np.ones(4)}, r"x should be a tensor float64\[3\].* got float64\[4\]"),
        ({"x": np.ones(3, np.float32)}, r"x should be .* got float32\[3\]"),
        ({"x": 1.0}, "x should be a tensor"),
        ({"pytree": {"b": [1.0]}}, r"pytree should be a dict .*\['a'\]"),
        ({"pytree": {"a": []}}, r"pytree\['a'\] should be a tuple or a list of 1"),
        ({"pytree": {"a": [1]}}, r"pytree\['a'\]\[0\] should be a Python float"),
        ({"pytree": {"a": [-1.0]}}, r"pytree\['a'\]\[0\] was 1.0 and is now -1.0"),
        ({"flag": 1}, "flag should be True"),
        ({"other": 1}, r"expected the arguments \(x=..., pytree=..., flag=...\)"),
    ],
)
def test_a_mismatch_names_the_argument(change, text):
    arguments = {"x": rt.ones(3), "pytree": {"a": [1.0]}, "flag": True}
    program = lowered(lambda x, pytree, flag: x * flag if pytree["a"][0] > 0 else x, **arguments)
    with pytest.raises(TypeError, match=text):
        program(**arguments | change)


def test_it_updates_variables_draws_afresh_and_sees_writes_to_what_it_reaches():
    total, bias, rng, twin = rt.Variable(0.0), rt.zeros(3), rt.random.default_rng(1), rt.random.default_rng(1)

    def step(x):
        total.assign_add(x.sum())
        return rng.random(3) + bias

    program = lowered(step, X)
    outer = rt.function(lambda x: program(x))
    for count, call in enumerate((program, program, outer, outer)):
        assert_close(call(X), twin.random(3) + count)
        bias += 1
    assert total.item() == 14 and list(program.variables) == ["total"] and program.variables["total"] is total


def test_it_works_under_every_transform():
    program, x = lowered(wave, rt.ones(3), 0.5), rt.asarray(X)
    assert_close(rt.grad(lambda x: program(x, 0.25).sum())(x), 0.75 * np.cos(0.75 * X))
    assert_close(rt.jvp(lambda x: program(x, 0.25), (x,), (x,))[1], 0.75 * np.cos(0.75 * X) * X)
    assert_close(rt.vmap(lambda x: program(x, 0.25))(rt.stack([x, -x])), np.sin(0.75 * np.stack([X, -X])))
    outer = rt.function(lambda x, rate: program(x, rate / 2) * 2)
    for rate in (0.5, 1.0):
        assert_close(outer(x, rate), 2 * np.sin((1 - rate / 2) * X))
    assert outer.trace_count == 1


def test_a_method_keeps_its_instance():
    class Model:
        def __init__(self):
            self.weight = rt.Variable(X)

        @rt.function
        def apply(self, x):
            return x * self.weight

    program = Model().apply.lower(X)
    with rt.GradientTape() as tape:
        y = program(2 * X).sum()
    assert_equal(tape.gradient(y, program.variables)["self.weight"], 2 * X)


def test_writes_reach_the_arguments_or_raise():
    @dataclasses.dataclass
    class State:
        field: rt.Tensor

    def bump(a, b, state):
        a += b
        state.field = state.field + a

    program = lowered(bump, rt.ones(3), rt.ones(3), State(rt.ones(3)))
    a, state = rt.zeros(5), State(rt.ones(3))
    program(a[1:4], X, state)
    assert_equal(a, np.pad(X, 1))
    assert_equal(state.field, X + 1)
    for first, second in ((a[:3], a[2:]), (state.field, state.field)):
        with pytest.raises(ValueError, match="share memory"):
            program(first, second, state)
    program(array := np.ones(3), X, state)
    assert array.tolist() == (X + 1).tolist()
    with pytest.raises(TypeError, match="should be a State"):
        program(rt.ones(3), X, {"field": X})


def test_one_tensor_for_two_arguments_has_to_stay_one():
    x = rt.asarray(X)
    assert_equal(lowered(rt.subtract, x, x + 1)(x, x), 0 * X)
    with pytest.raises(TypeError, match="a and b were one tensor"):
        lowered(lambda a, b: a - b, x, x)(x, x + 1)


def test_a_first_call_that_makes_variables_is_not_repeated():
    made = []

    @rt.function
    def lazy(x):
        if not made:
            made.append(rt.Variable(x))
        return made[0] * x

    with pytest.raises(TypeError, match="lower the function again"):
        lazy.lower(X)(X)
    assert_equal(lazy.lower(X)(2 * X), 2 * X * X)


def test_an_argument_on_another_device_meets_the_policy(mode):
    program, far = lowered(wave, rt.ones(3), 0.5), rt.asarray(X, device="cpu:1")
    assert_close(program(far, 0.5), np.sin(X / 2))
    with mode.context(placement="explicit"), pytest.raises(rt.errors.PlacementError):
        program(far, 0.5)
