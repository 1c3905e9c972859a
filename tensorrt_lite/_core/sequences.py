"""Nested sequences as operands. NumPy would take the tensors in one for plain numbers, so they are looked for first."""

import array
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import MAX_AXES
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite.errors import ShapeError

_NUMBERS = frozenset({int, float, bool, complex})
_FLAT = (str, bytes, bytearray, memoryview, range, array.array, Mapping)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__cuda_array_interface__")

# Makes one tensor of a sequence that holds some. That takes ops, so `_ops/creation.py` supplies it.
join: Callable[[Any, DType | None], Tensor]


def is_cupy_array(operand: Any) -> bool:
    return isinstance(operand, getattr(sys.modules.get("cupy"), "ndarray", ()))


@functools.lru_cache(256)
def _has_items(kind: Any) -> bool:
    if issubclass(kind, _FLAT) or any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS):
        return False
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def is_sequence(data: Any) -> bool:
    """Whether NumPy would go through the items of `data`, and any object could be among them."""
    kind: Any = type(data)
    return kind not in _NUMBERS and _has_items(kind)


def check_depth(depth: int) -> None:
    if depth >= MAX_AXES:
        raise ShapeError(
            f"Cannot make a tensor of a sequence that contains itself, or is nested more than {MAX_AXES} deep."
        )


def holds_tensors(data: Any, depth: int = 0) -> bool:
    """Whether `data` is a sequence with anything in it, at any depth, that must not pass through NumPy."""
    if not is_sequence(data):
        return False
    check_depth(depth)
    try:
        if not len(data) or _NUMBERS.issuperset(map(type, data)):
            return False
    except (TypeError, LookupError):
        return False  # It only looks like a sequence, as a sparse matrix or a dtype does.
    for item in data:
        if isinstance(item, Tensor | WeakFloat) or holds_tensors(item, depth + 1) or is_cupy_array(item):
            return True
    return False
