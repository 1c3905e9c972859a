"""The layers that a module's code uses and the module does not hold: in its class, in globals and in closures."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tensorrt_lite._base import tree
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._tracing.guards.authors import UserCode
from tensorrt_lite.nn._names import Root, Use, chains

# A list may be a data set, and each eager step of training looks at it.
_ITEMS_LOOKED_AT = 16


class Name(NamedTuple):
    text: str
    read: Callable[[], Any]
    # Whether the code only reads it from `self`, where an attribute of the instance would take its place.
    is_on_self: bool


_names: weakref.WeakKeyDictionary[type, list[Name]] = weakref.WeakKeyDictionary()


def _attribute(holder: Any, name: str) -> Any:
    """What is stored there, with no code run."""
    for each in holder.__mro__ if isinstance(holder, type) else (holder,):
        if name in (table := getattr(each, "__dict__", {})):
            return table[name]
    return None


def _start(function: FunctionType, root: Root, name: str) -> Any:
    if root is Root.GLOBAL:
        return function.__globals__.get(name)
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents  # type: ignore[index]
    except ValueError:
        return None


def _reader(start: Any, root: Root | None, name: str, attributes: list[str]) -> Callable[[], Any]:
    # A method leads back to its class, which the cache must not keep alive.
    reference = weakref.ref(start)

    def read() -> Any:
        thing = reference()
        thing = thing if root is None or thing is None else _start(thing, root, name)
        for attribute in attributes:
            thing = _attribute(thing, attribute)
        return thing

    return read


def _names_in(kind: type) -> list[Name]:
    """The names outside an instance that calling it may read, through its methods and the user's functions."""
    user, found = UserCode(_names_in), {}
    waiting: list[Any] = [vars(base).get(name) for base in kind.__mro__ for name in ("forward", "__call__")]
    seen: set[Any] = set()
    for thing in waiting:
        function: Any = thing.fget if type(thing) is property else thing
        if type(function) in (classmethod, staticmethod) or _attribute(function, "__wrapped__") is not None:
            waiting.append(function.__wrapped__)
        if not user.has_function(function) or function in seen:
            continue
        seen.add(function)
        for root, name, steps, use in chains(function.__code__):
            path = [step.key for step in itertools.takewhile(lambda step: step.is_attribute, steps)]
            is_on_self = root is Root.LOCAL and (name,) == function.__code__.co_varnames[:1] and "__class__" not in path
            if use is Use.WRITTEN:
                continue
            if root in (Root.GLOBAL, Root.CLOSURE):
                # As far as it leads through namespaces, as `layers.head` and `Net.head` do.
                holder, depth = _start(function, root, name), 0
                while depth < len(path) and not isinstance(holder, tree.Model) and _is_namespace(holder, user):
                    holder, depth = _attribute(holder, path[depth]), depth + 1
                if depth or not isinstance(holder, ModuleType):
                    text = ".".join([name, *path[:depth]])
                    found[text] = Name(text, _reader(function, root, name, path[:depth]), False)
                    waiting.append(holder)
            elif (is_on_self or root is Root.UNKNOWN or "__class__" in path) and (
                text := next((key for key in path if key != "__class__"), "")
            ):
                is_on_self = is_on_self and (text not in found or found[text].is_on_self)
                if hasattr(kind, text):
                    found[text] = Name(text, _reader(kind, None, "", [text]), is_on_self)
                    waiting.append(_attribute(kind, text))
    # A layer of the class may serve another method. An instance of the class itself is no part of the others.
    for base in filter(user.has_class, kind.__mro__):
        for text, held in vars(base).items():
            if isinstance(held, Variable | tree.Model) and not isinstance(held, base):
                found.setdefault(text, Name(text, _reader(kind, None, "", [text]), True))
    return [name for name in found.values() if not inspect.isroutine(name.read())]


def _is_namespace(thing: Any, user: UserCode) -> bool:
    if isinstance(thing, ModuleType):
        return user.has_module(vars(thing))
    kind = thing if isinstance(thing, type) else type(thing)
    return kind.__name__ in ("SimpleNamespace", "Namespace") or user.has_class(kind)


def _has_layers(thing: Any, depth: int = 2) -> bool:
    if isinstance(thing, list | tuple | dict):
        items = itertools.islice(thing.values() if isinstance(thing, dict) else thing, _ITEMS_LOOKED_AT)
        return depth > 0 and any(_has_layers(item, depth - 1) for item in items)
    return type(thing) is Variable or tree.Model in type(thing).__mro__


def used_by(module: Any) -> Iterator[tuple[Name, Any]]:
    """The variables, modules and containers of them that calling `module` reads from outside it."""
    if (names := _names.get(kind := type(module))) is None:
        names = _names[kind] = _names_in(kind)
    for name in names:
        if not (name.is_on_self and name.text in vars(module)) and _has_layers(thing := name.read()):
            yield name, thing
