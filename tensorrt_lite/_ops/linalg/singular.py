"""The singular value decomposition, as A = U M V^H. `ties.py` explains the matrix M."""

import functools
from collections.abc import Sequence
from types import ModuleType

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Like, example
from tensorrt_lite._core.schema import FLAG
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.elementwise.arithmetic import conjugated, real
from tensorrt_lite._ops.elementwise.logic import keep_where, where
from tensorrt_lite._ops.linalg.bases import arbitrary_changes, handed_out, scattered
from tensorrt_lite._ops.linalg.eigen import will_need_vectors
from tensorrt_lite._ops.linalg.helpers import (
    MATRIX_AXES,
    adjoint,
    constant,
    hermitian_part,
    identity,
    lapack_op,
    nan_where,
    on_diagonal,
    pack,
    pack_arrays,
    packed_spec,
    skew_part,
    transposed,
    unpack,
)
from tensorrt_lite._ops.linalg.lapack import MAY_FAIL, adjoint_array, as_diagonal, singular_values, well_separated
from tensorrt_lite._ops.linalg.ties import (
    equal_values,
    nan_if_basis_matters,
    over_gaps,
    spectrum,
    spectrum_gradient,
    spectrum_tangent,
    unknown_slope,
    zero_values,
)
from tensorrt_lite._ops.shape.shaping import concat
from tensorrt_lite._ops.statistics.reductions import any
from tensorrt_lite._runtime.backend import Array


def _shapes(a: Shaped, full: bool) -> Sequence[Shape]:
    rows, columns = a.shape[-2:]
    size = min(rows, columns)
    return (rows, rows if full else size), (size, size), (columns, columns if full else size)


def _svd(xp: ModuleType, a: Array, *, full: bool) -> Array:
    u, s, vh = singular_values(xp, "svd", a, full_matrices=full)
    return pack_arrays(xp, u, as_diagonal(xp, s).astype(a.dtype, copy=False), adjoint_array(vh))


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
    u, m, v = unpack(packed, _shapes(a, full))
    long, short = (v, u) if _is_wide(a) else (u, v)
    return long[..., : m.shape[-1]], long[..., m.shape[-1] :], m, short


def _for_rules(out: Tensor, a: Shaped, full: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rules hold to first order only where the null spaces on the two sides can turn apart."""
    m = unpack(out, _shapes(a, full))[1]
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


def _leeway(out: Tensor, a: Tensor, *, full: bool) -> Tensor:
    u, m, v = unpack(out, _shapes(a, full))
    du, dv = _long_first(a, arbitrary_changes(m, *_long_first(a, [u, v])))
    return pack(du, zeros_like(m), dv)


def _free_of_phase(packed: Tensor, *, shape: Shape, full: bool) -> list[Tensor]:
    long, rest, m, short = _as_tall(packed, Spec(shape, packed.dtype), full)
    return [m, long[..., None, :] * conjugated(short[..., None, :, :]), rest @ adjoint(rest)]


_SVD = lapack_op(
    "svd",
    params={"full": FLAG},
    infer=lambda a, full: packed_spec(a.shape[:-2], _shapes(a, full), a.dtype),
    kernel=_svd,
    vjp=[_svd_gradient],
    jvp=[_svd_tangent],
    leeway=_leeway,
    examples=[
        example(well_separated(*shape), full=full, observe=functools.partial(_free_of_phase, shape=shape, full=full))
        for shape, full in [((2, 2), False), ((1, 3), True), ((2, 0), True)]
    ],
    **MAY_FAIL,
)


def factors(a: Tensor, full: bool = False) -> list[Tensor]:
    """U, M and V."""
    return unpack(apply(_SVD, a, full=full), _shapes(a, full))


def _svdvals_tangent(t: Tensor, x: Tensor) -> Tensor:
    u, m, v = factors(x)
    return spectrum_tangent(_blocks(adjoint(u) @ t @ v, m), m, _zero_repeats(x))


def _svdvals_gradient(g: Tensor, x: Tensor) -> Tensor:
    u, m, v = factors(x)
    return u @ spectrum_gradient(g, m, _zero_repeats(x)) @ adjoint(v)


_SVDVALS = lapack_op(
    "svdvals",
    infer=lambda x: Spec((*x.shape[:-2], min(x.shape[-2:])), dtypes.real_part(x.dtype)),
    kernel=lambda xp, x: singular_values(xp, "svdvals", x, compute_uv=False),
    vjp=[_svdvals_gradient],
    jvp=[_svdvals_tangent],
    examples=[example(well_separated(3, 2)), example(well_separated(2, 2, 3)), example((2, 0))],
    **MAY_FAIL,
)


def values_of(m: Tensor, a: Shaped) -> Tensor:
    return real(spectrum(m, zero_repeats=_zero_repeats(a))[0])


def svd(a: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    u, m, v = factors(a, full)
    values, *vectors = handed_out(m, *_long_first(a, [u, v]), zero_repeats=_zero_repeats(a))
    u, v = _long_first(a, vectors)
    return u, real(values), adjoint(v)


def svdvals(a: Tensor) -> Tensor:
    return values_of(factors(a)[1], a) if will_need_vectors(a) else apply(_SVDVALS, a)
