"""First values for parameters. Each function gives a new tensor on the current device.

A weight's shape is PyTorch's: (outputs, inputs, *kernel).
"""

from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite.nn._functions import generator_of
from tensorrt_lite.random import Generator

__all__ = ["normal", "uniform"]


def uniform(
    shape: int | Shape,
    low: float = 0.0,
    high: float = 1.0,
    *,
    rng: Generator | None = None,
    dtype: Any = dtypes.float32,
) -> Tensor:
    return generator_of("uniform", rng).uniform(low, high, shape, dtype=dtype)


def normal(
    shape: int | Shape,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    rng: Generator | None = None,
    dtype: Any = dtypes.float32,
) -> Tensor:
    return generator_of("normal", rng).normal(mean, std, shape, dtype=dtype)


expose(globals())
