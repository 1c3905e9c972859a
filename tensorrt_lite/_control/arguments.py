"""Checking predicates, states and results, in the same way eager and traced."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorrt_lite._autodiff.arguments import as_argument
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Abstract, WeakFloat
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.shape.shaping import RESHAPE
from tensorrt_lite.errors import DTypeError, ShapeError


def as_predicate(name: str, answer: Any) -> Tensor:
    predicate = asarray(answer)
    if predicate.size != 1:
        raise ShapeError(f"{name}: expected one truth value, got {describe(predicate)}. Use any, all or where.")
    return cast(apply(RESHAPE, predicate, shape=()) if predicate.shape else predicate, dtypes.bool_)


def is_known(predicate: Tensor) -> bool:
    """Whether Python can go by it."""
    value: Any = predicate._value
    if current_scope().interpreter.is_tracing or isinstance(value.data, Abstract):
        return False
    return value.device._width == 1 or len(set(map(bool, value.device._backend.copies(value.result()).values()))) == 1


def as_own(leaf: Any) -> Tensor:
    """A tensor that nobody else holds. With no axes it acts as a scalar, whatever it was made from."""
    own = as_argument(leaf if is_tensor(leaf) else asarray(leaf))
    return order.like(wrap(own._value), own)


def in_order_of(leaves: Iterable[Tensor], orders: Sequence[Strides]) -> list[Tensor]:
    """Give private tensors these memory orders. A loop's step is traced once, so its state keeps the first one's."""
    leaves = list(leaves)
    for leaf, strides in zip(leaves, orders, strict=True):
        leaf._strides = strides
    return leaves


def own_leaves(pytree: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(pytree)
    return list(map(as_own, leaves)), structure


def matched(
    name: str, what: str, pytree: Any, structure: tree.Structure, likes: Sequence[Shaped], model: str
) -> list[Tensor]:
    """The leaves of `pytree`, which must be nested, shaped and typed as the `model` is. A number takes its dtype."""
    leaves = []
    for position, (leaf, like) in enumerate(
        zip(tree.flatten_like(structure, pytree, f"{name}: {what}"), likes, strict=True)
    ):
        kind = float if isinstance(leaf, WeakFloat) else type(leaf)
        if kind in (int, float, complex) and promote(like.dtype, kind) == like.dtype:
            leaf = asarray(leaf, dtype=like.dtype)
        leaves.append(x := as_own(leaf))
        if (x.shape, x.dtype) != (like.shape, like.dtype):
            error, cure = (ShapeError, "shape") if x.shape != like.shape else (DTypeError, "dtype")
            path = tree.leaf_paths(structure, what)[position]
            raise error(f"{name}: {path} is {describe(x)}, but {model} has {describe(like)}. Give both one {cure}.")
    return leaves
