"""Waiting for queued work."""

from typing import Any, TypeVar

from tensorrt_lite._base import tree as nests
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime import failures, manager
from tensorrt_lite.errors import DeviceLostError

Tree = TypeVar("Tree")


def _values(tree: Any) -> list[Value]:
    return [leaf._value for leaf in nests.flatten(tree)[0] if isinstance(leaf, Tensor)]


def _wait_for(values: list[Value]) -> None:
    for value in values:
        if not isinstance(value.data, Abstract):
            value.wait()
    for device in {value.device for value in values}:
        if device is not None:
            device._backend.synchronize()


def synchronize(*tensors: Any) -> None:
    """Wait for these tensors (or nests of them), and raise if one has failed.

    With none, wait for every device, and raise the oldest error of this thread's ops that nobody has seen.
    """
    if tensors:
        _wait_for(_values(tensors))
        return
    manager.drain()
    failures.raise_unseen()
    for device in manager.devices_in_use():
        try:
            device._backend.check_usable()
        except DeviceLostError:
            continue  # Its loss is raised by whatever uses it, and must not stop the other devices.
        device._backend.synchronize()


async def ready(tree: Tree) -> Tree:
    """Wait for a nest of tensors without blocking the event loop, and return it."""
    import asyncio

    await asyncio.to_thread(_wait_for, _values(tree))
    return tree
