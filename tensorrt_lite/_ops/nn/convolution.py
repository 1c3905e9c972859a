"""The convolution primitive. Transposed convolution and both gradients are the same op with other params."""

from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Example, Op
from tensorrt_lite._core.schema import COUNT, FLAG, INTEGER, between, one_dtype, require, tuple_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import conjugated
from tensorrt_lite._ops.linalg.products import grouped
from tensorrt_lite._ops.nn.convolution_kernels import convolve
from tensorrt_lite._ops.shape.shaping import PERMUTE, RESHAPE, SLICE
from tensorrt_lite.errors import DTypeError

# The largest stride, dilation or window, which keeps positions far from overflow.
MAX_STEP = 1 << 24
STEPS = tuple_of(between(1, MAX_STEP), f"two integers from 1 to {MAX_STEP}", count=2)
_SCHEMA = {
    "lengths": tuple_of(COUNT.where("a length", lambda length, *_: length), "a height and a width", count=2),
    "stride": STEPS,
    "dilation": STEPS,
    "padding": tuple_of(INTEGER, "two integers", count=2),
    "spacing": STEPS,
    "tf32": FLAG,
}


def _infer(x: Shaped, weight: Shaped, *, lengths: Shape, **_: Any) -> Spec:
    if not dtypes.is_differentiable(x.dtype):
        raise DTypeError(f"convolve: expected floats, got {x.dtype}.")
    fits = len(x.shape) == len(weight.shape) == 5 and x.shape[1:3] == (weight.shape[0], weight.shape[2])
    require(fits and 0 not in (*x.shape[3:], *weight.shape[3:]), "{} holds no filters for {}", weight, x)
    return Spec((*x.shape[:2], weight.shape[1], *lengths), one_dtype(x, weight))


def transposed(x: Tensor, weight: Tensor, *, stride: Shape, padding: Shape, spacing: Shape, **params: Any) -> Tensor:
    """The transpose of the convolution that takes images of `lengths` to ones like `x`."""
    dilation = params["dilation"]
    window = tuple((n - 1, n, -1) if axis > 2 else (0, n, 1) for axis, n in enumerate(weight.shape))
    flipped = apply(PERMUTE, apply(SLICE, weight, window=window), order=(0, 2, 1, 3, 4))
    padding = tuple((n - 1) * step - by for n, step, by in zip(weight.shape[3:], dilation, padding, strict=True))
    return apply(CONVOLVE, x, flipped, **params, stride=spacing, padding=padding, spacing=stride)


def _weight_gradient(g: Tensor, x: Tensor, *, stride: Shape, dilation: Shape, **params: Any) -> Tensor:
    """Each channel is an image whose channels are the batch, and `g` holds the filters."""
    images, filters = apply(PERMUTE, x, order=(2, 1, 0, 3, 4)), apply(PERMUTE, g, order=(1, 2, 0, 3, 4))
    gradient = apply(CONVOLVE, images, filters, stride=dilation, dilation=stride, **params)
    return apply(PERMUTE, gradient, order=(1, 2, 0, 3, 4))


def _batch(x: Tensor, weight: Tensor, **params: Any) -> Tensor:
    # The batch joins the images, the filters or the groups: the result's axes 0, 2 and 1.
    axis, size = (0, x.shape[0]) if weight.shape[0] == 1 else (2 if x.shape[0] == 1 else 1, weight.shape[0])
    images = grouped(x, *([[1], [0, 2]] if axis == 1 else [[0, 1], [2]]), [3], [4], [5])
    filters = grouped(weight, *([[1], [0, 2]] if axis == 2 else [[0, 1], [2]]), [3], [4], [5])
    shape = (*x.shape[1:3], weight.shape[2], *params["lengths"])
    result = apply(RESHAPE, apply(CONVOLVE, images, filters, **params), shape=(*shape[:axis], size, *shape[axis:]))
    return apply(PERMUTE, result, order=(axis, *range(axis), *range(axis + 1, 6)))


def _example(x: Shape, weight: Shape, *geometry: Shape) -> Example:
    return Example((x, weight), dict(zip(_SCHEMA, (*geometry, False), strict=True)))


# `x` is (images, groups, channels, height, width), and `weight` (groups, filters, channels, height, width), of one
# dtype. The result is (images, groups, filters, *lengths). Along each of the last two axes, the elements of `x` lie
# `spacing` apart amid zeros, and output `i` reads position `i * stride + k * dilation - padding` with tap `k`.
CONVOLVE: Op = Op(
    "convolve",
    inputs="x weight",
    params=_SCHEMA,
    infer=_infer,
    kernel=convolve,
    vjp=[
        lambda g, weight, like, params: transposed(g, conjugated(weight), **params | {"lengths": like.shape[3:]}),
        lambda g, x, like, params: _weight_gradient(g, conjugated(x), **params | {"lengths": like.shape[3:]}),
    ],
    jvp=[
        lambda t, weight, params: apply(CONVOLVE, t, weight, **params),
        lambda t, x, params: apply(CONVOLVE, x, t, **params),
    ],
    batch=_batch,
    lower=lambda to, x, weight, **_: to.custom_call("convolve", x, weight, is_strided=True),
    examples=[
        _example((2, 2, 2, 4, 3), (2, 3, 2, 2, 3), (3, 2), (2, 1), (1, 2), (1, 1), (1, 2)),
        _example((0, 1, 2, 3, 3), (1, 2, 2, 2, 2), (2, 2), (1, 1), (1, 1), (0, 0), (1, 1)),
    ],
)
