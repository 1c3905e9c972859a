"""The chain that every op passes down: tapes and tracers, and at the bottom whatever runs it."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Protocol

from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.device import Device

if TYPE_CHECKING:
    from tensorrt_lite._core.scope import Scope
    from tensorrt_lite._core.tensor import Tensor


class Recorder(Protocol):
    is_recording: bool

    def record(
        self, op: Op, inputs: Sequence[Value], params: Params, outputs: Sequence[Value], signature: Hashable = None
    ) -> None:
        """A `signature` stands for the op, its params and its inputs' shapes and dtypes. Only shortcuts give one."""


class Interpreter:
    """Passes everything to its parent. A subclass steps in for the values that it owns."""

    # When the chain only looks on while ops run eagerly: those who look, outermost first. Else None.
    recorders: tuple[Recorder, ...] | None = None
    # The tapes in the chain, whatever lies between them.
    tapes: tuple[Recorder, ...] = ()
    is_tracing = False
    # The number of links above the bottom.
    depth = 0

    def __init__(self, parent: "Interpreter") -> None:
        self.parent, self.depth = parent, parent.depth + 1
        self.is_tracing, self.tapes = parent.is_tracing, parent.tapes

    @property
    def bottom(self) -> "Interpreter":
        """What runs or traces the ops in the end."""
        return self.parent.bottom if hasattr(self, "parent") else self

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: "Scope") -> list[Value]:
        """Run a placed op, and return values that nobody else holds."""
        return self.parent.apply(op, inputs, params, device, scope)

    def read(self, cell: Cell) -> Value:
        return self.parent.read(cell)

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: "Scope") -> None:
        """Update all of `cells`, or none."""
        self.parent.write(cells, values, scope)

    def content_of(self, cell: Cell) -> object:
        """What the bottom of a chain has for a cell. It is another object after each write."""
        return cell.version

    def is_differentiating(self, value: Value) -> bool:
        return self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        """The numbers of `value` are about to be handed to Python."""
        self.parent.note_exit(value, how)

    def note_write(self, tensor: "Tensor") -> None:
        """The handle `tensor` may be about to get a new value."""
        self.parent.note_write(tensor)

    def note_reshape(self, tensor: "Tensor") -> None:
        """The handle `tensor` is about to get another shape."""
        if self.depth:
            self.parent.note_reshape(tensor)

    def note_unfollowed(self, slices: Sequence[Value]) -> None:
        """Tell the bottom of a chain that a derivative by their variable cannot follow these."""

    def note_copy(self, cell: Cell, destination: Device) -> None:
        """A variable is copied to another device without being asked to."""
        self.parent.note_copy(cell, destination)
