"""The stubs of `cupy_backends.cuda.api.runtime`, under its names."""

import ctypes

from tests.doubles.dry_cupy import status
from tests.doubles.dry_cupy.memory import CAPACITY, Memory
from tests.doubles.dry_cupy.streams import RELAXED_MODE, Event, Stream, Streams

# An H100's, as (property, attribute, value).
_LIMITS = [
    ("major", 75, 9),
    ("minor", 76, 0),
    ("maxThreadsPerBlock", 1, 1024),
    ("sharedMemPerBlock", 8, 48 * 2**10),
    ("warpSize", 10, 32),
    ("regsPerBlock", 12, 2**16),
    ("multiProcessorCount", 16, 132),
    ("l2CacheSize", 38, 50 * 2**20),
    ("maxThreadsPerMultiProcessor", 39, 2048),
    ("unifiedAddressing", 41, 1),
    ("sharedMemPerBlockOptin", 97, 227 * 2**10),
]
MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_ATTRIBUTES = {attribute: value for _, attribute, value in _LIMITS} | dict(enumerate(MAX_BLOCK + MAX_GRID, start=2))
_DIRECTIONS = ["h2h", "h2d", "d2h", "d2d"]  # In the order of cudaMemcpyKind, whose next value means any.
_UNREGISTERED, _PINNED, _DEVICE = range(3)


def _status_of(check, handle):
    """Queries return their status instead of raising it."""
    try:
        check(handle)
    except RuntimeError as error:
        return error.status
    return 0


class Runtime:
    def __init__(self, log, devices):
        self._log = log
        self._devices = devices
        self.memory = Memory(log)
        self.streams = Streams(log)
        self.streamDestroy = self.eventDestroy = self.graphDestroy = self.graphExecDestroy = self.streams.destroy
        self.streamSynchronize = self.streams.synchronize
        self.deviceSynchronize = self.streams.synchronize_device
        self.eventRecord = self.streams.record
        self.streamEndCapture = self.streams.end_capture
        self.graphLaunch = self.streams.launch_graph

    def _ensure_context(self):
        pass

    def _check_device(self, device):
        if not 0 <= device < self._devices:
            raise status.runtime_error(status.INVALID_DEVICE)

    def driverGetVersion(self):
        return 13000

    def getDeviceCount(self):
        return self._devices

    def getDevice(self):
        return self.streams.current.device

    def setDevice(self, device):
        self._check_device(device)
        self.streams.current.device = device

    def deviceGetAttribute(self, attribute, device):
        self._check_device(device)
        return _ATTRIBUTES.get(attribute, 0)

    def getDeviceProperties(self, device):
        self._check_device(device)
        sizes = {"totalGlobalMem": CAPACITY, "maxThreadsDim": MAX_BLOCK, "maxGridSize": MAX_GRID}
        return {"name": b"Dry GPU", **sizes, **{name: value for name, _, value in _LIMITS}}

    def deviceCanAccessPeer(self, device, peer):
        # Without peer access, an operand on the wrong device is an error instead of a warning.
        return 0

    def memGetInfo(self):
        return self.memory.available(self.getDevice()), CAPACITY

    def malloc(self, size):
        self.streams.require_relaxed()
        return self.memory.allocate(size, self.getDevice())

    def hostAlloc(self, size, flags):
        self.streams.require_relaxed()
        return self.memory.allocate(size, None)

    def free(self, address):
        self.streams.require_relaxed()
        self.memory.free(address)

    freeHost = free

    def pointerGetMemoryType(self, address):
        block = self.memory.find(address)
        return _UNREGISTERED if block is None else _PINNED if block.device is None else _DEVICE

    def pointerGetAttributes(self, address):
        from cupy_backends.cuda.api.runtime import PointerAttributes

        kind = self.pointerGetMemoryType(address)
        device = {_UNREGISTERED: -2, _PINNED: self.getDevice(), _DEVICE: self.memory.device_of(address)}[kind]
        on_device, on_host = (0 if kind == _UNREGISTERED else address), (0 if kind == _DEVICE else address)
        return PointerAttributes(device, on_device, on_host, kind)

    def memcpyAsync(self, destination, source, size, kind, stream):
        if not size:
            return
        origin, target = (self.memory.device_of(address, size) for address in (source, destination))
        actual = 2 * (origin is not None) + (target is not None)
        if kind not in (actual, len(_DIRECTIONS)):
            raise status.runtime_error(status.INVALID_VALUE)
        direction = "peer" if _DIRECTIONS[actual] == "d2d" and origin != target else _DIRECTIONS[actual]
        known = [address for address in (source, destination) if self.memory.find(address)]

        def copy():
            # By the time that a graph is launched, its memory may be gone.
            if not all(self.memory.find(address, size) for address in known):
                raise status.runtime_error(status.INVALID_VALUE)
            ctypes.memmove(destination, source, size)

        fields = {"bytes": size, "destination": destination, "source": source, "pinned": len(known) == 2}
        self.streams.submit(stream, "copy", copy, direction=direction, **fields)

    def memcpy(self, destination, source, size, kind):
        self.memcpyAsync(destination, source, size, kind, 0)
        if None in (self.memory.device_of(source), self.memory.device_of(destination)):
            self.streams.synchronize(0)

    def memcpyPeerAsync(self, destination, target, source, origin, size, stream):
        if size and (self.memory.device_of(destination), self.memory.device_of(source)) != (target, origin):
            raise status.runtime_error(status.INVALID_VALUE)
        self.memcpyAsync(destination, source, size, _DIRECTIONS.index("d2d"), stream)

    def memcpyPeer(self, destination, target, source, origin, size):
        self.memcpyPeerAsync(destination, target, source, origin, size, 0)

    def memsetAsync(self, address, value, size, stream):
        def check():
            if not self.memory.find(address, size):
                raise status.runtime_error(status.INVALID_VALUE)

        def fill():
            check()
            ctypes.memset(address, value, size)

        if size:
            check()
            self.streams.submit(stream, "memset", fill, bytes=size, destination=address)

    def memset(self, address, value, size):
        self.memsetAsync(address, value, size, 0)

    def streamCreateWithPriority(self, flags=0, priority=0):
        return self.streams.register(Stream(self.getDevice(), flags, priority))

    streamCreate = streamCreateWithFlags = streamCreateWithPriority

    def streamGetFlags(self, stream):
        return self.streams.stream(stream).flags

    def streamGetPriority(self, stream):
        return self.streams.stream(stream).priority

    def streamQuery(self, stream):
        return _status_of(self.streams.require_not_capturing, stream)

    def streamWaitEvent(self, stream, event, flags=0):
        self.streams.wait(stream, event)

    def streamBeginCapture(self, stream, mode=RELAXED_MODE):
        self.streams.begin_capture(stream, mode)

    def streamIsCapturing(self, stream):
        capture = self.streams.stream(stream).capture
        if capture and not capture.valid:
            raise RuntimeError("the stream was capturing, but an error has invalidated the capture sequence")
        return capture is not None

    def eventCreateWithFlags(self, flags=0):
        return self.streams.register(Event(self.getDevice()))

    eventCreate = eventCreateWithFlags

    def eventQuery(self, event):
        return _status_of(self.streams.require_not_captured, event)

    def eventSynchronize(self, event):
        self.streams.require_not_captured(event)
        self._log.add("host_wait", event=event)

    def graphInstantiate(self, graph):
        return self.streams.register((graph, self.streams.look_up(graph)))

    def graphUpload(self, executable, stream):
        self.streams.require_not_capturing(stream)
