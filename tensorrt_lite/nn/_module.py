"""`Module`: an object whose variables are found by name."""

import copy
import functools
import inspect
import numbers
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.arguments import parameters_of
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.stateful import AttributeName, Stateful
from tensorrt_lite._core.tensor import Tensor, TensorLike, is_tensor, wrap
from tensorrt_lite._core.value import Abstract
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.elementwise.logic import cast, isnan
from tensorrt_lite._ops.handles import views
from tensorrt_lite._ops.handles.variable import Variable, commit
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.guards.outside import is_array, is_same
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, GradientCutError, ShapeError, StateError
from tensorrt_lite.nn._copying import rebinding
from tensorrt_lite.nn._functions import as_flag
from tensorrt_lite.nn._reading import used_by
from tensorrt_lite.nn._traversal import (
    PLAIN,
    Held,
    Part,
    Search,
    Steps,
    attributes_of,
    ends_of,
    is_open,
    is_part,
    put,
    unwrapped,
)


class Skipped(NamedTuple):
    """The names that only the module has, and those that only the state has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(tree.Model, Stateful):
    """A subclass sets attributes in `__init__` and defines `forward`, which calling the module calls.

    Variables, tensors and modules are found in its attributes, and in the containers, functions and objects there.
    """

    training: bool
    _is_frozen: bool
    # What it held when it was last frozen. The flag is apart, since a traced step can set a flag at each call.
    # Pickles of the first release have the flag alone, and None stands for all.
    _frozen: tuple[Variable, ...] | None
    # Where in its containers variables have been seen. A write to a container cannot be seen as it happens.
    _variable_places: set[Steps]
    # The attributes that were given variables which it held already, as a state that starts from a learned one is.
    _second_names: set[str]
    # The variables that `astype` keeps in at least single precision.
    _accumulators: tuple[str, ...] = ()
    _bookkeeping = ("_variable_places", "_second_names")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass need not call `super().__init__()`.
        module = super().__new__(cls)
        vars(module).update(training=True, _is_frozen=False, _frozen=None, _variable_places=set(), _second_names=set())
        return module

    def __init__(self) -> None:
        pass

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise ArgumentTypeError(f"{type(self).__name__} cannot be called, since it does not define forward.")

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @entry_point
    def __setattr__(self, name: str, value: Any) -> None:
        old = attributes_of(self).get(name)
        is_second = name in self._second_names
        if type(old) is Variable and value is not None and not (is_second and self._holds_elsewhere(name, [old])):
            value = _in_place_of(old, value, f"{type(self).__name__}.{name}")
        before, after = _variables_in(name, old), _variables_in(name, value)
        if after and value is not old:
            is_second = self._holds_elsewhere(name, after.values())
            (self._second_names.add if is_second else self._second_names.discard)(name)
        self._variable_places.update(steps for steps in (*before, *after) if len(steps) > 1)
        super().__setattr__(name, value)

    def _holds_elsewhere(self, name: str, variables: Iterable[Variable]) -> bool:
        """Whether they are all its own, or its layers', by attributes other than `name` and the second names."""
        others = Module()
        vars(others).update(
            {key: x for key, x in attributes_of(self).items() if key not in {name, *self._second_names}}
        )
        return Search(others, is_thorough=False).met.keys() >= set(map(id, variables))

    @entry_point
    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DTypeError(
            f"Expected numbers, got a module ({type(self).__name__}). Its variables change in place, so let a loop's "
            "body close over it. To keep gradients from it, call freeze(); for its numbers, state_dict()."
        )

    @entry_point
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        search = Search(self)
        shadowed = {name.text: name.read() for name, user, _ in search.outside if name.is_on_self and user is self}
        for name, _, parts in search.outside:
            if not name.is_on_self and {id(x.thing) for x in parts} & set(map(id, self.parameters().values())):
                raise StateError(
                    f"A copy of this {type(self).__name__} would share {name.text}, which is trained and which its "
                    "code reads from outside it. Make that an attribute and read it from self, or freeze() it."
                )
        with rebinding(search, memo):
            twin: Self = copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
            vars(twin).update(copy.deepcopy(shadowed, memo))
        return twin

    @entry_point
    def parameters(self) -> dict[str, Variable]:
        """The variables that are trainable and not frozen. A shared one is here once, under its first name."""
        variables, skipped = [], set()
        for name, thing, owner, steps, _ in self._walk():
            if type(thing) is Variable:
                variables.append((name, thing))
                if len(steps) > 1:
                    owner._variable_places.add(steps)
                if owner._is_frozen and (owner._frozen is None or id(thing) in map(id, owner._frozen)):
                    skipped.add(id(thing))
            elif steps in owner._variable_places and not isinstance(thing, Stateful):
                if steps[0][1] in owner._second_names:
                    continue
                raise StateError(
                    f"{name} was a variable and is now a plain {type(thing).__name__}, which would not be trained. Use "
                    "the variable's assign, or put in a new Variable, with trainable=False if it is to stay as it is."
                )
        parameters = []
        for name, variable in variables:
            if id(variable) not in skipped and variable.trainable and dtypes.is_differentiable(variable.dtype):
                parameters.append((name, variable))
                skipped.add(id(variable))
        return _by_name(parameters)

    @entry_point
    def modules(self) -> "dict[str, Module]":
        """This module, whose name is empty, and all that are inside it."""
        found: dict[int, tuple[str, Module]] = {id(self): ("", self)}
        for name, thing, *_ in self._walk():
            if isinstance(thing, Module):
                found.setdefault(id(thing), (name, thing))
        return _by_name(found.values())

    @entry_point
    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of every variable, tensor and array. A shared one is here under each of its names."""
        state = _by_name([*self._variables().items(), *self._attributes().items()])
        # An array is a constant of a traced call, and as a tensor would have no numbers to load into another.
        is_tracing = current_scope().interpreter.is_tracing
        return {
            name: x.copy() if is_tracing and is_array(x) else asarray(x, copy=True, device=_device_of(x))
            for name, x in state.items()
        }

    @entry_point
    def load_state_dict(self, state: Mapping[str, TensorLike], *, strict: bool = True) -> Skipped:
        """Assign to every variable, or to none. Without `strict`, names that only one side has are passed over.

        The result lists those as `missing_keys` and `unexpected_keys`. A plain tensor or array may always be missing.
        """
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(f"load_state_dict: expected a dict of tensors by name, got {type(state).__name__}.")
        # A file of `save` also has generators, which may be left out.
        variables, cells = self._variables(), self._cells()
        # One of a shared variable's names is enough.
        given = {id(variable) for name, variable in variables.items() if name in state}
        missing = [name for name, variable in variables.items() if id(variable) not in given]
        writes, extra = self._plan_attributes({name: x for name, x in state.items() if name not in cells})
        if strict and (problem := tree.key_difference(missing, [x for x in extra if type(x) is not AttributeName])):
            raise ArgumentError(f"load_state_dict: the state {problem}. Pass strict=False to load the rest.")
        missing += [str(name) for name in self._attributes() if name not in state]
        new: dict[Cell, tuple[str, Tensor]] = {}
        for name, cell in cells.items():
            if name in state:
                with Override(device=cell.device):
                    value = _fitted(name, state[name], cell)
                    new[cell] = name, _agreed(*new[cell], name, value) if cell in new else value
        commit(list(new), [value for _, value in new.values()])
        for write in writes:
            write()
        return Skipped(missing, extra)

    @entry_point
    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, or with False in evaluation mode."""
        return self._set_everywhere("training", as_flag("train", "mode", mode))

    @entry_point
    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    @entry_point
    def freeze(self) -> Self:
        """Leave the variables that this module has now out of `parameters()`, and so out of training."""
        for module in self.modules().values():
            held = tuple(x.thing for x in module._walk() if x.owner is module and type(x.thing) is Variable)
            if not is_same(module._frozen, held):
                vars(module)["_frozen"] = held
        return self._set_everywhere("_is_frozen", True)

    @entry_point
    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_everywhere("_is_frozen", False)

    @entry_point
    def to_device(self, device: str | Device) -> Self:
        """A replica on `device`, with variables of its own."""
        return self._converted(lambda x, _: x.to_device(device))

    @entry_point
    def astype(self, dtype: Any) -> Self:
        """A copy whose real floats have `dtype`."""
        if not dtypes.is_float(target := dtypes.as_dtype(dtype)):
            raise DTypeError(f"astype: a module's dtype must be a float, got {target}.")

        def convert(x: Tensor, accumulates: bool) -> Tensor:
            wanted = dtypes.accumulator(target) if accumulates else target
            return cast(x, wanted if dtypes.is_float(x.dtype) else x.dtype, x.device)

        return self._converted(convert)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [f"{name}: {_in_words(part)}" for name, part in self._outline()]
        body = "\n" + textwrap.indent("\n".join(lines), "  ") + "\n" if lines else ""
        return f"{type(self).__name__}({', '.join(self._settings())}{body})"

    def _settings(self) -> list[str]:
        """The constructor's arguments that are kept under their own names, unless they are the defaults."""
        settings = []
        for name, declared in parameters_of(type(self).__init__).items():
            value = vars(self).get(name, declared.default)
            if name == "bias" and declared.default is True:
                value = value is not None and value is not False
            if (type(value) in PLAIN or type(value) is tuple) and repr(value) != repr(declared.default):
                settings += [] if any(map(is_part, ends_of(value))) else [f"{name}={value!r}"]
        return settings

    def _outline(self) -> list[tuple[str, Any]]:
        # A layer's settings already say what its variables are.
        shown = Module if type(self).__module__.startswith(__package__) else Module | Variable
        return [(x.name, x.thing) for x in self._walk() if x.owner is self and isinstance(x.thing, shown)]

    def _held(self) -> list[Held]:
        """What its own attributes hold."""
        held, skipped = attributes_of(self).items(), ("_frozen", *self._bookkeeping)
        return [(name, ((True, name),), x) for name, x in held if type(x) not in PLAIN and name not in skipped]

    def _walk(self) -> list[Part]:
        """Every part at any depth. A way back up is not followed."""
        return Search(self).parts

    def _variables(self) -> dict[str, Variable]:
        return _by_name(part[:2] for part in self._walk() if type(part.thing) is Variable)

    def _cells(self) -> dict[str, Cell]:
        cells = [(name, variable._cell) for name, variable in self._variables().items()]
        for name, thing, *_ in self._walk():
            if isinstance(thing, Stateful) and not isinstance(thing, Module):
                cells += [(f"{name}.{inner}", cell) for inner, cell in thing._cells().items()]
        return _by_name(cells)

    def _indirect_cells(self) -> set[Cell]:
        cells: set[Cell] = set()
        for part in self._walk():
            if type(part.thing) is Variable and part.is_indirect:
                cells.add(part.thing._cell)
            elif isinstance(part.thing, Stateful) and not isinstance(part.thing, Module):
                cells.update(part.thing._cells().values() if part.is_indirect else part.thing._indirect_cells())
        return cells

    def _attributes(self) -> dict[AttributeName, Any]:
        return _by_name((AttributeName(part.name), part.thing) for part in self._walk() if _is_saved(part.thing))

    def _plan_attributes(self, state: Mapping[str, Any]) -> tuple[list[Callable[[], None]], list[str]]:
        """An attribute is replaced and not written to, since it may be the caller's data, as a kept input is."""
        parts, modules = {part.name: part for part in self._walk() if _is_data(part.thing)}, self.modules()
        writes: list[Callable[[], None]] = []
        homeless: list[str] = []
        for name, given in state.items():
            if name in parts:
                _, old, owner, steps, _ = parts[name]
                with Override(**{"interpreter": EAGER} if is_array(old) and is_array(given) else {}):
                    new = _like(name, given, old)
                if is_tensor(old) and current_scope().interpreter.is_tracing:
                    writes.append(functools.partial(old.__setitem__, ..., new))
                else:
                    writes.append(functools.partial(put, owner, steps, new))
            elif type(name) is AttributeName and (add := _adder(modules, name)):
                writes.append(functools.partial(add, _like(name, given, None)))
            else:
                homeless.append(name)
        return writes, homeless

    def _reads_from_outside(self) -> tuple[int, ...]:
        return () if type(self).__module__.startswith(__package__) else tuple(id(x) for _, x in used_by(self))

    _looks_into = staticmethod(is_open)

    def _set_everywhere(self, flag: str, value: bool) -> Self:
        for module in self.modules().values():
            vars(module)[flag] = value
        return self

    def _converted(self, convert: Callable[[Tensor, bool], Tensor]) -> Self:
        twins: dict[int, Any] = {}
        for name, part, owner, *_ in self._walk():
            if isinstance(part, Tensor) and id(part) not in twins:
                new = convert(part, name.rpartition(".")[2] in owner._accumulators)
                new = asarray(new, copy=True, device=new.device)
                twins[id(part)] = Variable(new, part.trainable, device=new.device) if type(part) is Variable else new
        return copy.deepcopy(self, twins)


def _in_words(part: Any) -> str:
    part = inner if isinstance(inner := unwrapped(part), Module) else part
    return describe(part) if isinstance(part, Tensor) else getattr(part, "__name__", None) or repr(part)


def filled(shape: Shape, value: int, *, trainable: bool = True) -> Variable:
    return Variable(full(shape, value, dtype=dtypes.float32), trainable)


def _variables_in(name: str, holder: Any) -> dict[Steps, Variable]:
    """Those that an attribute is or holds, outside any layer."""
    if type(holder) is Variable:
        return {((True, name),): holder}
    # The layers of a set may yet be given other names.
    if type(holder) in PLAIN or is_part(holder) or inspect.isroutine(holder) or isinstance(holder, set | frozenset):
        return {}
    if type(holder) in (tuple, list) and set(map(type, holder)) - PLAIN <= {Tensor}:
        return {}
    probe = Module()
    vars(probe)[name] = holder
    return {part.steps: part.thing for part in probe._walk() if part.owner is probe and type(part.thing) is Variable}


def _in_place_of(old: Variable, value: Any, where: str) -> Any:
    """What an attribute that holds a variable is set to. Numbers go into the variable, which is still trained."""
    if value is old and old._set_as == where:
        raise StateError(
            f"{where} is put back, but the numbers that were set in its place went into this very variable. To swap "
            "weights for a while, keep state_dict() and give it to load_state_dict."
        )
    if isinstance(value, list | tuple) and value and all(map(is_tensor, ends_of(value))):
        value = asarray(value)
    if not (_is_data(value) or isinstance(value, numbers.Number | np.generic)):
        return value
    if is_tensor(value) and current_scope().interpreter.is_differentiating(value._value):
        raise GradientCutError(
            f"{where} is a variable, and is set to a tensor that is being differentiated. To update the variable, "
            "do so outside the derivative. To compute with the tensor in its place, del the attribute first."
        )
    if getattr(value, "shape", ()) not in (old.shape, ()):
        old = Variable(full(value.shape, 0, dtype=old.dtype, device=old.device), old.trainable, device=old.device)
    old.assign(value)._set_as = where
    return old


def _is_data(thing: Any) -> bool:
    return is_tensor(thing) or is_array(thing)


def _is_saved(thing: Any) -> bool:
    if is_tensor(thing):
        # One that a traced call has left behind has no numbers.
        return not isinstance(thing._value.data, Abstract)
    return is_array(thing) and thing.dtype.name in dtypes.NAMES and not hasattr(thing, "_mask")


def _device_of(thing: Any) -> Device | None:
    return thing.device if isinstance(thing, Tensor) else None


def _like(name: str, given: TensorLike, old: Any) -> Any:
    """`given` as the kind of thing that `old` is. What was saved as an attribute may have another shape."""
    if old is None or not _is_saved(old):
        return asarray(given, copy=True)
    home = asarray(old)
    with Override(device=home.device):
        if type(name) is AttributeName:
            new = given.to_device(home.device) if isinstance(given, Tensor) else asarray(given)
            new = cast(new, home.dtype) if dtypes.kind(new.dtype) == dtypes.kind(home.dtype) else new
        else:
            new = _fitted(name, given, home)
        new = asarray(new, copy=True)
    if is_tensor(old):
        return wrap(new._value) if views.acts_as_scalar(old) and not new.shape else new
    return new.numpy() if isinstance(old, np.ndarray) else new.cupy()


def _adder(modules: "dict[str, Module]", name: str) -> Callable[[Any], None] | None:
    """How to add an attribute that a module has yet to get, or an item to a list that it has yet to fill."""
    path, _, key = name.rpartition(".")
    if path in modules and key.isidentifier() and getattr(modules[path], key, None) is None:
        return functools.partial(object.__setattr__, modules[path], key)
    path, _, attribute = path.rpartition(".")
    held = vars(modules[path]).get(attribute) if path in modules else None
    return held.append if type(held) is list and key.isdecimal() and all(map(_is_data, held)) else None


def _by_name(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    named: dict[Any, Any] = {}
    for name, thing in pairs:
        if named.setdefault(name, thing) is not thing:
            raise ArgumentError(f"Two parts of a module have the name {name!r}. Rename one of the keys that spell it.")
    return named


def _agreed(first: str, value: Tensor, second: str, other: Tensor) -> Tensor:
    differs = reductions.any((value != other) & ~(isnan(value) & isnan(other)))
    problem = f"load_state_dict: {first} and {second} are one variable, but their values differ. Leave one out."
    return refusing(value, differs if current_scope().interpreter.is_tracing else bool(differs), problem)


def _fitted(name: str, given: TensorLike, cell: Cell | Tensor) -> Tensor:
    try:
        value = given.to_device(cell.device) if isinstance(given, Tensor) and cell.device else asarray(given)
    except DTypeError as error:
        raise DTypeError(f"load_state_dict: {name}: {error}") from None
    problem = f"load_state_dict: {name} is {describe(cell)}, but the state has {describe(value)}."
    if value.shape != cell.shape:
        raise ShapeError(problem)
    if dtypes.kind(value.dtype) != dtypes.kind(cell.dtype):
        raise DTypeError(f"{problem} Convert it first.")
    return cast(value, cell.dtype)
