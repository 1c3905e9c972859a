"""The workloads whose source is the same in every library."""

from typing import Any

OPS_IN_A_MIXED_STEP = 4


def element_reads(x: Any, places: list[list[int]]) -> list[Any]:
    return [x[i, j] for i, j in places]


def element_writes(x: Any, places: list[list[int]]) -> Any:
    for i, j in places:
        x[i, j] = 0.5 * i - j
    return x


def slice_updates(x: Any) -> Any:
    u = x * 1
    for i in range(1, len(u)):
        u[i, 1:-1] += 0.5 * u[i - 1, 2:]
    return u


def scalar_steps(x: Any, steps: int) -> Any:
    a, b = x[0], x[1]
    for _ in range(steps):
        a, b = a + 0.01 * b, b - a / 100
    return a


def mixed_ops(x: Any, y: Any, steps: int) -> Any:
    for _ in range(steps):
        x = x @ y
        x = x - x.sum(0) * 0.001
    return x


def stencil(field: Any, steps: int) -> Any:
    u = field * 1
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u
