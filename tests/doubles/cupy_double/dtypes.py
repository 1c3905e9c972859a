"""The element types that CuPy has."""

import numpy as np

try:
    from ml_dtypes import bfloat16
except ImportError:
    bfloat16 = None

SCALARS = (bool, int, float, complex, np.bool_, np.number, *filter(None, [bfloat16]))


def is_bfloat16(dtype):
    return dtype.type is bfloat16


def check_dtype(dtype):
    if dtype.char not in "?bhilqBHILQefdFD" and not is_bfloat16(dtype):
        raise ValueError(f"Unsupported dtype {dtype}")
