"""Finding the numbers that a custom gradient's body took out of its arguments and left for its rule.

No tape sees them, so they are looked for among the Python objects that the rule can reach.
"""

import gc
import types
import weakref
import zlib
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._runtime.device import Device

# Objects by their ids.
Inventory: TypeAlias = dict[int, Any]

# Each array's checksum when it was first listed. One that has another by now may be a buffer that a body fills.
_first_sums: dict[int, int] = {}

_HARMLESS = (int, np.integer, np.bool_, str, type, np.dtype, np.ufunc, range, Device, types.ModuleType, types.NoneType)
_CONTAINERS = (tuple, list, dict, set, frozenset, slice, types.CellType, types.EllipsisType)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _holders(root: Any) -> Iterator[Any]:
    """What `root` leads to that may hold floats: numbers, arrays, tensors, and objects that cannot be looked into."""
    seen, waiting = {}, [root]
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or isinstance(thing, _HARMLESS):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, types.FunctionType):
            if not thing.__code__.co_filename.startswith(PACKAGE_FOLDER):
                waiting += [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
            waiting += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, thing.__dict__]
        elif isinstance(thing, Tensor | np.ndarray):
            if thing.dtype.kind in INEXACT_KINDS or thing.dtype.hasobject:
                yield thing
        elif parts := [part for part in gc.get_referents(thing) if part is not type(thing)]:
            waiting += parts
        elif not isinstance(thing, _CONTAINERS):
            yield thing


def _is_unchanged(thing: Any) -> bool:
    if not isinstance(thing, np.ndarray):
        return True
    if id(thing) not in _first_sums:
        weakref.finalize(thing, _first_sums.pop, id(thing), None).atexit = False
    checksum = zlib.crc32(thing.tobytes())
    return _first_sums.setdefault(id(thing), checksum) == checksum


def inventory(root: Any) -> Inventory:
    return {id(thing): thing for thing in _holders(root) if _is_unchanged(thing)}


def has_hidden_residuals(rule: Any, before: Inventory, suspects: Container[Any]) -> bool:
    """Whether `rule` reaches floats that were not there `before`, or a tensor whose value is among the `suspects`."""
    for thing in _holders(rule):
        if is_tensor(thing) and thing._value in suspects:
            return True
        if not isinstance(thing, Tensor) and (id(thing) not in before or not _is_unchanged(thing)):
            return True
    return False
