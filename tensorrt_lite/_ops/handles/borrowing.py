"""Tensors on the memory of a caller's NumPy or CuPy array, which the drop-ins give where NumPy gives a view.

Values never change and the array may, so ops read a copy, which is made again whenever the array has changed. Writes
go to the array itself. A view of such a tensor borrows a view of the array, so NumPy keeps them all in step.
"""

import contextlib
import sys
import weakref
from array import array as typed_array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias, cast, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.dispatch import apply_placed, copy_value, to_value
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.overwriting import Overwriting
from tensorrt_lite._core.scope import Override, current_scope, peek_scope
from tensorrt_lite._core.sequences import holds_tensors, is_cupy_array
from tensorrt_lite._core.tensor import Tensor, handover, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.handles.views import Change, Origin, Store, acts_as_scalar, changed
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.indexing.subscripts import getitem
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array, quietly
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.ownership import is_exclusive, overlap
from tensorrt_lite.errors import ArgumentError, GradientCutError, TracingError

# Each borrowed tensor that a view descends from, with the step that leads on from it.
Lineage: TypeAlias = tuple[tuple["weakref.ref[Borrowed]", Callable[[Tensor], Tensor]], ...]

_BUFFERS = (bytearray, memoryview, typed_array)
# Two tensors may borrow one array without knowing of each other.
_writing = new_lock()


@dataclass(slots=True, eq=False)
class _Loan:
    array: Array
    device: Device
    lineage: Lineage
    # The trace that made it. One that a trace finds already made is an input, so its views must come from it by ops.
    tracer: "weakref.ref[Interpreter] | None"
    is_writable: bool
    has_snapshots: bool = False
    # The latest copy, on the host and as a value.
    seen: Any = None
    value: Value | None = None


def _same_bits(x: Any, y: Any) -> bool:
    if x.dtype.kind == "c":
        return _same_bits(x.real, y.real) and _same_bits(x.imag, y.imag)
    return bool((x.view(f"u{x.itemsize}") == y.view(f"u{x.itemsize}")).all())


def _is_followed(value: Value | None) -> bool:
    return value is not None and bool(value.marks) and peek_scope().interpreter.is_differentiating(value)


@final
class Borrowed(Store):
    __slots__ = ()
    _loan: _Loan

    @property
    def shape(self) -> Shape:
        return self._loan.array.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(self._loan.array.dtype)

    @property
    def device(self) -> Device:
        return self._loan.device

    @property
    def size(self) -> int:
        return self._loan.array.size  # type: ignore[no-any-return]

    @property  # type: ignore[misc]
    def _value(self) -> Value:
        if self._takes_over():
            return self._value
        lineage = self._loan.lineage
        for depth, (reference, _) in enumerate(lineage):
            if (part := reference()) is not None and _is_followed(part._loan.value):
                taken = wrap(part._value)
                for _, step in lineage[depth:]:
                    taken = step(taken)
                return taken._value
        return self._copy()

    def _copy(self) -> Value:
        loan = self._loan
        if isinstance(loan.array, np.ndarray):
            if loan.value is not None and _same_bits(loan.array, loan.seen):
                return loan.value
            if _is_followed(loan.value):
                raise GradientCutError("A NumPy array changed while a view of it was being differentiated. Use a copy.")
            seen = loan.array.copy()
            value = Value(seen.astype(self.dtype, copy=False), None)
        elif _is_followed(loan.value) or (loan.value is not None and peek_scope().interpreter.is_tracing):
            assert loan.value is not None
            return loan.value
        else:
            # Comparing would wait for the GPU, and copying does not.
            seen, value = None, to_value(loan.array)
        with Override(interpreter=EAGER):
            loan.value, loan.seen = copy_value(value, loan.device), seen
        return loan.value

    def _takes_over(self) -> bool:
        """Become a plain tensor if nobody else holds the array, as after `asarray(numpy.zeros(3))`."""
        loan = self._loan
        if loan.has_snapshots or not loan.is_writable or not is_exclusive([loan.array], [id(loan.array)]):
            return False
        value, plain = self._copy(), cast(Any, self)
        if peek_scope().interpreter.is_tracing and (tracer := loan.tracer and loan.tracer()) is not None:
            # Or the trace would take it for a tensor from outside, whose writes last from call to call.
            with Override(interpreter=tracer):
                value = copy_value(value)
        with handover:
            plain.__class__ = Tensor
            plain._held, plain._array, plain._home, plain._buffer, plain._origin = value, None, None, None, None
        del plain._loan
        return True

    _expect_write = _takes_over  # type: ignore[assignment]

    def _is_differentiated(self) -> bool:
        kin = [self, *(reference() for reference, _ in self._loan.lineage)]
        return any(part is not None and _is_followed(part._loan.value) for part in kin)

    def _can_lend(self) -> bool:
        """Whether a view of this may be made from the array, with no op."""
        if self._takes_over():
            return False
        is_input = peek_scope().interpreter.is_tracing and self._loan.tracer is None
        return not is_input and not self._is_differentiated()

    def _lent(self, array: Array, step: Callable[[Tensor], Tensor], is_writable: bool = True) -> Tensor:
        loan = self._loan
        lineage = (*loan.lineage, (weakref.ref(self), step))
        return _on(_Loan(array, loan.device, lineage, loan.tracer, loan.is_writable and is_writable))

    def _view(self, origin: Origin) -> Tensor | None:
        view = self._lend(origin) if self._can_lend() else None
        if view is None and type(self) is Borrowed:
            self._loan.has_snapshots = True
        return view

    def _lend(self, origin: Origin) -> Tensor | None:
        (_, op, params, put, layout, operands), array, device = origin, self._loan.array, self.device
        if op is not GATHER:
            with _beside(array) as xp:
                part = op.kernel(xp, array, **params)
        elif isinstance(array, np.ndarray) and layout is not None and all(index.shape for index in operands):
            # A diagonal or sliding windows, which begin at the first element.
            steps = [axis.stride * _unit(array) for axis in layout.axes]
            part = np.lib.stride_tricks.as_strided(array, layout.shape, steps)
        else:
            return None
        if not overlap(part, array):
            return None
        return self._lent(part, lambda x: wrap(apply_placed(op, [x._value, *operands], params, device)[0]), bool(put))

    def _bare_array(self) -> Array:
        return None if self._is_differentiated() else self._loan.array

    def _memory(self) -> Array:
        return self._loan.array

    def __getitem__(self, key: Any) -> Tensor:
        # The array is indexed itself, so that a part costs no more than its size.
        if self._can_lend() and isinstance(array := self._loan.array, np.ndarray):
            with contextlib.suppress(IndexError, TypeError, ValueError):  # The general path words these.
                part = array[tuple(map(_on_the_host, key if isinstance(key, tuple) else (key,)))]
                if isinstance(part, np.ndarray) and overlap(part, array):
                    return self._lent(part, lambda x: getitem(x, key))
                taken = asarray(part, device=current_scope().device or self.device)
                return taken if isinstance(part, np.ndarray) else wrap(taken._value)
        return getitem(self, key)

    def _lock(self) -> AbstractContextManager[Any]:
        return _writing

    def _carry_out(self, change: Change) -> None:
        loan, (op, operands, params, is_partial) = self._loan, change
        if not loan.is_writable:
            raise ArgumentError("This tensor is a read-only view of an array. Write to its .copy().")
        advice = "Write to a copy, such as array(x) gives."
        peek_scope().interpreter.stop_tracing("it writes through a view of a NumPy or CuPy array")
        if peek_scope().interpreter.is_tracing:
            raise TracingError(f"Traced code cannot write through a view of a NumPy or CuPy array. {advice}")
        if self._is_differentiated() or any(map(_is_followed, operands)):
            raise GradientCutError(f"A write through a view of a NumPy or CuPy array would cut a gradient. {advice}")
        if not isinstance(loan.array, np.ndarray):
            new = wrap(copy_value(changed(wrap(self._copy()), change, []), manager.gpus()[loan.array.device.id]))
            with _beside(loan.array):
                loan.array[...] = new.__cupy_get_ndarray__()
            return
        given = [_numbers(operand) for operand in operands]
        if isinstance(op, Overwriting):
            quietly().run(op.overwrite, np, loan.array, *given, **params)
        else:
            loan.array[...] = given[0] if op is None else op.kernel(np, *[loan.array] * is_partial, *given, **params)


Borrowed.__name__ = "Tensor"
tree.register_leaf(Borrowed)


def _unit(array: Array) -> int:
    """The bytes that strides are counted in. Those of a record's field need not be whole elements."""
    return 1 if any(stride % array.itemsize for stride in array.strides) else array.itemsize


@contextlib.contextmanager
def _beside(array: Array) -> Iterator[ModuleType]:
    """The library of `array`, with its device current."""
    if isinstance(array, np.ndarray):
        yield np
    else:
        with array.device:
            yield sys.modules["cupy"]


def _numbers(value: Value) -> Any:
    if value.device is None and type(value.data) is np.ndarray:
        return value.data
    return wrap(value)._on_host("Writing through a view of a NumPy array", is_deliberate=False)


def _on_the_host(index: Any) -> Any:
    """A part of a key as NumPy takes it. A GPU is waited for only where that gives a view, and not a copy."""
    if isinstance(index, Tensor) and peek_scope().interpreter.recorders is not None and index.device._width == 1:
        if acts_as_scalar(index):
            return index.numpy()[()]
        if index.device._is_host:
            return index.numpy()
    if isinstance(index, Tensor) or holds_tensors(index):
        raise TypeError
    return index


def _on(loan: _Loan) -> Tensor:
    tensor: Any = object.__new__(Borrowed)
    tensor._loan, tensor._is_array, array = loan, True, loan.array
    tensor._strides = Layout.of(array.shape, tuple(stride // _unit(array) for stride in array.strides)).strides
    return tensor  # type: ignore[no-any-return]


def viewed(thing: Any, dtype: Any = None) -> Tensor:
    """A tensor on the memory of an array, or of an object that lends it to NumPy. It lies where a copy would.

    Other data is copied, straight to `dtype`.
    """
    if isinstance(thing, Tensor):
        return thing
    scope, array, home = current_scope(), thing, None
    if is_cupy_array(thing):
        home = manager.gpus().get(thing.device.id)
    elif isinstance(thing, _BUFFERS) or _converts_itself(thing):
        array = np.asarray(thing)
        # What an image or a data frame lends is read-only, and of more use as a copy.
        is_wanted = not array.dtype.hasobject and (array.flags.writeable or isinstance(thing, np.ndarray))
        home = scope.settings.device if is_wanted else None
    if home is None:
        return asarray(thing, dtype=dtype)
    dtypes.as_dtype(array.dtype)
    is_writable = getattr(array.flags, "writeable", True)
    tracer = weakref.ref(scope.interpreter.bottom) if scope.interpreter.is_tracing else None
    # In a view of its own, which stays as it is if somebody sets the array's shape.
    return _on(_Loan(array.view(), scope.device or home, (), tracer, is_writable))


def _converts_itself(thing: Any) -> bool:
    is_masked = isinstance(thing, np.ndarray) and hasattr(thing, "_mask")
    return hasattr(thing, "__array__") and not is_masked and not isinstance(thing, np.generic | WeakFloat)
