"""Branches and loops under every ordered pair of transforms, against Python's own, and when they are stopped."""

import itertools
import threading

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.core.test_memory import peak_bytes
from tests.ops.test_rules import TRANSFORMS
from tests.support import assert_all_close, run_python


class Python:
    """The oracle, which reads its predicates and unrolls its loops."""

    @staticmethod
    def cond(predicate, if_true, if_false):
        return if_true() if predicate else if_false()

    @staticmethod
    def while_loop(test, body, state):
        while test(state):
            state = body(state)
        return state

    @staticmethod
    def scan(step, state, xs, checkpoint=False):
        ys = []
        for x in xs:
            state, y = step(state, x)
            ys.append(y)
        return state, rt.stack(ys)


# `vmap` runs these on x and on 1.01 x, which take different branches and numbers of steps.
def branch(flow, x, w):
    return list(flow.cond(x[0] > 0.502, lambda: (rt.sin(x * w), w * 1), lambda: (x * x[1], rt.exp(w))))


def repeat(flow, x, w):
    def body(state):
        clock, a, b = state
        return clock * 1.5, rt.sin(a * w) + b, a * 0.5

    return list(flow.while_loop(lambda state: state[0] < 1.13, body, (x[0], x, rt.zeros(2))))


def recur(flow, x, w, checkpoint=False):
    def step(state, row):
        a, b = state
        return (rt.tanh(b * w + row), a * x[0]), rt.sum(a * row)

    (a, _), ys = flow.scan(step, (rt.zeros(2), x), rt.stack([x, w, x * w, -x, w * w]), checkpoint=checkpoint)
    return [a, ys]


def checkpointed(flow, x, w):
    return recur(flow, x, w, checkpoint=True)


def nested(flow, x, w):
    def step(state, row):
        grown = flow.while_loop(lambda y: y[0] < 0.503, lambda y: y + row * row * 0.01, state)
        return flow.cond(row[1] > 0, lambda: grown * w, lambda: rt.cos(grown)), grown

    return list(flow.scan(step, x, rt.stack([w, -w])))


PROGRAMS = [branch, repeat, recur, checkpointed, nested]
X, W = np.array([0.5, -0.7]), np.array([0.9, 0.4])


def under(transforms, side, function):
    for name in reversed(transforms):
        function = TRANSFORMS[name][side](function)
    return function(rt.asarray(X), rt.asarray(W))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
@pytest.mark.parametrize("pair", list(itertools.product(["reverse", "forward", "vmap"], repeat=2)), ids="-of-".join)
def test_every_ordered_pair_of_transforms(program, pair):
    expected = under(pair, 1, lambda x, w: program(Python, x, w))
    for transforms in (pair, ("function", *pair), (*pair, "function")):
        actual = under(transforms, 0, lambda x, w: program(rt, x, w))
        assert_all_close(actual, expected, ulps=4096, floor=1, label=" of ".join(transforms))


@pytest.mark.parametrize(
    "f",
    [
        lambda z, w: rt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, rt.sin(s[1] * w.conj())), (0, z))[1],
        lambda z, w: rt.scan(lambda s, row: (rt.sin(s * row.conj()), abs(s)), z, rt.stack([w] * 5), checkpoint=True),
    ],
)
def test_complex_derivatives_of_traced_loops_match_finite_differences(f):
    rt.check_gradients(rt.function(f), [X + 0.2j, W - 0.1j], order=2, traced=False)


def test_a_state_that_no_result_depends_on_adds_no_nan():
    def f(x):
        return rt.scan(lambda s, _: ((s[0] * 2, rt.sqrt(s[1])), None), (x, x * 0), length=3)[0][0]

    assert rt.function(rt.grad(f))(rt.ones(())) == 8


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_checkpoints_keep_few_states(run):
    def peak(checkpoint):
        gradient = run(
            rt.grad(lambda x: rt.scan(lambda x, _: (rt.sin(x), None), x, length=400, checkpoint=checkpoint)[0].sum())
        )
        x = rt.ones(8000)
        rt.synchronize(gradient(x))
        return peak_bytes(lambda: gradient(x))

    assert peak(True) < peak(False) / 5


def test_cancelling_stops_a_loop_that_is_running():
    started = threading.Event()
    note = rt.define_op("note_start", lambda x: started.set() or x)
    with rt.Context("cpu", inline_below=0), rt.CancellationManager() as manager:
        result = rt.function(lambda x: rt.while_loop(lambda x: x[0] > 0, note, x))(rt.ones(2))
        assert started.wait(60)
        manager.cancel()
        with pytest.raises(rt.errors.CancelledError):
            result.numpy()


@pytest.mark.parametrize("inline_below", [0, 1000])
def test_ctrl_c_stops_an_endless_loop_and_leaves_the_runtime_usable(inline_below):
    result = run_python(
        f"""
        import os, signal, threading
        import tensorrt_lite as rt

        rt.set_default_context(rt.Context("cpu", inline_below={inline_below}))
        loop = rt.function(lambda x: rt.while_loop(lambda x: x[0] > 0, lambda x: x + 1, x))
        rt.synchronize(loop(rt.zeros(2)))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            loop(rt.ones(2)).numpy()
        except KeyboardInterrupt:
            print((rt.ones(()) + 1).item())
        """
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "2.0\n", "")
