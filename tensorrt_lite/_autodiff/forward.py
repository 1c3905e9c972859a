"""Forward mode: each value's tangent is computed beside it, and hangs from it as a mark."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, final

from tensorrt_lite._autodiff.arguments import as_gradient, check_unconnected, tensors_in
from tensorrt_lite._autodiff.levels import Level, Marking, Tag, add_marks
from tensorrt_lite._autodiff.linearity import has_our_rules
from tensorrt_lite._autodiff.transposing import transpose, zeros_for
from tensorrt_lite._autodiff.watching import slices_of, views_beneath
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply, apply_placed, copy_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import LINEAR, Op, Params
from tensorrt_lite._core.scope import Override, Scope, ScopeBlock, open_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.higher_order import HigherOrderOp
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.arithmetic import add, real
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import Origin, note_watched
from tensorrt_lite._ops.shape.shaping import BROADCAST
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, DTypeError, Error, GradientCutError, NoGradientError, StateError


@final
@dataclass(slots=True, weakref_slot=True, eq=False)
class _Tangent:
    """With no value, `problem` says why there is none. That matters only if somebody asks for this tangent.

    `leeway` is how the value moves with the arbitrary choices of the ops before it. See `Op`.
    """

    tag: Tag
    value: Value | None
    problem: Error | None
    # A bit for each variable among the primals that it stems from.
    variables: int
    leeway: Value | None = None
    reads_output = False


@final
class Tangents(Level[_Tangent]):
    """The tangents of one forward derivative."""

    _emptied: ClassVar = {"value": None, "leeway": None}
    has_leeway = False

    def of(self, value: Value) -> Value | None:
        """The tangent of a result. It is NaN where that depends on an arbitrary choice."""
        tangent, mark = self.unchecked(value), self.mark_on(value)
        if tangent is None or mark is None or mark.leeway is None:
            return tangent
        from tensorrt_lite._ops.linalg.ties import nan_if_moved

        # Without their marks, so that no transform takes this check for a part of the function.
        with Override(device=tangent.device, placement="silent"):
            checked = nan_if_moved(*[wrap(Value(x.data, x.device)) for x in (tangent, value, mark.leeway)])._value
        return Value(checked.data, checked.device, tangent.marks)

    def unchecked(self, value: Value) -> Value | None:
        mark = self.mark_on(value)
        if mark is not None and mark.problem is not None:
            raise type(mark.problem)(*mark.problem.args)
        return None if mark is None else mark.value

    def attach(
        self, value: Value, tangent: Value | None, problem: Error | None = None, inputs: Sequence[Value] = ()
    ) -> _Tangent:
        """`value` was computed from `inputs`."""
        variables = 0
        for mark in filter(None, map(self.mark_on, inputs)) if self.variables else ():
            variables |= mark.variables
        add_marks(value, new := self.new_mark(tangent, problem, variables))
        return new

    def new_mark(self, tangent: Value | None, problem: Error | None, variables: int) -> _Tangent:
        self.hold(mark := _Tangent(self.tag, tangent, problem, variables))
        return mark

    def of_variable(self, cell: Cell, chain: Interpreter) -> _Tangent | None:
        return self.assigned_to(cell, chain) or self.variables.get(cell.base)


@final
class Forward(Marking):
    """Rules run under the parent, so outer transforms see the tangents and inner ones do not."""

    def __init__(self, tangents: Tangents, parent: Interpreter) -> None:
        super().__init__(parent)
        self.level = self.tangents = tangents

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        if isinstance(op, HigherOrderOp) and any(map(self.tangents.mark_on, inputs)):
            # With a rule missing, the way below leaves the problem on the outputs.
            with contextlib.suppress(NoGradientError, GradientCutError):
                if (outputs := self._jointly(op, inputs, params, device)) is not None:
                    return outputs
        outputs = self.parent.apply(op, inputs, params, device, scope)
        if not op.has_gradient:
            return outputs
        moving = [op.differentiates(i) and self.tangents.mark_on(value) is not None for i, value in enumerate(inputs)]
        if not any(moving):
            return outputs
        if not any(dtypes.is_differentiable(output.dtype) for output in outputs):
            self.tangents.tag.note_cut(f"a conversion to {outputs[0].dtype}")
            return outputs
        with Override(interpreter=self.parent, device=device, placement="silent"):
            terms: list[Sequence[Any]] = []
            leeways: list[Sequence[Any]] = []
            problem = None
            try:
                pairs = list(zip(inputs, moving, strict=True))
                given = [self.tangents.unchecked(x) if moves else None for x, moves in pairs]
                tangents, operands, results = ([x and wrap(x) for x in group] for group in (given, inputs, outputs))
                terms = _terms(op, tangents, operands, results, params)
                if op.leeway is not None:
                    self.tangents.has_leeway, leeways = True, [[op.leeway(*results, *operands, **params)]]
                if self.tangents.has_leeway:
                    marks = [self.tangents.mark_on(x) if moves else None for x, moves in pairs]
                    changes = [mark and mark.leeway and wrap(mark.leeway) for mark in marks]
                    if any(change is not None for change in changes):
                        leeways += _terms(op, changes, operands, results, params)
            except (NoGradientError, GradientCutError) as error:
                problem = type(error)(*error.args)
            for position, output in enumerate(outputs):
                parts = [term[position] for term in terms if term[position] is not None]
                if (parts or problem) and dtypes.is_differentiable(output.dtype):
                    mark = self.tangents.attach(output, _total(parts, output) if parts else None, problem, inputs)
                    if leeways and (parts := [term[position] for term in leeways if term[position] is not None]):
                        mark.leeway = _total(parts, output)
        return outputs

    def _jointly(
        self, op: HigherOrderOp, inputs: Sequence[Value], params: Params, device: Device
    ) -> list[Value] | None:
        given = [value and wrap(value) for value in map(self.tangents.of, inputs)]
        with Override(interpreter=self.parent, device=device, placement="silent"):
            both = op.with_tangents(list(map(wrap, inputs)), given, params)
        if both is None:
            return None
        for output, tangent in zip(*both, strict=True):
            if tangent is not None:
                self.tangents.attach(output._value, tangent._value, inputs=inputs)
        return [output._value for output in both[0]]

    def read(self, cell: Cell) -> Value:
        value = self.parent.read(cell)
        if (mark := self.tangents.of_variable(cell, self)) is not None:
            add_marks(value, mark)
        return value

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        self.parent.write(cells, values, scope)
        for cell, value in zip(cells, values, strict=True):
            mark, own = self.tangents.mark_on(value), self.tangents.variables.get(cell)
            if mark and mark.value and own and own.value and not mark.variables & own.variables:
                # As on a tape, a variable moves with what was assigned to it, and by its own tangent exactly once.
                with Override(interpreter=self.parent, device=value.device, placement="silent"):
                    total = add(wrap(mark.value), wrap(own.value))._value
                mark = self.tangents.new_mark(total, None, mark.variables | own.variables)
            self.tangents.note_assignment(cell, mark, self)


def _terms(op: Op, tangents: list[Any], inputs: list[Any], outputs: list[Any], params: Params) -> list[Sequence[Any]]:
    if op.jvp is LINEAR:
        operands = [
            t if t is not None else zeros_for(x) if op.differentiates(position) else x
            for position, (t, x) in enumerate(zip(tangents, inputs, strict=True))
        ]
        return [(apply(op, *operands, **params),)]
    terms = op.forward(tangents, inputs, outputs, params)
    if terms is not None:
        return terms
    likes = [None if t is None else x for t, x in zip(tangents, inputs, strict=True)]
    pullback = functools.partial(op.backward, inputs=inputs, outputs=outputs, likes=likes, params=params)
    return [transpose(op.name, pullback, outputs, tangents, is_ours=has_our_rules(op, params))]


def _total(parts: Sequence[Tensor], output: Value) -> Value:
    total = functools.reduce(add, parts)
    total = cast(real(total) if output.dtype.kind != "c" else total, output.dtype)
    if total.shape != output.shape:
        total = apply(BROADCAST, total, shape=output.shape)
    return total._value if total.device is output.device else copy_value(total._value, output.device)


@final
class ForwardAccumulator(ScopeBlock):
    """Computes, as the ops of a `with` block run, their derivatives along `tangents` of `primals`.

    `primals` is a pytree of tensors and variables, and `tangents` is nested in the same way. An accumulator
    around a tape gives products of the Hessian with a vector.
    """

    @entry_point
    def __init__(self, primals: Any, tangents: Any) -> None:
        leaves, structure = tensors_in("primals", primals)
        if len(set(map(id, leaves))) != len(leaves):
            raise ArgumentError("primals: a tensor is listed twice. List it once, with the sum of its tangents.")
        self._tangents, self._is_open = Tangents(), False
        self._tangents.release_with(self)
        given, paths = tree.flatten_like(structure, tangents, "tangents"), tree.leaf_paths(structure, "")
        for path, primal, direction in zip(paths, leaves, given, strict=True):
            if not dtypes.is_differentiable(primal.dtype):
                raise DTypeError(f"primals{path} is {describe(primal)}, and only inexact numbers have tangents.")
            tangent = as_gradient(f"tangents{path}", direction, primal, "tangent")
            value = copy_value(cast(tangent, primal.dtype, tangent.device)._value, primal.device)
            if isinstance(primal, Variable):
                bit = 1 << len(self._tangents.variables)
                self._tangents.variables[primal._cell] = self._tangents.new_mark(value, None, bit)
            else:
                self._tangents.attach(primal._value, value)
                note_watched(primal)
        for primal, value in [(x, self._tangents.of(x._value)) for x in leaves if not isinstance(x, Variable)]:  # type: ignore[assignment]
            self._follow_views(primal, value, views_beneath(primal))
        for cell, family in slices_of(self._tangents.variables.__contains__):
            mark: Any = self._tangents.variables[cell]
            self._follow_views(family[0][1].parent, mark.value, family, mark.variables)

    def _follow_views(self, primal: Tensor, own: Value, views: list[tuple[Tensor, Origin]], bit: int = 0) -> None:
        """The views that a primal has already are the same elements, and move with it."""
        tangents = {id(primal): own}
        for view, origin in views:
            parts = [tangents[id(origin.parent)], *origin.operands]
            (tangents[id(view)],) = apply_placed(origin.op, parts, origin.params, view.device)
            tangent, value = tangents[id(view)], view._value
            if (mark := self._tangents.mark_on(value)) is None:
                mark = self._tangents.attach(value, tangent)
            elif mark.value is not None:
                mark.value = add(wrap(mark.value), wrap(tangent))._value
            mark.variables |= bit

    def __repr__(self) -> str:
        return "ForwardAccumulator()"

    @entry_point
    def __enter__(self) -> Self:
        if self._is_open:
            raise StateError("This accumulator is already at work. To nest accumulators, make a second one.")
        open_scope(self, interpreter=Forward(self._tangents, peek_scope().interpreter))
        self._is_open = True
        return self

    def _closed(self) -> None:
        self._is_open = False

    @entry_point
    def jvp(self, targets: Any, unconnected_gradients: str = "raise") -> Any:
        """The tangent of each tensor in a pytree, during the block or after it.

        For one that does not depend on the primals, `unconnected_gradients` chooses between an error, "zero"
        and "none".
        """
        check_unconnected(unconnected_gradients)
        (leaves, structure), chain = tensors_in("targets", targets), peek_scope().interpreter
        results: list[Tensor | None] = []
        for path, target in zip(tree.leaf_paths(structure, "targets"), leaves, strict=True):
            value = target._value
            if isinstance(target, Variable) and (mark := self._tangents.of_variable(target._cell, chain)):
                add_marks(value, mark)
            tangent = self._tangents.of(value)
            if tangent is not None:
                # With its marks, so that outer transforms know it even after their blocks.
                results.append(wrap(Value(tangent.data, tangent.device, tangent.marks)))
            elif unconnected_gradients == "raise":
                raise NoGradientError(
                    f"{path} ({describe(target)}) has no tangent: no op inside the accumulator's block leads to it "
                    f"from the primals{self._tangents.tag.possible_cuts()}. If that is expected, pass "
                    "unconnected_gradients='zero' or 'none'."
                )
            else:
                zero = unconnected_gradients == "zero"
                results.append(full(target.shape, 0, dtype=target.dtype, device=target.device) if zero else None)
        return tree.unflatten(structure, results)
