"""Arrays that NumPy leaves to themselves: those of pandas skip gaps and align labels, and masked ones keep a mask.

A tensor could do neither, so a call that has such an argument and no tensor is NumPy's own.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorrt_lite._base.tracebacks import call_checked, result_checks, trim, trims
from tensorrt_lite._core.sequences import holds_tensors, is_cupy_array
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.creation import asarray

_PLAIN = frozenset({np.ndarray, list, tuple, float, int, bool, complex, str, type(None)})


def _is_ours(x: Any) -> bool:
    return isinstance(x, Tensor) or is_cupy_array(x)


def _is_foreign(x: Any, method: str) -> bool:
    if _is_ours(x) or isinstance(x, type | np.generic | WeakFloat):
        return False
    hook = getattr(type(x), "__array_ufunc__", None)
    if isinstance(x, np.ndarray):
        masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", np.matrix)
        return isinstance(x, np.matrix | masked) or hook is not np.ndarray.__array_ufunc__
    # The methods of PyTorch's tensors and their like have NumPy's names, but other signatures.
    return hook is not None or (hasattr(x, method) and not hasattr(x, "__dlpack__"))


def is_left_to_numpy(name: str, arguments: Iterable[Any]) -> bool:
    method = {"amax": "max", "amin": "min", "around": "round"}.get(name, name)
    if not any(type(x) not in _PLAIN and _is_foreign(x, method) for x in arguments):
        return False
    return not any(_is_ours(x) or holds_tensors(x) for x in arguments)


def as_result(made: Any) -> Any:
    """NumPy's plain arrays and scalars become tensors, and the other library's objects stay as they are."""
    if type(made) in (tuple, list):
        return type(made)(map(as_result, made))
    if not (type(made) is np.ndarray or isinstance(made, np.generic)) or made.dtype.kind not in "biufc":
        return made
    return asarray(made) if type(made) is np.ndarray else asarray(made)[()]


def deferring(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """An entry point for `ours`, which is NumPy's function `name`."""
    if (shorten := getattr(ours, "_shorten", None)) is not None:
        # The shortcut comes first, and takes none of those libraries' objects.
        return shorten(deferring(name, ours.__wrapped__))  # type: ignore[no-any-return, attr-defined]

    @functools.wraps(ours)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            if (args and type(args[0]) is Tensor) or not is_left_to_numpy(name, (*args, *kwargs.values())):
                return call_checked(ours, *args, **kwargs) if result_checks else ours(*args, **kwargs)
            return as_result(getattr(np, name)(*args, **kwargs))
        except Exception as error:
            trim(error)
            raise

    return trims(entry)


def defer_in(namespace: dict[str, Any], modules: str) -> None:
    """For the functions that the drop-in has from these modules of ours."""
    for module in modules.split():
        for name in sys.modules[f"{__package__}.{module}"].__all__:
            if callable(namespace[name]) and hasattr(np, name):
                namespace[name] = deferring(name, namespace[name])
