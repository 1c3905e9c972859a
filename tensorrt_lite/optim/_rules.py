"""The update rules, which are PyTorch's."""

import functools
from typing import Any, ClassVar, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.nn.mean_squares import add_square, root_of_mean
from tensorrt_lite.errors import ArgumentError
from tensorrt_lite.optim._optimizer import Exemption, Optimizer, Schedule, State, by_parts, in_range

_checked_decay = functools.partial(in_range, low=0, below=1)


def _checked_betas(name: str, betas: Any) -> tuple[float, ...]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"{name} must be a pair of numbers, got {betas!r}.")
    return tuple(_checked_decay(name, beta) for beta in betas)


@final
class SGD(Optimizer):
    """Gradient descent. With momentum, `velocity = momentum * velocity + g` takes the place of `g`.

    `weight_decay` times the parameter is added to `g`, unless `no_decay(name, variable)` is true.
    """

    _checks: ClassVar = Optimizer._checks | {"momentum": _checked_decay, "nesterov": lambda _, flag: bool(flag)}

    @entry_point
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
        self.momentum, self.nesterov = momentum, nesterov
        if nesterov and not self.momentum:
            raise ArgumentError("SGD: nesterov needs a momentum above 0.")
        super().__init__(params, lr, weight_decay, no_decay)

    def _slot_specs(self, param: Variable) -> dict[str, Spec]:
        return {"velocity": Spec(param.shape, param.dtype)} if self.momentum else {}

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        if decay:
            g = g + decay * param
        if not self.momentum:
            return param - rate * g, {}
        velocity = self.momentum * slots["velocity"] + g
        return param - rate * (g + self.momentum * velocity if self.nesterov else velocity), {"velocity": velocity}


class _Adaptive(Optimizer):
    _checks: ClassVar = Optimizer._checks | {"betas": _checked_betas, "eps": in_range}

    @entry_point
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
        self.betas, self.eps = betas, eps
        super().__init__(params, lr, weight_decay, no_decay)

    def _slot_specs(self, param: Variable) -> dict[str, Spec]:
        moments = dict.fromkeys(("first_moment", "second_moment"), Spec(param.shape, param.dtype))
        # Each parameter counts its own steps, since some steps may leave it alone.
        return moments | {"count": Spec((), dtypes.float64)}

    def _descend(self, param: Tensor, g: Tensor, rate: Tensor, slots: State) -> tuple[Tensor, State]:
        first_decay, second_decay = self.betas
        first = first_decay * slots["first_moment"] + (1 - first_decay) * g
        second = by_parts(lambda old, x: add_square(second_decay * old, 1 - second_decay, x), slots["second_moment"], g)
        count = slots["count"] + 1
        step_size = rate / cast(1 - first_decay**count, rate.dtype)
        correction = cast(1 / sqrt(1 - second_decay**count), rate.dtype)
        direction = by_parts(lambda mean, power: mean / (root_of_mean(power) * correction + self.eps), first, second)
        return param - step_size * direction, {"first_moment": first, "second_moment": second, "count": count}


@final
class Adam(_Adaptive):
    """Adam (Kingma and Ba, 2015), with PyTorch's defaults. Weight decay is added to the gradient, as in `SGD`."""

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        return self._descend(param, g + decay * param if decay else g, rate, slots)


@final
class AdamW(_Adaptive):
    """Adam that first shrinks each parameter by `lr * weight_decay`, unless `no_decay(name, variable)` is true."""

    @entry_point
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
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, no_decay=no_decay)

    def _step(self, param: Tensor, g: Tensor, rate: Tensor, decay: float, slots: State) -> tuple[Tensor, State]:
        return self._descend(param * (1 - rate * decay) if decay else param, g, rate, slots)
