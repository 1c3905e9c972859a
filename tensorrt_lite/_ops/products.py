"""Matrix products."""

import math
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast, last_two_swapped
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import Op, example
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.arithmetic import conj
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.shaping import PERMUTE, RESHAPE, unbatched, with_rank
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import ShapeError


def _infer(x: Shaped, y: Shaped, *, tf32: bool) -> Spec:
    batch = broadcast("matmul", x.shape[:-2], y.shape[:-2])
    return Spec((*batch, x.shape[-2], y.shape[-1]), x.dtype)


def _kernel(xp: ModuleType, x: Array, y: Array, *, tf32: bool) -> Array:
    if xp is not np and (product := xp.direct_matmul(x, y, tf32)) is not None:
        return product
    # NumPy has no fast product of halves, and CuPy no batched one.
    wide = dtypes.accumulator(x.dtype)
    return xp.matmul(x.astype(wide, copy=False), y.astype(wide, copy=False)).astype(x.dtype, copy=False)


def _adjoint(x: Tensor) -> Tensor:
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
    infer=_infer,
    kernel=_kernel,
    vjp=[
        lambda g, y, tf32: apply(MATMUL, g, _adjoint(y), tf32=tf32),
        lambda g, x, tf32: apply(MATMUL, _adjoint(x), g, tf32=tf32),
    ],
    jvp=[lambda t, y, tf32: apply(MATMUL, t, y, tf32=tf32), lambda t, x, tf32: apply(MATMUL, x, t, tf32=tf32)],
    batch=_batch,
    examples=[
        example(left, right, tf32=False)
        for left, right in [((3, 4), (4, 2)), ((2, 1, 3, 4), (3, 4, 2)), ((3, 2), (2, 1)), ((2, 0), (0, 3))]
    ],
)


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product. Leading axes broadcast, and a vector stands for a row or a column."""
    x, y = as_tensor(x1), as_tensor(x2)
    left, right = x.shape, y.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ShapeError(
            f"matmul: cannot multiply shapes {left} and {right}. The first one's last axis must be as long "
            "as the second one's last but one (or its only one). Is a transpose missing?"
        )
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
