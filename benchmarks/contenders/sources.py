"""The workloads whose source is the same in every library."""

from typing import Any

OPS_IN_A_MIXED_STEP = 4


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
