"""The pretend hardware: work queues, memory accounting, counters and faults."""

import gc
import threading
import weakref
from collections import deque

import numpy as np

BACKLOG = 256
_JUNK = {"f": np.nan, "c": complex(np.nan, np.nan), "i": 0x5A, "u": 0x5A, "b": True}
_STATUS = {
    35: "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
    400: "cudaErrorInvalidResourceHandle: invalid resource handle",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_STATUS.get(status, f"CUDA error {status}"))
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(size, total, limit)

    def __str__(self):
        text = "Out of memory allocating {:,} bytes (allocated so far: {:,} bytes, limit set to: {:,} bytes)."
        return text.format(*self.args)


class DynamicLibNotFoundError(RuntimeError):
    pass


def check_dtype(dtype):
    if dtype.char not in "?bhilqBHILQefdFD":
        raise ValueError(f"Unsupported dtype {dtype}")


class Queue:
    """The work of one stream. A position in it is a count of entries since its creation."""

    def __init__(self, device):
        self.device = device
        self.work = deque()
        self.queued = self.ran = 0

    def run_to(self, position):
        if self.ran < position:
            with np.errstate(all="ignore"):
                while self.ran < position:
                    try:
                        self.work.popleft()()
                    finally:
                        self.ran += 1

    def push(self, work):
        self.work.append(work)
        self.queued += 1
        self.run_to(self.queued - BACKLOG)

    def wait(self, other, position):
        if other is not self and other.ran < position:
            self.push(lambda: other.run_to(position))


class Block:
    """One allocation. Arrays keep it alive; queued work, like a real kernel, does not."""

    __slots__ = ("freed", "last_use", "memory", "owner", "size")

    def __init__(self, freed, owner, memory, size):
        self.freed, self.owner, self.memory, self.size = freed, owner, memory, size
        self.last_use = {}  # Position on each queue other than the owner's.

    def __del__(self):
        # This can fire anywhere, so it takes no lock: the next call settles it before doing anything else.
        self.freed.append((self.owner, self.memory, self.size, self.last_use))


class _PerThread(threading.local):
    def __init__(self):
        self.device = 0
        self.previous_devices = []
        self.entered_stacks = []
        self.streams = {}  # A stack for each device.


class Machine:
    """State of one fake CuPy, offered to tests as `cupy.double`.

    `syncs`, `uploads`, `launches`, `allocations`, `early_frees` and `used_bytes` are lists indexed by
    device. `memory_limit` is the bytes that each device may hold, or None.
    """

    def __init__(self, devices, device_count_error, broken):
        if broken not in (None, "nvrtc", "cublas"):
            raise ValueError(f"broken must be None, 'nvrtc' or 'cublas', not {broken!r}")
        self.devices = devices
        self.device_count_error = device_count_error or (None if devices else 100)
        self.broken = broken
        self.memory_limit = None
        self.faults = {}
        self.thread = _PerThread()
        self.null_queues = [Queue(device) for device in range(devices)]
        # Weak, as work whose stream, events and arrays are all gone can no longer be observed.
        self.queues = weakref.WeakSet(self.null_queues)
        self.blocking_queues = weakref.WeakSet()
        self._used = [0] * devices
        self._freed = deque()
        self._lock = threading.RLock()
        self._collecting = []
        self.reset_counters()

    def reset_counters(self):
        for name in ("syncs", "uploads", "launches", "allocations", "early_frees"):
            setattr(self, name, [0] * self.devices)

    def inject_fault(self, device=0, status=700):
        """Fail every later call on the device, as after an illegal memory access."""
        self.faults[device] = status

    def clear_faults(self):
        self.faults.clear()

    @property
    def used_bytes(self):
        with self:
            return list(self._used)

    def __enter__(self):
        self._lock.acquire()
        # A finalizer that called back in halfway through a queue entry would reorder the work.
        self._collecting.append(gc.isenabled())
        gc.disable()
        while self._freed:
            self._release(*self._freed.popleft())

    def __exit__(self, *exc):
        if self._collecting.pop():
            gc.enable()
        self._lock.release()

    def _release(self, owner, memory, size, last_use):
        self._used[owner.device] -= size
        if any(queue.ran < position for queue, position in last_use.items()):
            # The worst legal schedule: the owner runs ahead and reuses the block. If it was told to
            # wait for the other users, running it runs them too, and no harm is done.
            owner.run_to(owner.queued)
            if any(queue.ran < position for queue, position in last_use.items()):
                self.early_frees[owner.device] += 1
                memory.fill(_JUNK[memory.dtype.kind])

    def check(self, device):
        """Raise what any CUDA call on the device would."""
        if status := self.device_count_error or self.faults.get(device):
            raise CUDARuntimeError(status)
        if not 0 <= device < self.devices:
            raise CUDARuntimeError(101)

    def new_queue(self, non_blocking):
        self.check(self.thread.device)
        queue = Queue(self.thread.device)
        with self:
            self.queues.add(queue)
            if not non_blocking:
                self.blocking_queues.add(queue)
        return queue

    def current_queue(self):
        device = self.thread.device
        self.check(device)
        stack = self.thread.streams.get(device)
        return stack[-1]._queue if stack else self.null_queues[device]

    def tail(self, queue):
        """The position after everything that new work on the queue has to follow. Needs the lock."""
        null = self.null_queues[queue.device]
        # The null stream and the streams made without non_blocking=True wait for each other.
        if queue is null:
            for other in self.blocking_queues or ():
                if other.device == queue.device:
                    queue.wait(other, other.queued)
        elif queue in self.blocking_queues:
            queue.wait(null, null.queued)
        return queue.queued

    def allocate(self, memory):
        """Take over a new NumPy array as device memory, and fill it with junk."""
        check_dtype(memory.dtype)
        queue = self.current_queue()
        size = -(-memory.nbytes // 512) * 512
        limit = self.memory_limit
        if size and limit is not None and self.used_bytes[queue.device] + size > limit:
            gc.collect()  # CuPy's pool does this before it gives up, so finalizers can fire here.
        memory.fill(_JUNK[memory.dtype.kind])
        with self:
            if size and limit is not None and self._used[queue.device] + size > limit:
                raise OutOfMemoryError(size, self._used[queue.device], limit)
            self._used[queue.device] += size
            self.allocations[queue.device] += 1
        return self.ndarray._over(memory, Block(self._freed, queue, memory, size))

    def submit(self, work, arrays, kind="kernel", queue=None):
        """Queue `work`, which touches `arrays` but must not refer to them, only to their NumPy views."""
        queue = queue or self.current_queue()
        if self.broken == "nvrtc" and kind == "kernel":
            raise DynamicLibNotFoundError('Failure finding "libnvrtc.so.13": No such file')
        if self.broken == "cublas" and kind == "cublas":
            raise ImportError("libcublas.so.13: cannot open shared object file: No such file or directory")
        with self:
            self.tail(queue)
            queue.push(work)
            for array in arrays:
                if array._block.owner is not queue:
                    array._block.last_use[queue] = queue.queued
            if kind != "download":
                (self.uploads if kind == "upload" else self.launches)[queue.device] += 1

    def synchronize(self, queue, position=None):
        self.check(queue.device)
        with self:
            self.syncs[queue.device] += 1
            queue.run_to(self.tail(queue) if position is None else position)

    def poll(self, queue, position):
        """Whether the queue has reached the position. Never raises: after a fault the answer stays no."""
        with self:
            if queue.device in self.faults:
                return False
            done = queue.ran >= position
            queue.run_to(min(position, queue.ran + 1))  # A polling loop has to end.
            return done
