"""Puts generated C and CUDA under AddressSanitizer and UBSan, in a process that has `emulator.address_environment()`.

An overrun shows only if it leaves its heap block, so each temporary gets a block of its own, of its exact size.
"""

import ctypes
import dataclasses
import os

from tensorrt_lite._base.layout import Layout
from tensorrt_lite._compiler import memory
from tensorrt_lite._compiler.cpu.program import CpuProgram
from tensorrt_lite._compiler.cuda.program import CudaProgram
from tensorrt_lite._compiler.loops.ir import Access
from tensorrt_lite._compiler.passes import liveness
from tests.doubles import emulator
from tests.doubles.cupy_double.memory import MemoryPool


def _unshare_workspace():
    original = liveness.BufferAssignment.__init__

    def with_temporaries_as_outputs(self, lowered, steps, fixed, *args, **kwargs):
        used = dict.fromkeys(x for step in steps for x in liveness._buffers(step))
        more = [Access(x, Layout.dense((x.size,))) for x in used if x not in fixed]
        original(self, dataclasses.replace(lowered, outputs=[*lowered.outputs, *more]), steps, fixed, *args, **kwargs)
        self.wanted = len(lowered.outputs)

    def without_temporaries(call):
        return lambda self, inputs: (results := call(self, inputs)) and results[: self._plan.wanted]

    for runner in (CpuProgram, CudaProgram):
        runner.__call__ = without_temporaries(runner.__call__)
    liveness.BufferAssignment.__init__ = with_temporaries_as_outputs
    memory.MIN_RECYCLED_BYTES = 1 << 62


def _fence_device_memory():
    """While a kernel runs, it may not touch the padding around the double's allocations."""
    runtime, malloc, launch, sizes = ctypes.CDLL(None), MemoryPool.malloc, emulator.Kernel.launch, {}

    def noting_size(self, size):
        # A kernel that is still queued may use an earlier, larger allocation at the same place.
        self._gpu.drain(self._gpu.thread.device)
        pointer = malloc(self, size)
        if size:
            sizes[pointer.mem._chunk] = size
        return pointer

    def mark(name, start, end):
        runtime[f"__asan_{name}_memory_region"](ctypes.c_size_t(start), ctypes.c_size_t(end - start))

    def fenced(self, *args):
        live = [(chunk, size) for chunk, size in list(sizes.items()) if not chunk.is_released]
        blocks = [(start := chunk.bytes.base.ctypes.data, start + chunk.bytes.base.size) for chunk, _ in live]
        for (chunk, size), (start, end) in zip(live, blocks, strict=True):
            mark("poison", start, chunk.ptr)
            mark("poison", chunk.ptr + size, end)
        try:
            launch(self, *args)
        finally:
            for block in blocks:
                mark("unpoison", *block)

    MemoryPool.malloc, emulator.Kernel.launch = noting_size, fenced


def install(gpu):
    """For the rest of the process. The first finding ends it, with a report on stderr."""
    # The compilers need no sanitizer.
    del os.environ["LD_PRELOAD"]
    os.environ["CC"] = "gcc -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    gpu.sanitize = "address"
    _unshare_workspace()
    _fence_device_memory()
