"""The interpreter that records ops into a graph instead of running them."""

from collections.abc import Sequence
from typing import final

from tensorrt_lite._autodiff.custom import CUSTOM_GRADIENT, with_zeros
from tensorrt_lite._base.callsite import CallSite, OnBehalf, call_site
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core.cell import Cell, Itself
from tensorrt_lite._core.dispatch import COPY, apply_placed
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import REGISTRY, Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ir.graph import Graph, Node, Symbol, without_dead_nodes
from tensorrt_lite._ops.gradient_control import STAND_IN, STOP_GRADIENT
from tensorrt_lite._ops.handles.views import is_snapshot, origin_of, wake_views
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError


class Tracer(Interpreter):
    """The bottom of its chain: enclosing tapes see the finished graph, never the ops that made it."""

    is_tracing = True

    def __init__(self, outer: Interpreter, *, is_for_gradient: bool = False) -> None:
        self._outer = outer
        self._is_for_gradient = is_for_gradient
        # Symbols hold this and not the tracer, so that a graph does not keep what the trace touched.
        self._token = object()
        self._nodes: list[Node] = []
        self._inputs: list[Symbol] = []
        # The turns of a loop share their sites, which would else be most of what the garbage collector walks.
        self._shared_sites: dict[CallSite, CallSite] = {}
        # Values from outside, which become inputs so that enclosing tapes see them.
        self.captures: dict[Value, Symbol] = {}
        self.cell_inputs: dict[Cell, Symbol] = {}
        self.cell_writes: dict[Cell, Symbol] = {}
        # All that has been written to each cell, and the node of each result among the first `_indexed`.
        self._contents: dict[Cell, set[Symbol]] = {}
        self._makers: dict[Symbol, Node] = {}
        self._indexed = 0
        # Cells that were made here, with their first values, and the random streams as they stood by then.
        self.new_cells: dict[Cell, Symbol] = {}
        self.streams: dict[Cell, Symbol] = {}
        self.copied_cells: dict[Cell, Device] = {}
        # Outside values whose numbers Python has seen, and those among them that left implicitly.
        self.exits: set[Value] = set()
        self.implicit_exits: set[Value] = set()
        # Handles that exist outside the trace and were written to, with the values that they had before.
        self.touched: dict[int, tuple[Tensor, Value]] = {}
        self.arguments: set[int] = set()
        # The outside values that those stand for.
        self.passed: set[Value] = set()
        self._unfollowed: set[Value] = set()

    def placeholder(self, like: Shaped, device: Device | None) -> Value:
        self._inputs.append(Symbol(like, device, self._token))
        return Value(self._inputs[-1], device)

    def owns(self, value: Value) -> bool:
        return type(value.recalled()) is Symbol and value.data.trace is self._token

    def symbol_of(self, value: Value) -> Symbol:
        if self.owns(value):
            return value.data  # type: ignore[no-any-return]
        if type(value.data) is Symbol and not self._outer.is_tracing:
            raise value.data.misuse()
        if value.device is None and not isinstance(value.data, Abstract):
            return Symbol(value, None, self._token, value.data)
        if value not in self.captures:
            self.captures[value] = self.placeholder(value, value.device).data
        return self.captures[value]

    def _add(self, op: Op, inputs: Sequence[Symbol], params: Params, device: Device) -> tuple[Symbol, ...]:
        outputs = tuple([Symbol(spec, device, self._token) for spec in op.specs(inputs, params)])
        site = call_site(with_callers=True)
        self._nodes.append(Node(op, tuple(inputs), params, outputs, device, self._shared_sites.setdefault(site, site)))
        return outputs

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        if op is CUSTOM_GRADIENT and not isinstance(params["pullback"], _TracedPullback):
            saved_from = len(params["results"]) + params["sources"] + params["strays"]
            pullback = _TracedPullback(self, params, inputs[saved_from:], device)
            inputs, params = [*inputs[:saved_from], *pullback.take_captures()], params | {"pullback": pullback}
        outputs = [Value(x, device) for x in self._add(op, list(map(self.symbol_of, inputs)), params, device)]
        if scope.journal is not None:
            scope.journal.note(self, op, inputs, params, device, outputs)
        return outputs

    def read(self, cell: Cell) -> Value:
        if self._is_for_gradient:
            return self._outer.read(cell)
        return self._read(cell, self.cell_writes.get(cell))

    def content_of(self, cell: Cell) -> object:
        return self.cell_writes.get(cell)

    def _read(self, cell: Cell, written: Symbol | None) -> Value:
        if written is None and cell.base in self.new_cells:
            (written,) = self._add(STOP_GRADIENT, [self.new_cells[cell.base]], {}, cell.device)  # type: ignore[arg-type]
        if written is not None:
            return Value(written, written.device)
        if cell not in self.cell_inputs:
            self.cell_inputs[cell] = self.placeholder(cell, cell.device).data
        return Value(self.cell_inputs[cell], cell.device)

    def _stems_from(self, symbol: Symbol, cell: Cell) -> bool:
        """Whether a derivative flows to `symbol` from a read of `cell`."""
        reads = self._contents.get(cell, set()) | {self.cell_inputs.get(cell)} - {None}
        for node in self._nodes[self._indexed :] if reads else ():
            self._makers.update(dict.fromkeys(node.outputs, node))
            self._indexed += 1
        seen, queue = {symbol}, [symbol] if reads else []
        for each in queue:
            if each in reads:
                return True
            if (maker := self._makers.get(each)) is not None and each.dtype.kind in INEXACT_KINDS:
                moving = {x for place, x in enumerate(maker.inputs) if maker.op.differentiates(place)}
                queue += moving - seen
                seen |= moving
        return False

    def _as_content(self, symbol: Symbol, cell: Cell) -> Symbol:
        """A gradient goes to what was assigned. If that does not lead on to the variable, it goes there as well."""
        if cell.dtype.kind not in INEXACT_KINDS or cell.device is None or cell.is_empty:
            return symbol
        if not self._stems_from(symbol, cell):
            both = self._add(REGISTRY["add"], [symbol, self._read(Itself(cell), None).data], {}, cell.device)
            (symbol,) = self._add(STAND_IN, [symbol, *both], {}, cell.device)
        self._contents.setdefault(cell, set()).add(symbol)
        return symbol

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        if self._is_for_gradient:
            raise TracingError("The gradient function of a custom gradient cannot change state in a traced call.")
        for cell, value in zip(cells, values, strict=True):
            self.cell_writes[cell] = self._as_content(self.symbol_of(value), cell)
            if cell.is_empty and cell not in self.new_cells:
                self.new_cells[cell] = self.cell_writes[cell]
                self.streams = {other: symbol for other, symbol in self.cell_writes.items() if other.device is None}

    def is_differentiating(self, value: Value) -> bool:
        if self.owns(value):
            return False
        self.implicit_exits.add(value)
        return self._outer.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        if self.owns(value):
            raise TracingError(
                f"{how} needs the numbers of a traced tensor ({describe(value)}), which a traced function does "
                "not have. To choose by a tensor use where or cond; to loop on one, while_loop or scan; and to "
                "look at one, return it."
            )
        self.exits.add(value)
        self._outer.note_exit(value, how)

    def note_write(self, tensor: Tensor) -> None:
        if id(tensor) in self.arguments or not self.owns(tensor._value):
            if is_snapshot(tensor):
                raise TracingError(
                    "Traced code writes through a slice of a variable that was taken outside it. Take the "
                    "slice inside, or pass it to the function as an argument."
                )
            self.touched.setdefault(id(tensor), (tensor, tensor._value))

    def undo_writes(self) -> list[tuple[Tensor, Value, Value]]:
        """Give the handles from outside their old values back. Returns each with that and its last value."""
        for handle, _ in self.touched.values():
            if origin_of(handle) is None:
                wake_views(handle)
        changes = [(handle, old, handle._value) for handle, old in self.touched.values()]
        for handle, old, _ in changes:
            handle._value = old
        return changes

    def note_unfollowed(self, slices: Sequence[Value]) -> None:
        self._unfollowed.update(slices)
        self._outer.bottom.note_unfollowed(slices)

    def note_copy(self, cell: Cell, destination: Device) -> None:
        self.copied_cells[cell] = destination

    def note_all_have_run(self) -> None:
        for node in self._nodes:
            node.has_run = True

    def needed_by(self, outputs: Sequence[Symbol]) -> Graph:
        """The graph of `outputs` alone, without the other ops that can fail."""
        live, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if not live.isdisjoint(node.outputs):
                nodes.append(node)
                live.update(node.inputs)
        return Graph([symbol for symbol in self._inputs if symbol in live], nodes[::-1], outputs)

    def finish(self, outputs: Sequence[Symbol], fallback: Device) -> Graph:
        """The graph of what `outputs` need. Each output is the result of a node of its own."""
        if any(value in self.captures or value in self.passed for value in self._unfollowed):
            raise TracingError(
                "Traced code differentiates by a variable, and uses a slice of it that was taken outside, which "
                "later calls may find out of date. Take the slice inside, or use its .copy() as a constant."
            )
        unused = {output for node in self._nodes for output in node.outputs}
        distinct = []
        for output in outputs:
            distinct.append(output if output in unused else self._add(COPY, [output], {}, output.device or fallback)[0])
            unused.discard(output)
        graph = without_dead_nodes(Graph(self._inputs, self._nodes, distinct))
        read = {symbol for node in graph.nodes for symbol in node.inputs}
        return Graph([symbol for symbol in self._inputs if symbol in read], graph.nodes, graph.outputs)


class RefusedError(TracingError):
    """A derivative has reached a value that refuses one. Unlike a missing rule, this matters even if it is unused."""


def refusal_of(node: Node) -> str | None:
    return getattr(node.params["pullback"], "refusal", None) if node.op is CUSTOM_GRADIENT else None


def interpret(graph: Graph, inputs: Sequence[Value], known: dict[Symbol, Value] | None = None) -> list[Value]:
    """Call a graph's ops one by one under the current chain.

    A value in `known` takes its symbol's place, while its gradient still flows through the symbol's op.
    """
    values = dict(zip(graph.inputs, inputs, strict=True))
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
    return [values[output] for output in graph.outputs]


@final
class _TracedPullback:
    """A custom gradient as a graph. The values that its Python function closed over are saved inputs."""

    def __init__(self, outer: Tracer, params: Params, saved: Sequence[Value], device: Device) -> None:
        tracer, specs = Tracer(outer, is_for_gradient=True), params["results"]
        upstream = [tracer.placeholder(spec, device) for spec in specs]
        self._specs, self.refusal = specs, getattr(params["pullback"], "refusal", None)
        self._captures: list[Value] = []
        self._problem: str | None = None
        try:
            with Override(interpreter=tracer, device=device, placement="silent"):
                gradients = params["pullback"](
                    list(map(wrap, upstream)), list(map(wrap, saved)), (True,) * params["sources"]
                )
                outputs = [tracer.symbol_of(g._value) for g in gradients if g is not None]
        except Exception as error:
            # It matters only if somebody asks for this gradient.
            self._problem = f"A custom gradient could not be traced. {type(error).__name__}: {error}"
            return
        self._has_gradient = [g is not None for g in gradients]
        graph = tracer.finish(outputs, device)
        self._graph = Graph(
            [*(value.data for value in upstream), *tracer.captures.values()], graph.nodes, graph.outputs
        )
        self._captures = list(tracer.captures)

    def take_captures(self) -> list[Value]:
        captures, self._captures = self._captures, []
        return captures

    def __call__(
        self, upstream: Sequence[Tensor | None], saved: Sequence[Tensor], wanted: tuple[bool, ...]
    ) -> list[Tensor | None]:
        if self._problem is not None:
            raise TracingError(self._problem)
        gradients = iter(interpret(self._graph, [x._value for x in (*with_zeros(upstream, self._specs), *saved)]))
        return [wrap(next(gradients)) if has else None for has in self._has_gradient]
