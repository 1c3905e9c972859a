"""A call's arguments: sorted into inputs and the key that picks a trace, or checked against what a program takes."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.arguments import parameters_of
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._core.dispatch import as_tensor, copy_value, is_cupy_array
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._ops.handles.views import as_array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.call.arrays import is_foreign_array, is_plain_array, steps_of
from tensorrt_lite._tracing.floats import TracedFloat, plain
from tensorrt_lite._tracing.guards.outside import is_array, is_atom, is_same, show
from tensorrt_lite.errors import ArgumentTypeError

_IMMUTABLE = (tuple, type(None))


@final
class Receiver:
    """The `self` of a traced method, which is never taken apart, even if it is a dataclass."""

    __slots__ = ("instance",)

    def __init__(self, instance: Any) -> None:
        self.instance = instance


tree.register_leaf(Receiver)
_NO_ARRAYS = frozenset({int, bool, str, Receiver})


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
    # The other objects that the guards have come to.
    objects: tuple[Any, ...] = ()


@final
class Arguments(Call):
    """The call of a traced function. What is neither a tensor nor a float is part of the `key` that picks a trace."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope) -> None:
        self.pytree = (args, kwargs)
        self.leaves, self.structure = tree.flatten_call(args, kwargs)
        self.tensors, self.tensor_places, self.floats = [], [], []
        self.float_places: list[int] = []
        # The fixed objects that have parts, from which guards begin.
        self.roots: list[Any] = []
        # Whether `tensors` has arrays that are yet to be copied.
        self.has_arrays = False
        parts: list[Any] = []
        for place, leaf in enumerate(self.leaves):
            if type(leaf) is Tensor or is_tensor(leaf):
                value = leaf._held or leaf._value
                data = value.data
                parts.append((data.shape, data.dtype, value.device, leaf._strides))
            elif type(leaf := plain(leaf)) is float:
                self.floats.append(leaf)
                self.float_places.append(place)
                parts.append(float)
                continue
            elif (leaf := _as_array(leaf)) is None:
                parts.append(self._fixed_key(self.leaves[place]))
                continue
            else:
                self.has_arrays = True
                home = leaf.device.id if is_cupy_array(leaf) else None
                parts.append((leaf.shape, leaf.dtype, home, steps_of(leaf), type(self.leaves[place])))
            self.tensors.append(leaf)
            self.tensor_places.append(place)
        self.key = (self.structure, tuple(parts), scope.settings.key, scope.device, scope.placement)

    def _fixed_key(self, leaf: Any) -> Any:
        kind = type(leaf)
        if kind is int or kind is bool or kind is str:
            return kind, leaf
        if kind is not Receiver and is_atom(leaf):
            return kind, repr(leaf) if kind in (complex, slice) else leaf
        self.roots.append(thing := unwrap(leaf))
        # The guards tell the others apart. These tell them apart sooner.
        return kind, id(thing) if type(thing).__weakrefoffset__ and kind is not MethodType else type(thing)

    def copy_arrays(self) -> None:
        if self.has_arrays:
            self.tensors, self.has_arrays = list(map(handle_of, self.tensors)), False

    def outline(self) -> Any:
        """The key with no lengths, no integers and no identities."""
        return self.structure, *[leaf if type(leaf) in (bool, str) else type(leaf) for leaf in self.leaves]

    @property
    def containers(self) -> list[Any]:  # type: ignore[override]
        return [container for container, _ in tree.containers(self.pytree, self.structure)]

    def descriptions(self, paths: Sequence[str]) -> dict[str, tuple[Any, str]]:
        """For each leaf, by its path: what the key holds of it, and a text for people."""
        texts = [show(unwrap(x)) for x in self.leaves]
        return dict(zip(paths, zip(self.key[1], texts, strict=True), strict=True))


def unwrap(leaf: Any) -> Any:
    return leaf.instance if type(leaf) is Receiver else leaf


def _as_array(leaf: Any) -> Any:
    """The array that a tensor is to stand for, if any."""
    if isinstance(leaf, np.generic):
        return leaf if leaf.dtype.name in dtypes.NAMES and dtypes.is_differentiable(leaf.dtype) else None
    if type(leaf) not in _NO_ARRAYS and is_foreign_array(leaf):
        try:
            leaf = np.asarray(leaf)
        except (RuntimeError, TypeError):
            # It lies on a GPU or carries a gradient, so only its own library can read it.
            return None
    return leaf if type(leaf) not in _NO_ARRAYS and is_plain_array(leaf) else None


def handle_of(leaf: Any) -> Tensor:
    return as_array(as_tensor(leaf)) if is_array(leaf) else as_tensor(leaf)


@final
@dataclasses.dataclass(frozen=True, slots=True)
class TensorInput:
    shape: Shape
    dtype: DType
    device: Device | None


@final
@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Fixed:
    """An argument that is part of the graph, so that no other will do."""

    value: Any


@final
@dataclasses.dataclass(eq=False, repr=False)
class Convention:
    """`structure` is that of `(args, kwargs)`. Each of its leaves is a `TensorInput`, `float` or a `Fixed`."""

    structure: tuple[type, Any, tuple[Any, ...]]
    leaves: list[Any]
    # Of the positional arguments.
    names: list[str]

    def __post_init__(self) -> None:
        positional, keywords = self.structure[2]
        self._labels = [*self.names, *keywords[1][0]]
        self._parts = [*positional[2], *keywords[2]]
        pairs = zip(self._parts, self._labels, strict=True)
        self.paths = [path for part, label in pairs for path in tree.leaf_paths(part, label)]
        self.tensor_places = [place for place, leaf in enumerate(self.leaves) if type(leaf) is TensorInput]
        # Of the lists, dicts and dataclasses, in the order of `tree.containers`.
        self.container_types = [kind for kind, _, _ in tree.nodes(self.structure) if not issubclass(kind, _IMMUTABLE)]
        # A method's `self`, which the caller does not pass.
        self.receiver = [x.value for x in self.leaves[:1] if type(x) is Fixed and type(x.value) is Receiver]

    def bind(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        names, keywords = self.names[len(self.receiver) :], self._labels[len(self.names) :]
        if len(args) != len(names) or kwargs.keys() != set(keywords):
            wanted = ", ".join([*names, *(f"{key}=..." for key in keywords)])
            raise ArgumentTypeError(
                f"{name}: expected the arguments ({wanted}), as when it was lowered, got {len(args)} by position"
                + (f" and {', '.join(kwargs)} by name." if kwargs else ".")
            )
        call = Call()
        call.leaves, call.containers, call.tensors, call.floats = [], [], [], []
        call.tensor_places = self.tensor_places
        given = [*self.receiver, *args, *(kwargs[key] for key in keywords)]
        for place in range(len(given) + 1):
            # The keywords' dict is one of the containers that a trace counts.
            if place == len(self.names):
                call.containers.append(kwargs)
            if place < len(given):
                _take_apart(f"{name}: {self._labels[place]}", self._parts[place], given[place], call)
        for leaf, expected, path in zip(call.leaves, self.leaves, self.paths, strict=True):
            if not _fits(leaf, expected):
                got = describe(leaf) if _is_tensor_like(leaf) else f"{type(leaf).__name__} {show(leaf)}"
                raise ArgumentTypeError(
                    f"{name}: {path} should be {_in_words(expected)}, as when it was lowered, got {got}. "
                    "Lower the function again for other arguments."
                )
            if type(expected) is TensorInput:
                call.tensors.append(_as_handle(leaf, expected.device))
            elif expected is float:
                call.floats.append(leaf)
        return call


def positional_parameters(f: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = parameters_of(f.forward if isinstance(f, tree.Model) else f).values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def convention_of(function: Callable[..., Any], arguments: Arguments, *, keeps_objects: bool) -> Convention:
    leaves: list[Any] = [Fixed(leaf if keeps_objects else None) for leaf in arguments.leaves]
    for place, tensor in zip(arguments.tensor_places, arguments.tensors, strict=True):
        leaves[place] = TensorInput(tensor.shape, tensor.dtype, tensor.device)
    for place in arguments.float_places:
        leaves[place] = float
    known = [parameter.name for parameter in positional_parameters(function)]
    names = [known[place] if place < len(known) else f"args[{place}]" for place in range(len(arguments.pytree[0]))]
    assert arguments.structure is not None
    return Convention(arguments.structure, leaves, names)


def keys_of(structure: tuple[type, Any, tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """A dict's keys or a dataclass's attributes."""
    kind, keys, _ = structure
    return keys if keys is None or dataclasses.is_dataclass(kind) else keys[0]  # type: ignore[no-any-return]


def _take_apart(where: str, structure: tree.Structure, thing: Any, call: Call) -> None:
    """Lists and tuples stand for each other, as do dicts and dataclasses, whose order does not matter."""
    if structure is None:
        call.leaves.append(thing)
        return
    (kind, _, parts), keys = structure, keys_of(structure)
    table: Any = None
    if kind is type(None):
        wanted, table = "None", {} if thing is None else None
    elif keys is None:
        wanted = f"a tuple or a list of {len(parts)}"
        table = dict(enumerate(thing)) if isinstance(thing, tuple | list) else None
    else:
        wanted = f"a dict or a dataclass with {list(keys)}"
        if isinstance(thing, dict) or dataclasses.is_dataclass(type(thing)):
            table = dict(tree.items(thing))
    order = range(len(parts)) if keys is None else keys
    if table is None or table.keys() != set(order):
        raise ArgumentTypeError(f"{where} should be {wanted}, as when it was lowered, got {reprlib.repr(thing)}.")
    if not issubclass(kind, _IMMUTABLE):
        call.containers.append(thing)
    for key, part in zip(order, parts, strict=True):
        _take_apart(f"{where}[{key!r}]", part, table[key], call)


def _is_tensor_like(thing: Any) -> bool:
    return isinstance(thing, Tensor | np.generic) or is_array(thing)


def _fits(leaf: Any, expected: Any) -> bool:
    if type(expected) is TensorInput:
        if not _is_tensor_like(leaf) or leaf.shape != expected.shape:
            return False
        # An array may have another byte order.
        return bool(leaf.dtype == expected.dtype or leaf.dtype.name == expected.dtype.name)
    if expected is float:
        return type(leaf) in (float, TracedFloat)
    old = expected.value
    return is_same(old, leaf) or (type(old) is frozenset and type(leaf) is frozenset and leaf == old)


def _in_words(expected: Any) -> str:
    if type(expected) is TensorInput:
        return f"a tensor {describe(expected)}"
    if expected is float:
        return "a Python float"
    text = show(expected.value)
    return f"that very variable ({text})" if isinstance(expected.value, Tensor) else text


def _as_handle(leaf: Any, device: Device | None) -> Tensor:
    if is_tensor(leaf) and leaf.device is not None:
        return leaf
    # A variable gives a snapshot.
    value = as_tensor(leaf)._value
    handle = wrap(copy_value(value, device) if value.device is None and device is not None else value)
    return as_array(handle) if is_array(leaf) else handle
