"""Running sums and products along an axis, and the derivatives of products.

First derivatives come from kernels that keep the whole range of a dtype. Those divide by the elements, whose own
derivatives would cancel at small ones and fail at zeros, so higher orders come from the polynomials here.
"""

from collections.abc import Callable
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast, replace_axis
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import ALONG_AXES, LINEAR, Op, example
from tensorrt_lite._core.schema import AXIS, one_dtype, require
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.arithmetic import conjugated
from tensorrt_lite._ops.gradient_control import with_derivatives_of
from tensorrt_lite._ops.shape.shaping import SLICE, concat, flip, window_along
from tensorrt_lite._ops.statistics import cumulative_kernels
from tensorrt_lite.errors import DTypeError


def _shifted(x: Tensor, axis: int, by: int, fill: int) -> Tensor:
    """`x` moved `by` places along `axis`, with `fill` in the places that this leaves."""
    gap = min(abs(by), x.shape[axis])
    kept = apply(SLICE, x, window=window_along(x.shape, axis, 0 if by > 0 else gap, x.shape[axis] - gap))
    filler = full(replace_axis(x.shape, axis, gap), fill, dtype=x.dtype, device=x.device)
    return concat([filler, kept] if by > 0 else [kept, filler], axis=axis)


def _recurrence(total: Tensor, factor: Tensor, axis: int, direction: int) -> Tensor:
    """Solve y[i] = total[i] + factor[i] * y[i - direction] by doubling, which never divides by an element."""
    reach = 1
    while reach < total.shape[axis]:
        total = total + factor * _shifted(total, axis, direction * reach, fill=0)
        factor = factor * _shifted(factor, axis, direction * reach, fill=0)
        reach *= 2
    return total


def _product_before(x: Tensor, axis: int) -> Tensor:
    return apply(CUMPROD, _shifted(x, axis, 1, fill=1), axis=axis)


def _derivative(name: str, polynomial: Callable[[Tensor, Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def infer(weights: Shaped, x: Shaped, *, axis: int) -> Spec:
        if not dtypes.is_differentiable(one_dtype(weights, x)):
            raise DTypeError(f"{name} is not defined for {x.dtype}.")
        require(len(weights.shape) == len(x.shape), "expected inputs of one rank")
        return Spec(broadcast(name, weights.shape, x.shape), x.dtype)

    op = Op(
        name,
        inputs="weights x",
        params={"axis": AXIS},
        infer=infer,
        kernel=getattr(cumulative_kernels, name),
        batch=ALONG_AXES,
        examples=[example((2, 5), (2, 5), axis=1)],
    )
    return lambda weights, x, axis: with_derivatives_of(
        lambda: polynomial(weights, x, axis), lambda *operands: apply(op, *operands, axis=axis), weights, x
    )


# `weights` times the product of the other elements.
prod_slopes = _derivative(
    "prod_slopes",
    lambda w, x, axis: w * (_product_before(x, axis) * flip(_product_before(flip(x, axis=axis), axis), axis=axis)),
)
_cumprod_gradient = _derivative(
    "cumprod_gradient",
    lambda g, x, axis: _recurrence(g, _shifted(x, axis, -1, fill=0), axis, -1) * _product_before(x, axis),
)
_cumprod_tangent = _derivative(
    "cumprod_tangent", lambda t, x, axis: _recurrence(t * _product_before(x, axis), x, axis, 1)
)


def _running(name: str, vjp: Any, jvp: Any) -> Op:
    def kernel(xp: Any, x: Any, *, axis: int) -> Any:
        return getattr(xp, name)(x, axis=axis, dtype=dtypes.accumulator(x.dtype)).astype(x.dtype, copy=False)

    return Op(
        name,
        params={"axis": AXIS},
        kernel=kernel,
        vjp=[vjp],
        jvp=jvp,
        batch=ALONG_AXES,
        examples=[example((2, 5), axis=1), example((0, 2), axis=0)],
    )


CUMSUM: Op = _running("cumsum", lambda g, axis: flip(apply(CUMSUM, flip(g, axis=axis), axis=axis), axis=axis), LINEAR)
CUMPROD: Op = _running(
    "cumprod",
    lambda g, x, axis: _cumprod_gradient(g, conjugated(x), axis),
    [lambda t, x, axis: _cumprod_tangent(t, x, axis)],
)
