"""Making objects of what a file holds: new ones, ones like the caller's, or the caller's own."""

import functools
from collections.abc import Callable
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._checkpoints import pytrees
from tensorrt_lite._checkpoints.document import ArraySlot, Parts
from tensorrt_lite._checkpoints.pytrees import Path, has_numbers, leaves_of, name_of
from tensorrt_lite._checkpoints.sources import Contents
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.stateful import AttributeName, Stateful
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles import views, writes
from tensorrt_lite._ops.handles.variable import Variable, commit
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._saving.chunks import StoredArray
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError
from tensorrt_lite.random import Generator


def _tensor(array: StoredArray, device: Device | None) -> Tensor:
    scope = current_scope()
    device = device or scope.device or scope.settings.device
    return wrap(Value(array.read(device), device))


def _marked(key: Any, child: Any) -> Any:
    return AttributeName(key) if type(key) is str and type(child) is ArraySlot and child.is_attribute else key


def _filled(node: Any, fill: Callable[[ArraySlot], Any], kind_of_parts: type) -> Any:
    if type(node) is dict:
        return {_marked(key, child): _filled(child, fill, kind_of_parts) for key, child in node.items()}
    if type(node) in (list, tuple, Parts):
        kind = kind_of_parts if type(node) is Parts else type(node)
        return kind([_filled(child, fill, kind_of_parts) for child in node])
    return fill(node) if type(node) is ArraySlot else node


def build(pytree: Any, device: Device | None) -> Any:
    """The pytree of a file, with an object for each slot. What was one object when it was saved is one again."""

    @functools.cache
    def tensor_of(array: StoredArray) -> Tensor:
        return _tensor(array, device)

    @functools.cache
    def make(kind: str, array: StoredArray) -> Any:
        if kind == "array":
            return array.read()
        tensor = wrap(Value((value := tensor_of(array)._value).data, value.device))
        if kind == "generator":
            generator = Generator(0)
            commit(list(generator._cells().values()), [tensor])
            return generator
        if kind.endswith("variable"):
            return Variable(tensor, kind == "variable", device=tensor.device)
        return tensor if kind == "scalar_tensor" else views.as_array(tensor)

    return _filled(pytree, lambda slot: make(slot.kind, slot.array), list)


def _outline(leaf: Any) -> str:
    return describe(leaf) if has_numbers(leaf) else "None" if leaf is None else f"a plain {type(leaf).__name__}"


def _way_out(wanted: dict[str, Any], stored: dict[str, Any], missing: list[str]) -> str:
    odd = {*missing, *(stored.keys() - wanted.keys())}
    if any(type(wanted.get(name)) is list for name in odd):
        return "A list can come back with another length only if it holds plain values, such as loss.item()"
    if all(name.rpartition(".")[2] == "lr" for name in odd):
        return "Only an optimizer with no schedule has an lr: make it as it was when saved, and set its lr afterwards"
    return "To see or change what it holds, call load without like"


@final
class Restoration:
    """Brings a file's leaves to the like-named ones of `target`. Nothing changes before `apply`.

    Cells are always updated in place. With `in_place` so are tensors, arrays and containers.
    """

    def __init__(
        self, caller: str, path: str, contents: Contents, target: Any, device: Device | None, in_place: bool
    ) -> None:
        self._context, self._device, self._in_place = f"{caller}: {path!r} does not fit the pytree", device, in_place
        self._stored = leaves_of(caller, _filled(contents.pytree, _as_arrays, tuple))
        with pytrees.fitting(caller):
            self._wanted = leaves_of(caller, target)
        self._cells: dict[Cell, Tensor] = {}
        self._writes: list[Callable[[], None]] = []
        self._children: dict[tuple[int, Any], Any] = {}
        # The plain values that differ, and have so far only immutable containers around them.
        self._stuck: list[str] = []
        self._loaded: dict[str, Any] = {}
        # What the caller is to be told has not been restored.
        self._lacking: list[str] = []
        self._homeless: list[str] = []
        holders = list(pytrees.holders_in(target))
        attributes = [self._take_attributes(*holder) for holder in holders]
        if contents.may_lack_layers:
            self._spare({cell for _, holder in holders for cell in holder._indirect_cells()})
        groups = self._match()
        # The plan comes before the numbers, so that a pytree that cannot be restored is refused at once.
        if in_place:
            self._check_writable(groups)
            if self._edited(target, ()) is not target:
                raise self._misfit(f"{self._stuck[0]!r} cannot be changed in place. Put it in a dict or a list")
        for names in groups:
            self._read(names)
        for (prefix, holder), arrays in zip(holders, attributes, strict=True):
            if arrays:
                writes, homeless = holder._plan_attributes({name: _tensor(x, device) for name, x in arrays.items()})
                self._writes += writes
                self._homeless += [prefix + name for name in homeless]
        self.result = target if in_place else self._rebuilt(target, ())

    def _misfit(self, problem: str, kind: type[Exception] = ArgumentError) -> Exception:
        return kind(f"{self._context}: {problem}. Nothing was changed.")

    def _take_attributes(self, prefix: str, holder: Stateful) -> dict[str, StoredArray]:
        """Set aside a module's plain tensors and arrays, which either side may lack."""
        own = holder._attributes()
        for attribute in own:
            del self._wanted[prefix + attribute]
        taken: dict[str, StoredArray] = {}
        for name in [name for name in self._stored if name.startswith(prefix) and name not in self._wanted]:
            inner = name.removeprefix(prefix)
            if type(name) is AttributeName or (inner in own and has_numbers(self._stored[name])):
                taken[type(name)(inner)] = self._stored.pop(name)
        return taken

    def _spare(self, cells: set[Cell]) -> None:
        self._lacking = [
            name for name, x in self._wanted.items() if type(x) is Cell and x in cells and name not in self._stored
        ]
        for name in self._lacking:
            del self._wanted[name]

    def _match(self) -> list[list[str]]:
        """The names of each object that is to get numbers, in the order of the file."""
        stored, wanted = self._stored, self._wanted
        # One of a shared variable's names is enough.
        found = {leaf for name, leaf in wanted.items() if type(leaf) is Cell and name in stored}
        missing = [name for name, x in wanted.items() if name not in stored and not (type(x) is Cell and x in found)]
        if difference := tree.key_difference(missing, [name for name in stored if name not in wanted]):
            raise self._misfit(f"the file {difference}. {_way_out(wanted, stored, missing)}")
        aliases: dict[Any, list[str]] = {}
        for name, array in stored.items():
            self._check_alike(name, array, leaf := wanted[name])
            if has_numbers(leaf):
                # A tensor that is not written to only shows a shape, and may do so for several arrays.
                is_written = self._in_place or type(leaf) is Cell
                aliases.setdefault((id(leaf), None if is_written else array), []).append(name)
        for first, *others in aliases.values():
            for name in others:
                if stored[name] is not stored[first] and not stored[name].equals(stored[first]):
                    raise self._misfit(f"{first!r} and {name!r} are one object in the pytree, but differ in the file")
        return sorted(aliases.values(), key=lambda names: stored[names[0]].start)

    def _check_alike(self, name: str, stored: Any, wanted: Any) -> None:
        kind: type[Exception] | None = None
        if has_numbers(stored) != has_numbers(wanted) or (type(stored) is list) != (type(wanted) is list):
            kind = ArgumentError
        elif has_numbers(stored) and stored.shape != wanted.shape:
            kind = ShapeError
        elif has_numbers(stored) and stored.dtype != dtypes.as_dtype(wanted.dtype):
            kind = DTypeError
        if kind is not None:
            raise self._misfit(
                f"{name!r} is {_outline(stored)} in the file, but {_outline(wanted)} in the pytree", kind
            )

    def _check_writable(self, groups: list[list[str]]) -> None:
        sharers: dict[int, str] = {}
        for name, *_ in groups:
            if type(leaf := self._wanted[name]) is Cell:
                continue
            is_writable = getattr(getattr(leaf, "flags", None), "writeable", True)
            if is_tensor(leaf):
                try:
                    writes.check_writable(leaf)
                except ArgumentError:
                    is_writable = False
                owner = views.root_of(leaf)
            elif is_cupy_array(leaf):
                owner = leaf.data.mem
            else:
                owner = leaf if leaf.base is None else leaf.base
            if not is_writable:
                raise self._misfit(f"{name!r} is read-only. Put a copy of it in the pytree")
            if (other := sharers.setdefault(id(owner), name)) != name:
                raise self._misfit(f"{other!r} and {name!r} are views of one array. Put copies of them in the pytree")

    def _edited(self, node: Any, path: Path) -> Any:
        """Plan to restore the plain values in `node`. If it cannot be changed, return what must take its place."""
        if isinstance(node, Stateful) or has_numbers(node):
            return node
        if (parts := pytrees.branches_of(node, path)) is None:
            stored = self._stored[name := name_of(path)]
            if type(node) is list:
                self._plan(node, slice(None), stored, path)
            elif not _is_same(node, stored):
                self._stuck.append(name)
                return stored
            return node
        before = len(self._stuck)
        children = {key: self._edited(child, (*path, key)) for key, child in parts.items()}
        if not pytrees.is_mutable(node):
            return pytrees.with_parts(node, children) if len(self._stuck) > before else node
        del self._stuck[before:]
        for key, child in children.items():
            self._plan(node, key, child, (*path, key))
        return node

    def _plan(self, container: Any, key: Any, child: Any, path: Path) -> None:
        if not _is_same(self._children.setdefault((id(container), repr(key)), child), child):
            raise self._misfit(f"{name_of(path)!r} lies in a container that is in the pytree twice, and differs")
        self._writes.append(functools.partial(pytrees.put, container, key, child))

    def _read(self, names: list[str]) -> None:
        leaf, array = self._wanted[names[0]], self._stored[names[0]]
        if type(leaf) is Cell:
            self._cells[leaf] = _tensor(array, leaf.device or self._device)
            return
        if isinstance(leaf, np.ndarray):
            new = array.read()
        elif is_cupy_array(leaf):
            new = _tensor(array, manager.gpus()[leaf.device.id]).cupy(copy=True)
        else:
            new = _tensor(array, self._device or leaf.device)
            new = new if views.acts_as_scalar(leaf) else views.as_array(new)
        if not self._in_place:
            self._loaded |= dict.fromkeys(names, new)
        elif is_tensor(leaf):
            self._writes.append(functools.partial(writes.write, leaf, new._value))
        else:
            self._writes.append(functools.partial(leaf.__setitem__, ..., new))

    def _rebuilt(self, node: Any, path: Path) -> Any:
        if isinstance(node, Stateful | Variable):
            return node
        if (parts := pytrees.branches_of(node, path)) is None:
            return (self._loaded if has_numbers(node) else self._stored)[name_of(path)]
        return pytrees.with_parts(node, {key: self._rebuilt(child, (*path, key)) for key, child in parts.items()})

    def apply(self, more: dict[Cell, Tensor]) -> None:
        # Only this step can fail, on an earlier update that has.
        cells = more | self._cells
        commit(list(cells), list(cells.values()))
        for write in self._writes:
            write()
        if problem := tree.key_difference(self._lacking, self._homeless):
            warn(f"{self._context} wholly: the file {problem}. All else has been restored.", RuntimeWarning)


def _as_arrays(slot: ArraySlot) -> Any:
    return dict.fromkeys(Generator(0)._cells(), slot.array) if slot.kind == "generator" else slot.array


def _is_same(one: Any, other: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and 0.0 from -0.0, and takes a NaN for itself."""
    if one is other or has_numbers(one) or has_numbers(other):
        return one is other
    if (parts := pytrees.parts_of(one)) is None or (others := pytrees.parts_of(other)) is None:
        return type(one) is type(other) and (one == other if type(one) is int else repr(one) == repr(other))
    return parts.keys() == others.keys() and all(_is_same(parts[key], others[key]) for key in parts)
