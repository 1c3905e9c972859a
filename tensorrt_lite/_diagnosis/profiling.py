"""`profile` and `trace_range`."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, Self, TextIO, TypeVar, final

from tensorrt_lite._base.blocks import Block
from tensorrt_lite._base.callsite import call_site
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._diagnosis import chrome_trace
from tensorrt_lite._diagnosis.capture import Capture, Captured
from tensorrt_lite._diagnosis.table import Row, format_table
from tensorrt_lite._runtime import manager, timeline
from tensorrt_lite._runtime.backend import Proxy
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DeviceLostError, StateError

Function = TypeVar("Function", bound=Callable[..., Any])


@final
class Profile(Block):
    """After its block, `str` gives the table that was printed, and `rows` all of its rows, the costliest first."""

    @entry_point
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"profile: expected the path of a file to write, got {type(path).__name__}.")
        self._path = os.fspath(path)
        self._rows: list[Row] | None = None
        self._overflow: str | None = None
        self._capture, self._process = Capture(), os.getpid()
        self._file: TextIO | None = None
        self._workers: list[Callable[[], Any] | None] = []

    @property
    @entry_point
    def rows(self) -> list[Row]:
        """The rows of the table, the costliest first."""
        if self._rows is None:
            raise StateError("A profile has its table only after its block. Read it there.")
        return list(self._rows)

    def __repr__(self) -> str:
        return f"profile({self._path!r})"

    def __str__(self) -> str:
        if self._rows is None:
            return repr(self)
        return format_table(self._rows) + ("" if self._overflow is None else f"\n{self._overflow}")

    @entry_point
    def __enter__(self) -> Self:
        self._capture.begin()
        try:
            try:
                self._file = open(self._path, "w", encoding="utf-8")
            except (OSError, ValueError) as error:
                raise ArgumentError(
                    f"profile: cannot write to {self._path!r} ({error}). Give a file in a folder that exists."
                ) from None
            self._rows, self._process = None, os.getpid()
            backends = [device._backend for device in list(manager.named.values())]
            self._workers = [x.begin_profile(self._capture.start) for x in backends if isinstance(x, Proxy)]
        except BaseException:
            self._capture.stop()
            raise
        return self

    def _before(self) -> bool:
        return self._capture.is_running()

    def _undo(self, was_running: bool, _: object) -> None:
        if not was_running:
            self._capture.stop()
            if self._file is not None and not self._file.closed:
                self._leave(KeyboardInterrupt)

    def _leave(self, kind: type[BaseException] | None) -> None:
        if os.getpid() != self._process or self._file is None:
            return
        try:
            # After Ctrl-C, nobody wants to wait.
            if kind is None or issubclass(kind, Exception):
                manager.drain()
                if any(self._workers):
                    with contextlib.suppress(DeviceLostError):
                        manager.wait_for_streams()
        finally:
            self._capture.stop()
            with self._file:
                self._finish(self._file)
        print(self)

    def _finish(self, file: TextIO) -> None:
        of_workers = [end() for end in self._workers if end is not None]
        parts: list[Captured] = [self._capture.read("", self._capture.start), *filter(None, of_workers)]
        self._overflow = "\n".join(part.overflow for part in parts if part.overflow) or None
        self._rows = sorted((row for part in parts for row in part.rows), key=lambda row: -row.total)
        chrome_trace.write(file, [part.events for part in parts], self._overflow)


def profile(path: str | os.PathLike[str]) -> Profile:
    """A `with` block that records what every thread, device and worker does, as a Chrome trace that Perfetto opens.

    Leaving it waits for queued work, writes the file, and prints the costliest ops with their source lines.
    """
    return Profile(path)


@final
class TraceRange(Block):
    __slots__ = ("_name", "_open")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"trace_range: expected a name, as in trace_range('step'); got {type(name).__name__}."
            )
        self._name = name
        # For each entry that has not been left, its time and the NVTX module that was told of it.
        self._open: list[tuple[int, Any]] = []

    def __enter__(self) -> None:
        if (nvtx := manager.nvtx()) is not None:
            nvtx.RangePush(self._name.encode(errors="replace").decode())
        self._open.append((perf_counter_ns(), nvtx))

    def _before(self) -> int:
        return len(self._open)

    def _undo(self, depth: int, _: object) -> None:
        if len(self._open) > depth:
            self._leave(KeyboardInterrupt)

    def _leave(self, kind: type[BaseException] | None) -> None:
        start, nvtx = self._open.pop()
        if nvtx is not None:
            nvtx.RangePop()
        if (running := timeline.current) is not None:
            running.end_span("range", self._name, start, call_site(), {})

    def __call__(self, function: Function) -> Function:
        name = self._name
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ArgumentTypeError(
                f"trace_range({name!r}) decorates a function that is no generator, got {function!r}. Use a with block."
            )

        def in_range(*args: Any, **kwargs: Any) -> Any:
            with TraceRange(name):
                return function(*args, **kwargs)

        async def awaited_in_range(*args: Any, **kwargs: Any) -> Any:
            with TraceRange(name):
                return await function(*args, **kwargs)

        wrapper = awaited_in_range if inspect.iscoroutinefunction(function) else entry_point(in_range)
        return functools.update_wrapper(wrapper, function, updated=())  # type: ignore[return-value]


def trace_range(name: str) -> TraceRange:
    """A `with` block or a decorator that names a stretch of time: in a profile, and with a GPU as an NVTX range."""
    return TraceRange(name)
