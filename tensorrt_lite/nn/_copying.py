"""Making the functions that a module holds follow a copy of it."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from tensorrt_lite.nn._parts import Search, captured_by, ends_of


@contextlib.contextmanager
def rebinding(module: Any, memo: dict[int, Any]) -> Iterator[None]:
    """`deepcopy` shares functions, so one that closes over a layer would go on using the original's variables.

    Within this block it gives a twin for each function in `module` that leads to it or to a part of it.
    """
    search = Search(module)
    own = {id(module), *[id(part.thing) for part in search.parts]}
    blanks: list[tuple[Any, str, Any]] = []

    def leads_back(thing: Any, above: tuple[Any, ...]) -> bool:
        found = False
        for end in ends_of(thing):
            if type(end) is FunctionType:
                found |= id(end) in memo or (end not in above and gets_twin(end, (*above, end)))
            else:
                found |= id(end) in own
        return found

    def gets_twin(function: FunctionType, above: tuple[Any, ...]) -> bool:
        captured = {
            position: thing
            for position, thing, uses in captured_by(function)
            if leads_back([used for _, _, used in uses], above) or id(thing) in own
        }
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

    leads_back([thing for thing in search.met.values() if type(thing) is FunctionType], ())
    yield
    for holder, name, held in blanks:
        setattr(holder, name, copy.deepcopy(held, memo))
