"""Elementwise functions that NumPy does not make ufuncs of, and comparisons of whole arrays."""

import functools
import math
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_integer, broadcast
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import as_mask, into, laid_out, refuse
from tensorrt_lite._numpy.operands import beside, in_common, inexact, is_array, operand, tensor, tensors
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops.creation import fresh, full, zeros_like
from tensorrt_lite._ops.elementwise import arithmetic, logic, transcendental
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.views import as_array
from tensorrt_lite._ops.inspection import finfo, is_weak
from tensorrt_lite._ops.statistics import sets
from tensorrt_lite.errors import ArgumentError, ShapeError

__all__ = [
    "allclose", "angle", "around", "array_equal", "array_equiv", "clip", "fix", "i0", "imag", "isclose", "iscomplex",
    "isneginf", "isposinf", "isreal", "nan_to_num", "piecewise", "real", "real_if_close", "round", "select", "sinc",
    "where",
]  # fmt: skip


def real(val: Any) -> Tensor:
    return arithmetic.real(viewed(val))


def imag(val: Any) -> Tensor:
    return arithmetic.imag(viewed(val))


def angle(z: Any, deg: bool = False) -> Tensor:
    x = tensor(z)
    radians = transcendental.atan2(x.imag if x.dtype.kind == "c" else 0, x.real)
    return radians * (180 / math.pi) if deg else radians


def round(a: Any, decimals: int = 0, out: Any = None) -> Tensor:
    x, decimals = tensor(a), as_integer("round", "decimals", decimals)
    if decimals == 0 or (decimals > 0 and not dtypes.is_differentiable(x.dtype)):
        return into("round", out, arithmetic.round(x))
    if x.dtype.kind == "c":
        return into("round", out, arithmetic.from_parts(round(x.real, decimals), round(x.imag, decimals)))
    scale = 10.0 ** abs(decimals)
    result = arithmetic.round(x * scale) / scale if decimals > 0 else arithmetic.round(x / scale) * scale
    return into("round", out, logic.cast(result, x.dtype))


around = round


def fix(x: Any, out: Any = None) -> Tensor:
    return into("fix", out, arithmetic.trunc(tensor(x)))


@shortened
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None, **kwargs: Any
) -> Tensor:
    refuse("clip", **dict.fromkeys(kwargs.keys() - {"dtype", "casting"}, True))
    if (min is not None or max is not None) and (a_min is not None or a_max is not None):
        raise ArgumentError("clip: give the bounds as `a_min` and `a_max`, or as `min` and `max`, but not both ways.")
    low, high = operand(a_min if min is None else min), operand(a_max if max is None else max)
    result = arithmetic.clip(tensors(a, *[x for x in (low, high) if isinstance(x, Tensor)])[0], low, high)
    result = result if kwargs.get("dtype") is None else logic.cast(result, dtypes.as_dtype(kwargs["dtype"]))
    return into("clip", out, result, kwargs.get("casting", "same_kind"))


def sinc(x: Any) -> Tensor:
    from tensorrt_lite import special

    return special.sinc(inexact(tensor(x)))


def i0(x: Any) -> Tensor:
    from tensorrt_lite import special

    return special.i0(inexact(tensor(x)))


def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    result = tensor(x)
    if result.dtype.kind == "c":
        parts = [nan_to_num(part, True, nan, posinf, neginf) for part in (result.real, result.imag)]
        result = arithmetic.from_parts(*parts)
    elif dtypes.is_float(result.dtype):
        source, top = result, finfo(result).max
        highest, lowest = top if posinf is None else posinf, -top if neginf is None else neginf
        for is_hit, new in [(source != source, nan), (source == math.inf, highest), (source == -math.inf, lowest)]:
            result = logic.where(is_hit, beside(source, new, source.dtype), result)
    return into("nan_to_num", x, result) if not copy and is_array(x) else fresh(result)


def isposinf(x: Any, out: Any = None) -> Tensor:
    return into("isposinf", out, tensor(x) == math.inf)


def isneginf(x: Any, out: Any = None) -> Tensor:
    return into("isneginf", out, tensor(x) == -math.inf)


def isreal(x: Any) -> Tensor:
    return imag(x) == 0


def iscomplex(x: Any) -> Tensor:
    return imag(x) != 0


def real_if_close(a: Any, tol: float = 100) -> Tensor:
    x = viewed(a)
    if x.dtype.kind != "c":
        return x
    return x.real if (abs(x.imag) < (tol * finfo(x).eps if tol > 1 else tol)).all() else x


@shortened
def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return sets.nonzero(tensor(condition))
    if x is None or y is None:
        raise ArgumentError("where: expected both `x` and `y`, or neither.")
    return as_array(logic.where(operand(condition), operand(x), operand(y)))


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError(f"select: expected a choice for each condition, got {len(choicelist)} for {len(condlist)}.")
    result = operand(default)
    for condition, choice in reversed(list(zip(tensors(*condlist), choicelist, strict=True))):
        result = logic.where(as_mask("select", condition), operand(choice), result)
    return as_array(laid_out("select", result, "C"))


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    source = tensor(x)
    is_one = np.isscalar(condlist) or (source.ndim > 0 and tensor(condlist[0]).ndim == 0)
    masks = [beside(source, mask, dtypes.bool_) for mask in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(logic.logical_or, masks))
    if len(funclist) != len(masks):
        raise ArgumentError(f"piecewise: {len(masks)} conditions need as many functions, or one more.")
    result = zeros_like(source)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (chosen := source[mask]).size:
            result[mask] = piece(chosen, *args, **kw)
    return result


def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Tensor:
    x, y = in_common(a, b, at_least=float)
    rtol, atol = (bound if is_weak(bound) else beside(x, bound) for bound in (rtol, atol))
    is_close: Tensor = (logic.isfinite(y) & (abs(x - y) <= atol + rtol * abs(y))) | (x == y)
    return is_close | ((x != x) & (y != y)) if equal_nan else is_close


def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Tensor:
    return isclose(a, b, rtol, atol, equal_nan).all()


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tensor:
    x, y = tensors(a1, a2)
    if x.shape != y.shape:
        return fresh(full((), False, device=x.device))
    return ((x == y) | ((x != x) & (y != y)) if equal_nan else x == y).all()


def array_equiv(a1: Any, a2: Any) -> Tensor:
    x, y = tensors(a1, a2)
    try:
        broadcast("array_equiv", x.shape, y.shape)
    except ShapeError:
        return fresh(full((), False, device=x.device))
    return (x == y).all()
