"""The timeline of a profile: the runtime's spans, and the times of ops and the memory between them."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, NamedTuple, final

from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.shapes import Spec, count_bytes
from tensorrt_lite._core.observer import Compute, Observer, Traffic
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.timeline import Timeline
from tensorrt_lite.errors import DeviceLostError

# Memory is sampled this often, and after each op whose results are this large.
SAMPLE_NANOSECONDS, SAMPLE_BYTES = 1_000_000, 1 << 20
MAX_SHAPES = 16


@final
@dataclass(slots=True)
class OpRun:
    name: str
    device: Device
    site: CallSite
    inputs: list[Spec]
    outputs: list[Spec]
    caller: threading.Thread
    # The stretch of the caller's time in which it handed the op over.
    call: tuple[int, int]
    thread: threading.Thread | None = None
    start: int = 0
    end: int = 0
    # The CUDA events before and after it, and later the times at which they happened.
    stamps: tuple[Any, Any] | None = None
    on_gpu: tuple[int, int] | None = None

    @property
    def cost(self) -> int:
        start, end = self.on_gpu or (self.start, self.end)
        return end - start


class Sample(NamedTuple):
    device: Device
    time: int
    bytes_in_use: int


@final
class Profiler(Timeline, Observer):
    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._sampled_at: dict[Device, int] = {}
        self.start = perf_counter_ns()

    def instrument(self, name: str, compute: Compute, traffic: Traffic, device: Device) -> Compute:
        """`compute`, which now leaves a record on whichever thread runs it."""
        if not self.has_room():
            return compute
        called, backend = perf_counter_ns(), device._backend
        inputs, outputs = ([Spec(x.shape, x.dtype) for x in group[:MAX_SHAPES]] for group in traffic)
        name, site = "fused call" if name == "call" else name, call_site()
        run = OpRun(name, device, site, inputs, outputs, threading.current_thread(), (called, perf_counter_ns()))

        def timed_compute() -> Sequence[Array]:
            run.thread, run.start = threading.current_thread(), perf_counter_ns()
            try:
                if isinstance(backend, CuPyBackend):
                    before, arrays = backend.stamp(), compute()
                    run.stamps = before, backend.stamp()
                else:
                    arrays = compute()
            finally:
                run.end = perf_counter_ns()
                self.add(run)
            is_due = run.end - self._sampled_at.get(device, 0) >= SAMPLE_NANOSECONDS
            if is_due or sum(map(count_bytes, outputs)) >= SAMPLE_BYTES:
                self.sample(device)
            return arrays

        return timed_compute

    def sample(self, device: Device) -> None:
        if device._is_proxy:
            return
        with contextlib.suppress(DeviceLostError):
            in_use = device._backend.bytes_in_use()
            self._sampled_at[device] = now = perf_counter_ns()
            self.add(Sample(device, now, in_use))


def read_gpu_times(runs: Sequence[OpRun]) -> None:
    """Wait for each GPU, once, and put its events on the host's clock. A lost one leaves the host's times."""
    for device in {run.device for run in runs if run.stamps}:
        backend = device._backend
        assert isinstance(backend, CuPyBackend)
        with contextlib.suppress(DeviceLostError):
            last = backend.stamp()
            backend.synchronize()
            now = perf_counter_ns()
            for run in runs:
                if run.device is device and run.stamps:
                    start = now - backend.nanoseconds_between(run.stamps[0], last)
                    # CUDA's answer is a float32, so a short time is not taken as a difference of long ones.
                    run.on_gpu = start, start + backend.nanoseconds_between(*run.stamps)
    for run in runs:
        run.stamps = None
