"""Finding what a module's attributes hold, and making the functions among them follow a copy."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from tensorrt_lite._base import tree
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor

PLAIN = frozenset({bool, int, float, str, type(None)})


def parts_in(
    name: str, value: Any, kinds: Any = Tensor | Stateful, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """A wrapper adds nothing to a name, so a module's checkpoints fit with it and without it."""
    if isinstance(value, kinds):
        yield name, value
    elif isinstance(value, list | tuple | dict) or dataclasses.is_dataclass(type(value)):
        for key, item in tree.items(value):
            if type(item) not in PLAIN and id(item) not in above:
                yield from parts_in(f"{name}.{key}", item, kinds, (*above, id(value)))
    elif isinstance(value, functools.partial):
        yield from parts_in(name, value.func, kinds, above)
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        yield from parts_in(name, value.__wrapped__, kinds, above)


def _captured(function: FunctionType) -> dict[int, Any]:
    """What its closure holds, by position."""
    found = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[position] = cell.cell_contents
    return found


@contextlib.contextmanager
def rebinding(attributes: list[Any], own: set[int], memo: dict[int, Any]) -> Iterator[None]:
    """`deepcopy` shares functions, so one that closes over a module would go on using the original's variables.

    Within this block it gives a twin for each function in `attributes` that leads to an object whose id is in `own`.
    """
    blanks: list[tuple[Any, str, Any]] = []

    def leads_back(thing: Any, above: tuple[Any, ...]) -> bool:
        found = False
        for _, part in parts_in("", thing, Tensor | Stateful | FunctionType | MethodType):
            if type(part) is FunctionType:
                found |= id(part) in memo or (part not in above and gets_twin(part, (*above, part)))
            else:
                found |= id(part.__self__ if type(part) is MethodType else part) in own
        return found

    def gets_twin(function: FunctionType, above: tuple[Any, ...]) -> bool:
        captured = {position: x for position, x in _captured(function).items() if leads_back(x, above)}
        fields = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
        changed = [name for name, held in fields.items() if leads_back(held, above)]
        if not captured and not changed:
            return False
        cells = tuple(CellType() if at in captured else cell for at, cell in enumerate(function.__closure__ or ()))
        twin = memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=cells)
        for name in (*functools.WRAPPER_ASSIGNMENTS, *fields):
            setattr(twin, name, getattr(function, name))
        blanks.extend((cells[position], "cell_contents", held) for position, held in captured.items())
        blanks.extend((twin, name, fields[name]) for name in changed)
        return True

    leads_back(attributes, ())
    yield
    for holder, name, held in blanks:
        setattr(holder, name, copy.deepcopy(held, memo))
