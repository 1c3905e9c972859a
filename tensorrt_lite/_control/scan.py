"""`scan`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, final

from tensorrt_lite._autodiff.arguments import check_callable
from tensorrt_lite._autodiff.graph_transforms import as_mapped, stacked, traced_like, vmap_graph
from tensorrt_lite._autodiff.linearity import roles_in_loop
from tensorrt_lite._autodiff.rematerialisation import recompute_grad
from tensorrt_lite._base import tree
from tensorrt_lite._base.lists import Flags, chosen, present, split
from tensorrt_lite._base.shapes import Shaped, Spec, as_shape
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control import primitive
from tensorrt_lite._control.primitive import BODY, ControlFlowOp, at
from tensorrt_lite._control.regions import Region, as_own, goes_on_eagerly, in_order_of, matched, own_leaves
from tensorrt_lite._control.steps import LoopStep, loop_with_tangents, step_back
from tensorrt_lite._core import order
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.schema import COUNT, FLAG, require, require_alike
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import OpGraph, finished, specs_of
from tensorrt_lite._ir.higher_order import Batch, Derivatives, Role, Tensors
from tensorrt_lite._ops.shape.shaping import concat, moveaxis, reshape, stack
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError


def _infer(*inputs: Shaped, body: Body, constants: int, states: int, length: int, reverse: bool) -> list[Spec]:
    require(constants + states <= len(inputs), "it has fewer inputs than constants and states")
    (fixed, state, xs), (new, ys) = split(inputs, constants, states), split(body.graph.outputs, states)
    require(all(x.shape[:1] == (length,) for x in xs), "what it goes along should have length {}", length)
    require_alike("inputs of the body", body.graph.inputs, [*fixed, *state, *[Spec(x.shape[1:], x.dtype) for x in xs]])
    require_alike("new states", new, state)
    return [*specs_of(new), *[stacked(y, length) for y in ys]]


def _kernel(xp: ModuleType, *inputs: Array, body: Body, constants: int, states: int, length: int, reverse: bool) -> Any:
    fixed, state, xs = split(inputs, constants, states)
    ys, run = [xp.empty((length, *y.shape), y.dtype) for y in body.graph.outputs[states:]], body.run
    for position in primitive.while_wanted(reversed(range(length)) if reverse else range(length)):
        outputs = run([*fixed, *state, *[x[position, ...] for x in xs]])
        state = list(outputs[:states])
        for y, result in zip(ys, outputs[states:], strict=True):
            y[position, ...] = result
    return [*state, *ys]


def _step_of(params: Params) -> LoopStep:
    return LoopStep(params["body"], params["constants"], params["states"])


def _with_history(step: LoopStep, kept: Flags) -> Body:
    """A body with more results: the `kept` parts of the state that it was given."""

    def make() -> Body:
        graph, device = step.body.graph, step.body.device
        outputs = [*graph.outputs, *chosen(step.parts(graph.inputs)[1], kept)]
        return Body(finished(graph.inputs, graph.nodes, outputs, device), device, extends=step.body)

    return step.body.derived(("history", step[1:], kept), make)


@final
class _Scan(ControlFlowOp):
    """The inputs are `constants`, then `states`, then tensors that are sliced along their first axis."""

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        return roles_in_loop(params["body"].graph, *_step_of(params).parts(roles))

    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Params) -> Sequence[Any]:
        step = _step_of(params)
        back = step_back(step, present(likes), present(upstream))
        if not any(back.wanted):
            return [None] * len(inputs)
        (constants, _, xs), start = step.parts(inputs), back.first_state(step, inputs, upstream)
        # Each step is computed again from its state, of which only what the gradients read is kept.
        graph = back.body.graph
        before, states, after = split(graph.inputs, len(constants) + len(start), step.states)
        read = {x for node in graph.nodes for x in node.inputs}
        kept = tuple(x in read for x in states)
        history = self(inputs, **params | {"body": _with_history(step, kept)})[len(upstream) :] if any(kept) else []
        lean = OpGraph([*before, *chosen(states, kept), *after], graph.nodes, graph.outputs)
        body = back.body.derived("lean", lambda: back.body.like(lean))
        given = [*constants, *start, *history, *xs, *chosen(upstream[step.states :], back.seeded)]
        gradients = _loop(params["length"], LoopStep(body, len(constants), len(start)), given, not params["reverse"])
        return back.gradients(step, gradients)

    def with_tangents(self, inputs: Tensors, tangents: Derivatives, params: Params) -> tuple[Tensors, Derivatives]:
        loop = functools.partial(_loop, params["length"], reverse=params["reverse"])
        return loop_with_tangents(loop, _step_of(params), inputs, tangents)

    def for_batch(self, batch: Batch, inputs: Tensors, mapped: Sequence[bool], params: Params) -> tuple[Tensors, Flags]:
        step = _step_of(params)
        flags, wanted = step.mapped(batch, tuple(mapped))
        body, _ = vmap_graph(step.body, batch, flags, wanted)
        given = _swapped(as_mapped(inputs, mapped, flags, batch), flags, step.constants + step.states)
        return _swapped(self(given, **params | {"body": body}), wanted, step.states), wanted


def _swapped(tensors: Tensors, mapped: Flags, start: int) -> list[Tensor]:
    """From `start` on, the batch and the steps change places."""
    return [
        moveaxis(x, 0, 1) if has and i >= start else x for i, (x, has) in enumerate(zip(tensors, mapped, strict=True))
    ]


_PARAMS = {"body": BODY, "constants": COUNT, "states": COUNT, "length": COUNT, "reverse": FLAG}
SCAN = _Scan("scan", params=_PARAMS, infer=_infer, kernel=_kernel)


def _loop(length: int, step: LoopStep, inputs: Tensors, reverse: bool = False) -> list[Tensor]:
    return SCAN(inputs, **step._asdict(), length=length, reverse=reverse)


def _in_stretches(length: int, step: LoopStep, inputs: Tensors) -> list[Tensor]:
    """A scan of scans. Going back, each computes its steps again, and so only one at a time has their states."""
    root = math.isqrt(length)
    if root < 2:
        return _loop(length, step, inputs)
    # A size that leaves no steps over spares a second loop, and a copy of the results.
    size = next((size for size in range(root, 3 * root // 2) if length % size == 0), root)
    (constants, state, xs), count = step.parts(inputs), length // size
    whole = count * size
    stretches = [reshape(x[:whole], (count, size, *x.shape[1:])) for x in xs]
    likes: list[Shaped] = [*constants, *state, *[Spec(x.shape[1:], x.dtype) for x in stretches]]
    outer = step._replace(body=traced_like(step.body, functools.partial(_loop, size, step), likes))
    state, ys = split(_loop(count, outer, [*constants, *state, *stretches]), step.states)
    ys = [reshape(y, (whole, *y.shape[2:])) for y in ys]
    if whole < length:
        state, rest = split(_loop(length - whole, step, [*constants, *state, *[x[whole:] for x in xs]]), step.states)
        ys = [concat(parts) for parts in zip(ys, rest, strict=True)]
    return [*state, *ys]


@final
class _ScanArguments:
    """One call of `scan`, with its arguments taken apart."""

    def __init__(self, function: Callable[..., Any], state: Any, xs: Any, length: int | None) -> None:
        self.function = function
        self.state, self.state_structure = own_leaves(state)
        self.orders = [x._strides for x in self.state]
        self.xs, self.xs_structure = own_leaves(xs)
        # The nesting and the leaves of the first step's result.
        self.first: tuple[tree.Structure, list[Spec]] | None = None
        paths = tree.leaf_paths(self.xs_structure, "xs")
        lengths = {x.shape[0] if x.shape else None: path for x, path in zip(self.xs, paths, strict=True)}
        if None in lengths:
            raise ShapeError(f"scan: {lengths[None]} has no axis to go along. Close over it, or put it in the state.")
        if length is not None:
            lengths[as_shape("scan", operator.index(length))[0]] = "length"
        if not lengths:
            raise ArgumentError("scan: expected xs or a length.")
        if len(lengths) > 1:
            found = " and ".join(f"{count} in {path}" for count, path in lengths.items())
            raise ShapeError(f"scan: expected one number of steps, got {found}.")
        self.length: int = next(iter(lengths))  # type: ignore[assignment]

    def step(self, state: Tensors, slices: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        state, slices = in_order_of(state, self.orders), list(map(order.row_like, slices, self.xs))
        answer = self.function(tree.unflatten(self.state_structure, state), tree.unflatten(self.xs_structure, slices))
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise ArgumentTypeError(
                f"scan: the step must return (state, y), where y may be None; got {type(answer).__name__}."
            )
        new = matched("scan", "the new state", answer[0], self.state_structure, self.state, "the first state")
        new = in_order_of(new, self.orders)
        if self.first is not None:
            return new, matched("scan", "y", answer[1], *self.first, "the first step's")
        ys, structure = own_leaves(answer[1])
        self.first = structure, specs_of(ys)
        return new, ys

    def _stretch(self, state: list[Tensor], positions: range) -> tuple[list[Tensor], list[Tensor]]:
        state, rows = list(map(as_own, state)), []
        for position in positions:
            state, ys = self.step(state, [as_own(x[position]) for x in self.xs])
            rows.append(ys)
        return state, [stack(column) for column in zip(*rows, strict=True)]

    def eagerly(self, checkpoint: bool) -> tuple[list[Tensor], list[Tensor]]:
        if not checkpoint:
            return self._stretch(self.state, range(self.length))
        state, parts, size = self.state, [], math.isqrt(self.length)
        for start in range(0, self.length, size):
            state, ys = recompute_grad(self._stretch)(state, range(start, min(start + size, self.length)))
            parts.append(ys)
        return state, [concat(column) for column in zip(*parts, strict=True)]

    def as_one_op(self, checkpoint: bool) -> tuple[list[Tensor], list[Tensor]]:
        region, count = Region(), len(self.state)
        step, homes = region.trace_loop(lambda given: self.step(*split(given, count)), self.state, self.xs)
        loop = functools.partial(_in_stretches if checkpoint else _loop, self.length, step)
        results = [at(as_own(y), home) for y, home in zip(region.run(loop, self.state, self.xs), homes, strict=False)]
        return in_order_of(results[:count], self.orders), results[count:]


def scan(
    step: Callable[[Any, Any], Any], state: Any, xs: Any = None, length: int | None = None, checkpoint: bool = False
) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` for each `x` along the first axis of `xs`.

    It gives the last state and the stacked `y`. All three are pytrees, and the last two may be None. In a traced
    function `step` is traced once, however many steps there are. With `checkpoint`, a gradient keeps about twice
    the square root of the steps' states and not all, at the cost of running the steps once more.
    """
    check_callable("scan", step)
    this = _ScanArguments(step, state, xs, length)
    # With no steps, only a trace can tell what they would give.
    is_eager = this.length and not current_scope().interpreter.is_tracing
    try:
        last, ys = this.eagerly(checkpoint) if is_eager else this.as_one_op(checkpoint)
    except Exception as error:
        if not goes_on_eagerly("scan", error):
            raise
        last = None
    if last is None:
        return scan(step, state, xs, length, checkpoint)
    assert this.first is not None
    return tree.unflatten(this.state_structure, last), tree.unflatten(this.first[0], ys)
