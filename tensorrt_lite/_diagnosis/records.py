"""What a profile is made of: the runtime's spans, the times of ops, and samples of memory."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, NamedTuple, final

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite.errors import DeviceLostError


class Span(NamedTuple):
    """A stretch of one thread's time, in the nanoseconds of `perf_counter_ns`."""

    category: str
    name: str
    thread: threading.Thread
    start: int
    end: int
    site: CallSite | None
    details: dict[str, Any]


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
