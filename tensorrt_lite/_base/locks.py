"""Locks that a forked child finds open, whichever of its parent's threads held them."""

import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast, final

Result = TypeVar("Result")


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


@final
class _Renewable:
    """Holds the bound methods of a lock, so that `with` runs no Python here and the lock can still be replaced."""

    __slots__ = ("__enter__", "__exit__", "__weakref__", "acquire", "release")

    def renew(self) -> None:
        lock = sure_lock()
        self.__enter__, self.__exit__ = lock.__enter__, lock.__exit__
        self.acquire, self.release = lock.acquire, lock.release


_locks: "weakref.WeakSet[_Renewable]" = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    lock = _Renewable()
    lock.renew()
    _locks.add(lock)
    return cast("threading.RLock", lock)


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        """That of Python 3.11 has one lock for all instances, which a fork could leave shut."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute

        def __get__(self, instance: Any, _: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def after_fork(function: Callable[[], Result]) -> Callable[[], Result]:
    """Have `function` called in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


@after_fork
def _open_all() -> None:
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock.renew()
