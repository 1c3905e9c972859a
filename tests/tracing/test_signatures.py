"""`function(f, input_signature)`."""

import copy
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.support import assert_equal

pytestmark = pytest.mark.usefixtures("mode")

PAIR = ((2,), "float32")
single = np.float32


def double(x):
    return x * 2


def test_lists_arrays_tensors_and_lower_share_one_trace():
    f = rt.function(double, [PAIR], "twice")
    program = f.lower()
    for given in ([1, 2], (1.0, 2.0), single([1, 2]), rt.asarray(single([1, 2])), [rt.asarray(1.0), 2]):
        assert_equal(f(given), single([2, 4]))
    assert_equal(f(x=[True, False]), single([2, 0]))
    assert_equal(program(single([3, 4])), single([6, 8]))
    assert (f.trace_count, program.name) == (1, "twice")


def test_numbers_of_every_kind_share_one_trace():
    f = rt.function(double, [((), np.float32)])
    for number in (3, 3.0, np.float64(3), np.int8(3)):
        assert_equal(f(number), single(6))
    assert f.trace_count == 1


@pytest.mark.parametrize(
    ("entry", "given", "got"),
    [
        (PAIR, np.ones(2), r"float64\[2\]. Convert"),
        (PAIR, [1, 2, 3], r"float32\[3\]"),
        (PAIR, 1.0, r"float32\[\]"),
        (PAIR, [1j, 2], r"complex128\[2\]"),
        (PAIR, "ab", "a str"),
        (PAIR, None, "a NoneType"),
        (PAIR, [[1], [2, 3]], "a list"),
        (((None, 2), "float32"), [[1, 2, 3]], r"float32\[1, 3\]"),
        (((), "int32"), 1.5, r"float64\[\]"),
        (((), "bool"), 2, r"int64\[\]"),
        (((), "int8"), 300, "a int. .*300"),
        (((), "uint8"), np.int64(-1), "a int64. .*-1"),
    ],
)
def test_a_mismatch_names_the_argument_and_both_sides(entry, given, got):
    f = rt.function(double, [entry])
    with pytest.raises(TypeError, match=rf"double: the argument x should be {entry[1]}\[.*\], got {got}"):
        f(given)
    assert f.trace_count == 0


def test_any_length_is_accepted_without_a_warning():
    f = rt.function(double, [((None,), "int32")])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for length in range(7):
            assert_equal(f([1] * length), np.full(length, 2, np.int32))
    assert f.trace_count == 7
    with pytest.raises(TypeError, match=r"x is int32\[None\], and lower needs every length"):
        f.lower()
    assert f.lower([1, 2]).graph.outputs[0].shape == (2,)


def test_other_retracing_still_warns():
    f = rt.function(lambda x, *, count: x, [PAIR])
    with pytest.warns(errors.PerformanceWarning, match="count was"):
        [f([1, 2], count=count) for count in range(7)]


class Point(NamedTuple):
    x: object
    y: object


def test_pytrees_defaults_and_models_of_entries():
    @rt.function(
        input_signature=[{"p": Point(PAIR, np.zeros(2, single)), "none": None}, rt.asarray(1, dtype="float32")]
    )
    def f(state, gain=3):
        return (state["p"].x + state["p"].y) * gain

    state = {"none": None, "p": Point([1, 2], [3, 4])}
    assert_equal(f(state), single([12, 18]))
    assert_equal(f(gain=1, state=state), single([4, 6]))
    with pytest.raises(TypeError, match=r"state\['p'\]\[1\] should be float32\[2\]"):
        f({"none": None, "p": Point([1, 2], [3])})
    with pytest.raises(TypeError, match="state should be a dict with the keys"):
        f({"p": state["p"]})
    with pytest.raises(TypeError, match="state is missing"):
        f()
    with pytest.raises(TypeError, match="the 2 positional arguments of input_signature, got 3"):
        f(state, 1, 2)


def test_self_has_no_entry():
    class Model:
        gain = 3

        @rt.function(input_signature=[PAIR])
        def apply(self, x):
            return x * self.gain

    model = Model()
    assert_equal(model.apply.lower()(single([1, 2])), single([3, 6]))
    assert_equal(model.apply([1, 2]), single([3, 6]))
    assert_equal(Model.apply(model, [1, 2]), single([3, 6]))


def test_it_holds_inside_a_trace_a_batch_a_gradient_and_a_copy():
    inner = rt.function(lambda x, gain: x * gain, [PAIR, ((), "float32")])
    outer = rt.function(lambda x, rate: inner(x, rate) + inner([1, 2], 1))
    for rate in (2.0, 3.0):
        assert_equal(outer(single([1, 1]), rate), single([1 + rate, 2 + rate]))
    assert outer.trace_count == 1
    with pytest.raises(TypeError, match=r"should be float32\[2\], got float32\[3\]"):
        outer(single([1, 1, 1]), 2.0)
    assert_equal(rt.vmap(lambda x: inner(x, 2))(np.ones((3, 2), single)), np.full((3, 2), 2, single))
    assert_equal(rt.grad(lambda x: inner([x, x], 2).sum())(single(1)), single(4))
    with pytest.raises(TypeError, match="should be"):
        copy.deepcopy(inner)([1], 1)


def test_a_write_reaches_a_tensor_or_a_variable_and_is_never_lost():
    @rt.function(input_signature=[PAIR])
    def bump(x):
        x += 1

    for state in (rt.zeros(2, dtype="float32"), rt.Variable(single([0, 0]))):
        bump(state)
        assert_equal(state, single([1, 1]))
    bump(array := single([0, 0]))
    assert array.tolist() == [1, 1]
    with pytest.raises(errors.TracingError, match="x was converted"):
        bump([0, 0])

    @rt.function(input_signature=[{"u": PAIR}])
    def replace(state):
        state["u"] = state["u"] + 1

    state = {"u": rt.zeros(2, dtype="float32")}
    replace(state)
    assert_equal(state["u"], single([1, 1]))
    with pytest.raises(errors.TracingError, match="state was converted"):
        replace({"u": [0, 0]})


def test_lower_invents_no_first_value_for_a_variable():
    made = []
    with pytest.raises(errors.TracingError, match="Pass the arguments"):
        rt.function(lambda x: made.append(rt.Variable(x + 1)), [PAIR]).lower()


@pytest.mark.parametrize(
    "bad",
    [
        PAIR,
        "float32",
        [3],
        [(None, "float32")],
        [((2,), None)],
        [((-1,), "int8")],
        [((2.5,), "int8")],
        [((2,), "text")],
    ],
)
def test_a_malformed_signature_is_refused_at_once(bad):
    with pytest.raises(errors.Error, match=r"input_signature|not a dtype"):
        rt.function(double, bad)
