"""The limits of a file, and reading the parts of its JSON, none of which is trusted."""

import contextlib
import math
import reprlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite.errors import FormatError, ShapeError

MAX_FILE_BYTES = 1 << 36
MAX_HEADER_BYTES = 1 << 26
# A body counts each time that it is used.
MAX_NODES = 200_000
MAX_GRAPH_DEPTH = 16
MAX_RANK = 32
# Of one tensor, with a length of 0 counted as 1.
MAX_ELEMENTS = 1 << 36
MAX_PYTREE_DEPTH = 32
# Of any one list, and of the leaves of a pytree.
MAX_ITEMS = 200_000
# Of a name, a line of source, or the path to a leaf of a pytree.
MAX_TEXT = 1024

Item = TypeVar("Item")


def need(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def within(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise FormatError(f"{what} is {count:,}, and the limit is {limit:,}")


@contextlib.contextmanager
def inside(place: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, ShapeError) as error:
        raise FormatError(f"{place}: {error}") from None


def unexpected(wanted: str, got: Any) -> FormatError:
    return FormatError(f"expected {wanted}, got {reprlib.repr(got)}")


def record(thing: Any, *names: str) -> list[Any]:
    """The fields of an object that has these and no others."""
    if type(thing) is not dict or thing.keys() != set(names):
        raise unexpected(f"an object with {', '.join(names)}", thing)
    return [thing[name] for name in names]


def items(thing: Any, count: int | None = None) -> list[Any]:
    if type(thing) is not list or count not in (None, len(thing)):
        raise unexpected("a list" if count is None else f"a list of {count}", thing)
    within("the length of a list", len(thing), MAX_ITEMS)
    return thing


def flag(thing: Any) -> bool:
    if type(thing) is not bool:
        raise unexpected("true or false", thing)
    return thing


def integer(thing: Any, lowest: int, highest: int) -> int:
    if type(thing) is not int or not lowest <= thing <= highest:
        raise unexpected(f"an integer from {lowest} to {highest}", thing)
    return thing


def text(thing: Any) -> str:
    if type(thing) is not str:
        raise unexpected("a string", thing)
    within("the length of a string", len(thing), MAX_TEXT)
    return thing


def choice(thing: Any, options: Collection[str]) -> str:
    if type(thing) is not str or thing not in options:
        raise unexpected(f"one of {', '.join(options)}", thing)
    return thing


def tagged(thing: Any, tags: Collection[str]) -> tuple[str, Any]:
    tag, payload = items(thing, 2)
    return choice(tag, tags), payload


def pick(table: Sequence[Item], number: Any, what: str) -> Item:
    if type(number) is not int or not 0 <= number < len(table):
        raise unexpected(f"the number of one of the {len(table)} {what}", number)
    return table[number]


def check_shape(shape: Sequence[Any]) -> None:
    within("the number of axes", len(shape), MAX_RANK)
    for length in shape:
        if type(length) is not int or length < 0:
            raise unexpected("lengths from 0 up", shape)
        need(length <= MAX_ELEMENTS, f"an axis is longer than the limit of {MAX_ELEMENTS:,} elements")
    within("the number of a tensor's elements", math.prod(filter(None, shape)), MAX_ELEMENTS)


def read_dtype(thing: Any) -> dtypes.DType:
    return dtypes.as_dtype(choice(thing, dtypes.NAMES))


def read_spec(thing: Any) -> Spec:
    dtype, shape = items(thing, 2)
    check_shape(items(shape))
    return Spec(tuple(shape), read_dtype(dtype))


def write_spec(like: Shaped) -> list[Any]:
    return [like.dtype.name, list(map(int, like.shape))]
