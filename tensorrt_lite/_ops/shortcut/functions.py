"""The shortcut of any function that NumPy has too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import ref

import numpy as np
from numpy import ndarray

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.tracebacks import call_checked, result_checks, trim, trims
from tensorrt_lite._core.notes import note_on
from tensorrt_lite._core.order import strides_of_array
from tensorrt_lite._core.scope import Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, bare
from tensorrt_lite._ops.handles.buffers import open_buffer, uncover
from tensorrt_lite._ops.handles.views import Store, is_filled
from tensorrt_lite._runtime.backend import quietly

Function = TypeVar("Function", bound=Callable[..., Any])

NUMBERS = frozenset([bool, int, float, complex, *[dtype.type for dtype in dtypes.ALL]])
REALS = NUMBERS - {complex, np.complex64, np.complex128}


def is_constant(x: Tensor) -> bool:
    """Whether tapes have no interest in a view of `x`."""
    return not (x._held is not None and x._held.marks) and not is_filled(x)


def array_of(x: Any, scope: Scope) -> Any:
    """The array that the shortcut may read for an operand, or None."""
    if type(x) is Tensor:
        is_shown = x._home is scope.host or (uncover(x) and x._home is scope.host)
        is_followed = x._held is not None and x._held.marks and (scope.recorders or note_on(x))
        return x._array if is_shown and not is_followed else None
    if isinstance(x, Store):
        x = x._bare_array() if x.device is scope.host and not scope.recorders else None
    return x if type(x) is ndarray and x.dtype.type in NUMBERS and x.dtype.isnative else None


def view_of(x: Tensor, array: Any, part: Any) -> Tensor | None:
    """A tensor of `part`, which slicing, transposing or reshaping took from the `array` that `x` shows."""
    if (base := part.base) is None or (base is not array and base is not array.base):
        return bare(part, x._home, strides_of_array(part))
    buffer = x._buffer or open_buffer(x)
    if buffer is None or (members := buffer.members) is None:
        return None
    view = bare(part, x._home, strides_of_array(part))
    view._origin, view._buffer = x, buffer
    members.append(ref(view))
    if len(members) > buffer.sweep_at:
        buffer.sweep()
    return view if buffer.members is members and x._array is array else None


def on_arrays(compute: Callable[..., Any], operands: Sequence[Any], *options: Any, **named: Any) -> Tensor | None:
    """A new tensor of what `compute` makes of the operands' arrays, or None to leave that to the general path."""
    scope = peek_scope()
    home, arrays, is_placed = scope.host, [], False
    if not home or home._backlog:
        return None
    for x in operands:
        # NumPy takes larger integers for unsigned ones, or for objects.
        if type(x) in NUMBERS and (type(x) is not int or abs(x) < 1 << 63):
            arrays.append(x)
        elif (array := array_of(x, scope)) is not None and array.size < scope.shortcut_below:
            arrays.append(array)
            is_placed = is_placed or type(x) is not ndarray
        else:
            return None
    if not is_placed and home is not (scope.device or scope.settings.device):
        return None
    try:
        result = quietly().run(compute, *arrays, *options, **named)
    except Exception:
        return None
    return None if result is None else bare(result, home, strides_of_array(result))


def like_numpy(compute: Callable[..., Any], operands: int = 1) -> Callable[[Function], Function]:
    """Give a function a shortcut. `compute` takes its arguments, with arrays or numbers for the first `operands`.

    It must give the function's very bits, in NumPy's order and in new memory. To step aside, it raises or gives None.
    """

    def decorate(general: Function) -> Function:
        @functools.wraps(general)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                is_whole = len(args) >= operands
                result = on_arrays(compute, args[:operands], *args[operands:], **kwargs) if is_whole else None
                if result is None:
                    return call_checked(general, *args, **kwargs) if result_checks else general(*args, **kwargs)
                return result
            except Exception as error:
                trim(error)
                raise

        return trims(call)  # type: ignore[return-value]

    return decorate


def viewing(take: Callable[..., Any]) -> Callable[[Function], Function]:
    """The same for a function that slices, transposes or reshapes its first argument."""

    def decorate(general: Function) -> Function:
        @functools.wraps(general)
        def call(*args: Any, **kwargs: Any) -> Any:
            scope, view = peek_scope(), None
            if args and type(x := args[0]) is Tensor and type(array := array_of(x, scope)) is ndarray:
                try:
                    if not scope.recorders or is_constant(x):
                        view = view_of(x, array, take(array, *args[1:], **kwargs))
                except Exception:
                    pass
            return general(*args, **kwargs) if view is None else view

        return call  # type: ignore[return-value]

    return decorate
