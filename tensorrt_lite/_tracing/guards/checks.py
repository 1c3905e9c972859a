"""Checking, at each call, that the Python state which a trace saw still holds."""

import inspect
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._tracing.guards.links import (
    MISSING,
    Link,
    is_same,
    read_attribute,
    read_contents,
    read_item,
    read_keys,
)

# What a trace holds of a tensor.
signature = operator.attrgetter("_value.data.shape", "_value.data.dtype", "_value.device", "_strides")


def show(thing: Any) -> str:
    if isinstance(thing, Tensor):
        order = f" with strides {thing._strides}" if thing._strides else ""
        return describe(thing) + order + (f" on {thing.device}" if thing.device else "")
    return reprlib.repr(thing)


class Slot(NamedTuple):
    """`store(holder, key, new)` gives a link a new end."""

    store: Callable[[Any, Any, Any], None]
    holder: Any
    key: Any


def slot_of(link: Link) -> Slot | None:
    """Where a link's end is kept, if it can be set there without running the user's code."""
    holder, key = link.holder, link.key
    if link.read is read_item:
        return Slot(operator.setitem, holder, key) if type(holder) in (dict, list) else None
    if link.read is not read_attribute:
        return None
    if type(holder) is type:
        return Slot(setattr, holder, key) if key in vars(holder) else None
    if type(holder) is CellType or isinstance(inspect.getattr_static(holder, key, None), MemberDescriptorType):
        return Slot(object.__setattr__, holder, key)
    own = read_attribute(holder, "__dict__")
    return Slot(operator.setitem, own, key) if type(own) is dict and key in own else None


@final
class Guards:
    """A tensor that is reached is an input, and only its signature is guarded. All else must be unchanged."""

    def __init__(self, links: Iterable[Link], roots: Sequence[Any]) -> None:
        self._roots = {id(root): root for root in roots}
        # A tensor is left out, so that an old one is not kept alive.
        self._links = [x._replace(found=_TensorLike(x.found)) if is_tensor(x.found) else x for x in links]
        self._holder_ids = {id(link.holder) for link in self._links}
        self._tensors: list[Link] = []
        self._by_identity: list[tuple[Callable[[Any, Any], Any], Any, Any, Any]] = []
        self._by_value: list[Link] = []
        for link in self._links:
            read, holder, key, found, _ = link
            if type(found) is _TensorLike:
                self._tensors.append(link)
            elif type(holder) is tuple and read in (read_keys, read_item):
                continue  # A tuple cannot change.
            elif found is MISSING and read is read_item and type(holder) is dict:
                self._by_identity.append((operator.contains, holder, key, False))
            elif read is read_keys and type(holder) is dict and all(type(name) is str for name in found):
                self._by_identity.append((_has_keys, holder, found, True))
            elif read is read_keys and type(holder) in (list, tuple):
                self._by_identity.append((_has_length, holder, found, True))
            elif found is not MISSING and read in _QUICK and read(holder, key) is found:
                self._by_identity.append((_QUICK[read], holder, key, found))
            else:
                self._by_value.append(link)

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
        except Exception:
            return self._check_each()
        for link in self._by_value:
            if not is_same(link.found, link.read(link.holder, link.key)):
                return self._check_each()
        tensors = []
        for link in self._tensors:
            tensor = link.read(link.holder, link.key)
            if not is_tensor(tensor) or signature(tensor) != link.found.signature:
                return self._check_each()
            tensors.append(tensor)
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


def _has_keys(table: dict[str, Any], keys: tuple[str, ...]) -> bool:
    return tuple(table) == keys


def _has_length(sequence: Sequence[Any], length: int) -> bool:
    return len(sequence) == length


# These raise where the careful readers give MISSING.
_QUICK: dict[Any, Callable[[Any, Any], Any]] = {read_item: operator.getitem, read_attribute: getattr}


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
