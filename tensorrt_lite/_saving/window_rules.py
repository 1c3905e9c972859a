"""The rules of convolution and pooling."""

from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ops.nn.convolution import MAX_STEP
from tensorrt_lite._saving.fields import need
from tensorrt_lite._saving.rules import need_one_dtype, rule


def _need_geometry(lengths: Shape, padding: Shape, *steps: Shape) -> None:
    need(all(len(pair) == 2 for pair in (lengths, padding, *steps)), "its params should be pairs")
    is_sound = all(1 <= step <= MAX_STEP for pair in steps for step in pair)
    need(is_sound, f"its windows' sizes and steps should be from 1 to {MAX_STEP}, got {steps}")


@rule("convolve")
def _convolve(
    x: Symbol,
    weight: Symbol,
    *,
    lengths: Shape,
    stride: Shape,
    dilation: Shape,
    padding: Shape,
    spacing: Shape,
    tf32: bool,
) -> None:
    fits = len(x.shape) == len(weight.shape) == 5 and x.shape[1:3] == (weight.shape[0], weight.shape[2])
    need(fits, f"{describe(weight)} holds no filters for {describe(x)}")
    need(0 not in (*lengths, *x.shape[3:], *weight.shape[3:]), "its images and filters need a height and a width")
    need_one_dtype(x, weight)
    _need_geometry(lengths, padding, stride, dilation, spacing)


@rule("max_pool")
def _max_pool(x: Symbol, *, lengths: Shape, taps: Shape, stride: Shape, dilation: Shape, padding: Shape) -> None:
    need(len(x.shape) >= 2, f"{describe(x)} has no height and width")
    _need_geometry(lengths, padding, taps, stride, dilation)
    need(all(0 <= by <= n // 2 for by, n in zip(padding, taps, strict=True)), "its padding exceeds half a window")


def _pooling_derivative(name: str, *, takes_pooled: bool) -> None:
    @rule(name)
    def check(
        x: Symbol, values: Symbol, *, lengths: Shape, taps: Shape, stride: Shape, dilation: Shape, padding: Shape
    ) -> None:
        _max_pool(x, lengths=lengths, taps=taps, stride=stride, dilation=dilation, padding=padding)
        shape = (*x.shape[:-2], *lengths) if takes_pooled else x.shape
        need(values.shape == shape, f"expected values of shape {shape}, got {describe(values)}")
        need_one_dtype(x, values)


_pooling_derivative("max_pick", takes_pooled=False)
_pooling_derivative("max_unpool", takes_pooled=True)
