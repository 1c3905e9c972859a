"""Cutting from a graph the part that some fetches need, given some feeds."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, final

from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.eager import EAGER, fail_together
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, finished
from tensorrt_lite._runtime.device import Device

# What can be fetched or fed: a tensor of the graph, or a variable.
Target: TypeAlias = Symbol | Cell


@final
@dataclasses.dataclass(slots=True, eq=False)
class Draw:
    """One use of a generator: its state before, and what that becomes."""

    cell: Cell
    before: Symbol
    after: Symbol | None = None


class Sources(NamedTuple):
    """Where a graph's symbols come from. A placeholder is in neither table."""

    nodes: Sequence[OpNode]
    makers: dict[Symbol, int]
    inputs: dict[Symbol, Cell | Value | Draw]


class UnfedError(Exception):
    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol


class PrunedGraph(NamedTuple):
    """The outputs of `graph` are what was wanted, and then the new values of the `written`."""

    graph: OpGraph
    # For each input: a tensor or variable that is fed, a variable that is read, or a fixed value.
    origins: list[Target | Value]
    written: list[Cell]
    cells: list[Cell]

    def run(
        self, call: Callable[[list[Value]], Sequence[Value]], feeds: Mapping[Target, Value], scope: Scope
    ) -> Sequence[Value]:
        """All the outputs. `call` computes them from the inputs."""
        with Locked(self.cells):
            inputs = [
                x if isinstance(x, Value) else x.snapshot() if isinstance(x, Cell) and x not in feeds else feeds[x]
                for x in self.origins
            ]
            if self.written:
                outputs = fail_together(call(inputs), scope)
                EAGER.write(self.written, outputs[-len(self.written) :], scope)
                return outputs
        # With nothing to commit, other threads need not wait for the variables.
        return call(inputs)


def _needed(sources: Sources, ends: Sequence[Symbol], fed: set[Target]) -> tuple[list[OpNode], list[Draw]]:
    """The nodes and the draws that `ends` depend on, in the order in which they were recorded."""
    positions: set[int] = set()
    draws: list[tuple[int, Draw]] = []
    seen, stack = set(fed), list(ends)
    while stack:
        if (symbol := stack.pop()) in seen or symbol.constant is not None:
            continue
        seen.add(symbol)
        if symbol in sources.makers:
            positions.add(sources.makers[symbol])
            stack += sources.nodes[sources.makers[symbol]].inputs
        elif symbol not in sources.inputs:
            raise UnfedError(symbol)
        elif isinstance(draw := sources.inputs[symbol], Draw) and draw.after is not None:
            draws.append((sources.makers[draw.after], draw))
            stack.append(draw.after)
    draws.sort(key=lambda pair: pair[0])
    return [sources.nodes[position] for position in sorted(positions)], [draw for _, draw in draws]


def prune(
    sources: Sources, wanted: Sequence[Target], writes: Mapping[Cell, Symbol], fed: Sequence[Target], fallback: Device
) -> PrunedGraph:
    cut = set(fed)
    nodes, draws = _needed(sources, [x for x in (*wanted, *writes.values()) if isinstance(x, Symbol)], cut)
    written, chained = dict(writes), {}
    for draw in draws:
        assert draw.after is not None
        if draw.cell in written:
            chained[draw.before] = written[draw.cell]
        written[draw.cell] = draw.after
    inputs: dict[Target | Value, Symbol] = {}

    def resolved(target: Target) -> Symbol:
        origin: Target | Value | Draw = target
        if isinstance(target, Symbol) and target not in cut:
            if target in chained:
                return resolved(chained[target])
            if target not in sources.inputs:
                return target
            origin = sources.inputs[target]
        origin = origin.cell if isinstance(origin, Draw) else origin
        if origin not in inputs:
            inputs[origin] = Symbol(origin, origin.device or (fallback if origin in cut else None))
        return inputs[origin]

    nodes = [dataclasses.replace(node, inputs=tuple(map(resolved, node.inputs))) for node in nodes]
    outputs = list(map(resolved, (*wanted, *written.values())))
    cells = {x for x in (*inputs, *written) if isinstance(x, Cell)}
    return PrunedGraph(
        finished(list(inputs.values()), nodes, outputs, fallback), list(inputs), list(written), list(cells)
    )
