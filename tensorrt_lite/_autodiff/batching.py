"""`vmap`, and the interpreter behind it, which runs each op once, on the whole batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.arguments import check_callable, private_handle
from tensorrt_lite._autodiff.custom import Pullback, attach_gradient
from tensorrt_lite._base import tree
from tensorrt_lite._base.arguments import check_choice
from tensorrt_lite._base.shapes import as_axis, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core import order
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply, apply_values, copy_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import ALONG_AXES, BROADCASTS, Op, Params
from tensorrt_lite._core.scope import Override, Scope, current_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ir.graph import OpGraph, all_nodes, bodies_in
from tensorrt_lite._ir.higher_order import CUSTOM_GRADIENT, Batch, HigherOrderOp
from tensorrt_lite._ops.creation import asarray, iota
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.shape.shaping import RESHAPE, moveaxis, spread, with_rank
from tensorrt_lite._ops.statistics.reductions import sum_to_shape
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ShapeError, TracingError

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


def _axis_of_each_leaf(name: str, axes: Any, structure: tree.Structure) -> list[Any]:
    """`axes` is nested as the leaves are, except that one entry may stand for a whole branch."""
    if structure is None or axes is None or tree.flatten(axes)[1] is None:
        if not isinstance(axes, int | None) and tree.is_too_deep(axes):
            raise tree.too_deep()
        return [axes] * len(tree.leaf_paths(structure, name))
    kind, keys, parts = structure
    children = tree.flatten_like((kind, keys, (None,) * len(parts)), axes, name)
    return [axis for child, part in zip(children, parts, strict=True) for axis in _axis_of_each_leaf(name, child, part)]


def _with_batch_first(args: tuple[Any, ...], in_axes: Any) -> tuple[list[Any], tree.Structure, dict[int, Tensor]]:
    leaves, structure = tree.flatten(args)
    axes, paths = _axis_of_each_leaf("in_axes", in_axes, structure), tree.leaf_paths(structure, "args")
    mapped = {}
    for position, axis in enumerate(axes):
        if axis is not None:
            if isinstance(leaves[position], tree.Model):
                raise ArgumentError(f"vmap: {paths[position]} is a module and cannot be mapped. Use None in in_axes.")
            tensor = asarray(leaves[position])
            axis = as_axis(f"vmap: {paths[position]}", axis, tensor.ndim)
            mapped[position] = moveaxis(tensor, axis, 0) if axis else tensor
    if not mapped:
        raise ArgumentError("vmap: no argument is mapped. Pass a tensor by position, with an axis in in_axes.")
    lengths = {tensor.shape[0]: paths[position] for position, tensor in reversed(mapped.items())}
    if len(lengths) > 1:
        found = " and ".join(f"{length} in {path}" for length, path in sorted(lengths.items()))
        raise ShapeError(f"vmap: the mapped axes must be equally long, got {found}. Use None in in_axes to share one.")
    return leaves, structure, mapped


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, randomness: str = "error") -> Callable[..., Any]:
    """A function that gives what `f` would for each position along an axis, stacked. Each op runs once.

    `in_axes` has the axis of each positional argument, or None for one that is shared, and `out_axes` says where
    the batch goes in each result. One entry may stand for a whole pytree. Keyword arguments are mapped along their
    first axis. If `f` draws random numbers, `randomness` must be "different" or "same".
    """
    check_callable("vmap", f)
    check_choice("vmap", "randomness", randomness, RANDOMNESS)

    @functools.wraps(f, updated=())
    @entry_point
    def batched(*args: Any, **kwargs: Any) -> Any:
        axes = in_axes
        if kwargs:
            each = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
            args, axes = (*args, kwargs), (*each, 0)
        leaves, structure, mapped = _with_batch_first(args, axes)
        inside = Batching(Batch(next(iter(mapped.values())).shape[0], randomness), current_scope().interpreter)
        members = {i: order.row_like(wrap(inside.member_of(x._value)), x) for i, x in mapped.items()}
        given = [members[i] if i in members else private_handle(x) for i, x in enumerate(leaves)]
        arguments = tree.unflatten(structure, given)
        with Override(interpreter=inside):
            results, structure = tree.flatten(f(*arguments[:-1], **arguments[-1]) if kwargs else f(*arguments))
            results = [asarray(result) for result in results]
        axes, paths = _axis_of_each_leaf("out_axes", out_axes, structure), tree.leaf_paths(structure, "result")
        return tree.unflatten(structure, [_gathered(inside, *each) for each in zip(results, axes, paths, strict=True)])

    return batched


def _gathered(inside: Batching, result: Tensor, axis: Any, path: str) -> Tensor:
    if axis is None:
        if inside.whole_of(result._value) is not None:
            raise ArgumentError(f"vmap: out_axes is None for {path}, but it depends on a mapped argument.")
        return wrap(copy_value(result._value))
    with Override(device=result.device):
        whole = inside.stacked(result._value)
        axis = as_axis(f"vmap: {path}", axis, whole.ndim)
        return wrap(copy_value((moveaxis(whole, 0, axis) if axis else whole)._value))
