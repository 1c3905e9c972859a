"""Rewriting the user's bytecode, so that each instruction which can touch an object reports to a listener first.

A report hands over the instruction's operands and takes back those to go on with. The instruction then runs as before,
in the user's own frame. One that is in none of the tables reports as unknown, so a new Python can cost speed and never
a number. With no listener, rewritten code does what the original does.
"""

import functools
import itertools
import operator
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, Protocol, TypeAlias, final

from tensorrt_lite._base.locks import new_lock

# The layout of a call on the stack has to be known, and it has changed with most releases.
IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 16)

Operands: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]
Invocation: TypeAlias = tuple[Any, Operands, Keywords]


class Listener(Protocol):
    def hear(self, event: str, detail: Any, operands: Operands, frame: FrameType) -> Operands: ...


class _Listening(threading.local):
    listener: Listener | None = None


thread = _Listening()


def call_heard_by(listener: Listener | None, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = thread.listener
    try:
        thread.listener = listener
        return f(*args, **kwargs)
    finally:
        thread.listener = before


# What rewritten code calls


class _Null:
    """Stands in the empty slot of a call, which Python itself could not put into a tuple."""


def _report(event: str, detail: Any, operands: Operands, depth: int = 1) -> Operands:
    """The result is in the order in which unpacking puts it back on the stack."""
    if (listener := thread.listener) is None:
        return operands[::-1]
    try:
        thread.listener = None
        return listener.hear(event, detail, operands, sys._getframe(depth))[::-1]
    finally:
        thread.listener = listener


def _report_call(names: tuple[str, ...] | str, slots: Operands) -> Operands:
    f, *args = [slot for slot in slots if slot is not _Null]
    if names == "starred":
        (spread,) = _report("iterate", None, (args[0],), 2)
        args, kwargs = [*spread], dict(*args[1:])
    else:
        keywords = args.pop() if names == "last" else names
        first = len(args) - len(keywords)
        args, kwargs = args[:first], dict(zip(keywords, args[first:], strict=True))
    kwargs, given, f = _report("call", None, (f, tuple(args), kwargs), 2)
    # One swap with a null on top puts each of these in its place.
    return (given, f, kwargs) if sys.version_info < (3, 13) else (given, kwargs, f)


def _special_method(name: str, slots: Operands) -> Operands:
    (manager,) = _report("use", None, slots, 2)
    for kind in type(manager).__mro__:
        if (method := vars(kind).get(name)) is not None:
            return method.__get__(manager, type(manager)) if hasattr(method, "__get__") else method, operator.call
    raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol (missed {name})")


# The tables. Their names are those of Python 3.11 to 3.15.


def _table(**events: str) -> dict[str, tuple[str, int]]:
    rows = [(event, entry.partition(":")) for event, entries in events.items() for entry in entries.split()]
    return {name: (event, int(count or 1)) for event, (name, _, count) in rows}


# Each with its event and the number of operands, which is 1 unless it is given.
_REPORTED = _table(
    load_attribute="LOAD_ATTR LOAD_METHOD IMPORT_FROM",
    load_from_super="LOAD_SUPER_ATTR:3",
    load_global="LOAD_GLOBAL:0",
    load_item="BINARY_SUBSCR:2 BINARY_SLICE:3",
    load_module="IMPORT_NAME:2",
    store_attribute="STORE_ATTR:2",
    store_global="STORE_GLOBAL",
    store_item="STORE_SUBSCR:3 STORE_SLICE:4",
    delete="DELETE_ATTR DELETE_SUBSCR:2",
    operate="BINARY_OP:2 COMPARE_OP:2 UNARY_INVERT UNARY_NEGATIVE UNARY_POSITIVE",
    contains="CONTAINS_OP:2",
    compare_identity="IS_OP:2",
    test="TO_BOOL UNARY_NOT",
    branch="""POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE JUMP_IF_TRUE_OR_POP
        POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE JUMP_IF_FALSE_OR_POP""",
    turn="FOR_ITER:0",
    iterate="GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_UPDATE DICT_MERGE",
    hash="SET_ADD SET_UPDATE MAP_ADD:2 BUILD_SET BUILD_MAP",
    format="FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC:2 CONVERT_VALUE",
    use="BEFORE_WITH GET_LEN MATCH_MAPPING MATCH_SEQUENCE MATCH_KEYS:2",
    use_classes="RAISE_VARARGS CHECK_EG_MATCH CHECK_EXC_MATCH",
    match_class="MATCH_CLASS:3",
    leave="RETURN_VALUE YIELD_VALUE",
)
# These touch only the stack, the frame and objects that they make.
_SILENT = frozenset(
    """BUILD_CONST_KEY_MAP BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_TUPLE CLEANUP_THROW
    COPY COPY_FREE_VARS DELETE_FAST END_FOR END_SEND JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD LIST_APPEND
    LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST
    LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST
    LOAD_SMALL_INT MAKE_CELL MAKE_FUNCTION NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_TOP PREP_RERAISE_STAR PUSH_EXC_INFO RERAISE RESUME RETURN_CONST
    RETURN_GENERATOR SEND SET_FUNCTION_ATTRIBUTE STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP
    WITH_EXCEPT_START INTRINSIC_LIST_TO_TUPLE INTRINSIC_STOPITERATION_ERROR INTRINSIC_PREP_RERAISE_STAR""".split()  # noqa: SIM905
)
_STORES = frozenset({"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"})
_COUNTS = {"INPLACE_ADD": operator.iadd, "INPLACE_SUBTRACT": operator.isub}


class Detail(NamedTuple):
    """What an instruction's own argument says."""

    # Of a variable, an attribute, a module or an operator, or else of the instruction.
    name: str
    # In `n += 1` and `n -= 1`, the load, the operator and the store all have the function of the operator here.
    update: Callable[[Any, Any], Any] | None


class _Original(NamedTuple):
    """The last constant of rewritten code."""

    code: CodeType
    catches: bool


def _counts_in(instructions: list[Any]) -> dict[int, Callable[[Any, Any], Any]]:
    """By the ids of instructions. Only an augmented assignment loads and stores at one place in the source."""
    counts: dict[int, Callable[[Any, Any], Any]] = {}
    steps = [x for x in instructions if x.name != "SWAP" and x.location and x.location.col_offset is not None]
    for place, store in enumerate(steps):
        update = steps[place - 1]
        if store.name in _STORES and update.name == "BINARY_OP" and (count := _COUNTS.get(update.arg.name)):
            loads = (x for x in reversed(steps[:place]) if x.location == store.location)
            if (load := next(loads, None)) is not None:
                counts |= dict.fromkeys(map(id, (load, update, store)), count)
    return counts


def _catches(instructions: list[Any]) -> bool:
    """Whether there is an `except` clause, with a class or without."""
    names = " ".join(x.name for x in instructions)
    return "CHECK_EXC_MATCH" in names or "CHECK_EG_MATCH" in names or "PUSH_EXC_INFO POP_TOP" in names


def _through(report: Callable[..., Any], taken: int, given: int) -> Iterator[tuple[Any, ...]]:
    """Instructions that replace the top of the stack by what `report` makes of it."""
    yield from [("BUILD_TUPLE", taken), ("LOAD_CONST", report), ("SWAP", 2)]
    if sys.version_info < (3, 12):
        yield "PRECALL", 0
    yield from [("CALL", 0), ("UNPACK_SEQUENCE", given)]


def _reported(event: str, detail: Detail, count: int) -> Iterator[tuple[Any, ...]]:
    return _through(functools.partial(_report, event, detail), count, count)


def _call(name: str, argument: Any, keywords: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    """Any call, as one with starred arguments."""
    names, slots = ("last", argument + 3) if name == "CALL_KW" else (keywords, argument + 2)
    if name == "CALL_FUNCTION_EX":
        names, slots = "starred", 4 if sys.version_info >= (3, 14) else 3 + argument
    yield from _through(functools.partial(_report_call, names), slots, 3)
    yield from [("PUSH_NULL",), ("SWAP", 4 if sys.version_info < (3, 13) else 3)]
    yield ("CALL_FUNCTION_EX",) if sys.version_info >= (3, 14) else ("CALL_FUNCTION_EX", 1)


def _cell_access(name: str, variable: Any, detail: Detail) -> Iterator[tuple[Any, ...]]:
    if name == "DELETE_DEREF":
        yield from _reported("unknown", detail._replace(name=f"del {detail.name}"), 0)
    else:
        yield "LOAD_CLOSURE" if sys.version_info < (3, 13) else "LOAD_FAST", variable
        yield from _reported("load_cell", detail, 1) if name == "LOAD_DEREF" else _reported("store_cell", detail, 2)
        yield ("POP_TOP",)
    yield name, variable


def _in_place_of(instruction: Any, count: Any, keywords: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    name, argument = instruction.name, instruction.arg
    itself = (name, argument) if instruction.require_arg() else (name,)
    # Where flags come with a name, the first asks for the empty slot of a call.
    flags, label = (argument[:-1], argument[-1]) if type(argument) is tuple and argument else ((), argument)
    detail = Detail(label if type(label) is str else getattr(label, "name", name), count)
    if name in _SILENT or ("INTRINSIC" in name and detail.name in _SILENT):
        yield itself
    elif name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
        yield from _call(name, argument, keywords)
    elif name == "PUSH_NULL":
        yield "LOAD_CONST", _Null
    elif name == "LOAD_SPECIAL":
        yield from _through(functools.partial(_special_method, f"__{detail.name.lower()}__"), 1, 2)
    elif name.endswith("_DEREF") and name.count("_") == 1:
        yield from _cell_access(name, argument, detail) if type(argument).__name__ == "FreeVar" else [itself]
    else:
        event, operands = _REPORTED.get(name, ("unknown", 0))
        if name == "BINARY_OP" and detail.name == "SUBSCR":
            event = "load_item"
        elif "INTRINSIC" in name and detail.name == "INTRINSIC_UNARY_POSITIVE":
            event, operands = "operate", 1
        elif name in ("BUILD_SET", "BUILD_MAP", "RAISE_VARARGS"):
            operands = argument * (1 + (name == "BUILD_MAP"))
        elif name == "FORMAT_VALUE":
            operands += bool(argument & 4)
        yield from _reported(event, detail._replace(name=name) if event == "unknown" else detail, operands)
        if name == "LOAD_METHOD":
            yield from [("LOAD_ATTR", argument), ("LOAD_CONST", _Null)]
        elif name.startswith("LOAD_") and flags and flags[0]:
            both = [(name, (False, *argument[1:])), ("LOAD_CONST", _Null)]
            yield from both[::-1] if name == "LOAD_GLOBAL" and sys.version_info < (3, 13) else both
        else:
            yield itself


@functools.lru_cache(maxsize=4096)
def _rewritten(code: CodeType, _identity: int) -> CodeType:
    """Code objects of two files can be equal."""
    from bytecode import Bytecode, Instr

    listing = Bytecode.from_code(code)
    instructions = [x for x in listing if isinstance(x, Instr)]
    counts, keywords = _counts_in(instructions), ()
    # From Python 3.15 a loop has an empty slot too.
    of_loops = {id(x) for x, y in itertools.pairwise(instructions) if (x.name, y.name) == ("PUSH_NULL", "FOR_ITER")}
    written: list[Any] = []
    for entry in listing:
        if not isinstance(entry, Instr) or id(entry) in of_loops:
            written.append(entry)
        elif entry.name == "KW_NAMES":
            keywords = entry.arg  # type: ignore[assignment]
        elif entry.name != "PRECALL":
            parts = _in_place_of(entry, counts.get(id(entry)), keywords)
            written += [Instr(*part, location=entry.location) for part in parts]
            keywords = ()
    listing[:] = written
    new = listing.to_code()
    return new.replace(
        co_consts=(*new.co_consts, _Original(code, _catches(instructions) or "suppress" in code.co_names)),
        co_flags=code.co_flags,
    )


def is_rewritten(code: CodeType) -> bool:
    return bool(code.co_consts) and type(code.co_consts[-1]) is _Original


def original(code: CodeType) -> CodeType:
    return code.co_consts[-1].code if is_rewritten(code) else code


def may_be_caught() -> bool:
    """Whether rewritten code that is running has an `except` clause."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(is_rewritten(code) and code.co_consts[-1].catches for code in codes)


_swapping = new_lock()
# How many traces, in all threads, want each function rewritten.
_users: "weakref.WeakKeyDictionary[FunctionType, int]" = weakref.WeakKeyDictionary()


@final
class Swaps:
    """Functions that run their rewritten code until `restore`, whatever calls them."""

    def __init__(self) -> None:
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()

    def add(self, function: FunctionType) -> bool:
        """Returns whether it is new here."""
        if function in self._functions:
            return False
        with _swapping:
            code = original(function.__code__)
            new = _rewritten(code, id(code))
            _users[function] = _users.get(function, 0) + 1
            self._functions.add(function)
            function.__code__ = new
        return True

    def restore(self) -> None:
        with _swapping:
            while self._functions:
                function = self._functions.pop()
                _users[function] -= 1
                if not _users[function]:
                    function.__code__ = original(function.__code__)
