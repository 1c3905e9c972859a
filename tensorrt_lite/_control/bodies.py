"""Tracing bodies, and calling them under each transform. The rules of branches and loops are made of these."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorrt_lite._autodiff.batching import Batching
from tensorrt_lite._autodiff.forward import Forward, Tangents
from tensorrt_lite._autodiff.nested import Batch, Nested
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.dispatch import COPY, apply, apply_placed, copy_value
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.op import BROADCASTS, Mover, Op, Params
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ir.graph import Graph, Node, bodies_in
from tensorrt_lite._ir.recorder import TracedPullback, interpret
from tensorrt_lite._ops.creation import full, iota
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.shape.shaping import RESHAPE, spread, with_rank
from tensorrt_lite._ops.statistics.reductions import argmax
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.derived import check_refusals, has_refusals
from tensorrt_lite._tracing.runner import draws_in
from tensorrt_lite._tracing.tracer import Tracer

Flags: TypeAlias = tuple[bool, ...]
Item = TypeVar("Item")

# A generator goes on from the component that has drawn most often, so that no draw comes twice.
LATEST = Mover(
    "latest",
    infer=COPY.infer,
    kernel=lambda xp, x: np.max(list(x[1]._backend.copies(x[0]).values()), axis=0),
    batch=BROADCASTS,
)


class Control(Nested):
    """An op whose params hold bodies, on whose device it runs."""

    def __init__(self, name: str, infer: Callable[..., Any], kernel: Callable[..., Any]) -> None:
        super().__init__(name, inputs="*inputs", infer=infer, kernel=kernel, many_outputs=True, can_fail=_can_fail)
        self.has_gradient = True

    def differentiates(self, position: int) -> bool:
        return True

    def keeps(self, wanted: Flags, params: Params) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def graphs(self, params: Params) -> list[Graph]:
        return [body.graph for body in bodies_in(params)]

    def draws(self, params: Params) -> bool:
        return any(map(draws_in, self.graphs(params)))

    def __call__(self, inputs: Iterable[Tensor], **params: Any) -> list[Tensor]:
        device = bodies_in(params)[0].device
        if device._width > 1:
            # The rules differentiate by these, and would sum over the components once more.
            inputs = [at(x, x.device and device) for x in inputs]
        values, run = [x._value for x in inputs], functools.partial(apply_placed, self, params=params, device=device)
        if any(map(has_refusals, self.graphs(params))):
            moving = list(map(peek_scope().interpreter.is_differentiating, values))
            if any(moving):
                check_refusals(run, values, moving)
        return list(map(wrap, run(values)))


def at(x: Tensor, device: Device | None) -> Tensor:
    """`x` where eager code would have left it."""
    return x if device in (None, x.device) else wrap(copy_value(x._value, device))


def _can_fail(*inputs: Shaped, **params: Any) -> bool:
    return any(node.can_fail for body in bodies_in(params) for node in body.graph.nodes)


def split(items: Sequence[Item], *counts: int) -> list[list[Item]]:
    """Groups of these sizes, and then the rest."""
    groups, start = [], 0
    for count in counts:
        groups.append(list(items[start : start + count]))
        start += count
    return [*groups, list(items[start:])]


def chosen(items: Iterable[Item], flags: Iterable[bool]) -> list[Item]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def placed(items: Iterable[Item], flags: Iterable[bool]) -> list[Item | None]:
    """The opposite of `chosen`."""
    supply = iter(items)
    return [next(supply) if flag else None for flag in flags]


def present(items: Iterable[object]) -> Flags:
    return tuple(item is not None for item in items)


def either(first: Iterable[bool], second: Iterable[bool]) -> Flags:
    return tuple(a or b for a, b in zip(first, second, strict=True))


def settled(flags: Flags, reach: Callable[[Flags], Iterable[bool]]) -> Flags:
    """`flags` of a loop's state, with all that any number of steps can add to them."""
    while (more := either(flags, reach(flags))) != flags:
        flags = more
    return flags


def or_zeros(given: Iterable[Tensor | None], likes: Iterable[Shaped]) -> list[Tensor]:
    return [full(like.shape, 0, dtype=like.dtype) if x is None else x for x, like in zip(given, likes, strict=True)]


def stacked(like: Shaped, length: int) -> Spec:
    return Spec((length, *like.shape), like.dtype)


def trace_body(function: Callable[[list[Tensor]], Iterable[Tensor]], likes: Iterable[Shaped], device: Device) -> Body:
    tracer = Tracer(EAGER)
    inputs = [tracer.placeholder(like, device) for like in likes]
    with Override(interpreter=tracer, device=device, placement="silent"):
        outputs = [tracer.symbol_of(y._value) for y in function(list(map(wrap, inputs)))]
    graph = tracer.finish(outputs, device)
    graph = Graph([value.data for value in inputs], graph.nodes, graph.outputs)
    return _in_parallel(graph, device) if device._width > 1 else Body(graph, device)


def _in_parallel(graph: Graph, device: Device) -> Body:
    """Custom gradients move along with their ops. Going back and forth would divide and sum their derivatives."""

    def moved(param: Any) -> Any:
        if isinstance(param, TracedPullback) and param.problem is None:
            return replace(param, graph=_in_parallel(param.graph, device).graph)
        return _in_parallel(param.graph, device) if isinstance(param, Body) else param

    def fitted(node: Node) -> Node:
        # Until the outermost branch or loop ends, each component goes on from its own state of a generator.
        op = COPY if node.op is LATEST else node.op
        return replace(node, op=op, params={key: moved(param) for key, param in node.params.items()})

    nodes = [node if node.device is device else fitted(node) for node in graph.nodes]
    return Body(Graph(graph.inputs, nodes, graph.outputs), device)


def call(body: Body, inputs: Iterable[Tensor]) -> list[Tensor]:
    return list(map(wrap, interpret(body.graph, [x._value for x in inputs])))


def _flows(op: Op, position: int, like: Shaped) -> bool:
    return op.has_gradient and op.differentiates(position) and dtypes.is_differentiable(like.dtype)


def moved_by(body: Body, inputs: Iterable[bool]) -> Flags:
    """Which outputs may have a derivative by these inputs."""
    moving = set(chosen(body.graph.inputs, inputs))
    for node in body.graph.nodes:
        if any(x in moving and _flows(node.op, position, x) for position, x in enumerate(node.inputs)):
            moving.update(y for y in node.outputs if dtypes.is_differentiable(y.dtype))
    return tuple(y in moving for y in body.graph.outputs)


def movers_of(body: Body, outputs: Iterable[bool]) -> Flags:
    """By which inputs these outputs may have a derivative."""
    movers = set(chosen(body.graph.outputs, outputs))
    for node in reversed(body.graph.nodes):
        if not movers.isdisjoint(node.outputs):
            movers.update(x for position, x in enumerate(node.inputs) if _flows(node.op, position, x))
    return tuple(x in movers for x in body.graph.inputs)


def pull(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Each wanted input's gradient, from running `function` again."""
    # One tensor may be several of the inputs.
    inputs = [x.copy() if want else x for x, want in zip(inputs, wanted, strict=True)]
    sources = chosen(inputs, wanted)
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = function(list(inputs))
    flags = present(upstream)
    if not any(flags):
        return [None] * len(inputs)
    return placed(tape.gradient(chosen(outputs, flags), sources, chosen(upstream, flags), "none"), wanted)


def pull_through(
    body: Body, inputs: Sequence[Tensor], wanted: Sequence[bool], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """`pull`, as the first thing in a body that is being traced. What the gradients do not read is then dropped."""
    tracer = peek_scope().interpreter
    assert isinstance(tracer, Tracer)

    def again(given: list[Tensor]) -> list[Tensor]:
        outputs = call(body, given)
        for node in tracer.nodes:
            node.has_run = True
        return outputs

    return pull(again, inputs, wanted, upstream)


def push(
    function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor | None]]:
    state = Tangents()
    inputs = [x if t is None else x.copy() for x, t in zip(inputs, tangents, strict=True)]
    for x, t in zip(inputs, tangents, strict=True):
        if t is not None:
            state.attach(x._value, t._value)
    try:
        with Override(interpreter=Forward(state, peek_scope().interpreter)):
            outputs = list(function(list(inputs)))
        return outputs, [value and wrap(value) for value in (state.of(y._value) for y in outputs)]
    finally:
        state.release()


def for_each(
    function: Callable[[list[Tensor]], Sequence[Tensor]], batch: Batch, inputs: Sequence[Tensor], mapped: Sequence[bool]
) -> tuple[list[Tensor], Flags]:
    inside = Batching(batch, peek_scope().interpreter)
    with Override(interpreter=inside):
        outputs = function([wrap(inside.member_of(x._value)) if m else x for x, m in zip(inputs, mapped, strict=True)])
    wholes = [inside.whole_of(y._value) for y in outputs]
    return [y if whole is None else wrap(whole) for y, whole in zip(outputs, wholes, strict=True)], present(wholes)


def batch_likes(likes: Iterable[Shaped], mapped: Iterable[bool], batch: Batch) -> list[Shaped]:
    return [stacked(like, batch.size) if m else like for like, m in zip(likes, mapped, strict=True)]


def mapped_by(body: Body, batch: Batch, mapped: Flags) -> Flags:
    """Which outputs differ among the members of a batch."""
    found: list[Flags] = []

    def probe(inputs: list[Tensor]) -> list[Tensor]:
        found.append(for_each(lambda members: call(body, members), batch, inputs, mapped)[1])
        return []

    def find() -> Flags:
        trace_body(probe, batch_likes(body.graph.inputs, mapped, batch), body.device)
        return found[0]

    return body.derived(("mapped", batch, mapped), find)


def as_mapped(tensors: Iterable[Tensor], mapped: Iterable[bool], wanted: Iterable[bool], batch: Batch) -> list[Tensor]:
    """`tensors`, with a member for each of the batch wherever that is `wanted`."""
    triples = zip(tensors, mapped, wanted, strict=True)
    return [
        spread(apply(RESHAPE, x, shape=(1, *x.shape)), batch.size) if want and not has else x
        for x, has, want in triples
    ]


def call_for_batch(body: Body, batch: Batch, inputs: Sequence[Tensor], mapped: Flags, wanted: Flags) -> list[Tensor]:
    return as_mapped(*for_each(lambda members: call(body, members), batch, inputs, mapped), wanted, batch)


def of_active_members(inputs: Sequence[Tensor], mapped: Flags, active: Tensor) -> list[Tensor]:
    """A batch in which an active member stands in for each of the others.

    On their own numbers those might fail, run for ever, or spoil the gradient with a NaN.
    """
    picks = where(active, iota(active.shape, None), argmax(active))
    return [apply(GATHER, x, picks, axis=0) if m else x for x, m in zip(inputs, mapped, strict=True)]


def select(active: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return where(with_rank(active, new.ndim), new, old)
