"""Making tensors: from data, filled, evenly spaced, and as grids."""

import math
from collections.abc import Callable
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_shape, replace_axis
from tensorrt_lite._core.order import like as ordered_like
from tensorrt_lite._core.order import ordered
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.arguments import is_in_order, laid_out, named, one_of, order_of, refuse
from tensorrt_lite._numpy.operands import all_viewed, check_rank, in_common, is_array, on_host, operand, tensor
from tensorrt_lite._numpy.shortcuts import shortened
from tensorrt_lite._ops import creation
from tensorrt_lite._ops.creation import fresh, home_of
from tensorrt_lite._ops.elementwise import arithmetic, logic, transcendental
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.shape import arranging, shaping
from tensorrt_lite._ops.statistics import sets
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError

__all__ = [
    "arange", "array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "astype", "copy", "empty",
    "empty_like", "eye", "from_dlpack", "fromfunction", "full", "full_like", "geomspace", "identity", "indices", "ix_",
    "linspace", "logspace", "meshgrid", "mgrid", "ogrid", "ones", "ones_like", "tri", "vander", "zeros", "zeros_like",
]  # fmt: skip


def _place(device: Any, like: Any) -> Any:
    return like.device if device is None and isinstance(like, Tensor) else device


@shortened
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Tensor:
    refuse("array", ndmax=ndmax != 0)
    x = asarray(object, dtype, order, copy=copy, like=like)
    return x if x.ndim >= ndmin else shaping.expand_dims(x, tuple(range(ndmin - x.ndim)))


def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None, like: Any = None
) -> Tensor:
    if not copy and device is None:
        with Override(device=_place(None, like) or current_scope().device):
            # A variable gives a view too, as does a trace's stand-in for an array, so that no write is lost.
            is_viewed = isinstance(a, Variable) or (isinstance(a, Tensor) and a.device is None and a.ndim > 0)
            a = a[...] if is_viewed else a if copy is False and not is_array(a) else viewed(a, dtype)
    x = creation.asarray(a, dtype=dtype, device=_place(device, like), copy=copy)
    if order is None or (x is a and order in ("A", "a")):
        return x
    if copy is False and not is_in_order(x, order_of("asarray", order, x)):
        raise ArgumentError(f"asarray(copy=False): this tensor is not in order {order!r}, so it has to be copied.")
    return laid_out("asarray", x, order, a)


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="C", ndmin=1, like=like)


def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="F", ndmin=1, like=like)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    if is_array(x) and device is None and not copy:
        with Override(device=None if isinstance(x, Tensor) else creation.from_dlpack(x).device):
            return asarray(x)
    return creation.from_dlpack(x, device=device, copy=copy)


@shortened
def copy(a: Any, order: str = "K", subok: bool = False) -> Tensor:
    return array(a, order=order)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    return logic.astype(tensor(x) if copy else viewed(x), dtype, copy=copy, device=device)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Tensor:
    return laid_out("full", creation.full(shape, operand(fill_value), dtype=dtype, device=_place(device, like)), order)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    x = a if isinstance(a, np.ndarray) else tensor(a)
    shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
    letter = order_of("full_like", order, x)
    filled = full(shape, fill_value, dtype, letter, device=device or home_of(x))
    return ordered_like(filled, x) if letter == "K" else filled


def _filled(name: str, value: float) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def new(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None) -> Tensor:
        return full(as_shape(name, shape), value, dtype, order, device=device, like=like)

    def alike(
        a: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None, *, device: Any = None
    ) -> Tensor:
        return full_like(a, value, dtype, order, subok, shape, device=device)

    return shortened(named(name, new)), shortened(named(f"{name}_like", alike))


zeros, zeros_like = _filled("zeros", 0.0)
ones, ones_like = _filled("ones", 1.0)
# Zeros, so that no result depends on what memory held before.
empty, empty_like = _filled("empty", 0.0)


def ndarray(
    shape: Any = None, dtype: Any = float, buffer: Any = None, offset: int = 0, strides: Any = None, order: Any = None
) -> Tensor:
    """What calling the class does. A list is refused, since other libraries' tensors would take it for data."""
    lengths = shape if isinstance(shape, tuple) else (shape,)
    if not all(hasattr(length, "__index__") and not np.ndim(length) for length in lengths):
        raise ArgumentTypeError(
            "Tensor is not called directly on data: use asarray(data). As NumPy's ndarray it takes a shape, which "
            "is an integer or a tuple of them."
        )
    refuse("ndarray", buffer=isinstance(buffer, Tensor), strides=buffer is None and strides is not None)
    if buffer is None:
        return empty(shape, dtype, order or "C")
    return viewed(np.ndarray(as_shape("ndarray", shape), dtype, buffer, offset, strides, order))


def eye(
    N: int, M: Any = None, k: int = 0, dtype: Any = float, order: str = "C", *, device: Any = None, like: Any = None
) -> Tensor:
    return laid_out("eye", creation.eye(N, M, k=k, dtype=dtype, device=_place(device, like)), order)


def identity(n: int, dtype: Any = None, *, like: Any = None) -> Tensor:
    return eye(n, dtype=dtype, like=like)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Tensor:
    return arranging.tril(ones((N, N if M is None else M), dtype, like=like), k=k)


@shortened
def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Tensor:
    if start is None and stop is None:
        raise ArgumentError("arange: expected at least where to stop.")
    first, step = 0 if start is None else start, 1 if step is None else step
    return creation.arange(first, stop, step, dtype=dtype, device=_place(device, like))


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    start, stop = operand(start), operand(stop)
    values = creation.linspace(start, stop, num, dtype=dtype, device=device, endpoint=endpoint)
    values = fresh(shaping.moveaxis(values, 0, axis)) if axis else values
    if not retstep:
        return values
    first, last = in_common(start, stop, at_least=float)
    return values, (last - first) / (num - endpoint if num > endpoint else math.nan)


def _placed(values: Tensor, dtype: Any, axis: int) -> Tensor:
    return fresh(shaping.moveaxis(values if dtype is None else values.astype(dtype), 0, axis))


def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Tensor:
    if not np.ndim(base := operand(base)):
        return _placed(transcendental.pow(base, linspace(start, stop, num, endpoint)), dtype, axis)
    given = in_common(start, stop, base, at_least=float)
    start, stop, base = arranging.broadcast_arrays(*given)
    result = _placed(transcendental.pow(base, linspace(start, stop, num, endpoint)), dtype, axis)
    return ordered(result, _with_bases, given, axis)


def _with_bases(start: Any, stop: Any, base: Any, axis: int) -> Any:
    return np.logspace(start, stop, 2, base=base, axis=axis)


def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Tensor:
    if any(np.isscalar(end) and end == 0 for end in (start, stop)):
        raise ArgumentError("geomspace: a geometric sequence cannot hold zero.")
    wanted = dtypes.float64 if dtype is None else np.promote_types(dtypes.as_dtype(dtype), dtypes.float64)
    first, last = arranging.broadcast_arrays(*in_common(start, stop, at_least=wanted))
    turn = arithmetic.sign(first)
    values = logspace(transcendental.log10(first / turn), transcendental.log10(last / turn), num, endpoint) * turn
    if num > 1 and endpoint:
        values[-1] = last
    values[:1] = first
    return _placed(values, dtype, axis)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    vectors = all_viewed(*xi)
    if copy and not sparse:
        return arranging.meshgrid(*vectors, indexing=indexing)
    one_of("meshgrid", "indexing", indexing, "xy", "ij")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [x.reshape(replace_axis((1,) * len(xi), axis, -1)) for x, axis in zip(vectors, axes, strict=True)]
    return tuple(map(fresh, lines)) if copy else tuple(lines) if sparse else arranging.broadcast_arrays(*lines)


def ix_(*args: Any) -> tuple[Tensor, ...]:
    vectors = [check_rank("ix_", x, 1, 1) for x in all_viewed(*args)]
    chosen = [sets.nonzero(x)[0] if x.dtype.kind == "b" else x if x.size else x.astype(int) for x in vectors]
    return meshgrid(*chosen, copy=False, sparse=True, indexing="ij")


def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [creation.iota((length,), None).astype(dtype) for length in as_shape("indices", dimensions)]
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grids if sparse else shaping.stack(grids) if grids else zeros(0, dtype)


def fromfunction(function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any) -> Any:
    return function(*asarray(indices(shape, dtype), like=like), **kwargs)


def plain_slice(name: str, part: slice) -> slice:
    bounds = [part.start, part.stop, part.step]
    return slice(*[x if x is None or type(x) in (int, float, complex) else on_host(name, x).item() for x in bounds])


@final
class _Grid:
    """Indexed with slices, it gives their grid. A step of `5j` asks for five points, the stop among them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return creation.asarray(np.ogrid[plain_slice(self._name, key)])
        lines = tuple(map(creation.asarray, np.ogrid[tuple(plain_slice(self._name, part) for part in key)]))
        return lines if self._name == "ogrid" else shaping.stack(arranging.broadcast_arrays(*lines))


mgrid, ogrid = _Grid("mgrid"), _Grid("ogrid")


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    column = check_rank("vander", tensor(x), 1, 1)[:, None]
    count, dtype = len(column) if N is None else N, np.promote_types(column.dtype, int)
    factors = shaping.concat([ones_like(column), full((len(column), max(count - 1, 0)), column)], axis=1)
    powers = factors.cumprod(1, dtype)[:, :count]
    return fresh(powers if increasing else powers[:, ::-1])
