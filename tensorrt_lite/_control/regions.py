"""Users' branches and steps. Their predicates, states and results are checked in the same way eager and traced.

When they are traced, what they close over becomes inputs, and their effects become state.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from tensorrt_lite._autodiff.arguments import as_argument
from tensorrt_lite._autodiff.graph_transforms import FlatFunction
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.callsite import first_line
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.lists import split
from tensorrt_lite._base.shapes import Shaped, Spec, describe
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control.primitive import at
from tensorrt_lite._control.steps import LoopStep
from tensorrt_lite._core import order
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import COPY, apply
from tensorrt_lite._core.op import BROADCASTS, Mover
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Abstract, Value, WeakFloat
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, finished
from tensorrt_lite._ir.higher_order import Tensors
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.handles.views import origin_of
from tensorrt_lite._ops.handles.writes import prepare_write, write
from tensorrt_lite._ops.shape.shaping import RESHAPE
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device, preferred, widest
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import DTypeError, ShapeError, TracingError

# A variable's cell, or a value that a function closed over.
Outside = Cell | Value
# It returns a pytree of tensors.
PytreeFunction: TypeAlias = Callable[[list[Tensor]], Any]

# A generator goes on from the component that has drawn most often, so that no draw comes twice.
_LATEST = Mover(
    "latest",
    infer=COPY.infer,
    kernel=lambda xp, x: np.max(list(x[1]._backend.copies(x[0]).values()), axis=0),
    batch=BROADCASTS,
)


def as_predicate(name: str, answer: Any) -> Tensor:
    predicate = asarray(answer)
    if predicate.size != 1:
        raise ShapeError(f"{name}: expected one truth value, got {describe(predicate)}. Use any, all or where.")
    return cast(apply(RESHAPE, predicate, shape=()) if predicate.shape else predicate, dtypes.bool_)


def is_known(predicate: Tensor) -> bool:
    """Whether Python can go by it."""
    value: Any = predicate._value
    if current_scope().interpreter.is_tracing or isinstance(value.data, Abstract):
        return False
    return value.device._width == 1 or len(set(map(bool, value.device._backend.copies(value.result()).values()))) == 1


def goes_on_eagerly(name: str, error: Exception) -> bool:
    """After a branch or a step could not be traced. A traced call then leaves it to Python, as eager code does."""
    interpreter = current_scope().interpreter
    if not interpreter.is_tracing:
        return False
    try:
        interpreter.stop_tracing(f"{name} cannot be traced: {first_line(error)}")
    except TracingError:
        return False
    return not interpreter.is_tracing


def as_own(leaf: Any) -> Tensor:
    """A tensor that nobody else holds. With no axes it acts as a scalar, whatever it was made from."""
    own = as_argument(leaf if is_tensor(leaf) else asarray(leaf))
    return order.like(wrap(own._value), own)


def in_order_of(leaves: Iterable[Tensor], orders: Sequence[Strides]) -> list[Tensor]:
    """Give private tensors these memory orders. A loop's step is traced once, so its state keeps the first one's."""
    leaves = list(leaves)
    for leaf, strides in zip(leaves, orders, strict=True):
        leaf._strides = strides
    return leaves


def own_leaves(pytree: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(pytree)
    return list(map(as_own, leaves)), structure


def matched(
    name: str, what: str, pytree: Any, structure: tree.Structure, likes: Sequence[Shaped], model: str
) -> list[Tensor]:
    """The leaves of `pytree`, which must be nested, shaped and typed as the `model` is. A number takes its dtype."""
    leaves = []
    for leaf, like in zip(tree.flatten_like(structure, pytree, f"{name}: {what}"), likes, strict=True):
        kind = float if isinstance(leaf, WeakFloat) else type(leaf)
        if kind in (int, float, complex) and promote(like.dtype, kind) == like.dtype:
            leaf = asarray(leaf, dtype=like.dtype)
        leaves.append(x := as_own(leaf))
        if (x.shape, x.dtype) != (like.shape, like.dtype):
            error, cure = (ShapeError, "shape") if x.shape != like.shape else (DTypeError, "dtype")
            path = tree.leaf_paths(structure, what)[len(leaves) - 1]
            raise error(f"{name}: {path} is {describe(x)}, but {model} has {describe(like)}. Give both one {cure}.")
    return leaves


class Closure(NamedTuple):
    """One traced function. Its graph's outputs are its results, and then the new values of what it `writes`."""

    graph: OpGraph
    arguments: list[Symbol]
    reads: dict[Outside, Symbol]
    results: Sequence[Symbol]
    writes: list[Outside]
    structure: tree.Structure


@final
class Region:
    """The functions of one branch or loop. Trace them all, then `close` it, and `run` an op on their steps."""

    def __init__(self) -> None:
        self._scope = current_scope()
        self._closures: list[Closure] = []
        # Tensors from outside that are written to, by the values that they have now.
        self._handles: dict[Value, Tensor] = {}

    def trace(self, function: PytreeFunction, likes: Sequence[tuple[Shaped, Device]] = ()) -> Closure:
        tracer = Tracer(self._scope.interpreter)
        arguments = [tracer.placeholder(*like) for like in likes]
        symbols = [value.data for value in arguments]
        new: dict[Outside, Symbol] = {}
        try:
            with Override(interpreter=tracer):
                returned = tracer.speculate(lambda: function(list(map(wrap, arguments))), function)
                leaves, structure = tree.flatten(returned)
                results = [tracer.symbol_of(leaf._value) for leaf in leaves]
        finally:
            for handle, old, last in tracer.undo_writes():
                if last is not old:
                    self._handles[old], new[old] = handle, tracer.symbol_of(last)
        new |= {cell: symbol for cell, symbol in tracer.cell_writes.items() if cell not in tracer.new_cells}
        for cell, destination in tracer.copied_cells.items():
            self._scope.interpreter.note_copy(cell, destination)
        graph = tracer.finish([*results, *new.values()], self._scope.device or self._scope.settings.device)
        outside: dict[Any, Symbol] = {**tracer.captures, **tracer.cell_inputs}
        reads = {thing: symbol for thing, symbol in outside.items() if symbol in graph.inputs}
        self._closures.append(Closure(graph, symbols, reads, results, list(new), structure))
        return self._closures[-1]

    def trace_loop(self, step: PytreeFunction, state: Tensors, xs: Tensors = ()) -> tuple[LoopStep, list[Any]]:
        """Trace a loop's one function and close. Also gives the devices of its results."""
        devices, slices = [x.device for x in state], [(Spec(x.shape[1:], x.dtype), x.device) for x in xs]
        while True:
            closure = self.trace(step, [*zip(state, devices, strict=True), *slices])
            new = [y.device for y in closure.results]
            if (wider := list(map(widest, devices, new))) == devices:
                self.close([*state, *xs])
                return self.step_of(closure, len(state)), [*map(widest, new, devices), *new[len(state) :]]
            # A state that becomes parallel is so from the start.
            devices = wider
            self._closures.pop()

    def close(self, operands: Tensors) -> None:
        closures = self._closures
        # What the functions write to is passed from step to step.
        self._effects: list[Outside] = list(dict.fromkeys(x for closure in closures for x in closure.writes))
        reads = dict.fromkeys(x for closure in closures for x in closure.reads)
        self._constants: list[Outside] = [x for x in reads if x not in self._effects]
        devices = [node.device for closure in closures for node in closure.graph.nodes]
        self.device: Device = widest(preferred(devices) or self._scope.settings.device, *(x.device for x in operands))

    def streams(self, start: int) -> tuple[int, ...]:
        """Where the random generators' states are, if the effects begin at `start`."""
        return tuple(i for i, x in enumerate(self._effects, start) if isinstance(x, Cell) and x.device is None)

    def step_of(self, closure: Closure, states: int = 0) -> LoopStep:
        """The effects follow the first `states` arguments and results, as more of the state."""
        device, count = self.device, len(closure.results)
        given = {x: closure.reads.get(x) or Symbol(x, device) for x in (*self._constants, *self._effects)}
        after = given | dict(zip(closure.writes, closure.graph.outputs[count:], strict=True))
        inputs = [given[x] for x in self._constants] + closure.arguments[:states]
        inputs += [given[x] for x in self._effects] + closure.arguments[states:]
        outputs = list(closure.graph.outputs[:count])
        outputs[states:states] = [after[x] for x in self._effects]
        # An op needs an output through which to fail.
        outputs = outputs or [Symbol(nothing := np.array(False), None, constant=nothing)]
        graph = finished(inputs, closure.graph.nodes, outputs, device)
        body = _in_parallel(graph, device) if device._width > 1 else Body(graph, device)
        return LoopStep(body, len(self._constants), states + len(self._effects))

    def run(self, op: FlatFunction, state: Tensors = (), xs: Tensors = ()) -> list[Tensor]:
        """Call `op` on a step's inputs, and carry out the effects among its outputs. Gives the others."""
        interpreter = self._scope.interpreter
        cells = [x for x in self._effects if isinstance(x, Cell)]
        for handle in self._handles.values():
            prepare_write(handle)

        def now(x: Outside) -> Tensor:
            return wrap(
                interpreter.read(x) if isinstance(x, Cell) else self._handles[x]._value if x in self._handles else x
            )

        with Locked(cells):
            inputs = [*map(now, self._constants), *state, *map(now, self._effects), *xs]
            with Override(device=self.device, placement="silent"):
                state, effects, results = split(op(inputs), len(state), len(self._effects))
            after = {x: self._brought_home(x, new)._value for x, new in zip(self._effects, effects, strict=True)}
            if cells:
                interpreter.write(cells, [after[cell] for cell in cells], self._scope)
        for old, handle in self._handles.items():
            if origin_of(handle) is None:
                write(handle, after[old])
        return [*state, *results]

    def _brought_home(self, x: Outside, new: Tensor) -> Tensor:
        if x.device is not None or not isinstance(x, Cell):
            return at(new, x.device)
        home = manager.home_of_streams(self.device)
        return apply(_LATEST, new, device=home) if self.device._width > 1 else at(new, home)


def _in_parallel(graph: OpGraph, device: Device) -> Body:
    """Custom gradients move along with their ops. Going back and forth would divide and sum their derivatives."""

    def taken_along(param: Any) -> Any:
        if isinstance(param, TracedPullback):
            return replace(param, graph=_in_parallel(param.graph, device).graph)
        return _in_parallel(param.graph, device) if isinstance(param, Body) else param

    def fitted(node: OpNode) -> OpNode:
        # Until the outermost branch or loop ends, each component goes on from its own state of a generator.
        op = COPY if node.op is _LATEST else node.op
        return replace(node, op=op, params={key: taken_along(param) for key, param in node.params.items()})

    nodes = [node if node.device is device else fitted(node) for node in graph.nodes]
    return Body(OpGraph(graph.inputs, nodes, graph.outputs), device)
