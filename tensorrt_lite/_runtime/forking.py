"""Making a fork wait until no other thread is in the middle of something that the child would need."""

import _imp
import importlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from tensorrt_lite._base.locks import sure_lock

# An import may be waiting for the thread that forks, or may never end.
IMPORT_SECONDS = 10

# Held for short steps that must not be cut in two, or whose files a child must not inherit.
no_fork = sure_lock()
# How to let go of what each thread holds for its fork.
_releases: dict[int, list[Callable[[], None]]] = {}
_endless_imports: set[str] = set()


def pause(kernels: Iterable[threading.Lock]) -> None:
    held = _releases[threading.get_ident()] = []
    locks: list[Any] = [*kernels, no_fork]
    for lock in locks:
        lock.acquire()
        held.append(lock.release)
    # Much is imported at first use, and a child would wait for ever for a module that another thread had begun.
    deadline = time.monotonic() + IMPORT_SECONDS
    _imp.acquire_lock()
    held.append(_imp.release_lock)
    while (busy := _imports_of_others() - _endless_imports) and time.monotonic() < deadline:
        try:
            _imp.release_lock()
            time.sleep(0.001)
        finally:
            _imp.acquire_lock()
    _endless_imports.update(busy)


def _imports_of_others() -> set[str]:
    locks = getattr(importlib._bootstrap, "_module_locks", {}).copy()
    return {name for name, lock in locks.items() if getattr(lock(), "owner", 0) not in (0, threading.get_ident())}


def resume() -> None:
    """For the parent and the child alike."""
    for release in reversed(_releases.pop(threading.get_ident(), ())):
        release()
