"""Waiting for queued work."""

import contextlib
from typing import Any, TypeVar

from tensorrt_lite._base import tree as pytrees
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime import failures, manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending, Task

Tree = TypeVar("Tree")


def _values(tree: Any) -> list[Value]:
    return [leaf._value for leaf in pytrees.flatten(tree)[0] if isinstance(leaf, Tensor)]


def _wait_for(values: list[Value]) -> set[Device]:
    """Wait for the ops behind `values`. Returns the devices whose streams may still be at work on them."""
    for value in values:
        if not isinstance(value.data, Abstract):
            value.result()
    return {value.device for value in values if value.device is not None}


def synchronize(*tensors: Any) -> None:
    """Wait for these tensors (or pytrees of them), and raise if one has failed.

    With none, wait for every device, and raise the oldest error of this thread's ops that nobody has seen.
    """
    if tensors:
        for device in _wait_for(_values(tensors)):
            device._backend.synchronize()
        return
    if manager.is_at_rest():
        return
    manager.drain()
    failures.raise_unseen()
    manager.wait_for_streams()


async def _finished(task: Task) -> None:
    # Waiting on a thread instead would use up the loop's pool, and outlive an await that is given up.
    import asyncio

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(event.set)

    task.when_done(wake)
    await event.wait()


async def ready(tree: Tree) -> Tree:
    """Wait for a pytree of tensors without blocking the event loop, and return it."""
    import asyncio

    values = _values(tree)
    for value in values:
        if type(data := value.data) is Pending and (task := data.running) is not None:
            await _finished(task)
    for device in {value.device for value in values}:
        if device is not None and not device._backend.is_idle():
            await asyncio.to_thread(device._backend.synchronize)
    _wait_for(values)
    return tree
