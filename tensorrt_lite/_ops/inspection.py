"""What the array API standard lets a caller ask about dtypes and about the library."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.context import devices, resolve_device
from tensorrt_lite._core.dispatch import as_tensor, is_cupy_array, to_value
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.families import Kind, promote
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, DTypeError

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
_Kinds: TypeAlias = DType | str | tuple[DType | str, ...]


def _dtype_of(thing: Any) -> DType:
    is_array = isinstance(thing, Tensor | np.ndarray | np.generic) or is_cupy_array(thing)
    return dtypes.as_dtype(thing.dtype if is_array else thing)


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, which yields to the dtype of a tensor."""
    return type(x) in (int, float, complex) or isinstance(x, WeakFloat)


def kind_of(x: TensorLike) -> Kind:
    return float if isinstance(x, WeakFloat) else type(x) if is_weak(x) else as_tensor(x).dtype


def _common_dtype(name: str, *things: Any) -> DType:
    kinds = [kind_of(x) if is_weak(x) or type(x) is bool else _dtype_of(x) for x in things]
    try:
        return dtypes.as_dtype(promote(*kinds))
    except TypeError:
        names = " and ".join(str(getattr(kind, "__name__", kind)) for kind in kinds)
        raise DTypeError(f"{name}: {names} have no common dtype. Convert with astype first.") from None


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these promote to. Python numbers yield to arrays and dtypes, as they do in ops."""
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: expected at least one array or dtype.")
    return _common_dtype("result_type", *arrays_and_dtypes)


def in_dtype(x: TensorLike, dtype: DType) -> Tensor:
    """An operand in `dtype`. Host data stays on the host, so that it has no say in where an op runs."""
    if isinstance(x, Tensor) and x.device is None and type(x._value.data) is np.ndarray:
        x = x._value.data
    return cast(x if isinstance(x, Tensor) else wrap(to_value(x, dtype)), dtype)


def promoted(name: str, *operands: TensorLike) -> list[Tensor]:
    """The operands in their common dtype. A Python number counts as an array here, as in `numpy.dot`."""
    tensors = list(map(as_tensor, operands))
    dtype = _common_dtype(name, *tensors)
    return [x if x.dtype == dtype else in_dtype(x, dtype) for x in tensors]


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion can take an array or dtype `from_` to the dtype `to`."""
    return bool(np.can_cast(_dtype_of(from_), dtypes.as_dtype(to)))


def isdtype(dtype: Any, kind: _Kinds) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "real floating", or a tuple of either."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return bool(dtype == dtypes.as_dtype(kind))
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype: {kind!r} is not a kind. Use a dtype or one of: {', '.join(_KINDS)}.")
    return dtypes.kind(dtype) in _KINDS[kind]


@dataclass(frozen=True)
class FloatInfo:
    """What `finfo` gives, with the meanings of `numpy.finfo`."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """What `iinfo` gives, with the meanings of `numpy.iinfo`."""

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of an array's, as Python numbers. A complex dtype gives its parts'."""
    dtype = _dtype_of(type)
    if not dtypes.is_differentiable(dtype):
        raise DTypeError(f"finfo: expected a floating dtype, got {dtype}. Use iinfo for integers.")
    found = (importlib.import_module("ml_dtypes") if dtype.kind == "V" else np).finfo(dtype)
    eps, highest, smallest = float(found.eps), float(found.max), float(found.smallest_normal)
    return FloatInfo(found.bits, eps, highest, -highest, smallest, dtypes.real_part(dtype))


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's."""
    dtype = _dtype_of(type)
    if dtype.kind not in "iu":
        raise DTypeError(f"iinfo: expected an integer dtype, got {dtype}. Use finfo for floats.")
    found = np.iinfo(dtype)
    return IntegerInfo(found.bits, found.max, found.min, dtype)


@final
class NamespaceInfo:
    """Every device has the same dtypes, so a `device` argument is only checked."""

    def capabilities(self) -> dict[str, Any]:
        """Which of the standard's optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """The device of a new tensor."""
        scope = current_scope()
        return scope.device or scope.settings.device

    def devices(self) -> tuple[Device, ...]:
        """The same as `devices()`."""
        return tuple(devices())

    def default_dtypes(self, *, device: str | Device | None = None) -> dict[str, DType]:
        """The dtypes that Python's numbers and positions get."""
        resolve_device(device)
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: str | Device | None = None, kind: _Kinds | None = None) -> dict[str, DType]:
        """The standard's dtypes by name. It forbids listing others, so float16 and bfloat16 are left out."""
        resolve_device(device)
        standard = [dtype for dtype in dtypes.ALL if not dtypes.is_half(dtype)]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The library's capabilities, devices and dtypes."""
    return NamespaceInfo()


def _array_namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ArgumentError(f"__array_namespace__: expected one of {', '.join(API_VERSIONS)}, got {api_version!r}.")
    return importlib.import_module("tensorrt_lite")


Tensor.__array_namespace__ = entry_point(_array_namespace)  # type: ignore[attr-defined]
