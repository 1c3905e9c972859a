"""`benchmark`."""

import inspect
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, final

from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.waiting import synchronize
from tensorrt_lite.errors import ArgumentTypeError, TracingError

# A batch of calls must last this long, so that reading the clock and the final wait do not count.
_LEAST_BATCH_SECONDS = 0.005
# Timing ends at the first of these pairs of batches and seconds that is reached.
_ENOUGH = (3, 0.5), (1, 10.0)


def _duration(seconds: float) -> str:
    for unit, size in ("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:,.2f} s"


@final
@dataclass(frozen=True, slots=True, repr=False)
class Timing:
    """What `benchmark` gives. Times are in seconds."""

    first: float
    """The first call, with any tracing and compiling."""
    median: float
    """A later call, as the median over the batches."""
    best: float
    """A later call in the fastest batch."""
    calls: int
    """How many later calls were timed."""

    def __repr__(self) -> str:
        median, best, first = map(_duration, (self.median, self.best, self.first))
        return f"{median} a call (median; best {best}; {self.calls:,} timed), first call {first}"


def _time(f: Callable[..., Any], args: tuple[Any, ...], count: int) -> float:
    start = perf_counter()
    for _ in range(count):
        f(*args)
    synchronize()
    return perf_counter() - start


def benchmark(f: Callable[..., Any], *args: Any) -> Timing:
    """Time `f(*args)`, with the work that it queues on any device.

    The first call warms up, and is reported apart. Then `f` is called for about half a second and at least three
    times, or fewer if they have taken ten seconds. Short calls are timed in batches, with one wait after each batch.
    """
    defers = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if not callable(f) or any(test(f) for test in defers):
        got = "a coroutine or generator function" if callable(f) else type(f).__name__
        raise ArgumentTypeError(
            f"benchmark: expected a function that works when it is called, got {got}. Write benchmark(f, x), "
            "not benchmark(f(x))."
        )
    if peek_scope().interpreter.is_tracing:
        raise TracingError("benchmark: ops are being recorded here, and not run. Pass it the traced function instead.")
    synchronize()
    first = _time(f, args, 1)
    times: list[float] = []
    count, calls, start = 1, 0, perf_counter()
    while not any(len(times) >= batches and perf_counter() - start >= seconds for batches, seconds in _ENOUGH):
        if (elapsed := _time(f, args, count)) < _LEAST_BATCH_SECONDS:
            count *= 2
        else:
            times.append(elapsed / count)
            calls += count
    return Timing(first, statistics.median(times), min(times), calls)
