"""Finding the user's line, for errors that surface later and for warnings."""

import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {source}" if source else "")


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def call_site() -> CallSite:
    frame, _ = _user_frame()
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


def calling_module() -> str:
    return str(_user_frame()[0].f_globals.get("__name__"))


def warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=_user_frame()[1])
