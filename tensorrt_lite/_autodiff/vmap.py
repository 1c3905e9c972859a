"""Mapping a function over an axis of its arguments."""

import functools
from collections.abc import Callable
from typing import Any

from tensorrt_lite._autodiff.arguments import check_callable, private_handle
from tensorrt_lite._autodiff.batching import RANDOMNESS, Batching
from tensorrt_lite._base import tree
from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.shapes import as_axis
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ir.higher_order import Batch
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.shape.shaping import moveaxis
from tensorrt_lite.errors import ArgumentError, ShapeError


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
    if randomness not in RANDOMNESS:
        raise ArgumentError(f"vmap: randomness cannot be {randomness!r}. {choices(randomness, RANDOMNESS)}")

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
        places = zip(
            _axis_of_each_leaf("out_axes", out_axes, structure), tree.leaf_paths(structure, "result"), strict=True
        )
        return tree.unflatten(
            structure, [_gathered(inside, x, *place) for x, place in zip(results, places, strict=True)]
        )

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
