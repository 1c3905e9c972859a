"""Devices that users and other packages supply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, final

import numpy as np

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Spec, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.eager import run_kernel
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._devices.collectives import Collective
from tensorrt_lite._devices.held import ProxyArray
from tensorrt_lite._devices.moving import moved_params
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array, HostArray, Proxy, read_only
from tensorrt_lite._runtime.device import KINDS, Device, new_device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DeviceLostError, KernelError, UnsupportedError

_NAME = re.compile(r"([a-z][a-z0-9_]{0,63})(?::([0-9]{1,9}))?")
_RESERVED = (*KINDS, "auto", "device", "job", "parallel", "physical_device", "replica", "task")
_registering = new_lock()


@final
class DeviceOp:
    """One op, as a custom device is handed it."""

    name: str
    """The primitive's name, or "user." and the name of an op of `define_op`."""
    params: Mapping[str, Any]
    """Its static arguments."""
    outputs: tuple[Spec, ...]
    """The `shape` and `dtype` of each result."""

    def __init__(self, op: Op, params: Params, outputs: Sequence[Spec]) -> None:
        self._op, self._params = op, params
        # With the prefix, a device cannot take a user's op for the primitive of that name.
        self.name = f"user.{op.name}" if isinstance(op, UserOp) else op.name
        self.params = MappingProxyType(params["options"].keywords if isinstance(op, UserOp) else params)
        self.outputs = tuple(outputs)

    def run(self, *arrays: HostArray) -> list[HostArray]:
        """The results, computed on the CPU. They may share memory with `arrays`."""
        host = manager.cpu(0)
        return list(run_kernel(self._op, arrays, moved_params(self._params, host), host))

    def __repr__(self) -> str:
        return f"<{self.name} giving {', '.join(map(describe, self.outputs))}>"


class CustomDevice(ABC):
    """A device of your own. It keeps each tensor under a handle, which may be any object and never changes value.

    Its methods are called one at a time, from any thread. A handle is dropped when its tensor is.
    """

    @abstractmethod
    def copy_in(self, array: HostArray) -> Any:
        """A handle for the numbers of a read-only NumPy array, which may be kept."""

    @abstractmethod
    def copy_out(self, handle: Any) -> HostArray:
        """The numbers as a NumPy array, with the shape and dtype that they came in or were computed with."""

    @entry_point
    def execute(self, op: DeviceOp, inputs: Sequence[Any]) -> Sequence[Any]:
        """A handle for each of `op.outputs`. This version goes through the CPU: call it for ops that you lack."""
        return [self.copy_in(read_only(result)) for result in op.run(*map(self.copy_out, inputs))]

    def close(self) -> None:  # noqa: B027
        """Called once, at exit, after the last op."""

    def _register(self, name: str) -> Device:
        return register_device(name, self)


@final
class _CustomBackend(Proxy):
    def __init__(self, name: str, device: CustomDevice) -> None:
        self.description = type(device).__name__
        self._name, self._device = name, device
        self._lock = new_lock()
        self._is_closed = False

    def upload(self, host: HostArray) -> Array:
        with self._lock:
            return ProxyArray(host, self._device.copy_in(read_only(np.asarray(host))))

    def download(self, array: Array) -> HostArray:
        with self._lock:
            self.check_usable()
            host = np.array(self._device.copy_out(array.content))
        if (host.shape, host.dtype) != (array.shape, array.dtype):
            raise KernelError(f"copy_out of {self._name} gave {describe(host)} for a tensor of {describe(array)}.")
        return host

    def execute(self, op: Op, arrays: Sequence[Array], params: Params) -> Sequence[Array]:
        inputs = [x if type(x) is ProxyArray else self.upload(x) for x in arrays]
        if isinstance(op, Collective):
            return [op.kernel(None, *inputs, **params)]
        specs = [Spec(like.shape, like.dtype) for like in op.specs(inputs, params)]
        with self._lock:
            handles = self._device.execute(DeviceOp(op, params, specs), [x.content for x in inputs])
        if not isinstance(handles, list | tuple) or len(handles) != len(specs):
            got = f"{len(handles)}" if isinstance(handles, list | tuple) else f"a {type(handles).__name__}"
            raise KernelError(f"execute of {self._name} must give a list of {len(specs)} for {op.name}, got {got}.")
        return list(map(ProxyArray, specs, handles))

    def memory_stats(self) -> dict[str, int]:
        raise UnsupportedError(f"memory_stats: {self._name} is a custom device, whose memory is its own affair.")

    def check_usable(self) -> None:
        if self._is_closed:
            raise DeviceLostError(f"{self._name} has been closed.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._device.close()


def register_device(name: str, device: CustomDevice) -> Device:
    """Make `device` available as `name`, such as "npu" or "npu:1", for the life of the process."""
    if not isinstance(device, CustomDevice):
        got = f"the class {device.__name__}" if isinstance(device, type) else type(device).__name__
        raise ArgumentTypeError(f"register_device: expected an instance of a subclass of CustomDevice, got {got}.")
    match = _NAME.fullmatch(name.strip().lower()) if isinstance(name, str) else None
    if match is None or match[1] in _RESERVED:
        raise ArgumentError(
            f"register_device: {name!r} cannot name a custom device. A name is a word with an optional index, "
            f"such as 'npu' or 'npu:1', and none of {', '.join(_RESERVED)}."
        )
    kind, index = match[1], int(match[2] or 0)
    full_name = f"{kind}:{index}"
    with _registering:
        if full_name in manager.named:
            raise ArgumentError(f"register_device: there is a device {full_name} already. Choose another index.")
        if any(getattr(other._backend, "_device", None) is device for other in list(manager.named.values())):
            raise ArgumentError(f"register_device: this {type(device).__name__} has a name already. Make another.")
        backend = _CustomBackend(full_name, device)
        manager.named[full_name] = registered = new_device(kind, index, backend)
    manager.adopt(registered)
    manager.close_at_exit(backend.close)
    return registered
