"""Max and average pooling, in PyTorch's layout."""

import math
from collections.abc import Sequence

import numpy as np

from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import full, home_of
from tensorrt_lite._ops.elementwise.arithmetic import divide
from tensorrt_lite._ops.elementwise.logic import cast, keep_where
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.nn.convolution import CONVOLVE
from tensorrt_lite._ops.nn.pooling import MAX_POOL
from tensorrt_lite._ops.shape.shaping import BROADCAST, RESHAPE
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import ArgumentError, DTypeError
from tensorrt_lite.nn._convolution import Sizes, check_output, image_size, in_1d_and_2d, per_axis, reach_of
from tensorrt_lite.nn._functions import widened


def _windows(
    name: str, rank: int, x: Tensor, taps: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Shape, Params]:
    """The height and width of `x`, and the geometry of its windows."""
    size, stride = image_size(name, x, rank), taps if stride is None else stride
    taps, stride = per_axis(name, "kernel_size", taps, rank), per_axis(name, "stride", stride, rank)
    padding, dilation = per_axis(name, "padding", padding, rank, 0), per_axis(name, "dilation", dilation, rank)
    if any(2 * by > n for by, n in zip(padding, taps, strict=True)):
        raise ArgumentError(f"{name}: padding must be at most half the kernel {taps[-rank:]}, got {padding[-rank:]}.")
    lengths = []
    for length, reach, step, by in zip(size, reach_of(taps, dilation), stride, padding, strict=True):
        last = (length + 2 * by - reach + (step - 1 if ceil_mode else 0)) // step
        # A window that rounding up would start past the input is left out.
        lengths.append(last if ceil_mode and last * step >= length + by else last + 1)
    check_output(name, x, tuple(lengths), rank)
    return size, {"lengths": tuple(lengths), "taps": taps, "stride": stride, "dilation": dilation, "padding": padding}


def max_pool(
    rank: int,
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest element of each window of (batch, channels, height, width). The stride defaults to the kernel.

    A NaN wins. Of equal elements, the first gets the gradient. `ceil_mode` keeps a last window that sticks out.
    """
    name, x = f"max_pool{rank}d", as_tensor(x)
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real numbers, got {x.dtype}.")
    size, geometry = _windows(name, rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    peaks = apply(MAX_POOL, apply(RESHAPE, x, shape=(*x.shape[:-rank], *size)), **geometry)
    return apply(RESHAPE, peaks, shape=(*x.shape[:-rank], *peaks.shape[-rank:]))


def avg_pool(
    rank: int,
    x: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of (batch, channels, height, width). The padding counts as zeros, unless told not to."""
    name = f"avg_pool{rank}d"
    x, dtype = widened(name, x)
    size, geometry = _windows(name, rank, x, kernel_size, stride, padding, 1, ceil_mode)
    taps, planes = geometry.pop("taps"), math.prod(x.shape[:-rank])
    # Each plane is a group, with one filter of ones.
    images = apply(RESHAPE, x, shape=(1, planes, 1, *size))
    ones = apply(BROADCAST, full((), 1, dtype=x.dtype, device=home_of(x)), shape=(planes, 1, 1, *taps))
    totals = apply(CONVOLVE, images, ones, spacing=(1, 1), tf32=False, **geometry)
    counts = []
    for axis, (length, by) in enumerate(zip(size, geometry["padding"], strict=True)):
        starts = np.arange(geometry["lengths"][axis]) * geometry["stride"][axis] - by
        margin = by if count_include_pad else 0
        counts.append(np.minimum(starts + taps[axis], length + margin) - np.maximum(starts, -margin))
    means = totals / np.outer(*counts).astype(x.dtype)
    return cast(apply(RESHAPE, means, shape=(*x.shape[:-rank], *means.shape[-rank:])), dtype)


def _adaptive_means(x: Tensor, axis: int, count: int) -> Tensor:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if length % count == 0:
        return reductions.mean(apply(RESHAPE, x, shape=(*before, count, length // count, *after)), axis + 1)
    windows = np.arange(count)[:, None]
    starts, ends = windows * length // count, -(-(windows + 1) * length // count)
    positions = starts + np.arange((ends - starts).max())
    parts = apply(GATHER, x, np.minimum(positions, ends - 1), axis=axis)
    is_inside = (positions < ends).reshape(*positions.shape, *[1] * len(after))
    return divide(reductions.sum(keep_where(is_inside, parts), axis + 1), is_inside.sum(1).astype(x.dtype))


def adaptive_avg_pool(rank: int, x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of as many windows as `output_size` says, spread evenly. None keeps the input's length."""
    name = f"adaptive_avg_pool{rank}d"
    x, dtype = widened(name, x)
    size = image_size(name, x, rank)[-rank:]
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        output_size = [length if n is None else n for n, length in zip(output_size, size, strict=True)]
    counts = per_axis(name, "output_size", output_size, rank)[-rank:]  # type: ignore[arg-type]
    if max(counts) == 1:
        return cast(reductions.mean(x, tuple(range(-rank, 0)), keepdims=True), dtype)
    for axis, count in enumerate(counts, start=x.ndim - rank):
        x = _adaptive_means(x, axis, count)
    return cast(x, dtype)


max_pool1d, max_pool2d = in_1d_and_2d(max_pool)
avg_pool1d, avg_pool2d = in_1d_and_2d(avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d = in_1d_and_2d(adaptive_avg_pool)
