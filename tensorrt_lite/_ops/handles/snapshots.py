"""The live slices of variables, which a derivative follows for as long as their variables have not changed."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor


class _Entry(weakref.ref[Tensor]):
    # The id of the bottom of the chain that it was taken under, and what that had for the variable then.
    __slots__ = ("bottom", "content")
    bottom: int
    content: object


_entries: dict[int, _Entry] = {}


def note_taken(view: Tensor, cell: Cell) -> None:
    bottom, entry = peek_scope().interpreter.bottom, _Entry(view, functools.partial(_entries.pop, id(view)))
    entry.bottom, entry.content = id(bottom), bottom.content_of(cell)
    _entries[id(view)] = entry


def forget(view: Tensor) -> None:
    _entries.pop(id(view), None)


def is_unchanged(view: Any, bottom: Interpreter) -> bool:
    """Whether a view of a variable was taken under `bottom`, from what that still has for the variable."""
    while not hasattr(parent := view._origin.parent, "_cell"):
        view = parent
    entry = _entries.get(id(view))
    return entry is not None and entry.bottom == id(bottom) and entry.content is bottom.content_of(parent._cell)


def unchanged() -> Iterator[tuple[Tensor, Cell, bool]]:
    """Each that holds what its variable does, with the variable's cell and whether it is from outside the trace."""
    for entry in list(_entries.values()):
        view: Any = entry()
        if view is not None:
            cell, bottom = view._origin.parent._cell, peek_scope().interpreter.bottom
            if entry.bottom == id(EAGER) and entry.content is not cell.version:
                forget(view)
            elif entry.bottom == id(EAGER) or is_unchanged(view, bottom):
                yield view, cell, bottom.is_tracing and entry.bottom != id(bottom)
