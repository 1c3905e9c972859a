"""Measurements of one case, taken inside the process that runs it."""

import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from time import perf_counter, sleep

import numpy as np

from .contenders import Case


def call_time(case: Case) -> float:
    start = perf_counter()
    case.run()
    return perf_counter() - start


def compile_time(case: Case) -> float:
    """The part of a first call of ours that is tracing and compiling, as the profiler tells it from running."""
    import tensorrt_lite as rt

    with NamedTemporaryFile() as file:
        with redirect_stdout(io.StringIO()), rt.profile(file.name):
            case.run()
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    return sum(event["dur"] for event in events if event.get("cat") == "trace" or event["name"] == "compile") / 1e6


def _sample(case: Case, seconds: float, least: int) -> list[float]:
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < least or perf_counter() < deadline:
        times.append(call_time(case))
    return times


def steady_time(case: Case) -> float:
    # The last contender left the processor's caches cold and this one's threads asleep.
    first = _sample(case, 0.05, least=1)[0]
    # That is nothing beside a long call, which makes a round by itself.
    return first if first > 0.5 else median(_sample(case, 0.25, least=3))


def times_beside_numpy(case: Case) -> tuple[float, float, float]:
    """The times of the case alone, of a NumPy product alone, and of one followed by the other."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(shape, dtype=np.float32) for shape in [(128, 784), (784, 256)])
    cases = case, case._replace(run=lambda: x @ y), case._replace(run=lambda: (case.run(), x @ y))

    def rested(case: Case) -> float:
        sleep(0.3)  # A pool that is still spinning would slow the next one down, and hide the effect.
        return steady_time(case)

    rounds = [[rested(case) for case in cases] for _ in range(3)]
    kernel, product, pair = map(median, zip(*rounds, strict=True))
    return kernel, product, pair


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def memory_growth(case: Case, calls: int) -> int:
    """Bytes by which these calls raise the peak resident size. Needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak reached while loading.
    baseline = _status_bytes("VmRSS")
    for _ in range(calls):
        case.run()
    return _status_bytes("VmHWM") - baseline
