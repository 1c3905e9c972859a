"""The pseudo-inverse, whose rules need no singular value to differ from another unless one is kept and one dropped.

The primitive gives X, the pseudo-inverse, and R, the part of A whose singular values are dropped. With R = 0 its
rules are Golub and Pereyra's for constant rank. Otherwise R takes part in turning the kept singular spaces.
"""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, check_broadcasts_to
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import example
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import real
from tensorrt_lite._ops.elementwise.logic import keep_where
from tensorrt_lite._ops.gradient_control import STAND_IN, constant, may_be_differentiated
from tensorrt_lite._ops.linalg import lapack
from tensorrt_lite._ops.linalg.helpers import diagonal_of, hermitian_part, identity, pack, reshaped, transposed, unpack
from tensorrt_lite._ops.linalg.lapack import LapackOp, PackedOp, adjoint_array, are_finite, well_separated
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.linalg.spectral import SVD, values_of
from tensorrt_lite._ops.shape.shaping import spread_all, with_rank
from tensorrt_lite._ops.statistics.reductions import sum
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError


def _infer_stein(c: Shaped, left: Shaped, right: Shaped) -> Spec:
    require_alike("factors", [left, right], [Spec((*c.shape[:-2], size, size), c.dtype) for size in c.shape[-2:]])
    return Spec(c.shape, c.dtype)


def _stein(xp: ModuleType, c: Array, left: Array, right: Array) -> Array:
    if not c.size or (xp is np and (abs(left).max() * abs(right).max() * c.shape[-1] ** 2 < np.finfo(c.dtype).eps)):
        return c.copy()
    is_finite = are_finite(xp, left) & are_finite(xp, right)
    with lapack.unchecked(xp):
        (a, p), (b, q) = [xp.linalg.eigh(xp.where(is_finite, (x + adjoint_array(x)) / 2, False)) for x in (left, right)]
    turned = adjoint_array(p) @ c @ q / (1 - a[..., None] * b[..., None, :])
    return xp.where(is_finite, p @ turned @ adjoint_array(q), math.nan)


# The y for which y - left y right = c. Only the Hermitian parts of the two count, and all have one shape.
_STEIN: LapackOp = LapackOp(
    "solve_stein",
    inputs="c left right",
    infer=_infer_stein,
    kernel=_stein,
    vjp=[
        lambda g, left, right: _STEIN(g, left, right),
        lambda g, left, right, out: hermitian_part(_STEIN(g, left, right) @ hermitian_part(right) @ adjoint(out)),
        lambda g, left, right, out: hermitian_part(adjoint(out) @ hermitian_part(left) @ _STEIN(g, left, right)),
    ],
    jvp=[
        lambda t, left, right: _STEIN(t, left, right),
        lambda t, left, right, out: _STEIN(hermitian_part(t) @ out @ hermitian_part(right), left, right),
        lambda t, left, right, out: _STEIN(hermitian_part(left) @ out @ hermitian_part(t), left, right),
    ],
    batch=lambda *inputs: _STEIN(*spread_all(*inputs)),
    examples=[example((2, 2), *[lambda draw: draw((2, 2)) / 8] * 2)],
)


def _shapes(a: Shaped) -> Sequence[Shape]:
    return a.shape[:-3:-1], a.shape[-2:]


def _infer_pinv(a: Shaped, rtol: Shaped, *known: Shaped) -> Spec:
    (*batch, rows, columns), size = a.shape, min(a.shape[-2:])
    if rtol.dtype.kind == "c":
        raise DTypeError(f"pinv: a tolerance is real, got {rtol.dtype}.")
    check_broadcasts_to("pinv", rtol.shape, (*batch, 1, 1))
    u, vh = Spec((*batch, rows, size), a.dtype), Spec((*batch, size, columns), a.dtype)
    require_alike("factors", known, [u, Spec((*batch, size), dtypes.real_part(a.dtype)), vh] if known else ())
    return Spec(a.shape, a.dtype)


def _pinv(xp: ModuleType, a: Array, rtol: Array, *known: Array) -> Sequence[Array]:
    u, s, vh = known or lapack.singular_values(xp, a, full_matrices=False)
    s = s[..., None, :]
    is_kept = s > rtol * s[..., :1]
    inverse = adjoint_array(u * xp.where(is_kept, 1 / s, False) @ vh)
    dropped = xp.zeros(a.shape, a.dtype) if xp is np and is_kept.all() else u * xp.where(is_kept, False, s) @ vh
    return inverse, dropped


def _pinv_tangent(t: Tensor, a: Tensor, out: Tensor) -> Tensor:
    x, r = unpack(out, _shapes(a))
    inner, gram, null = x @ t, x @ adjoint(x), identity(a) - x @ a
    outward = t - a @ inner
    # The projector x a moves by right + right^H, and a x by left x and its adjoint.
    right = _STEIN(null @ adjoint(inner) + adjoint(r) @ t @ gram, adjoint(r) @ r, gram)
    left = outward + (carried := r @ right)
    return pack((right - inner) @ x + gram @ adjoint(left), outward @ null - adjoint(x) @ (adjoint(left) @ r) - carried)


def _pinv_gradient(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    (x, r), (by_x, by_r) = unpack(out, _shapes(a)), unpack(g, _shapes(a))
    inner, gram, null = by_x @ adjoint(x), x @ adjoint(x), identity(a) - x @ a
    by_left = adjoint(by_x) @ gram - r @ adjoint(x @ by_r)
    by_right = _STEIN(inner + adjoint(r) @ (by_left - by_r), adjoint(r) @ r, gram)
    by_outward = by_left + by_r @ null
    return (
        by_outward + adjoint(x) @ (adjoint(by_right) @ null - inner - adjoint(a) @ by_outward) + r @ (by_right @ gram)
    )


# `rtol` has two axes of length 1 for each matrix. The SVD of `a` may be `known` already. No rule forms a product
# with as many columns as `a` has rows, so `a` should not be wide.
_PINV: PackedOp = PackedOp(
    "pinv",
    inputs="a rtol *known",
    shapes=_shapes,
    infer=_infer_pinv,
    kernel=_pinv,
    vjp=[_pinv_gradient, None, None],
    jvp=[_pinv_tangent, None, None],
    batch=lambda a, rtol, *known: _PINV(*spread_all(a, with_rank(rtol, a.ndim), *known)),
    examples=[
        example(well_separated(3, 2), np.full((1, 1), 0.01)),
        example(lambda draw: well_separated(2, 2, 2)(draw) * np.array([1, 0.2], draw(()).dtype), np.full((1, 1), 0.5)),
        example((2, 0), np.full((1, 1), 0.01)),
    ],
    failure=lapack.NO_CONVERGENCE,
)


def pinv(a: Tensor, rtol: Tensor, *known: Tensor) -> Tensor:
    """`rtol` has a number for each matrix, or fewer that broadcast."""
    if a.shape[-2] < a.shape[-1]:
        flipped = (transposed(known[2]), known[1], transposed(known[0])) if known else ()
        return transposed(pinv(transposed(a), rtol, *flipped))
    return _PINV.results(a, reshaped(rtol, (*rtol.shape, 1, 1)), *known)[0]


def least_squares(a: Tensor, b: Tensor, rtol: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The shortest best solution, the rank and the singular values."""
    u, m, v = SVD.results(a, full=False)
    u, s, v = constant(u), real(diagonal_of(constant(m))), constant(v)
    is_kept = s > rtol * s[..., :1]
    # A product with the pseudo-inverse has the right derivatives, but leaves a residual that grows with cond(a).
    x = v @ keep_where(is_kept[..., None], adjoint(u) @ constant(b) / s[..., None])
    if may_be_differentiated(a, b):
        x = apply(STAND_IN, x, pinv(a, rtol, u, s, adjoint(v)) @ b)
    return x, sum(is_kept, -1), values_of(m, a)
