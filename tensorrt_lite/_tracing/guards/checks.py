"""Checking, at each call, that the Python state which a trace saw still holds."""

import functools
import inspect
import operator
import reprlib
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CellType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.context import current_context
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.library import Lookup
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._tracing.floats import is_same_number

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "missing"})()
# Compared by value, and with no parts that can change.
ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype)
# Not any mapping or sequence: one may load or compute its items.
TABLES = (dict, UserDict, ChainMap, MappingProxyType)
SEQUENCES = (list, tuple, deque, UserList)
SETS = (set, frozenset)
CONTAINERS = (*TABLES, *SEQUENCES, *SETS)
# `read(holder, key)` is compared with the last.
_Check: TypeAlias = tuple[Callable[[Any, Any], Any], Any, Any, Any]


class Link(NamedTuple):
    """One step from an object to a part of it, which a guard takes again: `read(holder, key)` gave `found`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    found: Any
    path: str


def is_array(thing: Any) -> bool:
    return isinstance(thing, np.ndarray) or is_cupy_array(thing)


def is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if type(old) is MethodType and type(new) is MethodType:
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    return isinstance(old, ATOMS) and is_same_number(old, new)


def read_item(holder: Any, key: Any) -> Any:
    try:
        # Indexing would add the key to a defaultdict.
        return MISSING if isinstance(holder, dict) and key not in holder else holder[key]
    except (LookupError, TypeError):
        return MISSING


def read_attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except Exception:
        # A `__getattr__` may raise anything, for a name that the function never gets to read.
        return MISSING


def read_keys(holder: Any, _: None) -> Any:
    return tuple(holder) if isinstance(holder, (Mapping, *SETS)) else len(holder)


def read_contents(array: Any, _: None) -> Any:
    return array.shape, array.dtype, (array if isinstance(array, np.ndarray) else array.get()).tobytes()


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """What a trace holds of a tensor."""
    value = tensor._value
    return value.data.shape, value.data.dtype, value.device, tensor._strides


def show(thing: Any) -> str:
    if isinstance(thing, Tensor):
        order = f" with strides {thing._strides}" if thing._strides else ""
        return describe(thing) + order + (f" on {thing.device}" if thing.device else "")
    return reprlib.repr(thing)


def setter_of(link: Link) -> functools.partial[None] | None:
    """What gives a link a new end, if that can be set without running the user's code."""
    holder, key = link.holder, link.key
    if link.read is read_item:
        return functools.partial(operator.setitem, holder, key) if type(holder) in (dict, list) else None
    if link.read is not read_attribute:
        return None
    if type(holder) is type:
        return functools.partial(setattr, holder, key) if key in vars(holder) else None
    if type(holder) is CellType or isinstance(inspect.getattr_static(holder, key, None), MemberDescriptorType):
        return functools.partial(object.__setattr__, holder, key)
    own = read_attribute(holder, "__dict__")
    return functools.partial(operator.setitem, own, key) if type(own) is dict and key in own else None


@final
class Guards:
    """A tensor that is reached is an input, and only its signature is guarded. All else must be unchanged."""

    def __init__(self, links: Iterable[Link], roots: Sequence[Any]) -> None:
        self._roots = {id(root): root for root in roots}
        # A tensor is left out, so that an old one is not kept alive.
        self._links = [x._replace(found=_TensorLike(x.found)) if is_tensor(x.found) else x for x in links]
        self._holder_ids = {id(link.holder) for link in self._links}
        # The same links once more, in the forms that are quickest to check while nothing has changed.
        self._by_identity: list[_Check] = []
        self._by_equality: list[_Check] = []
        self._by_value: list[_Check] = []
        self._tensors: list[_Check] = []
        for read, holder, key, found, _ in self._links:
            kind = type(holder)
            if type(found) is _TensorLike:
                self._tensors.append((_quick(read, holder), holder, key, found.signature))
            elif kind is tuple and read in (read_keys, read_item):
                continue  # A tuple cannot change.
            elif found is MISSING and read is read_item and kind is dict:
                self._by_identity.append((operator.contains, holder, key, False))
            elif read is read_keys and (kind is list or (kind is dict and all(type(name) is str for name in found))):
                self._by_equality.append((operator.call, len if kind is list else tuple, holder, found))
            elif found is not MISSING and read in (read_item, read_attribute) and read(holder, key) is found:
                self._by_identity.append((_quick(read, holder), holder, key, found))
            else:
                self._by_value.append((read, holder, key, found))

    def keep(self, holder: Any) -> None:
        """Let no equal container take the place of `holder`."""
        self._roots[id(holder)] = holder

    def reads(self, holder_id: int) -> bool:
        return holder_id in self._holder_ids

    def check(self) -> list[Tensor] | str:
        """The tensors that are reached now, or what has changed."""
        try:
            for read, holder, key, found in self._by_identity:
                if read(holder, key) is not found:
                    return self._check_each()
            for read, holder, key, found in self._by_equality:
                if read(holder, key) != found:
                    return self._check_each()
            for read, holder, key, found in self._by_value:
                if not is_same(found, read(holder, key)):
                    return self._check_each()
            tensors = []
            for read, holder, key, found in self._tensors:
                tensor = read(holder, key)
                if not is_tensor(tensor) or signature(tensor) != found:
                    return self._check_each()
                tensors.append(tensor)
        except Exception:
            return self._check_each()
        return tensors

    def _check_each(self) -> list[Tensor] | str:
        # A container or an array may be replaced by another, if what is read from it stays the same.
        successors = dict(self._roots)
        tensors = []
        for link in self._links:
            old, new = link.found, link.read(successors.get(id(link.holder), link.holder), link.key)
            if type(old) is _TensorLike:
                holds = is_tensor(new) and signature(new) == old.signature
                tensors.append(new)
            elif is_replaceable(link):
                holds = type(new) is type(old) and successors.setdefault(id(old), new) is new
            else:
                holds = is_same(old, new)
            if not holds:
                change = "changed" if link.read is read_contents else f"was {show(old)} and is now {show(new)}"
                return f"{link.path} {change}"
        return tensors


def _quick(read: Callable[[Any, Any], Any], holder: Any) -> Callable[[Any, Any], Any]:
    """A reader that may raise where `read` gives MISSING."""
    if read is read_item and type(holder) in (dict, list, tuple, MappingProxyType):
        return operator.getitem
    return getattr if read is read_attribute else read


@final
class _TensorLike:
    def __init__(self, tensor: Tensor) -> None:
        self.signature = signature(tensor)
        self._text = show(tensor)

    def __repr__(self) -> str:
        return self._text


def is_replaceable(link: Link) -> bool:
    found = link.found
    is_data = type(found) in (list, dict, np.ndarray) or isinstance(found, tuple) or is_cupy_array(found)
    return is_data and link.read not in (read_keys, read_contents)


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
