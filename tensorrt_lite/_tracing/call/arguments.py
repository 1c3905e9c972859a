"""A call's arguments, sorted into inputs and the key that picks a trace."""

import dataclasses
import enum
import struct
from collections.abc import Sequence
from types import MethodType
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import as_tensor, is_cupy_array
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._tracing.floats import plain
from tensorrt_lite._tracing.guards.checks import show
from tensorrt_lite._tracing.guards.links import MISSING

_BY_VALUE = (int, str, bytes, range, frozenset, enum.Enum, np.integer, np.bool_, np.dtype)


@final
class Receiver:
    """The `self` of a traced method, which is never taken apart, even if it is a dataclass."""

    __slots__ = ("instance",)

    def __init__(self, instance: Any) -> None:
        self.instance = instance


tree.register_leaf(Receiver)


class Call:
    """What a call supplies. Its tensors and arrays are `tensors`, and its Python floats are `floats`."""

    leaves: list[Any]
    tensors: list[Tensor]
    tensor_places: list[int]
    floats: list[Any]
    # Its lists, dicts and dataclasses, in the order of `tree.containers`.
    containers: list[Any]
    # Once it is matched with a trace: all tensors, as `Recording.handles` has them, and the `FloatLog`'s numbers.
    handles: list[Tensor]
    numbers: list[Any]


@final
class Arguments(Call):
    """The call of a traced function. What is neither a tensor nor a float is part of the `key` that picks a trace."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope) -> None:
        self.pytree = (args, kwargs)
        self.leaves, self.structure = tree.flatten_call(args, kwargs)
        self.tensors, self.tensor_places, self.floats = [], [], []
        self.float_places: list[int] = []
        parts: list[Any] = []
        for place, leaf in enumerate(self.leaves):
            if type(leaf) is not Tensor and not is_tensor(leaf):
                leaf = plain(leaf)
                if type(leaf) is float:
                    self.floats.append(leaf)
                    self.float_places.append(place)
                    parts.append(float)
                    continue
                if not _is_array(leaf):
                    parts.append(_fixed_key(leaf))
                    continue
                leaf = as_tensor(leaf)
            value = leaf._value
            data = value.data
            self.tensors.append(leaf)
            self.tensor_places.append(place)
            parts.append((data.shape, data.dtype, value.device, leaf._strides))
        self.key = (self.structure, tuple(parts), scope.settings.key, scope.device, scope.placement)

    @property
    def containers(self) -> list[Any]:  # type: ignore[override]
        return [container for container, _ in tree.containers(self.pytree, self.structure)]

    def fixed(self) -> list[Any]:
        varying = {*self.tensor_places, *self.float_places}
        return [unwrap(leaf) for place, leaf in enumerate(self.leaves) if place not in varying]

    def known(self) -> tuple[list[Any], list[Any]]:
        """The fixed objects that are positional arguments (MISSING for the others), and those that are not.

        The class of a dataclass or named tuple is one too, since its methods and attributes are not leaves.
        """
        fixed = set(map(id, self.fixed()))
        args, kwargs = self.pytree
        positional = [unwrap(argument) if id(unwrap(argument)) in fixed else MISSING for argument in args]
        pytrees = [argument for argument, known in zip(args, positional, strict=True) if known is MISSING]
        leaves, structure = tree.flatten((pytrees, kwargs))
        kinds = [kind for kind, _, _ in tree.nodes(structure)]
        records = [kind for kind in kinds if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")]
        return positional, [*(leaf for leaf in leaves if id(leaf) in fixed), *records]

    def descriptions(self, paths: Sequence[str]) -> dict[str, tuple[Any, str]]:
        """For each leaf, by its path: what the key holds of it, and a text for people."""
        texts = [describe(x) if isinstance(x, np.ndarray) else show(unwrap(x)) for x in self.leaves]
        return dict(zip(paths, zip(self.key[1], texts, strict=True), strict=True))


def unwrap(leaf: Any) -> Any:
    return leaf.instance if type(leaf) is Receiver else leaf


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.generic):
        return dtypes.is_differentiable(leaf.dtype)
    return isinstance(leaf, np.ndarray) or is_cupy_array(leaf)


def _fixed_key(leaf: Any) -> Any:
    kind = type(leaf)
    if isinstance(leaf, _BY_VALUE):
        return kind, leaf
    if kind is complex:
        return kind, struct.pack("dd", leaf.real, leaf.imag)
    if kind is slice and all(type(part) in (int, type(None)) for part in (leaf.start, leaf.stop, leaf.step)):
        return kind, leaf.start, leaf.stop, leaf.step
    # The trace keeps these objects alive, so their ids stay theirs.
    return (kind, id(leaf.__func__), id(leaf.__self__)) if kind is MethodType else (kind, id(unwrap(leaf)))
