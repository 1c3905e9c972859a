"""What each instruction of a traced body means for its trace. `guards/rewriting.py` names the events."""

import importlib.util
import sys
from collections import Counter
from types import CodeType, FrameType
from typing import Any, final

from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._tracing.accesses import Accesses, BodyRun
from tensorrt_lite._tracing.breaks import OUR_API
from tensorrt_lite._tracing.calls import Calls
from tensorrt_lite._tracing.explanation import Control
from tensorrt_lite._tracing.floats import TracedFloat, plain
from tensorrt_lite._tracing.guards import outside as links
from tensorrt_lite._tracing.guards.checks import is_replaceable
from tensorrt_lite._tracing.guards.outside import MISSING, is_array, is_number
from tensorrt_lite._tracing.guards.purity import CONTAINERS, IMMUTABLE, Purity
from tensorrt_lite._tracing.guards.reading import INERT, UnknownError
from tensorrt_lite._tracing.guards.rewriting import Detail, Operands, is_rewritten
from tensorrt_lite.errors import GradientCutError

# Nothing is to be done for these events if all their operands are tensors or numbers.
_ARITHMETIC = frozenset({"operate", "load_item", "store_item", "test", "iterate"})
_NUMERIC = INERT - {str, bytes, object}


@final
class Watcher:
    def __init__(self, call: BodyRun) -> None:
        self._call, self._reader, self._stand_ins = call, call.reader, call.stand_ins
        self._outside, self._accesses = call.reader.outside, Accesses(call)
        self._calls = Calls(call, self._accesses)
        self._frame: Any = None
        # By their ids, the frames whose current instruction gets what a function returns: that of this code, or any.
        self._expecting: dict[int, CodeType | None] = {}
        self.control: Counter[Control] = Counter()
        self.events = 0

    def hear(self, event: str, detail: Any, operands: Operands, frame: FrameType | None) -> Operands:
        call, stand_ins = self._call, self._stand_ins
        self.events += 1
        call.tracer.library = None
        self._expecting.pop(id(frame), None)
        if not (event.startswith("store") and detail.update):
            self._accesses.count = None
        call.catch_up()
        is_plain = event in _ARITHMETIC and stand_ins.is_idle and not (detail and detail.update)
        if is_plain and _NUMERIC.issuperset(map(type, operands)):
            return operands
        try:
            self._frame = frame
            if event != "call" and not stand_ins.is_idle:
                operands = tuple(map(stand_ins.in_use, operands))
            self._outside.is_counting = event.startswith("load") and detail.update is not None
            replaced = getattr(self, event)(detail, *operands)
            operands = operands if replaced is None else replaced
            return stand_ins.all_in_use(operands) if call.catch_up() else operands
        except UnknownError as error:
            why = str(error)
        finally:
            self._frame, self._outside.is_counting = None, False
        call.pause(why)
        self._expecting.pop(id(frame), None)
        try:
            return stand_ins.exported(operands)  # type: ignore[no-any-return]
        except UnknownError as error:
            raise GradientCutError(f"An array is being differentiated, and {error}. Take the view later.") from None

    def unknown(self, detail: Detail) -> None:
        raise UnknownError(f"it does what no guard follows ({detail.name})")

    def call(self, _: None, f: Any, args: Operands, kwargs: dict[str, Any]) -> Operands:
        frame = self._frame
        prepared = self._calls.prepare(f, args, kwargs)
        if self._reader.is_readable(prepared[0]):
            self._expecting[id(frame)] = prepared[0].__code__
        return prepared

    def leave(self, _: Detail, value: Any) -> Operands:
        caller = self._frame.f_back
        if is_rewritten(caller.f_code) and self._expecting.get(id(caller), caller) in (None, self._frame.f_code):
            return (value,)
        if caller.f_code.co_filename.startswith(PACKAGE_FOLDER):
            self._call.tracer.library = OUR_API
        return (self._accesses.passed(value, Purity.OURS),)

    # Names

    def load_global(self, detail: Detail) -> None:
        for names in (self._frame.f_globals, self._frame.f_builtins):
            if (
                self._outside.read(self._reader.namespace(names), links.read_item, detail.name, detail.name)
                is not MISSING
            ):
                return

    def store_global(self, detail: Detail, value: Any) -> Operands:
        names = self._reader.namespace(self._frame.f_globals)
        return (self._accesses.store(names, links.read_item, detail.name, value, detail.name),)

    def load_cell(self, detail: Detail, cell: Any) -> None:
        self._outside.read(cell, links.read_attribute, "cell_contents", detail.name)

    def store_cell(self, detail: Detail, value: Any, cell: Any) -> Operands:
        return self._accesses.store(cell, links.read_attribute, "cell_contents", value, detail.name), cell

    def load_module(self, detail: Detail, level: int, _: Any) -> None:
        name = importlib.util.resolve_name("." * level + detail.name, self._frame.f_globals.get("__package__"))
        self._outside.root(sys.modules, "sys.modules")
        for each in (name, name.partition(".")[0]):
            self._outside.read(sys.modules, links.read_item, each, f"the module {each}")

    # Attributes and items

    def load_attribute(self, detail: Detail, holder: Any) -> Operands:
        holder = self._accesses.promoted_if_possible(holder) if detail.name == "flat" else holder
        holder = self._accesses.example_of(holder) if detail.name == "__class__" else holder
        self._expecting[id(self._frame)] = None
        self._accesses.attribute(holder, detail.name)
        return (holder,)

    def load_from_super(self, detail: Detail, maker: Any, kind: type, receiver: Any) -> None:
        if maker is not super:
            raise UnknownError("it calls a `super` of its own")
        self._accesses.attribute(super(kind, receiver), detail.name)

    def store_attribute(self, detail: Detail, value: Any, holder: Any) -> Operands:
        return self._accesses.set_attribute(holder, detail.name, value)[::-1]

    def load_item(self, _: Detail, holder: Any, *key: Any) -> Operands:
        if type(holder) not in CONTAINERS and not is_array(holder) and not isinstance(holder, Tensor):
            self._expecting[id(self._frame)] = None
        holder, found = self._accesses.item(holder, slice(*key) if len(key) == 2 else key[0])
        return (holder, found.start, found.stop) if len(key) == 2 else (holder, found)

    def store_item(self, detail: Detail, value: Any, holder: Any, *key: Any) -> Operands:
        given = slice(*key) if len(key) == 2 else key[0]
        holder, found, value = self._accesses.set_item(holder, given, value)
        return (value, holder, found.start, found.stop) if len(key) == 2 else (value, holder, found)

    def delete(self, _: Detail, holder: Any, *key: Any) -> Operands:
        holder = self._accesses.changed(holder, "deletes a part of")
        if key:
            self._accesses.keyed(holder, *key)
        if type(holder) not in CONTAINERS:
            self._reader.use(holder)
        return holder, *key

    # Operators

    def operate(self, detail: Detail, first: Any, *rest: Any) -> Operands:
        accesses = self._accesses
        if detail.update is not None:
            is_count = is_number(first) and (is_number(rest[0]) or type(rest[0]) is TracedFloat)
            accesses.count = (detail.update, rest[0]) if is_count else None
        if type(first) in (str, bytes) and "REMAINDER" in detail.name:
            return accesses.formatted((first, *rest))  # type: ignore[no-any-return]
        if detail.name.startswith("INPLACE") and type(first) not in INERT:
            if is_array(first):
                first = accesses.written(first, self._stand_ins.all_in_use(rest))
            elif isinstance(first, CONTAINERS) and not isinstance(first, tuple | frozenset):
                first, rest = accesses.changed(first), accesses.kept(rest, first)
        joins = isinstance(first, list | tuple | dict) and detail.name.endswith(("ADD", "MULTIPLY", "OR"))
        is_joined = joins and all(type(x) in IMMUTABLE or isinstance(x, CONTAINERS) for x in rest)
        by = Purity.PASSES if is_joined else Purity.OURS if isinstance(first, Tensor) else Purity.OPERATES
        return accesses.passed((first, *rest), by)  # type: ignore[no-any-return]

    def contains(self, _: Detail, element: Any, holder: Any) -> Operands:
        if isinstance(holder, dict) and self._accesses.special(holder, "__contains__", element):
            self._accesses.keyed(holder, element)
            self._reader.item(holder, element)
            return element, holder
        if isinstance(holder, set | frozenset):
            self._accesses.need_numbers(element, "a set")
        self._outside.tells_apart |= type(element) not in INERT
        return self._accesses.passed((element, holder))  # type: ignore[no-any-return]

    def compare_identity(self, _: Detail, *pair: Any) -> Operands:
        stand_ins = self._stand_ins
        originals = tuple(map(stand_ins.original_of, pair))
        if all(type(x) not in INERT and is_replaceable(x) for x in originals):
            self._outside.tells_apart = True
            if any(map(stand_ins.is_copy, pair)):
                self._call.leave_replay("it asks whether an array or a container that it is given is another one")
        return originals

    def test(self, _: Detail, thing: Any) -> None:
        if type(thing) not in INERT:
            self._accesses.truth(thing)

    def branch(self, detail: Detail, thing: Any) -> None:
        self.control[Control(self._frame.f_code.co_filename, self._frame.f_lineno, False)] += 1
        self.test(detail, thing)

    def turn(self, _: Detail) -> None:
        self.control[Control(self._frame.f_code.co_filename, self._frame.f_lineno, True)] += 1

    def iterate(self, _: Detail | None, thing: Any) -> Operands:
        return (self._accesses.iterated(thing),)

    def hash(self, detail: Detail, *parts: Any) -> Operands:
        keys = parts[::2] if "MAP" in detail.name else parts
        self._accesses.need_numbers(keys, "a key")
        self._reader.use(keys)
        return tuple(x if place % 2 and "MAP" in detail.name else plain(x) for place, x in enumerate(parts))

    def format(self, _: Detail, *parts: Any) -> Operands:
        return (
            parts
            if all(type(x) in IMMUTABLE or type(x) is TracedFloat for x in parts)
            else self._accesses.formatted(parts)
        )

    def use(self, _: Detail | None, *things: Any) -> Operands:
        return self._accesses.passed(things)  # type: ignore[no-any-return]

    def use_classes(self, _: Detail, *things: Any) -> None:
        """`raise` may call one, and `except` compares with them."""
        self._reader.use([x for x in things if isinstance(x, type | tuple)])

    def match_class(self, _: Detail, subject: Any, kind: type, names: Operands) -> None:
        self._accesses.need_numbers(subject if isinstance(subject, Tensor) else None, "a pattern")
        self._reader.class_of(subject)
        if isinstance(kind, type) and isinstance(subject, kind):
            self._reader.attribute(kind, "__match_args__")
            for name in (*names, *getattr(kind, "__match_args__", ())):
                self._accesses.attribute(subject, name)
