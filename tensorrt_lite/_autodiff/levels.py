"""What reverse and forward mode share. Neither wraps a value: each marks the values that it follows."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any, ClassVar, Generic, TypeVar, final

from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.value import Value

Marked = TypeVar("Marked")

_marking = new_lock()
_FIRST_SWEEP = 1024


@final
class Tag:
    """Stands for a level on its marks. A reset makes a new one, which disowns them all at once."""

    __slots__ = ("cuts", "is_over", "roots")

    def __init__(self) -> None:
        self.is_over = False
        # The serials of the nodes that a tape watches.
        self.roots: set[int] = set()
        # How values were taken out of the derivative, to explain a missing one.
        self.cuts: dict[str, CallSite] = {}

    def note_cut(self, how: str) -> None:
        if how not in self.cuts:
            self.cuts[how] = call_site()

    def possible_cuts(self) -> str:
        cuts = "; ".join(f"{how} at {site}" for how, site in self.cuts.items())
        return f". The path may be cut by {cuts}" if cuts else ""


def add_marks(value: Value, *new: Any, replacing: Tag | None = None) -> None:
    # Threads may watch one tensor at once, and a long-lived one meets many tapes.
    with _marking:
        value.marks = (*[old for old in value.marks if not old.tag.is_over and old.tag is not replacing], *new)


class Level(Generic[Marked]):
    """One derivative among those that are nested: a tape, or a set of tangents."""

    # What a mark's fields are set to on release. It must let go of its residuals even if its tensor lives on.
    _emptied: ClassVar[dict[str, Any]]
    is_recording = True

    def __init__(self) -> None:
        self.tag = Tag()
        self.variables: dict[Cell, Marked] = {}
        # The marks of what variables were given, each until its variable is written to by someone who leaves none.
        self.assigned: dict[Cell, tuple[Marked, object]] = {}
        self._holders: list[weakref.ref[Any]] = []
        self._sweep_at = _FIRST_SWEEP

    def mark_on(self, value: Value) -> Marked | None:
        for mark in value.marks:
            if mark.tag is self.tag:
                return mark  # type: ignore[no-any-return]
        return None

    def note_assignment(self, cell: Cell, mark: Marked | None, chain: Interpreter) -> None:
        """Call this after the write."""
        if mark is None:
            self.assigned.pop(cell, None)
        else:
            self.assigned[cell] = mark, chain.bottom.content_of(cell)

    def assigned_to(self, cell: Cell, chain: Interpreter) -> Marked | None:
        mark, content = self.assigned.get(cell, (None, None))
        return mark if mark is not None and content is chain.bottom.content_of(cell) else None

    def hold(self, mark: Marked) -> None:
        """Have `mark` emptied on release."""
        self._holders.append(weakref.ref(mark))
        if len(self._holders) > self._sweep_at:
            self._holders[:] = [reference for reference in self._holders if reference() is not None]
            self._sweep_at = 2 * len(self._holders) + _FIRST_SWEEP

    def release(self) -> None:
        self.is_recording, self.tag.is_over = False, True
        self.variables.clear()
        self.assigned.clear()
        for mark in filter(None, map(call, self._holders)):
            for field, empty in self._emptied.items():
                setattr(mark, field, empty)
        self._holders.clear()

    def release_with(self, owner: object) -> None:
        """Do the same when `owner` dies, by steps in C. A Ctrl-C that landed in a callback's Python would be lost."""
        tables: list[dict[Cell, Any]] = [self.variables, self.assigned]
        steps = [map(setattr, [self.tag], ["is_over"], [True]), map(dict.clear, tables)]
        for field, empty in self._emptied.items():
            marks = filter(None, map(call, self._holders))
            steps.append(map(setattr, marks, itertools.repeat(field), itertools.repeat(empty)))
        callback: Callable[[Any], object] = partial(next, filter(None, itertools.chain(*steps)))
        self._owner = weakref.ref(owner, callback)


class Marking(Interpreter):
    """A level's link of the chain. It works on tensors that exist already."""

    level: Level[Any]

    def follows(self, value: Value) -> bool:
        return self.level.is_recording and self.level.mark_on(value) is not None

    def is_differentiating(self, value: Value) -> bool:
        return self.follows(value) or self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        if self.follows(value):
            self.level.tag.note_cut(how)
        self.parent.note_exit(value, how)
