"""`cupy.cuda`: devices, streams and events. `bind` ties each class to one machine."""

import time
from types import SimpleNamespace

from .errors import CUDARuntimeError
from .function import Module
from .graphs import Capture, Graph
from .pinned import PinnedPool


class Device:
    def __init__(self, device=None):
        self.id = self._gpu.thread.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def use(self):
        # Selecting a faulted device works; what is then asked of it does not.
        if self.id not in self._gpu.faults:
            self._gpu.check(self.id)
        self._gpu.thread.device = self.id
        return self

    def __enter__(self):
        previous = self._gpu.thread.device
        self.use()
        self._gpu.thread.previous_devices.append(previous)
        return self

    def __exit__(self, *exc):
        self._gpu.thread.device = self._gpu.thread.previous_devices.pop()

    def synchronize(self):
        self._gpu.synchronize_device(self.id)

    @property
    def compute_capability(self):
        self._gpu.check(self.id)
        return self._gpu.compute_capability

    @property
    def cusolver_handle(self):
        return 1

    @property
    def mem_info(self):
        gpu = self._gpu
        gpu.check(self.id)
        return max(gpu.capacity - gpu.heap.reserved[self.id], 0), gpu.capacity


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device = self._gpu.thread.device
        self._gpu.check(self._device)
        self._queue, self._position = None, 0  # Until it is recorded, it counts as done.
        self._capture, self._nodes = None, ()
        self._is_timed, self._time = not disable_timing, None
        self.ptr = id(self)
        with self._gpu:
            self._gpu.events[self.ptr] = self

    def record(self, stream=None):
        queue = self._gpu.current_queue() if stream is None else stream._queue
        self._gpu.check(queue.device)
        if queue.device != self._device:
            raise CUDARuntimeError(400)
        with self._gpu:
            if queue.capture:
                queue.capture.check()
                self._nodes = set(queue.capture.follows[queue])
            else:
                self._position = self._gpu.tail(queue)
                if self._is_timed:
                    self._time = None
                    queue.on_reaching(self._position, lambda: setattr(self, "_time", time.perf_counter()))
            self._queue, self._capture = queue, queue.capture

    def _hold_up(self, queue):
        self._gpu.check(queue.device)
        with self._gpu:
            if self._capture:
                self._capture.join(queue, self._nodes)
            elif self._queue and queue.capture:
                raise queue.capture.invalidate(905)
            elif self._queue:
                queue.wait(self._queue, self._position)

    def synchronize(self):
        gpu = self._gpu
        gpu.check(self._device)
        with gpu:
            if self._capture:
                raise self._capture.invalidate(907)
            gpu.event_waits[self._device] += 1
            if self._queue:
                self._queue.run_to(self._position)
        gpu.check(self._device)

    def _query(self):
        if self._capture:
            return self._capture.invalidate(907).status
        return self._gpu.poll(self._queue or self._gpu.null_queues[self._device], self._position)

    @property
    def done(self):
        return self._query() == 0  # Never raises: after a fault the answer stays no.


def get_elapsed_time(start_event, end_event):
    """In milliseconds, between two timed events of one device that have both happened."""
    events = start_event, end_event
    start_event._gpu.check(start_event._device)
    if not all(event._is_timed and event._queue and event._device == start_event._device for event in events):
        raise CUDARuntimeError(400)
    if any(event._time is None for event in events):
        raise CUDARuntimeError(600)
    return 1000 * (end_event._time - start_event._time)


class _Stack(list):
    def __init__(self, null):
        super().__init__([null])
        self.current = null


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._own = None if null else self._gpu.new_queue(non_blocking)
        self.ptr = 0 if null else id(self._own)
        self.device_id = -1 if null else self._own.device

    @property
    def _queue(self):
        if not self._gpu.devices:
            raise CUDARuntimeError(self._gpu.device_count_error)
        return self._own or self._gpu.null_queues[self._gpu.thread.device]

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def _stack(self):
        device = self._gpu.thread.device
        if self.device_id not in (-1, device):
            raise RuntimeError(f"This stream was not created on device {device}")
        return self._gpu.thread.streams.setdefault(device, _Stack(self.null))

    def use(self):
        # As in CuPy, the stack of `with` blocks knows nothing of this, so leaving a block undoes it.
        self._stack()
        self._gpu.thread.streams[self._gpu.thread.device].current = self
        return self

    def __enter__(self):
        stack = self._stack()
        stack.append(self)
        stack.current = self
        self._gpu.thread.entered_stacks.append(stack)
        return self

    def __exit__(self, *exc):
        stack = self._gpu.thread.entered_stacks.pop()
        stack.pop()
        stack.current = stack[-1]

    def record(self, event=None):
        event = event or self._gpu.cupy.cuda.Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        event._hold_up(self._queue)

    def synchronize(self):
        self._gpu.synchronize(self._queue)

    @property
    def done(self):
        queue = self._queue
        with self._gpu:
            if queue.capture:
                queue.capture.invalidate(900)
                return False
            return self._gpu.poll(queue, queue.queued) == 0

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self._gpu.check(self.device_id)
        with self._gpu:
            if self._queue.capture:
                raise CUDARuntimeError(401)
            Capture(self._queue)
            self._gpu.captures[self.device_id] += 1

    def end_capture(self):
        with self._gpu:
            if not (capture := self._queue.capture):
                raise CUDARuntimeError(401)
            capture.end(self._queue)
        self._gpu.check(self.device_id)
        return Graph(self._gpu, capture)

    def is_capturing(self):
        capture = self._queue.capture
        if capture and capture.is_invalid:
            raise RuntimeError("the stream was capturing, but an error has invalidated the capture sequence")
        return capture is not None


def bind(gpu):
    classes = {cls.__name__: type(cls.__name__, (cls,), {"_gpu": gpu}) for cls in (Device, Event, Stream, Module)}
    null = classes["Stream"].null = classes["Stream"](null=True)

    def get_current_stream(device_id=-1):
        return gpu.thread.streams.get(gpu.thread.device if device_id == -1 else device_id, _Stack(null)).current

    functions = {f.__name__: f for f in (get_current_stream, get_elapsed_time)}
    return {**classes, **functions, "alloc_pinned_memory": PinnedPool(gpu).malloc, "nvtx": _nvtx(gpu)}


def _nvtx(gpu):
    def push(message, id_color=-1):
        gpu.ranges.append(message.encode().decode())

    return SimpleNamespace(available=True, RangePush=push, RangePop=lambda: gpu.ranges.append(None))
