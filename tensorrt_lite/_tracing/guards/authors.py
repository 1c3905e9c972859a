"""Whose code a function, a class or a module is: ours, the user's, or a library's."""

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
    if type(thing) is FunctionType:
        return thing.__code__.co_filename.startswith(PACKAGE_FOLDER)
    if issubclass(type(thing), ModuleType):
        return package_of(thing.__name__) == _PACKAGE
    return package_of((thing if issubclass(type(thing), type) else type(thing)).__module__) == _PACKAGE


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))


@final
class UserCode:
    """The modules that are not installed, are of the traced function's package, or are built on this library."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._packages = {package_of(getattr(inspect.unwrap(function), "__module__", ""))} - {"numpy", "scipy", "cupy"}
        self._verdicts: dict[str, bool] = {}

    def adopt(self, function: FunctionType) -> None:
        """Count the installed package that a function is from as the user's."""
        if (package := package_of(function.__globals__.get("__name__"))) not in self._packages:
            self._packages.add(package)
            self._verdicts.clear()

    def has_function(self, thing: Any) -> bool:
        if type(thing) is not FunctionType:
            return False
        # The methods of `make_dataclass` may have the globals of a standard module.
        is_generated = thing.__code__.co_filename == "<string>" and thing.__globals__.get("__name__") == "types"
        return is_generated or self.has_module(thing.__globals__)

    def has_class(self, kind: type) -> bool:
        return self.has_module(getattr(sys.modules.get(kind.__module__), "__dict__", {}))

    def has_module(self, namespace: Mapping[str, Any]) -> bool:
        name = str(namespace.get("__name__", ""))
        if name not in self._verdicts:
            self._verdicts[name] = self._judge(name, namespace)
        return self._verdicts[name]

    def _judge(self, name: str, namespace: Mapping[str, Any]) -> bool:
        file, package = str(namespace.get("__file__") or ""), package_of(name)
        if file.startswith(PACKAGE_FOLDER) or name in sys.builtin_module_names:
            return False
        if "site-packages" in file or "dist-packages" in file:
            return package in self._packages or any(map(is_ours, list(namespace.values())))
        return not (package in sys.stdlib_module_names and file.startswith(_library_folders()))
