"""`Session`: running the part of a graph that some fetches need."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias, final

from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base import tree
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Override, current_scope, read_out
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ir.pattern import Pattern
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._session.builder import GraphBuilder, PrunedGraph, Target, UnfedError, Update
from tensorrt_lite._session.graph import Graph
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, StateError, TracingError

MAX_PLANS = 64
# The part of a graph that a run needs, its runner, and where each fetch is among the outputs.
_Plan: TypeAlias = tuple[PrunedGraph, Runner, dict[Target, int]]


@final
class Session:
    """Runs a `Graph`, also from several threads and while it grows. Leaving its `with` block closes it."""

    @entry_point
    def __init__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentTypeError(f"Session: expected a Graph, got {type(graph).__name__}.")
        self._graph = graph
        self._lock = new_lock()
        self._plans: OrderedDict[Any, _Plan] = OrderedDict()
        self._is_closed = False

    @property
    def graph(self) -> Graph:
        """The graph that it runs."""
        return self._graph

    @entry_point
    def __enter__(self) -> Self:
        self._check_open()
        return self

    @entry_point
    def __exit__(self, *_: object) -> None:
        self.close()

    @entry_point
    def close(self) -> None:
        """Free the compiled programs. Runs that have begun finish, and variables keep their values."""
        with self._lock:
            self._is_closed = True
            self._plans.clear()

    def _check_open(self) -> None:
        if self._is_closed:
            raise StateError("This session is closed. Make another with Session(graph).")

    @entry_point
    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """Compute `fetches`, a pytree of tensors, variables, updates and names, and nothing else.

        The result is nested alike, with a NumPy array for each tensor and None for each update. `feeds` maps
        tensors, variables or names to the values that take their places in this run.
        """
        self._check_open()
        bottom = current_scope().interpreter.bottom
        if bottom.is_tracing and not isinstance(bottom, GraphBuilder):
            raise TracingError("Session.run inside a traced function would run only while tracing. Call it outside.")
        leaves, structure = tree.flatten(fetches)
        with Override(interpreter=EAGER):
            targets, scope = [self._target("fetches", leaf) for leaf in leaves], current_scope()
            values = self._fed_values({} if feeds is None else feeds)
            part, runner, places = self._plan(targets, list(values))
            outputs = part.run(lambda inputs: runner.call(inputs, scope), values, scope) if part.graph.outputs else ()
            # An update that fails is this call's error too.
            for output in outputs:
                read_out(output)
            results = [None if isinstance(x, Update) else wrap(outputs[places[x]]).numpy() for x in targets]
        return tree.unflatten(structure, results)

    def _target(self, what: str, thing: Any) -> Target | Update:
        graph, where = self._graph, f"run: {what}"
        if isinstance(thing, Variable):
            return thing._cell
        if isinstance(thing, Tensor):
            thing = graph._symbol_of(where, thing)
        elif isinstance(thing, str):
            thing = graph._look_up(where, thing)
        elif not isinstance(thing, Update):
            raise ArgumentTypeError(
                f"{where}: expected tensors, variables, updates or names, got {type(thing).__name__}."
            )
        if isinstance(thing, Symbol):
            # A variable is one target, however it is spelled.
            source = graph._builder.sources.get(thing)
            return source if isinstance(source, Cell) else thing
        if thing._builder is not graph._builder:
            raise ArgumentError(f"{where}: the update {thing.name!r} is of another graph.")
        if not thing._is_complete:
            raise StateError(f"{where}: the block of the update {thing.name!r} is still open, or has failed.")
        return thing  # type: ignore[no-any-return]

    def _fed_values(self, feeds: Mapping[Any, Any]) -> dict[Target, Value]:
        if not isinstance(feeds, Mapping):
            raise ArgumentTypeError(f"run: expected a dict as the feeds, got {type(feeds).__name__}.")
        builder, values = self._graph._builder, {}
        for key, given in feeds.items():
            # After a write to a placeholder, a feed is still what it held before.
            placeholder = builder.placeholders.get(id(key))
            target = self._target("feeds", key) if placeholder is None else placeholder[1]
            if isinstance(target, Update):
                raise ArgumentError(f"run: the update {target.name!r} has no value, and cannot be fed.")
            name = repr(builder.names[target]) if isinstance(target, Symbol) else "a variable"
            if target in values:
                raise ArgumentError(f"run: {name} is fed twice.")
            values[target] = Pattern(target.shape, target.dtype).fit(f"run: the feed for {name}", given)._value
        return values

    def _plan(self, targets: Sequence[Target | Update], fed: Sequence[Target]) -> _Plan:
        # What a tensor depends on never changes, so a plan holds however the graph grows.
        key = frozenset(targets), frozenset(fed)
        with self._lock:
            self._check_open()
            if key not in self._plans:
                self._plans[key] = self._new_plan(list(dict.fromkeys(targets)), fed)
                if len(self._plans) > MAX_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(key)
            return self._plans[key]

    def _new_plan(self, targets: Sequence[Target | Update], fed: Sequence[Target]) -> _Plan:
        builder = self._graph._builder
        wanted = [x for x in targets if not isinstance(x, Update)]
        try:
            part = builder.prune(wanted, _writes_of([x for x in targets if isinstance(x, Update)]), fed)
        except UnfedError as unfed:
            name, site = builder.names[unfed.symbol], builder.sites.get(unfed.symbol)
            raise ArgumentError(
                f"run: the fetches need the placeholder {name!r} ({describe(unfed.symbol)}), which is not fed. Add it "
                "to the feeds." + (f" It was made at {site}" if site else "")
            ) from None
        return part, Runner(part.graph), {target: place for place, target in enumerate(wanted)}


def _writes_of(updates: Sequence[Update]) -> dict[Cell, Symbol]:
    writers: dict[Cell, Update] = {}
    for update in updates:
        for cell in update._writes:
            if writers.setdefault(cell, update) is not update:
                raise ArgumentError(
                    f"run: the updates {writers[cell].name!r} and {update.name!r} change the same variable "
                    f"({describe(cell)}), so one would be lost. Fetch them in two runs, or make them one block."
                )
    return {cell: update._writes[cell] for cell, update in writers.items()}
