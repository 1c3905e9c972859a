"""Telling from its ops that a function is linear. Only then does its slope at one point hold at all the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._autodiff.composites import CompositePullback
from tensorrt_lite._autodiff.levels import Tag, add_marks
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import BROADCASTS, REGISTRY, Op, Params
from tensorrt_lite._core.scope import Scope, peek_scope
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, bodies_in
from tensorrt_lite._ir.higher_order import CONSTANT, CURVED, CUSTOM_GRADIENT, STRAIGHT, ZERO, HigherOrderOp, Role
from tensorrt_lite._runtime.device import Device


def has_our_rules(op: Op, params: Params) -> bool:
    """Whether all of an op's rules are built in, and so known to be linear."""
    if isinstance(op, HigherOrderOp):
        return all(has_only_our_rules(body.graph) for body in bodies_in(params))
    if op is CUSTOM_GRADIENT:
        # A compiled call's is a method of its graph's holder.
        graph = getattr(getattr(params["pullback"], "__self__", None), "graph", None)
        return graph is not None and has_only_our_rules(graph)
    return op.moves_data or isinstance(op, CompositePullback) or REGISTRY.get(op.name) is op


def has_only_our_rules(graph: OpGraph) -> bool:
    return all(has_our_rules(node.op, node.params) for node in graph.nodes)


def moves(role: Role) -> bool:
    return bool(role & STRAIGHT)


def _role_of_data(data: Any) -> Role:
    return ZERO if type(data) is np.ndarray and not data.any() else CONSTANT


def _is_linear(op: Op, subject: tuple[bool, ...], roles: Sequence[Role], params: Params) -> bool:
    """Whether `op` is linear in the `subject` inputs. The others have to be factors, indices or zeros."""
    if not op.has_gradient or op.is_stepped:
        return False
    kept, reads_output = op.keeps(subject, params)
    for place, (is_subject, is_kept, role) in enumerate(zip(subject, kept, roles, strict=True)):
        is_added = op.differentiates(place) and not is_kept
        if is_added != is_subject and (is_subject or role != ZERO):
            return False
    return not reads_output


def roles_after(op: Op, roles: Sequence[Role], params: Params, outputs: Sequence[Any]) -> list[Role]:
    is_moving = any(map(moves, roles))
    if isinstance(op, HigherOrderOp):
        return op.roles(roles, params) if is_moving else [CONSTANT] * len(outputs)
    if op is CUSTOM_GRADIENT:
        return [CURVED] * len(outputs) if is_moving else list(roles[: len(outputs)])
    kept, otherwise = (STRAIGHT, CURVED) if is_moving else (ZERO, CONSTANT)
    subject = tuple([role == kept for role in roles])
    is_linear = any(subject) and CURVED not in roles and _is_linear(op, subject, roles, params)
    return [kept if is_linear and y.dtype.kind in INEXACT_KINDS else otherwise for y in outputs]


def roles_in(graph: OpGraph, roles: Sequence[Role]) -> list[Role]:
    """The roles of a graph's outputs, given those of its inputs."""
    known = dict(zip(graph.inputs, roles, strict=True))

    def role_of(symbol: Any) -> Role:
        return known[symbol] if symbol.constant is None else _role_of_data(symbol.constant)

    for node in graph.nodes:
        after = roles_after(node.op, list(map(role_of, node.inputs)), node.params, node.outputs)
        known.update(zip(node.outputs, after, strict=True))
    return list(map(role_of, graph.outputs))


def roles_in_loop(graph: OpGraph, before: Sequence[Role], state: Sequence[Role], after: Sequence[Role]) -> list[Role]:
    """The roles of a step's outputs after any number of steps. They begin with the state."""
    while True:
        outputs = roles_in(graph, [*before, *state, *after])
        joined = [old | new for old, new in zip(state, outputs, strict=False)]
        if joined == list(state):
            return joined + outputs[len(joined) :]
        state = joined


def is_answered_for(value: Value, watcher: Interpreter) -> bool:
    """Whether `value` belongs to a custom gradient's body that runs inside `watcher`. Its rule stands for its exits."""
    link = peek_scope().interpreter
    while link is not watcher and hasattr(link, "parent"):
        if value in getattr(link, "answers_for", ()):
            return True
        link = link.parent
    return False


class _Mark(NamedTuple):
    tag: Tag
    role: Role
    reads_output: bool = False


@final
class Linearity(Interpreter):
    """Follows what becomes of a function's `arguments`, until it is closed."""

    def __init__(self, parent: Interpreter, arguments: Sequence[Value]) -> None:
        super().__init__(parent)
        self._tag = Tag()
        # How numbers that depend on the arguments went to Python, if any did.
        self.exit: str | None = None
        # Whether a branch, a loop or a function with a rule of its own was not seen to be linear in them.
        self.has_doubts = self.has_loops = False
        # An elementwise op whose slope depends on them.
        self.culprit: str | None = None
        for value in arguments:
            add_marks(value, _Mark(self._tag, STRAIGHT))

    def close(self) -> None:
        self._tag.is_over = True

    def role_of(self, value: Value) -> Role:
        for mark in value.marks:
            if mark.tag is self._tag:
                return mark.role  # type: ignore[no-any-return]
        return _role_of_data(value.data) if value.device is None else CONSTANT

    def finds_linear(self, results: Sequence[Value]) -> bool:
        return self.exit is None and all(self.role_of(value) in (ZERO, STRAIGHT) for value in results)

    def note(self, outputs: Sequence[Value], roles: Sequence[Role]) -> None:
        for value, role in zip(outputs, roles, strict=True):
            if role != CONSTANT:
                value.marks += (_Mark(self._tag, role),)

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        roles = list(map(self.role_of, inputs))
        outputs = self.parent.apply(op, inputs, params, device, scope)
        self.note(outputs, after := roles_after(op, roles, params, outputs))
        if CURVED in after:
            self.has_doubts |= op.many_outputs
            self.has_loops |= isinstance(op, HigherOrderOp)
            if CURVED not in roles and op.has_gradient and op.batch is BROADCASTS:
                self.culprit = self.culprit or op.name
        return outputs

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        if any(moves(self.role_of(value)) for value in values):
            self.exit = self.exit or "an assignment"
        self.parent.write(cells, values, scope)

    def is_differentiating(self, value: Value) -> bool:
        # The arguments may leave for NumPy, since that is noted.
        return not moves(self.role_of(value)) and self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        if moves(self.role_of(value)) and not is_answered_for(value, self):
            self.exit = self.exit or how
        self.parent.note_exit(value, how)
