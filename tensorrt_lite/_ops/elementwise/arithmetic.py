"""Arithmetic, rounding, signs, extrema and the parts of complex numbers."""

import operator
from collections.abc import Callable
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.notes import SCALED, TERMS
from tensorrt_lite._core.op import BROADCASTS, LINEAR, Op, Rule, example
from tensorrt_lite._core.schema import one_of
from tensorrt_lite._core.tensor import Tensor, TensorLike, is_tensor
from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.elementwise import kinks
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.families import Elementwise, promote
from tensorrt_lite._ops.handles.views import Change, as_view
from tensorrt_lite._ops.shortcut.ufuncs import Binary, Unary, binary, unary
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError

_POSITIVE = (0.5, 2)


def _flat(g: Tensor) -> Tensor:
    """A step function's gradient. It is zero and not None, since the result does depend on the input."""
    return zeros_like(g)


add = binary("add", "{W}{x} + {y}", lambda g: g, lambda g: g, holomorphic=False, is_exact=True, keeps_notes=TERMS)
subtract = binary(
    "subtract", "{W}{x} - {y}", lambda g: g, lambda g: -g, holomorphic=False, is_exact=True, keeps_notes=TERMS
)
multiply = binary(
    "multiply",
    "{W}{x} * {y}",
    lambda g, y: g * y,
    lambda g, x: g * x,
    then=kinks.after_multiply,
    is_exact=True,
    keeps_notes=SCALED,
)
divide = binary(
    "divide",
    "{x} / {y}",
    lambda g, y: g / y,
    lambda g, y, out: -(g / y) * out,
    then=kinks.after_divide,
    domain=_POSITIVE,
    is_exact=True,
    keeps_notes=SCALED,
)
negative = unary(
    "negative", "-{W}{x}", lambda g: -g, then=kinks.after_negative, holomorphic=False, is_exact=True, keeps_notes=SCALED
)
positive = unary("positive", "{x}", lambda g: g, holomorphic=False)
square = unary("square", "{W}{x} * {x}", lambda g, x: g * (2 * x), then=kinks.after_power, is_exact=True)
reciprocal = unary("reciprocal", {"f": "1 / {x}"}, lambda g, out: -(g * out) * out, domain=_POSITIVE)


def _exact_remainder(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy works from the rounded `x / y`, by which 1.0 % 0.1 is 0."""
    if not dtypes.is_float(x.dtype):
        return xp.remainder(x, y)
    x, y = (part.astype(dtypes.accumulator(x.dtype), copy=False) for part in (x, y))
    rest = xp.fmod(x, y)
    return xp.where(rest == 0, xp.copysign(rest, y), xp.where((rest < 0) != (y < 0), rest + y, rest))


def _exact_fmod(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy takes integers through float64, which loses the low bits of large ones."""
    if dtypes.is_float(x.dtype):
        return xp.fmod(x, y)
    rest = xp.remainder(x, y)
    return xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _exact_quotient(xp: ModuleType, x: Array, y: Array) -> Array:
    if not dtypes.is_float(x.dtype):
        return xp.floor_divide(x, y)
    x, y = (part.astype(dtypes.accumulator(x.dtype), copy=False) for part in (x, y))
    rest = xp.fmod(x, y)
    near = (x - rest) / y - ((rest != 0) & ((rest < 0) != (y < 0)))
    whole = xp.floor(near)
    rounded = xp.where(near == 0, xp.copysign(near, x / y), whole + (near - whole > 0.5))
    return xp.where((y == 0) | xp.isinf(x) | xp.isinf(y), x / y, rounded)


def _floored_quotient(x: Array, y: Array) -> Array:
    """With an infinity the standard floors the true quotient, where NumPy gives Python's NaN or -1."""
    result = np.floor_divide(x, y)
    if not dtypes.is_float(result.dtype):
        return result
    x, y = np.asarray(x, result.dtype), np.asarray(y, result.dtype)
    infinite = np.isinf(x) | np.isinf(y)
    return np.where(infinite, x / y, result) if np.count_nonzero(infinite) else result


# C traps on a division by zero, and on the lowest integer divided by -1.
floor_divide = binary(
    "floor_divide",
    {
        "f": "rt_floor_divide{f}({x}, {y})",
        "i": "{y} == 0 ? 0 : {y} == -1 ? ({T})-{W}{x} : {x} / {y} - (({x} % {y} != 0) & (({x} < 0) != ({y} < 0)))",
        "u": "{y} == 0 ? 0 : {x} / {y}",
    },
    _flat,
    _flat,
    on_cupy=_exact_quotient,
    on_numpy=_floored_quotient,
    domain=_POSITIVE,
    is_stepped=True,
)
remainder = binary(
    "remainder",
    {
        "f": "rt_remainder{f}({x}, {y})",
        "i": "{y} == 0 || {y} == -1 ? 0 : {x} % {y} + (({x} % {y} != 0) & (({x} < 0) != ({y} < 0)) ? {y} : 0)",
        "u": "{y} == 0 ? 0 : {x} % {y}",
    },
    lambda g: g,
    lambda g, x, y: -g * (x // y),
    on_cupy=_exact_remainder,
    domain=_POSITIVE,
)
fmod = binary(
    "fmod",
    {"f": "fmod{f}({x}, {y})", "i": "{y} == 0 || {y} == -1 ? 0 : {x} % {y}", "u": "{y} == 0 ? 0 : {x} % {y}"},
    lambda g: g,
    lambda g, x, y, out: -g * round((x - out) / y),
    on_cupy=_exact_fmod,
    domain=_POSITIVE,
)

floor = unary("floor", {"f": "floor{f}({x})", "iub": "{x}"}, _flat, is_stepped=True)
ceil = unary("ceil", {"f": "ceil{f}({x})", "iub": "{x}"}, _flat, is_stepped=True)
trunc = unary("trunc", {"f": "trunc{f}({x})", "iub": "{x}"}, _flat, is_stepped=True)
_rint = unary("rint", "rint{f}({x})", _flat, is_stepped=True)


def round(x: TensorLike, /) -> Tensor:
    """The nearest whole number, and the even one on a tie."""
    x = as_tensor(x)
    return _rint(x) if dtypes.is_differentiable(x.dtype) else positive(x)


def _sign_gradient(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    if x.dtype.kind != "c":
        return _flat(g)
    # x / |x| moves only across its own direction.
    return keep_where(x != 0, (g - out * real(conj(out) * g)) / where(x != 0, abs(x), 1))


# Only bfloat16 keeps the sign of a zero.
_SIGN = "{x} > 0 ? 1 : {x} < 0 ? -1 : "
sign = unary(
    "sign",
    {"fiu": _SIGN + "{x} == 0 ? 0 : {x}", "V": _SIGN + "{x}"},
    _sign_gradient,
    holomorphic=False,
    is_stepped=True,
)
abs = unary(
    "absolute",
    {"f": "fabs{f}({x})", "i": "{x} < 0 ? ({T})-{W}{x} : {x}", "ub": "{x}"},
    lambda g, x: kinks.gradient_along(g, sign(x), x, x),
    jvp=[lambda t, x: kinks.tangent_along(conjugated(t), sign(x), x, x)],
    then=kinks.after_length,
    holomorphic=False,
)


signbit = unary("signbit", "copysign{f}(({T})1, {x}) < 0")
copysign = binary("copysign", "copysign{f}({x}, {y})", lambda g, x, out: g * (sign(x) * sign(out)), _flat)


def _next_by_bits(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy flushes subnormal float32 to zero, so the step is taken on integers."""
    bits = np.dtype(f"i{x.itemsize}")
    sign_bit, magnitude = np.iinfo(bits).min, np.iinfo(bits).max
    start, goal = x.view(bits), y.view(bits)
    here, there = (xp.where(part < 0, -(part & magnitude), part) for part in (start, goal))
    moved = xp.where((here < there) == (here > 0), start + 1, start - 1)
    result = xp.where(here == there, goal, xp.where(here == 0, (goal & sign_bit) | 1, moved))
    return xp.where(xp.isnan(x) | xp.isnan(y), magnitude, result).view(x.dtype)


def _next_on_numpy(x: Array, y: Array) -> Array:
    """Between two zeros, NumPy's float16 alone keeps the sign of `x`."""
    result = np.nextafter(x, y)
    return np.where(result == x, np.asarray(y, result.dtype), result) if result.dtype.char == "e" else result


nextafter = binary(
    "nextafter",
    {
        "f": "rt_nextafter{f}({x}, {y})",
        "e": "rt_from_f16(rt_next_f16(rt_to_f16({x}), rt_to_f16({y})))",
        "V": "rt_from_bf16(rt_next_bf16(rt_to_bf16({x}), rt_to_bf16({y})))",
    },
    lambda g: g,
    _flat,
    on_cupy=_next_by_bits,
    on_numpy=_next_on_numpy,
    is_stepped=True,
)


def _extremum(name: str, beats: str, loses: Callable[[Tensor, Tensor], Tensor]) -> Binary:
    def share(g: Tensor, is_lost: Tensor, is_tied: Tensor) -> Tensor:
        return keep_where(~is_lost, where(is_tied, g * 0.5, g))

    partials = lambda g, x, y: share(g, loses(x, y), x == y), lambda g, x, y: share(g, loses(y, x), x == y)
    return binary(name, f"({{x}} {beats} {{y}}) | ({{x}} != {{x}}) ? {{x}} : {{y}}", *partials, keeps_notes=SCALED)


maximum, minimum = _extremum("maximum", ">", operator.lt), _extremum("minimum", "<", operator.gt)


def _clip(xp: ModuleType, x: Array, low: Array, high: Array) -> Array:
    # NumPy's own takes one pass, but of two floats that are equal it may choose the other zero.
    if xp is np and x.dtype.kind in "iuf" and (x.dtype.kind != "f" or (low.size == high.size == 1 and low and high)):
        return x.clip(low, high)
    return xp.minimum(xp.maximum(x, low), high)


# Not made of maximum and minimum, because an element on a bound gets the whole gradient.
CLIP = Elementwise(
    "clip",
    "rt_minimum(rt_maximum({x}, {low}), {high})",
    lambda g, x, low, high: keep_where((x >= low) & (x <= high), g),
    lambda g, x, low, high: keep_where((x < low) & (low < high), g),
    lambda g, x, low, high: keep_where((x > high) | (high < low), g),
    inputs="x low high",
    compute=_clip,
    loop=lambda *kinds: (promote(*kinds),) * 4,
    keeps_notes=SCALED,
)


def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """`x` limited to the range from `min` to `max`. Either may be left out."""
    x = as_tensor(x)
    if x.dtype.kind not in "iu":
        return CLIP(x, -np.inf if min is None else min, np.inf if max is None else max)
    limits = np.iinfo(x.dtype)
    low = limits.min if min is None or (type(min) is int and min < limits.min) else min
    high = limits.max if max is None or (type(max) is int and max > limits.max) else max
    return CLIP(x, low, high)


conj: Unary = unary("conjugate", "{x}", lambda g: conj(g), holomorphic=False)


def conjugated(x: Tensor) -> Tensor:
    """`conj`, with no op for a real tensor."""
    return conj(x) if x.dtype.kind == "c" else x


def _taking(part: str, scalar: str, gradient: Rule, compute: Callable[..., Array]) -> Elementwise:
    return Elementwise(
        part,
        scalar,
        gradient,
        compute=compute,
        loop=lambda x: (promote(x), dtypes.real_part(promote(x))),
        write_back=lambda _, new, __: Change(_WITH_PART, [new], {"part": part}),
        holomorphic=False,
    )


_REAL = _taking("real", "{x}", lambda g: g, lambda xp, x: x.real)
_IMAG = _taking("imag", "0", lambda g: g * 1j, lambda xp, x: x.imag if x.dtype.kind == "c" else xp.zeros_like(x))


def _infer_with_part(x: Shaped, new: Shaped, *, part: str) -> Spec:
    if x.dtype.kind != "c" or new.dtype.kind == "c":
        raise DTypeError(f"update_part: expected a complex tensor and a real part, got {x.dtype} and {new.dtype}.")
    return Spec(broadcast("setitem", x.shape, new.shape), x.dtype)


def _with_part(xp: ModuleType, x: Array, new: Array, *, part: str) -> Array:
    result = xp.broadcast_to(x, np.broadcast_shapes(x.shape, new.shape)).copy()
    getattr(result, part)[...] = new
    return result


# A complex `x`, but for its "real" or "imag" part.
_WITH_PART: Op = Op(
    "update_part",
    inputs="x new",
    params={"part": one_of("real", "imag")},
    infer=_infer_with_part,
    kernel=_with_part,
    vjp=[
        lambda g, part: apply(_WITH_PART, g, np.zeros((), dtypes.real_part(g.dtype)), part=part),
        lambda g, part: (_REAL if part == "real" else _IMAG)(g),
    ],
    jvp=LINEAR,
    batch=BROADCASTS,
    examples=[example(np.array([1 + 2j, -3j]), np.array([0.5, 4]), part=part) for part in ("real", "imag")],
)


def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    """`real + 1j * imag`, but an infinity or a NaN in one part leaves the other alone."""
    joined = apply(_WITH_PART, cast(real, promote(real.dtype, imag.dtype, dtypes.complex64)), imag, part="imag")
    return order.elementwise(joined, real, imag)


def _part(x: TensorLike, op: Elementwise) -> Tensor:
    return as_view(x, op(x), op, {}, op.write_back if isinstance(x, Tensor) and x.dtype.kind == "c" else None)


def real(x: TensorLike, /) -> Tensor:
    """The real part, as a view."""
    if not isinstance(x, Tensor) or x.dtype.kind == "c":
        return _part(x, _REAL)
    return x if is_tensor(x) else x[...]


def imag(x: TensorLike, /) -> Tensor:
    """The imaginary part, as a view. That of a real tensor is read-only."""
    return _part(x, _IMAG)
