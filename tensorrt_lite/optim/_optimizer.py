"""What all optimizers share: their variables, and a step that changes all of them or none."""

import functools
import math
import numbers
import operator
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, ValuesView
from typing import Any, ClassVar, TypeAlias

from tensorrt_lite._autodiff.labels import owners_in
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.arguments import Tunable
from tensorrt_lite._base.shapes import Spec, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._compiler.recipes import Recipe, work_limit
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import as_tensor, copy_value
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import asarray, zeros
from tensorrt_lite._ops.elementwise.arithmetic import from_parts, imag, real
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError

# Maps the number of steps taken so far, an int64 tensor, to a learning rate.
Schedule: TypeAlias = Callable[[Tensor], TensorLike]
# Says from a parameter's name and its variable whether it is exempt from weight decay.
Exemption: TypeAlias = Callable[[str, Variable], bool]
Slots: TypeAlias = dict[str, Variable]
State: TypeAlias = dict[str, Tensor]
Keys: TypeAlias = tuple[str, ...]

_CELL = operator.attrgetter("_cell")


def in_range(name: str, value: Any, low: float = 0, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real | Tensor):
        raise ArgumentTypeError(f"{name} must be a number, got {type(value).__name__}.")
    if not low <= (number := float(value)) < below:
        raise ArgumentError(f"{name} must be at least {low} and less than {below}, got {value}.")
    return number


def _checked_rate(lr: Any) -> Any:
    """As it is given, so that a traced step can set it from a tensor or from a float argument."""
    if isinstance(lr, Variable):
        raise ArgumentTypeError("lr would not follow a variable. Set optimizer.lr, or pass `lambda step: variable`.")
    if not isinstance(lr, Tensor):
        return lr if isinstance(lr, float) and 0 <= lr < math.inf else in_range("lr", lr)
    if lr.shape:
        raise ShapeError(f"lr must be one number, got {describe(lr)}.")
    is_wrong = ~((lr >= 0) & (lr < math.inf))
    is_tracing = current_scope().interpreter.is_tracing
    return refusing(lr, is_wrong if is_tracing else bool(is_wrong), "lr must be at least 0 and finite.")


def moved(x: Tensor, device: Device | None) -> Tensor:
    """A scalar that all parameters share goes to each one's device, whatever the copy policy."""
    return x if x.device is device else wrap(copy_value(x._value, device))


def by_parts(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Treat a complex number as two real ones."""
    if tensors[0].dtype.kind != "c":
        return function(*tensors)
    return from_parts(function(*map(real, tensors)), function(*map(imag, tensors)))


def widened(x: Tensor) -> Tensor:
    return cast(x, dtypes.accumulator(x.dtype))


def combined(
    measure: Callable[[Tensor], Tensor], join: Callable[[Tensor, Tensor], Tensor], tensors: list[Tensor], home: Device
) -> Tensor:
    """Measure each tensor where it lies, and join the results on `home`."""
    parts = []
    for x in tensors:
        with Override(device=x.device):
            parts.append(moved(measure(x), home))
    with Override(device=home):
        return functools.reduce(join, parts)


def _checked_exemption(name: str, exemption: Any) -> Any:
    if exemption is not None and not callable(exemption):
        raise ArgumentTypeError(f"{name} is a function of a name and a variable, got {type(exemption).__name__}.")
    return exemption


def _counted(steps: Tensor) -> list[Tensor]:
    return [steps + 1]


def _rate_for(dtype: dtypes.DType, rate: Tensor) -> list[Tensor]:
    return [cast(rate, dtypes.real_part(dtypes.accumulator(dtype)))]


def _is_among(names: set[str], name: str, _: Variable) -> bool:
    return name in names


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """From a pickle of the first release, whose optimizers held a fixed list of variables."""
    nest = tree.unflatten(old["_structure"], old["_params"])
    state: dict[str, Any] = old | {"_nest": nest, "_settings": [], "_is_flat": False}
    keys = state.pop("_keys")
    exempt = {".".join(path) for path, decay in zip(keys, old["_decays"], strict=True) if decay < max(old["_decays"])}
    state.update(weight_decay=max(old["_decays"]), no_decay=functools.partial(_is_among, exempt) if exempt else None)
    if "_first_decay" in state:
        state["betas"] = state.pop("_first_decay"), state.pop("_second_decay")
    return state | {"_known": list(zip(old["_params"], zip(keys, old["_slots"], strict=True), strict=True))}


class Optimizer(Tunable, Stateful):
    """It follows the pytree that it is given: its parameters are those that the pytree has at each step."""

    weight_decay: float
    no_decay: Exemption | None
    _checks: ClassVar = {"weight_decay": in_range, "no_decay": _checked_exemption}
    _pickled_as: ClassVar = {"_momentum": "momentum", "_nesterov": "nesterov", "_eps": "eps"}
    # What a traced step depends on besides variables, for its guards to follow.
    _python_state: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._python_state = ("_schedule", "_nest", *cls._checks)

    @entry_point
    def __init__(self, params: Any, lr: float | Schedule, weight_decay: float, no_decay: Exemption | None) -> None:
        self._nest = list(params) if isinstance(params, Iterator | ValuesView) else params
        self.weight_decay, self.no_decay = weight_decay, no_decay
        # A variable keeps its slots for as long as it lives, also while it is frozen.
        self._known: weakref.WeakKeyDictionary[Cell, tuple[Keys, Slots]] = weakref.WeakKeyDictionary()
        self._params: list[Variable] = []
        self._structure: tree.Structure = None
        self._settings: list[Any] = []
        self._take_up(*tree.flatten(tree.opened(self._nest)))
        self._check_not_empty()
        home = self._params[0].device
        self._steps = Variable(0, trainable=False, device=home)
        # A variable, so that changing the rate does not trace a step again.
        self._rate = Variable(0.0 if callable(lr) else _checked_rate(lr), trainable=False, dtype=float, device=home)
        self._schedule = lr if callable(lr) else None

    def __getstate__(self) -> dict[str, Any]:
        known = [(cell.handle(), known) for cell, known in self._known.items()]
        return {name: x for name, x in vars(self).items() if name != "_recipes"} | {"_known": known}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "_known" in state else _upgraded(state)
        known = {variable._cell: known for variable, known in state["_known"] if variable is not None}
        super().__setstate__(state | {"_known": weakref.WeakKeyDictionary(known), "_recipes": {}})

    def _current_settings(self) -> list[Any]:
        return list(map(vars(self).get, self._checks))

    def _follow(self) -> None:
        """Catch up with changes to the pytree and to the settings."""
        params, structure = tree.flatten(self._nest)
        if set(map(type, params)) != {Variable}:
            params, structure = tree.flatten(tree.opened(self._nest))
        is_same = structure == self._structure and all(map(operator.is_, params, self._params))
        if not is_same or self._current_settings() != self._settings:
            # New slots are there for good, whatever becomes of a trace that is under way.
            with Override(interpreter=EAGER):
                self._take_up(params, structure)

    def _take_up(self, params: list[Any], structure: tree.Structure) -> None:
        paths, keys = tree.leaf_paths(structure, "params"), [tuple(map(str, x)) for x in tree.leaf_keys(structure)]
        for path, param in zip(paths, params, strict=True):
            if not isinstance(param, Variable):
                raise ArgumentTypeError(f"{path} is a {type(param).__name__}. Wrap it in Variable to optimize it.")
            if not dtypes.is_differentiable(param.dtype):
                raise DTypeError(f"{path} is {describe(param)}. Only floats and complex numbers can be optimized.")
        if len(set(map(id, params))) != len(params):
            raise ArgumentError(f"{type(self).__name__}: a variable is listed twice. List a shared one once.")
        named, exempt = list(zip(keys, params, strict=True)), self.no_decay
        self._decays = [0.0 if exempt and exempt(".".join(keys), x) else self.weight_decay for keys, x in named]
        self._slots = [self._slots_of(*pair) for pair in named]
        self._recipes: dict[Any, Recipe] = {}
        self._is_flat = structure is not None and structure[0] is dict and not any(structure[2])
        self._paths, self._params, self._structure, self._settings = paths, params, structure, self._current_settings()

    def _slots_of(self, keys: Keys, param: Variable) -> Slots:
        slots, device = self._known.get(param._cell, ((), {}))[1], param.device
        for name, (shape, dtype) in self._slot_specs(param).items():
            if name not in slots:
                blank = zeros(shape, dtype=dtypes.accumulator(dtype), device=device)
                slots[name] = Variable(blank, False, device=device)
        if dtypes.is_half(param.dtype) and "master" not in slots:
            # A master that differs from its parameter gives way to it, so zeros do for one that has no numbers yet.
            first = zeros(param.shape, device=device) if param._cell.is_empty else param
            slots["master"] = Variable(first, False, dtype=dtypes.float32, device=device)
        self._known[param._cell] = keys, slots
        return slots

    def _check_not_empty(self) -> None:
        if not self._params:
            raise ArgumentError(f"{type(self).__name__}: there are no variables to optimize.")

    @property
    def lr(self) -> float | Schedule:
        """The learning rate or its schedule. It can be set between steps."""
        return self._schedule or self._rate.item()

    @lr.setter
    @entry_point
    def lr(self, lr: float | Schedule) -> None:
        if not callable(lr):
            self._rate.assign(_checked_rate(lr))
        self._schedule = lr if callable(lr) else None

    @property
    def step_count(self) -> Tensor:
        """The number of steps taken so far."""
        return wrap(self._steps._value)

    @entry_point
    def update(self, grads: Any) -> None:
        """Take a step. `grads` is nested as `params` is now; a variable whose gradient is None is left alone."""
        gradients = self._gradients(grads)
        Locked(self._written()).call(self._take_step, gradients)

    def _take_step(self, gradients: list[Tensor | None]) -> None:
        scope, updates = current_scope(), self._updates(gradients)
        scope.interpreter.write(list(updates), list(updates.values()), scope)

    def _gradients(self, grads: Any) -> list[Tensor | None]:
        """One for each parameter."""
        # Labels that name just these parameters spare a walk through the modules.
        owners = [getattr(name, "owners", None) for name in grads] if type(grads) is dict and self._is_flat else None
        is_labelled = owners and owners == [(x._cell.serial,) for x in self._params]
        is_current = is_labelled and self._current_settings() == self._settings
        leaves = list(grads.values()) if is_current else self._matched(grads)
        gradients = [g if g is None or type(g) is Tensor else as_tensor(g) for g in leaves]
        for path, param, g in zip(self._paths, self._params, gradients, strict=True):
            if g is not None and g.shape != param._cell.shape:
                raise ShapeError(f"update: {path} has shape {param.shape}, but its gradient has {g.shape}.")
        return gradients

    def _matched(self, grads: Any) -> list[Any]:
        self._follow()
        self._check_not_empty()
        try:
            leaves = tree.flatten_like(self._structure, grads, "grads")
        except ArgumentError as error:
            raise ArgumentError(
                f"update: {error} Pass what grad gives for the optimizer's params. To follow layers that are frozen, "
                "added or replaced, an optimizer needs the module, and not its parameters()."
            ) from None
        for path, param, owners in zip(self._paths, self._params, owners_in(self._structure, grads), strict=True):
            if owners and param._cell.serial not in owners:
                raise ArgumentError(
                    f"update: the gradient for {path} was taken for another variable: of a copy, of another model, or "
                    "one that has been replaced. Make the optimizer from the module that you differentiate. To apply "
                    "another's gradients on purpose, pass {str(name): g for name, g in grads.items()}, or in a list "
                    "their copies."
                )
        return leaves

    def _written(self) -> list[Cell]:
        return [x._cell for x in (self._steps, *self._params, *[x for slots in self._slots for x in slots.values()])]

    def _updates(self, gradients: list[Tensor | None]) -> dict[Cell, Value]:
        """The new values of the variables that a step changes. Nothing is written yet."""
        read, limit, steps = current_scope().interpreter.read, work_limit(), self._steps._cell
        updates = {steps: self._compute(limit, _counted, (), [read(steps)])[0]}
        rate = wrap(read(self._rate._cell)) if self._schedule is None else self._scheduled_rate(self._schedule)
        rates: dict[tuple[Device | None, dtypes.DType], Value] = {}
        for param, slots, decay, g in zip(self._params, self._slots, self._decays, gradients, strict=True):
            if g is None:
                continue
            cell = param._cell
            if (kind := (cell.device, cell.dtype)) not in rates:
                (rates[kind],) = self._compute(limit, _rate_for, (cell.dtype,), [moved(rate, cell.device)._value])
            state = list(map(_CELL, slots.values()))
            given = [read(cell), g._value, rates[kind], *map(read, state)]
            new = self._compute(limit, self._step_in_own_dtype, (decay, tuple(slots)), given)
            updates.update(zip((cell, *state), new, strict=True))
        return updates

    def _scheduled_rate(self, schedule: Schedule) -> Tensor:
        with Override(device=self._steps.device):
            rate = asarray(schedule(asarray(self._steps)))
        if rate.shape:
            raise ShapeError(f"update: the schedule must give one learning rate, got {describe(rate)}.")
        return rate

    def _compute(
        self, limit: int, code: Callable[..., list[Tensor]], settings: tuple[Any, ...], given: list[Value]
    ) -> list[Value]:
        """`code(*settings, *given)` where the first value lies, by a recipe if one may stand in."""
        first = given[0]
        device: Any = first.device
        # Only the second, a gradient, may lie elsewhere or have a dtype that the first does not settle.
        other = given[len(given) > 1]
        if limit and device._is_host and other.device is first.device:
            key = code.__name__, settings, first.data.shape, first.data.dtype, other.data.dtype
            recipe = self._recipes.get(key) or self._recipes.setdefault(key, Recipe("update"))
            if recipe.is_due():
                recipe.write(functools.partial(code, *settings), given, device)
            if (results := recipe.attempt(given, device, limit, may_queue=True)) is not None:
                return results
        with Override(device=device):
            return [x._value for x in code(*settings, *map(wrap, given))]

    def _step_in_own_dtype(
        self, decay: float, names: tuple[str, ...], param: Tensor, g: Tensor, rate: Tensor, *state: Tensor
    ) -> list[Tensor]:
        """The new values of a parameter and of its slots, which have these names."""
        wide, slots = dtypes.accumulator(param.dtype), dict(zip(names, state, strict=True))
        old = cast(param, wide)
        if "master" in slots:
            # Where the parameter has been assigned to since the last step, that wins.
            old = where(cast(slots["master"], param.dtype) == param, slots["master"], old)
        new, changed = self._step(old, cast(g, wide), rate, decay, slots)
        changed = slots | changed | {"master": new}
        return [cast(new, param.dtype), *[changed[name] for name in names]]

    def _modules(self) -> list[Any]:
        return [leaf for leaf in tree.flatten(self._nest)[0] if isinstance(leaf, tree.Model)]

    def _cells(self) -> dict[str, Cell]:
        self._follow()
        cells = {"step_count": self._steps._cell} | ({} if self._schedule else {"lr": self._rate._cell})
        for keys, slots in [self._known[param._cell] for param in self._params]:
            for kind, slot in slots.items():
                if cells.setdefault(".".join((kind, *keys)), slot._cell) is not slot._cell:
                    raise ArgumentError(f"Two of an optimizer's parameters are named {'.'.join(keys)!r}. Rename one.")
        # One that has been frozen may be unfrozen.
        for variable in [x for module in self._modules() for x in module._variables().values()]:
            keys, slots = self._known.get(variable._cell, ((), {}))
            for kind, slot in slots.items():
                cells.setdefault(".".join((kind, *keys)), slot._cell)
        return cells

    def _indirect_cells(self) -> set[Cell]:
        cells = [cell for module in self._modules() for cell in module._indirect_cells() if cell in self._known]
        return {slot._cell for cell in cells for slot in self._known[cell][1].values()}

    @abstractmethod
    def _slot_specs(self, param: Variable) -> dict[str, Spec]:
        """The state that is kept for one parameter. Checkpoints hold these names."""

    @abstractmethod
    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        """The new values of the parameter and of its slots."""
