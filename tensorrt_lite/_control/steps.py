"""The derivatives and the batch of a loop's step.

A step takes constants, the state and then slices. It gives the new state, and then results.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tensorrt_lite._autodiff.nested import Batch
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control import bodies
from tensorrt_lite._control.bodies import Flags, call, chosen, or_zeros, placed, settled, split
from tensorrt_lite._core.tensor import Tensor


class Step(NamedTuple):
    body: Body
    constants: int
    states: int

    def parts(self, inputs: Sequence[bodies.Item]) -> list[list[bodies.Item]]:
        return split(inputs, self.constants, self.states)

    def with_state(self, flags: Flags, state: Flags) -> Flags:
        return (*flags[: self.constants], *state, *flags[self.constants + self.states :])

    def moving(self, flags: Flags) -> Flags:
        """The flagged inputs, and the parts of the state whose derivative by them is not zero at some step."""
        start = tuple(self.parts(flags)[1])
        state = settled(start, lambda state: bodies.moved_by(self.body, self.with_state(flags, state))[: self.states])
        return self.with_state(flags, state)

    def mapped(self, batch: Batch, flags: Flags) -> Flags:
        """The mapped inputs, and the parts of the state that are at some step."""
        start = tuple(self.parts(flags)[1])
        state = settled(
            start, lambda state: bodies.mapped_by(self.body, batch, self.with_state(flags, state))[: self.states]
        )
        return self.with_state(flags, state)


class Back(NamedTuple):
    """A step that goes backwards.

    Its constants are the forward step's. Its state is the gradients of the `wanted` state and then the running
    totals for the `wanted` constants. Its slices are the forward step's state and slices, and then the gradients
    of the `seeded` results. Its results are the gradients of the `wanted` slices.
    """

    body: Body
    wanted: Flags
    seeded: Flags


def step_back(step: Step, asked: Flags, upstream: Flags) -> Back:
    """For the gradients of the `asked` inputs of a loop, from those of its `upstream` outputs."""
    return step.body.derived(("back", step[1:], asked, upstream), lambda: _step_back(step, asked, upstream))


def _step_back(step: Step, asked: Flags, upstream: Flags) -> Back:
    body, moving = step.body, step.moving(asked)
    results = tuple(has and moves for has, moves in zip(upstream, bodies.moved_by(body, moving), strict=True))[
        step.states :
    ]
    state = settled(upstream[: step.states], lambda state: step.parts(bodies.movers_of(body, (*state, *results)))[1])
    movers = step.with_state(bodies.movers_of(body, (*state, *results)), state)
    wanted = tuple(a and b for a, b in zip(moving, movers, strict=True))
    of_constants, of_state, of_slices = step.parts(wanted)
    constants, states, slices = step.parts(body.graph.inputs)
    groups = [constants, chosen(states, of_state), chosen(constants, of_constants), states, slices]

    def back(given: list[Tensor]) -> list[Tensor]:
        constants, carried, totals, state, slices, seeds = split(given, *map(len, groups))
        weights = [*placed(carried, of_state), *placed(seeds, results)]
        gradients = bodies.pull_through(body, [*constants, *state, *slices], wanted, weights)
        for_constants, for_state, for_slices = step.parts(gradients)
        sums = [
            total if g is None else total + g
            for total, g in zip(totals, chosen(for_constants, of_constants), strict=True)
        ]
        return [
            *or_zeros(chosen(for_state, of_state), carried),
            *sums,
            *or_zeros(chosen(for_slices, of_slices), chosen(slices, of_slices)),
        ]

    likes = [*(like for group in groups for like in group), *chosen(body.graph.outputs[step.states :], results)]
    return Back(bodies.trace_body(back, likes, body.device), wanted, results)


def start_back(step: Step, back: Back, inputs: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> list[Tensor]:
    """The first state of the step that goes backwards."""
    (constants, state, _), (of_constants, of_state, _) = step.parts(inputs), step.parts(back.wanted)
    totals = chosen(constants, of_constants)
    return [
        *or_zeros(chosen(upstream[: step.states], of_state), chosen(state, of_state)),
        *or_zeros([None] * len(totals), totals),
    ]


def in_order_of_inputs(step: Step, back: Back, outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Each input's gradient, from the outputs of the loop that went backwards."""
    of_constants, of_state, _ = step.parts(back.wanted)
    state, constants, slices = split(outputs, sum(of_state), sum(of_constants))
    return placed([*constants, *state, *slices], back.wanted)


class Pushed(NamedTuple):
    """A step with tangents. Each group of inputs or outputs is followed by the tangents of its flagged members."""

    step: Step
    inputs: list[Tensor]
    moved: Flags

    def outputs(self, outputs: Sequence[Tensor], states: int) -> tuple[list[Tensor], list[Tensor | None]]:
        state, for_state, results, for_results = split(
            outputs, states, self.step.states - states, len(self.moved) - states
        )
        return [*state, *results], placed([*for_state, *for_results], self.moved)


def step_forward(step: Step, inputs: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> Pushed:
    body, moving = step.body, step.moving(bodies.present(tangents))
    flags = step.parts(moving)
    moved = (*flags[1], *bodies.moved_by(body, moving)[step.states :])

    def doubled(groups: Sequence[Sequence[bodies.Item]]) -> list[list[bodies.Item]]:
        return [part for group, has in zip(groups, flags, strict=True) for part in (list(group), chosen(group, has))]

    likes = doubled(step.parts(body.graph.inputs))

    def forward(given: list[Tensor]) -> list[Tensor]:
        groups = split(given, *map(len, likes))[:-1]
        primals, known = ([x for group in groups[start::2] for x in group] for start in (0, 1))
        ys, pushed = bodies.push(functools.partial(call, body), primals, placed(known, moving))
        for_state, for_results = split(or_zeros(chosen(pushed, moved), chosen(ys, moved)), sum(flags[1]))
        return [*ys[: step.states], *for_state, *ys[step.states :], *for_results]

    flat = [like for group in likes for like in group]
    derived = body.derived(("forward", step[1:], moving), lambda: bodies.trace_body(forward, flat, body.device))
    given: list[Tensor] = []
    for group, directions, has in zip(step.parts(inputs), step.parts(tangents), flags, strict=True):
        given += [*group, *or_zeros(chosen(directions, has), chosen(group, has))]
    return Pushed(Step(derived, step.constants + sum(flags[0]), step.states + sum(flags[1])), given, moved)


def step_for_batch(step: Step, batch: Batch, mapped: Flags) -> tuple[Body, Flags]:
    """The body for a batch in which `mapped` has settled, and which of its outputs are mapped."""
    body = step.body
    wanted = (*step.parts(mapped)[1], *bodies.mapped_by(body, batch, mapped)[step.states :])

    def trace() -> Body:
        likes = bodies.batch_likes(body.graph.inputs, mapped, batch)
        return bodies.trace_body(
            lambda given: bodies.call_for_batch(body, batch, given, mapped, wanted), likes, body.device
        )

    return body.derived(("batch", batch, mapped, wanted), trace), wanted
