"""`Program`: one trace of a function on its own, which can be read, called and saved."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias, final

from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._compiler.body import CALL
from tensorrt_lite._compiler.executable import kernel_sources
from tensorrt_lite._core.dispatch import check_policy
from tensorrt_lite._core.scope import Scope, current_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._session.graph import Graph, readable
from tensorrt_lite._tracing.call.arguments import Call, Fixed
from tensorrt_lite._tracing.call.routine import Routine
from tensorrt_lite._tracing.comparison import are_alike
from tensorrt_lite._tracing.explanation import Control, explanation
from tensorrt_lite._tracing.guards.outside import is_array
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, TracingError

TARGETS = ("c", "cuda")
_Named: TypeAlias = Sequence[tuple[str, Variable]]


@final
class Program:
    """What a function is traced to for one signature. `function(f).lower(*args)` and `load_function` give it."""

    # A traced function that calls this one takes these tensors as inputs.
    _python_state = ("_held",)

    name: str
    """The name of the function."""

    @entry_point
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Program is not called directly. Use function(f).lower(*args) or load_function.")

    def _set_up(self, name: str, routine: Routine, held: list[Tensor], variables: _Named, flaw: str | None) -> Self:
        """The routine's handles are the arguments and then the `held`. A `flaw` is why it cannot run again."""
        self.name, self._routine, self._held, self._flaw = name, routine, held, flaw
        self._variables = _name_variables(routine, variables)
        self._graph: Graph | None = None
        # What a traced function's program adds: the holders of its stores, and the loops and branches of its source.
        self._objects: tuple[Any, ...] = ()
        self._control: Mapping[Control, int] = {}
        return self

    def __repr__(self) -> str:
        return f"<Program {self.name}>"

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run it, on arguments that are nested, shaped and typed as those that it was lowered with."""
        self._check_can_run()
        scope, call = current_scope(), self._routine.convention.bind(self.name, args, kwargs)
        self._match(call, scope)
        return self._routine.run(call, scope)

    def _match(self, call: Call, scope: Scope) -> None:
        """As `Trace.match`, but where a function would make another trace, this raises."""
        routine, convention = self._routine, self._routine.convention
        call.handles, call.objects = call.tensors + self._held, self._objects
        if routine.aliases or routine.changes_inputs:
            self._check_identities(call)
        if (objection := routine.objection_to(call.handles, scope)) is not None:
            raise ArgumentTypeError(f"{self.name} has to be lowered again, since {objection}.")
        numbers = routine.floats.evaluate(call.floats)
        if numbers is None:
            paths = [path for path, leaf in zip(convention.paths, convention.leaves, strict=True) if leaf is float]
            triples = zip(paths, map(repr, routine.floats.arguments()), map(repr, call.floats), strict=True)
            changes = ", ".join(f"{path} was {old} and is now {new}" for path, old, new in triples if old != new)
            raise ArgumentTypeError(
                f"{self.name} depends on the values of its float arguments: {changes}. Lower the function with these."
            )
        for position, tensor in enumerate(call.tensors):
            device = convention.leaves[call.tensor_places[position]].device
            if device is not None and tensor.device is not device:
                check_policy(CALL, position, tensor._value, device, scope)
        call.numbers = numbers

    def _check_identities(self, call: Call) -> None:
        """What was one tensor must be one, and what is written to must be of its own and able to take the write."""
        name, routine, convention, aliases = self.name, self._routine, self._routine.convention, self._routine.aliases
        handles, given = call.handles, [*(call.leaves[place] for place in call.tensor_places), *self._held]
        paths = [convention.paths[place] for place in call.tensor_places]
        paths += ["a tensor that it reaches by name"] * len(self._held)
        for place, first in enumerate(aliases):
            if given[place] is not given[first]:
                raise ArgumentTypeError(
                    f"{name}: {paths[first]} and {paths[place]} were one tensor when it was lowered, and are now two. "
                    "Lower the function with a tensor of its own for each."
                )
        is_shared = False
        for place, _ in routine.writes:
            if not is_tensor(given[place]) and not is_array(given[place]):
                raise ArgumentTypeError(
                    f"{name} writes to {paths[place]}, which should be a tensor or an array, got "
                    f"{type(given[place]).__name__}."
                )
            twins = [other for other, handle in enumerate(handles) if handle is handles[place] and other != place]
            is_shared |= any(max(other, place) >= len(aliases) or aliases[other] != aliases[place] for other in twins)
        for place in routine.results.changed_containers:
            if type(call.containers[place]) is not convention.container_types[place]:
                raise ArgumentTypeError(
                    f"{name} changes an argument that should be a {convention.container_types[place].__name__}, "
                    f"got {type(call.containers[place]).__name__}."
                )
        if is_shared or routine.writes_to_shared_memory(call):
            raise ArgumentError(f"{name} writes to one of two inputs that share memory. Pass a copy of one.")

    def _has_definition_of(self, other: "Program") -> bool:
        return are_alike([_parts_of(self._routine), self._held], [_parts_of(other._routine), other._held])

    def _check_can_run(self) -> None:
        if self._flaw is not None:
            raise TracingError(
                f"This program of {self.name} cannot run on its own, since {self._flaw}. If that happens only at "
                "the first call, lower the function again. Otherwise keep that state in a Variable."
            )

    @property
    def variables(self) -> dict[str, Variable]:
        """The variables that it uses, each under the name by which the function reached it."""
        return dict(self._variables)

    @property
    @entry_point
    def graph(self) -> Graph:
        """The ops that are left after simplification. Print it to read them."""
        if self._graph is None:
            self._graph = readable(self._routine.runner.graph)
        return self._graph

    @entry_point
    def explain(self) -> str:
        """What was compiled, what was not, and why.

        It lists each loop and branch of the source, and each op that runs outside the generated code, with its line.
        """
        return explanation(self.name, self._routine.runner, self._control)

    @entry_point
    def kernels(self, target: str) -> list[str]:
        """The complete source of each generated kernel, in the order in which they run.

        `target` is "c" or "cuda", on any machine. On a GPU, matrix products are cuBLAS's and have no source.
        """
        if target not in TARGETS:
            raise ArgumentError(f"kernels: there is no target {target!r}. {choices(target, TARGETS)}")
        return [source for stage in self._routine.runner.stages for source in kernel_sources(stage.graph, target)]


def _name_variables(routine: Routine, known: _Named) -> dict[str, Variable]:
    """The variables that a routine takes, uses or returns, oldest first. Those not `known` get a number."""
    pairs = zip(routine.convention.paths, routine.convention.leaves, strict=True)
    taken = [(path, leaf.value) for path, leaf in pairs if type(leaf) is Fixed and type(leaf.value) is Variable]
    returned = [source for _, source in routine.results.sources if type(source) is Variable]
    every = [*(variable for _, variable in taken), *returned, *(cell.handle() for cell in routine.cells)]
    used = {variable._cell.serial: variable for variable in every if variable is not None}
    names: dict[int, str] = {}
    spoken_for: set[str] = set()
    for path, variable in (*known, *taken):
        if id(variable) not in names and path not in spoken_for:
            names[id(variable)] = path
            spoken_for.add(path)
    spare = (name for number in itertools.count() if (name := f"variable_{number}") not in spoken_for)
    return {names.get(id(x)) or next(spare): x for _, x in sorted(used.items())}


# Whether two programs are one definition, which the function library asks


def _parts_of(routine: Routine) -> list[Any]:
    """All that settles what a program does with its tensors. Its name and its source lines do not."""
    floats, convention = routine.floats, routine.convention
    # The other numbers are only those of the call that was traced.
    constants = [place for place, (f, _) in enumerate(floats.steps, len(floats.arguments())) if f is None]
    numbers = {place: floats.numbers[place] for place in sorted({*constants, *floats.guarded})}
    state = [routine.writes, routine.written_cells, routine.scalars, routine.seen_values, routine.identities]
    call = [convention.structure, convention.leaves, routine.aliases, floats.steps, numbers]
    return [routine.runner.graph, routine.sources, routine.results, state, call]
