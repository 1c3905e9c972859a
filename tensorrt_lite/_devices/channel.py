"""The ordered stream of instructions to one remote device."""

import concurrent.futures
import contextlib
import copy
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, final

from tensorrt_lite._devices.rendezvous import Peer, new_id
from tensorrt_lite._runtime import timeline
from tensorrt_lite._runtime.executor import Executor
from tensorrt_lite.errors import DeviceLostError, Error

if TYPE_CHECKING:
    from tensorrt_lite._devices.remote import Connection

# A client waits when it is two such windows ahead of its worker. An instruction counts as 32 KiB.
WINDOW_BYTES = 1 << 26
_INSTRUCTION_BYTES = 1 << 15
# Freed tensors wait this long for an op to travel with.
_IDLE_SECONDS = 0.1


def is_done_after(future: "Future[Any]", seconds: float) -> bool:
    return bool(concurrent.futures.wait([future], seconds).done)


class Endpoint(Protocol):
    """One incarnation of a task."""

    address: str

    def call(self, method: str, *args: Any) -> "Future[Any]":
        """Call a method of the task's `Server`, without waiting."""


@final
class Reply:
    """The outcome of an instruction: an error, or what it gave."""

    __slots__ = ("_channel", "_open", "group", "has_arrived", "instruction", "outcome")

    def __init__(self, channel: "Channel", instruction: tuple[Any, ...], group: Sequence[Any]) -> None:
        self._channel = channel
        # The cancellation managers that can stop it.
        self.group = group
        self.instruction = instruction
        self.outcome: Any = None
        self.has_arrived = False
        self._open = threading.Lock()
        self._open.acquire()

    def arrive(self, outcome: Any) -> None:
        self.outcome, self.instruction, self.has_arrived = outcome, (), True
        self._open.release()

    def wait(self) -> Any:
        if not self.has_arrived:
            self._channel.check_process()
            try:
                with timeline.span("wait", "wait", device=self._channel.peer.name), self._open:
                    pass
            except KeyboardInterrupt:
                Executor.interrupted = True
                Executor.interruptions += 1
                raise
        return self.outcome

    def result(self) -> Any:
        if isinstance(outcome := self.wait(), Error):
            raise copy.copy(outcome)
        return outcome


@final
class Channel:
    """One batch is under way at a time. What is added meanwhile makes the next, so batches grow with the load."""

    def __init__(self, link: "Connection", name: str, local_name: str) -> None:
        self.link, self._local_name = link, local_name
        self.peer = Peer(name, local_name.partition(":")[0], link.endpoint.address, link.context, new_id())
        # Any thread appends, the garbage collector too, and only the sender takes.
        self.queue: deque[Any] = deque()
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._is_asleep = False
        self._load = 0
        self._window: Reply | None = None
        self._process = os.getpid()
        self._closing = threading.Lock()
        threading.Thread(target=self._serve, name=f"sender {name}", daemon=True).start()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceLostError(f"{self.peer.name} cannot be used in a forked child. Connect from a new process.")

    def is_idle(self) -> bool:
        return self.link.loss is not None or (self._has_only_frees() and self._is_asleep)

    def _has_only_frees(self) -> bool:
        return all(type(x) is int for x in self.queue.copy())

    def add(self, instruction: tuple[Any, ...] | Reply, nbytes: int = 0) -> None:
        self.queue.append(instruction)
        if self._is_asleep:
            self.wake()
        if self.link.loss is not None:
            self._refuse_all()
        self._load += _INSTRUCTION_BYTES + nbytes
        if self._load > WINDOW_BYTES:
            self._load = 0
            earlier, self._window = self._window, self.ask("mark", ())
            if earlier is not None:
                earlier.wait()

    def ask(self, *instruction: Any, group: Sequence[Any] = ()) -> Reply:
        self.add(reply := Reply(self, instruction, group))
        return reply

    def wake(self) -> None:
        self._is_asleep = False
        self._doorbell.put(None)

    def _serve(self) -> None:
        while self.link.loss is None:
            if self.queue:
                self._is_asleep = False
                self._send(self._take_batch())
            else:
                self._is_asleep = True
            if self._has_only_frees():
                with contextlib.suppress(Empty):
                    self._doorbell.get(timeout=_IDLE_SECONDS)
        self._refuse_all()

    def _take_batch(self) -> list[Any]:
        """Up to the first instruction that somebody is sure to be waiting for, or else all."""
        with self._closing:
            items = [self.queue.popleft() for _ in range(len(self.queue))]
            for place, item in enumerate(items):
                if type(item) is Reply and item.instruction[0] in ("download", "mark", "synchronize"):
                    self.queue.extendleft(reversed(items[place + 1 :]))
                    return items[: place + 1]
            return items

    def _send(self, items: list[Any]) -> None:
        link, outcomes = self.link, None
        try:
            batch = [item.instruction if type(item) is Reply else item for item in items]
            future = link.endpoint.call("run", link.context, self._local_name, batch)
            self._watch(future, items)
            outcomes = future.result() if future.done() else None
        except Exception as error:
            problem = f"{link.task} cannot be reached: {type(error).__name__}: {error}"
            link.fail(error if isinstance(error, DeviceLostError) else DeviceLostError(problem))
        # First, so that whoever wakes up finds the device idle.
        self._is_asleep = True
        for place, item in enumerate(items):
            if type(item) is Reply:
                item.arrive(link.loss if outcomes is None else outcomes.get(place))

    def _watch(self, future: "Future[Any]", items: list[Any]) -> None:
        """Wait for a batch, and stop its loops and collectives if they are given up, since they may never end."""
        link, interruptions = self.link, Executor.interruptions
        # A frozen worker never answers.
        while link.loss is None and not is_done_after(future, _IDLE_SECONDS):
            is_leaving = Executor.interrupted and not threading.main_thread().is_alive()
            before, interruptions = interruptions, Executor.interruptions
            stops_now = is_leaving or before != interruptions
            replies = [item for item in items if type(item) is Reply]
            cancelled = {x.instruction[1][0] for x in replies if any(manager.is_cancelled for manager in x.group)}
            if stops_now or cancelled:
                link.endpoint.call("interrupt", link.context, self._local_name, stops_now, cancelled)

    def _refuse_all(self) -> None:
        with self._closing:
            while self.queue:
                if type(item := self.queue.popleft()) is Reply:
                    item.arrive(self.link.loss)
