"""Checks that two contenders computed the same thing."""

import ml_dtypes
import numpy as np

from .contenders import Case
from .inputs import Array
from .workloads import Workload

# Relative to an array's largest value, since sums cancel. Rounding errors add up like a random walk, so
# the longest sums (2048 terms) and chains (300 ops) drift by sqrt(n) * eps = 5e-6. This is four times that.
_TOLERANCE = 2e-5


class MismatchError(AssertionError):
    """Two contenders disagree by more than rounding."""


def results(case: Case, calls: int) -> list[Array]:
    """The results to compare, from a case that has not run yet."""
    for _ in range(calls):
        outputs = case.run()
    return case.read(outputs)


def check(workload: Workload, actual: list[Array], expected: list[Array]) -> None:
    layouts = [[(array.shape, array.dtype.name) for array in arrays] for arrays in (actual, expected)]
    if layouts[0] != layouts[1]:
        raise MismatchError(f"got {layouts[0]}, expected {layouts[1]}")
    # A parameter is judged by how far it moved: its own size would hide a wrong gradient.
    training = workload.program == "sgd_step"
    eps = float(ml_dtypes.finfo(workload.dtype).eps)
    origins = [0, *workload.make_inputs()["params"]] if training else [0] * len(expected)
    for index, (got, want, origin) in enumerate(zip(actual, expected, origins, strict=True)):
        allowed = _TOLERANCE * np.abs(want - origin).max() + workload.checked_calls * eps * np.abs(want).max()
        allowed *= want.dtype.kind == "f"
        error = np.abs(got - want).max()
        if not (np.isfinite(error) and error <= allowed):
            raise MismatchError(f"result {index} is off by {error:.2e}, with {allowed:.2e} allowed")
