"""Putting together, after each call, what the traced function returned and left in its arguments."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, final

from tensorrt_lite._base import tree
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import apply_placed
from tensorrt_lite._core.notes import Note, note_on, set_note
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.snapshots import forget, is_unchanged
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import (
    Change,
    Origin,
    acts_as_scalar,
    as_array,
    as_view,
    is_snapshot,
    origin_of,
    root_of,
    tie,
)
from tensorrt_lite._ops.indexing.gather_scatter import SCATTER
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.call.arguments import Call
from tensorrt_lite._tracing.floats import TracedFloat
from tensorrt_lite._tracing.guards.links import is_array
from tensorrt_lite._tracing.recording import Recording

# The name of one of the pools in `Results.build` and a place in it, or "object" or "array" and the thing itself.
Source: TypeAlias = tuple[str, Any]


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
    """Arguments, reached tensors and views of them come back as themselves, as they do from eager code."""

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
        pools: dict[str, list[Any]] = {
            "output": self._tensors(outputs),
            "handle": call.handles,
            "argument": call.leaves,
            "number": call.numbers,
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


def plan_results(recording: Recording, add_output: Callable[[Value], int]) -> Results:
    inside, arguments = recording.inside, recording.arguments
    known: dict[int, Source] = {id(handle): ("handle", place) for place, handle in enumerate(inside)}
    for handle, place in zip(inside, arguments.tensor_places, strict=False):
        if not is_tensor(arguments.leaves[place]):
            known[id(handle)] = ("argument", place)
    changed = {}
    for place, (container, held) in enumerate(recording.containers):
        known[id(container)] = ("container", place)
        if list(map(id, tree.contents(container))) != list(map(id, held)):
            changed[place] = copy.copy(container)

    returned = (recording.result, changed) if changed else recording.result
    leaves, structure = tree.flatten(returned, lambda x: id(x) in known)
    # How many tensors that the caller can hold have each root.
    holders = {id(x): x for x in (*leaves, *inside) if is_tensor(x)}
    users = Counter(id(root_of(x)) for x in holders.values())
    views: list[View] = []
    arrays_with_no_axes: list[int] = []
    snapshots: list[VariablePart] = []
    strides: dict[int, Strides] = {}
    notes: dict[int, Note] = {}

    def step_to(leaf: Tensor, origin: Origin, parent: Source) -> View:
        bare = origin._replace(parent=None, operands=())  # type: ignore[arg-type]
        return View(parent, list(map(add_output, origin.operands)), bare, leaf.device)

    def steps_to(leaf: Tensor) -> list[View]:
        origin = origin_of(leaf)
        return [] if origin is None else [*steps_to(origin.parent), step_to(leaf, origin, ("object", None))]

    def source_of(leaf: Any) -> Source:
        if id(leaf) in known:
            return known[id(leaf)]
        if type(leaf) is TracedFloat and leaf._log is recording.floats:
            return "number", recording.floats.place_of(leaf)
        if not is_tensor(leaf):
            return "array" if is_array(leaf) else "object", leaf
        origin, root = origin_of(leaf), root_of(leaf)
        if origin is not None and users[id(root)] > 1 and not is_snapshot(leaf):
            views.append(step_to(leaf, origin, source_of(origin.parent)))
            return known.setdefault(id(leaf), ("view", len(views) - 1))
        position = add_output(leaf._value)
        if (note := note_on(leaf)) is not None:
            notes[position] = note
        if leaf._strides:
            strides[position] = order.elementwise(wrap(leaf._value), leaf)._strides
        if type(root) is Variable:
            snapshots.append(VariablePart(position, root, steps_to(leaf), is_unchanged(leaf, recording.tracer)))
        if not leaf.shape and not acts_as_scalar(leaf):
            arrays_with_no_axes.append(position)
        return known.setdefault(id(leaf), ("output", position))

    return Results(
        structure, list(map(source_of, leaves)), views, arrays_with_no_axes, list(changed), snapshots, strides, notes
    )
