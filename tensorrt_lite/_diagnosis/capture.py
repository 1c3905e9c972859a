"""One process's share of a profile."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from time import perf_counter_ns
from typing import Any, NamedTuple, final

from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.locks import after_fork, new_lock
from tensorrt_lite._base.shapes import Spec, count_bytes
from tensorrt_lite._core.interpreter import Compute, Observer, Traffic
from tensorrt_lite._core.scope import observe_everywhere
from tensorrt_lite._diagnosis.chrome_trace import Event, Events, OpRun, Sample, Span
from tensorrt_lite._diagnosis.table import Row, rows_of
from tensorrt_lite._runtime import manager, timeline
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite.errors import DeviceLostError, StateError

# A record is an op, a span or a sample of memory.
MAX_RECORDS = 200_000
# Memory is sampled this often, and after each op whose results are this large.
SAMPLE_NANOSECONDS, SAMPLE_BYTES = 1_000_000, 1 << 20
MAX_SHAPES = 16

_lock = new_lock()


@after_fork
def _uninstall() -> None:
    observe_everywhere()
    timeline.current = None


class Captured(NamedTuple):
    events: list[Event]
    rows: list[Row]
    # The notice that records are missing, if any are.
    overflow: str | None


@final
class Capture(Observer):
    """The first `MAX_RECORDS` records of all threads, from `begin` until `stop`."""

    def is_running(self) -> bool:
        return timeline.current is self

    def begin(self) -> None:
        with _lock:
            if timeline.current is not None:
                raise StateError("A profile is already running, and covers every thread. Mark parts with trace_range.")
            self._records: list[Span | OpRun | Sample] = []
            self._sampled_at: dict[Device, int] = {}
            self._has_overflowed, self.start = False, perf_counter_ns()
            timeline.current = self
            observe_everywhere(self)
        self._sample_all()

    def stop(self) -> None:
        if self.is_running():
            _uninstall()
            self._sample_all()

    def _has_room(self) -> bool:
        self._has_overflowed = len(self._records) >= MAX_RECORDS
        return not self._has_overflowed

    def _add(self, record: Span | OpRun | Sample) -> None:
        if self._has_room():
            self._records.append(record)

    def end_span(self, category: str, name: str, start: int, site: CallSite | None, details: dict[str, Any]) -> None:
        self._add(Span(category, name, threading.current_thread(), start, perf_counter_ns(), site, details))

    @contextlib.contextmanager
    def span(self, category: str, name: str, site: CallSite | None, details: dict[str, Any]) -> Iterator[None]:
        start = perf_counter_ns()
        try:
            yield
        finally:
            self.end_span(category, name, start, site, details)

    def instrument(self, name: str, compute: Compute, traffic: Traffic, device: Device) -> Compute:
        """`compute`, which now leaves a record on whichever thread runs it."""
        if not self._has_room():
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
                self._add(run)
            is_due = run.end - self._sampled_at.get(device, 0) >= SAMPLE_NANOSECONDS
            if is_due or sum(map(count_bytes, outputs)) >= SAMPLE_BYTES:
                self._sample(device)
            return arrays

        return timed_compute

    def _sample(self, device: Device) -> None:
        if device._is_proxy:
            return
        with contextlib.suppress(DeviceLostError):
            in_use = device._backend.bytes_in_use()
            self._sampled_at[device] = now = perf_counter_ns()
            self._add(Sample(device, now, in_use))

    def _sample_all(self) -> None:
        for device in manager.devices_in_use():
            self._sample(device)

    def read(self, task: str, origin: int) -> Captured:
        """Times count from `origin`. `task` is empty for the client."""
        records = list(self._records)
        notice = f"The profile is incomplete: {task or 'it'} stopped at {MAX_RECORDS:,} records. Profile less."
        overflow = notice if self._has_overflowed else None
        runs = [record for record in records if isinstance(record, OpRun)]
        _read_gpu_times(runs)
        # A remote op's row comes from its worker.
        rows = rows_of(run for run in runs if not run.device._task)
        if task:
            rows = [row._replace(device=f"{task}/device:{row.device}") for row in rows]
        return Captured(list(Events(origin).of(records, overflow, task or "tensorrt_lite")), rows, overflow)


def _read_gpu_times(runs: Sequence[OpRun]) -> None:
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
