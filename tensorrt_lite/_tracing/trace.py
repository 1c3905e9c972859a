"""One trace of a function: its program, when it holds, where its inputs come from and its outputs go."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, final

from tensorrt_lite._base import tree
from tensorrt_lite._compiler.graph import Symbol
from tensorrt_lite._core.cell import Locked
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.views import acts_as_scalar, check_writable, origin_of, prepare_write, root_of, write
from tensorrt_lite._tracing.arguments import Arguments
from tensorrt_lite._tracing.floats import TracedFloat
from tensorrt_lite._tracing.guards import Slot, is_replaceable, slot_of
from tensorrt_lite._tracing.links import ATOMS, Link, is_same
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.recording import Recording, gather
from tensorrt_lite._tracing.results import Results
from tensorrt_lite.errors import TracingError


class Match(NamedTuple):
    """What a call supplies: its tensors, in the order of `Recording.handles`, and the floats."""

    handles: list[Tensor]
    numbers: list[Any]


def _aliases(handles: Sequence[Tensor]) -> tuple[int, ...] | None:
    """For each handle, the first place that holds the same one; None if all differ."""
    if len(set(map(id, handles))) == len(handles):
        return None
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(handle), place) for place, handle in enumerate(handles))


@final
class Trace:
    """The graph's outputs are, in order: tensors that were written to, results, and variables' new values."""

    def __init__(self, recording: Recording) -> None:
        tracer, scope = recording.tracer, recording.scope
        outputs: list[Symbol] = []

        def add_output(value: Value) -> int:
            outputs.append(tracer.symbol_of(value))
            return len(outputs) - 1

        self._writes = [(place, add_output(recording.written[place])) for place in _roots_written(recording)]
        self._results = Results(recording, add_output)
        self._written_cells, self._first_cell_output = list(tracer.cell_writes), len(outputs)
        graph = tracer.finish([*outputs, *tracer.cell_writes.values()], scope.device or scope.settings.device)
        self.program = Program(graph)
        self._sources = recording.sources_of(graph.inputs)
        self._lock = Locked({*tracer.cell_inputs, *self._written_cells})
        self._copied_cells = list(tracer.copied_cells.items())
        self._plan_checks(recording)
        # Why this trace serves only the call that made it.
        self.single_use = "it makes a variable that outlives the call" if tracer.new_cells else None
        self._plan_stores(recording)

    def _plan_checks(self, recording: Recording) -> None:
        tracer, owners, handles = recording.tracer, recording.owners, recording.handles
        self._guards, self._floats, self._pinned = recording.guards, recording.floats, recording.pinned
        # The key knows these by their ids, which stay theirs while they live.
        self._fixed = recording.arguments.fixed()
        self._aliases = _aliases(handles[: len(handles) - len(self._pinned)])
        self._seen_values = [(owners[x], x, x in tracer.implicit_exits) for x in tracer.exits if x in owners]
        touched = [owners[old] for _, old in tracer.touched.values()]
        self._scalars = [(place, acts_as_scalar(handles[place])) for place in touched if not handles[place].shape]
        # The graph holds how a write travelled among views, which is true of those very tensors alone.
        roots = {place: id(root_of(recording.inside[place])) for place in recording.written}
        sizes = Counter(roots.values())
        self._identities = [(place, handles[place]) for place, root in roots.items() if sizes[root] > 1]

    def _plan_stores(self, recording: Recording) -> None:
        """Where the body changed Python state that it also reads, later results depend on that being repeated.

        Setting a flag or swapping two reached tensors is. After any other change the trace is not used again.
        """
        self._stores: list[tuple[Slot, str, Any]] = []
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
                self._stores.append((slot, *source))

    def _is_harmless(self, recording: Recording, link: Link, new: Any) -> bool:
        old = link.found
        if type(old) is Tensor and type(new) is Tensor and recording.tracer.owns(new._value):
            # An attribute that is set before it is read only carries a value from one part of the body to another.
            return old._value not in recording.tracer.captures and old._value not in recording.tracer.exits
        # A `__getattr__` may make an array or a tensor anew at each read.
        return (type(old) is Tensor or is_replaceable(link)) and link.read(link.holder, link.key) is not new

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
                return "a tensor that it reaches by name and writes to, and that has views, was replaced"
        for place, is_scalar in self._scalars:
            if acts_as_scalar(handles[place]) != is_scalar:
                return "a tensor with no axes that it updates is now of the other kind, scalar or array"
        return Match(handles, numbers)

    def writes_to_shared_memory(self, handles: Sequence[Tensor], arguments: Arguments) -> bool:
        """Whether a write would show in another input, through a view or a container that the trace saw as two."""
        if changed := self._results.changed_containers:
            ids = [id(container) for container, _ in tree.containers(arguments.nest, arguments.structure)]
            if any(ids.count(ids[place]) > 1 or self._guards.reads(ids[place]) for place in changed):
                return True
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
        for place, _ in self._writes:
            # Before any state has changed.
            check_writable(handles[place])
            prepare_write(handles[place])
        with self._lock:
            inputs = gather(self._sources, handles, numbers, interpreter)
            if self._written_cells:
                outputs = self.program._call(inputs, scope)
                interpreter.write(self._written_cells, outputs[self._first_cell_output :], scope)
        if not self._written_cells:
            # With nothing to commit, other threads need not wait for the variables.
            outputs = self.program._call(inputs, scope)
        for cell, destination in self._copied_cells:
            interpreter.note_copy(cell, destination)
        for place, position in self._writes:
            write(handles[place], outputs[position])
        for (store, holder, key), kind, source in self._stores:
            store(holder, key, handles[source] if kind == "handle" else numbers[source] if kind == "number" else source)
        return self._results.build(outputs[: self._first_cell_output], handles, numbers, arguments)


def _roots_written(recording: Recording) -> list[int]:
    """The places to write to after each call. A view has passed its write on to its root, which passes it back."""
    arguments = recording.arguments
    for place, position in enumerate(arguments.tensor_places):
        if place in recording.written and type(arguments.leaves[position]) is not Tensor:
            raise TracingError(
                "A traced function writes to an argument that is a NumPy or CuPy array, and the write would "
                "be lost. Pass a tensor, or write to a copy."
            )
    return [place for place in recording.written if origin_of(recording.inside[place]) is None]
