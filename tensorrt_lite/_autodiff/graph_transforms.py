"""The VJP, the JVP and the batch of a graph, which traced calls, branches and loops all share.

Each is recorded by calling the graph's ops under the transform, and is kept with the graph. It comes with a flag for
each result. Branches must agree on these, and a loop's state with itself, so a caller may `instantiate` more.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorrt_lite._autodiff.arguments import or_zeros
from tensorrt_lite._autodiff.batching import Batching
from tensorrt_lite._autodiff.forward import Forward, Tangents
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.lists import Flags, chosen, either, placed, present, split
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Op
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, Subgraph, Symbol, all_nodes
from tensorrt_lite._ir.higher_order import Batch, refusal_of
from tensorrt_lite._ir.recorder import GraphRecorder, RefusedError, interpret
from tensorrt_lite._ops.shape.shaping import BROADCAST
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import NoGradientError

Held = TypeVar("Held", bound=Subgraph)
FlatFunction: TypeAlias = Callable[[list[Tensor]], Sequence[Tensor]]


def call(body: Subgraph, inputs: Iterable[Tensor], known: dict[Symbol, Value] | None = None) -> list[Tensor]:
    return list(map(wrap, interpret(body.graph, [x._value for x in inputs], known)))


def traced_like(
    body: Held, function: FlatFunction, likes: Sequence[Shaped], devices: Sequence[Device | None] = ()
) -> Held:
    """The graph of a pure function, held as `body` is. Its inputs lie on `devices`, or else on the body's."""
    recorder = GraphRecorder()
    inputs = list(map(recorder.placeholder, likes, devices or [body.device] * len(likes)))
    with Override(interpreter=recorder, device=body.device, placement="silent"):
        outputs = [recorder.symbol_of(y._value) for y in function(list(map(wrap, inputs)))]
    return body.like(recorder.finish(outputs, body.device))


# Reverse mode


def pull(
    function: FlatFunction, inputs: Sequence[Tensor], wanted: Flags, cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Each wanted input's gradient, from running `function` again. No tensor may be two of the inputs."""
    sources, seeded = chosen(inputs, wanted), present(cotangents)
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = function(list(inputs))
    if not any(seeded):
        return [None] * len(inputs)
    return placed(tape.gradient(chosen(outputs, seeded), sources, chosen(cotangents, seeded), "none"), wanted)


def vjp_graph(
    body: Held, wanted: Flags, seeded: Flags, residuals: Sequence[Symbol] = (), *, instantiate: bool = False
) -> tuple[Held, Flags]:
    """From the inputs, the residuals and the `seeded` outputs' cotangents, to the `wanted` inputs' gradients.

    What the rules read beside the residuals is computed again.
    """

    def make() -> tuple[Held, Flags]:
        flags = wanted

        def backward(given: list[Tensor]) -> list[Tensor]:
            nonlocal flags
            inputs, saved, cotangents = split(given, len(wanted), len(residuals))
            recorder: Any = peek_scope().interpreter

            def again(inputs: list[Tensor]) -> list[Tensor]:
                outputs = call(body, inputs, {symbol: x._value for symbol, x in zip(residuals, saved, strict=True)})
                # The forward pass has reported its errors, so what the gradients do not read can be dropped.
                for node in recorder.nodes:
                    node.has_run = True
                return outputs

            gradients = pull(again, inputs, wanted, placed(cotangents, seeded))
            flags = wanted if instantiate else present(gradients)
            return or_zeros(chosen(gradients, flags), chosen(inputs, flags))

        likes = [*body.graph.inputs, *residuals, *chosen(body.graph.outputs, seeded)]
        return traced_like(body, backward, likes), flags

    return body.derived(("vjp", wanted, seeded, len(residuals), instantiate), make)


# Forward mode


def push(
    function: FlatFunction, inputs: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The outputs of `function`, and their tangents. No tensor may be two of the inputs."""
    state = Tangents()
    for x, t in zip(inputs, tangents, strict=True):
        if t is not None:
            state.attach(x._value, t._value)
    try:
        with Override(interpreter=Forward(state, peek_scope().interpreter)):
            outputs = list(function(list(inputs)))
        return outputs, [value and wrap(value) for value in (state.of(y._value) for y in outputs)]
    finally:
        state.release()


def jvp_graph(body: Held, moving: Flags, instantiate: Flags = ()) -> tuple[Held, Flags]:
    """From the inputs and the `moving` ones' tangents, to the outputs and then their tangents."""

    def make() -> tuple[Held, Flags]:
        flags = instantiate

        def forward(given: list[Tensor]) -> list[Tensor]:
            nonlocal flags
            inputs, tangents = split(given, len(moving))
            outputs, pushed = push(functools.partial(call, body), inputs, placed(tangents, moving))
            flags = instantiate or present(pushed)
            return [*outputs, *or_zeros(chosen(pushed, flags), chosen(outputs, flags))]

        likes = [*body.graph.inputs, *chosen(body.graph.inputs, moving)]
        return traced_like(body, forward, likes, [x.device for x in likes]), flags

    return body.derived(("jvp", moving, instantiate), make)


# Batches


def stacked(like: Shaped, length: int) -> Spec:
    return Spec((length, *like.shape), like.dtype)


def for_each(
    function: FlatFunction, batch: Batch, inputs: Sequence[Tensor], mapped: Sequence[bool]
) -> tuple[list[Tensor], Flags]:
    """The outputs of `function`, and which of them have the batch as their first axis, as the `mapped` inputs do."""
    inside = Batching(batch, peek_scope().interpreter)
    with Override(interpreter=inside):
        outputs = function([wrap(inside.member_of(x._value)) if m else x for x, m in zip(inputs, mapped, strict=True)])
    wholes = [inside.whole_of(y._value) for y in outputs]
    return [y if whole is None else wrap(whole) for y, whole in zip(outputs, wholes, strict=True)], present(wholes)


def as_mapped(tensors: Iterable[Tensor], mapped: Iterable[bool], wanted: Iterable[bool], batch: Batch) -> list[Tensor]:
    """`tensors`, with a member for each of the batch wherever that is `wanted`."""
    triples = zip(tensors, mapped, wanted, strict=True)
    return [apply(BROADCAST, x, shape=(batch.size, *x.shape)) if want and not has else x for x, has, want in triples]


def vmap_graph(body: Held, batch: Batch, mapped: Flags, instantiate: Flags = ()) -> tuple[Held, Flags]:
    """From the inputs, with a first axis for the batch where they are `mapped`, to such outputs."""
    if instantiate and (plain := vmap_graph(body, batch, mapped))[1] == instantiate:
        return plain

    def make() -> tuple[Held, Flags]:
        flags = instantiate

        def together(given: list[Tensor]) -> list[Tensor]:
            nonlocal flags
            outputs, found = for_each(functools.partial(call, body), batch, given, mapped)
            flags = either(found, instantiate or found)
            return as_mapped(outputs, found, flags, batch)

        inputs = body.graph.inputs
        likes = [stacked(x, batch.size) if m else x for x, m in zip(inputs, mapped, strict=True)]
        return traced_like(body, together, likes, [x.device for x in inputs]), flags

    return body.derived(("vmap", batch, mapped, instantiate), make)


# Where derivatives can flow


def _flows(op: Op, position: int, like: Shaped) -> bool:
    return op.has_gradient and op.differentiates(position) and dtypes.is_differentiable(like.dtype)


def moved_by(graph: OpGraph, inputs: Iterable[bool]) -> Flags:
    """Which outputs may have a derivative by these inputs."""
    moving = set(chosen(graph.inputs, inputs))
    for node in graph.nodes:
        if any(x in moving and _flows(node.op, position, x) for position, x in enumerate(node.inputs)):
            moving.update(y for y in node.outputs if dtypes.is_differentiable(y.dtype))
    return tuple(y in moving for y in graph.outputs)


def movers_of(graph: OpGraph, outputs: Iterable[bool]) -> Flags:
    """By which inputs these outputs may have a derivative."""
    movers = set(chosen(graph.outputs, outputs))
    for node in reversed(graph.nodes):
        if not movers.isdisjoint(node.outputs):
            movers.update(x for position, x in enumerate(node.inputs) if _flows(node.op, position, x))
    return tuple(x in movers for x in graph.inputs)


def has_refusals(graph: OpGraph) -> bool:
    """Whether some value in it must not be differentiated."""
    return any(map(refusal_of, all_nodes(graph)))


def check_refusals(run: Callable[[list[Value]], Any], inputs: Sequence[Value], moving: Sequence[bool]) -> None:
    """Raise what eager code would, if a derivative by the `moving` inputs of `run` reaches such a value."""
    recorder, tangents = GraphRecorder(), Tangents()
    given = [recorder.placeholder(x, x.device) for x in inputs]
    for value in chosen(given, moving):
        tangents.attach(value, recorder.placeholder(value, value.device))
    try:
        with Override(interpreter=Forward(tangents, recorder)):
            run(given)
    except RefusedError as error:
        raise NoGradientError(*error.args) from None
