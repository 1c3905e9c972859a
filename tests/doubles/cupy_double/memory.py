"""Device memory as `cupy.cuda` offers it: pointers, pools and memory that belongs to someone else."""

import contextlib
import gc
import operator
from collections import defaultdict

from .errors import CUDARuntimeError, OutOfMemoryError
from .heap import ALIGNMENT, Lease


class PooledMemory:
    __slots__ = ("__weakref__", "_chunk", "_lease", "device_id", "ptr", "size")

    def __init__(self, device, heap=None, chunk=None):
        self.device_id, self._chunk, self._lease = device, chunk, chunk and Lease(heap, chunk)
        self.ptr, self.size = (chunk.ptr, chunk.size) if chunk else (0, 0)


class UnownedMemory:
    __slots__ = ("_chunk", "_owner", "device_id", "ptr", "size")

    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = operator.index(ptr), operator.index(size), owner
        with self._gpu:
            self._chunk = self._gpu.heap.find(self.ptr)
        if device_id < 0 and not ptr:
            raise RuntimeError("UnownedMemory requires explicit device ID for a null pointer.")
        found = self._chunk and self._chunk.device
        self.device_id = (found or 0) if device_id < 0 else device_id
        if found not in (None, self.device_id):
            raise CUDARuntimeError(1)._because(f"the address is on device {found}")


class MemoryPointer:
    __slots__ = ("device_id", "mem", "ptr")

    def __init__(self, mem, offset):
        if not isinstance(mem, PooledMemory | UnownedMemory):
            raise TypeError(f"Argument 'mem' has incorrect type (expected BaseMemory, got {type(mem).__name__})")
        assert mem.ptr != 0 or offset == 0
        self.mem, self.ptr, self.device_id = mem, mem.ptr + operator.index(offset), mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def __sub__(self, offset):
        return self + -offset


class MemoryPool:
    """Unlike CuPy's, it never splits a block: only a request of the same rounded size reuses one."""

    def __init__(self):
        self._used, self._total = defaultdict(int), defaultdict(int)
        self._free = defaultdict(list)  # By the owning queue and the size.

    def malloc(self, size):
        gpu = self._gpu
        queue = gpu.current_queue()
        size = -(-operator.index(size) // ALIGNMENT) * ALIGNMENT
        memory = self._try(queue, size)
        if memory is None:
            self.free_all_blocks()
            memory = self._try(queue, size)
        if memory is None:
            gc.collect()  # CuPy's pool does this before it gives up, so finalizers can fire here.
            self.free_all_blocks()
            memory = self._try(queue, size)
        if memory is None:
            raise OutOfMemoryError(size, self._total[queue.device])
        return MemoryPointer(memory, 0)

    def _try(self, queue, size):
        gpu, device = self._gpu, queue.device
        with gpu:
            if not size:
                chunk = None
            elif free := self._free.get((queue, size)):
                chunk = free.pop()
            elif gpu.heap.reserved[device] + size <= gpu.capacity:
                chunk = gpu.heap.new_chunk(size, queue, self)
                self._total[device] += size
            else:
                return None
            self._used[device] += size
            gpu.used[device] += size
            gpu.allocations[device] += 1
            return PooledMemory(device, gpu.heap, chunk)

    def _take_back(self, chunk):
        self._used[chunk.device] -= chunk.size
        self._gpu.used[chunk.device] -= chunk.size
        self._free[chunk.owner, chunk.size].append(chunk)

    def free_all_blocks(self):
        gpu, device = self._gpu, self._gpu.thread.device
        with gpu:
            chunks = [chunk for key in list(self._free) if key[0].device == device for chunk in self._free.pop(key)]
            if chunks:
                gpu.drain(device)  # cudaFree waits for the whole device.
            for chunk in chunks:
                gpu.heap.release(chunk)
                self._total[device] -= chunk.size

    def used_bytes(self):
        with self._gpu:
            return self._used[self._gpu.thread.device]

    def total_bytes(self):
        return self._total[self._gpu.thread.device]

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()


def bind(gpu):
    made = {cls.__name__: type(cls.__name__, (cls,), {"_gpu": gpu}) for cls in (MemoryPool, UnownedMemory)}
    gpu.default_pool = made["MemoryPool"]()

    def alloc(size):
        return (gpu.thread.allocator or gpu.default_pool.malloc)(size)

    @contextlib.contextmanager
    def using_allocator(allocator):
        previous, gpu.thread.allocator = gpu.thread.allocator, allocator
        try:
            yield
        finally:
            gpu.thread.allocator = previous

    return {**made, "MemoryPointer": MemoryPointer, "alloc": alloc, "using_allocator": using_allocator}
