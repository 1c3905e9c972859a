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
NAMES = (*(dtype.name for dtype in ALL), "bfloat16")
# NumPy files bfloat16 under "V", the kind of opaque bytes. No other dtype of a tensor has that kind.
FLOAT_KINDS = "fV"
INEXACT_KINDS = "fVc"
_CANONICAL = {dtype: dtype for dtype in ALL}


def load_bfloat16() -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def as_dtype(dtype: Any) -> DType:
    """Return the supported, native-order dtype that `dtype` spells."""
    try:
        parsed = load_bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    except TypeError:
        raise DTypeError(f"{dtype!r} is not a dtype. Use one of: {', '.join(NAMES)}.") from None
    found = _CANONICAL.get(parsed if parsed.isnative else parsed.newbyteorder("="))
    if found is None and parsed.name == "bfloat16":
        found = _CANONICAL[parsed] = load_bfloat16()
    if found is None:
        raise DTypeError(f"A tensor cannot have dtype {parsed}. Use one of: {', '.join(NAMES)}.")
    return found


def kind(dtype: DType) -> str:
    """NumPy's letter for the kind of a dtype, with "f" for every real float."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_float(dtype: DType) -> bool:
    return dtype.kind in FLOAT_KINDS


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind in FLOAT_KINDS


def is_differentiable(dtype: DType) -> bool:
    return dtype.kind in INEXACT_KINDS


def inexact(dtype: DType) -> DType:
    """The dtype of a mean or a root. Bools and integers count as float64, as they do in NumPy."""
    return dtype if dtype.kind in INEXACT_KINDS else float64


def accumulator(dtype: DType) -> DType:
    """The dtype in which long computations on `dtype` are carried out."""
    return float32 if is_half(dtype) else dtype


def significant_bits(dtype: DType) -> int:
    return 8 if dtype.kind == "V" else int(np.finfo(dtype).nmant) + 1


def real_part(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype
