"""One step from an object to a part of it: what a guard reads again at each call."""

from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Mapping
from types import MappingProxyType, MethodType
from typing import Any, NamedTuple

import numpy as np

from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._tracing.floats import is_same_number

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "missing"})()
# Compared by value, and with no parts that can change.
ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype)
# Not any mapping or sequence: one may load or compute its items.
TABLES = (dict, UserDict, ChainMap, MappingProxyType)
SEQUENCES = (list, tuple, deque, UserList)
SETS = (set, frozenset)
CONTAINERS = (*TABLES, *SEQUENCES, *SETS)


class Link(NamedTuple):
    """`read(holder, key)` gave `found`."""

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
