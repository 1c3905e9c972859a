"""Arrays to and from other libraries by DLPack."""

from typing import Any

import numpy as np

from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array, read_only
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite.errors import DeviceNotFoundError

_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13


def code_of(device: Device) -> tuple[int, int]:
    return (_CUDA, device.index) if isinstance(device._backend, CuPyBackend) else (_CPU, 0)


def export(
    array: Array,
    device: Device,
    stream: int | None,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    backend, here = device._backend, code_of(device)
    there = here if wanted is None else (int(wanted[0]), wanted[1])
    if there not in (here, (_CPU, 0)):
        raise BufferError(f"DLPack: a tensor on {device} goes to that device or to the CPU, not to {there}.")
    if device._is_proxy:
        if copy is False:
            raise BufferError(f"DLPack(copy=False): a tensor on {device} can only be exported as a copy.")
        return backend.download(array).__dlpack__(max_version=max_version)
    # PyTorch aborts on a negative stride, and before version 1 the protocol cannot say "read-only".
    is_unprotected = here[0] == _CPU and (max_version is None or max_version[0] < 1)
    must_copy = there != here or min(array.strides, default=0) < 0 or is_unprotected
    if must_copy and copy is False:
        raise BufferError(f"DLPack(copy=False): this tensor on {device} can only be exported as a copy.")
    if isinstance(backend, CuPyBackend) and there == here:
        return backend.to_dlpack(backend.run(array.copy) if copy or must_copy else array, stream, max_version)
    if there != here:
        host = backend.download(array)
    elif copy or must_copy:
        host = array.copy()
    else:
        host = read_only(array)
    return host.__dlpack__(max_version=max_version)


def take_in(producer: Any, target: Device | None, copy: bool | None) -> tuple[Array, Device]:
    """The producer's array, and the device on which it lies."""
    kind, index = producer.__dlpack_device__()
    if kind in (_CPU, _CUDA_PINNED):
        host = np.from_dlpack(producer)
        if target is not None and target._is_host:
            return host.copy() if copy else host, target
        # An upload is queued, so it must not read memory that its owner is free to change.
        return host.copy() if copy or target is not None else host, manager.cpu(0)
    if kind not in (_CUDA, _CUDA_MANAGED):
        raise BufferError(f"from_dlpack: the array lies on a device of DLPack type {int(kind)}, not a CPU or CUDA one.")
    device = manager.gpus().get(index)
    if device is None:
        raise DeviceNotFoundError(f"from_dlpack: the array lies on gpu:{index}. {manager.find_gpus().problem}")
    backend = device._backend
    assert isinstance(backend, CuPyBackend)
    array = backend.from_dlpack(producer)
    if copy or target not in (None, device):
        # The producer's stream is not known, so only a wait keeps its next write out of the copy.
        array = backend.run(array.copy)
        backend.synchronize()
    return array, device
