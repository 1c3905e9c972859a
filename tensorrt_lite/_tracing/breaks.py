"""The tracer of a call. Where the body needs numbers it runs what it has recorded, and goes on."""

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, final

from tensorrt_lite._base.shapes import count_bytes, describe
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, current_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, finished, without_dead_nodes, without_unread_inputs
from tensorrt_lite._ir.recorder import Result, interpret
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.call.routine import raise_failure
from tensorrt_lite._tracing.guards.rewriting import call_heard_by, may_be_caught
from tensorrt_lite._tracing.recorded import Recorded
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import Error

# Recording an op takes about as long as a CPU needs to write this many bytes and read them back, and a GPU 64 times as
# many. Fusion has to save more than that.
BYTES_OF_AN_OP = 2 << 20
_GPU_FACTOR = 64
_OPS_OF_A_SEGMENT = 8
# After this many segments that fusion is of no use to, the rest of the call is eager.
MAX_SMALL_SEGMENTS = 16

# A `library` under which no result stands for an array.
OUR_API: Any = object()
_EITHER: Any = object()


class Owner(Protocol):
    @property
    def is_skippable(self) -> bool: ...
    def give_up(self, why: str) -> None: ...
    def note_write(self, tensor: Tensor) -> None: ...
    def speculate(self, trace: Callable[[], Any], callbacks: Sequence[Any]) -> Any: ...


def _held_elsewhere(nodes: Sequence[OpNode]) -> list[Symbol]:
    """The results that something other than the nodes refers to. A mistake here costs time, and never a number."""
    uses = Counter(id(x) for node in nodes for x in (*node.inputs, *node.outputs))
    # The first is held by nothing else.
    symbols = [Symbol(nodes[0].outputs[0], None), *(y for node in nodes for y in node.outputs)]
    counts = [count - uses[key] for key, count in zip(map(id, symbols), map(sys.getrefcount, symbols), strict=True)]
    return [symbol for symbol, count in zip(symbols, counts, strict=True) if count > counts[0]]


def gain_from_fusing(graph: OpGraph) -> float:
    """In the time that it takes to record one op."""
    outputs = set(graph.outputs)
    fused = [node for node in graph.nodes if isinstance(node.op, Elementwise) and node.outputs[0] not in outputs]
    saved = sum(count_bytes(node.outputs[0]) / (1 if node.device._is_host else _GPU_FACTOR) for node in fused)
    # An array is copied on its way in.
    saved -= sum(count_bytes(x) for x in graph.inputs if x.device is None)
    return saved / BYTES_OF_AN_OP - len(graph.nodes) - _OPS_OF_A_SEGMENT


@final
class CallTracer(Tracer):
    """Once it has stopped, it passes everything on to the chain of the call."""

    def __init__(self, scope: Scope, recorded: Recorded, owner: Owner) -> None:
        super().__init__(scope.interpreter)
        self._scope, self._recorded, self.owner = scope, recorded, owner
        self._given: dict[Symbol, Value] = {}
        self._values: list[weakref.ref[Value]] = []
        # What `content_of` said of a cell before a break, and what the outer chain has said since.
        self._committed: dict[Cell, tuple[object, object]] = {}
        self.versions: dict[Cell, object] = {}
        # How each symbol is made that depends on no input.
        self._constant: dict[Symbol, tuple[int, OpNode]] = {}
        # The values that eager code would hold as arrays, with their library, and that of the running instruction.
        self.arrays: weakref.WeakKeyDictionary[Value, ModuleType] = weakref.WeakKeyDictionary()
        self.library: Any = None
        self._neutral: weakref.WeakSet[Value] = weakref.WeakSet()
        self.foreign: dict[int, Value] = {}
        # A result of each op among the nodes whose error eager code would raise on the spot.
        self.may_have_failed: list[Symbol] = []
        self.has_new_segment = False
        self.gain = 0.0
        self._small_segments = 0

    def track(self, values: Sequence[Value]) -> None:
        self._values += map(weakref.ref, values)

    def placeholder(self, like: Any, device: Device | None) -> Value:
        self.track([value := super().placeholder(like, device)])
        return value

    def argument(self, value: Value) -> Value:
        stand_in = self.placeholder(value, value.device)
        self._given[stand_in.data] = value
        return stand_in

    def stand_in_for(self, array: Any) -> Value | None:
        return self.foreign.get(id(array)) if self.owner.is_skippable else None

    def speculate(self, trace: Callable[[], Result], *callbacks: Any) -> Result:
        return self.owner.speculate(trace, callbacks)  # type: ignore[no-any-return]

    # Recording

    def _library_of(self, inputs: Sequence[Value]) -> Any:
        """That of the arrays which eager code would get from an op, or `_EITHER` if it has only constants."""
        library = self.library
        if library is not None or not self.arrays:
            return None if library is OUR_API else library
        for value in inputs:
            if value in self.arrays:
                library = library if library and library.__name__ == "cupy" else self.arrays[value]
            elif value.device is not None and value not in self._neutral:
                return None
        return library or _EITHER

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        if not self.is_tracing:
            return self._outer.apply(op, inputs, params, device, scope)
        library = self._library_of(inputs)
        # NumPy itself raises at once.
        is_prompt = library not in (None, _EITHER) or scope.settings.execution == "sync"
        can_raise = op.fails_at_call or (is_prompt and op.can_fail and op.can_fail(*inputs, **params))
        if can_raise and (not self.owner.is_skippable or may_be_caught()):
            self.pause(f"an error of {op.name} may be caught")
            outputs = self._outer.apply(op, inputs, params, device, scope)
            raise_failure(outputs[0])
        else:
            self.track(outputs := super().apply(op, inputs, params, device, scope))
            self.may_have_failed += [outputs[0].data] * bool(can_raise)
        if library is _EITHER:
            self._neutral.update(outputs)
        elif library is not None:
            self.arrays.update(dict.fromkeys(outputs, library))
        return outputs

    def add(self, op: Op, inputs: Sequence[Symbol], params: Params, device: Device) -> tuple[Symbol, ...]:
        outputs = super().add(op, inputs, params, device)
        if all(x.constant is not None or x in self._constant for x in inputs):
            self._constant.update(dict.fromkeys(outputs, (len(self.nodes), self.nodes[-1])))
        return outputs

    def _gives_way_to(self, problem: str) -> bool:
        if self._outer.depth:
            self.stop_tracing(problem[0].lower() + problem[1:].rstrip("."))
        return not self.is_tracing

    def read(self, cell: Cell) -> Value:
        if not self.is_tracing:
            return self._outer.read(cell)
        self.track([value := super().read(cell)])
        return value

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        if not self.is_tracing:
            return self._outer.write(cells, values, scope)
        super().write(cells, values, scope)
        self.versions.update((cell, object()) for cell in cells)

    def content_of(self, cell: Cell) -> object:
        if cell in self.cell_writes:
            return self.versions[cell]
        if cell not in self._committed:
            return None if self.is_tracing else self._outer.bottom.content_of(cell)
        ours, theirs = self._committed[cell]
        return ours if (now := self._outer.bottom.content_of(cell)) is theirs else now

    def note_exit(self, value: Value, how: str) -> None:
        if self.owns(value) and value.data in self._constant:
            return self._evaluate(value.data)
        if self.owns(value):
            self.pause(
                f"{how} needs the numbers of a traced tensor ({describe(value)}). To choose by a tensor use where or "
                "cond; to loop on one, while_loop or scan; and to look at one, return it"
            )
        super().note_exit(value, how)

    def note_write(self, tensor: Tensor) -> None:
        if self.is_tracing:
            self.owner.note_write(tensor)
            super().note_write(tensor)

    def note_reshape(self, tensor: Tensor) -> None:
        if self.is_tracing:
            super().note_reshape(tensor)

    def note_copy(self, cell: Cell, destination: Device) -> None:
        super().note_copy(cell, destination) if self.is_tracing else self._outer.note_copy(cell, destination)

    # Running

    def _as_the_call(self, interpreter: Interpreter) -> Override:
        scope = self._scope
        return Override(
            interpreter=interpreter,
            settings=scope.settings,
            placement=scope.placement,
            device=scope.device,
            own_observers=scope.own_observers,
        )

    def _evaluate(self, symbol: Symbol) -> None:
        """Its numbers are the same in every call, so Python may have them. The graph still computes them."""
        nodes, known, waiting = {}, {}, [symbol]
        for x in waiting:
            if x.known is not None:
                known[x] = Value(x.known, x.device)
            elif x.constant is None and (entry := self._constant[x])[0] not in nodes:
                nodes[entry[0]] = entry[1]
                waiting += entry[1].inputs
        graph = OpGraph(list(known), [nodes[place] for place in sorted(nodes)], [symbol])
        with self._as_the_call(EAGER):
            symbol.known = call_heard_by(None, interpret, graph, list(known.values()))[0].result()

    def has_failed(self) -> bool:
        """Whether eager code would have raised by now. Finding out changes nothing."""
        checked, self.may_have_failed = self.may_have_failed, []
        graph = without_unread_inputs(without_dead_nodes(OpGraph(self.inputs, self.nodes, checked), keeps_errors=False))
        given = self._given | {symbol: value for value, symbol in self.captures.items()}
        given |= {symbol: cell.snapshot() for cell, symbol in self.cell_inputs.items() if symbol in graph.inputs}
        if not checked or any(isinstance(given[x].recalled(), Abstract) for x in graph.inputs):
            return False
        try:
            with self._as_the_call(EAGER):
                for value in call_heard_by(None, interpret, graph, [given[x] for x in graph.inputs]):
                    raise_failure(value)
        except Error:
            return True
        return False

    def forget_numbers(self) -> None:
        for symbol in self._constant:
            symbol.known = None

    def pause(self, why: str) -> None:
        self.owner.give_up(why)
        self.flush()
        if self._small_segments > MAX_SMALL_SEGMENTS:
            self.stop()

    def stop_tracing(self, why: str) -> None:
        self.owner.give_up(why)
        self.stop()

    def stop(self) -> None:
        if not self.is_tracing:
            return
        self.flush()
        self.is_tracing, self.tapes = False, self._outer.tapes
        scope: Scope | None = peek_scope()
        while scope is not None:
            link = scope.interpreter
            while link is not self and link.bottom is self:
                link.is_tracing, link = False, link.parent
            scope = scope.outer

    def flush(self, *, commits: bool = True) -> None:
        """Give each value that is still in use its numbers, and with `commits` each variable its new value."""
        if not self.inputs and not self.nodes and not self.cell_writes:
            return
        self.check_followed()
        written = self.cell_writes if commits else self.new_cells | self.streams
        nodes, inputs, cells, copies = self.nodes, self.inputs, self.cell_inputs, self.copied_cells
        given = self._given | {symbol: value for value, symbol in self.captures.items()}
        self.nodes, self.inputs, self.captures, self._given, self._constant = [], [], {}, {}, {}
        self.cell_inputs, self.cell_writes, self.new_cells, self.streams, self.copied_cells = {}, {}, {}, {}, {}
        self._contents, self._makers, self._indexed, self.touched = {}, {}, 0, {}
        outputs = list(dict.fromkeys([*(_held_elsewhere(nodes) if nodes else ()), *written.values()]))
        outer, scope = self._outer, self._scope
        graph = without_unread_inputs(finished(inputs, nodes, outputs, scope.device or scope.settings.device))
        with self._as_the_call(outer), Locked({*written, *(cell.base for cell in cells)}):
            given |= {symbol: outer.read(cell) for cell, symbol in cells.items() if not cell.is_empty}
            results = call_heard_by(None, self._run, graph, [given[x] for x in graph.inputs])
            outcomes = dict(zip(outputs, results, strict=False))
            for symbol, value in (outcomes | given).items():
                symbol.outcome = value
            values, self._values = self._values, []
            for value in filter(None, map(weakref.ref.__call__, values)):
                if type(value.data) is Symbol:
                    value.recalled()
            if written:
                outer.write(list(written), [outcomes[symbol] for symbol in written.values()], current_scope())
        self._committed |= {cell: (self.versions[cell], outer.bottom.content_of(cell)) for cell in written}
        for cell, destination in copies.items():
            outer.note_copy(cell, destination)

    def _run(self, graph: OpGraph, inputs: list[Value]) -> Sequence[Value]:
        if not graph.nodes:
            return []
        segment, is_new = self._recorded.segment_for(graph)
        self.has_new_segment |= is_new
        self.gain += (gain := gain_from_fusing(graph))
        self._small_segments += gain <= 0
        if gain <= 0:
            return interpret(graph, inputs)
        if not graph.outputs:
            graph = OpGraph(graph.inputs, graph.nodes, graph.nodes[-1].outputs)
        runner, constants = self._recorded.prepare(segment, graph)
        if not any(node.can_fail for node in graph.nodes):
            return runner.call([*inputs, *constants], current_scope())
        with contextlib.suppress(Error):
            results = runner.call([*inputs, *constants], current_scope())
            raise_failure(results[0])
            return results
        # A compiled segment fails as a whole, while eager code's other results are good.
        return interpret(graph, inputs)
