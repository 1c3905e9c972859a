"""Graphs of the first release, in which the gradient of a variable's read never went into what was assigned to it.

Such a read stood in for the variable's first one. That now leads to what an earlier call assigned, so it is rewritten.
"""

from collections.abc import Sequence
from typing import final

from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.cell import Cell, Itself
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, bodies_in
from tensorrt_lite._ops.gradient_control import STAND_IN
from tensorrt_lite._tracing.recording import InputSource


def _cuts_assignments(node: OpNode) -> bool:
    """Whether this is a branch or a loop that takes a variable twice: first for its gradient, and then as state."""
    graphs = [body.graph for body in bodies_in(node.params)]
    return any(x.op is STAND_IN and set(x.inputs) <= set(graph.inputs) for graph in graphs for x in graph.nodes)


@final
class _Upgrader:
    def __init__(self, cells: dict[Symbol, Cell]) -> None:
        self._cells = cells
        # The variables that a derivative flows to each symbol from.
        self._stems = {symbol: {cell} for symbol, cell in cells.items()}
        # The variable that each symbol is a read of.
        self._reads = dict(cells)
        self.themselves: dict[Cell, Symbol] = {}
        self.nodes: list[OpNode] = []

    def _itself(self, cell: Cell, like: Symbol) -> Symbol:
        return self.themselves.setdefault(cell, Symbol(cell, cell.device, like.trace))

    def content(self, written: Symbol, cell: Cell, near: OpNode) -> Symbol:
        """What a tracer now makes of a write. See `Tracer._as_content`."""
        if cell in self._stems.get(written, ()) or cell.dtype.kind not in INEXACT_KINDS:
            return written
        both, content = (Symbol(cell, near.device, written.trace) for _ in range(2))
        self.nodes.append(
            OpNode(REGISTRY["add"], (written, self._itself(cell, written)), {}, (both,), near.device, near.site)
        )
        self.nodes.append(OpNode(STAND_IN, (written, both), {}, (content,), near.device, near.site))
        self._stems[content] = {cell, *self._stems.get(written, ())}
        return content

    def add(self, node: OpNode) -> None:
        inputs, cut = list(node.inputs), set()
        if node.op is STAND_IN and (cell := self._cells.get(inputs[1])) is not None:
            inputs[1], self._reads[node.outputs[0]] = self.content(inputs[0], cell, node), cell
        elif _cuts_assignments(node):
            for place, x in enumerate(node.inputs):
                if x in self._reads and self._reads[x] in map(self._reads.get, node.inputs[place + 1 :]):
                    inputs[place] = self._itself(self._reads[x], x)
                    cut.add(self._reads[x])
        node.inputs = tuple(inputs)
        moving = [self._stems.get(x, ()) for place, x in enumerate(inputs) if node.op.differentiates(place)]
        self._stems |= {y: set().union(*moving) - cut for y in node.outputs if y.dtype.kind in INEXACT_KINDS}
        self.nodes.append(node)


def with_assignments_followed(
    graph: OpGraph, sources: Sequence[InputSource], updated: Sequence[Cell]
) -> tuple[OpGraph, list[InputSource]]:
    """The last outputs are the new values of `updated`. A graph of a later release stays as it is."""
    if not updated or not graph.nodes:
        return graph, list(sources)
    rewriter = _Upgrader({x: cell for x, (kind, cell) in zip(graph.inputs, sources, strict=True) if kind == "cell"})
    for node in graph.nodes:
        rewriter.add(node)
    pairs = zip(graph.outputs[-len(updated) :], updated, strict=True)
    outputs = [*graph.outputs[: -len(updated)], *[rewriter.content(y, cell, graph.nodes[-1]) for y, cell in pairs]]
    more: list[InputSource] = [("cell", Itself(cell)) for cell in rewriter.themselves]
    return OpGraph([*graph.inputs, *rewriter.themselves.values()], rewriter.nodes, outputs), [*sources, *more]
