"""One trace of a function: its routine, and when that holds."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, final

from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._core.library import Lookup
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ops.handles.views import acts_as_scalar, layout_of, origin_of, root_of
from tensorrt_lite._tracing.call.arguments import Arguments
from tensorrt_lite._tracing.call.convention import convention_of
from tensorrt_lite._tracing.call.results import plan_results
from tensorrt_lite._tracing.call.routine import Routine, aliases_among
from tensorrt_lite._tracing.floats import TracedFloat
from tensorrt_lite._tracing.guards.checks import LibraryGuard, is_replaceable, slot_of
from tensorrt_lite._tracing.guards.links import ATOMS, Link, is_same
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.recording import Recording
from tensorrt_lite.errors import TracingError


def _routine_of(recording: Recording) -> Routine:
    tracer, scope, owners, handles = recording.tracer, recording.scope, recording.owners, recording.handles
    outputs: list[Symbol] = []

    def add_output(value: Value) -> int:
        outputs.append(tracer.symbol_of(value))
        return len(outputs) - 1

    writes = [(place, add_output(recording.written[place])) for place in _roots_written(recording)]
    results = plan_results(recording, add_output)
    graph = tracer.finish([*outputs, *tracer.cell_writes.values()], scope.device or scope.settings.device)
    touched = [owners[old] for _, old in tracer.touched.values()]
    roots = {place: id(root_of(recording.inside[place])) for place in recording.written}
    sizes = Counter(roots.values())
    return Routine(
        Runner(graph),
        recording.sources_of(graph.inputs),
        recording.floats,
        results,
        writes,
        list(tracer.cell_writes),
        scalars=[(place, acts_as_scalar(handles[place])) for place in touched if not handles[place].shape],
        seen_values=[(owners[x], x, x in tracer.implicit_exits) for x in tracer.exits if x in owners],
        identities=[(place, handles[place]) for place, root in roots.items() if sizes[root] > 1],
        copied_cells=list(tracer.copied_cells.items()),
        reaches=recording.guards.reads,
    )


@final
class Trace:
    def __init__(self, recording: Recording, lookups: Sequence[Lookup]) -> None:
        self.routine = _routine_of(recording)
        self._name, self._guards, self._pinned = recording.name, recording.guards, recording.pinned
        # The key knows the fixed arguments by their ids, which stay theirs while this holds them.
        self.convention = convention_of(recording.function, recording.arguments)
        self._aliases = aliases_among(recording.handles[: len(recording.handles) - len(self._pinned)])
        self._variables = recording.variables
        # Why this trace serves only the call that made it.
        self.single_use = "it makes a variable that outlives the call" if recording.tracer.new_cells else None
        self._plan_stores(recording)
        # What else must hold, beyond the guards. Each takes the handles and the scope, and says why it does not.
        self._conditions: list[Callable[[list[Tensor], Scope], str | None]] = []
        if lookups:
            self._conditions.append(LibraryGuard(lookups).objection)
        # Gaps decide whether a reshape is a view. With none, and nothing written or shared, the trace suits any.
        layouts = _layouts(recording.handles)
        if layouts != [x._strides for x in recording.handles] or self.routine.writes or self.routine.results.views:
            self._conditions.append(
                lambda handles, _: None if _layouts(handles) == layouts else "a tensor is a view with other strides"
            )
        if self.routine.has_conditions:
            self._conditions.append(self.routine.objection_to)

    @property
    def program(self) -> Program:
        """The trace on its own. It holds the tensors that are reached now, and guards no Python state."""
        reached = self._guards.check()
        flaw = self.single_use or ("it changes Python state that it also reads" if self.routine.stores else None)
        if isinstance(reached, str):
            flaw = flaw or reached
            reached = []
        held = [*reached, *self._pinned]
        return object.__new__(Program)._set_up(
            self._name, self.routine, self.convention, held, self._aliases, self._variables, flaw
        )

    def _plan_stores(self, recording: Recording) -> None:
        """Where the body changed Python state that it also reads, later results depend on that being repeated.

        Setting a flag or swapping two reached tensors is. After any other change the trace is not used again.
        """
        reached = {id(x): place for place, x in enumerate(recording.handles) if recording.inside[place] is x}
        for link in recording.links:
            new = link.read(link.holder, link.key)
            source: tuple[str, Any] | None
            if type(new) is TracedFloat and new._log is recording.floats:
                source = ("number", recording.floats.place_of(new))
            elif is_same(link.found, new) or self._is_harmless(recording, link, new):
                continue
            elif id(new) in reached:
                source = ("handle", reached[id(new)])
            else:
                source = ("constant", new) if isinstance(new, ATOMS) else None
            if source is None or (slot := slot_of(link)) is None:
                self.single_use = self.single_use or f"it changes {link.path}, which it also reads"
            else:
                self._guards.keep(slot.holder)
                self.routine.stores.append((slot, *source))

    def _is_harmless(self, recording: Recording, link: Link, new: Any) -> bool:
        old = link.found
        if is_tensor(old) and is_tensor(new) and recording.tracer.owns(new._value):
            # An attribute that is set before it is read only carries a value from one part of the body to another.
            return old._value not in recording.tracer.captures and old._value not in recording.tracer.exits
        # A `__getattr__` may make an array or a tensor anew at each read.
        return (is_tensor(old) or is_replaceable(link)) and link.read(link.holder, link.key) is not new

    def match(self, arguments: Arguments, scope: Scope) -> str | None:
        """Give the call its handles and numbers, or say why this trace does not hold for it."""
        reached = self._guards.check()
        if isinstance(reached, str):
            return reached
        handles = arguments.tensors + reached
        if len(handles) > 1 and aliases_among(handles) != self._aliases:
            return "other arguments are now one and the same tensor"
        numbers = self.routine.floats.evaluate(arguments.floats) if arguments.floats else []
        if numbers is None:
            old, new = self.routine.floats.arguments(), arguments.floats
            return f"it needs the values of its float arguments, which were {old} and are now {new}"
        handles += self._pinned
        for objection in self._conditions:
            if (reason := objection(handles, scope)) is not None:
                return reason
        arguments.handles, arguments.numbers = handles, numbers
        return None


def _layouts(handles: list[Tensor]) -> list[Strides]:
    return [x._strides if origin_of(x) is None else layout_of(x).strides for x in handles]


def _roots_written(recording: Recording) -> list[int]:
    """The places to write to after each call. A view has passed its write on to its root, which passes it back."""
    arguments = recording.arguments
    for place, position in enumerate(arguments.tensor_places):
        if place in recording.written and not is_tensor(arguments.leaves[position]):
            raise TracingError(
                "A traced function writes to an argument that is a NumPy or CuPy array, and the write would "
                "be lost. Pass a tensor, or write to a copy."
            )
    return [place for place in recording.written if origin_of(recording.inside[place]) is None]
