"""The chain that every op passes down: tapes and tracers, whatever runs it, and the observers beneath that."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, final

from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import CancelledError

if TYPE_CHECKING:
    from tensorrt_lite._core.scope import Scope
    from tensorrt_lite._core.tensor import Tensor

# The rest of the chain, as an observer sees it.
Run: TypeAlias = Callable[[Op, Sequence[Value], Params, Device, "Scope"], list[Value]]
# An op's kernel with its operands, for any thread to call.
Compute: TypeAlias = Callable[[], Sequence[Array]]
# What a kernel reads, and what it returns.
Traffic: TypeAlias = tuple[Sequence[Any], Sequence[Shaped]]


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
        return self.depth > 0 and self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        """The numbers of `value` are about to be handed to Python."""
        if self.depth:
            self.parent.note_exit(value, how)

    def stop_tracing(self, why: str) -> None:
        """What comes next cannot be traced. A traced call runs what it has, and goes on eagerly; other traces go on."""
        if self.depth:
            self.parent.stop_tracing(why)

    def stand_in_for(self, array: Any) -> Value | None:
        """The value of another library's array that is an argument of a traced call."""
        return self.parent.stand_in_for(array) if self.depth else None

    def note_write(self, tensor: "Tensor") -> None:
        """The handle `tensor` may be about to get a new value."""
        if self.depth:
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


class Observer:
    """A link beneath `Eager`, such as the profiler or `check_numerics`. It notes or raises, and changes no number.

    These hang from the scope and not from an interpreter's `parent`, since a rule runs under the links below its own
    and a tape's backward pass under any. So they see every op that runs, whichever transforms it has come through.
    """

    # Whether it reads the inputs of ops again later, so that none may be overwritten.
    keeps_inputs = False

    def apply(
        self, run: Run, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: "Scope"
    ) -> list[Value]:
        return run(op, inputs, params, device, scope)

    def note_recorded(
        self, bottom: object, op: Op, inputs: Sequence[Value], params: Params, device: Device, outputs: Sequence[Value]
    ) -> None:
        """`bottom` has put an op into a graph, and not run it."""

    def instrument(self, name: str, compute: Compute, traffic: Traffic, device: Device) -> Compute:
        """What to call or queue in place of `compute`."""
        return compute

    def note_store(self, values: Sequence[Value]) -> None:
        """Variables are about to get these values."""

    def note_read(self, value: Value, how: str) -> None:
        """Python is about to wait for the numbers of `value`."""


@final
class Cancellation(Observer):
    """Refuses ops once its manager is cancelled. Those that are queued by then carry the manager with them."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager

    def apply(
        self, run: Run, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: "Scope"
    ) -> list[Value]:
        if self.manager.is_cancelled:
            raise CancelledError(f"{op.name} was called under a CancellationManager that has been cancelled.")
        return run(op, inputs, params, device, scope)
