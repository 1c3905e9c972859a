"""Eigenvalues and eigenvectors. `ties.py` explains the matrix M that the primitives give for the values."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import example
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.elementwise.arithmetic import abs, conj, imag, real, sign
from tensorrt_lite._ops.elementwise.logic import cast, keep_where
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.gradient_control import STAND_IN
from tensorrt_lite._ops.indexing.subscripts import take_along_axis
from tensorrt_lite._ops.linalg.bases import arbitrary_changes, handed_out
from tensorrt_lite._ops.linalg.helpers import (
    MATRIX_AXES,
    adjoint,
    constant,
    epsilon,
    from_lower,
    lapack_op,
    nan_where,
    on_diagonal,
    onto_lower,
    pack,
    pack_arrays,
    packed_spec,
    skew_part,
    transposed,
    unpack,
)
from tensorrt_lite._ops.linalg.lapack import (
    MAY_FAIL,
    NO_CONVERGENCE,
    as_diagonal,
    checked,
    well_separated,
    with_real_diagonal,
)
from tensorrt_lite._ops.linalg.solving import inverse_or_nan
from tensorrt_lite._ops.linalg.ties import (
    equal_values,
    largest,
    nan_if_basis_matters,
    over_gaps,
    spectrum,
    spectrum_gradient,
    spectrum_tangent,
)
from tensorrt_lite._ops.statistics.reductions import any, argmax, sum
from tensorrt_lite._runtime.backend import Array


def _parts(packed: Tensor) -> list[Tensor]:
    size = math.isqrt(packed.shape[-1] // 2)
    return unpack(packed, [(size, size)] * 2)


def _free_of_scale(packed: Tensor) -> list[Tensor]:
    m, v = _parts(packed)
    return [m, v * transposed(inverse_or_nan(v))]


def _tangent(turned: Tensor, m: Tensor, v: Tensor) -> Tensor:
    """`turned` is the matrix's tangent in the basis `v`."""
    equal = equal_values(m)
    return pack(keep_where(equal, turned), v @ over_gaps(turned, m, ~equal))


def _leeway(out: Tensor, *, is_anchored: bool) -> Tensor:
    m, v = _parts(out)
    return pack(zeros_like(m), *arbitrary_changes(m, v, is_anchored=is_anchored))


def _eigh(xp: ModuleType, a: Array) -> Array:
    with checked(xp, "eigh", NO_CONVERGENCE):
        values, vectors = xp.linalg.eigh(with_real_diagonal(xp, a))
    return pack_arrays(xp, as_diagonal(xp, values).astype(a.dtype, copy=False), vectors)


def _eigh_tangent(t: Tensor, out: Tensor) -> Tensor:
    m, v = _parts(out)
    return _tangent(adjoint(v) @ from_lower(t) @ v, m, v)


def _eigh_gradient(g: Tensor, out: Tensor) -> Tensor:
    (m, v), (by_m, by_v) = _parts(out), _parts(g)
    equal, turning = equal_values(m), skew_part(adjoint(v) @ by_v)
    inner = keep_where(equal, by_m) + over_gaps(turning, m, ~equal)
    return onto_lower(v @ nan_if_basis_matters(inner, [keep_where(equal, turning)], [by_v]) @ adjoint(v))


_SQUARES = [well_separated(1, 2, 2), (0, 0)]
_EIGH = lapack_op(
    "eigh",
    square=True,
    infer=lambda a: packed_spec(a.shape[:-2], [a.shape[-2:]] * 2, a.dtype),
    kernel=_eigh,
    vjp=[_eigh_gradient],
    jvp=[_eigh_tangent],
    leeway=lambda out, a: _leeway(out, is_anchored=True),
    examples=[example(a, observe=_free_of_scale) for a in _SQUARES],
    **MAY_FAIL,
)


def _eigvalsh(xp: ModuleType, a: Array) -> Array:
    with checked(xp, "eigvalsh", NO_CONVERGENCE):
        return xp.linalg.eigvalsh(with_real_diagonal(xp, a))


def _eigvalsh_tangent(t: Tensor, x: Tensor) -> Tensor:
    m, v = _parts(apply(_EIGH, x))
    return spectrum_tangent(keep_where(equal_values(m), adjoint(v) @ from_lower(t) @ v), m)


def _eigvalsh_gradient(g: Tensor, x: Tensor) -> Tensor:
    m, v = _parts(apply(_EIGH, x))
    return onto_lower(v @ spectrum_gradient(g, m) @ adjoint(v))


_EIGVALSH = lapack_op(
    "eigvalsh",
    square=True,
    infer=lambda x: Spec(x.shape[:-1], dtypes.real_part(x.dtype)),
    kernel=_eigvalsh,
    vjp=[_eigvalsh_gradient],
    jvp=[_eigvalsh_tangent],
    examples=list(map(example, _SQUARES)),
    **MAY_FAIL,
)


def will_need_vectors(a: Tensor) -> bool:
    """Whether values are better had with their vectors now, than alone now and with them in a rule."""
    return current_scope().interpreter.is_differentiating(a._value)


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = handed_out(*_parts(apply(_EIGH, a)))
    return real(values), vectors


def eigvalsh(a: Tensor) -> Tensor:
    return real(spectrum(_parts(apply(_EIGH, a))[0])[0]) if will_need_vectors(a) else apply(_EIGVALSH, a)


def _infer_eig(a: Shaped) -> Spec:
    return packed_spec(a.shape[:-2], [a.shape[-2:]] * 2, np.promote_types(a.dtype, dtypes.complex64))


def _eig(xp: ModuleType, a: Array) -> Array:
    # CuPy's needs a recent cuSOLVER, reports a failure for the last matrix of a stack only, and promises no phase.
    with checked(np, "eig", NO_CONVERGENCE):
        values, vectors = np.linalg.eig(a if xp is np else a.get())
    return xp.asarray(pack_arrays(np, as_diagonal(np, values), vectors).astype(_infer_eig(a).dtype, copy=False))


def _left_vectors(m: Tensor, v: Tensor) -> Tensor:
    """The inverse of `v`, or NaN if a repeated value has too few eigenvectors."""
    inverse = inverse_or_nan(v)
    is_defective = equal_values(m) & ~on_diagonal(m) & (largest(inverse, (-1,)) > epsilon(m) ** -0.5)
    return nan_where(any(is_defective, MATRIX_AXES, keepdims=True), inverse)


def _eig_tangent(t: Tensor, out: Tensor) -> Tensor:
    m, v = _parts(out)
    return _tangent(_left_vectors(m, v) @ cast(t, v.dtype) @ v, m, v)


def _eig_gradient(g: Tensor, out: Tensor) -> Tensor:
    (m, v), (by_m, by_v) = _parts(out), _parts(g)
    equal, turning = equal_values(m), adjoint(v) @ by_v
    inner = keep_where(equal, by_m) + over_gaps(turning, adjoint(m), ~equal)
    inner = nan_if_basis_matters(inner, [keep_where(equal & ~on_diagonal(m), turning)], [by_v])
    return adjoint(_left_vectors(m, v)) @ inner @ adjoint(v)


# The derivatives let the length and the phase of each vector drift.
_EIG = lapack_op(
    "eig",
    square=True,
    infer=_infer_eig,
    kernel=_eig,
    vjp=[_eig_gradient],
    jvp=[_eig_tangent],
    leeway=lambda out, a: _leeway(out, is_anchored=False),
    examples=[example(a, observe=_free_of_scale) for a in _SQUARES],
    **MAY_FAIL,
)


def _normalised(v: Tensor) -> Tensor:
    """`v`, with the derivatives of columns that stay as LAPACK leaves them: of length 1, with a largest part real."""
    if not v.size:
        return v
    fixed = constant(v)
    anchors = take_along_axis(v, argmax(keep_where(imag(fixed) == 0, abs(fixed)), -2, keepdims=True), axis=-2)
    scale = sqrt(sum(real(v * conj(v)), -2, keepdims=True)) * sign(anchors * conj(constant(anchors)))
    return apply(STAND_IN, fixed, v / scale)


def eig(a: Tensor) -> list[Tensor]:
    m, v = _parts(apply(_EIG, a))
    return handed_out(m, _normalised(v), is_anchored=False)


def eigvals(a: Tensor) -> Tensor:
    # Values that were computed without their vectors might come in another order.
    return spectrum(_parts(apply(_EIG, a))[0])[0]
