"""Each elementwise function: NumPy's form of it, what makes up its bound, and its partial derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

from tests.generated.bounds import SIGN, accumulator, is_float, limits, size, unknown_where, wide

# NumPy's vector functions, glibc's and ours are each within 4 ulps of the truth.
LIBRARY = 8


class Rule(NamedTuple):
    """`slopes` has an expression in `x`, `y` and `out` for each operand. `ulps` and `extra` are `pointwise`'s."""

    function: Callable
    arity: int
    slopes: list
    ulps: int
    extra: Callable | None


def _curved(out, x):
    """Between two probes, a sine rises no further than this."""
    return x.error**2


def _pole(out, x):
    return unknown_where(np.abs(np.cos(wide(x.value))) <= 2 * x.error)


def _exact_only(out, *operands):
    return unknown_where(sum(x.error for x in operands) > 0)


def _may_meet(out, x, y):
    """Twice the reach, since a Python number is rounded before it is compared."""
    reach = x.error + y.error
    return unknown_where((reach > 0) & ~(np.abs(wide(x.value) - wide(y.value)) > 2 * reach))


def _either_zero(out, *operands):
    return SIGN * ((out == 0) & (sum(1 * (size(x.value) <= x.error) for x in operands) > 1) & is_float(out.dtype))


def _sign_of_nan(out, *operands):
    return unknown_where(np.isnan(operands[-1].value))


def _whole_exponents(out, x, y):
    """A base that may be negative has a power only at some exponents."""
    return unknown_where((y.error > 0) & ~(wide(x.value).real > x.error))


def _cancelling(out, x, y):
    """The logarithm that is added to the larger operand is up to 1, however small the sum."""
    return np.where(np.isfinite(out), LIBRARY * float(limits(accumulator(out.dtype)).eps), 0)


def _flushed(out, x):
    """Once exp(-x) overflows, what is left is subnormal."""
    return np.where(size(out) < (least := float(limits(accumulator(out.dtype)).smallest_normal)), least, 0)


def _in_float32(f):
    return lambda x: f(x.astype(accumulator(x.dtype))).astype(x.dtype)


# These three follow the array API standard where NumPy does not: see docs/array-api.md.
def _floor_divide(x, y):
    result = np.floor_divide(x, y)
    if not is_float(result.dtype):
        return result
    x, y = np.asarray(x, result.dtype), np.asarray(y, result.dtype)
    return np.where(np.isinf(x) | np.isinf(y), x / y, result)


def _power(x, y):
    result = np.power(x, y)
    if not is_float(result.dtype):
        return result
    if type(y) is float and y == 0.5 and is_float(x.dtype):
        return np.sqrt(x)
    x, y = np.asarray(x, result.dtype), np.asarray(y, result.dtype)
    return np.where(y == 0.5, np.where(x == -np.inf, -x, np.abs(result)), result)


def _nextafter(x, y):
    result = np.nextafter(x, y)
    x, y = np.asarray(x, result.dtype), np.asarray(y, result.dtype)
    return np.where(x == y, y, result)


RULES = {}


def _declare(name, *slopes, function=None, arity=None, ulps=0, extra=None):
    function = function or getattr(np, name)
    RULES[name] = Rule(function, arity or getattr(function, "nin", len(slopes)), list(slopes), ulps, extra)


_declare("add", "1", "1")
_declare("subtract", "1", "-1")
_declare("multiply", "y", "x")
_declare("divide", "1 / y", "-x / y / y")
_declare("floor_divide", "0", "0", function=_floor_divide, extra=_exact_only)
_declare("remainder", "1", "-(x // y)", extra=_exact_only)
_declare("pow", "y * x ** (y - 1)", "out * log(x)", function=_power, ulps=LIBRARY, extra=_whole_exponents)
_declare("maximum", "(x > y) + (x == y) / 2", "(y > x) + (x == y) / 2", extra=_either_zero)
_declare("minimum", "(x < y) + (x == y) / 2", "(y < x) + (x == y) / 2", extra=_either_zero)
_declare("copysign", "sign(x) * sign(out)", "0", extra=_sign_of_nan)
_declare("nextafter", "1", "0", function=_nextafter)
_declare("hypot", "x / out", "y / out", ulps=LIBRARY)
_declare("atan2", "y / (x * x + y * y)", "-x / (x * x + y * y)", ulps=LIBRARY)
_declare("logaddexp", "1 / (1 + exp(y - x))", "1 / (1 + exp(x - y))", ulps=LIBRARY, extra=_cancelling)
_declare("negative", "-1")
_declare("positive", "1")
_declare("conj", "1")
_declare("real", "1")
_declare("imag", "0")
_declare("square", "2 * x")
_declare("reciprocal", "-out * out")
_declare("abs", "sign(x)")
_declare("sqrt", "0.5 / out")
_declare("relu", "x > 0", function=lambda x: np.where(x <= 0, np.zeros_like(x), x))
_declare("expit", "out / (1 + exp(x))", function=_in_float32(scipy.special.expit), ulps=LIBRARY, extra=_flushed)
_declare("erf", "exp(-x * x) * 1.1283791670955126", function=_in_float32(scipy.special.erf), ulps=LIBRARY)
_declare("sin", "cos(x)", ulps=LIBRARY, extra=_curved)
_declare("cos", "-sin(x)", ulps=LIBRARY, extra=_curved)
_declare("tan", "1 + out * out", ulps=LIBRARY, extra=_pole)
_declare("signbit", extra=_sign_of_nan)
_declare("equal", extra=_may_meet)
_declare("not_equal", extra=_may_meet)
_declare("round", "0", function=lambda x: np.rint(x) if is_float(x.dtype) else +x)
for _name, _slope in {
    "exp": "out",
    "expm1": "exp(x)",
    "log": "1 / x",
    "log1p": "1 / (1 + x)",
    "log2": "1.4426950408889634 / x",
    "log10": "0.4342944819032518 / x",
    "asin": "1 / sqrt((1 - x) * (1 + x))",
    "acos": "-1 / sqrt((1 - x) * (1 + x))",
    "atan": "1 / (1 + x * x)",
    "sinh": "cosh(x)",
    "cosh": "sinh(x)",
    "tanh": "1 - out * out",
    "asinh": "1 / cosh(out)",
    "acosh": "1 / sqrt((x - 1) * (x + 1))",
    "atanh": "1 / ((1 - x) * (1 + x))",
}.items():
    _declare(_name, _slope, ulps=LIBRARY)
for _name in ("floor", "ceil", "trunc", "sign"):
    _declare(_name, "0")
for _name in (
    *("less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite"),
    *(f"logical_{name}" for name in ("and", "or", "xor", "not")),
    *(f"bitwise_{name}" for name in ("and", "or", "xor", "invert", "left_shift", "right_shift")),
):
    _declare(_name)

# What complex operands are given to, with the ulps of the result's size that fused multiply-adds and libraries allow.
ON_COMPLEX = dict.fromkeys(["add", "subtract", "negative", "conj", "real", "imag", "equal", "isnan", "isfinite"], 0)
ON_COMPLEX |= dict.fromkeys(["multiply", "divide", "square", "abs", "exp"], LIBRARY)
OPERATORS = {
    "add": ("+", "add"),
    "subtract": ("-", "sub"),
    "multiply": ("*", "mul"),
    "divide": ("/", "truediv"),
    "floor_divide": ("//", "floordiv"),
    "remainder": ("%", "mod"),
    "pow": ("**", "pow"),
    "bitwise_and": ("&", "and"),
    "bitwise_or": ("|", "or"),
    "bitwise_xor": ("^", "xor"),
    "bitwise_left_shift": ("<<", "lshift"),
    "bitwise_right_shift": (">>", "rshift"),
    "less": ("<", "lt"),
    "less_equal": ("<=", "le"),
    "greater": (">", "gt"),
    "greater_equal": (">=", "ge"),
    "equal": ("==", "eq"),
    "not_equal": ("!=", "ne"),
}
