"""The recorder behind a public `Graph`: it names what it records, stays open, and serves many threads.

Any part of such a graph may be run alone, so its effects cannot hang on program order as a function's do. A
variable is read as it was when the run began, and written only by an `Update`. Each draw reads a state of its own,
and a run chains the draws that it needs.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import final

from tensorrt_lite._base.blocks import block_variable
from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OfUsersGraph, OpGraph, OpNode, Symbol
from tensorrt_lite._ir.recorder import GraphRecorder, interpret
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._session.pruning import Draw, PrunedGraph, Sources, UnfedError, prune
from tensorrt_lite.errors import ArgumentError, StateError, TracingError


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
        self.sources = Sources(self.nodes, {}, {})
        self._suffixes: dict[str, int] = {}
        self._open_draws: dict[Cell, Draw] = {}

    @classmethod
    def holding(cls, graph: OpGraph) -> "GraphBuilder":
        """A finished one, with the nodes of a program or a body."""
        builder = cls()
        for position, symbol in enumerate(graph.inputs):
            builder.give_name(symbol, f"x{position}")
        builder.inputs.extend(graph.inputs)
        builder.nodes.extend(graph.nodes)
        for position in range(len(graph.nodes)):
            builder._enter_node(position)
        builder.outputs, builder.is_finalized = graph.outputs, True
        return builder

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
        self.sources.makers.update(dict.fromkeys(node.outputs, position))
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
                self.sources.inputs[symbol] = source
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
                    self._open_draws[cell] = self.sources.inputs[symbol] = Draw(cell, symbol)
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

    def prune(
        self, wanted: Sequence[Symbol | Cell], writes: dict[Cell, Symbol], fed: Sequence[Symbol | Cell]
    ) -> PrunedGraph:
        with self.lock:
            return prune(self.sources, wanted, writes, fed, current_scope().settings.device)
