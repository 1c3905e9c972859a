"""Keys that say whose gradients they hold, so that an optimizer can tell its own from a twin model's.

A key outlasts what is done to gradients on their way: clipping, scaling, sums and traced calls all make new tensors.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from tensorrt_lite._base import tree
from tensorrt_lite._core.notes import Note, note_on, set_note
from tensorrt_lite._ops.handles.variable import Variable


def labelled(structure: tree.Structure, sources: Sequence[Any]) -> tree.Structure:
    """`structure`, with a label for each name that leads to variables."""
    if structure is None or (structure[1] is None and not any(structure[2])) or Variable not in map(type, sources):
        return structure
    return _labelled(structure, iter(sources), [])


def _labelled(structure: tree.Structure, sources: Iterator[Any], met: list[int]) -> tree.Structure:
    if structure is None:
        if type(source := next(sources)) is Variable:
            met.append(source._cell.serial)
        return None
    kind, keys, parts = structure
    if not issubclass(kind, dict):
        return kind, keys, tuple([_labelled(part, sources, met) for part in parts])
    names, children = [], []
    for name, part in zip(keys[0], parts, strict=True):
        before = len(met)
        children.append(_labelled(part, sources, met))
        if type(name) in (str, tree.Label) and len(met) > before:
            name = tree.Label(name)
            name.owners = tuple(met[before:])
        names.append(name)
    return kind, (tuple(names), keys[1], tree.kinds_of(names)), tuple(children)


def note_sources(gradients: Sequence[Any], sources: Sequence[Any]) -> None:
    """In a list a gradient has no key, so it knows its variable itself."""
    for gradient, source in zip(gradients, sources, strict=True):
        if gradient is None:
            continue
        value = gradient._value
        note = note_on(gradient) if value.marks else None
        if type(source) is Variable:
            set_note(value, _note_for(source._cell.serial, note is not None and note.is_summed))
        elif note is not None and note.owner is not None:
            # It has come down from the output gradients.
            set_note(value, None)


_note_for = functools.lru_cache(maxsize=4096)(Note)


def _own(gradient: Any) -> tuple[int, ...]:
    note = note_on(gradient)
    return () if note is None or note.owner is None else (note.owner,)


def owners_in(structure: tree.Structure, grads: Any, owners: tuple[int, ...] | None = None) -> list[tuple[int, ...]]:
    """For each leaf of `structure`, which `grads` fits, the owners that its nearest key names, or else it itself."""
    if structure is None:
        return [_own(grads) if owners is None else owners]
    kind, keys, parts = structure
    if owners is None and keys is None and not any(parts):
        return [_own(g) for g in grads or ()]
    if issubclass(kind, dict):
        given = {name: name.owners for name in grads if type(name) is tree.Label}
        children = [
            (grads[name], given.get(name, (owners or ()) if isinstance(name, str) else owners)) for name in keys[0]
        ]
    else:
        children = [(child, owners) for child in (grads or () if keys is None else [getattr(grads, x) for x in keys])]
    return [found for part, child in zip(parts, children, strict=True) for found in owners_in(part, *child)]
