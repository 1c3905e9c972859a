"""Finding the user's line, for errors that surface later and for warnings."""

import linecache
import os
import sys
import warnings
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
MAX_CALLERS = 32


class CallSite(NamedTuple):
    file: str
    line: int
    function: str = ""
    # The user's frames further out, innermost first. Only traced ops have them.
    callers: tuple["CallSite", ...] = ()
    # Whether this is the line of the op whose derivative is being computed, and not one that ran.
    is_derivative: bool = False
    # The line as a saved function holds it. Its file may be gone, or be any file of this machine.
    text: str | None = None
    # Of the instruction, which tells apart the calls on one line.
    offset: int = 0

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip() if self.text is None else self.text

    def sentence(self) -> str:
        return f"{'It is part of the gradient of the op that' if self.is_derivative else 'The op'} was called at {self}"

    def __str__(self) -> str:
        source = self.source()
        return f"{self.file}:{self.line}" + (f": {source}" if source else "")


# A place in some code. Unlike its line number, it takes no time to find.
Mark: TypeAlias = tuple[CodeType, int]

_NOWHERE = CallSite("<no line of yours>", 0)


class OnBehalf:
    """A `with` block whose ops count as called from `place`, as those of a backward pass or a graph do.

    User code that the block calls has lines of its own.
    """

    __slots__ = ("_token", "frame", "is_derivative", "place")

    def __init__(self, *, is_derivative: bool = False) -> None:
        self.place: CallSite | Mark = _NOWHERE
        self.is_derivative = is_derivative

    def __enter__(self) -> "OnBehalf":
        self.frame: FrameType | None = sys._getframe(1)
        self._token = _on_behalf.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.frame = None
        _on_behalf.reset(self._token)

    def site(self) -> CallSite:
        site = site_of(self.place)
        return site._replace(is_derivative=True) if self.is_derivative else site


_on_behalf: ContextVar[OnBehalf | None] = ContextVar("tensorrt_lite.on_behalf", default=None)


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def mark(ours: int = 0) -> CallSite | Mark:
    """The user's line, for `site_of` to work out if it is ever needed. The nearest `ours` frames are skipped."""
    frame, earlier = sys._getframe(ours + 1), _on_behalf.get()
    while frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        if earlier is not None and frame is earlier.frame:
            return earlier.place
        if (frame := frame.f_back) is None:  # type: ignore[assignment]
            return _NOWHERE
    return frame.f_code, frame.f_lasti


def site_of(place: CallSite | Mark) -> CallSite:
    if isinstance(place, CallSite):
        return place
    code, offset = place
    line = next((line for start, end, line in code.co_lines() if start <= offset < end and line), code.co_firstlineno)
    return CallSite(code.co_filename, line, code.co_name, offset=offset)


def call_site(*, with_callers: bool = False) -> CallSite:
    frame: FrameType | None = sys._getframe(1)
    earlier = _on_behalf.get()
    sites: list[CallSite] = []
    while frame is not None and len(sites) <= (MAX_CALLERS if with_callers else 0):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE_FOLDER):
            sites.append(CallSite(code.co_filename, frame.f_lineno, code.co_name, offset=frame.f_lasti))
        elif not sites and earlier is not None and frame is earlier.frame:
            return earlier.site()
        frame = frame.f_back
    return sites[0]._replace(callers=tuple(sites[1:])) if len(sites) > 1 else sites[0] if sites else _NOWHERE


def first_line(error: BaseException) -> str:
    """What an error says, without its line and its full stop."""
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def calling_module() -> str:
    return str(_user_frame()[0].f_globals.get("__name__"))


def warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=_user_frame()[1])
