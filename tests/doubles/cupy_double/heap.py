"""The address space. Addresses are real host addresses, and stay mapped as long as the machine lives."""

import bisect
from collections import deque

import numpy as np

ALIGNMENT = 512
JUNK = 0x7FFA  # Repeated, it is NaN in every float type and an illegal address.


class Chunk:
    """One cudaMalloc, or pinned host memory if it has no owner. Its pool lends it to one tenant after another."""

    def __init__(self, size, owner, pool):
        self.size, self.owner, self.pool = size, owner, pool
        self.device = owner and owner.device
        # The slack behind keeps a kernel's small overrun away from the interpreter's heap.
        padded = np.empty(size + 2 * ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % ALIGNMENT
        self.bytes = padded[start : start + size]
        self.ptr = padded.ctypes.data + start
        self.tenant = None
        self.is_released = False
        self.last_use = {}  # A position for each queue.
        self.spoil()

    def spoil(self):
        self.bytes.view(np.uint16).fill(JUNK)

    def is_spoilt(self):
        return (self.bytes.view(np.uint16) == JUNK).all()

    def view(self, ptr, shape, dtype, strides=None):
        """A NumPy array at the address, or None if it would reach outside."""
        try:
            return np.ndarray(shape, dtype, self.bytes, ptr - self.ptr, strides)
        except (TypeError, ValueError):
            return None

    def has_pending_use(self):
        return any(queue.ran < position for queue, position in self.last_use.items())


class Lease:
    """A tenant's hold on a chunk. Arrays keep it alive; queued work, like a real kernel, does not."""

    __slots__ = ("_chunk", "_freed")

    def __init__(self, heap, chunk):
        self._chunk, self._freed = chunk, heap.freed
        chunk.tenant = object()

    def __del__(self):
        # This can fire anywhere, so it takes no lock: the next call settles it before doing anything else.
        self._freed.append(self._chunk)


class Heap:
    """Every method needs the machine's lock."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._starts, self._chunks = [], {}
        self.freed = deque()
        self.released = []
        self.reserved = [0] * gpu.devices

    def new_chunk(self, size, owner, pool):
        chunk = Chunk(size, owner, pool)
        bisect.insort(self._starts, chunk.ptr)
        self._chunks[chunk.ptr] = chunk
        if owner:
            self.reserved[owner.device] += size
        return chunk

    def release(self, chunk):
        """cudaFree. The address is never used again, so any later write to it can be told."""
        chunk.is_released = True
        chunk.spoil()
        self.reserved[chunk.device] -= chunk.size
        self.released.append(chunk)

    def find(self, ptr):
        """The chunk that holds the address, or None."""
        if index := bisect.bisect(self._starts, ptr):
            chunk = self._chunks[self._starts[index - 1]]
            if ptr < chunk.ptr + chunk.size:
                return chunk
        return None

    def settle(self):
        while self.freed:
            chunk = self.freed.popleft()
            chunk.tenant = None
            (self._free_on_device if chunk.owner else self._free_on_host)(chunk)
            chunk.pool._take_back(chunk)

    def _free_on_host(self, chunk):
        for queue, position in chunk.last_use.items():
            self._gpu.early_frees[queue.device] += queue.ran < position
        chunk.last_use = {}
        chunk.spoil()

    def _free_on_device(self, chunk):
        gpu, owner = self._gpu, chunk.owner
        own_use = chunk.last_use.pop(owner, 0)
        is_contested = chunk.has_pending_use() or any(
            queue.ran < queue.last_opaque for queue in gpu.queues_of(owner.device) if queue is not owner
        )
        if is_contested:
            gpu.follow_blocking_streams(owner)
        # The next tenant may overwrite the chunk as soon as the owner is done with it, and no sooner.
        done = max(own_use, owner.last_opaque, owner.last_wait)
        owner.on_reaching(done, chunk.spoil)
        if is_contested:
            # The worst legal schedule: the owner runs ahead. If it was told to wait for the other
            # users, running it runs them too, and no harm is done.
            owner.run_to(done)
            gpu.early_frees[owner.device] += chunk.has_pending_use()
        chunk.last_use = {owner: done}
