"""Devices and their names."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._runtime import timeline
from tensorrt_lite._runtime.backend import Array, Backend, Proxy
from tensorrt_lite._runtime.executor import Executor
from tensorrt_lite.errors import ArgumentTypeError, DeviceNotFoundError


class Device:
    """A place where ops run, as `devices()` and a tensor's `.device` give it. `str` gives its name.

    Each exists once in a process, so devices compare by identity.
    """

    __slots__ = ("__weakref__", "_backend", "_backlog", "_executor", "_is_host", "_is_proxy", "_task", "index", "kind")

    kind: str
    """One of "cpu", "gpu", "parallel", or the word that a custom device was registered under."""
    index: int
    """Its number among the devices of its kind and task."""

    # How many values a tensor here holds side by side.
    _width = 1

    @entry_point
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Device is not called directly. Pass a name such as 'gpu:0', or see devices().")

    def _set_up(self, kind: str, index: int, backend: Backend, task: str = "") -> None:
        self.kind = kind
        self.index = index
        self._backend = backend
        self._task = task
        self._is_proxy = isinstance(backend, Proxy)
        self._is_host = kind == "cpu" and not self._is_proxy
        self._executor = Executor(str(self))
        # Empty while the device is idle, which is all that a shortcut asks of it.
        self._backlog = self._executor.backlog

    def __str__(self) -> str:
        return f"{self._task}/device:{self.kind}:{self.index}" if self._task else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<Device {self}>"

    def __copy__(self) -> "Device":
        return self

    def __deepcopy__(self, memo: Any) -> "Device":
        return self


def new_device(kind: str, index: int, backend: Backend, task: str = "") -> Device:
    device = object.__new__(Device)
    device._set_up(kind, index, backend, task)
    return device


def preferred(devices: Iterable[Device]) -> Device | None:
    """A parallel device wins over the others, those over the host, and then the first."""
    return min(devices, key=lambda device: (device.kind != "parallel", device._is_host), default=None)


def widest(first: Any, *others: Device | None) -> Any:
    """`first`, unless only one of the others is parallel. What has met a parallel tensor may differ by component."""
    return next((device for device in (first, *others) if device is not None and device._width > 1), first)


def transfer(array: Array, source: Device | None, destination: Device) -> Array:
    """Move an array that nobody will change. No source means data of the host."""
    if source is destination:
        return array
    # Host data is on a CPU already, and a download has a span of its own.
    if timeline.current is None or (destination._is_host and (source is None or not source._is_host)):
        return _bring(array, source, destination)
    with timeline.span("copy", f"copy {source or 'host'} to {destination}", bytes=array.nbytes):
        return _bring(array, source, destination)


def _bring(array: Array, source: Device | None, destination: Device) -> Array:
    return destination._backend.upload(array) if source is None else destination._backend.fetch(array, source._backend)


class DeviceName(NamedTuple):
    """A name as the user wrote it. What they left out is None."""

    kind: str | None
    number: int | None
    job: str | None
    task: int | None


KINDS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}
_TASK_FIELD = re.compile(r"(job):([a-z_]\w*)|(replica|task):([0-9]{1,9})")
_DEVICE_FIELD = re.compile(r"(?:(?:physical_)?device:)?([a-z][a-z0-9_]*)(?::([0-9]{1,9}|\*))?")


def parse_name(name: str, is_kind: Callable[[str], bool]) -> DeviceName:
    """Read `gpu`, `cuda:0`, `/CPU:1`, `/job:localhost/replica:0/task:0/device:GPU:0` and the like."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A device is given by a name such as 'cpu:0' or 'gpu:1', got {name!r}.")
    task: dict[str, str] = {}
    kind = index = None
    for field in filter(None, name.strip().lower().split("/")):
        if (match := _TASK_FIELD.fullmatch(field)) and (match[1] or match[3]) not in task:
            task[match[1] or match[3]] = match[2] or match[4]
        elif (match := _DEVICE_FIELD.fullmatch(field)) and kind is None and (match[1] in KINDS or is_kind(match[1])):
            kind = KINDS.get(match[1], match[1])
            index = None if match[2] in (None, "*") else int(match[2])
        else:
            raise DeviceNotFoundError(
                f"{name!r} is not a device name: cannot read {field!r}. "
                "Names look like 'cpu', 'cpu:1', 'gpu:0', 'cuda:0' or '/device:GPU:0'."
            )
    if int(task.get("replica", 0)):
        # No job has a second replica, so this names no device.
        return DeviceName(kind, index, "", None)
    return DeviceName(kind, index, task.get("job"), int(task["task"]) if "task" in task else None)
