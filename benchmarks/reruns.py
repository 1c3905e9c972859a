"""What a traced function costs when its body has to run at each call, against the same function undecorated."""

import statistics
import time
import warnings
from collections.abc import Callable

import tensorrt_lite as rt

SIZES = (10, 10_000, 1_000_000, 4_000_000)
TURNS = 15


def _body(x: rt.Tensor) -> rt.Tensor:
    phase = time.time() % 1
    return rt.tanh(x * phase + 1) * x + (x - 2) * (x + 3) / (x * x + 1)


def _seconds(f: Callable[[rt.Tensor], rt.Tensor], x: rt.Tensor) -> float:
    calls, start = max(2, 4_000_000 // (x.size + 4000)), time.perf_counter()
    for _ in range(calls):
        rt.synchronize(f(x))
    return (time.perf_counter() - start) / calls


def main() -> None:
    warnings.simplefilter("ignore", rt.errors.PerformanceWarning)
    print("| Elements | Eager, µs | Decorated, µs |\n|---|---|---|")
    for size in SIZES:
        x, traced = rt.random.default_rng(0).random(size), rt.function(_body)
        turns = [(_seconds(_body, x), _seconds(traced, x)) for _ in range(TURNS + 1)][1:]
        eager, decorated = (1e6 * statistics.median(times) for times in zip(*turns, strict=True))
        print(f"| {size:,} | {eager:,.0f} | {decorated:,.0f} |")


if __name__ == "__main__":
    main()
