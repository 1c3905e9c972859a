"""Variables: the state that lasts from one training step to the next."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shape, check_broadcasts_to
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core import order, overwriting
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply, copy_value
from tensorrt_lite._core.scope import Override, current_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ops.creation import FULL, asarray, fresh, full
from tensorrt_lite._ops.elementwise.arithmetic import add, subtract
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.handles import snapshots
from tensorrt_lite._ops.handles.views import Change, Store, changed
from tensorrt_lite._ops.methods import OPERATORS, fit_result
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending


@final
class Variable(Store):
    """A tensor that is updated in place. Its shape, dtype and device never change.

    Each use reads a snapshot, and a write through a slice reaches the variable. Tapes follow a trainable variable
    without being asked.
    """

    # `_set_as` is the attribute of a module that the last update came through, if it did.
    __slots__ = ("_cell", "_set_as")
    __hash__ = object.__hash__

    @entry_point
    def __init__(
        self, value: TensorLike, trainable: bool = True, *, dtype: Any = None, device: str | Device | None = None
    ) -> None:
        initial = asarray(value, dtype=dtype, device=device)
        self._cell = new_cell(initial, initial.device, bool(trainable))
        self._cell.handle = weakref.ref(self)
        order.like(self, initial)
        self._set_as: str | None = None

    @property  # type: ignore[misc]
    def _value(self) -> Value:
        return peek_scope().interpreter.read(self._cell)

    @property
    def shape(self) -> Shape:
        return self._cell.shape

    @property
    def dtype(self) -> DType:
        return self._cell.dtype

    @property
    def device(self) -> Device:
        return self._cell.device  # type: ignore[return-value]

    @property
    def size(self) -> int:
        return math.prod(self._cell.shape)

    @property
    def trainable(self) -> bool:
        """Whether tapes follow it without being asked."""
        return self._cell.trainable

    def _update(self, name: str, compute: Callable[[], Tensor]) -> Self:
        with self._cell.lock, Override(device=self.device):
            commit([self._cell], [fit_result(name, compute(), self)])
        self._set_as = None
        return self

    @entry_point
    def assign(self, value: TensorLike) -> Self:
        """Replace the value with one that broadcasts to the variable's shape. Gradients of later reads flow into it."""

        def compute() -> Tensor:
            if type(value) in (int, float, complex) or isinstance(value, WeakFloat):
                kind = float if isinstance(value, WeakFloat) else type(value)
                return full(self.shape, value, dtype=promote(self.dtype, kind))
            new = value if isinstance(value, Tensor) else asarray(value)
            check_broadcasts_to("assign", new.shape, self.shape)
            is_ready = new.shape == self.shape and new.device is self.device
            return (new if new._origin is None else fresh(new)) if is_ready else apply(FULL, new, shape=self.shape)

        return self._update("assign", compute)

    @entry_point
    def assign_add(self, value: TensorLike) -> Self:
        """Add `value` in place, as one step that no other thread's update can come between."""
        return self._update("assign_add", lambda: add(self, value))

    @entry_point
    def assign_sub(self, value: TensorLike) -> Self:
        """Subtract `value` in place, as `assign_add` adds it."""
        return self._update("assign_sub", lambda: subtract(self, value))

    def _lock(self) -> AbstractContextManager[Any]:
        return self._cell.lock

    def _bare_array(self) -> Array:
        data = self._value.data
        return data if type(data) is np.ndarray and self._strides is None and data.flags.c_contiguous else None

    def _note_snapshot(self, view: Tensor) -> None:
        snapshots.note_taken(view, self._cell)

    def _carry_out(self, change: Change) -> None:
        new = self._changed(wrap(self._value), change, [])
        commit([self._cell], [wrap(new if new.device is self.device else copy_value(new, self.device))])

    def _changed(self, target: Tensor, change: Change, family: Sequence[Tensor]) -> Value:
        is_reused = change.is_partial and target.size >= overwriting.MIN_REUSED_SIZE and self._cannot_fail(change)
        if not is_reused or self._cell.wait_for_update() is not None:
            return changed(target, change, family)
        self._cell.hold_readers()
        new = changed(target, change, [*family, self._cell])
        if type(new.data) is Pending:
            # Other threads must not find the old buffer while it is being overwritten.
            new.data.wait()
        return new

    def _cannot_fail(self, change: Change) -> bool:
        """Whether a failed update would leave the buffer alone. A GPU writes before it hears of a bad index."""
        if peek_scope().interpreter.recorders is None or self.device._is_proxy:
            return False
        return all(type(x.data) is not Pending or (self.device._is_host and x.device._is_host) for x in change.operands)  # type: ignore[union-attr]

    def __copy__(self) -> "Variable":
        return Variable(self, self.trainable, device=self.device)


def _in_place(function: Any) -> Callable[[Variable, TensorLike], Variable]:
    return lambda variable, other: variable._update(function.__name__, lambda: function(variable, other))


for _name, _function in OPERATORS.items():
    setattr(Variable, f"__i{_name}__", entry_point(_in_place(_function)))
tree.register_leaf(Variable)


def new_cell(initial: Tensor, device: Device | None, trainable: bool) -> Cell:
    cell = Cell(initial, device, trainable)
    commit([cell], [initial])
    return cell


def commit(cells: Sequence[Cell], tensors: Sequence[Tensor]) -> None:
    """Give each cell its new value, or, if any of them fails, give none."""
    scope = current_scope()
    scope.interpreter.write(cells, [tensor._value for tensor in tensors], scope)
