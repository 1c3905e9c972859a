"""Making the functions that a module holds follow a copy of it."""

import contextlib
import copy
import functools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np

from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite.nn._traversal import Search, attributes_of, captured_by, ends_of


@contextlib.contextmanager
def rebinding(search: Search, memo: dict[int, Any]) -> Iterator[None]:
    """`deepcopy` shares functions, so one that closes over a layer would go on using the original's variables.

    What is copied within this block gets a twin for each function in the module that leads to it or to a part of it.
    """
    own = {id(search.root), *[id(part.thing) for part in search.parts]}
    # The modules inside it share these.
    twins: dict[int, FunctionType] = memo.setdefault(id(rebinding), {})
    earlier = {id(memo), *memo}
    blanks: list[tuple[Any, str, Any]] = []

    def leads_back(thing: Any, above: tuple[Any, ...]) -> bool:
        found = False
        for end in ends_of(thing):
            if type(end) is FunctionType:
                found |= id(end) in twins or (end not in above and gets_twin(end, (*above, end)))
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
        twin = twins[id(function)] = FunctionType(function.__code__, function.__globals__, closure=cells)
        for name in (*functools.WRAPPER_ASSIGNMENTS, *fields):
            setattr(twin, name, getattr(function, name))
        blanks.extend((cells[position], "cell_contents", held) for position, held in captured.items())
        blanks.extend((twin, name, fields[name]) for name in changed)
        return True

    leads_back([thing for thing in search.met.values() if type(thing) is FunctionType], ())
    yield
    for holder, name, held in blanks:
        setattr(holder, name, _swapped(copy.deepcopy(held, memo), twins))
    for made in [made for key, made in memo.items() if twins and key not in earlier]:
        _swap_inside(made, twins)


def _swapped(thing: Any, twins: dict[int, FunctionType]) -> Any:
    if not isinstance(thing, tuple):
        return twins.get(id(thing), thing)
    items = [_swapped(item, twins) for item in thing]
    return thing if all(map(operator.is_, items, thing)) else getattr(thing, "_make", type(thing))(items)


def _swap_inside(made: Any, twins: dict[int, FunctionType]) -> None:
    """`deepcopy` cannot be left to do this: from Python 3.14 it does not look for functions in its memo."""
    held: Iterable[tuple[Any, Any]] = ()
    if isinstance(made, dict):
        held = made.items()
    elif isinstance(made, list | deque):
        held = enumerate(made)
    elif isinstance(made, np.ndarray) and made.dtype == object:
        held = np.ndenumerate(made)
    elif isinstance(made, functools.partial):
        made.__setstate__(_swapped((made.func, made.args, made.keywords, vars(made)), twins))  # type: ignore[attr-defined]
    for key, old in list(held):
        if (new := _swapped(old, twins)) is not old:
            made[key] = new
    for name, old in [] if isinstance(made, Tensor) else list(attributes_of(made).items()):
        if (new := _swapped(old, twins)) is not old:
            object.__setattr__(made, name, new)
