"""What Python reads when it looks up an attribute or an item."""

import abc
import enum
import functools
import gc
import inspect
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from tensorrt_lite._base.tree import MAX_DEPTH
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._tracing.floats import TracedFloat
from tensorrt_lite._tracing.guards import outside as links
from tensorrt_lite._tracing.guards.authors import UserCode, is_ours, package_of
from tensorrt_lite._tracing.guards.outside import MISSING, Outside, is_array, is_atom
from tensorrt_lite._tracing.guards.purity import (
    CONTAINERS,
    IMMUTABLE,
    PLAIN_CLASSES,
    Purity,
    is_exception,
    is_immutable,
)
from tensorrt_lite._tracing.guards.rewriting import IS_SUPPORTED, Swaps

BOUND_IN_C = (BuiltinMethodType, MethodWrapperType, type(re.compile("").match))
UNBOUND_IN_C = (MethodDescriptorType, WrapperDescriptorType)
CACHED = type(functools.cache(len))
INERT = IMMUTABLE | {Tensor, TracedFloat}

FIELDS = (MemberDescriptorType, GetSetDescriptorType, type(NamedTuple("Pair", [("x", int)]).x))  # type: ignore[attr-defined]
_ARRAY_METADATA = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class UnknownError(Exception):
    """What comes next may read or change anything. The message says what that is."""


def name_of(thing: Any) -> str:
    named = thing if inspect.isroutine(thing) or isinstance(thing, type) else type(thing)
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", type(thing).__name__)
    return name if module in (None, "builtins") else f"{package_of(module)}'s {name}"


def look_up(kinds: Iterable[type], name: str) -> Any:
    return next((vars(kind)[name] for kind in kinds if name in vars(kind)), MISSING)


def owner_of(method: Any) -> type:
    """The class that defines a method in C."""
    if hasattr(method, "__objclass__"):
        return method.__objclass__  # type: ignore[no-any-return]
    receiver = method.__self__
    kinds = (*(receiver.__mro__ if isinstance(receiver, type) else ()), *type(receiver).__mro__)
    members = ((kind, vars(kind).get(method.__name__)) for kind in kinds)
    return next((kind for kind, x in members if x is not None and type(x) is not FunctionType), type(receiver))


def is_method_in_c(f: Any) -> bool:
    return type(f) in UNBOUND_IN_C or (type(f) in BOUND_IN_C and not isinstance(f.__self__, ModuleType | None))


def is_data(thing: Any) -> bool:
    """Whether it is only numbers, text and arrays, in containers or not. No line runs for each item."""
    level = [thing]
    for _ in range(MAX_DEPTH):
        kinds = {kind for kind in set(map(type, level)) - INERT if not is_array_class(kind)}
        if not kinds or not kinds.issubset(CONTAINERS):
            return not kinds
        level = gc.get_referents(*[x for x in level if type(x) in kinds])
    return False


def is_array_class(kind: type) -> bool:
    return kind is np.ndarray or kind is getattr(sys.modules.get("cupy"), "ndarray", None) or issubclass(kind, np.dtype)


# One view for each class of ours, which guards can keep.
_members_of = functools.cache(vars)


def can_change(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


class Lookups(abc.ABC):
    """Notes each read as a link, and rewrites the user's functions that the read may call."""

    def __init__(self, function: Callable[..., Any], outside: Outside) -> None:
        self.outside, self.swaps, self._users = outside, Swaps(), UserCode(function)
        # Once that is false, an object that is not known to be from outside may still be.
        self.knows_all = True

    # Functions and classes

    def is_readable(self, f: Any) -> bool:
        return IS_SUPPORTED and self._users.has_function(f)

    def enter(self, function: FunctionType) -> None:
        """It may be about to run."""
        if not self.swaps.add(function) or self.outside.get(function) is None:
            return
        name = function.__name__
        self.outside.read(function, links.read_code, None, f"the code of {name}")
        self._captures(function)
        code = function.__code__
        for kind, has_room in (("__defaults__", code.co_argcount), ("__kwdefaults__", code.co_kwonlyargcount)):
            # Defaults that come later change no call that has worked without them.
            if has_room and getattr(function, kind):
                self.items(self.outside.read(function, links.read_attribute, kind, f"the defaults of {name}"))

    def _captures(self, function: FunctionType) -> list[Any]:
        cells = self.outside.read(function, links.read_attribute, "__closure__", "{}", guard=False) or ()
        names = function.__code__.co_freevars
        return [self.outside.read(cells, links.read_item, n, name, guard=False) for n, name in enumerate(names)]

    def class_of(self, thing: Any) -> type:
        kind = type(thing)
        if can_change(kind):
            self.outside.read(thing, links.read_type, None, kind.__name__)
            self.outside.root(kind, kind.__name__)
        return kind

    def _bases(self, kind: type) -> tuple[type, ...]:
        if not can_change(kind):
            return kind.__mro__
        self.outside.root(kind, kind.__name__)
        bases = self.outside.read(kind, links.read_attribute, "__mro__", "the bases of {}", guard=False)
        if not is_ours(kind):
            self.outside.read(bases, links.read_length, None, "{}")
        for place, base in enumerate(bases):
            if place and can_change(base):
                self.outside.read(bases, links.read_item, place, base.__name__, guard=False)
        return bases  # type: ignore[no-any-return]

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        """What a class or its bases have under a name. `after` is where `super` begins."""
        bases = self._bases(kind)
        for base in bases[bases.index(after) + 1 :] if after in bases else bases:
            is_present = name in vars(base)
            if is_present and is_ours(base):
                self.outside.read(self.namespace(_members_of(base)), links.read_item, name, f"{base.__name__}.{name}")
            elif can_change(base) and (is_present or self._may_be_patched(base)):
                self.outside.read(base, links.read_class_field, name, f"{base.__name__}.{name}")
            if is_present:
                return vars(base)[name]
        return MISSING

    def _may_be_patched(self, kind: type) -> bool:
        return not is_ours(kind) and package_of(kind.__module__) not in ("abc", "typing", "enum", "collections")

    def implicitly_calls(self, f: Any, receiver: Any) -> None:
        """Python is about to call `f`, which a class has for an attribute or an item of `receiver`."""
        self.adopt_if_config(f, receiver)
        if self.is_readable(f):
            self.enter(f)
        elif not issubclass(type(receiver), enum.Enum | Tensor):
            self.use(f)
            self.use(receiver, Purity.OURS if is_ours(f) else Purity.INSPECTS)

    def implicitly_calls_class(self, kind: type, name: str) -> None:
        if self.is_readable(method := self._function_of(self.member(kind, name))):
            self.enter(method)

    def _function_of(self, member: Any) -> Any:
        inner = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}.get(type(member))
        return member if inner is None else self.outside.read(member, links.read_attribute, inner, "{}", guard=False)

    def adopt_if_config(self, method: Any, receiver: Any) -> None:
        """A library's objects of settings are read as the user's are. Its arrays and matrices are not."""
        if type(method) is FunctionType and self.knows_all and not is_ours(method) and not self.is_readable(method):
            is_standard = package_of(method.__globals__.get("__name__")) in (*sys.stdlib_module_names, "numpy", "scipy")
            if not is_standard and all(look_up(type(receiver).__mro__, x) is MISSING for x in ("shape", "__array__")):
                self._users.adopt(method)

    # Attributes

    def attribute(self, holder: Any, name: str, *, is_plain: bool = False) -> None:
        """With `is_plain`, as `object.__getattribute__` reads it."""
        kind = type(holder)
        if (
            kind in INERT
            or is_immutable(holder)
            or (issubclass(kind, Tensor) and is_ours(kind))
            or kind.__name__ == "ufunc"
        ):
            return
        if kind is super:
            start, bound = holder.__thisclass__, holder.__self__
            self._describe(self.member(holder.__self_class__, name, after=start), bound, name)
        elif is_array(holder):
            self._of_array(holder, name)
        elif kind is ModuleType:
            self._of_module(holder, name)
        elif issubclass(kind, type):
            self._of_class(holder, name)
        else:
            self._of_instance(holder, name, is_plain)

    def _of_array(self, array: Any, name: str) -> None:
        if name in _ARRAY_METADATA:
            self.outside.read(array, links.read_attribute, name, f"{{}}.{name}")
        elif name in ("base", "flags", "ctypes", "data") and self.outside.get(array):
            self._refuse(array)
        elif not is_array_class(type(array)) or not callable(getattr(type(array), name, None)):
            self.use(array)

    def _of_module(self, module: ModuleType, name: str) -> None:
        self.outside.root(module, module.__name__)
        is_lazy = name not in vars(module) and "__getattr__" in vars(module)
        if is_lazy and self.is_readable(fallback := vars(module)["__getattr__"]):
            self.item(self.namespace(vars(module)), "__getattr__")
            self.enter(fallback)
        elif is_lazy or name in ("__dict__", "__class__"):
            self.outside.read(module, links.read_attribute, name, f"{{}}.{name}")
            return
        self.outside.read(self.namespace(vars(module)), links.read_item, name, f"{module.__name__}.{name}")

    def namespace(self, names: Any) -> Any:
        self.outside.root(names, "the globals")
        return names

    def _of_class(self, kind: type, name: str) -> None:
        if type(hook := self.member(self.class_of(kind), "__getattribute__")) is not WrapperDescriptorType:
            self.implicitly_calls(hook, kind)
        meta = self.member(type(kind), name)
        if type(meta) in FIELDS:
            if can_change(kind):
                found = self.outside.read(
                    self.outside.root(kind, kind.__name__).found, links.read_attribute, name, "{}"
                )
                if name == "__dict__":
                    # The body gets another view of the same members.
                    self.items(found)
        elif (member := self.member(kind, name)) is MISSING:
            self._describe(meta, kind, name)
            if (fallback := look_up(type(kind).__mro__, "__getattr__")) is not MISSING and meta is MISSING:
                self.implicitly_calls(fallback, kind)
        elif type(member) not in (property, *FIELDS):
            self._describe(member, kind, name)

    def own_attributes(self, holder: Any) -> Any:
        """Its `__dict__`, or MISSING."""
        has_hooks = type(look_up(type(holder).__mro__, "__getattribute__")) is FunctionType
        if not type(holder).__dictoffset__ and not isinstance(holder, threading.local):
            return MISSING
        return self.outside.read(
            holder, links.read_field if has_hooks else links.read_attribute, "__dict__", "{}", guard=False
        )

    def is_made_by_a_library(self, thing: Any) -> bool:
        """Such an object has been made by code that is known, from what has been guarded."""
        if self.outside.get(thing) is not None or isinstance(thing, enum.Enum):
            return False
        is_known = (
            self.knows_all
            or is_ours(thing)
            or issubclass(type(thing), Iterator)
            or type(thing).__module__ == "builtins"
        )
        members = (x for kind in type(thing).__mro__ for x in vars(kind).values())
        return is_known and not self._users.has_class(type(thing)) and not any(map(self.is_readable, members))

    def _of_instance(self, holder: Any, name: str, is_plain: bool) -> None:
        if issubclass(type(holder), enum.Enum):
            self.outside.root(holder, str(holder._name_))
        if self.is_made_by_a_library(holder):
            return
        kind = self.class_of(holder)
        if not is_plain:
            reader = self.member(kind, "__getattribute__")
            if type(reader) is not WrapperDescriptorType:
                return self.implicitly_calls(reader, holder)
            if reader.__objclass__ not in PLAIN_CLASSES and not is_exception(kind):
                self._refuse(holder)
        member = self.member(kind, name)
        has_priority = hasattr(type(member), "__set__")
        own = MISSING if has_priority else self.own_attributes(holder)
        if own is not MISSING and self.outside.read(own, links.read_item, name, f"{{}}.{name}") is not MISSING:
            return
        if member is not MISSING:
            self._describe(member, holder, name)
        may_fail = member is MISSING or has_priority
        if may_fail and not is_plain and (fallback := self.member(kind, "__getattr__")) is not MISSING:
            self.implicitly_calls(fallback, holder)

    def _describe(self, member: Any, holder: Any, name: str) -> None:
        """Follow the `__get__` of what a class has."""
        kind = type(member)
        if kind in (FunctionType, CACHED, *UNBOUND_IN_C) or not hasattr(kind, "__get__"):
            return
        if kind in FIELDS:
            if name == "__dict__":
                self.own_attributes(holder)
            else:
                self.outside.read(holder, links.read_field, name, f"{{}}.{name}")
        elif kind in (staticmethod, classmethod):
            self.outside.read(member, links.read_attribute, "__func__", "{}", guard=False)
        elif kind in (property, functools.cached_property):
            getter = "fget" if kind is property else "func"
            self.implicitly_calls(self.outside.read(member, links.read_attribute, getter, "{}", guard=False), holder)
        elif kind.__module__ in ("enum", "types"):
            if isinstance(holder, enum.Enum):
                self.outside.read(self.own_attributes(holder), links.read_item, "_value_", "{}.value")
        elif kind.__module__ != "builtins":
            self.use(member)
            if issubclass(kind, property):
                self.use(self.outside.read(member, links.read_field, "fget", "{}"))

    # Items

    def item(self, holder: Any, key: Any) -> None:
        """Of a container, as its built-in class reads it."""
        if self.outside.get(holder) is None:
            if isinstance(holder, defaultdict):
                self.use(holder.default_factory)
            return
        is_table = hasattr(links.base_of(holder), "get")
        if not is_atom(key) or not (is_table or type(key) is int) or isinstance(holder, set | frozenset):
            self.outside.tells_apart |= not is_atom(key)
            self.items(holder)
            found = MISSING
        else:
            found = self.outside.read(holder, links.read_item, self.position(holder, key), f"{{}}[{key!r}]")
        if found is MISSING and isinstance(holder, defaultdict):
            self.use(self.outside.read(holder, links.read_field, "default_factory", "{}.default_factory"))

    def position(self, holder: Any, key: Any) -> Any:
        """One key for each item."""
        is_from_the_end = type(key) is int and key < 0 and not hasattr(links.base_of(holder), "get")
        return key + length if is_from_the_end and (length := self.length(holder)) >= -key else key

    def length(self, holder: Any) -> int:
        return self.outside.read(holder, links.read_length, None, "len({})")  # type: ignore[no-any-return]

    def items(self, holder: Any, label: str = "{}[%r]", test: Any = None) -> list[Any]:
        """All the keys and items. With a `test`, those that pass it are only held to that, and are left out."""
        outside, is_table = self.outside, hasattr(links.base_of(holder), "get")
        keys, values = links.read_keys(holder, None), links.read_values(holder, None)
        if outside.get(holder) is None or (not self.knows_all and len(keys) > MAX_DEPTH):
            return [*(keys if is_table else ()), *(x for x in values if test is None or not test(x))]
        is_set, parts = isinstance(holder, set | frozenset), []
        if is_table or is_set:
            keys = outside.read(holder, links.read_keys, None, "the keys of {}")
            parts = [] if is_atom(keys) else self.items(keys, "a key of {}")
        if is_set:
            return parts
        if isinstance(holder, deque):
            outside.read(holder, links.read_field, "maxlen", "{}.maxlen")
        if test is None and is_atom(values) and not outside.is_changed(holder):
            outside.read(holder, links.read_values, None, "{}")
            return parts
        if not is_table:
            outside.read(holder, links.read_length, None, "len({})")
        for key, value in zip(keys if is_table else range(len(values)), values, strict=False):
            path = label % (key if is_atom(key) else ...,) if "%" in label else label
            passes = test is not None and test(value)
            found = outside.read(holder, links.read_item, key, path, test=test if passes else None)
            parts += [] if passes else [found]
        return parts

    # Code that is not rewritten

    @abc.abstractmethod
    def use(self, thing: Any, by: Purity = Purity.OPERATES) -> None:
        """Guard all that such code may read of `thing`, and rewrite all that it may call."""

    def path_of(self, thing: Any) -> str:
        return known.path if (known := self.outside.get(thing)) else "an object"

    def _refuse(self, thing: Any) -> None:
        raise UnknownError(f"it uses {self.path_of(thing)} ({name_of(thing)}), whose state no guard can follow")
