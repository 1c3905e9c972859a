"""`numpy.linalg` for tensors: NumPy's names and signatures."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensorrt_lite import errors
from tensorrt_lite import linalg as standard
from tensorrt_lite._autodiff.transposing import known
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes, as_integer, describe
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.dispatch import as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._numpy.arguments import BEFORE_NUMPY_2_5
from tensorrt_lite._numpy.shaping import matrix_transpose
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops.creation import fresh, together
from tensorrt_lite._ops.elementwise.arithmetic import conjugated, imag, real
from tensorrt_lite._ops.elementwise.logic import cast, isfinite, isnan, keep_where, where
from tensorrt_lite._ops.gradient_control import constant
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.inspection import in_dtype
from tensorrt_lite._ops.linalg import helpers, norms, pseudoinverse, solving
from tensorrt_lite._ops.linalg.helpers import MATRIX_AXES, reshaped, to_factorise
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.shape.shaping import moveaxis
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.linalg import cross, matmul, matrix_norm, outer, svdvals, tensordot, trace, vecdot, vector_norm

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv",
    "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot",
    "vector_norm",
]  # fmt: skip

# NumPy's own default for an argument whose None means something.
_NOT_GIVEN: Any = np._NoValue


def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    return standard.cholesky(a, upper=upper)


def det(a: TensorLike) -> Tensor:
    return standard.det(a)


def inv(a: TensorLike) -> Tensor:
    return standard.inv(a)


def matrix_power(a: TensorLike, n: int) -> Tensor:
    return standard.matrix_power(a, n)


def slogdet(a: TensorLike) -> standard.SlogdetResult:
    return standard.slogdet(a)


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    return standard.solve(a, b)


def _are_real(name: str, a: Tensor, values: Tensor) -> bool:
    try:
        return BEFORE_NUMPY_2_5 and a.dtype.kind != "c" and not reductions.any(imag(values) != 0)
    except errors.TracingError:
        raise errors.TracingError(
            f"{name}: NumPy's result is real or complex as the eigenvalues turn out, which under function or vmap "
            f"cannot be known. Use tensorrt_lite.linalg.{name}, whose result is always complex."
        ) from None


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A read-only view of each matrix's diagonal, `offset` places above the main one."""
    return standard.diagonal(viewed(x), offset=offset)


def eig(a: TensorLike) -> standard.EigResult:
    """Eigenvalues and eigenvectors. Before NumPy 2.5, they are real if the matrix and all its eigenvalues are."""
    result = standard.eig(a := as_tensor(a))
    return standard.EigResult(*[fresh(real(x)) for x in result]) if _are_real("eig", a, result[0]) else result


def eigvals(a: TensorLike) -> Tensor:
    """The eigenvalues. Before NumPy 2.5, they have a real dtype if they and the matrix are all real."""
    values = standard.eigvals(a := as_tensor(a))
    return fresh(real(values)) if _are_real("eigvals", a, values) else values


def _in_lower(name: str, a: TensorLike, triangle: str) -> Tensor:
    if triangle not in ("L", "l", "U", "u"):
        raise errors.ArgumentError(f"{name}: UPLO is 'L' or 'U', got {triangle!r}.")
    a = to_factorise(name, a, square=True)
    return a if triangle in "Ll" else adjoint(a)


def eigh(a: TensorLike, UPLO: str = "L") -> standard.EighResult:
    return standard.eigh(_in_lower("eigh", a, UPLO))


def eigvalsh(a: TensorLike, UPLO: str = "L") -> Tensor:
    return standard.eigvalsh(_in_lower("eigvalsh", a, UPLO))


def _as_read(name: str, a: TensorLike, hermitian: bool) -> Tensor:
    a = to_factorise(name, a, square=bool(hermitian))
    return helpers.from_lower(a) if hermitian else a


def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """U, S and Vh, or S alone. With `hermitian`, only the lower triangle is read."""
    a = _as_read("svd", a, hermitian)
    return standard.svd(a, full_matrices=full_matrices) if compute_uv else svdvals(a)


def pinv(a: TensorLike, rcond: TensorLike = None, hermitian: bool = False, *, rtol: TensorLike = _NOT_GIVEN) -> Tensor:
    if rtol is _NOT_GIVEN:
        rtol = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise errors.ArgumentError("pinv: rcond and rtol mean the same. Give only one of them.")
    return standard.pinv(_as_read("pinv", a, hermitian), rtol=rtol)


def matrix_rank(A: TensorLike, tol: TensorLike = None, hermitian: bool = False, *, rtol: TensorLike = None) -> Tensor:
    if tol is not None and rtol is not None:
        raise errors.ArgumentError("matrix_rank: got both the absolute tol and the relative rtol. Give only one.")
    if (a := as_tensor(A)).ndim < 2:
        return cast(reductions.any(a != 0), dtypes.int64)
    a = _as_read("matrix_rank", a, hermitian)
    if tol is None:
        return standard.matrix_rank(a, rtol=rtol)
    limit = helpers.as_tolerance("matrix_rank", tol, a)
    return reductions.sum(svdvals(constant(a)) > reshaped(limit, (*limit.shape, 1)), -1)


def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """Q and R, or R alone in mode "r"."""
    if mode == "raw":
        raise errors.UnsupportedError("qr: tensors have no mode 'raw'. Use 'reduced', 'complete' or 'r'.")
    if mode not in ("reduced", "complete", "r"):
        raise errors.ArgumentError(f"qr: the mode is 'reduced', 'complete' or 'r', got {mode!r}.")
    return standard.qr(a).R if mode == "r" else standard.qr(a, mode=mode)


def _has_residuals(a: Tensor, rank: Tensor) -> bool:
    return a.shape[0] > a.shape[1] and known(rank == a.shape[1]) is not False


def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` that minimises `norm(a @ x - b)`, the squared residuals, the rank and the singular values.

    The residuals are empty unless `a` is tall and of full rank. Under `function` and `vmap` tall is enough.
    """
    a, b = together(as_tensor(a), as_tensor(b))
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise errors.LinAlgError(
            f"lstsq: expected a matrix, and a vector or matrix with as many rows, got shapes {a.shape} and {b.shape}."
        )
    dtype = helpers.working_dtype("lstsq", a, b)
    # NumPy works in double precision, whatever it is given.
    wide = np.promote_types(dtype, dtypes.float64)
    a, columns = in_dtype(a, wide), in_dtype(b if b.ndim == 2 else reshaped(b, (b.size, 1)), wide)
    if rcond is not None and not 0 < rcond < 1:
        # LAPACK reads these as its own precision.
        rcond = helpers.epsilon(a) / 2
    x, rank, values = pseudoinverse.least_squares(a, columns, helpers.as_tolerance("lstsq", rcond, a))
    misses = columns - a @ x if _has_residuals(a, rank) else x[:, :0]
    residuals = reductions.sum(real(misses * conjugated(misses)), 0)
    return (
        fresh(cast(x if b.ndim == 2 else x[:, 0], dtype)),
        cast(residuals, dtypes.real_part(dtype)),
        cast(rank, dtypes.int32),
        fresh(cast(values, dtypes.real_part(dtype))),
    )


@shortened
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A vector norm over one axis, or a matrix norm over two. By default it is the 2-norm of all elements."""
    x = as_tensor(x)
    axes = as_axes("norm", axis, x.ndim)
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise errors.ArgumentError(f"norm: expected one axis or two, got {len(axes)}. vector_norm takes any number.")
    of = norms.of_matrices if len(axes) == 2 and ord is not None else norms.of_vectors
    return norms.norm("norm", of, x, axes, 2 if ord is None else ord, keepdims)


def cond(x: TensorLike, p: float | str | None = None) -> Tensor:
    """The norm of each matrix times that of its inverse, which is infinite if it has none."""
    a = to_factorise("cond", x, square=p not in (None, 2, -2))
    if 0 in a.shape[-2:]:
        raise errors.LinAlgError(f"cond: an empty matrix has no condition number, got shape {a.shape}.")
    if p is None or p in (2, -2):
        values = svdvals(a)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        inverse = solving.inverse_or_nan(a)
        # The norms that take an SVD refuse a NaN.
        exists = reductions.all(isfinite(inverse), MATRIX_AXES)
        size = matrix_norm(keep_where(exists[..., None, None], inverse), ord=p)
        ratio = matrix_norm(a, ord=p) * where(exists, size, math.nan)
    return where(isnan(ratio) & ~reductions.any(isnan(a), MATRIX_AXES), math.inf, ratio)


def _as_square(name: str, a: Tensor, leading: int) -> Tensor:
    rows, columns = math.prod(a.shape[:leading]), math.prod(a.shape[leading:])
    if rows != columns:
        raise errors.LinAlgError(
            f"{name}: the first {leading} axes of shape {a.shape} must hold as many elements as the others."
        )
    return reshaped(a, (rows, columns))


def tensorinv(a: TensorLike, ind: int = 2) -> Tensor:
    a, ind = as_tensor(a), as_integer("tensorinv", "ind", ind)
    if ind < 1:
        raise errors.ArgumentError(f"tensorinv: ind counts axes and must be positive, got {ind}.")
    return reshaped(inv(_as_square("tensorinv", a, ind)), (*a.shape[ind:], *a.shape[:ind]))


def tensorsolve(a: TensorLike, b: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    a, b = together(as_tensor(a), as_tensor(b))
    if axes is not None:
        moved = as_axes("tensorsolve", axes, a.ndim)
        a = moveaxis(a, moved, range(a.ndim - len(moved), a.ndim))
    return reshaped(solve(_as_square("tensorsolve", a, b.ndim), reshaped(b, (b.size,))), a.shape[b.ndim :])


def _chain(factors: Sequence[Tensor]) -> Tensor:
    """The product, in the order that takes the fewest multiplications. The first and the last may be vectors."""
    lengths = [math.prod(factors[0].shape[:-1]), *[x.shape[0] for x in factors[1:]], math.prod(factors[-1].shape[1:])]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The cost of a stretch, and where to cut it."""
        costs = [
            (best(start, cut)[0] + best(cut, stop)[0] + lengths[start] * lengths[cut] * lengths[stop], cut)
            for cut in range(start + 1, stop)
        ]
        return min(costs, default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        cut = best(start, stop)[1]
        return factors[start] if cut == start else matmul(product(start, cut), product(cut, stop))

    return product(0, len(factors))


def multi_dot(arrays: Sequence[TensorLike], *, out: Tensor | None = None) -> Tensor:
    factors = together(*map(as_tensor, arrays))
    if len(factors) < 2:
        raise errors.ArgumentError(f"multi_dot: expected at least two tensors, got {len(factors)}.")
    if any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        shapes = [x.shape for x in factors]
        raise errors.LinAlgError(f"multi_dot: expected matrices, or vectors at the two ends, got shapes {shapes}.")
    result = _chain(factors)
    if out is None:
        return result
    if not isinstance(out, Tensor) or (out.shape, out.dtype) != (result.shape, result.dtype):
        raise errors.ArgumentError(f"multi_dot: out must be a tensor of {describe(result)}.")
    out[...] = result
    return out


expose(globals())
