"""Max pooling over the last two axes, and its derivatives.

Along each axis, output `i` sees the positions `i * stride + k * dilation - padding` that exist, for `k` below `taps`.
A window's winner is its last NaN, or else its first greatest element, as in PyTorch. An empty window has none.
"""

import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import LINEAR, Op, Params, example
from tensorrt_lite._core.schema import COUNT, one_dtype, require, tuple_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import keep_where
from tensorrt_lite._ops.nn.convolution import STEPS
from tensorrt_lite._ops.shape.shaping import spread_all
from tensorrt_lite._ops.statistics.reductions import MAX
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError

# The key of the outputs that a tap reaches, and the key of what it reads for them.
_Tap: TypeAlias = tuple[tuple[Any, ...], tuple[Any, ...]]


def _taps_along(
    length: int, count: int, taps: int, stride: int, dilation: int, padding: int
) -> Iterator[tuple[slice, slice]]:
    for start in range(-padding, min(taps * dilation - padding, length), dilation):
        first, end = max(0, -(start // stride)), min(count, -((start - length) // stride))
        if first < end:
            yield slice(first, end), slice(start + first * stride, start + (end - 1) * stride + 1, stride)


def _taps(x: Array, *, lengths: Shape, taps: Shape, stride: Shape, dilation: Shape, padding: Shape) -> list[_Tap]:
    pairs = itertools.product(*map(_taps_along, x.shape[-2:], lengths, taps, stride, dilation, padding))
    return [((..., rows, columns), (..., down, across)) for (rows, down), (columns, across) in pairs]


def _peaks(xp: ModuleType, x: Array, **geometry: Shape) -> Array:
    peaks = xp.full((*x.shape[:-2], *geometry["lengths"]), MAX.identity(x.dtype), x.dtype)
    for reached, read in _taps(x, **geometry):
        xp.maximum(peaks[reached], x[read], out=peaks[reached])
    return peaks


def _wins(xp: ModuleType, x: Array, **geometry: Shape) -> Iterator[tuple[_Tap, Array]]:
    """Each tap, and where it reads the winner."""
    peaks, taps = _peaks(xp, x, **geometry), _taps(x, **geometry)
    ranks = xp.zeros(peaks.shape, dtypes.int8 if len(taps) < 128 else dtypes.int64)
    for number, (reached, read) in enumerate(taps):
        part, so_far = x[read].copy(), ranks[reached]
        takes_over = ((part == peaks[reached]) & (so_far == 0)) | (part != part)
        xp.maximum(so_far, takes_over.astype(ranks.dtype) * (number + 1), out=so_far)
    for number, tap in enumerate(taps):
        yield tap, ranks[tap[0]] == number + 1


def _pick(xp: ModuleType, x: Array, values: Array, **geometry: Shape) -> Array:
    picked = xp.zeros((*x.shape[:-2], *geometry["lengths"]), values.dtype)
    for (reached, read), wins in _wins(xp, x, **geometry):
        xp.add(picked[reached], keep_where.kernel(xp, wins, values[read]), out=picked[reached])
    return picked


def _unpool(xp: ModuleType, x: Array, values: Array, **geometry: Shape) -> Array:
    totals = xp.zeros(x.shape, dtypes.accumulator(values.dtype))
    for (reached, read), wins in _wins(xp, x, **geometry):
        xp.add(totals[read], keep_where.kernel(xp, wins, values[reached]), out=totals[read])
    return totals.astype(values.dtype, copy=False)


def _infer_pool(x: Shaped, *, lengths: Shape, **_: Shape) -> Spec:
    if x.dtype.kind == "c":
        raise DTypeError(f"max_pool: expected real numbers, got {x.dtype}.")
    require(len(x.shape) >= 2, "{} has no height and width", x)
    return Spec((*x.shape[:-2], *lengths), x.dtype)


def _infer_pick(x: Shaped, values: Shaped, **geometry: Shape) -> Spec:
    require(values.shape == x.shape, "expected values like {}, got {}", x, values)
    return Spec(_infer_pool(x, **geometry).shape, one_dtype(x, values))


def _infer_unpool(x: Shaped, values: Shaped, **geometry: Shape) -> Spec:
    require(values.shape == _infer_pool(x, **geometry).shape, "{} is not a value for each window of {}", values, x)
    return Spec(x.shape, one_dtype(x, values))


_PAIR = tuple_of(COUNT, "two integers from 0 up", count=2)
_PADDING = _PAIR.where(
    "at most half a window",
    lambda padding, _, params: all(by <= n // 2 for by, n in zip(padding, params["taps"], strict=True)),
)
_GEOMETRY: Any = {"lengths": (2, 3), "taps": (3, 2), "stride": (2, 1), "dilation": (1, 2), "padding": (1, 0)}


def _pooling(name: str, *shapes: Shape, **rest: Any) -> Op:
    """`shapes` are those of an example's inputs."""
    op: Op = Op(
        name,
        inputs="x values" if shapes[1:] else "x",
        params={"lengths": _PAIR, "taps": STEPS, "stride": STEPS, "dilation": STEPS, "padding": _PADDING},
        batch=lambda *inputs, **geometry: apply(op, *spread_all(*inputs), **geometry),
        lower=lambda to, *operands, **_: to.custom_call(name, *operands),
        examples=[example(*shapes, **_GEOMETRY)],
        **rest,
    )
    return op


def _picked(g: Tensor, x: Tensor, params: Params) -> Tensor:
    return apply(MAX_PICK, x, g, **params)


def _unpooled(g: Tensor, x: Tensor, params: Params) -> Tensor:
    return apply(MAX_UNPOOL, x, g, **params)


MAX_POOL = _pooling(
    "max_pool",
    (2, 4, 5),
    infer=_infer_pool,
    kernel=_peaks,
    vjp=[_unpooled],
    jvp=[lambda t, x, params: _picked(t, x, params)],
)
# For each window of `x`, the element of `values` at the winner's position.
MAX_PICK = _pooling(
    "max_pick", (2, 4, 5), (2, 4, 5), infer=_infer_pick, kernel=_pick, vjp=[None, _unpooled], jvp=LINEAR
)
# Zeros like `x`, with each window's element of `values` added at the winner's position.
MAX_UNPOOL = _pooling(
    "max_unpool", (2, 4, 5), (2, 2, 3), infer=_infer_unpool, kernel=_unpool, vjp=[None, _picked], jvp=LINEAR
)
