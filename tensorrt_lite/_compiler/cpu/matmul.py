"""Launching the matrix product of `matmul.c`."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._base.shapes import last_two_swapped
from tensorrt_lite._compiler.cpu.kernels import KernelCall
from tensorrt_lite._compiler.cpu.toolchain import thread_count
from tensorrt_lite._compiler.loops.ir import Access, Matmul, MemRef
from tensorrt_lite._compiler.loops.scalars import stored_type
from tensorrt_lite._compiler.loops.writer import defines, read_source

# A block of the right factor is packed once, and then stays in the second-level cache.
DEPTH = 256
BLOCK_BYTES = 1 << 18
# Multiples of the register tile on every processor.
ROW_UNIT, COLUMN_UNIT = 6, 64
# Multiply-adds that make a chunk worth handing to another thread.
CHUNK_COST = 1 << 18
# Below this many, 512-bit vectors cost more than they gain: they lower the clock, also for the Python that follows.
BRIEF_COST = 1 << 18
# Fetching a block's right factor costs as much as so many more rows, and its left one as so many more columns.
RIGHT_COST, LEFT_COST, PACKED_LEFT_COST = 32, 12, 48
# A left factor is packed if its rows are adjacent, and its columns so far apart that they evict each other.
NEAR_BYTES = 1 << 9
# Up to this many rows, the right factor is read in place, if its lines hold a few vectors.
THIN_ROWS, MIN_STREAM = 4, 32
# A thin block's row of sums stays in the first-level cache.
THIN_ROW_BYTES = 1 << 13
_PACKED = "multiply_block"


def table(numbers: list[int]) -> tuple[MemRef, int]:
    """An argument that a kernel reads as a struct."""
    return MemRef(len(numbers), dtypes.int64, np.array(numbers, np.int64)), 0


def macros(result: MemRef, **others: object) -> str:
    types = {"T": stored_type(result.dtype), "LANE": f"i{8 * result.dtype.itemsize}"}
    return defines(types | others)


class _Cut(NamedTuple):
    """The size of a block, and how many there are. No cut changes a sum."""

    height: int
    width: int
    down: int
    across: int


@functools.lru_cache(maxsize=1024)
def _best_cut(batches: int, rows: int, columns: int, widest: int, left_cost: int, threads: int) -> _Cut:
    def cuts() -> Iterator[_Cut]:
        for width in range(widest, 0, -COLUMN_UNIT):
            # A few last columns join the block before them.
            across = max(1, math.ceil((columns - COLUMN_UNIT // 2) / width))
            for parts in {1, *(max(1, rounds * threads // (batches * across)) for rounds in range(1, 9))}:
                height = math.ceil(rows / parts / ROW_UNIT) * ROW_UNIT
                yield _Cut(height, width, math.ceil(rows / height), across)

    def time(cut: _Cut) -> float:
        blocks, last = batches * cut.down * cut.across, columns - (cut.across - 1) * cut.width
        mean, largest = columns / cut.across, max(min(cut.width, columns), last)
        # The busiest thread has one of the widest blocks, and then ordinary ones.
        span = largest + left_cost + (math.ceil(blocks / threads) - 1) * (mean + left_cost)
        return span * (min(cut.height, rows) + RIGHT_COST)

    return min(cuts(), key=time)


def _form(left: Layout, right: Layout) -> str:
    """The function of `matmul.c` that suits these factors."""
    (rows, depth), (right_depth, columns) = left.axes[-2:], right.axes[-2:]
    if rows.length <= THIN_ROWS and columns.stride == 1 and columns.length >= MIN_STREAM:
        return "stream_rows"
    if rows.length <= THIN_ROWS and depth.stride == right_depth.stride == 1 and depth.length >= MIN_STREAM:
        return "stream_columns"
    return _PACKED


def _transposed(x: Access) -> Access:
    return Access(x.buffer, x.layout.permute(last_two_swapped(len(x.layout.axes))))


def generate(product: Matmul) -> KernelCall:
    (left, right), (result,) = product.operands, product.results
    if right.shape[-1] == 1:
        # One column of results lies in memory as one row does.
        left, right = _transposed(right), _transposed(left)
    *left_batch, rows, depth = left.layout.axes
    *right_batch, right_depth, columns = right.layout.axes
    batches, form = math.prod(axis.length for axis in left_batch), _form(left.layout, right.layout)
    itemsize = result.dtype.itemsize
    widest = (BLOCK_BYTES // DEPTH if form == _PACKED else THIN_ROW_BYTES) // itemsize
    packs_left = rows.stride == 1 and abs(depth.stride) * itemsize > NEAR_BYTES
    left_cost = PACKED_LEFT_COST if packs_left else LEFT_COST
    # Thin and narrow products wait for memory, and take as long as larger ones.
    cost = batches * max(rows.length, ROW_UNIT) * (columns.length + left_cost) * depth.length
    worthwhile = max(1, cost // CHUNK_COST)
    cut = _best_cut(batches, rows.length, columns.length, widest, left_cost, min(worthwhile, thread_count()))
    blocks = batches * cut.down * cut.across
    # Small products go to the pool several at a time.
    chunks = min(blocks, worthwhile)
    slice_depth = math.ceil(depth.length / math.ceil(depth.length / DEPTH))
    plan = [rows.length, columns.length, depth.length, rows.stride, depth.stride, right_depth.stride, columns.stride]
    plan += [*cut, slice_depth, packs_left, blocks, chunks, len(left_batch)]
    for on_left, on_right in zip(left_batch, right_batch, strict=True):
        plan += [on_left.length, on_left.stride, on_right.stride]
    source = macros(result, DEPTH=DEPTH, MULTIPLY=form, IS_BRIEF=int(cost < BRIEF_COST))
    source += read_source("cpu/tiles.c", "cpu/matmul.c")
    args = [table(plan), (left.buffer, left.layout.offset), (right.buffer, right.layout.offset), (result, 0)]
    return KernelCall(source, args, chunks, False, 2 * BLOCK_BYTES)
