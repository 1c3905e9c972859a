"""Running a function's Python body once, on stand-ins for its arguments."""

import contextlib
import gc
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.scope import Override, Scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, Symbol, without_dead_nodes, without_unread_inputs
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array, layout_of
from tensorrt_lite._tracing.call.arguments import Arguments, unwrap
from tensorrt_lite._tracing.floats import FloatLog
from tensorrt_lite._tracing.guards.checks import Guards
from tensorrt_lite._tracing.guards.discovery import Reach
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import Error, TracingWarning

# Where a graph's input comes from: a "handle" by its place, a "cell", a "number" by its place and dtype, or a
# fixed "value".
InputSource: TypeAlias = tuple[str, Any]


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

        before = _random_state(reach.generators)
        try:
            self._run(function)
        except Exception:
            with contextlib.suppress(Error):
                self.initialise_variables()
            raise
        self._forget_local_variables()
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

    def _run(self, function: Callable[..., Any]) -> None:
        arguments = self.arguments
        leaves = list(map(unwrap, arguments.leaves))
        for place, handle in zip(arguments.tensor_places, self.inside, strict=False):
            leaves[place] = handle
        for number, place in enumerate(arguments.float_places):
            leaves[place] = self.floats.stand_in(number)
        args, kwargs = tree.unflatten(arguments.structure, leaves)
        self.containers = tree.containers((args, kwargs), arguments.structure)
        try:
            with Override(interpreter=self.tracer):
                self.result = function(*args, **kwargs)
        finally:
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

    def sources_of(self, inputs: Sequence[Symbol]) -> list[InputSource]:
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
            inputs = gather(self.sources_of(graph.inputs), self.handles, self.numbers(), interpreter)
            interpreter.write(list(symbols), interpret(graph, inputs), self.scope)


def _random_state(generators: Sequence[Any]) -> list[Any]:
    states = []
    for generator in (np.random, random, *generators):
        if isinstance(generator, np.random.Generator):
            state: Any = generator.bit_generator.state
        else:
            state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)
        states += [x.tobytes() if isinstance(x, np.ndarray) else x for x in tree.flatten(state)[0]]
    return states
