"""The convolution primitive. Transposed convolution and both gradients are the same op with other params.

On NumPy or CuPy it is matrix products with the patches of one tile at a time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Example, Op
from tensorrt_lite._core.schema import COUNT, FLAG, INTEGER, between, one_dtype, require, tuple_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import conjugated
from tensorrt_lite._ops.linalg.products import grouped, multiply
from tensorrt_lite._ops.shape.shaping import PERMUTE, RESHAPE, SLICE
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError

# The most that a tile needs. A small one stays in a CPU's cache, while a large one keeps a GPU busy.
CPU_WORKSPACE_BYTES = 8 << 20
GPU_WORKSPACE_BYTES = 256 << 20


class Sweep(NamedTuple):
    """Along one axis, the `i`th of `outputs` reads position `start + i * stride + k * dilation` with the `k`th tap."""

    outputs: range
    taps: range
    start: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        return (len(self.outputs) - 1) * self.stride + (len(self.taps) - 1) * self.dilation + 1

    def part(self, outputs: slice, taps: slice) -> "Sweep":
        start = self.start + outputs.start * self.stride + taps.start * self.dilation
        return self._replace(outputs=self.outputs[outputs], taps=self.taps[taps], start=start)


def _sweeps_along(length: int, taps: int, stride: int, dilation: int, padding: int, spacing: int) -> Iterator[Sweep]:
    common = math.gcd(dilation, spacing)
    step = spacing // common
    for phase in range(min(spacing, length)):
        start = phase * stride - padding
        first = next((k for k in range(min(step, taps)) if (start + k * dilation) % spacing == 0), taps)
        outputs, used = range(phase, length, spacing), range(first, taps, step)
        yield Sweep(outputs, used, (start + first * dilation) // spacing, stride, dilation // common)


def sweeps(
    taps: Shape, *, lengths: Shape, stride: Shape, dilation: Shape, padding: Shape, spacing: Shape
) -> Iterator[tuple[Sweep, ...]]:
    """Plain convolutions that each give some of the outputs, and never read the gaps that `spacing` leaves."""
    return itertools.product(*map(_sweeps_along, lengths, taps, stride, dilation, padding, spacing))


def _as_slice(positions: range) -> slice:
    return slice(positions.start, positions.stop, positions.step)


def _tiles(whole: Sequence[int], down: Sweep, across: Sweep, limit: int) -> Iterator[tuple[slice, ...]]:
    """Cut the groups, images, filters, rows, columns, channels and taps into tiles of at most `limit` elements."""

    def elements(tile: Sequence[int]) -> int:
        groups, images, filters, rows, columns, channels, high, wide = tile
        pixels, depth = images * rows * columns, channels * high * wide
        height = down.part(slice(0, rows), slice(0, high)).reach
        width = across.part(slice(0, columns), slice(0, wide)).reach
        return groups * (images * channels * height * width + (pixels + filters) * depth + 2 * filters * pixels)

    tile = list(whole)
    while elements(tile) > limit:
        halved = [[*tile[:axis], -(-n // 2), *tile[axis + 1 :]] for axis, n in enumerate(tile) if n > 1]
        # Of the cuts that save about as much, the first leaves the longest runs in memory.
        least = min(map(elements, halved))
        tile = next(cut for cut in halved if elements(cut) <= 1.1 * least)
    cuts = ([slice(at, at + step) for at in range(0, n, step)] for n, step in zip(whole, tile, strict=True))
    return itertools.product(*cuts)


def _factor_dtype(xp: ModuleType, x: Array) -> dtypes.DType:
    """Tensor cores take halves as they are."""
    return dtypes.accumulator(x.dtype) if xp is np else x.dtype


def _patches(xp: ModuleType, x: Array, down: Sweep, across: Sweep) -> Array:
    """For each group, a matrix with a row for each channel and tap, and a column for each image and output."""
    images, groups, channels, *lengths = x.shape
    region = xp.zeros((groups, channels, images, down.reach, across.reach), _factor_dtype(xp, x))
    pairs = list(zip((down, across), lengths, strict=True))
    read = [range(max(sweep.start, 0), min(sweep.start + sweep.reach, length)) for sweep, length in pairs]
    if all(read):
        placed = [slice(at.start - s.start, at.stop - s.start) for at, s in zip(read, (down, across), strict=True)]
        region[..., *placed] = x[..., *map(_as_slice, read)].transpose(1, 2, 0, 3, 4)
    group, channel, image, row, column = region.strides
    shape = (groups, channels, len(down.taps), len(across.taps), images, len(down.outputs), len(across.outputs))
    steps = (row * down.dilation, column * across.dilation, image, row * down.stride, column * across.stride)
    strides = [step if n > 1 else 0 for step, n in zip((group, channel, *steps), shape, strict=True)]
    if xp is np:
        windows = np.ndarray(shape, region.dtype, region, strides=strides)
    else:
        windows = xp.ndarray(shape, region.dtype, region.data, tuple(strides))
    depth, pixels = math.prod(shape[1:4]), math.prod(shape[4:])
    # The copy is fast where its last axis is long.
    if len(across.taps) > len(across.outputs):
        return windows.transpose(0, 4, 5, 6, 1, 2, 3).copy().reshape(groups, pixels, depth).swapaxes(1, 2)
    return windows.copy().reshape(groups, depth, pixels)


def _sweep(xp: ModuleType, x: Array, weight: Array, out: Array, down: Sweep, across: Sweep, tf32: bool) -> None:
    wide = dtypes.accumulator(x.dtype)
    limit = (CPU_WORKSPACE_BYTES if xp is np else GPU_WORKSPACE_BYTES) // wide.itemsize
    whole = (out.shape[1], out.shape[0], *out.shape[2:], *weight.shape[2:])
    for (groups, images, filters, rows, columns), terms in itertools.groupby(
        _tiles(whole, down, across, limit), lambda tile: tile[:5]
    ):
        total: Array = None
        for *_, channels, high, broad in terms:
            left = weight[groups, filters, channels, high, broad].astype(_factor_dtype(xp, x), "C", copy=False)
            right = _patches(xp, x[images, groups, channels], down.part(rows, high), across.part(columns, broad))
            term = multiply(xp, left.reshape(*left.shape[:2], -1), right, wide, tf32)
            total = term if total is None else xp.add(total, term, out=total)
            del left, right, term
        target = out[images, groups, filters, rows, columns].transpose(1, 2, 0, 3, 4)
        target[...] = total.reshape(target.shape)


def _convolve(xp: ModuleType, x: Array, weight: Array, *, tf32: bool, **geometry: Shape) -> Array:
    out = xp.empty((*x.shape[:2], weight.shape[1], *geometry["lengths"]), x.dtype)
    for down, across in sweeps(weight.shape[3:], **geometry) if out.size else ():
        part = out[..., _as_slice(down.outputs), _as_slice(across.outputs)]
        taps = weight[..., _as_slice(down.taps), _as_slice(across.taps)]
        if taps.size:
            _sweep(xp, x, taps, part, down, across, tf32)
        else:
            part[...] = 0
    return out


# The largest stride, dilation or window, which keeps positions far from overflow.
MAX_STEP = 1 << 24
STEPS = tuple_of(between(1, MAX_STEP), f"two integers from 1 to {MAX_STEP}", count=2)
_SCHEMA = {
    "lengths": tuple_of(COUNT.where("a length", lambda length, *_: length), "a height and a width", count=2),
    "stride": STEPS,
    "dilation": STEPS,
    "padding": tuple_of(INTEGER, "two integers", count=2),
    "spacing": STEPS,
    "tf32": FLAG,
}


def _infer(x: Shaped, weight: Shaped, *, lengths: Shape, **_: Any) -> Spec:
    if not dtypes.is_differentiable(x.dtype):
        raise DTypeError(f"convolve: expected floats, got {x.dtype}.")
    fits = len(x.shape) == len(weight.shape) == 5 and x.shape[1:3] == (weight.shape[0], weight.shape[2])
    require(fits and 0 not in (*x.shape[3:], *weight.shape[3:]), "{} holds no filters for {}", weight, x)
    return Spec((*x.shape[:2], weight.shape[1], *lengths), one_dtype(x, weight))


def transposed(x: Tensor, weight: Tensor, *, stride: Shape, padding: Shape, spacing: Shape, **params: Any) -> Tensor:
    """The transpose of the convolution that takes images of `lengths` to ones like `x`."""
    dilation = params["dilation"]
    window = tuple((n - 1, n, -1) if axis > 2 else (0, n, 1) for axis, n in enumerate(weight.shape))
    flipped = apply(PERMUTE, apply(SLICE, weight, window=window), order=(0, 2, 1, 3, 4))
    padding = tuple((n - 1) * step - by for n, step, by in zip(weight.shape[3:], dilation, padding, strict=True))
    return apply(CONVOLVE, x, flipped, **params, stride=spacing, padding=padding, spacing=stride)


def _weight_gradient(g: Tensor, x: Tensor, *, stride: Shape, dilation: Shape, **params: Any) -> Tensor:
    """Each channel is an image whose channels are the batch, and `g` holds the filters."""
    images, filters = apply(PERMUTE, x, order=(2, 1, 0, 3, 4)), apply(PERMUTE, g, order=(1, 2, 0, 3, 4))
    gradient = apply(CONVOLVE, images, filters, stride=dilation, dilation=stride, **params)
    return apply(PERMUTE, gradient, order=(1, 2, 0, 3, 4))


def _batch(x: Tensor, weight: Tensor, **params: Any) -> Tensor:
    # The batch joins the images, the filters or the groups: the result's axes 0, 2 and 1.
    axis, size = (0, x.shape[0]) if weight.shape[0] == 1 else (2 if x.shape[0] == 1 else 1, weight.shape[0])
    images = grouped(x, *([[1], [0, 2]] if axis == 1 else [[0, 1], [2]]), [3], [4], [5])
    filters = grouped(weight, *([[1], [0, 2]] if axis == 2 else [[0, 1], [2]]), [3], [4], [5])
    shape = (*x.shape[1:3], weight.shape[2], *params["lengths"])
    result = apply(RESHAPE, apply(CONVOLVE, images, filters, **params), shape=(*shape[:axis], size, *shape[axis:]))
    return apply(PERMUTE, result, order=(axis, *range(axis), *range(axis + 1, 6)))


def _example(x: Shape, weight: Shape, *geometry: Shape) -> Example:
    return Example((x, weight), dict(zip(_SCHEMA, (*geometry, False), strict=True)))


# `x` is (images, groups, channels, height, width), and `weight` (groups, filters, channels, height, width), of one
# dtype. The result is (images, groups, filters, *lengths). Along each of the last two axes, the elements of `x` lie
# `spacing` apart amid zeros, and output `i` reads position `i * stride + k * dilation - padding` with tap `k`.
CONVOLVE: Op = Op(
    "convolve",
    inputs="x weight",
    params=_SCHEMA,
    infer=_infer,
    kernel=_convolve,
    vjp=[
        lambda g, weight, like, params: transposed(g, conjugated(weight), **params | {"lengths": like.shape[3:]}),
        lambda g, x, like, params: _weight_gradient(g, conjugated(x), **params | {"lengths": like.shape[3:]}),
    ],
    jvp=[
        lambda t, weight, params: apply(CONVOLVE, t, weight, **params),
        lambda t, x, params: apply(CONVOLVE, x, t, **params),
    ],
    batch=_batch,
    lower=lambda to, x, weight, **_: to.custom_call("convolve", x, weight, is_strided=True),
    examples=[
        _example((2, 2, 2, 4, 3), (2, 3, 2, 2, 3), (3, 2), (2, 1), (1, 2), (1, 1), (1, 2)),
        _example((0, 1, 2, 3, 3), (1, 2, 2, 2, 2), (2, 2), (1, 1), (1, 1), (0, 0), (1, 1)),
    ],
)
