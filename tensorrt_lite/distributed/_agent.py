"""Each process's way to the coordination service."""

import numbers
import os
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypeVar, final

from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._devices.channel import is_done_after
from tensorrt_lite.distributed._service import TaskState
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DeviceLostError, StateError

if TYPE_CHECKING:
    from tensorrt_lite.distributed._actors import Actor

Result = TypeVar("Result")

LABEL = "The cluster's coordinator"
MAX_KEY_LENGTH = 1024
MAX_VALUE_BYTES = 1 << 20
MAX_REPORT_LENGTH = 10_000
_STEP_SECONDS = 0.1

current: "Coordinator | None" = None


@final
class Coordinator:
    """A key-value store, barriers and task states, shared by a cluster's tasks and clients. See `coordinator`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Coordinator is not called directly. Use distributed.coordinator().")

    def _set_up(self, actor: "Actor", heartbeat_timeout: float, task: str | None = None, incarnation: str = "") -> Self:
        self._actor, self._heartbeat_timeout = actor, heartbeat_timeout
        self._task, self._incarnation = task, incarnation
        self._pid = os.getpid()
        return self

    @property
    def task(self) -> str | None:
        """This process's task, such as "/job:worker/task:1", or None on a client."""
        return self._task

    @entry_point
    def set(self, key: str, value: str | bytes, *, overwrite: bool = False) -> None:
        """Store up to 1 MiB. A key that has a value is a `StateError`, unless `overwrite` is true."""
        if not isinstance(value, str | bytes):
            raise ArgumentTypeError(f"set: a value is str or bytes, got {type(value).__name__}. Encode it first.")
        start = value[: MAX_VALUE_BYTES + 1]
        if len(start.encode(errors="replace") if isinstance(start, str) else start) > MAX_VALUE_BYTES:
            raise ArgumentError(f"set: a value has at most {MAX_VALUE_BYTES} bytes. Store a file's path instead.")
        self._ask("set", _key("set", key), value, bool(overwrite))

    @entry_point
    def get(self, key: str, *, timeout_secs: float = 600) -> str | bytes:
        """The value of a key, once it has one."""
        value: str | bytes = self._ask("get", _key("get", key), _seconds("get", timeout_secs))
        return value

    @entry_point
    def try_get(self, key: str) -> str | bytes:
        """The value of a key, or `NotFoundError` at once."""
        value: str | bytes = self._ask("try_get", _key("try_get", key))
        return value

    @entry_point
    def get_directory(self, key: str) -> dict[str, str | bytes]:
        """Everything under `key/`, by full key and in order. The key "/" gives the whole store."""
        return dict(self._ask("get_directory", _key("get_directory", key, may_be_root=True)))

    @entry_point
    def delete(self, key: str) -> None:
        """Remove a key and everything under it, if there is any."""
        self._ask("delete", _key("delete", key))

    @entry_point
    def barrier(self, name: str, *, tasks: Iterable[str] | None = None, timeout_secs: float = 600) -> None:
        """Wait until each of `tasks`, by default all, has called this. All get the same outcome."""
        members = None if tasks is None else task_names("barrier", tasks)
        self._ask_as_task("barrier", _key("barrier", name), members, _seconds("barrier", timeout_secs))

    @entry_point
    def cancel_barrier(self, name: str) -> None:
        """Raise `CancelledError` in the tasks that wait at a barrier, and in those that are yet to arrive."""
        self._ask("cancel_barrier", _key("cancel_barrier", name))

    @entry_point
    def task_states(self) -> dict[str, TaskState]:
        """The `state`, `incarnation` and `error` of each task."""
        return dict(self._ask("view").tasks)

    @entry_point
    def report_error(self, message: str) -> None:
        """Put this task in error, which fails its barriers and aborts collectives until the cluster is updated."""
        self._ask_as_task("report_error", str(message)[:MAX_REPORT_LENGTH])

    def __repr__(self) -> str:
        return f"<Coordinator, seen from {self._task or 'a client'}>"

    def _ask_as_task(self, method: str, *args: Any) -> None:
        if self._task is None:
            raise StateError(f"{method}: this is for tasks, and a client is none. Call it through Cluster.run.")
        self._ask(method, self._task, self._incarnation, *args)

    def _ask(self, method: str, *args: Any) -> Any:
        self._check_process(method)
        return self._wait(self._actor.call(method, *args))

    def _check_process(self, function: str) -> None:
        if os.getpid() != self._pid:
            raise StateError(f"{function}: a forked child cannot use a cluster. Start it with the 'spawn' method.")

    def _wait(self, reply: "Future[Result]") -> Result:
        """Wait for as long as the coordinator shows signs of life."""
        probe: Future[Any] | None = None
        # Counted in steps, so that a pause of this process is not held against the coordinator.
        silence = 0.0
        while not is_done_after(reply, _STEP_SECONDS):
            silence += _STEP_SECONDS
            if probe is not None and probe.done():
                probe, silence = None, 0.0
            elif silence >= 0.85 * self._heartbeat_timeout:
                raise DeviceLostError(f"{LABEL} is lost: it is frozen or cut off, and missed its heartbeats.")
            elif probe is None and silence >= self._heartbeat_timeout / 10:
                probe = self._actor.call("is_live", "", "")
        return reply.result()


def coordinator() -> Coordinator:
    """This process's agent of the coordination service, on a worker or on a connected client."""
    if current is None:
        raise StateError("coordinator: this process is in no cluster. Call distributed.connect first.")
    return current


def task_names(function: str, tasks: Iterable[str]) -> list[str]:
    names = [tasks] if isinstance(tasks, str) or not isinstance(tasks, Iterable) else list(tasks)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"{function}: tasks are names such as '/job:worker/task:0', got {tasks!r}.")
    return ["/" + name.strip().lower().strip("/").replace("/replica:0", "") for name in names]


def _key(function: str, key: str, *, may_be_root: bool = False) -> str:
    if not isinstance(key, str):
        raise ArgumentTypeError(f"{function}: expected a name such as 'run/step', got {type(key).__name__}.")
    if len(key) > MAX_KEY_LENGTH:
        raise ArgumentError(f"{function}: a name has at most {MAX_KEY_LENGTH} characters, got {len(key)}.")
    normal = "/".join(filter(None, key.split("/")))
    if not normal and not may_be_root:
        raise ArgumentError(f"{function}: expected a name such as 'run/step', got {key!r}.")
    return normal


def _seconds(function: str, seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"{function}: timeout_secs must be above 0, or math.inf for no limit; got {seconds!r}.")
    return float(seconds)
