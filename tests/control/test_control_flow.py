"""`cond`, `while_loop` and `scan`: what they give, what they do to state, and what they refuse."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.support import assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

RUNS = pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])


@RUNS
def test_cond_runs_one_branch(run):
    table = rt.asarray([1.0, 2.0])

    @run
    def look_up(i, default):
        return rt.cond(i < 2, lambda i: {"y": table[i], "n": 1}, lambda i: {"n": 0, "y": default}, i)

    found = [look_up(rt.asarray(i), -1.0) for i in (1, 7)]
    assert [(x["y"].item(), x["n"].item()) for x in found] == [(2, 1), (-1, 0)]


@RUNS
def test_while_loop_counts_the_steps_of_collatz(run):
    @run
    def steps(n):
        def body(state):
            n, count = state
            return rt.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return rt.while_loop(lambda state: state[0] != 1, body, (n, 0))[1]

    assert [steps(rt.asarray(n)).item() for n in (1, 6, 27)] == [0, 8, 111]
    assert rt.vmap(steps)(rt.asarray([1, 6, 7])).tolist() == [0, 8, 16]


@RUNS
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("length", [0, 1, 4, 11])
def test_scan_equals_a_python_loop(run, checkpoint, length):
    xs = np.arange(2.0 * length, dtype=np.float32).reshape(length, 2)

    def step(state, x):
        total = state["total"] + x[0]
        return {"n": state["n"] + 1, "total": total}, (total * 2, None, x[1].sum() > 4)

    start = {"total": rt.zeros(2, dtype=rt.float32), "n": 0}
    state, ys = run(lambda xs: rt.scan(step, start, (xs, xs + 1), checkpoint=checkpoint))(xs)
    assert (state["n"].item(), ys[1]) == (length, None)
    assert_equal(state["total"], xs.sum(0))
    assert_equal(ys[0], 2 * xs.cumsum(0))
    assert_equal(ys[2], (xs + 1).sum(1) > 4)


def test_a_traced_loop_is_not_unrolled_and_its_body_is_fused():
    def f(x, length):
        return rt.scan(lambda x, _: (rt.tanh(x) * 2 + 1, None), x, length=length)[0].sum()

    short, long = (rt.function(rt.grad(f)).lower(rt.ones(5), length) for length in (3, 100_000))
    assert short.kernels("c") == long.kernels("c") and 2 <= len(long.kernels("cuda")) <= 3
    assert [node.op for node in long.graph.nodes].count("scan") == 2


def test_a_gradient_shares_the_loop_of_the_value():
    f = rt.value_and_grad(lambda x: rt.scan(lambda x, _: (rt.sin(x), None), x, length=9)[0])
    assert [node.op for node in rt.function(f).lower(rt.ones(())).graph.nodes].count("scan") == 2


def with_effects(loop):
    """Variables, a generator and a tensor from outside, all changed inside a branch inside a loop."""
    rng, w, calls, field = rt.random.default_rng(0), rt.Variable(0.5), rt.Variable(0), rt.zeros(4)
    inner = field[1:3]

    def kick(x):
        calls.assign_add(1)
        inner[...] += x
        return x * w + rng.random()

    def step(state):
        i, x = state
        w.assign(w * 1.5)
        return i + 1, rt.cond(i % 2 == 0, kick, lambda x: rt.sin(x * w) + field[1], x)

    def f(x):
        with rt.GradientTape() as tape:
            tape.watch(x)
            y = loop(step, (0, x))[1] + field.sum()
        return y, *tape.gradient(y, [x, w])

    return f, lambda: [rt.asarray(w), rt.asarray(calls), field, inner, rng.random()]


def in_python(step, state):
    state = rt.asarray(state[0]), state[1]
    for _ in range(5):
        state = step(state)
    return state


LOOPS = {
    "while": lambda step, state: rt.while_loop(lambda state: state[0] < 5, step, state),
    "scan": lambda step, state: rt.scan(lambda state, _: (step(state), None), state, length=5)[0],
    "checkpoint": lambda step, state: rt.scan(lambda state, _: (step(state), None), state, length=5, checkpoint=True)[
        0
    ],
}


@RUNS
@pytest.mark.parametrize("loop", LOOPS)
def test_effects_happen_at_every_step_of_every_call(run, loop):
    (f, state), (model, expected) = with_effects(LOOPS[loop]), with_effects(in_python)
    f = run(f)
    for x in (0.3, 0.1):
        assert_all_close([*f(rt.asarray(x)), *state()], [*model(rt.asarray(x)), *expected()], 256)


@RUNS
def test_writes_to_what_a_function_is_given_stay_inside(run):
    def step(state, x):
        state += x
        x[...] = 0
        return state, state

    def clear(x):
        x[0] = 9
        return x

    def f(start, xs):
        looped = rt.while_loop(lambda x: clear(x)[1] < 2, lambda x: x + 1, start)
        return rt.scan(step, start, xs)[1], rt.cond(start[0] == 0, clear, clear, start), looped

    start, xs = rt.zeros(2), rt.ones((2, 2))
    assert [y.tolist() for y in run(f)(start, xs)] == [[[1, 1], [2, 2]], [9, 0], [2, 2]]
    assert (start.tolist(), xs.sum().item()) == ([0, 0], 4)


@RUNS
@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda x: rt.cond(x > 0, rt.sin, rt.cos, x), errors.ShapeError, "one truth value"),
        (lambda x: rt.while_loop(rt.any, lambda x: x[1:], x), errors.ShapeError, r"new state is float64\[1\]"),
        (lambda x: rt.scan(lambda n, x: (n + x, None), 0, x), errors.DTypeError, r"first state has int64\[\]"),
        (lambda x: rt.scan(lambda s, x: ((s["a"],), None), {"a": x}, x), errors.ArgumentError, "should be a dict"),
        (lambda x: rt.scan(lambda s, x: s, x, x), errors.ArgumentTypeError, r"return \(state, y\)"),
        (lambda x: rt.scan(rt.add, x), errors.ArgumentError, "xs or a length"),
        (lambda x: rt.scan(rt.add, x, x, 3), errors.ShapeError, "2 in xs and 3 in length"),
        (lambda x: rt.scan(rt.add, x, [x, 1.0]), errors.ShapeError, r"xs\[1\] has no axis"),
        (lambda x: rt.scan(rt.add, x, length=-1), errors.ShapeError, "negative"),
    ],
)
def test_misuse_is_explained(run, call, kind, text):
    with pytest.raises(kind, match=text):
        run(call)(rt.ones(2))


def test_traced_branches_must_agree():
    with pytest.raises(errors.ShapeError, match=r"if_false\[1\] is float64\[\], but that of if_true has float64\[2\]"):
        rt.function(lambda x: rt.cond(x[0] > 0, lambda: (x, x), lambda: (x, x[0])), strict=True)(rt.ones(2))


@RUNS
@pytest.mark.parametrize("loop", LOOPS)
def test_a_bad_index_in_a_step_names_its_line_even_if_unused(run, loop):
    table = rt.ones(3)

    def step(state):
        return state[0] + 1, state[1] + table[state[0]]

    with pytest.raises(IndexError, match=r"(?s)Index 3.*table\[state\[0\]\]"):
        run(lambda x: [LOOPS[loop](step, (0, x)), x + 1][1])(rt.ones(()))
        rt.synchronize()
    rt._runtime.failures.forget_unseen()


@RUNS
def test_members_that_have_stopped_neither_fail_nor_spoil_gradients(run):
    table = rt.asarray([1.0, 2.0, 3.0])

    def tail_sum(i, x):
        total = rt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[s[0]] * x), (i, 0.0))[1]
        return total + rt.cond(x > 0, rt.log, rt.negative, x)

    values, slopes = run(rt.vmap(rt.value_and_grad(tail_sum, 1)))(rt.asarray([0, 2, 3]), rt.asarray([1.0, 0.0, -2.0]))
    assert (values.tolist(), slopes.tolist()) == ([6, 0, 2], [7, 2, -1])
    assert run(rt.vmap(tail_sum))(rt.arange(0), rt.zeros(0)).shape == (0,)


@RUNS
def test_each_member_can_draw_until_it_is_content(run):
    rng = rt.random.default_rng(0)

    def below(limit):
        x = rt.while_loop(lambda x: x >= limit, lambda x: rng.random(), 1.0)
        return rt.cond(x < limit / 2, lambda: x + 0 * rng.random(), lambda: x)

    sample = run(rt.vmap(below, randomness="different"))
    first, second = (sample(rt.full(200, 0.5)).numpy() for _ in range(2))
    assert len({*first, *second}) == 400 and first.max() < 0.5 and abs(first.mean() - 0.25) < 0.04


def test_a_loop_runs_on_one_device_and_gives_results_where_eager_code_does(mode):
    def f(x):
        return rt.scan(lambda x, _: (x + 1, (x * 2).to_device("cpu:1")), x, length=3)

    for eager, traced in zip(f(rt.ones(2)), rt.function(f)(rt.ones(2)), strict=True):
        assert traced.device is eager.device
        assert_equal(traced, eager)


def test_a_custom_op_and_a_custom_gradient_work_in_a_step():
    double = rt.define_op("double_on_cpu", lambda x: np.multiply(x, 2), adjoint=lambda g: np.multiply(g, 2))

    @rt.custom_gradient
    def steep(x):
        return x + 0, lambda g: 10 * g

    f = rt.value_and_grad(lambda x: rt.scan(lambda x, _: (steep(double(x * 1)), None), x, length=3)[0])
    assert [y.item() for y in rt.function(f)(rt.ones(()))] == [8, 8000]


def test_a_loop_leaves_the_temporaries_around_it_alone():
    def f(x):
        before = rt.exp(x) @ x
        inside = rt.scan(lambda y, _: (rt.sin(rt.cos(y) @ x) @ y, None), before * 2, length=3)[0]
        return before @ inside + before

    x = rt.random.default_rng(0).random((8, 8)) / 8
    assert_close(rt.function(f)(x), f(x), 256)


def test_masked_assignment_of_a_scalar_is_a_select():
    def f(x):
        x[x < 0] = 0
        return x

    assert [node.op for node in rt.function(f).lower(rt.ones(3)).graph.nodes if node.op != "reshape"] == [
        "less",
        "where",
    ]


@RUNS
def test_neither_branch_sees_the_other_write_to_an_array_operand(run):
    def bump(counts):
        counts[0] += 1
        return counts

    counts = np.zeros(1)
    assert run(lambda p: rt.cond(p, bump, bump, counts))(rt.asarray(False)).tolist() == [1]
    assert counts[0] == 0
