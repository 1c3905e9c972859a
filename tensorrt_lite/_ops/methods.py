"""A tensor's operators and methods, which importing this module installs.

NumPy's methods and protocols are the drop-in's functions. They are imported at first use, which keeps
`import tensorrt_lite` short.
"""

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, final

import numpy as np

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.tracebacks import entry_point, trim, trims
from tensorrt_lite._core.dispatch import apply, is_cupy_array
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.sequences import is_sequence
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops import creation
from tensorrt_lite._ops.elementwise import arithmetic, logic, transcendental
from tensorrt_lite._ops.gradient_control import may_be_differentiated
from tensorrt_lite._ops.handles import views
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array
from tensorrt_lite._ops.handles.writes import prepare_write, write
from tensorrt_lite._ops.linalg.products import matmul
from tensorrt_lite._ops.shape import shaping
from tensorrt_lite._ops.shortcut import indexing
from tensorrt_lite._ops.shortcut.functions import NUMBERS, viewing
from tensorrt_lite._ops.shortcut.ufuncs import Binary, binary_entry, in_place_entry, unary_entry
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import DTypeError, SettingError, ShapeError

_OPS: Any = REGISTRY
# Each of Python's operators, with the function that it stands for.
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
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


def _multiply_or_repeat(x1: Any, x2: Any) -> Any:
    """As in NumPy, an integer scalar leaves a sequence to repeat itself."""
    for count, other in ((x1, x2), (x2, x1)):
        if type(count) is Tensor and not isinstance(other, Tensor | float | int | np.ndarray):
            is_repeatable = isinstance(other, Sequence) and hasattr(other, "__mul__")
            if is_repeatable and count.dtype.kind in "iu" and acts_as_scalar(count):
                return NotImplemented
    return _OPS["multiply"](x1, x2)


def fit_result(name: str, result: Tensor, target: Tensor) -> Tensor:
    """`result` in the dtype of the `target` that it is written to, under NumPy's rules for `+=`."""
    if result.dtype != target.dtype and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(f"{name}: a {result.dtype} result cannot be written to {describe(target)}. Use astype.")
    if result.shape != target.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} cannot be written to {describe(target)}.")
    return logic.cast(result, target.dtype, result.device)


def _in_place(name: str, function: Any) -> Binary:
    def update(x: Tensor, other: Any, /) -> Any:
        prepare_write(x)
        result: Any = function(x, other)
        if result is NotImplemented:
            # Python asks a sequence to repeat itself only if it is the target.
            return other * x
        if acts_as_scalar(x):
            peek_scope().interpreter.note_write(x)
            return result
        write(x, fit_result(name, result, x)._value)
        return x

    return update


def _operators(word: str, function: Any) -> dict[str, Binary]:
    """The plain, the reflected and the in-place method of one operator."""
    name, op = function.__name__, _OPS.get(function.__name__)
    if type(getattr(op, "on_numpy", None)) is not np.ufunc:
        plain, reflected = function, lambda x1, x2, /: function(x2, x1)
        update = _in_place(name, function)
    else:
        general, compute = _multiply_or_repeat if word == "mul" else op, getattr(operator, f"__{word}__")
        plain, reflected = (binary_entry(op, general, compute, is_reflected=flag) for flag in (False, True))
        update = in_place_entry(op, _in_place(name, plain), word)
    return {f"__{word}__": plain, f"__r{word}__": reflected, f"__i{word}__": update}


def _equality(op: Any, compute: Callable[[Any, Any], Any]) -> Binary:
    def compare(x: Tensor, other: Any, /) -> Any:
        # Leaving other objects to Python keeps `x == None` and `x in ["a"]` working.
        is_data = isinstance(other, Tensor | int | float | complex | np.ndarray | np.generic | range)
        return op(x, other) if is_data or is_sequence(other) or is_cupy_array(other) else NotImplemented

    return binary_entry(op, compare, compute)


@viewing(np.ndarray.transpose)
def _transposed(x: Tensor) -> Tensor:
    return shaping.permute_dims(x, range(x.ndim - 1, -1, -1))


def _set_shape(x: Tensor, shape: Any) -> None:
    """As in NumPy, the handle becomes a reshaped view of what it was. Other views keep their shapes."""
    prepare_write(x)
    lengths = shaping.lengths_for(x, shape)
    origin = views.origin_of(x)
    if type(x) is not Tensor or acts_as_scalar(x) or (origin is not None and isinstance(origin.parent, views.Store)):
        raise SettingError("A variable, a slice of one, a view of an array and a scalar keep their shape. Use reshape.")
    if views.layout_of(x).reshape(lengths) is None:
        raise SettingError(f"The elements of {describe(x)} cannot take shape {lengths} in place. Use reshape.")
    peek_scope().interpreter.note_reshape(x)
    value = apply(shaping.RESHAPE, x, shape=lengths, device=x.device)._value
    with views.write_lock(x):
        parent = views.step_aside(x)
        x._value = value
        views.as_view(parent, x, shaping.RESHAPE, {"shape": lengths}, shaping.RESHAPE.write_back)


def _contains(x: Tensor, element: TensorLike) -> bool:
    return bool(reductions.any(x == element))


def _new(kind: type[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    return _load("_numpy.creation.ndarray")(*args, **kwargs) if kind is Tensor else object.__new__(kind)


def _copy(x: Tensor) -> Tensor:
    result = creation.fresh(x)
    return result if acts_as_scalar(x) else as_array(result)


def _conj(x: Tensor, /) -> Tensor:
    return arithmetic.conj(x) if x.dtype.kind == "c" else arithmetic.real(x)


def _part(take: Callable[[Tensor], Tensor]) -> property:
    def assign(x: Tensor, new: TensorLike) -> None:
        take(as_array(x))[...] = new

    return property(entry_point(take), entry_point(assign))


@functools.cache
def _load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(f"tensorrt_lite.{module}"), name)
    return found if isinstance(found, property) else entry_point(found)


@final
class _Deferred:
    """An attribute that is imported at its first use, and then takes this one's place."""

    def __init__(self, name: str, path: str) -> None:
        self._name, self._path = name, path

    def __get__(self, x: Tensor | None, owner: type | None = None) -> Any:
        setattr(Tensor, self._name, _load(self._path))
        return _load(self._path).__get__(x, owner)

    def __set__(self, x: Tensor, new: Any) -> None:
        self.__get__(None, Tensor)
        setattr(x, self._name, new)


@final
class _UfuncHook(property):
    """NumPy asks the class for `__array_ufunc__`. CuPy's operators ask the instance, and None makes them yield.

    They would otherwise take the tensor in through `__cupy_get_ndarray__`, and give an array that is off the tape.
    """

    @staticmethod
    @trims
    def __call__(x: Tensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        # This is how NumPy's scalars hand an operator over.
        is_operator = type(inputs[0]) in NUMBERS and ufunc in _REFLECTED and method == "__call__" and not options
        try:
            if is_operator:
                return _REFLECTED[ufunc](inputs[1], inputs[0])
            return _load("_numpy.protocols.array_ufunc")(x, ufunc, method, *inputs, **options)
        except Exception as error:
            trim(error)
            raise


# The modules of `_numpy` that hold a function of each method's name.
_NUMPY_METHODS = {
    "elementwise": "round",
    "indexing": "choose diagonal nonzero put take",
    "methods": "astype clip compress copy fill flat flatten partition reshape sort tobytes tofile transpose",
    "products": "dot trace",
    "reductions": "all any argmax argmin cumprod cumsum max mean min prod std sum var",
    "shaping": "ravel repeat squeeze swapaxes",
    "sorting": "argpartition argsort searchsorted",
}
_DEFERRED = {
    **{name: f"_numpy.{module}.{name}" for module, names in _NUMPY_METHODS.items() for name in names.split()},
    "__array_function__": "_numpy.protocols.array_function",
    "__reduce__": "_ops.pickling.reduce",
    "__round__": "_numpy.methods.rounded",
    "get": "cupy.asnumpy",
}
_ATTRIBUTES: dict[str, Any] = {
    **{name: method for word, function in OPERATORS.items() for name, method in _operators(word, function).items()},
    **{f"__{w}__": binary_entry(_OPS[name], _OPS[name], getattr(operator, w)) for w, name in _COMPARISONS.items()},
    **{name: _Deferred(name, path) for name, path in _DEFERRED.items()},
    "__array_ufunc__": _UfuncHook(lambda x: None),
    # The operators of pandas yield to a higher number. They would else ask a tensor for numbers that it cannot give.
    "__pandas_priority__": property(lambda x: 5000 if may_be_differentiated(x) else -1),
    "__divmod__": lambda x, other: (x // other, x % other),
    "__rdivmod__": lambda x, other: (arithmetic.floor_divide(other, x), arithmetic.remainder(other, x)),
    "__eq__": _equality(_OPS["equal"], operator.eq),
    "__ne__": _equality(_OPS["not_equal"], operator.ne),
    "__neg__": unary_entry(_OPS["negative"], operator.neg),
    "__pos__": arithmetic.positive,
    "__abs__": arithmetic.abs,
    "__invert__": logic.bitwise_invert,
    "__contains__": _contains,
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__new__": staticmethod(entry_point(_new)),
    "__copy__": _copy,
    "__deepcopy__": lambda x, memo: x.__copy__(),
    "shape": vars(Tensor)["shape"].setter(entry_point(_set_shape)),
    "T": property(entry_point(_transposed)),
    "mT": property(entry_point(shaping.matrix_transpose)),
    "real": _part(arithmetic.real),
    "imag": _part(arithmetic.imag),
    "conj": _conj,
    "conjugate": _conj,
    "to_device": creation.to_device,
}

_REFLECTED: dict[np.ufunc, Any] = {
    np.add: _ATTRIBUTES["__radd__"],
    np.subtract: _ATTRIBUTES["__rsub__"],
    np.multiply: _ATTRIBUTES["__rmul__"],
    np.divide: _ATTRIBUTES["__rtruediv__"],
}

for _name, _attribute in _ATTRIBUTES.items():
    setattr(Tensor, _name, entry_point(_attribute) if type(_attribute) is FunctionType else _attribute)
