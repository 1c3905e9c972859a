"""One thread and one bounded first-in, first-out queue for each device."""

import contextlib
import contextvars
import math
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, ClassVar

from tensorrt_lite._base.blocks import THREADS_INHERIT
from tensorrt_lite._base.locks import sure_lock
from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._runtime import checks, timeline
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.checks import Doubts
from tensorrt_lite._runtime.failures import Failure, OpCall, already_seen

# The most bytes that queued ops may read and write together. One op is always admitted.
MAX_BYTES_IN_FLIGHT = 1 << 30
# How long a small op waits for a busy CPU before it joins the queue.
CATCH_UP_SECONDS = 0.001


class Pending:
    """Stands in for the array that an op has yet to make, has failed to, or has made subject to `doubts`."""

    __slots__ = ("array", "doubts", "dtype", "failure", "running", "shape", "size")

    def __init__(self, like: Shaped, failure: Failure | None = None, array: Array = None, doubts: Doubts = ()) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.size = math.prod(like.shape)
        self.array = array
        self.failure = failure
        self.doubts = doubts
        self.running: Task | None = None

    def wait(self) -> None:
        if (task := self.running) is not None:
            task.wait()

    def settle(self, *, wait: bool) -> None:
        """Take in the verdicts of the checks that this is in doubt of."""
        if self.running is not None:
            return
        for check in self.doubts:
            check.settle(wait=wait)
            if not check.is_settled:
                return
            if check.failure is not None:
                self.failure = check.failure
                return
        self.doubts = ()

    def follows_seen_failure(self) -> bool:
        """Whether this is bound to fail, because it depends on an op whose error has been raised."""
        return bool(already_seen) and any(_seen_failures([self]))


def array_of(data: Any) -> Array:
    """The array of data that are finished."""
    return data.array if type(data) is Pending else data


def _seen_failures(stack: list[Pending]) -> Iterator[Failure]:
    visited = set()
    while stack:
        pending = stack.pop()
        if (task := pending.running) is not None and task not in visited:
            visited.add(task)
            stack.extend(task.needs)
        # Read last: a task that finishes meanwhile sets this before it forgets its needs.
        yield from (x for x in (*[check.failure for check in pending.doubts], pending.failure) if x and x.seen)


def raise_seen_elsewhere(data: Iterable[object]) -> None:
    """Raise an error that `data` are bound to fail with, if only other threads have had it.

    A variable drops such an update as dealt with, so its thread would not learn that it was lost.
    """
    for failure in _seen_failures([x for x in data if type(x) is Pending]):
        if threading.current_thread() not in failure.told:
            raise failure.error()


@dataclass(eq=False, repr=False)
class Task:
    """A queued op: `compute` is called once everything in `needs` has its array."""

    call: OpCall
    compute: Callable[[], Sequence[Array]] | None
    # The cancellation managers that can call it off.
    group: tuple[Any, ...]
    needs: Sequence[Pending] = ()
    outputs: Sequence[Pending] = ()
    nbytes: int = 0

    def __post_init__(self) -> None:
        self.executor: Executor | None = None
        self.bytes_through = 0
        self.done = False
        self.reset_waiters()
        for output in self.outputs:
            output.running = self

    def reset_waiters(self) -> None:
        self._listeners: list[Callable[[], None]] = []
        # Bare locks, unlike events and conditions, stay consistent wherever Ctrl-C lands.
        self._unclaimed = threading.Lock()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def claim(self) -> bool:
        """Win the right to finish this task: running it and cancelling it exclude each other."""
        return not self.done and self._unclaimed.acquire(blocking=False)

    def run(self) -> tuple[Sequence[Array], Failure | None, Doubts]:
        """The arguments for `finish`."""
        assert self.compute is not None
        try:
            threading.current_thread().group = self.group  # type: ignore[attr-defined]
            return self.compute(), None, checks.collect(doubts_of(self.needs), self.call)
        except BaseException as error:
            return (), failure_of(error, self.needs, self.call), ()

    def finish(self, arrays: Sequence[Array] = (), failure: Failure | None = None, doubts: Doubts = ()) -> None:
        for position, output in enumerate(self.outputs):
            if failure is None:
                output.doubts, output.array = doubts, arrays[position]
            output.failure = failure
            output.running = None
        self.compute, self.needs, self.outputs = None, (), ()
        self.done = True
        self._unfinished.release()
        for listener in self._listeners:
            listener()

    def when_done(self, listener: Callable[[], None]) -> None:
        """Have `listener` called, once or twice and on any thread. It must neither raise nor block."""
        assert self.executor is not None
        self.executor.start()
        self._listeners.append(listener)
        if self.done:
            listener()

    def wait(self) -> None:
        if self.done:
            return
        assert self.executor is not None
        try:
            self.executor.start()
            with timeline.span("wait", "wait", op=self.call.name):
                # No Python runs between the two, so no Ctrl-C leaves it shut to the other waiters.
                list(map(operator.call, (self._unfinished.acquire, self._unfinished.release)))  # type: ignore[arg-type]
        except KeyboardInterrupt:
            Executor.interrupted = True
            Executor.interruptions += 1
            raise


class Executor:
    # Whether the last thing that happened to any queue was a Ctrl-C while waiting for it.
    interrupted: ClassVar[bool] = False
    # How often that has happened. A running loop stops when this changes, as it might never end.
    interruptions: ClassVar[int] = 0

    def __init__(self, name: str) -> None:
        self._name = name
        # Holds the running task too, so an empty backlog means that the device is free.
        self.backlog: deque[Task] = deque()
        self._is_retired = False
        self._last_waited_behind = -1
        self.reset()

    def reset(self) -> None:
        """Start without a thread. A forked child calls this, and carries on with what was queued."""
        self._thread: threading.Thread | None = None
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._admission = sure_lock()
        self.in_kernel = threading.Lock()
        for task in self.backlog:
            task.reset_waiters()
            task.call = task.call._replace(thread=None)

    def start(self) -> None:
        if self._thread is None:
            with self._admission:
                if self._thread is None:
                    # A context that it inherited would keep an open tape alive for good.
                    own: dict[str, Any] = {"context": contextvars.Context()} if THREADS_INHERIT else {}
                    thread = _ExecutorThread(target=self._serve, name=f"executor {self._name}", daemon=True, **own)
                    thread.start()
                    self._thread = thread

    def retire(self) -> None:
        """End the thread, since nothing more can be queued. The garbage collector may call this anywhere."""
        self._is_retired = True
        self._doorbell.put(None)

    def submit(self, task: Task, max_in_flight: int) -> None:
        """Queue `task`, first waiting for room."""
        Executor.interrupted = False
        task.executor = self
        self.start()
        while (oldest := self._admit(task, max_in_flight)) is not None:
            oldest.wait()
            # A cancelled task is finished, yet keeps its place until the thread reaches it.
            with self._admission:
                self._drop_finished()

    def catch_up(self) -> None:
        """Give the thread a moment to empty the queue, once for each op that it runs.

        Queueing a small op costs many times as much as running it, and a caller that keeps doing so starves the thread
        of the GIL. Without this, one large op would send all the small ones after it through the queue.
        """
        with contextlib.suppress(IndexError, Empty):
            first, last = self.backlog[0], self.backlog[-1]
            if first.call.serial != self._last_waited_behind:
                self._last_waited_behind = first.call.serial
                done: SimpleQueue[None] = SimpleQueue()
                last.when_done(lambda: done.put(None))
                done.get(timeout=CATCH_UP_SECONDS)

    def _admit(self, task: Task, max_in_flight: int) -> Task | None:
        """Append `task`, or return the task to wait for."""
        with self._admission:
            backlog = self.backlog
            task.bytes_through = task.nbytes + (backlog[-1].bytes_through if backlog else 0)
            if backlog:
                oldest = backlog[0]
                in_flight = task.bytes_through - oldest.bytes_through + oldest.nbytes
                if len(backlog) >= max_in_flight or in_flight > MAX_BYTES_IN_FLIGHT:
                    return oldest
            try:
                backlog.append(task)
            finally:
                self._doorbell.put(None)
        return None

    def _drop_finished(self) -> None:
        while self.backlog and self.backlog[0].done:
            self.backlog.popleft()

    def tasks(self) -> list[Task]:
        with self._admission:
            return list(self.backlog)

    def drain(self, owner: object = None) -> None:
        """Wait for what is queued now (only for what `owner` queued, if one is given)."""
        for task in reversed(self.tasks()):
            if owner is None or task.call.owner is owner:
                task.wait()

    def _serve(self) -> None:
        with self._admission:
            # After a Ctrl-C inside `start`, nobody knows whether this thread runs, and another takes its place.
            if self._thread is not threading.current_thread():
                return
        while not self._is_retired:
            while self._run_next():
                pass
            self._doorbell.get()

    def _run_next(self) -> bool:
        with self._admission:
            self._drop_finished()
            if not self.backlog:
                return False
            task = self.backlog[0]
        failure = first_failure(task.needs)
        with self.in_kernel:
            if task.claim():
                outcome = task.run() if failure is None else ((), failure, ())
                # One step, so that whoever wakes up finds the queue empty and may run inline.
                with self._admission:
                    task.finish(*outcome)
                    self._drop_finished()
                return True
        task.wait()
        return True


class _ExecutorThread(threading.Thread):
    # The cancellation managers of the task that it is running.
    group: tuple[object, ...] = ()


def is_abandoned() -> bool:
    """Whether the queued op that this thread is running has been cancelled."""
    return any(manager.is_cancelled for manager in getattr(threading.current_thread(), "group", ()))


def has_met_others() -> bool:
    """Whether the op that this thread is running has taken part in a collective, and so cannot start again."""
    return any(getattr(x, "has_met_others", False) for x in getattr(threading.current_thread(), "group", ()))


def on_executor_thread() -> bool:
    return type(threading.current_thread()) is _ExecutorThread


def first_failure(needs: Sequence[Pending]) -> Failure | None:
    """Wait for `needs` until one turns out to have failed."""
    for pending in needs:
        pending.wait()
        if pending.failure is not None:
            return pending.failure
    return None


def failure_of(error: BaseException, needs: Sequence[Pending], call: OpCall) -> Failure:
    """A kernel that was given garbage has nothing of its own to report."""
    return checks.verdict(doubts_of(needs)) or Failure(error, call)


def doubts_of(needs: Sequence[Pending]) -> Doubts:
    """The checks that a result of `needs` is in doubt of."""
    every = sorted({check for pending in needs for check in pending.doubts}, key=operator.attrgetter("order"))
    # The failure is read last, since another thread may settle a check between the two reads.
    ordered = [check for check in every if not check.is_settled or check.failure]
    # Nothing after a failure can change the outcome.
    return tuple(ordered[: next((place + 1 for place, check in enumerate(ordered) if check.failure), None)])
