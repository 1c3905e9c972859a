"""Runs unmodified CUDA C++ on the CPU, one fiber per CUDA thread, with host memory as device memory.

    (kernel,) = emulator.build([source])
    kernel.launch((blocks,), (256,), [emulator.pointer(table)], order="reverse")

Run each kernel in both orders: a race that one schedule hides, the other shows.

`build(sources, sanitize="undefined")` works in any process. `launch` then raises `KernelError` for a
misaligned access, an index outside a declared array, signed overflow or too wide a shift.

`build(sources, sanitize="address")` also checks each access against the heap block around it. It needs a
process that was started with `address_environment()`, which the first error ends with a report on stderr:

    done = subprocess.run([sys.executable, script], env=emulator.address_environment(), capture_output=True)

Not modelled: races between blocks, memory ordering, atomics, dynamic shared memory, partial shuffle masks,
fused multiply-add, the rounding of CUDA's math library, and its saturating casts from float to integer.
"""

from .kernel import Kernel, KernelError, LaunchError, build, pointer
from .toolchain import BuildError, address_environment

__all__ = ["BuildError", "Kernel", "KernelError", "LaunchError", "address_environment", "build", "pointer"]
