"""Devices and their names."""

import re
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple, final

from tensorrt_lite._runtime import timeline
from tensorrt_lite._runtime.backend import Array, Backend
from tensorrt_lite._runtime.executor import Executor
from tensorrt_lite.errors import ArgumentTypeError, DeviceNotFoundError


@final
class Device:
    """A place where ops run. Each exists once in a process, so devices compare by identity."""

    __slots__ = ("_backend", "_backlog", "_executor", "index", "kind")

    def __init__(self, kind: str, index: int, backend: Backend) -> None:
        self.kind = kind
        self.index = index
        self._backend = backend
        self._executor = Executor(str(self))
        self.follow_profile()

    def follow_profile(self) -> None:
        """Shortcuts pass by a device with a backlog. Under a profile it seems to have one, in every thread."""
        self._backlog: Sized = self._executor.backlog if timeline.current is None else ("a profile",)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<Device {self}>"

    def __copy__(self) -> "Device":
        return self

    def __deepcopy__(self, memo: Any) -> "Device":
        return self


def preferred(devices: Iterable[Device]) -> Device | None:
    """An accelerator wins over the host, and then the first."""
    return min(devices, key=lambda device: device.kind == "cpu", default=None)


def transfer(array: Array, source: Device | None, destination: Device) -> Array:
    """Move an array that nobody will change. No source means data of the host."""
    if source is destination:
        return array
    # Host data is on a CPU already, and a download has a span of its own.
    if timeline.current is None or (destination.kind == "cpu" and (source is None or source.kind != "cpu")):
        return _bring(array, source, destination)
    with timeline.span("copy", f"copy {source or 'host'} to {destination}", bytes=array.nbytes):
        return _bring(array, source, destination)


def _bring(array: Array, source: Device | None, destination: Device) -> Array:
    return destination._backend.upload(array) if source is None else destination._backend.fetch(array, source._backend)


class DeviceName(NamedTuple):
    """A name as the user wrote it. What they left out is None."""

    kind: str | None
    number: int | None
    is_local: bool


_KINDS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}
_LOCAL_TASK = {"job": "localhost", "replica": "0", "task": "0"}
_TASK_FIELD = re.compile(r"(job):([a-z_]\w*)|(replica|task):([0-9]+)")
_DEVICE_FIELD = re.compile(r"(?:(?:physical_)?device:)?([a-z]+)(?::([0-9]{1,9}|\*))?")


def parse_name(name: str) -> DeviceName:
    """Read `gpu`, `cuda:0`, `/CPU:1`, `/job:localhost/replica:0/task:0/device:GPU:0` and the like."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A device is given by a name such as 'cpu:0' or 'gpu:1', got {name!r}.")
    task: dict[str, str] = {}
    kind = index = None
    for field in filter(None, name.strip().lower().split("/")):
        if (match := _TASK_FIELD.fullmatch(field)) and (match[1] or match[3]) not in task:
            task[match[1] or match[3]] = match[2] or match[4]
        elif (match := _DEVICE_FIELD.fullmatch(field)) and match[1] in _KINDS and kind is None:
            kind = _KINDS[match[1]]
            index = None if match[2] in (None, "*") else int(match[2])
        else:
            raise DeviceNotFoundError(
                f"{name!r} is not a device name: cannot read {field!r}. "
                "Names look like 'cpu', 'cpu:1', 'gpu:0', 'cuda:0' or '/device:GPU:0'."
            )
    return DeviceName(kind, index, task.items() <= _LOCAL_TASK.items())
