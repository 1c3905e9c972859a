"""Reading and writing at positions, and converting positions."""

import functools
import math
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_axes, as_axis, as_shape, describe, replace_axis
from tensorrt_lite._core.order import fortran_if
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import check_cast, editing, into, mask_for, one_of, order_of
from tensorrt_lite._numpy.operands import beside, check_rank, in_common, operand, positions, tensor, tensors
from tensorrt_lite._numpy.shaping import atleast_1d, ravel, resize
from tensorrt_lite._ops.creation import fresh, zeros
from tensorrt_lite._ops.elementwise import arithmetic, logic
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.indexing import subscripts
from tensorrt_lite._ops.inspection import is_weak, kind_of
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape import arranging, shaping
from tensorrt_lite._ops.statistics import sets
from tensorrt_lite.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "argwhere", "choose", "compress", "copyto", "diag", "diagflat", "diagonal", "extract", "fill_diagonal",
    "flatnonzero", "nonzero", "place", "put", "put_along_axis", "putmask", "ravel_multi_index", "take",
    "take_along_axis", "unravel_index",
]  # fmt: skip


def _in_range(name: str, index: Tensor, length: int, mode: str, *, counts_from_end: bool = False) -> Tensor:
    one_of(name, "mode", mode, "raise", "wrap", "clip")
    if index.dtype.kind not in "iub" and index.size:
        raise DTypeError(f"{name}: expected integer indices, got {describe(index)}. Use astype.")
    index = logic.cast(index, dtypes.int64)
    if mode != "raise":
        return index % length if mode == "wrap" else arithmetic.clip(index, 0, length - 1)
    problem = f"{name}: an index is out of range for the given shape or choices."
    return index if counts_from_end else refusing(index, (index < 0) | (index >= length), problem)


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
    x, index = tensors(a, indices)
    length = x.size if axis is None else x.shape[as_axis("take", axis, x.ndim)]
    index = _in_range("take", index, length, mode, counts_from_end=True)
    return into("take", out, subscripts.take(x, index, axis=axis))


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    x, index = tensors(arr, indices)
    return subscripts.take_along_axis(ravel(x) if axis is None else x, index, axis=axis or 0)


def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
    index = _in_range("choose", tensors(a, *choices)[0], len(choices), mode)
    index, *options = arranging.broadcast_arrays(index, *in_common(*choices, near=index))
    chosen = subscripts.take_along_axis(shaping.stack(options), index[None], axis=0)[0]
    return into("choose", out, fortran_if(fresh(chosen), False) if chosen.ndim > 1 else chosen)


def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Tensor:
    mask, x = tensors(condition, a)
    return take(x, sets.nonzero(check_rank("compress", mask, 1, 1))[0], axis, out)


def extract(condition: Any, arr: Any) -> Tensor:
    mask, x = tensors(condition, arr)
    return compress(ravel(mask), x)


def nonzero(a: Any) -> tuple[Tensor, ...]:
    return sets.nonzero(tensor(a))


def flatnonzero(a: Any) -> Tensor:
    return nonzero(ravel(a))[0]


def argwhere(a: Any) -> Tensor:
    x = tensor(a)
    return fortran_if(fresh(shaping.stack(nonzero(atleast_1d(x)), axis=1)[:, : x.ndim]), is_fortran=True)


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    index, values = tensors(ind, v, a)[:2]
    with editing("put", a, index, values, writes_once=True) as x:
        if values.size:
            index = _in_range("put", ravel(index), x.size, mode, counts_from_end=True)
            x.reshape(-1)[index] = resize(values, index.size)


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    with editing("put_along_axis", arr, indices, values, writes_once=True) as draft:
        x = draft.reshape(-1) if axis is None else draft
        along = as_axis("put_along_axis", axis or 0, x.ndim)
        key = [positions(n, x).reshape(replace_axis((1,) * x.ndim, i, n)) for i, n in enumerate(x.shape)]
        key[along] = check_rank("put_along_axis", beside(x, indices), x.ndim, x.ndim)
        x[tuple(key)] = values


def _flat_mask(name: str, x: Tensor, mask: Any) -> Tensor:
    chosen = ravel(beside(x, mask, dtypes.bool_))
    if chosen.size != x.size:
        raise ShapeError(f"{name}: expected a mask of {x.size} elements, got {chosen.size}.")
    return chosen


def putmask(a: Any, /, mask: Any, values: Any) -> None:
    with editing("putmask", a, mask, values) as x:
        flat, chosen, new = x.reshape(-1), _flat_mask("putmask", x, mask), beside(x, values, x.dtype)
        if new.size:
            flat[...] = logic.where(chosen, resize(new, x.size), flat)


def place(arr: Any, mask: Any, vals: Any) -> None:
    with editing("place", arr, mask, vals) as x:
        flat, chosen, new = x.reshape(-1), _flat_mask("place", x, mask), beside(x, vals, x.dtype)
        if not new.size:
            raise ArgumentError("place: expected at least one value.")
        flat[...] = logic.where(chosen, take(new, chosen.cumsum() - 1, mode="wrap"), flat)


def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    with editing("copyto", dst, src, where) as x:
        source, old = operand(src), fresh(x)
        given = promote(x.dtype, kind_of(source)) if is_weak(source) else beside(x, source).dtype
        check_cast("copyto", given, x.dtype, casting)
        x[...] = source
        if where is not True:
            x[...] = logic.where(mask_for("copyto", x, where), x, old)


def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    with editing("fill_diagonal", a, val, writes_once=True) as x:
        if check_rank("fill_diagonal", x, 2).ndim > 2 and len(set(x.shape)) > 1:
            raise ShapeError(f"fill_diagonal: with more than two axes, all must be equally long; got {x.shape}.")
        step, side = sum(x.shape[-1] ** power for power in range(x.ndim)), x.shape[-1]
        line, values = x.reshape(-1)[: None if wrap else side**x.ndim : step], beside(x, val, x.dtype)
        if values.size:
            line[...] = resize(values, line.size)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    from tensorrt_lite import linalg

    x = check_rank("diagonal", viewed(a), 2)
    return linalg.diagonal(shaping.moveaxis(x, as_axes("diagonal", (axis1, axis2), x.ndim), (-2, -1)), offset=offset)


def diag(v: Any, k: int = 0) -> Tensor:
    x = check_rank("diag", viewed(v), 1, 2)
    if x.ndim == 2:
        return diagonal(x, k)
    result, line = zeros((len(x) + abs(k),) * 2, dtype=x.dtype, device=x.device), positions(len(x), x)
    result[line + max(-k, 0), line + max(k, 0)] = x
    return result


def diagflat(v: Any, k: int = 0) -> Tensor:
    return diag(ravel(v), k)


def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    lengths, step = as_shape("unravel_index", shape), 1 if order_of("unravel_index", order) == "F" else -1
    rest, places = _in_range("unravel_index", tensor(indices), math.prod(lengths), "raise"), []
    for length in lengths[::step]:
        places.append(rest % length)
        rest = rest // length
    return tuple(places[::step])


def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Tensor:
    name, lengths, places = "ravel_multi_index", as_shape("ravel_multi_index", dims), tensors(*multi_index)
    modes = [mode] * len(lengths) if isinstance(mode, str) else mode
    if not len(places) == len(modes) == len(lengths):
        raise ArgumentError(f"{name}: expected an index and a mode for each of {len(lengths)} axes.")
    digits = [(_in_range(name, x, n, how), n) for x, n, how in zip(places, lengths, modes, strict=True)]
    digits = digits[::-1] if order_of(name, order) == "F" else digits
    return functools.reduce(lambda flat, digit: flat * digit[1] + digit[0], digits[1:], fresh(digits[0][0]))
