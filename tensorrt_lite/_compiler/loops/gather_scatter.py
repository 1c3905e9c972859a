"""Loops that read or write a part of a table. Each finds its places through the strides of `POSITIONS`."""

import math
from collections.abc import Sequence

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Axis, Layout, Window
from tensorrt_lite._base.shapes import broadcast
from tensorrt_lite._compiler.loops.ir import POSITIONS, Access, Buffer, Loop
from tensorrt_lite._compiler.loops.scalars import expand, from_memory
from tensorrt_lite._ir.graph import Symbol


def may_collide(indices: Sequence[Access]) -> bool:
    return any(math.prod(index.shape) > 1 for index in indices)


def gather(output: Symbol, table: Access, indices: Sequence[Access], axis: int) -> Loop:
    place, operands = _indexed(table.layout, indices, axis)
    expression = from_memory(f"{{table}}[{place}]", output.dtype)
    casts, domain = [dtypes.int64] * len(operands), operands[0].shape
    result = Buffer(output.size, output.dtype)
    return Loop(expression, operands, casts, result, domain, table=table.buffer, start=table.layout.offset)


def scatter(output: Symbol, table: Access, new: Access, indices: Sequence[Access], axis: int, *, adds: bool) -> Loop:
    place, operands = _indexed(table.layout, indices, axis, new)
    loop = _write(output, table.buffer, place, operands, adds)
    loop.may_collide = may_collide(indices)
    return loop


def write_to_window(
    output: Symbol, table: Buffer | None, layout: Layout, window: Window, new: Access, *, adds: bool
) -> Loop:
    part = layout.slice(window)
    assert part is not None
    # The start is an argument, so that writes which differ only in that share their code.
    places = Access(POSITIONS, Layout(part.axes).squeeze())
    loop = _write(output, table, "{0}", [places, Access(new.buffer, new.layout.broadcast(part.shape).squeeze())], adds)
    loop.start = part.offset
    return loop


def _write(output: Symbol, table: Buffer | None, place: str, operands: list[Access], adds: bool) -> Loop:
    """The last operand is what is written."""
    dtype, new = output.dtype, f"{{{len(operands) - 1}}}"
    old = from_memory(f"{{table}}[{place}]", dtype)
    expression = expand("{W}{x} + {y}", dtype, {"x": old, "y": new}) if adds else new
    casts, domain = [dtypes.int64] * (len(operands) - 1) + [dtype], operands[0].shape
    return Loop(expression, operands, casts, Buffer(output.size, dtype), domain, table=table, place=place)


def _indexed(table: Layout, indices: Sequence[Access], axis: int, *others: Access) -> tuple[str, list[Access]]:
    """The place that indices name, and its operands and then `others`, over all that is selected."""
    picks, end = broadcast("indexing", *[index.shape for index in indices]), axis + len(indices)
    after = table.axes[end:]
    places = Layout((*table.axes[:axis], *(Axis(length, 0) for length in picks), *after))
    ones = (Axis(1, 0),) * len(after)
    widened = [Access(buffer, Layout(layout.axes + ones, layout.offset)) for buffer, layout in indices]
    operands = [Access(POSITIONS, places), *widened, *others]
    # A check only flags a bad index, so the kernel goes on, and has to stay inside the table.
    terms = [
        f" + ((u64){{{k}}} < {length} ? {{{k}}} : 0) * {stride}"
        for k, (length, stride, _) in enumerate(table.axes[axis:end], start=1)
    ]
    return "{0}" + "".join(terms), [Access(buffer, at.broadcast(places.shape).squeeze()) for buffer, at in operands]
