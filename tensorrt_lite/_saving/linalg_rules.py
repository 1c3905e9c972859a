"""The rules of products and factorisations. See `rules.py`."""

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Spec, check_broadcasts_to, describe
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._saving.fields import need, need_alike, within
from tensorrt_lite._saving.rules import need_one_dtype, rule

# Each is one more order of a determinant's derivative, and multiplies the work.
MAX_DIRECTIONS = 8


@rule("svdvals")
def _matrices(*inputs: Symbol) -> None:
    for x in inputs:
        need(len(x.shape) >= 2, f"expected matrices, got {describe(x)}")


@rule("inv", "det", "slogdet", "eigh", "eigvalsh", "eig", "cholesky")
def _square(x: Symbol) -> None:
    need(len(x.shape) >= 2 and x.shape[-2] == x.shape[-1], f"expected square matrices, got {describe(x)}")


@rule("svd")
def _svd(x: Symbol, *, full: bool) -> None:
    _matrices(x)


@rule("qr")
def _qr(x: Symbol, *, complete: bool) -> None:
    _matrices(x)


@rule("diagonal")
def _diagonal(x: Symbol, *, offset: int) -> None:
    _matrices(x)
    # It is the one param that NumPy takes as a C int.
    within("the size of the offset", abs(offset), (1 << 31) - 1)


@rule("matmul")
def _matmul(x: Symbol, y: Symbol, *, tf32: bool) -> None:
    _matrices(x, y)
    need_one_dtype(x, y)
    need(x.shape[-1] == y.shape[-2], f"it cannot multiply {describe(x)} by {describe(y)}")


@rule("lu_factor")
def _lu_factor(x: Symbol) -> None:
    _square(x)
    need(x.shape[-1], "its matrices are empty")


@rule("solve", "solve_or_nan")
def _solve(a: Symbol, b: Symbol, *factors: Symbol, of_adjoint: bool) -> None:
    _square(a)
    need_one_dtype(a, b)
    need(a.shape[:-1] == b.shape[:-1], f"{describe(b)} is no right-hand side for {describe(a)}")
    if factors:
        need_alike("factors", factors, [a, Spec(a.shape[:-1], dtypes.int32)])


@rule("cofactors")
def _cofactors(a: Symbol, *directions: Symbol) -> None:
    _square(a)
    within("the number of directions", len(directions), MAX_DIRECTIONS)
    need_alike("directions", directions, [a] * len(directions))


@rule("divide_by_gaps")
def _divide_by_gaps(x: Symbol, m: Symbol, apart: Symbol, *, sign: int) -> None:
    _square(m)
    is_narrower = m.dtype.kind in "fc" and np.can_cast(m.dtype, x.dtype)
    need(is_narrower and apart.dtype == dtypes.bool_, f"it cannot take {x.dtype}, {m.dtype} and {apart.dtype}")
    need(sign in (-1, 1), f"the sign should be 1 or -1, got {sign}")


@rule("spectrum")
def _spectrum(m: Symbol, *vectors: Symbol, zero_repeats: bool) -> None:
    _square(m)
    _matrices(*vectors)
    need(all(x.shape[:-2] == m.shape[:-2] for x in vectors), "its inputs should have the same leading axes")


@rule("solve_stein")
def _solve_stein(c: Symbol, left: Symbol, right: Symbol) -> None:
    _matrices(c)
    need_alike("factors", [left, right], [Spec((*c.shape[:-2], size, size), c.dtype) for size in c.shape[-2:]])


@rule("pinv")
def _pinv(a: Symbol, rtol: Symbol, *known: Symbol) -> None:
    _matrices(a)
    (*batch, rows, columns), size = a.shape, min(a.shape[-2:])
    need(rtol.dtype.kind != "c", "its tolerance is complex")
    check_broadcasts_to("pinv", rtol.shape, (*batch, 1, 1))
    if known:
        values = Spec((*batch, size), dtypes.real_part(a.dtype))
        need_alike(
            "factors", known, [Spec((*batch, rows, size), a.dtype), values, Spec((*batch, size, columns), a.dtype)]
        )
