"""The graphs of a graph's derivatives and of its batch, traced by calling its ops under the transform."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorrt_lite._autodiff.batching import Batching
from tensorrt_lite._autodiff.forward import Forward, Tangents
from tensorrt_lite._autodiff.nested import Batch, Nested
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.custom_gradient import refusal_of
from tensorrt_lite._ir.graph import Graph, Symbol
from tensorrt_lite._ir.recorder import RefusedError, interpret
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import NoGradientError


class Derived(NamedTuple):
    graph: Graph
    # The place of each of the graph's inputs among the values on offer.
    used: list[int]
    # For each result, whether it has a derivative, or is a batch.
    flags: list[bool]


def _finish(tracer: Tracer, offered: Sequence[Value], outputs: Sequence[Value], flags: list[bool]) -> Derived:
    graph = tracer.finish(list(map(tracer.symbol_of, outputs)), outputs[0].device if outputs else manager.cpu(0))  # type: ignore[arg-type]
    places = {value.data: place for place, value in enumerate(offered)}
    return Derived(graph, [places[symbol] for symbol in graph.inputs], flags)


def pullback_of(
    graph: Graph, residuals: Sequence[Symbol], device: Device, present: Sequence[bool], wanted: Sequence[bool]
) -> Derived:
    """From the inputs, the residuals and the `present` outputs' gradients, to the `wanted` inputs' gradients."""
    tracer = Tracer(EAGER)
    seeded = [output for output, has in zip(graph.outputs, present, strict=True) if has]
    inputs, known, upstream = (
        [tracer.placeholder(x, device) for x in group] for group in (graph.inputs, residuals, seeded)
    )
    sources = [wrap(value) if want else None for value, want in zip(inputs, wanted, strict=True)]
    with Override(interpreter=tracer):
        with GradientTape() as tape:
            tape.watch(sources)
            outputs = interpret(graph, inputs, dict(zip(residuals, known, strict=True)))
        for node in tracer.nodes:
            node.has_run = True
        targets = [wrap(value) for value, has in zip(outputs, present, strict=True) if has]
        gradients = tape.gradient(targets, sources, list(map(wrap, upstream)), "none")
    found = [g._value for g in gradients if g is not None]
    return _finish(tracer, [*inputs, *known, *upstream], found, [g is not None for g in gradients])


def pushforward_of(graph: Graph, present: Sequence[bool]) -> Derived:
    """From the inputs and the `present` ones' tangents, to the outputs and then their tangents."""
    tracer, tangents = Tracer(EAGER), Tangents()
    inputs = [tracer.placeholder(x, x.device) for x in graph.inputs]
    moving = [value for value, has in zip(inputs, present, strict=True) if has]
    given = [tracer.placeholder(value, value.device) for value in moving]
    for value, tangent in zip(moving, given, strict=True):
        tangents.attach(value, tangent)
    with Override(interpreter=Forward(tangents, tracer)):
        outputs = interpret(graph, inputs)
    with Override(interpreter=tracer):
        found: list[Any] = list(map(tangents.of, outputs))
    return _finish(tracer, [*inputs, *given], [*outputs, *filter(None, found)], [t is not None for t in found])


def batch_of(graph: Graph, batch: Batch, mapped: Sequence[bool]) -> Derived:
    """From the inputs, with a first axis for the batch where they are `mapped`, to such outputs."""
    tracer = Tracer(EAGER)
    inside, pairs = Batching(batch, tracer), list(zip(graph.inputs, mapped, strict=True))
    inputs = [tracer.placeholder(Spec((batch.size, *x.shape), x.dtype) if has else x, x.device) for x, has in pairs]
    with Override(interpreter=inside):
        outputs = interpret(graph, [inside.member_of(x) if has else x for x, has in zip(inputs, mapped, strict=True)])
    wholes = list(map(inside.whole_of, outputs))
    results = [whole or output for whole, output in zip(wholes, outputs, strict=True)]
    return _finish(tracer, inputs, results, [whole is not None for whole in wholes])


def has_refusals(graph: Graph) -> bool:
    """Whether some value in it must not be differentiated."""
    return any(
        any(map(has_refusals, node.op.graphs(node.params))) if isinstance(node.op, Nested) else refusal_of(node)
        for node in graph.nodes
    )


def check_refusals(run: Callable[[list[Value]], Any], inputs: Sequence[Value], moving: Sequence[bool]) -> None:
    """Raise what eager code would, if a derivative by the `moving` inputs of `run` reaches such a value."""
    tracer, tangents = Tracer(EAGER), Tangents()
    given = [tracer.placeholder(x, x.device) for x in inputs]
    for value in itertools.compress(given, moving):
        tangents.attach(value, tracer.placeholder(value, value.device))
    try:
        with Override(interpreter=Forward(tangents, tracer), journal=None):
            run(given)
    except RefusedError as error:
        raise NoGradientError(*error.args) from None
