"""Ops that rearrange elements: reshaping, transposing, windows, rolling and joining."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Layout, Window
from tensorrt_lite._base.shapes import (
    Axes,
    Shape,
    Shaped,
    Spec,
    as_axes,
    as_axis,
    as_integers,
    as_shape,
    check_broadcasts_to,
    last_two_swapped,
    replace_axis,
)
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.lowering import Builder, Operand
from tensorrt_lite._core.op import ALONG_AXES, LINEAR, Like, Op, example
from tensorrt_lite._core.order import like, ordered, strides_in
from tensorrt_lite._core.overwriting import Overwriting, Patch
from tensorrt_lite._core.schema import AXES, AXIS, COUNTS, INTEGER, SHAPE, for_each_axis, one_dtype, require, tuple_of
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.handles.views import COMPACT, Change, Origin, Store, as_view, detached, share_memory, up_to_date
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import ArgumentError, ShapeError

# In generated code each part of a `concat` takes a kernel.
MAX_JOINED_PARTS = 16


def _take_view(x: Tensor, op: Op, compute: Callable[..., Tensor] = apply, **params: Any) -> Tensor:
    if isinstance(x, Store) and (live := x._view(Origin(x, op, params, op.write_back, None))) is not None:
        return live
    return up_to_date(x, lambda: as_view(x, compute(op, x, **params), op, params, op.write_back))


RESHAPE: Op = Op(
    "reshape",
    params={
        "shape": SHAPE.where("a shape that its input fills", lambda shape, x, _: math.prod(shape) == math.prod(x.shape))
    },
    infer=lambda x, shape: Spec(shape, x.dtype),
    kernel=lambda xp, x, shape: x.reshape(shape),
    vjp=[lambda g, like: apply(RESHAPE, g, shape=like.shape)],
    jvp=LINEAR,
    batch=lambda x, shape: apply(RESHAPE, x, shape=(x.shape[0], *shape)),
    view=lambda layout, shape: layout.reshape(shape),
    write_back=lambda shape, new, _: Change(RESHAPE, [new], {"shape": shape}, is_partial=False),
    is_free=True,
    examples=[example((2, 6), shape=(3, 1, 4)), example((1,), shape=()), example((0, 2), shape=(3, 0))],
)


def with_shape(x: Tensor, shape: Shape) -> Tensor:
    """`x` itself if it has this shape already, and otherwise a tensor that is not tied to it."""
    return x if x.shape == shape else apply(RESHAPE, x, shape=shape)


def batch_size(*inputs: Tensor) -> int:
    """For batching rules: the length of the first axis, which is 1 in the inputs that the batch shares."""
    return next((x.shape[0] for x in inputs if x.shape[0] != 1), 1)


def unbatched(x: Tensor) -> Tensor:
    """An input that the batch shares, as each member sees it."""
    return apply(RESHAPE, x, shape=x.shape[1:])


def with_rank(x: Tensor, ndim: int) -> Tensor:
    """A batch with at least `ndim` axes, so that its members broadcast as they would alone."""
    return x if x.ndim >= ndim else apply(RESHAPE, x, shape=(x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:]))


def spread(x: Tensor, size: int) -> Tensor:
    """An input with a member for each of the batch."""
    return x if x.shape[0] == size else apply(BROADCAST, x, shape=(size, *x.shape[1:]))


def spread_all(*inputs: Tensor) -> list[Tensor]:
    return [spread(x, batch_size(*inputs)) for x in inputs]


def lengths_for(x: Tensor, shape: int | Shape) -> Shape:
    wanted = as_integers("reshape", shape)
    known = math.prod(length for length in wanted if length != -1)
    lengths = tuple([x.size // known if length == -1 and known > 0 else length for length in wanted])
    if wanted.count(-1) > 1 or math.prod(lengths) != x.size or min(lengths, default=0) < 0:
        raise ShapeError(f"reshape: the {x.size} elements of shape {x.shape} cannot take shape {wanted}.")
    return lengths


def reshape(x: TensorLike, /, shape: int | Shape, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, in which one length may be -1. A view where NumPy's is."""
    x = as_tensor(x)
    lengths = lengths_for(x, shape)
    if copy:
        return apply(RESHAPE, x, shape=lengths)
    result = _take_view(x, RESHAPE, shape=lengths)
    if copy is False and x.size and (x.shape or x.device is None) and not share_memory(result, x):
        raise ArgumentError(f"reshape(copy=False): this input cannot take shape {lengths} without a copy.")
    return result


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


PERMUTE: Op = Op(
    "permute_dims",
    params={"order": AXES.where("an order of the axes of its input", lambda order, x, _: len(order) == len(x.shape))},
    infer=lambda x, order: Spec(tuple([x.shape[axis] for axis in order]), x.dtype),
    kernel=lambda xp, x, order: x.transpose(order),
    vjp=[lambda g, order: apply(PERMUTE, g, order=inverse(order))],
    jvp=LINEAR,
    batch=lambda x, order: apply(PERMUTE, x, order=(0, *[axis + 1 for axis in order])),
    view=lambda layout, order: layout.permute(order),
    write_back=lambda _, new, params: Change(PERMUTE, [new], {"order": inverse(params["order"])}, is_partial=False),
    is_free=True,
    examples=[example((2, 3, 4), order=(1, 2, 0))],
    reorders=True,
)


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """A view whose axis `i` is the axis `axes[i]` of `x`."""
    x = as_tensor(x)
    order = as_axes("permute_dims", axes, x.ndim)
    if len(order) != x.ndim:
        raise ArgumentError(f"permute_dims: expected all {x.ndim} axes of shape {x.shape}, got {axes}.")
    return _take_view(x, PERMUTE, order=order)


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """A view with the last two axes exchanged."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"matrix_transpose: expected at least two axes, got shape {x.shape}.")
    return _take_view(x, PERMUTE, order=last_two_swapped(x.ndim))


def moveaxis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """A view with the axes `source` moved to `destination`, and the others in their order."""
    x = as_tensor(x)
    moved, places = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    if len(moved) != len(places):
        raise ArgumentError(f"moveaxis: expected a destination for each source, got {source} and {destination}.")
    others = (axis for axis in range(x.ndim) if axis not in moved)
    return permute_dims(x, [moved[places.index(i)] if i in places else next(others) for i in range(x.ndim)])


def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with a new axis of length 1 at each position that `axis` names."""
    x = as_tensor(x)
    ndim = x.ndim + len(as_integers("expand_dims", axis))
    added, lengths = as_axes("expand_dims", axis, ndim), iter(x.shape)
    return reshape(x, tuple(1 if position in added else next(lengths) for position in range(ndim)))


def squeeze(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """A view without the axes of length 1 that `axis` names, by default without all of them."""
    x = as_tensor(x)
    axes = as_axes("squeeze", [i for i, n in enumerate(x.shape) if n == 1] if axis is None else axis, x.ndim)
    if any(x.shape[position] != 1 for position in axes):
        raise ShapeError(f"squeeze: only axes of length 1 can go, got axis {axis} of shape {x.shape}.")
    return reshape(x, tuple(length for position, length in enumerate(x.shape) if position not in axes))


def broadcasting(name: str, kernel: Callable[..., Array], **rest: Any) -> Op:
    """An op that repeats its input to fill the param `shape`."""

    def infer(x: Shaped, *, shape: Shape) -> Spec:
        check_broadcasts_to(name, x.shape, shape)
        return Spec(shape, x.dtype)

    op: Op = Op(
        name,
        params={"shape": SHAPE},
        infer=infer,
        kernel=kernel,
        vjp=[lambda g: g],
        jvp=LINEAR,
        batch=lambda x, shape: apply(op, with_rank(x, len(shape) + 1), shape=(x.shape[0], *shape)),
        view=lambda layout, shape: layout.broadcast(shape),
        **rest,
    )
    return op


def _broadcast(xp: ModuleType, x: Array, shape: Shape) -> Array:
    if xp is not np or x.dtype.kind != "f" or not x.flags.c_contiguous or not x.size:
        return xp.broadcast_to(x, shape)
    # The gradient of every sum begins so, and NumPy's function takes several times as long.
    strides = [0] * len(shape)
    for axis in range(-x.ndim, 0) if x.size > 1 else ():
        if x.shape[axis] != 1:
            strides[axis] = x.strides[axis]
    view = np.ndarray(shape, x.dtype, x, 0, strides)
    view.setflags(write=False)
    return view


BROADCAST = broadcasting(
    "broadcast_to", _broadcast, is_free=True, reorders=True, examples=[example((3, 1), shape=(2, 3, 4))]
)


def broadcast_to(x: TensorLike, /, shape: Shape) -> Tensor:
    """A read-only view of `x`, repeated to fill `shape`."""
    return _take_view(as_tensor(x), BROADCAST, shape=as_shape("broadcast_to", shape))


def _slices(window: Window) -> tuple[Any, ...]:
    stops = [start + count * step for start, count, step in window]
    pairs = zip(window, stops, strict=True)
    return (*[slice(start, stop if stop >= 0 else None, step) for (start, _, step), stop in pairs], ...)


def _window_shape(window: Window) -> Shape:
    return tuple([count for _, count, _ in window])


def _lies_inside(window: Window, shape: Shape) -> bool:
    return len(window) == len(shape) and all(
        step and count >= 0 and (0 <= start < n and 0 <= start + (count - 1) * step < n if count else 0 <= start <= n)
        for (start, count, step), n in zip(window, shape, strict=True)
    )


_ANY_WINDOW = tuple_of(tuple_of(INTEGER, "a start, a count and a step", count=3), "a window")
_INNER_WINDOW = _ANY_WINDOW.where("a window inside its input", lambda window, x, _: _lies_inside(window, x.shape))
_FILLED_WINDOW = _ANY_WINDOW.where(
    "a window inside the shape that its input fills",
    lambda window, x, params: _lies_inside(window, params["shape"]) and _window_shape(window) == x.shape,
)


def _embed(xp: ModuleType, x: Array, *, window: Window, shape: Shape) -> Array:
    result = xp.zeros(shape, x.dtype)
    result[_slices(window)] = x
    return result


def _update(xp: ModuleType, x: Array, new: Array, *, window: Window) -> None:
    x[_slices(window)] = new


def _add_to_window(xp: ModuleType, x: Array, new: Array, *, window: Window) -> None:
    part = x[_slices(window)]
    part += new


def _infer_update(x: Shaped, new: Shaped, *, window: Window) -> Spec:
    check_broadcasts_to("setitem", new.shape, _window_shape(window))
    return Spec(x.shape, one_dtype(x, new))


def _of_each(x: Tensor, window: Window) -> Window:
    return ((0, x.shape[0], 1), *window)


def _writing_to_a_window(name: str, overwrite: Any, gradient: Any, *, adds: bool) -> Op:
    def batch(x: Tensor, new: Tensor, *, window: Window) -> Tensor:
        x = spread(x, batch_size(x, new))
        return apply(op, x, with_rank(new, x.ndim), window=_of_each(x, window))

    op = Overwriting(
        name,
        inputs="x new",
        params={"window": _INNER_WINDOW},
        infer=_infer_update,
        overwrite=overwrite,
        extent=lambda x, new, window: _window_shape(window),
        vjp=[gradient, lambda g, window: apply(COMPACT, apply(SLICE, g, window=window))],
        batch=batch,
        lower=lambda to, x, new, window: to.update(x, new, window, adds=adds),
        forwards=lambda x, new, window: 0 in _window_shape(window),
        examples=[example((3, 4), (2,), window=_WINDOW), example((), (), window=())],
    )
    return op


_WINDOW = ((1, 2, 1), (3, 2, -2))
SLICE: Op = Op(
    "slice",
    params={"window": _INNER_WINDOW},
    infer=lambda x, window: Spec(_window_shape(window), x.dtype),
    kernel=lambda xp, x, window: x[_slices(window)],
    vjp=[lambda g, window: Patch(ADD_TO_WINDOW, (g,), {"window": window})],
    jvp=LINEAR,
    batch=lambda x, window: apply(SLICE, x, window=_of_each(x, window)),
    view=lambda layout, window: layout.slice(window),
    write_back=lambda _, new, params: Change(UPDATE, [new], params),
    is_free=True,
    examples=[example((3, 4), window=_WINDOW), example((3,), window=((0, 0, 1),))],
)
# Zeros, but for `x` in a window.
EMBED: Op = Op(
    "embed",
    params={"shape": SHAPE, "window": _FILLED_WINDOW},
    infer=lambda x, window, shape: Spec(shape, x.dtype),
    kernel=_embed,
    vjp=[lambda g, window: apply(SLICE, g, window=window)],
    jvp=LINEAR,
    batch=lambda x, window, shape: apply(EMBED, x, window=_of_each(x, window), shape=(x.shape[0], *shape)),
    lower=lambda to, x, window, shape: to.update(to.full(0), x, window),
    examples=[example((2, 2), window=_WINDOW, shape=(3, 4))],
)
UPDATE: Op = _writing_to_a_window(
    "update_slice",
    _update,
    lambda g, window: Patch(UPDATE, (np.zeros((), g.dtype),), {"window": window}, onto=g),
    adds=False,
)
ADD_TO_WINDOW: Op = _writing_to_a_window("add_to_slice", _add_to_window, lambda g: g, adds=True)


def read_window(x: Tensor, window: Window) -> Tensor:
    return wrap(detached(apply(SLICE, x, window=window)._value, x))


def take_window(x: Tensor, window: Window) -> Tensor:
    return _take_view(x, SLICE, lambda _, x, window: read_window(x, window), window=window)


def window_along(shape: Shape, axis: int, start: int, count: int) -> Window:
    return tuple((start, count, 1) if i == axis else (0, length, 1) for i, length in enumerate(shape))


def flip(x: TensorLike, /, *, axis: Axes = None) -> Tensor:
    """A view with the elements reversed along `axis`, by default along all."""
    x = as_tensor(x)
    axes = as_axes("flip", axis, x.ndim)
    return take_window(x, tuple((n - 1, n, -1) if i in axes and n else (0, n, 1) for i, n in enumerate(x.shape)))


def _roll(xp: ModuleType, x: Array, *, shifts: tuple[int, ...]) -> Array:
    axes = tuple(axis for axis, shift in enumerate(shifts) if shift)
    return xp.roll(x, tuple(shifts[axis] for axis in axes), axes) if axes else x


ROLL: Op = Op(
    "roll",
    params={"shifts": for_each_axis(INTEGER, "a shift")},
    kernel=_roll,
    vjp=[lambda g, shifts: apply(ROLL, g, shifts=tuple(-shift for shift in shifts))],
    jvp=LINEAR,
    batch=lambda x, shifts: apply(ROLL, x, shifts=(0, *shifts)),
    view=lambda layout, shifts: layout.roll(shifts),
    examples=[example((3, 4), shifts=(1, -2))],
)


def roll(x: TensorLike, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """The elements moved `shift` places along `axis`, or in the flattened tensor. They wrap around."""
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape, copy=True)
    amounts, axes = as_integers("roll", shift), as_integers("roll", axis)
    if len(amounts) != len(axes) and 1 not in (len(amounts), len(axes)):
        raise ArgumentError(f"roll: expected one shift or a shift for each axis, got {shift} and {axis}.")
    shifts = [0] * x.ndim
    pairs = itertools.product(amounts, axes) if len(amounts) != len(axes) else zip(amounts, axes, strict=True)
    for amount, position in pairs:
        shifts[as_axis("roll", position, x.ndim)] += amount
    return like(apply(ROLL, x, shifts=tuple(by % max(n, 1) for by, n in zip(shifts, x.shape, strict=True))), x)


def _part_gradient(g: Tensor, like: Like, position: int, axis: int, starts: tuple[int, ...]) -> Tensor:
    return apply(SLICE, g, window=window_along(g.shape, axis, starts[position], like.shape[axis]))


def _starts(parts: Sequence[Shaped], axis: int) -> tuple[int, ...]:
    shapes = dict.fromkeys([part.shape for part in parts])
    if len({(len(shape), replace_axis(shape, axis, 0)) for shape in shapes}) > 1:
        raise ShapeError(f"concat: shapes may differ on axis {axis} only, got {', '.join(map(str, shapes))}.")
    return 0, *itertools.accumulate([part.shape[axis] for part in parts])


def _infer_concat(*parts: Shaped, axis: int, starts: tuple[int, ...]) -> Spec:
    require(starts == _starts(parts, axis), "its starts are not those of its parts")
    return Spec(replace_axis(parts[0].shape, axis, starts[-1]), one_dtype(*parts))


def _lower_concat(to: Builder, *parts: Operand, axis: int, starts: tuple[int, ...]) -> Operand | None:
    joined = None
    for part, start in zip(parts, starts, strict=False) if len(parts) <= MAX_JOINED_PARTS else ():
        joined = to.update(joined, part, window_along(to.result.shape, axis, start, part.shape[axis]))
    return joined


CONCAT = Op(
    "concat",
    inputs="*parts",
    params={"axis": AXIS, "starts": COUNTS},
    infer=_infer_concat,
    kernel=lambda xp, *parts, axis, starts: xp.concatenate(parts, axis=axis),
    vjp=[_part_gradient],
    jvp=LINEAR,
    batch=ALONG_AXES,
    lower=_lower_concat,
    examples=[example((2, 1), (2, 3), axis=1, starts=(0, 1, 4)), example((0,), (2,), axis=0, starts=(0, 0, 2))],
)


def _as_part(x: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """An input of `concat`. Host data stays on the host, so that it has no say in where the op runs."""
    if x.device is None and type(data := x._value.data) is np.ndarray:
        part = wrap(Value(data.reshape(shape).astype(dtype, copy=False), None))
    else:
        part = cast(with_shape(x, shape), dtype)
    if x._strides and part is not x and (layout := Layout.of(x.shape, x._strides).reshape(shape)):
        part._strides = strides_in(layout)
    return part


def _joined(*parts_and_axis: Any) -> Array:
    return np.concatenate(parts_and_axis[:-1], parts_and_axis[-1])


def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    """The arrays joined along an axis that they have, or flattened and joined if `axis` is None."""
    parts = [as_tensor(part) for part in arrays]
    if axis is None:
        parts = [_as_part(part, (part.size,), part.dtype) for part in parts]
    if not parts:
        raise ArgumentError("concat: expected at least one tensor.")
    along = as_axis("concat", axis or 0, parts[0].ndim)
    starts, dtype = _starts(parts, along), np.result_type(*{part.dtype for part in parts})
    joined = apply(CONCAT, *[_as_part(part, part.shape, dtype) for part in parts], axis=along, starts=starts)
    if not any(part._strides for part in parts):
        return joined
    # Two of each kind tell as much as all.
    kinds = {(part.shape[along] > 1, part._strides): part for part in parts if part.size}
    return ordered(joined, _joined, [*kinds.values()] * 2, along)


def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    """Arrays of one shape, joined along a new axis."""
    parts = [as_tensor(part) for part in arrays]
    if len(shapes := dict.fromkeys(part.shape for part in parts)) != 1:
        raise ShapeError(f"stack: expected one or more tensors of the same shape, got {list(shapes)}.")
    shape, along = parts[0].shape, as_axis("stack", axis, parts[0].ndim + 1)
    return concat([_as_part(part, (*shape[:along], 1, *shape[along:]), part.dtype) for part in parts], axis=along)
