"""A GPU's streams, the copies between it and other memory, and keeping buffers alive for them.

CuPy gives a freed block to the next allocation on the stream that allocated it, with no wait. So every
tensor is allocated on the one compute stream, and whatever another stream uses is held until an event says
that it is done. The caller has made the device and its compute stream current, and holds its lock.

Memory that is shared with another library goes out on a lease. When the borrower drops it, work that reads it may
still be queued on the borrower's stream, so the owner's array is held until that stream has caught up.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._runtime.backend import Array, HostArray

# A smaller copy is over sooner than a second stream could be arranged.
MIN_OVERLAPPED_BYTES = 1 << 18
# Pinned memory is scarce and CuPy never gives it back, so large copies go through it in pieces.
PIECE_BYTES = 1 << 24
MAX_HELD_BYTES = 1 << 28
_NOT_READY = 600
# DLPack's names for the legacy default stream.
_DEFAULT_STREAMS = (None, 0, 1)


class _Held(NamedTuple):
    event: Any
    things: object
    nbytes: int


class Arrival(NamedTuple):
    """Bytes on their way to the host. `keep` holds their memory at both ends."""

    event: Any
    data: HostArray
    keep: object


def as_bytes(host: HostArray) -> HostArray:
    return np.ascontiguousarray(host).reshape(-1).view(np.uint8)


@final
class _Lease:
    def __init__(self, array: Array, reader: Any, returned: deque[tuple[Array, Any]]) -> None:
        self._entry = (array, reader)
        self._returned = returned

    def __del__(self) -> None:
        # This runs on any thread, even in the middle of a capture, so it calls nothing of CUDA's.
        self._returned.append(self._entry)


@final
class Streams:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._runtime = cupy.cuda.runtime
        # A blocking stream would wait for, and hold up, the user's own work on the null stream.
        self.compute = cupy.cuda.Stream(non_blocking=True)
        self.held: deque[_Held] = deque()
        self._held_bytes = 0
        # The leases that have ended, each as its array and its reader's stream.
        self.returned: deque[tuple[Array, Any]] = deque()

    @cached_property
    def _inbound(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def _outbound(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def _using(self, stream: Any) -> Iterator[None]:
        """Make a stream current for a block. CuPy's own `with` would forget one that was chosen with `use()`."""
        before = self._cupy.cuda.get_current_stream()
        try:
            stream.use()
            yield
        finally:
            before.use()

    def mark(self, stream: Any) -> Any:
        """An event that happens once the work now on `stream` is done."""
        return stream.record(self._cupy.cuda.Event(disable_timing=True))

    def has_happened(self, event: Any) -> bool:
        # `event.done` would stay False for ever after a fault. This lets the wait that follows raise it.
        return bool(self._runtime.eventQuery(event.ptr) != _NOT_READY)

    def is_idle(self) -> bool:
        return bool(self._runtime.streamQuery(self.compute.ptr) != _NOT_READY)

    def hold(self, stream: Any, things: object, nbytes: int = 0) -> None:
        """Keep `things` alive until the work now on `stream` is done."""
        self.held.append(_Held(self.mark(stream), things, nbytes))
        self._held_bytes += nbytes
        while self._held_bytes > MAX_HELD_BYTES and len(self.held) > 1:
            self.held[0].event.synchronize()
            self._held_bytes -= self.held.popleft().nbytes

    def release(self, *, wait: bool = False) -> None:
        while self.held and (wait or self.has_happened(self.held[0].event)):
            if wait:
                self.held[0].event.synchronize()
            self._held_bytes -= self.held.popleft().nbytes

    def send(self, address: int, data: HostArray) -> None:
        """Write bytes to device memory, in the order of the compute stream and without waiting."""
        runtime = self._runtime
        for start in range(0, data.size, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            size, pinned = piece.size, self._cupy.cuda.alloc_pinned_memory(piece.size)
            np.frombuffer(pinned, np.uint8, size)[:] = piece
            if size < MIN_OVERLAPPED_BYTES:
                runtime.memcpyAsync(address + start, pinned.ptr, size, runtime.memcpyHostToDevice, self.compute.ptr)
                self.hold(self.compute, pinned, size)
                continue
            # Queued kernels may still use the destination's block. A landing block lets the slow copy run meanwhile.
            with self._using(self._inbound):
                landing = self._cupy.empty(size, np.uint8)
            runtime.memcpyAsync(landing.data.ptr, pinned.ptr, size, runtime.memcpyHostToDevice, self._inbound.ptr)
            self.compute.wait_event(self.mark(self._inbound))
            runtime.memcpyAsync(address + start, landing.data.ptr, size, runtime.memcpyDeviceToDevice, self.compute.ptr)
            self.hold(self.compute, (pinned, landing), size)

    def receive(self, address: int, size: int, source: object = None) -> Arrival:
        """Start copying to the host. With the array as `source`, later kernels need not wait for the copy."""
        runtime, stream = self._runtime, self.compute
        pinned = self._cupy.cuda.alloc_pinned_memory(size)
        if source is not None and size >= MIN_OVERLAPPED_BYTES:
            stream = self._outbound
            stream.wait_event(self.mark(self.compute))
        runtime.memcpyAsync(pinned.ptr, address, size, runtime.memcpyDeviceToHost, stream.ptr)
        self.hold(stream, (pinned, source))
        return Arrival(self.held[-1].event, np.frombuffer(pinned, np.uint8, size), pinned)

    def copy_from_peer(self, array: Array, is_ready: Any) -> Array:
        """Copy a contiguous array of another GPU, once the event `is_ready` has happened there."""
        result = self._cupy.empty(array.shape, array.dtype)
        if array.size:
            self.compute.wait_event(is_ready)
            self._runtime.memcpyPeerAsync(
                result.data.ptr, result.device.id, array.data.ptr, array.device.id, array.nbytes, self.compute.ptr
            )
            self.hold(self.compute, array)
        return result

    def collect(self) -> None:
        while self.returned:
            array, reader = self.returned.popleft()
            if reader is None:
                # The reader's stream is known by a bare handle, which may have been destroyed since.
                self._runtime.deviceSynchronize()
            else:
                self.hold(reader, array)

    def _lend(self, array: Array, reader: Any) -> Array:
        if not array.size:
            return array.view()
        cuda, block = self._cupy.cuda, array.data.mem
        memory = cuda.UnownedMemory(block.ptr, block.size, _Lease(array, reader, self.returned), array.device.id)
        pointer = cuda.MemoryPointer(memory, array.data.ptr - block.ptr)
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def hand_over(self, array: Array, producer: Any, consumer: Any, copy: bool) -> Array:
        consumer.wait_event(self.mark(producer))
        if not copy:
            return self._lend(array, consumer)
        with self._using(consumer):
            result = array.copy()
        # Whatever the producer does next, be it a write or a free, comes after the copy.
        producer.wait_event(self.mark(consumer))
        return result

    def to_dlpack(self, array: Array, stream: int | None, max_version: tuple[int, int] | None) -> Any:
        reader = self._cupy.cuda.Stream.null if stream in _DEFAULT_STREAMS else None
        if stream == self.compute.ptr:
            reader = self.compute
        # CuPy makes `stream` wait for the current one, which is the compute stream.
        return self._lend(array, reader).__dlpack__(stream=stream, max_version=max_version)

    def from_dlpack(self, producer: Any, users: Any) -> Array:
        # CuPy as the producer orders us after the current stream, which here is our own and not the user's.
        self.compute.wait_event(self.mark(users))
        return self._lend(self._cupy.from_dlpack(producer), self.compute)
