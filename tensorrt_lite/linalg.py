"""The linear algebra of the array API standard. Leading axes hold stacks of matrices."""

from typing import Any, NamedTuple

from tensorrt_lite._base.shapes import Axes, as_axes, as_axis, as_integer, broadcast
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import fresh, together
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.gradient_control import constant
from tensorrt_lite._ops.handles.views import as_view
from tensorrt_lite._ops.inspection import in_dtype, promoted
from tensorrt_lite._ops.linalg import determinants, norms, pseudoinverse, solving, spectral
from tensorrt_lite._ops.linalg.helpers import (
    DIAGONAL,
    as_matrices,
    as_tolerance,
    expanded,
    identity,
    reshaped,
    to_factorise,
    transposed,
    working_dtype,
)
from tensorrt_lite._ops.linalg.products import matmul, tensordot, vecdot
from tensorrt_lite._ops.shape.shaping import matrix_transpose, moveaxis, stack
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, ShapeError

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `x = L @ conj(L.mT)`, or its adjoint. Only that triangle of `x` is read."""
    a = to_factorise("cholesky", x, square=True)
    return transposed(solving.CHOLESKY(transposed(a))) if upper else solving.CHOLESKY(a)


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross product along `axis`, which is counted in each tensor. The other axes broadcast."""
    given = together(*promoted("cross", x1, x2))
    x, y = (moveaxis(z, as_axis("cross", axis, z.ndim), -1) for z in given)
    if (x.shape[-1], y.shape[-1]) != (3, 3):
        raise ShapeError(f"cross: axis {axis} must have length 3, got shapes {given[0].shape} and {given[1].shape}.")
    broadcast("cross", x.shape, y.shape)
    return stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis)


def det(x: TensorLike, /) -> Tensor:
    """The determinant, which has all its derivatives at singular matrices too."""
    return determinants.DET(to_factorise("det", x, square=True))


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A read-only view of each matrix's diagonal, `offset` places above the main one."""
    params = {"offset": as_integer("diagonal", "offset", offset)}
    return as_view(x, apply(DIAGONAL, as_matrices("diagonal", x), offset=params["offset"]), DIAGONAL, params, None)


def eig(x: TensorLike, /) -> EigResult:
    """Eigenvalues, and eigenvectors of length 1 as columns. Both are complex."""
    return EigResult(*spectral.eig(to_factorise("eig", x, square=True)))


def eigh(x: TensorLike, /) -> EighResult:
    """The ascending eigenvalues, and the eigenvectors as columns, of the Hermitian matrix in the lower triangle."""
    return EighResult(*map(fresh, spectral.eigh(to_factorise("eigh", x, square=True))))


def eigvals(x: TensorLike, /) -> Tensor:
    """The eigenvalues, as complex numbers."""
    return spectral.eigvals(to_factorise("eigvals", x, square=True))


def eigvalsh(x: TensorLike, /) -> Tensor:
    """The ascending eigenvalues of the Hermitian matrix in the lower triangle."""
    return fresh(spectral.eigvalsh(to_factorise("eigvalsh", x, square=True)))


def inv(x: TensorLike, /) -> Tensor:
    """The inverse. A singular matrix raises `LinAlgError`."""
    return solving.INV(to_factorise("inv", x, square=True))


def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """A norm of each matrix: "fro", "nuc", 1, 2, inf, or the negative of a number among these."""
    a = as_matrices("matrix_norm", x)
    order = "fro" if ord is None else ord
    return norms.norm("matrix_norm", norms.of_matrices, a, (a.ndim - 2, a.ndim - 1), order, keepdims)


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """The product of `n` copies of `x`, or of `-n` of its inverse."""
    a, n = as_matrices("matrix_power", x, square=True), as_integer("matrix_power", "the exponent", n)
    if n == 0:
        # Unlike a plain identity, this has a gradient, which is zero.
        return where(False, a, identity(a))
    a = inv(a) if n < 0 else a
    result = fresh(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        result = result @ a if bit == "1" else result
    return result


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest. By default that is max(M, N) roundings."""
    a = to_factorise("matrix_rank", x)
    values = spectral.svdvals(constant(a))
    limit = as_tolerance("matrix_rank", rtol, a)
    return reductions.sum(values > reshaped(limit, (*limit.shape, 1)) * values[..., :1], -1)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix of all products of the elements of two vectors."""
    x, y = as_tensor(x1), as_tensor(x2)
    if (x.ndim, y.ndim) != (1, 1):
        raise ShapeError(f"outer: expected two vectors, got shapes {x.shape} and {y.shape}. Flatten them first.")
    return reshaped(x, (x.size, 1)) * y


def pinv(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """The pseudo-inverse, without the singular values that `matrix_rank` does not count."""
    a = to_factorise("pinv", x)
    limit = as_tolerance("pinv", rtol, a)
    return pseudoinverse.pinv(expanded(a, (*broadcast("pinv", a.shape[:-2], limit.shape), *a.shape[-2:])), limit)


def qr(x: TensorLike, /, *, mode: str = "reduced") -> QRResult:
    """`x` as Q, whose columns are orthonormal, times an upper triangular R. In "complete" mode Q is square."""
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f"qr: the mode is 'reduced' or 'complete', got {mode!r}.")
    return QRResult(*solving.QR.results(to_factorise("qr", x), complete=mode == "complete"))


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The determinant's sign, or its phase, and the logarithm of its size. A singular matrix gives 0 and -inf."""
    return SlogdetResult(*determinants.SLOGDET.results(to_factorise("slogdet", x, square=True)))


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The `x` for which `x1 @ x = x2`. Only an `x2` with one axis is a vector. A singular `x1` raises `LinAlgError`."""
    a, b = together(as_matrices("solve", x1, square=True), as_tensor(x2))
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ShapeError(
            f"solve: matrices of shape {a.shape} need a vector or matrices with {a.shape[-1]} rows, got shape "
            f"{b.shape}. A stack of vectors needs a last axis of length 1."
        )
    dtype = working_dtype("solve", a, b)
    x = solving.solve(in_dtype(a, dtype), in_dtype(reshaped(b, (b.size, 1)) if b.ndim == 1 else b, dtype))
    return fresh(x[..., 0] if b.ndim == 1 else x)


def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    """`x` as `U * S @ Vh`, with S descending. With `full_matrices`, further vectors make U and Vh square."""
    return SVDResult(*map(fresh, spectral.svd(to_factorise("svd", x), bool(full_matrices))))


def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values, descending."""
    return fresh(spectral.svdvals(to_factorise("svdvals", x)))


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of each matrix's diagonal, `offset` places above the main one."""
    offset = as_integer("trace", "offset", offset)
    return reductions.sum(apply(DIAGONAL, as_matrices("trace", x), offset=offset), -1, dtype=dtype)


def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, its limits at the infinities, and for 0 a count of nonzeros."""
    x = as_tensor(x)
    axes = as_axes("vector_norm", axis, x.ndim)
    return norms.norm("vector_norm", norms.of_vectors, x, axes, 2 if ord is None else ord, keepdims)


expose(globals())
