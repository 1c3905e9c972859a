"""Checks that a GPU makes of indices, or a remote worker of its ops, while the host runs ahead.

A kernel leaves a refused number in a flag and carries on harmlessly. Its results, and all that is computed
from them, are in doubt until the flag has reached the host. So a bad index fails the same tensors as on the
CPU, and a good one costs no wait.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias, final

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._base.locks import after_fork, new_lock
from tensorrt_lite._runtime.failures import Failure, OpCall, explain, next_serial
from tensorrt_lite.errors import DeviceLostError

# For each flag, what words its failure.
Errors: TypeAlias = Sequence[Callable[[int], Exception]]
# The checks that a result depends on, oldest first.
Doubts: TypeAlias = tuple["Check", ...]

# A host that is this many checks ahead of its GPU waits for the oldest.
MAX_OPEN = 1024

_open: deque["Check"] = deque()
# A forked child keeps these, since destroying their events would call CUDA.
_inherited: list["Check"] = []
_lock = new_lock()


class _Begun(threading.local):
    """The checks of the kernel that this thread is running."""

    def __init__(self) -> None:
        self.checks: list[Check] = []


_begun = _Begun()


@final
class Check:
    # Of the op whose results are in doubt. It is known once that has run.
    call: OpCall

    def __init__(self, read: Callable[[], list[int]], has_arrived: Callable[[], bool], errors: Errors) -> None:
        self._read: Callable[[], list[int]] | None = read
        self._has_arrived = has_arrived
        self._errors = errors
        self.order = next_serial()
        # The op that began it, if that is a part of a graph.
        self.origin: tuple[str, CallSite] | None = None
        # If one of these has failed, this check was given garbage and has nothing of its own to report.
        self.earlier: Sequence[Check] = ()
        self.failure: Failure | None = None

    @property
    def is_settled(self) -> bool:
        return self._read is None

    def error_among(self, flags: Sequence[int]) -> Exception | None:
        return next((word(flag) for word, flag in zip(self._errors, flags, strict=True) if flag), None)

    def explained(self, error: Exception) -> Exception:
        return explain(error, *self.origin) if self.origin else error

    def settle(self, *, wait: bool) -> None:
        read = self._read
        if read is None or not (wait or self._has_arrived()):
            return
        inherited = verdict(self.earlier)
        error: Exception | None
        try:
            error = self.error_among(read())
        except DeviceLostError as lost:
            error = lost
        with _lock:
            if self._read is not None and error is not None:
                self.failure = inherited or Failure(self.explained(error), self.call)
            self._read, self._has_arrived, self.earlier = None, bool, ()


def verdict(checks: Sequence[Check]) -> Failure | None:
    """Wait for `checks` until one turns out to have failed."""
    for check in checks:
        check.settle(wait=True)
        if check.failure is not None:
            return check.failure
    return None


def begin(read: Callable[[], list[int]], has_arrived: Callable[[], bool], errors: Errors) -> None:
    """`read` waits for the flags."""
    _begun.checks.append(Check(read, has_arrived, errors))


def label(name: str, site: CallSite) -> None:
    """Say which op began the checks that do not know theirs yet."""
    for check in _begun.checks:
        check.origin = check.origin or (name, site)


def has_begun() -> bool:
    return bool(_begun.checks)


def count_begun() -> int:
    return len(_begun.checks)


def raise_begun() -> None:
    """Wait for the checks of the running kernel, and raise the first that has failed."""
    for check in hand_over():
        assert check._read is not None
        if (error := check.error_among(check._read())) is not None:
            raise check.explained(error)


def hand_over() -> list[Check]:
    """Give up this thread's checks, for the thread that it works for to `take_over`."""
    begun, _begun.checks = _begun.checks, []
    return begun


def take_over(begun: Sequence[Check]) -> None:
    _begun.checks.extend(begun)


def discard() -> None:
    """Drop the checks of a kernel that has raised, whose results nobody will get."""
    _begun.checks.clear()


def collect(inherited: Doubts, call: OpCall) -> Doubts:
    """The doubts of the op that has just run on this thread: those of its inputs, and its own."""
    if not _begun.checks:
        return inherited
    own = hand_over()
    _settle_oldest()
    for position, check in enumerate(own):
        check.call, check.earlier = call, (*inherited, *own[:position])
    _open.extend(own)
    return (*inherited, *own)


def _settle_oldest() -> None:
    while True:
        with _lock:
            while _open and _open[0].is_settled:
                _open.popleft()
            if not _open:
                return
            oldest = _open[0]
        oldest.settle(wait=len(_open) > MAX_OPEN)
        if not oldest.is_settled:
            return


def settle_all(owner: object = None) -> None:
    for check in _open.copy():
        if owner is None or check.call.owner is owner:
            check.settle(wait=True)
    _settle_oldest()


@after_fork
def _leave_to_parent() -> None:
    _inherited.extend(_open)
    _open.clear()
