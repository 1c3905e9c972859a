"""The pretend hardware: work queues, counters and faults."""

import gc
import threading
import weakref

from .errors import CUDARuntimeError, DynamicLibNotFoundError
from .heap import Heap
from .queues import Queue

BREAKAGES = ("nvrtc", "cublas", "module", "module-wrong", "gemm", "gemm-wrong", "graph", "graph-wrong")
_COUNTERS = "syncs event_waits uploads launches kernel_launches captures graph_launches allocations early_frees"
# CuPy itself turns these down, so the capture stays valid.
_REFUSED_IN_CAPTURE = {
    "upload": (RuntimeError, "the current stream is capturing, so H2D transfers are disallowed"),
    "download": (RuntimeError, "the current stream is capturing, so D2H transfers are disallowed"),
    "cublas": (NotImplementedError, "calling cuBLAS API during stream capture is currently unsupported"),
}
_latest = threading.local()


def latest():
    """The machine that this thread used last, for the C functions that are given no other clue."""
    return getattr(_latest, "machine", lambda: None)()


class _PerThread(threading.local):
    def __init__(self):
        self.device = 0
        self.previous_devices = []
        self.entered_stacks = []
        self.streams = {}  # A stack for each device.
        self.allocator = None


class Machine:
    """State of one fake CuPy, offered to tests as `cupy.double`.

    These are lists indexed by device. They count the host's calls, captured ones included, not what a graph replays.
      syncs            waits for a stream or a device, blocking reads, and cudaFree
      event_waits      the host's waits for an event
      uploads          copies from the host
      launches         all other queued work but copies to the host
      kernel_launches  those of loaded modules alone
      captures, graph_launches, allocations, used_bytes
      early_frees      memory that was freed before the work that names it had run. A kernel names nothing
                       behind its pointers, and reads junk instead.
    `gemms` logs the arguments of each direct cuBLAS product, and `compilations` each source given to NVRTC.
    `ranges` logs the name of each NVTX range that is pushed, and None for each that is popped.

    A test may set these:
      memory_limit        the bytes that each device has, or None for 80 GiB
      compute_capability  such as "90"
      bus_ids             each device's PCI address
      nccl                has switches of its own: see `nccl.Network`
      order, sanitize     for the emulator, read at a kernel's launch and at its loading
      broken              "nvrtc" or "cublas": the library is missing. "module", "gemm" or "graph": loading a
                          module, a direct product or a replay fails. With "-wrong", it gives wrong numbers.
    """

    def __init__(self, devices, device_count_error, broken):
        if broken is not None and broken not in BREAKAGES:
            raise ValueError(f"broken must be None or one of {BREAKAGES}, not {broken!r}")
        self.devices = devices
        self.device_count_error = device_count_error or (None if devices else 100)
        self.broken = broken
        self.memory_limit = None
        self.compute_capability = "90"
        self.bus_ids = [f"0000:{device + 1:02X}:00.0" for device in range(devices)]
        self.order, self.sanitize = "forward", None
        self.faults = {}
        self.thread = _PerThread()
        self.null_queues = [Queue(device) for device in range(devices)]
        self.blocking_queues = []
        self.events = weakref.WeakValueDictionary()
        self.blas_handles = []
        self.heap = Heap(self)
        self.used = [0] * devices
        self._queues = {}  # By the stream's pointer.
        self._fault_reasons = {}
        self._lock = threading.RLock()
        self.changed = threading.Condition(self._lock)
        self._collecting = []
        self._reference = weakref.ref(self)
        self.reset_counters()

    def reset_counters(self):
        for name in _COUNTERS.split():
            setattr(self, name, [0] * self.devices)
        self.gemms, self.compilations, self.ranges = [], [], []

    def inject_fault(self, device=0, status=700, reason=None):
        """Fail every later call on the device, as after an illegal memory access."""
        self.faults[device], self._fault_reasons[device] = status, reason

    def clear_faults(self):
        self.faults.clear()

    @property
    def used_bytes(self):
        with self:
            return list(self.used)

    @property
    def capacity(self):
        return 80 << 30 if self.memory_limit is None else self.memory_limit

    def __enter__(self):
        self._lock.acquire()
        # A finalizer that called back in halfway through a queue entry would reorder the work.
        self._collecting.append(gc.isenabled())
        gc.disable()
        if len(self._collecting) == 1:
            self.heap.settle()

    def __exit__(self, *exc):
        if self._collecting.pop():
            gc.enable()
        self._lock.release()

    def become_latest(self):
        _latest.machine = self._reference

    def check(self, device, error=CUDARuntimeError):
        """Raise what any CUDA call on the device would."""
        self.become_latest()
        if status := self.device_count_error or self.faults.get(device):
            raise error(status)._because(self._fault_reasons.get(device))
        if not 0 <= device < self.devices:
            raise error(101)

    def require_nvrtc(self):
        if self.broken == "nvrtc":
            raise DynamicLibNotFoundError('Failure finding "libnvrtc.so.13": No such file')

    def new_queue(self, non_blocking):
        self.check(self.thread.device)
        queue = Queue(self.thread.device)
        with self:
            self._queues[id(queue)] = queue
            if not non_blocking:
                self.blocking_queues.append(queue)
        return queue

    def queues_of(self, device):
        return [self.null_queues[device], *(queue for queue in self._queues.values() if queue.device == device)]

    def current_queue(self):
        device = self.thread.device
        self.check(device)
        stack = self.thread.streams.get(device)
        return stack.current._queue if stack else self.null_queues[device]

    def queue_at(self, stream_ptr):
        self.check(self.thread.device)
        if stream_ptr in (0, 1):  # 1 is the legacy stream's other name.
            return self.null_queues[self.thread.device]
        if stream_ptr not in self._queues:
            raise CUDARuntimeError(400)
        return self._queues[stream_ptr]

    def _partners(self, queue):
        """The null stream and the streams made without non_blocking=True wait for each other."""
        null = self.null_queues[queue.device]
        if queue is null:
            return [other for other in self.blocking_queues if other.device == queue.device]
        return [null] if queue in self.blocking_queues else []

    def follow_blocking_streams(self, queue):
        for other in self._partners(queue):
            queue.wait(other, other.queued)

    def tail(self, queue):
        """The position after everything that new work on the queue has to follow. Needs the lock."""
        if self.blocking_queues:
            for other in self._partners(queue):
                if other.capture:
                    raise other.capture.invalidate(906)
            self.follow_blocking_streams(queue)
        return queue.queued

    def submit(self, work, arrays, kind="kernel", queue=None):
        """Queue one of CuPy's own operations. `work` must not refer to `arrays`, only to their NumPy views."""
        queue = queue or self.current_queue()
        if kind == "kernel":
            self.require_nvrtc()
        if self.broken == "cublas" and kind == "cublas":
            raise ImportError("libcublas.so.13: cannot open shared object file: No such file or directory")
        if queue.capture and kind in _REFUSED_IN_CAPTURE:
            error, message = _REFUSED_IN_CAPTURE[kind]
            raise error(message)
        self.enqueue(queue, work, [array._memory._chunk for array in arrays if array.size], kind)

    def enqueue(self, queue, work, chunks, kind="kernel", *, is_opaque=False):
        """Queue or capture work that touches the chunks and, if it is opaque, any other memory too."""
        self.check(queue.device)
        with self:
            self.early_frees[queue.device] += any(chunk.tenant is None for chunk in chunks)
            if queue.capture:
                queue.capture.add(queue, work, chunks, is_opaque)
            else:
                self.tail(queue)
                queue.push(work)
                for chunk in chunks:
                    chunk.last_use[queue] = queue.queued
                if is_opaque:
                    queue.last_opaque = queue.queued
            if kind != "download":
                (self.uploads if kind == "upload" else self.launches)[queue.device] += 1

    def synchronize(self, queue):
        self.check(queue.device)
        with self:
            if queue.capture:
                raise queue.capture.invalidate(900)
            self.syncs[queue.device] += 1
            queue.run_to(self.tail(queue))
        self.check(queue.device)

    def drain(self, device):
        with self:
            self.syncs[device] += 1
            for queue in self.queues_of(device):
                queue.run_to(queue.queued)

    def synchronize_device(self, device):
        self.check(device)
        with self:
            if errors := [queue.capture.invalidate(900) for queue in self.queues_of(device) if queue.capture]:
                raise errors[0]
            self.drain(device)
        self.check(device)

    def poll(self, queue, position):
        """The status of a query for whether the queue has reached the position: 0 for yes, 600 for not yet."""
        with self:
            if queue.device in self.faults:
                return self.faults[queue.device]
            done = queue.ran >= position
            if not queue.is_blocked:
                queue.run_to(min(position, queue.ran + 1))  # A polling loop has to end.
            return 0 if done else 600
