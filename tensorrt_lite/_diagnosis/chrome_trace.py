"""A profile's records in the Trace Event Format, which Perfetto and chrome://tracing read."""

import itertools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO, TypeAlias, final

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._diagnosis.records import OpRun, Sample, Span
from tensorrt_lite._runtime.device import Device

VERSION = 1

Event: TypeAlias = dict[str, Any]
# A thread, or the stream of a GPU.
Track: TypeAlias = threading.Thread | Device


class _Slice(NamedTuple):
    start: int
    end: int
    category: str
    name: str
    details: dict[str, Any]


def _source(site: CallSite | None) -> dict[str, Any]:
    return {} if site is None else {"source": str(site)} | ({"gradient": True} if site.is_derivative else {})


@final
class _Events:
    def __init__(self, origin: int) -> None:
        self._origin, self._process = origin, os.getpid()
        self._ids = itertools.count(1)
        self._numbers: dict[Track, int] = {}
        self._slices: dict[Track, list[_Slice]] = {}

    def _event(self, phase: str, category: str, name: str, time: int, track: Track | None, **rest: Any) -> Event:
        # A viewer takes the thread whose number is the process's for the main one.
        number = 0 if track is None else self._numbers.setdefault(track, self._process + 1 + len(self._numbers))
        moment = max(time - self._origin, 0) / 1000
        return {"ph": phase, "cat": category, "name": name, "ts": moment, "pid": self._process, "tid": number, **rest}

    def _add(self, track: Track, piece: _Slice) -> None:
        self._slices.setdefault(track, []).append(piece._replace(start=max(piece.start, self._origin)))

    def _apart(self, piece: _Slice, track: Track) -> Iterator[Event]:
        """A span that may overlap others, as an asynchronous pair."""
        number = next(self._ids)
        yield self._event("b", piece.category, piece.name, piece.start, track, id=number, args=piece.details)
        yield self._event("e", piece.category, piece.name, piece.end, track, id=number)

    def _of_op(self, run: OpRun) -> Iterator[Event]:
        assert run.thread is not None
        shapes = {"inputs": list(map(describe, run.inputs)), "outputs": list(map(describe, run.outputs))}
        details = {"device": str(run.device), **shapes, **_source(run.site)}
        if run.on_gpu is not None:
            self._add(run.device, _Slice(*run.on_gpu, "gpu", run.name, details))
        if run.thread is not run.caller:
            self._add(run.caller, _Slice(*run.call, "submit", f"submit {run.name}", details))
            waiting = _Slice(
                run.call[1], run.start, "queue", f"queue {run.device}", {"op": run.name, **_source(run.site)}
            )
            yield from self._apart(waiting, run.caller)
            number = next(self._ids)
            yield self._event("s", "flow", "queued", sum(run.call) // 2, run.caller, id=number)
            # Without a binding point, the arrow ends at the next span to begin.
            yield self._event("f", "flow", "queued", run.start - 1, run.thread, id=number)
            details = details | {"queue_wait_us": (waiting.end - waiting.start) / 1000}
        self._add(run.thread, _Slice(run.start, run.end, "op", run.name, details))

    def _of_track(self, track: Track) -> Iterator[Event]:
        is_stream = isinstance(track, Device)
        name = f"{track} stream" if isinstance(track, Device) else track.name
        yield self._event("M", "__metadata", "thread_name", 0, track, args={"name": name})
        # The ends of the spans that are open, innermost last.
        ends: list[int] = []
        for piece in sorted(self._slices[track], key=lambda piece: (piece.start, -piece.end)):
            if is_stream and ends:
                # A stream does one thing at a time. Overlaps come from rounding, or from two threads' launches.
                piece = piece._replace(start=max(piece.start, ends[-1]), end=max(piece.end, ends[-1]))
            while ends and ends[-1] <= piece.start:
                ends.pop()
            if ends and piece.end > ends[-1]:
                # The ranges of asyncio's tasks interleave on one thread.
                yield from self._apart(piece, track)
                continue
            ends.append(piece.end)
            length = (piece.end - piece.start) / 1000
            yield self._event("X", piece.category, piece.name, piece.start, track, dur=length, args=piece.details)

    def of(self, records: Sequence[Span | OpRun | Sample], overflow: str | None, name: str) -> Iterator[Event]:
        yield self._event("M", "__metadata", "process_name", 0, None, args={"name": name})
        for record in records:
            if isinstance(record, OpRun):
                yield from self._of_op(record)
            elif isinstance(record, Sample):
                in_use = {"bytes": record.bytes_in_use}
                yield self._event("C", "memory", f"memory {record.device}", record.time, None, args=in_use)
            else:
                details = record.details | _source(record.site)
                self._add(record.thread, _Slice(record.start, record.end, record.category, record.name, details))
        for track in self._slices:
            yield from self._of_track(track)
        if overflow is not None:
            last = max((piece.end for pieces in self._slices.values() for piece in pieces), default=0)
            yield self._event("i", "profile", overflow, last, None, s="g")


def events(records: Sequence[Span | OpRun | Sample], origin: int, overflow: str | None, name: str) -> list[Event]:
    """The events of the process `name`. Times count from `origin`."""
    return list(_Events(origin).of(records, overflow, name))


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
