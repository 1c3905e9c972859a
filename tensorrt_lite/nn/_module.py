"""`Module`: an object whose variables are found by name."""

import copy
import inspect
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops import reductions
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.logic import cast, isnan
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.variable import Variable, commit
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from tensorrt_lite.nn._functions import as_flag
from tensorrt_lite.nn._parts import PLAIN, parts_in, rebinding


class Module(tree.Model, Stateful):
    """A subclass sets attributes in `__init__` and defines `forward`, which calling the module calls.

    Variables and modules are found in its attributes, and in lists, tuples, dicts, dataclasses and wrappers there.
    """

    training: bool
    _is_frozen: bool
    # The variables that `astype` keeps in at least single precision.
    _accumulators: tuple[str, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass need not call `super().__init__()`.
        module = super().__new__(cls)
        vars(module).update(training=True, _is_frozen=False)
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise ArgumentTypeError(f"{type(self).__name__} cannot be called, since it does not define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DTypeError(
            f"Expected numbers, got a module ({type(self).__name__}). Its variables change in place, so let a loop's "
            "body close over it. To keep gradients from it, call freeze(); for its numbers, state_dict()."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        own = {id(self), *[id(part) for _, part, _ in self._walk()]}
        with rebinding([vars(module) for module in self.modules().values()], own, memo):
            return copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined, no-any-return]

    def parameters(self) -> dict[str, Variable]:
        """The variables that are trainable and not frozen. A shared one is here once, under its first name."""
        found = [part for part in self._walk() if type(part[1]) is Variable and part[1].trainable]
        skipped = {id(variable) for _, variable, owner in found if owner._is_frozen}
        parameters = []
        for name, variable, _ in found:
            if id(variable) not in skipped and dtypes.is_differentiable(variable.dtype):
                parameters.append((name, variable))
                skipped.add(id(variable))
        return _by_name(parameters)

    def modules(self) -> "dict[str, Module]":
        """This module, whose name is empty, and all that are inside it."""
        found: dict[int, tuple[str, Module]] = {id(self): ("", self)}
        for name, part, _ in self._walk():
            if isinstance(part, Module):
                found.setdefault(id(part), (name, part))
        return _by_name(found.values())

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of every variable. A shared one is here under each of its names."""
        return {name: asarray(x, copy=True, device=x.device) for name, x in self._variables().items()}

    def load_state_dict(self, state: Mapping[str, TensorLike], *, strict: bool = True) -> None:
        """Assign to every variable, or to none. Without `strict`, names that only one side has are passed over."""
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(f"load_state_dict: expected a dict of tensors by name, got {type(state).__name__}.")
        # A file of `save` also has generators, which may be left out.
        variables, cells = self._variables(), self._cells()
        # One of a shared variable's names is enough.
        given = {id(variable) for name, variable in variables.items() if name in state}
        missing = [name for name, variable in variables.items() if id(variable) not in given]
        if strict and (problem := tree.key_difference(missing, [name for name in state if name not in cells])):
            raise ArgumentError(f"load_state_dict: the state {problem}. Pass strict=False to load the rest.")
        new: dict[Cell, tuple[str, Tensor]] = {}
        for name, cell in cells.items():
            if name in state:
                with Override(device=cell.device):
                    value = _fitted(name, state[name], cell)
                    new[cell] = name, _agreed(*new[cell], name, value) if cell in new else value
        commit(list(new), [value for _, value in new.values()])

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, or with False in evaluation mode."""
        return self._set_everywhere("training", as_flag("train", "mode", mode))

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def freeze(self) -> Self:
        """Leave this module's variables out of `parameters()`, and so out of gradients and new optimizers."""
        return self._set_everywhere("_is_frozen", True)

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_everywhere("_is_frozen", False)

    def to_device(self, device: str | Device) -> Self:
        """A replica on `device`, with variables of its own."""
        return self._converted(lambda x, _: x.to_device(device))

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
        for name, declared in inspect.signature(type(self).__init__).parameters.items():
            value = vars(self).get(name, declared.default)
            if name == "bias" and declared.default is True:
                value = value is not None and value is not False
            if (type(value) in PLAIN or type(value) is tuple) and repr(value) != repr(declared.default):
                settings += [] if any(parts_in(name, value)) else [f"{name}={value!r}"]
        return settings

    def _outline(self) -> list[tuple[str, Any]]:
        # A layer's settings already say what its variables are.
        shown = Module if type(self).__module__.startswith(__package__) else Module | Variable
        return [(name, part) for name, part in self._parts() if isinstance(part, shown)]

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """The tensors, modules and generators that this module holds itself."""
        for name, value in vars(self).items():
            if type(value) not in PLAIN:
                yield from parts_in(name, value)

    def _walk(self, prefix: str = "", above: tuple[int, ...] = ()) -> "list[tuple[str, Any, Module]]":
        """Every part at any depth, by each of its names and with its holder. A way back up is not followed."""
        above, found = (*above, id(self)), []
        for name, part in self._parts():
            if id(part) not in above:
                found.append((prefix + name, part, self))
                if type(part) is not Variable and isinstance(part, Module):
                    found += part._walk(f"{prefix}{name}.", above)
        return found

    def _variables(self) -> dict[str, Variable]:
        return _by_name((name, part) for name, part, _ in self._walk() if type(part) is Variable)

    def _cells(self) -> dict[str, Cell]:
        cells = [(name, variable._cell) for name, variable in self._variables().items()]
        for name, part, _ in self._walk():
            if isinstance(part, Stateful) and not isinstance(part, Module):
                cells += [(f"{name}.{inner}", cell) for inner, cell in part._cells().items()]
        return _by_name(cells)

    def _structural_attributes(self) -> list[str]:
        def matters(name: str, value: Any) -> bool:
            return value is None or any(type(part) is not Tensor for _, part in parts_in(name, value))

        return ["training", "_is_frozen", *[name for name, value in vars(self).items() if matters(name, value)]]

    def _set_everywhere(self, flag: str, value: bool) -> Self:
        for module in self.modules().values():
            vars(module)[flag] = value
        return self

    def _converted(self, convert: Callable[[Tensor, bool], Tensor]) -> Self:
        twins: dict[int, Any] = {}
        for name, part, owner in self._walk():
            if isinstance(part, Tensor) and id(part) not in twins:
                new = convert(part, name.rpartition(".")[2] in owner._accumulators)
                new = asarray(new, copy=True, device=new.device)
                twins[id(part)] = Variable(new, part.trainable, device=new.device) if type(part) is Variable else new
        return copy.deepcopy(self, twins)


def _in_words(part: Any) -> str:
    part = next(parts_in("", part, Module), ("", part))[1]
    return describe(part) if isinstance(part, Tensor) else getattr(part, "__name__", None) or repr(part)


def filled(shape: Shape, value: int, *, trainable: bool = True) -> Variable:
    return Variable(full(shape, value, dtype=dtypes.float32), trainable)


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, thing in pairs:
        if named.setdefault(name, thing) is not thing:
            raise ArgumentError(f"Two parts of a module have the name {name!r}. Rename one of the keys that spell it.")
    return named


def _agreed(first: str, value: Tensor, second: str, other: Tensor) -> Tensor:
    differs = reductions.any((value != other) & ~(isnan(value) & isnan(other)))
    problem = f"load_state_dict: {first} and {second} are one variable, but their values differ. Leave one out."
    return refusing(value, differs if current_scope().interpreter.is_tracing else bool(differs), problem)


def _fitted(name: str, given: TensorLike, cell: Cell) -> Tensor:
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
