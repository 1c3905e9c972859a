"""The fast paths that only a real GPU can prove. Each is tried once against plain CuPy before it is trusted."""

from collections.abc import Callable
from typing import final

import numpy as np

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._runtime.gpu.statuses import is_fatal, is_out_of_memory
from tensorrt_lite.errors import PerformanceWarning

CUBLAS, KERNELS, GRAPHS = "direct cuBLAS", "fused kernels", "graph replay"
ATTENTION_KERNELS = "attention's kernels"
_WITHOUT = {
    ATTENTION_KERNELS: "Attention runs on CuPy in blocks of queries",
    CUBLAS: "Matrix products go through CuPy, outside replayed graphs and with no TF32",
    KERNELS: "Traced functions run op by op on CuPy",
    GRAPHS: "Traced functions launch their kernels one by one",
}


@final
class Features:
    def __init__(self, device_name: str, bytes_free: Callable[[], int]) -> None:
        self._bytes_free = bytes_free
        self._device_name = device_name
        # For each feature that has been tried: None if it works, or else the cause.
        self.problems: dict[str, str | None] = {}

    def works(self, feature: str, self_check: Callable[[], None]) -> bool:
        if feature not in self.problems:
            try:
                self_check()
            except Exception as error:
                if self.is_blameless(error):
                    raise
                self.turn_off(feature, error)
            else:
                self.problems.setdefault(feature, None)
        return self.problems[feature] is None

    def is_blameless(self, error: Exception) -> bool:
        """Whether the error says nothing of a feature, since its fallback would meet it too."""
        return is_fatal(error) or is_out_of_memory(error, self._bytes_free)

    def turn_off(self, feature: str, error: Exception) -> None:
        if self.problems.get(feature) is None:
            self.problems[feature] = cause = f"{type(error).__name__}: {error}"
            warn(f"On {self._device_name}, {feature} failed ({cause}). {_WITHOUT[feature]}.", PerformanceWarning)


def check_same(actual: HostArray, expected: HostArray) -> None:
    """Self-checks compute with small whole numbers, so their results are exact."""
    if not np.array_equal(actual, expected):
        raise ArithmeticError("its self-check gave other numbers than plain CuPy")
