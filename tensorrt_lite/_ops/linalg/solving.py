"""Linear systems and inverses."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast, pad_left
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Op, example
from tensorrt_lite._core.schema import FLAG, one_dtype, require, require_alike
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import home_of, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.inspection import in_dtype
from tensorrt_lite._ops.linalg.helpers import adjoint, apply_many, constant, expanded, identity, lapack_op
from tensorrt_lite._ops.linalg.lapack import MAY_FAIL, adjoint_array, are_finite, checked, unchecked, well_separated
from tensorrt_lite._ops.shape.shaping import RESHAPE, moveaxis, spread_all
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


_LU_FACTOR = lapack_op(
    "lu_factor",
    square=True,
    infer=_infer_factors,
    kernel=_factor,
    many_outputs=True,
    examples=[example(well_separated(2, 3, 3))],
    **MAY_FAIL,
)


def _solution(xp: ModuleType, a: Array, b: Array, factors: Sequence[Array], of_adjoint: bool) -> Array:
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


def _solve(xp: ModuleType, a: Array, b: Array, *factors: Array, of_adjoint: bool) -> Array:
    with checked(xp, "solve", _SINGULAR):
        return _solution(xp, a, b, factors, of_adjoint)


def solve_arrays_or_nan(xp: ModuleType, a: Array, b: Array, *factors: Array, of_adjoint: bool = False) -> Array:
    try:
        with unchecked(xp):
            # A zero pivot gives infinities and NaNs, except in NumPy's own routine.
            return _solution(xp, a, b, factors, of_adjoint)
    except np.linalg.LinAlgError:
        a = adjoint_array(a) if of_adjoint else a
        is_regular = (np.linalg.slogdet(a)[0] != 0)[..., None, None] & are_finite(np, a)
        x = np.linalg.solve(np.where(is_regular, a, np.eye(a.shape[-1], dtype=a.dtype)), b)
        return np.where(is_regular, x, math.nan)


def _broadcasting(op: Op, a: Tensor, b: Tensor, *factors: Tensor, of_adjoint: bool) -> Tensor:
    """Systems that share a matrix become more columns of one system, which is factorised once."""
    batch = broadcast("solve", a.shape[:-2], b.shape[:-2])
    b = expanded(b, (*batch, *b.shape[-2:]))
    if a.shape[:-2] == batch:
        return apply(op, a, b, *factors, of_adjoint=of_adjoint)
    shared = [axis for axis, length in enumerate(pad_left(a.shape[:-2], len(batch))) if length != batch[axis]]
    own = tuple(length for axis, length in enumerate(batch) if axis not in shared)
    last = range(b.ndim - len(shared), b.ndim)
    wide = moveaxis(b, shared, last)
    columns = apply(RESHAPE, wide, shape=(*own, a.shape[-1], math.prod(wide.shape[len(own) + 1 :])))
    a, *kept = [apply(RESHAPE, x, shape=(*own, *x.shape[a.ndim - 2 :])) for x in (a, *factors)]
    x = apply(op, a, columns, *kept, of_adjoint=of_adjoint)
    return moveaxis(apply(RESHAPE, x, shape=wide.shape), last, shared)


def _batch(op: Op, a: Tensor, b: Tensor, *factors: Tensor, of_adjoint: bool) -> Tensor:
    a, *kept = spread_all(a, *factors)
    return _broadcasting(op, a, b, *kept, of_adjoint=of_adjoint)


def _infer_solve(a: Shaped, b: Shaped, *factors: Shaped, of_adjoint: bool) -> Spec:
    require(a.shape[:-1] == b.shape[:-1], "{} is no right-hand side for {}", b, a)
    require_alike("factors", factors, _infer_factors(a) if factors else ())
    return Spec(b.shape, one_dtype(a, b))


class _Solve(Op):
    def backward(self, upstream: Any, inputs: Any, outputs: Any, likes: Any, params: Any) -> list[Tensor | None]:
        a, _, *factors = inputs
        by_b, by_a = apply(_SOLVE_OR_NAN, a, upstream[0], *factors, of_adjoint=not params["of_adjoint"]), None
        if likes[0] is not None:
            by_a = -outputs[0] @ adjoint(by_b) if params["of_adjoint"] else -by_b @ adjoint(outputs[0])
        return [by_a, by_b, *[None] * len(factors)]


def _solving(name: str, kernel: Any, **failing: Any) -> Op:
    """Solves `a @ x = b`, or the same for the adjoint of `a`, with the `factors` of `a` if they are given.

    Both stacks have the same leading axes.
    """
    op: Op = lapack_op(
        name,
        kind=_Solve,
        square=True,
        inputs="a b *factors",
        params={"of_adjoint": FLAG},
        infer=_infer_solve,
        kernel=kernel,
        # These say what is read. `backward` does their work, with one system for both.
        vjp=[lambda g, a, factors, out: None, lambda g, a, factors: None, None],
        jvp=[
            lambda t, a, factors, out, of_adjoint: apply(
                _SOLVE_OR_NAN, a, -((adjoint(t) if of_adjoint else t) @ out), *factors, of_adjoint=of_adjoint
            ),
            lambda t, a, factors, of_adjoint: apply(_SOLVE_OR_NAN, a, t, *factors, of_adjoint=of_adjoint),
            None,
        ],
        batch=lambda *inputs, of_adjoint: _batch(op, *inputs, of_adjoint=of_adjoint),
        indexes=lambda a, b, *factors, of_adjoint: a.shape[-1:] if factors else (),
        examples=[
            example(well_separated(3, 3), (3, 2), of_adjoint=False),
            example(well_separated(2, 2, 2), (2, 2, 1), of_adjoint=True),
            example((0, 0), (0, 2), of_adjoint=False),
        ],
        **failing,
    )
    return op


_SOLVE = _solving("solve", _solve, **MAY_FAIL)
# For rules, which must not raise where their op did not.
_SOLVE_OR_NAN: Op = _solving("solve_or_nan", solve_arrays_or_nan)


def _invert(xp: ModuleType, a: Array) -> Array:
    with checked(xp, "inv", _SINGULAR):
        return xp.linalg.inv(a)


INV = lapack_op(
    "inv",
    square=True,
    kernel=_invert,
    vjp=[lambda g, out: -((left := adjoint(out)) @ g @ left)],
    jvp=[lambda t, out: -(out @ t @ out)],
    examples=[example(well_separated(2, 3, 3)), example((0, 0))],
    **MAY_FAIL,
)


def _device_kind(a: Tensor) -> str:
    return "gpu" if (home_of(a) or current_scope().settings.device).kind == "gpu" else "cpu"


def _is_large(a: Tensor) -> bool:
    return a.shape[-1] > _MAX_REFACTORISED[_device_kind(a)]


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The solution for two stacks of one dtype, which broadcast."""
    if not _is_large(a):
        return _broadcasting(_SOLVE, a, b, of_adjoint=False)
    # NumPy factorises in double precision, whatever it is given.
    wide = np.promote_types(a.dtype, dtypes.float64) if _device_kind(a) == "cpu" else a.dtype
    a = in_dtype(a, wide)
    factors = apply_many(_LU_FACTOR, constant(a))
    return cast(_broadcasting(_SOLVE_OR_NAN, a, in_dtype(b, wide), *factors, of_adjoint=False), b.dtype)


def solve_or_nan(a: Tensor, b: Tensor, *, of_adjoint: bool = False) -> Tensor:
    return _broadcasting(_SOLVE_OR_NAN, a, b, of_adjoint=of_adjoint)


def inverse_or_nan(a: Tensor) -> Tensor:
    return solve_or_nan(a, identity(a))


def solve_upper(r: Tensor, b: Tensor, *, of_adjoint: bool = False) -> Tensor:
    """`solve_or_nan` for an upper triangular matrix, which is its own factorisation with no row exchanged."""
    if not _is_large(r):
        return solve_or_nan(r, b, of_adjoint=of_adjoint)
    pivots = expanded(cast(iota(r.shape[-1:], home_of(r)), dtypes.int32), r.shape[:-1])
    return _broadcasting(_SOLVE_OR_NAN, r, b, constant(r), pivots, of_adjoint=of_adjoint)
