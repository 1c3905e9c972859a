"""Entry points for ufuncs, which skip dispatch when it could decide nothing.

That is so for a small op on ready arrays of one idle device, with at most tapes looking on. In every other
case, and whenever NumPy raises, the general path takes over, so it alone words errors.
"""

from collections.abc import Callable
from typing import Any, Protocol

from numpy import asarray, ndarray

from tensorrt_lite._base.tracebacks import trim, trims
from tensorrt_lite._core import notes, order
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._runtime.backend import quietly

_new = object.__new__
_NO_PARAMS: dict[str, Any] = {}


class Unary(Protocol):
    def __call__(self, x: TensorLike, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...


def _named(function: Callable[..., Tensor], op: Elementwise) -> Any:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"Elementwise `{op.name}`, with the values and dtypes of `numpy.{op.name}`."
    return trims(function)


def _off_the_host(op: Elementwise, general: Callable[..., Tensor], *operands: TensorLike) -> Tensor:
    """The shortcut of a GPU or a remote device, for floats of one dtype. Anything else takes the general path."""
    scope, values, arrays = peek_scope(), [], []
    for operand in operands:
        if type(operand) is Tensor:
            values.append(operand._value)
            arrays.append(values[-1].data)
        elif type(operand) is float and not scope.recorders:
            arrays.append(operand)
        else:
            return general(*operands)
    device, dtype = values[0].device, values[0].data.dtype
    if device is None or device._is_host or device._backlog or scope.device not in (None, device):
        return general(*operands)
    backend, limit = device._backend, scope.shortcut_below
    for value in values:
        data = value.data
        is_finished: bool = type(data) is backend.array_type
        if not is_finished or value.device is not device or data.dtype is not dtype:
            return general(*operands)
        if (0 if backend.is_asynchronous else data.size) >= limit:
            return general(*operands)
    if dtype.char not in "fd" or scope.settings.execution == "sync" or (op.then and len(scope.recorders) > 1):
        return general(*operands)
    try:
        result = backend.shortcut(op, arrays, dtype)
    except Exception:
        result = None
    if result is None:
        return general(*operands)
    out = Value(result, device)
    for recorder in scope.recorders:
        recorder.record(op, values, _NO_PARAMS, (out,))
    if op.keeps_notes and not scope.recorders and (values[0].marks or values[-1].marks):
        notes.carry(op.name, operands, out)
    return order.elementwise(wrap(out), *operands)


def unary(*args: Any, **kwargs: Any) -> Unary:
    """Declare an `Elementwise` ufunc of one input, and return its entry point."""
    op = Elementwise(*args, **kwargs)
    ufunc, has_more = op.on_numpy, op.then is not None

    def call(x: TensorLike, /) -> Tensor:
        try:
            if type(x) is not Tensor:
                return op(x)
            value, scope = x._value, peek_scope()
            array, device = value.data, value.device
            if (
                type(array) is not ndarray
                or array.size >= scope.shortcut_below
                or device is None
                or device._backlog
                or (scope.device is not None and scope.device is not device)
            ):
                return _off_the_host(op, op, x)
            try:
                result = quietly().run(ufunc, array)
            except Exception:
                result = None
            if result is None:
                return op(x)
            out = _new(Value)
            out.data = result if type(result) is ndarray else asarray(result)
            out.device = device
            out.marks = ()
            if value.marks:
                if has_more and len(scope.recorders) > 1:
                    return op(x)
                for recorder in scope.recorders:
                    recorder.record(op, (value,), _NO_PARAMS, (out,), (op, array.shape, array.dtype))
                if op.keeps_notes and not scope.recorders:
                    notes.carry(op.name, (x,), out)
            tensor = _new(Tensor)
            tensor._value = out
            tensor._strides = None
            return tensor if x._strides is None else order.elementwise(tensor, x)
        except Exception as error:
            trim(error)
            raise

    return _named(call, op)  # type: ignore[no-any-return]


def binary(*args: Any, **kwargs: Any) -> Binary:
    """Declare an `Elementwise` ufunc of two inputs, and return its entry point."""
    op = Elementwise(*args, **kwargs)
    return binary_entry(op, op)


def binary_entry(op: Elementwise, general: Callable[..., Tensor]) -> Binary:
    """An entry point that leaves to `general` whatever is no shortcut."""
    ufunc, has_more = op.on_numpy, op.then is not None

    def call(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        try:
            scope = peek_scope()
            limit = scope.shortcut_below
            left: Any = None
            right: Any = None
            if type(x1) is Tensor:
                left = x1._value
                a, device, marks = left.data, left.device, left.marks
                strides = x1._strides
                if type(a) is not ndarray or a.size >= limit:
                    return _off_the_host(op, general, x1, x2)
                if type(x2) is Tensor:
                    right = x2._value
                    b = right.data
                    if type(b) is not ndarray or b.size >= limit or right.device is not device:
                        return general(x1, x2)
                    marks = marks or right.marks
                    strides = strides or x2._strides
                elif type(x2) is float or type(x2) is int:
                    b = x2
                else:
                    return general(x1, x2)
            elif type(x2) is Tensor and (type(x1) is float or type(x1) is int):
                right = x2._value
                a, b, device, marks = x1, right.data, right.device, right.marks
                strides = x2._strides
                if type(b) is not ndarray or b.size >= limit:
                    return _off_the_host(op, general, x1, x2)
            else:
                return general(x1, x2)
            if device is None or device._backlog or (scope.device is not None and scope.device is not device):
                return general(x1, x2)
            try:
                result = quietly().run(ufunc, a, b)
            except Exception:
                result = None
            if result is None:
                return general(x1, x2)
            out = _new(Value)
            out.data = result if type(result) is ndarray else asarray(result)
            out.device = device
            out.marks = ()
            if not marks:
                pass
            elif scope.recorders and op.has_gradient:
                if has_more and len(scope.recorders) > 1:
                    return general(x1, x2)
                # A tensor on a tape is inexact, so a Python number beside it has taken the result's dtype.
                if left is None:
                    left = Value(a := quietly().run(asarray, a, result.dtype), None)
                elif right is None:
                    right = Value(b := quietly().run(asarray, b, result.dtype), None)
                for recorder in scope.recorders:
                    recorder.record(op, (left, right), _NO_PARAMS, (out,), (op, a.shape, a.dtype, b.shape, b.dtype))
            elif op.keeps_notes:
                notes.carry(op.name, (x1, x2), out)
            tensor = _new(Tensor)
            tensor._value = out
            tensor._strides = None
            return tensor if strides is None else order.elementwise(tensor, x1, x2)
        except Exception as error:
            trim(error)
            raise

    return _named(call, op)  # type: ignore[no-any-return]
