"""Finding the Python state that a function can reach, before it runs.

Chains from a global, a closure or a known argument are followed exactly. An object that is used whole is
*exposed*: it may turn up in any local variable. A chain from an unknown root is *loose*, and is tried on every
exposed object. That can guard too much, which costs a trace, and never too little of what is reached by names
and constant keys.
"""

import dataclasses
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, MethodWrapperType, ModuleType
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._base.tree import Model
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._tracing.guards.checks import (
    ATOMS,
    CONTAINERS,
    MISSING,
    SEQUENCES,
    SETS,
    TABLES,
    Link,
    is_array,
    is_same,
    read_attribute,
    read_contents,
    read_item,
    read_keys,
)
from tensorrt_lite._tracing.guards.code import GET, Accessor, Chain, Root, Use, UserCode, chains, is_ours, stored_names

Steps: TypeAlias = tuple[Accessor, ...]

_WRITERS = ("__setitem__", "__setattr__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_THE_FUNCTION, _AN_ARGUMENT = "the function", "an argument"
_ENDS = (*ATOMS, Tensor, type(MISSING))
_ADDS_WITHOUT_READING = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "clear"})
_ARRAY_METADATA = frozenset({"shape", "dtype", "ndim", "size"})
_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__"})
# From Python 3.14, a class's annotations are worked out by a function that closes over the class's whole namespace.
_ANNOTATORS = frozenset({"__annotate__", "__annotate_func__"})
_NEVER_FOLLOWED = frozenset({"__del__", "__repr__", "__str__", "__getstate__", "__setstate__"}) | _ANNOTATORS
_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, MethodWrapperType, functools.partial)


@final
class Reach:
    """`links` are what to guard, each after the one that leads to its holder. `generators` are not ours."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], others: Sequence[Any]) -> None:
        """`arguments` are the positional ones, MISSING where not fixed. `others` are the other fixed objects."""
        self.links: dict[tuple[Any, int, Any], Link] = {}
        self.generators: list[Any] = []
        # Those of modules, under the names that the modules give them.
        self.variables: list[tuple[str, Any]] = []
        self._users = UserCode(function)
        self._seen: dict[Any, Any] = {}
        self._exposed: list[tuple[Any, str]] = []
        # A dict, so that the order of the links does not depend on hashing.
        self._loose: dict[tuple[Steps, Use], None] = {}
        self._chains: dict[Chain, None] = {}
        self._stored: set[str] = set()
        self._stored_into: list[tuple[Any, str]] = []
        # A queue in place of recursion, since users' objects can be linked to any depth.
        self._jobs: deque[Callable[[], None]] = deque()
        self._later(self._call, function, tuple(arguments), _THE_FUNCTION)
        for other in others:
            self._later(self._expose, other, _AN_ARGUMENT)
        while self._jobs:
            self._jobs.popleft()()
            if not self._jobs:
                self._loosen_after_stores()
                self._follow_setters()

    def _later(self, job: Callable[..., None], *args: Any) -> None:
        self._jobs.append(functools.partial(job, *args))

    def _is_new(self, key: Any, keep: Any) -> bool:
        if key in self._seen:
            return False
        # Keeping the object keeps its id from being used again.
        self._seen[key] = keep
        return True

    def _link(self, read: Callable[[Any, Any], Any], holder: Any, key: Any, path: str) -> Any:
        identity = (read, id(holder), (type(key), key))
        if identity not in self.links:
            self.links[identity] = Link(read, holder, key, read(holder, key), path)
        return self.links[identity].found

    # Chains

    def _start(self, chain: Chain, namespace: dict[str, Any], cells: dict[str, Any], known: dict[str, Any]) -> None:
        root, name, steps, use = chain
        if root is Root.GLOBAL and name in namespace:
            self._step(read_item, namespace, name, steps, use, name)
        elif root is Root.CLOSURE:
            self._step(read_attribute, cells[name], "cell_contents", steps, use, name)
        elif root is Root.LOCAL and name in known:
            self._later(self._follow, known[name], steps, use, name)
        else:
            if root is Root.MODULE:
                self._expose_modules(name)
            self._add_loose(steps, use)

    def _step(self, read: Any, holder: Any, key: Any, rest: Steps, use: Use, path: str) -> None:
        """Guard one link, and follow the rest of its chain."""
        is_counter = not rest and use is Use.WRITTEN and isinstance(read(holder, key), (*ATOMS, type(MISSING)))
        if not is_counter:
            self._later(self._follow, self._link(read, holder, key, path), rest, use, path)

    def _follow(self, thing: Any, steps: Steps, use: Use, path: str) -> None:
        if isinstance(thing, _ENDS):
            return
        if len(steps) == 2 and steps[0] == GET and not steps[1].is_attribute and _has_plain_get(thing):
            steps = steps[1:]
        if not steps and use is Use.WRITTEN:
            self._stored_into.append((thing, path))
            for name in _WRITERS:
                if isinstance(inspect.getattr_static(thing, name, None), FunctionType):
                    self._method(thing, name, path)
        elif not steps:
            self._expose(thing, path)
        elif steps[0].is_attribute:
            self._attribute(thing, steps, use, path, guards_absence=True)
        elif isinstance(thing, (Mapping, *SEQUENCES)):
            self._step(read_item, thing, steps[0].key, steps[1:], use, f"{path}[{steps[0].key!r}]")
        else:
            self._expose(thing, path)
            self._add_loose(steps[1:], use)

    def _attribute(self, thing: Any, steps: Steps, use: Use, path: str, guards_absence: bool) -> None:
        name, rest = steps[0].key, steps[1:]
        where = f"{path}.{name}"
        if isinstance(thing, ModuleType):
            if (name in vars(thing) or guards_absence) and self._users.has_module(vars(thing)):
                self._step(read_item, vars(thing), name, rest, use, where)
            return
        static = inspect.getattr_static(thing, name, MISSING)
        if name == "__class__":
            self._follow(type(thing), rest, use, where)
        elif name == "__dict__":
            self._follow(_own_attributes(thing), rest, use, where)
        elif static is MISSING:
            self._computed_attribute(thing, steps, use, path, guards_absence)
        elif _is_stored(static, thing, name):
            self._step(read_attribute, thing, name, rest, use, where)
        elif not (isinstance(thing, CONTAINERS) and name in _ADDS_WITHOUT_READING) or self._users.has_function(static):
            self._add_loose(rest, use)
            self._method(thing, name, path)

    def _computed_attribute(self, thing: Any, steps: Steps, use: Use, path: str, guards_absence: bool) -> None:
        """An attribute that is absent, or that `__getattr__` supplies."""
        name, rest = steps[0].key, steps[1:]
        if not guards_absence and not self._may_ask_for_guesses(thing):
            return
        first, second = read_attribute(thing, name), read_attribute(thing, name)
        if not (is_same(first, second) or is_tensor(first) or is_array(first)):
            # Each read makes a new object, so a guard would never hold. What it is made from is guarded.
            self._expose(thing, path)
            self._add_loose(rest, use)
        elif first is not MISSING or guards_absence:
            self._step(read_attribute, thing, name, rest, use, f"{path}.{name}")

    def _may_ask_for_guesses(self, thing: Any) -> bool:
        """A user's `__getattr__` is read instead. One that answers to any name, as a mock's does, has no end."""
        is_read = self._users.has_function(inspect.getattr_static(thing, "__getattr__", None))
        return not (is_read or isinstance(thing, CONTAINERS)) and read_attribute(thing, "no_such_name") is MISSING

    # Exposed objects and loose chains

    def _add_loose(self, steps: Steps, use: Use) -> None:
        # Every tail counts, since the root may be a new object that holds exposed ones.
        for tail in [steps[start:] for start, step in enumerate(steps) if step.is_attribute]:
            if (tail, use) not in self._loose:
                self._loose[tail, use] = None
                for thing, path in self._exposed:
                    self._later(self._attribute, thing, tail, use, path, use is Use.PROBED)

    def _loosen_after_stores(self) -> None:
        """Where the code may put another object in the middle of a chain, the rest of it is loose too."""
        for _, name, steps, use in self._chains:
            for start, step in enumerate((Accessor(True, name), *steps)):
                if not step.is_attribute or step.key in self._stored:
                    self._add_loose(steps[start:], use)

    def _expose(self, thing: Any, path: str) -> None:
        if isinstance(thing, _ENDS) or not self._is_new(id(thing), thing):
            return
        if is_array(thing):
            self._link(read_contents, thing, None, f"the contents of {path}")
            return
        if isinstance(thing, _CALLABLES) or _wrapped(thing) is not None:
            self._later(self._call, thing, (), path)
        if isinstance(thing, np.random.Generator | np.random.RandomState) or type(thing) is random.Random:
            self.generators.append(thing)
        if isinstance(thing, CONTAINERS):
            self._expose_items(thing, path)
        if isinstance(thing, Model):
            self._expose_parts(thing, path)
        if is_ours(thing) and not isinstance(thing, FunctionType | Model):
            for name in getattr(type(thing), "_python_state", ()):
                self._step(read_attribute, thing, name, (), Use.WHOLE, f"{path}.{name}")
        elif type(thing) not in CONTAINERS:
            self._exposed.append((thing, path))
            for steps, use in self._loose:
                self._later(self._attribute, thing, steps, use, path, use is Use.PROBED)
            for name in _implicit_methods(thing):
                self._later(self._method, thing, name, path)

    def _expose_parts(self, model: Model, path: str) -> None:
        """Transforms and `parameters()` find a module's parts without naming them."""
        prefix = "" if path in (_THE_FUNCTION, _AN_ARGUMENT) else f"{path}."
        self.variables += [(prefix + name, variable) for name, variable in model._variables().items()]
        self._link(read_keys, vars(model), None, f"the attributes of {path}")
        for name in model._structural_attributes():
            self._step(read_attribute, model, name, (), Use.WHOLE, f"{path}.{name}")

    def _expose_items(self, container: Any, path: str) -> None:
        is_sequence = isinstance(container, SEQUENCES)
        keys = self._link(read_keys, container, None, f"len({path})" if is_sequence else f"the keys of {path}")
        for key in range(keys) if is_sequence else keys:
            if not is_sequence:
                self._later(self._expose, key, f"a key of {path}")
            if not isinstance(container, SETS):
                self._step(read_item, container, key, (), Use.WHOLE, f"{path}[{key!r}]")

    def _expose_modules(self, name: str) -> None:
        """Expose what an import statement may give. A relative one does not say which package it is from."""
        modules = dict(sys.modules)
        matches = [x for x in modules if x in (name, name.partition(".")[0]) or x.endswith(f".{name}")]
        for match in matches:
            self._later(self._expose, modules[match], match)
        if name not in modules:
            # The trace may be the first to import it, and then the next one can look inside.
            self._link(read_item, sys.modules, name, f"the module {name}")

    # Code

    def _method(self, thing: Any, name: str, path: str) -> None:
        """Follow a method, a property or another descriptor."""
        owner = thing if isinstance(thing, type) else type(thing)
        own = _own_attributes(thing)
        if own is not MISSING and not name.startswith("__") and self._users.has_class(owner):
            # An attribute of the instance would hide the method.
            self._link(read_item, own, name, f"{path}.{name}")
        # Any of a name's definitions can be reached through `super`.
        for kind in [kind for kind in owner.__mro__[:-1] if name in vars(kind)]:
            member = vars(kind)[name]
            if self._users.has_class(kind):
                self._link(read_item, vars(kind), name, f"{kind.__name__}.{name}")
            if isinstance(member, staticmethod | classmethod):
                self._call(member.__func__, (owner,) if isinstance(member, classmethod) else (), path)
            else:
                code = member.fget if isinstance(member, property) else getattr(member, "func", member)
                self._call(code, () if thing is owner else (thing,), path)

    def _follow_setters(self) -> None:
        for thing, path in (*self._stored_into, *self._exposed):
            for kind in type(thing).__mro__:
                for name in sorted(self._stored & vars(kind).keys()):
                    if isinstance(member := vars(kind)[name], property):
                        self._call(member.fset, (thing,), path)

    def _call(self, function: Any, arguments: tuple[Any, ...], path: str) -> None:
        """Follow a callable whose first arguments are known."""
        if not self._is_new((id(function), *map(id, arguments)), (function, arguments)):
            return
        if isinstance(function, MethodType):
            self._link_tensors((function.__self__,), f"{path}.__self__")
            self._call(function.__func__, (function.__self__, *arguments), path)
        elif isinstance(function, functools.partial):
            self._link_tensors(function.args, f"{path}.args")
            self._call(function.func, (*function.args, *arguments), path)
            self._expose(function.keywords, f"{path}.keywords")
        elif self._users.has_function(function):
            self._scan(function, arguments)
        elif is_ours(function) and _wrapped(function) is not None:
            self._call(_wrapped(function), arguments, path)
        elif arguments and _is_method_of_layer(function, arguments[0]):
            # Our layers are read as the user's are, so that none has to declare its state.
            self._scan(function, arguments)
        else:
            # Code that is not read may do anything with its arguments and with what it holds.
            for thing in (*arguments, *_held_by(function), function):
                self._later(self._expose, thing, path)

    def _link_tensors(self, bound: tuple[Any, ...], path: str) -> None:
        """Bound arguments cannot be replaced, but a tensor among them can be written to."""
        for position, thing in enumerate(bound):
            if is_tensor(thing):
                self._link(read_item, bound, position, f"{path}[{position}]")

    def _scan(self, function: FunctionType, arguments: tuple[Any, ...]) -> None:
        # Tools that reload a module put new code into its old functions.
        code = self._link(read_attribute, function, "__code__", f"the code of {function.__name__}")
        names = code.co_varnames[: code.co_argcount]
        known = {name: value for name, value in zip(names, arguments, strict=False) if value is not MISSING}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._link_tensors(defaults, f"the defaults of {function.__name__}")
        hidden_self = arguments[:1] if "super" in code.co_names else ()
        for thing in (*arguments[len(names) :], *defaults, *hidden_self):
            self._later(self._expose, thing, f"an argument of {function.__name__}")
        self._stored |= stored_names(code)
        self._chains |= dict.fromkeys(chains(code))
        for chain in chains(code):
            self._start(chain, function.__globals__, cells, known)


# What can be told about an object without running its code


def _wrapped(thing: Any) -> Any:
    if not callable(thing) or isinstance(thing, type | staticmethod):
        return None
    return inspect.getattr_static(thing, "__wrapped__", None)


def _is_method_of_layer(function: Any, receiver: Any) -> bool:
    if not (isinstance(receiver, Model) and isinstance(function, FunctionType) and is_ours(function)):
        return False
    # What else `Module` defines goes through all attributes, and only the structural ones matter to it.
    kinds = [kind for kind in type(receiver).__mro__ if Model not in kind.__bases__ or function.__name__ == "__call__"]
    return any(function.__qualname__ == f"{kind.__qualname__}.{function.__name__}" for kind in kinds)


def _held_by(function: Any) -> list[Any]:
    """The functions that a library's wrapper may call, or the object that a built-in method is bound to."""
    if isinstance(function, BuiltinMethodType | MethodWrapperType):
        is_read = function.__name__ not in _ADDS_WITHOUT_READING and not isinstance(function.__self__, ModuleType)
        return [function.__self__] if is_read else []
    cells = function.__closure__ if isinstance(function, FunctionType) else None
    held = [read_attribute(cell, "cell_contents") for cell in cells or ()]
    if cells and "dispatch" in vars(function):
        # What is registered with `functools.singledispatch`.
        return [vars(function).get("registry"), _wrapped(function)]
    return [_wrapped(function), *[x for x in held if isinstance(x, FunctionType)]]


def _implicit_methods(thing: Any) -> list[str]:
    """The special methods that Python may call when `thing` is used, with no mention of their names."""
    kind = thing if isinstance(thing, type) else type(thing)
    skipped = _NEVER_FOLLOWED if kind is thing else _NEVER_FOLLOWED | _CONSTRUCTORS
    if dataclasses.is_dataclass(kind):
        # It reads every field, so it is followed only from code that may compare.
        skipped |= {"__eq__"}
    members = [member for base in kind.__mro__ for member in list(vars(base).items())]
    special = [(name, member) for name, member in members if name.startswith("__") and name not in skipped]
    return [name for name, member in special if isinstance(member, FunctionType) or _wrapped(member) is not None]


def _own_attributes(thing: Any) -> Any:
    own = MISSING if isinstance(thing, type) else read_attribute(thing, "__dict__")
    return own if isinstance(own, dict) else MISSING


def _has_plain_get(thing: Any) -> bool:
    return isinstance(thing, TABLES) and any(type(thing).get is kind.get for kind in TABLES)


def _is_stored(static: Any, thing: Any, name: str) -> bool:
    """Whether reading the attribute only fetches something, and runs no method."""
    if isinstance(static, property):
        return False
    if is_array(thing):
        return name in _ARRAY_METADATA
    is_own = read_item(_own_attributes(thing), name) is not MISSING
    is_field = isinstance(static, MemberDescriptorType) or name in getattr(type(thing), "_fields", ())
    return is_own or is_field or not hasattr(type(static), "__get__")
