"""Checking, at each call, that the Python state which a trace saw still holds."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._tracing.floats import is_same_number
from tensorrt_lite._tracing.reach import ATOMS, MISSING, Link, read_attribute, read_contents, read_item, read_keys


def signature(tensor: Tensor) -> tuple[Any, ...]:
    value = tensor._value
    return value.data.shape, value.data.dtype, value.device


def show(thing: Any) -> str:
    if isinstance(thing, Tensor):
        return describe(thing) + (f" on {thing.device}" if thing.device else "")
    return reprlib.repr(thing)


@final
class Guards:
    """A tensor that is reached is an input, and only its signature is guarded. All else must be unchanged."""

    def __init__(self, links: Iterable[Link], roots: Sequence[Any]) -> None:
        links = list(links)
        self._roots = {id(root): root for root in roots}
        # A tensor is left out, so that an old one is not kept alive.
        self._links = [x._replace(found=_TensorLike(x.found)) if type(x.found) is Tensor else x for x in links]
        self._tensors = [link for link in self._links if type(link.found) is _TensorLike]
        others = [link for link in links if type(link.found) is not Tensor]
        quick: dict[Any, Any] = {read_item: operator.getitem, read_attribute: getattr}
        by_identity = [
            x for x in others if x.read in quick and x.found is not MISSING and x.read(x.holder, x.key) is x.found
        ]
        self._by_identity = [(quick[x.read], x.holder, x.key, x.found) for x in by_identity]
        checked = set(map(id, by_identity))
        self._by_value = [link for link in others if id(link) not in checked]

    def check(self) -> list[Tensor] | str:
        """The tensors that are reached now, or what has changed."""
        try:
            for read, holder, key, found in self._by_identity:
                if read(holder, key) is not found:
                    return self._check_each()
        except Exception:
            return self._check_each()
        for link in self._by_value:
            if not _is_same(link.found, link.read(link.holder, link.key)):
                return self._check_each()
        tensors = []
        for link in self._tensors:
            tensor = link.read(link.holder, link.key)
            if type(tensor) is not Tensor or signature(tensor) != link.found.signature:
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
                holds = type(new) is Tensor and signature(new) == old.signature
                tensors.append(new)
            elif link.read not in (read_keys, read_contents) and _is_replaceable(old):
                holds = type(new) is type(old) and successors.setdefault(id(old), new) is new
            else:
                holds = _is_same(old, new)
            if not holds:
                change = "changed" if link.read is read_contents else f"was {show(old)} and is now {show(new)}"
                return f"{link.path} {change}"
        return tensors


@final
class _TensorLike:
    def __init__(self, tensor: Tensor) -> None:
        self.signature = signature(tensor)
        self._text = show(tensor)

    def __repr__(self) -> str:
        return self._text


def _is_replaceable(thing: Any) -> bool:
    return type(thing) in (list, dict, np.ndarray) or isinstance(thing, tuple) or is_cupy_array(thing)


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return isinstance(old, ATOMS) and is_same_number(old, new)
