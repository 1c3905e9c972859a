"""The figures other than steady speed: first calls, import time, memory, scaling, long loops and mixing with NumPy."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

from . import probes
from .contenders import OURS
from .worker import ROOT, Worker, WorkerError
from .workloads import Workload

_SLOW_TO_COMPILE = ("wave", "transformer")
_TRAINING = ("eager-mlp", "mlp", "transformer")
_SCALED = {"small-tape": "steps", "pointwise": "elements", "wave": "steps"}


@dataclass
class Figure:
    name: str
    value: float | None  # None if it could not be measured.
    unit: str = ""
    limit: float | None = None
    detail: str = ""


def _first_calls(workload: Workload) -> Iterator[Figure]:
    cold_limit = 4 if workload.name in _SLOW_TO_COMPILE else 2
    with TemporaryDirectory() as cache:
        for state, limit in ("empty", cold_limit), ("warm", 0.3):
            with Worker(OURS, workload, TENSORRT_LITE_CACHE=cache) as worker:
                seconds = worker.ask(probes.call_time)
            yield Figure(f"First call, {state} cache: {workload.name}", seconds, "s", limit)


def _import_seconds(module: str) -> float:
    code = f"from time import perf_counter as now; start = now(); import {module}; print(now() - start)"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise WorkerError(f"{module} cannot be imported")
    return float(process.stdout)


def _import() -> Iterator[Figure]:
    pairs = [(_import_seconds("tensorrt_lite"), _import_seconds("numpy")) for _ in range(7)]
    ours, numpy = map(median, zip(*pairs, strict=True))
    yield Figure("Import, over NumPy's", ours / numpy, "x", 2, f"{ours:.3f} s against {numpy:.3f} s")


def _mebibytes(contender: str, workload: Workload, calls: int = 5) -> float:
    with Worker(contender, workload) as worker:
        return worker.ask(partial(probes.memory_growth, calls=calls)) / 2**20


def _memory(workload: Workload) -> Iterator[Figure]:
    name, ours = f"Peak memory growth: {workload.name}", _mebibytes(OURS, workload)
    try:
        figure = Figure(name, ours, "MiB", _mebibytes("torch", workload), "Reach is PyTorch eager's")
    except WorkerError as error:
        figure = Figure(name, ours, "MiB", detail=str(error))
    yield figure


def _scaling(workload: Workload) -> Iterator[Figure]:
    def first_and_later(workload: Workload) -> tuple[float, float]:
        with TemporaryDirectory() as cache, Worker(OURS, workload, TENSORRT_LITE_CACHE=cache) as worker:
            return worker.ask(probes.call_time), worker.ask(probes.steady_time)

    size = _SCALED[workload.name]
    small = first_and_later(workload)
    large = first_and_later(workload.resized(**{size: 10 * workload.sizes[size]}))
    mode = "eager" if workload.eager else "traced"
    for call, before, after in zip(("first call", "later calls"), small, large, strict=True):
        name = f"Ten times the {size}: {workload.name}, {mode}, {call}"
        yield Figure(name, after / before, "x", 12, f"{before:.3g} s to {after:.3g} s")


def _long_scan(wave: Workload, steps: int = 2000) -> Iterator[Figure]:
    def scanned(steps: int, checkpoint: bool) -> Workload:
        return replace(wave, program="scanned_wave").resized(steps=steps, checkpoint=checkpoint)

    def compile_seconds(steps: int) -> float:
        with TemporaryDirectory() as cache, Worker(OURS, scanned(steps, True), TENSORRT_LITE_CACHE=cache) as worker:
            return worker.ask(probes.compile_time)

    short, long = map(median, zip(*[(compile_seconds(20), compile_seconds(steps)) for _ in range(5)], strict=True))
    yield Figure(
        f"Compiling a checkpointed scan: {steps} steps over 20",
        long / short,
        "x",
        1,
        f"{long:.3f} s against {short:.3f} s",
    )
    kept, plain = (_mebibytes(OURS, scanned(steps, checkpoint)) for checkpoint in (True, False))
    name = f"Peak memory growth: gradient of {steps} checkpointed steps, over a plain scan's"
    yield Figure(name, kept / plain, "x", 0.1, f"{kept:.1f} MiB against {plain:.1f} MiB")


def _long_attention(transformer: Workload, length: int = 8192) -> Iterator[Figure]:
    # Narrow, so that the scores and not the other activations decide the figure.
    workload = transformer.resized(batch=1, length=length, width=64)
    scores = 4 * workload.sizes["heads"] * length**2 / 2**20
    grown = _mebibytes(OURS, workload, calls=1)
    name = f"Peak memory growth: transformer on {length} tokens, over one matrix of its scores"
    yield Figure(name, grown / scores, "x", 0.1, f"{grown:.0f} MiB against {scores:.0f} MiB")


def _beside_numpy(workload: Workload) -> Iterator[Figure]:
    # Large enough to use every core, and short enough that a pool left spinning would dominate.
    with Worker(OURS, workload.resized(elements=workload.sizes["elements"] // 8)) as worker:
        kernel, product, pair = worker.ask(probes.times_beside_numpy)
    name = f"Alternating with a NumPy matmul, over the two alone: {workload.name}"
    detail = f"{pair * 1e3:.2f} ms against {kernel * 1e3:.2f} + {product * 1e3:.2f} ms"
    yield Figure(name, pair / (kernel + product), "x", detail=detail)


def _write_sizes(workload: Workload, side: int = 8192) -> Iterator[Figure]:
    with Worker(OURS, workload) as small, Worker(OURS, workload.resized(shape=(side, side))) as large:
        rounds = [[worker.ask(probes.steady_time) for worker in (small, large)] for _ in range(5)]
    before, after = (median(times) / workload.sizes["count"] for times in zip(*rounds, strict=True))
    name = f"An element write to {side} x {side} elements, over one to {' x '.join(map(str, workload.sizes['shape']))}"
    yield Figure(name, after / before, "x", 1.2, f"{after * 1e6:.2f} µs against {before * 1e6:.2f} µs")


def measure_figures(workloads: list[Workload]) -> Iterator[Figure]:
    scaled = [w for w in workloads if w.name in _SCALED]
    # A long chain of ops tests the tracer and the compiler as well as the tape.
    scaled += [replace(w, eager=False) for w in scaled if w.eager]
    jobs: list[tuple[str, Callable[[], Iterator[Figure]]]] = [
        *((f"First call: {w.name}", partial(_first_calls, w)) for w in workloads if not w.eager and not w.is_model),
        ("Import", _import),
        *((f"Peak memory: {w.name}", partial(_memory, w)) for w in workloads if w.name in _TRAINING),
        *((f"Scaling: {w.name}", partial(_scaling, w)) for w in scaled),
        *((f"Write sizes: {w.name}", partial(_write_sizes, w)) for w in workloads if w.name == "element-write"),
        *((f"Long scan: {w.name}", partial(_long_scan, w)) for w in workloads if w.name == "wave"),
        *((f"Long attention: {w.name}", partial(_long_attention, w)) for w in workloads if w.name == "transformer"),
        *((f"Beside NumPy: {w.name}", partial(_beside_numpy, w)) for w in workloads if w.name == "pointwise"),
    ]
    for name, job in jobs:
        try:
            yield from job()
        except WorkerError as error:
            yield Figure(name, None, detail=str(error))
