"""A graph that can be called: cut into one compiled op for each stretch on a device, and differentiable."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, final

from tensorrt_lite._autodiff.batching import Batching, draws
from tensorrt_lite._autodiff.custom import attach_gradient
from tensorrt_lite._autodiff.forward import Forward
from tensorrt_lite._autodiff.linearity import Linearity, roles_in
from tensorrt_lite._autodiff.nested import CURVED, Role
from tensorrt_lite._autodiff.recording import Reverse
from tensorrt_lite._base.locks import cached_property, new_lock
from tensorrt_lite._compiler.executable import Executable
from tensorrt_lite._core.eager import EAGER, fail_together
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import Graph, Node, Symbol
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.derived import Derived, batch_of, check_refusals, has_refusals, pullback_of, pushforward_of
from tensorrt_lite.errors import GradientCutError, NoGradientError

MAX_VARIANTS = 16


@final
class _Call(Op):
    takes_host_scalars = True

    def work(self, inputs: Sequence[Any], outputs: Sequence[Any], params: Params) -> int:
        return params["stage"].size  # type: ignore[no-any-return]


CALL = _Call(
    "call",
    inputs="*inputs",
    infer=lambda *inputs, stage: stage.graph.outputs,
    kernel=lambda xp, *inputs, stage: stage.executable(inputs),
    many_outputs=True,
    is_opaque=True,
)


@final
class _Variants:
    """The graphs that have been derived from one graph."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._known: dict[Any, tuple[Runner, Derived]] = {}

    def call(
        self, derive: Callable[..., Derived], key: tuple[Any, ...], offered: Sequence[Value]
    ) -> tuple[Sequence[Value], list[bool]]:
        with self._lock:
            if key not in self._known:
                if len(self._known) >= MAX_VARIANTS:
                    self._known.clear()
                derived = derive(*key)
                self._known[key] = Runner(derived.graph), derived
            runner, (_, used, flags) = self._known[key]
        return runner.call([offered[place] for place in used], current_scope()), flags


@final
class _Stage:
    """Nodes that run on one device, as one op."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self.graph = graph
        self.device = device
        self.size = max(symbol.size for node in graph.nodes for symbol in (*node.inputs, *node.outputs))
        self._moves_data = graph.nodes[0].op.moves_data
        self.executable: Executable | None = None
        self._lock = new_lock()
        self._pullbacks = _Variants()

    def __call__(self, values: Sequence[Value], scope: Scope) -> list[Value]:
        if self._moves_data:
            return interpret(self.graph, values)
        if scope.interpreter is EAGER or not any(map(scope.interpreter.is_differentiating, values)):
            return self._run(values, scope)
        count = len(self.graph.outputs)
        outputs = self._keeping_residuals._run(values, scope)
        return attach_gradient(outputs[:count], self._pull_back, values, saved=[*values, *outputs[count:]])

    def _run(self, values: Sequence[Value], scope: Scope) -> list[Value]:
        if scope.interpreter.recorders is None:
            # This is a tape inside a batch.
            with Override(interpreter=scope.interpreter.parent):
                return list(self._alone.call(values, current_scope()))
        if self.executable is None:
            with self._lock:
                self.executable = self.executable or Executable(self.graph, self.device)
        return EAGER.apply(CALL, values, {"stage": self}, self.device, scope)

    @cached_property
    def _alone(self) -> "Runner":
        return Runner(self.graph)

    @cached_property
    def _residuals(self) -> list[Symbol]:
        """What the backward pass is handed. It computes the rest again, which fused costs less than storing it."""
        costly = [node for node in self.graph.nodes if not isinstance(node.op, Elementwise) and node.op.view is None]
        return [x for node in costly if node.inputs and not node.op.is_free for x in node.outputs]

    @cached_property
    def _keeping_residuals(self) -> "_Stage":
        graph = self.graph
        return _Stage(Graph(graph.inputs, graph.nodes, [*graph.outputs, *self._residuals]), self.device)

    def _pull_back(
        self, upstream: Sequence[Tensor | None], saved: Sequence[Tensor], wanted: tuple[bool, ...]
    ) -> list[Tensor | None]:
        key = (tuple(g is not None for g in upstream), wanted)
        derive = functools.partial(pullback_of, self.graph, self._residuals, self.device)
        outputs, flags = self._pullbacks.call(derive, key, [x._value for x in (*saved, *upstream) if x is not None])
        gradients = iter(outputs)
        return [wrap(next(gradients)) if has else None for has in flags]


def draws_in(graph: Graph) -> bool:
    return any(draws(node.op, node.params) for node in graph.nodes)


def _has_only_tapes_and_batches(interpreter: Interpreter) -> bool:
    while isinstance(interpreter, Reverse | Batching):
        interpreter = interpreter.parent
    return interpreter is EAGER


def _cut_into_stages(graph: Graph) -> list[_Stage]:
    """Group nodes by device and by how many times the data has changed devices on its way to them."""
    levels: dict[Symbol, int] = {}
    groups: dict[tuple[int, Device, Node | None], list[Node]] = {}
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
        return [_Stage(graph, graph.nodes[0].device)]
    stages: list[_Stage] = []
    needed = set(graph.outputs)
    for (_, device, _), nodes in sorted(groups.items(), key=lambda item: item[0][0], reverse=True):
        made = dict.fromkeys(output for node in nodes for output in node.outputs)
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x not in made and x.constant is None)
        # A stage that only checks indices still needs an output to fail.
        outputs = [symbol for symbol in made if symbol in needed] or list(nodes[-1].outputs)
        stages.append(_Stage(Graph(list(inputs), nodes, outputs), device))
        needed.update(inputs)
    return stages[::-1]


@final
class Runner:
    """Takes the values of a graph's inputs to those of its outputs, under any chain of interpreters."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stages = _cut_into_stages(graph)
        # The one stage, if it is the whole graph.
        self.whole = self.stages[0] if len(self.stages) == 1 and self.stages[0].graph is graph else None
        self._batches, self._pushforwards = _Variants(), _Variants()
        self._allowed: set[tuple[bool, ...]] = set()
        self._roles: dict[tuple[Role, ...], list[Role]] = {}

    def call(self, inputs: Sequence[Value], scope: Scope) -> Sequence[Value]:
        interpreter = scope.interpreter
        if interpreter is not EAGER and self._has_refusals:
            moving = tuple(map(interpreter.is_differentiating, inputs))
            if any(moving) and moving not in self._allowed:
                check_refusals(functools.partial(interpret, self.graph), inputs, moving)
                self._allowed.add(moving)
        if interpreter.recorders is None:
            if isinstance(interpreter, Batching) and not interpreter.is_tracing:
                return self._call_for_batch(inputs, interpreter)
            if isinstance(interpreter, Linearity):
                return self._call_for_roles(inputs, interpreter)
            if isinstance(interpreter, Forward) and not interpreter.is_tracing:
                # Op by op, a missing rule spoils only the tangents that need it.
                with contextlib.suppress(NoGradientError, GradientCutError):
                    return self._call_with_tangents(inputs, interpreter)
            if self.whole is None or not _has_only_tapes_and_batches(interpreter):
                return interpret(self.graph, inputs)
        if self.whole is not None:
            return self.whole(inputs, scope)
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        witnesses = []
        for stage in self.stages:
            outputs = stage([values[symbol] for symbol in stage.graph.inputs], scope)
            values.update(zip(stage.graph.outputs, outputs, strict=True))
            witnesses.append(outputs[0])
        results = [values[output] for output in self.graph.outputs]
        return fail_together([*results, *witnesses], scope)[: len(results)]

    @cached_property
    def _has_refusals(self) -> bool:
        return has_refusals(self.graph)

    @cached_property
    def _draws(self) -> bool:
        return draws_in(self.graph)

    def _call_for_batch(self, inputs: Sequence[Value], inside: Batching) -> Sequence[Value]:
        wholes = list(map(inside.whole_of, inputs))
        with Override(interpreter=inside.parent):
            if not any(wholes) and not self._draws:
                return self.call(inputs, current_scope())
            key = inside.batch, tuple(whole is not None for whole in wholes)
            offered = [whole or value for whole, value in zip(wholes, inputs, strict=True)]
            outputs, flags = self._batches.call(functools.partial(batch_of, self.graph), key, offered)
        return [inside.member_of(output) if has else output for output, has in zip(outputs, flags, strict=True)]

    def _call_for_roles(self, inputs: Sequence[Value], seen: Linearity) -> Sequence[Value]:
        key = tuple(map(seen.role_of, inputs))
        if (roles := self._roles.get(key)) is None:
            roles = self._roles[key] = roles_in(self.graph, key)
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
            key, offered = (tuple(t is not None for t in given),), [*inputs, *filter(None, given)]
            outputs, flags = self._pushforwards.call(functools.partial(pushforward_of, self.graph), key, offered)
        moving = [output for output, has in zip(outputs, flags, strict=False) if has]
        for output, tangent in zip(moving, outputs[len(flags) :], strict=True):
            forward.tangents.attach(output, tangent, inputs=inputs)
        return outputs[: len(flags)]
