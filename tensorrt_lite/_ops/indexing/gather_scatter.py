"""Reading and writing at positions that tensors give.

The primitives index neighbouring axes, from `axis` on, with int64 tensors that `check_index` has seen. A GPU
runs them before the host learns of a bad index, which is safe because CuPy wraps positions into range.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, broadcast, check_broadcasts_to, replace_axis
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import LINEAR, Op, Rule, example
from tensorrt_lite._core.overwriting import Overwriting, Patch
from tensorrt_lite._core.schema import AXIS, COUNT, INTEGER, SHAPE, one_dtype, require
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.logic import keep_where
from tensorrt_lite._ops.families import Elementwise, Kind, Loop, Refusal, promote
from tensorrt_lite._ops.handles.views import Change
from tensorrt_lite._ops.shape.shaping import BROADCAST, RESHAPE, batch_size, moveaxis, spread, unbatched, with_rank
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import DTypeError, IndexingError

_MANY_TERMS = 1 << 10


def _from_start(xp: ModuleType, x: Array, *, lowest: int, length: int) -> Array:
    # Few indices count from the end, and a CPU finds that out in a fraction of the time.
    return x if xp is np and x.size >= _MANY_TERMS and x.min() >= 0 else xp.where(x < 0, x + length, x)


def _out_of_range(index: int, *, lowest: int, length: int) -> Exception:
    return IndexingError(f"Index {index} is out of range: expected at least {lowest} and less than {length}.")


def _index_loop(x: Kind, **_: int) -> Loop:
    if promote(x).kind not in "biu":
        raise TypeError
    return dtypes.int64, dtypes.int64


CHECK_INDEX = Elementwise(
    "check_index",
    "{x} < 0 ? {x} + {length} : {x}",
    compute=_from_start,
    params={
        "length": COUNT.where("a length with room for an index", lambda length, x, _: length or 0 in x.shape),
        "lowest": INTEGER.where("an integer from -length to 0", lambda low, _, params: -params["length"] <= low <= 0),
    },
    loop=_index_loop,
    refuses=Refusal(
        "({x} < {lowest}) | ({x} >= {length})", lambda x, lowest, length: (x < lowest) | (x >= length), _out_of_range
    ),
    examples=[example(np.array([2, -3, 0]), lowest=-3, length=3)],
)


def check_index(index: Tensor, *, lowest: int, length: int, device: Device | None = None) -> Tensor:
    """`index` as non-negative int64 positions. It fails unless all are from `lowest` up to `length`."""
    if length == 0 and index.size:
        raise IndexingError("Every index is out of range for an axis of length 0.")
    return CHECK_INDEX(index, lowest=lowest, length=length, device=device)


def _index_shape(indices: Sequence[Shaped]) -> Shape:
    return broadcast("indexing", *[index.shape for index in indices])


def selected_shape(shape: Shape, indices: Sequence[Shaped], axis: int) -> Shape:
    return (*shape[:axis], *_index_shape(indices), *shape[axis + len(indices) :])


def _places(indices: Sequence[Array], lengths: Shape) -> Array:
    """Positions in the indexed axes, as if these were one."""
    places = indices[0]
    for index, length in zip(indices[1:], lengths[1:], strict=True):
        places = places * length + index
    return places


def _last_writers(xp: ModuleType, indices: Sequence[Array], lengths: Shape) -> Array:
    """For each write, the number of the last write to the same place."""
    places = _places(indices, lengths)
    # Only the places that are written to are touched, so the time does not grow with the table.
    last, flat = xp.empty(math.prod(lengths), np.int64), places.reshape(-1)
    last[flat] = 0
    xp.maximum.at(last, flat, xp.arange(places.size, dtype=np.int64))
    return last[places]


def _is_last_write(xp: ModuleType, *indices: Array, lengths: Shape, shared: int) -> Array:
    shape = _index_shape(indices)
    if shared:
        # Each member of a batch has a table of its own.
        members = xp.arange(math.prod(shape[:shared]), dtype=np.int64)
        indices = (members.reshape(shape[:shared] + (1,) * (len(shape) - shared)), *indices)
        lengths = (members.size, *lengths)
    return _last_writers(xp, indices, lengths) == xp.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def _as_rows(xp: ModuleType, x: Array, new: Array, indices: Sequence[Array], axis: int) -> tuple[Array, Array]:
    """Views of `x` with the indexed axes in front, and of `new` with the indices' own."""
    new = xp.broadcast_to(new, selected_shape(x.shape, indices, axis))

    def to_front(array: Array, count: int) -> Array:
        return array.transpose(*range(axis, axis + count), *range(axis), *range(axis + count, array.ndim))

    return (to_front(x, len(indices)), to_front(new, len(_index_shape(indices)))) if axis else (x, new)


def _are_rising(indices: Sequence[Array], lengths: Shape) -> bool:
    """As those of a mask are. Then no place is written to twice."""
    places = _places(indices, lengths).reshape(-1)
    return bool((places[1:] > places[:-1]).all())


def _scatter(xp: ModuleType, x: Array, new: Array, *indices: Array, axis: int) -> None:
    lengths = x.shape[axis : axis + len(indices)]
    if all(index.size <= 1 for index in indices) or not new.ndim or (xp is np and _are_rising(indices, lengths)):
        x[(slice(None),) * axis + indices] = new
        return
    # Which of several writes to one place wins is not defined, so they are all made to write the last value.
    x, new = _as_rows(xp, x, new, indices, axis)
    last = _last_writers(xp, indices, lengths)
    x[indices] = new.reshape(last.size, *x.shape[len(indices) :])[last]


def _add_at(xp: ModuleType, x: Array, new: Array, *indices: Array, axis: int) -> None:
    x, new = _as_rows(xp, x, new, indices, axis)
    if not dtypes.is_half(x.dtype) and (xp is np or (x.dtype.kind != "c" and x.itemsize >= 4)):
        if xp is np and x.ndim > len(indices) and x.flags.c_contiguous and new.size >= _MANY_TERMS:
            # NumPy adds to single elements several times as fast as to rows, and in the same order.
            width = math.prod(x.shape[len(indices) :])
            elements = _places(indices, x.shape[: len(indices)]).reshape(-1, 1) * width + np.arange(width)
            x, indices, new = x.reshape(-1), (elements.reshape(-1),), new.reshape(-1)
        xp.add.at(x, indices, new)
        return
    # Halves add up in float32, and CuPy's atomic sums take neither narrow nor complex numbers.
    last = _last_writers(xp, indices, x.shape[: len(indices)])
    wide = dtypes.int32 if x.dtype.kind in "biu" else dtypes.real_part(dtypes.accumulator(x.dtype))

    def total(old: Array, terms: Array) -> Array:
        sums = xp.zeros((last.size, *x.shape[len(indices) :]), wide)
        xp.add.at(sums, last, terms.astype(wide, copy=False))
        return old.astype(wide, copy=False) + sums[last]

    rows = xp.asarray(x[indices]).copy()
    if x.dtype.kind == "c":
        rows.real[...], rows.imag[...] = total(rows.real, new.real), total(rows.imag, new.imag)
    else:
        rows[...] = total(rows, new).astype(x.dtype)
    x[indices] = rows


def _selection(shape: Shape, indices: Sequence[Shaped], axis: int) -> Shape:
    """`selected_shape`, if the indices suit the axes."""
    lengths = shape[axis : axis + len(indices)]
    require(indices and len(indices) == len(lengths), "expected one or more indices, each with an axis to index")
    if one_dtype(*indices) != dtypes.int64:
        raise DTypeError(f"expected int64 indices, got {indices[0].dtype}")
    require(0 not in lengths or 0 in _index_shape(indices), "it indexes an axis of length 0")
    return selected_shape(shape, indices, axis)


def _infer_scatter(x: Shaped, new: Shaped, *indices: Shaped, axis: int) -> Spec:
    check_broadcasts_to("setitem", new.shape, _selection(x.shape, indices, axis))
    return Spec(x.shape, one_dtype(x, new))


def _infer_last_write(*indices: Shaped, lengths: Shape, shared: int) -> Spec:
    shape = _selection(lengths, indices, 0)
    require(len(lengths) == len(indices) and shared <= len(shape), "its indices do not suit its params")
    return Spec(shape, dtypes.bool_)


def _written_gradient(g: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor:
    end = axis + len(indices)
    survives = apply(_IS_LAST_WRITE, *indices, lengths=g.shape[axis:end], shared=0)
    survives = apply(RESHAPE, survives, shape=survives.shape + (1,) * (g.ndim - end))
    return keep_where(survives, apply(GATHER, g, *indices, axis=axis))


def _aligned(indices: Sequence[Tensor]) -> list[Tensor]:
    return [with_rank(index, max(other.ndim for other in indices)) for index in indices]


def _with_members(indices: Sequence[Tensor], size: int) -> list[Tensor]:
    """The indices of a batch, after one that picks each member's own table."""
    aligned = _aligned(indices)
    return [iota(replace_axis((1,) * aligned[0].ndim, 0, size), None), *aligned]


def _batch_gather(x: Tensor, *indices: Tensor, axis: int) -> Tensor:
    if batch_size(*indices) == 1:
        return apply(GATHER, x, *map(unbatched, indices), axis=axis + 1)
    if x.shape[0] == 1:
        return moveaxis(apply(GATHER, unbatched(x), *_aligned(indices), axis=axis), axis, 0)
    return moveaxis(apply(GATHER, moveaxis(x, 0, axis), *_with_members(indices, x.shape[0]), axis=axis), axis, 0)


def _batch_scatter(op: Op, x: Tensor, new: Tensor, *indices: Tensor, axis: int) -> Tensor:
    size = batch_size(x, new, *indices)
    each = selected_shape(x.shape[1:], [Spec(index.shape[1:], index.dtype) for index in indices], axis)
    x, new = spread(x, size), with_rank(new, len(each) + 1)
    if batch_size(*indices) == 1:
        return apply(op, x, new, *map(unbatched, indices), axis=axis + 1)
    new = moveaxis(apply(BROADCAST, new, shape=(size, *each)), 0, axis)
    return moveaxis(apply(op, moveaxis(x, 0, axis), new, *_with_members(indices, size), axis=axis), axis, 0)


_ROWS, _COLUMNS, _NONE = np.array([[2], [0], [2]]), np.array([1, 1]), np.zeros(0, np.int64)
_WRITES = [
    example((3, 2), (3, 1, 2), _ROWS, axis=0),
    example((2, 3, 2), (2,), _ROWS, _COLUMNS, axis=1),
    example((3,), (), np.array(1), axis=0),
    example((3, 2), (0, 2), _NONE, axis=0),
]
GATHER: Op = Op(
    "gather",
    inputs="x *indices",
    params={"axis": AXIS},
    infer=lambda x, *indices, axis: Spec(_selection(x.shape, indices, axis), x.dtype),
    kernel=lambda xp, x, *indices, axis: x[(slice(None),) * axis + indices],
    vjp=[lambda g, indices, axis: Patch(ADD_AT, (g, *indices), {"axis": axis}), None],
    jvp=LINEAR,
    batch=_batch_gather,
    # A view adds its positions.
    write_back=lambda _, new, params: Change(SCATTER, [new], params),
    lower=lambda to, x, *indices, axis: to.gather(x, indices, axis),
    indexes=lambda x, *indices, axis: x.shape[axis : axis + len(indices)],
    examples=[example(x, *indices, **params) for (x, _, *indices), params, _ in _WRITES],
)


def _scattering(name: str, overwrite: Callable[..., None], by_x: Rule, by_new: Rule, *, adds: bool) -> Op:
    op: Op = Overwriting(
        name,
        inputs="x new *indices",
        params={"axis": AXIS},
        infer=_infer_scatter,
        overwrite=overwrite,
        extent=lambda x, new, *indices, axis: selected_shape(x.shape, indices, axis),
        vjp=[by_x, by_new, None],
        batch=lambda *inputs, axis: _batch_scatter(op, *inputs, axis=axis),
        lower=lambda to, x, new, *indices, axis: to.scatter(x, new, indices, axis, adds=adds),
        indexes=lambda x, new, *indices, axis: x.shape[axis : axis + len(indices)],
        examples=_WRITES,
    )
    return op


ADD_AT: Op = _scattering(
    "scatter_add", _add_at, lambda g: g, lambda g, indices, axis: apply(GATHER, g, *indices, axis=axis), adds=True
)
SCATTER: Op = _scattering(
    "scatter",
    _scatter,
    lambda g, indices, axis: Patch(SCATTER, (np.zeros((), g.dtype), *indices), {"axis": axis}, onto=g),
    _written_gradient,
    adds=False,
)
# Writes meet only if they agree in the first `shared` axes of the indices.
_IS_LAST_WRITE: Op = Op(
    "is_last_write",
    inputs="*indices",
    params={"lengths": SHAPE, "shared": COUNT},
    infer=_infer_last_write,
    kernel=_is_last_write,
    batch=lambda *indices, lengths, shared: apply(
        _IS_LAST_WRITE, *_aligned(indices), lengths=lengths, shared=shared + 1
    ),
    indexes=lambda *indices, lengths, shared: lengths,
    extent=lambda *indices, lengths, shared: (math.prod(_index_shape(indices)[:shared]), *lengths),
    examples=[example(_ROWS, _COLUMNS, lengths=(3, 2), shared=0)],
)
