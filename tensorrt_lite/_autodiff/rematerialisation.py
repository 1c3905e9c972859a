"""Trading time for memory: a function's intermediate values are dropped, and computed again when they are read.

The function runs once, and every transform sees it as usual. Only the data beneath the values is forgotten. The
primitives that made it are pure and their inputs are kept, so it comes back the same, whatever has happened since
to variables, random streams and Python's state.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

from tensorrt_lite._autodiff.arguments import check_callable
from tensorrt_lite._autodiff.batching import Member
from tensorrt_lite._base import tree
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.observer import Cancellation
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import is_tensor
from tensorrt_lite._core.value import Forgotten, Value
from tensorrt_lite._ops.gradient_control import BARRIER
from tensorrt_lite._runtime.device import Device


class _Step(NamedTuple):
    op: Op
    # An earlier result by its number, or a value from outside.
    inputs: list[int | Value]
    params: Params
    device: Device
    outputs: range


@final
class _Journal:
    """The ops that `bottom`, the end of the chain, ran or traced."""

    def __init__(self, bottom: Interpreter, outer: "_Journal | None") -> None:
        self._bottom = bottom
        self._outer = outer
        self._steps: list[_Step] = []
        self._numbers: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
        self._count = 0
        self._forgotten: weakref.WeakValueDictionary[int, Forgotten] = weakref.WeakValueDictionary()
        self._lock = new_lock()

    def note(
        self, bottom: Interpreter, op: Op, inputs: Sequence[Value], params: Params, device: Device, outputs: list[Value]
    ) -> None:
        if self._outer is not None:
            self._outer.note(bottom, op, inputs, params, device, outputs)
        if bottom is not self._bottom:
            return
        numbers = range(self._count, self._count + len(outputs))
        self._steps.append(_Step(op, [self._numbers.get(value, value) for value in inputs], params, device, numbers))
        self._numbers.update(zip(outputs, numbers, strict=True))
        self._count = numbers.stop

    def forget(self, kept: set[Value]) -> None:
        """Drop the data of the results that something still holds, other than `kept`."""
        for value, number in list(self._numbers.items()):
            if value not in kept and type(value.data) is not Forgotten:
                value.data = self._forgotten[number] = Forgotten(value, self._restore)
        self._numbers.clear()
        self._outer = None

    def _restore(self) -> None:
        with self._lock, Override(journal=None, own_observers=current_scope().without(Cancellation)):
            wanted = dict(self._forgotten)
            values: dict[int | Value, Value] = {}
            for step, finished in self._steps_to(set(wanted)):
                for given in step.inputs:
                    if isinstance(given, Value) and given not in values:
                        is_traced = self._bottom.is_tracing and given.device is not None
                        home: Any = given.device if step.op.moves_data else step.device
                        values[given] = self._run(BARRIER, [given], {}, home)[0] if is_traced else given
                outputs = self._run(step.op, [values[given] for given in step.inputs], step.params, step.device)
                values.update(zip(step.outputs, outputs, strict=True))
                for number in finished:
                    del values[number]
            for number, forgotten in wanted.items():
                forgotten.data, forgotten.restore = values[number].data, None
            self._forgotten.clear()
            self._steps.clear()

    def _run(self, op: Op, inputs: Sequence[Value], params: Params, device: Device) -> list[Value]:
        return self._bottom.apply(op, inputs, params, device, current_scope())

    def _steps_to(self, wanted: set[int]) -> list[tuple[_Step, set[int]]]:
        """The steps that `wanted` needs, each with the results that it is the last to read."""
        steps = []
        for step in reversed(self._steps):
            if not wanted.isdisjoint(step.outputs):
                finished = {given for given in step.inputs if isinstance(given, int)} - wanted
                steps.append((step, finished))
                wanted |= finished
        return steps[::-1]


def values_beneath(value: Value) -> Iterator[Value]:
    """A value, its tangents, and the batches that these stand for."""
    yield value
    if type(value.data) is Member:
        yield from values_beneath(value.data.whole)
    for mark in value.marks:
        if (tangent := getattr(mark, "value", None)) is not None:
            yield from values_beneath(tangent)


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, with the same results and derivatives, for which tapes keep what goes in and what comes out, and no more.

    The backward pass computes the rest again. Python does not run again, and variables, closed-over tensors and
    random draws are those of the call.
    """
    check_callable("recompute_grad", f)

    @functools.wraps(f, updated=())
    @entry_point
    def forgetting(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        bottom = scope.interpreter.bottom
        if bottom is scope.interpreter:
            return f(*args, **kwargs)
        journal = _Journal(bottom, scope.journal)
        with Override(journal=journal):
            result = f(*args, **kwargs)
        handles = [leaf for leaf in tree.flatten((result, args, kwargs))[0] if is_tensor(leaf)]
        journal.forget({value for handle in handles for value in values_beneath(handle._value)})
        return result

    return forgetting
