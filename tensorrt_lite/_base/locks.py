"""Locks that a forked child finds open, whichever of its parent's threads held them."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def cached_property(compute: Callable[[Any], Result]) -> "functools.cached_property[Result]":
    """In Python 3.11 this has one lock for all instances, which a fork must not leave shut."""
    descriptor: Any = functools.cached_property(compute)
    descriptor.lock = new_lock()
    return descriptor  # type: ignore[no-any-return]


def _open_all() -> None:
    for lock in list(_locks):
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_all)
