"""How NumPy's functions hand a call with a tensor to ours, and how ours hand back one that is no work for a tensor.

The arrays of pandas skip gaps and align labels, and masked ones keep a mask. A tensor could do neither, so a call that
has such an argument and no tensor is NumPy's own.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from tensorrt_lite._base.tracebacks import call_checked, result_checks, trim, trims
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.sequences import holds_tensors, is_cupy_array
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._numpy.arguments import into, refuse
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite.errors import UnsupportedError

_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
_PLAIN = frozenset({np.ndarray, list, tuple, float, int, bool, complex, str, type(None)})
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
