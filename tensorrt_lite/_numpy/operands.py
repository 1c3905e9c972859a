"""How the arguments of NumPy's functions become tensors, on one device and in the dtypes that NumPy gives them."""

from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.sequences import holds_tensors
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import asarray, home_of, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.families import Kind, promote
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.inspection import kind_of
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite.errors import ShapeError


def tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else asarray(x)


def operand(x: Any) -> Any:
    """What an op takes without going through the host. Plain data stays as it is, so a number stays weak."""
    return asarray(x) if holds_tensors(x) or is_cupy_array(x) else x


def tensors(*xs: Any) -> list[Tensor]:
    """Tensors, with plain data put on the device of the others."""
    operands = [operand(x) for x in xs]
    home = home_of(*operands)
    return [x if isinstance(x, Tensor) else asarray(x, device=home) for x in operands]


def all_viewed(*xs: Any) -> list[Tensor]:
    """`tensors`, for a function that gives views."""
    with Override(device=home_of(*xs)):
        return list(map(viewed, xs))


def beside(x: Tensor, other: Any, dtype: DType | None = None) -> Tensor:
    """`other` as a tensor, which is put on the device of `x` if it is plain data."""
    other = operand(other)
    if isinstance(other, Tensor) and other.device is not None:
        return other if dtype is None else cast(other, dtype)
    return asarray(other, dtype=dtype, device=home_of(x))


def in_common(*xs: Any, at_least: Kind = dtypes.bool_, near: Tensor | None = None) -> list[Tensor]:
    """Tensors of one dtype, to which Python numbers yield."""
    operands = [operand(x) for x in xs]
    dtype, home = promote(at_least, *map(kind_of, operands)), home_of(near, *operands)
    return [cast(x, dtype) if isinstance(x, Tensor) else asarray(x, dtype=dtype, device=home) for x in operands]


def inexact(x: Tensor) -> Tensor:
    return cast(x, dtypes.inexact(x.dtype))


def positions(count: int, x: Tensor) -> Tensor:
    """0, 1, ... on the device of `x`."""
    return iota((count,), home_of(x))


def on_host(name: str, x: Any) -> HostArray:
    """The numbers of an argument that decides a shape. For a tensor this waits."""
    x = operand(x)
    return x._on_host(name, is_deliberate=False) if isinstance(x, Tensor) else np.asarray(x)


def check_rank(name: str, x: Tensor, lowest: int, highest: int = 64) -> Tensor:
    if not lowest <= x.ndim <= highest:
        expected = lowest if lowest == highest else f"{lowest} or more" if highest == 64 else f"{lowest} to {highest}"
        raise ShapeError(f"{name}: expected {expected} axes, got {describe(x)}.")
    return x


def is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) or is_cupy_array(x)
