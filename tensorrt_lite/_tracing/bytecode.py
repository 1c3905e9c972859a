"""What a function's code can read: names, each followed by attributes and constant keys.

An instruction that is not understood ends a chain, whose object then counts as used whole. So a new version
of Python can add guards, and never lose one.
"""

import dis
import functools
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Root(Enum):
    GLOBAL = auto()
    CLOSURE = auto()
    LOCAL = auto()
    MODULE = auto()
    # The result of an expression, or a local variable of a nested function.
    UNKNOWN = auto()


class Use(Enum):
    """What becomes of the object at the end of a chain."""

    WHOLE = auto()
    # It is stored into, or is the target of `+=`. A number or a container is then not read for its value.
    WRITTEN = auto()


class Step(NamedTuple):
    is_attribute: bool
    key: Any


class Chain(NamedTuple):
    root: Root
    name: str
    steps: tuple[Step, ...]
    use: Use


_SKIPPED = frozenset({"EXTENDED_ARG", "NOP", "PUSH_NULL", "NOT_TAKEN"})
_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_CONSTANT = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"
_BY_NAME = frozenset({"getattr", "hasattr", "attrgetter", "methodcaller"})


class _Instruction(NamedTuple):
    kind: str
    argument: Any
    is_jump_target: bool
    position: Any


def _instructions(code: CodeType) -> list[_Instruction]:
    found, is_jump_target = [], False
    for raw in dis.get_instructions(code):
        is_jump_target |= raw.is_jump_target
        if raw.opname in _SKIPPED:
            continue
        kind = "BINARY_SUBSCR" if (raw.opname, raw.argrepr) == ("BINARY_OP", "[]") else raw.opname
        kind = "attribute" if kind in _ATTRIBUTE else "constant" if kind in _CONSTANT else kind
        pairs = [(kind, raw.argval)]
        if "FAST" in kind:
            # One instruction may load or store two variables.
            verbs = [f"{word}_FAST" for word in kind.split("_") if word in ("LOAD", "STORE")]
            pairs = list(zip(verbs, raw.argval if isinstance(raw.argval, tuple) else [raw.argval], strict=False))
        for kind, argument in pairs:
            found.append(_Instruction(kind, argument, is_jump_target, raw.positions))
            is_jump_target = False
    return found


def _read_steps(code: list[_Instruction], at: int) -> tuple[list[Step], Use, int]:
    """Follow the instructions from `at` that go on from the object on top of the stack."""
    steps: list[Step] = []

    def ahead(*kinds: str) -> bool:
        window = code[at : at + len(kinds)]
        return [x.kind for x in window] == list(kinds) and not any(x.is_jump_target for x in window)

    while True:
        if ahead("attribute"):
            steps.append(Step(True, code[at].argument))
            at += 1
        elif ahead("constant", "BINARY_SUBSCR") and type(code[at].argument) is not slice:
            steps.append(Step(False, code[at].argument))
            at += 2
        elif steps[-1:] == [Step(True, "get")] and (ahead("constant", _CALL) or ahead("constant", "constant", _CALL)):
            return [*steps[:-1], Step(False, code[at].argument)], Use.WHOLE, at
        elif ahead("COPY", "attribute"):
            return [*steps, Step(True, code[at + 1].argument)], Use.WRITTEN, at + 2
        elif ahead("constant", "COPY", "COPY", "BINARY_SUBSCR"):
            return [*steps, Step(False, code[at].argument)], Use.WRITTEN, at + 4
        else:
            is_stored_into = ahead("STORE_ATTR") or ahead("constant", "STORE_SUBSCR")
            return steps, Use.WRITTEN if is_stored_into else Use.WHOLE, at


def _chains(code: CodeType, outer: dict[str, Root]) -> Iterator[Chain]:
    instructions = _instructions(code)
    stores = [x for x in instructions if x.kind.startswith("STORE_")]
    # In `n += 1`, the load and the store of `n` have one position in the source.
    augmented = {x.position for x in stores if x.position is not None and x.position.col_offset is not None}
    assigned = {x.argument for x in stores if x.kind != "STORE_ATTR"}
    at = 0
    while at < len(instructions):
        kind, name, _, position = instructions[at]
        if kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            root = Root.GLOBAL
        elif kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF"):
            root = outer.get(name, Root.UNKNOWN)
        elif kind == "IMPORT_NAME":
            root = Root.MODULE
        elif kind == "attribute":
            root = Root.UNKNOWN
        else:
            if kind == "constant" and isinstance(name, str) and not _BY_NAME.isdisjoint(code.co_names):
                yield Chain(Root.UNKNOWN, "", (Step(True, name),), Use.WHOLE)
            at += 1
            continue
        steps, use, at = _read_steps(instructions, at + 1)
        steps = [Step(True, name), *steps] if kind == "attribute" else steps
        chain = Chain(root, name, tuple(steps), Use.WRITTEN if not steps and position in augmented else use)
        yield chain
        if name in assigned and root is not Root.UNKNOWN:
            # The name may by now stand for another object than it did at the start.
            yield chain._replace(root=Root.UNKNOWN)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant, {name: outer[name] for name in constant.co_freevars if name in outer})


@functools.lru_cache(maxsize=1024)
def chains(code: CodeType) -> tuple[Chain, ...]:
    """The chains of `code` and of the functions that are defined in it."""
    roots = dict.fromkeys((*code.co_varnames, *code.co_cellvars), Root.LOCAL)
    return tuple(dict.fromkeys(_chains(code, roots | dict.fromkeys(code.co_freevars, Root.CLOSURE))))
