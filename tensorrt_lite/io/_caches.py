"""The caches of remote blocks and of remote files' details."""

import contextlib
import functools
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite.errors import ConfigError

# Of one request that bypasses the cache, which is what a read holds beside the caller's buffer.
MAX_FETCH_BYTES = 32 << 20


class CacheKey(NamedTuple):
    file: Hashable
    # Being part of the key, it keeps the blocks of two contents apart.
    version: str = ""
    start: int = 0


class LruCache:
    """Answers about files, of a total `weight` of at most `limit`. One that is older than `max_age` drops its file.

    It does not hold its lock during a request, and threads that need the same answer share one.
    """

    def __init__(
        self, limit: float, max_age: float, weight: Callable[[Any], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.limit, self.max_age, self._weight, self.clock = limit, max_age, weight, clock
        self.held = 0
        self._lock = threading.RLock()
        self._answers: OrderedDict[CacheKey, tuple[Any, float]] = OrderedDict()
        self._by_file: dict[Hashable, set[CacheKey]] = {}
        self._requests: dict[CacheKey, threading.Event] = {}

    def get(self, key: CacheKey, ask: Callable[[], Any], keep: Callable[[Any], bool] = lambda _: True) -> Any:
        if not self.max_age:
            return ask()
        while True:
            mine = threading.Event()
            try:
                with self._lock:
                    if key in self._answers and self.clock() - self._answers[key][1] > self.max_age:
                        self.forget(key.file)
                    if key in self._answers:
                        self._answers.move_to_end(key)
                        return self._answers[key][0]
                    request = self._requests.setdefault(key, mine)
                if request is mine:
                    answer = ask()
                    with self._lock:
                        # An answer that a write has overtaken is not kept.
                        if self._requests.get(key) is mine and keep(answer):
                            self._add(key, answer)
                    return answer
            finally:
                with self._lock:
                    if self._requests.get(key) is mine:
                        del self._requests[key]
                mine.set()
            # If that request fails, one of those who waited tries again.
            request.wait()

    def forget(self, file: Hashable, *, but: str | None = None) -> None:
        """Drop a file's answers, and those on their way, unless they are of the version `but`."""
        with self._lock:
            for key in [key for key in self._by_file.get(file, ()) if key.version != but]:
                self._drop(key)
            for key in [key for key in self._requests if key.file == file and key.version != but]:
                del self._requests[key]

    def _add(self, key: CacheKey, answer: Any) -> None:
        self._answers[key] = answer, self.clock()
        self._by_file.setdefault(key.file, set()).add(key)
        self.held += self._weight(answer)
        while self.held > self.limit:
            self._drop(next(iter(self._answers)))

    def _drop(self, key: CacheKey) -> None:
        self.held -= self._weight(self._answers.pop(key)[0])
        self._by_file[key.file].remove(key)
        if not self._by_file[key.file]:
            del self._by_file[key.file]


class BlockCache(LruCache):
    """Aligned blocks. A size of 0 turns it off; a staleness of 0 is no limit."""

    def __init__(
        self, block_bytes: int, max_bytes: int, max_staleness: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(max_bytes, max_staleness or math.inf, len, clock)
        # A block that could never stay would be fetched again for each read.
        self.block_bytes = min(block_bytes, max_bytes)

    def read(
        self, file: Hashable, version: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> Iterator[memoryview]:
        """The bytes from `start` to `stop`, in pieces, of a file of `size` bytes. `fetch` takes such a range."""
        stop = min(stop, size)
        if not self.block_bytes or not 0 < stop - start <= self.limit:
            for first in range(start, stop, MAX_FETCH_BYTES):
                yield memoryview(fetch(first, min(first + MAX_FETCH_BYTES, stop)))
            return
        for first in range(start - start % self.block_bytes, stop, self.block_bytes):
            get = functools.partial(fetch, first, min(first + self.block_bytes, size))
            yield memoryview(self.get(CacheKey(file, version, first), get))[max(start - first, 0) : stop - first]


class Caches(NamedTuple):
    blocks: BlockCache
    stats: LruCache

    def forget(self, file: Hashable) -> None:
        self.blocks.forget(file)
        self.stats.forget(file)


_DEFAULTS = {
    "GCS_READ_CACHE_BLOCK_SIZE_MB": 64,
    "GCS_READ_CACHE_MAX_SIZE_MB": 0,
    "GCS_READ_CACHE_MAX_STALENESS": 0,
    "GCS_STAT_CACHE_MAX_AGE": 5,
    "GCS_STAT_CACHE_MAX_ENTRIES": 1024,
}

_lock = new_lock()
_current: dict[tuple[float, ...], Caches] = {}


def caches() -> Caches:
    """The caches of the process. They start empty again when a variable changes."""
    settings = tuple(_setting(name) for name in _DEFAULTS)
    with _lock:
        if settings not in _current:
            block, limit, staleness, age, entries = settings
            _current.clear()
            _current[settings] = Caches(
                BlockCache(math.ceil(block * 2**20), math.ceil(limit * 2**20), staleness),
                LruCache(math.ceil(entries) or math.inf, age, lambda _: 1),
            )
        return _current[settings]


def forget_all() -> None:
    with _lock:
        _current.clear()


def _setting(name: str) -> float:
    text = os.environ.get(name, "").strip()
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text or _DEFAULTS[name])) < 2**63:
            return value
    raise ConfigError(f"{name} must be a number that is 0 or more, got {text!r}.")


if hasattr(os, "register_at_fork"):
    # The child has none of the threads that held the locks or were fetching.
    os.register_at_fork(after_in_child=_current.clear)
