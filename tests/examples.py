"""Calls of every op, made from the examples in its declaration."""

from dataclasses import dataclass, replace

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import REGISTRY, Op


@dataclass(frozen=True)
class Case:
    name: str
    op: Op
    inputs: tuple
    params: dict

    def as_dtype(self, dtype):
        """The same call for floats of another dtype."""
        follows_input = self.params.get("dtype") is rt.float64
        return replace(self, params=self.params | {"dtype": dtype}) if follows_input else self


CASES = [
    Case(f"{op.name}-{number}", op, *example) for op in REGISTRY.values() for number, example in enumerate(op.examples)
]


def sample(case, dtype=np.float64):
    """Arrays for a case: of `dtype`, or of integers for an op that takes no real floats."""
    random = np.random.default_rng(0)
    low, high = getattr(case.op, "domain", (-2, 2))

    def draw(shape):
        values = random.uniform(low, high, shape)
        return np.asarray(
            values + 0.3j * random.uniform(0.2, 1, shape) if np.dtype(dtype).kind == "c" else values, dtype
        )

    arrays = [draw(given) if isinstance(given, tuple) else given for given in case.inputs]
    if np.dtype(dtype).kind == "f":
        try:
            case.op.infer(*arrays, **case.params)
        except TypeError:
            return [random.integers(0, 9, array.shape) for array in arrays]
    return arrays


def call(case, *tensors):
    return apply(case.op, *tensors, **case.params)
