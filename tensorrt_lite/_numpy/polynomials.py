"""Polynomials, as vectors of coefficients with the highest power first."""

from typing import Any

import numpy as np

from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.creation import vander, zeros_like
from tensorrt_lite._numpy.operands import beside, check_rank, inexact, positions, tensor, tensors
from tensorrt_lite._numpy.products import convolve
from tensorrt_lite._numpy.shaping import atleast_1d
from tensorrt_lite._ops import inspection
from tensorrt_lite._ops.elementwise.transcendental import sqrt
from tensorrt_lite._ops.shape import padding, shaping
from tensorrt_lite.errors import ArgumentError, ShapeError

__all__ = ["polyadd", "polyder", "polyfit", "polyint", "polymul", "polysub", "polyval"]


def polyval(p: Any, x: Any) -> Tensor:
    coefficients, at = tensors(p, x)
    result = zeros_like(at)
    for coefficient in coefficients:
        result = result * at + coefficient
    return result


def _aligned(a1: Any, a2: Any) -> list[Tensor]:
    both = [atleast_1d(p) for p in tensors(a1, a2)]
    return [padding.pad(p, (max(map(len, both)) - len(p), 0)) for p in both]


def polyadd(a1: Any, a2: Any) -> Tensor:
    p, q = _aligned(a1, a2)
    return p + q


def polysub(a1: Any, a2: Any) -> Tensor:
    p, q = _aligned(a1, a2)
    return p - q


def polymul(a1: Any, a2: Any) -> Tensor:
    """Leading zeros are kept, so that the result's length does not depend on the numbers."""
    return convolve(a1, a2)


def _check_order(name: str, m: int) -> int:
    if m < 0:
        raise ArgumentError(f"{name}: the order cannot be negative, got {m}.")
    return m


def polyder(p: Any, m: int = 1) -> Tensor:
    result = tensor(p)
    for _ in range(_check_order("polyder", m)):
        result = result[:-1] * positions(len(result), result)[:0:-1]
    return result


def polyint(p: Any, m: int = 1, k: Any = None) -> Tensor:
    result = tensor(p)
    constants = atleast_1d(beside(result, 0.0 if k is None else k))
    if 1 != len(constants) < _check_order("polyint", m):
        raise ArgumentError(f"polyint: expected one constant or {m}, got {len(constants)}.")
    for order in range(_check_order("polyint", m)):
        raised = result / (len(result) - positions(len(result), result))
        result = shaping.concat([raised, constants[order % len(constants)][None]])
    return result


def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    # It hands tensors on to `tensorrt_lite.numpy.linalg`, which lies above this layer.
    linalg: Any = np.linalg
    at, values = map(inexact, tensors(x, y))
    count, terms = len(check_rank("polyfit", at, 1, 1)), _check_order("polyfit", deg) + 1
    if not count or check_rank("polyfit", values, 1, 2).shape[0] != count:
        raise ShapeError(f"polyfit: expected a y for each of one or more x, got {at.shape} and {values.shape}.")
    rcond = count * inspection.finfo(at).eps if rcond is None else rcond
    powers, column = vander(at, terms), (-1, *[1] * (values.ndim - 1))
    if w is not None:
        if (weights := beside(at, w)).shape != at.shape:
            raise ShapeError(f"polyfit: expected weights of shape {at.shape}, got {weights.shape}.")
        powers, values = powers * weights[:, None], values * weights.reshape(column)
    # Columns of equal length make the problem better conditioned.
    scale = sqrt((abs(powers) ** 2).sum(0))
    powers = powers / scale
    solution, residuals, rank, singular = linalg.lstsq(powers, values, rcond)
    coefficients = solution / scale.reshape(column)
    if full or not cov:
        return (coefficients, residuals, rank, singular, rcond) if full else coefficients
    if cov != "unscaled" and count <= terms:
        raise ArgumentError(f"polyfit: a scaled covariance needs more than {terms} points, got {count}.")
    covariance = linalg.inv(powers.T @ powers) / (scale[:, None] * scale)
    covariance = covariance if values.ndim == 1 else covariance[..., None]
    misfit = (abs(powers @ solution - values) ** 2).sum(0)
    return coefficients, covariance if cov == "unscaled" else covariance * (misfit / (count - terms))
