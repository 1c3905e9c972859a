"""The names that a function's code may read, each followed by attributes and constant keys."""

import dis
import functools
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

from tensorrt_lite._tracing.guards.rewriting import original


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


class Accessor(NamedTuple):
    is_attribute: bool
    key: Any


class Chain(NamedTuple):
    root: Root
    name: str
    steps: tuple[Accessor, ...]
    use: Use


# `d.get(key)` is this step and then the key.
GET = Accessor(True, "get")

_SKIPPED = frozenset({"EXTENDED_ARG", "NOP", "PUSH_NULL", "NOT_TAKEN"})
_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_CONSTANT = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"
_BY_NAME = frozenset({"getattr", "hasattr", "attrgetter", "methodcaller"})
_LOOKS_INTO = frozenset({"getattr", "hasattr", "vars"})
_STORES = frozenset({"STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_NAME"})
_LOCAL_LOADS = frozenset({"LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_ROOTS = {"LOAD_GLOBAL": Root.GLOBAL, "LOAD_NAME": Root.GLOBAL, "IMPORT_NAME": Root.MODULE, "attribute": Root.UNKNOWN}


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


def _is_ahead(code: list[_Instruction], at: int, *kinds: str) -> bool:
    window = code[at : at + len(kinds)]
    return [x.kind for x in window] == list(kinds) and not any(x.is_jump_target for x in window)


def _is_call_with_constants(code: list[_Instruction], at: int, *, first: int) -> bool:
    """Whether a call's arguments from number `first` on start at `at`, and are a constant key and maybe a default."""
    for rest in ((), ("constant",), ("LOAD_GLOBAL",), ("LOAD_FAST",), ("LOAD_DEREF",)):
        if _is_ahead(code, at, "constant", *rest, _CALL):
            return bool(code[at + 1 + len(rest)].argument == first + 1 + len(rest))
    return False


def _read_steps(code: list[_Instruction], at: int, steps: list[Accessor]) -> tuple[list[Accessor], Use, int]:
    """Follow the instructions from `at` that go on from the object on top of the stack, adding to `steps`."""

    def ahead(*kinds: str) -> bool:
        return _is_ahead(code, at, *kinds)

    while True:
        if ahead("attribute"):
            steps.append(Accessor(True, code[at].argument))
            at += 1
        elif ahead("constant", "BINARY_SUBSCR") and type(code[at].argument) is not slice:
            steps.append(Accessor(False, code[at].argument))
            at += 2
        elif steps[-1:] == [GET] and _is_call_with_constants(code, at, first=0):
            return [*steps, Accessor(False, code[at].argument)], Use.WHOLE, at
        elif ahead("COPY", "attribute"):
            return [*steps, Accessor(True, code[at + 1].argument)], Use.WRITTEN, at + 2
        elif ahead("constant", "COPY", "COPY", "BINARY_SUBSCR"):
            return [*steps, Accessor(False, code[at].argument)], Use.WRITTEN, at + 4
        else:
            keys = ("constant", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
            is_stored_into = ahead("STORE_ATTR") or any(ahead(key, "STORE_SUBSCR") for key in keys)
            return steps, Use.WRITTEN if is_stored_into else Use.WHOLE, at


def _looked_up(code: list[_Instruction], at: int) -> tuple[Accessor, Use]:
    """What `getattr`, `hasattr` or `vars` reads from its first argument, which ends before `at`."""
    if _is_call_with_constants(code, at, first=1) and isinstance(code[at].argument, str):
        return Accessor(True, code[at].argument), Use.WHOLE
    return Accessor(True, "__dict__"), Use.WHOLE


def _unnamed_reads(code: CodeType, instructions: list[_Instruction]) -> Iterator[str]:
    """The attributes that may be read from any object, though no instruction loads them."""
    if not _BY_NAME.isdisjoint(code.co_names):
        for constant in [x.argument for x in instructions if x.kind == "constant" and isinstance(x.argument, str)]:
            yield from filter(str.isidentifier, constant.split("."))


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _assigned(code: CodeType) -> set[str]:
    """The variables that `code` sets, itself or through the functions that are defined in it."""
    names = {x.argument for x in _instructions(code) if x.kind in _STORES}
    return names.union(*[_assigned(inner) - {*inner.co_varnames, *inner.co_cellvars} for inner in _nested(code)])


def _chains(code: CodeType, roots: dict[str, Root], assigned: set[str]) -> Iterator[Chain]:
    instructions = _instructions(code)
    # In `n += 1`, the load and the store of `n` have one position in the source. A fast local is left out,
    # since one instruction, with one position, may store it and load it again.
    stores = [x for x in instructions if x.kind in ("STORE_GLOBAL", "STORE_DEREF")]
    augmented = {(x.argument, x.position) for x in stores if getattr(x.position, "col_offset", None) is not None}
    at, is_looked_into = 0, False
    while at < len(instructions):
        kind, name, _, position = instructions[at]
        root = roots.get(name, Root.UNKNOWN) if kind in _LOCAL_LOADS else _ROOTS.get(kind)
        if root is None:
            at, is_looked_into = at + 1, False
            continue
        steps, use, at = _read_steps(instructions, at + 1, [Accessor(True, name)] if kind == "attribute" else [])
        if not steps and (name, position) in augmented:
            use = Use.WRITTEN
        endings = [(tuple(steps), use)]
        if is_looked_into:
            step, use = _looked_up(instructions, at)
            endings.append(((*steps, step), use))
        is_looked_into = root is Root.GLOBAL and not steps and name in _LOOKS_INTO
        # An assigned name may by now stand for another object than it did at the start.
        for start in (root, Root.UNKNOWN) if name in assigned else (root,):
            yield from (Chain(start, name, *ending) for ending in endings)
    for name in _unnamed_reads(code, instructions):
        yield Chain(Root.UNKNOWN, "", (Accessor(True, name),), Use.WHOLE)
    for inner in _nested(code):
        shared = {name: roots[name] for name in inner.co_freevars if name in roots}
        yield from _chains(inner, shared, assigned)


@functools.lru_cache(maxsize=1024)
def chains(code: CodeType) -> tuple[Chain, ...]:
    """The chains of `code` and of the functions that are defined in it."""
    code = original(code)
    roots = dict.fromkeys((*code.co_varnames, *code.co_cellvars), Root.LOCAL)
    roots |= dict.fromkeys(code.co_freevars, Root.CLOSURE)
    return tuple(dict.fromkeys(_chains(code, roots, _assigned(code))))
