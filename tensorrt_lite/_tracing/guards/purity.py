"""What is known of code that is not read. Whatever is not named here may read or change anything."""

import collections
import decimal
import enum
import fractions
import functools
import importlib
import inspect
import numbers
import pathlib
import re
import sys
import threading
import types
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._tracing.guards.authors import is_ours, package_of


class Purity(enum.Enum):
    """All but the last two give the same for the same, and change nothing but their arguments."""

    # It passes its arguments' items on, and looks at none.
    PASSES = enum.auto()
    # It goes by its arguments' special methods, which a tensor has as an array does.
    OPERATES = enum.auto()
    # It needs the numbers of an array.
    COMPUTES = enum.auto()
    # It reads attributes too.
    INSPECTS = enum.auto()
    NUMPY = enum.auto()
    OURS = enum.auto()
    # Ours, and of no use in a graph: files, sessions, measurements.
    UNTRACEABLE = enum.auto()
    UNKNOWN = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# With no parts that can change.
IMMUTABLE = frozenset({
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, object),
    *(fractions.Fraction, types.CodeType, types.UnionType, types.GenericAlias, np.finfo, np.iinfo),
    re.Pattern,
    *(kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)),
})  # fmt: skip
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, types.MappingProxyType)
# Classes in C whose instances keep their attributes in the usual way, and hide no state beside those and their items.
PLAIN_CLASSES = frozenset({
    *IMMUTABLE, *CONTAINERS, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, threading.local,
    *(type, slice, property, staticmethod, classmethod, functools.partial, BaseException, Exception),
    *(FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, np.generic),
    *(type(functools.cache(len)), type(sys.version_info), type(sys.float_info)),
})  # fmt: skip
# The methods of containers, arrays and tensors that change them.
MUTATORS = _words(
    """add append appendleft clear difference_update discard extend extendleft insert intersection_update move_to_end
    pop popitem popleft remove reverse rotate setdefault sort symmetric_difference_update update fill partition put
    heapify heappop heappush heappushpop heapreplace insort_left insort_right update_wrapper
    resize setfield setflags __delitem__ __iadd__ __iand__ __imul__ __init__ __ior__ __isub__ __ixor__ __setitem__"""
)
# The functions of NumPy and the methods of its ufuncs that write to their first argument.
WRITERS = _words("at copyto fill_diagonal place put put_along_axis putmask")
# They keep an argument, and read it later.
LAZY = _words("broadcast filter map memoryview ndenumerate nditer")

_OUT_OF_NUMPY = _words(
    """array2string array_repr array_str dump format_float_positional format_float_scientific fromfile genfromtxt
    get_printoptions geterr load loadtxt printoptions save savetxt savez savez_compressed set_printoptions seterr
    may_share_memory tofile"""
)
# Beside the names of the drop-in.
_MORE_OF_NUMPY = _words(
    """apply_over_axes asarray_chkfinite einsum_path isfortran mask_indices min_scalar_type ndenumerate packbits poly
    polydiv require roots row_stack unpackbits"""
)
_NUMPY_MODULES = ("", ".linalg", ".fft", ".lib.stride_tricks")
_NUMERICAL = (
    *("numpy.polynomial", "numpy.lib.scimath", "numpy.dtypes", "ml_dtypes", "scipy.special", "scipy.linalg"),
    *("scipy.fft", "scipy.signal", "scipy.ndimage", "scipy.spatial.distance"),
)
_SEEDS = _words("random_state rng seed")
_SETTINGS = ("set_", "get_workers", "seterr", "geterr", "errstate", "register_", "skip_", "choose_conv_method")

_BY_MODULE = {
    "builtins": {
        Purity.PASSES: "callable dict enumerate isinstance issubclass iter len list next object reversed slice super "
        "tuple type zip",
        Purity.OPERATES: "abs all any bin bool chr complex divmod filter float hex int map max min oct ord pow range "
        "round sorted sum",
        Purity.COMPUTES: "bytearray bytes frozenset hash set",
        Purity.INSPECTS: "ascii format repr str",
    },
    "collections": {Purity.PASSES: "OrderedDict deque", Purity.OPERATES: "defaultdict"},
    "_functools": {Purity.OPERATES: "cmp_to_key reduce"},
    "functools": {Purity.PASSES: "partial", Purity.OPERATES: "update_wrapper wraps"},
    "types": {Purity.PASSES: "MappingProxyType SimpleNamespace"},
    "typing": {Purity.PASSES: "cast"},
    "contextlib": {Purity.PASSES: "nullcontext suppress _GeneratorContextManager"},
    "dataclasses": {Purity.PASSES: "fields is_dataclass", Purity.INSPECTS: "asdict astuple replace _replace"},
    "copy": {Purity.INSPECTS: "copy deepcopy"},
    "operator": {Purity.OPERATES: "attrgetter itemgetter"},
}
_BY_NAME = {
    (module, name): purity
    for module, kinds in _BY_MODULE.items()
    for purity, names in kinds.items()
    for name in names.split()
}
_WHOLE_MODULES = {
    **dict.fromkeys(
        ("_heapq", "_operator", "itertools", "math", "math.integer", "cmath", "einops.array_api"), Purity.OPERATES
    ),
    **dict.fromkeys(("_bisect", "fractions", "re"), Purity.COMPUTES),
    **dict.fromkeys(("collections", "collections.abc", "enum", "abc", "_abc", "typing", "numbers"), Purity.INSPECTS),
}
# Decorators whose wrappers only call what they wrap.
_WRAPPERS = ("contextmanager.", "singledispatch.", "_recursive_repr.", "recursive_repr.")

_OUR_FOLDERS = tuple(
    _words(
        """_attention _autodiff _base _control _core _devices/collectives _devices/parallel _diagnosis/gradcheck
        _diagnosis/profiling _extension/definition _extension/user_op _ir _numpy _ops _runtime/device _tracing cupy fft
        linalg nn numpy optim random special"""
    )
)
_OUR_EXCEPTIONS = _OUT_OF_NUMPY | _words(
    """CancellationManager Context.from_config Function.lower FunctionLibrary.add FunctionLibrary.remove Profile
    Tensor.is_ready _Method.lower check_gradients define_op memory_stats profile ready set_default_context
    synchronize"""
)


def is_immutable(thing: Any) -> bool:
    return type(thing) in IMMUTABLE or issubclass(type(thing), np.dtype | Device | pathlib.PurePath)


def is_exception(kind: type) -> bool:
    return issubclass(kind, BaseException)


def _of_ours(thing: Any) -> Purity:
    """An entry point is judged by what it wraps."""
    file, names = "", set()
    while thing is not None:
        name = thing.__qualname__
        names |= {name} if "<locals>" in name else {name, name.partition(".")[0]}
        if type(thing) is not FunctionType:
            file = thing.__module__.partition(".")[2].replace(".", "/")
        else:
            file = thing.__code__.co_filename.removeprefix(PACKAGE_FOLDER).replace("\\", "/")
        wrapped = vars(thing).get("__wrapped__")
        thing = wrapped if type(wrapped) is FunctionType and is_ours(wrapped) else None
        if wrapped is not None and thing is None and package_of(getattr(wrapped, "__module__", "")) != "numpy":
            # A transform has taken the name of the user's function.
            names.clear()
    return Purity.OURS if file.startswith(_OUR_FOLDERS) and not names & _OUR_EXCEPTIONS else Purity.UNTRACEABLE


def drop_in_module(library: str, submodule: str) -> Any:
    return importlib.import_module(f"tensorrt_lite.{'numpy' if submodule else library}{submodule}")


def _public_name(f: Any) -> tuple[str, str, str] | None:
    """The library, the submodule and the name under which NumPy or CuPy has `f`."""
    name = getattr(f, "__name__", None)
    for library in ("numpy", "cupy") if type(name) is str else ():
        for submodule in _NUMPY_MODULES:
            # CuPy's ufuncs have a prefix.
            for known_as in (name, name.removeprefix("cupy_")):  # type: ignore[union-attr]
                if getattr(sys.modules.get(library + submodule), "__dict__", {}).get(known_as) is f:
                    return library, submodule, known_as  # type: ignore[return-value]
    return None


def is_cupys(f: Any) -> bool:
    return "cupy" in sys.modules and (place := _public_name(f)) is not None and place[0] == "cupy"


def counterpart(f: Any) -> Callable[..., Any] | None:
    """What the drop-in has in place of a function of NumPy's or CuPy's."""
    if (place := _public_name(f)) is None:
        return None
    module = drop_in_module(*place[:2])
    return getattr(module, place[2]) if place[2] in module.__all__ else None


def purity_of(f: Any) -> Purity:
    """Of a function or a class that is not the user's."""
    kind = type(f)
    if is_ours(f):
        is_error = issubclass(kind, type) and is_exception(f)
        return Purity.INSPECTS if is_error else _of_ours(f if kind is FunctionType or issubclass(kind, type) else kind)
    if kind is np.ufunc:
        # One of `frompyfunc` has a loop for objects alone.
        return Purity.NUMPY if any("O" not in loop for loop in f.types) else Purity.UNKNOWN
    if (place := _public_name(f)) is not None:
        is_known = place[2] in _MORE_OF_NUMPY or counterpart(f) is not None
        return Purity.NUMPY if is_known and place[2] not in _OUT_OF_NUMPY else Purity.UNKNOWN
    if not (inspect.isroutine(f) or issubclass(kind, type) or package_of(kind.__module__) == "numpy"):
        return Purity.UNKNOWN
    module = str(f.__globals__.get("__name__") if kind is FunctionType else getattr(f, "__module__", None))
    name = getattr(f, "__qualname__", "")
    if kind is FunctionType and module in ("contextlib", "functools", "dataclasses", "reprlib"):
        name = f.__code__.co_qualname
        if name.startswith(_WRAPPERS):
            return Purity.OPERATES
    home = str(getattr(f, "__module__", None))
    is_function = inspect.isroutine(f) or issubclass(kind, type) or hasattr(f, "_implementation")
    if home.startswith(_NUMERICAL) and is_function and not name.startswith(_SETTINGS):
        code = getattr(inspect.unwrap(f), "__code__", None)
        draws = "interpolative" in home or not _SEEDS.isdisjoint(code.co_varnames if code else ())
        return Purity.UNKNOWN if draws else Purity.NUMPY
    if module == "functools" and "_from_" in getattr(getattr(f, "__code__", None), "co_name", ""):
        # A comparison of `total_ordering`.
        return Purity.OPERATES
    if issubclass(kind, type) and module == "builtins" and is_exception(f):
        return Purity.PASSES
    return _BY_NAME.get((module, name.partition(".")[0])) or _WHOLE_MODULES.get(module, Purity.UNKNOWN)


def purity_of_method(owner: type, name: str) -> Purity:
    """Of a method in C, by the class that defines it."""
    if owner is np.ndarray or (
        issubclass(getattr(sys.modules.get("cupy"), "ndarray", np.ndarray), owner) and owner is not object
    ):
        return Purity.UNKNOWN if name in _OUT_OF_NUMPY else Purity.NUMPY
    if owner is np.ufunc or owner is getattr(sys.modules.get("cupy"), "ufunc", None):
        return Purity.NUMPY
    if owner is str and name in ("format", "format_map", "__mod__"):
        return Purity.INSPECTS
    if issubclass(owner, set | frozenset):
        return Purity.COMPUTES
    if issubclass(owner, CONTAINERS) or owner.__name__.startswith(("dict_", "odict_")):
        return Purity.OPERATES if name in ("sort", "count", "index", "remove", "__contains__") else Purity.PASSES
    if owner in (object, property, types.GeneratorType) or is_exception(owner):
        return Purity.INSPECTS if name in ("__reduce__", "__reduce_ex__", "__getstate__") else Purity.PASSES
    is_number = owner is not decimal.Decimal and issubclass(owner, numbers.Number | np.generic | np.dtype)
    is_value = is_number or owner in (str, bytes, range, slice, re.Pattern, re.Match)
    return Purity.COMPUTES if is_value and name not in _OUT_OF_NUMPY else Purity.UNKNOWN
