"""Checking the arguments and settings that users give, and wording for a name that is not among the choices."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from tensorrt_lite._base.shapes import as_integer
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite.errors import ArgumentError, SettingError

MAX_NAMES_SHOWN = 12


def _hint(got: str, names: Sequence[str]) -> str:
    import difflib

    return "".join(f"Did you mean {near!r}? " for near in difflib.get_close_matches(got, names, n=1))


def choices(got: object, options: Iterable[str]) -> str:
    names = list(options)
    return f"{_hint(str(got).lower(), names)}The choices are: {', '.join(names)}."


def among(name: str, names: Sequence[str]) -> str:
    """The nearest of a user's many `names`, and the first few."""
    shown = ", ".join(map(repr, names[:MAX_NAMES_SHOWN])) + (", ..." if len(names) > MAX_NAMES_SHOWN else "")
    return f"{_hint(name, names)}It has {shown}." if names else "It is empty."


def check_choice(name: str, label: str, value: str, options: Collection[str]) -> None:
    if value not in options:
        raise ArgumentError(f"{name}: {label} cannot be {value!r}. {choices(value, options)}")


def as_count(name: str, label: str, value: int, *, least: int = 1) -> int:
    if (count := as_integer(name, label, value)) < least:
        raise ArgumentError(f"{name}: {label} must be at least {least}, got {count}.")
    return count


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info >= (3, 14):
        import annotationlib

        # Or the annotations would be evaluated now, and they may name what only a type checker imports.
        return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
    return inspect.signature(function).parameters


class Tunable:
    """A public attribute is a property, or a setting whose check is given its name and gives what to keep."""

    _checks: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}
    # The settings that pickles of the first release have under other names.
    _pickled_as: ClassVar[dict[str, str]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({self._pickled_as.get(name, name): value for name, value in state.items()})

    @entry_point
    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._checks:
            value = self._checks[name](name, value)
        elif not name.startswith("_") and not isinstance(getattr(type(self), name, None), property):
            members = [member for kind in type(self).__mro__ for member in vars(kind).items()]
            names = [*[name for name, x in members if isinstance(x, property) and x.fset], *self._checks]
            raise SettingError(f"{type(self).__name__} has no setting {name!r}. {choices(name, names)}")
        super().__setattr__(name, value)
