"""Making tensors."""

from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, as_shape, check_broadcasts_to
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import COPY, apply, apply_values, as_tensor, copy_value, is_cupy_array, to_value
from tensorrt_lite._core.op import LINEAR, Op, example
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ops.families import on_device
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.shaping import batch_broadcast, stack
from tensorrt_lite._ops.views import acts_as_scalar, as_array
from tensorrt_lite._runtime import dlpack
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError

DeviceLike = str | Device | None


def _infer_full(x: Shaped, *, shape: Shape) -> Spec:
    check_broadcasts_to("full", x.shape, shape)
    return Spec(shape, x.dtype)


def _full(xp: Any, x: Any, *, shape: Shape) -> Any:
    result = xp.empty(shape, x.dtype)
    is_by_value = xp is not np and type(x) is np.ndarray and x != 0
    result[...] = x[()] if is_by_value else on_device(xp, x)
    return result


FULL: Op = Op(
    "full",
    infer=_infer_full,
    kernel=_full,
    vjp=[lambda g: g],
    jvp=LINEAR,
    batch=lambda x, shape: batch_broadcast(FULL, x, shape),
    view=lambda layout, shape: layout.broadcast(shape),
    examples=[example((), shape=(2, 3))],
)
FULL.takes_host_scalars = True

# The positions of a tensor's elements. Fused code computes them and stores nothing.
IOTA = Op(
    "iota",
    inputs="",
    infer=lambda shape: Spec(shape, dtypes.int64),
    kernel=lambda xp, shape: xp.arange(int(np.prod(shape)), dtype=np.int64).reshape(shape),
    examples=[example(shape=(2, 3))],
)


def iota(shape: Shape, device: Device | None) -> Tensor:
    return apply(IOTA, shape=shape, device=device)


def _holds_tensors(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, Tensor | WeakFloat) or is_cupy_array(data)
    return not set(map(type, data)) <= {int, float, bool, complex} and any(map(_holds_tensors, data))


def _as_item(item: Any, dtype: dtypes.DType | None, target: Device | None) -> Tensor:
    """Plain numbers get no device here, so that they go where the tensors beside them lie."""
    if _holds_tensors(item) or (dtype is not None and hasattr(item, "dtype")):
        return asarray(item, dtype=dtype, device=target)
    return wrap(to_value(item, dtype))


def asarray(obj: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor of `obj`'s numbers.

    A tensor that needs no change is returned itself, and a variable gives a snapshot. Other data is copied,
    unless `copy=False`: then the tensor shares an array's memory, and the array must not be written to again.
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    target = resolve_device(device) or current_scope().device
    if copy is False:
        return _share(obj, dtype, target)
    if isinstance(obj, list | tuple) and _holds_tensors(obj):
        obj = stack([_as_item(item, dtype, target) for item in obj])
    is_placed = type(obj) is Tensor and obj.device is not None and target in (None, obj.device)
    if is_placed and not copy and (dtype is None or dtype == obj.dtype):
        return as_tensor(obj)
    # An array meets the checks in `cast`, while Python numbers go straight to their dtype.
    value = to_value(obj, None if hasattr(obj, "dtype") else dtype)
    result = wrap(apply_values(COPY, (), [value], {}, target or value.device)[0])
    return as_array(result if dtype is None else cast(result, dtype, result.device))


def _share(obj: TensorLike, dtype: dtypes.DType | None, target: Device | None) -> Tensor:
    if type(obj) is Tensor or isinstance(obj, np.ndarray) or is_cupy_array(obj):
        value = to_value(obj, share=True)
        home = value.device or target or current_scope().settings.device
        is_in_place = target in (None, home) and (value.device is not None or home.kind == "cpu")
        if is_in_place and value.dtype == obj.dtype and (dtype is None or dtype == obj.dtype):
            return obj if type(obj) is Tensor else as_array(wrap(copy_value(value, home)))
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
    return as_array(wrap(copy_value(value, target)))


def to_device(x: Tensor, device: str | Device, /) -> Tensor:
    """`x` on another device, under any placement policy. It is `x` itself if it lies there already."""
    target = resolve_device(device)
    if target is x.device and type(x) is Tensor:
        return x
    moved = wrap(copy_value(x._value, target))
    return moved if acts_as_scalar(x) else as_array(moved)


def full(shape: int | Shape, fill_value: TensorLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    fill = fill_value if isinstance(fill_value, Tensor) else wrap(to_value(fill_value, dtype))
    fill = fill if dtype is None else cast(fill, dtype)
    return as_array(apply(FULL, fill, shape=as_shape("full", shape), device=resolve_device(device)))


def zeros(shape: int | Shape, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Shape, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def full_like(x: TensorLike, /, fill_value: TensorLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    x = as_tensor(x)
    home = device or current_scope().device or x.device
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=home)


def zeros_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def _plain(number: Any) -> Any:
    return float(number) if isinstance(number, WeakFloat) else number  # type: ignore[arg-type]


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    if step == 0:
        raise ArgumentError("arange: the step cannot be 0.")
    return asarray(np.arange(*map(_plain, (start, stop, step)), dtype=dtype), device=device)


def linspace(
    start: complex, stop: complex, /, num: int, *, dtype: Any = None, device: DeviceLike = None, endpoint: bool = True
) -> Tensor:
    if num < 0:
        raise ArgumentError(f"linspace: num cannot be negative, got {num}.")
    return asarray(np.linspace(_plain(start), _plain(stop), num, endpoint=endpoint, dtype=dtype), device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    rows, columns = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    home = resolve_device(device)
    diagonal = iota((rows, 1), home) + k == iota((columns,), home)
    return cast(diagonal, dtypes.float64 if dtype is None else dtypes.as_dtype(dtype), home)
