"""Matrix products."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, as_axes, as_axis, as_integer, broadcast, last_two_swapped
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import Op, example
from tensorrt_lite._core.schema import FLAG, one_dtype, require
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.elementwise.arithmetic import conj
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.inspection import in_dtype, promoted
from tensorrt_lite._ops.shape.shaping import PERMUTE, RESHAPE, moveaxis, unbatched, with_rank, with_shape
from tensorrt_lite._ops.shortcut.ufuncs import like_operator
from tensorrt_lite._ops.statistics.reductions import sum
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.room import WEIGHED_FROM_SIZE
from tensorrt_lite.errors import ArgumentError, ShapeError


def _infer(x: Shaped, y: Shaped, *, tf32: bool) -> Spec:
    require(len(x.shape) > 1 < len(y.shape) and x.shape[-1] == y.shape[-2], "it cannot multiply {} by {}", x, y)
    batch = broadcast("matmul", x.shape[:-2], y.shape[:-2])
    return Spec((*batch, x.shape[-2], y.shape[-1]), one_dtype(x, y))


def multiply(xp: ModuleType, x: Array, y: Array, dtype: dtypes.DType, tf32: bool) -> Array:
    """`dtype` is that of both arrays, or the one in which that accumulates."""
    if xp is not np and (product := xp.direct_matmul(x, y, tf32, dtype)) is not None:
        return product
    if x.itemsize != 2:
        return xp.matmul(x, y)
    # NumPy has no fast product of halves, and CuPy no batched one.
    wide = dtypes.accumulator(x.dtype)
    return xp.matmul(x.astype(wide, copy=False), y.astype(wide, copy=False)).astype(dtype, copy=False)


def adjoint(x: Tensor) -> Tensor:
    swapped = apply(PERMUTE, x, order=last_two_swapped(x.ndim))
    return conj(swapped) if x.dtype.kind == "c" else swapped


def _batch(x: Tensor, y: Tensor, *, tf32: bool) -> Tensor:
    if y.shape[:-2] == (1,):
        # One tall product is faster than a batch of them.
        tall = apply(RESHAPE, x, shape=(math.prod(x.shape[:-1]), x.shape[-1]))
        return apply(RESHAPE, apply(MATMUL, tall, unbatched(y), tf32=tf32), shape=(*x.shape[:-1], y.shape[-1]))
    if x.shape[:-2] == (1,) and y.shape[-1] == 1:
        return _batch(y.mT, x.mT, tf32=tf32).mT
    return apply(MATMUL, with_rank(x, y.ndim), with_rank(y, x.ndim), tf32=tf32)


# Both inputs have one dtype and at least two axes. `tf32` lets a GPU round float32 factors to 10 bits.
MATMUL: Op = Op(
    "matmul",
    inputs="x y",
    params={"tf32": FLAG},
    infer=_infer,
    kernel=lambda xp, x, y, tf32: multiply(xp, x, y, x.dtype, tf32),
    vjp=[
        lambda g, y, tf32: apply(MATMUL, g, adjoint(y), tf32=tf32),
        lambda g, x, tf32: apply(MATMUL, adjoint(x), g, tf32=tf32),
    ],
    jvp=[lambda t, y, tf32: apply(MATMUL, t, y, tf32=tf32), lambda t, x, tf32: apply(MATMUL, x, t, tf32=tf32)],
    batch=_batch,
    lower=lambda to, x, y, tf32: to.matmul(x, y, tf32),
    examples=[
        example(left, right, tf32=False)
        for left, right in [((3, 4), (4, 2)), ((2, 1, 3, 4), (3, 4, 2)), ((3, 2), (2, 1)), ((2, 0), (0, 3))]
    ],
)


def small_product(x: Array, y: Array) -> Array:
    """The shortcut of `matmul`. It raises where the general path has a way of its own."""
    if x.ndim == 1 == y.ndim and len(x) > 1 and x.strides[0] > 0 < y.strides[0]:
        # The same call of BLAS, in half the time.
        product = x.dot(y)
    elif x.ndim > 2 or y.ndim > 2 or (x.ndim == 2 == y.ndim and len(x) * y.shape[1] >= WEIGHED_FROM_SIZE):
        raise NotImplementedError
    else:
        product = np.matmul(x, y)
    if product.itemsize == 2:
        raise NotImplementedError
    return product


@like_operator(small_product)
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product. Leading axes broadcast, and a vector stands for a row or a column."""
    x, y = as_tensor(x1), as_tensor(x2)
    left, right = x.shape, y.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ShapeError(
            f"matmul: cannot multiply shapes {left} and {right}. The first one's last axis must be as long "
            "as the second one's last but one (or its only one). Is a transpose missing?"
        )
    if len(left) == len(right) == 2 and x.dtype == y.dtype:
        return apply(MATMUL, x, y, tf32=current_scope().settings.tf32)
    if x.dtype != y.dtype:
        dtype = np.promote_types(x.dtype, y.dtype)
        x, y = cast(x, dtype), cast(y, dtype)
    if len(right) == 1:
        y = apply(RESHAPE, y, shape=(*right, 1))
    if len(left) == 1 or (len(left) > 2 and len(right) <= 2):
        # One tall product is faster than a batch of them, and so is its gradient.
        x = apply(RESHAPE, x, shape=(math.prod(left[:-1]), left[-1]))
    product = apply(MATMUL, x, y, tf32=current_scope().settings.tf32)
    if len(right) <= 2:
        shape = (*left[:-1], *right[1:])
    else:
        shape = product.shape if len(left) > 1 else (*right[:-2], right[-1])
    return product if product.shape == shape else apply(RESHAPE, product, shape=shape)


def grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """`x` with each group of its axes merged into one."""
    order = tuple(axis for group in groups for axis in group)
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    return with_shape(x if order == tuple(range(x.ndim)) else apply(PERMUTE, x, order=order), shape)


def _paired_axes(x: Tensor, y: Tensor, axes: Any) -> tuple[Sequence[int], Sequence[int]]:
    if not isinstance(axes, Sequence) and not getattr(axes, "ndim", 0):
        count = as_integer("tensordot", "axes", axes)
        if not 0 <= count <= min(x.ndim, y.ndim):
            raise ArgumentError(f"tensordot: cannot contract {count} axes of shapes {x.shape} and {y.shape}.")
        return range(x.ndim - count, x.ndim), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"tensordot: expected a count, or the axes of each of the two tensors, got {axes}.")
    return as_axes("tensordot", axes[0], x.ndim), as_axes("tensordot", axes[1], y.ndim)


def tensordot(x1: TensorLike, x2: TensorLike, /, *, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """The sum of products over pairs of axes: those listed, or the last `axes` of `x1` with the first of `x2`."""
    x, y = promoted("tensordot", x1, x2)
    left, right = _paired_axes(x, y, axes)
    if [x.shape[axis] for axis in left] != [y.shape[axis] for axis in right]:
        raise ShapeError(
            f"tensordot: axes {tuple(left)} of shape {x.shape} must be as many and as long as axes "
            f"{tuple(right)} of shape {y.shape}."
        )
    rows, columns = ([axis for axis in range(z.ndim) if axis not in used] for z, used in ((x, left), (y, right)))
    shape = (*[x.shape[axis] for axis in rows], *[y.shape[axis] for axis in columns])
    return apply(RESHAPE, matmul(grouped(x, rows, left), grouped(y, right, columns)), shape=shape)


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(x1) * x2` along `axis`, which is counted in each tensor. The other axes broadcast."""
    x, y = promoted("vecdot", x1, x2)
    dtype, shapes = x.dtype, (x.shape, y.shape)
    x, y = (z if as_axis("vecdot", axis, z.ndim) == z.ndim - 1 else moveaxis(z, axis, -1) for z in (x, y))
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"vecdot: axis {axis} must be equally long in the shapes {shapes[0]} and {shapes[1]}.")
    broadcast("vecdot", x.shape, y.shape)
    wide = dtypes.accumulator(dtype)
    terms = in_dtype(conj(x) if dtype.kind == "c" else x, wide) * in_dtype(y, wide)
    return cast(sum(terms, -1, dtype=wide), dtype)
