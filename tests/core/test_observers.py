"""Observers are links of the chain: each one turns the shortcuts off, and sees every op that runs."""

import threading

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.interpreter import Observer
from tensorrt_lite._core.scope import Override, current_scope


class Names(Observer):
    def __init__(self):
        self.seen = []

    def apply(self, run, op, *rest):
        self.seen.append(op.name)
        return run(op, *rest)


@pytest.mark.parametrize("block", [rt.check_numerics, rt.CancellationManager, lambda: rt.transfer_guard("raise")])
def test_an_observer_turns_the_shortcuts_off_for_its_block(block):
    with rt.GradientTape():
        with block():
            assert current_scope().shortcut_below == 0
        assert current_scope().shortcut_below == rt.current_context().inline_below


def test_a_profile_reaches_a_block_that_another_thread_has_open(tmp_path):
    x, steps, limits = rt.ones(3), threading.Barrier(2, timeout=30), []

    def work():
        with rt.device("cpu"):
            steps.wait()
            steps.wait()
            rt.tanh(x)
            steps.wait()
            steps.wait()
            limits.append(current_scope().shortcut_below)

    thread = threading.Thread(target=work)
    thread.start()
    steps.wait()
    with rt.profile(tmp_path / "trace.json") as profile:
        steps.wait()
        steps.wait()
    steps.wait()
    thread.join()
    assert [row.op for row in profile.rows] == ["tanh"]
    assert limits == [rt.current_context().inline_below]


@pytest.mark.parametrize(
    "transform", [rt.grad, lambda f: rt.vmap(rt.grad(f)), lambda f: lambda x: rt.jvp(f, (x,), (x,))]
)
def test_an_observer_sees_the_ops_of_rules(transform):
    x, names = rt.asarray(np.ones((2, 3))), Names()
    with Override(own_observers=(names,)):
        transform(lambda x: rt.sum(rt.sin(x)))(x)
    assert {"sin", "cos"} <= set(names.seen)


def test_an_observer_sees_a_write_in_place():
    x, names = rt.asarray(np.zeros(1 << 14)), Names()
    address = x.numpy(copy=False).ctypes.data
    with Override(own_observers=(names,)):
        x[3] = 1.0
    assert names.seen and x.numpy(copy=False).ctypes.data == address and x.numpy().sum() == 1
