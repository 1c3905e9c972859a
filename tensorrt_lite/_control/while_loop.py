"""`while_loop`. Its number of steps is no shape, so its gradient is an op that keeps the states in a list."""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, final

from tensorrt_lite._autodiff.arguments import check_callable, or_zeros
from tensorrt_lite._autodiff.graph_transforms import (
    FlatFunction,
    as_mapped,
    for_each,
    pull,
    push,
    traced_like,
    vmap_graph,
)
from tensorrt_lite._autodiff.linearity import moves, roles_in_loop
from tensorrt_lite._base import tree
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._base.lists import Flags, chosen, either, placed, present, split
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control import primitive
from tensorrt_lite._control.primitive import BODY, PREDICATE, READING, ControlFlowOp, at
from tensorrt_lite._control.regions import (
    Region,
    as_own,
    as_predicate,
    goes_on_eagerly,
    in_order_of,
    is_known,
    matched,
    own_leaves,
)
from tensorrt_lite._control.steps import LoopStep, loop_with_tangents, step_back
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.schema import COUNT, COUNTS, FLAG, require, require_alike, tuple_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import specs_of
from tensorrt_lite._ir.higher_order import CONSTANT, CURVED, Batch, Derivatives, Role, Tensors
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import widest


def _infer(*inputs: Shaped, body: Body, constants: int, streams: tuple[int, ...]) -> list[Spec]:
    state = inputs[constants:]
    require_alike("predicates", state[:1], [PREDICATE])
    require_alike("inputs of the body", body.graph.inputs, inputs)
    require_alike("new states", body.graph.outputs, state)
    primitive.require_streams(streams, state)
    return specs_of(state)


def _infer_back(*inputs: Shaped, body: Body, constants: int, streams: Any, back: Body, wanted: Flags) -> list[Spec]:
    fixed, state, gradients = split(inputs, constants, len(body.graph.outputs))
    _infer(*fixed, *state, body=body, constants=constants, streams=streams)
    require(len(wanted) == len(fixed) + len(state), "expected a flag for each input of the loop")
    require_alike("gradients", gradients, [*chosen(state, wanted[constants:]), *chosen(fixed, wanted[:constants])])
    require_alike("inputs of the step back", back.graph.inputs, [*fixed, *gradients, *state])
    require_alike("outputs of the step back", back.graph.outputs, gradients)
    return specs_of(gradients)


def _kernel(xp: ModuleType, *inputs: Array, body: Body, constants: int, history: Any = None, **_: Any) -> Any:
    """A list as `history` gets the state before each step."""
    fixed = inputs[:constants]
    state: Sequence[Array] = inputs[constants:]
    for _position in primitive.while_wanted():
        if not primitive.is_true(state[0], body.device):
            break
        if history is not None:
            history.append(state)
        state = body.run([*fixed, *state])
    return state


def _kernel_back(xp: ModuleType, *inputs: Array, body: Body, back: Body, constants: int, **_: Any) -> Sequence[Array]:
    fixed, state, gradients = split(inputs, constants, len(body.graph.outputs))
    history: list[Any] = []
    _kernel(xp, *fixed, *state, body=body, constants=constants, history=history)
    for _position in primitive.while_wanted(range(len(history))):
        gradients = list(back.run([*fixed, *gradients, *history.pop()]))
    return gradients


def _step_of(params: Params) -> LoopStep:
    return LoopStep(params["body"], params["constants"], len(params["body"].graph.outputs))


@final
class _While(ControlFlowOp):
    """The inputs are `constants` and then the state, whose first part says whether to go on.

    The parts at `streams` are generators' states.
    """

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        state = roles_in_loop(params["body"].graph, *_step_of(params).parts(roles))
        return [CURVED] * len(state) if moves(state[0]) else state

    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Params) -> Sequence[Any]:
        step = _step_of(params)
        back = step_back(step, present(likes), present(upstream))
        if not any(back.wanted):
            return [None] * len(inputs)
        given = [*inputs, *back.first_state(step, inputs, upstream)]
        return back.gradients(step, WHILE_BACK(given, **params, back=back.body, wanted=back.wanted))

    def with_tangents(self, inputs: Tensors, tangents: Derivatives, params: Params) -> tuple[Tensors, Derivatives]:
        def loop(step: LoopStep, given: Tensors) -> Tensors:
            return self(given, body=step.body, constants=step.constants, streams=params["streams"])

        return loop_with_tangents(loop, _step_of(params), inputs, tangents)

    def for_batch(self, batch: Batch, inputs: Tensors, mapped: Sequence[bool], params: Params) -> tuple[Tensors, Flags]:
        step, streams = _step_of(params), params["streams"]
        flags, wanted = step.mapped(batch, tuple(mapped))
        if not wanted[0]:
            body, _ = vmap_graph(step.body, batch, flags, wanted)
            return self(as_mapped(inputs, mapped, flags, batch), **params | {"body": body}), wanted
        # The members stop at different times. Generators go on for as long as any member does.
        state = tuple(has or place not in streams for place, has in enumerate(wanted))
        flags, wanted = step.mapped(batch, step.with_state(flags, state))
        constants, start, _ = step.parts(as_mapped(inputs, mapped, flags, batch))
        if not batch.size:
            return start, wanted

        def for_some(given: list[Tensor]) -> list[Tensor]:
            fixed, _, old = split(given, step.constants, 1)
            new = primitive.call_for_active(step.body, batch, old[0], [*fixed, *old], flags, wanted)
            pairs = zip(new, old, strict=True)
            merged = [a if place in streams else primitive.select(old[0], a, b) for place, (a, b) in enumerate(pairs)]
            return [reductions.any(merged[0]), *merged]

        given = [*constants, reductions.any(start[0]), *start]
        body = step.body.derived(("some", batch, flags, streams), lambda: traced_like(step.body, for_some, given))
        _, *outputs = self(given, body=body, constants=step.constants, streams=tuple(place + 1 for place in streams))
        return outputs, wanted


def _copies(inputs: Tensors) -> list[Tensor]:
    """One tensor may be several of the inputs, each with a derivative of its own."""
    return [x.copy() if x.dtype.kind in INEXACT_KINDS else x for x in inputs]


@final
class _WhileGradient(ControlFlowOp):
    """The inputs are those of a while loop, and then the first state of its step `back`. It gives the last one.

    Its own rules go round by the loop, whose gradient it is.
    """

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        constants, state, gradients = _step_of(params).parts(roles)
        if any(map(moves, [*constants, *state])):
            return [CURVED] * len(gradients)
        return roles_in_loop(params["back"].graph, constants, gradients, [CONSTANT] * len(state))

    def _parts(self, params: Params) -> tuple[LoopStep, FlatFunction, Flags, Flags]:
        step, loop = _step_of(params), {name: params[name] for name in ("body", "constants", "streams")}
        of_constants, of_state, _ = step.parts(params["wanted"])
        return step, functools.partial(WHILE, **loop), tuple(of_constants), tuple(of_state)

    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Params) -> Sequence[Any]:
        step, loop, of_constants, of_state = self._parts(params)
        primals, seeds, _ = split(inputs, step.constants + step.states, sum(of_state))
        for_state, for_constants = split(upstream, sum(of_state))
        directions = [*placed(for_constants, of_constants), *placed(for_state, of_state)]
        pushed: list[Tensor] = []

        # The product of `upstream` with this op's result is that of `seeds` with the loop's tangents along it.
        def tangents(given: list[Tensor]) -> list[Tensor]:
            pushed.extend(or_zeros(chosen(push(loop, _copies(given), directions)[1], of_state), seeds))
            return pushed

        return [*pull(tangents, _copies(primals), present(likes[: len(primals)]), seeds), *pushed, *for_constants]

    def for_batch(self, batch: Batch, inputs: Tensors, mapped: Sequence[bool], params: Params) -> tuple[Tensors, Flags]:
        step, loop, of_constants, of_state = self._parts(params)
        count, wanted = step.constants + step.states, params["wanted"]
        # Each member has a gradient of its own, even for an input that all share.
        flags = (*either(mapped[:count], wanted), *[True] * len(inputs[count:]))
        primals, seeds, totals = split(as_mapped(inputs, mapped, flags, batch), count, sum(of_state))

        def loops(given: list[Tensor]) -> list[Tensor]:
            outputs, are_mapped = for_each(loop, batch, given, flags[:count])
            return as_mapped(outputs, are_mapped, of_state, batch)

        found = pull(loops, _copies(primals), wanted, placed(seeds, of_state))
        gradients = or_zeros(chosen(found, wanted), chosen(primals, wanted))
        for_constants, for_state = split(gradients, sum(of_constants))
        return [*for_state, *(a + b for a, b in zip(totals, for_constants, strict=True))], (True,) * len(gradients)


_PARAMS = {"body": BODY, "constants": COUNT, "streams": COUNTS}
_BACK_PARAMS = _PARAMS | {"back": BODY, "wanted": tuple_of(FLAG, "flags")}
WHILE: ControlFlowOp = _While("while_loop", params=_PARAMS, infer=_infer, kernel=_kernel, waits_to=READING)
WHILE_BACK: ControlFlowOp = _WhileGradient(
    "while_loop_gradient", params=_BACK_PARAMS, infer=_infer_back, kernel=_kernel_back, waits_to=READING
)


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Run `state = body(state)` for as long as `test(state)` holds, and give the last state.

    `state` is a pytree of tensors, whose shapes and dtypes stay the same. In a traced function, and under `vmap`
    where the members stop at different times, `body` is traced once. A gradient keeps the state of each step.
    """
    check_callable("while_loop", test)
    check_callable("while_loop", body)
    leaves, structure = own_leaves(state)
    likes, first = specs_of(leaves), [x._strides for x in leaves]

    def nested(now: Iterable[Tensor]) -> Any:
        return tree.unflatten(structure, in_order_of(now, first))

    def step(now: Tensors) -> list[Tensor]:
        return with_test(matched("while_loop", "the new state", body(nested(now)), structure, likes, "the first state"))

    def with_test(now: Tensors) -> list[Tensor]:
        going = as_predicate("while_loop", test(nested(map(as_own, now))))
        return [going, *(at(x, widest(x.device, going.device)) for x in now)]

    going, *leaves = with_test(leaves)
    while True:
        while is_known(going):
            if not going:
                return nested(leaves)
            going, *leaves = step(leaves)
        region, state = Region(), [going, *leaves]
        try:
            traced, homes = region.trace_loop(lambda given: step(given[1:]), state)
            break
        except Exception as error:
            if not goes_on_eagerly("while_loop", error):
                raise
    streams = region.streams(len(state))
    outputs = region.run(functools.partial(WHILE, body=traced.body, constants=traced.constants, streams=streams), state)
    return nested(map(at, outputs[1:], homes[1:]))
