"""The factor of a covariance matrix that turns independent normal numbers into correlated ones."""

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import eye
from tensorrt_lite._ops.elementwise.arithmetic import clip
from tensorrt_lite._ops.elementwise.logic import keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, ShapeError
from tensorrt_lite.random._parameters import Parameter, doubled


def check_options(mean: Shape, cov: Shape, check_valid: str, method: str) -> None:
    if len(mean) != 1 or cov != mean * 2 or not mean[0]:
        raise ShapeError(f"multivariate_normal: expected shapes (n,) and (n, n) for n >= 1, got {mean} and {cov}.")
    if check_valid not in ("warn", "raise", "ignore"):
        raise ArgumentError(f"multivariate_normal: check_valid is 'warn', 'raise' or 'ignore', got {check_valid!r}.")
    if method not in ("svd", "eigh", "cholesky"):
        raise ArgumentError(f"multivariate_normal: method is 'svd', 'eigh' or 'cholesky', got {method!r}.")


def factor_of(given: Parameter, tolerance: float | None, *, is_definite: bool) -> Tensor:
    """Always Cholesky's: eigenvectors differ between devices, and have no derivative at repeated eigenvalues."""
    from tensorrt_lite import linalg

    cov, identity = doubled(given), eye(given.shape[0])
    variances = reductions.sum(keep_where(identity, apply(STOP_GRADIENT, cov)), -1, keepdims=True)
    scales = sqrt(where(variances > 0, variances, 1))
    unit = cov / scales / scales.mT
    symmetric = (unit + unit.mT) / 2
    digits = dtypes.significant_bits(given.dtype if dtypes.is_float(given.dtype) else dtypes.float64)
    rounding = given.shape[0] * 2.0 ** (2 - digits)
    fault = apply(STOP_GRADIENT, reductions.max(abs(unit - symmetric)))
    if not is_definite:
        # A singular matrix is lifted just clear of rounding.
        shortfall = clip(-reductions.min(linalg.eigvalsh(apply(STOP_GRADIENT, symmetric))), 0)
        symmetric, fault = symmetric + (shortfall + rounding) * identity, fault + shortfall
    factor: Tensor = keep_where(variances != 0, scales) * linalg.cholesky(symmetric)
    if tolerance is not None:
        message = "multivariate_normal: cov is not symmetric and positive semidefinite, to within tol."
        factor = refusing(factor, fault > tolerance + rounding, message)
    return factor
