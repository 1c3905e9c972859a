"""A loop's step under each transform: the transformed graph, with its inputs and outputs in the order of a step's."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorrt_lite._autodiff.arguments import or_zeros
from tensorrt_lite._autodiff.graph_transforms import jvp_graph, moved_by, movers_of, vjp_graph, vmap_graph
from tensorrt_lite._base.lists import Flags, Item, both, chosen, either, placed, present, split
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import OpGraph, Symbol
from tensorrt_lite._ir.higher_order import Batch, Derivatives, Tensors
from tensorrt_lite._ir.recorder import GraphRecorder


def _fixed_point(flags: Flags, reach: Callable[[Flags], Iterable[bool]]) -> Flags:
    """`flags`, with all that any number of steps can add to them."""
    while (more := either(flags, reach(flags))) != flags:
        flags = more
    return flags


class LoopStep(NamedTuple):
    """The body takes constants, the state and then slices. It gives the new state, and then results."""

    body: Body
    constants: int
    states: int

    def parts(self, inputs: Sequence[Item]) -> list[list[Item]]:
        return split(inputs, self.constants, self.states)

    def with_state(self, flags: Flags, state: Flags) -> Flags:
        return (*flags[: self.constants], *state, *flags[self.constants + self.states :])

    def spread(self, flags: Flags, of_outputs: Callable[[Flags], Flags]) -> tuple[Flags, Flags]:
        """The flags of the inputs and of the outputs, once the state has passed its own on often enough."""
        flags = _fixed_point(flags, lambda flags: self.with_state(flags, of_outputs(flags)[: self.states]))
        return flags, (*self.parts(flags)[1], *of_outputs(flags)[self.states :])

    def moving(self, flags: Flags) -> tuple[Flags, Flags]:
        """The inputs and the outputs whose derivative by the flagged inputs is not zero at some step."""
        return self.spread(flags, lambda flags: moved_by(self.body.graph, flags))

    def mapped(self, batch: Batch, flags: Flags) -> tuple[Flags, Flags]:
        """The inputs and the outputs that differ among the members at some step."""
        return self.spread(flags, lambda flags: vmap_graph(self.body, batch, flags)[1])


class ReverseStep(NamedTuple):
    """A step that goes backwards.

    Its constants are the forward step's. Its state is the gradients of the `wanted` state and then the running
    totals for the `wanted` constants. Its slices are the forward step's state and slices, and then the gradients
    of the `seeded` results. Its results are the gradients of the `wanted` slices.
    """

    body: Body
    wanted: Flags
    seeded: Flags

    def first_state(self, step: LoopStep, inputs: Tensors, cotangents: Derivatives) -> list[Tensor]:
        (constants, state, _), (of_constants, of_state, _) = step.parts(inputs), step.parts(self.wanted)
        given = [*chosen(cotangents[: step.states], of_state), *[None] * sum(of_constants)]
        return or_zeros(given, [*chosen(state, of_state), *chosen(constants, of_constants)])

    def gradients(self, step: LoopStep, outputs: Tensors) -> list[Tensor | None]:
        """Each input's gradient, from the outputs of the loop that went backwards."""
        of_constants, of_state, _ = step.parts(self.wanted)
        state, constants, slices = split(outputs, sum(of_state), sum(of_constants))
        return placed([*constants, *state, *slices], self.wanted)


def step_back(step: LoopStep, asked: Flags, seeded: Flags) -> ReverseStep:
    """For the gradients of the `asked` inputs of a loop, from the cotangents of its `seeded` outputs."""
    return step.body.derived(("back", step[1:], asked, seeded), lambda: _step_back(step, asked, seeded))


def _step_back(step: LoopStep, asked: Flags, seeded: Flags) -> ReverseStep:
    body, (moving, moved) = step.body, step.moving(asked)
    results = both(seeded, moved)[step.states :]
    state = _fixed_point(seeded[: step.states], lambda state: step.parts(movers_of(body.graph, (*state, *results)))[1])
    wanted = both(moving, step.with_state(movers_of(body.graph, (*state, *results)), state))
    of_constants, of_state, _ = step.parts(wanted)
    graph = vjp_graph(body, wanted, (*of_state, *results), instantiate=True)[0].graph
    constants, primals, carried, seeds = split(
        graph.inputs, step.constants, len(wanted) - step.constants, sum(of_state)
    )
    for_constants, for_state, for_slices = split(graph.outputs, sum(of_constants), sum(of_state))
    totals, adder = [Symbol(g, body.device) for g in for_constants], GraphRecorder()
    sums = [adder.add(REGISTRY["add"], pair, {}, body.device)[0] for pair in zip(totals, for_constants, strict=True)]
    inputs = [*constants, *carried, *totals, *primals, *seeds]
    back = body.like(OpGraph(inputs, [*graph.nodes, *adder.nodes], [*for_state, *sums, *for_slices]))
    return ReverseStep(back, wanted, results)


def _interleaved(items: Sequence[Item], flags: Flags, *counts: int) -> list[Item]:
    """From primals and then the flagged ones' tangents, to groups of primals that are each followed by theirs."""
    primals, tangents = split(items, len(flags))
    pairs = zip(split(primals, *counts), split(tangents, *map(sum, split(flags, *counts)[:-1])), strict=True)
    return [item for group, theirs in pairs for item in (*group, *theirs)]


def loop_with_tangents(
    loop: Callable[[LoopStep, Tensors], Tensors], step: LoopStep, inputs: Tensors, tangents: Derivatives
) -> tuple[Tensors, Derivatives]:
    """The outputs of `loop(step, inputs)` and their tangents, from one loop that carries both."""
    moving, moved = step.moving(present(tangents))
    of_constants, of_state, _ = map(sum, step.parts(moving))

    def make() -> Body:
        graph = jvp_graph(step.body, moving, moved)[0].graph
        given = _interleaved(graph.inputs, moving, step.constants, step.states)
        return step.body.like(OpGraph(given, graph.nodes, _interleaved(graph.outputs, moved, step.states)))

    body = step.body.derived(("forward", step[1:], moving), make)
    given = [*inputs, *or_zeros(chosen(tangents, moving), chosen(inputs, moving))]
    with_theirs = LoopStep(body, step.constants + of_constants, step.states + of_state)
    outputs = loop(with_theirs, _interleaved(given, moving, step.constants, step.states))
    state, for_state, results, for_results = split(outputs, step.states, of_state, len(moved) - step.states)
    return [*state, *results], placed([*for_state, *for_results], moved)
