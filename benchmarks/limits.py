"""The machine's limit for each workload: the least work that its sizes call for, at the best measured rates.

These are lower bounds that no program may reach. An `exp` counts as one operation, every operation runs at the rate
of a large matrix product, and only inputs and results touch memory. Data that stays in a cache can beat the bandwidth.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from timeit import repeat

import numpy as np

from .workloads import Workload

_FLOAT = 4
# NumPy reads an element, or computes on a scalar, in about this share of a call on small arrays.
_SCALAR_CALL = 0.1


@dataclass(frozen=True)
class Rates:
    """In a second: bytes read or written, float32 operations in a product, and NumPy calls on small arrays."""

    memory: float
    arithmetic: float
    calls: float

    def __str__(self) -> str:
        memory, arithmetic = f"{self.memory / 1e9:.1f} GB/s", f"{self.arithmetic / 1e9:.0f} GFLOP/s"
        return f"memory {memory}, float32 products {arithmetic}, a small NumPy call {1e6 / self.calls:.2f} µs"


@dataclass(frozen=True)
class Work:
    """The least that one call needs, in the units of `Rates`."""

    memory: float = 0
    arithmetic: float = 0
    calls: float = 0


@dataclass(frozen=True)
class Limit:
    seconds: float
    bound: str  # The field of `Rates` that decides it.


def _best(run: Callable[[], object], number: int = 1) -> float:
    return min(repeat(run, number=number, repeat=7)) / number


def measure_rates(cores: int, *, elements: int = 2**26, side: int = 1536) -> Rates:
    # Far more than any cache holds. NumPy lets go of Python's lock, and in place no line is fetched only to be written.
    parts = [np.ones(elements // cores, np.float32) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        sweep = _best(lambda: list(pool.map(np.negative, parts, parts)))
    x, y = np.full((2, 16), 0.5, np.float32)
    three_calls = _best(lambda: np.tanh(x * y + y), 2000)
    a, b, out = np.ones((3, side, side), np.float32)
    product = _best(lambda: np.matmul(a, b, out=out))
    return Rates(2 * _FLOAT * elements / sweep, 2 * side**3 / product, 3 / three_calls)


def _sgd_step(widths: tuple[int, ...], batch: int) -> Work:
    weights = [fan_in * fan_out for fan_in, fan_out in pairwise(widths)]
    # Three products a layer, but the data needs no gradient.
    return Work(_FLOAT * (2 * sum(weights) + batch * widths[0]), 2 * batch * (3 * sum(weights) - weights[0]))


def _block(batch: int, length: int, width: int) -> int:
    """The operations of a transformer block's forward pass: its dense layers, and half of two products of scores."""
    return 2 * batch * length * 12 * width**2 + 2 * batch * length * (length + 1) * width


def _transformer(batch: int, length: int, width: int, heads: int) -> Work:
    return Work(_FLOAT * (2 * 12 * width**2 + batch * length * width), 3 * _block(batch, length, width))


def _gpt2(layers: int, width: int, heads: int, words: int, shape: tuple[int, int], new: int) -> Work:
    weights, (batch, length) = _FLOAT * (12 * layers * width**2 + words * width), shape
    if new:  # Each new token reads every weight.
        return Work(new * weights, layers * _block(batch, length + new - 1, width) + 2 * batch * new * width * words)
    forward = layers * _block(batch, length - 1, width) + 2 * batch * (length - 1) * width * words
    # AdamW reads and writes the weights and two moments.
    return Work(6 * weights, 3 * forward)


def _resnet(batch: int, image: tuple[int, int], widths: tuple[int, ...], classes: int) -> Work:
    """By direct convolutions."""

    def pixels(halvings: int) -> int:
        return math.prod(math.ceil(side / 2**halvings) for side in image)

    layers = [(3 * 49 * widths[0], pixels(1)), (widths[-1] * classes, 1)]
    for stage, (before, width) in enumerate(pairwise((widths[0], *widths))):
        layers.append((9 * (before + 3 * width) * width + bool(stage) * before * width, pixels(2 + stage)))
    floats = 3 * batch * pixels(0) + sum(weights for weights, _ in layers)
    return Work(_FLOAT * floats, 2 * batch * sum(weights * uses for weights, uses in layers))


_WORK: dict[str, Callable[..., Work]] = {
    # An eager library on NumPy makes a call for each op: three in a step, and seven more for its gradient.
    "chain": lambda elements, steps: Work(calls=3 * steps),
    "chain_gradient": lambda elements, steps: Work(calls=10 * steps),
    "element_reads": lambda shape, count: Work(calls=_SCALAR_CALL * count),
    "element_writes": lambda shape, count: Work(calls=_SCALAR_CALL * count),
    "slice_updates": lambda shape: Work(calls=2 * (shape[0] - 1)),
    "scalar_steps": lambda steps: Work(calls=_SCALAR_CALL * 4 * steps),
    "tiny_gradient": lambda elements: Work(calls=3),
    "sgd_step": _sgd_step,
    "pointwise": lambda elements: Work(2 * _FLOAT * elements, 14 * elements),
    "rows": lambda count, width: Work(3 * _FLOAT * count * width, 26 * count * width),
    # Nine operations a cell, as many in the adjoint, and two for the velocity's gradient.
    "wave": lambda shape, steps: Work(4 * _FLOAT * math.prod(shape), 20 * steps * math.prod(shape)),
    "transformer": _transformer,
    "gpt2": _gpt2,
    "resnet": _resnet,
}


def least_work(workload: Workload) -> Work:
    return _WORK[workload.program](**workload.sizes)


def limit_of(workload: Workload, rates: Rates) -> Limit:
    seconds = {bound: amount / getattr(rates, bound) for bound, amount in vars(least_work(workload)).items()}
    bound = max(seconds, key=seconds.__getitem__)
    return Limit(seconds[bound], bound)
