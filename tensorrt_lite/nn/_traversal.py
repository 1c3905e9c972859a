"""Finding what a module holds, wherever it keeps it."""

import argparse
import dataclasses
import functools
import gc
import itertools
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._tracing.guards.authors import UserCode, is_ours
from tensorrt_lite._tracing.guards.outside import is_array
from tensorrt_lite._tracing.program import Program
from tensorrt_lite.errors import ArgumentTypeError
from tensorrt_lite.nn._names import Accessor, Root, chains
from tensorrt_lite.nn._reading import Name, used_by
from tensorrt_lite.random import Generator

PLAIN = frozenset({bool, int, float, str, type(None)})
# Not any mapping or sequence: one may load or compute its items.
TABLES = (dict, UserDict, ChainMap, MappingProxyType)
SEQUENCES = (list, tuple, deque, UserList)
SETS = (set, frozenset)

# Attributes and keys, as `Accessor`s or plain pairs.
Steps: TypeAlias = tuple[tuple[bool, Any], ...]
# What a holder adds to a name, the way from it to a thing, and the thing. A wrapper adds nothing to a name, so a
# module's checkpoints fit with it and without it.
Held: TypeAlias = tuple[str, Steps, Any]


class Part(NamedTuple):
    """A variable, module, generator, tensor or array, with the module that holds it and the way from that."""

    name: str
    thing: Any
    owner: Any
    steps: Steps
    # Whether the way to it leads through anything other than pytrees, wrappers and modules.
    is_indirect: bool


_new_part = functools.partial(tuple.__new__, Part)
_WRAPPED = True, "__wrapped__"
_PYTREES = frozenset({list, tuple, dict, bytes})
_FEW, _PLAIN_DEPTH = 64, 5


def is_part(thing: Any) -> bool:
    return isinstance(thing, Tensor | Stateful) or (is_array(thing) and thing.dtype != object)


def attributes_of(thing: Any) -> dict[str, Any]:
    """Those in slots too."""
    state: Any = object.__getstate__(thing)
    return (state[0] or {}) | state[1] if type(state) is tuple else state or {}


def _named(pairs: Iterable[tuple[Any, Any]], before: Steps = (), *, are_attributes: bool = False) -> list[Held]:
    return [(f".{key}", (*before, (are_attributes, key)), x) for key, x in pairs if type(x) not in PLAIN]


def _is_plain_data(holder: Any) -> bool:
    """Whether a large container, such as a vocabulary, has only numbers and text. No line runs for each item."""
    level = [holder] if len(holder) > _FEW else []
    for _ in range(_PLAIN_DEPTH):
        kinds = set(map(type, level)) - PLAIN
        if not kinds or not kinds <= _PYTREES:
            return bool(level) and not kinds
        level = gc.get_referents(*level) or [None]
    return False


def _in_pytree(holder: Any) -> list[Held]:
    if isinstance(holder, list | tuple | dict):
        return [] if _is_plain_data(holder) else _named(tree.items(holder))
    if dataclasses.is_dataclass(type(holder)):
        return _named(tree.items(holder), are_attributes=True)
    if isinstance(holder, functools.partial):
        return [("", ((True, "func"),), holder.func)]
    if callable(holder) and "__wrapped__" in getattr(holder, "__dict__", ()):
        return [("", (_WRAPPED,), holder.__wrapped__)]
    return []


def unwrapped(thing: Any) -> Any:
    while not is_part(thing) and len(held := _in_pytree(thing)) == 1 and not held[0][0]:
        thing = held[0][2]
    return thing


@functools.lru_cache(maxsize=256)
def is_open(kind: type) -> bool:
    """Whether to look into its instances. Another library's hold no layers, and may lead to half of the process."""
    return issubclass(kind, SimpleNamespace | argparse.Namespace) or UserCode(is_open).has_class(kind)


def _in_object(holder: Any) -> list[Held]:
    if type(holder) is FunctionType:
        defaults = _named(enumerate(holder.__defaults__ or ()), ((True, "__defaults__"),))
        return defaults + _named((holder.__kwdefaults__ or {}).items(), ((True, "__kwdefaults__"),))
    if type(holder) is MethodType:
        return [("", ((True, "__self__"),), holder.__self__)]
    if isinstance(holder, functools.partial):
        return _named(enumerate(holder.args), ((True, "args"),)) + _named(
            holder.keywords.items(), ((True, "keywords"),)
        )
    if type(holder) is Program:
        return _named(holder._variables.items(), ((True, "_variables"),))
    if isinstance(holder, TABLES) and not isinstance(holder, dict):
        return _named(holder.items())
    if isinstance(holder, (deque, UserList, *SETS)) or (isinstance(holder, np.ndarray) and holder.ndim):
        return _named(enumerate(holder))
    held = attributes_of(holder) if is_open(type(holder)) else {}  # type: ignore[arg-type]
    # What holds an optimizer trains the module, and is no part of it.
    is_trainer = any(isinstance(x, Stateful) and not isinstance(x, tree.Model | Generator) for x in held.values())
    return [] if is_trainer else _named(held.items(), are_attributes=True)


def captured_by(function: FunctionType) -> Iterator[tuple[int, Any, list[Held]]]:
    """Each thing in its closure, with its position and what the code uses of it: of `a`, perhaps only `a.layer`."""
    names = function.__code__.co_freevars
    for position, (name, cell) in enumerate(zip(names, function.__closure__ or (), strict=True)):
        try:
            captured = cell.cell_contents
        except ValueError:
            continue
        if type(captured) not in PLAIN:
            start = f".{name}", ((True, "__closure__"), (False, position), (True, "cell_contents")), captured
            uses = [x.steps for x in chains(function.__code__) if x.root is Root.CLOSURE and x.name == name]
            yield position, captured, [_followed(start, steps) for steps in uses]


def _followed(start: Held, steps: tuple[Accessor, ...]) -> Held:
    """As far along `steps` as things are simply stored."""
    name, way, thing = start
    for is_attribute, key in steps:
        table: Mapping[Any, Any] = {}
        if is_attribute and (isinstance(thing, tree.Model) or is_open(type(thing))):  # type: ignore[arg-type]
            table = attributes_of(thing)
        elif not is_attribute and isinstance(thing, dict | UserDict):
            table = thing
        elif not is_attribute and isinstance(thing, SEQUENCES) and key in range(-len(thing), len(thing)):
            table = {key: thing[key]}
        if key not in table:
            break
        name, way, thing = f"{name}.{key}", (*way, (is_attribute, key)), table[key]
    return name, way, thing


def ends_of(start: Any) -> Iterator[Any]:
    """The parts and the functions that `start` is or holds, short of what is inside those."""
    waiting, met = [start], {id(start): start}
    while waiting:
        if is_part(thing := waiting.pop()) or type(thing) is FunctionType:
            yield thing
            continue
        for _, _, inner in reversed(_in_pytree(thing) + _in_object(thing)):
            if id(inner) not in met:
                met[id(inner)] = inner
                waiting.append(inner)


@final
class Search:
    """`parts` has what lies in pytrees and modules by each of its names, and then all else by one.

    So no name changes for what a function or an object also happens to hold.
    """

    def __init__(self, root: tree.Model, *, is_thorough: bool = True) -> None:
        self.parts: list[Part] = []
        # All that was met, by id.
        self.met: dict[int, Any] = {id(root): root}
        self.root = root
        self._later: deque[Part] = deque()
        self._users: deque[tuple[str, Any]] = deque()
        # The parts that no module holds, each with the name by which its owner's code reaches it.
        self.outside: list[tuple[Name, Any, list[Part]]] = []
        self._enter(root, "", (), False)
        while is_thorough and (self._later or self._users):
            if self._later:
                self._open(*self._later.popleft()[:4])
            else:
                self._look_outside(*self._users.popleft())

    def _enter(self, module: Any, prefix: str, above: tuple[int, ...], is_indirect: bool) -> None:
        above = (*above, id(module))
        if not type(module).__module__.startswith(__package__):
            self._users.append((prefix, module))
        for name, steps, thing in module._held():
            part = _new_part((prefix + name, thing, module, steps, is_indirect))
            if type(thing) is Variable:
                self.met[id(thing)] = thing
                self.parts.append(part)
            else:
                self._visit(part, above)

    def _visit(self, part: Part, above: tuple[int, ...]) -> None:
        name, thing, owner, steps, is_indirect = part
        if id(thing) in (self.met if is_indirect else above) or type(thing) in PLAIN:
            return
        if len(above) > tree.MAX_DEPTH:
            raise tree.too_deep()
        self.met[id(thing)] = thing
        # Every eager step of training comes this way, so the common kinds are told first and without `isinstance`.
        if tree.Model in type(thing).__mro__:
            self.parts.append(part)
            self._enter(thing, f"{name}.", above, is_indirect)
        elif type(thing) is FunctionType and is_ours(thing):
            if "__wrapped__" in thing.__dict__:
                self._visit(_new_part((name, thing.__wrapped__, owner, (*steps, _WRAPPED), is_indirect)), above)  # type: ignore[attr-defined]
        elif not is_part(thing):
            for ending, way, inner in _in_pytree(thing):
                self._visit(_new_part((name + ending, inner, owner, steps + way, is_indirect)), (*above, id(thing)))
            if type(thing) not in (list, tuple, dict):
                self._later.append(part)
        elif not is_indirect or not isinstance(thing, Stateful) or isinstance(thing, Generator):
            self.parts.append(part)

    def _open(self, name: str, holder: Any, owner: Any, steps: Steps) -> None:
        held = _in_object(holder)
        if type(holder) is MethodType and self._is_above(holder.__self__):
            return
        if type(holder) is FunctionType and holder.__closure__:
            held += [use for _, thing, uses in captured_by(holder) if not self._is_above(thing) for use in uses]
        if isinstance(holder, SETS):
            if any(isinstance(x, Variable | tree.Model) and id(x) not in self.met for x in ends_of(holder)):
                raise ArgumentTypeError(f"{name} is a set, which has no order to name its layers by. Use a list.")
            return
        for ending, way, thing in held:
            self._visit(Part(name + ending, thing, owner, steps + way, True), ())

    def _look_outside(self, prefix: str, module: Any) -> None:
        for name, thing in used_by(module):
            if id(thing) not in self.met and not any(map(self._is_around, ends_of(thing), itertools.repeat(module))):
                before = len(self.parts)
                self._visit(Part(prefix + name.text, thing, module, ((True, name.text),), True), ())
                # Only what a layer holds is state. The rest is the program's own data.
                self.parts[before:] = [
                    x
                    for x in self.parts[before:]
                    if x.owner is not module or isinstance(x.thing, Variable | tree.Model)
                ]
                self.outside.append((name, module, self.parts[before:]))

    def _is_around(self, thing: Any, module: Any) -> bool:
        return isinstance(thing, tree.Model) and id(module) in Search(thing, is_thorough=False).met

    def _is_above(self, thing: Any) -> bool:
        """A function that a parent made for its child does not make the parent a part of the child."""
        if not isinstance(thing, tree.Model):
            return False
        return id(thing) in self.met or id(self.root) in Search(thing, is_thorough=False).met


def put(holder: Any, steps: Steps, new: Any) -> None:
    """Set what lies at the end of `steps`. Tuples on the way are made anew; in what is read-only it is written to."""
    way = [holder]
    for is_attribute, key in steps:
        way.append(getattr(way[-1], key) if is_attribute else way[-1][key])
    old, child = way.pop(), new
    for holder, (is_attribute, key) in zip(reversed(way), reversed(steps), strict=True):
        if isinstance(holder, tuple) and not is_attribute:
            items = list(holder)
            items[key] = child
            child = getattr(holder, "_make", type(holder))(items)
            continue
        try:
            object.__setattr__(holder, key, child) if is_attribute else holder.__setitem__(key, child)
        except AttributeError:
            old[...] = new
        return
