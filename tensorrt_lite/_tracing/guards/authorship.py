"""Whose code something is. Only the user's is read for the state that it reaches."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, final

from tensorrt_lite._base.callsite import PACKAGE_FOLDER

_PACKAGE = __name__.partition(".")[0]


def is_ours(thing: Any) -> bool:
    if isinstance(thing, FunctionType):
        return thing.__code__.co_filename.startswith(PACKAGE_FOLDER)
    if isinstance(thing, ModuleType):
        return _package_of(thing.__name__) == _PACKAGE
    return _package_of((thing if isinstance(thing, type) else type(thing)).__module__) == _PACKAGE


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))


@final
class UserCode:
    """The modules that are not installed, are of the traced function's package, or are built on this library."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._home = _package_of(getattr(inspect.unwrap(function), "__module__", ""))
        self._verdicts: dict[str, bool] = {}

    def has_function(self, thing: Any) -> bool:
        return isinstance(thing, FunctionType) and self.has_module(thing.__globals__)

    def has_class(self, kind: type) -> bool:
        return self.has_module(getattr(sys.modules.get(kind.__module__), "__dict__", {}))

    def has_module(self, namespace: Mapping[str, Any]) -> bool:
        name = str(namespace.get("__name__", ""))
        if name not in self._verdicts:
            self._verdicts[name] = self._judge(name, namespace)
        return self._verdicts[name]

    def _judge(self, name: str, namespace: Mapping[str, Any]) -> bool:
        file, package = str(namespace.get("__file__") or ""), _package_of(name)
        if file.startswith(PACKAGE_FOLDER) or name in sys.builtin_module_names:
            return False
        if "site-packages" in file or "dist-packages" in file:
            return package == self._home or any(map(is_ours, list(namespace.values())))
        return not (package in sys.stdlib_module_names and file.startswith(_library_folders()))
