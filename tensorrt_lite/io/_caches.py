"""The caches of remote blocks and of remote files' details. Neither holds its lock during a request."""

import contextlib
import functools
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite.errors import ConfigError

Value = TypeVar("Value")
Clock = Callable[[], float]

# Of one request that bypasses the cache, which is what a read holds beside the caller's buffer.
MAX_FETCH_BYTES = 32 << 20


class _Key(NamedTuple):
    file: Hashable
    # Being part of the key, it keeps the blocks of two contents apart.
    version: str
    start: int


class BlockCache:
    """Aligned blocks, of which the least recently used go. A size of 0 turns it off; a staleness of 0 is no limit."""

    def __init__(self, block_bytes: int, max_bytes: int, max_staleness: float, clock: Clock = time.monotonic) -> None:
        # A block that could never stay would be fetched again for each read.
        self.block_bytes = min(block_bytes, max_bytes)
        self.max_bytes, self.max_staleness, self.clock = max_bytes, max_staleness, clock
        self.held_bytes = 0
        self._lock = threading.RLock()
        self._blocks: OrderedDict[_Key, tuple[bytes, float]] = OrderedDict()
        self._by_file: dict[Hashable, set[_Key]] = {}
        self._fetching: dict[_Key, _Fetch] = {}

    def read(
        self, file: Hashable, version: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> Iterator[memoryview]:
        """The bytes from `start` to `stop`, in pieces, of a file of `size` bytes. `fetch` takes such a range."""
        stop = min(stop, size)
        if not self.block_bytes or not 0 < stop - start <= self.max_bytes:
            for first in range(start, stop, MAX_FETCH_BYTES):
                yield memoryview(fetch(first, min(first + MAX_FETCH_BYTES, stop)))
            return
        for first in range(start - start % self.block_bytes, stop, self.block_bytes):
            get = functools.partial(fetch, first, min(first + self.block_bytes, size))
            yield memoryview(self._block(_Key(file, version, first), get))[max(start - first, 0) : stop - first]

    def forget(self, file: Hashable, *, but: str | None = None) -> None:
        """Drop a file's blocks, and those on their way, unless they are of the version `but`."""
        with self._lock:
            for key in [key for key in self._by_file.get(file, ()) if key.version != but]:
                self._drop(key)
            for key in [key for key in self._fetching if key.file == file and key.version != but]:
                del self._fetching[key]

    def _block(self, key: _Key, get: Callable[[], bytes]) -> bytes:
        while True:
            mine = _Fetch()
            try:
                with self._lock:
                    if (data := self._lookup(key)) is not None:
                        return data
                    shared = self._fetching.setdefault(key, mine)
                if shared is mine:
                    mine.data = get()
                    return mine.data
            finally:
                self._finish(key, mine)
            shared.done.wait()
            # If that fetch failed, one of those who waited tries again.
            if shared.data is not None:
                return shared.data

    def _lookup(self, key: _Key) -> bytes | None:
        if key not in self._blocks:
            return None
        data, fetched = self._blocks[key]
        if self.max_staleness and self.clock() - fetched > self.max_staleness:
            self.forget(key.file)
            return None
        self._blocks.move_to_end(key)
        return data

    def _finish(self, key: _Key, fetch: "_Fetch") -> None:
        with self._lock:
            fetch.done.set()
            if self._fetching.get(key) is not fetch:
                return
            del self._fetching[key]
            if fetch.data is not None:
                self._blocks[key] = fetch.data, self.clock()
                self._by_file.setdefault(key.file, set()).add(key)
                self.held_bytes += len(fetch.data)
            while self.held_bytes > self.max_bytes:
                self._drop(next(iter(self._blocks)))

    def _drop(self, key: _Key) -> None:
        self.held_bytes -= len(self._blocks.pop(key)[0])
        self._by_file[key.file].remove(key)
        if not self._by_file[key.file]:
            del self._by_file[key.file]


class _Fetch:
    def __init__(self) -> None:
        self.done = threading.Event()
        self.data: bytes | None = None


class ExpiringCache:
    """Answers that hold for `max_age` seconds. An age of 0 turns it off; 0 entries is no limit."""

    def __init__(self, max_age: float, max_entries: int, clock: Clock = time.monotonic) -> None:
        self.max_age, self.max_entries, self.clock = max_age, max_entries, clock
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, tuple[Any, float]] = OrderedDict()
        # The latest question about each key. An answer that a write or a later question overtook is not kept.
        self._asking: dict[Hashable, object] = {}

    def get(
        self, key: Hashable, ask: Callable[[], Value], *, refresh: bool = False, keep: Callable[[Value], bool] = bool
    ) -> Value:
        with self._lock:
            now, entry = self.clock(), self._entries.pop(key, None)
            if entry and not refresh and now - entry[1] <= self.max_age:
                self._entries[key] = entry
                return entry[0]  # type: ignore[no-any-return]
            question = self._asking[key] = object()
        try:
            answer = ask()
            with self._lock:
                if self.max_age and self._asking.get(key) is question and keep(answer):
                    self._entries[key] = answer, now
                    if 0 < self.max_entries < len(self._entries):
                        self._entries.popitem(last=False)
            return answer
        finally:
            with self._lock:
                if self._asking.get(key) is question:
                    del self._asking[key]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._asking.pop(key, None)


class Caches(NamedTuple):
    blocks: BlockCache
    stats: ExpiringCache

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
                ExpiringCache(age, math.ceil(entries)),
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
