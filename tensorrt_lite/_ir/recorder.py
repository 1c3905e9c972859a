"""The interpreter that records ops into a graph, and `interpret`, which calls a graph's ops again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, final

from tensorrt_lite._base.callsite import CallSite, OnBehalf, call_site
from tensorrt_lite._base.lists import Flags
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply_placed
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, finished
from tensorrt_lite._ir.higher_order import CUSTOM_GRADIENT, Derivatives, Tensors, refusal_of
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.gradient_control import STAND_IN
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError

Result = TypeVar("Result")


class GraphRecorder(Interpreter):
    """Notes ops and runs none. It is the bottom of its chain: enclosing tapes see the finished graph, not its ops.

    It records pure code. A variable is read from `outer` and captured like any other value from outside.
    """

    is_tracing = True

    def __init__(self, outer: Interpreter = EAGER) -> None:
        self._outer = outer
        # Symbols hold this and not the recorder, so that a graph does not keep what the recording touched.
        self._token = object()
        self.inputs: list[Symbol] = []
        self.nodes: list[OpNode] = []
        # Values from outside, which become inputs so that enclosing tapes see them.
        self.captures: dict[Value, Symbol] = {}
        # The turns of a loop share their sites, which would else be most of what the garbage collector walks.
        self._shared_sites: dict[CallSite, CallSite] = {}
        # An `except` clause of the user's may swallow the error, and go a way that eager code does not.
        self._missed_numbers: str | None = None

    def placeholder(self, like: Shaped, device: Device | None) -> Value:
        self.inputs.append(Symbol(like, device, self._token))
        return Value(self.inputs[-1], device)

    def owns(self, value: Value) -> bool:
        return type(value.recalled()) is Symbol and value.data.trace is self._token

    def symbol_of(self, value: Value) -> Symbol:
        """Its own symbol, a constant for host data, or else the input that captures it."""
        if self.owns(value):
            return value.data  # type: ignore[no-any-return]
        if type(value.data) is Symbol and not self._outer.is_tracing:
            raise value.data.misuse()
        if value.device is None and not isinstance(value.data, Abstract):
            return Symbol(value, None, self._token, value.data)
        if value not in self.captures:
            self.captures[value] = self.placeholder(value, value.device).data
        return self.captures[value]

    def add(self, op: Op, inputs: Sequence[Symbol], params: Params, device: Device) -> tuple[Symbol, ...]:
        outputs = tuple([Symbol(spec, device, self._token) for spec in op.specs(inputs, params)])
        site = call_site(with_callers=True)
        self.nodes.append(OpNode(op, tuple(inputs), params, outputs, device, self._shared_sites.setdefault(site, site)))
        return outputs

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        if op is CUSTOM_GRADIENT and not isinstance(params["pullback"], TracedPullback):
            saved_from = len(params["results"]) + params["sources"] + params["strays"]
            pullback, captures = self._trace_pullback(params, inputs[saved_from:], device)
            if pullback.problem is not None and self._gives_way_to(pullback.problem):
                return self._outer.apply(op, inputs, params, device, scope)
            inputs, params = [*inputs[:saved_from], *captures], params | {"pullback": pullback}
        outputs = [Value(x, device) for x in self.add(op, list(map(self.symbol_of, inputs)), params, device)]
        for observer in scope.observers:
            observer.note_recorded(self, op, inputs, params, device, outputs)
        return outputs

    def _gives_way_to(self, problem: str) -> bool:
        """Whether to stop tracing, so that a custom gradient's Python function can be called later."""
        return False

    def _trace_pullback(
        self, params: Params, saved: Sequence[Value], device: Device
    ) -> tuple["TracedPullback", list[Value]]:
        """A custom gradient as a graph, and the values that its Python function closed over."""
        inner, pullback = GraphRecorder(self), params["pullback"]
        upstream = [wrap(inner.placeholder(spec, device)) for spec in params["results"]]
        refusal = getattr(pullback, "refusal", None)

        def trace() -> Derivatives:
            with Override(interpreter=inner, device=device, placement="silent"):
                gradients = pullback(upstream, list(map(wrap, saved)), (True,) * params["sources"])
                outputs.extend(inner.symbol_of(g._value) for g in gradients if g is not None)
                return gradients  # type: ignore[no-any-return]

        outputs: list[Symbol] = []
        try:
            gradients = inner.speculate(trace, pullback)
        except Exception as error:
            problem = f"A custom gradient could not be traced. {type(error).__name__}: {error}"
            return TracedPullback(OpGraph((), (), ()), (), refusal, problem), []
        has_gradient = tuple(g is not None for g in gradients)
        return TracedPullback(inner.finish(outputs, device), has_gradient, refusal), list(inner.captures)

    def speculate(self, trace: Callable[[], Result], *callbacks: Any) -> Result:
        """Call `trace`, which runs the user's `callbacks` once, though eager code may run them more often or never.

        In a traced call it raises `TracingError` ahead of anything that Python could notice.
        """
        outer = self._outer.bottom
        result = outer.speculate(trace, *callbacks) if isinstance(outer, GraphRecorder) else trace()
        if self._missed_numbers is not None:
            raise TracingError(self._missed_numbers)
        return result

    def read(self, cell: Cell) -> Value:
        return self._outer.read(cell)

    def content_of(self, cell: Cell) -> object:
        return None

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        raise TracingError("The gradient function of a custom gradient cannot change state in a traced call.")

    def is_differentiating(self, value: Value) -> bool:
        return not self.owns(value) and self._outer.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        if self.owns(value):
            self._missed_numbers = (
                f"{how} needs the numbers of a traced tensor ({describe(value)}), which a traced function does "
                "not have. To choose by a tensor use where or cond; to loop on one, while_loop or scan; and to "
                "look at one, return it."
            )
            raise TracingError(self._missed_numbers)
        self._outer.note_exit(value, how)

    def stop_tracing(self, why: str) -> None:
        self._outer.stop_tracing(why)

    def stand_in_for(self, array: Any) -> Value | None:
        return self._outer.stand_in_for(array)

    def note_write(self, tensor: Tensor) -> None:
        pass

    def note_unfollowed(self, slices: Sequence[Value]) -> None:
        self._outer.bottom.note_unfollowed(slices)

    def note_copy(self, cell: Cell, destination: Device) -> None:
        pass

    def finish(self, outputs: Sequence[Symbol], fallback: Device) -> OpGraph:
        return finished(self.inputs, self.nodes, outputs, fallback)


class RefusedError(TracingError):
    """A derivative has reached a value that refuses one. Unlike a missing rule, this matters even if it is unused."""


def interpret(graph: OpGraph, inputs: Sequence[Value], known: dict[Symbol, Value] | None = None) -> list[Value]:
    """Call a graph's ops one by one under the current chain.

    A value in `known` takes its symbol's place, while its gradient still flows through the symbol's op.
    """
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_use = {x: node for node in graph.nodes for x in node.inputs} | dict.fromkeys(graph.outputs)
    with OnBehalf() as behalf:
        for node in graph.nodes:
            behalf.place = node.site
            operands = [values[x] if x.constant is None else Value(x.constant, None) for x in node.inputs]
            if (refusal := refusal_of(node)) and peek_scope().interpreter.is_differentiating(operands[1]):
                raise RefusedError(refusal)
            outputs = apply_placed(node.op, operands, node.params, node.device)
            for symbol, value in zip(node.outputs, outputs, strict=True):
                if known and symbol in known:
                    (value,) = apply_placed(STAND_IN, [known[symbol], value], {}, node.device)
                values[symbol] = value
            for symbol in node.inputs:
                if last_use[symbol] is node:
                    values.pop(symbol, None)
    return [values[output] for output in graph.outputs]


@final
@dataclass(frozen=True, eq=False)
class TracedPullback:
    """A custom gradient, as a graph from the results' cotangents and the saved values to the sources' gradients."""

    graph: OpGraph
    has_gradient: tuple[bool, ...]
    refusal: str | None
    # Why there is no graph. It matters only if somebody asks for this gradient.
    problem: str | None = None

    def __call__(self, upstream: Derivatives, saved: Tensors, wanted: Flags) -> Derivatives:
        if self.problem is not None:
            raise TracingError(self.problem)
        pairs = zip(upstream, self.graph.inputs, strict=False)
        cotangents = [full(like.shape, 0, dtype=like.dtype) if g is None else g for g, like in pairs]
        gradients = iter(interpret(self.graph, [x._value for x in (*cotangents, *saved)]))
        return [wrap(next(gradients)) if has else None for has in self.has_gradient]
