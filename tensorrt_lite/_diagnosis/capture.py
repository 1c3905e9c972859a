"""One process's share of a profile."""

import os
from typing import NamedTuple, final

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._core.scope import observe_everywhere
from tensorrt_lite._diagnosis import chrome_trace
from tensorrt_lite._diagnosis.profiler import OpRun, Profiler, read_gpu_times
from tensorrt_lite._diagnosis.table import Row, rows_of
from tensorrt_lite._runtime import manager, timeline
from tensorrt_lite.errors import StateError

# A record is an op, a span or a sample of memory.
MAX_RECORDS = 200_000

_lock = new_lock()


def _install(profiler: Profiler | None) -> None:
    timeline.current = profiler
    observe_everywhere(*([] if profiler is None else [profiler]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _install(None))


class Captured(NamedTuple):
    events: list[chrome_trace.Event]
    rows: list[Row]
    # The notice that records are missing, if any are.
    overflow: str | None


@final
class Capture:
    """Records from `begin` until `stop`."""

    _recorder: Profiler

    def is_running(self) -> bool:
        return timeline.current is getattr(self, "_recorder", self)

    def begin(self) -> None:
        with _lock:
            if timeline.current is not None:
                raise StateError("A profile is already running, and covers every thread. Mark parts with trace_range.")
            self._recorder = Profiler(MAX_RECORDS)
            self.start = self._recorder.start
            self._switch_to(self._recorder)

    def _switch_to(self, recorder: Profiler | None) -> None:
        _install(recorder)
        for device in manager.devices_in_use():
            self._recorder.sample(device)

    def stop(self) -> None:
        if self.is_running():
            self._switch_to(None)

    def read(self, task: str, origin: int) -> Captured:
        """Times count from `origin`. `task` is empty for the client."""
        recorder, records = self._recorder, list(self._recorder.records)
        notice = f"The profile is incomplete: {task or 'it'} stopped at {recorder.limit:,} records. Profile less."
        overflow = notice if recorder.has_overflowed else None
        runs = [record for record in records if isinstance(record, OpRun)]
        read_gpu_times(runs)
        # A remote op's row comes from its worker.
        rows = rows_of(run for run in runs if not run.device._task)
        if task:
            rows = [row._replace(device=f"{task}/device:{row.device}") for row in rows]
        return Captured(chrome_trace.events(records, origin, overflow, task or "tensorrt_lite"), rows, overflow)
