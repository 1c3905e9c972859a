"""Limits on gradients. Each function takes any pytree of them, and passes over those that are None."""

import numbers
import sys
from typing import Any

import numpy as np

from tensorrt_lite._autodiff.composites import composite
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._core import notes
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import asarray, zeros
from tensorrt_lite._ops.elementwise.arithmetic import add, clip, maximum, minimum, square
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError
from tensorrt_lite.optim._optimizer import by_parts, combined, moved, widened


def _tensors(name: str, grads: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(grads)
    tensors = [leaf if isinstance(leaf, Tensor) else asarray(leaf) for leaf in leaves]
    for position, g in enumerate(tensors):
        if not dtypes.is_differentiable(g.dtype):
            raise DTypeError(f"{name}: {tree.leaf_paths(structure, 'grads')[position]} is {g.dtype}, not a float.")
    return tensors, structure


def _check_limit(name: str, limit: float) -> None:
    if not isinstance(limit, numbers.Real | Tensor):
        raise ArgumentTypeError(f"{name}: the limit must be a number, got {type(limit).__name__}.")
    if not limit > 0:
        raise ArgumentError(f"{name}: the limit must be above 0, got {limit}.")


def _sizes(g: Tensor) -> Tensor:
    """Real numbers with the squares of `g`, in double precision, where the square of no narrower one overflows."""
    return abs(cast(g, dtypes.complex128)) if g.dtype.kind == "c" else cast(g, dtypes.float64)


@composite
def _sum_of_squares(g: Tensor, unit: Tensor | None) -> Tensor:
    return reductions.sum(square(_sizes(g) if unit is None else _sizes(g) / unit))


@composite
def _root_of_factor(max_norm: float, unit: Tensor | float, length: Tensor) -> Tensor:
    """The factor itself may be too small for a gradient's dtype, so this is applied twice."""
    return minimum(sqrt(max_norm / (length + 1e-6 / unit)) / unit**0.5, 1)


@composite
def _scaled_twice(g: Tensor, root: Tensor) -> Tensor:
    wide = widened(g)
    factor = cast(root, dtypes.real_part(wide.dtype))
    return cast(wide * factor * factor, g.dtype)


def _norm_in_parts(tensors: list[Tensor]) -> tuple[Tensor | float, Tensor]:
    """A unit, and the norm in that unit, in double precision. Their product may overflow."""
    home, filled = tensors[0].device, [g for g in tensors if g.size]
    unit = None
    if any(dtypes.real_part(g.dtype) == dtypes.float64 for g in filled):
        peak = combined(lambda g: reductions.max(abs(_sizes(g))), maximum, filled, home)
        with Override(device=home):
            unit = clip(apply(STOP_GRADIENT, peak), sys.float_info.min, sys.float_info.max)
    total = combined(lambda g: _sum_of_squares(g, None if unit is None else moved(unit, g.device)), add, tensors, home)
    with Override(device=home):
        return 1.0 if unit is None else unit, sqrt(total)


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the numbers in `grads` together, in at least single precision."""
    tensors = _tensors("global_norm", grads)[0]
    if not tensors:
        return zeros((), dtype=dtypes.float32)
    unit, length = _norm_in_parts(tensors)
    with Override(device=length.device):
        return cast(unit * length, dtypes.real_part(np.result_type(*[dtypes.accumulator(g.dtype) for g in tensors])))


def clip_by_global_norm(grads: Any, max_norm: float) -> Any:
    """`grads`, all multiplied by `min(1, max_norm / (global_norm(grads) + 1e-6))`."""
    _check_limit("clip_by_global_norm", max_norm)
    tensors, structure = _tensors("clip_by_global_norm", grads)
    if not tensors:
        return tree.unflatten(structure, [])
    unit, length = _norm_in_parts(tensors)
    with Override(device=length.device):
        root = _root_of_factor(max_norm, unit, length)

    def scaled(g: Tensor) -> Tensor:
        with Override(device=g.device):
            result = _scaled_twice(g, moved(root, g.device))
        notes.carry(notes.SCALED, (g,), result._value)
        return result

    return tree.unflatten(structure, map(scaled, tensors))


def clip_by_value(grads: Any, limit: float) -> Any:
    """`grads`, with each number brought within `limit` of 0. A complex number counts as two."""
    _check_limit("clip_by_value", limit)
    tensors, structure = _tensors("clip_by_value", grads)
    return tree.unflatten(structure, [by_parts(lambda x: cast(clip(x, -limit, limit), x.dtype), g) for g in tensors])
