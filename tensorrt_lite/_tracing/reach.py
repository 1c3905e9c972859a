"""Finding the Python state that a function can reach, before it runs.

Chains from a global, a closure or a known argument are followed exactly. An object that is used whole may
turn up in any local variable, so every chain from an unknown root is tried on it. That can guard too much,
which costs a trace, and never too little of what is reached by names and constant keys.
"""

import functools
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._tracing.bytecode import Chain, Root, Step, Use, chains

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "missing"})()
ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype)

_PACKAGE = __name__.partition(".")[0]
_ADDS_WITHOUT_READING = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "clear"})
_ARRAY_METADATA = frozenset({"shape", "dtype", "ndim", "size"})
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)


class Link(NamedTuple):
    """`read(holder, key)` gave `found`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    found: Any
    path: str


def read_item(holder: Any, key: Any) -> Any:
    if isinstance(holder, Mapping):
        # Indexing would add the key to a defaultdict.
        return holder[key] if key in holder else MISSING  # noqa: SIM401
    try:
        return holder[key]
    except (LookupError, TypeError):
        return MISSING


def read_attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):
        return MISSING


def read_keys(holder: Any, _: None) -> Any:
    return tuple(holder) if isinstance(holder, dict | set | frozenset) else len(holder)


def read_contents(array: Any, _: None) -> Any:
    return array.shape, array.dtype, (array if isinstance(array, np.ndarray) else array.get()).tobytes()


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))


@final
class Reach:
    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], others: Sequence[Any]) -> None:
        """`arguments` are the positional ones, MISSING where not fixed. `others` are the other fixed objects."""
        self.links: dict[tuple[Any, int, Any], Link] = {}
        self.generators: list[Any] = []
        self._home = str(getattr(inspect.unwrap(function), "__module__", "")).partition(".")[0]
        self._user_modules: dict[str, bool] = {}
        self._seen: dict[Any, Any] = {}
        self._exposed: list[tuple[Any, str]] = []
        self._loose: set[tuple[tuple[Step, ...], Use]] = set()
        # A queue in place of recursion, since users' objects can be linked to any depth.
        self._jobs: deque[tuple[Any, ...]] = deque([(self._call, function, tuple(arguments), "the function")])
        self._jobs.extend((self._expose, other, "an argument") for other in others)
        while self._jobs:
            job, *args = self._jobs.popleft()
            job(*args)

    def _is_new(self, key: Any, keep: Any) -> bool:
        if key in self._seen:
            return False
        # Keeping the object keeps its id from being used again.
        self._seen[key] = keep
        return True

    def _is_users(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module is the user's: not installed, of the function's package, or built on this library."""
        name, file = str(namespace.get("__name__", "")), str(namespace.get("__file__") or "")
        package = name.partition(".")[0]
        if name not in self._user_modules:
            is_installed = "site-packages" in file or "dist-packages" in file
            if file.startswith(PACKAGE_FOLDER) or name in sys.builtin_module_names:
                verdict = False
            elif is_installed:
                verdict = package == self._home or any(map(_is_ours, list(namespace.values())))
            else:
                verdict = not (package in sys.stdlib_module_names and file.startswith(_library_folders()))
            self._user_modules[name] = verdict
        return self._user_modules[name]

    def _link(self, read: Callable[[Any, Any], Any], holder: Any, key: Any, path: str) -> Any:
        identity = (read, id(holder), (type(key), key))
        if identity not in self.links:
            self.links[identity] = Link(read, holder, key, read(holder, key), path)
        return self.links[identity].found

    def _go(self, read: Any, holder: Any, key: Any, steps: Sequence[Step], use: Use, path: str) -> None:
        """Guard one link, and follow the rest of its chain."""
        if not steps and use is Use.WRITTEN and isinstance(read(holder, key), (*ATOMS, type(MISSING))):
            return
        self._jobs.append((self._follow, self._link(read, holder, key, path), steps, use, path))

    def _follow(self, thing: Any, steps: Sequence[Step], use: Use, path: str) -> None:
        if thing is MISSING or isinstance(thing, (*ATOMS, Tensor)):
            return
        if not steps:
            if use is Use.WHOLE or not isinstance(thing, _CONTAINERS):
                self._expose(thing, path, only_dunders=use is Use.WRITTEN)
        elif steps[0].is_attribute:
            self._attribute(thing, steps[0].key, steps[1:], use, path)
        elif isinstance(thing, Mapping | list | tuple | deque):
            self._go(read_item, thing, steps[0].key, steps[1:], use, f"{path}[{steps[0].key!r}]")
        else:
            self._expose(thing, path)
            self._add_loose(steps[1:], use)

    def _attribute(
        self, thing: Any, name: str, rest: Sequence[Step], use: Use, path: str, *, is_guess: bool = False
    ) -> None:
        where = f"{path}.{name}"
        if isinstance(thing, ModuleType):
            if name in vars(thing) and self._is_users(vars(thing)):
                self._go(read_item, vars(thing), name, rest, use, where)
            return
        static = inspect.getattr_static(thing, name, MISSING)
        is_own = name in (getattr(thing, "__dict__", None) or ()) and not isinstance(thing, type)
        if static is MISSING:
            if not is_guess:
                self._go(read_attribute, thing, name, rest, use, where)
        elif name == "__dict__" and not isinstance(thing, type):
            self._follow(vars(thing), rest, use, where)
        elif isinstance(static, property) or not (is_own or _is_plain_attribute(static, thing, name)):
            self._descriptor(thing, name, rest, use, path)
        else:
            self._go(read_attribute, thing, name, rest, use, where)

    def _descriptor(self, thing: Any, name: str, rest: Sequence[Step], use: Use, path: str) -> None:
        """Follow a method or a property."""
        if isinstance(thing, _CONTAINERS) and name in _ADDS_WITHOUT_READING:
            return
        self._add_loose(rest, use)
        owner = thing if isinstance(thing, type) else type(thing)
        # Any of a name's definitions can be reached through `super`.
        for kind in [kind for kind in owner.__mro__ if name in vars(kind)]:
            member = vars(kind)[name]
            if self._is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {})):
                self._link(read_item, vars(kind), name, f"{kind.__name__}.{name}")
            elif kind is object:
                continue
            if isinstance(member, staticmethod | classmethod):
                self._call(member.__func__, (owner,) if isinstance(member, classmethod) else (), path)
            else:
                code = member.fget if isinstance(member, property) else getattr(member, "func", member)
                self._call(code, () if thing is owner else (thing,), path)

    def _add_loose(self, steps: Sequence[Step], use: Use) -> None:
        while steps and not steps[0].is_attribute:
            steps = steps[1:]
        if steps and (chain := (tuple(steps), use)) not in self._loose:
            self._loose.add(chain)
            self._jobs.extend((self._guess, thing, path, *chain) for thing, path in self._exposed)
            # The chain's root may be a new object that holds exposed ones.
            self._add_loose(steps[1:], use)

    def _guess(self, thing: Any, path: str, steps: Sequence[Step], use: Use) -> None:
        self._attribute(thing, steps[0].key, steps[1:], use, path, is_guess=True)

    def _expose(self, thing: Any, path: str, *, only_dunders: bool = False) -> None:
        if thing is MISSING or isinstance(thing, (*ATOMS, Tensor)):
            return
        if only_dunders:
            for name in ("__setitem__", "__setattr__", "__iadd__", "__isub__", "__imul__", "__itruediv__"):
                if isinstance(inspect.getattr_static(thing, name, None), FunctionType):
                    self._descriptor(thing, name, (), Use.WHOLE, path)
            return
        if not self._is_new(id(thing), thing):
            return
        if isinstance(thing, np.ndarray) or is_cupy_array(thing):
            self._link(read_contents, thing, None, f"the contents of {path}")
            return
        if isinstance(thing, FunctionType | MethodType | functools.partial) or _wrapped(thing) is not None:
            self._call(thing, (), path)
        if isinstance(thing, np.random.Generator | np.random.RandomState):
            self.generators.append(thing)
        if isinstance(thing, _CONTAINERS):
            self._link(read_keys, thing, None, f"the keys of {path}" if isinstance(thing, dict) else f"len({path})")
            for key in (
                ()
                if isinstance(thing, set | frozenset)
                else list(thing)
                if isinstance(thing, dict)
                else range(len(thing))
            ):
                self._go(read_item, thing, key, (), Use.WHOLE, f"{path}[{key!r}]")
            if type(thing) in _CONTAINERS:
                return
        kind = thing if isinstance(thing, type) else type(thing)
        if _is_ours(kind):
            for name in getattr(kind, "_python_state", ()) if kind is not thing else ():
                self._go(read_attribute, thing, name, (), Use.WHOLE, f"{path}.{name}")
            return
        self._exposed.append((thing, path))
        self._jobs.extend((self._guess, thing, path, *chain) for chain in self._loose)
        for base in kind.__mro__:
            for name, member in list(vars(base).items()):
                is_implicit = name.startswith("__") and (kind is thing or name not in _NEVER_IMPLICIT)
                if is_implicit and (isinstance(member, FunctionType) or _wrapped(member) is not None):
                    self._jobs.append((self._descriptor, thing, name, (), Use.WHOLE, path))

    def _call(self, function: Any, arguments: tuple[Any, ...], path: str) -> None:
        """Follow a callable whose first arguments are known."""
        if not self._is_new((id(function), *map(id, arguments)), (function, arguments)):
            return
        if isinstance(function, MethodType):
            self._call(function.__func__, (function.__self__, *arguments), path)
        elif isinstance(function, functools.partial):
            self._call(function.func, (*function.args, *arguments), path)
            self._expose(function.keywords, f"{path}.keywords")
        elif isinstance(function, FunctionType) and self._is_users(function.__globals__):
            self._scan(function, arguments, path)
        elif _is_ours(function) and _wrapped(function) is not None:
            self._call(_wrapped(function), arguments, path)
        else:
            # Code that is not read may do anything with its arguments and with the functions that it holds.
            cells = getattr(function, "__closure__", None) or () if isinstance(function, FunctionType) else ()
            held = [read_attribute(cell, "cell_contents") for cell in cells]
            for thing in (*arguments, _wrapped(function), *[x for x in held if isinstance(x, FunctionType)], function):
                self._jobs.append((self._expose, thing, path))

    def _scan(self, function: FunctionType, arguments: tuple[Any, ...], path: str) -> None:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        known = {name: value for name, value in zip(names, arguments, strict=False) if value is not MISSING}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for thing in (*arguments[len(names) :], *defaults, *(arguments[:1] if "super" in code.co_names else ())):
            self._jobs.append((self._expose, thing, f"an argument of {function.__name__}"))
        for chain in chains(code):
            self._start(chain, function.__globals__, cells, known)

    def _start(self, chain: Chain, namespace: dict[str, Any], cells: dict[str, Any], known: dict[str, Any]) -> None:
        root, name, steps, use = chain
        if root is Root.GLOBAL and name in namespace:
            self._go(read_item, namespace, name, steps, use, name)
        elif root is Root.CLOSURE:
            self._go(read_attribute, cells[name], "cell_contents", steps, use, name)
        elif root is Root.LOCAL and name in known:
            self._jobs.append((self._follow, known[name], steps, use, name))
        elif root is Root.MODULE:
            # A relative import does not say which package it is from.
            for full_name, module in list(sys.modules.items()):
                if full_name == name or full_name.endswith(f".{name}") or full_name == name.partition(".")[0]:
                    self._jobs.append((self._expose, module, full_name))
            self._add_loose(steps, use)
        else:
            self._add_loose(steps, use)


_NEVER_IMPLICIT = frozenset({"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__str__"})


def _is_ours(thing: Any) -> bool:
    if isinstance(thing, FunctionType):
        return thing.__code__.co_filename.startswith(PACKAGE_FOLDER)
    name = (
        thing.__name__
        if isinstance(thing, ModuleType)
        else (thing if isinstance(thing, type) else type(thing)).__module__
    )
    return str(name).partition(".")[0] == _PACKAGE


def _wrapped(thing: Any) -> Any:
    return (
        inspect.getattr_static(thing, "__wrapped__", None)
        if callable(thing) and not isinstance(thing, type | staticmethod)
        else None
    )


def _is_plain_attribute(static: Any, thing: Any, name: str) -> bool:
    """Whether reading the attribute only fetches something, and runs no method."""
    if isinstance(thing, np.ndarray) or is_cupy_array(thing):
        return name in _ARRAY_METADATA
    is_field = isinstance(static, MemberDescriptorType) or name in getattr(type(thing), "_fields", ())
    return is_field or not hasattr(type(static), "__get__")
