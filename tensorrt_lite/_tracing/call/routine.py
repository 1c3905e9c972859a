"""A graph together with where its inputs come from and where its outputs go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, final

from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles.views import (
    acts_as_scalar,
    check_writable,
    memory_of,
    prepare_write,
    root_of,
    share_memory,
    write,
)
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.call.direct import DirectRun
from tensorrt_lite._tracing.call.results import Given, Results, containers_in
from tensorrt_lite._tracing.floats import FloatLog
from tensorrt_lite._tracing.guards.checks import Slot
from tensorrt_lite._tracing.guards.links import is_array
from tensorrt_lite._tracing.recording import InputSource, gather
from tensorrt_lite._tracing.runner import Runner

# What a call supplies: its tensors, in the order of `Recording.handles`, and the floats.
Match: TypeAlias = tuple[list[Tensor], list[Any]]


def aliases_among(handles: Sequence[Tensor]) -> tuple[int, ...] | None:
    """For each handle, the first place that holds the same one; None if all differ."""
    if len(set(map(id, handles))) == len(handles):
        return None
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(handle), place) for place, handle in enumerate(handles))


@final
@dataclass(eq=False, repr=False)
class Routine:
    """The graph's outputs are, in order: tensors that were written to, results, and variables' new values.

    A tensor is known by its place among the handles of a `Match`.
    """

    runner: Runner
    sources: list[InputSource]
    floats: FloatLog
    results: Results
    # The place of each handle that is written to, and of its new value among the outputs.
    writes: list[tuple[int, int]]
    written_cells: list[Cell]
    # The handles with no axes that are updated, and whether each acted as a scalar.
    scalars: list[tuple[int, bool]]
    # The handles whose numbers Python has seen, with their values, and whether those left implicitly.
    seen_values: list[tuple[int, Value, bool]] = field(default_factory=list)
    # The graph holds how a write travelled among views, which is true of those very tensors alone.
    identities: list[tuple[int, Tensor]] = field(default_factory=list)
    copied_cells: list[tuple[Cell, Device]] = field(default_factory=list)
    stores: list[tuple[Slot, str, Any]] = field(default_factory=list)
    # Whether the function also reaches, by name, the container that has this id.
    reaches: Callable[[int], bool] = frozenset().__contains__

    def __post_init__(self) -> None:
        self.cells = list(dict.fromkeys([*(x.base for kind, x in self.sources if kind == "cell"), *self.written_cells]))
        self.first_cell_output = len(self.runner.graph.outputs) - len(self.written_cells)
        self._lock = Locked(self.cells)
        self.run_directly = DirectRun(self.runner, self.sources, self.written_cells, self._lock)

    @property
    def only_computes(self) -> bool:
        """Whether a call has nothing to check or do but run the graph, commit variables and return new tensors."""
        extras = self.writes, self.scalars, self.seen_values, self.identities, self.copied_cells, self.stores
        return self.results.is_in_order and not any(extras)

    def objection_to(self, handles: Sequence[Tensor], scope: Scope) -> str | None:
        for place, value, is_implicit in self.seen_values:
            if handles[place]._value is not value or (is_implicit and scope.interpreter.is_differentiating(value)):
                return "a tensor whose numbers it reads in Python has changed"
        for place, handle in self.identities:
            if handles[place] is not handle:
                return "a tensor that it reaches by name and writes to, and that has views, was replaced"
        for place, is_scalar in self.scalars:
            if acts_as_scalar(handles[place]) != is_scalar:
                return "a tensor with no axes that it updates is now of the other kind, scalar or array"
        return None

    def writes_to_shared_memory(self, handles: Sequence[Tensor], arguments: Given) -> bool:
        """Whether a write would show in another input, through a view or a container that the trace saw as two."""
        if changed := self.results.changed_containers:
            ids = [id(container) for container in containers_in(arguments)]
            if any(ids.count(ids[place]) > 1 or self.reaches(ids[place]) for place in changed):
                return True
        if not self.writes:
            return False
        traced = {id(handle) for _, handle in self.identities}
        for place, _ in self.writes:
            written = handles[place]
            if getattr(root_of(written), "_cell", None) in self.cells:
                return True
            arrays = [x for x in arguments.leaves if is_array(x)] if memory_of(written) is not None else []
            for other in (*handles, *arrays):
                if other is not written and share_memory(other, written) and {id(other), id(written)} - traced:
                    return True
        return False

    def run(self, match: Match, arguments: Given, scope: Scope) -> Any:
        handles, numbers = match
        for place, _ in self.writes:
            # Before any state has changed.
            check_writable(handles[place])
            prepare_write(handles[place])
        outputs: Sequence[Value] | None = self.run_directly(handles, numbers, scope)
        if outputs is None:
            outputs = self._run_in_turn(handles, numbers, scope)
        for cell, destination in self.copied_cells:
            scope.interpreter.note_copy(cell, destination)
        for place, position in self.writes:
            write(handles[place], outputs[position])
        for (store, holder, key), kind, source in self.stores:
            store(holder, key, handles[source] if kind == "handle" else numbers[source] if kind == "number" else source)
        return self.results.build(outputs[: self.first_cell_output], handles, numbers, arguments)

    def _run_in_turn(self, handles: list[Tensor], numbers: list[Any], scope: Scope) -> Sequence[Value]:
        def read() -> list[Value]:
            return gather(self.sources, handles, numbers, scope.interpreter)

        def step() -> Sequence[Value]:
            outputs = self.runner.call(read(), scope)
            scope.interpreter.write(self.written_cells, outputs[self.first_cell_output :], scope)
            return outputs

        # With nothing to commit, other threads need not wait for the variables.
        return self._lock.call(step) if self.written_cells else self.runner.call(self._lock.call(read), scope)
