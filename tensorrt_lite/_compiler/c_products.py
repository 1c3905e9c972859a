"""Launching the matrix product of `c/product.c`."""

import math

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._compiler.c_kernels import Launch
from tensorrt_lite._compiler.lowering import Buffer, Multiplier, Product
from tensorrt_lite._compiler.scalars import stored_type
from tensorrt_lite._compiler.toolchain import read_source, thread_count

# A block of the right factor is packed once, and then stays in the second-level cache.
DEPTH = 256
BLOCK_BYTES = 1 << 18
# Multiples of the register tile on every processor.
ROW_UNIT, COLUMN_UNIT = 12, 32
# Multiply-adds that make a chunk worth handing to another thread.
CHUNK_COST = 1 << 19

MULTIPLIER = Multiplier(lambda node: node.outputs[0].dtype in (dtypes.float32, dtypes.float64), lambda layout: True)


def _block(length: int, parts: int, unit: int) -> int:
    return math.ceil(length / parts / unit) * unit


def generate(product: Product) -> Launch:
    (left, right), (result,) = product.operands, product.results
    *left_batch, rows, depth = left.layout.axes
    *right_batch, right_depth, columns = right.layout.axes
    batches = math.prod(axis.length for axis in left_batch)
    widest = BLOCK_BYTES // DEPTH // result.dtype.itemsize
    row_parts, column_parts = 1, math.ceil(columns.length / widest)
    wanted = min(result.size * depth.length // CHUNK_COST, thread_count())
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
    chunks = max(1, min(blocks, result.size * depth.length // CHUNK_COST))
    plan = [rows.length, columns.length, depth.length, rows.stride, depth.stride, right_depth.stride, columns.stride]
    plan += [height, width, blocks, chunks, len(left_batch)]
    for on_left, on_right in zip(left_batch, right_batch, strict=True):
        plan += [on_left.length, on_left.stride, on_right.stride]
    table = Buffer(len(plan), dtypes.int64, np.array(plan, np.int64))
    source = f"#define T {stored_type(result.dtype)}\n#define DEPTH {DEPTH}\n{read_source('product.c')}"
    args = [(table, 0), (left.buffer, left.layout.offset), (right.buffer, right.layout.offset), (result, 0)]
    return Launch(source, args, chunks, False, 2 * BLOCK_BYTES)
