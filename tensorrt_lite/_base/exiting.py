"""The exit status of a process that has lost work, and had no call left to raise that from."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Hashable

from tensorrt_lite._base.locks import after_fork

STATUS = 1

_losses: set[Hashable] = set()
# Each waits for work that is under way, and notes what of it is lost.
_reckonings: list[Callable[[], None]] = []
# Work that is lost unless it is ended, and what to say of it then.
unfinished: dict[Hashable, str] = {}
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


class _LastLook:
    """Python never finalizes what a daemon thread can reach, and other things only once our modules are gone.

    It empties `sys` last, so this waits there, and needs no global by then.
    """

    def __init__(self) -> None:
        self._unfinished, self._write = unfinished, os.write
        self._fail = functools.partial(os._exit, STATUS) if _fail is _fail_now else _fail

    def __del__(self) -> None:
        for problem in [*self._unfinished.values()]:
            self._write(2, f"tensorrt_lite: {problem}\n".encode(errors="replace"))
        if self._unfinished:
            self._fail()


def _at_exit() -> None:
    global _is_over
    _is_over = True
    if unfinished:
        vars(sys)["_tensorrt_lite_last_look"] = _LastLook()
    if _losses:
        _fail()


def _at_end_of_child() -> None:
    for reckoning in _reckonings:
        reckoning()
    for problem in list(unfinished.values()):
        print(f"tensorrt_lite: {problem}", file=sys.stderr)
    if _losses or unfinished:
        _fail_now()


def _follow_child(_: object = None) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _at_end_of_child, exitpriority=-sys.maxsize)


@after_fork
def _start_afresh() -> None:
    _losses.clear()
    unfinished.clear()
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        # A child first drops the finalizers that it has inherited, and then calls this.
        util.register_after_fork(util, _follow_child)


_fail = _way_to_fail()
# This is registered before the handlers that note losses, and so runs after them.
atexit.register(_at_exit)
_processes = sys.modules.get("multiprocessing")
if _processes and _processes.parent_process() and _processes.get_start_method() != "spawn":
    _follow_child()
