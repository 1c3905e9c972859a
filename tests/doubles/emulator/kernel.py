"""Building kernels, and launching them with the checks of a launch."""

import ctypes
import functools
import math
import struct
import threading
from pathlib import Path

from . import batching, toolchain

_NATIVE = Path(__file__).parent / "native"
_BATCH = 48  # The shared memory of a whole batch is refilled for each block.
# Those who build many kernels and run each once lower this.
OPTIMISATION = "-O1"
# No C library, as under NVRTC. That also leaves nothing but `__shared__` in .bss.
_FLAGS = (
    "-ffp-contract=off -fno-math-errno -fno-strict-aliasing -fno-gnu-unique -fvisibility=hidden "
    "-fno-asynchronous-unwind-tables -nostdinc -nostdlib -w"
)
_CHECKS = "alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent,return"
_UNDEFINED = f"-fsanitize={_CHECKS} -fno-sanitize-recover={_CHECKS}"
_SANITIZERS = {
    None: "",
    "undefined": _UNDEFINED,
    # The scheduler switches stacks and overwrites .bss behind the sanitizer's back.
    "address": f"{_UNDEFINED} -g1 -fsanitize=address --param=asan-stack=0 --param=asan-globals=0",
}
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_lock = threading.Lock()  # The scheduler's state and `__shared__` are global.


class LaunchError(ValueError):
    """The grid, the block or the arguments do not fit the kernel."""


class KernelError(RuntimeError):
    """The kernel did something that would hang, fault or be undefined on a GPU."""


class _Entry(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("shared", ctypes.c_void_p * 2),
        ("count", ctypes.c_int),
        ("widths", ctypes.POINTER(ctypes.c_int)),
    )


@functools.cache
def _native_digest():
    return toolchain.digest(*(file.read_text() for file in sorted(_NATIVE.iterdir())), Path(__file__).read_text())


def _scheduler_path():
    # Kernels find it by this name among the loaded libraries, wherever the cache has moved.
    name = f"-Wl,-soname,scheduler_{_native_digest()}.so"
    flags = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", f"-I{_NATIVE}", name, "-Wl,--no-as-needed", "-lm")
    return toolchain.library('#include "scheduler.cpp"\n#include "undefined.cpp"\n', flags)


@functools.cache
def _scheduler():
    launch = ctypes.CDLL(_scheduler_path()).emu_launch
    launch.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_bool, ctypes.c_bool
    launch.restype = ctypes.c_char_p
    return launch


def _dimensions(what, sizes, limits):
    if not isinstance(sizes, tuple) or not 1 <= len(sizes) <= 3:
        raise LaunchError(f"The {what} must be a tuple of one to three sizes, not {sizes!r}.")
    if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=False)):
        raise LaunchError(f"The {what} {sizes} is empty or exceeds {limits}.")
    return (*sizes, 1, 1)[:3]


class Kernel:
    def __init__(self, source, key, sanitize):
        self.source = source
        self.name, self.max_threads = batching.declaration(source)
        self._launch = _scheduler()
        self._entry = _Entry.in_dll(ctypes.CDLL(toolchain.path_of(key)), f"emu_{key}")
        self._traps_signals = sanitize != "address"  # That sanitizer's own report says more.
        self.widths = self._entry.widths[: self._entry.count]

    def check(self, grid, block, args):
        """Raise `LaunchError` if `launch` would, and run nothing."""
        sizes = _dimensions("grid", grid, _MAX_GRID) + _dimensions("block", block, _MAX_BLOCK)
        if math.prod(block) > min(self.max_threads, 1024):
            raise LaunchError(f"The block {block} exceeds the kernel's {self.max_threads} threads.")
        if (widths := [len(arg) for arg in args]) != self.widths:
            raise LaunchError(f"{self.name} takes arguments of {self.widths} bytes, not {widths}.")
        return sizes

    def launch(self, grid, block, args, order="forward"):
        """Run to the end. `args` holds each argument's bytes; `order` is that of blocks, warps and lanes."""
        if order not in ("forward", "reverse"):
            raise ValueError(f"order must be 'forward' or 'reverse', not {order!r}")
        sizes = struct.pack("6I", *self.check(grid, block, args))
        values = (ctypes.c_char_p * len(args))(*args)
        with _lock:
            error = self._launch(ctypes.addressof(self._entry), sizes, values, order == "reverse", self._traps_signals)
        if error:
            raise KernelError(f"{self.name}: {error.decode()}")


def build(sources, sanitize=None):
    """A `Kernel` for each source. Those that no process has built before are compiled in batches."""
    if sanitize not in _SANITIZERS:
        raise ValueError(f"sanitize must be None, 'undefined' or 'address', not {sanitize!r}")
    if sanitize == "address" and not toolchain.has_address_sanitizer():
        raise RuntimeError("sanitize='address' needs a process started with emulator.address_environment().")
    keys = {source: toolchain.digest(_native_digest(), OPTIMISATION, sanitize, source) for source in sources}
    missing = [(key, source) for source, key in keys.items() if not toolchain.path_of(key).exists()]
    for start in range(0, len(missing), _BATCH):
        batch = dict(missing[start : start + _BATCH])
        flags = [OPTIMISATION, *_FLAGS.split(), *_SANITIZERS[sanitize].split(), f"-I{_NATIVE}", _scheduler_path()]
        toolchain.compile_library(batching.join(batch), flags, batch)
    return [Kernel(source, keys[source], sanitize) for source in sources]


def pointer(array):
    """The argument that points at a NumPy array. The caller keeps the array alive."""
    return struct.pack("P", array.ctypes.data)
