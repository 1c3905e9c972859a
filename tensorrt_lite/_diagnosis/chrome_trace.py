"""A profile's records, and their form in the Trace Event Format, which Perfetto and chrome://tracing read."""

import itertools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO, TypeAlias, final

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._base.shapes import Spec, describe
from tensorrt_lite._runtime.device import Device

VERSION = 1

Event: TypeAlias = dict[str, Any]
# A thread, or the stream of a GPU.
Track: TypeAlias = threading.Thread | Device


class Span(NamedTuple):
    """A stretch of one track's time, in the nanoseconds of `perf_counter_ns`."""

    category: str
    name: str
    track: Track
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


def _arguments(span: Span) -> dict[str, Any]:
    if span.site is None:
        return span.details
    return span.details | {"source": str(span.site)} | ({"gradient": True} if span.site.is_derivative else {})


@final
class Events:
    """The events of one process. Times count from `origin`."""

    def __init__(self, origin: int) -> None:
        self._origin, self._process = origin, os.getpid()
        self._ids = itertools.count(1)
        self._numbers: dict[Track, int] = {}
        self._spans: dict[Track, list[Span]] = {}

    def _event(self, phase: str, category: str, name: str, time: int, track: Track | None, **rest: Any) -> Event:
        # A viewer takes the thread whose number is the process's for the main one.
        number = 0 if track is None else self._numbers.setdefault(track, self._process + 1 + len(self._numbers))
        moment = max(time - self._origin, 0) / 1000
        return {"ph": phase, "cat": category, "name": name, "ts": moment, "pid": self._process, "tid": number, **rest}

    def _add(self, span: Span) -> None:
        self._spans.setdefault(span.track, []).append(span._replace(start=max(span.start, self._origin)))

    def _apart(self, span: Span) -> Iterator[Event]:
        """A span that may overlap others, as an asynchronous pair."""
        number = next(self._ids)
        yield self._event("b", span.category, span.name, span.start, span.track, id=number, args=_arguments(span))
        yield self._event("e", span.category, span.name, span.end, span.track, id=number)

    def _of_op(self, run: OpRun) -> Iterator[Event]:
        assert run.thread is not None
        shapes = {"inputs": list(map(describe, run.inputs)), "outputs": list(map(describe, run.outputs))}
        details: dict[str, Any] = {"device": str(run.device), **shapes}
        if run.on_gpu is not None:
            self._add(Span("gpu", run.name, run.device, *run.on_gpu, run.site, details))
        if run.thread is not run.caller:
            self._add(Span("submit", f"submit {run.name}", run.caller, *run.call, run.site, details))
            wait = Span("queue", f"queue {run.device}", run.caller, run.call[1], run.start, run.site, {"op": run.name})
            yield from self._apart(wait)
            number = next(self._ids)
            yield self._event("s", "flow", "queued", sum(run.call) // 2, run.caller, id=number)
            # Without a binding point, the arrow ends at the next span to begin.
            yield self._event("f", "flow", "queued", run.start - 1, run.thread, id=number)
            details = details | {"queue_wait_us": (wait.end - wait.start) / 1000}
        self._add(Span("op", run.name, run.thread, run.start, run.end, run.site, details))

    def _of_track(self, track: Track) -> Iterator[Event]:
        is_stream = isinstance(track, Device)
        name = f"{track} stream" if isinstance(track, Device) else track.name
        yield self._event("M", "__metadata", "thread_name", 0, track, args={"name": name})
        # The ends of the spans that are open, innermost last.
        ends: list[int] = []
        for span in sorted(self._spans[track], key=lambda span: (span.start, -span.end)):
            if is_stream and ends:
                # A stream does one thing at a time. Overlaps come from rounding, or from two threads' launches.
                span = span._replace(start=max(span.start, ends[-1]), end=max(span.end, ends[-1]))
            while ends and ends[-1] <= span.start:
                ends.pop()
            if ends and span.end > ends[-1]:
                # The ranges of asyncio's tasks interleave on one thread.
                yield from self._apart(span)
                continue
            ends.append(span.end)
            length = (span.end - span.start) / 1000
            yield self._event("X", span.category, span.name, span.start, track, dur=length, args=_arguments(span))

    def of(self, records: Sequence[Span | OpRun | Sample], overflow: str | None, name: str) -> Iterator[Event]:
        yield self._event("M", "__metadata", "process_name", 0, None, args={"name": name})
        for record in records:
            if isinstance(record, OpRun):
                yield from self._of_op(record)
            elif isinstance(record, Sample):
                in_use = {"bytes": record.bytes_in_use}
                yield self._event("C", "memory", f"memory {record.device}", record.time, None, args=in_use)
            else:
                self._add(record)
        for track in self._spans:
            yield from self._of_track(track)
        if overflow is not None:
            last = max((span.end for spans in self._spans.values() for span in spans), default=0)
            yield self._event("i", "profile", overflow, last, None, s="g")


def _side_by_side(processes: Sequence[list[Event]]) -> Iterator[Event]:
    """Processes of different hosts may have the same numbers, so each gets a range after those before it."""
    taken = last_id = 0
    for own in processes:
        shift, first_id = taken and taken + 1 - own[0]["pid"], last_id
        for event in own:
            moved = event | {"pid": event["pid"] + shift, "tid": event["tid"] and event["tid"] + shift}
            if "id" in event:
                moved["id"] += first_id
            taken, last_id = max(taken, moved["pid"], moved["tid"]), max(last_id, moved.get("id", 0))
            yield moved


def write(file: TextIO, processes: Sequence[list[Event]], overflow: str | None) -> None:
    """`overflow` is the notice that records are missing, if any are."""
    file.write(f'{{"otherData": {json.dumps({"version": VERSION, "overflow": overflow})}, "traceEvents": [')
    for number, event in enumerate(_side_by_side(processes)):
        file.write((",\n" if number else "\n") + json.dumps(event))
    file.write("\n]}\n")
