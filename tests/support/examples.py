"""Calls of every op, made from the examples in its declaration."""

from dataclasses import dataclass, replace

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._core.dispatch import apply_values
from tensorrt_lite._core.op import REGISTRY, Op, op_names
from tensorrt_lite._core.tensor import wrap

op_names()  # It declares the ops that wait for their first use.
# These have tests of their own.
HOLD_PROGRAMS = {"call", "custom_gradient", "cond", "scan", "while_loop", "while_loop_gradient"}


@dataclass(frozen=True)
class Case:
    name: str
    op: Op
    inputs: tuple
    params: dict
    observe: object = None

    def as_dtype(self, dtype):
        """The same call for floats of another dtype."""
        follows_input = self.params.get("dtype") is rt.float64
        return replace(self, params=self.params | {"dtype": dtype}) if follows_input else self


CASES = [
    Case(f"{op.name}-{number}", op, *example) for op in REGISTRY.values() for number, example in enumerate(op.examples)
]


def sample(case, dtype=np.float64, seed=0):
    """Arrays for a case: of `dtype`, or of integers for an op that takes no real floats."""
    random = np.random.default_rng(seed)
    low, high = getattr(case.op, "domain", (-2, 2))

    def draw(shape):
        values = random.uniform(low, high, shape)
        return np.asarray(
            values + 0.3j * random.uniform(0.2, 1, shape) if np.dtype(dtype).kind == "c" else values, dtype
        )

    arrays = [draw(x) if isinstance(x, tuple) else np.asarray(x(draw)) if callable(x) else x for x in case.inputs]
    if np.dtype(dtype).kind == "f":
        try:
            case.op.infer(*arrays, **case.params)
        except TypeError:
            return [random.integers(0, 9, array.shape) for array in arrays]
    return arrays


def is_drawn(given):
    return not isinstance(given, np.ndarray)


def as_list(case, result):
    return list(result) if case.op.many_outputs else [result]


def outputs(case, *tensors):
    """The op's own results, as a list."""
    return list(map(wrap, apply_values(case.op, tensors, [x._value for x in tensors], case.params)))


def observed(case, results):
    """Results that do not depend on a free sign or phase, as a list."""
    seen = results if case.observe is None else case.observe(*results)
    return list(seen) if isinstance(seen, list | tuple) else [seen]


def results(case, *tensors):
    return observed(case, outputs(case, *tensors))


def call(case, *tensors):
    """The result of an op that has one."""
    (result,) = outputs(case, *tensors)
    return result
