"""Trading time for memory: a function's intermediate values are dropped, and computed again when they are read.

The function runs once, and every transform sees it as usual. Only the data beneath the values is forgotten. The
primitives that made it are pure and their inputs are kept, so it comes back the same, whatever has happened since
to variables, random streams and Python's state.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

from tensorrt_lite._autodiff.arguments import check_callable
from tensorrt_lite._autodiff.batching import Member
from tensorrt_lite._base import tree
from tensorrt_lite._base.callsite import call_site
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import apply_placed
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Cancellation, Interpreter, Observer, Run
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, current_scope
from tensorrt_lite._core.tensor import is_tensor
from tensorrt_lite._core.value import Forgotten, Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, without_dead_nodes, without_unread_inputs
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.gradient_control import BARRIER
from tensorrt_lite._runtime.device import Device


@final
class _Rematerialiser(Observer):
    """Keeps, as a graph, the ops that `bottom`, the end of the chain, runs or traces."""

    keeps_inputs = True

    def __init__(self, bottom: Interpreter) -> None:
        self._bottom, self._lock = bottom, new_lock()
        self._nodes: list[OpNode] = []
        # Values from outside are kept, and results are not.
        self._inputs: dict[Value, Symbol] = {}
        self._results: weakref.WeakKeyDictionary[Value, Symbol] = weakref.WeakKeyDictionary()
        self._forgotten: weakref.WeakValueDictionary[Symbol, Forgotten] = weakref.WeakValueDictionary()

    def apply(
        self, run: Run, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope
    ) -> list[Value]:
        outputs = run(op, inputs, params, device, scope)
        self.note_recorded(EAGER, op, inputs, params, device, outputs)
        return outputs

    def note_recorded(
        self, bottom: object, op: Op, inputs: Sequence[Value], params: Params, device: Device, outputs: Sequence[Value]
    ) -> None:
        if bottom is self._bottom:
            given = [self._results.get(x) or self._inputs.setdefault(x, Symbol(x, x.device)) for x in inputs]
            made = tuple([Symbol(y, device) for y in outputs])
            self._nodes.append(OpNode(op, tuple(given), params, made, device, call_site(), has_run=True))
            self._results.update(zip(outputs, made, strict=True))

    def forget(self, kept: set[Value]) -> None:
        """Drop the data of the results that something still holds, other than `kept`."""
        for value, symbol in list(self._results.items()):
            if value not in kept and type(value.data) is not Forgotten:
                value.data = self._forgotten[symbol] = Forgotten(value, self._restore)
        self._results.clear()

    def _restore(self) -> None:
        observers = current_scope().without(Cancellation | _Rematerialiser)
        with self._lock, Override(interpreter=self._bottom, own_observers=observers):
            wanted, values = dict(self._forgotten), {symbol: value for value, symbol in self._inputs.items()}
            graph = without_unread_inputs(without_dead_nodes(OpGraph(list(values), self._nodes, list(wanted))))
            inputs = [values[symbol] for symbol in graph.inputs]
            if self._bottom.is_tracing:
                inputs = [x if x.device is None else apply_placed(BARRIER, [x], {}, x.device)[0] for x in inputs]
            for forgotten, value in zip(wanted.values(), interpret(graph, inputs), strict=True):
                forgotten.data, forgotten.restore = value.data, None
            self._forgotten.clear()
            self._nodes, self._inputs = [], {}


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
        rematerialiser = _Rematerialiser(bottom)
        with Override(own_observers=(rematerialiser, *scope.own_observers)):
            result = f(*args, **kwargs)
        handles = [leaf for leaf in tree.flatten((result, args, kwargs))[0] if is_tensor(leaf)]
        rematerialiser.forget({value for handle in handles for value in values_beneath(handle._value)})
        return result

    return forgetting
