"""Determinants, and their derivatives of every order at every matrix."""

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.op import example
from tensorrt_lite._core.schema import require, require_alike
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.elementwise.arithmetic import conj, conjugated, imag
from tensorrt_lite._ops.linalg.helpers import MATRIX_AXES, transposed
from tensorrt_lite._ops.linalg.lapack import LapackOp, adjoint_array, are_finite, as_diagonal, unchecked, well_separated
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.linalg.solving import inverse_or_nan, solve_arrays_or_nan
from tensorrt_lite._ops.shape.shaping import spread_all
from tensorrt_lite._ops.statistics.reductions import sum
from tensorrt_lite._runtime.backend import Array

# How many roundings a determinant may be off by, for each element, and still be trusted on a GPU.
_MAX_SENSITIVITY = 100


def _by_inverse(xp: ModuleType, a: Array) -> tuple[Array, Array]:
    """The cofactors as det(a) inv(a).T, and for which matrices that is right."""
    inverse = solve_arrays_or_nan(xp, a, xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape)).swapaxes(-2, -1)
    det = xp.asarray(xp.linalg.det(a))[..., None, None]
    cofactors = det * inverse
    is_right = are_finite(xp, cofactors) & (abs(det) >= np.finfo(a.dtype).tiny)
    if xp is not np:
        # NumPy has both from the same pivots, whose errors cancel. CuPy factorises the transpose for one of them.
        is_right &= abs(a * inverse).sum(axis=(-2, -1), keepdims=True) < _MAX_SENSITIVITY * a.shape[-1] ** 2
    return cofactors, is_right[..., 0, 0]


def _relative_adjugate(xp: ModuleType, inverse: Array, directions: Sequence[Array]) -> Array:
    """The mixed derivative of adj(d) over det(d), for a diagonal d. It follows from d adj(d) = det(d) I."""

    @functools.cache
    def along(chosen: tuple[int, ...]) -> Array:
        if not chosen:
            return as_diagonal(xp, inverse)
        products = [directions[i] @ along(tuple(j for j in chosen if j != i)) for i in chosen]
        trace = xp.diagonal(products[0], 0, -2, -1).sum(axis=-1, keepdims=True)
        return as_diagonal(xp, inverse * trace) - inverse[..., None] * functools.reduce(xp.add, products)

    return along(tuple(range(len(directions))))


def _by_singular_values(xp: ModuleType, a: Array, directions: Sequence[Array]) -> Array:
    """Each term of the result leaves out one singular value more than there are directions.

    So the smallest that many are the ones that must not be divided by. The largest of them is taken as the unit,
    which cancels. The result is linear in each of the others, so it is the mean over moving each up and down by two
    units, where all are safely far from zero.
    """
    is_finite = are_finite(xp, a)
    u, s, vh = xp.linalg.svd(xp.where(is_finite, a, False), full_matrices=False)
    large = a.shape[-1] - len(directions) - 1
    unit = s[..., large : large + 1]
    small = xp.where(unit == 0, False, s[..., large + 1 :] / unit)
    leading = xp.where(s == 0, True, unit / s)[..., : large + 1]
    turned = [adjoint_array(u) @ direction @ adjoint_array(vh) for direction in directions]
    total = xp.zeros(a.shape, a.dtype)
    for moves in itertools.product((-2, 2), repeat=len(directions)):
        moved = small.copy()
        for place, move in enumerate(moves):
            moved[..., place] += move
        inverse = xp.concatenate([leading, 1 / moved], axis=-1)
        total += moved.prod(axis=-1)[..., None, None] * _relative_adjugate(xp, inverse, turned)
    # Logarithms keep a partial product from overflowing.
    scale = xp.exp(xp.log(s[..., :large]).sum(axis=-1)) * xp.linalg.det(u @ vh) / 2 ** len(directions)
    adjugate = adjoint_array(vh) @ total @ adjoint_array(u) * scale[..., None, None]
    return xp.where(is_finite, adjugate.swapaxes(-2, -1), math.nan)


def _cofactors(xp: ModuleType, a: Array, *directions: Array) -> Array:
    if len(directions) >= a.shape[-1] or not a.size:
        return xp.zeros(a.shape, a.dtype)
    wide = np.promote_types(a.dtype, np.float64)
    stack, *others = [x.astype(wide, copy=False).reshape(-1, *a.shape[-2:]) for x in (a, *directions)]
    with unchecked(xp):
        if others:
            result = _by_singular_values(xp, stack, others)
        else:
            result, is_right = _by_inverse(xp, stack)
            if not is_right.all():
                result[~is_right] = _by_singular_values(xp, stack[~is_right], ())
    return result.reshape(a.shape).astype(a.dtype, copy=False)


def _replaced(directions: Sequence[Tensor], position: int, new: Tensor) -> list[Tensor]:
    return [new if place == position - 1 else old for place, old in enumerate(directions)]


def _infer_cofactors(a: Shaped, *directions: Shaped) -> Spec:
    require_alike("directions", directions, [a] * len(directions))
    return Spec(a.shape, a.dtype)


# The gradient of the determinant, differentiated once along each direction. All have one shape. The determinant's
# derivatives are symmetric in their directions, so this op's own are the op again.
_COFACTORS: LapackOp = LapackOp(
    "cofactors",
    square=True,
    inputs="a *directions",
    infer=_infer_cofactors,
    kernel=_cofactors,
    # Each direction multiplies the work.
    admit=lambda a, *directions: require(len(directions) <= 8, "it has more than 8 directions"),
    vjp=[
        lambda g, a, directions: conjugated(_COFACTORS(a, *directions, conjugated(g))),
        lambda g, a, directions, position: conjugated(_COFACTORS(a, *_replaced(directions, position, conjugated(g)))),
    ],
    jvp=[
        lambda t, a, directions: _COFACTORS(a, *directions, t),
        lambda t, a, directions, position: _COFACTORS(a, *_replaced(directions, position, t)),
    ],
    batch=lambda *inputs: _COFACTORS(*spread_all(*inputs)),
    examples=[example((3, 3), (3, 3)), example((2, 2, 2))],
)

DET = LapackOp(
    "det",
    square=True,
    infer=lambda x: Spec(x.shape[:-2], x.dtype),
    kernel=lambda xp, x: xp.linalg.det(x),
    vjp=[lambda g, x: g[..., None, None] * conjugated(_COFACTORS(x))],
    jvp=[lambda t, x: sum(_COFACTORS(x) * t, MATRIX_AXES)],
    examples=[example((3, 3)), example((2, 1, 1)), example((2, 0, 0))],
)


def _slogdet_gradient(g: Sequence[Tensor | None], x: Tensor, out: Sequence[Tensor]) -> Tensor:
    by_sign, weight = g
    if by_sign is not None and x.dtype.kind == "c":
        turn = imag(conj(out[0]) * by_sign) * 1j
        weight = turn if weight is None else weight + turn
    return zeros_like(x) if weight is None else weight[..., None, None] * adjoint(inverse_or_nan(x))


def _slogdet_tangent(t: Tensor, x: Tensor, out: Sequence[Tensor]) -> Any:
    change = sum(transposed(inverse_or_nan(x)) * t, MATRIX_AXES)
    return out[0] * (imag(change) * 1j) if x.dtype.kind == "c" else zeros_like(change), change


SLOGDET = LapackOp(
    "slogdet",
    square=True,
    infer=lambda x: [Spec(x.shape[:-2], x.dtype), Spec(x.shape[:-2], dtypes.real_part(x.dtype))],
    kernel=lambda xp, x: [xp.asarray(part) for part in xp.linalg.slogdet(x)],
    vjp=[_slogdet_gradient],
    jvp=[_slogdet_tangent],
    many_outputs=True,
    examples=[example(well_separated(3, 3)), example(well_separated(2, 2, 2)), example((0, 0))],
)
