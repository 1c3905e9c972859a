"""A graph together with where its inputs come from and where its outputs go. Every traced call ends in `run`."""

import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, final

from numpy import ndarray

from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base import tree
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._core.cell import Cell, Locked, store_arrays
from tensorrt_lite._core.dispatch import apply_placed, to_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.notes import Note, set_note
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.snapshots import forget
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import (
    Change,
    Origin,
    acts_as_scalar,
    as_array,
    as_view,
    root_of,
    share_memory,
    tie,
)
from tensorrt_lite._ops.handles.writes import check_writable, prepare_write, write
from tensorrt_lite._ops.indexing.gather_scatter import SCATTER
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending
from tensorrt_lite._tracing.call.arguments import Call, Convention
from tensorrt_lite._tracing.call.arrays import check_writable_array, write_back
from tensorrt_lite._tracing.floats import FloatLog
from tensorrt_lite._tracing.guards.outside import is_array

# The name of one of the pools in `Results.build` and a place in it, or "object" or "array" and the thing itself.
Source: TypeAlias = tuple[str, Any]
# Where a graph's input comes from: a "handle" by its place, a "cell", a "number" by its place and dtype, or a
# fixed "value".
InputSource: TypeAlias = tuple[str, Any]


class View(NamedTuple):
    """A result that shares memory with another tensor that the caller holds, and so is taken after the call."""

    parent: Source
    operands: list[int]
    origin: Origin
    device: Device

    def take(self, parent: Tensor, outputs: Sequence[Value]) -> Tensor:
        op, params, operands = self.origin.op, self.origin.params, [outputs[position] for position in self.operands]
        view = wrap(apply_placed(op, [parent._value, *operands], params, self.device)[0])
        if operands:
            # The traced way back would write at the trace's positions, and not at this call's.
            put = self.origin.put and (lambda _, new, at: Change(SCATTER, [new, *operands], at))
            return tie(view, self.origin._replace(parent=parent, put=put, operands=tuple(operands)))
        # The parent may be a view in this call, and then NumPy might copy.
        return as_view(parent, view, op, params, self.origin.put)


class VariablePart(NamedTuple):
    """An output that is a part of a variable, which writes to it must reach."""

    position: int
    variable: Variable
    steps: list[View]
    # Whether the call left the variable as it was when this was taken.
    is_unchanged: bool

    def take(self, outputs: Sequence[Value]) -> Tensor:
        part: Tensor = self.variable
        for step in self.steps:
            part = step.take(part, outputs)
            if not self.is_unchanged:
                forget(part)
        part._value = outputs[self.position]
        return part


@final
@dataclass(eq=False, repr=False)
class Results:
    """Puts together, after each call, what the function returned and left in its arguments.

    Arguments, reached tensors and views of them come back as themselves, as they do from eager code.
    """

    structure: tree.Structure
    sources: list[Source]
    views: list[View]
    arrays_with_no_axes: list[int]
    changed_containers: list[int]
    snapshots: list[VariablePart] = field(default_factory=list)
    # Of the outputs that are not in C's order.
    strides: dict[int, Strides] = field(default_factory=dict)
    notes: dict[int, Note] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._needs_containers = bool(self.changed_containers) or any(kind == "container" for kind, _ in self.sources)
        is_plain = not (self.views or self.arrays_with_no_axes or self.changed_containers or self.snapshots)
        self._is_in_order = is_plain and all(
            kind == "output" and source == place for place, (kind, source) in enumerate(self.sources)
        )

    def _tensors(self, outputs: Sequence[Value]) -> list[Tensor]:
        tensors = list(map(wrap, outputs))
        for position, strides in self.strides.items():
            tensors[position]._strides = strides
        for position, note in self.notes.items():
            set_note(outputs[position], note)
        return tensors

    def build(self, outputs: Sequence[Value], call: Call) -> Any:
        if self._is_in_order:
            if self.structure is None and not self.strides and not self.notes:
                return wrap(outputs[0])
            return tree.unflatten(self.structure, self._tensors(outputs))
        pools: dict[str, Any] = {
            "output": self._tensors(outputs),
            "handle": call.handles,
            "argument": call.leaves,
            "number": call.numbers,
            "reached": call.objects,
        }
        if self._needs_containers:
            pools["container"] = call.containers
        for position in self.arrays_with_no_axes:
            as_array(pools["output"][position])
        for snapshot in self.snapshots:
            pools["output"][snapshot.position] = snapshot.take(outputs)
        places = call.tensor_places
        for view in self.views:
            kind, place = view.parent
            if kind == "handle" and place < len(places) and is_array(call.leaves[places[place]]):
                kind, place = "argument", places[place]
            pools.setdefault("view", []).append(view.take(viewed(pools[kind][place]), outputs))
        leaves = [
            source if kind == "object" else copy.copy(source) if kind == "array" else pools[kind][source]
            for kind, source in self.sources
        ]
        result = tree.unflatten(self.structure, leaves)
        if not self.changed_containers:
            return result
        result, changed = result
        for place, contents in changed.items():
            tree.overwrite(pools["container"][place], contents)
        return result


def gather(
    sources: Sequence[InputSource], handles: list[Tensor], numbers: list[Any], interpreter: Interpreter
) -> list[Value]:
    return [
        handles[source]._value
        if kind == "handle"
        else interpreter.read(source)
        if kind == "cell"
        else to_value(numbers[source[0]], source[1])
        if kind == "number"
        else source
        for kind, source in sources
    ]


def _given_at(place: int, call: Call) -> Any:
    """What the caller has for a handle."""
    return call.leaves[call.tensor_places[place]] if place < len(call.tensor_places) else call.handles[place]


def raise_failure(value: Value) -> None:
    if type(value.data) is Pending:
        value.result()


def aliases_among(handles: Sequence[Tensor]) -> tuple[int, ...]:
    """For each handle, the first place that holds the same one; nothing if all differ."""
    if len(set(map(id, handles))) == len(handles):
        return ()
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(handle), place) for place, handle in enumerate(handles))


@final
@dataclass(eq=False, repr=False)
class Routine:
    """The graph's outputs are, in order: tensors that were written to, results, and variables' new values.

    A tensor is known by its place among the handles of a `Call`.
    """

    runner: Runner
    convention: Convention
    sources: list[InputSource]
    floats: FloatLog
    results: Results
    # The place of each handle that is written to, and of its new value among the outputs.
    writes: list[tuple[int, int]]
    written_cells: list[Cell]
    # The handles with no axes that are updated, and whether each acted as a scalar.
    scalars: list[tuple[int, bool]]
    aliases: tuple[int, ...] = ()
    # The handles whose numbers Python has seen, with their values, and whether those left implicitly.
    seen_values: list[tuple[int, Value, bool]] = field(default_factory=list)
    # The graph holds how a write travelled among views, which is true of those very tensors alone.
    identities: list[tuple[int, Tensor]] = field(default_factory=list)
    copied_cells: list[tuple[Cell, Device]] = field(default_factory=list)
    # What each call stores in Python's objects, and the holder's place among those that are reached. With any,
    # `results` gives the function's result and the values.
    stores: list[tuple[Callable[[Any, Any], None], int]] = field(default_factory=list)
    # Whether an op can fail whose error eager code raises on the spot.
    raises_at_call: bool = False

    def __post_init__(self) -> None:
        self.cells = list(dict.fromkeys([*(x.base for kind, x in self.sources if kind == "cell"), *self.written_cells]))
        self.changes_inputs = bool(self.writes or self.results.changed_containers or self.stores)
        self._first_update = len(self.runner.graph.outputs) - len(self.written_cells)
        self._lock = Locked(self.cells)
        # With nothing to commit, other threads wait only while the variables are read.
        self._read: Callable[..., Any] = self._lock.call if self.cells and not self.written_cells else operator.call

    def objection_to(self, handles: list[Tensor], scope: Scope) -> str | None:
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

    def writes_to_shared_memory(self, call: Call) -> bool:
        """Whether a write would show in another input, through a view or a container that the trace saw as two."""
        if changed := self.results.changed_containers:
            ids = [id(container) for container in call.containers]
            ids += map(id, call.objects)
            if any(ids.count(ids[place]) > 1 for place in changed):
                return True
        if self.stores and len(self.convention.container_types) > 1:
            given = {id(getattr(container, "__dict__", container)) for container in call.containers}
            if any(id(call.objects[place]) in given for _, place in self.stores):
                return True
        traced = {id(handle) for _, handle in self.identities}
        for place, _ in self.writes:
            written = call.handles[place]
            if getattr(root_of(written), "_cell", None) in self.cells:
                return True
            arrays = [(at, x) for at, x in enumerate((*call.leaves, *call.objects)) if is_array(x)]
            own = call.tensor_places[place] if place < len(call.tensor_places) else None
            written = next((array for at, array in arrays if at == own), written)
            for other in (*call.handles, *(array for at, array in arrays if at != own)):
                is_other = other is not written or is_array(other)
                if is_other and share_memory(other, written) and {id(other), id(written)} - traced:
                    return True
        return False

    def inputs(self, call: Call, scope: Scope) -> list[Value]:
        return gather(self.sources, call.handles, call.numbers, scope.interpreter)

    def run(self, call: Call, scope: Scope) -> Any:
        return self.conclude(self.compute(call, scope), call)

    def compute(self, call: Call, scope: Scope) -> Sequence[Value]:
        """Run the graph and commit the variables."""
        handles, numbers = call.handles, call.numbers
        for place, _ in self.writes:
            # Before any state has changed.
            check_writable(handles[place])
            check_writable_array(_given_at(place, call))
            prepare_write(handles[place])
        if self.written_cells:
            outputs = self._lock.call(self._step, handles, numbers, scope)
        else:
            outputs = self._step(handles, numbers, scope)
        for cell, destination in self.copied_cells:
            scope.interpreter.note_copy(cell, destination)
        return outputs

    def conclude(self, outputs: Sequence[Value], call: Call) -> Any:
        """Carry out the writes and the stores, and give the function's result."""
        for place, position in self.writes:
            if isinstance(given := _given_at(place, call), Tensor):
                write(call.handles[place], outputs[position])
            else:
                write_back(given, call.handles[place]._value, wrap(outputs[position]))
        if not self.stores:
            return self.results.build(outputs, call)
        result, values = self.results.build(outputs, call)
        for (store, place), value in zip(self.stores, values, strict=True):
            store(call.objects[place], value)
        return result

    def _step(self, handles: list[Tensor], numbers: list[Any], scope: Scope) -> Sequence[Value]:
        """Read the inputs, run the graph and commit the variables. The other outputs are returned."""
        runner = self.runner
        if runner.is_one_stage and runner.size < scope.shortcut_below and not scope.recorders:
            outputs: Sequence[Value] | None = self._step_on_arrays(handles, numbers)
            if outputs is not None:
                return outputs
        outputs = runner.call(self._read(gather, self.sources, handles, numbers, scope.interpreter), scope)
        if self.raises_at_call and outputs:
            raise_failure(outputs[0])
        if self.written_cells:
            scope.interpreter.write(self.written_cells, outputs[self._first_update :], scope)
        return outputs[: self._first_update]

    def _step_on_arrays(self, handles: list[Tensor], numbers: list[Any]) -> list[Value] | None:
        """The shortcut: one native call on the finished arrays of an idle CPU.

        None leaves the call to the chain, which alone compiles, waits and words errors.
        """
        device, executable = self.runner.device, self.runner.executable
        if executable is None or (native := executable.native) is None or device._backlog:
            return None
        for cell in self.written_cells:
            value = cell._value
            if value is None or type(value.data) is not ndarray or value.device is not device:
                return None
        try:
            inputs = self._read(self._finished_inputs, handles, numbers)
            arrays = None if inputs is None else native(inputs)
        except MemoryError:
            return None
        if arrays is None:
            return None
        if self.written_cells:
            store_arrays(self.written_cells, arrays[self._first_update :])
        return [Value(array, device) for array in arrays[: self._first_update]]

    def _finished_inputs(self, handles: list[Tensor], numbers: list[Any]) -> list[HostArray] | None:
        arrays = []
        for kind, source in self.sources:
            if kind == "cell":
                value = source._value
            elif kind == "handle":
                value = handles[source]._held or handles[source]._value
            else:
                value = to_value(numbers[source[0]], source[1]) if kind == "number" else source
            if value is None or type(data := value.data) is not ndarray:
                return None
            arrays.append(data)
        return arrays
