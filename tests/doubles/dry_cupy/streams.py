"""Streams, events and graphs, with the rules that CUDA enforces during a capture."""

import itertools
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from tests.doubles.dry_cupy import status

_NULL_STREAMS = (0, 1)  # The default stream, and its explicit legacy name.
_PER_THREAD = 2
NON_BLOCKING = 1
GLOBAL_MODE, RELAXED_MODE = 0, 2


@dataclass(eq=False)
class Capture:
    origin: int
    mode: int
    thread: int
    nodes: list = field(default_factory=list)  # Pairs of a log entry and the function that does the work.
    behind: dict = field(default_factory=dict)  # For each stream taking part, the nodes that its next must follow.
    valid: bool = True

    def refuse(self, code):
        self.valid = False
        raise status.runtime_error(code)


@dataclass
class Stream:
    device: int
    flags: int = 0
    priority: int = 0
    capture: Capture | None = None


@dataclass
class Event:
    device: int
    recorded: bool = False
    capture: Capture | None = None
    behind: frozenset = frozenset()


class _Current(threading.local):
    device = 0


class Streams:
    def __init__(self, log):
        self.log = log
        self.current = _Current()
        self._handles = itertools.count(0x1000, 0x10)
        self._objects = {}
        self._captures = []

    def register(self, thing):
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def look_up(self, handle):
        if handle not in self._objects:
            raise status.runtime_error(status.INVALID_HANDLE)
        return self._objects[handle]

    def destroy(self, handle):
        self._objects.pop(handle, None)

    def stream(self, handle):
        if handle in _NULL_STREAMS:
            # The null stream waits for every blocking stream, which a capture cannot express.
            for capture in list(self._captures):
                origin = self.look_up(capture.origin)
                if origin.device == self.current.device and not origin.flags & NON_BLOCKING:
                    capture.refuse(status.CAPTURE_IMPLICIT)
        return Stream(self.current.device) if handle <= _PER_THREAD else self.look_up(handle)

    def _capture_of(self, handle):
        capture = self.stream(handle).capture
        if capture and not capture.valid:
            capture.refuse(status.CAPTURE_INVALIDATED)
        return capture

    def submit(self, handle, kind, work, /, **fields):
        """Do the work now, or record it if the stream is capturing."""
        if capture := self._capture_of(handle):
            capture.behind[handle] |= {len(capture.nodes)}
            capture.nodes.append(({"kind": kind, **fields, "stream": handle}, work))
        else:
            self.log.add(kind, **fields, stream=handle)
            work()

    def require_not_capturing(self, handle):
        if capture := self.stream(handle).capture:
            capture.refuse(status.CAPTURE_UNSUPPORTED)

    def require_relaxed(self):
        """Allocating and freeing are allowed only during captures in the relaxed mode."""
        for capture in list(self._captures):
            if capture.mode == GLOBAL_MODE or (
                capture.mode != RELAXED_MODE and capture.thread == threading.get_ident()
            ):
                capture.refuse(status.CAPTURE_UNSUPPORTED)

    def require_not_captured(self, event):
        if capture := self.look_up(event).capture:
            capture.refuse(status.CAPTURED_EVENT)

    def synchronize(self, handle):
        self.require_not_capturing(handle)
        self.log.add("sync", stream=handle, device=self.stream(handle).device)

    def synchronize_device(self):
        for capture in list(self._captures):
            if self.look_up(capture.origin).device == self.current.device:
                capture.refuse(status.CAPTURE_UNSUPPORTED)
        self.log.add("sync", stream=None, device=self.current.device)

    def record(self, event_handle, handle):
        event = self.look_up(event_handle)
        if event.device != self.stream(handle).device:
            raise status.runtime_error(status.INVALID_HANDLE)
        event.recorded, event.capture = True, self._capture_of(handle)
        if event.capture:
            event.behind = event.capture.behind[handle]
        self.submit(handle, "event_record", lambda: None, event=event_handle)

    def wait(self, handle, event_handle):
        event, capture = self.look_up(event_handle), self._capture_of(handle)
        if event.capture:
            if event.capture not in self._captures:
                raise status.runtime_error(status.INVALID_VALUE)
            if capture not in (None, event.capture):
                capture.refuse(status.CAPTURE_MERGE)
            if handle in _NULL_STREAMS:
                event.capture.refuse(status.CAPTURE_IMPLICIT)
            self.stream(handle).capture = event.capture
            event.capture.behind[handle] = event.capture.behind.get(handle, frozenset()) | event.behind
        elif capture and event.recorded:
            capture.refuse(status.CAPTURE_ISOLATION)
        self.submit(handle, "stream_wait", lambda: None, event=event_handle)

    def begin_capture(self, handle, mode):
        if handle <= _PER_THREAD:
            raise status.runtime_error(status.CAPTURE_UNSUPPORTED)
        stream = self.stream(handle)
        if stream.capture:
            raise status.runtime_error(status.ILLEGAL_STATE)
        stream.capture = Capture(handle, mode, threading.get_ident(), behind={handle: frozenset()})
        self._captures.append(stream.capture)

    def end_capture(self, handle):
        capture = self.stream(handle).capture
        if not capture:
            raise status.runtime_error(status.ILLEGAL_STATE)
        if capture.origin != handle:
            capture.refuse(status.CAPTURE_UNMATCHED)
        self._captures.remove(capture)
        for member in capture.behind:
            with suppress(KeyError):
                self._objects[member].capture = None
        entries = [entry for entry, _ in capture.nodes]
        work = {index for index, entry in enumerate(entries) if "event" not in entry}
        graph = self.register(capture.nodes) if capture.valid and work <= capture.behind[handle] else None
        self.log.add("capture", graph=graph, nodes=entries, stream=handle)
        if graph is None:
            raise status.runtime_error(status.CAPTURE_UNJOINED if capture.valid else status.CAPTURE_INVALIDATED)
        return graph

    def launch_graph(self, executable, handle):
        self.require_not_capturing(handle)
        graph, nodes = self.look_up(executable)
        self.log.add("graph_launch", graph=graph, nodes=[entry for entry, _ in nodes], stream=handle)
        for _, work in nodes:
            work()
