"""CuPy's names and signatures on tensors. `import tensorrt_lite.cupy as cp` ports a script.

Every name of `tensorrt_lite.numpy` is here too. As in CuPy, the functions that make an array of a host array copy it.
"""

# ruff: noqa: F403
import importlib as _importlib
import typing as _typing

from tensorrt_lite import numpy as _drop_in
from tensorrt_lite._base import tracebacks as _tracebacks
from tensorrt_lite.cupy import _transfers
from tensorrt_lite.cupy._transfers import *

if _typing.TYPE_CHECKING:
    from tensorrt_lite.numpy import *  # type: ignore[assignment]
else:
    __all__ = sorted({*_drop_in.__all__, *_transfers.__all__})
    _tracebacks.expose(globals())

    def __getattr__(name: str) -> object:
        if name in ("fft", "linalg", "random", "testing"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in __all__:
            return globals().setdefault(name, getattr(_drop_in, name))
        if name == "cuda":
            way_out = "Use tensorrt_lite.device to choose a GPU, and tensorrt_lite.synchronize to wait for it."
        else:
            way_out = "If NumPy has it, use that on asnumpy(x), which leaves the device and the tape."
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}. {way_out}", name=name)
