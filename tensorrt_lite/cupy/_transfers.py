"""CuPy's functions between the host and a device."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite import numpy as drop_in
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import refuse
from tensorrt_lite._numpy.operands import operand
from tensorrt_lite._ops.handles.views import memory_of
from tensorrt_lite.errors import ArgumentError

__all__ = ["array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "asnumpy", "get_array_module"]


def array(
    obj: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    *,
    blocking: bool = False,
) -> Tensor:
    """A tensor of `obj`'s numbers. Host data is copied before this returns, whatever `copy` and `blocking` say."""
    return drop_in.array(obj, dtype, copy=bool(copy) or _is_on_the_host(obj) or None, order=order, ndmin=ndmin)


def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None, blocking: bool = False
) -> Tensor:
    """A copy of host data, a view of a CuPy array, or a tensor itself."""
    if copy is False and _is_on_the_host(a):
        raise ArgumentError("asarray(copy=False): host data is always copied. tensorrt_lite.numpy gives views.")
    return drop_in.asarray(a, dtype, order, copy=_is_on_the_host(a) or copy)


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: Any = None) -> Tensor:
    """`asarray` in C's order, with at least one axis."""
    return array(a, dtype, None, "C", ndmin=1)


def asfortranarray(a: Any, dtype: Any = None) -> Tensor:
    """`asarray` in Fortran's order, with at least one axis."""
    return array(a, dtype, None, "F", ndmin=1)


def _is_on_the_host(thing: Any) -> bool:
    return isinstance(memory_of(thing), np.ndarray) if isinstance(thing, Tensor) else not is_cupy_array(thing)


def asnumpy(a: Any, stream: Any = None, order: Any = "C", out: Any = None, *, blocking: bool = True) -> Any:
    """CuPy's name for a NumPy copy. Like `.numpy()`, it leaves the tape on purpose. It always waits."""
    refuse("asnumpy", stream=stream is not None)
    numbers = np.asarray(a.numpy() if isinstance(a := operand(a), Tensor) else a, order=order)
    if out is None:
        return numbers
    np.copyto(out, numbers, "no")
    return out


def get_array_module(*args: Any) -> ModuleType:
    """This module if an argument is a tensor, or else CuPy if one is its array, or else NumPy."""
    if any(isinstance(x, Tensor) for x in args):
        return sys.modules["tensorrt_lite.cupy"]
    return sys.modules["cupy"] if any(map(is_cupy_array, args)) else np
