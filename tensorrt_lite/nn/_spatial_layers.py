"""The layers that slide a window: convolution and pooling."""

import math
from collections.abc import Sequence

from tensorrt_lite._base.arguments import as_count
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite.errors import ArgumentError
from tensorrt_lite.nn import init
from tensorrt_lite.nn._convolution import Sizes, conv, conv_transpose, convolution_padding, per_axis
from tensorrt_lite.nn._module import Module
from tensorrt_lite.nn._pooling import adaptive_avg_pool, avg_pool, max_pool


class _Spatial(Module):
    _rank: int

    def _sizes(self, what: str, given: Sizes, lowest: int = 1) -> Shape:
        return per_axis(type(self).__name__, what, given, self._rank, lowest)[-self._rank :]


class _Filters(_Spatial):
    def _create(self, channels: Shape, kernel_size: Sizes, groups: int, bias: bool, is_transposed: bool) -> None:
        name = type(self).__name__
        self.in_channels = as_count(name, "in_channels", channels[0])
        self.out_channels = as_count(name, "out_channels", channels[1])
        self.groups = as_count(name, "groups", groups)
        self.kernel_size = self._sizes("kernel_size", kernel_size)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ArgumentError(f"{name}: in_channels and out_channels must be multiples of {groups=}, got {channels}.")
        outer, inner = (self.in_channels, self.out_channels)[:: 1 if is_transposed else -1]
        shape = (outer, inner // self.groups, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = Variable(init.uniform(shape, -bound, bound))
        self.bias = Variable(init.uniform(self.out_channels, -bound, bound)) if bias else None


class _Conv(_Filters):
    @entry_point
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        bias: bool = True,
    ) -> None:
        self.stride, self.dilation = self._sizes("stride", stride), self._sizes("dilation", dilation)
        before, _ = convolution_padding(type(self).__name__, padding, (1, *self.stride)[-2:], (1, 1), self._rank)
        self.padding = padding if isinstance(padding, str) else before[-self._rank :]
        self._create((in_channels, out_channels), kernel_size, groups, bias, is_transposed=False)

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        return conv(self._rank, x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class _ConvTranspose(_Filters):
    @entry_point
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        *,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        self.stride, self.dilation = self._sizes("stride", stride), self._sizes("dilation", dilation)
        self.padding = self._sizes("padding", padding, 0)
        self.output_padding = self._sizes("output_padding", output_padding, 0)
        self._create((in_channels, out_channels), kernel_size, groups, bias, is_transposed=True)

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        geometry = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return conv_transpose(self._rank, x, self.weight, self.bias, *geometry)


class _Pool(_Spatial):
    def _set_windows(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        self.kernel_size = self._sizes("kernel_size", kernel_size)
        self.stride = self._sizes("stride", kernel_size if stride is None else stride)
        self.padding, self.ceil_mode = self._sizes("padding", padding, 0), ceil_mode


class _MaxPool(_Pool):
    @entry_point
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._set_windows(kernel_size, stride, padding, ceil_mode)
        self.dilation = self._sizes("dilation", dilation)

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        windows = (self.kernel_size, self.stride, self.padding, self.dilation)
        return max_pool(self._rank, x, *windows, ceil_mode=self.ceil_mode)


class _AvgPool(_Pool):
    @entry_point
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._set_windows(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        windows = (self.kernel_size, self.stride, self.padding)
        return avg_pool(self._rank, x, *windows, ceil_mode=self.ceil_mode, count_include_pad=self.count_include_pad)


class _AdaptiveAvgPool(_Spatial):
    @entry_point
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = tuple(output_size) if isinstance(output_size, Sequence) else output_size

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        return adaptive_avg_pool(self._rank, x, self.output_size)


class Conv1d(_Conv):
    """`conv1d` as a layer. Weight and bias start uniform within `1 / sqrt(weight[0].size)` of 0."""

    _rank = 1


class Conv2d(_Conv):
    """`conv2d` as a layer. Weight and bias start uniform within `1 / sqrt(weight[0].size)` of 0."""

    _rank = 2


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` as a layer. Its parameters start as a convolution's do."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` as a layer. Its parameters start as a convolution's do."""

    _rank = 2


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _rank = 2


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _rank = 2


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    _rank = 2
