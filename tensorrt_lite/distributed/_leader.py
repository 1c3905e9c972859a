"""The coordinator's actor. It holds the service, starts and ends the workers, and takes their heartbeats.

The workers belong to it, so they outlive any client and never outlive it.
"""

import asyncio
import contextlib
import time
import uuid
from concurrent.futures import Future
from typing import Any, NamedTuple

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorrt_lite.distributed import _shares
from tensorrt_lite.distributed._actors import cause_of, find_actor, start_actor, worker_address
from tensorrt_lite.distributed._service import ClusterView, Service
from tensorrt_lite.distributed._worker import THREADS, Worker
from tensorrt_lite.errors import DeadlineExceededError, DeviceLostError

_TICK_SECONDS = 0.1
# The part of the heartbeat timeout that a task may be silent for. The rest is for noticing and telling the clients.
_SILENCE = 0.85


class Terms(NamedTuple):
    """What the first client has settled for all."""

    name: str
    cpus_per_task: float | None
    gpus_per_task: float | None
    heartbeat_timeout_secs: float
    # The user's home folder, if this is a private Ray, whose own processes have another.
    home: str | None


class _WorkerHandle(NamedTuple):
    incarnation: str
    handle: Any


class _ProcessMonitor:
    """Vouches for the workers of its machine. A kernel that holds Python's lock keeps a worker from answering."""

    def is_running(self, pid: int) -> bool:
        try:
            return psutil.Process(pid).status() not in ("stopped", "tracing-stop", "zombie", "dead")
        except psutil.Error:
            return False


class Leader:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._service = Service(_SILENCE * terms.heartbeat_timeout_secs, time.monotonic)
        self._jobs: dict[str, int] = {}
        self._members: dict[str, _WorkerHandle] = {}
        # One for each other node that has had a worker. Starting one on demand would take too long on a busy machine.
        self._monitors: dict[str, Any] = {}
        self._updating = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()

    async def call(self, method: str, *args: Any) -> Any:
        result = getattr(self._service, method)(*args)
        # Waiters share a future, so one that is cancelled must leave it alone.
        return await asyncio.shield(asyncio.wrap_future(result)) if isinstance(result, Future) else result

    async def describe(self) -> tuple[Terms, dict[str, int]]:
        async with self._updating:
            return self._terms, self._jobs

    async def update(self, jobs: dict[str, int] | None, seconds: float) -> ClusterView:
        """Start and end workers until each task of `jobs` has a live one."""
        async with self._updating:
            if not self._chores:
                self._spawn(self._keep_time())
            jobs = jobs or self._jobs
            tasks = [f"/job:{job}/task:{index}" for job, count in jobs.items() for index in range(count)]
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
            gpus = self._terms.gpus_per_task
            gpus = _shares.equal_share(nodes, "GPU", len(tasks)) if gpus is None else gpus
            request = nodes, len(tasks), self._terms.cpus_per_task, gpus
            # Any other Ray may yet grow.
            if self._terms.home is not None:
                _shares.check_room(*request)
            await asyncio.gather(*(self._await_verdict(task, member) for task, member in self._members.items()))
            # These go first, since the new ones may need their GPUs.
            if leaving := self._members.keys() - tasks:
                for task in leaving:
                    ray.kill(self._members.pop(task).handle)
                self._publish()
            kept = {task: m for task, m in self._members.items() if self._service.is_live(task, m.incarnation)}
            new = {task: self._start(task, _shares.actor_options(*request)) for task in tasks if task not in kept}
            places = await self._await_start(new, seconds, _shares.describe(*request))
            if first_checks := [asyncio.ensure_future(self._is_running(*place)) for place in places]:
                await asyncio.wait(first_checks, timeout=seconds)
            self._jobs, self._terms = jobs, self._terms._replace(gpus_per_task=gpus)
            self._members = {task: kept.get(task) or new[task] for task in tasks}
            self._publish()
            for (task, member), place in zip(new.items(), places, strict=True):
                self._spawn(self._take_heartbeats(task, member, *place))
            return self._service.view()

    def _publish(self) -> None:
        self._service.set_members({task: member.incarnation for task, member in self._members.items()})

    def _start(self, task: str, options: dict[str, Any]) -> _WorkerHandle:
        terms, incarnation = self._terms, uuid.uuid4().hex[:16]
        if terms.home is not None:
            options["runtime_env"]["env_vars"]["HOME"] = terms.home
        name = worker_address(terms.name, task, incarnation)
        args = task, incarnation, ray.get_runtime_context().current_actor, terms.heartbeat_timeout_secs
        handle = start_actor(Worker, name, *args, concurrency_groups=THREADS, scheduling_strategy="SPREAD", **options)
        return _WorkerHandle(incarnation, handle)

    async def _await_start(self, new: dict[str, _WorkerHandle], seconds: float, needs: str) -> list[tuple[str, int]]:
        beats = {task: asyncio.ensure_future(member.handle.beat.remote()) for task, member in new.items()}
        if beats:
            await asyncio.wait(beats.values(), timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        failed = {task: error for task, beat in beats.items() if beat.done() and (error := beat.exception())}
        late = [task for task, beat in beats.items() if beat.cancel()]
        if not failed and not late:
            return [beat.result() for beat in beats.values()]
        for member in new.values():
            ray.kill(member.handle)
        for task, error in failed.items():
            raise DeviceLostError(f"{task} failed to start. Ray says: {cause_of(error)}.")
        raise DeadlineExceededError(
            f"{', '.join(late)} did not start within {seconds:g} s: {needs}, of which other programs may hold some. "
            "Ask for less, add nodes, or raise start_timeout_secs."
        )

    async def _await_verdict(self, task: str, member: _WorkerHandle) -> None:
        """Wait until a task has answered or is lost, so that an update sees a death that nobody has noticed yet."""
        deadline = time.monotonic() + self._terms.heartbeat_timeout_secs
        while self._service.is_live(task, member.incarnation) and time.monotonic() < deadline:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(member.handle.beat.remote(), deadline - time.monotonic())
                return
            # The verdict is for the heartbeats to give, and they may need two more turns.
            await asyncio.sleep(_TICK_SECONDS)

    @property
    def _interval(self) -> float:
        return min(0.5, self._terms.heartbeat_timeout_secs / 10)

    async def _take_heartbeats(self, task: str, member: _WorkerHandle, node: str, pid: int) -> None:
        service, incarnation = self._service, member.incarnation
        beat = asyncio.ensure_future(member.handle.beat.remote())
        check: asyncio.Future[bool] | None = None
        while service.is_live(task, incarnation):
            await asyncio.sleep(self._interval)
            if not beat.done():
                check = check or asyncio.ensure_future(self._is_running(node, pid))
                if check.done():
                    if check.result():
                        service.heartbeat(task, incarnation)
                    check = None
                continue
            if (error := beat.exception()) is None:
                service.heartbeat(task, incarnation)
            elif not isinstance(error, ray.exceptions.ActorUnavailableError):
                service.lose(task, incarnation, f"its process ended. Ray says: {cause_of(error)}")
            beat, check = asyncio.ensure_future(member.handle.beat.remote()), None
        beat.cancel()
        # A frozen task must not wake up beside its replacement.
        ray.kill(member.handle)

    async def _is_running(self, node: str, pid: int) -> bool:
        if node == ray.get_runtime_context().get_node_id():
            return _ProcessMonitor().is_running(pid)
        if node not in self._monitors:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            self._monitors[node] = start_actor(
                _ProcessMonitor, None, num_cpus=0, max_restarts=-1, scheduling_strategy=there
            )
        try:
            return bool(await self._monitors[node].is_running.remote(pid))
        except ray.exceptions.RayError:
            return False

    async def _keep_time(self) -> None:
        while True:
            self._service.tick()
            await asyncio.sleep(_TICK_SECONDS)

    def _spawn(self, chore: Any) -> None:
        self._chores.add(task := asyncio.ensure_future(chore))
        task.add_done_callback(self._chores.discard)


def find_or_start(terms: Terms) -> tuple[Any, bool]:
    """The coordinator of that name, and whether this call has started it."""
    name = f"{terms.name} coordinator"
    while (handle := find_actor(name)) is None:
        with contextlib.suppress(ray.exceptions.ActorAlreadyExistsError):
            return start_actor(Leader, name, terms, lifetime="detached", num_cpus=0, max_concurrency=100_000), True
    return handle, False
