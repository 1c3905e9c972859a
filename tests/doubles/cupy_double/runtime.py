"""`cupy.cuda.runtime`: devices, queries and copies between raw addresses."""

import ctypes
import operator
from functools import partial

import numpy as np

from .errors import CUDARuntimeError

_KINDS = {"memcpyHostToDevice": 1, "memcpyDeviceToHost": 2, "memcpyDeviceToDevice": 3}


def getDeviceCount(gpu):
    if gpu.device_count_error:
        raise CUDARuntimeError(gpu.device_count_error)
    return gpu.devices


def getDevice(gpu):
    getDeviceCount(gpu)
    return gpu.thread.device


def setDevice(gpu, device):
    gpu.cupy.cuda.Device(device).use()


def getDeviceProperties(gpu, device):
    if not 0 <= device < getDeviceCount(gpu):
        raise CUDARuntimeError(101)
    major, minor = divmod(int(gpu.compute_capability), 10)
    return {
        "name": b"CuPy test double",
        "major": major,
        "minor": minor,
        "totalGlobalMem": gpu.capacity,
        "multiProcessorCount": 2,  # Few, so that small inputs already go round a grid-stride loop.
    }


def deviceGetPCIBusId(gpu, device):
    gpu.check(device)
    return gpu.bus_ids[device]


def deviceSynchronize(gpu):
    gpu.synchronize_device(gpu.thread.device)


def eventQuery(gpu, event):
    found = gpu.events.get(event)
    return 400 if found is None else found._query()


def streamQuery(gpu, stream):
    queue = gpu.queue_at(stream)
    return gpu.poll(queue, queue.queued)


def _locate(gpu, ptr, size, *, on_device):
    """The chunk and the bytes at an address. Pageable host memory has no chunk."""
    with gpu:
        chunk = gpu.heap.find(operator.index(ptr))
    if not ptr or on_device != bool(chunk and chunk.owner):
        raise CUDARuntimeError(1)._because(f"{ptr:#x} is not {'device' if on_device else 'host'} memory")
    if chunk is None:
        return None, np.frombuffer((ctypes.c_ubyte * size).from_address(int(ptr)), np.uint8)
    if chunk.is_released or (view := chunk.view(ptr, size, np.uint8)) is None:
        raise CUDARuntimeError(1)._because(f"{size} bytes at {ptr:#x} are not inside one allocation")
    return chunk, view


def memcpyAsync(gpu, dst, src, size, kind, stream):
    queue = gpu.queue_at(stream)
    if kind not in _KINDS.values():
        raise CUDARuntimeError(1)
    if not size:
        return
    to, target = _locate(gpu, dst, size, on_device=kind != 2)
    origin, source = _locate(gpu, src, size, on_device=kind != 1)
    # Only pinned memory is copied in the background. A pageable source is staged, a pageable target waited for.
    if queue.capture and None in (to, origin):
        raise queue.capture.invalidate(900)
    work = partial(np.copyto, target, source if origin else source.copy())
    gpu.enqueue(queue, work, [chunk for chunk in (to, origin) if chunk], {1: "upload", 2: "download"}.get(kind))
    if to is None:
        gpu.synchronize(queue)


def memcpyPeerAsync(gpu, dst, dstDevice, src, srcDevice, size, stream):
    queue = gpu.queue_at(stream)
    if queue.capture:
        raise queue.capture.invalidate(900)
    for ptr, device in ((dst, dstDevice), (src, srcDevice)):
        gpu.check(device)
        if size and _locate(gpu, ptr, size, on_device=True)[0].device != device:
            raise CUDARuntimeError(1)._because(f"{ptr:#x} is not on device {device}")
    memcpyAsync(gpu, dst, src, size, _KINDS["memcpyDeviceToDevice"], stream)


def memsetAsync(gpu, ptr, value, size, stream):
    queue = gpu.queue_at(stream)
    if size:
        chunk, target = _locate(gpu, ptr, size, on_device=True)
        if chunk.device != queue.device:
            raise CUDARuntimeError(1)._because(f"{ptr:#x} is not on the stream's device")
        gpu.enqueue(queue, partial(target.fill, value & 0xFF), [chunk])


def bind(gpu):
    devices = (getDeviceCount, getDevice, setDevice, getDeviceProperties, deviceGetPCIBusId, deviceSynchronize)
    functions = (*devices, eventQuery, streamQuery, memcpyAsync, memcpyPeerAsync, memsetAsync)
    return {"CUDARuntimeError": CUDARuntimeError, **_KINDS, **{f.__name__: partial(f, gpu) for f in functions}}
