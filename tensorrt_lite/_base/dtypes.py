"""The dtypes that a tensor can have. They are NumPy's own."""

from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int8 = np.dtype(np.int8)
int16 = np.dtype(np.int16)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
uint64 = np.dtype(np.uint64)
float16 = np.dtype(np.float16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)
complex64 = np.dtype(np.complex64)
complex128 = np.dtype(np.complex128)

INTEGERS: tuple[DType, ...] = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
ALL: tuple[DType, ...] = (bool_, *INTEGERS, float16, float32, float64, complex64, complex128)
BY_NAME = {dtype.name: dtype for dtype in ALL}
_CANONICAL = {dtype: dtype for dtype in ALL}


def as_dtype(dtype: Any) -> DType:
    """Return the supported, native-order dtype that `dtype` spells."""
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        raise DTypeError(f"{dtype!r} is not a dtype. Use one of: {', '.join(BY_NAME)}.") from None
    found = _CANONICAL.get(parsed if parsed.isnative else parsed.newbyteorder("="))
    if found is None:
        raise DTypeError(f"A tensor cannot have dtype {parsed}. Use one of: {', '.join(BY_NAME)}.")
    return found


def is_differentiable(dtype: DType) -> bool:
    return dtype.kind in "fc"


def accumulator(dtype: DType) -> DType:
    """The dtype in which long computations on `dtype` are carried out."""
    return float32 if dtype == float16 else dtype


def real_part(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype
