"""Calling a graph under any chain of interpreters: one compiled `call` op for each stretch on a device."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Self, final

from tensorrt_lite._autodiff import graph_transforms
from tensorrt_lite._autodiff.batching import Batching, draws_in
from tensorrt_lite._autodiff.custom import attach_gradient
from tensorrt_lite._autodiff.forward import Forward
from tensorrt_lite._autodiff.graph_transforms import check_refusals, jvp_graph, vjp_graph, vmap_graph
from tensorrt_lite._autodiff.linearity import Linearity, roles_in
from tensorrt_lite._autodiff.reverse import Reverse
from tensorrt_lite._base.lists import Flags, chosen, placed, present, split
from tensorrt_lite._base.locks import cached_property
from tensorrt_lite._compiler.body import CALL, Body
from tensorrt_lite._core.eager import EAGER, fail_together
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.scope import Override, Scope, current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, part_of, without_unread_inputs
from tensorrt_lite._ir.higher_order import CURVED
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import GradientCutError, NoGradientError


@final
class Runner(Body):
    """A body whose ops stay on the devices for which they were traced. With several, it is cut into `stages`.

    Under a transform it calls the transformed graph in its own place, and under a tracer it is inlined.
    """

    def __init__(self, graph: OpGraph) -> None:
        super().__init__(graph, graph.nodes[0].device if graph.nodes else manager.cpu(0), moves=False)
        parts = _cut_into_stages(graph)
        self.is_one_stage = parts == [graph]
        self._stages = [] if self.is_one_stage else list(map(Runner, parts))
        # For a derived graph, the place of each input among the values on offer.
        self._read: list[int] = []

    @property
    def stages(self) -> list["Runner"]:
        return [self] if self.is_one_stage else self._stages

    def like(self, graph: OpGraph) -> Self:
        runner, places = Runner(without_unread_inputs(graph)), {x: place for place, x in enumerate(graph.inputs)}
        runner._read = [places[x] for x in runner.graph.inputs]
        return runner

    def _call_derived(self, offered: Sequence[Value]) -> Sequence[Value]:
        return self.call([offered[place] for place in self._read], current_scope())

    def call(self, inputs: Sequence[Value], scope: Scope) -> Sequence[Value]:
        link = scope.interpreter
        if link is not EAGER and self._has_refusals and any(moving := tuple(map(link.is_differentiating, inputs))):
            self.derived(
                ("allowed", moving), lambda: check_refusals(functools.partial(interpret, self.graph), inputs, moving)
            )
        if link is not EAGER and self.has_users_rules:
            return interpret(self.graph, inputs)
        if link.recorders is None:
            if isinstance(link, Batching) and not link.is_tracing:
                return self._call_for_batch(inputs, link)
            if isinstance(link, Linearity):
                return self._call_for_roles(inputs, link)
            if isinstance(link, Forward) and not link.is_tracing:
                # Op by op, a missing rule spoils only the tangents that need it.
                with contextlib.suppress(NoGradientError, GradientCutError):
                    return self._call_with_tangents(inputs, link)
            if not self.is_one_stage or not _has_only_tapes_and_batches(link):
                return interpret(self.graph, inputs)
        if self.is_one_stage:
            return self._call_as_stage(inputs, scope)
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        witnesses = []
        for stage in self._stages:
            outputs = stage._call_as_stage([values[symbol] for symbol in stage.graph.inputs], scope)
            values.update(zip(stage.graph.outputs, outputs, strict=True))
            witnesses.append(outputs[0])
        results = [values[output] for output in self.graph.outputs]
        return fail_together([*results, *witnesses], scope)[: len(results)]

    @cached_property
    def _has_refusals(self) -> bool:
        return graph_transforms.has_refusals(self.graph)

    # One stage, under tapes or nothing

    def _call_as_stage(self, inputs: Sequence[Value], scope: Scope) -> Sequence[Value]:
        if self.graph.nodes[0].op.moves_data:
            return interpret(self.graph, inputs)
        if scope.interpreter is EAGER or not any(moving := tuple(map(scope.interpreter.is_differentiating, inputs))):
            return self._call_unrecorded(inputs, scope)
        part, moved = self.derived(("moved", moving), lambda: self._moved_by(moving))
        if not any(moved):
            return self._call_unrecorded(inputs, scope)
        outputs, residuals = split(self._with_residuals._call_unrecorded(inputs, scope), len(moved))
        followed = iter(attach_gradient(chosen(outputs, moved), part._pull_back, inputs, saved=[*inputs, *residuals]))
        return [next(followed) if is_moved else output for output, is_moved in zip(outputs, moved, strict=True)]

    def _moved_by(self, moving: Flags) -> tuple["Runner", Flags]:
        """The outputs that can have a gradient. Giving one to the others would make a batch of a generator's state."""
        graph, moved = self.graph, graph_transforms.moved_by(self.graph, moving)
        return Runner(OpGraph(graph.inputs, graph.nodes, chosen(graph.outputs, moved))), moved

    def _call_unrecorded(self, inputs: Sequence[Value], scope: Scope) -> Sequence[Value]:
        if scope.interpreter.recorders is None:
            # This is a tape inside a batch.
            with Override(interpreter=scope.interpreter.parent):
                return self.call(inputs, current_scope())
        if self.executable is None:
            # Here and not on an executor, so that a warning has the caller's line.
            _ = self.run
        return EAGER.apply(CALL, inputs, {"body": self}, self.device, scope)

    @cached_property
    def _residuals(self) -> list[Symbol]:
        """What the backward pass is handed. It computes the rest again, which fused costs less than storing it."""
        costly = [node for node in self.graph.nodes if not isinstance(node.op, Elementwise) and node.op.view is None]
        return [x for node in costly if node.inputs and not node.op.is_free for x in node.outputs]

    @cached_property
    def _with_residuals(self) -> "Runner":
        return Runner(OpGraph(self.graph.inputs, self.graph.nodes, [*self.graph.outputs, *self._residuals]))

    def _pull_back(
        self, cotangents: Sequence[Tensor | None], saved: Sequence[Tensor], wanted: Flags
    ) -> list[Tensor | None]:
        backward, flags = vjp_graph(self, wanted, present(cotangents), self._residuals)
        gradients = backward._call_derived([x._value for x in (*saved, *cotangents) if x is not None])
        return placed(map(wrap, gradients), flags)

    # Under the other transforms

    @cached_property
    def _draws(self) -> bool:
        return draws_in(self.graph)

    def _call_for_batch(self, inputs: Sequence[Value], inside: Batching) -> Sequence[Value]:
        wholes = list(map(inside.whole_of, inputs))
        with Override(interpreter=inside.parent):
            if not any(wholes) and not self._draws:
                return self.call(inputs, current_scope())
            batched, flags = vmap_graph(self, inside.batch, present(wholes))
            outputs = batched._call_derived([whole or value for whole, value in zip(wholes, inputs, strict=True)])
        return [inside.member_of(output) if has else output for output, has in zip(outputs, flags, strict=True)]

    def _call_for_roles(self, inputs: Sequence[Value], seen: Linearity) -> Sequence[Value]:
        given = tuple(map(seen.role_of, inputs))
        roles = self.derived(("roles", given), lambda: roles_in(self.graph, given))
        if CURVED in roles:
            # Op by op, it learns why.
            return interpret(self.graph, inputs)
        with Override(interpreter=seen.parent):
            outputs = self.call(inputs, current_scope())
        seen.note(outputs, roles)
        return outputs

    def _call_with_tangents(self, inputs: Sequence[Value], forward: Forward) -> Sequence[Value]:
        given = list(map(forward.tangents.of, inputs))
        with Override(interpreter=forward.parent):
            if not any(given):
                return self.call(inputs, current_scope())
            pushforward, flags = jvp_graph(self, present(given))
            outputs, tangents = split(pushforward._call_derived([*inputs, *filter(None, given)]), len(flags))
        for output, tangent in zip(chosen(outputs, flags), tangents, strict=True):
            forward.tangents.attach(output, tangent, inputs=inputs)
        return outputs


def _has_only_tapes_and_batches(link: Interpreter) -> bool:
    while isinstance(link, Reverse | Batching):
        link = link.parent
    return link is EAGER


def _cut_into_stages(graph: OpGraph) -> list[OpGraph]:
    """Group nodes by device and by how many times the data has changed devices on its way to them."""
    levels: dict[Symbol, int] = {}
    groups: dict[tuple[int, Device, OpNode | None], list[OpNode]] = {}
    # An op that moves data between devices itself is a stage of its own.
    moved: set[Symbol] = set()
    for node in graph.nodes:
        is_alone = node.op.moves_data
        earlier = [x for x in node.inputs if x in levels]
        level = max((levels[x] + (is_alone or x in moved or x.device is not node.device) for x in earlier), default=0)
        levels.update(dict.fromkeys(node.outputs, level))
        moved.update(node.outputs if is_alone else ())
        groups.setdefault((level, node.device, node if is_alone else None), []).append(node)
    if len(groups) == 1 and graph.outputs:
        return [graph]
    stages: list[OpGraph] = []
    needed = set(graph.outputs)
    for _, nodes in sorted(groups.items(), key=lambda item: item[0][0], reverse=True):
        stages.append(part_of(nodes, needed))
        needed.update(stages[-1].inputs)
    return stages[::-1]
