"""The two caches against simple models, and under threads."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tensorrt_lite import errors
from tensorrt_lite.io import _caches
from tensorrt_lite.io._caches import BlockCache, CacheKey, LruCache

pytestmark = pytest.mark.not_core


class Clock:
    now = 0

    def __call__(self):
        return self.now


class BlockModel:
    """A list of (file, version, start, size, time), the least recently used first."""

    def __init__(self, block, limit, staleness, clock):
        self.block, self.limit, self.staleness, self.clock, self.held = min(block, limit), limit, staleness, clock, []

    def forget(self, file, but=None):
        self.held = [row for row in self.held if row[0] != file or row[1] == but]

    def fetches(self, file, version, size, start, stop):
        wanted = range(size)[start:stop]
        if wanted and (not self.block or len(wanted) > self.limit):
            yield wanted.start, wanted.stop
            return
        for first in sorted({at // self.block * self.block for at in wanted}):
            row = next((row for row in self.held if row[:3] == (file, version, first)), None)
            if row and 0 < self.staleness < self.clock() - row[4]:
                self.forget(file)
            if row not in self.held:
                row = (file, version, first, min(self.block, size - first), self.clock())
                yield first, first + row[3]
            self.held = [other for other in self.held if other != row] + [row]
            while sum(row[3] for row in self.held) > self.limit:
                del self.held[0]


@pytest.mark.parametrize("settings", [(8, 40, 0), (8, 100, 6), (7, 7, 1), (64, 20, 3), (0, 50, 0), (8, 0, 0)], ids=str)
def test_the_block_cache_follows_its_model(settings):
    rng, clock = random.Random(0), Clock()
    cache, model = BlockCache(*settings, clock), BlockModel(*settings, clock)
    contents = {("a", "1"): 30, ("a", "2"): 32, ("b", "1"): 61, ("b", "2"): 0, ("c", "1"): 3}
    contents = {name: rng.randbytes(size) for name, size in contents.items()}
    fetched = []

    def fetch(start, stop):
        fetched.append((start, stop))
        return content[start:stop]

    for _ in range(2000):
        (file, version), content = rng.choice(list(contents.items()))
        clock.now += rng.random() < 0.3
        if rng.random() < 0.05:
            but = rng.choice([None, version])
            cache.forget(file, but=but)
            model.forget(file, but)
        start = rng.randrange(len(content) + 4)
        request = (file, version, len(content), start, stop := start + rng.choice([0, 1, 5, 8, 20, 70]))
        fetched.clear()
        assert b"".join(cache.read(*request, fetch)) == content[start:stop]
        assert fetched == list(model.fetches(*request))
        assert cache.held == sum(row[3] for row in model.held) <= settings[1]


@pytest.mark.parametrize(("max_age", "max_entries"), [(0, 3), (4, 0), (4, 3), (100, 1)])
def test_the_expiring_cache_follows_its_model(max_age, max_entries):
    rng, clock = random.Random(0), Clock()
    cache, model = LruCache(max_entries or math.inf, max_age, lambda _: 1, clock), []
    for answer in range(1, 2000):
        key, refresh = rng.randrange(6), rng.random() < 0.1
        clock.now += rng.random() < 0.3
        row = next((row for row in model if row[0] == key), None)
        model = [other for other in model if other != row]
        if rng.random() < 0.1:
            cache.forget(key)
            continue
        if not row or refresh or not max_age or clock() - row[2] > max_age:
            row = (key, answer, clock())
        model = [*model, row][-max_entries:]
        if refresh:
            cache.forget(key)
        assert cache.get(CacheKey(key), lambda answer=answer: answer) == row[1]


def read_all(cache, fetch, file="file"):
    return b"".join(cache.read(file, "1", 4, 0, 4, fetch))


@pytest.mark.parametrize("failures", [0, 1])
def test_readers_share_a_fetch_which_holds_up_no_other(failures, monkeypatch):
    arrivals, release, calls = threading.Semaphore(0), threading.Event(), []

    class Counting(threading.Event):
        def wait(self):
            arrivals.release()
            return super().wait()

    def fetch(*_):
        calls.append(1)
        assert release.wait(30)
        if len(calls) <= failures:
            raise ConnectionError
        return b"data"

    monkeypatch.setattr(_caches, "threading", SimpleNamespace(Event=Counting, RLock=threading.RLock))
    cache = BlockCache(4, 100, 0)
    with ThreadPoolExecutor(5) as pool:
        reads = [pool.submit(read_all, cache, fetch) for _ in range(5)]
        assert all(arrivals.acquire(timeout=30) for _ in range(4))
        assert read_all(cache, lambda *_: b"else", "other") == b"else"
        release.set()
    assert [read.result() for read in reads if not read.exception()] == [b"data"] * (5 - failures)
    assert len(calls) == 1 + failures


def test_an_answer_that_a_write_overtakes_is_not_kept():
    blocks, stats = BlockCache(4, 100, 0), LruCache(100, 100, len)
    assert read_all(blocks, lambda *_: blocks.forget("file") or b"old!") == b"old!"
    assert read_all(blocks, lambda *_: b"new!") == b"new!"
    assert stats.get(CacheKey("file"), lambda: stats.forget("file") or "old") == "old"
    assert stats.get(CacheKey("file"), lambda: "new") == "new"


def test_the_variables_set_the_caches(monkeypatch):
    def settings():
        blocks, stats = _caches.caches()
        return blocks.block_bytes, blocks.limit, blocks.max_age, stats.max_age, stats.limit

    for name in _caches._DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    assert settings() == (0, 0, math.inf, 5, 1024)
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "100")
    assert settings() == (64 << 20, 100 << 20, math.inf, 5, 1024)
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", "0.5")
    monkeypatch.setenv("GCS_READ_CACHE_MAX_STALENESS", "7")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", "0")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_ENTRIES", "9")
    assert settings() == (1 << 19, 100 << 20, 7, 0, 9)
    for text in ("-1", "nan", "inf", "5MB"):
        monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", text)
        with pytest.raises(errors.ConfigError, match=f"GCS_STAT_CACHE_MAX_AGE .* got '{text}'"):
            settings()
