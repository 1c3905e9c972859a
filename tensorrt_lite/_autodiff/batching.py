"""The interpreter behind `vmap`: it runs each op once, on the whole batch."""

import math
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.custom import Pullback, attach_gradient
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply, apply_values, copy_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import ALONG_AXES, BROADCASTS, Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ir.graph import OpGraph, all_nodes, bodies_in
from tensorrt_lite._ir.higher_order import CUSTOM_GRADIENT, Batch, HigherOrderOp
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.shape.shaping import RESHAPE, spread, with_rank
from tensorrt_lite._ops.statistics.reductions import sum_to_shape
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError

RANDOMNESS = ("error", "same", "different")


@final
class Member(Abstract):
    """Stands for each member of `whole`, which has the batch as its first axis."""

    __slots__ = ("batch", "dtype", "shape", "size", "whole")

    def __init__(self, whole: Value, batch: Batch) -> None:
        self.whole = whole
        self.batch = batch
        self.shape = whole.shape[1:]
        self.dtype = whole.dtype
        self.size = math.prod(self.shape)

    def misuse(self) -> TracingError:
        return TracingError(
            f"A value of vmap's ({describe(self)}) is used outside the call that mapped it. Return it from the "
            "function instead of storing it in a Python object, or in a tensor from outside."
        )


@final
class Batching(Interpreter):
    def __init__(self, batch: Batch, parent: Interpreter) -> None:
        super().__init__(parent)
        self.batch = batch

    def whole_of(self, value: Value) -> Value | None:
        data = value.data
        return data.whole if type(data) is Member and data.batch is self.batch else None

    def member_of(self, whole: Value) -> Value:
        return Value(Member(whole, self.batch), whole.device)

    def stacked(self, value: Value) -> Tensor:
        """The whole batch of a value, even of one that all members share. The parent must be current."""
        whole = self.whole_of(value)
        return spread(_in_front(value), self.batch.size) if whole is None else wrap(whole)

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        wholes = [self.whole_of(value) for value in inputs]
        if not any(wholes) and not (_draws(op, params) and self._draws_for_each()):
            return self.parent.apply(op, inputs, params, device, scope)
        # An error should speak of the shapes that the user's function sees.
        op.infer(*inputs, **params)
        with Override(interpreter=self.parent, device=device, placement="silent"):
            if isinstance(op, HigherOrderOp):
                given = [wrap(whole or value) for whole, value in zip(wholes, inputs, strict=True)]
                results, flags = op.for_batch(self.batch, given, [whole is not None for whole in wholes], params)
                values = [copy_value(result._value) for result in results]
                return [self.member_of(value) if has else value for value, has in zip(values, flags, strict=True)]
            if op is CUSTOM_GRADIENT:
                outputs = self._with_custom_gradient(inputs, params)
            elif op is philox and self._draws_for_each():
                outputs = self._draw(inputs, device)
            else:
                outputs = self._by_rule(op, inputs, wholes, params, device)
        return [self.member_of(output) for output in outputs]

    def _by_rule(
        self, op: Op, inputs: Sequence[Value], wholes: Sequence[Value | None], params: Params, device: Device
    ) -> list[Value]:
        pairs = list(zip(inputs, wholes, strict=True))
        if op.batch is BROADCASTS:
            rank = 1 + max(len(value.shape) for value in inputs)
            given = [with_rank(wrap(w), rank)._value if w else x for x, w in pairs]
            return apply_values(op, given, given, params, device)
        if op.batch is ALONG_AXES:
            moved = {"axis": params["axis"] + 1} if "axis" in params else {"axes": tuple(i + 1 for i in params["axes"])}
            given = [self.stacked(value)._value for value in inputs]
            return apply_values(op, given, given, params | moved, device)
        if not callable(op.batch):
            raise TracingError(f"vmap: {op.name} has no batching rule. Call it in a loop.")
        results = op.batch(*[_in_front(x) if w is None else wrap(w) for x, w in pairs], **params)
        return [spread(result, self.batch.size)._value for result in (results if op.many_outputs else [results])]

    def _draws_for_each(self) -> bool:
        if self.batch.randomness == "error":
            raise TracingError(
                "vmap: the function draws random numbers. Pass randomness='different' for each member of the "
                "batch to get its own, or 'same' for all to share them."
            )
        return self.batch.randomness == "different"

    def _draw(self, inputs: Sequence[Value], device: Device) -> list[Value]:
        """Each member takes the next stretch of the stream, as one draw with a longer shape would."""
        key, draw, positions = inputs
        starts = iota((self.batch.size, *[1] * len(positions.shape)), device) * (positions.data.size * device._width)
        wholes = [self.whole_of(key), self.whole_of(draw), (self.stacked(positions) + starts)._value]
        return self._by_rule(philox, inputs, wholes, {}, device)

    def _with_custom_gradient(self, inputs: Sequence[Value], params: Params) -> list[Value]:
        sources_from = len(params["results"])
        strays_from = sources_from + params["sources"]
        saved_from = strays_from + params["strays"]
        is_mapped = [self.whole_of(value) is not None for value in inputs]
        outside = [self.whole_of(value) or value for value in inputs]
        return attach_gradient(
            [self.stacked(value)._value for value in inputs[:sources_from]],
            _batched(params["pullback"], self.batch, is_mapped[sources_from:strays_from], is_mapped[saved_from:]),
            outside[sources_from:strays_from],
            strays=outside[strays_from:saved_from],
            saved=outside[saved_from:],
        )

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        for cell, value in zip(cells, values, strict=True):
            if self.whole_of(value) is not None:
                raise TracingError(
                    f"vmap: a variable ({describe(cell)}) would get another value from each member of the batch. "
                    "Return the values, and assign what you make of them afterwards."
                )
        self.parent.write(cells, values, scope)

    def is_differentiating(self, value: Value) -> bool:
        return self.parent.is_differentiating(self.whole_of(value) or value)

    def note_write(self, tensor: Tensor) -> None:
        # A trace around this call would take a member for a value from outside.
        if self.whole_of(tensor._value) is None:
            self.parent.note_write(tensor)

    def note_exit(self, value: Value, how: str) -> None:
        if self.whole_of(value) is not None:
            raise TracingError(
                f"{how} needs the numbers of a tensor ({describe(value)}) that under vmap stands for a whole "
                "batch. To choose by a tensor use where, and to look at one, return it."
            )
        self.parent.note_exit(value, how)


def _draws(op: Op, params: Params) -> bool:
    return op is philox or (isinstance(op, HigherOrderOp) and any(draws_in(body.graph) for body in bodies_in(params)))


def draws_in(graph: OpGraph) -> bool:
    return any(node.op is philox for node in all_nodes(graph))


def _in_front(value: Value) -> Tensor:
    """A value that the whole batch shares, with a first axis of length 1."""
    if value.device is None and type(value.data) is np.ndarray:
        return wrap(Value(value.data[None], None))
    return apply(RESHAPE, wrap(value), shape=(1, *value.shape))


def _batched(pullback: Pullback, batch: Batch, sources: Sequence[bool], saved: Sequence[bool]) -> Pullback:
    """`pullback` for a whole batch. It runs inside that batch again, whose values it may have closed over."""

    def pull_back(upstream: Sequence[Tensor | None], kept: Sequence[Tensor], wanted: tuple[bool, ...]) -> list[Any]:
        inside = Batching(batch, peek_scope().interpreter)
        members = [None if g is None else wrap(inside.member_of(g._value)) for g in upstream]
        kept = [wrap(inside.member_of(x._value)) if is_mapped else x for x, is_mapped in zip(kept, saved, strict=True)]
        with Override(interpreter=inside):
            values = [None if g is None else g._value for g in pullback(members, kept, wanted)]
        gradients = [value and inside.stacked(value) for value in values]
        pairs = zip(gradients, sources, strict=True)
        return [g if g is None or is_mapped else sum_to_shape(g, g.shape[1:]) for g, is_mapped in pairs]

    pull_back.refusal = getattr(pullback, "refusal", None)  # type: ignore[attr-defined]
    return pull_back
