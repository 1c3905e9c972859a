"""Looking at what the running call of the library hands back to the user, without wrapping any function."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, final

from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._base.tracebacks import trim


@final
class _Hook:
    """A profile function of Python's. It is in place only from `on_return` until that call ends."""

    def __init__(self, frame: FrameType, look: Callable[[Any], None]) -> None:
        self.frame = frame
        self.look = look
        self.previous: Any = sys.getprofile()

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame is self.frame:
            self.remove()
            # A function that returns nothing has written to an argument.
            self.look(list(frame.f_locals.values()) if result is None else result)

    def remove(self) -> None:
        if self.previous is None or callable(self.previous):
            sys.setprofile(self.previous)
        else:
            # Before Python 3.12, this is how cProfile shows.
            self.previous.enable()


def on_return(look: Callable[[Any], None]) -> None:
    """Have `look` called with the result of the user's innermost call of ours. The call raises what it raises."""
    frame = outermost = sys._getframe()
    while outermost.f_back is not None and outermost.f_back.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, outermost = outermost, outermost.f_back
    # An entry point has to be running still, to take our frames out of the traceback.
    if trim.__name__ not in outermost.f_code.co_names:
        frame = outermost
    hook = sys.getprofile()
    if not isinstance(hook, _Hook) or hook.frame is not frame:
        sys.setprofile(_Hook(frame, look))


def cancel(look: Callable[[Any], None]) -> None:
    while isinstance(hook := sys.getprofile(), _Hook) and hook.look == look:
        hook.remove()
