"""`python -m benchmarks.scale [WORD...]`: long training, long tapes and long traces, or the cases that have each WORD.

Each is measured in a new process with an empty kernel cache. Times are the processor's, for that process and the C
compiler together, so other work on the machine disturbs them little. Needs Linux.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from time import process_time
from typing import Any

import numpy as np

import tensorrt_lite as rt

from .probes import _status_bytes

STEPS, TAPE_OPS, TRACE_OPS = 100_000, 1_000_000, 50_000
# The most that ten times the ops may take, as a multiple.
MAX_RATIO = 12
# The most that a step may add to the resident size, after the first tenth. Any object that leaked would be more.
MAX_BYTES_A_STEP = 8


def now() -> float:
    return process_time() + sum(os.times()[2:4])


def training(
    steps: int, *, is_traced: bool, inline_below: int | None, used: Callable[[], int] = lambda: _status_bytes("VmRSS")
) -> float:
    """What each step adds to the memory that is `used`. It has new data, a new float and a random draw."""
    rt.set_default_context(rt.Context("cpu", inline_below=inline_below))
    rng, weight = rt.random.default_rng(0), rt.Variable(np.zeros((4, 1), np.float32))
    optimizer = rt.optim.Adam([weight], lr=0.01)

    def step(x: rt.Tensor, noise: float) -> rt.Tensor:
        target = x[:, :1] + noise * rng.random((8, 1), dtype=rt.float32)
        with rt.GradientTape() as tape:
            loss = rt.mean((x @ weight - target) ** 2)
        optimizer.update(tape.gradient(loss, [weight]))
        return loss

    run, data, sizes = rt.function(step) if is_traced else step, np.random.default_rng(0), []
    for number in range(steps):
        loss = run(rt.asarray(data.standard_normal((8, 4), np.float32)), 1 / (number + 2))
        if number in (steps // 10, steps - 1):
            rt.synchronize()
            sizes.append(used())
    assert loss.item() < 0.01 and optimizer.step_count.item() == steps
    return (sizes[1] - sizes[0]) / (0.9 * steps)


def chain(x: rt.Tensor, ops: int) -> rt.Tensor:
    """Every step reads `x`, and keeps a value for its gradient."""
    y = x
    for _ in range(ops // 4):
        y = rt.tanh(y * 0.25 + x) * 0.5
    return rt.sum(y)


def layers(x: rt.Tensor, ops: int) -> rt.Tensor:
    """Products, row totals and slices, which cut the graph into many kernels."""
    y = x
    for _ in range(ops // 6):
        y = rt.tanh(y @ x)
        y = (y - rt.sum(y, axis=1, keepdims=True) * 0.125)[::-1]
    return rt.sum(y)


def start() -> rt.Tensor:
    return rt.asarray(np.random.default_rng(0).uniform(-0.3, 0.3, (4, 4)), device="cpu")


def tape(ops: int) -> dict[str, float]:
    x, times = start(), [now()]
    with rt.GradientTape(persistent=True) as recorder:
        recorder.watch(x)
        y = chain(x, ops)
    times.append(now())
    gradient = recorder.gradient(y, x).numpy()
    times.append(now())
    del y, recorder
    times.append(now())
    # The chain soon reaches its fixed point.
    np.testing.assert_allclose(gradient, rt.grad(chain)(x, 400).numpy(), rtol=1e-9)
    return dict(zip(("forward", "gradient", "freeing"), np.diff(times).tolist(), strict=True))


def trace(ops: int, *, body: Callable[..., rt.Tensor], has_gradient: bool) -> dict[str, float]:
    x, eager = start(), rt.grad(body) if has_gradient else body
    traced, times = rt.function(eager), [now()]
    traced.lower(x, ops)
    times.append(now())
    result = traced(x, ops).numpy()
    times.append(now())
    np.testing.assert_allclose(result, eager(x, ops).numpy(), rtol=1e-9, atol=1e-200)
    return dict(zip(("tracing", "compiling"), np.diff(times).tolist(), strict=True))


TRAININGS = {
    "training, eager": partial(training, is_traced=False, inline_below=None),
    "training, traced": partial(training, is_traced=True, inline_below=None),
    "training, traced and queued": partial(training, is_traced=True, inline_below=0),
}
PROGRAMS: dict[str, tuple[Callable[[int], dict[str, float]], int]] = {"tape": (tape, TAPE_OPS)} | {
    f"trace of {body.__name__}{ending}": (partial(trace, body=body, has_gradient=bool(ending)), TRACE_OPS)
    for body in (chain, layers)
    for ending in ("", ", gradient")
}


def in_new_process(case: Callable[[int], Any], size: int) -> Any:
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        os.environ["TENSORRT_LITE_CACHE"] = cache
        return pool.submit(warmed_up, case, size).result()


def warmed_up(case: Callable[[int], Any], size: int) -> Any:
    """Imports, and the build of the thread pool, would flatter the small size."""
    rt.function(rt.grad(layers))(start(), 6)
    return case(size)


def main(words: list[str]) -> int:
    misses = 0
    for name in (name for name in TRAININGS | PROGRAMS if all(word in name for word in words)):
        if name in TRAININGS:
            growth = in_new_process(TRAININGS[name], STEPS)
            is_miss, text = growth > MAX_BYTES_A_STEP, f"{STEPS:,} steps, {growth:.1f} bytes a step"
        else:
            case, ops = PROGRAMS[name]
            small, large = (in_new_process(case, size) for size in (ops // 10, ops))
            ratio = sum(large.values()) / sum(small.values())
            parts = ", ".join(f"{part} {small[part]:.2f} s and {large[part]:.2f} s" for part in large)
            is_miss, text = ratio > MAX_RATIO, f"{ops // 10:,} and {ops:,} ops, {ratio:.1f} times: {parts}"
        misses += is_miss
        print(f"{name:<28}{text}{'  over the target' * is_miss}", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
