"""Graphs of the first release, in which the gradient of a variable's read never went into what was assigned to it.

Such a read stood in for the variable's first one. That now leads to what an earlier call assigned, so it is rewritten.
"""

from collections.abc import Sequence

from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.cell import Cell, Itself
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, bodies_in
from tensorrt_lite._ops.gradient_control import STAND_IN
from tensorrt_lite._tracing.call.routine import InputSource


def _cuts_assignments(node: OpNode) -> bool:
    """Whether this is a branch or a loop that takes a variable twice: first for its gradient, and then as state."""
    graphs = [body.graph for body in bodies_in(node.params)]
    return any(x.op is STAND_IN and set(x.inputs) <= set(graph.inputs) for graph in graphs for x in graph.nodes)


def with_assignments_followed(
    graph: OpGraph, sources: Sequence[InputSource], updated: Sequence[Cell]
) -> tuple[OpGraph, list[InputSource]]:
    """The last outputs are the new values of `updated`. A graph of a later release stays as it is."""
    if not updated or not graph.nodes:
        return graph, list(sources)
    cells = {x: cell for x, (kind, cell) in zip(graph.inputs, sources, strict=True) if kind == "cell"}
    # The variables that a derivative flows to each symbol from, and the variable that each symbol is a read of.
    stems, reads = {symbol: {cell} for symbol, cell in cells.items()}, dict(cells)
    themselves: dict[Cell, Symbol] = {}
    nodes: list[OpNode] = []

    def itself(cell: Cell, like: Symbol) -> Symbol:
        return themselves.setdefault(cell, Symbol(cell, cell.device, like.trace))

    def as_content(written: Symbol, cell: Cell, near: OpNode) -> Symbol:
        """What a tracer now makes of a write. See `Tracer._as_content`."""
        if cell in stems.get(written, ()) or cell.dtype.kind not in INEXACT_KINDS:
            return written
        both, content = (Symbol(cell, near.device, written.trace) for _ in range(2))
        nodes.append(OpNode(REGISTRY["add"], (written, itself(cell, written)), {}, (both,), near.device, near.site))
        nodes.append(OpNode(STAND_IN, (written, both), {}, (content,), near.device, near.site))
        stems[content] = {cell, *stems.get(written, ())}
        return content

    for node in graph.nodes:
        inputs, cut = list(node.inputs), set()
        if node.op is STAND_IN and (cell := cells.get(inputs[1])) is not None:
            inputs[1], reads[node.outputs[0]] = as_content(inputs[0], cell, node), cell
        elif _cuts_assignments(node):
            for place, x in enumerate(node.inputs):
                if x in reads and reads[x] in map(reads.get, node.inputs[place + 1 :]):
                    inputs[place] = itself(reads[x], x)
                    cut.add(reads[x])
        node.inputs = tuple(inputs)
        moving = [stems.get(x, ()) for place, x in enumerate(inputs) if node.op.differentiates(place)]
        stems |= {y: set().union(*moving) - cut for y in node.outputs if y.dtype.kind in INEXACT_KINDS}
        nodes.append(node)
    pairs = zip(graph.outputs[-len(updated) :], updated, strict=True)
    outputs = [*graph.outputs[: -len(updated)], *[as_content(y, cell, graph.nodes[-1]) for y, cell in pairs]]
    more: list[InputSource] = [("cell", Itself(cell)) for cell in themselves]
    return OpGraph([*graph.inputs, *themselves.values()], nodes, outputs), [*sources, *more]
