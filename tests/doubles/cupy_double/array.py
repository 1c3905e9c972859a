"""`cupy.ndarray`: a NumPy view that only queued work may read, and the object that owns its memory."""

import math
import operator
from types import SimpleNamespace

import numpy as np

from . import dlpack, indexing, kernels
from .dtypes import SCALARS, check_dtype, is_bfloat16
from .errors import CompileException
from .memory import MemoryPointer


class Flags(SimpleNamespace):
    def __getitem__(self, name):
        return getattr(self, name.lower())


def _total(function):
    def method(self, axis=None, dtype=None, out=None, keepdims=False):
        def reduce(x):
            if dtype is None and (x.dtype == np.float16 or is_bfloat16(x.dtype)):  # CuPy accumulates in float32.
                return function(x, axis, np.float32, keepdims=keepdims).astype(x.dtype)
            return function(x, axis, dtype, keepdims=keepdims)

        return kernels.compute(self._gpu, reduce, self, out=out)

    return method


def _reduction(function):
    def method(self, axis=None, out=None, keepdims=False):
        return kernels.compute(self._gpu, lambda x: function(x, axis, keepdims=keepdims), self, out=out)

    return method


def _search(function):
    def method(self, axis=None, out=None, dtype=None, keepdims=False):
        def search(x):
            return function(x, axis, keepdims=keepdims).astype(dtype or np.int64)

        return kernels.compute(self._gpu, search, self, out=out)

    return method


def _scan(function):
    def method(self, axis=None, dtype=None, out=None):
        if is_bfloat16(self.dtype if dtype is None else np.dtype(dtype)):
            raise CompileException("CuPy's scan kernels do not compile for bfloat16")
        return kernels.compute(self._gpu, lambda x: function(x, axis, dtype), self, out=out)

    return method


def _sorting_order(x, axis):
    if x.ndim > 1 or x.dtype.char not in "fd":
        return np.argsort(x, axis, kind="stable")
    # Thrust sorts a vector of floats by its bits, so a NaN whose sign is set comes first.
    return np.lexsort((x, ~(np.isnan(x) & np.signbit(x))))


def _check_sort(x, kind):
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    if is_bfloat16(x.dtype):
        raise NotImplementedError(f"Sorting arrays with dtype '{x.dtype}' is not supported")


class Array:
    __slots__ = ("__weakref__", "_host", "_owns", "base", "data")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
        check_dtype(dtype)
        self._owns, self.base = memptr is None, None
        if memptr is None:
            memptr = self._gpu.cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        elif not isinstance(memptr, MemoryPointer):
            raise TypeError(f"Cannot convert {type(memptr).__name__} to cupy.cuda.memory.MemoryPointer")
        if strides is None and order == "F":
            strides = tuple(dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
        self._place(shape, dtype, memptr, strides)

    def _place(self, shape, dtype, memptr, strides):
        self.data, chunk = memptr, memptr.mem._chunk
        self._host = np.empty(shape, dtype) if 0 in shape else chunk and chunk.view(memptr.ptr, shape, dtype, strides)
        # CuPy checks neither, and a kernel would then fault or hit a neighbour.
        if self._host is None:
            raise ValueError(f"Shape {shape} and strides {strides} at {memptr.ptr:#x} are not inside one allocation")
        if memptr.ptr % dtype.alignment or not self._host.flags.aligned:
            raise ValueError(f"Strides {strides} at {memptr.ptr:#x} are misaligned for {dtype}")

    @classmethod
    def _like(cls, model):
        """A new array of junk, laid out as a new NumPy array is."""
        check_dtype(model.dtype)
        self = object.__new__(cls)
        self._owns, self.base = True, None
        self._place(model.shape, model.dtype, cls._gpu.cupy.cuda.alloc(model.nbytes), model.strides)
        return self

    def _view(self, host):
        if not host.flags.writeable:
            host.flags.writeable = True  # CuPy has no read-only arrays, not even broadcast ones.
        view = object.__new__(type(self))
        view._host, view._owns, view.base = host, False, self if self.base is None else self.base
        view.data = MemoryPointer(self._memory, host.ctypes.data - self._memory.ptr if host.size else 0)
        return view

    shape, dtype, size, ndim, nbytes, itemsize, strides = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize", "strides")
    )
    device = property(lambda self: self._gpu.cupy.cuda.Device(self._memory.device_id))
    T = property(lambda self: self._view(self._host.T))
    real = property(lambda self: self._view(self._host.real))

    @property
    def _memory(self):
        return self.data.mem

    @property
    def imag(self):
        return self._view(self._host.imag) if self.dtype.kind == "c" else self._gpu.cupy.zeros_like(self)

    @property
    def flags(self):
        # A new object each time, so that setting `writeable` is accepted and ignored.
        flags = self._host.flags
        return Flags(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, owndata=self._owns)

    def get(self, stream=None, order="C"):
        gpu, source = self._gpu, self._host
        result = np.empty_like(source, order=order)
        # Only this stream is waited for, whichever one wrote the array.
        stream = stream or gpu.cupy.cuda.get_current_stream()
        with self.device:
            gpu.check(gpu.thread.device)
            queue = stream._queue
        gpu.submit(lambda: np.copyto(result, source), [self], "download", queue)
        gpu.synchronize(queue)
        return result

    def astype(self, dtype, order="K", *, copy=True):
        dtype = np.dtype(dtype)
        if not copy and dtype == self.dtype and (order in "KA" or self.flags[f"{order}_contiguous"]):
            return self
        source = kernels.unwrap(self._gpu, self)
        kernels.warn_if_complex_is_lost(self.dtype, dtype)
        out = self._like(np.empty_like(source, dtype, order))
        return kernels.store(self._gpu, out, np.asarray, [source], [self])

    def copy(self, order="C"):
        gpu = self._gpu
        if self._memory.device_id == gpu.thread.device:
            return self.astype(self.dtype, order)
        # Between devices CuPy packs on the source's current stream, then copies on this device's,
        # and orders neither after the other.
        with self.device:
            gpu.check(gpu.thread.device)
            packed = self.astype(self.dtype, order, copy=False)
        if not (packed.flags.c_contiguous or packed.flags.f_contiguous):
            raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
        out = self._like(np.empty_like(packed._host))
        return kernels.store(gpu, out, np.asarray, [packed._host], [packed], "memcpy")

    def reshape(self, *shape, order="C"):
        try:
            return self._view(self._host.reshape(*shape, order=order, copy=False))
        except ValueError:
            packed = self.astype(self.dtype, order)
            return packed._view(packed._host.reshape(*shape, order=order))

    def ravel(self, order="C"):
        return self.astype(self.dtype, order, copy=False).reshape(-1, order=order)

    def view(self, dtype=None):
        return self._view(self._host.view(self.dtype if dtype is None else dtype))

    def transpose(self, *axes):
        return self._view(self._host.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._view(self._host.swapaxes(axis1, axis2))

    def squeeze(self, axis=None):
        return self._view(self._host.squeeze(axis))

    def diagonal(self, offset=0, axis1=0, axis2=1):
        return self._view(self._host.diagonal(offset, axis1, axis2))

    def flatten(self, order="C"):
        return self.copy(order).ravel(order)

    def sort(self, axis=-1, kind=None):
        _check_sort(self, kind)
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        axis = np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        kernels.compute(self._gpu, lambda x: np.take_along_axis(x, _sorting_order(x, axis), axis), self, out=self)

    def argsort(self, axis=-1, kind=None):
        _check_sort(self, kind)
        source = self.ravel() if axis is None or not self.ndim else self
        axis = np.lib.array_utils.normalize_axis_index(axis or 0, source.ndim)
        return kernels.compute(self._gpu, lambda x: _sorting_order(x, axis), source)

    def fill(self, value):
        if isinstance(value, Array) and value.ndim:
            raise ValueError("non-scalar cupy.ndarray cannot be used for fill")
        indexing.fill(self, value)

    def conj(self):
        return self._gpu.cupy.conjugate(self) if self.dtype.kind == "c" else self

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    sum, prod = _total(np.sum), _total(np.prod)
    max, min, any, all = map(_reduction, (np.max, np.min, np.any, np.all))
    argmax, argmin = _search(np.argmax), _search(np.argmin)
    cumsum, cumprod = _scan(np.cumsum), _scan(np.cumprod)
    __getitem__ = indexing.read
    __setitem__ = indexing.write
    __dlpack__ = dlpack.export
    __dlpack_device__ = dlpack.device_of

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        function = getattr(self._gpu.cupy, ufunc.__name__, None)
        known = (Array, np.ndarray, *SCALARS)
        if function is None or not all(isinstance(x, known) or hasattr(x, "__cupy_get_ndarray__") for x in inputs):
            return NotImplemented
        inputs = list(map(_taken_in, inputs))
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        if ufunc.__name__ in _COMPARISONS.values():
            # NumPy turns its scalar into a 0-d array on the way here.
            inputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return getattr(function, method)(*inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        function = getattr(self._gpu.cupy, func.__name__, None)
        if function is None or not all(issubclass(t, Array) for t in types):
            return NotImplemented
        return function(*args, **kwargs)


_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


def _taken_in(operand):
    return operand.__cupy_get_ndarray__() if hasattr(operand, "__cupy_get_ndarray__") else operand


def _binary(name, reflected=False):
    def method(self, other):
        operands = (other, self) if reflected else (self, other)
        if isinstance(other, (Array, np.ndarray, *SCALARS)):
            return getattr(self._gpu.cupy, name)(*operands)
        # Another library's array gets its turn, by whichever protocol it speaks.
        if getattr(other, "__array_ufunc__", None) is None:
            return NotImplemented
        return getattr(np, name)(*operands)

    return method


def _in_place(name):
    return lambda self, other: getattr(self._gpu.cupy, name)(self, _taken_in(other), out=self)


def _unary(name):
    return lambda self: getattr(self._gpu.cupy, name)(self)


def _conversion(convert, scalar):
    def method(self):
        if scalar and self.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return convert(self.get())

    return method


for _op, _name in _COMPARISONS.items():
    setattr(Array, f"__{_op}__", _binary(_name))
for _op, _name in _ARITHMETIC.items():
    setattr(Array, f"__{_op}__", _binary(_name))
    setattr(Array, f"__r{_op}__", _binary(_name, reflected=True))
    if _op != "matmul":
        setattr(Array, f"__i{_op}__", _in_place(_name))
for _op, _name in _UNARY.items():
    setattr(Array, f"__{_op}__", _unary(_name))
for _convert in (int, float, complex, str, repr):
    setattr(Array, f"__{_convert.__name__}__", _conversion(_convert, scalar=_convert not in (str, repr)))
