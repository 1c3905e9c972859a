"""Ops whose kernels are a test's own code, so that it can prove an order of events without a clock."""

import contextlib
import itertools
import threading

from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import REGISTRY, Op
from tensorrt_lite._runtime.executor import Task

# Only a failing test waits this long.
PATIENCE = 20

_numbers = itertools.count()


def hook(action, x, *, backward=None):
    """An op that calls `action` in its kernel and passes `x` on. Its gradient does so with `backward`."""

    def kernel(xp, array):
        action()
        return array

    op = Op(
        f"hook{next(_numbers)}",
        infer=lambda x: Spec(x.shape, x.dtype),
        kernel=kernel,
        vjp=[lambda g: hook(backward, g)],
    )
    del REGISTRY[op.name]
    return apply(op, x)


class Gate:
    """Holds up a device's executor until it is opened, at the latest by leaving its `with` block."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()

    def open(self):
        self._opened.set()

    def block(self):
        self._reached.set()
        assert self._opened.wait(PATIENCE), "the gate was never opened"

    def hold(self, x):
        """Queue an op that passes `x` on once the gate is open, and return when its kernel has started."""
        result = hook(self.block, x)
        assert self._reached.wait(PATIENCE), "the op never started"
        return result


@contextlib.contextmanager
def on_wait(action):
    """Call `action` whenever this thread is about to wait for an unfinished op."""
    wait, thread = Task.wait, threading.current_thread()

    def watched(task):
        if threading.current_thread() is thread and not task.done:
            action()
        wait(task)

    Task.wait = watched
    try:
        yield
    finally:
        Task.wait = wait
