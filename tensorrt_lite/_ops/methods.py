"""A tensor's operators and methods, which importing this module installs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base.shapes import Axes, describe
from tensorrt_lite._core.dispatch import copy_value, is_cupy_array
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops import arithmetic, creation, indexing, logic, reductions, shaping, transcendental
from tensorrt_lite._ops.products import matmul
from tensorrt_lite._ops.shortcuts import Binary
from tensorrt_lite._ops.views import acts_as_scalar, as_array, layout_of, prepare_write, write
from tensorrt_lite.errors import DTypeError, ShapeError

OPERATORS: dict[str, Binary] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": transcendental.pow,
    "matmul": matmul,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
    "lshift": logic.bitwise_left_shift,
    "rshift": logic.bitwise_right_shift,
}


def fit_result(name: str, result: Tensor, target: Tensor) -> Tensor:
    """`result` in the dtype of the `target` that it is written to, under NumPy's rules for `+=`."""
    if result.dtype != target.dtype and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(f"{name}: a {result.dtype} result cannot be written to {describe(target)}. Use astype.")
    if result.shape != target.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} cannot be written to {describe(target)}.")
    return logic.cast(result, target.dtype, result.device)


def _reflected(function: Binary) -> Binary:
    return lambda x1, x2, /: function(x2, x1)


def _in_place(function: Any) -> Binary:
    def update(x: Tensor, other: TensorLike, /) -> Tensor:
        prepare_write(x)
        result: Tensor = function(x, other)
        if acts_as_scalar(x):
            peek_scope().interpreter.note_write(x)
            return result
        write(x, fit_result(function.__name__, result, x)._value)
        return x

    return update


def _equality(function: Binary) -> Callable[[Tensor, Any], Any]:
    def compare(x: Tensor, other: Any, /) -> Any:
        # Leaving other objects to Python keeps `x == None` and `x in ["a"]` working.
        is_data = isinstance(other, Tensor | int | float | complex | np.ndarray | np.generic | list | tuple)
        return function(x, other) if is_data or is_cupy_array(other) else NotImplemented

    return compare


def _spread(arguments: tuple[Any, ...]) -> Any:
    """Read both `f(2, 3)` and `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    return shaping.reshape(x, _spread(shape))


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    order = _spread(axes) if axes else None
    return shaping.permute_dims(x, range(x.ndim - 1, -1, -1) if order is None else order)


def _ravel(x: Tensor) -> Tensor:
    # Unlike `reshape`, NumPy's `ravel` copies whatever has gaps.
    return shaping.reshape(x, -1, copy=None if layout_of(x).is_dense else True)


def _contains(x: Tensor, element: TensorLike) -> bool:
    return bool(reductions.any(x == element))


def _copy(x: Tensor) -> Tensor:
    result = wrap(copy_value(x._value))
    return result if acts_as_scalar(x) else as_array(result)


def _with_ddof(statistic: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        return statistic(x, axis, correction=ddof, keepdims=keepdims)

    return method


def _flat_by_default(running: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
        return running(shaping.reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)

    return method


_ATTRIBUTES: dict[str, Any] = {
    **{f"__{name}__": function for name, function in OPERATORS.items()},
    **{f"__r{name}__": _reflected(function) for name, function in OPERATORS.items()},
    **{f"__i{name}__": _in_place(function) for name, function in OPERATORS.items()},
    **{name: getattr(reductions, name) for name in ("all", "any", "argmax", "argmin")},
    **{name: getattr(reductions, name) for name in ("max", "mean", "min", "prod", "sum")},
    "__eq__": _equality(logic.equal),
    "__ne__": _equality(logic.not_equal),
    "__lt__": logic.less,
    "__le__": logic.less_equal,
    "__gt__": logic.greater,
    "__ge__": logic.greater_equal,
    "__neg__": arithmetic.negative,
    "__pos__": arithmetic.positive,
    "__abs__": arithmetic.abs,
    "__invert__": logic.bitwise_invert,
    "__contains__": _contains,
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__copy__": _copy,
    "__deepcopy__": lambda x, memo: x.__copy__(),
    "T": property(_transpose),
    "mT": property(shaping.matrix_transpose),
    "real": property(arithmetic.real),
    "imag": property(arithmetic.imag),
    "astype": logic.astype,
    "clip": arithmetic.clip,
    "conj": lambda x: arithmetic.conj(x) if x.dtype.kind == "c" else arithmetic.real(x),
    "copy": _copy,
    "cumprod": _flat_by_default(reductions.cumulative_prod),
    "cumsum": _flat_by_default(reductions.cumulative_sum),
    "flatten": lambda x: shaping.reshape(x, -1, copy=True),
    "ravel": _ravel,
    "reshape": _reshape,
    "squeeze": shaping.squeeze,
    "std": _with_ddof(reductions.std),
    "to_device": creation.to_device,
    "transpose": _transpose,
    "var": _with_ddof(reductions.var),
}

for _name, _attribute in _ATTRIBUTES.items():
    setattr(Tensor, _name, _attribute)
