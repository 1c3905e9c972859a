"""Convolution and transposed convolution, in PyTorch's layout."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeAlias

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.arguments import as_count
from tensorrt_lite._base.shapes import Shape, as_integers
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.inspection import in_dtype, promoted
from tensorrt_lite._ops.nn.convolution import CONVOLVE, MAX_STEP, transposed
from tensorrt_lite._ops.shape.shaping import RESHAPE
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError

# One integer for every spatial axis, or one for each.
Sizes: TypeAlias = int | Sequence[int]
Arguments = ParamSpec("Arguments")

_AXES = {1: "length", 2: "height, width"}


def in_1d_and_2d(function: Callable[Concatenate[int, Arguments], Tensor]) -> list[Callable[Arguments, Tensor]]:
    """The public forms of a function whose first argument is the number of spatial axes. Its docstring is the 2d's."""

    def of_rank(rank: int, doc: str | None) -> Callable[Arguments, Tensor]:
        def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
            return function(rank, *args, **kwargs)

        public.__name__, public.__doc__ = f"{function.__name__}{rank}d", doc
        vars(public)["__signature__"] = inspect.signature(functools.partial(function, rank))
        return public

    return [of_rank(1, f"`{function.__name__}2d` for (batch, channels, length)."), of_rank(2, function.__doc__)]


def per_axis(name: str, what: str, given: Sizes, rank: int, lowest: int = 1) -> Shape:
    """A height and a width. A signal is an image of one row, so its height is `lowest`."""
    sizes = as_integers(name, given)
    if len(sizes) not in (1, rank) or not all(lowest <= size <= MAX_STEP for size in sizes):
        raise ArgumentError(
            f"{name}: expected {what} as one integer{' or two' * (rank - 1)} from {lowest} to {MAX_STEP}, "
            f"got {given!r}."
        )
    return (lowest if rank == 1 else sizes[0], sizes[-1])


def image_size(name: str, x: Tensor, rank: int) -> Shape:
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank:]:
        raise ShapeError(
            f"{name}: expected (batch, channels, {_AXES[rank]}), with or without the batch, and with at least one "
            f"pixel; got shape {x.shape}."
        )
    return (1, *x.shape[-rank:])[-2:]


def check_output(name: str, x: Tensor, lengths: Shape, rank: int) -> None:
    if min(lengths) < 1:
        raise ShapeError(
            f"{name}: an input of shape {x.shape} is too small for this kernel, dilation and padding: the output's "
            f"size would be {lengths[-rank:]}."
        )


def convolution_padding(name: str, padding: Sizes | str, stride: Shape, reach: Shape, rank: int) -> tuple[Shape, Shape]:
    """The zeros before each axis, and those at both of its ends together."""
    if not isinstance(padding, str):
        before = per_axis(name, "padding", padding, rank, 0)
        return before, tuple(2 * by for by in before)
    if padding not in ("same", "valid"):
        raise ArgumentError(f"{name}: expected padding as integers, 'same' or 'valid', got {padding!r}.")
    if padding == "same" and stride != (1, 1):
        raise ArgumentError(f"{name}: padding 'same' needs a stride of 1, got {stride[-rank:]}. Give it as integers.")
    total = tuple(n - 1 if padding == "same" else 0 for n in reach)
    return tuple(by // 2 for by in total), total


def reach_of(taps: Shape, dilation: Shape) -> Shape:
    return tuple((n - 1) * step + 1 for n, step in zip(taps, dilation, strict=True))


def _operands(
    name: str, rank: int, x: TensorLike, weight: TensorLike, groups: int, is_transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in the dtype to compute in, and the two operands of the primitive."""
    x, weight = promoted(name, x, weight)
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real numbers, got {x.dtype}.")
    if not dtypes.is_float(x.dtype):
        x, weight = in_dtype(x, dtypes.float64), in_dtype(weight, dtypes.float64)
    size, groups = image_size(name, x, rank), as_count(name, "groups", groups)
    channels = x.shape[-rank - 1]
    is_whole = weight.ndim == rank + 2 and weight.size and weight.shape[0] % groups == 0
    if not is_whole or channels != (weight.shape[0] if is_transposed else weight.shape[1] * groups):
        layout = "in_channels, out_channels / groups" if is_transposed else "out_channels, in_channels / groups"
        raise ShapeError(
            f"{name}: expected a weight of ({layout}, {_AXES[rank]}), with in_channels={channels} for an input of "
            f"shape {x.shape}, and channels that divide into groups={groups}; got shape {weight.shape}."
        )
    images = (x.shape[0] if x.ndim > rank + 1 else 1, groups, channels // groups, *size)
    filters = (groups, weight.shape[0] // groups, weight.shape[1], *(1, *weight.shape[2:])[-2:])
    return x, apply(RESHAPE, x, shape=images), apply(RESHAPE, weight, shape=filters)


def _with_bias(name: str, rank: int, x: Tensor, result: Tensor, bias: TensorLike) -> Tensor:
    channels = result.shape[1] * result.shape[2]
    result = apply(RESHAPE, result, shape=(*x.shape[: -rank - 1], channels, *result.shape[-rank:]))
    if bias is None:
        return result
    if (bias := as_tensor(bias)).shape != (channels,):
        raise ShapeError(f"{name}: expected a bias of shape ({channels},), one for each filter, got {bias.shape}.")
    return result + apply(RESHAPE, bias, shape=(channels, *[1] * rank))


def conv(
    rank: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters of (out_channels, in_channels / groups, height, width) over (batch, in_channels, height, width).

    The filters are not flipped. `padding` counts the zeros at each end, or is "same" or "valid".
    """
    name = f"conv{rank}d"
    x, images, filters = _operands(name, rank, x, weight, groups, is_transposed=False)
    stride, dilation = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    reach = reach_of(filters.shape[3:], dilation)
    before, total = convolution_padding(name, padding, stride, reach, rank)
    lengths = tuple((images.shape[3 + i] + total[i] - reach[i]) // stride[i] + 1 for i in (0, 1))
    check_output(name, x, lengths, rank)
    geometry: Params = {"lengths": lengths, "stride": stride, "dilation": dilation, "padding": before}
    result = apply(CONVOLVE, images, filters, spacing=(1, 1), tf32=current_scope().settings.tf32, **geometry)
    return _with_bias(name, rank, x, result, bias)


def conv_transpose(
    rank: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a weight of (in_channels, out_channels / groups, height, width).

    A strided `conv2d` takes several sizes to one. `output_padding` says which of them to return to.
    """
    name = f"conv_transpose{rank}d"
    x, images, filters = _operands(name, rank, x, weight, groups, is_transposed=True)
    stride, dilation = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    padding = per_axis(name, "padding", padding, rank, 0)
    extra = per_axis(name, "output_padding", output_padding, rank, 0)
    if any(extra[i] >= max(stride[i], dilation[i]) for i in (0, 1)):
        raise ArgumentError(
            f"{name}: output_padding must be less than the stride {stride[-rank:]} or the dilation "
            f"{dilation[-rank:]}, got {output_padding!r}."
        )
    reach = reach_of(filters.shape[3:], dilation)
    lengths = tuple((images.shape[3 + i] - 1) * stride[i] + reach[i] - 2 * padding[i] + extra[i] for i in (0, 1))
    check_output(name, x, lengths, rank)
    geometry = {"lengths": lengths, "stride": stride, "dilation": dilation, "padding": padding, "spacing": (1, 1)}
    return _with_bias(name, rank, x, transposed(images, filters, tf32=current_scope().settings.tf32, **geometry), bias)


conv1d, conv2d = in_1d_and_2d(conv)
conv_transpose1d, conv_transpose2d = in_1d_and_2d(conv_transpose)
