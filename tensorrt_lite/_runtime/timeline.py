"""Where the runtime notes what it is doing, while a profile is being taken."""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any, NamedTuple

from tensorrt_lite._base.callsite import CallSite


class Span(NamedTuple):
    """A stretch of one thread's time, in the nanoseconds of `perf_counter_ns`."""

    category: str
    name: str
    thread: threading.Thread
    start: int
    end: int
    site: CallSite | None
    details: dict[str, Any]


class Timeline:
    """The first `limit` records of all threads."""

    def __init__(self, limit: int) -> None:
        self.records: list[Any] = []
        self.limit = limit
        self.has_overflowed = False

    def has_room(self) -> bool:
        if len(self.records) >= self.limit:
            self.has_overflowed = True
        return not self.has_overflowed

    def add(self, record: Any) -> None:
        if self.has_room():
            self.records.append(record)

    def end_span(self, category: str, name: str, start: int, site: CallSite | None, details: dict[str, Any]) -> None:
        self.add(Span(category, name, threading.current_thread(), start, perf_counter_ns(), site, details))

    @contextlib.contextmanager
    def span(self, category: str, name: str, site: CallSite | None, details: dict[str, Any]) -> Iterator[None]:
        start = perf_counter_ns()
        try:
            yield
        finally:
            self.end_span(category, name, start, site, details)


# The timeline of the running profile.
current: Any = None
_NOTHING = contextlib.nullcontext()


def span(
    category: str, name: str, site: CallSite | None = None, **details: Any
) -> contextlib.AbstractContextManager[None]:
    """A `with` block that shows in the running profile, if there is one."""
    running = current
    return _NOTHING if running is None else running.span(category, name, site, details)
