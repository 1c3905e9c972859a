"""What a GPU's errors mean: that the device is lost, that it is short of memory, or that a fast path fails on it.

Only a real GPU can prove those paths, so each is tried once against plain CuPy before it is trusted.
"""

from collections.abc import Callable
from typing import final

import numpy as np

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite.errors import DeviceLostError, PerformanceWarning

CUBLAS, KERNELS, GRAPHS = "direct cuBLAS", "fused kernels", "graph replay"
ATTENTION_KERNELS = "attention's kernels"
_WITHOUT = {
    ATTENTION_KERNELS: "Attention runs on CuPy in blocks of queries",
    CUBLAS: "Matrix products go through CuPy, outside replayed graphs and with no TF32",
    KERNELS: "Traced functions run op by op on CuPy",
    GRAPHS: "Traced functions launch their kernels one by one",
}
# After one of these CUDA statuses, every later call in the process fails too.
_FATAL = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})
# By the name of CuPy's error, since importing its class would load its library.
_NO_MEMORY = {
    ("CUDARuntimeError", 2),
    ("CUDADriverError", 2),
    ("CUBLASError", 3),
    ("CUSOLVERError", 2),
    ("CuFFTError", 2),
}
# "Not initialized", "execution failed" and "internal error", which a library also says if it has no room to start.
_VAGUE = {*(("CUBLASError", n) for n in (1, 13, 14)), *(("CUSOLVERError", n) for n in (1, 6, 7))}
_VAGUE |= {("CuFFTError", n) for n in (5, 6, 7)}
# No library needs this much for its handle and its code.
_ROOM_TO_START = 1 << 29


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, DeviceLostError) or getattr(error, "status", None) in _FATAL


def is_out_of_memory(error: BaseException, bytes_free: Callable[[], int]) -> bool:
    status = type(error).__name__, getattr(error, "status", getattr(error, "result", None))
    if not isinstance(error, RuntimeError) or not isinstance(status[1], int):
        return isinstance(error, MemoryError)
    return status in _NO_MEMORY or (status in _VAGUE and bytes_free() < _ROOM_TO_START)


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
