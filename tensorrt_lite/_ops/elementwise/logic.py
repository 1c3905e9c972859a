"""Comparisons, bits, selection and casts."""

from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core import order
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import COPY, apply_values, as_tensor, copy_value
from tensorrt_lite._core.notes import SCALED
from tensorrt_lite._core.op import example
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops.families import CAST_DTYPE, Elementwise, promote
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array
from tensorrt_lite._ops.shortcut.ufuncs import binary, unary
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import DTypeError

equal = binary("equal", "{x} == {y}", is_exact=True)
not_equal = binary("not_equal", "{x} != {y}", is_exact=True)
less = binary("less", "{x} < {y}", is_exact=True)
less_equal = binary("less_equal", "{x} <= {y}", is_exact=True)
greater = binary("greater", "{x} > {y}", is_exact=True)
greater_equal = binary("greater_equal", "{x} >= {y}", is_exact=True)

logical_and = binary("logical_and", "({x} != 0) & ({y} != 0)")
logical_or = binary("logical_or", "({x} != 0) | ({y} != 0)")
logical_xor = binary("logical_xor", "({x} != 0) ^ ({y} != 0)")
logical_not = unary("logical_not", "{x} == 0")

isnan = unary("isnan", "{x} != {x}")
isinf = unary("isinf", {"f": "fabs{f}({x}) == RT_INFINITY", "iub": "0"})
isfinite = unary("isfinite", {"f": "fabs{f}({x}) < RT_INFINITY", "iub": "1"})

bitwise_and = binary("bitwise_and", "{x} & {y}")
bitwise_or = binary("bitwise_or", "{x} | {y}")
bitwise_xor = binary("bitwise_xor", "{x} ^ {y}")
bitwise_invert = unary("invert", {"iu": "~{x}", "b": "!{x}"})
_SHIFT_FITS = "(u64){y} < 8 * sizeof({T})"


def _shift_left(xp: ModuleType, x: Array, y: Array) -> Array:
    # CuPy leaves a shift by the whole width or more undefined.
    return xp.where((y < 0) | (y >= 8 * x.dtype.itemsize), False, xp.left_shift(x, y))


def _shift_right(xp: ModuleType, x: Array, y: Array) -> Array:
    return xp.where((y < 0) | (y >= 8 * x.dtype.itemsize), -(x < 0).astype(x.dtype), xp.right_shift(x, y))


bitwise_left_shift = binary("left_shift", _SHIFT_FITS + " ? ({T})((u64){x} << {y}) : 0", on_cupy=_shift_left)
bitwise_right_shift = binary("right_shift", _SHIFT_FITS + " ? {x} >> {y} : {x} < 0 ? -1 : 0", on_cupy=_shift_right)

_MASK = np.array([[True, False, True], [False, False, True]])


def _keep_where(xp: ModuleType, keep: Array, x: Array) -> Array:
    if xp is not np or not dtypes.is_float(x.dtype):
        return xp.where(keep, x, False)
    # `np.where` branches on each element, which is ten times slower on an irregular mask.
    return np.asarray(x.view(f"i{x.itemsize}") * keep).view(x.dtype)


# `where(keep, x, 0)`, which most gradients of piecewise functions are.
keep_where: Elementwise = Elementwise(
    "keep_where",
    "{keep} ? {x} : 0",
    None,
    lambda g, keep: keep_where(keep, g),
    inputs="keep x",
    compute=_keep_where,
    loop=lambda keep, x: (dtypes.bool_, promote(x), promote(x)),
    holomorphic=False,
    examples=[example(_MASK, (3,))],
    is_exact=True,
)

_WHERE = Elementwise(
    "where",
    "{condition} ? {x} : {y}",
    None,
    lambda g, condition: keep_where(condition, g),
    lambda g, condition: keep_where(logical_not(condition), g),
    inputs="condition x y",
    compute=lambda xp, condition, x, y: xp.where(condition, x, y),
    loop=lambda condition, x, y: (dtypes.bool_, *[promote(x, y)] * 3),
    holomorphic=False,
    examples=[example(_MASK, (3,), (2, 1))],
    is_exact=True,
)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    return _WHERE(condition, x1, x2)


CAST = Elementwise(
    "astype",
    "{x}",
    lambda g: g,
    compute=lambda xp, x, dtype: x.astype(dtype),
    loop=lambda x, dtype: (promote(x), dtype),
    params={"dtype": CAST_DTYPE},
    lower=lambda to, x, dtype: to.cast(x),
    holomorphic=False,
    domain=(0, 100),
    examples=[example((2, 3), dtype=dtype) for dtype in (dtypes.float64, dtypes.int16, dtypes.bool_)],
    is_exact=True,
    keeps_notes=SCALED,
)


def cast(x: Tensor, dtype: dtypes.DType, device: Device | None = None) -> Tensor:
    """`x` itself if it has this dtype already."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise DTypeError(f"Casting {x.dtype} to {dtype} would drop the imaginary part. Use real() or abs().")
    return CAST(x, dtype=dtype, device=device)


def astype(x: TensorLike, dtype: Any, /, *, copy: bool = True, device: str | Device | None = None) -> Tensor:
    """`x` in another dtype. With `copy=False`, `x` itself if nothing has to change."""
    source, target = as_tensor(x), resolve_device(device)
    if target is not None and target is not source.device:
        source = wrap(copy_value(source._value, target))
    result = cast(source, dtypes.as_dtype(dtype), target)
    # A trace's stand-in for an array has no device, and is no copy.
    if (copy and result is x) or (result.device is None and not (result is x and hasattr(x, "_is_array"))):
        result = wrap(apply_values(COPY, (result,), [result._value], {}, target)[0])
    result = result if result is x else order.like(result, x)
    return result if isinstance(x, Tensor) and acts_as_scalar(x) else as_array(result)
