"""The backend of a parallel device: each op runs once on every component, and fails as a whole."""

import contextlib
import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._base.callsite import call_site
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._control.while_loop import WHILE
from tensorrt_lite._core.eager import run_kernel
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._devices import remote
from tensorrt_lite._devices.held import ProxyArray
from tensorrt_lite._devices.moving import as_one_op, moved_params
from tensorrt_lite._devices.rendezvous import (
    GroupMember,
    Mailbox,
    MemberOp,
    Peer,
    Seat,
    current_member,
    new_id,
)
from tensorrt_lite._ir.graph import OpGraph, all_nodes, bodies_in
from tensorrt_lite._runtime import checks, timeline
from tensorrt_lite._runtime.backend import Array, Backend, HostArray, Proxy
from tensorrt_lite._runtime.device import Device, transfer
from tensorrt_lite._runtime.executor import Executor, Task
from tensorrt_lite._runtime.failures import new_call
from tensorrt_lite._runtime.gpu.streams import as_bytes
from tensorrt_lite.errors import CancelledError, Error, PlacementError, StateError

_turns: "weakref.WeakKeyDictionary[Device, Any]" = weakref.WeakKeyDictionary()


class Components(Proxy):
    """Its data hold a tuple with each component's."""

    def __init__(self, devices: Sequence[Device], timeout: float) -> None:
        self.devices, self.timeout = tuple(devices), timeout
        self.description = f"parallel over {', '.join(map(str, devices))}"
        self.group = new_id()

    def abort(self, error: Error) -> None:
        raise NotImplementedError

    def _on_each(self, op: Op, inputs: list[list[Array]], params: Params) -> list[Sequence[Array]]:
        raise NotImplementedError

    def _seats(self, peers: tuple[Peer, ...]) -> list[Seat]:
        op = new_id()
        return [Seat(op, self.group, rank, peers, self.timeout) for rank in range(len(peers))]

    def execute(self, op: Op, arrays: Sequence[Array], params: Params) -> Sequence[Array]:
        inputs = [
            [x.content[rank] if type(x) is ProxyArray else x for x in arrays] for rank in range(len(self.devices))
        ]
        return [ProxyArray(parts[0], parts) for parts in zip(*self._on_each(op, inputs, params), strict=True)]

    def compile(self, graph: OpGraph) -> Callable[[Sequence[Array]], Sequence[Array]]:
        return as_one_op(graph, self)

    def upload(self, host: HostArray) -> Array:
        return ProxyArray(host, tuple(transfer(host, None, device) for device in self.devices))

    def fetch(self, array: Array, source: Backend) -> Array:
        if isinstance(source, Components):
            return super().fetch(array, source)
        backends = [device._backend for device in self.devices]
        return ProxyArray(
            array, tuple(array if backend is source else backend.fetch(array, source) for backend in backends)
        )

    def copies(self, array: Array) -> dict[str, HostArray]:
        pairs = zip(self.devices, array.content, strict=True)
        return {str(device): device._backend.download(part) for device, part in pairs}

    def download(self, array: Array) -> HostArray:
        first, *others = self.copies(array).values()
        if not all(np.array_equal(as_bytes(first), as_bytes(other)) for other in others):
            raise PlacementError(
                f"The components of a parallel tensor ({describe(array)}) differ, so it has no single value. "
                "Take them apart with its device's unpack(), or combine them with all_reduce or all_gather."
            )
        return first.copy() if self.devices[0]._is_host else first

    def memory_stats(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        # Logical CPUs share the memory of their process.
        for device in {(x._task, x.kind, x.kind != "cpu" and x.index): x for x in self.devices}.values():
            totals.update(device._backend.memory_stats())
        return dict(totals)

    def synchronize(self) -> None:
        for device in self.devices:
            device._backend.synchronize()

    def check_usable(self) -> None:
        for device in self.devices:
            device._backend.check_usable()

    def is_idle(self) -> bool:
        return all(device._backend.is_idle() for device in self.devices)


def _may_meet(op: Op, params: Params) -> bool:
    return isinstance(op, MemberOp) or bool(bodies_in(params))


@final
class LocalComponents(Components):
    """Each component has a thread for this device alone. Its own executor may be waiting for this op's result."""

    def __init__(self, devices: Sequence[Device], timeout: float) -> None:
        super().__init__(devices, timeout)
        self._peers = tuple(Peer(str(device), device.kind) for device in devices)
        # The components must see the collectives of all threads in one order.
        self._launching = new_lock()
        # A kernel holds its GPU or custom device while it waits for its peers, so two groups must not take one each.
        shared = sorted((device for device in devices if not device._is_host), key=str)
        self._turns = [_turns.setdefault(device, new_lock()) for device in shared]
        self._start()

    def _start(self) -> None:
        self._process, self._mailbox = os.getpid(), Mailbox()
        self._executors = [Executor(f"{device} in parallel") for device in self.devices]
        for executor in self._executors:
            weakref.finalize(self, executor.retire).atexit = False

    def abort(self, error: Error) -> None:
        self._mailbox.end(self.group, error)

    def _on_each(self, op: Op, inputs: list[list[Array]], params: Params) -> list[Sequence[Array]]:
        if current_member() is not None:
            raise StateError("A kernel that runs on a parallel device cannot call ops on one. Use NumPy or CuPy there.")
        with contextlib.ExitStack() as turns:
            for turn in self._turns if _may_meet(op, params) else ():
                turn.acquire()
                turns.callback(turn.release)
            return self._run_and_join(op, inputs, params)

    def _run_and_join(self, op: Op, inputs: list[list[Array]], params: Params) -> list[Sequence[Array]]:
        outcomes: list[Any] = [None] * len(self.devices)
        site, outer = call_site(), remote.cancellations()
        seats, tasks = self._seats(self._peers), []
        try:
            with self._launching:
                if os.getpid() != self._process:
                    self._start()
                for seat, device, executor in zip(seats, self.devices, self._executors, strict=True):
                    member = GroupMember(seat, device, self._mailbox)
                    work = functools.partial(_take_part, member, op, inputs[seat.rank], params, outcomes)
                    tasks.append(Task(new_call(op.name, site, None), work, (*outer, member)))
                    executor.submit(tasks[-1], max_in_flight=1 << 30)
            for task in tasks:
                task.wait()
        except KeyboardInterrupt:
            self._mailbox.fail_op(seats[0].op, CancelledError(f"{op.name} was stopped by Ctrl-C."))
            raise
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            # They say the same, but only the component that met it has its cause.
            raise max(errors, key=lambda error: error.__cause__ is not None)
        checks.take_over([check for _, begun in outcomes for check in begun])
        return [results for results, _ in outcomes]


def _may_never_end(op: Op, params: Params) -> bool:
    return op is WHILE or any(node.op is WHILE for body in bodies_in(params) for node in all_nodes(body.graph))


def _take_part(
    member: GroupMember, op: Op, arrays: list[Array], params: Params, outcomes: list[Any]
) -> Sequence[Array]:
    device = member.device

    def compute() -> Sequence[Array]:
        with timeline.span("op", op.name, device=str(device)):
            results = run_kernel(op, arrays, moved_params(params, device), device)
        if checks.has_begun() and _may_never_end(op, params):
            # A sibling's loop would otherwise hear of a GPU's bad index only after it had ended.
            checks.raise_begun()
        return results

    try:
        outcomes[member.seat.rank] = member.run(op.name, compute), checks.hand_over()
    except BaseException as error:
        checks.discard()
        outcomes[member.seat.rank] = error
    return ()


@final
class RemoteComponents(Components):
    """Each component runs on its worker's thread, and nothing here waits for it."""

    def __init__(self, devices: Sequence[Device], timeout: float) -> None:
        super().__init__(devices, timeout)
        self._backends: list[Any] = [device._backend for device in devices]
        remote.GROUPS.add(self)

    def __del__(self) -> None:
        # In turn, since collectives may still be queued.
        for rank, backend in enumerate(self._backends):
            if backend.channel.link.loss is None:
                backend.channel.queue.append(("leave", (), self.group, rank))

    def abort(self, error: Error) -> None:
        for link in {backend.channel.link for backend in self._backends}:
            link.tell("end", self.group, error)

    def _on_each(self, op: Op, inputs: list[list[Array]], params: Params) -> list[Sequence[Array]]:
        if not _may_meet(op, params):
            return [backend.execute(op, given, params) for backend, given in zip(self._backends, inputs, strict=True)]
        with remote.launching:
            seats = self._seats(tuple(backend.channel.peer for backend in self._backends))
            try:
                triples = zip(self._backends, inputs, seats, strict=True)
                return [backend.execute(op, given, params, seat) for backend, given, seat in triples]
            except BaseException:
                # The components that have the op would wait for those that do not.
                for backend in self._backends:
                    backend.channel.link.tell("fail_op", seats[0].op, CancelledError(f"{op.name} was not sent whole."))
                raise
