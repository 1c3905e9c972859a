"""`cupy.cuda.Module` and its functions, which the emulator runs when their turn in the stream comes."""

import numpy as np

from tests.doubles import emulator

from . import nvrtc
from .dtypes import SCALARS
from .errors import CUDADriverError
from .memory import MemoryPointer


class Module:
    def __init__(self):
        self._kernel = self._device = None

    def load(self, cubin):
        gpu = self._gpu
        if not isinstance(cubin, bytes):
            raise TypeError(f"Argument 'cubin' has incorrect type (expected bytes, got {type(cubin).__name__})")
        gpu.check(gpu.thread.device, CUDADriverError)
        arch, source = nvrtc.unpack(cubin)
        capability = int(gpu.compute_capability)
        if gpu.broken == "module" or not capability // 10 * 10 <= arch <= capability:
            raise CUDADriverError(209)
        (self._kernel,), self._device = emulator.build([source], gpu.sanitize), gpu.thread.device

    def get_function(self, name):
        if self._kernel is None:
            raise CUDADriverError(400)
        if name not in (self._kernel.name, self._kernel.name.encode()):
            raise CUDADriverError(500)
        return Function(self._gpu, self._kernel, self._device)


def _by_value(gpu, arg):
    if isinstance(arg, gpu.ndarray):
        arg = arg.data
    if arg is None or isinstance(arg, MemoryPointer):
        arg = np.uint64(arg.ptr if arg else 0)
    if not isinstance(arg, (*SCALARS, np.ndarray)) or np.size(arg) != 1:
        raise TypeError(f"Unsupported type {type(arg)}")
    return np.asarray(arg).tobytes()


class Function:
    def __init__(self, gpu, kernel, device):
        self._gpu, self._kernel, self._device = gpu, kernel, device

    def __call__(self, grid, block, args, *, stream=None):
        gpu, kernel, device = self._gpu, self._kernel, self._device
        if not (isinstance(grid, tuple) and isinstance(block, tuple)):
            raise TypeError("Arguments 'grid' and 'block' must be tuples")
        gpu.check(gpu.thread.device, CUDADriverError)
        queue = gpu.current_queue() if stream is None else stream._queue
        if not device == queue.device == gpu.thread.device:
            raise CUDADriverError(400)._because(f"the module was loaded on device {device}")
        grid, block = (tuple(max(1, size) for size in sizes) for sizes in (grid, block))
        values, order = [_by_value(gpu, arg) for arg in args], gpu.order
        kernel.check(grid, block, values)  # Stricter than CuPy, which would let the kernel misread them.

        def work():
            if gpu.broken != "module-wrong" and device not in gpu.faults:
                try:
                    kernel.launch(grid, block, values, order)
                except emulator.KernelError as error:
                    gpu.inject_fault(device, reason=str(error))

        with gpu:
            # Whatever has the width and the value of an address is taken for one.
            found = [gpu.heap.find(int.from_bytes(value, "little")) for value in values if len(value) == 8]
            gpu.enqueue(queue, work, [chunk for chunk in found if chunk], is_opaque=True)
            gpu.kernel_launches[device] += 1


def raw_kernel(gpu):
    class RawKernel:
        def __init__(self, code, name):
            self.code, self.name = code, name

        def __call__(self, grid, block, args):
            # As in CuPy, the first call compiles.
            (kernel,) = emulator.build([self.code], gpu.sanitize)
            if kernel.name != self.name:
                raise CUDADriverError(500)
            Function(gpu, kernel, gpu.thread.device)(grid, block, args)

    return RawKernel
