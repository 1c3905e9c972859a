"""Pytrees of tuples, lists, dicts, named tuples and dataclasses, taken apart and put together."""

import dataclasses
import functools
import gc
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

from tensorrt_lite.errors import ArgumentError

# None for a leaf; otherwise (type, keys, the children's structures). Hashable, so it can key a cache.
Structure: TypeAlias = tuple[type, Any, tuple[Any, ...]] | None
IsLeaf: TypeAlias = Callable[[Any], bool] | None

_NONE: Structure = (type(None), None, ())
_NO_KEYWORDS: Structure = (dict, ((), None, ()), ())
_MAPPINGS = (dict, OrderedDict, defaultdict)
_KEYS_SHOWN = 5
# Walks of a pytree take a few of Python's frames for each level.
MAX_DEPTH = 100
# Remembering leaf types spares each leaf the search below.
_LEAF_TYPES: set[type] = {bool, int, float, complex, str}


def register_leaf(kind: type) -> None:
    _LEAF_TYPES.add(kind)


class Model(ABC):
    """What the layers beneath `nn` know of a module. It is a leaf, even as a dataclass, until it is `opened`."""

    forward: Callable[..., Any]
    # The attributes that have no bearing on what it computes or holds.
    _bookkeeping: tuple[str, ...]
    # Whether parts are looked for in the instances of a class.
    _looks_into: Callable[[type], bool]

    @abstractmethod
    def parameters(self) -> dict[str, Any]: ...

    @abstractmethod
    def _variables(self) -> dict[str, Any]:
        """All of them, trainable or not, by each of their names."""

    @abstractmethod
    def modules(self) -> dict[str, Any]: ...

    @abstractmethod
    def _reads_from_outside(self) -> tuple[int, ...]:
        """The ids of the parts that its code names and its attributes do not hold."""


class Label(str):
    """The name of a gradient in its dict. It knows the variables that it was taken for, by their cells' serials."""

    __slots__ = ("owners",)
    owners: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        # Serials mean nothing to another process, nor to a copy of the model.
        return str, (str(self),)


def kinds_of(keys: Iterable[Any]) -> tuple[Any, ...]:
    """What tells equal keys apart: 1 from 1.0 and True, and one model's label from another's."""
    kinds = tuple(map(type, keys))
    return tuple([key.owners if type(key) is Label else type(key) for key in keys]) if Label in kinds else kinds


_HOLDERS = (tuple, list, dict, set, frozenset, deque, SimpleNamespace, Model)


def too_deep() -> ArgumentError:
    return ArgumentError(f"A list, dict or other container contains itself, or is nested more than {MAX_DEPTH} deep.")


def is_too_deep(tree: Any) -> bool:
    """Whether containers of any kind, or the attributes of modules, lie that deep in `tree`."""
    level = [tree]
    seen: set[int] = set()
    for _ in range(MAX_DEPTH + 2):
        holders = [x for x in level if isinstance(x, _HOLDERS) or dataclasses.is_dataclass(type(x))]
        fresh = {id(x): x for x in holders if id(x) not in seen}
        seen.update(fresh)
        level = gc.get_referents(*fresh.values())
    return bool(level)


def flatten(tree: Any, is_leaf: IsLeaf = None, *, none_is_leaf: bool = False) -> tuple[list[Any], Structure]:
    """`is_leaf` picks the containers that are not to be taken apart."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0, (lambda x: x is None) if none_is_leaf else is_leaf)


def _flatten(tree: Any, leaves: list[Any], depth: int, is_leaf: IsLeaf = None) -> Structure:
    kind = type(tree)
    if kind in _LEAF_TYPES or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return None
    if depth > MAX_DEPTH:
        raise too_deep()
    keys: Any
    if kind is tuple or kind is list:
        keys, children = None, tree
    elif kind in _MAPPINGS:
        keys, children = (tuple(tree), getattr(tree, "default_factory", None), kinds_of(tree)), tree.values()
    elif tree is None:
        return _NONE
    elif isinstance(tree, tuple) and hasattr(kind, "_fields"):
        keys, children = None, tree
    elif dataclasses.is_dataclass(kind) and not isinstance(tree, Model):
        attributes = _attributes(tree)
        keys, children = tuple(attributes), attributes.values()
    else:
        leaves.append(tree)
        return None
    parts: list[Structure] = []
    for child in children:
        # Most children are leaves, and not worth a call.
        if type(child) in _LEAF_TYPES:
            leaves.append(child)
            parts.append(None)
        else:
            parts.append(_flatten(child, leaves, depth + 1, is_leaf))
    return kind, keys, tuple(parts)


@functools.lru_cache(64)
def _flat_call(count: int) -> Structure:
    return tuple, None, ((tuple, None, (None,) * count), _NO_KEYWORDS)


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
    """`flatten((args, kwargs))`, with less work where there are no keywords."""
    if not kwargs and _LEAF_TYPES.issuperset(map(type, args)):
        return list(args), _flat_call(len(args))
    leaves: list[Any] = []
    return leaves, (tuple, None, (_flatten(args, leaves, 1), _flatten(kwargs, leaves, 1) if kwargs else _NO_KEYWORDS))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if structure == _NONE:
        return None
    kind, keys, parts = structure
    children = [next(leaves) if part is None else _unflatten(part, leaves) for part in parts]
    if kind is tuple or kind is list:
        return kind(children)
    if keys is None:
        return kind(*children)
    if kind in _MAPPINGS:
        table = dict(zip(keys[0], children, strict=True))
        return table if kind is dict else defaultdict(keys[1], table) if kind is defaultdict else OrderedDict(table)
    instance: Any = object.__new__(kind)
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def opened(tree: Any) -> Any:
    """`tree` with each module's parameters in its place. One that modules share goes to the first of them."""
    leaves, structure = flatten(tree)
    # Quicker than `isinstance` with an abstract class.
    places = [place for place, leaf in enumerate(leaves) if Model in type(leaf).__mro__]
    seen: set[int] = set()
    for place in places:
        leaves[place] = {name: x for name, x in leaves[place].parameters().items() if id(x) not in seen}
        seen.update(map(id, leaves[place].values()))
    return unflatten(structure, leaves) if places else tree


def nodes(structure: Structure) -> Iterator[tuple[type, Any, tuple[Any, ...]]]:
    """The structure of each container, outermost first."""
    if structure is not None:
        yield structure
        for part in structure[2]:
            yield from nodes(part)


def containers(tree: Any, structure: Structure) -> list[tuple[Any, list[Any]]]:
    """Each list, dict and dataclass in `tree`, outermost first, with its keys and children as they are now."""
    if structure is None or structure == _NONE:
        return []
    held = contents(tree)
    children = held[len(held) - len(structure[2]) :]
    inner = [found for child, part in zip(children, structure[2], strict=True) for found in containers(child, part)]
    return inner if isinstance(tree, tuple) else [(tree, held), *inner]


def contents(container: Any) -> list[Any]:
    """A container's keys, if it has any, and then its children."""
    if isinstance(container, tuple | list):
        return list(container)
    table = container if isinstance(container, dict) else _attributes(container)
    return [*table, *table.values()]


def items(container: Any) -> Iterable[tuple[Any, Any]]:
    """A container's children, each with its position, key or field name."""
    if isinstance(container, tuple | list):
        return enumerate(container)
    return (container if isinstance(container, dict) else _attributes(container)).items()


def _attributes(instance: Any) -> dict[str, Any]:
    # What `__post_init__` adds is as much a part of the object as its fields.
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return fields | getattr(instance, "__dict__", {})


def overwrite(container: Any, source: Any) -> None:
    """Give a list, dict or dataclass the contents of another."""
    if isinstance(container, list):
        container[:] = source
    elif isinstance(container, dict):
        container.clear()
        container.update(source)
    else:
        for name, child in _attributes(source).items():
            object.__setattr__(container, name, child)


def _labels(structure: Structure) -> list[str]:
    assert structure is not None
    kind, keys, parts = structure
    if keys is None:
        return [f"[{position}]" for position in range(len(parts))]
    return [f"[{key!r}]" for key in keys[0]] if kind in _MAPPINGS else [f".{name}" for name in keys]


def leaf_paths(structure: Structure, prefix: str) -> list[str]:
    """Name each leaf as code would reach it, such as `params['w'][0]`."""
    if structure is None:
        return [prefix]
    parts = zip(_labels(structure), structure[2], strict=True)
    return [path for label, part in parts for path in leaf_paths(part, prefix + label)]


def leaf_keys(structure: Structure) -> list[tuple[Any, ...]]:
    """The keys, positions and field names that lead to each leaf."""
    if structure is None:
        return [()]
    kind, keys, parts = structure
    steps = getattr(kind, "_fields", range(len(parts))) if keys is None else keys[0] if kind in _MAPPINGS else keys
    return [(step, *rest) for step, part in zip(steps, parts, strict=True) for rest in leaf_keys(part)]


def flatten_like(structure: Structure, tree: Any, name: str) -> list[Any]:
    """Return what `tree` holds at each leaf of `structure`.

    Lists and tuples stand for each other, and the order of a dict's keys does not matter.
    """
    if structure is None:
        return [tree]
    kind, keys, parts = structure
    children: Iterable[Any]
    if structure == _NONE and tree is None:
        children = ()
    elif keys is None and isinstance(tree, tuple | list) and len(tree) == len(parts):
        children = tree
    elif kind in _MAPPINGS and isinstance(tree, dict) and tree.keys() == set(keys[0]):
        children = [tree[key] for key in keys[0]]
    elif dataclasses.is_dataclass(kind) and type(tree) is kind:
        children = [getattr(tree, field) for field in keys]
    elif kind in _MAPPINGS and isinstance(tree, dict) and len(parts) > _KEYS_SHOWN:
        missing, extra = [key for key in keys[0] if key not in tree], [key for key in tree if key not in keys[0]]
        raise ArgumentError(f"{name} {key_difference(missing, extra)}.")
    else:
        wanted = f"the keys {list(keys[0])}" if kind in _MAPPINGS else f"{len(parts)} items"
        raise ArgumentError(f"{name} should be a {kind.__name__} with {wanted}, got {_outline(tree)}.")
    if not any(parts):
        return list(children)
    triples = zip(parts, children, _labels(structure), strict=True)
    return [leaf for part, child, label in triples for leaf in flatten_like(part, child, name + label)]


def leaves_in_order_of(model: Structure, tree: Any) -> list[Any]:
    """The leaves of `tree`, None among them. A dict is read in the order of the next like one in `model`."""
    return _ordered_leaves(tree, [keys[0] for kind, keys, _ in nodes(model) if kind in _MAPPINGS])


def _ordered_leaves(tree: Any, orders: list[tuple[Any, ...]]) -> list[Any]:
    if flatten(tree, none_is_leaf=True)[1] is None:
        return [tree]
    if isinstance(tree, dict):
        order = next((keys for keys in orders if tree.keys() == set(keys)), None)
        if order is not None:
            orders.remove(order)
        tree = [tree[key] for key in order or tree]
    children = tree if isinstance(tree, tuple | list) else _attributes(tree).values()
    return [leaf for child in children for leaf in _ordered_leaves(child, orders)]


def key_difference(missing: list[Any], extra: list[Any]) -> str:
    """Such as "lacks 'a' and should not have 'b'", or nothing."""

    def some(keys: list[Any]) -> str:
        more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
        return ", ".join(map(repr, keys[:_KEYS_SHOWN])) + more

    return ", and ".join(
        f"{verb} {some(keys)}" for verb, keys in (("lacks", missing), ("should not have", extra)) if keys
    )


def _outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"the keys {list(tree)}"
    return f"{len(tree)} items" if isinstance(tree, tuple | list) else f"a {type(tree).__name__}"
