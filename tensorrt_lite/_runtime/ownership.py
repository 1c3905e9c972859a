"""Finding out, from reference counts, whether anything else can reach an array's memory.

A reference that is not understood counts as somebody else's, so a mistake here costs a copy and never a number.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.executor import Pending


def _beneath(thing: Any) -> list[Any]:
    """What `thing` refers to on the way to its memory."""
    if type(thing) is Pending:
        links = [thing.array]
    elif isinstance(thing, np.ndarray):
        links = [thing.base]
    elif hasattr(thing, "strides") and hasattr(thing, "data"):
        # CuPy's array, and below its pointer.
        links = [getattr(thing, "base", None), thing.data]
    else:
        links = [getattr(thing, "mem", None)]
    return [link for link in links if link is not None]


def _owner(thing: Any) -> Any:
    while links := _beneath(thing):
        thing = links[-1]
    return thing


def overlap(x: Array, y: Array) -> bool:
    """Whether two arrays of either library may share memory."""
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return bool(np.may_share_memory(x, y))
    return _owner(x) is _owner(y)


def _is_plain(array: Array) -> bool:
    """Whether each element has a place of its own, in memory that was allocated for arrays."""
    owner, flags = _owner(array), array.flags
    if isinstance(array, np.ndarray):
        is_ours = type(owner) is np.ndarray and owner.flags.owndata and flags.writeable
    else:
        is_ours = type(owner).__name__ == "PooledMemory"
    return bool(is_ours and (flags.c_contiguous or flags.f_contiguous))


def _census(holdings: list[Any]) -> tuple[list[Any], Counter[int]]:
    """All that lies between `holdings` and the memory of the first, and how often each is referred to from there."""
    owner = _owner(holdings[0])
    stack = [thing for thing in holdings if _owner(thing) is owner]
    things: list[Any] = []
    references: Counter[int] = Counter()
    while stack:
        thing = stack.pop()
        references[id(thing)] += 1
        if references[id(thing)] == 1:
            things.append(thing)
            stack += _beneath(thing)
    return things, references


def _surplus(holdings: list[Any], others: Iterable[int]) -> set[int]:
    things, references = _census(holdings)
    references.update(others)
    return {count - references[key] for key, count in zip(map(id, things), map(sys.getrefcount, things), strict=True)}


# What the counting itself adds, which depends on the version of Python.
_UNSHARED = _surplus([np.empty(1)], ())


def is_exclusive(holdings: list[Any], others: Iterable[int] = ()) -> bool:
    """Whether the first of some arrays and `Pending`s may be overwritten, if all of them are given up.

    Beside this list's references to them, the caller vouches for one for each id among `others`.
    """
    return _is_plain(getattr(holdings[0], "array", holdings[0])) and _surplus(holdings, others) == _UNSHARED
