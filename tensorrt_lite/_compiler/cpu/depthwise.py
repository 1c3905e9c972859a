"""Launching `depthwise.c`, for convolutions that have too few channels and filters to fill a product's tiles."""

import math
from collections.abc import Sequence

from tensorrt_lite._base.layout import Layout
from tensorrt_lite._compiler.cpu.geometry import MAX_CHUNKS
from tensorrt_lite._compiler.cpu.kernels import KernelCall
from tensorrt_lite._compiler.cpu.matmul import macros, table
from tensorrt_lite._compiler.loops.ir import CustomCall
from tensorrt_lite._compiler.loops.writer import read_source
from tensorrt_lite._ops.nn.convolution import Sweep

MAX_FILTERS, MAX_TAPS = 4, 256
# In elements: the sheets of a band should fit in the first-level cache, and must fit in the scratch.
SHEETS, MAX_SHEETS = 1 << 12, 1 << 15
SCRATCH_BYTES = 1 << 20
# Pixels times taps that make a chunk worth handing to another thread.
CHUNK_COST = 1 << 18


def generate(work: CustomCall, phases: Sequence[tuple[Sweep, ...]]) -> KernelCall | None:
    """None if this is not such a convolution."""
    (source, x), (weights, weight), (result,), out = *work.operands, work.results, work.layout
    images, _, channels, *_ = x.shape
    if 1 not in (images, channels) or weight.shape[1] > MAX_FILTERS:
        return None
    # The gradient of the weights has the images as its channels, and more taps than outputs.
    is_gradient = images == 1 and (channels > 1 or math.prod(weight.shape[3:]) > math.prod(out.shape[3:]))
    # The weight's channels go first, where `out` has its images, so that either can be the pixels.
    weight = weight.permute((2, 0, 1, 3, 4))
    x = x.permute((2, 1, 0, 3, 4)) if is_gradient else x
    tables = [_phase(x, weight, out, sweeps, is_gradient=is_gradient) for sweeps in phases]
    if not all(tables):
        return None
    sizes = {"MAX_TAPS": MAX_TAPS, "MAX_SHEETS": MAX_SHEETS, "SCRATCH_BYTES": SCRATCH_BYTES}
    text = macros(result, IS_GRADIENT=int(is_gradient), **sizes) + read_source("cpu/tiles.c", "cpu/depthwise.c")
    buffers = (source, weights, result) if is_gradient else (source, result, weights)
    args = [table([n for numbers in tables for n in numbers]), *((buffer, 0) for buffer in buffers)]
    return KernelCall(text, args, sum(numbers[0] for numbers in tables), False, SCRATCH_BYTES)


def _phase(x: Layout, weight: Layout, out: Layout, sweeps: Sequence[Sweep], *, is_gradient: bool) -> list[int]:
    """A `struct phase`, or nothing if the sheets would be too large, or mostly margin."""
    pixels, taps = (weight, out) if is_gradient else (out, weight)
    if is_gradient:
        sweeps = [Sweep(s.taps, s.outputs, s.start, s.dilation, s.stride) for s in sweeps]
    down, across = sweeps
    height, width, count = len(down.outputs), len(across.outputs), len(down.taps) * len(across.taps)
    below, beside = ((len(s.taps) - 1) * s.dilation // s.stride for s in sweeps)
    sheets, pitch = down.stride * across.stride, width + beside
    if not (height and width and sheets <= count <= MAX_TAPS) or beside > 2 * width or below > 2 * height:
        return []
    band = min(height, max(SHEETS // (sheets * pitch) - below, below, 1))
    if sheets * (band + below) * pitch > MAX_SHEETS:
        return []
    images, groups, filters = pixels.shape[:3]
    jobs = groups * (filters if is_gradient else images * math.ceil(height / band))
    cost = images * groups * filters * height * pitch * count
    numbers = [max(1, min(cost // CHUNK_COST, jobs, MAX_CHUNKS)), jobs, images, groups, filters]
    numbers += [band, pitch, (band + below) * pitch, x.offset, x.axes[0].stride, x.axes[1].stride]
    for layout, used, axes in ((pixels, (down.outputs, across.outputs), 0), (taps, (down.taps, across.taps), 1)):
        numbers += [layout.offset + sum(r.start * axis.stride for r, axis in zip(used, layout.axes[3:], strict=True))]
        numbers += [axis.stride for axis in layout.axes[axes:3]]
    for s, read, pixel, tap in zip(sweeps, x.axes[3:], pixels.axes[3:], taps.axes[3:], strict=True):
        numbers += [read.length, len(s.outputs), len(s.taps), s.start, s.stride, s.dilation]
        numbers += [read.stride, s.outputs.step * pixel.stride, s.taps.step * tap.stride]
    return numbers
