"""Norms of vectors and matrices, over given axes, which they keep. At zero the gradient is zero."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.elementwise.arithmetic import abs, conj, real
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.families import reduced_shape
from tensorrt_lite._ops.gradient_control import constant, with_derivatives_of
from tensorrt_lite._ops.inspection import in_dtype
from tensorrt_lite._ops.linalg.helpers import to_factorise
from tensorrt_lite._ops.linalg.spectral import svdvals
from tensorrt_lite._ops.shape.shaping import RESHAPE, moveaxis
from tensorrt_lite._ops.statistics.reductions import length, max, min, sum
from tensorrt_lite.errors import ArgumentError

Norm = Callable[[str, Tensor, tuple[int, ...], Any], Tensor]


def _extreme(x: Tensor, axes: tuple[int, ...], order: float) -> Tensor:
    """The largest for a positive order, which is 0 if there is none, and else the smallest."""
    if order < 0:
        return min(x, axes, keepdims=True)
    return (max if all(x.shape[axis] for axis in axes) else sum)(x, axes, keepdims=True)


def _powers(x: Tensor, order: float) -> Tensor:
    if order > 0 and order % 2 == 0:
        # This is smooth at zero, as a power of `abs` is not.
        squares = real(x * conj(x)) if x.dtype.kind == "c" else x * x
        return squares if order == 2 else squares ** (order / 2)
    if order >= 1:
        return abs(x) ** order
    return where(x != 0, where(x != 0, abs(x), 1) ** order, 0 if order > 0 else math.inf)


def of_vectors(name: str, x: Tensor, axes: tuple[int, ...], given: Any) -> Tensor:
    is_number = isinstance(given, numbers.Real | WeakFloat)
    if not is_number or math.isnan(order := float(given)):
        raise ArgumentError(f"{name}: the order of a vector norm is a number or an infinity, got {given!r}.")
    if math.isinf(order):
        return _extreme(abs(x), axes, order)
    if order in (0, 1):
        return sum(abs(x) if order else where(x != 0, 1, abs(x)), axes, keepdims=True)

    def plain(x: Tensor) -> Tensor:
        total = sum(_powers(x, order), axes, keepdims=True)
        if order < 0:
            return total ** (1 / order)
        return keep_where(total != 0, where(total != 0, total, 1) ** (1 / order))

    def scaled() -> Tensor:
        """The powers may overflow or underflow, as NumPy's do, but the slopes do not depend on the scale."""
        unit = _extreme(abs(constant(x)), axes, order)
        unit = where((unit > 0) & (unit < math.inf), unit, 1)
        return plain(x / unit) * unit

    return with_derivatives_of(scaled, plain, x) if x.size else plain(x)


def of_matrices(name: str, x: Tensor, axes: tuple[int, ...], order: Any) -> Tensor:
    if order in (1, -1, math.inf, -math.inf):
        summed, compared = axes if order in (1, -1) else axes[::-1]
        return _extreme(sum(abs(x), summed, keepdims=True), (compared,), order)
    if order not in (2, -2, "nuc"):
        raise ArgumentError(
            f"{name}: the order of a matrix norm is 'fro', 'nuc', 1, 2, inf or the negative of a number among "
            f"these, got {order!r}."
        )
    values = svdvals(to_factorise(name, moveaxis(x, axes, (-2, -1))))
    result = sum(values, -1) if order == "nuc" else _extreme(values, (-1,), order)
    return apply(RESHAPE, result, shape=reduced_shape(x.shape, axes, keepdims=True))


def norm(name: str, of: Norm, x: Tensor, axes: tuple[int, ...], order: Any, keepdims: bool) -> Tensor:
    dtype = dtypes.inexact(x.dtype)
    x = in_dtype(x, dtypes.accumulator(dtype))
    if (isinstance(order, numbers.Real) and order == 2) if of is of_vectors else order in ("fro", "f"):
        return length(x, axes, keepdims, dtypes.real_part(dtype))
    result = cast(of(name, x, axes, order), dtypes.real_part(dtype))
    return apply(RESHAPE, result, shape=reduced_shape(x.shape, axes, keepdims))
