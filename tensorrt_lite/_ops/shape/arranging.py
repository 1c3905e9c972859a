"""Functions that repeat, mask, split and difference tensors. They need no primitive of their own."""

from collections.abc import Callable

import numpy as np

from tensorrt_lite._base.shapes import Shape, as_axis, as_integer, as_shape, broadcast, pad_left, replace_axis
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike, is_tensor
from tensorrt_lite._ops.creation import FULL, beside_diagonal, home_of, numbers_of
from tensorrt_lite._ops.elementwise.arithmetic import subtract
from tensorrt_lite._ops.elementwise.logic import greater_equal, keep_where, less_equal, not_equal
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.shape.shaping import RESHAPE, SLICE, broadcast_to, concat, moveaxis, window_along
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError


def part_along(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    """`count` slices from `start` on, in a tensor that is not tied to `x`."""
    return order.elementwise(apply(SLICE, x, window=window_along(x.shape, axis, start, count)), x)


def flattened(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else apply(RESHAPE, x, shape=(x.size,))


def broadcast_shapes(*shapes: int | Shape) -> Shape:
    """The shape that these broadcast to."""
    return broadcast("broadcast_shapes", *[as_shape("broadcast_shapes", shape) for shape in shapes])


def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    """Read-only views in the common shape. A tensor that has that shape already is returned itself."""
    tensors = list(map(as_tensor, arrays))
    shape = broadcast("broadcast_arrays", *[x.shape for x in tensors])
    return tuple(
        x if x is given and is_tensor(x) and x.shape == shape else broadcast_to(x, shape)
        for x, given in zip(tensors, arrays, strict=True)
    )


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector repeated along the others' axes. With "xy", the first two axes change places."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: expected indexing 'xy' or 'ij', got {indexing!r}.")
    vectors, axes = list(map(as_tensor, arrays)), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].size for axis in axes)
    return tuple(
        apply(FULL, apply(RESHAPE, x, shape=replace_axis((1,) * len(shape), axis, x.size)), shape=shape)
        for x, axis in zip(vectors, axes, strict=True)
    )


def _triangle(name: str, x: Tensor, k: int, keeps: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"{name}: expected at least two axes, got shape {x.shape}.")
    return keep_where(keeps(*beside_diagonal(name, x.shape[-2:], k, home_of(x))), x)


def tril(x: TensorLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above its diagonal number `k`."""
    return _triangle("tril", as_tensor(x), k, less_equal)


def triu(x: TensorLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below its diagonal number `k`."""
    return _triangle("triu", as_tensor(x), k, greater_equal)


def _stretched(x: Tensor, pairs: list[tuple[int, int]], shape: Shape) -> Tensor:
    """`x` seen with the first length of each pair, broadcast to the second, and reshaped to `shape`."""
    pairs = [pair for pair in pairs if pair != (1, 1)]
    seen = apply(RESHAPE, x, shape=tuple(length for length, _ in pairs))
    return apply(RESHAPE, apply(FULL, seen, shape=tuple(length for _, length in pairs)), shape=shape)


def tile(x: TensorLike, repetitions: int | Shape, /) -> Tensor:
    """Copies of `x` side by side, as many along each axis as `repetitions` says."""
    x, counts = as_tensor(x), as_shape("tile", repetitions)
    axes = list(zip(pad_left(counts, x.ndim), pad_left(x.shape, len(counts)), strict=True))
    pairs = [pair for count, length in axes for pair in ((1, count), (length, length))]
    tiled = _stretched(x, pairs, tuple(count * length for count, length in axes))
    return order.like(tiled, x) if tiled.shape == x.shape else tiled


def repeat(x: TensorLike, repeats: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, or each element if there is no axis, `repeats` times over.

    `repeats` is one count, or a count for each slice. The shape depends on it, so a tensor of counts is waited for.
    """
    x = flattened(as_tensor(x)) if axis is None else as_tensor(x)
    along = as_axis("repeat", axis or 0, x.ndim)
    counts, length = numbers_of(as_tensor(repeats), "repeat"), x.shape[along]
    if counts.size and counts.dtype.kind not in "iub":
        raise DTypeError(f"repeat: expected integer counts, got {counts.dtype}.")
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(f"repeat: expected one count, or one for each of {length} slices, got shape {counts.shape}.")
    counts = counts.astype(np.int64)
    if (counts < 0).any():
        raise ArgumentError(f"repeat: a count cannot be negative, got {counts.min()}.")
    if counts.size != 1:
        return apply(GATHER, x, np.repeat(np.arange(length), counts), axis=along)
    pairs = [(n, n) for n in x.shape]
    pairs.insert(along + 1, (1, counts.item()))
    return _stretched(x, pairs, replace_axis(x.shape, along, length * counts.item()))


def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`, as views."""
    x = as_tensor(x)
    return tuple(moveaxis(x, as_axis("unstack", axis, x.ndim), 0))


def diff(
    x: TensorLike, /, *, axis: int = -1, n: int = 1, prepend: TensorLike = None, append: TensorLike = None
) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times, after `prepend` and `append` are joined on."""
    result, n = as_tensor(x), as_integer("diff", "n", n)
    along = as_axis("diff", axis, result.ndim)
    if n < 0:
        raise ArgumentError(f"diff: n cannot be negative, got {n}.")
    if prepend is not None or append is not None or n == 0:
        edge, home = replace_axis(result.shape, along, 1), home_of(result)
        parts = [as_tensor(part) for part in (prepend, result, append) if part is not None]
        result = concat(
            [part if part.ndim else apply(FULL, part, shape=edge, device=home) for part in parts], axis=along
        )
    for _ in range(min(n, result.shape[along] or 1)):
        count = max(result.shape[along] - 1, 0)
        after, before = part_along(result, along, min(count, 1), count), part_along(result, along, 0, count)
        result = (not_equal if result.dtype.kind == "b" else subtract)(after, before)
    return result
