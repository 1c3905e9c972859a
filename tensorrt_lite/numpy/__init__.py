"""NumPy's names and signatures on tensors. `import tensorrt_lite.numpy as np` ports a script."""

# ruff: noqa: F403
import importlib as _importlib
import typing as _typing

import numpy as _numpy

from tensorrt_lite._base import tracebacks as _tracebacks
from tensorrt_lite._core.tensor import Tensor as _Tensor
from tensorrt_lite._numpy import protocols as _protocols
from tensorrt_lite._numpy.calculus import *
from tensorrt_lite._numpy.constants import *
from tensorrt_lite._numpy.creation import *
from tensorrt_lite._numpy.elementwise import *
from tensorrt_lite._numpy.histograms import *
from tensorrt_lite._numpy.host import *
from tensorrt_lite._numpy.indexing import *
from tensorrt_lite._numpy.joining import *
from tensorrt_lite._numpy.polynomials import *
from tensorrt_lite._numpy.products import *
from tensorrt_lite._numpy.reductions import *
from tensorrt_lite._numpy.shaping import *
from tensorrt_lite._numpy.sorting import *
from tensorrt_lite._numpy.statistics import *
from tensorrt_lite._numpy.ufuncs import *

ndarray: _typing.TypeAlias = _Tensor
# The release whose behaviour a script would be choosing by.
__version__ = _numpy.__version__

# These are imported at first use.
_SUBMODULES = {name: f"{__name__}.{name}" for name in ("fft", "lib", "linalg", "random", "testing")}
_SUBMODULES["typing"] = "numpy.typing"

if _typing.TYPE_CHECKING:
    from numpy import typing as typing

    from tensorrt_lite.numpy import fft as fft
    from tensorrt_lite.numpy import lib as lib
    from tensorrt_lite.numpy import linalg as linalg
    from tensorrt_lite.numpy import random as random
    from tensorrt_lite.numpy import testing as testing
else:
    __all__ = sorted({*[name for name in globals() if not name.startswith("_")], *_SUBMODULES})
    _protocols.defer_in(
        globals(), "calculus elementwise indexing joining products reductions shaping sorting statistics"
    )
    _tracebacks.expose(globals())

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            globals()[name] = module = _importlib.import_module(_SUBMODULES[name])
            return module
        if name in _numpy.__all__:
            way_out = f"Use numpy.{name} itself, on x.numpy(), which leaves the device and the tape."
        elif name in ("asnumpy", "cuda", "get_array_module"):
            way_out = "It is CuPy's. Port CuPy code with `import tensorrt_lite.cupy as cp`."
        else:
            way_out = "Neither has NumPy."
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}. {way_out}", name=name)
