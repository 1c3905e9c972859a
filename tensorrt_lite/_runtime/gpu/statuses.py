"""What the error statuses of CUDA and its libraries mean for the device."""

from collections.abc import Callable

from tensorrt_lite.errors import DeviceLostError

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
