"""Checking, at each call, that the Python state which a trace saw still holds."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, final

from tensorrt_lite._core.context import current_context
from tensorrt_lite._core.library import Lookup
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._tracing.guards import outside
from tensorrt_lite._tracing.guards.authors import is_ours
from tensorrt_lite._tracing.guards.outside import MISSING, Link, is_array, is_atom, is_same, show
from tensorrt_lite._tracing.guards.purity import IMMUTABLE
from tensorrt_lite._tracing.guards.rewriting import original

# Another of the same class may take the place of one of these, if what is read from it stays the same.
_REPLACEABLE = (list, dict, set, deque, tuple, frozenset, SimpleNamespace, MappingProxyType, MethodType, CellType)


def is_replaceable(thing: Any) -> bool:
    kind = type(thing)
    has_slots = kind.__flags__ & 512 and not kind.__weakrefoffset__ and not issubclass(kind, int | float | str | bytes)
    return bool(issubclass(kind, _REPLACEABLE) or (has_slots and not is_ours(kind)) or is_array(thing))


def _leads_to_no_model(thing: Any) -> bool:
    if isinstance(thing, type):
        return is_ours(thing) or not thing.__flags__ & 512
    if type(thing) is FunctionType:
        is_public = "_is_exposed" in vars(thing) and is_ours(vars(thing).get("__wrapped__", thing))
        return is_public or not (thing.__closure__ or thing.__defaults__ or thing.__kwdefaults__ or thing.__dict__)
    if type(thing) is BuiltinFunctionType:
        return isinstance(thing.__self__, ModuleType | None)
    return type(thing) is ModuleType or not type(thing).__weakrefoffset__


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """What a trace holds of a tensor."""
    value = tensor._value
    return value.data.shape, value.data.dtype, value.device, tensor._strides


class Mismatch(NamedTuple):
    path: str
    how: str = "has changed"

    def __str__(self) -> str:
        return f"{self.path} {self.how}"


def _expression(link: Link, holder: str, key: str, read: str) -> str:
    assert link.holder is not None
    kind = type(link.holder.found)
    if link.read is outside.read_item and kind in (dict, MappingProxyType):
        return f"{holder}.get({key}, MISSING)" if link.found is MISSING else f"{holder}[{key}]"
    if link.read is outside.read_item and kind in (list, tuple) and link.found is not MISSING:
        return f"{holder}[{key}]"
    if link.read is outside.read_attribute and link.found is not MISSING:
        return f"{holder}.{link.key}" if link.key in _PYTHONS_OWN else f"getattr({holder}, {key})"
    if link.read is outside.read_class_field:
        return f"{holder}.__dict__.get({key}, MISSING)"
    if link.read is outside.read_type:
        return f"type({holder})"
    if link.read in (outside.read_length, outside.read_keys) and kind in (list, tuple, dict, MappingProxyType):
        return f"{'len' if link.read is outside.read_length else 'tuple'}({holder})"
    if link.read is outside.read_code:
        return f"{holder}.__code__"
    return f"{read}({holder}, {key})"


_PYTHONS_OWN = ("__dict__", "__mro__", "__closure__", "__defaults__", "__kwdefaults__", "__func__", "cell_contents")


@final
class Guards:
    """The links as one straight function, which takes each again from the call's own `roots`.

    A tensor is an input, and only its signature is guarded. No model is kept alive: `on_death` is called when an object
    goes that a guard compares with. The function's source has no text of the user's.
    """

    def __init__(
        self,
        links: Sequence[Link],
        roots: Sequence[Link],
        tensors: Sequence[Link],
        objects: Sequence[Link],
        on_death: Callable[[Any], object],
    ) -> None:
        self._on_death = on_death
        self._names: dict[str, Any] = {"MISSING": MISSING, "original": original}
        self._names |= {"is_same": is_same, "is_tensor": is_tensor, "signature": signature}
        needed = _with_holders([*(link for link in links if link.is_guarded), *tensors, *objects])
        self._slots = {link: f"x{n}" for n, link in enumerate(links) if link in needed or link in roots}
        # For each line after the first: what it is about, and what that was.
        self._subjects: list[tuple[str, str | None]] = []
        self._lines = [f"def check({', '.join(self._slots[link] for link in roots)}):"]
        for link in self._slots:
            if link.holder is not None or link in roots:
                self._write(link)
            else:
                self._names[self._slots[link]] = link.found
        lists = [", ".join([*(self._slots[link] for link in group), ""]) for group in (tensors, objects)]
        exec("\n ".join([*self._lines, "return [{}], ({})".format(*lists)]), self._names)
        self._check = self._names.pop("check")
        del self._slots, self._lines

    def _constant(self, thing: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = thing
        return name

    def _write(self, link: Link) -> None:
        x = self._slots[link]
        if link.holder is not None:
            key, read = self._constant(link.key), self._constant(link.read)
            self._lines.append(f"{x} = {_expression(link, self._slots[link.holder], key, read)}")
        if link.is_guarded:
            self._lines.append(f"if {self._mismatch(link, x)}: return {x}, None, {len(self._subjects)}")
        is_shown = link.read is not outside.read_contents and link.test is None
        subject = link.path, show(link.found) if is_shown else None
        self._subjects += [subject] * (len(self._lines) - 1 - len(self._subjects))

    def _mismatch(self, link: Link, x: str) -> str:
        found, constant = link.found, self._constant
        if link.test is not None:
            # What passes a test passes it by its class, unless it has parts.
            by_class = f"type({x}) is not {constant(type(found))} and " * (type(found) in IMMUTABLE or is_tensor(found))
            return f"{by_class}not {constant(link.test)}({x})"
        if link.read is outside.read_keys and all(type(key) is str for key in found):
            return f"{x} != {constant(found)}"
        if link.read is outside.read_code:
            return f"{x} is not {constant(found)} and original({x}) is not {constant(found)}"
        if is_atom(found):
            return f"{x} is not {constant(found)} and not is_same({constant(found)}, {x})"
        if link.first is not None and type(found) not in (tuple, MethodType, MappingProxyType):
            return f"{x} is not {self._slots[link.first]}"
        if link.first is not None:
            return f"not is_same({self._slots[link.first]}, {x})"
        if is_tensor(found):
            return f"not is_tensor({x}) or signature({x}) != {constant(signature(found))}"
        if is_replaceable(found):
            return f"type({x}) is not {constant(type(found))}"
        if _leads_to_no_model(found):
            return f"{x} is not {constant(found)}"
        return f"{x} is not {constant(weakref.ref(found, self._on_death))}() or {x} is None"

    def check(self, *roots: Any) -> tuple[list[Tensor], tuple[Any, ...]] | Mismatch:
        """What is reached now, or what has changed."""
        try:
            outcome = self._check(*roots)
        except Exception as error:
            # Something is gone. The function's frame is the second, and its first line is no link's.
            path, _ = self._subjects[error.__traceback__.tb_next.tb_lineno - 2]  # type: ignore[union-attr]
            return Mismatch(path)
        if len(outcome) == 2:
            return outcome  # type: ignore[no-any-return]
        path, old = self._subjects[outcome[2]]
        new = show(outcome[0])
        return Mismatch(path) if old in (None, new) else Mismatch(path, f"was {old} and is now {new}")


def _with_holders(links: Iterable[Link]) -> set[Link]:
    needed: set[Link] = set()
    waiting = list(links)
    for link in waiting:
        if link not in needed:
            needed.add(link)
            waiting += filter(None, (link.holder, link.first))
    return needed


def library_guard(lookups: Sequence[Lookup]) -> Callable[..., str | None]:
    """Holds while the libraries that a trace read, and the tensors of the programs that it got, are as they were."""
    versions = {(library, version) for library, version, _ in lookups}
    values = [(x, x._value) for *_, program in lookups if program is not None for x in program._held]
    current = [lookup.library for lookup in lookups if lookup.library is current_context().functions]

    def objection(*_: object) -> str | None:
        if current and current[0] is not current_context().functions:
            return "it reads the function library of another context"
        if any(library._version != version for library, version in versions):
            return "a function library that it reads has changed"
        if any(tensor._value is not value for tensor, value in values):
            return "a tensor that a function of the library holds has changed"
        return None

    return objection
