"""`cupy.cuda`: devices, streams and events. `bind` ties each class to one machine."""

from .machine import CUDARuntimeError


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
        self._gpu.check(self.id)
        with self._gpu:
            self._gpu.syncs[self.id] += 1
            for queue in self._gpu.queues:
                if queue.device == self.id:
                    queue.run_to(queue.queued)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device = self._gpu.thread.device
        self._gpu.check(self._device)
        self._mark = self._gpu.null_queues[self._device], 0  # Until it is recorded, it counts as done.

    def record(self, stream=None):
        queue = self._gpu.current_queue() if stream is None else stream._queue
        self._gpu.check(queue.device)
        if queue.device != self._device:
            raise CUDARuntimeError(400)
        with self._gpu:
            self._mark = queue, self._gpu.tail(queue)

    def synchronize(self):
        self._gpu.synchronize(*self._mark)

    @property
    def done(self):
        return self._gpu.poll(*self._mark)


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
        return self._gpu.thread.streams.setdefault(device, [self.null])

    def use(self):
        self._stack()[-1] = self
        return self

    def __enter__(self):
        stack = self._stack()
        stack.append(self)
        self._gpu.thread.entered_stacks.append(stack)
        return self

    def __exit__(self, *exc):
        self._gpu.thread.entered_stacks.pop().pop()

    def record(self, event=None):
        event = event or self._gpu.cupy.cuda.Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        self._gpu.check(self._queue.device)
        with self._gpu:
            self._queue.wait(*event._mark)

    def synchronize(self):
        self._gpu.synchronize(self._queue)

    @property
    def done(self):
        with self._gpu:
            return self._gpu.poll(self._queue, self._queue.queued)


def bind(gpu):
    classes = {cls.__name__: type(cls.__name__, (cls,), {"_gpu": gpu}) for cls in (Device, Event, Stream)}
    null = classes["Stream"].null = classes["Stream"](null=True)

    def get_current_stream(device_id=-1):
        return gpu.thread.streams.get(gpu.thread.device if device_id == -1 else device_id, [null])[-1]

    return {**classes, "get_current_stream": get_current_stream}


def bind_runtime(gpu):
    def getDeviceCount():
        if gpu.device_count_error:
            raise CUDARuntimeError(gpu.device_count_error)
        return gpu.devices

    def getDevice():
        getDeviceCount()
        return gpu.thread.device

    def getDeviceProperties(device):
        if not 0 <= device < getDeviceCount():
            raise CUDARuntimeError(101)
        return {"name": b"CuPy test double", "major": 9, "minor": 0, "totalGlobalMem": 80 << 30}

    return {f.__name__: f for f in (getDeviceCount, getDevice, getDeviceProperties)}
