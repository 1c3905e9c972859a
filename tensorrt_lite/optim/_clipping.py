"""Limits on gradients. Each function takes any nest of them, and passes over those that are None."""

from typing import Any

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops import reductions
from tensorrt_lite._ops.arithmetic import add, clip, minimum
from tensorrt_lite._ops.creation import asarray, zeros
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.transcendental import sqrt
from tensorrt_lite.errors import ArgumentError, DTypeError
from tensorrt_lite.optim._optimizer import by_parts, combined, moved, widened


def _tensors(name: str, grads: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(grads)
    tensors = [leaf if isinstance(leaf, Tensor) else asarray(leaf) for leaf in leaves]
    for position, g in enumerate(tensors):
        if not dtypes.is_differentiable(g.dtype):
            raise DTypeError(f"{name}: {tree.leaf_paths(structure, 'grads')[position]} is {g.dtype}, not a float.")
    return tensors, structure


def _check_limit(name: str, limit: float) -> None:
    if not limit > 0:
        raise ArgumentError(f"{name}: the limit must be above 0, got {limit}.")


def _sum_of_squares(g: Tensor) -> Tensor:
    size = abs(g) if g.dtype.kind == "c" else widened(g)
    return reductions.sum(size * size)


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the numbers in `grads` together, in at least single precision."""
    tensors = _tensors("global_norm", grads)[0]
    if not tensors:
        return zeros((), dtype=dtypes.float32)
    with Override(device=tensors[0].device):
        return sqrt(combined(_sum_of_squares, add, tensors, tensors[0].device))


def clip_by_global_norm(grads: Any, max_norm: float) -> Any:
    """`grads`, all multiplied by `min(1, max_norm / (global_norm(grads) + 1e-6))`."""
    _check_limit("clip_by_global_norm", max_norm)
    tensors, structure = _tensors("clip_by_global_norm", grads)
    norm = global_norm(tensors)
    with Override(device=norm.device):
        factor = minimum(max_norm / (norm + 1e-6), 1)

    def scaled(g: Tensor) -> Tensor:
        with Override(device=g.device):
            wide = widened(g)
            return cast(wide * cast(moved(factor, g.device), dtypes.real_part(wide.dtype)), g.dtype)

    return tree.unflatten(structure, map(scaled, tensors))


def clip_by_value(grads: Any, limit: float) -> Any:
    """`grads`, with each number brought within `limit` of 0. A complex number counts as two."""
    _check_limit("clip_by_value", limit)
    tensors, structure = _tensors("clip_by_value", grads)
    return tree.unflatten(structure, [by_parts(lambda x: cast(clip(x, -limit, limit), x.dtype), g) for g in tensors])
