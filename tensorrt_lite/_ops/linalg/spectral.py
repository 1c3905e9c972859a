"""Eigenvalues as A V = V M, and singular values as A = U M V^H. `ties.py` explains the matrix M."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Like, Rule, example
from tensorrt_lite._core.schema import FLAG
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.elementwise.arithmetic import abs, conj, conjugated, imag, real, sign
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.gradient_control import STAND_IN, constant
from tensorrt_lite._ops.indexing.subscripts import take_along_axis
from tensorrt_lite._ops.linalg import lapack
from tensorrt_lite._ops.linalg.helpers import (
    MATRIX_AXES,
    epsilon,
    from_lower,
    hermitian_part,
    identity,
    nan_where,
    on_diagonal,
    onto_lower,
    pack,
    skew_part,
    transposed,
    unpack,
)
from tensorrt_lite._ops.linalg.lapack import LapackOp, PackedOp, adjoint_array, well_separated
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.linalg.solving import inverse_or_nan
from tensorrt_lite._ops.linalg.ties import (
    arbitrary_changes,
    equal_values,
    handed_out,
    largest,
    nan_if_basis_matters,
    over_gaps,
    scattered,
    spectrum,
    spectrum_gradient,
    spectrum_tangent,
    unknown_slope,
    zero_values,
)
from tensorrt_lite._ops.shape.shaping import concat
from tensorrt_lite._ops.statistics.reductions import any, argmax, sum
from tensorrt_lite._runtime.backend import Array


def _eigen_parts(packed: Tensor) -> list[Tensor]:
    size = math.isqrt(packed.shape[-1] // 2)
    return unpack(packed, [(size, size)] * 2)


def _free_of_scale(packed: Tensor) -> list[Tensor]:
    m, v = _eigen_parts(packed)
    return [m, v * transposed(inverse_or_nan(v))]


def _eigen_tangent(turned: Tensor, m: Tensor, v: Tensor) -> Tensor:
    """`turned` is the matrix's tangent in the basis `v`."""
    equal = equal_values(m)
    return pack(keep_where(equal, turned), v @ over_gaps(turned, m, ~equal))


def _eigen_op(name: str, kernel: Rule, gradient: Rule, tangent: Rule, *, is_hermitian: bool) -> PackedOp:
    def leeway(out: Tensor, a: Tensor) -> Tensor:
        m, v = _eigen_parts(out)
        return pack(zeros_like(m), *arbitrary_changes(m, v, is_anchored=is_hermitian))

    narrowest = dtypes.float32 if is_hermitian else dtypes.complex64
    return PackedOp(
        name,
        square=True,
        shapes=lambda a: [a.shape[-2:]] * 2,
        infer=lambda a: Spec(a.shape, np.promote_types(a.dtype, narrowest)),
        kernel=kernel,
        vjp=[gradient],
        jvp=[tangent],
        leeway=leeway,
        examples=[example(a, observe=_free_of_scale) for a in (well_separated(1, 2, 2), (0, 0))],
        failure=lapack.NO_CONVERGENCE,
    )


def _eigh(xp: ModuleType, a: Array) -> Sequence[Array]:
    values, vectors = xp.linalg.eigh(lapack.with_real_diagonal(xp, a))
    return lapack.as_diagonal(xp, values).astype(a.dtype, copy=False), vectors


def _eigh_tangent(t: Tensor, out: Tensor) -> Tensor:
    m, v = _eigen_parts(out)
    return _eigen_tangent(adjoint(v) @ from_lower(t) @ v, m, v)


def _eigh_gradient(g: Tensor, out: Tensor) -> Tensor:
    (m, v), (by_m, by_v) = _eigen_parts(out), _eigen_parts(g)
    equal, turning = equal_values(m), skew_part(adjoint(v) @ by_v)
    inner = keep_where(equal, by_m) + over_gaps(turning, m, ~equal)
    return onto_lower(v @ nan_if_basis_matters(inner, [keep_where(equal, turning)], [by_v]) @ adjoint(v))


_EIGH = _eigen_op("eigh", _eigh, _eigh_gradient, _eigh_tangent, is_hermitian=True)


def _eigvalsh_tangent(t: Tensor, x: Tensor) -> Tensor:
    m, v = _EIGH.results(x)
    return spectrum_tangent(keep_where(equal_values(m), adjoint(v) @ from_lower(t) @ v), m)


def _eigvalsh_gradient(g: Tensor, x: Tensor) -> Tensor:
    m, v = _EIGH.results(x)
    return onto_lower(v @ spectrum_gradient(g, m) @ adjoint(v))


_EIGVALSH = LapackOp(
    "eigvalsh",
    square=True,
    infer=lambda x: Spec(x.shape[:-1], dtypes.real_part(x.dtype)),
    kernel=lambda xp, x: xp.linalg.eigvalsh(lapack.with_real_diagonal(xp, x)),
    vjp=[_eigvalsh_gradient],
    jvp=[_eigvalsh_tangent],
    examples=[example(well_separated(1, 2, 2)), example((0, 0))],
    failure=lapack.NO_CONVERGENCE,
)


def _will_need_vectors(a: Tensor) -> bool:
    """Whether values are better had with their vectors now, than alone now and with them in a rule."""
    return current_scope().interpreter.is_differentiating(a._value)


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = handed_out(*_EIGH.results(a))
    return real(values), vectors


def eigvalsh(a: Tensor) -> Tensor:
    return real(spectrum(_EIGH.results(a)[0])[0]) if _will_need_vectors(a) else _EIGVALSH(a)


def _eig(xp: ModuleType, a: Array) -> Sequence[Array]:
    # CuPy's needs a recent cuSOLVER, reports a failure for the last matrix of a stack only, and promises no phase.
    values, vectors = np.linalg.eig(a if xp is np else a.get())
    dtype = np.promote_types(a.dtype, dtypes.complex64)
    return [xp.asarray(x.astype(dtype, copy=False)) for x in (lapack.as_diagonal(np, values), vectors)]


def _left_vectors(m: Tensor, v: Tensor) -> Tensor:
    """The inverse of `v`, or NaN if a repeated value has too few eigenvectors."""
    inverse = inverse_or_nan(v)
    is_defective = equal_values(m) & ~on_diagonal(m) & (largest(inverse, (-1,)) > epsilon(m) ** -0.5)
    return nan_where(any(is_defective, MATRIX_AXES, keepdims=True), inverse)


def _eig_tangent(t: Tensor, out: Tensor) -> Tensor:
    m, v = _eigen_parts(out)
    return _eigen_tangent(_left_vectors(m, v) @ cast(t, v.dtype) @ v, m, v)


def _eig_gradient(g: Tensor, out: Tensor) -> Tensor:
    (m, v), (by_m, by_v) = _eigen_parts(out), _eigen_parts(g)
    equal, turning = equal_values(m), adjoint(v) @ by_v
    inner = keep_where(equal, by_m) + over_gaps(turning, adjoint(m), ~equal)
    inner = nan_if_basis_matters(inner, [keep_where(equal & ~on_diagonal(m), turning)], [by_v])
    return adjoint(_left_vectors(m, v)) @ inner @ adjoint(v)


# The derivatives let the length and the phase of each vector drift.
_EIG = _eigen_op("eig", _eig, _eig_gradient, _eig_tangent, is_hermitian=False)


def _normalised(v: Tensor) -> Tensor:
    """`v`, with the derivatives of columns that stay as LAPACK leaves them: of length 1, with a largest part real."""
    if not v.size:
        return v
    fixed = constant(v)
    anchors = take_along_axis(v, argmax(keep_where(imag(fixed) == 0, abs(fixed)), -2, keepdims=True), axis=-2)
    scale = sqrt(sum(real(v * conj(v)), -2, keepdims=True)) * sign(anchors * conj(constant(anchors)))
    return apply(STAND_IN, fixed, v / scale)


def eig(a: Tensor) -> list[Tensor]:
    m, v = _EIG.results(a)
    return handed_out(m, _normalised(v), is_anchored=False)


def eigvals(a: Tensor) -> Tensor:
    # Values that were computed without their vectors might come in another order.
    return spectrum(_EIG.results(a)[0])[0]


def _svd_shapes(a: Shaped, full: bool) -> Sequence[Shape]:
    rows, columns = a.shape[-2:]
    size = min(rows, columns)
    return (rows, rows if full else size), (size, size), (columns, columns if full else size)


def _svd(xp: ModuleType, a: Array, *, full: bool) -> Sequence[Array]:
    u, s, vh = lapack.singular_values(xp, a, full_matrices=full)
    return u, lapack.as_diagonal(xp, s).astype(a.dtype, copy=False), adjoint_array(vh)


def _is_wide(a: Shaped) -> bool:
    return a.shape[-2] < a.shape[-1]


def _zero_repeats(a: Shaped) -> bool:
    """Whether even one zero singular value leaves its vectors unsettled by more than a sign."""
    return a.shape[-2] != a.shape[-1] or a.dtype.kind == "c"


def _both_zero(m: Tensor) -> Tensor:
    return (zero := zero_values(m)) & transposed(zero)


def _blocks(turned: Tensor, m: Tensor) -> Tensor:
    """The part of a change, in the basis of the singular vectors, that goes to M."""
    return where(_both_zero(m), turned, keep_where(equal_values(m), hermitian_part(turned)))


def _as_tall(packed: Tensor, a: Shaped, full: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The long vectors that have a value, the further long ones, M and the short ones."""
    u, m, v = unpack(packed, _svd_shapes(a, full))
    long, short = (v, u) if _is_wide(a) else (u, v)
    return long[..., : m.shape[-1]], long[..., m.shape[-1] :], m, short


def _for_rules(out: Tensor, a: Shaped, full: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rules hold to first order only where the null spaces on the two sides can turn apart."""
    m = unpack(out, _svd_shapes(a, full))[1]
    loose = _both_zero(m) if _zero_repeats(a) else _both_zero(m) & ~on_diagonal(m)
    return _as_tall(out + unknown_slope(any(loose, MATRIX_AXES)[..., None], out), a, full)


def _reciprocal(m: Tensor) -> Tensor:
    return over_gaps(2 * identity(m), m, ~_both_zero(m), +1)


def _svd_tangent(t: Tensor, out: Tensor, full: bool) -> Tensor:
    long, rest, m, short = _for_rules(out, t, full)
    moved = (adjoint(t) if _is_wide(t) else t) @ short
    turned = adjoint(long) @ moved
    together = over_gaps(hermitian_part(turned), m, ~equal_values(m))
    against = over_gaps(skew_part(turned), m, ~_both_zero(m), +1)
    d_long, d_short = long @ (together + against), short @ (together - against)
    if t.shape[-2] != t.shape[-1]:
        d_long = d_long + (moved - long @ turned) @ _reciprocal(m)
        if full:
            d_long = concat([d_long, -long @ (adjoint(d_long) @ rest)], axis=-1)
        else:
            d_long = nan_where(zero_values(m), d_long)
    du, dv = (d_short, d_long) if _is_wide(t) else (d_long, d_short)
    return pack(du, _blocks(turned, m), dv)


def _turning_of_rest(rest: Tensor, by_rest: Tensor) -> Tensor:
    """How the loss changes as the further vectors turn among themselves. One probe keeps this from being cubic."""
    probe = scattered((rest.shape[-1], 1), rest)
    return adjoint(rest) @ (by_rest @ probe) - adjoint(by_rest) @ (rest @ probe)


def _svd_gradient(g: Tensor, like: Like, out: Tensor, full: bool) -> Tensor:
    (long, rest, m, short), (by_long, by_rest, by_m, by_short) = _for_rules(out, like, full), _as_tall(g, like, full)
    equal, zero, upstream = equal_values(m), _both_zero(m), (by_long, by_rest, by_short)
    of_long, of_short = adjoint(long) @ by_long, adjoint(short) @ by_short
    together, against = skew_part(of_long + of_short), skew_part(of_long - of_short)
    inner = _blocks(by_m, m) + over_gaps(together, m, ~equal) + over_gaps(against, m, ~zero, +1)
    gradient, turnings = long @ inner, [keep_where(equal, together), keep_where(zero, against)]
    if like.shape[-2] != like.shape[-1]:
        outward = by_long - long @ of_long
        if full:
            outward = outward - rest @ (adjoint(by_rest) @ long)
            turnings.append(_turning_of_rest(constant(rest), constant(by_rest)))
        else:
            # This tells a forward mode that is derived from this rule what `_svd_tangent` knows.
            gradient = gradient + unknown_slope(zero_values(m), by_long)
        gradient = gradient + outward @ _reciprocal(m)
        turnings.append(keep_where(zero_values(m), outward))
    gradient = nan_if_basis_matters(gradient, turnings, upstream) @ adjoint(short)
    return adjoint(gradient) if _is_wide(like) else gradient


def _long_first(a: Shaped, pair: Sequence[Tensor]) -> Sequence[Tensor]:
    """From U and V, or back to them."""
    return pair[::-1] if _is_wide(a) else pair


def _svd_leeway(out: Tensor, a: Tensor, *, full: bool) -> Tensor:
    u, m, v = unpack(out, _svd_shapes(a, full))
    du, dv = _long_first(a, arbitrary_changes(m, *_long_first(a, [u, v])))
    return pack(du, zeros_like(m), dv)


def _free_of_phase(packed: Tensor, *, shape: Shape, full: bool) -> list[Tensor]:
    long, rest, m, short = _as_tall(packed, Spec(shape, packed.dtype), full)
    return [m, long[..., None, :] * conjugated(short[..., None, :, :]), rest @ adjoint(rest)]


SVD = PackedOp(
    "svd",
    params={"full": FLAG},
    shapes=_svd_shapes,
    kernel=_svd,
    vjp=[_svd_gradient],
    jvp=[_svd_tangent],
    leeway=_svd_leeway,
    examples=[
        example(well_separated(*shape), full=full, observe=functools.partial(_free_of_phase, shape=shape, full=full))
        for shape, full in [((2, 2), False), ((1, 3), True), ((2, 0), True)]
    ],
    failure=lapack.NO_CONVERGENCE,
)


def _svdvals_tangent(t: Tensor, x: Tensor) -> Tensor:
    u, m, v = SVD.results(x, full=False)
    return spectrum_tangent(_blocks(adjoint(u) @ t @ v, m), m, _zero_repeats(x))


def _svdvals_gradient(g: Tensor, x: Tensor) -> Tensor:
    u, m, v = SVD.results(x, full=False)
    return u @ spectrum_gradient(g, m, _zero_repeats(x)) @ adjoint(v)


_SVDVALS = LapackOp(
    "svdvals",
    infer=lambda x: Spec((*x.shape[:-2], min(x.shape[-2:])), dtypes.real_part(x.dtype)),
    kernel=lambda xp, x: lapack.singular_values(xp, x, compute_uv=False),
    vjp=[_svdvals_gradient],
    jvp=[_svdvals_tangent],
    examples=[example(well_separated(3, 2)), example(well_separated(2, 2, 3)), example((2, 0))],
    failure=lapack.NO_CONVERGENCE,
)


def values_of(m: Tensor, a: Shaped) -> Tensor:
    return real(spectrum(m, zero_repeats=_zero_repeats(a))[0])


def svd(a: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    u, m, v = SVD.results(a, full=full)
    values, *vectors = handed_out(m, *_long_first(a, [u, v]), zero_repeats=_zero_repeats(a))
    u, v = _long_first(a, vectors)
    return u, real(values), adjoint(v)


def svdvals(a: Tensor) -> Tensor:
    return values_of(SVD.results(a, full=False)[1], a) if _will_need_vectors(a) else _SVDVALS(a)
