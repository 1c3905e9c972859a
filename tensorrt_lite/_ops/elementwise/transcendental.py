"""Powers, logarithms, trigonometry and special functions."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.elementwise import kinks
from tensorrt_lite._ops.elementwise.arithmetic import square
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.families import Elementwise, Refusal, loop_of
from tensorrt_lite._ops.shortcut.ufuncs import Binary, Unary, binary, unary
from tensorrt_lite._runtime.backend import Array, special_functions
from tensorrt_lite.errors import ArgumentError

_POSITIVE = (0.5, 2)
_INSIDE_UNIT = (-0.8, 0.8)


def _complex_expm1(xp: ModuleType, x: Array) -> Array:
    """NumPy's makes NaN of the standard's special cases, and CuPy's loses its digits near zero."""
    a, b, result = x.real, x.imag, xp.empty(x.shape, x.dtype)
    if xp is np:
        np.expm1(x, out=result)
    else:
        result.real[...] = xp.expm1(a) * xp.cos(b) - 2 * xp.square(xp.sin(b / 2))
        result.imag[...] = xp.exp(a) * xp.sin(b)
    # The standard wants a real part of +0 at -0, too.
    result.real[...] = result.real + 0
    return xp.where(xp.isfinite(x) & xp.isfinite(result), result, xp.exp(x) - 1)


sqrt = unary("sqrt", "sqrt{f}({x})", lambda g, out: g / (2 * out), domain=_POSITIVE, is_exact=True)
cbrt = unary("cbrt", "cbrt{f}({x})", lambda g, out: g / (3 * (out * out)), domain=_POSITIVE)
exp = unary("exp", "rt_exp{f}({x})", lambda g, out: g * out)
expm1 = unary("expm1", "expm1{f}({x})", lambda g, x: g * exp(x), on_complex=_complex_expm1)
log = unary("log", "rt_log{f}({x})", lambda g, x: g / x, domain=_POSITIVE)
log1p = unary("log1p", "log1p{f}({x})", lambda g, x: g / (1 + x), domain=_POSITIVE)
log2 = unary("log2", "log2{f}({x})", lambda g, x: g / (x * math.log(2)), domain=_POSITIVE)
log10 = unary("log10", "log10{f}({x})", lambda g, x: g / (x * math.log(10)), domain=_POSITIVE)

sin = unary("sin", "sin{f}({x})", lambda g, x: g * cos(x))
cos: Unary = unary("cos", "cos{f}({x})", lambda g, x: -g * sin(x))
tan = unary("tan", "tan{f}({x})", lambda g, out: g * (1 + out * out), domain=_INSIDE_UNIT)
asin = unary("arcsin", "asin{f}({x})", lambda g, x: g / sqrt((1 - x) * (1 + x)), domain=_INSIDE_UNIT)
acos = unary("arccos", "acos{f}({x})", lambda g, x: -g / sqrt((1 - x) * (1 + x)), domain=_INSIDE_UNIT)
atan = unary("arctan", "atan{f}({x})", lambda g, x: g / (1 + x * x), domain=_INSIDE_UNIT)
sinh = unary("sinh", "sinh{f}({x})", lambda g, x: g * cosh(x))
cosh: Unary = unary("cosh", "cosh{f}({x})", lambda g, x: g * sinh(x))
tanh = unary("tanh", "rt_tanh{f}({x})", lambda g, out: g * (1 - out * out), domain=(-1, 1))
asinh = unary("arcsinh", "asinh{f}({x})", lambda g, out: g / cosh(out), domain=_INSIDE_UNIT)
acosh = unary("arccosh", "acosh{f}({x})", lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1)), domain=(1.5, 3))
atanh = unary("arctanh", "atanh{f}({x})", lambda g, x: g / ((1 - x) * (1 + x)), domain=_INSIDE_UNIT)


def _over(numerator: Tensor, length: Tensor) -> Tensor:
    """A quotient that is zero at the origin, where the length is."""
    return keep_where(length != 0, numerator / where(length != 0, length, 1))


def _over_squares(x: Tensor, y: Tensor) -> Tensor:
    """`x / (x * x + y * y)`, which is zero at the origin and at infinity."""
    length = hypot(x, y)
    return _over(_over(keep_where(length != math.inf, x), length), length)


hypot: Binary = binary(
    "hypot",
    "hypot{f}({x}, {y})",
    lambda g, x, out: kinks.gradient_along(g, _over(x, out), x, out),
    lambda g, y, out: kinks.gradient_along(g, _over(y, out), y, out),
    jvp=[lambda t, like, out: kinks.tangent_along(t, _over(like, out), like, out)] * 2,
    then=kinks.after_length,
)
atan2 = binary(
    "arctan2",
    "atan2{f}({x}, {y})",
    lambda g, x, y: g * _over_squares(y, x),
    lambda g, x, y: -g * _over_squares(x, y),
    domain=_POSITIVE,
)


def _negative_power(exponent: int) -> Exception:
    return ArgumentError(f"power: an integer cannot be raised to the negative power {exponent}. Use a float dtype.")


def _power_by_base(g: Tensor, x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    # 0 ** 0 is flat, while the formula would give 0 * inf.
    y = cast(y, out.dtype)
    return g * (y * x ** where((y == 0) & (x == 0), 0, y - 1))


def _power_by_exponent(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    x = cast(x, out.dtype)
    return g * (out * log(where((out == 0) | ((x == 0) & (out == 1)), 1, x)))


def _power_on_numpy(x: Array, y: Array) -> Array:
    """For an exponent of 0.5 that is broadcast, NumPy takes a root, which differs from C's `pow` at -inf and -0."""
    result = np.power(x, y)
    is_broadcast = type(y) is np.ndarray and (y.size == 1 or y.size < result.size or 0 in y.strides)
    if is_broadcast and result.dtype.kind == "f" and np.count_nonzero(is_root := y == 0.5):
        return np.where(is_root, np.where(x == -np.inf, np.inf, result + 0), result)
    return result


_pow = binary(
    "power",
    {"f": "pow{f}({x}, {y})", "iu": "rt_integer_power({x}, {y})"},
    _power_by_base,
    _power_by_exponent,
    then=kinks.after_power,
    on_numpy=_power_on_numpy,
    refuses=Refusal({"i": "{y} < 0"}, lambda y: y < 0, _negative_power),
    domain=_POSITIVE,
)


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Elementwise power, with the values and dtypes of NumPy's `**`."""
    # A float that a trace keeps variable must take the way that it would take eagerly.
    if (type(x2) is int or type(x2) is float or isinstance(x2, WeakFloat)) and isinstance(x1, Tensor | np.ndarray):
        is_inexact, is_variable = dtypes.is_differentiable(x1.dtype), isinstance(x2, WeakFloat)
        # Each comparison of such a float is a guard, and a real square needs none, being its power.
        if is_inexact and (not is_variable or x1.dtype.kind == "c") and x2 == 2:
            return square(x1)
        if is_inexact and x2 == 0.5:
            return sqrt(x1)
    return _pow(x1, x2)


erf = Elementwise(
    "erf",
    "rt_erf{f}({x})",
    lambda g, x: g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    compute=lambda xp, x: special_functions(xp).erf(x.astype(dtypes.accumulator(x.dtype), copy=False)),
    loop=loop_of(np.cbrt),
)
expit: Elementwise = Elementwise(
    "expit",
    "1 / (1 + rt_exp{f}(-{x}))",
    # `1 - out` would lose every digit for a large x.
    lambda g, x, out: g * (out * expit(-x)),
    compute=lambda xp, x: 1 / (1 + xp.exp(-x.astype(dtypes.accumulator(x.dtype), copy=False))),
    loop=loop_of(np.cbrt),
)
# A difference in which equal infinities cancel, so that each takes half of a gradient.
_LEAD = Elementwise(
    "lead",
    "{x} == {y} ? 0 : {x} - {y}",
    lambda g: g,
    lambda g: -g,
    inputs="x y",
    compute=lambda xp, x, y: xp.where(x == y, False, x - y),
    loop=loop_of(np.logaddexp),
)
logaddexp = binary(
    "logaddexp",
    "{x} == {y} ? {x} + ({T})0.6931471805599453 : rt_maximum({x}, {y}) + log1p{f}(rt_exp{f}(-fabs{f}({x} - {y})))",
    lambda g, x, y: g * expit(_LEAD(x, y)),
    lambda g, x, y: g * expit(_LEAD(y, x)),
)
