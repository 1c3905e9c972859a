"""Launching the matrix product of `c/product.c`."""

import math

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._base.shapes import last_two_swapped
from tensorrt_lite._compiler.c_kernels import Launch
from tensorrt_lite._compiler.lowering import Multiplier
from tensorrt_lite._compiler.scalars import stored_type
from tensorrt_lite._compiler.toolchain import read_source, thread_count
from tensorrt_lite._compiler.work import Access, Buffer, Product

# A block of the right factor is packed once, and then stays in the second-level cache.
DEPTH = 256
BLOCK_BYTES = 1 << 18
# Multiples of the register tile on every processor.
ROW_UNIT, COLUMN_UNIT = 12, 32
# Multiply-adds that make a chunk worth handing to another thread.
CHUNK_COST = 1 << 19
# Up to this many rows, the right factor is read in place. A block's row of sums stays in the first-level cache.
THIN_ROWS = 4
THIN_ROW_BYTES = 1 << 13
_PACKED = "multiply_block"

MULTIPLIER = Multiplier(lambda node: node.outputs[0].dtype in (dtypes.float32, dtypes.float64), lambda layout: True)


def _block(length: int, parts: int, unit: int) -> int:
    return math.ceil(length / parts / unit) * unit


def _form(left: Layout, right: Layout) -> str:
    """The function of `c/product.c` that suits these factors."""
    (rows, depth), (right_depth, columns) = left.axes[-2:], right.axes[-2:]
    if rows.length <= THIN_ROWS and columns.stride == 1 and columns.length >= COLUMN_UNIT:
        return "stream_rows"
    if rows.length <= THIN_ROWS and depth.stride == right_depth.stride == 1 and depth.length >= COLUMN_UNIT:
        return "stream_columns"
    return _PACKED


def _transposed(x: Access) -> Access:
    return Access(x.buffer, x.layout.permute(last_two_swapped(len(x.layout.axes))))


def generate(product: Product) -> Launch:
    (left, right), (result,) = product.operands, product.results
    if right.layout.shape[-1] == 1:
        # One column of results lies in memory as one row does.
        left, right = _transposed(right), _transposed(left)
    *left_batch, rows, depth = left.layout.axes
    *right_batch, right_depth, columns = right.layout.axes
    batches, form = math.prod(axis.length for axis in left_batch), _form(left.layout, right.layout)
    widest = (BLOCK_BYTES // DEPTH if form == _PACKED else THIN_ROW_BYTES) // result.dtype.itemsize
    # A thin product waits for memory, and takes as long as one with more rows.
    cost = batches * max(rows.length, ROW_UNIT) * columns.length * depth.length // CHUNK_COST
    row_parts, column_parts = 1, math.ceil(columns.length / widest)
    wanted = min(cost, thread_count())
    # Cut until each thread has an equal share, or so many that one more hardly matters. No cut changes a sum.
    while (chunks := batches * row_parts * column_parts) < wanted or (
        wanted > 1 and chunks % wanted and chunks < 8 * wanted
    ):
        height, width = rows.length / row_parts, columns.length / column_parts
        if width >= height and width > COLUMN_UNIT:
            column_parts += 1
        elif height > ROW_UNIT:
            row_parts += 1
        else:
            break
    height, width = (_block(rows.length, row_parts, ROW_UNIT), _block(columns.length, column_parts, COLUMN_UNIT))
    blocks = batches * math.ceil(rows.length / height) * math.ceil(columns.length / width)
    # Small products go to the pool several at a time.
    chunks = max(1, min(blocks, cost))
    plan = [rows.length, columns.length, depth.length, rows.stride, depth.stride, right_depth.stride, columns.stride]
    plan += [height, width, blocks, chunks, len(left_batch)]
    for on_left, on_right in zip(left_batch, right_batch, strict=True):
        plan += [on_left.length, on_left.stride, on_right.stride]
    table = Buffer(len(plan), dtypes.int64, np.array(plan, np.int64))
    macros = f"#define T {stored_type(result.dtype)}\n#define DEPTH {DEPTH}\n#define MULTIPLY {form}\n"
    args = [(table, 0), (left.buffer, left.layout.offset), (right.buffer, right.layout.offset), (result, 0)]
    return Launch(macros + read_source("product.c"), args, chunks, False, 2 * BLOCK_BYTES)
