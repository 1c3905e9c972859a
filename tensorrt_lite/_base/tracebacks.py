"""Keeping our frames out of tracebacks, and the user's line in our messages.

Each entry point catches what passes through it, which is free until something is raised. A bare `raise` adds no
frame, so the entry point itself disappears too. A public method is marked with `entry_point` where it is defined.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, TracebackType
from typing import Any, TypeVar

from tensorrt_lite._base import tree
from tensorrt_lite._base.callsite import PACKAGE_FOLDER, call_site
from tensorrt_lite.errors import ConfigError, Error

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# Those who want to see what an entry point hands to the user: one for each open `check_numerics` block.
result_checks: set["weakref.ref[Any]"] = set()


def trim(error: Exception) -> None:
    if isinstance(error, Error) and not isinstance(error, ConfigError) and not error._names_its_line:
        site = call_site()
        if site.line and f"{site.file}:" not in str(error):
            error._where = f"\n{site.sentence()}"
        error._names_its_line = True
    if os.environ.get("TENSORRT_LITE_FULL_TRACEBACK", "0") not in ("", "0"):
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            entries.append(entry)
        entry = entry.tb_next
    error.__traceback__ = functools.reduce(
        lambda inner, outer: TracebackType(inner, outer.tb_frame, outer.tb_lasti, outer.tb_lineno), entries[::-1], entry
    )


def call_checked(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """How an entry point calls its work while there are `result_checks`."""
    result, frame = function(*args, **kwargs), sys._getframe().f_back
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        if frame.f_code is call_checked.__code__:
            # The result goes to another function of ours.
            return result
        frame = frame.f_back
    for held in result_checks.copy():
        if (check := held()) is not None:
            # A function that returns nothing has written to an argument.
            check.note_result((args, kwargs) if result is None else result)
    return result


def trims(function: Function) -> Function:
    """Mark a function that does the work of `entry_point` itself, to save a call."""
    function.__dict__["_trims"] = True
    return function


def entry_point(function: Function) -> Function:
    if getattr(function, "_trims", False):
        return function

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_checked(function, *args, **kwargs) if result_checks else function(*args, **kwargs)
        except Exception as error:
            # Even the `repr` in an error's message would fail on such an argument.
            if type(error) is RecursionError and tree.is_too_deep((args, kwargs)):
                trim(refusal := tree.too_deep())
                raise refusal from None
            trim(error)
            raise

    return trims(entry)  # type: ignore[return-value]


def exposed(thing: Any, module: str, name: str) -> Any:
    """`thing` as the public name `name` of `module`."""
    is_ours = type(thing) is FunctionType and thing.__code__.co_filename.startswith(PACKAGE_FOLDER)
    if not is_ours or getattr(thing, "_is_exposed", False):
        return thing
    entry = entry_point(thing)
    # Pickle finds a function by these.
    entry.__module__, entry.__qualname__, entry._is_exposed = module, name, True
    return entry


def expose(namespace: dict[str, Any]) -> None:
    """Make entry points of the functions in a module's `__all__`, and keep the rest out of `dir`. Call it last."""
    namespace["__dir__"] = lambda: {*namespace["__all__"], *(name for name in namespace if name.startswith("__"))}
    for name in namespace["__all__"]:
        if name in namespace:
            namespace[name] = exposed(namespace[name], namespace["__name__"], name)
