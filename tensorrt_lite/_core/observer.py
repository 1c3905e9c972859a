"""The links beneath `Eager`: the profiler, `check_numerics`, the transfer guard, cancellation, `recompute_grad`.

They hang from the scope and not from an interpreter's `parent`, since a rule runs under the links below its own
and a tape's backward pass under any. So they see every op that runs, whichever transforms it has come through.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, final

from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import CancelledError

if TYPE_CHECKING:
    from tensorrt_lite._core.scope import Scope

# The rest of the chain.
Run: TypeAlias = Callable[[Op, Sequence[Value], Params, Device, "Scope"], list[Value]]
# An op's kernel with its operands, for any thread to call.
Compute: TypeAlias = Callable[[], Sequence[Array]]
# What a kernel reads, and what it returns.
Traffic: TypeAlias = tuple[Sequence[Any], Sequence[Shaped]]


class Observer:
    """Changes no number. A subclass takes notes, or raises."""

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
