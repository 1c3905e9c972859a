"""The rules of the ops that hold graphs. See `rules.py`."""

from collections.abc import Sequence

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control.bodies import chosen, split
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._saving.fields import need, need_alike
from tensorrt_lite._saving.rules import rule

GENERATOR_STATE = Spec((2,), dtypes.uint64)
_PREDICATE = Spec((), dtypes.bool_)


def _need_streams(streams: Sequence[int], outputs: Sequence[Shaped]) -> None:
    is_sound = all(0 <= place < len(outputs) and outputs[place].dtype == GENERATOR_STATE.dtype for place in streams)
    need(is_sound, "its streams are not the places of generators' states")


@rule("cond")
def _cond(*inputs: Symbol, if_true: Body, if_false: Body, streams: tuple[int, ...]) -> None:
    need_alike("predicates", inputs[:1], [_PREDICATE])
    for branch in (if_true, if_false):
        need_alike("inputs of a branch", branch.graph.inputs, inputs[1:])
    need_alike("outputs of if_false", if_false.graph.outputs, if_true.graph.outputs)
    _need_streams(streams, if_true.graph.outputs)


@rule("scan")
def _scan(*inputs: Symbol, body: Body, constants: int, states: int, length: int, reverse: bool) -> None:
    need(constants + states <= len(inputs), "it has fewer inputs than constants and states")
    fixed, state, xs = split(inputs, constants, states)
    need(all(x.shape[:1] == (length,) for x in xs), f"what it goes along should have length {length}")
    need_alike("inputs of the body", body.graph.inputs, [*fixed, *state, *[Spec(x.shape[1:], x.dtype) for x in xs]])
    need_alike("new states", body.graph.outputs[:states], state)


@rule("while_loop")
def _while_loop(*inputs: Symbol, body: Body, constants: int, streams: tuple[int, ...]) -> None:
    state = inputs[constants:]
    need_alike("predicates", state[:1], [_PREDICATE])
    need_alike("inputs of the body", body.graph.inputs, inputs)
    need_alike("new states", body.graph.outputs, state)
    _need_streams(streams, state)


@rule("while_loop_gradient")
def _while_loop_gradient(
    *inputs: Symbol, body: Body, constants: int, streams: tuple[int, ...], back: Body, wanted: tuple[bool, ...]
) -> None:
    fixed, state, gradients = split(inputs, constants, len(body.graph.outputs))
    _while_loop(*fixed, *state, body=body, constants=constants, streams=streams)
    need(len(wanted) == len(fixed) + len(state), "expected a flag for each input of the loop")
    need_alike("gradients", gradients, [*chosen(state, wanted[constants:]), *chosen(fixed, wanted[:constants])])
    need_alike("inputs of the step back", back.graph.inputs, [*fixed, *gradients, *state])
    need_alike("outputs of the step back", back.graph.outputs, gradients)


@rule("custom_gradient")
def _custom_gradient(
    *inputs: Symbol, results: tuple[Spec, ...], sources: int, strays: int, pullback: TracedPullback
) -> None:
    need(len(results) + sources + strays <= len(inputs), "it has fewer inputs than results, sources and strays")
    passed, differentiated, _, saved = split(inputs, len(results), sources, strays)
    need_alike("results", passed, results)
    need_alike("inputs of the gradient", pullback.graph.inputs, [*results, *saved])
    need(len(pullback.has_gradient) == sources, "expected a flag for each source")
    need(not pullback.refusal or (len(results), sources) == (1, 1), "a refusal is for one result of one source")
    shapes = [x.shape for x in chosen(differentiated, pullback.has_gradient)]
    need([g.shape for g in pullback.graph.outputs] == shapes, "its gradients do not have the shapes of its sources")
