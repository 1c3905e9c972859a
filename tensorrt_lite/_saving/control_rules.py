"""The rules of the ops that hold graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.lists import chosen, split
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control import branch, scan, while_loop  # noqa: F401
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.schema import COUNT, COUNTS, FLAG, Param, instance_of, require_alike, tuple_of
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._saving.fields import need

GENERATOR_STATE = Spec((2,), dtypes.uint64)
_PREDICATE = Spec((), dtypes.bool_)
_BODY = instance_of(Body, "a body")
_LOOP = {"body": _BODY, "constants": COUNT}
RULES: dict[str, Any] = {}


def rule(name: str, **schema: Param) -> Callable[[Any], Any]:
    REGISTRY[name].schema = schema
    return lambda function: RULES.setdefault(name, function)


def _need_streams(streams: Sequence[int], outputs: Sequence[Shaped]) -> None:
    is_sound = all(0 <= place < len(outputs) and outputs[place].dtype == GENERATOR_STATE.dtype for place in streams)
    need(is_sound, "its streams are not the places of generators' states")


@rule("cond", if_true=_BODY, if_false=_BODY, streams=COUNTS)
def _cond(*inputs: Symbol, if_true: Body, if_false: Body, streams: tuple[int, ...]) -> None:
    require_alike("predicates", inputs[:1], [_PREDICATE])
    for side in (if_true, if_false):
        require_alike("inputs of a branch", side.graph.inputs, inputs[1:])
    require_alike("outputs of if_false", if_false.graph.outputs, if_true.graph.outputs)
    _need_streams(streams, if_true.graph.outputs)


@rule("scan", **_LOOP, states=COUNT, length=COUNT, reverse=FLAG)
def _scan(*inputs: Symbol, body: Body, constants: int, states: int, length: int, reverse: bool) -> None:
    need(constants + states <= len(inputs), "it has fewer inputs than constants and states")
    fixed, state, xs = split(inputs, constants, states)
    need(all(x.shape[:1] == (length,) for x in xs), f"what it goes along should have length {length}")
    require_alike("inputs of the body", body.graph.inputs, [*fixed, *state, *[Spec(x.shape[1:], x.dtype) for x in xs]])
    require_alike("new states", body.graph.outputs[:states], state)


@rule("while_loop", **_LOOP, streams=COUNTS)
def _while_loop(*inputs: Symbol, body: Body, constants: int, streams: tuple[int, ...]) -> None:
    state = inputs[constants:]
    require_alike("predicates", state[:1], [_PREDICATE])
    require_alike("inputs of the body", body.graph.inputs, inputs)
    require_alike("new states", body.graph.outputs, state)
    _need_streams(streams, state)


@rule("while_loop_gradient", **_LOOP, streams=COUNTS, back=_BODY, wanted=tuple_of(FLAG, "flags"))
def _while_loop_gradient(
    *inputs: Symbol, body: Body, constants: int, streams: tuple[int, ...], back: Body, wanted: tuple[bool, ...]
) -> None:
    fixed, state, gradients = split(inputs, constants, len(body.graph.outputs))
    _while_loop(*fixed, *state, body=body, constants=constants, streams=streams)
    need(len(wanted) == len(fixed) + len(state), "expected a flag for each input of the loop")
    require_alike("gradients", gradients, [*chosen(state, wanted[constants:]), *chosen(fixed, wanted[:constants])])
    require_alike("inputs of the step back", back.graph.inputs, [*fixed, *gradients, *state])
    require_alike("outputs of the step back", back.graph.outputs, gradients)


@rule(
    "custom_gradient",
    results=tuple_of(instance_of(Spec, "a spec"), "shapes and dtypes"),
    sources=COUNT,
    strays=COUNT,
    pullback=instance_of(TracedPullback, "a gradient"),
)
def _custom_gradient(
    *inputs: Symbol, results: tuple[Spec, ...], sources: int, strays: int, pullback: TracedPullback
) -> None:
    need(len(results) + sources + strays <= len(inputs), "it has fewer inputs than results, sources and strays")
    passed, differentiated, _, saved = split(inputs, len(results), sources, strays)
    require_alike("results", passed, results)
    require_alike("inputs of the gradient", pullback.graph.inputs, [*results, *saved])
    need(len(pullback.has_gradient) == sources, "expected a flag for each source")
    need(not pullback.refusal or (len(results), sources) == (1, 1), "a refusal is for one result of one source")
    shapes = [x.shape for x in chosen(differentiated, pullback.has_gradient)]
    need([g.shape for g in pullback.graph.outputs] == shapes, "its gradients do not have the shapes of its sources")
