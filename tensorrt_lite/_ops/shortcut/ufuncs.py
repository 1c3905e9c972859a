"""The shortcut of ufuncs and operators.

The commonest case, small operands that show their arrays, is written out with no call of ours.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np
from numpy import asarray, ndarray

from tensorrt_lite._base.tracebacks import call_checked, result_checks, trim, trims
from tensorrt_lite._core import notes, order
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._ops.handles.buffers import claim, uncover
from tensorrt_lite._ops.handles.views import Store
from tensorrt_lite._ops.shortcut.functions import NUMBERS, REALS, Function, array_of, on_arrays
from tensorrt_lite._runtime.backend import quietly
from tensorrt_lite._runtime.room import WEIGHED_FROM_SIZE

_new = object.__new__
_NO_PARAMS: dict[str, Any] = {}
# Python and NumPy's scalars round these otherwise than a ufunc does.
_COMPLEX = frozenset([complex, np.complex64, np.complex128])


class Unary(Protocol):
    def __call__(self, x: TensorLike, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...


def _named(function: Callable[..., Tensor], op: Elementwise) -> Any:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"Elementwise `{op.name}`, with the values and dtypes of `numpy.{op.name}`."
    return function


def _off_the_host(op: Elementwise, operands: tuple[TensorLike, ...]) -> Tensor | None:
    """The shortcut of a GPU or a remote device, for floats of one dtype."""
    scope, values, arrays = peek_scope(), [], []
    for operand in operands:
        if type(operand) is Tensor:
            values.append(operand._value)
            arrays.append(values[-1].data)
        elif type(operand) is float and not scope.recorders:
            arrays.append(operand)
        else:
            return None
    device, dtype = values[0].device, values[0].data.dtype
    if device is None or device._backlog or scope.device not in (None, device):
        return None
    backend, limit = device._backend, scope.shortcut_below
    for value in values:
        data = value.data
        is_finished: bool = type(data) is backend.array_type
        if not is_finished or value.device is not device or data.dtype != dtype:
            return None
        if (0 if backend.is_asynchronous else data.size) >= limit:
            return None
    if dtype.char not in "fd" or scope.settings.execution == "sync" or (op.then and len(scope.recorders) > 1):
        return None
    try:
        result = backend.shortcut(op, arrays, dtype)
    except Exception:
        result = None
    if result is None:
        return None
    out = Value(result, device)
    for recorder in scope.recorders:
        recorder.record(op, values, _NO_PARAMS, (out,))
    if op.keeps_notes and not scope.recorders and (values[0].marks or values[-1].marks):
        notes.carry(op.keeps_notes, operands, out)
    return order.elementwise(wrap(out), *operands)


def _kernels_of(op: Elementwise) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """One that treats NumPy's scalars as the general path does, and the quickest one that does for real scalars."""

    def kernel(*operands: Any) -> Any:
        if type(operands[0]) is type(operands[-1]) is ndarray and np.broadcast(*operands).size >= WEIGHED_FROM_SIZE:
            raise MemoryError  # The general path finds out whether there is room.
        result = op.on_numpy(*[asarray(x) if isinstance(x, np.generic) else x for x in operands])
        return result if result.ndim else result[()]

    return kernel, op.on_numpy if type(op.on_numpy) is np.ufunc else kernel


def _missed(
    entry: Any,
    is_reflected: bool,
    op: Elementwise | None,
    kernel: Any,
    general: Callable[..., Tensor],
    operands: tuple[Any, ...],
) -> Tensor:
    """The rest of the shortcut, for other operands, and after it the general path."""
    scope = peek_scope()
    first = operands[0] if type(operands[0]) is Tensor else operands[-1]
    if not scope.shortcut_below:
        return call_checked(general, *operands) if result_checks else general(*operands)
    if type(first) is Tensor and (value := first._held) and value.device and not value.device._is_host:
        result = None if op is None else _off_the_host(op, operands)
    elif scope.recorders and (isinstance(operands[0], Store) or isinstance(operands[-1], Store)):
        result = None  # A tape has to see a variable being read.
    elif uncover(operands[0]) | uncover(operands[-1]):
        result = entry(*operands[::-1] if is_reflected else operands)
    else:
        result = on_arrays(kernel, operands)
    return general(*operands) if result is None else result


def unary(*args: Any, **kwargs: Any) -> Unary:
    """Declare an `Elementwise` ufunc of one input, and return its entry point."""
    op = Elementwise(*args, **kwargs)
    return _named(unary_entry(op), op)  # type: ignore[no-any-return]


def unary_entry(op: Elementwise, compute: Callable[[Any], Any] | None = None) -> Unary:
    """`compute` is Python's operator for the op, which is the quicker on NumPy's scalars."""
    kernel, ufunc = _kernels_of(op)
    compute, has_more = compute or ufunc, op.then is not None

    @trims
    def call(x: TensorLike, /) -> Tensor:
        scope = peek_scope()
        try:
            if type(x) is Tensor and (home := x._home) is scope.host and not home._backlog:
                array, value = x._array, x._held
                if array.size < scope.shortcut_below and not (has_more and len(scope.recorders) > 1):
                    made = quietly().run(compute, array)
                    if type(made) is not ndarray and type(made) in _COMPLEX:
                        made = quietly().run(kernel, array)
                    result = _new(Tensor)
                    result._array = made
                    result._home = home
                    result._strides = x._strides and order.strides_of_array(made)
                    result._held = result._origin = result._buffer = None
                    if value is not None and value.marks:
                        result._held = out = Value(made if type(made) is ndarray else asarray(made), home)
                        for recorder in scope.recorders:
                            recorder.record(op, (value,), _NO_PARAMS, (out,), (op, array.shape, array.dtype))
                        if op.keeps_notes and not scope.recorders:
                            notes.carry(op.keeps_notes, (x,), out)
                    return result
        except Exception:
            pass
        try:
            return _missed(call, False, op, kernel, op, (x,))
        except Exception as error:
            trim(error)
            raise

    return call


def _are_small(a: Any, b: Any, limit: int) -> bool:
    """Whether both arrays are, and so much of a broadcast that nobody need ask if there is room for it."""
    size = b.size if type(b) is ndarray else 1
    return bool(a.size < limit > size and (a.size * size < WEIGHED_FROM_SIZE or a.shape == np.shape(b)))


def binary(*args: Any, **kwargs: Any) -> Binary:
    """Declare an `Elementwise` ufunc of two inputs, and return its entry point."""
    op = Elementwise(*args, **kwargs)
    return _named(binary_entry(op, op), op)  # type: ignore[no-any-return]


def binary_entry(
    op: Elementwise | None,
    general: Callable[..., Any],
    compute: Callable[[Any, Any], Any] | None = None,
    *,
    is_reflected: bool = False,
    update: Binary | None = None,
) -> Binary:
    """An entry point that leaves to `general` whatever is no shortcut, and with no `op`, what tapes follow.

    With `update`, it leaves to that whatever is no scalar.
    """
    kernel, ufunc = (cast(Any, compute), cast(Any, compute)) if op is None else _kernels_of(op)
    compute, most_tapes = compute or ufunc, 0 if op is None else 1 if op.then else math.inf

    @trims
    def call(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        scope = peek_scope()
        try:
            if type(x1) is Tensor and (home := x1._home) is scope.host:
                a, left = x1._array, x1._held
                b: Any
                if is_tensor := type(x2) is Tensor:
                    b = x2._array if x2._home is home else None
                    right = x2._held
                else:
                    b, right = x2, None
                if type(a) is not ndarray and type(a) in REALS and type(b) in REALS and left is right is None:
                    result = _new(Tensor)
                    result._array = quietly().run(compute, b, a) if is_reflected else quietly().run(compute, a, b)
                    result._home = home
                    result._held = result._strides = result._origin = result._buffer = None
                    return result
                limit = scope.shortcut_below
                is_marked = (left is not None and left.marks) or (right is not None and right.marks)
                if (
                    update is None
                    and (b is not None if is_tensor else type(b) in NUMBERS)
                    and not home._backlog
                    and ((a.size * b.size if is_tensor else a.size) < limit or _are_small(a, b, limit))
                    and not (is_marked and len(scope.recorders) > most_tapes)
                ):
                    made = quietly().run(compute, b, a) if is_reflected else quietly().run(compute, a, b)
                    if type(made) is not ndarray and type(made) in _COMPLEX:
                        made = quietly().run(kernel, *((b, a) if is_reflected else (a, b)))
                    result = _new(Tensor)
                    result._array = made
                    result._home = home
                    result._held = result._strides = result._origin = result._buffer = None
                    if x1._strides or (is_tensor and x2._strides):
                        result._strides = order.strides_of_array(made)
                    if not is_marked or op is None:
                        return result
                    result._held = out = Value(made if type(made) is ndarray else asarray(made), home)
                    if scope.recorders and op.has_gradient:
                        left = left or x1._value
                        if is_tensor:
                            right = right or x2._value
                        else:
                            # A tensor on a tape is inexact, so a Python number beside it has taken the result's dtype.
                            right = Value(b := quietly().run(asarray, b, getattr(b, "dtype", made.dtype)), None)
                        if is_reflected:
                            left, right, a, b = right, left, b, a
                        signature = op, a.shape, a.dtype, b.shape, b.dtype
                        for recorder in scope.recorders:
                            recorder.record(op, (left, right), _NO_PARAMS, (out,), signature)
                    elif op.keeps_notes:
                        notes.carry(op.keeps_notes, (x2, x1) if is_reflected else (x1, x2), out)
                    return result
        except Exception:
            pass
        try:
            if update is not None:
                a = b = left = right = None
                return update(x1, x2)
            return _missed(call, is_reflected, op, kernel, general, (x2, x1) if is_reflected else (x1, x2))
        except Exception as error:
            trim(error)
            raise

    return call


def like_operator(compute: Callable[[Any, Any], Any]) -> Callable[[Function], Function]:
    """`like_numpy`, and quicker, for a function of two operands and nothing else."""
    return lambda general: functools.wraps(general)(binary_entry(None, general, compute))  # type: ignore[return-value]


def in_place_entry(op: Elementwise, general: Callable[..., Any], word: str) -> Binary:
    """`+=` and its like, which write to an array and make a new scalar. `word` is Python's for the operator."""
    compute, overwrite = getattr(operator, f"__{word}__"), getattr(operator, f"__i{word}__")
    on_scalar = binary_entry(op, general, compute)

    def update(x: Tensor, other: TensorLike, /) -> Tensor:
        scope = peek_scope()
        try:
            buffer = x._buffer
            is_ours = x._home is scope.host and not scope.recorders and buffer is not None and buffer.is_private
            # If a large buffer is shared, a new result costs less than a copy to work on.
            if is_ours or claim(x, scope, copies_below=scope.shortcut_below if x._origin is None else math.inf):
                if type(other) is Tensor and other._home is scope.host:
                    operand = other._array
                else:
                    operand = other if type(other) in NUMBERS else array_of(other, scope)
                buffer, array = x._buffer, x._array
                # See `indexing.setitem`.
                try:
                    if buffer.lock.acquire(False) and buffer.is_private and operand is not None:
                        quietly().run(overwrite, array, operand)
                        return x
                finally:
                    buffer.lock.release()
        except Exception:
            pass
        # These references would make the buffer look shared.
        array = operand = None
        rest = on_scalar if type(x._array) in NUMBERS else general
        return call_checked(rest, x, other) if result_checks else rest(x, other)

    return binary_entry(op, general, compute, update=update)
