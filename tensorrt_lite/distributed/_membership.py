"""A client's contexts on a cluster's tasks: opening them, keeping them alive, and failing them with their tasks."""

import concurrent.futures
import threading
from typing import NamedTuple

from tensorrt_lite._devices.remote import Connection, abort_groups, recover
from tensorrt_lite.distributed._actors import Actor, reach, worker_address
from tensorrt_lite.distributed._agent import Coordinator
from tensorrt_lite.distributed._service import ClusterView, failure_of
from tensorrt_lite.errors import AbortedError, DeviceLostError, Error, StateError

_LONGEST_PING_INTERVAL = 10
_FAREWELL_SECONDS = 2


class TaskConnection(NamedTuple):
    incarnation: str
    actor: Actor
    link: Connection


class Membership:
    def __init__(self, name: str, agent: Coordinator, keep_alive_secs: float) -> None:
        self._name, self._agent, self._keep_alive = name, agent, keep_alive_secs
        # Replaced whole, so that it can be read without the lock.
        self.members: dict[str, TaskConnection] = {}
        self._view: ClusterView | None = None
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def adopt(self, view: ClusterView, *, afresh: bool = False) -> None:
        """Have a working context on each task of `view`, and on no other."""
        self.learn(view)
        self._drop([task for task, member in self.members.items() if afresh or member.link.loss is not None])
        for task, state in view.tasks.items():
            if task not in self.members:
                actor = reach(worker_address(self._name, task, state.incarnation))
                member = TaskConnection(state.incarnation, actor, Connection(task, actor, self._keep_alive))
                self.members = self.members | {task: member}
        self.members = {task: self.members[task] for task in view.tasks}
        recover()
        # A task may have died while its context was opened.
        self.learn(view)
        if self._view is not None and self._view.reports > view.reports:
            # A report since the update has aborted only the groups that `recover` has just replaced.
            abort_groups(AbortedError(self._view.last_report))
        if not self._threads:
            for chore in (self._watch, self._keep_contexts):
                self._threads.append(threading.Thread(target=chore, name="tensorrt_lite cluster", daemon=True))
                self._threads[-1].start()

    def learn(self, view: ClusterView) -> None:
        """Act on the newest view that has been seen."""
        with self._lock:
            before = self._view or view
            self._view = view = max(before, view, key=lambda seen: seen.version)
            for task, member in self.members.items():
                state = view.tasks.get(task)
                if state is None or state.incarnation != member.incarnation:
                    _fail(member, DeviceLostError(f"{task} was removed or replaced. Call the cluster's update()."))
                elif state.state == "lost":
                    _fail(member, failure_of(task, state))
            if view.reports > before.reports:
                abort_groups(AbortedError(view.last_report))

    def close(self) -> None:
        self._is_closed.set()
        self._agent._actor.fail(StateError("The cluster is closed. Connect again."))
        for thread in self._threads:
            thread.join()
        self._drop(list(self.members))

    def _drop(self, tasks: list[str]) -> None:
        dropped = {task: self.members[task] for task in tasks}
        self.members = {task: member for task, member in self.members.items() if task not in dropped}
        farewells: set[concurrent.futures.Future[None]] = set()
        for _, actor, link in dropped.values():
            earlier = set(actor.pending)
            link.close()
            farewells |= actor.pending - earlier
        try:
            # Or they may never leave this process, and the tasks would hold its tensors until they expire.
            concurrent.futures.wait(farewells, _FAREWELL_SECONDS)
        finally:
            for task, member in dropped.items():
                member.actor.fail(DeviceLostError(f"The context on {task} was closed."))

    def _watch(self) -> None:
        try:
            while self._view is not None:
                self.learn(self._agent._ask("watch", self._view.version))
        except Exception as error:
            if self._is_closed.is_set():
                return
            # Nobody would notice a frozen task from now on.
            remedy = "Call the cluster's shutdown(), and connect again."
            self._agent._actor.fail(DeviceLostError(f"{error} {remedy}"))
            for task, member in self.members.items():
                _fail(member, DeviceLostError(f"{task} is lost with its cluster. {error} {remedy}"))

    def _keep_contexts(self) -> None:
        interval = min(self._keep_alive / 5, _LONGEST_PING_INTERVAL) or _LONGEST_PING_INTERVAL
        while not self._is_closed.wait(interval):
            for member in self.members.values():
                member.link.ping()


def _fail(member: TaskConnection, error: Error) -> None:
    member.link.fail(error)
    member.actor.fail(error)
