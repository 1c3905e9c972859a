"""`connect`, and the cluster that it gives. Ray is imported only once there is one."""

import atexit
import concurrent.futures
import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, final

from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.config import CLUSTER_KEYS, cluster_options
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._devices.channel import is_done_after
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Executor
from tensorrt_lite.distributed import _agent
from tensorrt_lite.distributed._agent import Coordinator
from tensorrt_lite.distributed._engine import enter_ray
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ConfigError, DeadlineExceededError, StateError

Result = TypeVar("Result")

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(CLUSTER_KEYS),
    "jobs": {"worker": 2},
    "name": "default",
    "keep_alive_secs": 600,
    "heartbeat_timeout_secs": 10,
    "start_timeout_secs": 120,
}

# Held from the start of `connect` to the end of `close`.
_only_one = threading.Lock()


def connect(
    address: str | None = None,
    *,
    jobs: int | Mapping[str, int] | None = None,
    name: str | None = None,
    gpus_per_task: float | None = None,
    cpus_per_task: float | None = None,
    keep_alive_secs: float | None = None,
    heartbeat_timeout_secs: float | None = None,
    start_timeout_secs: float | None = None,
) -> "Cluster":
    """Start workers on this machine, or in the Ray at `address`, and make their devices usable by name.

    An argument that is left out comes from the `[cluster]` table of the current context's config file, then from the
    running cluster of that name, then from the defaults: `jobs=2`, `name="default"`, equal shares of the GPUs and
    cores, `keep_alive_secs=600`, `heartbeat_timeout_secs=10` and `start_timeout_secs=120`.
    """
    arguments = locals()
    given = cluster_options("connect: ", {key: arguments[key] for key in CLUSTER_KEYS})
    given = current_scope().settings.cluster | given
    if _agent.current is not None:
        _agent.current._check_process("connect")
        if _agent.current.task is not None:
            raise StateError(f"connect: this process is {_agent.current.task}. Only a client can connect.")
    if not _only_one.acquire(blocking=False):
        raise StateError("connect: this process is connected already. Close that cluster first, or update it.")
    with contextlib.ExitStack() as undo:
        undo.callback(_only_one.release)
        cluster = object.__new__(Cluster)
        cluster._open(given, undo)
        cluster._undo = undo.pop_all()
    return cluster


@final
class Cluster:
    """This process's connection to a set of tasks. `connect` makes one, and leaving its `with` block closes it."""

    _undo: contextlib.ExitStack

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Cluster is not called directly. Use distributed.connect().")

    def _open(self, given: dict[str, Any], undo: contextlib.ExitStack) -> None:
        options = _DEFAULTS | given
        self._lock, self._is_closed, self._seconds = threading.RLock(), False, options["start_timeout_secs"]
        self._address, is_private = enter_ray(options["address"], self._seconds, undo)

        from tensorrt_lite.distributed._actors import Actor
        from tensorrt_lite.distributed._leader import Terms, find_or_start
        from tensorrt_lite.distributed._membership import Membership

        home = os.path.expanduser("~") if is_private else None
        wanted = Terms(*(options[key] for key in Terms._fields[:-1]), home)  # type: ignore[call-arg]
        # A cluster that fails to start is not left behind.
        handle, self._ends_workers = find_or_start(wanted)
        self._leader = leader = Actor(_agent.LABEL, handle)
        undo.callback(lambda: leader.kill() if self._ends_workers else None)
        if not is_done_after(description := leader.send("describe"), self._seconds):
            raise DeadlineExceededError(
                f"connect: the coordinator of {wanted.name!r} did not answer within {self._seconds:g} s. "
                "Raise start_timeout_secs, or use another name if it is frozen."
            )
        terms, jobs = description.result()
        _check_agreement(given, terms._asdict() | ({"jobs": jobs} if jobs else {}))

        self._agent = object.__new__(Coordinator)._set_up(leader, terms.heartbeat_timeout_secs)
        self._membership = Membership(terms.name, self._agent, options["keep_alive_secs"])
        undo.callback(self._membership.close)
        self._update(None if jobs else options["jobs"])
        self._ends_workers &= options["address"] is None
        _agent.current = self._agent
        undo.callback(setattr, _agent, "current", None)
        # This comes before Ray's own handler, which was registered earlier.
        atexit.register(self._close_at_exit)
        undo.callback(atexit.unregister, self._close_at_exit)

    @property
    def address(self) -> str:
        """What another process passes to `connect` to join."""
        return self._address

    @property
    def tasks(self) -> list[str]:
        """Names such as "/job:worker/task:1", by job and then by index."""
        return list(self._membership.members)

    @property
    def devices(self) -> list[Device]:
        """Each task's GPUs, or its CPU if it has none."""
        by_task = [member.link.devices for member in self._membership.members.values()]
        return [device for own in by_task for device in [d for d in own if d.kind == "gpu"] or own[:1]]

    @property
    def coordinator(self) -> Coordinator:
        """What `distributed.coordinator()` gives in this process."""
        return self._agent

    @entry_point
    def update(self, jobs: int | Mapping[str, int] | None = None) -> None:
        """Replace lost tasks, clear reports, and add or remove tasks to match `jobs`. The rest keep their state."""
        self._check_open("update")
        self._update(cluster_options("update: ", {"jobs": jobs}).get("jobs"))

    @entry_point
    def reset(self) -> None:
        """Update, and drop all of this client's tensors, variables and functions on every task."""
        self._check_open("reset")
        self._update(None, afresh=True)

    @entry_point
    def run(self, function: Callable[..., Result], *args: Any, tasks: Iterable[str] | None = None) -> list[Result]:
        """Call `function(*args)` on each of `tasks` at once, by default on all. Gives the results in that order.

        The first error is raised as soon as it happens, with a note that names its task. The other calls go on.
        """
        self._check_open("run")
        members = self._membership.members
        chosen = list(members) if tasks is None else _agent.task_names("run", tasks)
        for task in chosen:
            if task not in members:
                raise ArgumentError(f"run: there is no task {task!r}. {choices(task, members)}")
        call = _pickled(function, args)
        replies = {members[task].actor.send("invoke", call): task for task in chosen}
        results = {}
        try:
            for reply in concurrent.futures.as_completed(replies):
                pickled, trace = reply.result()
                results[reply] = outcome = pickle.loads(pickled)
                if trace is not None:
                    outcome.add_note(f"It was raised on {replies[reply]}. {trace}")
                    raise outcome
        except Exception:
            self._catch_up()
            raise
        self._catch_up()
        return [results[reply] for reply in replies]

    @entry_point
    def close(self) -> None:
        """Wait for queued ops, drop this client's remote state and disconnect. Workers end if it gave no address."""
        self._close(waits=True)

    @entry_point
    def shutdown(self) -> None:
        """Close, and end the workers and the coordinator for all clients."""
        self._check_open("shutdown")
        self._ends_workers = True
        self.close()

    def __enter__(self) -> Self:
        self._check_open("with")
        return self

    @entry_point
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(waits=kind is None)

    def __repr__(self) -> str:
        return f"<Cluster at {self.address}, {'closed' if self._is_closed else f'{len(self.tasks)} tasks'}>"

    def _close(self, *, waits: bool) -> None:
        if os.getpid() == self._agent._pid and not self._is_closed:
            self._is_closed = True
            with self._undo:
                if waits:
                    manager.drain()

    def _close_at_exit(self) -> None:
        self._close(waits=not Executor.interrupted and not hasattr(sys, "last_value"))

    def _update(self, jobs: dict[str, int] | None, *, afresh: bool = False) -> None:
        with self._lock:
            view = self._agent._wait(self._leader.send("update", jobs, self._seconds))
            self._membership.adopt(view, afresh=afresh)

    def _catch_up(self) -> None:
        """Make what the tasks have reported so far take effect before the caller's next line."""
        if self._leader.loss is None:
            self._membership.learn(self._agent._ask("view"))

    def _check_open(self, function: str) -> None:
        self._agent._check_process(function)
        if self._is_closed:
            raise StateError(f"{function}: the cluster is closed. Connect again.")


def _check_agreement(given: dict[str, Any], running: dict[str, Any]) -> None:
    for key in sorted(given.keys() & running.keys()):
        if given[key] != running[key]:
            remedy = ", and call update" if key == "jobs" else ""
            raise ConfigError(
                f"connect: {key} is {given[key]}, but the cluster {running['name']!r} is running with {running[key]}. "
                f"Use another name, or leave {key} out{remedy}."
            )


def _pickled(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    import cloudpickle

    if not callable(function):
        raise ArgumentTypeError(f"run: expected a function, got {type(function).__name__}.")
    try:
        return bytes(cloudpickle.dumps((function, args)))
    except (TypeError, pickle.PicklingError) as error:
        raise ArgumentTypeError(
            f"run: the function, what it refers to and its arguments must be picklable: {error}. "
            "On a worker, distributed.coordinator() stands in for the cluster."
        ) from error
