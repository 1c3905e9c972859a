"""The objects that were there before a call: the ways by which its body came to them, and what it stored in them."""

import operator
import reprlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType, MethodType
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._tracing.floats import is_same_number
from tensorrt_lite._tracing.guards.purity import CONTAINERS, IMMUTABLE
from tensorrt_lite._tracing.guards.rewriting import original

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "missing"})()
Read: TypeAlias = Callable[[Any, Any], Any]
Write: TypeAlias = Callable[[Any, Any, Any], None]

_ATOMS = IMMUTABLE - {object} | {type(MISSING)}
_BASES = (OrderedDict, *CONTAINERS)


def is_array(thing: Any) -> bool:
    return issubclass(type(thing), np.ndarray) or (type(thing) not in IMMUTABLE and is_cupy_array(thing))


def is_atom(thing: Any) -> bool:
    """Whether it is told by its value alone."""
    kind = type(thing)
    if kind is slice:
        return is_atom((thing.start, thing.stop, thing.step))
    return kind in _ATOMS or issubclass(kind, np.dtype) or (kind in (tuple, frozenset) and all(map(is_atom, thing)))


def is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(is_same, old, new)))
    if type(old) is MethodType and type(new) is MethodType:
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    # Equal ranges and sets may still differ.
    return is_atom(old) and is_same_number(old, new) and (type(old) not in (range, frozenset) or repr(old) == repr(new))


def show(thing: Any) -> str:
    if issubclass(type(thing), Tensor):
        order = f" with strides {thing._strides}" if thing._strides else ""
        return describe(thing) + order + (f" on {thing.device}" if thing.device else "")
    # Another object's `repr` is the user's code, which may have effects.
    return (
        reprlib.repr(thing) if is_atom(thing) else describe(thing) if is_array(thing) else f"a {type(thing).__name__}"
    )


# The ways to read a part of an object. None runs the user's code.


def base_of(container: Any) -> Any:
    """The built-in class that keeps its items."""
    return next(base for base in _BASES if issubclass(type(container), base))


def read_item(holder: Any, key: Any) -> Any:
    base = base_of(holder)
    try:
        # Indexing would call `__missing__`.
        return base.get(holder, key, MISSING) if hasattr(base, "get") else base.__getitem__(holder, key)
    except (LookupError, TypeError):
        return MISSING


def read_keys(holder: Any, _: None) -> tuple[Any, ...]:
    return tuple(base_of(holder).__iter__(holder))


def read_values(holder: Any, _: None) -> tuple[Any, ...]:
    base = base_of(holder)
    return tuple(base.values(holder) if hasattr(base, "values") else base.__iter__(holder))


def read_length(holder: Any, _: None) -> int:
    return base_of(holder).__len__(holder)  # type: ignore[no-any-return]


def read_attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # The second is an empty cell's.
        return MISSING


def read_field(holder: Any, name: str) -> Any:
    """An attribute, past any `__getattribute__` and `__getattr__` of the user's."""
    try:
        return object.__getattribute__(holder, name)
    except AttributeError:
        return MISSING


def read_type(holder: Any, _: None) -> type:
    return type(holder)


def read_code(function: Any, _: None) -> Any:
    return original(function.__code__)


def read_contents(array: Any, _: None) -> Any:
    numbers = array if isinstance(array, np.ndarray) else array.get()
    return array.shape, array.dtype, array.strides, numbers.tobytes()


def read_class_field(kind: type, name: str) -> Any:
    return vars(kind).get(name, MISSING)


def read_class_length(kind: type, _: None) -> int:
    return len(vars(kind))


_WHOLE = (read_keys, read_values, read_length, read_class_length)
# Each read makes another of these.
_TRANSIENT = (MappingProxyType, MethodType, tuple)


def write_item(holder: Any, key: Any, value: Any) -> None:
    base = base_of(holder)
    base.__delitem__(holder, key) if value is MISSING else base.__setitem__(holder, key, value)


def write_field(holder: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(holder, type) else object
    base.__delattr__(holder, name) if value is MISSING else base.__setattr__(holder, name, value)


def append(holder: Any, _: None, value: Any) -> None:
    list.append(holder, value)


_WRITES: dict[Read, Write] = {
    read_item: write_item,
    read_field: write_field,
    read_attribute: write_field,
    read_class_field: write_field,
}


@final
@dataclass(slots=True, eq=False)
class Link:
    """`read(holder.found, key)` gave `found`. With no holder, the call brings `found` or the trace keeps it."""

    found: Any
    path: str
    holder: "Link | None" = None
    read: Any = None
    key: Any = None
    # Otherwise it only leads on to others.
    is_guarded: bool = False
    # What must be true of the thing, if it need not be the same.
    test: Callable[[Any], bool] | None = None
    # An earlier link to the same object.
    first: "Link | None" = None


@final
@dataclass(slots=True, eq=False)
class Effect:
    """A store, or with no `read` an append. With a `count`, `value` is added to or taken from what is there."""

    holder: Link
    read: Read | None
    key: Any
    value: Any
    # Of an append, the length before it or None.
    old: Any
    path: str
    site: CallSite
    count: Callable[[Any, Any], Any] | None = None

    def replayer(self) -> Callable[[Any, Any], None]:
        """A function of the holder and the value, which keeps no object of the user's."""
        read, key, count = self.read, self.key, self.count
        write = append if read is None else _WRITES[read]
        if read is not None and count is not None:
            return lambda holder, value: write(holder, key, count(read(holder, key), value))
        return lambda holder, value: write(holder, key, value)

    def _position(self) -> int | None:
        items = self.holder.found
        return next((i for i in reversed(range(len(items))) if items[i] is self.value), None)

    def undo(self) -> None:
        if self.read is not None:
            _WRITES[self.read](self.holder.found, self.key, self.old)
        elif (position := self._position()) is not None:
            list.__delitem__(self.holder.found, position)

    def amend(self, new: Any) -> None:
        """Put `new` where the value still is."""
        if self.read is None and (position := self._position()) is not None:
            list.__setitem__(self.holder.found, position, new)
        elif self.read is not None and self.read(self.holder.found, self.key) is self.value:
            _WRITES[self.read](self.holder.found, self.key, new)


def _is_present(thing: Any) -> bool:
    return thing is not MISSING


def is_number(thing: Any) -> bool:
    return type(thing) is int or type(thing) is float


@final
class Outside:
    """An object that it does not know was made by the call."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self.effects: list[Effect] = []
        self.tensors: list[Link] = []
        # Whether the body's course depends on two objects being two.
        self.tells_apart = False
        # During the load of `n += 1`, whose number matters to the store alone.
        self.is_counting = False
        self._undecided: list[tuple[Link, int]] = []
        self.on_meeting: Callable[[Any], None] = lambda _: None
        self._known: dict[int, Link] = {}
        self._made: dict[Any, Link] = {}
        # The first effect at each place, and the ids of the holders of those.
        self._written: dict[Any, Effect] = {}
        self._counted: set[Any] = set()
        self._filled: str | None = None
        self._changed: set[int] = set()
        self._read_after_append: set[Link] = set()

    def get(self, thing: Any) -> Link | None:
        return self._known.get(id(thing))

    def root(self, thing: Any, path: str) -> Link:
        return self._known.get(id(thing)) or self._add(Link(thing, path))

    def argument(self, thing: Any, path: str) -> Link:
        return self._add(Link(thing, path, is_guarded=True))

    def _add(self, link: Link) -> Link:
        self.links.append(link)
        found = link.found
        if link.test is None and (link.holder is None or not is_atom(found)):
            link.first = self._known.get(id(found))
            if link.first is None:
                self._known[id(found)] = link
                if is_tensor(found):
                    link.is_guarded = True
                    self.tensors.append(link)
                self.on_meeting(found)
        return link

    @staticmethod
    def _place(holder: Link, read: Any, key: Any) -> Any:
        return holder, read, key if is_atom(key) else (id(key), None, ...)

    def read(self, holder: Any, read: Read, key: Any, label: str, *, guard: bool = True, test: Any = None) -> Any:
        """A part of `holder`. If that is from outside, so is the part, and later calls look whether it is the same.

        `label` has `{}` for the holder's path.
        """
        found = read(holder, key)
        if (known := self._known.get(id(holder))) is None:
            return found
        if read in _WHOLE and id(holder) in self._changed:
            self._guard_keys_stored(known)
        if id(holder) in self._changed and (appended := self._written.get(self._place(known, None, None))):
            self._read_after_append.add(known)
            if read is not read_item or key >= (appended.old or 0):
                return found
        place = self._place(known, read, key)
        if place in self._written and place not in self._counted:
            return found
        if (link := self._made.get((place, test))) is None:
            before = self._written[place].old if place in self._written else found
            link = Link(before, label.replace("{}", known.path, 1), known, read, key, test=test)
            self._made[place, test] = self._add(link)
        elif type(found) in _TRANSIENT and type(link.found) is type(found) and id(holder) not in self._changed:
            found = link.found
        elif link.found is not found and test is None and not is_atom(found):
            # It has changed unseen, which `changed_unseen` will find.
            self.root(found, link.path)
        if self.is_counting and test is None and read in _WRITES and is_number(found):
            self._undecided.append((link, len(self.effects)))
        else:
            link.is_guarded |= guard
        return found

    def _guard_keys_stored(self, known: Link) -> None:
        """What is read of a whole container after a store is only true of it before, if the store added no key."""
        for place, effect in self._written.items():
            if effect.holder is known and effect.read is read_item and (place, _is_present) not in self._made:
                link = Link(effect.old, effect.path, known, read_item, effect.key, True, _is_present)
                self._made[place, _is_present] = self._add(link)

    def counts(self, holder: Any, read: Read, key: Any) -> bool:
        """Whether the latest `+=` has loaded this very place, with no store since. Its load then needs no guard."""
        place = self._place(self._known[id(holder)], read, key)
        is_counted = self._undecided[-1:] == [(self._made.get((place, None)), len(self.effects))]
        del self._undecided[len(self._undecided) - is_counted :]
        return is_counted

    def close(self) -> None:
        for link, _ in self._undecided:
            link.is_guarded = True

    def note_filled(self, holder: Any) -> None:
        """A defaultdict is about to add a key, which no effect stands for."""
        if (known := self.get(holder)) is not None:
            self._filled = self._filled or known.path

    def is_changed(self, holder: Any) -> bool:
        return id(holder) in self._changed

    def lists_read(self) -> set[Link | None]:
        return {link.holder for link in self.links if link.read in (read_item, *_WHOLE)} | self._read_after_append

    def store(self, holder: Any, read: Read | None, key: Any, value: Any, label: str, count: Any = None) -> None:
        """Call this before the body stores `value`. With a `count`, that is the amount."""
        known = self._known[id(holder)]
        place, old = self._place(known, read, key), (len(holder) or None) if read is None else read(holder, key)
        if read is not None and place not in self._written and count is None and is_same(old, value):
            self.read(holder, read, key, label)
            return
        if count is not None and place not in self._written:
            self.read(holder, read, key, label, test=is_number)  # type: ignore[arg-type]
            self._counted.add(place)
        elif count is None:
            self._counted.discard(place)
        path = label.replace("{}", known.path, 1)
        self.effects.append(Effect(known, read, key, value, old, path, call_site(), count))
        self._written.setdefault(place, self.effects[-1])
        self._changed.add(id(holder))

    def rereads(self) -> bool:
        """Whether the body changes a thing that it had read."""
        return any((link := self._made.get((place, None))) and link.is_guarded for place in self._written)

    def changed_unseen(self) -> str | None:
        """The path of something that was read and has changed since, other than by one of the `effects`."""
        for link in self.links:
            if link.test is _is_present and link.found is MISSING:
                return link.path
            if link.holder is None or not link.is_guarded or link.test is not None:
                continue
            holder = link.holder.found
            if self._place(link.holder, link.read, link.key) in self._written:
                continue
            if link.read in _WHOLE and id(holder) in self._changed:
                continue
            now = link.read(holder, link.key)
            if not is_same(link.found, now) and not (type(now) is type(link.found) is MappingProxyType):
                return link.path
        return self._filled
