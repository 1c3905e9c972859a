"""Products of vectors and matrices, and convolutions."""

from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import pad_left
from tensorrt_lite._core import order
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import BEFORE_NUMPY_2_5, check_cast, into, laid_out, one_of, refuse
from tensorrt_lite._numpy.indexing import diagonal
from tensorrt_lite._numpy.operands import all_viewed, check_rank, tensors
from tensorrt_lite._numpy.shaping import atleast_1d, ravel
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops import inspection
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.elementwise import logic
from tensorrt_lite._ops.handles.views import as_array
from tensorrt_lite._ops.linalg import products
from tensorrt_lite._ops.linalg.einsum import einsum as _einsum
from tensorrt_lite._ops.shape import padding, shaping
from tensorrt_lite.errors import ShapeError

__all__ = ["convolve", "correlate", "cross", "dot", "einsum", "inner", "kron", "outer", "tensordot", "trace", "vdot"]

# A convolution holds about this many products at a time.
_BLOCK = 2**20


def _scaled(x: Tensor, y: Tensor) -> Tensor:
    """NumPy gives a matrix of floats to BLAS, which answers in C's order."""
    product = x * y
    return order.fortran_if(product, False) if product.ndim == 2 and product.dtype.char in "fdFD" else product


@shortened
def dot(a: Any, b: Any, out: Any = None) -> Tensor:
    x, y = tensors(a, b)
    if not x.ndim or not y.ndim:
        return into("dot", out, _scaled(x, y))
    return into("dot", out, x @ y if y.ndim <= 2 else products.tensordot(x, y, axes=(-1, -2)))


def vdot(a: Any, b: Any, /) -> Tensor:
    x, y = map(ravel, tensors(a, b))
    return x.conj() @ y


def inner(a: Any, b: Any, /) -> Tensor:
    x, y = tensors(a, b)
    return products.tensordot(x, y, axes=(-1, -1)) if x.ndim and y.ndim else _scaled(x, y)


@shortened
def outer(a: Any, b: Any, out: Any = None) -> Tensor:
    x, y = map(ravel, tensors(a, b))
    return into("outer", out, x[:, None] * y)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    return products.tensordot(*tensors(a, b), axes=axes)


def einsum(*operands: Any, out: Any = None, optimize: Any = False, **kwargs: Any) -> Tensor:
    """The order of the contractions is always optimised."""
    dtype, casting, order = kwargs.pop("dtype", None), kwargs.pop("casting", "safe"), kwargs.pop("order", "K")
    refuse("einsum", **dict.fromkeys(kwargs, True))
    given = list(operands)
    places = slice(1, None) if not given or isinstance(given[0], str) else slice(0, len(given) // 2 * 2, 2)
    given[places] = (all_viewed if len(given[places]) == 1 else tensors)(*given[places])
    if dtype is not None:
        for x in given[places]:
            check_cast("einsum", x.dtype, dtypes.as_dtype(dtype), casting)
        given[places] = [x.astype(dtype, copy=False) for x in given[places]]
    result = _einsum(*given)
    return laid_out("einsum", result, order) if out is None else into("einsum", out, result, casting)


def kron(a: Any, b: Any) -> Tensor:
    x, y = tensors(a, b)
    pairs = list(zip(pad_left(x.shape, y.ndim), pad_left(y.shape, x.ndim), strict=True))
    left, right = [k for m, _ in pairs for k in (m, 1)], [k for _, n in pairs for k in (1, n)]
    result = shaping.reshape(x.reshape(left) * y.reshape(right), tuple(m * n for m, n in pairs), copy=True)
    return order.ordered(result, np.kron, [x, y])


@shortened
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = (shaping.moveaxis(z, along, -1) for z, along in zip(tensors(a, b), (axisa, axisb), strict=True))
    if not {x.shape[-1], y.shape[-1]} <= ({2, 3} if BEFORE_NUMPY_2_5 else {3}):
        lengths = "2 or 3" if BEFORE_NUMPY_2_5 else "3"
        raise ShapeError(f"cross: expected vectors of {lengths} elements, got {x.shape[-1]} and {y.shape[-1]}.")
    if x.shape[-1] == y.shape[-1] == 2:
        return as_array(x[..., 0] * y[..., 1] - x[..., 1] * y[..., 0])
    x, y = (padding.pad(z, [*[(0, 0)] * (z.ndim - 1), (0, 1)]) if z.shape[-1] == 2 else z for z in (x, y))
    parts = [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in [(1, 2), (2, 0), (0, 1)]]
    return fresh(shaping.moveaxis(laid_out("cross", shaping.stack(parts, axis=-1), "C"), -1, axisc))


@shortened
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


def _full_convolution(long: Tensor, short: Tensor) -> Tensor:
    """Sums of exact products, so that, unlike with an FFT, integers stay whole and a NaN stays near its place."""
    rows, total = max(_BLOCK // len(long), 1), None
    for start in range(0, len(short), rows):
        part = short[start : start + rows]
        count, length = len(part), len(long) + len(part) - 1
        # Read in rows that are one shorter, each row of products moves one place further to the right.
        terms = padding.pad(part[:, None] * long, [(0, 0), (0, count)]).reshape(-1)[: count * length]
        sums = terms.reshape(count, length).sum(0, dtype=long.dtype)
        sums = padding.pad(sums, (start, len(short) - start - count))
        total = sums if total is None else total + sums
    assert total is not None
    return total


def _convolve(name: str, a: Any, v: Any, mode: str) -> Tensor:
    one_of(name, "mode", mode, "full", "same", "valid")
    x, y = (check_rank(name, atleast_1d(z), 1, 1) for z in inspection.promoted(name, *tensors(a, v)))
    if not x.size or not y.size:
        raise ShapeError(f"{name}: neither input may be empty, got shapes {x.shape} and {y.shape}.")
    is_swapped, dtype = len(y) > len(x), x.dtype
    x, y = (logic.cast(z, dtypes.accumulator(dtype)) for z in (x, y.conj()[::-1] if name == "correlate" else y))
    long, short = (y, x) if is_swapped else (x, y)
    spare = len(short) - 1
    centre = spare - spare // 2 if is_swapped and name == "correlate" else spare // 2
    kept = {"full": slice(None), "same": slice(centre, centre + len(long)), "valid": slice(spare, len(long))}[mode]
    return fresh(logic.cast(_full_convolution(long, short)[kept], dtype))


def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    return _convolve("convolve", a, v, mode)


def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    return _convolve("correlate", a, v, mode)
