"""The ufuncs of `cupyx.scipy.special`."""

from functools import partial

import numpy as np

from .ufuncs import Ufunc

_NAMES = {
    1: "erf erfc erfcx erfinv erfcinv expit ndtr log_ndtr ndtri gamma gammaln digamma i0 i0e i1 i1e j0 j1",
    2: "beta betaln gammainc gammaincc gammaincinv zeta",
    3: "betainc",
}
_COMPLEX = ("gamma", "digamma")
# These have no loop from half to double, so a half fits the one for floats.
_FROM_FLOAT = ("erfinv", "erfcinv", "ndtri", "gammainc", "gammaincc", "gammaincinv", "zeta", "betainc")


def _special(name, *operands, dtype=None, casting=None):
    import scipy.special  # Slow to import, and most tests never get here.

    given = np.dtype(dtype or np.result_type(*operands))
    if given.kind == "c" and name not in _COMPLEX:
        raise TypeError(f"Wrong type of arguments for cupyx_scipy_special_{name}")
    # CuPy takes the first loop that fits among half -> double, float -> float and double -> double.
    single = np.can_cast(given, np.float32) and (name in _FROM_FLOAT or not np.can_cast(given, np.float16))
    operands = [np.asarray(x, given if given.kind == "c" else np.float32 if single else np.float64) for x in operands]
    if name in ("i0e", "i1e"):
        # CuPy scales the plain function, after that has overflowed.
        return np.exp(-abs(*operands)) * getattr(scipy.special, name[:2])(*operands)
    return getattr(scipy.special, name)(*operands)


def bind(gpu):
    return {
        name: Ufunc(gpu, name, partial(_special, name), count)
        for count, names in _NAMES.items()
        for name in names.split()
    }
