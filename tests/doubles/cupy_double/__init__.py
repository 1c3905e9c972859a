"""A strict stand-in for CuPy that runs on NumPy, for testing GPU code paths without a GPU.

It refuses what CuPy refuses and defers work per stream, so that a missing wait or an early free
gives wrong numbers. `cupy.double` (a `machine.Machine`) holds the counters and failure switches.

Not modelled: time, splitting of pool blocks, peer access, races between the branches of a graph, the
unloading of modules and streams, and whatever `tests.doubles.emulator` leaves out of the kernels that it runs.
"""

import sys
from types import ModuleType

import numpy as np

from . import cuda, errors, fft, function, linalg, memory, nccl, nvrtc, pathfinder, routines, runtime, special, ufuncs
from .array import Array
from .machine import Machine

_SHARED_WITH_NUMPY = (
    "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 "
    "dtype finfo iinfo inf nan newaxis pi"
)


def modules(devices=2, *, device_count_error=None, broken=None):
    """The fake modules of one new machine, by import name."""
    gpu = Machine(devices, device_count_error, broken)
    gpu.ndarray = type("ndarray", (Array,), {"_gpu": gpu, "__module__": "cupy", "__slots__": ()})
    allocation = memory.bind(gpu)
    contents = {
        "cupy": {
            "__version__": "14.2.0",
            "double": gpu,
            "ndarray": gpu.ndarray,
            "RawKernel": function.raw_kernel(gpu),
            **{name: getattr(np, name) for name in _SHARED_WITH_NUMPY.split()},
            **ufuncs.standard(gpu),
            **routines.bind(gpu),
        },
        "cupy.cuda": {**cuda.bind(gpu), **allocation},
        "cupy.cuda.compiler": {"CompileException": errors.CompileException},
        "cupy.cuda.driver": {"CUDADriverError": errors.CUDADriverError},
        "cupy.cuda.memory": {"OutOfMemoryError": errors.OutOfMemoryError},
        "cupy.cuda.nccl": nccl.bind(gpu),
        "cupy.cuda.runtime": runtime.bind(gpu),
        "cupy_backends": {},
        "cupy_backends.cuda": {},
        "cupy_backends.cuda.libs": {},
        "cupy_backends.cuda.libs.nvrtc": nvrtc.bind(gpu),
        "cuda": {},
        "cuda.pathfinder": pathfinder.bind(gpu),
        "cupyx": {},
        "cupyx.scipy": {},
        "cupyx.scipy.special": special.bind(gpu),
    }
    for name, members in [*linalg.modules(gpu).items(), *fft.modules(gpu).items()]:
        contents.setdefault(name, {}).update(members)
    made = {}
    for name, members in contents.items():
        made[name] = ModuleType(name)
        vars(made[name]).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, made[name])
    del made["cupy.cuda.driver"]  # In CuPy it is an attribute, and cannot be imported by this name.
    del made["cupy.cuda"].nccl  # And this has to be imported, which loads its library.
    gpu.cupy, gpu.cupyx = made["cupy"], made["cupyx"]
    return made


def build(devices=2, *, device_count_error=None, broken=None):
    """An independent fake `cupy`; its `cupyx` is `cupy.double.cupyx`."""
    return modules(devices, device_count_error=device_count_error, broken=broken)["cupy"]


def install(devices=2, *, device_count_error=None, broken=None):
    """Make imports of `cupy` and its companions give a new fake, and return the fake `cupy`."""
    sys.modules.update(modules(devices, device_count_error=device_count_error, broken=broken))
    return sys.modules["cupy"]
