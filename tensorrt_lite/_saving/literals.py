"""Python values and pytrees as JSON. What JSON has no exact form for is a list of a tag and a payload."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._core.stateful import AttributeName
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.fields import items, need, tagged, within
from tensorrt_lite._tracing.call.arguments import keys_of
from tensorrt_lite.errors import ArgumentError

_PLAIN = (type(None), bool, int, str)
_TAGS = ("tuple", "float", "complex", "dtype", "type", "scalar")
_CONTAINERS = ("tuple", "list", "dict")
# Python refuses to print or read integers that are much longer.
_MAX_INTEGER_BITS = 4096


def cannot_save(problem: str) -> ArgumentError:
    return ArgumentError(f"save_function: {problem}")


def write_literal(value: Any, where: str) -> Any:
    kind = type(value)
    if kind in _PLAIN and (kind is not int or value.bit_length() <= _MAX_INTEGER_BITS):
        return value
    if kind in (tree.Label, AttributeName):
        return str(value)
    if isinstance(value, tuple):
        return ["tuple", [write_literal(part, where) for part in value]]
    if kind is float:
        return ["float", struct.pack(">d", value).hex()]
    if kind is complex:
        return ["complex", struct.pack(">dd", value.real, value.imag).hex()]
    if isinstance(value, np.dtype) and value.name in dtypes.NAMES and value.isnative:
        return ["dtype", value.name]
    if kind is type and issubclass(value, np.generic) and value.__name__ in dtypes.NAMES:
        return ["type", value.__name__]
    if isinstance(value, np.generic) and value.dtype.name in dtypes.NAMES:
        return ["scalar", [value.dtype.name, value.tobytes().hex()]]
    raise cannot_save(
        f"{where} is a {kind.__name__}, which a file cannot hold. It holds tensors, variables, numbers, strings, "
        "dtypes and pytrees of those. Let the function reach other objects by name."
    )


def _bytes(thing: Any, count: int) -> bytes:
    if type(thing) is not str or len(thing) != 2 * count or thing.strip("0123456789abcdef"):
        raise fields.unexpected(f"{count} bytes in hexadecimal", thing)
    return bytes.fromhex(thing)


def read_literal(thing: Any, depth: int = 0) -> Any:
    if type(thing) in _PLAIN:
        need(type(thing) is not int or thing.bit_length() <= _MAX_INTEGER_BITS, "an integer is too long")
        return thing
    tag, payload = tagged(thing, _TAGS)
    if tag == "tuple":
        within("the depth of a tuple", depth + 1, fields.MAX_PYTREE_DEPTH)
        return tuple(read_literal(part, depth + 1) for part in items(payload))
    if tag == "float":
        return struct.unpack(">d", _bytes(payload, 8))[0]
    if tag == "complex":
        return complex(*struct.unpack(">dd", _bytes(payload, 16)))
    if tag == "scalar":
        name, digits = items(payload, 2)
        dtype = fields.read_dtype(name)
        return np.frombuffer(_bytes(digits, dtype.itemsize), dtype)[0]
    return fields.read_dtype(payload) if tag == "dtype" else fields.read_dtype(payload).type


def write_pytree(structure: tree.Structure, leaves: Iterator[Any]) -> Any:
    """A named tuple becomes a tuple, and a dataclass a dict."""
    if structure is None:
        return next(leaves)
    (kind, _, parts), keys = structure, keys_of(structure)
    children = [write_pytree(part, leaves) for part in parts]
    if keys is not None:
        return ["dict", [[write_literal(key, "a key"), child] for key, child in zip(keys, children, strict=True)]]
    return None if kind is type(None) else ["list" if kind is list else "tuple", children]


def read_pytree(thing: Any, readers: dict[str, Callable[[Any], Any]]) -> tuple[list[Any], tree.Structure]:
    """The leaves, each read by the reader of its tag, and their structure."""
    leaves: list[Any] = []

    def read(part: Any, depth: int, path_length: int) -> tree.Structure:
        if part is None:
            return tree.flatten(None)[1]
        tag, payload = tagged(part, (*_CONTAINERS, *readers))
        within("the length of the path to a leaf", path_length, fields.MAX_TEXT)
        if tag in readers:
            leaves.append(readers[tag](payload))
            within("the number of leaves", len(leaves), fields.MAX_ITEMS)
            return None
        within("the depth of a pytree", depth, fields.MAX_PYTREE_DEPTH)
        if tag != "dict":
            parts = tuple(read(child, depth + 1, path_length) for child in items(payload))
            return list if tag == "list" else tuple, None, parts
        pairs = [items(pair, 2) for pair in items(payload)]
        table = {read_literal(key): child for key, child in pairs}
        need(len(table) == len(pairs), "a dict has a key twice")
        parts = tuple(read(child, depth + 1, path_length + len(repr(key))) for key, child in table.items())
        return dict, (tuple(table), None, tree.kinds_of(table)), parts

    return leaves, read(thing, 1, 0)
