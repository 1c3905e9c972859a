"""Running a function's Python body once, on stand-ins for its arguments, and making a routine of what it did."""

import contextlib
import copy
import dataclasses
import gc
import random
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base import tree
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._core import order
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.library import Lookup, lookups
from tensorrt_lite._core.notes import note_on
from tensorrt_lite._core.scope import Override, Scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, Symbol, without_dead_nodes, without_unread_inputs
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.handles.snapshots import is_unchanged
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import (
    Origin,
    acts_as_scalar,
    as_array,
    is_snapshot,
    layout_of,
    origin_of,
    root_of,
)
from tensorrt_lite._tracing.call.arguments import Arguments, convention_of, unwrap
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
from tensorrt_lite._tracing.floats import FloatLog, TracedFloat
from tensorrt_lite._tracing.guards.checks import ATOMS, Guards, Link, is_array, is_replaceable, is_same, setter_of
from tensorrt_lite._tracing.guards.discovery import Reach
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import Error, TracingError, TracingWarning


@final
class Recording:
    """What one run of the body did. A `Trace` is made from it, and keeps none of its tensors' values.

    A tensor from outside is known by its place in `handles`: first the arguments, then those that are reached,
    then the `pinned`, which were written to through a view or a route that no guard follows. `inside` holds
    what the body saw at each place.
    """

    def __init__(self, function: Callable[..., Any], name: str, arguments: Arguments, scope: Scope) -> None:
        self.function, self.name, self.arguments, self.scope = function, name, arguments, scope
        reach = Reach(function, *arguments.known())
        self.links = list(reach.links.values())
        self.variables = reach.variables + [(x.path, x.found) for x in self.links if type(x.found) is Variable]
        self.guards = Guards(self.links, [function, *arguments.fixed()])
        self.tracer = Tracer(scope.interpreter)
        self.floats = FloatLog(arguments.floats, self.tracer)
        reached = [link.found for link in self.links if is_tensor(link.found)]
        self.handles = [*arguments.tensors, *reached]
        self.inside = self._stand_ins(reached) + reached
        self.pinned: list[Tensor] = []
        # The place of the handle that had each value when the body began.
        self.owners = {handle._value: place for place, handle in enumerate(self.inside)}
        # The last value of each place that was written to.
        self.written: dict[int, Value] = {}
        # The function libraries that the body read.
        self.lookups: list[Lookup] = []

        before = _random_state(reach.generators)
        try:
            self._run()
        except Exception:
            with contextlib.suppress(Error):
                self.initialise_variables()
            raise
        self._forget_local_variables()
        # Why its trace serves only the call that made it.
        self.single_use = "it makes a variable that outlives the call" if self.tracer.new_cells else None
        if _random_state(reach.generators) != before:
            warn(
                f"{name} draws from a generator of NumPy's or Python's, so every call will see the numbers of "
                "this one. Use tensorrt_lite.random.default_rng, which draws afresh.",
                TracingWarning,
            )

    def _stand_ins(self, reached: Sequence[Tensor]) -> list[Tensor]:
        # An argument that the function also reaches by name has to stay one object with it.
        doubles = {id(handle): handle for handle in reached}
        for handle in self.arguments.tensors:
            if id(handle) not in doubles:
                double = wrap(self.tracer.placeholder(handle, handle.device))
                double._strides = layout_of(handle).strides
                doubles[id(handle)] = double if acts_as_scalar(handle) else as_array(double)
                self.tracer.arguments.add(id(double))
                self.tracer.passed.add(handle._value)
        return [doubles[id(handle)] for handle in self.arguments.tensors]

    def _run(self) -> None:
        arguments = self.arguments
        leaves = list(map(unwrap, arguments.leaves))
        for place, handle in zip(arguments.tensor_places, self.inside, strict=False):
            leaves[place] = handle
        for number, place in enumerate(arguments.float_places):
            leaves[place] = self.floats.stand_in(number)
        args, kwargs = tree.unflatten(arguments.structure, leaves)
        self.containers = tree.containers((args, kwargs), arguments.structure)
        token = lookups.set(self.lookups)
        try:
            with Override(interpreter=self.tracer):
                self.result = self.function(*args, **kwargs)
        finally:
            lookups.reset(token)
            self.floats.tracer = None
            self._undo_writes()

    def _undo_writes(self) -> None:
        for handle, old, new in self.tracer.undo_writes():
            if old not in self.owners:
                self.owners[old] = len(self.handles)
                for group in (self.pinned, self.handles, self.inside):
                    group.append(handle)
            if new is not old:
                self.written[self.owners[old]] = new

    def _forget_local_variables(self) -> None:
        """A variable that was made during the trace and is gone was a local one, and needs no output."""
        tracer = self.tracer
        if tracer.new_cells:
            tables: list[dict[Cell, Any]] = [tracer.new_cells, tracer.cell_writes, tracer.copied_cells, tracer.streams]
            survivors = [weakref.WeakKeyDictionary(table) for table in tables]
            for table in tables:
                table.clear()
            gc.collect()
            for table, kept in zip(tables, survivors, strict=True):
                table.update(kept)

    def numbers(self) -> list[Any]:
        return self.floats.evaluate(self.arguments.floats) or []

    def _sources_of(self, inputs: Sequence[Symbol]) -> list[InputSource]:
        tracer, owners = self.tracer, self.owners
        sources: dict[Symbol, InputSource] = {symbol: ("cell", cell) for cell, symbol in tracer.cell_inputs.items()}
        sources |= {symbol: ("number", key) for key, symbol in self.floats.inputs.items()}
        sources |= {value.data: ("handle", place) for value, place in owners.items() if tracer.owns(value)}
        for value, symbol in tracer.captures.items():
            sources[symbol] = ("handle", owners[value]) if value in owners else ("value", value)
        return [sources[symbol] for symbol in inputs]

    def initialise_variables(self) -> None:
        """For a trace that will not run: give the variables that it made their first values, as they may live on."""
        if self.tracer.new_cells:
            # Random streams move past the draws for those values, which would otherwise come again.
            symbols = self.tracer.new_cells | self.tracer.streams
            graph = OpGraph(self.tracer.inputs, self.tracer.nodes, list(symbols.values()))
            graph = without_unread_inputs(without_dead_nodes(graph, keeps_errors=False))
            interpreter = self.scope.interpreter
            inputs = gather(self._sources_of(graph.inputs), self.handles, self.numbers(), interpreter)
            interpreter.write(list(symbols), interpret(graph, inputs), self.scope)

    def make_routine(self) -> Routine:
        tracer, scope, owners, handles = self.tracer, self.scope, self.owners, self.handles
        for place, position in enumerate(self.arguments.tensor_places):
            if place in self.written and not is_tensor(self.arguments.leaves[position]):
                raise TracingError(
                    "A traced function writes to an argument that is a NumPy or CuPy array, and the write would "
                    "be lost. Pass a tensor, or write to a copy."
                )
        outputs: list[Symbol] = []

        def add_output(value: Value) -> int:
            outputs.append(tracer.symbol_of(value))
            return len(outputs) - 1

        # A view has passed its write on to its root, which passes it back after each call.
        writes = [(place, add_output(x)) for place, x in self.written.items() if origin_of(self.inside[place]) is None]
        results = _plan_results(self, add_output)
        graph = tracer.finish([*outputs, *tracer.cell_writes.values()], scope.device or scope.settings.device)
        touched = [owners[old] for _, old in tracer.touched.values()]
        roots = {place: id(root_of(self.inside[place])) for place in self.written}
        sizes = Counter(roots.values())
        return Routine(
            Runner(graph),
            convention_of(self.function, self.arguments),
            self._sources_of(graph.inputs),
            self.floats,
            results,
            writes,
            list(tracer.cell_writes),
            scalars=[(place, acts_as_scalar(handles[place])) for place in touched if not handles[place].shape],
            aliases=aliases_among(handles[: len(handles) - len(self.pinned)]),
            seen_values=[(owners[x], x, x in tracer.implicit_exits) for x in tracer.exits if x in owners],
            identities=[(place, handles[place]) for place, root in roots.items() if sizes[root] > 1],
            copied_cells=list(tracer.copied_cells.items()),
            stores=list(self._plan_stores()),
            reaches=self.guards.reads,
        )

    def _plan_stores(self) -> Iterator[tuple[Callable[[Any], None], str, Any]]:
        """Where the body changed Python state that it also reads, later results depend on that being repeated.

        Setting a flag or swapping two reached tensors is. After any other change the trace is not used again.
        """
        reached = {id(x): place for place, x in enumerate(self.handles) if self.inside[place] is x}
        for link in self.links:
            new = link.read(link.holder, link.key)
            source: tuple[str, Any] | None
            if type(new) is TracedFloat and new._log is self.floats:
                source = ("number", self.floats.place_of(new))
            elif is_same(link.found, new) or self._is_harmless(link, new):
                continue
            elif id(new) in reached:
                source = ("handle", reached[id(new)])
            else:
                source = ("constant", new) if isinstance(new, ATOMS) else None
            if source is None or (setter := setter_of(link)) is None:
                self.single_use = self.single_use or f"it changes {link.path}, which it also reads"
            else:
                self.guards.keep(setter.args[0])
                yield setter, *source

    def _is_harmless(self, link: Link, new: Any) -> bool:
        old = link.found
        if is_tensor(old) and is_tensor(new) and self.tracer.owns(new._value):
            # An attribute that is set before it is read only carries a value from one part of the body to another.
            return old._value not in self.tracer.captures and old._value not in self.tracer.exits
        # A `__getattr__` may make an array or a tensor anew at each read.
        return (is_tensor(old) or is_replaceable(link)) and link.read(link.holder, link.key) is not new


def _plan_results(recording: Recording, add_output: Callable[[Value], int]) -> Results:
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
        if type(leaf) is TracedFloat and leaf._log is recording.floats:
            return "number", recording.floats.place_of(leaf)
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
            results.snapshots.append(VariablePart(position, root, steps_to(leaf), is_unchanged(leaf, recording.tracer)))
        if not leaf.shape and not acts_as_scalar(leaf):
            results.arrays_with_no_axes.append(position)
        return known.setdefault(id(leaf), ("output", position))

    return dataclasses.replace(results, sources=list(map(source_of, leaves)))


def _random_state(generators: Sequence[Any]) -> list[Any]:
    states = []
    for generator in (np.random, random, *generators):
        if isinstance(generator, np.random.Generator):
            state: Any = generator.bit_generator.state
        else:
            state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)
        states += [x.tobytes() if isinstance(x, np.ndarray) else x for x in tree.flatten(state)[0]]
    return states
