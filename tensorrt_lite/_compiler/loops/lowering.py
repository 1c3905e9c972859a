"""From a graph to work on buffers. Views disappear here: they become the strides that work reads through."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Axis, Layout, Window
from tensorrt_lite._base.shapes import Shape, broadcast
from tensorrt_lite._compiler.loops import ir
from tensorrt_lite._compiler.loops.ir import POSITIONS, Access, Assertion, Fold, Loop, LoopProgram, MemRef
from tensorrt_lite._compiler.loops.scalars import expand, from_memory, is_generated, narrowing
from tensorrt_lite._compiler.passes.donation import write_in_place
from tensorrt_lite._core.lowering import Scalar, for_kind
from tensorrt_lite._core.overwriting import Overwriting
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol
from tensorrt_lite._ops.shape.shaping import PERMUTE


class Target(NamedTuple):
    """What generated code can do on a kind of device."""

    # Other products fall back, and other layouts are copied first.
    takes_product: Callable[[Access, Access], bool]
    takes_layout: Callable[[Layout], bool]
    has_routine: Callable[[Any, OpNode], bool]
    # Whether it can run a loop one point after another, as a scatter needs.
    takes_turns: bool


class _NotGeneratedError(Exception):
    """The op has to run its own kernel."""


def _need(condition: object) -> None:
    if not condition:
        raise _NotGeneratedError


def lower(graph: OpGraph, target: Target) -> LoopProgram:
    lowered = _LoopBuilder(target).run(graph)
    write_in_place(lowered)
    return lowered


@final
class _LoopBuilder:
    """The `Builder` that ops lower themselves with. It is at one `node` at a time."""

    node: OpNode
    result: Symbol

    def __init__(self, target: Target) -> None:
        self.target = target
        self.returned: set[MemRef] = set()
        # The order of axes in which each symbol will be read.
        self.orders: dict[Symbol, tuple[int, ...]] = {}
        self.lowered = LoopProgram()
        self.accesses: dict[Symbol, Access] = {}
        self.copies: dict[Access, Access] = {}
        self.per_row: set[MemRef] = set()

    def run(self, graph: OpGraph) -> LoopProgram:
        self.lowered.inputs = [self.allocate(symbol) for symbol in graph.inputs]
        self.orders = {node.inputs[0]: node.params["order"] for node in graph.nodes if node.op is PERMUTE}
        for node in reversed(graph.nodes):
            if isinstance(node.op, Overwriting) and node.outputs[0] in self.orders:
                self.orders[node.inputs[0]] = self.orders[node.outputs[0]]
        for node in graph.nodes:
            self.node, self.result = node, node.outputs[0]
            operands = [self.access(symbol) for symbol in node.inputs]
            if (generated := self.generate(node, operands)) is not None:
                self.accesses[self.result] = generated
            else:
                results = [self.allocate(output) for output in node.outputs]
                self.returned.update(results)
                self.lowered.work.append(ir.Fallback(node, list(map(self.strided, operands)), results))
        outputs = map(self.access, graph.outputs)
        self.lowered.outputs = [output if output.is_whole else self.copy(output) for output in outputs]
        return self.lowered

    def generate(self, node: OpNode, operands: list[Access]) -> Access | None:
        op = node.op
        if not all(is_generated(symbol.dtype) and symbol.size for symbol in (*node.inputs, *node.outputs)):
            return None
        if op.view is not None:
            return self.view(operands[0], functools.partial(op.view, **node.params))
        try:
            return op.lower(self, *operands, **node.params) if op.lower else None
        except _NotGeneratedError:
            return None

    def allocate(self, symbol: Symbol) -> MemRef:
        constant = None if symbol.constant is None else np.array(symbol.constant, order="C", copy=None)
        buffer = MemRef(symbol.size, symbol.dtype, constant)
        self.accesses[symbol] = Access(buffer, Layout.dense(symbol.shape))
        return buffer

    def access(self, symbol: Symbol) -> Access:
        if symbol not in self.accesses:
            self.allocate(symbol)
        return self.accesses[symbol]

    def strided(self, access: Access) -> Access:
        """The same elements, in memory and with plain strides."""
        return self.copy(access) if access.buffer is POSITIONS or access.layout.is_rolled else access

    def add(self, loop: Loop, layout: Layout) -> Access:
        self.lowered.work.append(loop)
        if loop.is_per_row:
            self.per_row.add(loop.result)
        return Access(loop.result, layout)

    def free_layout(self) -> Layout:
        """For work that can write in any order: the one in which the result will be read."""
        shape = self.result.shape
        order = self.orders.get(self.result, range(len(shape)))
        return Layout.dense(tuple(shape[axis] for axis in order)).permute(np.argsort(order).tolist())

    def view(self, x: Access, change: Callable[[Layout], Any]) -> Access:
        x = self.copy(x) if change(x.layout) is None else x
        return Access(x.buffer, change(x.layout))

    def copy(self, x: Access) -> Access:
        if x not in self.copies:
            self.copies[x] = self.converted(x, x.dtype)
        return self.copies[x]

    def converted(self, x: Access, dtype: DType) -> Access:
        return self.pointwise("{0}", [x], [x.dtype], dtype, x.shape)

    def cast(self, x: Access) -> Access:
        return self.map(narrowing(x.dtype, self.result.dtype) or "{x}", {"x": x}, [x.dtype])

    def iota(self) -> Access:
        return Access(POSITIONS, Layout.dense(self.result.shape))

    def full(self, number: float) -> Access:
        dtype = self.result.dtype
        return Access(MemRef(1, dtype, np.array(number, dtype)), Layout(()).broadcast(self.result.shape))

    def gather(self, x: Access, indices: Sequence[Access], axis: int) -> Access:
        table, dtype = self.strided(x), self.result.dtype
        place, operands = _indexed(table.layout, indices, axis)
        expression, casts = from_memory(f"{{table}}[{place}]", dtype), [dtypes.int64] * len(operands)
        loop = Loop(expression, operands, casts, MemRef(self.result.size, dtype))
        loop.table, loop.start = table.buffer, table.layout.offset
        return self.add(loop, Layout.dense(self.result.shape))

    def scatter(self, x: Access, new: Access, indices: Sequence[Access], axis: int, *, adds: bool) -> Access:
        may_collide = any(math.prod(index.shape) > 1 for index in indices)
        _need(self.target.takes_turns or not may_collide)
        # Halves add up in float32.
        _need(not (adds and dtypes.is_half(x.dtype)))
        (table, layout), new, *indices = self.writable(x, new, *indices)
        place, operands = _indexed(layout, indices, axis, new)
        return self.add(self.write(table, place, operands, adds, may_collide=may_collide), layout)

    def update(self, x: Access | None, new: Access, window: Window, *, adds: bool = False) -> Access:
        table, layout = None, self.free_layout()
        if x is not None:
            (table, layout), new = self.writable(x, new)
        part = layout.slice(window)
        assert part is not None
        # The start is an argument, so that writes which differ only in that share their code.
        places = Access(POSITIONS, Layout(part.axes).squeeze())
        values = Access(new.buffer, new.layout.broadcast(part.shape).squeeze())
        return self.add(self.write(table, "{0}", [places, values], adds, start=part.offset), layout)

    def write(self, table: MemRef | None, place: str, operands: list[Access], adds: bool, **rest: Any) -> Loop:
        """The last operand is what is written. The others give its place, through the strides of `POSITIONS`."""
        dtype, new = self.result.dtype, f"{{{len(operands) - 1}}}"
        old = from_memory(f"{{table}}[{place}]", dtype)
        expression = expand("{W}{x} + {y}", dtype, {"x": old, "y": new}) if adds else new
        casts = [dtypes.int64] * (len(operands) - 1) + [dtype]
        return Loop(expression, operands, casts, MemRef(self.result.size, dtype), table=table, place=place, **rest)

    def writable(self, x: Access, *others: Access) -> list[Access]:
        """`x` in a buffer that it fills, and then the `others` apart from that."""
        # Only the op's own kernel can tell whether a fallback's result may be changed.
        _need(not (x.buffer in self.returned and self.node.overwrites))
        layout = self.free_layout()
        if not x.is_whole and (x.layout != layout or x.buffer is POSITIONS or x.buffer.size != self.result.size):
            source = x.layout.permute(self.orders.get(self.result, range(len(x.shape))))
            x = Access(self.converted(Access(x.buffer, source), x.dtype).buffer, layout)
        return [x, *(self.copy(other) if other.buffer is x.buffer else other for other in others)]

    def matmul(self, x: Access, y: Access, tf32: bool) -> Access:
        _need(self.target.takes_product(x, y))
        batch = self.result.shape[:-2]
        factors = [Access(b, at.broadcast(batch + at.shape[-2:])) for b, at in map(self.strided, (x, y))]
        factors = [each if self.target.takes_layout(each.layout) else self.copy(each) for each in factors]
        self.lowered.work.append(ir.Matmul(factors, [self.allocate(self.result)], tf32))
        return self.accesses[self.result]

    def custom_call(self, routine: object, *operands: Access, is_strided: bool = False) -> Access:
        node, dtype = self.node, self.result.dtype
        _need(self.target.has_routine(routine, node))
        layout = self.free_layout() if is_strided else Layout.dense(self.result.shape)
        if node.op.many_outputs:
            results = list(map(self.allocate, node.outputs))
            self.lowered.work.append(ir.CustomCall(routine, node, list(map(self.strided, operands)), results, layout))
            return Access(results[0], layout)
        wide = dtypes.accumulator(dtype)
        given = [x if x.dtype == wide else self.converted(x, wide) for x in operands]
        given = [self.strided(x) if is_strided or x.layout.is_dense else self.copy(x) for x in given]
        result = Access(MemRef(self.result.size, wide), layout)
        self.lowered.work.append(ir.CustomCall(routine, node, given, [result.buffer], layout))
        return result if wide == dtype else self.converted(result, dtype)

    def expression(self, scalar: Scalar | None, dtype: DType, words: Mapping[str, str]) -> str:
        if (template := for_kind(scalar, dtype)) is None:
            raise _NotGeneratedError
        return expand(template, dtype, words)

    def map(
        self,
        scalar: Scalar | None,
        operands: Mapping[str, Access | int],
        casts: Sequence[DType] = (),
        refused: Scalar | None = None,
    ) -> Access:
        arrays = {name: x for name, x in operands.items() if isinstance(x, Access)}
        words = {name: f"({x}LL)" for name, x in operands.items() if name not in arrays}
        words |= {name: f"{{{position}}}" for position, name in enumerate(arrays)}
        casts = casts or [self.result.dtype] * len(arrays)
        _need(all(map(is_generated, casts)))
        expression, condition = self.expression(scalar, casts[-1], words), for_kind(refused, casts[-1])
        check = Assertion(expand(condition, casts[-1], words), self.node) if condition else None
        shape = broadcast(self.node.op.name, *[x.shape for x in arrays.values()])
        layouts = [at if at.shape == shape else at.broadcast(shape) for _, at in arrays.values()]
        # Along an axis that every operand repeats, the result is computed once and repeated too.
        varies = [any(layout.axes[i].stride for layout in layouts) for i in range(len(shape))]
        if not all(varies):
            layouts = [
                Layout(tuple(a if v else Axis(1, 0) for a, v in zip(at.axes, varies, strict=True)), at.offset)
                for at in layouts
            ]
        narrowed = [Access(x.buffer, at) for x, at in zip(arrays.values(), layouts, strict=True)]
        result = self.pointwise(expression, narrowed, casts, self.result.dtype, narrowed[0].shape, check)
        return result if result.shape == shape else Access(result.buffer, result.layout.broadcast(shape))

    def pointwise(
        self,
        expression: str,
        operands: Sequence[Access],
        casts: Sequence[DType],
        dtype: DType,
        shape: Shape,
        check: Assertion | None = None,
    ) -> Access:
        result = MemRef(math.prod(shape), dtype)
        squeezed = [Access(buffer, layout.squeeze()) for buffer, layout in operands]
        is_per_row = any(buffer in self.per_row and buffer.size == result.size for buffer, _ in operands)
        return self.add(Loop(expression, squeezed, casts, result, check, is_per_row=is_per_row), Layout.dense(shape))

    def reduce(self, combine: Scalar, identity: float, x: Access, axes: Sequence[int]) -> Access:
        output, shape = self.result, x.shape
        expression = self.expression(combine, output.dtype, {"x": "{0}", "y": "{1}"})
        folded = [axis for axis in axes if shape[axis] != 1]
        kept = [axis for axis, length in enumerate(shape) if length != 1 and axis not in folded]
        if not folded:
            return self.pointwise(expression, [self.full(identity), x], [output.dtype] * 2, output.dtype, output.shape)
        # The last axis stays last, since loops along it are the ones that vectorise.
        fold = Fold.ALL if not kept else Fold.TRAILING if folded[-1] > kept[-1] else Fold.LEADING
        layout = x.layout.permute(folded + kept if fold is Fold.LEADING else kept + folded)
        loop = Loop(expression, [Access(x.buffer, layout)], [output.dtype], MemRef(output.size, output.dtype))
        loop.fold, loop.identity, loop.is_per_row = fold, identity, fold is Fold.TRAILING
        return self.add(loop, Layout.dense(output.shape))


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
