"""What can be told about a Python object without running its code."""

import dataclasses
import functools
import inspect
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from tensorrt_lite._base.tree import Model
from tensorrt_lite._tracing.guards.authorship import is_ours
from tensorrt_lite._tracing.guards.links import MISSING, TABLES, is_array, read_attribute, read_item

ADDS_WITHOUT_READING = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "clear"})
_ARRAY_METADATA = frozenset({"shape", "dtype", "ndim", "size"})
_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__"})
# From Python 3.14, a class's annotations are worked out by a function that closes over the class's whole namespace.
_ANNOTATORS = frozenset({"__annotate__", "__annotate_func__"})
_NEVER_FOLLOWED = frozenset({"__del__", "__repr__", "__str__", "__getstate__", "__setstate__"}) | _ANNOTATORS
CALLABLES = (FunctionType, MethodType, BuiltinMethodType, MethodWrapperType, functools.partial)


def wrapped(thing: Any) -> Any:
    if not callable(thing) or isinstance(thing, type | staticmethod):
        return None
    return inspect.getattr_static(thing, "__wrapped__", None)


def is_method_of_layer(function: Any, receiver: Any) -> bool:
    if not (isinstance(receiver, Model) and isinstance(function, FunctionType) and is_ours(function)):
        return False
    # What else `Module` defines goes through all attributes, and only the structural ones matter to it.
    kinds = [kind for kind in type(receiver).__mro__ if Model not in kind.__bases__ or function.__name__ == "__call__"]
    return any(function.__qualname__ == f"{kind.__qualname__}.{function.__name__}" for kind in kinds)


def held_by(function: Any) -> list[Any]:
    """The functions that a library's wrapper may call, or the object that a built-in method is bound to."""
    if isinstance(function, BuiltinMethodType | MethodWrapperType):
        is_read = function.__name__ not in ADDS_WITHOUT_READING and not isinstance(function.__self__, ModuleType)
        return [function.__self__] if is_read else []
    cells = function.__closure__ if isinstance(function, FunctionType) else None
    held = [read_attribute(cell, "cell_contents") for cell in cells or ()]
    if cells and "dispatch" in vars(function):
        # What is registered with `functools.singledispatch`.
        return [vars(function).get("registry"), wrapped(function)]
    return [wrapped(function), *[x for x in held if isinstance(x, FunctionType)]]


def implicit_methods(thing: Any) -> list[str]:
    """The special methods that Python may call when `thing` is used, with no mention of their names."""
    kind = thing if isinstance(thing, type) else type(thing)
    skipped = _NEVER_FOLLOWED if kind is thing else _NEVER_FOLLOWED | _CONSTRUCTORS
    if dataclasses.is_dataclass(kind):
        # It reads every field, so it is followed only from code that may compare.
        skipped |= {"__eq__"}
    members = [member for base in kind.__mro__ for member in list(vars(base).items())]
    special = [(name, member) for name, member in members if name.startswith("__") and name not in skipped]
    return [name for name, member in special if isinstance(member, FunctionType) or wrapped(member) is not None]


def own_attributes(thing: Any) -> Any:
    own = MISSING if isinstance(thing, type) else read_attribute(thing, "__dict__")
    return own if isinstance(own, dict) else MISSING


def has_plain_get(thing: Any) -> bool:
    return isinstance(thing, TABLES) and any(type(thing).get is kind.get for kind in TABLES)


def is_stored(static: Any, thing: Any, name: str) -> bool:
    """Whether reading the attribute only fetches something, and runs no method."""
    if isinstance(static, property):
        return False
    if is_array(thing):
        return name in _ARRAY_METADATA
    is_own = read_item(own_attributes(thing), name) is not MISSING
    is_field = isinstance(static, MemberDescriptorType) or name in getattr(type(thing), "_fields", ())
    return is_own or is_field or not hasattr(type(static), "__get__")
