"""Linear systems and inverses, and the factorisations that solve them: LU, Cholesky's and QR."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, broadcast, pad_left
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Like, Rule, always, example
from tensorrt_lite._core.schema import FLAG, one_dtype, require, require_alike
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import eye, home_of, iota, zeros
from tensorrt_lite._ops.elementwise.arithmetic import abs
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.gradient_control import constant
from tensorrt_lite._ops.inspection import in_dtype
from tensorrt_lite._ops.linalg import lapack
from tensorrt_lite._ops.linalg.helpers import (
    MATRIX_AXES,
    epsilon,
    expanded,
    from_lower,
    identity,
    on_diagonal,
    onto_lower,
    pack,
    unpack,
)
from tensorrt_lite._ops.linalg.lapack import LapackOp, PackedOp, adjoint_array, are_finite, well_separated
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.shape.arranging import tril, triu
from tensorrt_lite._ops.shape.shaping import RESHAPE, concat, moveaxis, spread_all
from tensorrt_lite._ops.statistics.reductions import all
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.gpu import cusolver
from tensorrt_lite.errors import LinAlgError

_SINGULAR = "Singular matrix. For a least-squares answer use pinv or lstsq."
# Above this many rows, a system's factors are kept for its derivatives. Factors are made and used one matrix at a
# time, so for smaller ones the library's routine for a whole stack is faster, even if it runs twice.
_MAX_REFACTORISED = {"cpu": 64, "gpu": 256}


def _factor_on_host(a: Array) -> tuple[Array, Array]:
    import scipy.linalg

    # LAPACK reads columns, and would copy any other layout for each system.
    lu, pivots = np.empty(a.shape, a.dtype).swapaxes(-2, -1), np.empty(a.shape[:-1], np.int32)
    for member in np.ndindex(a.shape[:-2]):
        # SciPy's `lu_factor` would warn of a singular matrix.
        lu[member], pivots[member] = scipy.linalg.get_lapack_funcs("getrf", [a])(a[member])[:2]
    return lu, pivots


def _factor(xp: ModuleType, a: Array) -> tuple[Array, Array]:
    lu, pivots = _factor_on_host(a) if xp is np else cusolver.lu_factor(xp, a)
    if (xp.diagonal(lu, 0, -2, -1) == 0).any():
        raise LinAlgError(f"solve: {_SINGULAR}")
    return lu, pivots


def _infer_factors(a: Shaped) -> list[Spec]:
    require(a.shape[-1], "its matrices are empty")
    return [Spec(a.shape, a.dtype), Spec(a.shape[:-1], dtypes.int32)]


_LU_FACTOR = LapackOp(
    "lu_factor",
    square=True,
    infer=_infer_factors,
    kernel=_factor,
    many_outputs=True,
    examples=[example(well_separated(2, 3, 3))],
    can_fail=always,
    fails_at_call=True,
)


def _solution(xp: ModuleType, a: Array, b: Array, *factors: Array, of_adjoint: bool) -> Array:
    if not b.size:
        return xp.empty(b.shape, b.dtype)
    if factors and xp is not np:
        return cusolver.lu_solve(xp, factors[0], factors[1], b, of_adjoint)
    if factors:
        import scipy.linalg

        x = np.empty(b.shape, b.dtype)
        for member in np.ndindex(b.shape[:-2]):
            own = tuple(factor[member] for factor in factors)
            x[member] = scipy.linalg.lu_solve(own, b[member], trans=2 * of_adjoint, check_finite=False)
        return x
    a = adjoint_array(a) if of_adjoint else a
    if math.prod(a.shape[:-2]) == 1:
        # CuPy's routine for stacks is slow on one matrix.
        return xp.linalg.solve(a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:])).reshape(b.shape)
    return xp.linalg.solve(a, b)


def solve_arrays_or_nan(xp: ModuleType, a: Array, b: Array, *factors: Array, of_adjoint: bool = False) -> Array:
    try:
        with lapack.unchecked(xp):
            # A zero pivot gives infinities and NaNs, except in NumPy's own routine.
            return _solution(xp, a, b, *factors, of_adjoint=of_adjoint)
    except np.linalg.LinAlgError:
        a = adjoint_array(a) if of_adjoint else a
        is_regular = (np.linalg.slogdet(a)[0] != 0)[..., None, None] & are_finite(np, a)
        x = np.linalg.solve(np.where(is_regular, a, np.eye(a.shape[-1], dtype=a.dtype)), b)
        return np.where(is_regular, x, math.nan)


def _infer_solve(a: Shaped, b: Shaped, *factors: Shaped, of_adjoint: bool) -> Spec:
    require(a.shape[:-1] == b.shape[:-1], "{} is no right-hand side for {}", b, a)
    require_alike("factors", factors, _infer_factors(a) if factors else ())
    return Spec(b.shape, one_dtype(a, b))


class _Solve(LapackOp):
    """Solves `a @ x = b`, or the same for the adjoint of `a`, with the `factors` of `a` if they are given.

    Both stacks have the same leading axes.
    """

    def __init__(self, name: str, kernel: Rule, failure: str = "") -> None:
        super().__init__(
            name,
            kernel,
            _infer_solve,
            square=True,
            failure=failure,
            inputs="a b *factors",
            params={"of_adjoint": FLAG},
            # These say what is read. `backward` does their work, with one system for both.
            vjp=[lambda g, a, factors, out: None, lambda g, a, factors: None, None],
            jvp=[
                lambda t, a, factors, out, of_adjoint: _SOLVE_OR_NAN(
                    a, -((adjoint(t) if of_adjoint else t) @ out), *factors, of_adjoint=of_adjoint
                ),
                lambda t, a, factors, of_adjoint: _SOLVE_OR_NAN(a, t, *factors, of_adjoint=of_adjoint),
                None,
            ],
            batch=self._batch,
            indexes=lambda a, b, *factors, of_adjoint: a.shape[-1:] if factors else (),
            examples=[
                example(well_separated(3, 3), (3, 2), of_adjoint=False),
                example(well_separated(2, 2, 2), (2, 2, 1), of_adjoint=True),
                example((0, 0), (0, 2), of_adjoint=False),
            ],
        )

    def broadcasting(self, a: Tensor, b: Tensor, *factors: Tensor, of_adjoint: bool = False) -> Tensor:
        """Systems that share a matrix become more columns of one system, which is factorised once."""
        batch = broadcast("solve", a.shape[:-2], b.shape[:-2])
        b = expanded(b, (*batch, *b.shape[-2:]))
        if a.shape[:-2] == batch:
            return self(a, b, *factors, of_adjoint=of_adjoint)
        shared = [axis for axis, length in enumerate(pad_left(a.shape[:-2], len(batch))) if length != batch[axis]]
        own = tuple(length for axis, length in enumerate(batch) if axis not in shared)
        last = range(b.ndim - len(shared), b.ndim)
        wide = moveaxis(b, shared, last)
        columns = apply(RESHAPE, wide, shape=(*own, a.shape[-1], math.prod(wide.shape[len(own) + 1 :])))
        a, *kept = [apply(RESHAPE, x, shape=(*own, *x.shape[a.ndim - 2 :])) for x in (a, *factors)]
        x = self(a, columns, *kept, of_adjoint=of_adjoint)
        return moveaxis(apply(RESHAPE, x, shape=wide.shape), last, shared)

    def _batch(self, a: Tensor, b: Tensor, *factors: Tensor, of_adjoint: bool) -> Tensor:
        a, *kept = spread_all(a, *factors)
        return self.broadcasting(a, b, *kept, of_adjoint=of_adjoint)

    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Any) -> list[Tensor | None]:
        a, _, *factors = inputs
        by_b, by_a = _SOLVE_OR_NAN(a, upstream[0], *factors, of_adjoint=not params["of_adjoint"]), None
        if likes[0] is not None:
            by_a = -outputs[0] @ adjoint(by_b) if params["of_adjoint"] else -by_b @ adjoint(outputs[0])
        return [by_a, by_b, *[None] * len(factors)]


_SOLVE = _Solve("solve", _solution, _SINGULAR)
# For rules, which must not raise where their op did not.
_SOLVE_OR_NAN: _Solve = _Solve("solve_or_nan", solve_arrays_or_nan)


INV = LapackOp(
    "inv",
    square=True,
    kernel=lambda xp, a: xp.linalg.inv(a),
    vjp=[lambda g, out: -((left := adjoint(out)) @ g @ left)],
    jvp=[lambda t, out: -(out @ t @ out)],
    examples=[example(well_separated(2, 3, 3)), example((0, 0))],
    failure=_SINGULAR,
)


def _device_kind(a: Tensor) -> str:
    return "gpu" if (home_of(a) or current_scope().settings.device).kind == "gpu" else "cpu"


def _is_large(a: Tensor) -> bool:
    return a.shape[-1] > _MAX_REFACTORISED[_device_kind(a)]


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The solution for two stacks of one dtype, which broadcast."""
    if not _is_large(a):
        return _SOLVE.broadcasting(a, b)
    # NumPy factorises in double precision, whatever it is given.
    wide = np.promote_types(a.dtype, dtypes.float64) if _device_kind(a) == "cpu" else a.dtype
    a = in_dtype(a, wide)
    factors = _LU_FACTOR.results(constant(a))
    return cast(_SOLVE_OR_NAN.broadcasting(a, in_dtype(b, wide), *factors), b.dtype)


def inverse_or_nan(a: Tensor) -> Tensor:
    return _SOLVE_OR_NAN.broadcasting(a, identity(a))


def solve_upper(r: Tensor, b: Tensor, *, of_adjoint: bool = False) -> Tensor:
    """For rules. An upper triangular matrix is its own factorisation, with no row exchanged."""
    if not _is_large(r):
        return _SOLVE_OR_NAN.broadcasting(r, b, of_adjoint=of_adjoint)
    pivots = expanded(cast(iota(r.shape[-1:], home_of(r)), dtypes.int32), r.shape[:-1])
    return _SOLVE_OR_NAN.broadcasting(r, b, constant(r), pivots, of_adjoint=of_adjoint)


def _lower_half(x: Tensor) -> Tensor:
    return where(on_diagonal(x), x * 0.5, tril(x))


def _between_inverses(r: Tensor, x: Tensor, *, of_adjoint: bool) -> Tensor:
    """inv(r) x^H inv(r)^H, or the same for the adjoint of `r`."""
    return solve_upper(r, adjoint(solve_upper(r, x, of_adjoint=of_adjoint)), of_adjoint=of_adjoint)


CHOLESKY = LapackOp(
    "cholesky",
    square=True,
    kernel=lambda xp, a: xp.linalg.cholesky(lapack.with_real_diagonal(xp, a)),
    vjp=[lambda g, out: onto_lower(_between_inverses(r := adjoint(out), _lower_half(r @ tril(g)), of_adjoint=False))],
    jvp=[lambda t, out: out @ _lower_half(_between_inverses(adjoint(out), from_lower(t), of_adjoint=True))],
    examples=[example(well_separated(3, 3)), example(well_separated(2, 2, 2)), example((0, 0))],
    failure="Matrix is not positive definite. If it is nearly so, add a little to its diagonal.",
)


def _qr_shapes(a: Shaped, complete: bool) -> Sequence[Shape]:
    rows, columns = a.shape[-2:]
    inner = rows if complete else min(rows, columns)
    return (rows, inner), (inner, columns)


def _qr(xp: ModuleType, a: Array, *, complete: bool) -> Sequence[Array]:
    with lapack.unchecked(xp):
        return tuple(xp.linalg.qr(a, "complete" if complete else "reduced"))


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


QR = PackedOp(
    "qr",
    params={"complete": FLAG},
    shapes=_qr_shapes,
    kernel=_qr,
    vjp=[_qr_gradient],
    jvp=[_qr_tangent],
    examples=[
        example(well_separated(*shape), complete=complete)
        for shape, complete in [((1, 2, 3), False), ((3, 1), True), ((2, 0), True)]
    ],
)
