"""The exit status of a process that has lost work, and had no call left to raise that from."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Hashable

STATUS = 1

_losses: set[Hashable] = set()
# Each waits for work that is under way, and notes what of it is lost.
_reckonings: list[Callable[[], None]] = []
_is_over = False


def note_loss(what: Hashable) -> None:
    _losses.add(what)
    if _is_over:
        _fail()


def made_good(what: Hashable) -> None:
    _losses.discard(what)


def before_child_ends(reckoning: Callable[[], None]) -> None:
    """Have it called at the end of a forked child of multiprocessing, which runs no exit handlers."""
    _reckonings.append(reckoning)


def _fail_now() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(STATUS)


def _way_to_fail() -> Callable[[], object]:
    """No handler of Python's can set the status. One of C's can, once Python has run the rest and closed its files."""
    try:
        libc = ctypes.CDLL(None)
        return functools.partial(libc["__cxa_atexit"], libc["_exit"], ctypes.c_void_p(STATUS), None)
    except (AttributeError, OSError, TypeError):
        return _fail_now


def _at_exit() -> None:
    global _is_over
    _is_over = True
    if _losses:
        _fail()


def _at_end_of_child() -> None:
    for reckoning in _reckonings:
        reckoning()
    if _losses:
        _fail_now()


def _follow_child(_: object = None) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _at_end_of_child, exitpriority=-sys.maxsize)


def _after_fork() -> None:
    _losses.clear()
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        # A child first drops the finalizers that it has inherited, and then calls this.
        util.register_after_fork(util, _follow_child)


_fail = _way_to_fail()
# This is registered before the handlers that note losses, and so runs after them.
atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
_processes = sys.modules.get("multiprocessing")
if _processes and _processes.parent_process() and _processes.get_start_method() != "spawn":
    _follow_child()
