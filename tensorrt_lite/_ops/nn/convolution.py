"""The convolution primitive. Transposed convolution and both gradients are the same op with other params."""

from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Example, Op, Params, example
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.arithmetic import conj
from tensorrt_lite._ops.linalg.products import grouped
from tensorrt_lite._ops.nn.convolution_kernels import convolve
from tensorrt_lite._ops.shape.shaping import PERMUTE, RESHAPE, SLICE
from tensorrt_lite.errors import DTypeError

# The largest stride, dilation or window, which keeps positions far from overflow.
MAX_STEP = 1 << 24


def _infer(x: Shaped, weight: Shaped, *, lengths: Shape, **_: Any) -> Spec:
    if not dtypes.is_differentiable(x.dtype):
        raise DTypeError(f"convolve: expected floats, got {x.dtype}.")
    return Spec((*x.shape[:2], weight.shape[1], *lengths), x.dtype)


def transposed(
    x: Tensor,
    weight: Tensor,
    *,
    lengths: Shape,
    stride: Shape,
    dilation: Shape,
    padding: Shape,
    spacing: Shape,
    tf32: bool,
) -> Tensor:
    """The transpose of the convolution that takes images of `lengths` to ones like `x`."""
    window = tuple((n - 1, n, -1) if axis > 2 else (0, n, 1) for axis, n in enumerate(weight.shape))
    flipped = apply(PERMUTE, apply(SLICE, weight, window=window), order=(0, 2, 1, 3, 4))
    padding = tuple((n - 1) * step - by for n, step, by in zip(weight.shape[3:], dilation, padding, strict=True))
    return apply(CONVOLVE, x, flipped, **_params(lengths, spacing, dilation, padding, stride, tf32))


def _conjugate(x: Tensor) -> Tensor:
    return conj(x) if x.dtype.kind == "c" else x


def _weight_gradient(g: Tensor, x: Tensor, *, stride: Shape, dilation: Shape, **params: Any) -> Tensor:
    """Each channel is an image whose channels are the batch, and `g` holds the filters."""
    images, filters = apply(PERMUTE, x, order=(2, 1, 0, 3, 4)), apply(PERMUTE, g, order=(1, 2, 0, 3, 4))
    gradient = apply(CONVOLVE, images, filters, stride=dilation, dilation=stride, **params)
    return apply(PERMUTE, gradient, order=(1, 2, 0, 3, 4))


def _params(*values: Any) -> Params:
    return dict(zip(("lengths", "stride", "dilation", "padding", "spacing", "tf32"), values, strict=True))


def _batch(x: Tensor, weight: Tensor, **params: Any) -> Tensor:
    # The batch joins the images, the filters or the groups: the result's axes 0, 2 and 1.
    axis, size = (0, x.shape[0]) if weight.shape[0] == 1 else (2 if x.shape[0] == 1 else 1, weight.shape[0])
    images = grouped(x, *([[1], [0, 2]] if axis == 1 else [[0, 1], [2]]), [3], [4], [5])
    filters = grouped(weight, *([[1], [0, 2]] if axis == 2 else [[0, 1], [2]]), [3], [4], [5])
    shape = (*x.shape[1:3], weight.shape[2], *params["lengths"])
    result = apply(RESHAPE, apply(CONVOLVE, images, filters, **params), shape=(*shape[:axis], size, *shape[axis:]))
    return apply(PERMUTE, result, order=(axis, *range(axis), *range(axis + 1, 6)))


def _example(x: Shape, weight: Shape, *geometry: Shape) -> Example:
    return example(x, weight, **_params(*geometry, False))


# `x` is (images, groups, channels, height, width), and `weight` (groups, filters, channels, height, width), of one
# dtype. The result is (images, groups, filters, *lengths). Along each of the last two axes, the elements of `x` lie
# `spacing` apart amid zeros, and output `i` reads position `i * stride + k * dilation - padding` with tap `k`.
CONVOLVE: Op = Op(
    "convolve",
    inputs="x weight",
    infer=_infer,
    kernel=convolve,
    vjp=[
        lambda g, weight, like, stride, dilation, padding, spacing, tf32: transposed(
            g, _conjugate(weight), **_params(like.shape[3:], stride, dilation, padding, spacing, tf32)
        ),
        lambda g, x, like, stride, dilation, padding, spacing, tf32: _weight_gradient(
            g, _conjugate(x), **_params(like.shape[3:], stride, dilation, padding, spacing, tf32)
        ),
    ],
    jvp=[
        lambda t, weight, lengths, stride, dilation, padding, spacing, tf32: apply(
            CONVOLVE, t, weight, **_params(lengths, stride, dilation, padding, spacing, tf32)
        ),
        lambda t, x, lengths, stride, dilation, padding, spacing, tf32: apply(
            CONVOLVE, x, t, **_params(lengths, stride, dilation, padding, spacing, tf32)
        ),
    ],
    batch=_batch,
    examples=[
        _example((2, 2, 2, 4, 3), (2, 3, 2, 2, 3), (3, 2), (2, 1), (1, 2), (1, 1), (1, 2)),
        _example((0, 1, 2, 3, 3), (1, 2, 2, 2, 2), (2, 2), (1, 1), (1, 1), (0, 0), (1, 1)),
    ],
)
