"""CuPy behind the backend interface: all of a GPU's work goes to one stream of its own."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._runtime.backend import Array, Backend, HostArray, quietly
from tensorrt_lite.errors import DeviceLostError

# After one of these CUDA statuses, every later call in the process fails too.
_FATAL_STATUSES = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})


@final
class CuPyBackend(Backend):
    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.xp = cupy
        self._index = index
        self._process = os.getpid()
        self._lost: str | None = None
        name = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.description = f"{name}, CuPy {cupy.__version__}"
        with cupy.cuda.Device(index):
            # A blocking stream would wait for, and hold up, the user's own work on the null stream.
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def self_test(self) -> None:
        """Raise unless a kernel and a product work: CuPy loads NVRTC and cuBLAS only at first use."""
        matrix = self.upload(np.eye(2, dtype=np.float32))
        result = self.download(self.run(lambda: self.xp.matmul(matrix + matrix, matrix)))
        if result.tolist() != [[2, 0], [0, 2]]:
            raise RuntimeError(f"a test computation gave {result.tolist()}")

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise DeviceLostError(
                f"gpu:{self._index} cannot be used in a forked child, because CUDA does not survive a fork. "
                "Use the CPU here, or start processes with multiprocessing's 'spawn' method."
            )
        if self._lost is not None:
            raise DeviceLostError(f"gpu:{self._index} was lost to a fault ({self._lost}). Restart the process.")

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        self.check_usable()
        try:
            with self.xp.cuda.Device(self._index):
                return quietly().run(function, *args)
        except RuntimeError as error:
            if getattr(error, "status", None) in _FATAL_STATUSES:
                self._lost = str(error)
                self.check_usable()
            raise

    def _on_stream(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._stream:
            return function(*args)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # CuPy's current device and stream are per thread, and small ops run on their caller's.
        return self._guarded(self._on_stream, function, *args)

    def upload(self, host: HostArray) -> Array:
        return self.run(self.xp.asarray, host)

    def download(self, array: Array) -> HostArray:
        host: HostArray = self.run(array.get)
        return host

    def synchronize(self) -> None:
        self._guarded(self._stream.synchronize)

    def is_idle(self) -> bool:
        return bool(self._guarded(lambda: self._stream.done))

    def adopt(self, array: Array, *, copy: bool) -> Array:
        """Take in a user's array, after the work on their current stream."""
        return self._guarded(self._hand_over, array, copy, True)

    def release(self, array: Array, *, copy: bool) -> Array:
        """Hand out an array that is safe to use on the user's current stream."""
        return self._guarded(self._hand_over, array, copy, False)

    def _hand_over(self, array: Array, copy: bool, inward: bool) -> Array:
        users = self.xp.cuda.get_current_stream()
        producer, consumer = (users, self._stream) if inward else (self._stream, users)
        consumer.wait_event(producer.record())
        if not copy:
            return array.view()
        with consumer:
            result = array.copy()
        # The pool reuses a freed block on its own stream at once, so that stream must wait for the copy.
        producer.wait_event(consumer.record())
        return result
