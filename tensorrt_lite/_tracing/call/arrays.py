"""Arrays as the arguments of a traced call."""

import functools
import sys
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Layout, Strides
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value

_HOW = "Storing in an array the numbers"


@functools.lru_cache(64)
def _is_supported(dtype: Any) -> bool:
    return dtype.name in dtypes.NAMES


def is_plain_array(thing: Any) -> bool:
    """Whether a tensor can stand for it. A subclass may give the operators other meanings."""
    return (type(thing) in (np.ndarray, np.memmap) or is_cupy_array(thing)) and _is_supported(thing.dtype)


def is_foreign_array(thing: Any) -> bool:
    """Such as PyTorch's tensors. Those of pandas have labels, which are no part of their numbers."""
    kind = type(thing)
    return (
        hasattr(kind, "__dlpack__")
        and hasattr(kind, "__array__")
        and not issubclass(kind, np.ndarray | np.generic | Tensor)
        and not is_cupy_array(thing)
    )


def library_of(array: Any) -> ModuleType:
    return sys.modules["cupy"] if is_cupy_array(array) else np


def owner_of(array: Any) -> Any:
    """The last array on the way to its memory, which may lead through a buffer or a stand-in of NumPy's."""
    beneath = array
    while (beneath := beneath.obj if type(beneath) is memoryview else getattr(beneath, "base", None)) is not None:
        array = beneath if isinstance(beneath, np.ndarray) or is_cupy_array(beneath) else array
    return array


def steps_of(array: Any) -> Strides:
    """Its strides in elements, with any gaps, since those decide whether a reshape is a view."""
    if array.flags.c_contiguous:
        return None
    unit = 1 if any(stride % array.itemsize for stride in array.strides) else array.itemsize
    return Layout.of(array.shape, tuple(stride // unit for stride in array.strides)).strides


def check_writable_array(array: Any) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("assignment destination is read-only")


def _bits(array: Any) -> Any:
    return array.view(f"u{array.itemsize}")


def _differs(old: Any, new: Any) -> Any:
    if new.dtype.kind == "c":
        return _differs(old.real, new.real) | _differs(old.imag, new.imag)
    return _bits(old) != _bits(new)


def _on_the_gpu_of(array: Any, tensor: Tensor) -> Any:
    return tensor.to_device(f"gpu:{array.device.id}").__cupy_get_ndarray__()


def write_back(array: Any, old: Value | None, new: Tensor) -> None:
    """Store the elements that differ from `old`. Another thread may be writing to the others."""
    if is_cupy_array(array):
        with array.device:
            numbers = _on_the_gpu_of(array, new).reshape(array.shape)
            if old is not None:
                numbers = library_of(array).where(_differs(_on_the_gpu_of(array, wrap(old)), numbers), numbers, array)
            array[...] = numbers
        return
    array, numbers = np.asarray(array), new._on_host(_HOW, is_deliberate=False).reshape(array.shape)
    check_writable_array(array)
    np.copyto(array, numbers, where=True if old is None else _differs(wrap(old).numpy(copy=False), numbers))
