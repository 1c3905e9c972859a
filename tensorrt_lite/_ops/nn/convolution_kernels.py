"""Convolution on NumPy or CuPy: matrix products with the patches of one tile at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._ops.linalg.products import multiply
from tensorrt_lite._runtime.backend import Array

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


def as_slice(positions: range) -> slice:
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
        region[..., *placed] = x[..., *map(as_slice, read)].transpose(1, 2, 0, 3, 4)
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


def convolve(xp: ModuleType, x: Array, weight: Array, *, tf32: bool, **geometry: Shape) -> Array:
    out = xp.empty((*x.shape[:2], weight.shape[1], *geometry["lengths"]), x.dtype)
    for down, across in sweeps(weight.shape[3:], **geometry) if out.size else ():
        part = out[..., as_slice(down.outputs), as_slice(across.outputs)]
        taps = weight[..., as_slice(down.taps), as_slice(across.taps)]
        if taps.size:
            _sweep(xp, x, taps, part, down, across, tf32)
        else:
            part[...] = 0
    return out
