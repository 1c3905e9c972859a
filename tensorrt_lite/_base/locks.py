"""Locks that a forked child finds open, whichever of its parent's threads held them."""

import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _SureLock(type(threading.RLock())):  # type: ignore[misc]
    """Python 3.14 looks for signals between an `__enter__` of C's and its block, which leaves the lock held."""

    __slots__ = ()

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            taken.extend(map(operator.call, (self.acquire,)))
        except BaseException:
            if taken:
                self.release()
            raise


# A reentrant lock that Ctrl-C cannot leave held by a `with` statement.
sure_lock: Callable[[], "threading.RLock"] = _SureLock if sys.version_info >= (3, 14) else threading.RLock


def new_lock() -> "threading.RLock":
    lock = sure_lock()
    _locks.add(lock)
    return lock


def cached_property(compute: Callable[[Any], Result]) -> "functools.cached_property[Result]":
    """In Python 3.11 this has one lock for all instances, which a fork must not leave shut."""
    descriptor: Any = functools.cached_property(compute)
    descriptor.lock = new_lock()
    return descriptor  # type: ignore[no-any-return]


def after_fork(function: Callable[[], Result]) -> Callable[[], Result]:
    """Have `function` called in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


@after_fork
def _open_all() -> None:
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()
