"""A worker's side of remote devices: the contexts of its clients, and the running of their instructions."""

import contextlib
import copy
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, final

import numpy as np

from tensorrt_lite._base.callsite import CallSite, OnBehalf
from tensorrt_lite._core.eager import run_kernel
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._devices import wire
from tensorrt_lite._devices.channel import Endpoint
from tensorrt_lite._devices.rendezvous import GroupMember, Key, Mailbox, Peer, Seat
from tensorrt_lite._diagnosis.capture import Capture, Captured
from tensorrt_lite._runtime import checks, manager, timeline
from tensorrt_lite._runtime.backend import Array, HostArray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import is_abandoned
from tensorrt_lite._runtime.failures import as_ours
from tensorrt_lite.errors import CancelledError, DeviceLostError, Error

_NO_LINE = CallSite("<another client>", 0)


@contextlib.contextmanager
def _stopped_by(*more: object) -> Iterator[None]:
    """For loops and waits on this thread. It outlives the context, whose tensors it must not keep."""
    thread: Any = threading.current_thread()
    outer = getattr(thread, "group", ())
    thread.group = (*outer, *more)
    try:
        yield
    finally:
        thread.group = outer


@final
class _ClientContext:
    def __init__(self, keep_alive_secs: float) -> None:
        self.keep_alive_secs = keep_alive_secs
        self.last_used = time.monotonic()
        self.mailbox = Mailbox()
        self.runners: dict[str, _DeviceRunner] = {}
        self.capture: Capture | None = None
        self.is_cancelled = False


@final
class _DeviceRunner:
    """One client's instructions for one device. `stored` holds arrays, definitions, and errors in their place."""

    def __init__(self, context: _ClientContext, device: Device, tell: Callable[..., None]) -> None:
        self.stored: dict[int, Any] = {}
        self._context, self._device, self._backend, self._tell = context, device, device._backend, tell
        # An op goes by the id of its first result.
        self._running: Sequence[int] = ()
        self._interrupted: Sequence[int] = ()
        self._cancelled: Set[int] = frozenset()

    @property
    def is_cancelled(self) -> bool:
        return any(key in self._interrupted or key in self._cancelled for key in self._running[:1])

    def interrupt(self, stops_now: bool, cancelled: Set[int]) -> None:
        self._cancelled = cancelled
        if stops_now:
            self._interrupted = self._running

    def run(self, batch: Sequence[Any]) -> dict[int, Any]:
        """What the instructions gave or raised, by their places."""
        stored, outcomes = self.stored, {}
        for place, instruction in enumerate(batch):
            if type(instruction) is int:
                stored.pop(instruction, None)
                continue
            method, outputs, *args = instruction
            self._running = outputs
            try:
                result = getattr(self, method)(*args)
            except Exception as error:
                checks.discard()
                # A copy has no traceback, which would keep arrays alive.
                name = args[0] if method == "execute" and type(args[0]) is str else "an op"
                outcomes[place] = failure = copy.copy(as_ours(error, name))
                stored.update(dict.fromkeys(outputs, failure))
            else:
                if outputs:
                    stored.update(zip(outputs, result, strict=True))
                elif result is not None:
                    outcomes[place] = result
                del result
            if self._context.is_cancelled:
                raise DeviceLostError("The context was dropped while it was running.")
        return outcomes

    def _get(self, key: int) -> Any:
        if isinstance(found := self.stored[key], Error):
            raise copy.copy(found)
        return found

    def define(self, data: bytes) -> list[Any]:
        return [wire.loads(data, self._device)]

    def execute(
        self, name: str | wire.Defined, inputs: list[Any], params: Params, seat: Seat | None, site: Any
    ) -> Sequence[Array]:
        if seat is None:
            return self._execute(name, inputs, params, site)
        member = GroupMember(seat, self._device, self._context.mailbox, self._tell)
        with _stopped_by(member):
            return member.run(str(name), lambda: self._execute(name, inputs, params, site))

    def _execute(self, name: str | wire.Defined, inputs: list[Any], params: Params, site: Any) -> Sequence[Array]:
        op = wire.op_named(name) if isinstance(name, str) else self._get(name.id)
        arrays = [self._get(x) if type(x) is int else x for x in inputs]
        if op.many_outputs:
            params = {key: self._get(x.id) if type(x) is wire.Defined else x for key, x in params.items()}
        if timeline.current is None:
            results = run_kernel(op, arrays, params, self._device)
        else:
            results = self._profiled(op, arrays, params, CallSite(*site) if site else _NO_LINE)
        if checks.has_begun():
            checks.raise_begun()
        return results

    def _profiled(self, op: Op, arrays: Sequence[Array], params: Params, site: CallSite) -> Sequence[Array]:
        compute = functools.partial(run_kernel, op, arrays, params, self._device)
        with OnBehalf() as behalf:
            behalf.place = site
            if (profile := timeline.current) is not None:
                compute = profile.instrument(op.name, compute, (arrays, op.specs(arrays, params)), self._device)
        return compute()

    def upload(self, host: HostArray) -> list[Array]:
        # What arrives lies in the transport's memory, which is scarce.
        return [self._backend.upload(np.array(host))]

    def download(self, key: int) -> HostArray:
        return self._backend.download(self._get(key))

    def send(self, source: int, peer: Peer, key: Key) -> None:
        try:
            payload: Any = self.download(source)
        except Exception as error:
            payload = copy.copy(as_ours(error, "copy"))
        self._tell(peer, "deliver", key, payload)

    def receive(self, key: Key, channel: int) -> list[Array]:
        mailbox = self._context.mailbox

        def check() -> None:
            error = mailbox.error_of(key[0], [channel])
            if error is None and is_abandoned():
                error = CancelledError("A copy between tasks was stopped by Ctrl-C.")
            if error is not None:
                raise error

        try:
            payload = mailbox.take(key, check)
        except Error as error:
            # Or the mail would lie there for good.
            mailbox.fail_op(key[0], copy.copy(error))
            raise
        if isinstance(payload, Error):
            raise payload
        return self.upload(payload)

    def leave(self, group: int, rank: int) -> None:
        self._context.mailbox.release(group, rank)

    def mark(self) -> None:
        pass

    def synchronize(self) -> None:
        self._backend.synchronize()

    def memory_stats(self) -> dict[str, int]:
        return self._backend.memory_stats()


@final
class Server:
    """Any thread may call it. `run` takes as long as its batch, and the other methods are quick."""

    def __init__(self, task: str, reach: Callable[[str], Endpoint]) -> None:
        self._task, self._reach = task, reach
        self._contexts: dict[str, _ClientContext] = {}

    def _context(self, key: str) -> _ClientContext:
        context = self._contexts.get(key)
        if context is None:
            raise DeviceLostError(
                f"{self._task} has dropped this client's context, which was idle for longer than keep_alive_secs. "
                "Call the cluster's update() for a new one."
            )
        context.last_used = time.monotonic()
        return context

    def open(self, key: str, keep_alive_secs: float) -> list[tuple[str, int, str]]:
        """The kind, index and description of each device."""
        context, devices = _ClientContext(keep_alive_secs), [manager.cpu(0), *manager.gpus().values()]
        context.runners = {str(device): _DeviceRunner(context, device, self._tell_peer) for device in devices}
        self._contexts[key] = context
        return [(device.kind, device.index, device._backend.description) for device in devices]

    def close(self, key: str) -> None:
        if (context := self._contexts.pop(key, None)) is not None:
            context.is_cancelled, context.runners = True, {}
            context.mailbox.release()
            if context.capture is not None:
                context.capture.stop()

    def ping(self, key: str) -> None:
        self._context(key)

    def expire(self) -> None:
        """A running batch does not count as activity: a dead client's loop may never end."""
        for key, context in list(self._contexts.items()):
            if 0 < context.keep_alive_secs < time.monotonic() - context.last_used:
                self.close(key)

    def contexts(self) -> dict[str, int]:
        """How many tensors each context holds."""
        return {
            key: sum(hasattr(x, "dtype") for runner in context.runners.values() for x in list(runner.stored.values()))
            for key, context in list(self._contexts.items())
        }

    def run(self, key: str, device: str, batch: Sequence[Any]) -> dict[int, Any]:
        context = self._context(key)
        try:
            with _stopped_by(context, runner := context.runners[device]):
                return runner.run(batch)
        except (DeviceLostError, KeyError):
            self._context(key)
            raise

    def interrupt(self, key: str, device: str, stops_now: bool, cancelled: Set[int]) -> None:
        """Stop the op that is running, or not, and the `cancelled` ones whenever they run."""
        self._context(key).runners[device].interrupt(stops_now, cancelled)

    def tell(self, key: str, method: str, *args: Any) -> None:
        if (context := self._contexts.get(key)) is not None:
            getattr(context.mailbox, method)(*args)

    def _tell_peer(self, peer: Peer, method: str, *args: Any) -> None:
        if peer.context in self._contexts:
            self.tell(peer.context, method, *args)
        else:
            self._reach(peer.address).call("tell", peer.context, method, *args)

    def begin_profile(self, key: str) -> int:
        """This process's clock."""
        context = self._context(key)
        capture = Capture()
        capture.begin()
        context.capture = capture
        return time.perf_counter_ns()

    def end_profile(self, key: str, origin: int) -> Captured:
        context = self._context(key)
        capture, context.capture = context.capture, None
        assert capture is not None
        capture.stop()
        return capture.read(self._task, origin)
