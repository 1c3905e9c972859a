"""The coordination service: task states, a key-value store and barriers.

It knows no transport, has no thread and never blocks: what must wait is a future, which `tick` or a later call settles.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorrt_lite.errors import (
    AbortedError,
    ArgumentError,
    CancelledError,
    DeadlineExceededError,
    DeviceLostError,
    Error,
    NotFoundError,
    StateError,
)

# A longer gap between ticks means that the service itself was held up, and could hear nobody.
_LONGEST_TICK = 0.5


class TaskState(NamedTuple):
    """`state` is "connected", "error" (it has reported one) or "lost". `incarnation` differs for each process."""

    state: str
    incarnation: str
    error: str | None


class ClusterView(NamedTuple):
    """The cluster at one moment. `version` grows with each change."""

    version: int
    tasks: dict[str, TaskState]
    # How many errors have ever been reported, and the last of them.
    reports: int
    last_report: str


@dataclass
class _Round:
    """One use of a barrier. A round that has failed stays until its latecomers have been told."""

    members: frozenset[str]
    seconds: float
    deadline: float
    arrived: set[str] = field(default_factory=set)
    outcome: "Future[None]" = field(default_factory=Future)


class _KeyWaiter(NamedTuple):
    key: str
    seconds: float
    deadline: float
    value: "Future[str | bytes]"


def failure_of(task: str, state: TaskState) -> Error:
    if state.state == "lost":
        return DeviceLostError(f"{task} is lost: {state.error}. Call the cluster's update() to replace it.")
    return AbortedError(f"{task} reported an error: {state.error}\nCall the cluster's update() to go on.")


def _listed(tasks: Iterable[str]) -> str:
    return ", ".join(sorted(tasks))


class Service:
    def __init__(self, silence_limit: float, clock: Callable[[], float]) -> None:
        self._silence_limit, self._clock = silence_limit, clock
        self._last_tick = clock()
        self._tasks: dict[str, TaskState] = {}
        self._silence: dict[str, float] = {}
        self._version = self._reports = 0
        self._last_report = ""
        self._change: Future[ClusterView] = Future()
        self._store: dict[str, str | bytes] = {}
        self._readers: list[_KeyWaiter] = []
        self._barriers: dict[str, list[_Round]] = {}

    def view(self) -> ClusterView:
        return ClusterView(self._version, dict(self._tasks), self._reports, self._last_report)

    def watch(self, version: int) -> "ClusterView | Future[ClusterView]":
        """The view, once it is newer than `version`."""
        return self.view() if version < self._version else self._change

    def set_members(self, incarnations: dict[str, str]) -> None:
        """Make these the tasks, and forget reported errors and the barriers that have failed."""
        tasks = {task: TaskState("connected", incarnation, None) for task, incarnation in incarnations.items()}
        for task, old in self._tasks.items():
            if incarnations.get(task) != old.incarnation:
                self._fail_barriers(task, DeviceLostError(f"{task} has left the cluster."))
            elif old.state == "lost":
                tasks[task] = old
        self._tasks = tasks
        self._silence = dict.fromkeys(incarnations, 0.0)
        self._barriers = {name: [last] for name in self._barriers if (last := self._open_round(name))}
        self._announce()

    def is_live(self, task: str, incarnation: str) -> bool:
        known = self._tasks.get(task)
        return known is not None and known.incarnation == incarnation and known.state != "lost"

    def heartbeat(self, task: str, incarnation: str) -> None:
        if self.is_live(task, incarnation):
            self._silence[task] = 0.0

    def lose(self, task: str, incarnation: str, reason: str) -> None:
        if self.is_live(task, incarnation):
            self._fail(task, TaskState("lost", incarnation, reason))

    def report_error(self, task: str, incarnation: str, message: str) -> None:
        self._check_member("report_error", task, incarnation)
        if self._tasks[task].state == "connected":
            state = TaskState("error", incarnation, message)
            self._reports, self._last_report = self._reports + 1, str(failure_of(task, state))
            self._fail(task, state)

    def tick(self) -> None:
        """Act on every deadline that has passed."""
        now = self._clock()
        elapsed, self._last_tick = min(now - self._last_tick, _LONGEST_TICK), now
        for task, state in self._tasks.items():
            self._silence[task] += elapsed
            if self._silence[task] > self._silence_limit:
                self.lose(task, state.incarnation, "it is frozen or cut off, and missed its heartbeats")
        for key, seconds, deadline, value in self._readers:
            if deadline <= now:
                value.set_exception(DeadlineExceededError(f"get: nobody set the key {key!r} within {seconds:g} s."))
        self._readers = [reader for reader in self._readers if not reader.value.done()]
        for name in self._barriers:
            if (last := self._open_round(name)) and last.deadline <= now:
                missing = _listed(last.members - last.arrived)
                late = DeadlineExceededError(f"barrier {name!r}: {missing} did not arrive within {last.seconds:g} s.")
                last.outcome.set_exception(late)

    def set(self, key: str, value: str | bytes, overwrite: bool) -> None:
        if key in self._store and not overwrite:
            raise StateError(f"set: the key {key!r} has a value already. Pass overwrite=True to replace it.")
        self._store[key] = value
        for reader in self._readers:
            if reader.key == key:
                reader.value.set_result(value)
        self._readers = [reader for reader in self._readers if reader.key != key]

    def get(self, key: str, seconds: float) -> "str | bytes | Future[str | bytes]":
        if key in self._store:
            return self._store[key]
        self._readers.append(_KeyWaiter(key, seconds, self._clock() + seconds, Future()))
        return self._readers[-1].value

    def try_get(self, key: str) -> str | bytes:
        if key not in self._store:
            raise NotFoundError(f"try_get: there is no key {key!r}. Use get to wait for it.")
        return self._store[key]

    def get_directory(self, key: str) -> dict[str, str | bytes]:
        prefix = f"{key}/" if key else ""
        return {name: self._store[name] for name in sorted(name for name in self._store if name.startswith(prefix))}

    def delete(self, key: str) -> None:
        for name in [key, *self.get_directory(key)]:
            self._store.pop(name, None)

    def barrier(
        self, task: str, incarnation: str, name: str, tasks: Sequence[str] | None, seconds: float
    ) -> "Future[None]":
        self._check_member("barrier", task, incarnation)
        members = frozenset(self._tasks if tasks is None else tasks)
        if unknown := members - self._tasks.keys():
            raise ArgumentError(f"barrier {name!r}: there is no {_listed(unknown)}. The tasks: {_listed(self._tasks)}.")
        if task not in members:
            raise ArgumentError(f"barrier {name!r}: {task} called it, but is not among its tasks ({_listed(members)}).")
        rounds = self._barriers.setdefault(name, [])
        current = next((r for r in rounds if task in r.members - r.arrived), None) or self._open_round(name)
        if current is None:
            rounds.append(current := _Round(members, seconds, self._clock() + seconds))
        if task in current.arrived:
            raise StateError(f"barrier {name!r}: {task} is waiting at it already. Use another name, or cancel_barrier.")
        if task in current.members:
            current.arrived.add(task)
        if not current.outcome.done():
            self._settle(name, current, task, members)
        if current.arrived == current.members:
            rounds.remove(current)
        if not rounds:
            del self._barriers[name]
        return current.outcome

    def cancel_barrier(self, name: str) -> None:
        if (current := self._open_round(name)) is None:
            raise NotFoundError(f"cancel_barrier: no task is waiting at a barrier {name!r}.")
        current.outcome.set_exception(CancelledError(f"barrier {name!r} was cancelled."))

    def _settle(self, name: str, current: _Round, task: str, members: frozenset[str]) -> None:
        failed = [member for member in sorted(members) if self._tasks[member].state != "connected"]
        if members != current.members:
            lists = f"{task} gave the tasks {_listed(members)}, and the first to arrive gave {_listed(current.members)}"
            current.outcome.set_exception(ArgumentError(f"barrier {name!r}: {lists}. They must agree."))
        elif failed:
            current.outcome.set_exception(failure_of(failed[0], self._tasks[failed[0]]))
        elif current.arrived == members:
            current.outcome.set_result(None)

    def _open_round(self, name: str) -> _Round | None:
        rounds = self._barriers.get(name)
        return rounds[-1] if rounds and not rounds[-1].outcome.done() else None

    def _check_member(self, function: str, task: str, incarnation: str) -> None:
        if not self.is_live(task, incarnation):
            raise StateError(f"{function}: this process is no longer the cluster's {task}.")

    def _fail(self, task: str, state: TaskState) -> None:
        self._tasks[task] = state
        self._fail_barriers(task, failure_of(task, state))
        self._announce()

    def _fail_barriers(self, task: str, error: Exception) -> None:
        for name in self._barriers:
            if (current := self._open_round(name)) and task in current.members:
                current.outcome.set_exception(error)

    def _announce(self) -> None:
        self._version += 1
        change, self._change = self._change, Future()
        change.set_result(self.view())
