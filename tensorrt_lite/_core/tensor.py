"""The tensor: a handle to an immutable value, and the ways for numbers to leave it."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeGuard

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._base.tracebacks import entry_point, trim, trims
from tensorrt_lite._core.scope import peek_scope, read_out
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime import dlpack
from tensorrt_lite._runtime.backend import Array, HostArray, read_only
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.room import check_room
from tensorrt_lite.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientCutError,
    PlacementError,
    ShapeError,
)

# A tensor, a number, a NumPy or CuPy array, or nested lists of numbers.
TensorLike: TypeAlias = Any

# Held while a handle passes between a bare array and a value. Nothing is waited for under it.
handover = new_lock()
_new = object.__new__


def _conversion(convert: Callable[[Any], Any], kinds: str, general: Callable[["Tensor"], Any]) -> Any:
    """A method that gives a Python number. For a scalar of `kinds` that nothing looks on at, it is NumPy's."""
    scalars = frozenset(dtype.type for dtype in dtypes.ALL if dtype.kind in kinds)

    def method(x: "Tensor") -> Any:
        if type(scalar := x._array) in scalars and x._held is None and peek_scope().host:
            return convert(scalar)
        try:
            return general(x)
        except Exception as error:
            trim(error)
            raise

    return trims(method)


def _as_index(x: "Tensor") -> int:
    if x.dtype.kind not in "iu" or x.shape:
        raise DTypeError(f"Only an integer tensor with no axes is an index, got {describe(x)}.")
    return int(x)


class Tensor:
    """An array on a device. Make one with `asarray`, `zeros` and the like.

    It is also the drop-in's `ndarray`, and like NumPy's is called with a shape: `Tensor((2, 3), float32)` is `empty`.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_buffer",
        "_dormancy",
        "_held",
        "_home",
        "_is_array",
        "_is_watched",
        "_loan",
        "_origin",
        "_strides",
        "_views",
    )
    # The value, unless none has been asked for yet.
    _held: Value | None
    # What the shortcut works on, or None: a NumPy array or scalar, and the CPU that it lies on.
    _array: Any
    _home: Device | None
    # See `_core/order.py`.
    _strides: Strides
    # These belong to `_ops/handles/`, and only the first two are always set.
    _buffer: Any
    _origin: Any
    _dormancy: Any
    _views: Any
    _is_array: bool
    _is_watched: bool

    __array_priority__ = 1000

    @property
    def _value(self) -> Value:
        return self._held or self._hand_out()

    @_value.setter
    def _value(self, value: Value) -> None:
        with handover:
            if self._buffer is not None:
                self._buffer.settle()
            self._held, self._home, self._array = value, None, None

    def _hand_out(self) -> Value:
        """Make a value of the array, which from then on must not change."""
        with handover:
            if self._held is None and self._home is not None:
                array = self._array if self._buffer is None else self._buffer.lend(self)
                self._held = Value(np.asarray(array), self._home)
            value = self._held
        return value or self._dormancy.wake(self)

    @property
    def shape(self) -> Shape:
        array = self._array
        return ((self._held or self._value).data if array is None else array).shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        array = self._array
        return ((self._held or self._value).data if array is None else array).dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> Device:
        """Where the numbers lie."""
        return self._home or (self._held or self._value).device  # type: ignore[return-value]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        array = self._array
        return ((self._held or self._value).data if array is None else array).size  # type: ignore[no-any-return]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @entry_point
    def is_ready(self) -> bool:
        """Whether reading this tensor would give its numbers, or its error, without waiting."""
        data = self._value.data
        if isinstance(data, Abstract):
            raise data.misuse()
        return not (type(data) is Pending and data.running is not None) and self.device._backend.is_idle()

    def _leave(self, how: str, *, is_deliberate: bool) -> tuple[Any, Device]:
        value = self._value
        interpreter = peek_scope().interpreter
        if isinstance(value.data, Abstract) and not interpreter.is_differentiating(value):
            # Only once a trace has run up to here is it known whether a derivative outside it follows the value.
            interpreter.note_exit(value, how)
        if not is_deliberate and interpreter.is_differentiating(value):
            raise GradientCutError(
                f"{how} of a tensor that is being differentiated would cut its gradient unseen. Keep it a "
                "tensor, or leave on purpose with .item(), .numpy() or stop_gradient()."
            )
        interpreter.note_exit(value, how)
        return read_out(value, how), self.device if value.device is None else value.device

    def _on_host(self, how: str, *, is_deliberate: bool, copy: bool | None = None) -> HostArray:
        if copy and self._held is None and (array := self._array) is not None and peek_scope().host:
            return np.array(array, order="C")
        array, device = self._leave(how, is_deliberate=is_deliberate)
        if type(array) is not np.ndarray:
            return device._backend.download(array)
        return array.copy() if copy else read_only(array)

    @entry_point
    def numpy(self, copy: bool = True) -> HostArray:
        """Wait for the numbers. With `copy=False`, a tensor on the CPU gives a read-only view of them."""
        return self._on_host(".numpy()", is_deliberate=True, copy=copy)

    @entry_point
    def cupy(self, copy: bool = True) -> Any:
        """A CuPy array that is ready for the current stream.

        With `copy=False` it shares the tensor's memory: do not write to it, and use it on that stream only.
        """
        backend = self.device._backend
        if not isinstance(backend, CuPyBackend):
            raise PlacementError(f".cupy(): the tensor lies on {self.device}. Use .to_device('gpu') first.")
        return backend.release(self._leave(".cupy()", is_deliberate=True)[0], copy=copy)

    @property
    @entry_point
    def __cupy_get_ndarray__(self) -> Callable[[], Any]:
        """What `cupy.asarray` looks for. Without it, CuPy takes a tensor through the host."""
        backend = self.device._backend
        if not isinstance(backend, CuPyBackend):
            raise AttributeError("Only a tensor on a GPU has __cupy_get_ndarray__.")
        return lambda: backend.release(self._leave("cupy.asarray()", is_deliberate=False)[0], copy=True)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.code_of(self.device)

    @entry_point
    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share the tensor's memory with another library, which must not write to it."""
        how = "DLPack" if dl_device in (None, self.__dlpack_device__()) else "DLPack to another device"
        return dlpack.export(*self._leave(how, is_deliberate=False), stream, max_version, dl_device, copy)

    def _element(self, how: str, *, is_deliberate: bool) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"{how} needs a tensor of one element, got {describe(self)}. Reduce it first, with any(), "
                "all() or sum()."
            )
        return self._on_host(how, is_deliberate=is_deliberate, copy=True).item()

    @entry_point
    def item(self, *index: Any) -> Any:
        """The only element, or the one at an index or a flat position, as a Python number."""
        key = index[0] if len(index) == 1 else index
        chosen = self if not index else self[key] if isinstance(key, tuple) else self.flat[key]
        return chosen._element(".item()", is_deliberate=True)

    @entry_point
    def tolist(self) -> Any:
        """Wait for the numbers, and give them as nested lists."""
        # Each list takes 56 bytes and each item 8, and a float is an object of its own.
        lists = sum(itertools.accumulate(self.shape[:-1], operator.mul))
        check_room("tolist", 64 * lists + (32 if self.dtype.kind in "fc" else 8) * self.size)
        return self._on_host(".tolist()", is_deliberate=True).tolist()

    __bool__ = _conversion(bool, "biuf", lambda x: bool(x._element("bool()", is_deliberate=True)))
    __int__ = _conversion(int, "biu", lambda x: int(x._element("int()", is_deliberate=True)))
    __float__ = _conversion(float, "biuf", lambda x: float(x._element("float()", is_deliberate=False)))
    __complex__ = _conversion(complex, "c", lambda x: complex(x._element("complex()", is_deliberate=False)))
    __index__ = _conversion(int, "iu", _as_index)

    @entry_point
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False and not self.device._is_host:
            raise ArgumentError(f"np.asarray(copy=False): a tensor on {self.device} has to be copied.")
        # Integers have no gradient to lose, and `int()` gives them too.
        is_whole = dtype is not None and np.dtype(dtype).kind in "biu"
        array = self._on_host("np.asarray()", is_deliberate=is_whole, copy=copy is not False)
        return array if dtype is None else np.asarray(array, dtype, copy=False if copy is False else None)

    def __hash__(self) -> int:
        data = self._value.data
        if not (isinstance(data, Abstract) and data.is_feedable()):
            raise TypeError("unhashable type: 'Tensor'")
        return object.__hash__(self)

    @entry_point
    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("A tensor with no axes has no length.")
        return self.shape[0]

    @entry_point
    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    @entry_point
    def __repr__(self) -> str:
        name, value = type(self).__name__, self._value
        if isinstance(value.data, Abstract):
            return f"{name}(traced {describe(self)}, device='{self.device}')"
        # The shape is spelled out where the numbers do not show it.
        is_hidden = _is_summarised(value) or (not value.data.size and len(value.shape) > 1)
        numbers, shape = _as_text(value, separator=", ", prefix=f"{name}("), f" shape={value.shape}," * is_hidden
        return f"{name}({numbers},{shape} dtype={value.dtype}, device='{value.device}')"

    @entry_point
    def __str__(self) -> str:
        value = self._value
        if isinstance(value.data, Abstract):
            return repr(self)
        is_scalar = not self.shape and (value.device is None or value.device._width == 1)
        return str(_shown(value)) if is_scalar else _as_text(value)

    @entry_point
    def __format__(self, spec: str) -> str:
        value = self._value
        if not spec or isinstance(value.data, Abstract):
            return str(self)
        if self.shape:
            raise ArgumentTypeError(
                f"The format {spec!r} needs a tensor with no axes, got {describe(self)}. Use np.printoptions."
            )
        return format(_shown(value).item(), spec)

    # These are ops, so `_ops/methods.py` supplies them: the engine imports no op.
    T: "Tensor"
    mT: "Tensor"
    real: "Tensor"
    imag: "Tensor"
    flat: Any
    __array_ufunc__: ClassVar[Any]
    __array_function__: ClassVar[Any]
    __round__: ClassVar[Callable[..., Any]]
    __divmod__: ClassVar[Callable[["Tensor", TensorLike], tuple["Tensor", "Tensor"]]]
    __rdivmod__: ClassVar[Callable[["Tensor", TensorLike], tuple["Tensor", "Tensor"]]]
    __contains__: ClassVar[Callable[["Tensor", TensorLike], bool]]
    __setitem__: ClassVar[Callable[["Tensor", Any, TensorLike], None]]
    get: ClassVar[Callable[..., HostArray]]
    nonzero: ClassVar[Callable[["Tensor"], tuple["Tensor", ...]]]
    tobytes: ClassVar[Callable[..., bytes]]

    if TYPE_CHECKING:

        def _unary(self) -> "Tensor": ...
        def _binary(self, other: TensorLike, /) -> "Tensor": ...
        def _method(self, *args: Any, **kwargs: Any) -> "Tensor": ...
        def _procedure(self, *args: Any, **kwargs: Any) -> None: ...

        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        __getitem__ = _binary
        __add__ = __radd__ = __iadd__ = _binary
        __sub__ = __rsub__ = __isub__ = _binary
        __mul__ = __rmul__ = __imul__ = _binary
        __truediv__ = __rtruediv__ = __itruediv__ = _binary
        __floordiv__ = __rfloordiv__ = __ifloordiv__ = _binary
        __mod__ = __rmod__ = __imod__ = _binary
        __pow__ = __rpow__ = __ipow__ = _binary
        __matmul__ = __rmatmul__ = __imatmul__ = _binary
        __and__ = __rand__ = __iand__ = _binary
        __or__ = __ror__ = __ior__ = _binary
        __xor__ = __rxor__ = __ixor__ = _binary
        __lshift__ = __rlshift__ = __ilshift__ = _binary
        __rshift__ = __rrshift__ = __irshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]
        astype = copy = to_device = _method
        clip = conj = conjugate = round = _method
        dot = trace = _method
        all = any = argmax = argmin = cumprod = cumsum = max = mean = min = prod = std = sum = var = _method
        flatten = ravel = repeat = reshape = squeeze = swapaxes = transpose = _method
        choose = compress = diagonal = take = _method
        argpartition = argsort = searchsorted = _method
        fill = partition = put = sort = tofile = _procedure


tree.register_leaf(Tensor)


def is_tensor(thing: Any) -> TypeGuard[Tensor]:
    """A tensor, and no variable. Only a shortcut may ask for the exact type, since some views have another."""
    return type(thing) is Tensor or (isinstance(thing, Tensor) and not hasattr(thing, "_cell"))


def wrap(value: Value) -> Tensor:
    tensor = _new(Tensor)
    tensor._held = value
    tensor._array = tensor._home = tensor._strides = tensor._origin = tensor._buffer = None
    return tensor


def bare(array: Any, home: Device | None, strides: Strides) -> Tensor:
    """A tensor of an array or a scalar that NumPy has just made, and that nothing else holds."""
    tensor = _new(Tensor)
    tensor._array, tensor._home, tensor._strides = array, home, strides
    tensor._held = tensor._origin = tensor._buffer = None
    if type(array) is np.ndarray and not array.ndim:
        tensor._is_array = True
    return tensor


def _is_summarised(value: Value) -> bool:
    return bool(value.data.size > np.get_printoptions()["threshold"])


def _corners(xp: Any, array: Array, count: int) -> Array:
    """`count` elements from both ends of each axis, and one between them that is printed as "..."."""
    for axis, length in enumerate(array.shape):
        if length > 2 * count + 1:
            ends = (slice(count + 1), slice(length - count, None))
            array = xp.concatenate([array[(*[slice(None)] * axis, end)] for end in ends], axis=axis)
    return array


def _shown(value: Value) -> HostArray:
    """The numbers that printing needs. No op runs, so tapes and traces see nothing."""
    array = read_out(value)
    if type(array) is np.ndarray or value.device is None:
        return array  # type: ignore[no-any-return]
    backend = value.device._backend
    if _is_summarised(value) and not value.device._is_proxy:
        array = backend.run(_corners, backend.xp, array, np.get_printoptions()["edgeitems"])
    return backend.download(array)


def _as_text(value: Value, **options: Any) -> str:
    if value.device is not None and value.device._width > 1:
        copies = value.device._backend.copies(read_out(value))  # type: ignore[attr-defined]
        return "{" + ", ".join(f"{name}: {np.array2string(x, **options)}" for name, x in copies.items()) + "}"
    return np.array2string(_shown(value), threshold=0 if _is_summarised(value) else None, **options)
