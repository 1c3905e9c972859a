"""Running sums and products along an axis, and the derivatives of products.

A product of some of the elements may overflow or underflow although no result or derivative does. So the kernels of
first derivatives, which work along the last axis, scale the elements by powers of two until every such product is
near 1, and put the powers back at the end. A CPU first tries the plain formula, since its flags tell for free whether
that went wrong. These kernels divide by the elements, whose own derivatives would cancel at small ones and fail at
zeros, so higher orders come from polynomials.
"""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast, replace_axis
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import ALONG_AXES, LINEAR, Op, Rule, example
from tensorrt_lite._core.schema import AXIS, one_dtype, require
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.arithmetic import conjugated
from tensorrt_lite._ops.gradient_control import with_derivatives_of
from tensorrt_lite._ops.shape.shaping import SLICE, concat, flip, window_along
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError

Formula: TypeAlias = Callable[[ModuleType, Array, Array], Array]

# The exponents that one sum of doubles takes. Three such bands hold every term that can reach a derivative.
_BAND = 1400


def _ldexp(xp: ModuleType, x: Array, exponents: Array) -> Array:
    exponents = xp.minimum(xp.maximum(exponents, -3 * _BAND), 3 * _BAND).astype(np.int32)
    if x.dtype.kind != "c":
        return xp.ldexp(x, exponents)
    result = xp.empty(x.shape, x.dtype)
    result.real[...], result.imag[...] = xp.ldexp(x.real, exponents), xp.ldexp(x.imag, exponents)
    return result


def _digits(xp: ModuleType, x: Array) -> Array:
    digits = xp.log2(xp.abs(x))
    return xp.where(xp.isfinite(digits), digits, 0.0)


def _before(xp: ModuleType, x: Array, first: int) -> Array:
    """What comes before each element."""
    return xp.concatenate([xp.full((*x.shape[:-1], 1), first, x.dtype), x[..., :-1]], axis=-1)


def _from_end(xp: ModuleType, x: Array) -> Array:
    return xp.cumsum(x[..., ::-1], axis=-1)[..., ::-1]


def _balanced(xp: ModuleType, x: Array) -> tuple[Array, Array, Array]:
    """Factors and exponents for the elements, and the exponents of their running products."""
    levels = xp.rint(xp.cumsum(_digits(xp, x), axis=-1))
    steps = levels - _before(xp, levels, 0)
    return _ldexp(xp, x, -steps), steps, levels


def _split(xp: ModuleType, x: Array) -> tuple[Array, Array]:
    exponents = xp.rint(_digits(xp, x))
    return _ldexp(xp, x, -exponents), exponents


def _in_bands(xp: ModuleType, total: Callable[[Array], Array], terms: Array, exponents: Array, shift: Array) -> Array:
    """`ldexp(total(ldexp(terms, exponents)), shift)` for a linear `total`, with no limit on the range between."""
    bands = xp.minimum(xp.maximum(xp.rint(exponents / _BAND), -1), 1)
    near = _ldexp(xp, terms, exponents - _BAND * bands)
    parts = [k for k in (-1, 0, 1) if not k or xp is not np or (bands == k).any()]
    return sum(_ldexp(xp, total(xp.where(bands == k, near, 0.0)), shift + _BAND * k) for k in parts)


def _gap(xp: ModuleType, x: Array) -> tuple[Array, Array, Array]:
    """The first element of each row that is 0 or not finite: where it is, what lies from there on, and its value."""
    is_odd = (x == 0) | ~xp.isfinite(x)
    count = xp.cumsum(is_odd, axis=-1, dtype=np.int64)
    is_gap = is_odd & (count == 1)
    return is_gap, count > 0, xp.where(is_gap, x, 0.0).sum(axis=-1, keepdims=True)


def _others(xp: ModuleType, weights: Array, x: Array) -> Array:
    # From both sides, since dividing by an element fails at zero.
    left, right = (xp.cumprod(_before(xp, part, 1), axis=-1) for part in (x, x[..., ::-1]))
    return weights * (left * right[..., ::-1])


def _scaled_others(xp: ModuleType, weights: Array, x: Array) -> Array:
    (factors, steps, levels), (weights, exponents) = _balanced(xp, x), _split(xp, weights)
    return _ldexp(xp, _others(xp, weights, factors), exponents + levels[..., -1:] - steps)


def _gradient(xp: ModuleType, g: Array, x: Array) -> Array:
    return _from_end(xp, g * xp.cumprod(x, axis=-1)) / x


def _scaled_gradient(xp: ModuleType, g: Array, x: Array) -> Array:
    is_gap, is_late, gap = _gap(xp, x)
    (factors, steps, levels), (weights, exponents) = _balanced(xp, xp.where(is_gap, 1.0, x)), _split(xp, g)
    terms, exponents = xp.where(g != 0, weights * xp.cumprod(factors, axis=-1), 0.0), exponents + levels
    early, late = xp.where(is_late, 0.0, terms), xp.where(is_late, terms, 0.0)
    quotients = _in_bands(xp, lambda part: _from_end(xp, part) / factors, early, exponents, -steps)
    # The products from the gap on are 0, or else not finite.
    beyond = xp.where(late != 0, late * gap, 0.0).sum(axis=-1, keepdims=True)
    at_gap = _ldexp(xp, late, exponents).sum(axis=-1, keepdims=True)
    return xp.where(is_gap, at_gap, xp.where(is_late, 0.0, quotients) + beyond)


def _tangent(xp: ModuleType, t: Array, x: Array) -> Array:
    return xp.cumsum(t / x, axis=-1) * xp.cumprod(x, axis=-1)


def _scaled_tangent(xp: ModuleType, t: Array, x: Array) -> Array:
    is_gap, is_late, gap = _gap(xp, x)
    (factors, steps, levels), (weights, exponents) = _balanced(xp, xp.where(is_gap, 1.0, x)), _split(xp, t)
    products, terms = xp.cumprod(factors, axis=-1), xp.where(is_late, 0.0, weights / factors)
    early = _in_bands(xp, lambda part: xp.cumsum(part, axis=-1) * products, terms, exponents - steps, levels)
    of_gap = xp.where(is_gap, t, 0.0).sum(axis=-1, keepdims=True)
    of_others = xp.where(xp.cumsum((t != 0) & ~is_gap, axis=-1, dtype=np.int64) > 0, products * gap * 0, 0.0)
    return xp.where(is_late, xp.where(of_gap != 0, _ldexp(xp, of_gap * products, levels), 0.0) + of_others, early)


def _kernel(plain: Formula, scaled: Formula) -> Callable[..., Array]:
    def kernel(xp: ModuleType, weights: Array, x: Array, *, axis: int) -> Array:
        def compute(formula: Formula, dtype: dtypes.DType) -> Array:
            parts = [xp.broadcast_to(part.astype(dtype, copy=False), shape).swapaxes(axis, -1) for part in (weights, x)]
            return formula(xp, *parts).swapaxes(axis, -1)

        shape = np.broadcast_shapes(weights.shape, x.shape)
        if 0 in shape:
            return xp.zeros(shape, x.dtype)
        if xp is np:
            with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
                if np.isfinite(result := compute(plain, dtypes.accumulator(x.dtype))).all():
                    return result.astype(x.dtype, copy=False)
        return compute(scaled, np.promote_types(x.dtype, dtypes.float64)).astype(x.dtype, copy=False)

    return kernel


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


def _derivative(name: str, kernel: Rule, polynomial: Callable[[Tensor, Tensor, int], Tensor]) -> Callable[..., Tensor]:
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
        kernel=kernel,
        batch=ALONG_AXES,
        examples=[example((2, 5), (2, 5), axis=1)],
    )
    return lambda weights, x, axis: with_derivatives_of(
        lambda: polynomial(weights, x, axis), lambda *operands: apply(op, *operands, axis=axis), weights, x
    )


# `weights` times the product of the other elements.
prod_slopes = _derivative(
    "prod_slopes",
    _kernel(_others, _scaled_others),
    lambda w, x, axis: w * (_product_before(x, axis) * flip(_product_before(flip(x, axis=axis), axis), axis=axis)),
)
_cumprod_gradient = _derivative(
    "cumprod_gradient",
    _kernel(_gradient, _scaled_gradient),
    lambda g, x, axis: _recurrence(g, _shifted(x, axis, -1, fill=0), axis, -1) * _product_before(x, axis),
)
_cumprod_tangent = _derivative(
    "cumprod_tangent",
    _kernel(_tangent, _scaled_tangent),
    lambda t, x, axis: _recurrence(t * _product_before(x, axis), x, axis, 1),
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
