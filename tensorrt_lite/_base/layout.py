"""How the elements of a view are found in the buffer beneath it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorrt_lite._base.shapes import Shape

# For each axis: the first position, the number of positions, and the step.
Window: TypeAlias = tuple[tuple[int, int, int], ...]
# The elements from each position to the next, along each axis. None stands for C's order.
Strides: TypeAlias = tuple[int, ...] | None


class Axis(NamedTuple):
    """Position `i` lies `((i + shift) % length) * stride` elements along the buffer."""

    length: int
    stride: int
    shift: int = 0


_UNIT = Axis(1, 0)


class Layout(NamedTuple):
    """A method returns None where its result cannot be had without a copy."""

    axes: tuple[Axis, ...]
    offset: int = 0

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def dense(shape: Shape) -> "Layout":
        axes, stride = [], 1
        for length in reversed(shape):
            axes.append(_UNIT if length == 1 else Axis(length, stride))
            stride *= length
        return Layout(tuple(reversed(axes)))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(shape: Shape, strides: Strides) -> "Layout":
        if strides is None:
            return Layout.dense(shape)
        return Layout(tuple(_UNIT if n == 1 else Axis(n, step) for n, step in zip(shape, strides, strict=True)))

    @property
    def strides(self) -> Strides:
        return None if self.is_dense else tuple([axis.stride for axis in self.axes])

    @property
    def is_packed(self) -> bool:
        """Whether some order of the axes is dense."""
        return Layout(tuple(sorted(self.axes, key=lambda axis: -axis.stride))).is_dense

    @property
    def shape(self) -> Shape:
        return tuple([axis.length for axis in self.axes])

    @property
    def is_rolled(self) -> bool:
        return any(axis.shift for axis in self.axes)

    @property
    def is_dense(self) -> bool:
        return 0 in self.shape or self.axes == Layout.dense(self.shape).axes

    def squeeze(self) -> "Layout":
        return Layout(tuple(axis for axis in self.axes if axis.length != 1), self.offset)

    def permute(self, order: Sequence[int]) -> "Layout":
        return Layout(tuple(self.axes[position] for position in order), self.offset)

    def broadcast(self, shape: Shape) -> "Layout":
        padded = (_UNIT,) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(padded, shape, strict=True)
        return Layout(tuple(axis if axis.length == n else Axis(n, 0) for axis, n in pairs), self.offset)

    def roll(self, shifts: Sequence[int]) -> "Layout":
        axes = tuple(
            axis._replace(shift=(axis.shift - by) % axis.length) if axis.stride and axis.length else axis
            for axis, by in zip(self.axes, shifts, strict=True)
        )
        return Layout(axes, self.offset)

    def slice(self, window: Window) -> "Layout | None":
        axes, offset = [], self.offset
        for axis, (start, count, step) in zip(self.axes, window, strict=True):
            if (start, count, step) == (0, axis.length, 1):
                axes.append(axis)
            elif axis.shift:
                return None
            else:
                offset += start * axis.stride
                axes.append(_UNIT if count == 1 else Axis(count, axis.stride * step))
        return Layout(tuple(axes), offset)

    def reshape(self, shape: Shape) -> "Layout | None":
        if math.prod(shape) == 0:
            return Layout.dense(shape)
        # Runs of axes that are dense among themselves act as one axis, which the new shape may divide.
        runs: list[Axis] = []
        for axis in self.squeeze().axes:
            if runs and can_merge(runs[-1], axis):
                runs[-1] = Axis(runs[-1].length * axis.length, axis.stride)
            else:
                runs.append(axis)
        axes = []
        for length in reversed(shape):
            if length == 1:
                axes.append(_UNIT)
                continue
            run = runs.pop()
            if run.length == length:
                axes.append(run)
            elif run.length % length or run.shift:
                return None
            else:
                axes.append(Axis(length, run.stride))
                runs.append(Axis(run.length // length, run.stride * length))
        return Layout(tuple(reversed(axes)), self.offset)

    def as_window(self, whole: "Layout") -> tuple[Window, tuple[int, ...]] | None:
        """These elements as a window on a packed `whole`, and the order that the longer axes take in it."""
        axes, window, order = self.squeeze().axes, [], []
        for length, stride, _ in whole.axes:
            start = self.offset // stride % length if stride else 0
            along = [i for i, axis in enumerate(axes) if stride <= abs(axis.stride) < stride * length]
            count, reach, _ = axes[along[0]] if along else (1, stride, 0)
            step = reach // stride if stride else 1
            if len(along) > 1 or step * stride != reach or not 0 <= start + (count - 1) * step < length:
                return None
            window.append((start, count, step))
            order += along
        return (tuple(window), tuple(order)) if len(order) == len(axes) else None


def can_merge(outer: Axis, inner: Axis) -> bool:
    return not outer.shift and not inner.shift and outer.stride == inner.stride * inner.length


def is_reshaped(whole: Layout, part: Layout) -> bool:
    return math.prod(whole.shape) == math.prod(part.shape) and whole.reshape(part.shape) == part


def steps_between(whole: Layout, part: Layout) -> list[tuple[str, dict[str, Any]]]:
    """The ops that take `part` from `whole`, if one reshape did, or else slicing and transposing.

    `whole` may be such a part itself, of a packed buffer. So each of its strides exceeds what the smaller ones span.
    """
    if is_reshaped(whole, part):
        return [("reshape", {"shape": part.shape})]
    window, places = [(0, axis.length, 1) for axis in whole.axes], list(range(len(whole.axes)))
    longer = sorted((i for i in places if whole.axes[i].length > 1), key=lambda i: -abs(whole.axes[i].stride))
    taken = []
    if 0 in part.shape:
        window = [(0, 0, 1)] * len(window)
    else:
        rest = part.offset - whole.offset - sum(min(0, (n - 1) * stride) for n, stride, _ in whole.axes)
        for i in longer:
            length, stride, _ = whole.axes[i]
            start, rest = divmod(rest, abs(stride))
            window[i] = (start if stride > 0 else length - 1 - start, 1, 1)
        for count, reach, _ in part.squeeze().axes:
            taken.append(i := next(i for i in longer if abs(whole.axes[i].stride) <= abs(reach)))
            window[i] = (window[i][0], count, reach // whole.axes[i].stride)
    steps: list[tuple[str, dict[str, Any]]] = [("slice", {"window": tuple(window)})]
    if taken != sorted(taken):
        places = taken + [i for i in places if i not in taken]
        is_whole = window == [(0, axis.length, 1) for axis in whole.axes]
        steps = [*([] if is_whole else steps), ("permute_dims", {"order": tuple(places)})]
    if tuple(window[i][1] for i in places) != part.shape:
        steps.append(("reshape", {"shape": part.shape}))
    return steps
