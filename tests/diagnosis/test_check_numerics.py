"""`check_numerics` stops at what makes a NaN or an infinity, and at nothing else."""

import math
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import NumericsError, TracingWarning
from tests.support import assert_close, assert_equal
from tests.support.planted import assert_names_planted_line, eager_and_traced

pytestmark = pytest.mark.usefixtures("mode")


def failure_of(function, *args):
    with rt.check_numerics(), pytest.raises(NumericsError) as caught:
        function(*args)
    assert sys.getprofile() is None
    return caught.value


def root(x):
    doubled = x * 2
    result = rt.sqrt(doubled)  # planted
    return rt.sum(result)


@eager_and_traced
def test_the_message_has_the_op_the_shapes_and_the_first_bad_element(wrap):
    def ratio(a, b):
        return (a + 0) / b  # planted

    error = failure_of(wrap(ratio), rt.asarray([[1.0, 2, 3], [4, 5, 6]]), rt.asarray([1.0, 0, 1]))
    assert str(error).startswith(
        "check_numerics: divide made inf at index [0, 1] of its result float64[2, 3], from x = 2.0, y = 0.0. "
        "Its inputs are float64[2, 3], float64[3]. It made 2 such elements.\n"
    )
    assert_names_planted_line(error, ratio)
    assert isinstance(error, FloatingPointError)


def _updated(x):
    x /= 0
    return x


def _stored(x):
    x.astype("float16")[0] = x[0] * 1e9


@pytest.mark.parametrize("call", [lambda x: x / 0, lambda x: 1 / (x - x), lambda x: x[0] / 0, _updated, _stored])
def test_an_operator_raises_at_once(call):
    error = failure_of(lambda: call(rt.asarray([1.0])))
    assert {frame.filename for frame in traceback.extract_tb(error.__traceback__)} == {__file__}


def test_it_is_raised_by_the_very_call():
    x, reached = rt.asarray([-1.0]), []

    def run():
        rt.log(x)
        reached.append("the next line")

    error = failure_of(run)
    assert not reached
    assert {frame.filename for frame in traceback.extract_tb(error.__traceback__)} == {__file__}


@eager_and_traced
@pytest.mark.parametrize(
    ("function", "values", "words"),
    [
        (lambda x: x - x, [1, math.inf], "subtract made nan at index [1]"),
        (lambda x: rt.log(x), [math.nan, -math.inf, 1], "log made nan at index [1]"),
        (lambda x: rt.log(x), [math.inf, 0], "log made -inf at index [1]"),
        (lambda x: rt.sum(x, axis=1), [[math.nan, 1], [1e308, 1e308]], "sum made inf at index [1]"),
        (lambda x: x @ x, [1e200, 3], "matmul made inf as its result float64[]. Its inputs are float64[2] from 3.0"),
        (lambda x: rt.astype(x, rt.float16), [1, 1e6], "astype made inf at index [1]"),
        (lambda x: rt.exp(rt.astype(x, rt.bfloat16)), [1, 100], "exp made inf at index [1]"),
        (lambda x: rt.exp(x + 0j), [1000], "exp made (inf"),
        (lambda x: rt.nn.softmax(x), [-math.inf, -math.inf], "subtract made nan at index [0]"),
        (lambda x: x + rt.log(rt.asarray(0.0)), [1], "log made -inf as"),
    ],
)
def test_what_is_made_is_told_from_what_came_in(function, values, words, wrap):
    assert words in str(failure_of(wrap(function), rt.asarray(values, dtype=rt.float64)))


@eager_and_traced
def test_masks_and_missing_data_pass(wrap):
    def attend(x, missing):
        scores = rt.where(x > 0, x, -math.inf) + rt.full(x.shape, 0.0)
        padded = rt.pad(missing * 2, 1, constant_values=math.nan)
        return rt.sum(rt.nn.softmax(scores) * x), (rt.clip(padded, max=3.0), rt.max(scores - 1), rt.full(2, math.inf))

    function, x, missing = rt.value_and_grad(attend, has_aux=True), rt.asarray([1.0, -1, 2]), rt.asarray([math.nan, 1])
    (expected, _), slope = function(x, missing)
    with rt.check_numerics():
        (value, _), gradient = wrap(function)(x, missing)
    assert_close(value, expected)
    assert_close(gradient, slope)


@eager_and_traced
def test_a_nan_that_the_user_masks_later_is_still_made(wrap):
    def masked(x):
        return rt.where(x > 0, rt.log(x), 0)  # planted

    assert_names_planted_line(failure_of(wrap(masked), rt.asarray([1.0, -1])), masked)


@pytest.mark.parametrize(
    "derivative",
    [
        rt.grad(root),
        rt.grad(rt.function(root)),
        rt.function(rt.grad(root)),
        rt.grad(rt.recompute_grad(root)),
        rt.hessian(root),
        lambda x: rt.jvp(root, (x,), (rt.ones(2),)),
        lambda x: rt.jvp(rt.function(root), (x,), (rt.ones(2),)),
        lambda x: rt.vmap(rt.grad(root))(x[:, None]),
        lambda x: rt.vmap(rt.function(rt.grad(root)))(x[:, None]),
        rt.function(rt.grad(lambda x: rt.sum(rt.scan(lambda s, x: (s + root(x), None), 0.0, x)[0]))),
        rt.function(rt.grad(lambda x: rt.cond(x[0] > 0, root, rt.sum, x))),
    ],
)
def test_a_derivative_names_the_line_of_its_op_even_if_compiled_before(derivative):
    rt.synchronize(derivative(rt.asarray([1.0, 2.0])))
    error = failure_of(derivative, rt.asarray([1.0, 0.0]))
    assert "divide made inf" in str(error)
    assert_names_planted_line(error, root)


def test_a_gradient_says_that_it_is_one():
    assert "part of the gradient" in str(failure_of(rt.grad(root), rt.zeros(1)))


def test_one_member_of_a_batch_does_not_hide_another():
    error = failure_of(rt.vmap(root), rt.asarray([[math.nan, 1], [1, -2]]))
    assert "at index [1, 1]" in str(error)
    assert_names_planted_line(error, root)


def test_a_loop_stops_at_its_first_bad_step():
    def grow(x):
        def step(x):
            return x * x  # planted

        return rt.while_loop(lambda x: x > 0, step, x)

    error = failure_of(rt.function(grow), rt.asarray(2.0))
    assert f"x = {2.0**512}" in str(error)
    assert_names_planted_line(error, grow)


def test_a_stopped_call_commits_nothing():
    count, weights, random = rt.Variable(0), rt.Variable([1.0, 2.0]), rt.random.default_rng(0)
    optimizer, written = rt.optim.Adam([weights], lr=0.1), rt.zeros(2)

    @rt.function
    def step(x, out):
        count.assign_add(1)
        out += random.random(2)
        optimizer.update([x])
        return rt.log(x)

    failure_of(step, rt.asarray([1.0, -1]), written)
    failure_of(rt.optim.SGD([weights], lr=1e200).update, [rt.asarray([1.0, 1e200])])
    large = rt.Variable(1e308)
    failure_of(large.assign_add, 1e308)
    assert (count.item(), weights.tolist(), written.tolist(), large.item()) == (0, [1, 2], [0, 0], 1e308)
    assert_equal(random.random(2), rt.random.default_rng(0).random(2))
    rt.synchronize()


def test_a_write_that_overflows_is_found():
    def store(x, large):
        x[3] = large  # planted

    assert_names_planted_line(failure_of(store, rt.zeros(10_000, dtype=rt.float16), rt.asarray(1e9)), store)


@pytest.mark.cpu_only
@eager_and_traced
def test_a_users_op_is_checked(wrap):
    invert = rt.define_op(f"checked_inverse_{id(wrap)}_{id(rt.current_context())}", cpu=lambda x: 1 / x)
    assert "checked_inverse" in str(failure_of(wrap(lambda x: invert(x) + 1), rt.zeros(2)))


@eager_and_traced
def test_a_bad_index_keeps_its_own_error(wrap):
    with rt.check_numerics(), pytest.raises(IndexError):
        wrap(lambda x, at: rt.log(x[at] * 0))(rt.ones(2), rt.asarray([5])).numpy()


def test_it_holds_for_its_own_block_and_thread():
    x = rt.asarray([-1.0])
    with rt.check_numerics():
        with rt.check_numerics(), ThreadPoolExecutor() as pool:
            assert np.isnan(pool.submit(rt.log, x).result().item())
        with rt.current_context(), pytest.raises(NumericsError):
            rt.log(x)
    assert np.isnan(rt.log(x).item())


def test_a_block_inside_a_traced_function_checks_as_in_eager_code():
    @rt.function
    def inside(x):
        with rt.check_numerics():
            return rt.log(x)

    with pytest.warns(rt.errors.PerformanceWarning, match="check_numerics"):
        inside(rt.ones(1))
    with pytest.raises(NumericsError):
        inside(-rt.ones(1))
    with rt.Graph(), pytest.warns(TracingWarning, match="around the call"), rt.check_numerics():
        rt.ones(1)
