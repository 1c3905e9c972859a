"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.arguments import Tunable, as_count
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.logic import cast, isfinite, keep_where, logical_and, where
from tensorrt_lite._ops.handles.variable import Variable, commit
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError
from tensorrt_lite.optim._optimizer import Optimizer, combined, in_range, moved, widened

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def _checked_backoff(name: str, factor: Any) -> float:
    if not (number := in_range(name, factor, 0, 1)):
        raise ArgumentError(f"LossScaler: {name} must be above 0.")
    return number


@final
class LossScaler(Tunable, Stateful):
    """Steps `optimizer` with the gradients of `scale(loss)`, and skips a step whose gradients are not finite.

    The scale is multiplied by `backoff_factor` at each skipped step, and by `growth_factor` after
    `growth_interval` good ones in a row. Nothing waits for the device.
    """

    _checks: ClassVar = {
        "growth_factor": functools.partial(in_range, low=1),
        "backoff_factor": _checked_backoff,
        "growth_interval": functools.partial(as_count, "LossScaler"),
    }
    _pickled_as: ClassVar = {"_growth": "growth_factor", "_backoff": "backoff_factor", "_interval": "growth_interval"}
    _python_state = ("_optimizer", *_checks)

    @entry_point
    def __init__(
        self,
        optimizer: Optimizer,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentTypeError(f"LossScaler: expected an optimizer, got {type(optimizer).__name__}.")
        self._optimizer = optimizer
        self.growth_factor, self.backoff_factor, self.growth_interval = growth_factor, backoff_factor, growth_interval
        first, home = in_range("init_scale", init_scale, _SMALLEST, _LARGEST), optimizer._steps.device
        self._scale = Variable(first, trainable=False, dtype=dtypes.float32, device=home)
        self._good_steps = Variable(0, trainable=False, device=home)

    @property
    def loss_scale(self) -> Tensor:
        """The factor that `scale` multiplies by now."""
        return wrap(self._scale._value)

    @entry_point
    def scale(self, loss: TensorLike) -> Tensor:
        """`loss` times the scale, in at least single precision."""
        loss = loss if isinstance(loss, Tensor) else asarray(loss)
        return widened(loss) * moved(self.loss_scale, loss.device)

    @entry_point
    def update(self, grads: Any, *, transform: Callable[[Any], Any] | None = None) -> Tensor:
        """Divide `grads` by the scale, pass them through `transform`, such as a clipping, and step the optimizer.

        The result is a bool tensor that says whether the step was taken.
        """
        optimizer, home = self._optimizer, self._scale.device
        scaled = optimizer._gradients(grads)
        with Locked([*optimizer._written(), self._scale._cell, self._good_steps._cell]):
            with Override(device=home):
                inverse = 1 / self._scale
            gradients: list[Tensor | None] = []
            for param, g in zip(optimizer._params, scaled, strict=True):
                with Override(device=param.device):
                    gradients.append(g if g is None else widened(g) * moved(inverse, param.device))
            present = [g for g in gradients if g is not None] or [inverse]
            is_finite = combined(lambda g: reductions.all(isfinite(g)), logical_and, present, home)
            if transform is not None:
                if home._width > 1:
                    # It may be a collective, which hands one replica's overflow to all.
                    is_finite = home._everywhere(is_finite)  # type: ignore[attr-defined]
                gradients = optimizer._gradients(transform(tree.unflatten(optimizer._structure, gradients)))
            updates = {}
            for cell, new in optimizer._updates(gradients).items():
                with Override(device=cell.device):
                    old = wrap(peek_scope().interpreter.read(cell))
                    updates[cell] = where(moved(is_finite, cell.device), wrap(new), old)
            with Override(device=home):
                updates[self._scale._cell], updates[self._good_steps._cell] = self._adjusted(is_finite)
            commit(list(updates), list(updates.values()))
        return is_finite

    def _adjusted(self, is_finite: Tensor) -> tuple[Tensor, Tensor]:
        streak = keep_where(is_finite, self._good_steps + 1)
        grows = streak >= self.growth_interval
        factor = where(is_finite, where(grows, self.growth_factor, 1.0), self.backoff_factor)
        new = self._scale * cast(factor, dtypes.float32)
        # From zero or infinity there would be no way back.
        new = where((new >= _SMALLEST) & (new <= _LARGEST), new, self._scale)
        return new, where(grows, 0, streak)

    def _cells(self) -> dict[str, Cell]:
        own = {"loss_scale": self._scale._cell, "good_steps": self._good_steps._cell}
        return own | {f"optimizer.{name}": cell for name, cell in self._optimizer._cells().items()}

    def _indirect_cells(self) -> set[Cell]:
        return self._optimizer._indirect_cells()
