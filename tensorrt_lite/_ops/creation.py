"""Making tensors."""

import math
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Spec, as_integer, as_shape, broadcast
from tensorrt_lite._core import order, sequences
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import COPY, apply, apply_values, as_tensor, copy_value, is_cupy_array, to_value
from tensorrt_lite._core.op import Op, example
from tensorrt_lite._core.schema import SHAPE
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, is_tensor, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.families import on_device, promote
from tensorrt_lite._ops.gradient_control import STAND_IN
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array
from tensorrt_lite._ops.shape.shaping import broadcasting, stack
from tensorrt_lite._runtime import dlpack
from tensorrt_lite._runtime.backend import HostArray, quietly
from tensorrt_lite._runtime.device import Device, preferred
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError

DeviceLike = str | Device | None


def _full(xp: Any, x: Any, *, shape: Shape) -> Any:
    if xp is np and not x.shape and not any(x.tobytes()):
        # The system hands out large blocks already cleared.
        return np.zeros(shape, x.dtype)
    result = xp.empty(shape, x.dtype)
    is_by_value = xp is not np and type(x) is np.ndarray and x != 0
    result[...] = x[()] if is_by_value else on_device(xp, x)
    return result


FULL = broadcasting("full", _full, examples=[example((), shape=(2, 3))])
FULL.takes_host_scalars = True

# The positions of a tensor's elements. Fused code computes them and stores nothing.
IOTA = Op(
    "iota",
    inputs="",
    params={"shape": SHAPE},
    infer=lambda shape: Spec(shape, dtypes.int64),
    kernel=lambda xp, shape: xp.arange(math.prod(shape), dtype=np.int64).reshape(shape),
    lower=lambda to, shape: to.iota(),
    examples=[example(shape=(2, 3))],
)


def iota(shape: Shape, device: Device | None) -> Tensor:
    return apply(IOTA, shape=shape, device=device)


def home_of(*operands: Any) -> Device | None:
    """Where an op on these would run, if any of them has a say. A function of them makes its helpers there."""
    devices = [x.device for x in operands if isinstance(x, Tensor) and x.device is not None]
    return current_scope().device or (devices[0] if len(devices) == 1 else preferred(devices))


def together(*operands: Tensor) -> list[Tensor]:
    """The operands, with host data put beside the others, which a step on it alone would not do."""
    home = home_of(*operands)
    return [wrap(copy_value(x._value, home)) if x.device is None else x for x in operands]


def numbers_of(x: Tensor, name: str) -> HostArray:
    """Wait for numbers that a result's shape depends on. A traced or batched tensor has none, and raises."""
    if x.device is None and type(data := x._value.data) is np.ndarray:
        return data
    return x._on_host(f"{name}, whose result's shape depends on data,", is_deliberate=True)


def _joined(items: Any, dtype: dtypes.DType | None, target: Device | None = None, depth: int = 0) -> Tensor:
    """One tensor of a nested sequence that holds some."""
    sequences.check_depth(depth)

    def as_item(item: Any) -> Tensor:
        if sequences.holds_tensors(item, depth + 1):
            return _joined(item, dtype, target, depth + 1)
        if isinstance(item, Tensor | WeakFloat) or (dtype is not None and hasattr(item, "dtype")):
            return asarray(item, dtype=dtype, device=target)
        # Plain numbers get no device here, so that they go where the tensors beside them lie.
        return wrap(to_value(item, dtype))

    return stack(list(map(as_item, items)))


sequences.join = _joined


def asarray(obj: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor of `obj`'s numbers.

    A tensor that needs no change is returned itself, and a variable gives a snapshot. Other data is copied,
    unless `copy=False`: then the tensor shares an array's memory, and the array must not be written to again.
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    target = resolve_device(device) or current_scope().device
    if copy is False:
        return _share(obj, dtype, target)
    if target is not None and sequences.holds_tensors(obj):
        obj = _joined(obj, dtype, target)
    is_placed = is_tensor(obj) and obj.device is not None and target in (None, obj.device)
    if is_placed and not copy and (dtype is None or dtype == obj.dtype):
        return as_tensor(obj)
    # An array meets the checks in `cast`, while Python numbers go straight to their dtype.
    value = to_value(obj, None if hasattr(obj, "dtype") else dtype)
    result = order.like(wrap(apply_values(COPY, (), [value], {}, target or value.device)[0]), obj)
    return as_array(result if dtype is None else cast(result, dtype, result.device))


def _share(obj: TensorLike, dtype: dtypes.DType | None, target: Device | None) -> Tensor:
    if is_tensor(obj) or isinstance(obj, np.ndarray) or is_cupy_array(obj):
        value = to_value(obj, share=True)
        home = value.device or target or current_scope().settings.device
        is_in_place = target in (None, home) and (value.device is not None or home._is_host)
        if is_in_place and value.dtype == obj.dtype and (dtype is None or dtype == obj.dtype):
            return obj if is_tensor(obj) else as_array(order.like(wrap(copy_value(value, home)), obj))
    raise ArgumentError(
        f"asarray(copy=False): this {type(obj).__name__} cannot be shared. That needs an array which has "
        "the dtype and lies on the device already."
    )


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor of another library's array, on the array's device unless `device` says otherwise.

    Unless `copy` is set or the device differs, it shares the array's memory, which must not be written to again.
    """
    if not hasattr(x, "__dlpack__") or not hasattr(x, "__dlpack_device__"):
        raise ArgumentTypeError(f"from_dlpack: a {type(x).__name__} does not support DLPack. Use asarray.")
    target = resolve_device(device)
    value = x._value if isinstance(x, Tensor) else Value(*dlpack.take_in(x, target, copy))
    dtypes.as_dtype(value.dtype)
    if copy is False and target not in (None, value.device):
        raise BufferError(f"from_dlpack(copy=False): the array lies on {value.device}, not on {target}.")
    return as_array(order.like(wrap(copy_value(value, target)), x if isinstance(x, Tensor) else value.data))


def fresh(x: Tensor) -> Tensor:
    """A new handle that is no view. It costs no copy, since values never change."""
    return order.like(wrap(copy_value(x._value)), x)


def to_device(x: Tensor, device: str | Device, /, *, stream: Any = None) -> Tensor:
    """`x` on another device, under any placement policy. It is `x` itself if it lies there already."""
    if stream is not None:
        raise ArgumentError(f"to_device: each device copies on its own streams, so leave out stream={stream!r}.")
    target = resolve_device(device)
    if target is x.device and is_tensor(x):
        return x
    moved = order.like(wrap(copy_value(x._value, target)), x)
    return moved if acts_as_scalar(x) else as_array(moved)


def full(shape: int | Shape, fill_value: TensorLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """A tensor of `shape` that is filled with `fill_value`, and by default has its dtype."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    fill = fill_value if isinstance(fill_value, Tensor) else wrap(to_value(fill_value, dtype))
    fill = fill if dtype is None else cast(fill, dtype)
    return as_array(apply(FULL, fill, shape=as_shape("full", shape), device=resolve_device(device)))


def zeros(shape: int | Shape, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """A tensor of zeros, by default float64."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Shape, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """A tensor of ones, by default float64."""
    return full(shape, 1.0, dtype=dtype, device=device)


def full_like(x: TensorLike, /, fill_value: TensorLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """`full`, with the shape of `x`, and by default its dtype and device."""
    x = as_tensor(x)
    filled = full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or home_of(x))
    return order.like(filled, x)


def zeros_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty(shape: int | Shape, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """The same as `zeros`, so that no result depends on what memory held before."""
    return zeros(as_shape("empty", shape), dtype=dtype, device=device)


def empty_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype=dtype, device=device)


def _as_end(end: Any) -> Any:
    return end if isinstance(end, int | float | complex | np.generic) else as_tensor(end)


def _number_in(end: Any) -> Any:
    if not isinstance(end, Tensor):
        return float(end) if isinstance(end, WeakFloat) else end  # type: ignore[arg-type]
    if end.ndim:
        raise ShapeError(f"arange: expected numbers, or tensors with no axes, got shape {end.shape}.")
    return numbers_of(end, "arange")[()]


def arange(
    start: TensorLike, /, stop: TensorLike = None, step: TensorLike = 1, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    """From `start` in steps of `step`, up to but without `stop`.

    The length depends on all three, so tensors among them are waited for. Gradients reach `start` and `step`.
    """
    ends = list(map(_as_end, (0, start, step) if stop is None else (start, stop, step)))
    numbers, home = list(map(_number_in, ends)), resolve_device(device) or home_of(*ends)
    if numbers[2] == 0:
        raise ArgumentError("arange: the step cannot be 0.")
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    try:
        result = asarray(quietly().run(lambda: np.arange(*numbers, dtype=dtype)), device=home)
    except (ValueError, TypeError) as error:
        kind = ArgumentError if isinstance(error, ValueError) else ArgumentTypeError
        raise kind(f"arange: cannot count from {numbers[0]} to {numbers[1]} by {numbers[2]}: {error}.") from None
    moves = any(isinstance(end, Tensor) and dtypes.is_float(end.dtype) for end in ends[::2])
    if not moves or not dtypes.is_differentiable(result.dtype):
        return result
    with Override(device=result.device):
        return apply(STAND_IN, result, cast(ends[0] + iota(result.shape, None) * ends[2], result.dtype))


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values along a new first axis. The ends may be tensors, and gradients reach them."""
    num, ends = as_integer("linspace", "num", num), [_as_end(start), _as_end(stop)]
    if num < 0:
        raise ArgumentError(f"linspace: num cannot be negative, got {num}.")
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    is_whole = dtype is not None and dtype.kind in "iu"
    if not any(isinstance(end, Tensor | WeakFloat) for end in ends):
        values = quietly().run(np.linspace, start, stop, num, endpoint=endpoint)
        return asarray(np.floor(values) if is_whole else values, dtype=dtype, device=device)
    kinds = [end.dtype if isinstance(end, Tensor | np.generic) else end.__class__ for end in ends]
    natural = dtypes.inexact(promote(*kinds))
    with Override(device=resolve_device(device) or home_of(*ends)):
        first, last = (asarray(end, dtype=dtypes.accumulator(natural)) for end in ends)
        places = iota((num, *[1] * len(broadcast("linspace", first.shape, last.shape))), None)
        step = (last - first) / max(num - bool(endpoint), 1)
        result = cast(places, dtypes.real_part(step.dtype)) * step + first
        if endpoint and num > 1:
            result = where(places == num - 1, last, result)
        return cast(result // 1 if is_whole else result, natural if dtype is None else dtype)


def beside_diagonal(name: str, shape: Shape, k: int, device: Device | None) -> tuple[Tensor, Tensor]:
    """Each column's number, and for each row the column in which diagonal `k` crosses it. They broadcast to `shape`."""
    rows, columns = shape
    k = max(-rows, min(as_integer(name, "k", k), columns))
    return iota((columns,), device), iota((rows, 1), device) + k


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    """A matrix with ones on its diagonal number `k`, and zeros elsewhere."""
    shape, home = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols)), resolve_device(device)
    columns, crossings = beside_diagonal("eye", shape, k, home)
    return cast(columns == crossings, dtypes.float64 if dtype is None else dtypes.as_dtype(dtype), home)
