"""The ufuncs of `cupyx.scipy.special`."""

from functools import partial

import numpy as np

from .ufuncs import Ufunc


def _special(name, x, dtype=None, casting=None):
    import scipy.special  # Slow to import, and most tests never get here.

    x = np.asarray(x, dtype)
    if x.dtype.kind == "c":
        raise TypeError(f"Wrong type of arguments for cupyx_scipy_special_{name}")
    # CuPy takes the first loop that fits among half -> double, float -> float and double -> double.
    single = np.can_cast(x.dtype, np.float32) and not np.can_cast(x.dtype, np.float16)
    return getattr(scipy.special, name)(x.astype(np.float32 if single else np.float64))


def bind(gpu):
    return {name: Ufunc(gpu, name, partial(_special, name), 1) for name in ("erf", "erfc", "expit")}
