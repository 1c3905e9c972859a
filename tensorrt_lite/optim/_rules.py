"""The update rules, which are PyTorch's."""

from typing import Any, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.mean_squares import add_square, root_of_mean
from tensorrt_lite._ops.transcendental import sqrt
from tensorrt_lite._ops.variable import Variable
from tensorrt_lite.errors import ArgumentError
from tensorrt_lite.optim._optimizer import Exemption, Optimizer, Schedule, Slots, State, by_parts, in_range, new_slot


@final
class SGD(Optimizer):
    """Gradient descent. With momentum, `velocity = momentum * velocity + g` takes the place of `g`.

    `weight_decay` times the parameter is added to `g`, unless `no_decay(name, variable)` is true.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Schedule,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        no_decay: Exemption | None = None,
    ) -> None:
        self._momentum, self._nesterov = in_range("momentum", momentum, 0, 1), bool(nesterov)
        if nesterov and not self._momentum:
            raise ArgumentError("SGD: nesterov needs a momentum above 0.")
        super().__init__(params, lr, weight_decay, no_decay)

    def _make_slots(self, param: Variable) -> Slots:
        return {"velocity": new_slot(param, param.shape, param.dtype)} if self._momentum else {}

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        if decay:
            g = g + decay * param
        if not self._momentum:
            return param - rate * g, {}
        velocity = self._momentum * slots["velocity"] + g
        return param - rate * (g + self._momentum * velocity if self._nesterov else velocity), {"velocity": velocity}


class _Adaptive(Optimizer):
    def _configure(self, betas: tuple[float, float], eps: float) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ArgumentError(f"betas must be a pair of numbers, got {betas!r}.")
        self._first_decay, self._second_decay = (in_range("betas", beta, 0, 1) for beta in betas)
        self._eps = in_range("eps", eps)

    def _make_slots(self, param: Variable) -> Slots:
        moments = {name: new_slot(param, param.shape, param.dtype) for name in ("first_moment", "second_moment")}
        # Each parameter counts its own steps, since some steps may leave it alone.
        return moments | {"count": new_slot(param, (), dtypes.float64)}

    def _descend(self, param: Tensor, g: Tensor, rate: Tensor, slots: State) -> tuple[Tensor, State]:
        first = self._first_decay * slots["first_moment"] + (1 - self._first_decay) * g
        second = by_parts(
            lambda old, x: add_square(self._second_decay * old, 1 - self._second_decay, x), slots["second_moment"], g
        )
        count = slots["count"] + 1
        step_size = rate / cast(1 - self._first_decay**count, rate.dtype)
        correction = cast(1 / sqrt(1 - self._second_decay**count), rate.dtype)
        direction = by_parts(lambda mean, power: mean / (root_of_mean(power) * correction + self._eps), first, second)
        return param - step_size * direction, {"first_moment": first, "second_moment": second, "count": count}


@final
class Adam(_Adaptive):
    """Adam (Kingma and Ba, 2015), with PyTorch's defaults. Weight decay is added to the gradient, as in `SGD`."""

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        no_decay: Exemption | None = None,
    ) -> None:
        self._configure(betas, eps)
        super().__init__(params, lr, weight_decay, no_decay)

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        return self._descend(param, g + decay * param if decay else g, rate, slots)


@final
class AdamW(_Adaptive):
    """Adam that first shrinks each parameter by `lr * weight_decay`, unless `no_decay(name, variable)` is true."""

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        no_decay: Exemption | None = None,
    ) -> None:
        self._configure(betas, eps)
        super().__init__(params, lr, weight_decay, no_decay)

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        return self._descend(param * (1 - rate * decay) if decay else param, g, rate, slots)
