"""Errors that happen after their op was called, and the promise that each is reported."""

import itertools
import sys
import threading
import weakref
from operator import attrgetter
from typing import Any, NamedTuple

from tensorrt_lite._base import exiting
from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._base.locks import after_fork
from tensorrt_lite.errors import CancelledError, Error, KernelError, OutOfMemoryError

# A loop that fails on every turn must not fill the memory. Its tensors still raise when read.
MAX_UNSEEN = 100

_unseen: dict["Failure", None] = {}
_hooked_shells: set[int] = set()
# The failures that have been raised, for as long as some tensor still carries them.
already_seen: "weakref.WeakSet[Failure]" = weakref.WeakSet()
# Numbers ops in the order of their calls, which unlike the order of their failures does not depend on load.
next_serial = itertools.count().__next__


class OpCall(NamedTuple):
    """What it takes to report an op's failure."""

    name: str
    site: CallSite
    # It is told of the failure. None for an op that a forked child inherited, which the parent reports.
    thread: threading.Thread | None
    owner: object
    serial: int


def new_call(name: str, site: CallSite, owner: object) -> OpCall:
    return OpCall(name, site, threading.current_thread(), owner, next_serial())


class Failure:
    """Why an op has no result. Its outputs, and all that depends on them, share this one object."""

    def __init__(self, error: BaseException, call: OpCall) -> None:
        error = explain(error, call.name, call.site)
        self.kind = type(error)
        self.message = str(error)
        self.cause = error.__cause__
        self.call = call
        self.seen = False
        self.told: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        if call.thread is not None and (len(_unseen) < MAX_UNSEEN or not _unseen_by(call.thread, call.owner)):
            _unseen[self] = None
        _report_after_notebook_cells()

    def error(self) -> BaseException:
        """Return a fresh exception to raise, which counts as having been seen."""
        already_seen.add(self)
        self.told.add(threading.current_thread())
        self.seen = True
        _unseen.pop(self, None)
        error = self.kind(self.message)
        error.__cause__ = self.cause
        error.__dict__["_names_its_line"] = True
        return error


def explain(error: BaseException, name: str, site: CallSite) -> Error:
    """Word a kernel's exception as an error of ours that names the op and the user's line."""
    if isinstance(error, Error) and error._names_its_line:
        return error
    worded = as_ours(error, name)
    result = type(worded)(f"{worded}\n{site.sentence()}")
    result.__cause__ = worded.__cause__ if isinstance(worded, KernelError) else None
    result._names_its_line = True
    return result


def as_ours(error: BaseException, name: str) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemoryError(f"{name}: {error}. Free some tensors or use smaller ones.")
    result = KernelError(f"{name}: the kernel raised {type(error).__name__}: {error}")
    # The frames of a traceback would keep the op's arrays alive.
    result.__cause__ = error.with_traceback(None)
    return result


def raise_unseen(owner: object = None) -> None:
    """Raise the oldest unseen error of an op that this thread called (under `owner`, if one is given)."""
    if waiting := _unseen_by(threading.current_thread(), owner):
        raise min(waiting, key=attrgetter("call.serial")).error()


def _unseen_by(thread: threading.Thread, owner: object) -> list[Failure]:
    return [x for x in list(_unseen) if x.call.thread is thread and (owner is None or x.call.owner is owner)]


def report_unseen(*_: Any) -> None:
    for failure in sorted(_unseen.copy(), key=attrgetter("call.serial")):
        _unseen.pop(failure, None)
        if not issubclass(failure.kind, CancelledError):
            problem = f"{failure.kind.__name__}: {failure.message}"
            print(f"tensorrt_lite: an op failed and its result was never read.\n{problem}", file=sys.stderr)


def report_at_exit() -> None:
    if not all(issubclass(failure.kind, CancelledError) for failure in list(_unseen)):
        exiting.note_loss("an op")
    report_unseen()


def dismiss(kinds: tuple[type[BaseException], ...]) -> None:
    """Take the unseen errors of these kinds as dealt with."""
    for failure in list(_unseen):
        if issubclass(failure.kind, kinds):
            failure.error()


@after_fork
def forget_unseen() -> None:
    _unseen.clear()


def _report_after_notebook_cells() -> None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and id(shell) not in _hooked_shells:
        _hooked_shells.add(id(shell))
        shell.events.register("post_run_cell", report_unseen)
