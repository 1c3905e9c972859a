"""Arrays that cross between a GPU's compute stream and somebody else's, in stream order.

Shared memory goes out on a lease. When the borrower drops it, work that reads it may still be queued on the
borrower's stream, so the owner's array is held until that stream has caught up.
"""

from collections import deque
from typing import Any, final

from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.gpu.streams import Streams, Using

# DLPack's names for the legacy default stream.
_DEFAULT_STREAMS = (None, 0, 1)


@final
class _Lease:
    def __init__(self, array: Array, reader: Any, returned: deque[tuple[Array, Any]]) -> None:
        self._entry = (array, reader)
        self._returned = returned

    def __del__(self) -> None:
        # This runs on any thread, even in the middle of a capture, so it calls nothing of CUDA's.
        self._returned.append(self._entry)


@final
class Exchange:
    """Its methods need the device and its compute stream current."""

    def __init__(self, cupy: Any, streams: Streams) -> None:
        self._cupy = cupy
        self._streams = streams
        self.returned: deque[tuple[Array, Any]] = deque()

    def collect(self) -> None:
        while self.returned:
            array, reader = self.returned.popleft()
            if reader is None:
                # The reader's stream is known by a bare handle, which may have been destroyed since.
                self._cupy.cuda.runtime.deviceSynchronize()
            else:
                self._streams.hold(reader, array)

    def _lend(self, array: Array, reader: Any) -> Array:
        if not array.size:
            return array.view()
        cuda, block = self._cupy.cuda, array.data.mem
        memory = cuda.UnownedMemory(block.ptr, block.size, _Lease(array, reader, self.returned), array.device.id)
        pointer = cuda.MemoryPointer(memory, array.data.ptr - block.ptr)
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def hand_over(self, array: Array, producer: Any, consumer: Any, copy: bool) -> Array:
        consumer.wait_event(self._streams.mark(producer))
        if not copy:
            return self._lend(array, consumer)
        with Using(self._cupy, consumer):
            result = array.copy()
        # Whatever the producer does next, be it a write or a free, comes after the copy.
        producer.wait_event(self._streams.mark(consumer))
        return result

    def to_dlpack(self, array: Array, stream: int | None, max_version: tuple[int, int] | None) -> Any:
        reader = self._cupy.cuda.Stream.null if stream in _DEFAULT_STREAMS else None
        if stream == self._streams.compute.ptr:
            reader = self._streams.compute
        # CuPy makes `stream` wait for the current one, which is the compute stream.
        return self._lend(array, reader).__dlpack__(stream=stream, max_version=max_version)

    def from_dlpack(self, producer: Any, users: Any) -> Array:
        # CuPy as the producer orders us after the current stream, which here is our own and not the user's.
        self._streams.compute.wait_event(self._streams.mark(users))
        return self._lend(self._cupy.from_dlpack(producer), self._streams.compute)
