"""What a derivative remembers of the values that were assigned to variables while it looked on."""

from typing import Any, Generic, TypeVar

from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter

Note = TypeVar("Note")


class Assignments(dict[Cell, tuple[Note, Any]], Generic[Note]):
    """A note for each variable, which lapses when the variable is written to by someone who leaves none."""

    def leave(self, cell: Cell, note: Note | None, chain: Interpreter) -> None:
        """Call this after the write."""
        if note is None:
            self.pop(cell, None)
        else:
            self[cell] = note, chain.bottom.content_of(cell)

    def find(self, cell: Cell, chain: Interpreter) -> Note | None:
        note, content = self.get(cell, (None, None))
        return note if note is not None and content is chain.bottom.content_of(cell) else None
