"""Optimizers. A step updates all of its variables or none, and traces into a few fused kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, ValuesView
from typing import Any, TypeAlias, final

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import as_tensor, copy_value
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops.arithmetic import imag, real
from tensorrt_lite._ops.creation import asarray, zeros
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.transcendental import sqrt
from tensorrt_lite._ops.variable import Variable, commit
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError

__all__ = ["SGD", "Adam"]

# Maps the number of steps taken so far, an int64 tensor, to a learning rate.
Schedule: TypeAlias = Callable[[Tensor], TensorLike]


def _checked_rate(lr: float) -> float:
    _check_range("lr", lr, 0, float("inf"))
    return lr


class _Optimizer(ABC):
    # What a traced step depends on besides variables, for its guards to follow.
    _python_state = ("_schedule",)

    def __init__(self, params: Any, lr: float | Schedule) -> None:
        params = list(params) if isinstance(params, Iterator | ValuesView) else params
        self._params, self._structure = tree.flatten(params)
        self._names = tree.leaf_paths(self._structure, "params")
        if not self._params:
            raise ArgumentError(f"{type(self).__name__}: there are no variables to optimize.")
        for name, param in zip(self._names, self._params, strict=True):
            if not isinstance(param, Variable):
                raise ArgumentTypeError(f"{name} is a {type(param).__name__}. Wrap it in Variable to optimize it.")
            if not dtypes.is_differentiable(param.dtype):
                raise DTypeError(f"{name} is {describe(param)}. Only floats and complex numbers can be optimized.")
        if len(set(map(id, self._params))) != len(self._params):
            raise ArgumentError(f"{type(self).__name__}: a variable is listed twice. List a shared one once.")
        home = self._params[0].device
        self._steps = Variable(0, trainable=False, device=home)
        # A variable, so that changing the rate does not trace a step again.
        self._rate = Variable(0.0 if callable(lr) else _checked_rate(lr), trainable=False, dtype=float, device=home)
        self._schedule = lr if callable(lr) else None
        self._slots = [self._make_slots(param) for param in self._params]

    @property
    def lr(self) -> float | Schedule:
        """The learning rate or its schedule. It can be set between steps."""
        return self._schedule or self._rate.item()

    @lr.setter
    def lr(self, lr: float | Schedule) -> None:
        if not callable(lr):
            self._rate.assign(_checked_rate(lr))
        self._schedule = lr if callable(lr) else None

    def update(self, grads: Any) -> None:
        """Take a step. `grads` is nested as `params` is; a variable whose gradient is None is left alone."""
        gradients = [g if g is None else as_tensor(g) for g in tree.flatten_like(self._structure, grads, "grads")]
        for name, param, g in zip(self._names, self._params, gradients, strict=True):
            if g is not None and g.shape != param.shape:
                raise ShapeError(f"update: {name} has shape {param.shape}, but its gradient has {g.shape}.")
        variables = [self._steps, *self._params, *[slot for slots in self._slots for slot in slots]]
        with Locked([variable._cell for variable in variables]):
            with Override(device=self._steps.device):
                updates: dict[Cell, Tensor] = {self._steps._cell: self._steps + 1}
                rate = asarray(self._rate if self._schedule is None else self._schedule(asarray(self._steps)))
            if rate.shape:
                raise ShapeError(f"update: the schedule must give one learning rate, got {describe(rate)}.")
            rates: dict[tuple[Device, dtypes.DType], Tensor] = {}
            for param, slots, g in zip(self._params, self._slots, gradients, strict=True):
                if g is None:
                    continue
                wide = dtypes.accumulator(param.dtype)
                with Override(device=param.device):
                    if (key := (param.device, dtypes.real_part(wide))) not in rates:
                        rates[key] = cast(wrap(copy_value(rate._value, param.device)), key[1])
                    new = self._step(cast(wrap(param._value), wide), cast(g, wide), rates[key], slots)
                    for variable, value in zip((param, *slots), new, strict=True):
                        updates[variable._cell] = cast(value, variable.dtype)
            commit(list(updates), list(updates.values()))

    @abstractmethod
    def _make_slots(self, param: Variable) -> list[Variable]:
        """The state that is kept for one parameter."""

    @abstractmethod
    def _step(self, param: Tensor, g: Tensor, rate: Tensor, slots: list[Variable]) -> list[Tensor]:
        """The new values of the parameter and of its slots."""


def _slot(param: Variable, shape: tuple[int, ...], dtype: dtypes.DType) -> Variable:
    return Variable(zeros(shape, dtype=dtypes.accumulator(dtype), device=param.device), False, device=param.device)


def _check_range(name: str, value: Any, low: float, below: float) -> None:
    if not isinstance(value, Tensor) and not low <= value < below:
        raise ArgumentError(f"{name} must be at least {low} and less than {below}, got {value}.")


@final
class SGD(_Optimizer):
    """Gradient descent. With momentum, `velocity = momentum * velocity + g` takes the place of `g`."""

    def __init__(self, params: Any, lr: float | Schedule, *, momentum: float = 0.0) -> None:
        _check_range("momentum", momentum, 0, 1)
        self._momentum = float(momentum)
        super().__init__(params, lr)

    def _make_slots(self, param: Variable) -> list[Variable]:
        return [_slot(param, param.shape, param.dtype)] if self._momentum else []

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, slots: list[Variable]) -> list[Tensor]:
        if not slots:
            return [param - rate * g]
        velocity = self._momentum * slots[0] + g
        return [param - rate * velocity, velocity]


@final
class Adam(_Optimizer):
    """Adam (Kingma and Ba, 2015), with PyTorch's defaults."""

    def __init__(
        self, params: Any, lr: float | Schedule = 1e-3, *, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        for beta in betas:
            _check_range("betas", beta, 0, 1)
        _check_range("eps", eps, 0, float("inf"))
        self._first_decay, self._second_decay = map(float, betas)
        self._eps = float(eps)
        super().__init__(params, lr)

    def _make_slots(self, param: Variable) -> list[Variable]:
        # Each parameter counts its own steps, since some steps may leave it alone.
        moments = [_slot(param, param.shape, param.dtype) for _ in range(2)]
        return [*moments, _slot(param, (), dtypes.float64)]

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, slots: list[Variable]) -> list[Tensor]:
        first = self._first_decay * slots[0] + (1 - self._first_decay) * g
        second = self._second_decay * slots[1] + (1 - self._second_decay) * _by_parts(lambda x: x * x, g)
        count = slots[2] + 1
        step_size = rate / cast(1 - self._first_decay**count, rate.dtype)
        correction = cast(1 / sqrt(1 - self._second_decay**count), rate.dtype)
        direction = _by_parts(lambda mean, power: mean / (sqrt(power) * correction + self._eps), first, second)
        return [param - step_size * direction, first, second, count]


def _by_parts(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Treat a complex number as two real ones."""
    if tensors[0].dtype.kind != "c":
        return function(*tensors)
    return function(*map(real, tensors)) + 1j * function(*map(imag, tensors))


expose(globals())
