"""The bottom of the chain: runs an op on its caller, or hands it to its device's executor."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np

from tensorrt_lite._base.callsite import call_site
from tensorrt_lite._base.shapes import Shaped, count_bytes
from tensorrt_lite._core import donation
from tensorrt_lite._core.cell import Cell, Locked, store_together
from tensorrt_lite._core.interpreter import Compute, Interpreter, Run, Traffic
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime import checks, executor, manager, room
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device, transfer
from tensorrt_lite._runtime.executor import Pending, Task, array_of, doubts_of, first_failure, on_executor_thread
from tensorrt_lite._runtime.failures import already_seen, new_call

if TYPE_CHECKING:
    from tensorrt_lite._core.scope import Scope


@final
class Eager(Interpreter):
    recorders = ()

    def __init__(self) -> None:
        pass

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: "Scope") -> list[Value]:
        if op.many_outputs:
            inputs = inputs[: op.reads(params)]
        return (observed(run_op, scope) if scope.observers else run_op)(op, inputs, params, device, scope)

    def read(self, cell: Cell) -> Value:
        return cell.snapshot()

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: "Scope") -> None:
        for observer in scope.observers:
            observer.note_store(values)
        if len(cells) == 1:
            with cells[0].lock:
                _store(cells, values, scope)
        else:
            Locked(cells).call(_store, cells, values, scope)

    def note_copy(self, cell: Cell, destination: Device) -> None:
        cell.count_copy(destination)


EAGER = Eager()


def _store(cells: Sequence[Cell], values: Sequence[Value], scope: "Scope") -> None:
    # Waiting makes it a matter of order, not of load, which update reports a failed one.
    for cell in cells:
        if (failure := cell.wait_for_update()) is not None:
            raise failure.error()
    if already_seen:
        executor.raise_seen_elsewhere(value.data for value in values)
    store_together(cells, fail_together(values, scope))


def observed(run: Run, scope: "Scope") -> Run:
    """`run` as the end of the chain of observers."""
    for observer in reversed(scope.observers):
        run = functools.partial(observer.apply, run)
    return run


def run_op(op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: "Scope") -> list[Value]:
    needs = unfinished(inputs)
    operands = [value.data for value in inputs]
    specs = op.specs(operands, params)
    work = op.work(operands, specs, params)
    for value in inputs:
        if value.device is not device and (value.device is not None or not device._is_host):
            work = max(work, value.data.size)
    # A queued op holds the data and not the values, so that a write can tell who else needs one of those.
    given = [(value.data, value.device) for value in inputs]

    def compute() -> Sequence[Array]:
        may_reuse = work >= donation.MIN_DONATED_SIZE and device._is_host
        if may_reuse and (result := donation.run_over_donor(op, given, needs, params, specs[0])) is not None:
            return (result,)
        # A compiled call may write in place, and weighs what it does take.
        if work >= room.WEIGHED_FROM_SIZE and device._is_host and not op.is_opaque:
            room.weigh(sum(map(count_bytes, specs)))
        return run_kernel(op, [arrive(data, source, device, op) for data, source in given], params, device)

    return execute(op, compute, needs, (operands, specs), work, device, scope)


def execute(
    op: Op,
    compute: Compute,
    needs: Sequence[Pending],
    traffic: Traffic,
    work: int,
    device: Device,
    scope: "Scope",
) -> list[Value]:
    """Call `compute` here or in the device's queue."""
    settings, (operands, specs) = scope.settings, traffic
    device._backend.check_usable()
    for observer in scope.observers:
        compute = observer.instrument(op.name, compute, traffic, device)
    if (backend := device._backend).is_asynchronous:
        # A launch takes as long whatever its size. Only bringing data over is work for this thread.
        work = max(
            [x.size for x in operands if type(x) is not backend.array_type and type(x) is not Pending], default=0
        )
    is_small = work < settings.inline_below
    if is_small and device._backlog and device._is_host and not on_executor_thread():
        device._executor.catch_up()
    is_free = not device._backlog and not (needs and any(pending.running for pending in needs))
    if (is_small and is_free) or on_executor_thread():
        outputs = _run_here(op, compute, needs, specs, settings)
    else:
        outputs = [Pending(spec) for spec in specs]
        call, nbytes = new_call(op.name, call_site(), settings), sum(map(count_bytes, (*operands, *specs)))
        _submit(Task(call, compute, scope.cancellations, needs, outputs, nbytes), device, settings.max_in_flight)
    values = [Value(output, device) for output in outputs]
    if settings.execution == "sync":
        values[0].result()
        device._backend.synchronize()
    elif op.fails_at_call:
        values[0].result()
    return values


def _run_here(
    op: Op, compute: Compute, needs: Sequence[Pending], specs: Sequence[Shaped], owner: object
) -> Sequence[Any]:
    """The outputs' arrays, or stand-ins if they have failed or are in doubt."""
    failure = first_failure(needs) if needs else None
    if failure is None:
        try:
            arrays = compute()
        except Exception as error:
            failure = executor.failure_of(error, needs, new_call(op.name, call_site(), owner))
        else:
            doubts = doubts_of(needs) if needs else ()
            if checks.has_begun():
                doubts = checks.collect(doubts, new_call(op.name, call_site(), owner))
            return [Pending(array, None, array, doubts) for array in arrays] if doubts else arrays
    return [Pending(spec, failure) for spec in specs]


def run_kernel(op: Op, arrays: Sequence[Array], params: Params, device: Device) -> Sequence[Array]:
    backend = device._backend
    if not device._is_proxy:
        result = backend.run(lambda: op.kernel(backend.xp, *arrays, **params))
    elif op.is_opaque:
        result = op.kernel(None, *arrays, **params)
    else:
        return backend.execute(op, arrays, params)  # type: ignore[attr-defined, no-any-return]
    if op.many_outputs:
        return result  # type: ignore[no-any-return]
    # NumPy answers with a scalar where the result has no axes.
    return (np.asarray(result) if isinstance(result, np.generic) else result,)


def arrive(data: Any, source: Device | None, device: Device, op: Op) -> Array:
    """The array of a finished value's data, on `device`."""
    array = data.array if type(data) is Pending else data
    if op.moves_data:
        return array, source
    if source is device or (source is None and op.takes_host_scalars and not array.shape):
        return array
    return transfer(array, source, device)


def unfinished(values: Sequence[Value]) -> list[Pending]:
    """What `values` are still waiting for, have failed on, or are in doubt of."""
    needs = []
    for value in values:
        data = value.data
        if type(data) is np.ndarray:
            continue
        data = value.recalled()
        if type(data) is Pending:
            if data.array is None or (data.doubts and (not data.doubts[-1].is_settled or doubts_of([data]))):
                needs.append(data)
            else:
                value.data = data.array
        elif isinstance(data, Abstract):
            raise data.misuse()
    return needs


def _submit(task: Task, device: Device, max_in_flight: int) -> None:
    device._executor.submit(task, max_in_flight)
    if task.group and any(cancellation.is_cancelled for cancellation in task.group):
        # The cancellation came while this call was waiting for room.
        manager.cancel(lambda other: other is task)


def fail_together(values: Sequence[Value], scope: "Scope") -> Sequence[Value]:
    """The same values, each of which fails if any of them does."""
    needs = unfinished(values)
    if not needs or len(values) == 1:
        return values
    tasks = {pending.running for pending in needs}
    # The results of one op share their fate already.
    fates = tasks if None not in tasks else {(x.running, x.failure, x.doubts) for x in needs}
    if len(needs) == len(values) and len(fates) == 1:
        return values

    def arrays() -> list[Array]:
        return [array_of(value.data) for value in values]

    if tasks != {None}:
        outputs, call = list(map(Pending, values)), new_call("update", call_site(), scope.settings)
        device = next(value.device for value in values if value.device is not None)
        _submit(Task(call, arrays, scope.cancellations, needs, outputs), device, scope.settings.max_in_flight)
    elif failure := first_failure(needs):
        outputs = [Pending(value, failure) for value in values]
    else:
        doubts = doubts_of(needs)
        outputs = [Pending(array, None, array, doubts) for array in arrays()]
    return [Value(output, value.device, value.marks) for output, value in zip(outputs, values, strict=True)]
