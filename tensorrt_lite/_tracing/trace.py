"""One trace of a function: its program, when it holds, where its inputs come from and its outputs go."""

import copy
import gc
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._compiler.graph import Symbol
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import is_cupy_array, to_value
from tensorrt_lite._core.scope import Override, Scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.views import acts_as_scalar, as_array, origin_of, root_of, write
from tensorrt_lite._tracing.arguments import Arguments, unwrap
from tensorrt_lite._tracing.floats import FloatLog, TracedFloat
from tensorrt_lite._tracing.guards import Guards
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.reach import Reach
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import TracingError, TracingWarning


class Match(NamedTuple):
    """What a call supplies: the arguments' tensors, those that are reached or pinned, and the floats."""

    handles: list[Tensor]
    numbers: list[Any]


def _aliases(handles: Sequence[Tensor]) -> tuple[int, ...] | None:
    """For each handle, the first place that holds the same one; None if all differ."""
    if len(set(map(id, handles))) == len(handles):
        return None
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(handle), place) for place, handle in enumerate(handles))


def _random_state(generators: Sequence[Any]) -> list[str]:
    states = [
        g.get_state(legacy=False) if hasattr(g, "get_state") else g.bit_generator.state
        for g in (np.random, *generators)
    ]
    return [
        repr(tree.map_leaves(lambda x: x.tobytes() if isinstance(x, np.ndarray) else x, states)),
        str(hash(random.getstate())),
    ]


@final
class Trace:
    def __init__(self, function: Callable[..., Any], name: str, arguments: Arguments, scope: Scope) -> None:
        self._fixed = arguments.fixed()
        reach = Reach(function, *arguments.known())
        self._guards = Guards(reach.links.values(), [function, *self._fixed])
        reached = [link.found for link in reach.links.values() if type(link.found) is Tensor]
        handles = [*arguments.tensors, *reached]
        self._aliases = _aliases(handles)

        tracer = Tracer(scope.interpreter)
        self._floats = FloatLog(arguments.floats, tracer)
        before = _random_state(reach.generators)
        try:
            with Override(interpreter=tracer):
                outputs, owners = self._record(function, arguments, handles, tracer)
        finally:
            self._floats.tracer = None
            for handle, value in tracer.touched.values():
                handle._value = value
        if _random_state(reach.generators) != before:
            warn(
                f"{name} draws from a generator of NumPy's or Python's, so every call will see the numbers of "
                "this one. Use tensorrt_lite.random.default_rng, which draws afresh.",
                TracingWarning,
            )
        self._plan_state(tracer, outputs)
        graph = tracer.finish(outputs, scope.device or scope.settings.device)
        self._plan_inputs(tracer, graph.inputs, owners)
        self.program = Program(graph)
        self._first_match: Match | None = Match(handles, self._floats.evaluate(arguments.floats) or [])

    def _record(
        self, function: Callable[..., Any], arguments: Arguments, handles: list[Tensor], tracer: Tracer
    ) -> tuple[list[Symbol], dict[Value, int]]:
        """Run the function. Returns the graph's outputs so far, and the place of the handle of each outside value."""
        reached = set(map(id, handles[len(arguments.tensors) :]))
        # An argument that the function also reaches by name has to stay one object with it.
        doubles = {id(handle): handle for handle in handles if id(handle) in reached}
        for handle in arguments.tensors:
            if id(handle) not in doubles:
                double = wrap(tracer.placeholder(handle, handle.device))
                doubles[id(handle)] = double if acts_as_scalar(handle) else as_array(double)
                tracer.arguments.add(id(double))
        inside = [doubles[id(handle)] for handle in handles]
        owners = {handle._value: place for place, handle in enumerate(inside)}
        leaves = list(map(unwrap, arguments.leaves))
        for place, handle in zip(arguments.tensor_places, inside, strict=False):
            leaves[place] = handle
        for number, place in enumerate(arguments.float_places):
            leaves[place] = self._floats.stand_in(number)
        args, kwargs = tree.unflatten(arguments.structure, leaves)
        containers = tree.containers((args, kwargs), arguments.structure)
        result = function(*args, **kwargs)

        changed = {
            place: container
            for place, (container, held) in enumerate(containers)
            if list(map(id, tree.contents(container))) != list(map(id, held))
        }
        self._changes_containers = bool(changed)
        outputs: list[Symbol] = []
        self._plan_writes(arguments, handles, inside, owners, tracer, outputs)
        self._plan_result((result, changed) if changed else result, arguments, inside, tracer, outputs)
        return outputs, owners

    def _plan_writes(
        self,
        arguments: Arguments,
        handles: list[Tensor],
        inside: list[Tensor],
        owners: dict[Value, int],
        tracer: Tracer,
        outputs: list[Symbol],
    ) -> None:
        """Each written handle from outside gets its last value after the call."""
        self._pinned: list[Tensor] = []
        self._writes: list[tuple[int, int]] = []
        self._identities: list[tuple[int, Tensor]] = []
        self._scalars: list[tuple[int, bool]] = []
        for handle, old in tracer.touched.values():
            if old not in owners:
                owners[old] = len(handles)
                self._pinned.append(handle)
                handles.append(handle)
                inside.append(handle)
            place = owners[old]
            if not handle.shape:
                self._scalars.append((place, acts_as_scalar(handles[place])))
            if handle._value is old:
                continue
            if id(handle) not in tracer.arguments:
                self._identities.append((place, handle))
            elif type(arguments.leaves[arguments.tensor_places[place]]) is not Tensor:
                raise TracingError(
                    "A traced function writes to an argument that is a NumPy or CuPy array, and the write would "
                    "be lost. Pass a tensor, or write to a copy."
                )
            # A view has passed its write on to its root, which will pass it back.
            if origin_of(handle) is None:
                self._writes.append((place, len(outputs)))
                outputs.append(tracer.symbol_of(handle._value))

    def _plan_result(
        self, result: Any, arguments: Arguments, inside: list[Tensor], tracer: Tracer, outputs: list[Symbol]
    ) -> None:
        leaves, self._structure = tree.flatten(result)
        known: dict[int, tuple[str, Any]] = {id(handle): ("handle", place) for place, handle in enumerate(inside)}
        known |= {id(inside[number]): ("argument", place) for number, place in enumerate(arguments.tensor_places)}
        self._results: list[tuple[str, Any]] = []
        for leaf in leaves:
            if id(leaf) not in known and type(leaf) is Tensor:
                known[id(leaf)] = ("output", len(outputs))
                outputs.append(tracer.symbol_of(leaf._value))
            elif type(leaf) is TracedFloat and leaf._log is self._floats:
                known[id(leaf)] = ("number", self._floats.place_of(leaf))
            is_array = isinstance(leaf, np.ndarray) or is_cupy_array(leaf)
            self._results.append(known.get(id(leaf)) or ("array" if is_array else "object", leaf))

    def _plan_state(self, tracer: Tracer, outputs: list[Symbol]) -> None:
        # A variable that was made during the trace and is gone was a local one. Any other has to be made anew.
        new_cells = weakref.WeakSet(tracer.new_cells)
        values = weakref.WeakKeyDictionary(tracer.cell_writes)
        tracer.new_cells.clear()
        tracer.cell_writes.clear()
        if new_cells:
            gc.collect()
        self.is_reusable = not new_cells
        self._written_cells: list[Cell] = list(values)
        self._first_cell_output = len(outputs)
        outputs += [values[cell] for cell in self._written_cells]
        self._copied_cells = list(tracer.copied_cells.items())

    def _plan_inputs(self, tracer: Tracer, inputs: Sequence[Symbol], owners: dict[Value, int]) -> None:
        sources: dict[Symbol, tuple[str, Any]] = {symbol: ("cell", cell) for cell, symbol in tracer.cell_inputs.items()}
        sources |= {symbol: ("number", key) for key, symbol in self._floats.inputs.items()}
        sources |= {value.data: ("handle", place) for value, place in owners.items() if tracer.owns(value)}
        for value, symbol in tracer.captures.items():
            sources[symbol] = ("handle", owners[value]) if value in owners else ("value", value)
        self._sources = [sources[symbol] for symbol in inputs]
        self._seen_values = [(owners[x], x, x in tracer.implicit_exits) for x in tracer.exits if x in owners]
        self._lock = Locked({*tracer.cell_inputs, *self._written_cells})

    def take_first_match(self) -> Match:
        """The inputs of the call that was traced, whose Python state the tracing may have changed since."""
        match, self._first_match = self._first_match, None
        assert match is not None
        return match

    def check(self, arguments: Arguments, scope: Scope) -> Match | str:
        """What to call this trace with, or why it does not hold."""
        reached = self._guards.check()
        if isinstance(reached, str):
            return reached
        handles = arguments.tensors + reached
        if _aliases(handles) != self._aliases:
            return "other arguments are now one and the same tensor"
        numbers = self._floats.evaluate(arguments.floats) if arguments.floats else []
        if numbers is None:
            old, new = self._floats.arguments(), arguments.floats
            return f"it needs the values of its float arguments, which were {old} and are now {new}"
        handles += self._pinned
        for place, value, is_implicit in self._seen_values:
            if handles[place]._value is not value or (is_implicit and scope.interpreter.is_differentiating(value)):
                return "a tensor whose numbers it reads in Python has changed"
        for place, handle in self._identities:
            if handles[place] is not handle:
                return "a tensor that it reaches by name and writes to was replaced"
        for place, is_scalar in self._scalars:
            if acts_as_scalar(handles[place]) != is_scalar:
                return "a tensor with no axes that it updates is now of the other kind, scalar or array"
        return Match(handles, numbers)

    def writes_to_shared_memory(self, handles: Sequence[Tensor]) -> bool:
        """Whether a write would show in another input, through a view that the trace does not know of."""
        if not self._writes:
            return False
        traced = {id(handle) for _, handle in self._identities}
        for place, _ in self._writes:
            root = root_of(handles[place])
            for other in handles:
                if other is not handles[place] and root_of(other) is root and {id(other), id(handles[place])} - traced:
                    return True
        return False

    def run(self, match: Match, arguments: Arguments, scope: Scope) -> Any:
        handles, numbers = match
        interpreter = scope.interpreter
        with self._lock:
            inputs = [
                handles[source]._value
                if kind == "handle"
                else interpreter.read(source)
                if kind == "cell"
                else to_value(numbers[source[0]], source[1])
                if kind == "number"
                else source
                for kind, source in self._sources
            ]
            if self._written_cells:
                outputs = self.program._call(inputs, scope)
                interpreter.write(self._written_cells, outputs[self._first_cell_output :], scope)
        if not self._written_cells:
            outputs = self.program._call(inputs, scope)
        for cell, destination in self._copied_cells:
            interpreter.note_copy(cell, destination)
        for place, position in self._writes:
            write(handles[place], outputs[position])
        pools = {
            "output": list(map(wrap, outputs[: self._first_cell_output])),
            "handle": handles,
            "argument": arguments.leaves,
            "number": numbers,
        }
        leaves = [
            source if kind == "object" else copy.copy(source) if kind == "array" else pools[kind][source]
            for kind, source in self._results
        ]
        result = tree.unflatten(self._structure, leaves)
        if not self._changes_containers:
            return result
        containers = tree.containers(arguments.nest, arguments.structure)
        for place, contents in result[1].items():
            tree.overwrite(containers[place][0], contents)
        return result[0]
