"""Making a fork wait until no other thread is in the middle of something that the child would need."""

import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any

from tensorrt_lite._base.locks import sure_lock

# An import may be waiting for the thread that forks, or may never end.
IMPORT_SECONDS = 10

# Held for short steps that must not be cut in two, or whose files a child must not inherit.
no_fork = sure_lock()
# The locks that each thread holds for its fork.
_held: dict[int, list[Any]] = {}
_endless_importers: set[int] = set()


def pause(kernels: Iterable[threading.Lock]) -> None:
    held = _held[threading.get_ident()] = []
    locks: list[Any] = [*kernels, no_fork]
    for lock in locks:
        lock.acquire()
        held.append(lock)
    # Much is imported at first use, and a child would wait for ever for a module that another thread had begun.
    deadline = time.monotonic() + IMPORT_SECONDS
    while threading.active_count() > 1:
        # Sleeping first puts the last look and the fork at the start of one turn of this thread's.
        time.sleep(0.001)
        importers = _importing_threads()
        if importers <= _endless_importers or time.monotonic() > deadline:
            _endless_importers.clear()
            _endless_importers.update(importers)
            return


def _importing_threads() -> set[int]:
    """The other threads whose stacks, as a traceback would show them, pass through `importlib`."""
    return {
        thread
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        and any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in traceback.walk_stack(top))
    }


def resume() -> None:
    """For the parent and the child alike."""
    for lock in reversed(_held.pop(threading.get_ident(), ())):
        lock.release()
