"""`cond`."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, final

from tensorrt_lite._autodiff.arguments import check_callable, or_zeros, private_handle
from tensorrt_lite._autodiff.graph_transforms import (
    as_mapped,
    call,
    jvp_graph,
    moved_by,
    movers_of,
    traced_like,
    vjp_graph,
    vmap_graph,
)
from tensorrt_lite._autodiff.linearity import moves, roles_in
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.lists import Flags, both, chosen, either, placed, present, split
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control import primitive
from tensorrt_lite._control.primitive import BODY, PREDICATE, READING, ControlFlowOp, at
from tensorrt_lite._control.regions import (
    Region,
    as_predicate,
    goes_on_eagerly,
    in_order_of,
    is_known,
    matched,
    own_leaves,
)
from tensorrt_lite._control.steps import LoopStep
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.schema import COUNTS, require_alike
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import all_nodes, specs_of
from tensorrt_lite._ir.higher_order import CURVED, Batch, Derivatives, Role, Tensors
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.arithmetic import maximum
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import widest
from tensorrt_lite._tracing.guards.outside import is_array


def _infer(predicate: Shaped, *inputs: Shaped, if_true: Body, if_false: Body, streams: tuple[int, ...]) -> list[Spec]:
    require_alike("predicates", [predicate], [PREDICATE])
    for branch in (if_true, if_false):
        require_alike("inputs of a branch", branch.graph.inputs, inputs)
    require_alike("outputs of if_false", if_false.graph.outputs, if_true.graph.outputs)
    primitive.require_streams(streams, if_true.graph.outputs)
    return specs_of(if_true.graph.outputs)


def _kernel(xp: ModuleType, predicate: Array, *inputs: Array, if_true: Body, if_false: Body, streams: Any) -> Any:
    return (if_true if primitive.is_true(predicate, if_true.device) else if_false).run(inputs)


def _for_both(params: Params, transform: Callable[[Body], tuple[Body, Flags]]) -> Params:
    return params | {name: transform(params[name])[0] for name in ("if_true", "if_false")}


def _in_either(params: Params, find: Callable[[Body], Flags]) -> Flags:
    return either(find(params["if_true"]), find(params["if_false"]))


@final
class _Cond(ControlFlowOp):
    """The first input chooses the branch that gets the others. The outputs at `streams` are generators' states."""

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        pairs = zip(*[roles_in(params[name].graph, roles[1:]) for name in ("if_true", "if_false")], strict=True)
        return [CURVED if moves(roles[0]) else one | other for one, other in pairs]

    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Params) -> Sequence[Any]:
        seeded = present(upstream)
        wanted = both(present(likes[1:]), _in_either(params, lambda branch: movers_of(branch.graph, seeded)))
        if not any(wanted):
            return [None] * len(inputs)
        params = _for_both(params | {"streams": ()}, lambda branch: vjp_graph(branch, wanted, seeded, instantiate=True))
        return [None, *placed(self([*inputs, *chosen(upstream, seeded)], **params), wanted)]

    def with_tangents(self, inputs: Tensors, tangents: Derivatives, params: Params) -> tuple[Tensors, Derivatives]:
        moving = present(tangents[1:])
        moved = _in_either(params, lambda branch: moved_by(branch.graph, moving))
        params = _for_both(params, lambda branch: jvp_graph(branch, moving, moved))
        outputs, pushed = split(self([*inputs, *(t for t in tangents[1:] if t is not None)], **params), len(moved))
        return outputs, placed(pushed, moved)

    def for_batch(self, batch: Batch, inputs: Tensors, mapped: Sequence[bool], params: Params) -> tuple[Tensors, Flags]:
        (predicate, *operands), flags, streams = inputs, tuple(mapped[1:]), params["streams"]
        wanted = _in_either(params, lambda branch: vmap_graph(branch, batch, flags)[1])
        if not mapped[0]:
            return self(inputs, **_for_both(params, lambda branch: vmap_graph(branch, batch, flags, wanted))), wanted
        wanted = tuple(has or place not in streams for place, has in enumerate(wanted))

        def for_some(branch: Body, active: Tensor) -> list[Tensor]:
            """The branch's results for the active members. It is skipped if there is none."""

            def taken(given: list[Tensor]) -> list[Tensor]:
                return primitive.call_for_active(branch, batch, given[0], given[1:], flags, wanted)

            def skipped(given: list[Tensor]) -> list[Tensor]:
                zeros = or_zeros([None] * len(wanted), branch.graph.outputs)
                return as_mapped(zeros, [False] * len(wanted), wanted, batch)

            def trace() -> list[Body]:
                return [traced_like(branch, f, given) for f in (taken if batch.size else skipped, skipped)]

            given = [active, *operands]
            if_true, if_false = branch.derived(("some", batch, flags, wanted), trace)
            return self([reductions.any(active), *given], if_true=if_true, if_false=if_false, streams=streams)

        pairs = zip(for_some(params["if_true"], predicate), for_some(params["if_false"], ~predicate), strict=True)
        # A generator goes on from the later of the two states, so that no draw comes twice.
        ys = [maximum(a, b) if i in streams else primitive.select(predicate, a, b) for i, (a, b) in enumerate(pairs)]
        return ys, wanted


COND = _Cond(
    "cond",
    params={"if_true": BODY, "if_false": BODY, "streams": COUNTS},
    infer=_infer,
    kernel=_kernel,
    waits_to=READING,
)


def _private(operand: Any) -> Any:
    """Both branches may be traced, and neither must see the other's writes."""
    return operand.copy("K") if is_array(operand) else private_handle(operand)


def _drawing_apart(step: LoopStep, other: LoopStep, streams: Sequence[int]) -> LoopStep:
    """A component's numbers lie after those of the ones before it, which presumes that all draw the same shapes.

    So where the `other` branch draws different ones, this one moves on to a part of the stream of its own.
    """
    ours, theirs = (
        [node.outputs[0].shape for node in all_nodes(x.body.graph) if node.op is philox] for x in (step, other)
    )
    if not ours or not theirs or ours == theirs:
        return step

    def skipping(given: list[Tensor]) -> list[Tensor]:
        gap = cast(iota((2,), None), dtypes.uint64) * (len(theirs) << 32)
        return call(step.body, [x + gap if i in streams else x for i, x in enumerate(given, -step.constants)])

    return step._replace(body=traced_like(step.body, skipping, step.body.graph.inputs))


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if `pred` holds, and else `if_false(*operands)`, also where `pred` is traced or mapped.

    There both are traced, and must return tensors of the same nesting, shapes and dtypes. Only one of them runs.
    """
    check_callable("cond", if_true)
    check_callable("cond", if_false)

    orders: list[list[Strides]] = []

    def results_of(branch: Callable[..., Any]) -> Any:
        leaves, structure = own_leaves(branch(*tree.map_leaves(_private, operands)))
        orders.append([leaf._strides for leaf in leaves])
        return tree.unflatten(structure, leaves)

    if type(pred) is bool:
        return results_of(if_true if pred else if_false)
    predicate = as_predicate("cond", pred)
    if is_known(predicate):
        results = results_of(if_true if predicate else if_false)
        return tree.map_leaves(lambda y: at(y, widest(y.device, predicate.device)), results)

    def matching(_: Tensors) -> list[Tensor]:
        results = results_of(if_false)
        return matched("cond", "the result of if_false", results, yes.structure, yes.results, "that of if_true")

    region = Region()
    try:
        yes = region.trace(lambda _: results_of(if_true))
        no = region.trace(matching)
    except Exception as error:
        if not goes_on_eagerly("cond", error):
            raise
        no = None
    if no is None:
        return cond(predicate, if_true, if_false, *operands)
    region.close([predicate])
    taken, other, streams = region.step_of(yes), region.step_of(no), region.streams(0)
    if predicate.device._width > 1:
        other = _drawing_apart(other, taken, streams)
    outputs = region.run(
        lambda given: COND([predicate, *given], if_true=taken.body, if_false=other.body, streams=streams)
    )
    homes = [widest(a.device, b.device, predicate.device) for a, b in zip(yes.results, no.results, strict=True)]
    results = [at(y, home) for y, home in zip(outputs, homes, strict=False)]
    return tree.unflatten(yes.structure, in_order_of(results, orders[0]))
