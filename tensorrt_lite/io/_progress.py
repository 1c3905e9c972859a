"""A progress bar that appears only once a transfer has proved long."""

import time
from contextvars import ContextVar
from typing import Any

QUIET_SECONDS = 2.0

_outermost: ContextVar["ProgressBar | None"] = ContextVar("tensorrt_lite.progress", default=None)


class ProgressBar:
    """Only time inside `with` counts, so a file that merely stays open shows nothing. A copy shows one bar."""

    def __init__(self, path: str, total: int | None = None) -> None:
        self.path, self.total = path, total
        self.count, self.seconds = 0, 0.0
        self.bar: Any = None

    def __enter__(self) -> None:
        self._start = time.monotonic()
        self._token = _outermost.set(_outermost.get() or self)

    def __exit__(self, *_: object) -> None:
        if _outermost.get() is self:
            self.seconds += time.monotonic() - self._start
        _outermost.reset(self._token)

    def advance(self, count: int) -> None:
        self.count += count
        if self.bar is not None:
            self.bar.update(count)
        elif self.seconds > QUIET_SECONDS:
            from tqdm import tqdm

            self.bar = tqdm(desc=self.path, total=self.total, initial=self.count, unit="B", unit_scale=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
