"""Devices of other processes, as their client sees them.

An op is only added to its device's channel. If it can fail, its results are in doubt until the worker has answered,
as those of a GPU are until an index has been checked.
"""

import copy
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from time import perf_counter_ns
from typing import Any, final

import numpy as np

from tensorrt_lite._base.callsite import call_site, warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._devices import wire
from tensorrt_lite._devices.channel import Channel, Endpoint, Reply, is_done_after
from tensorrt_lite._devices.held import ProxyArray
from tensorrt_lite._devices.moving import as_one_op, moved_body
from tensorrt_lite._devices.rendezvous import Seat, new_id
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._ir.graph import OpGraph
from tensorrt_lite._runtime import checks, failures, manager, timeline
from tensorrt_lite._runtime.backend import Array, Backend, HostArray, Proxy, quietly
from tensorrt_lite._runtime.device import Device, new_device
from tensorrt_lite._runtime.executor import on_executor_thread
from tensorrt_lite.errors import (
    AbortedError,
    DeadlineExceededError,
    DeviceLostError,
    Error,
    PerformanceWarning,
)

# An op with smaller results is taken to find the memory. If it does not, reading them says so.
MIN_CHECKED_BYTES = 1 << 20
_NO_PARAMS: Params = {}

# The backends of the parallel devices that have remote components.
GROUPS: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Devices that wait for each other, in a collective or a copy, must all see those in one order.
launching = new_lock()
_lock = new_lock()
_links: list["Connection"] = []
# A name keeps its device when its task is replaced, so that variables and traced functions stay good.
_devices: dict[str, Device] = {}


@final
class _RemoteHandle:
    """What a worker keeps under `id` for as long as this lives."""

    __slots__ = ("channel", "id")

    def __init__(self, channel: Channel) -> None:
        self.channel, self.id = channel, new_id()

    def __del__(self) -> None:
        if self.channel.link.loss is None:
            self.channel.queue.append(self.id)


def cancellations() -> tuple[object, ...]:
    """The cancellation managers of the op that this thread is launching."""
    return getattr(threading.current_thread(), "group", ()) if on_executor_thread() else peek_scope().cancellations


def _doubt(reply: Reply) -> None:
    checks.begin(lambda: [reply.wait() is not None], lambda: reply.has_arrived, [lambda _: copy.copy(reply.outcome)])


@final
class _RemoteBackend(Proxy):
    array_type = ProxyArray

    def take_over(self, channel: Channel, description: str) -> None:
        self._definitions: weakref.WeakKeyDictionary[Any, _RemoteHandle] = weakref.WeakKeyDictionary()
        self.channel, self.description, self._link = channel, description, channel.link

    def check_usable(self) -> None:
        self.channel.check_process()
        if self._link.loss is not None:
            raise copy.copy(self._link.loss)

    def _id(self, array: ProxyArray) -> int:
        stored: _RemoteHandle = array.content
        if stored.channel is not self.channel:
            raise DeviceLostError(
                f"This tensor went with an earlier context on {stored.channel.link.task}. Restore it from a "
                f"checkpoint, or compute it again. {stored.channel.link.loss}"
            )
        return stored.id

    def _new(self, like: Shaped) -> ProxyArray:
        return ProxyArray(like, _RemoteHandle(self.channel))

    def _defined(self, thing: Body | UserOp) -> wire.Defined:
        with _lock:
            stored = self._definitions.get(thing)
        if stored is None:
            # Moving it simplifies it, which leaves nothing but ops and numbers.
            data = wire.dumps(moved_body(thing, manager.cpu(0)) if isinstance(thing, Body) else thing)
            stored = _RemoteHandle(self.channel)
            self.channel.add(("define", [stored.id], data), len(data))
            with _lock:
                stored = self._definitions.setdefault(thing, stored)
        return wire.Defined(stored.id)

    def execute(self, op: Op, arrays: Sequence[Array], params: Params, seat: Seat | None = None) -> Sequence[Array]:
        inputs = [self._id(x) if type(x) is ProxyArray else x for x in arrays]
        outputs = list(map(self._new, op.specs(arrays, params)))
        name: Any = op.name
        if op.many_outputs:
            name = self._defined(op) if isinstance(op, UserOp) else name
            params = {key: self._defined(x) if isinstance(x, Body) else x for key, x in params.items()}
        site = None if timeline.current is None or on_executor_thread() else wire.with_source(call_site())
        instruction = ("execute", [x.content.id for x in outputs], name, inputs, params, seat, site)
        if op.many_outputs or op.can_fail or seat or outputs[0].nbytes >= MIN_CHECKED_BYTES:
            _doubt(self.channel.ask(*instruction, group=cancellations()))
        else:
            self.channel.add(instruction)
        return outputs

    def shortcut(self, op: Any, operands: list[Any], dtype: Any) -> Array | None:
        self.check_usable()
        arrays = [x if type(x) is ProxyArray else quietly().run(np.array, x, dtype) for x in operands]
        result = self._new(op.infer(*arrays))
        if result.nbytes >= MIN_CHECKED_BYTES:
            return None
        inputs = [self._id(x) if type(x) is ProxyArray else x for x in arrays]
        self.channel.add(("execute", (result.content.id,), op.name, inputs, _NO_PARAMS, None, None))
        return result

    def compile(self, graph: OpGraph) -> Callable[[Sequence[Array]], Sequence[Array]]:
        return as_one_op(graph, self)

    def upload(self, host: HostArray) -> Array:
        array = self._new(host)
        self.channel.add(("upload", [array.content.id], np.asarray(host)), array.nbytes)
        return array

    def download(self, array: Array) -> HostArray:
        with timeline.span("copy", f"copy {self.channel.peer.name} to host", bytes=array.nbytes):
            # What arrives lies in the transport's memory, and is read-only.
            return np.array(self.channel.ask("download", (), self._id(array)).result())

    def fetch(self, array: Array, source: Backend) -> Array:
        if not isinstance(source, _RemoteBackend):
            return super().fetch(array, source)
        source.check_usable()
        key, result = (new_id(), 0, 0, 0), self._new(array)
        with launching:
            source.channel.add(("send", (), source._id(array), self.channel.peer, key))
            _doubt(self.channel.ask("receive", [result.content.id], key, source.channel.peer.channel))
        return result

    def memory_stats(self) -> dict[str, int]:
        return self.channel.ask("memory_stats", ()).result()  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        self.check_usable()
        if self.channel.peer.kind != "cpu" or not self.channel.is_idle():
            self.channel.ask("synchronize", ()).result()

    def is_idle(self) -> bool:
        return self.channel.is_idle()

    def begin_profile(self, origin: int) -> Callable[[], Any] | None:
        return self._link.begin_profile(origin) if self._link.devices[0]._backend is self else None


@final
class Connection:
    """This process's context on one task. Making it opens that, and makes the task's devices known by name."""

    def __init__(self, task: str, endpoint: Endpoint, keep_alive_secs: float, timeout: float = 60.0) -> None:
        self.task, self.endpoint, self.context = task, endpoint, uuid.uuid4().hex
        self.loss: Error | None = None
        self.devices: list[Device] = []
        self._channels: list[Channel] = []
        try:
            offered = endpoint.call("open", self.context, keep_alive_secs).result(timeout)
        except TimeoutError:
            raise DeviceLostError(f"{task} did not answer within {timeout:g} s.") from None
        for earlier in [link for link in _links if link.task == task]:
            earlier.close()
        with _lock:
            for kind, index, description in offered:
                name = f"{task}/device:{kind}:{index}"
                self._channels.append(Channel(self, name, f"{kind}:{index}"))
                backend: Any = _devices[name]._backend if name in _devices else _RemoteBackend()
                backend.take_over(self._channels[-1], description)
                if name not in _devices:
                    _devices[name] = new_device(kind, index, backend, task)
                    manager.adopt(_devices[name])
                manager.named[name] = _devices[name]
                self.devices.append(_devices[name])
            _links.append(self)

    def tell(self, method: str, *args: Any) -> None:
        """Call a method of the context's mailbox, ahead of all that is queued."""
        if self.loss is None:
            self.endpoint.call("tell", self.context, method, *args)

    def ping(self) -> None:
        def notice(future: "Future[Any]") -> None:
            if isinstance(error := future.exception(), DeviceLostError):
                self.fail(error)

        if self.loss is None:
            self.endpoint.call("ping", self.context).add_done_callback(notice)

    def fail(self, error: Error) -> None:
        """Give up the context, and wake whatever waits for it here or on other workers."""
        with _lock:
            if self.loss is not None:
                return
            self.loss, others = copy.copy(error), list(_links)
        for channel in self._channels:
            channel.wake()
            for link in others:
                link.tell("end", channel.peer.channel, self.loss)

    def close(self) -> None:
        """Free all that the context holds. Its devices can no longer be asked for."""
        with _lock:
            if self not in _links:
                return
            _links.remove(self)
            for device in self.devices:
                del manager.named[str(device)]
        self.fail(DeviceLostError(f"The context on {self.task} was closed."))
        self.endpoint.call("close", self.context)

    def begin_profile(self, origin: int) -> Callable[[], Any] | None:
        def answer(method: str, *args: Any) -> Any:
            future = self.endpoint.call(method, self.context, *args)
            while self.loss is None and not is_done_after(future, 0.1):
                pass
            if (problem := self.loss or future.exception()) is None:
                return future.result()
            warn(f"The profile lacks {self.task}: {problem}", PerformanceWarning)
            return None

        if self.loss is not None:
            return None
        before = perf_counter_ns()
        theirs = answer("begin_profile")
        # The two clocks are compared in the middle of a round trip.
        their_origin = theirs and theirs - ((before + perf_counter_ns()) // 2 - origin)
        return None if theirs is None else lambda: answer("end_profile", their_origin)


def abort_groups(error: Error) -> None:
    for group in list(GROUPS):
        group.abort(error)


def recover() -> None:
    """After a change of membership: take the errors that led to it as dealt with, and rebuild every group."""
    manager.drain()
    failures.dismiss((DeviceLostError, AbortedError, DeadlineExceededError))
    for group in list(GROUPS):
        group.abort(AbortedError("The cluster's membership has changed."))
        group.group = new_id()
