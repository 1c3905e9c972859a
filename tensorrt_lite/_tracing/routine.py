"""A graph together with where its inputs come from and where its outputs go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, final

from numpy import ndarray

from tensorrt_lite._compiler.native import Native
from tensorrt_lite._core.cell import Cell, Locked, store_finished
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.views import acts_as_scalar, check_writable, prepare_write, root_of, write
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.guarding import current_guard
from tensorrt_lite._tracing.floats import FloatLog
from tensorrt_lite._tracing.guards import Slot
from tensorrt_lite._tracing.recording import InputSource, gather
from tensorrt_lite._tracing.results import Given, Results, containers_in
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
        self.cells = list(dict.fromkeys([*(x for kind, x in self.sources if kind == "cell"), *self.written_cells]))
        self.first_cell_output = len(self.runner.graph.outputs) - len(self.written_cells)
        self._lock = Locked(self.cells)
        # A variable that is only written must have no update under way either.
        read = {id(source) for _, source in self.sources}
        unread = [("cell", cell) for cell in self.written_cells if id(cell) not in read]
        self._read_at_once: list[InputSource] = [*self.sources, *unread]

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
            root = root_of(handles[place])
            for other in handles:
                if other is not handles[place] and root_of(other) is root and {id(other), id(handles[place])} - traced:
                    return True
        return False

    def run(self, match: Match, arguments: Given, scope: Scope) -> Any:
        handles, numbers = match
        for place, _ in self.writes:
            # Before any state has changed.
            check_writable(handles[place])
            prepare_write(handles[place])
        outputs = self._run_at_once(handles, numbers, scope) or self._run_in_turn(handles, numbers, scope)
        for cell, destination in self.copied_cells:
            scope.interpreter.note_copy(cell, destination)
        for place, position in self.writes:
            write(handles[place], outputs[position])
        for (store, holder, key), kind, source in self.stores:
            store(holder, key, handles[source] if kind == "handle" else numbers[source] if kind == "number" else source)
        return self.results.build(outputs[: self.first_cell_output], handles, numbers, arguments)

    def _run_in_turn(self, handles: list[Tensor], numbers: list[Any], scope: Scope) -> Sequence[Value]:
        with self._lock:
            inputs = gather(self.sources, handles, numbers, scope.interpreter)
            if self.written_cells:
                outputs = self.runner.call(inputs, scope)
                scope.interpreter.write(self.written_cells, outputs[self.first_cell_output :], scope)
                return outputs
        # With nothing to commit, other threads need not wait for the variables.
        return self.runner.call(inputs, scope)

    def _run_at_once(self, handles: list[Tensor], numbers: list[Any], scope: Scope) -> list[Value] | None:
        """The shortcut of one small native call on finished arrays. None leaves the call, or its error, to dispatch."""
        stage = self.runner.whole
        if stage is None or stage.executable is None or (native := stage.executable.native) is None:
            return None
        device = stage.device
        if stage.size >= scope.shortcut_below or scope.recorders or device._backlog or current_guard() is not None:
            return None
        with self._lock:
            arrays = []
            for kind, source in self._read_at_once:
                if kind == "cell":
                    value = source._value
                elif kind == "handle":
                    value = handles[source]._value
                else:
                    (value,) = gather([(kind, source)], handles, numbers, EAGER)
                if value is None or type(array := value.data) is not ndarray:
                    return None
                arrays.append(array)
            del arrays[len(self.sources) :]
            if self.written_cells:
                if outputs := _call_natively(native, arrays, device):
                    store_finished(self.written_cells, outputs[self.first_cell_output :])
                return outputs
        return _call_natively(native, arrays, device)


def _call_natively(native: Native, arrays: list[Any], device: Device) -> list[Value] | None:
    try:
        results = native(arrays)
    except MemoryError:
        return None
    return None if results is None else [Value(result, device) for result in results]
