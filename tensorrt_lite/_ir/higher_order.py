"""Ops whose params hold code: what the transforms ask of those with graphs, and the op of a custom gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, final

from tensorrt_lite._base.lists import Flags, chosen, split
from tensorrt_lite._base.shapes import Shaped, Spec, describe
from tensorrt_lite._core.op import Like, Op, Params, always
from tensorrt_lite._core.schema import COUNT, Param, instance_of, require, require_alike, tuple_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import OpNode
from tensorrt_lite.errors import GradientCutError

Tensors: TypeAlias = Sequence[Tensor]
# Tangents or cotangents, with None for zero.
Derivatives: TypeAlias = Sequence[Tensor | None]
# What a value is to a function's arguments: zero, linear in them, independent of them, or anything else.
# A value that may have either of two roles has their bitwise or.
Role: TypeAlias = int
ZERO, STRAIGHT, CONSTANT, CURVED = range(4)


class Batch(NamedTuple):
    """One call of `vmap`. Batches are told apart by identity."""

    size: int
    randomness: str


class VariadicOp(Op):
    """It has any number of inputs and outputs, and overrides `backward` with a rule for all of them."""

    def __init__(self, name: str, **rest: Any) -> None:
        super().__init__(name, inputs="*inputs", many_outputs=True, **rest)
        # A missing rule has to be an error, and not a gradient of zero.
        self.has_gradient = True

    def differentiates(self, position: int) -> bool:
        return True


class HigherOrderOp(VariadicOp):
    """Its rules replace the op, and are not computed beside it, since each would repeat all of its work."""

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        """The roles of the outputs, given those of the inputs."""
        raise NotImplementedError

    def with_tangents(
        self, inputs: Tensors, tangents: Derivatives, params: Params
    ) -> tuple[Tensors, Derivatives] | None:
        """The outputs and their tangents, or None to have those derived from the gradient."""
        return None

    def for_batch(self, batch: Batch, inputs: Tensors, mapped: Sequence[bool], params: Params) -> tuple[Tensors, Flags]:
        """The outputs, and which of them have the batch as their first axis, as the `mapped` inputs do."""
        raise NotImplementedError


@final
class _CustomGradient(VariadicOp):
    """Gives values a gradient other than that of the ops which made them.

    The inputs are, in order: the results, which pass through; `sources`, which `pullback` gives
    gradients for; `strays`, which the body used and `pullback` leaves out; and what `pullback` is handed.
    """

    def reads(self, params: Params) -> int | None:
        return len(params["results"])

    def keeps(self, wanted: Flags, params: Params) -> tuple[Flags, bool]:
        saved_from = len(params["results"]) + params["sources"] + params["strays"]
        return tuple(position >= saved_from for position in range(len(wanted))), False

    def backward(
        self, upstream: Derivatives, inputs: Tensors, outputs: Tensors, likes: Sequence[Like | None], params: Params
    ) -> Derivatives:
        strays_from = len(upstream) + params["sources"]
        saved_from = strays_from + params["strays"]
        for like in likes[strays_from:saved_from]:
            if like is not None:
                raise GradientCutError(
                    f"A function with a custom gradient uses a tensor or variable ({describe(like)}) that is being "
                    "differentiated and is not a positional argument. Pass it as one, use stop_gradient on it, "
                    "or, for a variable, let the gradient function take `variables=`."
                )
        wanted = tuple(like is not None for like in likes[len(upstream) : strays_from])
        gradients = params["pullback"](upstream, inputs[saved_from:], wanted)
        return [*[None] * len(upstream), *gradients, *[None] * (len(likes) - strays_from)]


def _admit(*inputs: Shaped, results: Sequence[Spec], sources: int, strays: int, pullback: Any) -> None:
    """Outside a file a pullback is any Python function, which `infer` could not look into."""
    require(len(results) + sources + strays <= len(inputs), "it has fewer inputs than results, sources and strays")
    passed, differentiated, _, saved = split(inputs, len(results), sources, strays)
    require_alike("results", passed, results)
    require_alike("inputs of the gradient", pullback.graph.inputs, [*results, *saved])
    require(len(pullback.has_gradient) == sources, "expected a flag for each source")
    require(not pullback.refusal or (len(results), sources) == (1, 1), "a refusal is for one result of one source")
    shapes = [x.shape for x in chosen(differentiated, pullback.has_gradient)]
    require([g.shape for g in pullback.graph.outputs] == shapes, "its gradients do not have the shapes of its sources")


CUSTOM_GRADIENT = _CustomGradient(
    "custom_gradient",
    params={
        "results": tuple_of(instance_of(Spec, "a spec"), "shapes and dtypes"),
        "sources": COUNT,
        "strays": COUNT,
        # A file holds only the `TracedPullback` that a recorder makes of it.
        "pullback": Param("a gradient", lambda pullback, *_: hasattr(pullback, "has_gradient")),
    },
    infer=lambda *inputs, results, **_: results,
    kernel=lambda xp, *inputs, results, **_: inputs[: len(results)],
    is_free=True,
    is_opaque=True,
    forwards=always,
    admit=_admit,
)


def refusal_of(node: OpNode) -> str | None:
    """Why the result of `node` must not be differentiated, if it must not."""
    return getattr(node.params["pullback"], "refusal", None) if node.op is CUSTOM_GRADIENT else None
