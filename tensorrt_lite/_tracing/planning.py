"""Making a routine of what a body did, so that later calls can do the same without it."""

import copy
import dataclasses
import enum
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._core import order
from tensorrt_lite._core.notes import note_on
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, Symbol, without_dead_nodes, without_unread_inputs
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.handles.snapshots import is_unchanged
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import Origin, acts_as_scalar, is_snapshot, origin_of, root_of
from tensorrt_lite._tracing.breaks import CallTracer
from tensorrt_lite._tracing.call.arguments import Arguments, Convention
from tensorrt_lite._tracing.call.arrays import is_plain_array, owner_of
from tensorrt_lite._tracing.call.routine import (
    InputSource,
    Results,
    Routine,
    Source,
    VariablePart,
    View,
    aliases_among,
    gather,
)
from tensorrt_lite._tracing.floats import TracedFloat
from tensorrt_lite._tracing.guards.outside import Effect, Link, Outside, is_array, is_atom
from tensorrt_lite._tracing.guards.purity import is_immutable
from tensorrt_lite._tracing.guards.reading import name_of
from tensorrt_lite._tracing.recorded import Recorded
from tensorrt_lite._tracing.stand_ins import StandIns
from tensorrt_lite.errors import ArgumentError


@final
class Makeable:
    """Tells whether a call with no body can give what the body has returned or stored."""

    def __init__(self, outside: Outside, stand_ins: StandIns) -> None:
        self._outside, self._stand_ins = outside, stand_ins
        self._twins = {id(twin) for twin, _ in stand_ins.twins}
        self._seen: set[int] = set()
        self.has_arrays = False

    def is_given(self, thing: Any) -> bool:
        return id(thing) in self._twins or (self._outside.get(thing) is not None and type(thing) is not tuple)

    def _is_second(self, thing: Any) -> bool:
        is_second = id(thing) in self._seen
        self._seen.add(id(thing))
        return is_second

    def objection(self, thing: Any, *, is_stored: bool) -> str | None:
        """What it is that cannot be made again."""
        arrays = self._stand_ins.arrays
        try:
            leaves, structure = tree.flatten(thing, self.is_given)
        except ArgumentError:
            return "a container that contains itself"
        if any(self._is_second(container) for container, _ in tree.containers(thing, structure)):
            return "a container that it also keeps elsewhere"
        for leaf in leaves:
            if (
                is_atom(leaf)
                or (is_immutable(leaf) and type(leaf) is not object)
                or issubclass(type(leaf), enum.Enum)
                or self.is_given(leaf)
                or type(leaf) is TracedFloat
            ):
                continue
            if isinstance(leaf, Tensor):
                is_made = is_stored and arrays.library_of(leaf) and not self._stand_ins.is_copy(leaf)
                if is_made and not (leaf is thing and acts_as_scalar(leaf) and arrays.library_of(leaf) is np):
                    return "an array"
            elif not is_array(leaf):
                return f"a new {name_of(leaf)}"
            elif is_stored or not is_plain_array(leaf) or arrays.is_pinned(leaf) or self._is_second(owner_of(leaf)):
                return "an array that is also kept elsewhere"
            else:
                self.has_arrays = True
        return None


def _storing_a_number(store: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    return lambda holder, value: store(holder, value.numpy()[()])


@final
class RoutinePlan:
    """A tensor from outside is known by its place in `handles`: first the arguments, then those that are reached, then
    the `pinned`, which were written to through a view. `inside` holds what the body saw at each place.

    Making one takes back the body's writes to tensors.
    """

    def __init__(
        self, arguments: Arguments, scope: Scope, tracer: CallTracer, outside: Outside, stand_ins: StandIns
    ) -> None:
        self._arguments, self._scope, self._tracer = arguments, scope, tracer
        self._outside, self._stand_ins = outside, stand_ins
        reached = [link.found for link in outside.tensors]
        self.handles, self.inside = [*arguments.tensors, *reached], [*stand_ins.doubles, *reached]
        self.pinned: list[Tensor] = []
        # The other objects that a call needs, in the order of `Call.objects`.
        self.objects: dict[Link, int] = {}
        changes = tracer.undo_writes()
        # The place of the handle that had each value when the body began.
        self._owners = {handle._value: place for place, handle in enumerate(self.inside)}
        self._owners |= {value: len(arguments.tensors) + place for place, value in stand_ins.values_met(reached)}
        # The last value of each place that was written to.
        self._written: dict[int, Value] = {}
        for handle, old, new in changes:
            if old not in self._owners:
                self._owners[old] = len(self.handles)
                for group in (self.pinned, self.handles, self.inside):
                    group.append(handle)
            if new is not old:
                self._written[self._owners[old]] = new
        self.numbers = stand_ins.floats.evaluate(arguments.floats) or []

    def place_of(self, link: Link) -> int:
        return self.objects.setdefault(link, len(self.objects))

    def _sources_of(self, inputs: Sequence[Symbol]) -> list[InputSource]:
        tracer, owners = self._tracer, self._owners
        sources: dict[Symbol, InputSource] = {symbol: ("cell", cell) for cell, symbol in tracer.cell_inputs.items()}
        sources |= {symbol: ("number", key) for key, symbol in self._stand_ins.floats.inputs.items()}
        sources |= {value.data: ("handle", place) for value, place in owners.items() if tracer.owns(value)}
        for value, symbol in tracer.captures.items():
            sources[symbol] = ("handle", owners[value]) if value in owners else ("value", value)
        return [sources[symbol] for symbol in inputs]

    def initialise_variables(self) -> None:
        """For a trace that will not run: give the variables that it made their first values, as they may live on."""
        if (tracer := self._tracer).new_cells:
            # Random streams move past the draws for those values, which would otherwise come again.
            symbols = tracer.new_cells | tracer.streams
            graph = OpGraph(tracer.inputs, tracer.nodes, list(symbols.values()))
            graph = without_unread_inputs(without_dead_nodes(graph, keeps_errors=False))
            interpreter = self._scope.interpreter
            inputs = gather(self._sources_of(graph.inputs), self.handles, self.numbers, interpreter)
            interpreter.write(list(symbols), interpret(graph, inputs), self._scope)

    def routine(
        self, result: Any, effects: Sequence[Effect], convention: Convention, recorded: Recorded
    ) -> tuple[Routine, bool]:
        """The second says whether its graph is a new one."""
        tracer, scope, owners, handles = self._tracer, self._scope, self._owners, self.handles
        outputs: list[Symbol] = []

        def add_output(value: Value) -> int:
            outputs.append(tracer.symbol_of(value))
            return len(outputs) - 1

        # A view has passed its write on to its root, which passes it back after each call.
        writes = [(place, add_output(x)) for place, x in self._written.items() if origin_of(self.inside[place]) is None]
        results = self._results(
            (result, self._stand_ins.all_in_use([x.value for x in effects])) if effects else result, add_output
        )
        graph = tracer.finish([*outputs, *tracer.cell_writes.values()], scope.device or scope.settings.device)
        tracer.forget_numbers()
        touched = [owners[old] for _, old in tracer.touched.values()]
        roots = {place: id(root_of(self.inside[place])) for place in self._written}
        sizes = Counter(roots.values())
        runner, is_new = recorded.runner_for(graph, tuple(cell.serial for cell in tracer.cell_inputs))
        routine = Routine(
            runner,
            convention,
            self._sources_of(graph.inputs),
            self._stand_ins.floats,
            results,
            writes,
            list(tracer.cell_writes),
            scalars=[(place, acts_as_scalar(handles[place])) for place in touched if not handles[place].shape],
            aliases=aliases_among(handles[: len(handles) - len(self.pinned)]),
            seen_values=[(owners[x], x, x in tracer.implicit_exits) for x in tracer.exits if x in owners],
            identities=[(place, handles[place]) for place, root in roots.items() if sizes[root] > 1],
            copied_cells=list(tracer.copied_cells.items()),
            stores=[(self._replayer(effect), self.place_of(effect.holder)) for effect in effects],
            raises_at_call=bool(tracer.may_have_failed),
        )
        return routine, is_new

    def _replayer(self, effect: Effect) -> Callable[[Any, Any], None]:
        stand_ins, value = self._stand_ins, self._stand_ins.in_use(effect.value)
        is_number = stand_ins.arrays.library_of(value) and not stand_ins.is_copy(value)
        return _storing_a_number(effect.replayer()) if is_number else effect.replayer()

    def _results(self, result: Any, add_output: Callable[[Value], int]) -> Results:
        inside, arguments, floats = self.inside, self._arguments, self._stand_ins.floats
        known: dict[int, Source] = {id(handle): ("handle", place) for place, handle in enumerate(inside)}
        for handle, place in zip(inside, arguments.tensor_places, strict=False):
            if not is_tensor(leaf := arguments.leaves[place]):
                known[id(handle)] = ("argument", place)
                if id(leaf) in self._tracer.foreign:
                    known[id(leaf)] = ("argument", place)
        changed = {}
        for place, (container, held) in enumerate(self._stand_ins.twins):
            known[id(container)] = ("container", place)
            if list(map(id, tree.contents(container))) != list(map(id, held)):
                changed[place] = self._stand_ins.all_in_use(copy.copy(container))

        is_given = Makeable(self._outside, self._stand_ins).is_given
        leaves, structure = tree.flatten((result, changed) if changed else result, is_given)
        # How many tensors that the caller can hold have each root.
        holders = {id(x): x for x in (*leaves, *inside) if is_tensor(x)}
        users = Counter(id(root_of(x)) for x in holders.values())
        results = Results(structure, [], views=[], arrays_with_no_axes=[], changed_containers=list(changed))

        def step_to(leaf: Tensor, origin: Origin, parent: Source) -> View:
            bare = origin._replace(parent=None, operands=())  # type: ignore[arg-type]
            return View(parent, list(map(add_output, origin.operands)), bare, leaf.device)

        def steps_to(leaf: Tensor) -> list[View]:
            origin = origin_of(leaf)
            return [] if origin is None else [*steps_to(origin.parent), step_to(leaf, origin, ("object", None))]

        def source_of(leaf: Any) -> Source:
            if id(leaf) in known:
                return known[id(leaf)]
            if type(leaf) is TracedFloat and leaf._log is floats:
                return "number", floats.place_of(leaf)
            if (link := self._outside.get(leaf)) is not None:
                return "reached", self.place_of(link)
            if not is_tensor(leaf):
                return "array" if is_array(leaf) else "object", leaf
            origin, root = origin_of(leaf), root_of(leaf)
            if origin is not None and users[id(root)] > 1 and not is_snapshot(leaf):
                results.views.append(step_to(leaf, origin, source_of(origin.parent)))
                return known.setdefault(id(leaf), ("view", len(results.views) - 1))
            position = add_output(leaf._value)
            if (note := note_on(leaf)) is not None:
                results.notes[position] = note
            if leaf._strides:
                results.strides[position] = order.elementwise(wrap(leaf._value), leaf)._strides
            if type(root) is Variable:
                results.snapshots.append(VariablePart(position, root, steps_to(leaf), is_unchanged(leaf, self._tracer)))
            if not leaf.shape and not acts_as_scalar(leaf):
                results.arrays_with_no_axes.append(position)
            return known.setdefault(id(leaf), ("output", position))

        results = dataclasses.replace(results, sources=list(map(source_of, leaves)))
        self.numbers = floats.evaluate(arguments.floats) or []
        return results
