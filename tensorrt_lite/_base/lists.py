"""Taking lists of inputs and outputs apart, by counts and by flags, and putting them together again."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

Flags: TypeAlias = tuple[bool, ...]
Item = TypeVar("Item")


def split(items: Sequence[Item], *counts: int) -> list[list[Item]]:
    """Groups of these sizes, and then the rest."""
    groups, start = [], 0
    for count in counts:
        groups.append(list(items[start : start + count]))
        start += count
    return [*groups, list(items[start:])]


def chosen(items: Iterable[Item], flags: Iterable[bool]) -> list[Item]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def placed(items: Iterable[Item], flags: Iterable[bool]) -> list[Item | None]:
    """The opposite of `chosen`."""
    supply = iter(items)
    return [next(supply) if flag else None for flag in flags]


def present(items: Iterable[object]) -> Flags:
    return tuple([item is not None for item in items])


def either(first: Iterable[bool], second: Iterable[bool]) -> Flags:
    return tuple(a or b for a, b in zip(first, second, strict=True))


def both(first: Iterable[bool], second: Iterable[bool]) -> Flags:
    return tuple(a and b for a, b in zip(first, second, strict=True))
