"""The ufuncs of `cupy`."""

from functools import partial

import numpy as np

from . import indexing, kernels

_NAMES = """
    add subtract multiply divide true_divide floor_divide remainder mod fmod power pow float_power
    negative positive absolute abs fabs sign signbit copysign heaviside nextafter reciprocal square sqrt cbrt
    conjugate conj maximum minimum fmax fmin rint floor ceil trunc isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not invert left_shift right_shift
    sin cos tan arcsin arccos arctan arctan2 asin acos atan atan2 hypot deg2rad rad2deg
    sinh cosh tanh arcsinh arccosh arctanh asinh acosh atanh
    exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 ldexp
"""
# The dtypes for which CuPy has an atomic operation.
_AT_DTYPES = {"add": "efdiIlLqQ", "maximum": "fdiIlLqQ", "minimum": "fdiIlLqQ", "subtract": "iI"}


def _power(base, exponent, **options):
    if np.dtype(options.get("dtype") or np.result_type(base, exponent)).kind != "i":
        result = np.power(base, exponent, **options)
        if result.dtype.kind != "f":
            return result
        # NumPy may take a root for an exponent of 0.5. CuPy calls C's `pow`, which has no sign at -inf and -0.
        return np.where((exponent == 0.5) & ((base == -np.inf) | (base == 0)), np.abs(base), result).astype(
            result.dtype
        )
    # NumPy refuses a negative integer exponent; CuPy truncates, which leaves only powers of 1 and -1.
    negative = exponent < 0
    # Only the parity of such an exponent matters. `abs` would leave the lowest integer negative.
    if type(exponent) is int:
        exponent = exponent % 2 if negative else exponent
    elif np.result_type(exponent).kind == "i":
        exponent = np.where(negative, exponent & 1, exponent)
    result = np.power(base, exponent, **options)
    return result * ~(np.bool_(negative) & (abs(base) != 1))


def _floor_divide(x, y, **options):
    return (
        np.floor(np.divide(x, y, **options)) if np.result_type(x, y).kind in "fV" else np.floor_divide(x, y, **options)
    )


def _remainder(x, y, **options):
    return (
        x - _floor_divide(x, y, **options) * y if np.result_type(x, y).kind in "fV" else np.remainder(x, y, **options)
    )


def _expm1(x, **options):
    return np.exp(x, **options) - 1 if np.result_type(x).kind == "c" else np.expm1(x, **options)


def _logical(function, *operands, **options):
    if np.result_type(*operands).kind == "c":
        raise TypeError(f"Wrong type of arguments for cupy_{function.__name__}")
    return function(*operands, **options)


class Ufunc:
    def __init__(self, gpu, name, function, nin):
        self._gpu, self.__name__, self._function, self.nin = gpu, name, function, nin

    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        if len(args) == self.nin + 1 and out is None:
            *args, out = args
        if len(args) != self.nin:
            raise TypeError(f"Wrong number of arguments for {self.__name__!r}")
        function = self._function if dtype is None else partial(self._function, dtype=dtype, casting=casting)
        return kernels.elementwise(self._gpu, function, *args, out=out, casting=casting)

    def _pick(self, method, choices):
        if self.__name__ not in choices:
            raise NotImplementedError(f"`cupy_{self.__name__}.{method}` is not supported yet")
        return choices[self.__name__]

    def at(self, a, indices, b=None):
        dtypes = self._pick("at", _AT_DTYPES)
        if kernels.unwrap(self._gpu, a).dtype.char not in dtypes:
            raise TypeError(f"cupy.{self.__name__}.at does not support {a.dtype}")
        indexing.write(a, indices, b, self._function)

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        return getattr(array, self._pick("reduce", {"add": "sum", "multiply": "prod"}))(axis, dtype, out, keepdims)

    def accumulate(self, array, axis=0, dtype=None, out=None):
        return getattr(array, self._pick("accumulate", {"add": "cumsum", "multiply": "cumprod"}))(axis, dtype, out)


def standard(gpu):
    made = {}
    own = {np.power: _power, np.floor_divide: _floor_divide, np.remainder: _remainder, np.expm1: _expm1}
    for name in _NAMES.split():
        model = function = getattr(np, name)
        if model in own:
            function = own[model]
        elif name.startswith("logical_"):
            function = partial(_logical, model)
        # An alias is the same object as its original.
        made[name] = made.setdefault(model.__name__, Ufunc(gpu, model.__name__, function, model.nin))
    return made
