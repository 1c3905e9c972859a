"""From a graph to work on buffers. Views disappear here: they become the strides that work reads through."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._compiler.loops import gather_scatter
from tensorrt_lite._compiler.loops.scalars import expand, is_generated, narrowing
from tensorrt_lite._compiler.loops.work import (
    POSITIONS,
    Access,
    Buffer,
    Check,
    Fallback,
    Fold,
    Handwritten,
    Loop,
    Lowered,
    Product,
)
from tensorrt_lite._compiler.passes.donation import write_in_place
from tensorrt_lite._ir.graph import Graph, Node, Symbol
from tensorrt_lite._ops.creation import IOTA
from tensorrt_lite._ops.elementwise.logic import CAST
from tensorrt_lite._ops.families import Elementwise, Reduction, for_kind
from tensorrt_lite._ops.handles.views import COMPACT
from tensorrt_lite._ops.indexing.gather_scatter import ADD_AT, GATHER, SCATTER
from tensorrt_lite._ops.linalg.products import MATMUL
from tensorrt_lite._ops.nn.convolution import CONVOLVE
from tensorrt_lite._ops.shape.shaping import ADD_TO_WINDOW, CONCAT, EMBED, PERMUTE, UPDATE, window_along

# Each part takes a kernel.
MAX_JOINED_PARTS = 16
_WRITES = (UPDATE, ADD_TO_WINDOW, SCATTER, ADD_AT)


class Multiplier(NamedTuple):
    """What a target's matrix product takes. Other products fall back, and other layouts are copied first."""

    takes_product: Callable[[Node], bool]
    takes_layout: Callable[[Layout], bool]


def lower(
    graph: Graph,
    multiplier: Multiplier,
    has_kernel: Callable[[Node], bool] = lambda node: False,
    *,
    takes_turns: bool = True,
) -> Lowered:
    """`takes_turns` says whether the target can run a loop one point after another, as a scatter needs."""
    lowered = _Lowering(multiplier, has_kernel, takes_turns).run(graph)
    write_in_place(lowered)
    return lowered


class _Lowering:
    def __init__(self, multiplier: Multiplier, has_kernel: Callable[[Node], bool], takes_turns: bool) -> None:
        self.multiplier = multiplier
        self.has_kernel = has_kernel
        self.takes_turns = takes_turns
        self.returned: set[Buffer] = set()
        self.orders: dict[Symbol, tuple[int, ...]] = {}
        self.lowered = Lowered()
        self.accesses: dict[Symbol, Access] = {}
        self.copies: dict[Access, Access] = {}
        self.per_row: set[Buffer] = set()

    def run(self, graph: Graph) -> Lowered:
        self.lowered.inputs = [self.allocate(symbol) for symbol in graph.inputs]
        self.orders = {node.inputs[0]: node.params["order"] for node in graph.nodes if node.op is PERMUTE}
        for node in reversed(graph.nodes):
            if node.op in _WRITES and node.outputs[0] in self.orders:
                self.orders[node.inputs[0]] = self.orders[node.outputs[0]]
        for node in graph.nodes:
            operands = [self.access(symbol) for symbol in node.inputs]
            symbols = (*node.inputs, *node.outputs)
            is_native = all(is_generated(symbol.dtype) and symbol.size for symbol in symbols)
            if is_native and (result := self.generate(node, operands)) is not None:
                self.accesses[node.outputs[0]] = result
            else:
                results = [self.allocate(output) for output in node.outputs]
                self.returned.update(results)
                self.lowered.work.append(Fallback(node, list(map(self.strided, operands)), results))
        outputs = map(self.access, graph.outputs)
        self.lowered.outputs = [output if output.is_whole else self.copy(output) for output in outputs]
        return self.lowered

    def allocate(self, symbol: Symbol) -> Buffer:
        constant = None if symbol.constant is None else np.array(symbol.constant, order="C", copy=None)
        buffer = Buffer(symbol.size, symbol.dtype, constant)
        self.accesses[symbol] = Access(buffer, Layout.dense(symbol.shape))
        return buffer

    def access(self, symbol: Symbol) -> Access:
        if symbol not in self.accesses:
            self.allocate(symbol)
        return self.accesses[symbol]

    def strided(self, access: Access) -> Access:
        """The same elements, in memory and with plain strides."""
        return self.copy(access) if access.buffer is POSITIONS or access.layout.is_rolled else access

    def copy(self, access: Access) -> Access:
        if access not in self.copies:
            dtype = access.buffer.dtype
            self.copies[access] = self.map("{0}", [access], [dtype], dtype, access.layout.shape)
        return self.copies[access]

    def generate(self, node: Node, operands: list[Access]) -> Access | None:
        op, output = node.op, node.outputs[0]
        if op is IOTA:
            return Access(POSITIONS, Layout.dense(output.shape))
        if op.view is not None:
            (source,) = operands
            if op.view(source.layout, **node.params) is None:
                source = self.copy(source)
            return Access(source.buffer, op.view(source.layout, **node.params))
        if op is COMPACT:
            return self.copy(operands[0])
        if op is GATHER:
            return self.add(
                gather_scatter.gather(node, self.strided(operands[0]), operands[1:]), Layout.dense(output.shape)
            )
        if op is CONCAT:
            return self.concat(node, operands)
        if op is EMBED:
            zeros = Access(Buffer(1, output.dtype, np.zeros((), output.dtype)), Layout(()).broadcast(output.shape))
            return self.write(node, zeros, operands)
        if op in _WRITES:
            return self.write(node, operands[0], operands[1:])
        if isinstance(op, Elementwise):
            return self.elementwise(node, op, operands)
        if isinstance(op, Reduction):
            return self.reduction(node, op, operands[0])
        if op is MATMUL and self.multiplier.takes_product(node):
            batch = output.shape[:-2]
            factors = [Access(b, at.broadcast(batch + at.shape[-2:])) for b, at in map(self.strided, operands)]
            factors = [x if self.multiplier.takes_layout(x.layout) else self.copy(x) for x in factors]
            self.lowered.work.append(Product(factors, [self.allocate(output)], node.params["tf32"]))
            return self.accesses[output]
        return self.handwritten(node, operands) if self.has_kernel(node) else None

    def add(self, loop: Loop, layout: Layout) -> Access:
        self.lowered.work.append(loop)
        return Access(loop.result, layout)

    def layout_for(self, symbol: Symbol) -> Layout:
        """For work that can write in any order: the one in which `symbol` will be read."""
        order = self.orders.get(symbol, range(len(symbol.shape)))
        return Layout.dense(tuple(symbol.shape[axis] for axis in order)).permute(np.argsort(order).tolist())

    def concat(self, node: Node, operands: list[Access]) -> Access | None:
        if len(operands) > MAX_JOINED_PARTS:
            return None
        output, axis = node.outputs[0], node.params["axis"]
        layout, table = self.layout_for(output), None
        for part, start in zip(operands, node.params["starts"], strict=False):
            window = window_along(output.shape, axis, start, part.layout.shape[axis])
            joined = self.add(gather_scatter.write_to_window(output, table, layout, window, part, adds=False), layout)
            table = joined.buffer
        return joined

    def write(self, node: Node, old: Access, operands: list[Access]) -> Access | None:
        output, adds = node.outputs[0], node.op in (ADD_TO_WINDOW, ADD_AT)
        has_indices = node.op in (SCATTER, ADD_AT)
        if has_indices and gather_scatter.may_collide(operands[1:]) and not self.takes_turns:
            return None
        # Halves add up in float32. Only the op's own kernel can tell whether a fallback's result may be changed.
        if (node.op is ADD_AT and dtypes.is_half(output.dtype)) or (old.buffer in self.returned and node.overwrites):
            return None
        layout = self.layout_for(output)
        if old.is_whole or (old.layout == layout and old.buffer is not POSITIONS and old.buffer.size == output.size):
            table, layout = old
        else:
            source = old.layout.permute(self.orders.get(output, range(len(output.shape))))
            table = self.map("{0}", [Access(old.buffer, source)], [output.dtype], output.dtype, source.shape).buffer
        new, *indices = (self.copy(x) if x.buffer is table else x for x in operands)
        if has_indices:
            return self.add(gather_scatter.scatter(node, Access(table, layout), new, indices, adds=adds), layout)
        return self.add(
            gather_scatter.write_to_window(output, table, layout, node.params["window"], new, adds=adds), layout
        )

    def handwritten(self, node: Node, operands: list[Access]) -> Access:
        output = node.outputs[0]
        if node.op.many_outputs:
            results = list(map(self.allocate, node.outputs))
            layout = self.accesses[output].layout
            self.lowered.work.append(Handwritten(node, list(map(self.strided, operands)), results, layout))
            return self.accesses[output]
        wide, shape = dtypes.accumulator(output.dtype), output.shape
        if node.op is CONVOLVE:
            layout = self.layout_for(output)
            operands = [self.strided(self.cast(x, wide)) for x in operands]
        else:
            layout = Layout.dense(shape)
            operands = [x if x.layout.is_dense else self.copy(x) for x in (self.cast(x, wide) for x in operands)]
        result = Buffer(output.size, wide)
        self.lowered.work.append(Handwritten(node, operands, [result], layout))
        return self.cast(Access(result, layout), output.dtype)

    def cast(self, x: Access, dtype: DType) -> Access:
        return x if x.buffer.dtype == dtype else self.map("{0}", [x], [x.buffer.dtype], dtype, x.layout.shape)

    def elementwise(self, node: Node, op: Elementwise, operands: list[Access]) -> Access | None:
        *casts, dtype = op.loop(tuple(symbol.dtype for symbol in node.inputs), node.params)
        common = casts[-1]
        expression = (op is CAST and narrowing(common, dtype)) or for_kind(op.scalar, common)
        # NumPy compares signed with unsigned 64-bit integers exactly, which C does not.
        is_mixed = op.ufunc is not None and len(set(casts)) > 1
        if expression is None or is_mixed or not all(map(is_generated, casts)):
            return None
        names = {name: f"{{{position}}}" for position, name in enumerate(op.input_names)}
        numbers = {name: f"({value}LL)" for name, value in node.params.items() if type(value) is int}
        words = numbers | names
        condition = op.refuses and for_kind(op.refuses.condition, common)
        check = Check(expand(condition, common, words), node) if condition else None
        shape = node.outputs[0].shape
        layouts = [at if at.shape == shape else at.broadcast(shape) for _, at in operands]
        # Along an axis that every operand repeats, the result is computed once and repeated too.
        varies = [any(layout.axes[i].stride for layout in layouts) for i in range(len(shape))]
        if not all(varies):
            layouts = [
                Layout(tuple(a if v else Axis(1, 0) for a, v in zip(at.axes, varies, strict=True)), at.offset)
                for at in layouts
            ]
        narrowed = [Access(buffer, at) for (buffer, _), at in zip(operands, layouts, strict=True)]
        domain = narrowed[0].layout.shape
        result = self.map(expand(expression, common, words), narrowed, casts, dtype, domain, check)
        return result if domain == shape else Access(result.buffer, result.layout.broadcast(shape))

    def map(
        self,
        expression: str,
        operands: Sequence[Access],
        casts: Sequence[DType],
        dtype: DType,
        shape: Shape,
        check: Check | None = None,
    ) -> Access:
        result = Buffer(math.prod(shape), dtype)
        squeezed = [Access(buffer, layout.squeeze()) for buffer, layout in operands]
        is_per_row = any(buffer in self.per_row and buffer.size == result.size for buffer, _ in operands)
        if is_per_row:
            self.per_row.add(result)
        domain = squeezed[0].layout.shape
        self.lowered.work.append(Loop(expression, squeezed, casts, result, domain, check, is_per_row=is_per_row))
        return Access(result, Layout.dense(shape))

    def reduction(self, node: Node, op: Reduction, operand: Access) -> Access | None:
        output, shape = node.outputs[0], operand.layout.shape
        combine = for_kind(op.combine, output.dtype)
        folded = [axis for axis in node.params["axes"] if shape[axis] != 1]
        kept = [axis for axis, length in enumerate(shape) if length != 1 and axis not in folded]
        if combine is None:
            return None
        identity, expression = op.identity(output.dtype), expand(combine, output.dtype, {"x": "{0}", "y": "{1}"})
        if not folded:
            start = Access(Buffer(1, output.dtype, np.array(identity, output.dtype)), Layout(()).broadcast(shape))
            total = self.map(expression, [start, operand], [output.dtype] * 2, output.dtype, shape)
            return Access(total.buffer, Layout.dense(output.shape))
        # The last axis stays last, since loops along it are the ones that vectorise.
        fold = Fold.ALL if not kept else Fold.TRAILING if folded[-1] > kept[-1] else Fold.LEADING
        layout = operand.layout.permute(folded + kept if fold is Fold.LEADING else kept + folded)
        result = self.allocate(output)
        if fold is Fold.TRAILING:
            self.per_row.add(result)
        loop = Loop(expression, [Access(operand.buffer, layout)], [output.dtype], result, layout.shape)
        loop.fold, loop.identity, loop.is_per_row = fold, identity, fold is Fold.TRAILING
        self.lowered.work.append(loop)
        return self.accesses[output]
