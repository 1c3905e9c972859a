"""The ufuncs: those that are ops, and those that are composed of a few."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.operands import check_rank
from tensorrt_lite._numpy.ufunc import in_loop, new_ufunc, ufunc
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.elementwise import arithmetic, logic, transcendental
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.linalg import products

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "cbrt", "ceil", "conj", "conjugate", "copysign", "cos", "cosh",
    "deg2rad", "degrees", "divide", "divmod", "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "greater", "greater_equal", "heaviside", "hypot", "invert", "isfinite",
    "isinf", "isnan", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "matvec", "maximum", "minimum", "mod", "modf",
    "multiply", "negative", "nextafter", "not_equal", "positive", "pow", "power", "rad2deg", "radians", "reciprocal",
    "remainder", "right_shift", "rint", "sign", "signbit", "sin", "sinh", "spacing", "sqrt", "square", "subtract",
    "tan", "tanh", "true_divide", "trunc", "vecdot", "vecmat",
]  # fmt: skip

_LN2 = math.log(2)


def _of(module: Any, names: str) -> list[ufunc]:
    return [new_ufunc(getattr(np, name), getattr(module, name)) for name in names.split()]


def _composed(model: np.ufunc, formula: Callable[..., Any]) -> ufunc:
    """`formula` gets tensors in the dtypes that `model` computes in."""
    return new_ufunc(model, lambda *operands: formula(*in_loop(model, operands)))


def _in_float32(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Halves are rounded once, at the end."""
    return lambda *xs: logic.cast(formula(*[logic.cast(x, dtypes.accumulator(x.dtype)) for x in xs]), xs[0].dtype)


def _ignoring_nan(extremum: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: extremum(where(x != x, y, x), where(y != y, x, y))


def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    return arithmetic.fmod(where(logic.isinf(x), arithmetic.sign(x), x), 1), arithmetic.trunc(x)


def _spacing(x: Tensor) -> Tensor:
    # NumPy steps away from zero, but upwards in float16.
    upwards = arithmetic.abs(x) + math.inf
    return arithmetic.nextafter(x, upwards if x.dtype == dtypes.float16 else where(x < 0, -upwards, upwards)) - x


def _matvec(x: Tensor, y: Tensor) -> Tensor:
    return fresh((check_rank("matvec", x, 2) @ check_rank("matvec", y, 1)[..., None])[..., 0])


def _vecmat(x: Tensor, y: Tensor) -> Tensor:
    return fresh((check_rank("vecmat", x, 1).conj()[..., None, :] @ check_rank("vecmat", y, 2))[..., 0, :])


add, subtract, multiply, divide, negative, positive = _of(arithmetic, "add subtract multiply divide negative positive")
floor_divide, remainder, fmod, floor, ceil, trunc = _of(arithmetic, "floor_divide remainder fmod floor ceil trunc")
square, reciprocal, sign, absolute, conjugate = _of(arithmetic, "square reciprocal sign abs conj")
maximum, minimum, signbit, copysign, nextafter = _of(arithmetic, "maximum minimum signbit copysign nextafter")
equal, not_equal, less, less_equal = _of(logic, "equal not_equal less less_equal")
greater, greater_equal, isnan, isinf, isfinite = _of(logic, "greater greater_equal isnan isinf isfinite")
logical_and, logical_or, logical_xor, logical_not = _of(logic, "logical_and logical_or logical_xor logical_not")
bitwise_and, bitwise_or, bitwise_xor, invert = _of(logic, "bitwise_and bitwise_or bitwise_xor bitwise_invert")
left_shift, right_shift = _of(logic, "bitwise_left_shift bitwise_right_shift")
power, sqrt, cbrt, exp, expm1, hypot, logaddexp = _of(transcendental, "pow sqrt cbrt exp expm1 hypot logaddexp")
log, log1p, log2, log10 = _of(transcendental, "log log1p log2 log10")
sin, cos, tan, arcsin, arccos, arctan, arctan2 = _of(transcendental, "sin cos tan asin acos atan atan2")
sinh, cosh, tanh, arcsinh, arccosh, arctanh = _of(transcendental, "sinh cosh tanh asinh acosh atanh")
matmul, vecdot = _of(products, "matmul vecdot")

deg2rad, radians = (_composed(f, _in_float32(lambda x: x * (math.pi / 180))) for f in (np.deg2rad, np.radians))
rad2deg, degrees = (_composed(f, _in_float32(lambda x: x * (180 / math.pi))) for f in (np.rad2deg, np.degrees))
divmod = new_ufunc(np.divmod, lambda x, y: (arithmetic.floor_divide(x, y), arithmetic.remainder(x, y)))
exp2 = _composed(np.exp2, lambda x: 2**x)
fabs = _composed(np.fabs, arithmetic.abs)
float_power = _composed(np.float_power, transcendental.pow)
fmax = _composed(np.fmax, _ignoring_nan(arithmetic.maximum))
fmin = _composed(np.fmin, _ignoring_nan(arithmetic.minimum))
heaviside = _composed(np.heaviside, lambda x, y: where(x == 0, y, (arithmetic.sign(x) + 1) / 2))
logaddexp2 = _composed(np.logaddexp2, _in_float32(lambda x, y: transcendental.logaddexp(x * _LN2, y * _LN2) / _LN2))
modf = _composed(np.modf, _modf)
rint = _composed(np.rint, arithmetic.round)
spacing = _composed(np.spacing, _spacing)
# NumPy has had these two since 2.2, and `vecdot` has the same loops.
matvec = new_ufunc(getattr(np, "matvec", np.vecdot), lambda *xs: _matvec(*in_loop(np.vecdot, xs)))
vecmat = new_ufunc(getattr(np, "vecmat", np.vecdot), lambda *xs: _vecmat(*in_loop(np.vecdot, xs)))

abs, conj, mod, pow, true_divide = absolute, conjugate, remainder, power, divide
asin, acos, atan, atan2, asinh, acosh, atanh = arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh
bitwise_invert, bitwise_not, bitwise_left_shift, bitwise_right_shift = invert, invert, left_shift, right_shift
