"""Sums, products, extrema and statistics over axes."""

import builtins
import math
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Axes, Shape, Shaped, Spec, as_axes, as_axis, replace_axis
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import apply, apply_values, as_tensor
from tensorrt_lite._core.op import ALONG_AXES, LINEAR, Like, Op, example
from tensorrt_lite._core.schema import AXES, AXIS
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.arithmetic import conj, conjugated, real
from tensorrt_lite._ops.elementwise.kinks import as_root, gradient_along, square_at_zero, tangent_along
from tensorrt_lite._ops.elementwise.logic import cast, isnan, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.families import Reduction, reduced_shape
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT, with_derivatives_of
from tensorrt_lite._ops.handles.views import COMPACT
from tensorrt_lite._ops.shape.shaping import BROADCAST, PERMUTE, RESHAPE, concat, moveaxis, reshape, with_shape
from tensorrt_lite._ops.statistics.cumulative import CUMPROD, CUMSUM, prod_slopes
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError

_MIN_REORDERED = 1 << 14
_TOTALS: dict[str, DType] = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}


def _with_kept_axes(reduced: Tensor, shape: Shape, axes: tuple[int, ...]) -> Tensor:
    return with_shape(reduced, reduced_shape(shape, axes, keepdims=True))


def lanes(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with `axes` merged into one, which comes last."""
    moved = moveaxis(x, axes, range(-len(axes), 0))
    return reshape(moved, (*reduced_shape(x.shape, axes, False), math.prod(x.shape[axis] for axis in axes)))


def _sum_gradient(g: Tensor, like: Like, axes: tuple[int, ...]) -> Tensor:
    return apply(BROADCAST, _with_kept_axes(g, like.shape, axes) if g.shape else g, shape=like.shape)


def _winners(x: Tensor, out: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Which elements share the derivative of an extremum, and how many they are."""
    winners = (x == _with_kept_axes(out, x.shape, axes)) | isnan(x)
    return winners, sum(winners, axis=axes, dtype=dtypes.accumulator(out.dtype), keepdims=True)


def _extremum_gradient(g: Tensor, x: Tensor, out: Tensor, axes: tuple[int, ...]) -> Tensor:
    winners, count = _winners(x, out, axes)
    return keep_where(winners, _with_kept_axes(g, x.shape, axes) / count)


def _extremum_tangent(t: Tensor, x: Tensor, out: Tensor, axes: tuple[int, ...]) -> Tensor:
    winners, count = _winners(x, out, axes)
    return apply(RESHAPE, sum(keep_where(winners, t), axes, keepdims=True) / count, shape=out.shape)


def _product_gradient(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _times_others(_with_kept_axes(g, x.shape, axes), conj(cast(x, g.dtype)), axes)


def _product_tangent(t: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool, dtype: DType) -> Tensor:
    return sum(_times_others(cast(t, dtype), cast(x, dtype), axes), axes, keepdims=keepdims)


def _times_others(weights: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    kept = reduced_shape(x.shape, axes, keepdims=False)
    slopes = prod_slopes(lanes(weights, axes), lanes(x, axes), len(kept))
    return moveaxis(reshape(slopes, (*kept, *[x.shape[axis] for axis in axes])), range(len(kept), x.ndim), axes)


def _extremum(name: str, ufunc: np.ufunc, beats: str) -> Reduction:
    def worst(dtype: DType) -> float:
        if dtype.kind in "iu":
            return np.iinfo(dtype).min if beats == ">" else np.iinfo(dtype).max
        lowest, highest = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
        return lowest if beats == ">" else highest

    # With one choice, a short row is folded with no branch to mispredict, which doubles the speed of its softmax.
    combine = f"({{x}} != {{x}}) | ({{x}} {beats} {{y}}) ? {{x}} : {{y}}"
    return Reduction(name, ufunc, combine, worst, _extremum_gradient, [_extremum_tangent], needs_elements=True)


SUM = Reduction("sum", np.add, {"fiu": "{W}{x} + {y}", "b": "{x} | {y}"}, lambda dtype: 0, _sum_gradient, LINEAR)
PROD = Reduction("prod", np.multiply, "{W}{x} * {y}", lambda dtype: 1, _product_gradient, [_product_tangent])
MAX, MIN = _extremum("max", np.maximum, ">"), _extremum("min", np.minimum, "<")
ANY = Reduction("any", np.logical_or, "{x} | {y}", lambda dtype: 0, dtype=dtypes.bool_)
ALL = Reduction("all", np.logical_and, "{x} & {y}", lambda dtype: 1, dtype=dtypes.bool_)


def _reduce(op: Reduction, x: Tensor, axis: Axes, keepdims: bool, dtype: DType) -> Tensor:
    axes = as_axes(op.name, axis, len(x.shape))
    params = {"axes": axes if len(axes) < 2 else tuple(sorted(axes)), "keepdims": bool(keepdims), "dtype": dtype}
    if x._strides is not None and op is SUM and _is_regrouped(x, loops := order.iterated_axes(x), axes):
        total = _reduce(op, apply(PERMUTE, x, order=tuple(loops)), tuple(map(loops.index, axes)), keepdims, dtype)
        left = [axis for axis in loops if keepdims or axis not in axes]
        result = total if left == sorted(left) else apply(PERMUTE, total, order=tuple(map(left.index, sorted(left))))
    else:
        result = wrap(apply_values(op, (x,), [x._value], params)[0])
    return result if x._strides is None else order.ordered(result, np.sum, [x], axes, None, None, bool(keepdims))


def _is_regrouped(x: Tensor, loops: list[int], axes: tuple[int, ...]) -> bool:
    """Whether to sum with the axes in memory order. Kernels, like NumPy, add the last axis most accurately."""
    if loops == sorted(loops):
        return False
    last = builtins.max(axis for axis, length in enumerate(x.shape) if length != 1)
    # A transpose stands in the way of fusion, so a trace has one only where it gains accuracy.
    return not peek_scope().interpreter.is_tracing or (loops[-1] in axes and last not in axes)


def _for_total(x: TensorLike, dtype: Any) -> tuple[Tensor, DType]:
    """The operand of a sum or product, and the result's dtype."""
    x = as_tensor(x)
    if dtype is None:
        return x, _TOTALS.get((own := x.dtype).kind, own)
    dtype = dtypes.as_dtype(dtype)
    return (x if np.can_cast(x.dtype, dtype) else cast(x, dtype)), dtype


def sum(x: TensorLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, by default of all elements. Small integers are widened, as in NumPy."""
    x, dtype = _for_total(x, dtype)
    return _reduce(SUM, x, axis, keepdims, dtype)


def prod(x: TensorLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product along `axis`, by default of all elements. Small integers are widened, as in NumPy."""
    x, dtype = _for_total(x, dtype)
    return _reduce(PROD, x, axis, keepdims, dtype)


def max(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element along `axis`, by default of all. NaN wins."""
    x = as_tensor(x)
    return _reduce(MAX, x, axis, keepdims, x.dtype)


def min(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least element along `axis`, by default of all. NaN wins."""
    x = as_tensor(x)
    return _reduce(MIN, x, axis, keepdims, x.dtype)


def any(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is not zero."""
    return _reduce(ANY, as_tensor(x), axis, keepdims, dtypes.bool_)


def all(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element along `axis` is zero."""
    return _reduce(ALL, as_tensor(x), axis, keepdims, dtypes.bool_)


def widened(x: TensorLike, dtype: Any = None) -> tuple[Tensor, DType]:
    """The operand of a statistic in the dtype to compute it in, and the result's dtype."""
    x = as_tensor(x)
    result = dtypes.inexact(x.dtype) if dtype is None else dtypes.as_dtype(dtype)
    return cast(x, dtypes.accumulator(result)), result


def _count(name: str, x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[position] for position in as_axes(name, axis, x.ndim))


def mean(x: TensorLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, by default of all elements. Integers give float64."""
    x, result = widened(x, dtype)
    count = _count("mean", x, axis)
    return cast(sum(x, axis, keepdims=keepdims) / count, result)


def sum_of_squares(x: Tensor, axes: Axes, keepdims: bool = True) -> Tensor:
    return sum(real(x * conj(x)) if x.dtype.kind == "c" else x * x, axes, keepdims=keepdims)


def _direction(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`x` over its length, or 0 at zero, even where squares overflow or underflow; and its largest size."""
    peak = (max if x.size else sum)(abs(apply(STOP_GRADIENT, x)), axes, keepdims=True)
    scaled = keep_where(peak != 0, x) / where(peak != 0, peak, 1)
    return scaled / sqrt(where(peak != 0, sum_of_squares(scaled, axes), 1)), peak


def _length_gradient(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    direction, peak = _direction(x, axes)
    return gradient_along(g, direction, x, peak)


def _length_tangent(t: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    direction, peak = _direction(x, axes)
    return sum(tangent_along(conjugated(t), direction, x, peak), axes, keepdims=True)


def _infer_length(x: Shaped, *, axes: tuple[int, ...]) -> Spec:
    if not dtypes.is_differentiable(x.dtype):
        raise DTypeError(f"length is not defined for {x.dtype}. Convert with astype first.")
    return Spec(reduced_shape(x.shape, axes, keepdims=True), dtypes.real_part(x.dtype))


_LENGTH = Op(
    "length",
    params={"axes": AXES},
    infer=_infer_length,
    kernel=lambda xp, x, axes: xp.sqrt(xp.square(xp.abs(x)).sum(axis=axes, keepdims=True)),
    vjp=[_length_gradient],
    jvp=[_length_tangent],
    batch=ALONG_AXES,
    examples=[example((2, 3), axes=(1,)), example((2, 0), axes=(0, 1))],
)


def length(
    x: Tensor, axes: tuple[int, ...], keepdims: bool, dtype: DType, count: Tensor | float | None = None
) -> Tensor:
    """The root of the sum of squares of `x`, over `count` if that is given, as `dtype`."""
    axes, shape = tuple(sorted(axes)), reduced_shape(x.shape, axes, keepdims)

    def share(squares: Tensor) -> Tensor:
        return squares if count is None else squares / count

    def smooth() -> Tensor:
        whole = with_shape(apply(_LENGTH, x, axes=axes), shape)
        return whole if count is None else whole / count**0.5

    def at_zero(x: Tensor) -> tuple[Tensor, Tensor]:
        is_zero = all(x == 0, axes, keepdims=True)
        return with_shape(is_zero, shape), share(sum(square_at_zero(is_zero, x), axes, keepdims=keepdims))

    result = with_derivatives_of(smooth, lambda x: sqrt(share(sum_of_squares(x, axes, keepdims))), x)
    return as_root(cast(result, dtype), (axes, keepdims), at_zero, x)


def _centred(name: str, x: Tensor, axis: Axes, correction: float) -> tuple[Tensor, float]:
    """The deviations from the mean, and their degrees of freedom."""
    freedom = builtins.max(_count(name, x, axis) - correction, 0)
    x = _as_it_is_summed(x, as_axes(name, axis, x.ndim))
    return x - mean(x, axis, keepdims=True), freedom


def _as_it_is_summed(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` in a buffer that has its memory order. Each pass would else copy it, or go across its columns."""
    if x._strides is None or x.size < _MIN_REORDERED or peek_scope().interpreter.is_tracing or 0 in x._strides:
        return x
    loops, data = order.iterated_axes(x), x._value.data
    is_so = type(data) is np.ndarray and order.outermost_first(data.strides) == loops
    if is_so or loops[-1] not in axes or loops == sorted(loops) or (x.device and not x.device._is_host):
        return x
    packed = apply(COMPACT, apply(PERMUTE, x, order=tuple(loops)))
    return order.like(apply(PERMUTE, packed, order=tuple(map(loops.index, range(x.ndim)))), x)


def var(x: TensorLike, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance along `axis`: the sum of squared deviations, over their count less `correction`."""
    x, result = widened(x)
    centred, freedom = _centred("var", x, axis, correction)
    return cast(sum_of_squares(centred, axis, keepdims) / freedom, dtypes.real_part(result))


def std(x: TensorLike, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    x, result = widened(x)
    centred, freedom = _centred("std", x, axis, correction)
    return length(centred, as_axes("std", axis, x.ndim), keepdims, dtypes.real_part(result), freedom)


def _position_of(name: str) -> Op:
    def infer(x: Shaped, *, axis: int) -> Spec:
        if x.shape[axis] == 0:
            raise ShapeError(f"{name}: axis {axis} of shape {x.shape} is empty, so there is no answer.")
        return Spec(reduced_shape(x.shape, (axis,), keepdims=False), dtypes.int64)

    def kernel(xp: Any, x: Any, *, axis: int) -> Any:
        found = getattr(x, name)(axis=axis)
        if xp is not np and dtypes.is_differentiable(x.dtype):
            # Of several NaNs, CuPy does not find the first.
            missing = xp.isnan(x)
            found = xp.where(missing.any(axis=axis), missing.argmax(axis=axis), found)
        return found.astype(np.int64, copy=False)

    return Op(
        name, params={"axis": AXIS}, infer=infer, kernel=kernel, batch=ALONG_AXES, examples=[example((3, 4), axis=1)]
    )


_ARGMAX, _ARGMIN = _position_of("argmax"), _position_of("argmin")


def _find(op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    axes = tuple(range(x.ndim)) if axis is None else (as_axis(op.name, axis, x.ndim),)
    found = apply(op, reshape(x, -1), axis=0) if axis is None else apply(op, x, axis=axes[0])
    return _with_kept_axes(found, x.shape, axes) if keepdims else found


def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first greatest element or NaN along `axis`, or in the flattened tensor."""
    return _find(_ARGMAX, as_tensor(x), axis, keepdims)


def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first least element or NaN along `axis`, or in the flattened tensor."""
    return _find(_ARGMIN, as_tensor(x), axis, keepdims)


def _accumulate(op: Op, name: str, x: TensorLike, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    x, dtype = _for_total(x, dtype)
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"{name}: a tensor of shape {x.shape} needs an axis.")
    x = cast(x if x.ndim else reshape(x, 1), dtype)
    along = as_axis(name, axis or 0, x.ndim)
    if initial is not None:
        first = full(replace_axis(x.shape, along, 1), initial, dtype=dtype, device=x.device)
        x = concat([first, x], axis=along)
    return order.like(apply(op, x, axis=along), x)


def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`, which only a vector may leave out. `include_initial` puts 0 first."""
    return _accumulate(CUMSUM, "cumulative_sum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`, which only a vector may leave out. `include_initial` puts 1 first."""
    return _accumulate(CUMPROD, "cumulative_prod", x, axis, dtype, 1 if include_initial else None)


def sum_to_shape(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape`."""
    added = x.ndim - len(shape)
    stretched = [added + axis for axis, length in enumerate(shape) if length != x.shape[added + axis]]
    return with_shape(apply(SUM, x, axes=(*range(added), *stretched), keepdims=not added, dtype=x.dtype), shape)
