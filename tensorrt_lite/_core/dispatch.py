"""The general path of an op: turn operands into values, place the op, and send it down the chain."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core import sequences
from tensorrt_lite._core.op import Op, Params, always, identity
from tensorrt_lite._core.order import strides_of
from tensorrt_lite._core.scope import Scope, current_scope, peek_scope
from tensorrt_lite._core.sequences import holds_tensors
from tensorrt_lite._core.sequences import is_cupy_array as is_cupy_array
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import HostArray, quietly
from tensorrt_lite._runtime.device import Device, preferred
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite.errors import (
    DeviceNotFoundError,
    DTypeError,
    Error,
    PlacementError,
    PlacementWarning,
    ScalarOverflowError,
    ShapeError,
)

MAX_SIGNATURES = 4096
# Copying fewer elements is faster than finding out who else needs them.
MIN_REUSED_SIZE = 1 << 13
_PLAIN = frozenset({int, float, bool, complex, np.float64, np.float32, np.int64})
# A signature grows with its inputs, and the tape nests it once for each that is not watched.
_MAX_SIGNED_INPUTS = 16
# The calls whose shapes and dtypes have passed, each with its kernel and its work.
_kernels: dict[Any, tuple[Any, float]] = {}
_NOT_AT_ONCE: tuple[Any, float] = None, math.inf


def kept(xp: Any, x: Any) -> Any:
    """`x` for a handle of its own. A small part of a large buffer is copied, so as not to hold all of that."""
    base = x.base if type(x) is ndarray else None
    # In bytes, since a compiled kernel's result lies in a block of those.
    is_part = type(base) is ndarray and base.nbytes >= max(MIN_REUSED_SIZE, 4 * x.size) * x.itemsize
    return x.copy("K") if is_part else x


# Inputs are brought to an op's device before its kernel runs, and gradients back, so little is left to do.
COPY = identity("copy", kernel=kept, forwards=always)


def to_value(operand: TensorLike, dtype: dtypes.DType | None = None, *, share: bool = False) -> Value:
    """The value of a tensor, of the tensors in a sequence, or a private copy of other data.

    Every operand is converted here. `dtype` does not apply to one that is a tensor or a CuPy array.
    """
    if isinstance(operand, Tensor):
        return operand._value
    if isinstance(operand, WeakFloat):
        return operand._as_value(dtypes.float64 if dtype is None else dtype)
    if type(operand) not in _PLAIN and type(operand) is not ndarray:
        if holds_tensors(operand):
            return sequences.join(operand, dtype)._value
        if is_cupy_array(operand):
            return _adopt(operand, share)
        if (value := peek_scope().interpreter.stand_in_for(operand)) is not None:
            return value
        if hasattr(operand, "_mask") and isinstance(operand, np.ndarray):
            raise DTypeError("A masked array would lose its mask. Pass array.filled(value) instead.")
    try:
        array = _host_array(operand, dtype, share)
    except Error:
        raise
    except OverflowError as error:
        raise ScalarOverflowError(f"{error}. Cast the tensor to a wider dtype first.") from None
    except (ValueError, TypeError) as error:
        kind = ShapeError if isinstance(error, ValueError) else DTypeError
        raise kind(f"Cannot make a tensor of this {type(operand).__name__}: {error}") from None
    # An unpickled dtype equals NumPy's own but is another object, which keeps NumPy from its fastest loops.
    dtype = dtypes.as_dtype(array.dtype)
    return Value(array if array.dtype is dtype else array.astype(dtype, copy=False).view(dtype), None)


def as_tensor(operand: TensorLike) -> Tensor:
    """A handle for use inside a function of ours. Host data stays without a device until an op runs."""
    if isinstance(operand, Tensor):
        return operand
    tensor = wrap(to_value(operand))
    tensor._strides = strides_of(operand)
    return tensor


def _host_array(operand: Any, dtype: dtypes.DType | None, share: bool) -> HostArray:
    copy, order = (None, "K") if share else (True, "C")
    if type(operand) in _PLAIN or (type(operand) is ndarray and not operand.dtype.hasobject):
        return quietly().run(np.array, operand, dtype, copy=copy, order=order)  # type: ignore[arg-type]
    if hasattr(operand, "__array__") and not isinstance(operand, ndarray):
        # An `__array__` may ignore `copy`, or take none, as PyTorch's does.
        operand = np.asarray(operand)
    # An object may hide a tensor, which can only refuse to leave if it sees the caller's scope. `quietly` has its own.
    with np.errstate(all="ignore") if dtype is not None else contextlib.nullcontext():
        return np.array(operand, dtype, copy=copy, order=order)  # type: ignore[no-any-return, call-overload]


def _adopt(array: Any, share: bool) -> Value:
    dtypes.as_dtype(array.dtype)
    device = manager.gpus().get(array.device.id)
    if device is None:
        raise DeviceNotFoundError(f"A CuPy array lies on gpu:{array.device.id}. {manager.find_gpus().problem}")
    assert isinstance(device._backend, CuPyBackend)
    return Value(device._backend.adopt(array, copy=not share), device)


def apply(op: Op, *operands: TensorLike, device: Device | None = None, **params: Any) -> Tensor:
    values = [x._held or x._value if isinstance(x, Tensor) else to_value(x) for x in operands]
    return wrap(apply_values(op, operands, values, params, device)[0])


def apply_values(
    op: Op, operands: Sequence[TensorLike], values: list[Value], params: Params, device: Device | None = None
) -> list[Value]:
    """Place and run `op` on `values`, which were taken from `operands`."""
    scope = current_scope()
    if scope.shortcut_below and (outputs := _shortcut(op, values, params, device or scope.device, scope)):
        return outputs
    if device is None:
        device = scope.device or choose_device(op, values, params, scope)
    for position, value in enumerate(values):
        if value.device is not device and value.device is not None and op is not COPY and not op.moves_data:
            check_policy(op, position, value, device, scope)
            if (cell := getattr(operands[position], "_cell", None)) is not None:
                scope.interpreter.note_copy(cell, device)
            (values[position],) = scope.interpreter.apply(COPY, [value], {}, device, scope)
    return scope.interpreter.apply(op, values, params, device, scope)


def _shortcut(op: Op, values: list[Value], params: Params, device: Device | None, scope: Scope) -> list[Value] | None:
    """Run any op on finished arrays of one idle device. None leaves the op, or its error, to the chain."""
    if op.many_outputs or op.moves_data or len(values) > _MAX_SIGNED_INPUTS:
        return None
    arrays: list[Any] = []
    signature: list[Any] = [op, *params.items()]
    for value in values:
        if value.device is not device and value.device is not None:
            if device is not None:
                return None
            device = value.device
        arrays.append(data := value.data)
        signature += type(data), data.shape, data.dtype
    device = device or scope.settings.device
    is_host = device._is_host
    if device._backlog or not (is_host or (device._backend.is_asynchronous and scope.settings.execution != "sync")):
        return None
    try:
        kernel, work = _kernels.get(key := (is_host, *signature)) or _check_once(key, op, arrays, params, device)
        if work >= scope.shortcut_below:
            return None
        result = quietly().run(kernel, *arrays) if is_host else device._backend.run(kernel, device._backend.xp, *arrays)
    except Exception:
        return None
    outputs = [Value(np.asarray(result) if is_host and type(result) is not ndarray else result, device)]
    for recorder in scope.recorders:
        recorder.record(op, values, params, outputs, key if is_host else None)
    return outputs


def _check_once(key: Any, op: Op, arrays: list[Any], params: Params, device: Device) -> tuple[Any, float]:
    """A call's kernel and its work. A launch is no work, but one that leaves a check behind takes the chain."""
    specs, found = op.specs(arrays, params), _NOT_AT_ONCE
    if device._is_host:
        if all(type(x) is ndarray for x in arrays):
            found = op.on_host(arrays, params), op.work(arrays, specs, params)
    elif op.can_fail is None or not op.can_fail(*arrays, **params):
        others = [x for x in arrays if type(x) is not device._backend.array_type]
        if all(op.takes_host_scalars and type(x) is ndarray and not x.shape for x in others):
            found = functools.partial(op.kernel, **params), 0
    if len(_kernels) >= MAX_SIGNATURES:
        _kernels.clear()
    _kernels[key] = found
    return found


def apply_placed(op: Op, values: Sequence[Value], params: Params, device: Device) -> list[Value]:
    """Run an op whose device is settled. No policy applies to inputs that lie elsewhere."""
    scope = current_scope()
    return scope.interpreter.apply(op, values, params, device, scope)


def copy_value(value: Value, device: Device | None = None) -> Value:
    """A value that is distinct from `value`, equal to it, and passes gradients on to it."""
    return apply_values(COPY, (), [value], {}, device or value.device)[0]


def choose_device(op: Op, values: Sequence[Value], params: Params, scope: Scope) -> Device:
    if scope.settings.rules:
        operands = [value.data for value in values]
        if not any(operand.shape or value.device for operand, value in zip(operands, values, strict=True)):
            # An op that creates a tensor is sized by its result.
            spec = op.specs(operands, params)[0]
            size, dtype = int(np.prod(spec.shape)), spec.dtype
        else:
            largest = max(values, key=lambda value: (value.data.size, value.device is not None))
            size, dtype = largest.data.size, largest.dtype
        for rule in scope.settings.rules:
            if rule.matches(op.name, dtype, size):
                return rule.device
    chosen = None
    for value in values:
        if (device := value.device) is not None and device is not chosen:
            chosen = device if chosen is None else preferred((chosen, device))
    return chosen or scope.settings.device


def check_policy(op: Op, position: int, value: Value, device: Device, scope: Scope) -> None:
    policy = scope.placement
    if policy == "silent" or (policy == "silent_for_int32" and value.dtype == dtypes.int32):
        return
    problem = f"{op.name} runs on {device}, but its input {position} ({describe(value)}) lies on {value.device}"
    if policy != "warn":
        raise PlacementError(
            f"{problem}, and the placement policy is {policy!r}. Move it with .to_device('{device}'), "
            "or use placement='silent'."
        )
    warn(f"{problem}, so it is copied. Use .to_device('{device}') to do so on purpose.", PlacementWarning)
