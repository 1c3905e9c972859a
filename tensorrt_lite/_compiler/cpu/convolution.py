"""Launching the convolution of `convolution.c` and the max pooling of `pooling.c`."""

import functools
import math
from collections.abc import Callable

from tensorrt_lite._base import dtypes
from tensorrt_lite._compiler.cpu import depthwise, geometry, matmul
from tensorrt_lite._compiler.cpu.kernels import KernelCall
from tensorrt_lite._compiler.cpu.matmul import macros, table
from tensorrt_lite._compiler.cpu.toolchain import thread_count
from tensorrt_lite._compiler.loops.ir import CustomCall
from tensorrt_lite._compiler.loops.writer import read_source
from tensorrt_lite._ir.graph import OpNode
from tensorrt_lite._ops.nn.convolution import Sweep, sweeps

# A block of patches and a block of sums stay in the second-level cache together.
DEPTH = 256
MAX_FILTERS = 264
PIXEL_BYTES = 1024
SCRATCH_BYTES = 1 << 20
# Patches are gathered again for each block of filters, so fewer than this are not worth a block.
MIN_FILTERS = 96
# Positions in an image are compared in 32-bit lanes.
MAX_POSITION = (1 << 31) - 1


def has_routine(name: object, node: OpNode) -> bool:
    if name not in ROUTINES or not dtypes.is_float(node.outputs[0].dtype):
        return False
    x, params = node.inputs[0], node.params
    taps = params.get("taps", node.inputs[-1].shape[-2:])
    axes = zip(params["lengths"], params["stride"], taps, params["dilation"], params["padding"], strict=True)
    reaches = [n * stride + k * dilation + abs(padding) for n, stride, k, dilation, padding in axes]
    return max(*reaches, math.prod(x.shape[-2:])) <= MAX_POSITION


def _blocks(groups: int, filters: int, pixels: int, depth: int, itemsize: int) -> list[int]:
    """How many groups, filters and pixels a block has. No cut changes a sum."""
    row_unit, column_unit = matmul.ROW_UNIT, matmul.COLUMN_UNIT
    # Gathering patches costs about as much as a few filters do.
    worthwhile = groups * max(filters, row_unit) * pixels * max(depth, 1) // matmul.CHUNK_COST
    threads = max(1, min(worthwhile, thread_count()))
    down, across = math.ceil(filters / MAX_FILTERS), math.ceil(pixels * itemsize / PIXEL_BYTES)
    while (blocks := groups * down * across) % threads and blocks < 8 * threads:
        has_pixels_to_spare = pixels / across > column_unit
        if filters / (down + 1) >= (MIN_FILTERS if has_pixels_to_spare else row_unit):
            down += 1
        elif has_pixels_to_spare:
            across += 1
        else:
            break
    # Small groups go several to a block, which finds its pixels once for all of them.
    together = max(1, min(blocks // max(worthwhile, 1), groups))
    height = row_unit * math.ceil(filters / down / row_unit)
    width = column_unit * math.ceil(pixels / across / column_unit)
    return [together, min(height, MAX_FILTERS), min(width, PIXEL_BYTES // itemsize)]


def _phase(work: CustomCall, down: Sweep, across: Sweep) -> tuple[int, list[int]]:
    """The number of blocks of one plain convolution, and the rest of its `struct phase`."""
    (source, x), (_, weight), out = *work.operands, work.layout
    images, groups, channels = x.shape[:3]
    filters, pixels = weight.shape[1], images * len(down.outputs) * len(across.outputs)
    depth = channels * len(down.taps) * len(across.taps)
    block = _blocks(groups, filters, pixels, depth, source.dtype.itemsize)
    first_tap = weight.offset + down.taps.start * weight.axes[3].stride + across.taps.start * weight.axes[4].stride
    first_output = down.outputs.start * out.axes[3].stride + across.outputs.start * out.axes[4].stride
    numbers = [groups, filters, pixels, depth, *block, source.size, x.offset, first_tap, first_output]
    numbers += [axis.stride for layout in (x, weight, out) for axis in layout.axes[:3]]
    for sweep, read, tap, written in zip((down, across), x.axes[3:], weight.axes[3:], out.axes[3:], strict=True):
        numbers += [read.length, len(sweep.outputs), len(sweep.taps), sweep.start, sweep.stride, sweep.dilation]
        numbers += [read.stride, sweep.taps.step * tap.stride, sweep.outputs.step * written.stride]
    return math.prod(math.ceil(n / size) for n, size in zip((groups, filters, pixels), block, strict=True)), numbers


def _convolution(work: CustomCall) -> KernelCall:
    (x, weight), (result,) = work.operands, work.results
    options = {name: value for name, value in work.node.params.items() if name != "tf32"}
    phases = list(sweeps(weight.shape[3:], **options))
    if (launch := depthwise.generate(work, phases)) is not None:
        return launch
    chunks, numbers = 0, []
    for down, across in phases:
        blocks, phase = _phase(work, down, across)
        chunks += blocks
        numbers += [blocks, *phase]
    source = macros(result, DEPTH=DEPTH, MAX_FILTERS=MAX_FILTERS, PIXEL_BYTES=PIXEL_BYTES, SCRATCH_BYTES=SCRATCH_BYTES)
    source += read_source("cpu/tiles.c", "cpu/convolution.c")
    args = [table(numbers), (x.buffer, 0), (weight.buffer, 0), (result, 0)]
    return KernelCall(source, args, chunks, False, SCRATCH_BYTES)


def _pooling(mode: int, work: CustomCall) -> KernelCall:
    (x, *values), (result,), params = work.operands, work.results, work.node.params
    planes = math.prod(x.shape[:-2])
    cost = planes * math.prod(params["lengths"]) * math.prod(params["taps"])
    chunks = max(1, min(cost // geometry.CHUNK_COST, planes, geometry.MAX_CHUNKS))
    pairs = [x.shape[-2:], *(params[name] for name in ("lengths", "taps", "stride", "dilation", "padding"))]
    numbers = [planes, chunks, mode]
    numbers += [pair[axis] for axis in (0, 1) for pair in pairs]
    args = [table(numbers), (result, 0), *[(buffer, layout.offset) for buffer, layout in (x, *values)]]
    return KernelCall(macros(result) + read_source("cpu/pooling.c"), args, chunks, False, 0)


ROUTINES: dict[object, Callable[[CustomCall], KernelCall]] = {
    "convolve": _convolution,
    "max_pool": functools.partial(_pooling, 0),
    "max_pick": functools.partial(_pooling, 1),
    "max_unpool": functools.partial(_pooling, 2),
}
