"""What a gradient knows of where it came from. That lasts while it is only scaled, clipped or added to its like."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value


class Keeping(Enum):
    """Which of an op's operands have to share a note, for its result to keep it."""

    TERMS = "all of them"
    # Factors and bounds need none.
    SCALED = "those that have axes"


TERMS, SCALED = Keeping


class _NoTag:
    is_over = True

    def note_cut(self, how: str) -> None:
        pass


class Note(NamedTuple):
    """The first of a value's marks, if it has one. To derivatives it looks like that of a spent tape."""

    # The serial of the variable that the gradient was taken for.
    owner: int | None = None
    # Whether it is the sum over the components of a parallel device.
    is_summed: bool = False
    tag: _NoTag = _NoTag()
    reads_output: bool = False


def note_on(thing: Any) -> Note | None:
    marks = thing._value.marks if type(thing) is Tensor else ()
    return marks[0] if marks and type(marks[0]) is Note else None


def set_note(value: Value, note: Note | None) -> None:
    marks = value.marks
    marks = marks[1:] if marks and type(marks[0]) is Note else marks
    value.marks = marks if note is None else (note, *marks)


def carry(keeping: Keeping, operands: Sequence[Any], result: Value) -> None:
    """Give the result of an op the note that its operands share."""
    found = None
    for operand in operands:
        note = note_on(operand)
        if keeping is TERMS or getattr(operand, "shape", None) or (note is not None and not result.data.shape):
            if note is None or (found is not None and found != note):
                return
            found = note
    if found is not None:
        set_note(result, found)
