"""Pinned host memory. Its pool knows nothing of streams, and hands a freed block out again at once."""

import ctypes
import functools
from collections import defaultdict

from .heap import ALIGNMENT, Lease


@functools.cache
def _pointer_class(size):
    # Before Python 3.12 only a C type can offer the buffer protocol.
    return type("PinnedMemoryPointer", (ctypes.c_ubyte * size,), {"size": lambda self: size})


class PinnedPool:
    def __init__(self, gpu):
        self._gpu = gpu
        self._free = defaultdict(list)

    def malloc(self, size):
        gpu = self._gpu
        gpu.check(gpu.thread.device)
        if not size:
            pointer = _pointer_class(0)()
            pointer.ptr = 0
            return pointer
        # The buffer has the rounded length, so `np.frombuffer` needs a count.
        size = max(ALIGNMENT, 1 << (int(size) - 1).bit_length())
        with gpu:
            chunk = self._free[size].pop() if self._free[size] else gpu.heap.new_chunk(size, None, self)
            pointer = _pointer_class(size).from_address(chunk.ptr)
            pointer.ptr, pointer._lease = chunk.ptr, Lease(gpu.heap, chunk)
        return pointer

    def _take_back(self, chunk):
        self._free[chunk.size].append(chunk)
