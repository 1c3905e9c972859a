"""What the instructions and the calls of a traced body have in common: reading, storing and passing things on."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, Protocol, final

import numpy as np

from tensorrt_lite._base.tree import Model
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar
from tensorrt_lite._tracing.arrays import LiveElements
from tensorrt_lite._tracing.breaks import CallTracer
from tensorrt_lite._tracing.call.arrays import is_plain_array, library_of, owner_of
from tensorrt_lite._tracing.floats import TracedFloat, plain
from tensorrt_lite._tracing.guards import outside as links
from tensorrt_lite._tracing.guards.authors import is_ours
from tensorrt_lite._tracing.guards.handing import Follower
from tensorrt_lite._tracing.guards.outside import MISSING, Read, is_array, is_atom
from tensorrt_lite._tracing.guards.purity import (
    CONTAINERS,
    IMMUTABLE,
    PLAIN_CLASSES,
    Purity,
    drop_in_module,
    is_exception,
)
from tensorrt_lite._tracing.guards.reading import UnknownError, is_method_in_c, name_of
from tensorrt_lite._tracing.stand_ins import StandIns

_KNOWN_OF_AN_ARGUMENT = ("shape", "ndim", "dtype")


class BodyRun(Protocol):
    """The run of a body."""

    tracer: CallTracer
    reader: Follower
    stand_ins: StandIns
    # Whether a derivative needed the drop-ins in NumPy's place, and whether anything would be a tensor in eager code.
    needs_drop_ins: bool
    uses_tensors: bool

    @property
    def is_skippable(self) -> bool: ...
    @property
    def is_transformed(self) -> bool: ...
    def catch_up(self) -> bool: ...
    def leave_replay(self, why: str) -> None: ...
    def pause(self, why: str) -> None: ...
    def stop(self, why: str) -> None: ...
    def note_change(self, thing: Any) -> None: ...


def leaves_of(thing: Any) -> Iterator[Any]:
    """What is not a number, a text or a built-in container."""
    waiting, seen = [thing], set()
    for x in waiting:
        if type(x) in IMMUTABLE or id(x) in seen:
            continue
        seen.add(id(x))
        if type(x) is slice:
            waiting += x.start, x.stop, x.step
        elif issubclass(type(x), tuple | list | deque | dict):
            waiting += links.read_values(x, None)
        else:
            yield x


def tensors_in(thing: Any) -> list[Tensor]:
    return [x for x in leaves_of(thing) if issubclass(type(x), Tensor)]


@final
class Accesses:
    """Each method may raise `UnknownError`. Those that return an operand give what to use in its place."""

    def __init__(self, call: BodyRun) -> None:
        self._call, self._reader, self._stand_ins = call, call.reader, call.stand_ins
        self._outside, self._arrays = call.reader.outside, call.stand_ins.arrays
        # The function and the amount of the `+=` whose store comes next.
        self.count: tuple[Any, Any] | None = None

    def passed(self, things: Any, by: Purity = Purity.OPERATES) -> Any:
        """For code that is known, and not rewritten."""
        things = self._stand_ins.all_in_use(things)
        self._reader.use(things, by)
        # A tracer would take the numbers of one of CuPy's arrays for a tensor's.
        if "cupy" in sys.modules and any(map(is_cupy_array, leaves_of(things))):
            are_arrays = all(map(self._arrays.library_of, tensors_in(things)))
            self._call.tracer.library = sys.modules["cupy"] if are_arrays else None
        return things

    def need_numbers(self, thing: Any, what: str) -> None:
        """No tensor will do in place of an array here."""
        if type(thing) not in IMMUTABLE and any(map(self._arrays.library_of, leaves_of(thing))):
            raise UnknownError(f"{what} needs the numbers of a traced array")

    def formatted(self, things: Any) -> Any:
        if any(isinstance(x, Tensor) or is_array(x) for x in leaves_of(things)):
            raise UnknownError("it makes text of the numbers of a tensor or an array")
        return self.passed(things, Purity.INSPECTS)

    def special(self, holder: Any, name: str, *others: Any) -> bool:
        """Python is about to call a special method. Returns whether that is a built-in container's."""
        reader = self._reader
        method = reader.member(reader.class_of(holder), name)
        if is_method_in_c(method) and issubclass(getattr(method, "__objclass__", object), CONTAINERS):
            return True
        if method is not MISSING and not reader.is_made_by_a_library(holder):
            reader.implicitly_calls(method, holder)
        if not reader.is_readable(method):
            reader.use(others)
        return False

    # Reading

    def attribute(self, holder: Any, name: str, *, is_plain: bool = False) -> None:
        if (library := self._arrays.library_of(holder)) is not None:
            kind = holder.dtype.type if acts_as_scalar(holder) else library.ndarray
            if name == "device" or (not hasattr(Tensor, name) and hasattr(kind, name)):
                raise UnknownError(f"a traced array has no {name}")
        elif id(holder) not in self._reader.stood_in or name not in _KNOWN_OF_AN_ARGUMENT:
            if (is_array(holder) and name in ("flat", "data", "ctypes")) or name.startswith("__array_"):
                self._pin(holder)
            self._reader.attribute(holder, name, is_plain=is_plain)

    def example_of(self, thing: Any) -> Any:
        """An object of the class that eager code would have, to answer questions about that."""
        if (library := self._arrays.library_of(thing)) is None:
            return 0.0 if type(thing) is TracedFloat else thing
        is_scalar = acts_as_scalar(thing) and library is np
        return thing.dtype.type(0) if is_scalar else library.ndarray((0,), thing.dtype)

    def _pin(self, thing: Any) -> None:
        if is_array(thing):
            self._arrays.pin(thing)

    def length(self, holder: Any) -> None:
        if is_array(holder):
            self._reader.attribute(holder, "shape")
            return
        is_input = isinstance(holder, Tensor) or id(holder) in self._reader.stood_in
        if not is_input and self.special(holder, "__len__"):
            self._reader.length(holder)

    def truth(self, thing: Any) -> None:
        if is_array(thing) or id(thing) in self._reader.stood_in:
            self._reader.use(thing)
        elif not isinstance(thing, Tensor):
            self.special(thing, "__bool__")
            self.length(thing)

    def item(self, holder: Any, key: Any) -> tuple[Any, Any]:
        kind = type(holder)
        if issubclass(kind, Tensor):
            return holder, self.passed(key, Purity.OURS)
        if kind is type:
            self._reader.implicitly_calls_class(holder, "__class_getitem__")
        if kind in IMMUTABLE or kind is type:
            return holder, self.passed(key)
        if is_array(holder):
            return self._item_of_array(holder, self.passed(key))
        if kind.__module__ == "numpy.lib._index_tricks_impl":
            key = self.passed(key)
            return self._drop_in_for(holder) if tensors_in(key) else holder, key
        if self.special(holder, "__getitem__", key):
            self.plain_item(holder, key)
        return holder, key

    def plain_item(self, holder: Any, key: Any) -> None:
        self.keyed(holder, key)
        self._reader.item(holder, plain(key))
        if isinstance(holder, defaultdict) and not dict.__contains__(holder, plain(key)):
            self._about_to_change(holder)
            self._outside.note_filled(holder)
        if type(holder) not in CONTAINERS and isinstance(holder, dict):
            self.special(holder, "__missing__", key)

    def consumed(self, things: tuple[Any, ...], *, in_pairs: bool) -> None:
        """A container is about to take their items."""
        for thing in things:
            self.iterated(thing)
            if in_pairs and not isinstance(thing, dict):
                for pair in links.read_values(thing, None) if isinstance(thing, CONTAINERS) else ():
                    self.iterated(pair)

    def keyed(self, holder: Any, key: Any) -> None:
        if not is_atom(key):
            if not isinstance(holder, list | tuple | deque):
                self.need_numbers(key, "a key")
            self._reader.use(key)

    def _drop_in_for(self, maker: Any) -> Any:
        self.note_drop_in()
        name = next((x for x in ("r_", "c_", "mgrid", "ogrid") if getattr(np, x) is maker), None)
        return maker if name is None else getattr(drop_in_module("numpy", ""), name)

    def note_drop_in(self) -> None:
        self._call.needs_drop_ins |= self._call.is_transformed

    def _item_of_array(self, array: Any, key: Any) -> tuple[Any, Any]:
        self._reader.use(array)
        if not (indices := tensors_in(key)):
            return array, key
        parts = key if type(key) is tuple else (key,)
        is_element = len(parts) == array.ndim and not any(isinstance(x, slice) or x is ... or x is None for x in parts)
        is_view = not is_element and not any(x.shape for x in indices)
        if not is_plain_array(array) or (is_view and not self._may_promote(array)):
            raise UnknownError("it takes a view of an array from outside at a position that is traced")
        return self._promoted(array) if is_view else self._arrays.constant(array), key

    def iterated(self, thing: Any) -> Any:
        if is_array(thing) and thing.ndim == 1 and self._may_promote(thing):
            return LiveElements(thing, self._arrays)
        if id(thing) in self._reader.stood_in:
            self._reader.use(thing)
        elif type(thing) in CONTAINERS:
            self._reader.items(thing)
        else:
            self._reader.use(thing, Purity.PASSES)
            if issubclass(type(thing), Iterator):
                self._call.note_change(thing)
        return thing

    # Writing to arrays

    def _may_promote(self, array: Any) -> bool:
        call = self._call
        return (call.is_skippable or call.is_transformed) and self._arrays.can_promote(array)

    def _promoted(self, array: Any) -> Tensor:
        self._call.note_change(owner_of(array))
        self.note_drop_in()
        tracer, before = self._call.tracer, self._call.tracer.library
        tracer.library = library_of(array)
        try:
            return self._arrays.promote(array)
        finally:
            tracer.library = before

    def promoted_if_possible(self, thing: Any) -> Any:
        """For a way to write to an array that no instruction reports."""
        return self._promoted(thing) if is_array(thing) and self._may_promote(thing) else thing

    def written(self, target: Any, *sources: Any) -> Any:
        """An array that is about to be written to."""
        if not is_array(target := self._stand_ins.in_use(target)):
            return target
        self._call.note_change(owner_of(target))
        if self._outside.get(target) or any(
            is_array(x) and owner_of(x) is owner_of(target) for x in self._stand_ins.met
        ):
            raise UnknownError(f"it writes to {self._reader.path_of(target)}, an array that is not an argument")
        if not tensors_in(sources):
            return target
        if not self._may_promote(target):
            raise UnknownError("it writes traced numbers to an array that no tensor can stand for")
        return self._promoted(target)

    # Storing

    def changed(self, holder: Any, how: str = "changes") -> Any:
        """A container or an object that is about to change in a way that is not replayed."""
        holder = self._about_to_change(holder)
        if self._outside.get(holder):
            self._call.leave_replay(f"it {how} {self._reader.path_of(holder)}")
        return holder

    def _about_to_change(self, holder: Any) -> Any:
        self._call.note_change(holder)
        self._reader.note_store()
        if self._call.is_skippable and self._stand_ins.is_seen_twice(holder):
            self._call.leave_replay("it changes one of two inputs that share memory")
        return self._stand_ins.in_use(holder)

    def kept(self, value: Any, holder: Any) -> Any:
        """What an object is about to keep. After a break, any object may be the caller's."""
        is_outside = self._outside.get(holder) is not None
        return value if self._call.is_skippable else self._stand_ins.exported(value, pins=is_outside)

    def store(self, holder: Any, read: Read, key: Any, value: Any, label: str) -> Any:
        self._about_to_change(holder)
        if self._call.is_skippable and self._outside.get(holder):
            if self.count is not None and self._outside.counts(holder, read, key):
                self._outside.store(holder, read, key, self.count[1], label, self.count[0])
            else:
                self._outside.store(holder, read, key, value, label)
        return self.kept(value, holder)

    def append(self, holder: list[Any], value: Any) -> tuple[Any, Any]:
        holder = self._about_to_change(holder)
        if self._call.is_skippable and self._outside.get(holder):
            self._outside.store(holder, None, None, value, "{}")
        return holder, self.kept(value, holder)

    def set_item(self, holder: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
        if isinstance(holder, Tensor) or is_array(holder):
            key, value = self.passed((key, value), Purity.OURS if isinstance(holder, Tensor) else Purity.NUMPY)
            return self.written(holder, key, value), key, value
        if self.special(holder, "__setitem__", key, value):
            return self.set_plain_item(holder, key, value)
        if not self._reader.is_readable(self._reader.member(type(holder), "__setitem__")):
            holder, value = self.changed(holder), self.kept(value, holder)
        return holder, key, value

    def set_plain_item(self, holder: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
        self.keyed(holder, key := plain(key))
        holder = self._about_to_change(holder)
        if is_atom(key) and (isinstance(holder, dict) or (type(key) is int and -len(holder) <= key < len(holder))):
            if not isinstance(holder, dict):
                self._reader.length(holder)
            place = self._reader.position(holder, key)
            return holder, key, self.store(holder, links.read_item, place, value, f"{{}}[{key!r}]")
        value = self.iterated(value) if type(key) is slice else value
        return self.changed(holder), key, self.kept(value, holder)

    def set_attribute(self, holder: Any, name: str, value: Any, *, by: Any = None) -> tuple[Any, Any]:
        """`by` is the `__setattr__`, if it is not the class's."""
        reader = self._reader
        if (isinstance(holder, Tensor) and hasattr(Tensor, name)) or is_array(holder):
            if name not in ("real", "imag", "flat") and self._stand_ins.original_of(holder) is not holder:
                self._call.stop(f"it sets the {name} of an argument, or of an array with traced numbers")
            return self.written(holder, value := self.passed(value)), value
        holder, kind = self._about_to_change(holder), reader.class_of(holder)
        by = by or reader.member(kind, "__setattr__")
        is_plain = type(by) is WrapperDescriptorType and (by.__objclass__ in PLAIN_CLASSES or is_exception(kind))
        member = MISSING if isinstance(holder, type) else reader.member(kind, name)
        if issubclass(kind, Model) and is_ours(by):
            is_plain = self._is_plain_on_module(holder, name, value)
        if is_plain and (type(member) is MemberDescriptorType or not hasattr(type(member), "__set__")):
            return holder, self._set_plain_attribute(holder, name, value, member)
        setter: Any = (
            self._outside.read(member, links.read_attribute, "fset", "{}", guard=False)
            if type(member) is property
            else None
        )
        if reader.is_readable(by) or (is_plain and reader.is_readable(setter)):
            reader.enter(by if reader.is_readable(by) else setter)
            return holder, value
        if not (is_plain or is_ours(by) or reader.is_made_by_a_library(holder)):
            raise UnknownError(f"it sets an attribute of {name_of(holder)}")
        reader.use(setter if type(setter) is FunctionType else None if is_ours(by) else member)
        if is_ours(by) and not issubclass(kind, Model):
            reader.use(holder, Purity.OURS)
        return holder, self.passed(value, Purity.OURS) if is_ours(by) else value

    def _is_plain_on_module(self, module: Any, name: str, value: Any) -> bool:
        """A module puts numbers into a variable that has the name."""
        own = self._reader.own_attributes(module)
        if type(own.get(name)) is Variable:
            self._reader.attribute(module, name)
            return False
        self._outside.read(own, links.read_item, name, f"{{}}.{name}", test=_is_no_variable)
        return True

    def _set_plain_attribute(self, holder: Any, name: str, value: Any, member: Any) -> Any:
        label = f"{{}}.{name}"
        if isinstance(holder, type | ModuleType):
            self._outside.root(holder, holder.__name__)
        if isinstance(holder, type):
            return self.store(holder, links.read_class_field, name, value, label)
        if type(member) is MemberDescriptorType:
            return self.store(holder, links.read_field, name, value, label)
        own = self._reader.own_attributes(holder)
        return value if own is MISSING else self.store(own, links.read_item, name, value, label)


def _is_no_variable(thing: Any) -> bool:
    return type(thing) is not Variable
