"""Reading and writing at positions that tensors give.

The primitives index an input's leading axes with int64 tensors that `check_index` has seen. A GPU runs them
before the host learns of a bad index, which is safe because CuPy wraps positions into range.
"""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, broadcast, check_broadcasts_to
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import Like, Op, example
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.families import Elementwise, Refusal
from tensorrt_lite._ops.logic import keep_where
from tensorrt_lite._ops.shaping import RESHAPE
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import IndexingError


def _out_of_range(index: int, *, lowest: int, length: int) -> Exception:
    return IndexingError(f"Index {index} is out of range: expected at least {lowest} and less than {length}.")


_CHECK_INDEX = Elementwise(
    "check_index",
    "{x} < 0 ? {x} + {length} : {x}",
    compute=lambda xp, x, lowest, length: xp.where(x < 0, x + length, x),
    loop=lambda x, **_: (dtypes.int64, dtypes.int64),
    refuses=Refusal(
        "({x} < {lowest}) | ({x} >= {length})", lambda x, lowest, length: (x < lowest) | (x >= length), _out_of_range
    ),
    examples=[example(np.array([2, -3, 0]), lowest=-3, length=3)],
)


def check_index(index: Tensor, *, lowest: int, length: int, device: Device | None = None) -> Tensor:
    """`index` as non-negative int64 positions. It fails unless all are from `lowest` up to `length`."""
    if length == 0 and index.size:
        raise IndexingError("Every index is out of range for an axis of length 0.")
    return _CHECK_INDEX(index, lowest=lowest, length=length, device=device)


def _selected_shape(shape: Shape, indices: Sequence[Shaped]) -> Shape:
    return (*broadcast("indexing", *[index.shape for index in indices]), *shape[len(indices) :])


def _scatter_add(xp: ModuleType, x: Array, *indices: Array, shape: Shape) -> Array:
    if xp is not np and x.dtype.kind == "c":
        # CuPy adds atomically, which it cannot do for complex numbers.
        result = xp.zeros(shape, x.dtype)
        result.real[...] = _scatter_add(xp, x.real, *indices, shape=shape)
        result.imag[...] = _scatter_add(xp, x.imag, *indices, shape=shape)
        return result
    result = xp.zeros(shape, dtypes.accumulator(x.dtype))
    xp.add.at(result, indices, x.astype(result.dtype, copy=False))
    return result.astype(x.dtype, copy=False)


def _last_writers(xp: ModuleType, indices: Sequence[Array], shape: Shape) -> Array:
    """For each write, the number of the last write to the same place."""
    places = indices[0]
    for index, length in zip(indices[1:], shape[1:], strict=False):
        places = places * length + index
    last = xp.zeros(math.prod(shape[: len(indices)]), np.int64)
    xp.maximum.at(last, places.reshape(-1), xp.arange(places.size, dtype=np.int64))
    return last[places]


def _is_last_write(xp: ModuleType, *indices: Array, shape: Shape) -> Array:
    last = _last_writers(xp, indices, shape)
    return last == xp.arange(last.size, dtype=np.int64).reshape(last.shape)


def _scatter(xp: ModuleType, x: Array, new: Array, *indices: Array) -> Array:
    # Which of several writes to one place wins is not defined, so they are all made to write the last value.
    last = _last_writers(xp, indices, x.shape)
    rows = xp.broadcast_to(new, _selected_shape(x.shape, indices)).reshape(last.size, *x.shape[len(indices) :])
    result = x.copy()
    result[indices] = rows[last]
    return result


def _infer_scatter(x: Shaped, new: Shaped, *indices: Shaped) -> Spec:
    check_broadcasts_to("setitem", new.shape, _selected_shape(x.shape, indices))
    return Spec(x.shape, x.dtype)


def _written_gradient(g: Tensor, indices: Sequence[Tensor]) -> Tensor:
    survives = apply(_IS_LAST_WRITE, *indices, shape=g.shape)
    survives = apply(RESHAPE, survives, shape=survives.shape + (1,) * (g.ndim - len(indices)))
    return keep_where(survives, apply(GATHER, g, *indices))


def _gathered_gradient(g: Tensor, like: Like, indices: Sequence[Tensor]) -> Tensor:
    return apply(SCATTER_ADD, g, *indices, shape=like.shape)


_ROWS, _COLUMNS = np.array([[2], [0], [2]]), np.array([1, 1])
GATHER = Op(
    "gather",
    inputs="x *indices",
    infer=lambda x, *indices: Spec(_selected_shape(x.shape, indices), x.dtype),
    kernel=lambda xp, x, *indices: x[indices],
    vjp=[_gathered_gradient, None],
    examples=[example((3, 2), _ROWS), example((3, 2, 2), _ROWS, _COLUMNS)],
)
# Zeros of `shape`, with `x` added at the indices.
SCATTER_ADD: Op = Op(
    "scatter_add",
    inputs="x *indices",
    infer=lambda x, *indices, shape: Spec(shape, x.dtype),
    kernel=_scatter_add,
    vjp=[lambda g, indices: apply(GATHER, g, *indices), None],
    examples=[example((3, 1, 2), _ROWS, shape=(4, 2)), example((3, 2), _ROWS, _COLUMNS, shape=(3, 2))],
)
SCATTER: Op = Op(
    "scatter",
    inputs="x new *indices",
    infer=_infer_scatter,
    kernel=_scatter,
    vjp=[lambda g, indices: apply(SCATTER, g, np.zeros((), g.dtype), *indices), _written_gradient, None],
    examples=[example((3, 2), (3, 1, 2), _ROWS), example((3, 2), (2,), _ROWS, _COLUMNS)],
)
_IS_LAST_WRITE = Op(
    "is_last_write",
    inputs="*indices",
    infer=lambda *indices, shape: Spec(_selected_shape((), indices), dtypes.bool_),
    kernel=_is_last_write,
    examples=[example(_ROWS, _COLUMNS, shape=(3, 2))],
)
