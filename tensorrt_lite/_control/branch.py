"""`cond`."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.arguments import check_callable, private_handle
from tensorrt_lite._autodiff.linearity import moves, roles_in
from tensorrt_lite._autodiff.nested import CURVED, Batch, Role
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._control import bodies
from tensorrt_lite._control.arguments import as_predicate, in_order_of, is_known, matched, own_leaves
from tensorrt_lite._control.bodies import Control, Flags, at, call, chosen, either, or_zeros, placed, present, split
from tensorrt_lite._control.regions import Piece, Region
from tensorrt_lite._control.stepping import is_true
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.op import Like, Params
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import Graph, bodies_in
from tensorrt_lite._ops.creation import full, iota
from tensorrt_lite._ops.elementwise.arithmetic import maximum
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import widest


def _infer(predicate: Shaped, *inputs: Shaped, if_true: Body, if_false: Body, streams: tuple[int, ...]) -> list[Spec]:
    return [Spec(y.shape, y.dtype) for y in if_true.graph.outputs]


def _kernel(xp: ModuleType, predicate: Array, *inputs: Array, if_true: Body, if_false: Body, streams: Any) -> Any:
    return (if_true if is_true(predicate, if_true.device) else if_false).run(inputs)


def _for_both(params: Params, key: Any, function: Callable[..., Any], likes: Sequence[Shaped]) -> Params:
    """The params of a cond whose branches are `function(branch, inputs)`."""

    def derive(branch: Body) -> Body:
        return branch.derived(key, lambda: bodies.trace_body(functools.partial(function, branch), likes, branch.device))

    return params | {name: derive(params[name]) for name in ("if_true", "if_false")}


def _in_either(find: Callable[[Body], Flags], params: Params) -> Flags:
    return either(find(params["if_true"]), find(params["if_false"]))


@final
class _Cond(Control):
    """The first input chooses the branch that gets the others. The outputs at `streams` are generators' states."""

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        pairs = zip(*[roles_in(params[name].graph, roles[1:]) for name in ("if_true", "if_false")], strict=True)
        return [CURVED if moves(roles[0]) else one | other for one, other in pairs]

    def backward(
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence[Any]:
        seeded, operands = present(upstream), inputs[1:]
        movers = _in_either(lambda branch: bodies.movers_of(branch, seeded), params)
        wanted = tuple(is_mover and like is not None for is_mover, like in zip(movers, likes[1:], strict=True))
        if not any(wanted):
            return [None] * len(inputs)

        def back(branch: Body, given: list[Tensor]) -> list[Tensor]:
            xs, gs = split(given, len(operands))
            gradients = bodies.pull_through(branch, xs, wanted, placed(gs, seeded))
            return or_zeros(chosen(gradients, wanted), chosen(xs, wanted))

        given = [*operands, *chosen(upstream, seeded)]
        derived = _for_both(params | {"streams": ()}, ("back", seeded, wanted), back, given)
        return [None, *placed(self([inputs[0], *given], **derived), wanted)]

    def with_tangents(
        self, inputs: Sequence[Tensor], tangents: Sequence[Tensor | None], params: Params
    ) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
        moving, count = present(tangents[1:]), len(params["if_true"].graph.outputs)
        moved = _in_either(lambda branch: bodies.moved_by(branch, moving), params)

        def forward(branch: Body, given: list[Tensor]) -> list[Tensor]:
            xs, ts = split(given, len(moving))
            ys, pushed = bodies.push(functools.partial(call, branch), xs, placed(ts, moving))
            return [*ys, *or_zeros(chosen(pushed, moved), chosen(ys, moved))]

        given: list[Any] = [*inputs[1:], *chosen(tangents[1:], moving)]
        ys, ts = split(
            self([inputs[0], *given], **_for_both(params, ("forward", moving, moved), forward, given)), count
        )
        return ys, placed(ts, moved)

    def for_batch(
        self, batch: Batch, inputs: Sequence[Tensor], mapped: Sequence[bool], params: Params
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        predicate, operands, flags = inputs[0], inputs[1:], tuple(mapped[1:])
        wanted = _in_either(lambda branch: bodies.mapped_by(branch, batch, flags), params)
        if not mapped[0]:

            def together(branch: Body, given: list[Tensor]) -> list[Tensor]:
                return bodies.call_for_batch(branch, batch, given, flags, wanted)

            return self(inputs, **_for_both(params, ("batch", batch, flags, wanted), together, operands)), wanted
        streams = params["streams"]
        wanted = tuple(has or place not in streams for place, has in enumerate(wanted))
        yes = self._for_some(params["if_true"], batch, predicate, operands, flags, wanted, streams)
        no = self._for_some(params["if_false"], batch, ~predicate, operands, flags, wanted, streams)
        # A generator goes on from the later of the two states, so that no draw comes twice.
        pairs = enumerate(zip(yes, no, strict=True))
        return [
            maximum(a, b) if place in streams else bodies.select(predicate, a, b) for place, (a, b) in pairs
        ], wanted

    def _for_some(
        self,
        branch: Body,
        batch: Batch,
        active: Tensor,
        operands: Sequence[Tensor],
        mapped: Flags,
        wanted: Flags,
        streams: Any,
    ) -> list[Tensor]:
        """The branch's results for the active members. It is skipped if there is none."""
        likes = bodies.batch_likes(branch.graph.outputs, wanted, batch)

        def taken(given: list[Tensor]) -> list[Tensor]:
            return bodies.call_for_batch(
                branch, batch, bodies.of_active_members(given[1:], mapped, given[0]), mapped, wanted
            )

        def skipped(given: list[Tensor]) -> list[Tensor]:
            return or_zeros([None] * len(likes), likes)

        def trace() -> list[Body]:
            return [
                bodies.trace_body(f, [active, *operands], branch.device)
                for f in (taken if batch.size else skipped, skipped)
            ]

        if_true, if_false = branch.derived(("some", batch, mapped, wanted), trace)
        return self([reductions.any(active), active, *operands], if_true=if_true, if_false=if_false, streams=streams)


COND = _Cond("cond", _infer, _kernel)


def _private(operand: Any) -> Any:
    """Both branches may be traced, and neither must see the other's writes."""
    return operand.copy("K") if isinstance(operand, np.ndarray) or is_cupy_array(operand) else private_handle(operand)


def _shapes_drawn(graph: Graph) -> list[Shape]:
    shapes = []
    for node in graph.nodes:
        shapes += [node.outputs[0].shape] if node.op.name == "philox" else []
        shapes += [shape for body in bodies_in(node.params) for shape in _shapes_drawn(body.graph)]
    return shapes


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
    region = Region()
    yes = region.trace(lambda _: results_of(if_true), [])
    no = region.trace(
        lambda _: matched(
            "cond", "the result of if_false", results_of(if_false), yes.structure, yes.results, "that of if_true"
        ),
        [],
    )
    region.close([predicate])
    count = len(yes.results)
    # A component's numbers lie after those of the ones before it, which presumes that all draw the same shapes.
    ours, theirs = (_shapes_drawn(piece.graph) if predicate.device._width > 1 else [] for piece in (yes, no))
    gap = len(ours) << 32 if theirs and theirs != ours else 0

    def branch_of(piece: Piece) -> Body:
        def function(given: list[Tensor]) -> list[Tensor]:
            constants, before = split(given, len(region.constants))
            if piece is no and gap:
                skip = cast(iota((2,), None), dtypes.uint64) * gap
                before = [x + skip if place in region.streams(0) else x for place, x in enumerate(before)]
            results, effects = region.call(piece, constants, before, [])
            # An op needs an output through which to fail.
            return [*results, *effects] or [full((), False)]

        return bodies.trace_body(function, [*region.constants, *region.effects], region.device)

    def run(constants: list[Tensor], effects: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = COND(
            [predicate, *constants, *effects],
            if_true=branch_of(yes),
            if_false=branch_of(no),
            streams=region.streams(count),
        )
        return outputs[:count], outputs[count : count + len(effects)]

    homes = [widest(a.device, b.device, predicate.device) for a, b in zip(yes.results, no.results, strict=True)]
    results = [at(y, home) for y, home in zip(region.run(run), homes, strict=True)]
    return tree.unflatten(yes.structure, in_order_of(results, orders[0]))
