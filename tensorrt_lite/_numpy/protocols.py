"""What NumPy's own functions and ufuncs do when they meet a tensor."""

import functools
import importlib
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._numpy.arguments import into, refuse
from tensorrt_lite.errors import UnsupportedError

_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
_DATA = (Tensor, float, int, complex, np.ndarray, np.generic, list, tuple, WeakFloat)


def _member(module_name: str, name: str) -> Any:
    module = importlib.import_module(f"tensorrt_lite.{module_name}")
    return getattr(module, name) if name in module.__all__ else None


def _unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} does not take tensors. Call it on .numpy(), which leaves the device and the tape, or make an op "
        "of it with define_op."
    )


def _from_scipy(ufunc: np.ufunc) -> Callable[..., Any] | None:
    name = ufunc.__name__
    # SciPy's public name may be a wrapper of the ufunc, which its private module holds.
    homes = [sys.modules.get(f"scipy.special{part}") for part in ("", "._ufuncs")]
    function = _member("special", name) if any(getattr(home, name, None) is ufunc for home in homes) else None

    def call(*operands: Any, out: tuple[Any, ...] = (None,), **options: Any) -> Tensor:
        refuse(name, **dict.fromkeys(options, True))
        return into(name, out[0], function(*operands))  # type: ignore[misc]

    return None if function is None else call


@functools.lru_cache(maxsize=1024)
def _ufunc_for(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    name = ufunc.__name__
    ours = _member("numpy", name) if getattr(np, name, None) is ufunc else _from_scipy(ufunc)
    if ours is None or not hasattr(ours, method):
        raise _unsupported(f"The ufunc {name}" if method == "__call__" else f"{name}.{method}")
    return getattr(ours, method)  # type: ignore[no-any-return]


def array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    for other in (*inputs, *options.get("out", ())):
        if not isinstance(other, _DATA) and hasattr(type(other), "__array_ufunc__") and not is_cupy_array(other):
            return NotImplemented
    return _ufunc_for(ufunc, method)(*inputs, **options)


@functools.cache
def _function_for(function: Callable[..., Any]) -> tuple[Callable[..., Any], bool]:
    """Ours, and whether it makes a tensor from nothing, in which case NumPy calls it on account of `like`."""
    module, name = function.__module__, function.__name__
    if module not in _MODULES or (ours := _member(module, name)) is None:
        raise _unsupported(f"{module}.{name}")
    return ours, not hasattr(function, "_implementation")


def array_function(x: Tensor, function: Any, types: Collection[type], args: Any, kwargs: Any, /) -> Any:
    known = (*_DATA, getattr(sys.modules.get("cupy"), "ndarray", Tensor))
    if not all(issubclass(kind, known) for kind in types):
        return NotImplemented
    ours, is_like = _function_for(function)
    if not is_like:
        return ours(*args, **kwargs)
    with Override(device=x.device):
        return ours(*args, **kwargs)
