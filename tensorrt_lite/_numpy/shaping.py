"""Other shapes and orders of the same elements, and repetitions of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._base.shapes import Axes, as_axes, as_axis, as_integer, as_integers, as_shape
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.order import iterated_axes
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import named, one_of, order_of, refuse
from tensorrt_lite._numpy.operands import all_viewed, check_rank, is_array, operand, positions, tensor
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops.creation import fresh, zeros
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.views import Origin, as_array, layout_of, tie
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.shape import arranging, padding, shaping
from tensorrt_lite.errors import ArgumentError, ShapeError

__all__ = [
    "apply_along_axis", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "expand_dims",
    "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis", "pad", "permute_dims", "ravel", "repeat", "reshape",
    "resize", "roll", "rollaxis", "rot90", "squeeze", "swapaxes", "tile", "transpose", "tril", "triu",
]  # fmt: skip


@shortened
def reshape(a: Any, /, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Tensor:
    x = viewed(a)
    one_of("reshape", "order", order, None, *"CFAcfa")
    if order != "C" and order_of("reshape", order, x) == "F":
        return shaping.reshape(x.T, as_integers("reshape", shape)[::-1], copy=copy).T
    return shaping.reshape(x, shape, copy=copy)


@shortened
def ravel(a: Any, order: str | None = "C") -> Tensor:
    x, letter = viewed(a), order or "C"
    if letter != "C" and (letter := order_of("ravel", order, x)) != "C":
        x = x.T if letter == "F" else shaping.permute_dims(x, iterated_axes(x))
    # Unlike `reshape`, NumPy's `ravel` copies whatever has gaps.
    return shaping.reshape(x, -1, copy=None if layout_of(x).is_dense else True)


@shortened
def transpose(a: Any, axes: Any = None) -> Tensor:
    x = viewed(a)
    return shaping.permute_dims(x, range(x.ndim - 1, -1, -1) if axes is None else axes)


permute_dims = transpose


def matrix_transpose(x: Any, /) -> Tensor:
    return shaping.matrix_transpose(viewed(x))


def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    return shaping.moveaxis(viewed(a), source, destination)


@shortened
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    x = viewed(a)
    first, second = as_axis("swapaxes", axis1, x.ndim), as_axis("swapaxes", axis2, x.ndim)
    return shaping.permute_dims(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def rollaxis(a: Any, axis: int, start: int = 0) -> Tensor:
    x = viewed(a)
    moved = as_axis("rollaxis", axis, x.ndim)
    before = start if start == x.ndim else as_axis("rollaxis", start, x.ndim)
    return shaping.moveaxis(x, moved, before - (moved < before))


def squeeze(a: Any, axis: Axes = None) -> Tensor:
    return shaping.squeeze(viewed(a), axis)


def expand_dims(a: Any, axis: Any) -> Tensor:
    return shaping.expand_dims(viewed(a), axis)


def _at_least(name: str, *added: tuple[int, ...]) -> Callable[..., Any]:
    def at_least(*arys: Any) -> Any:
        results = [shaping.expand_dims(x, added[x.ndim]) if x.ndim < len(added) else x for x in all_viewed(*arys)]
        return results[0] if len(results) == 1 else tuple(results)

    return named(name, at_least)


atleast_1d = _at_least("atleast_1d", (0,))
atleast_2d = _at_least("atleast_2d", (0, 1), (0,))
atleast_3d = _at_least("atleast_3d", (0, 1, 2), (0, 2), (2,))


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    return shaping.broadcast_to(viewed(array), shape)


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    """Text and other objects stay NumPy's. Matplotlib broadcasts such options along with its numbers."""
    given = [arg if is_array(arg) else x if is_array(x := operand(arg)) else np.asarray(x) for arg in args]
    shape = arranging.broadcast_shapes(*[x.shape for x in given])
    numbers = iter(all_viewed(*[x for x in given if x.dtype.kind not in "OSU"]))
    parts = [np.broadcast_to(x, shape) if x.dtype.kind in "OSU" else next(numbers) for x in given]
    return tuple(x if x.shape == shape else shaping.broadcast_to(x, shape) for x in parts)


@shortened
def flip(m: Any, axis: Axes = None) -> Tensor:
    return shaping.flip(viewed(m), axis=axis)


def fliplr(m: Any) -> Tensor:
    return flip(check_rank("fliplr", viewed(m), 2), 1)


def flipud(m: Any) -> Tensor:
    return flip(check_rank("flipud", viewed(m), 1), 0)


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    x, turns = viewed(m), as_integer("rot90", "k", k) % 4
    if len(plane := as_axes("rot90", axes, x.ndim)) != 2:
        raise ArgumentError(f"rot90: expected two axes, got {axes}.")
    flipped = flip(x, [(), plane[1:], plane, plane[:1]][turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


@shortened
def roll(a: Any, shift: Any, axis: Axes = None) -> Tensor:
    return shaping.roll(tensor(a), shift, axis)


def tile(A: Any, reps: Any) -> Tensor:
    return arranging.tile(tensor(A), reps)


@shortened
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    return arranging.repeat(tensor(a), repeats, axis=axis)


def resize(a: Any, new_shape: Any) -> Tensor:
    x, shape = ravel(a), as_shape("resize", new_shape)
    if not x.size:
        return zeros(shape, dtype=x.dtype, device=x.device)
    size = math.prod(shape)
    return as_array(shaping.reshape(tile(x, -(-size // x.size))[:size], shape, copy=True))


def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Tensor:
    refuse("pad", mode=callable(mode))
    return padding.pad(tensor(array), pad_width, mode, **kwargs)


def _triangle(name: str, keep: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def triangle(m: Any, k: int = 0) -> Tensor:
        x = tensor(m)
        return keep(shaping.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x, k=k)

    return shortened(named(name, triangle))


tril, triu = _triangle("tril", arranging.tril), _triangle("triu", arranging.triu)


def sliding_window_view(
    x: Any, window_shape: Any, axis: Axes = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    """A read-only view, as NumPy's is. Eager code stores every window, though."""
    refuse("sliding_window_view", writeable=writeable)
    view, widths = viewed(x), as_shape("sliding_window_view", window_shape)
    axes = range(view.ndim) if axis is None else as_integers("sliding_window_view", axis)
    if len(axes) != len(widths):
        raise ArgumentError(f"sliding_window_view: expected a width for each of {len(axes)} axes, got {widths}.")
    for along, width in zip([as_axis("sliding_window_view", one, view.ndim) for one in axes], widths, strict=True):
        if (count := view.shape[along] - width + 1) < 1:
            raise ShapeError(f"sliding_window_view: a window of {width} does not fit axis {along} of {view.shape}.")
        places, old = positions(count, view)[:, None] + positions(width, view), layout_of(view).axes
        windows = apply(GATHER, view, places, axis=along)
        layout = Layout((*old[:along], *[Axis(n, old[along].stride) for n in (count, width)], *old[along + 1 :]))
        windows = tie(windows, Origin(view, GATHER, {"axis": along}, None, layout, (places._value,)))
        view = shaping.moveaxis(windows, along + 1, -1)
    return view


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Tensor:
    x = viewed(arr)
    along = as_axis("apply_along_axis", axis, x.ndim)
    moved = shaping.moveaxis(x, along, -1)
    lines = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])
    results = shaping.stack(all_viewed(x, *[operand(func1d(line, *args, **kwargs)) for line in lines])[1:])
    results, added = results.reshape(moved.shape[:-1] + results.shape[1:]), results.ndim - 1
    return as_array(fresh(shaping.moveaxis(results, range(-added, 0), range(along, along + added))))
