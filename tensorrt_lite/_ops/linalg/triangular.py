"""The factorisations with a triangular factor: Cholesky's and QR."""

from collections.abc import Sequence
from types import ModuleType

from tensorrt_lite._base.shapes import Shape, Shaped
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Like, example
from tensorrt_lite._core.schema import FLAG
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import eye, home_of, iota, zeros
from tensorrt_lite._ops.elementwise.arithmetic import abs
from tensorrt_lite._ops.elementwise.logic import keep_where, where
from tensorrt_lite._ops.linalg.helpers import (
    MATRIX_AXES,
    adjoint,
    constant,
    epsilon,
    from_lower,
    identity,
    lapack_op,
    on_diagonal,
    onto_lower,
    pack,
    pack_arrays,
    packed_spec,
    unpack,
)
from tensorrt_lite._ops.linalg.lapack import MAY_FAIL, checked, unchecked, well_separated, with_real_diagonal
from tensorrt_lite._ops.linalg.solving import inverse_or_nan, solve_upper
from tensorrt_lite._ops.shape.arranging import tril, triu
from tensorrt_lite._ops.shape.shaping import concat
from tensorrt_lite._ops.statistics.reductions import all
from tensorrt_lite._runtime.backend import Array


def _cholesky(xp: ModuleType, a: Array) -> Array:
    with checked(xp, "cholesky", "Matrix is not positive definite. If it is nearly so, add a little to its diagonal."):
        return xp.linalg.cholesky(with_real_diagonal(xp, a))


def _lower_half(x: Tensor) -> Tensor:
    return where(on_diagonal(x), x * 0.5, tril(x))


def _between_inverses(r: Tensor, x: Tensor, *, of_adjoint: bool) -> Tensor:
    """inv(r) x^H inv(r)^H, or the same for the adjoint of `r`."""
    return solve_upper(r, adjoint(solve_upper(r, x, of_adjoint=of_adjoint)), of_adjoint=of_adjoint)


CHOLESKY = lapack_op(
    "cholesky",
    square=True,
    kernel=_cholesky,
    vjp=[lambda g, out: onto_lower(_between_inverses(r := adjoint(out), _lower_half(r @ tril(g)), of_adjoint=False))],
    jvp=[lambda t, out: out @ _lower_half(_between_inverses(adjoint(out), from_lower(t), of_adjoint=True))],
    examples=[example(well_separated(3, 3)), example(well_separated(2, 2, 2)), example((0, 0))],
    **MAY_FAIL,
)


def _qr_shapes(a: Shaped, complete: bool) -> Sequence[Shape]:
    rows, columns = a.shape[-2:]
    inner = rows if complete else min(rows, columns)
    return (rows, inner), (inner, columns)


def _qr(xp: ModuleType, a: Array, *, complete: bool) -> Array:
    with unchecked(xp):
        return pack_arrays(xp, *xp.linalg.qr(a, "complete" if complete else "reduced"))


def _padded(x: Tensor, axis: int, length: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return concat([x, zeros(tuple(shape), dtype=x.dtype, device=home_of(x))], axis=axis) if shape[axis] else x


def _divisor(r: Tensor, rows: int) -> Tensor:
    """The square part of `r`. The last column of a real, square Q follows from the others, whatever its pivot is."""
    size = r.shape[-2]
    if rows > size or r.dtype.kind == "c":
        return r[..., :size]
    return where(iota((size, size), home_of(r)) == size * size - 1, 1, r[..., :size])


def _reflections(q: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `z` such that the further columns of a complete Q move by dq x - z (dq^H rest + q^H dq x).

    Q is a product of as many reflections as `q` has columns, so Q - I has that rank, which settles `rest`. Where
    LAPACK skips a reflection its choice jumps, and `rest` is moved no more than its span requires.
    """
    rows, size = q.shape[-2:]
    gap = identity(q) - adjoint(q[..., :size, :])
    is_smooth = all(abs(inverse_or_nan(constant(gap))) < epsilon(q) ** -0.5, MATRIX_AXES, keepdims=True)
    inverse = inverse_or_nan(where(is_smooth, gap, identity(q)))
    z = (q - eye(rows, size, dtype=q.dtype, device=home_of(q))) @ inverse
    return keep_where(is_smooth, -inverse @ adjoint(q[..., size:, :])), where(is_smooth, z, q)


def _qr_parts(packed: Tensor, like: Shaped, complete: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The reduced factors, and the further columns of Q."""
    q, r = unpack(packed, _qr_shapes(like, complete))
    size = min(like.shape[-2:])
    return q[..., :size], r[..., :size, :], q[..., size:]


def _qr_tangent(t: Tensor, out: Tensor, complete: bool) -> Tensor:
    q, r, rest = _qr_parts(out, t, complete)
    rows, size = q.shape[-2:]
    quotient = adjoint(solve_upper(_divisor(r, rows), adjoint(t[..., :size]), of_adjoint=True))
    inner = adjoint(q) @ quotient
    # Q stays unitary, and the diagonal of R real.
    turn = (lower := _lower_half(inner)) - adjoint(lower)
    dq = q @ turn if rows == size else q @ (turn - inner) + quotient
    dr = triu(adjoint(q) @ t - turn @ r)
    if rest.shape[-1]:
        x, z = _reflections(q, rest)
        dq = concat([dq, dq @ x - z @ (adjoint(dq) @ rest + adjoint(q) @ dq @ x)], axis=-1)
    return pack(dq, _padded(dr, -2, dq.shape[-1]))


def _qr_gradient(g: Tensor, like: Like, out: Tensor, complete: bool) -> Tensor:
    (q, r, rest), (gq, gr, by_rest) = _qr_parts(out, like, complete), _qr_parts(g, like, complete)
    rows, size = q.shape[-2:]
    if rest.shape[-1]:
        x, z = _reflections(q, rest)
        along = adjoint(z) @ by_rest
        gq = gq + by_rest @ adjoint(x) - rest @ adjoint(along) - q @ (along @ adjoint(x))
    gr, inner = triu(gr), adjoint(q) @ gq
    by_turn = inner - gr @ adjoint(r)
    by_inner = _lower_half(by_turn - adjoint(by_turn))
    by_quotient = q @ by_inner if rows == size else q @ (by_inner - inner) + gq
    by_square = adjoint(solve_upper(_divisor(r, rows), adjoint(by_quotient)))
    return q @ gr + _padded(by_square, -1, r.shape[-1])


_QR = lapack_op(
    "qr",
    params={"complete": FLAG},
    infer=lambda a, complete: packed_spec(a.shape[:-2], _qr_shapes(a, complete), a.dtype),
    kernel=_qr,
    vjp=[_qr_gradient],
    jvp=[_qr_tangent],
    examples=[
        example(well_separated(*shape), complete=complete)
        for shape, complete in [((1, 2, 3), False), ((3, 1), True), ((2, 0), True)]
    ],
)


def qr(a: Tensor, complete: bool) -> list[Tensor]:
    return unpack(apply(_QR, a, complete=complete), _qr_shapes(a, complete))
