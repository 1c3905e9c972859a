"""What a program checks before it runs, where a traced function would make another trace."""

import itertools
from collections.abc import Sequence

from tensorrt_lite._core.dispatch import check_policy
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._tracing.call.convention import Bound, Convention, Fixed
from tensorrt_lite._tracing.call.routine import Match, Routine
from tensorrt_lite._tracing.runner import CALL
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError


def match_call(
    name: str, routine: Routine, convention: Convention, bound: Bound, held: list[Tensor], aliases: Sequence[int]
) -> Match:
    scope, handles, places = current_scope(), bound.tensors + held, convention.tensor_places

    def called(place: int) -> str:
        return convention.paths[places[place]] if place < len(places) else "a tensor that it reaches by name"

    def given(place: int) -> object:
        return bound.leaves[places[place]] if place < len(places) else handles[place]

    for place, first in enumerate(aliases):
        if given(place) is not given(first):
            raise ArgumentTypeError(
                f"{name}: {called(first)} and {called(place)} were one tensor when it was lowered, and are now two. "
                "Lower the function with a tensor of its own for each."
            )
    for place, _ in routine.writes:
        if not is_tensor(given(place)):
            raise ArgumentTypeError(
                f"{name} writes to {called(place)}, which should be a tensor, got {type(given(place)).__name__}."
            )
        twins = [other for other, handle in enumerate(handles) if handle is handles[place] and other != place]
        if any(max(other, place) >= len(aliases) or aliases[other] != aliases[place] for other in twins):
            raise _shared_memory(name)
    for place in routine.results.changed_containers:
        if type(bound.containers[place]) is not convention.container_types[place]:
            raise ArgumentTypeError(
                f"{name} changes an argument that should be a {convention.container_types[place].__name__}, "
                f"got {type(bound.containers[place]).__name__}."
            )
    if routine.writes_to_shared_memory(handles, bound):
        raise _shared_memory(name)
    if (objection := routine.objection_to(handles, scope)) is not None:
        raise ArgumentTypeError(f"{name} has to be lowered again, since {objection}.")
    numbers = routine.floats.evaluate(bound.floats)
    if numbers is None:
        paths = [path for path, leaf in zip(convention.paths, convention.leaves, strict=True) if leaf is float]
        pairs = zip(paths, routine.floats.arguments(), bound.floats, strict=True)
        changes = ", ".join(f"{path} was {old} and is now {new}" for path, old, new in pairs if repr(old) != repr(new))
        raise ArgumentTypeError(
            f"{name} depends on the values of its float arguments: {changes}. Lower the function with these."
        )
    for position, (place, tensor) in enumerate(zip(places, bound.tensors, strict=True)):
        device = convention.leaves[place].device
        if device is not None and tensor.device is not device:
            check_policy(CALL, position, tensor._value, device, scope)
    return handles, numbers


def _shared_memory(name: str) -> ArgumentError:
    return ArgumentError(f"{name} writes to one of two inputs that share memory. Pass a copy of one.")


def name_variables(
    routine: Routine, convention: Convention, known: Sequence[tuple[str, Variable]]
) -> dict[str, Variable]:
    """The variables that a routine takes, uses or returns, oldest first. Those not `known` get a number."""
    pairs = zip(convention.paths, convention.leaves, strict=True)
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
