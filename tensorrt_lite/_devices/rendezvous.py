"""How the components of one parallel op find each other, and learn that one of them has failed."""

import copy
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, final

from tensorrt_lite._core.op import Op
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Executor, is_abandoned
from tensorrt_lite._runtime.failures import as_ours
from tensorrt_lite.errors import AbortedError, CancelledError, DeadlineExceededError, DeviceLostError, Error

# A member that lags this many failed ops behind its peers learns of the first from its time-out.
MAX_FAILED_OPS = 4096
_POLL_SECONDS = 0.05

# Numbers ops, groups and channels alike, so that any of them can be the cause of a wait's end.
new_id = itertools.count().__next__
# The op's id, the number of the exchange within it, the sender and the receiver.
Key: TypeAlias = tuple[int, int, int, int]
Kept = TypeVar("Kept")


class MemberOp(Op):
    """An op whose result depends on the component that runs it. It stays out of the registry, and so of files."""

    def _register(self) -> None:
        MEMBER_OPS[self.name] = self


MEMBER_OPS: dict[str, Op] = {}


@final
class Mailbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._mail: dict[Key, Any] = {}
        self._failed_ops: OrderedDict[int, Error] = OrderedDict()
        self._ended: dict[int, Error] = {}
        self._kept: dict[tuple[int, tuple[int, ...]], Any] = {}

    def deliver(self, key: Key, payload: Any) -> None:
        with self._changed:
            if key[0] not in self._failed_ops:
                self._mail[key] = payload
                self._changed.notify_all()

    def fail_op(self, op: int, error: Error) -> None:
        """The first error stands, since the later ones are its consequences."""
        with self._changed:
            # A copy has no traceback, which would keep the op's arrays alive.
            self._failed_ops.setdefault(op, copy.copy(error))
            if len(self._failed_ops) > MAX_FAILED_OPS:
                self._failed_ops.popitem(last=False)
            self._mail = {key: payload for key, payload in self._mail.items() if key[0] != op}
            self._changed.notify_all()

    def end(self, cause: int, error: Error) -> None:
        """A group or a channel is gone for good."""
        with self._changed:
            self._ended.setdefault(cause, error)
            self.release(cause)
            self._changed.notify_all()

    def release(self, cause: int | None = None, rank: int | None = None) -> None:
        """Close what is kept for a group or a channel, or else all. With `rank`, only that member's."""
        with self._changed:
            for key in [key for key in self._kept if rank in (None, key[0]) and cause in (None, *key[1])]:
                self._kept.pop(key).close()

    def kept(self, rank: int, causes: tuple[int, ...], make: Callable[[], Any]) -> Any:
        with self._changed:
            if (rank, causes) not in self._kept:
                self._kept[rank, causes] = make()
            return self._kept[rank, causes]

    def error_of(self, op: int, causes: Sequence[int] = ()) -> Error | None:
        error = self._failed_ops.get(op) or next(filter(None, map(self._ended.get, causes)), None)
        # Each thread that raises it gives it a traceback.
        return copy.copy(error)

    def take(self, key: Key, check: Callable[[], None]) -> Any:
        """Wait for mail, for as long as `check` does not raise."""
        with self._changed:
            while key not in self._mail:
                check()
                self._changed.wait(_POLL_SECONDS)
            return self._mail.pop(key)


class Peer(NamedTuple):
    """A component. Only a remote one has the rest: its worker, the client's context there, and its channel."""

    name: str
    kind: str
    address: str = ""
    context: str = ""
    channel: int = -1


class Seat(NamedTuple):
    """A component's place in one op."""

    op: int
    group: int
    rank: int
    peers: tuple[Peer, ...]
    timeout: float


@final
class GroupMember:
    """A component while it runs an op. `tell(peer, method, *args)` calls a method of that peer's mailbox.

    Without `tell`, all share one mailbox.
    """

    def __init__(self, seat: Seat, device: Device, mailbox: Mailbox, tell: Callable[..., None] | None = None) -> None:
        self.seat, self.device = seat, device
        self._mailbox = mailbox
        self._tell = tell or (lambda _, method, *args: getattr(mailbox, method)(*args))
        self._causes = (seat.group, *(peer.channel for peer in seat.peers))
        self._exchanges = itertools.count()
        self.has_met_others = False
        self._interruptions = Executor.interruptions

    @property
    def is_cancelled(self) -> bool:
        """As a cancellation manager's, which is how a running loop hears of a sibling's failure."""
        return self._mailbox.error_of(self.seat.op) is not None

    def kept(self, make: Callable[[], Kept]) -> Kept:
        """What this member keeps from op to op. It is closed when the group or one of its channels ends."""
        return self._mailbox.kept(self.seat.rank, self._causes, make)  # type: ignore[no-any-return]

    def run(self, name: str, compute: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        """Raises the op's first error, whichever component met it."""
        _running.member = self
        try:
            return compute()
        except Exception as error:
            ours = as_ours(error, name)
            if is_first := not self.is_cancelled:
                first = copy.copy(ours)
                first.args = (f"On {self.seat.peers[self.seat.rank].name}: {first}",)
                self._tell_all("fail_op", self.seat.op, error if _is_shared(error) else first)
            raise self._mailbox.error_of(self.seat.op) or error from (ours.__cause__ if is_first else None)
        finally:
            _running.member = None

    def _tell_all(self, method: str, *args: Any) -> None:
        getattr(self._mailbox, method)(*args)
        for rank, peer in enumerate(self.seat.peers):
            if rank != self.seat.rank:
                self._tell(peer, method, *args)

    def check(self, what: str, since: float, awaited: int | None = None) -> None:
        """Raise if a wait that began at the `monotonic` time `since` should end."""
        if (error := self._mailbox.error_of(self.seat.op, self._causes)) is not None:
            raise error
        if is_abandoned() or Executor.interruptions != self._interruptions:
            raise CancelledError(f"{what} was stopped by Ctrl-C or by its CancellationManager.")
        if time.monotonic() - since > self.seat.timeout:
            whom = "its peers" if awaited is None else self.seat.peers[awaited].name
            problem = f"{what} waited {self.seat.timeout:g} s for {whom}."
            late = DeadlineExceededError(f"{problem} Each component must call the same collectives. {_WAY_OUT}")
            self._tell_all("fail_op", self.seat.op, late)
            self._tell_all("end", self.seat.group, aborted(problem))
            raise late

    def share(self, what: str, payload: Any) -> list[Any]:
        """Give all components the same payload, and get each one's."""
        return self.exchange(what, [payload] * len(self.seat.peers))

    def exchange(self, what: str, payloads: Sequence[Any]) -> list[Any]:
        """Give each component its payload, and get each one's in return. All must agree on `what` they are doing."""
        op, _, own, peers, _ = self.seat
        number, since = next(self._exchanges), time.monotonic()
        self.check(what, since)
        self.has_met_others = True
        others = [rank for rank in range(len(peers)) if rank != own]
        for rank in others:
            self._tell(peers[rank], "deliver", (op, number, own, rank), (what, payloads[rank]))
        received = list(payloads)
        for rank in others:
            key = (op, number, rank, own)
            theirs, received[rank] = self._mailbox.take(key, lambda rank=rank: self.check(what, since, rank))  # type: ignore[misc]
            if theirs != what:
                raise AbortedError(f"{peers[own].name} called {what} where {peers[rank].name} called {theirs}.")
        return received


_WAY_OUT = "Call the parallel device's reset() to rebuild its group."


def aborted(reason: str) -> AbortedError:
    return AbortedError(f"The collectives of this parallel device were aborted: {reason} {_WAY_OUT}")


def _is_shared(error: Exception) -> bool:
    """Whether the error is not one component's own."""
    return isinstance(error, AbortedError | DeadlineExceededError | DeviceLostError | CancelledError)


class _Running(threading.local):
    member: GroupMember | None = None


_running = _Running()


def current_member() -> GroupMember | None:
    return _running.member
