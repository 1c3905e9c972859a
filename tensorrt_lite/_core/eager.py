"""The bottom of the chain: runs an op on its caller, or hands it to its device's executor."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np

from tensorrt_lite._base.callsite import call_site
from tensorrt_lite._base.shapes import count_bytes
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device, transfer
from tensorrt_lite._runtime.executor import Pending, Task, first_failure, on_executor_thread
from tensorrt_lite._runtime.failures import Failure, explain
from tensorrt_lite.errors import CancelledError

if TYPE_CHECKING:
    from tensorrt_lite._core.scope import Scope
    from tensorrt_lite._core.tensor import Tensor


@final
class Eager(Interpreter):
    recorders = ()

    def __init__(self) -> None:
        pass

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: "Scope") -> list[Value]:
        if op.many_outputs:
            inputs = inputs[: op.reads(params)]
        needs = _unfinished(inputs)
        operands = [value.data for value in inputs]
        specs = op.infer(*operands, **params)
        outputs = [Pending(spec) for spec in specs] if op.many_outputs else [Pending(specs)]
        if scope.cancellations:
            _check_not_cancelled(op, scope)
        device._backend.check_usable()

        def compute() -> Sequence[Array]:
            return run_kernel(op, [arrive(value, device, op) for value in inputs], params, device)

        work = op.work(operands, outputs, params)
        for value in inputs:
            if value.device is not device and (value.device is not None or device.kind != "cpu"):
                work = max(work, value.data.size)
        if (work < scope.settings.inline_below and not needs and not device._backlog) or on_executor_thread():
            failure = first_failure(needs)
            if failure is None:
                try:
                    return [Value(array, device) for array in compute()]
                except Exception as error:
                    explained = explain(error, op.name, call_site())
                    failure = Failure(explained, threading.current_thread(), scope.settings)
            for output in outputs:
                output.failure = failure
        else:
            nbytes = sum(map(count_bytes, (*operands, *outputs)))
            task = _submit(op.name, compute, needs, outputs, nbytes, device, scope)
            if scope.settings.execution == "sync":
                task.wait()
            failure = task.failure
        if failure is not None and scope.settings.execution == "sync":
            raise failure.error()
        return [Value(output, device) for output in outputs]

    def read(self, cell: Cell) -> Value:
        return cell.snapshot()

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: "Scope") -> None:
        with Locked(cells):
            # Waiting makes it a matter of order, not of load, which update reports a failed one.
            for cell in cells:
                if (failure := cell.wait_for_update()) is not None:
                    raise failure.error()
            for cell, value in zip(cells, fail_together(values, scope), strict=True):
                cell.store(value)

    def is_differentiating(self, value: Value) -> bool:
        return False

    def note_exit(self, value: Value, how: str) -> None:
        pass

    def note_write(self, tensor: "Tensor") -> None:
        pass

    def note_copy(self, cell: Cell, destination: Device) -> None:
        cell.count_copy(destination)


EAGER = Eager()


def run_kernel(op: Op, arrays: Sequence[Array], params: Params, device: Device) -> Sequence[Array]:
    backend = device._backend
    result = backend.run(lambda: op.kernel(backend.xp, *arrays, **params))
    if op.many_outputs:
        return result  # type: ignore[no-any-return]
    # NumPy answers with a scalar where the result has no axes.
    return (np.asarray(result) if isinstance(result, np.generic) else result,)


def arrive(value: Value, device: Device, op: Op) -> Array:
    """The array of a finished value, on `device`."""
    array = value.data
    if type(array) is Pending:
        array = array.array
    if value.device is device or (value.device is None and op.takes_host_scalars and not array.shape):
        return array
    return transfer(array, value.device, device)


def _unfinished(values: Sequence[Value]) -> list[Pending]:
    """What `values` are still waiting for, or have failed on."""
    needs = []
    for value in values:
        data = value.data
        if type(data) is Pending:
            if data.array is None:
                needs.append(data)
            else:
                value.data = data.array
        elif isinstance(data, Abstract):
            raise data.misuse()
    return needs


def _check_not_cancelled(op: Op, scope: "Scope") -> None:
    if any(cancellation.is_cancelled for cancellation in scope.cancellations):
        raise CancelledError(f"{op.name} was called under a CancellationManager that has been cancelled.")


def _submit(
    name: str,
    compute: Any,
    needs: Sequence[Pending],
    outputs: Sequence[Pending],
    nbytes: int,
    device: Device,
    scope: "Scope",
) -> Task:
    group = scope.cancellations
    task = Task(name, compute, needs, outputs, nbytes=nbytes, site=call_site(), owner=scope.settings, group=group)
    device._executor.submit(task, scope.settings.max_in_flight)
    if group and any(cancellation.is_cancelled for cancellation in group):
        # The cancellation came while this call was waiting for room.
        manager.cancel(lambda other: other is task)
    return task


def fail_together(values: Sequence[Value], scope: "Scope") -> Sequence[Value]:
    """The same values, each of which fails if any of them does."""
    needs = _unfinished(values)
    if not needs or len(values) == 1:
        return values
    tasks = {pending.running for pending in needs}
    if len(needs) == len(values) and len(tasks) == 1 and None not in tasks:
        return values
    outputs = [Pending(value) for value in values]
    device = next(value.device for value in values if value.device is not None)
    _submit("update", lambda: [value.wait() for value in values], needs, outputs, 0, device, scope)
    return [Value(output, value.device, value.marks) for output, value in zip(outputs, values, strict=True)]
