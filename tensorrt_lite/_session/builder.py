"""The recorder behind a public `Graph`: it names what it records, stays open, and serves many threads.

Any part of such a graph may be run alone, so its effects cannot hang on program order as a function's do. A
variable is read as it was when the run began, and written only by an `Update`. Each draw reads a state of its own,
and a run chains the draws that it needs.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias, final

from tensorrt_lite._base.blocks import block_variable
from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.eager import EAGER, fail_together
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OfUsersGraph, OpGraph, OpNode, Symbol, finished
from tensorrt_lite._ir.recorder import GraphRecorder, interpret
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, StateError, TracingError

# What can be fetched or fed: a tensor of the graph, or a variable.
Target: TypeAlias = Symbol | Cell


@final
@dataclasses.dataclass(slots=True, eq=False)
class Draw:
    """One use of a generator: its state before, and what that becomes."""

    cell: Cell
    before: Symbol
    after: Symbol | None = None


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


@final
class Update:
    """Changes to variables, which are made when this is fetched. `Graph.update` gives it."""

    __slots__ = ("_builder", "_is_complete", "_name", "_writes")

    def __init__(self, builder: "GraphBuilder", name: str) -> None:
        self._builder, self._name = builder, name
        self._writes: dict[Cell, Symbol] = {}
        self._is_complete = False

    @property
    def name(self) -> str:
        """The name by which it can be fetched."""
        return self._name

    def __repr__(self) -> str:
        return f"<update {self._name!r}>"


open_update: ContextVar[Update | None] = block_variable("update", None)


@final
class GraphBuilder(GraphRecorder):
    def __init__(self) -> None:
        super().__init__()
        self._token = OfUsersGraph()
        self.lock = new_lock()
        self.is_finalized = False
        self.outputs: Sequence[Symbol] = ()
        self.names: dict[Symbol | OpNode, str] = {}
        # Every name that was ever given. That of a node with several outputs stands for the node.
        self.named: dict[str, Symbol | OpNode | Update] = {}
        self.updates: list[Update] = []
        # By the ids of their handles, which a write gives other symbols.
        self.placeholders: dict[int, tuple[Tensor, Symbol]] = {}
        self.variables: dict[Cell, Symbol] = {}
        self.sites: dict[Symbol, CallSite] = {}
        # Where symbols come from: a node, by its position, or an input's source. A placeholder is in neither table.
        self.makers: dict[Symbol, int] = {}
        self.sources: dict[Symbol, Cell | Value | Draw] = {}
        self._suffixes: dict[str, int] = {}
        self._open_draws: dict[Cell, Draw] = {}

    def hold(self, graph: OpGraph) -> None:
        """Be the finished graph of a program or a body."""
        for position, symbol in enumerate(graph.inputs):
            self.give_name(symbol, f"x{position}")
        self.inputs, self.nodes = list(graph.inputs), list(graph.nodes)
        for position in range(len(graph.nodes)):
            self._enter_node(position)
        self.outputs, self.is_finalized = graph.outputs, True

    def snapshot(self) -> OpGraph:
        with self.lock:
            return OpGraph(list(self.inputs), list(self.nodes), self.outputs)

    def check_open(self) -> None:
        if self.is_finalized:
            raise StateError("This graph is finalized, and cannot be changed. Build on a new Graph.")

    # Names

    def free_name(self, wish: str) -> str:
        name = wish
        while name in self.named:
            self._suffixes[wish] = self._suffixes.get(wish, 0) + 1
            name = f"{wish}_{self._suffixes[wish]}"
        return name

    def give_name(self, thing: Symbol | OpNode, wish: str) -> str:
        name = self.names[thing] = self.free_name(wish)
        self.named[name] = thing
        return name

    def _enter_node(self, position: int) -> None:
        node = self.nodes[position]
        self.makers.update(dict.fromkeys(node.outputs, position))
        if len(node.outputs) == 1:
            self.names[node] = self.give_name(node.outputs[0], node.op.name)
            return
        name = self.give_name(node, node.op.name)
        for place, output in enumerate(node.outputs):
            self.give_name(output, f"{name}.{place}")

    # Inputs and ops

    def add_input(self, like: Shaped, device: Device | None, wish: str, source: Cell | Value | None = None) -> Symbol:
        """With no `source`, it has to be fed."""
        with self.lock:
            self.check_open()
            symbol: Symbol = self.placeholder(like, device).data
            self.give_name(symbol, wish)
            if source is None:
                self.sites[symbol] = call_site()
            else:
                self.sources[symbol] = source
            return symbol

    def symbol_of(self, value: Value) -> Symbol:
        with self.lock:
            is_placed_data = type(value.recalled()) is not Symbol and value.device is not None
            if is_placed_data and value not in self.captures:
                self.captures[value] = self.add_input(value, value.device, "tensor", Value(value.data, value.device))
            return super().symbol_of(value)

    def add(self, op: Op, inputs: Sequence[Symbol], params: Params, device: Device) -> tuple[Symbol, ...]:
        with self.lock:
            self.check_open()
            outputs = super().add(op, inputs, params, device)
            self._enter_node(len(self.nodes) - 1)
            return outputs

    def note_exit(self, value: Value, how: str) -> None:
        if self.owns(value):
            raise TracingError(
                f"{how} needs the numbers of a graph's tensor ({describe(value)}), which only Session.run gives. To "
                "choose by a tensor use where or cond; to loop on one, while_loop or scan."
            )

    def note_write(self, tensor: Tensor) -> None:
        if not self.owns(tensor._value):
            raise TracingError(
                f"A graph cannot write to a tensor that was made outside it ({describe(tensor)}). Write to a copy, "
                "or use a Variable."
            )

    # State

    def _update(self) -> Update | None:
        update = open_update.get()
        return update if update is not None and update._builder is self and not update._is_complete else None

    def _input_for(self, cell: Cell) -> Symbol:
        with self.lock:
            if cell not in self.variables:
                self.variables[cell] = self.add_input(cell, cell.device, "variable", cell)
            return self.variables[cell]

    def content_of(self, cell: Cell) -> Symbol | None:
        update = self._update()
        return None if update is None else update._writes.get(cell)

    def read(self, cell: Cell) -> Value:
        cell = cell.base
        with self.lock:
            if cell.device is None:
                if cell not in self._open_draws:
                    symbol = self.add_input(cell, None, "random_state", cell)
                    self._open_draws[cell] = self.sources[symbol] = Draw(cell, symbol)
                return Value(self._open_draws[cell].before, None)
            symbol = self.content_of(cell) or self._input_for(cell)
            return Value(symbol, symbol.device)

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        self.check_open()
        update = self._update()
        for cell, value in zip(cells, values, strict=True):
            symbol = self.symbol_of(value)
            if cell.is_empty:
                self._initialise(cell, symbol)
            elif cell in self._open_draws:
                self._open_draws.pop(cell).after = symbol
            elif cell.device is None:
                raise TracingError("A generator cannot be seeded inside a graph. Seed it before Session.run.")
            elif update is not None:
                self._input_for(cell)
                update._writes[cell] = symbol
            else:
                raise TracingError(
                    f"A variable ({describe(cell)}) is changed inside a graph, where only what is fetched runs. Change "
                    "it inside `with graph.update() as update:`, and fetch `update`."
                )

    def _initialise(self, cell: Cell, symbol: Symbol) -> None:
        """Give a variable that is made inside the graph its first value now, so that it needs no initializer."""
        try:
            part = self.prune([], {cell: symbol}, [])
        except UnfedError as unfed:
            raise ArgumentError(
                f"A new variable's first value depends on the placeholder {self.names[unfed.symbol]!r}. Give it "
                "another, and assign this one inside `with graph.update():`."
            ) from None
        with Override(interpreter=EAGER):
            part.run(lambda inputs: interpret(part.graph, inputs), {}, current_scope())

    # Cutting out the part that some fetches need, given some feeds

    def _needed(self, ends: Sequence[Symbol], fed: set[Target]) -> tuple[list[OpNode], list[Draw]]:
        """The nodes and the draws that `ends` depend on, in the order in which they were recorded."""
        positions: set[int] = set()
        draws: list[tuple[int, Draw]] = []
        seen, stack = set(fed), list(ends)
        while stack:
            if (symbol := stack.pop()) in seen or symbol.constant is not None:
                continue
            seen.add(symbol)
            if symbol in self.makers:
                positions.add(self.makers[symbol])
                stack += self.nodes[self.makers[symbol]].inputs
            elif symbol not in self.sources:
                raise UnfedError(symbol)
            elif isinstance(draw := self.sources[symbol], Draw) and draw.after is not None:
                draws.append((self.makers[draw.after], draw))
                stack.append(draw.after)
        draws.sort(key=lambda pair: pair[0])
        return [self.nodes[position] for position in sorted(positions)], [draw for _, draw in draws]

    def prune(self, wanted: Sequence[Target], writes: Mapping[Cell, Symbol], fed: Sequence[Target]) -> PrunedGraph:
        cut, fallback = set(fed), current_scope().settings.device
        with self.lock:
            nodes, draws = self._needed([x for x in (*wanted, *writes.values()) if isinstance(x, Symbol)], cut)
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
                if target not in self.sources:
                    return target
                origin = self.sources[target]
            origin = origin.cell if isinstance(origin, Draw) else origin
            if origin not in inputs:
                inputs[origin] = Symbol(origin, origin.device or (fallback if origin in cut else None))
            return inputs[origin]

        nodes = [dataclasses.replace(node, inputs=tuple(map(resolved, node.inputs))) for node in nodes]
        outputs = list(map(resolved, (*wanted, *written.values())))
        cells = {x for x in (*inputs, *written) if isinstance(x, Cell)}
        graph = finished(list(inputs.values()), nodes, outputs, fallback)
        return PrunedGraph(graph, list(inputs), list(written), list(cells))
