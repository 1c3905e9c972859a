"""The parts of a pytree, and their dotted names."""

import contextlib
import copy
import dataclasses
import reprlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.stateful import AttributeName, Stateful
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.chunks import StoredArray
from tensorrt_lite._saving.fields import within
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, FormatError, TracingError

# The keys on the way to a part of a pytree.
Path: TypeAlias = tuple[Any, ...]

_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes])


def refuse_tracing(caller: str) -> None:
    if current_scope().interpreter.is_tracing:
        raise TracingError(f"{caller} cannot be traced, as a graph does not touch files. Call it outside the function.")


@contextlib.contextmanager
def fitting(caller: str) -> Iterator[None]:
    """A limit that the caller's own pytree passes is no fault of a file's."""
    try:
        yield
    except FormatError as error:
        raise ArgumentError(f"{caller}: the pytree does not fit in a file: {error}.") from None


def name_of(path: Path) -> str:
    name = ".".join(map(str, path)) if path else "value"
    return AttributeName(name) if path and type(path[-1]) is AttributeName else name


def is_scalar(node: Any) -> bool:
    return type(node) in _SCALARS or (isinstance(node, np.generic) and node.dtype.name in dtypes.NAMES)


def is_plain(node: Any, depth: int) -> bool:
    """Whether it holds only what comes back from a file just as it was."""
    if type(node) not in (list, tuple, dict):
        return is_scalar(node)
    within("the depth of the pytree", depth + 1, fields.MAX_PYTREE_DEPTH)
    return all(is_plain(child, depth + 1) for child in (node.values() if type(node) is dict else node))


def parts_of(node: Any) -> dict[Any, Any] | None:
    """The children of a container by their keys. Those of a module or its like are cells, tensors and arrays."""
    if isinstance(node, Stateful):
        return {**node._cells(), **node._attributes()}
    if isinstance(node, dict):
        return node
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if type(node) in (tuple, list) or (dataclasses.is_dataclass(type(node)) and type(node) is not StoredArray):
        return dict(tree.items(node))
    return None


def branches_of(node: Any, path: Path) -> dict[Any, Any] | None:
    """`parts_of`, but a list of plain values is one leaf, which lets a history come back with another length."""
    if type(node) is list and is_plain(node, len(path)):
        return None
    if (parts := parts_of(node)) is not None:
        within("the depth of the pytree", len(path) + 1, fields.MAX_PYTREE_DEPTH)
    return parts


def is_key(key: Any) -> bool:
    # Python refuses to print much longer integers.
    return type(key) in (str, tree.Label, AttributeName) or (type(key) is int and key.bit_length() <= fields.MAX_TEXT)


def check_key(caller: str, key: Any, path: Path) -> None:
    if not is_key(key):
        where = f"the dict {name_of(path)!r}" if path else "a dict"
        what = "a key that is too long" if type(key) is int else f"the key {reprlib.repr(key)}"
        raise ArgumentTypeError(f"{caller}: {where} has {what}. Use integers and strings.")


def _walk(caller: str, node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if (parts := branches_of(node, path)) is None:
        yield path, node._cell if type(node) is Variable else node
        return
    for key, child in list(parts.items()):
        check_key(caller, key, path)
        yield from _walk(caller, child, (*path, key))


def holders_in(node: Any, path: Path = ()) -> Iterator[tuple[str, Stateful]]:
    """Each module and its like, with what the names of its leaves start with."""
    if isinstance(node, Stateful):
        yield "".join(f"{key}." for key in path), node
    else:
        for key, child in (branches_of(node, path) or {}).items():
            yield from holders_in(child, (*path, key))


def leaves_of(caller: str, pytree: Any) -> dict[str, Any]:
    """Each cell, tensor, array and plain value by its name."""
    leaves: dict[str, Any] = {}
    paths: dict[str, Path] = {}
    for path, leaf in _walk(caller, pytree, ()):
        name = name_of(path)
        within("the length of a leaf's name", len(name), fields.MAX_TEXT)
        within("the number of leaves", len(leaves) + 1, fields.MAX_ITEMS)
        if paths.setdefault(name, path) is not path:
            one, other = ("".join(f"[{key!r}]" for key in keys) for keys in (paths[name], path))
            raise ArgumentError(f"{caller}: {one} and {other} would both have the name {name!r}. Change a key.")
        if has_numbers(leaf):
            if leaf.dtype.name not in dtypes.NAMES or hasattr(leaf, "_mask"):
                what = "a masked array" if hasattr(leaf, "_mask") else f"an array of {leaf.dtype}"
                raise DTypeError(f"{caller}: {name!r} is {what}. Use a plain one of {', '.join(dtypes.NAMES)}.")
        elif not is_scalar(leaf) and type(leaf) is not list:
            raise ArgumentTypeError(
                f"{caller}: {name!r} is a {type(leaf).__name__}, which a file cannot hold. It holds tensors, arrays, "
                "variables, modules, optimizers, generators, numbers, strings, bytes, None and pytrees of those."
            )
        leaves[name] = leaf
    return leaves


def has_numbers(leaf: Any) -> bool:
    return isinstance(leaf, Cell | Tensor | np.ndarray | StoredArray) or is_cupy_array(leaf)


def is_mutable(container: Any) -> bool:
    options = getattr(container, "__dataclass_params__", None)
    return not isinstance(container, tuple) and not (options and options.frozen)


def put(container: Any, key: Any, child: Any) -> None:
    if isinstance(container, list | dict):
        container[key] = child
    else:
        object.__setattr__(container, key, child)


def with_parts(container: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same type with other children."""
    if isinstance(container, tuple):
        return getattr(container, "_make", tuple)(parts.values())
    twin = copy.copy(container)
    for key, child in parts.items():
        put(twin, key, child)
    return twin
