"""Reading a distribution's arguments. Numbers on the host are checked at the call, and tensors on their device."""

from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._autodiff.custom import refusing_gradient
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, as_shape, broadcast, check_broadcasts_to
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite.errors import DTypeError

Size: TypeAlias = int | Shape | None
# A Python number, a NumPy array or a tensor.
Parameter: TypeAlias = Any


def parameter(name: str, given: TensorLike) -> Parameter:
    if type(given) in (int, float) or isinstance(given, WeakFloat):
        return given
    if isinstance(given, Tensor):
        # A variable is read once, so that what is checked is what is used.
        read: Any = wrap(given._value)
    else:
        read = value.data if (value := to_value(given)).device is None else wrap(value)
    if read.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real parameters, got {read.dtype}.")
    return read


def not_negative(name: str, label: str, given: TensorLike) -> Parameter:
    x = parameter(name, given)
    return refusing(x, x < 0, f"{name}: {label} cannot be negative.")


def positive(name: str, label: str, given: TensorLike) -> Parameter:
    x = parameter(name, given)
    return refusing(x, x <= 0, f"{name}: {label} has to be positive.")


def without_gradient(name: str, label: str, given: TensorLike) -> Parameter:
    x = parameter(name, given)
    message = (
        f"{name}: {label} is being differentiated, but a discrete draw passes no gradient on to it. "
        f"Pass stop_gradient({label}) if that is meant."
    )
    return wrap(refusing_gradient(x._value, message)) if isinstance(x, Tensor) else x


def doubled(x: Parameter) -> Tensor:
    """In double precision, on the device of the enclosing draw."""
    return cast(x, dtypes.float64) if isinstance(x, Tensor) else asarray(x, dtype=dtypes.float64)


def shape_of(x: Parameter) -> Shape:
    return x.shape if isinstance(x, Tensor | np.ndarray) else ()


def shape_for(name: str, size: Size, *parameters: Parameter) -> Shape:
    least = broadcast(name, *map(shape_of, parameters))
    if size is None:
        return least
    check_broadcasts_to(name, least, as_shape(name, size))
    return as_shape(name, size)


def float_dtype(name: str, dtype: Any) -> dtypes.DType:
    result = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(result):
        raise DTypeError(f"{name}: expected a float dtype, got {result}.")
    return result
