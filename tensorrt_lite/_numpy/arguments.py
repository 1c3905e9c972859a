"""The arguments that many of NumPy's functions share: arrays, `out`, `order` and `casting`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.order import fortran_if
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.sequences import holds_tensors
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import asarray, fresh, home_of, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.families import Kind, promote
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.views import is_fortran, layout_of, memory_of, origin_of
from tensorrt_lite._ops.inspection import kind_of
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, UnsupportedError

_P = ParamSpec("_P")
_R = TypeVar("_R")

# That release made eigenvalues always complex, and dropped the cross product of 2-vectors.
BEFORE_NUMPY_2_5 = np.lib.NumpyVersion(np.__version__) < "2.5.0.dev0"


def tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else asarray(x)


def operand(x: Any) -> Any:
    """What an op takes without going through the host. Plain data stays as it is, so a number stays weak."""
    return asarray(x) if holds_tensors(x) or is_cupy_array(x) else x


def tensors(*xs: Any) -> list[Tensor]:
    """Tensors, with plain data put on the device of the others."""
    operands = [operand(x) for x in xs]
    home = home_of(*operands)
    return [x if isinstance(x, Tensor) else asarray(x, device=home) for x in operands]


def all_viewed(*xs: Any) -> list[Tensor]:
    """`tensors`, for a function that gives views."""
    with Override(device=home_of(*xs)):
        return list(map(viewed, xs))


def beside(x: Tensor, other: Any, dtype: DType | None = None) -> Tensor:
    """`other` as a tensor, which is put on the device of `x` if it is plain data."""
    other = operand(other)
    if isinstance(other, Tensor) and other.device is not None:
        return other if dtype is None else cast(other, dtype)
    return asarray(other, dtype=dtype, device=home_of(x))


def in_common(*xs: Any, at_least: Kind = dtypes.bool_, near: Tensor | None = None) -> list[Tensor]:
    """Tensors of one dtype, to which Python numbers yield."""
    operands = [operand(x) for x in xs]
    dtype, home = promote(at_least, *map(kind_of, operands)), home_of(near, *operands)
    return [cast(x, dtype) if isinstance(x, Tensor) else asarray(x, dtype=dtype, device=home) for x in operands]


def inexact(x: Tensor) -> Tensor:
    return cast(x, dtypes.inexact(x.dtype))


def named(name: str, function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions that one definition makes several of."""
    function.__name__ = function.__qualname__ = name
    return function


def positions(count: int, x: Tensor) -> Tensor:
    """0, 1, ... on the device of `x`."""
    return iota((count,), home_of(x))


def on_host(name: str, x: Any) -> HostArray:
    """The numbers of an argument that decides a shape. For a tensor this waits."""
    x = operand(x)
    return x._on_host(name, is_deliberate=False) if isinstance(x, Tensor) else np.asarray(x)


def refuse(name: str, **is_asked: bool) -> None:
    for option, asked in is_asked.items():
        if asked:
            raise UnsupportedError(
                f"{name}: this value of `{option}` is not supported for tensors. Leave it out, or call NumPy's "
                "function on .numpy(), which leaves the device and the tape."
            )


def one_of(name: str, option: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ArgumentError(f"{name}: `{option}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_rank(name: str, x: Tensor, lowest: int, highest: int = 64) -> Tensor:
    if not lowest <= x.ndim <= highest:
        expected = lowest if lowest == highest else f"{lowest} or more" if highest == 64 else f"{lowest} to {highest}"
        raise ShapeError(f"{name}: expected {expected} axes, got {describe(x)}.")
    return x


def order_of(name: str, order: str | None, x: Any = None) -> str:
    """The letter "C", "F" or "K". "A" stands for "F" if `x` is dense in that order alone."""
    letter = order.upper() if isinstance(order, str) else order
    one_of(name, "order", letter, "C", "F", "A", "K", None)
    if letter != "A":
        return letter or "K"
    if isinstance(x, Tensor):
        return "F" if is_fortran(x) else "C"
    return "F" if is_array(x) and x.flags.f_contiguous and not x.flags.c_contiguous else "C"


def is_in_order(x: Tensor, letter: str) -> bool:
    layout = layout_of(x)
    return letter == "K" or (layout if letter == "C" else layout.permute(range(x.ndim)[::-1])).is_dense


def laid_out(name: str, x: Tensor, order: str | None, original: Any = None) -> Tensor:
    """`x`, or a copy if it is not in the order that is asked for. That may be the order of its `original`."""
    letter = order_of(name, order, x if original is None else original)
    return x if is_in_order(x, letter) else fortran_if(fresh(x), letter == "F")


def check_cast(name: str, source: DType, target: DType, casting: Any) -> None:
    one_of(name, "casting", casting, "no", "equiv", "safe", "same_kind", "unsafe")
    are_floats = dtypes.is_float(source) and dtypes.is_float(target)
    if not np.can_cast(source, target, casting) and not (are_floats and casting == "same_kind"):
        raise DTypeError(f"{name}: {source} cannot be cast to {target} under the rule {casting!r}. Use astype.")


def is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) or is_cupy_array(x)


def check_target(name: str, target: Any) -> None:
    if not is_array(target):
        raise ArgumentTypeError(f"{name}: can write to a tensor or an array, got a {type(target).__name__}.")


def into(name: str, out: Any, result: Tensor, casting: str = "same_kind") -> Tensor:
    """Write `result` to `out` and return that. With no `out`, return a tensor that is no view."""
    if out is None:
        return result if origin_of(result) is None and memory_of(result) is None else fresh(result)
    check_target(name, out)
    if out.shape != result.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} cannot be written to {describe(out)}.")
    dtype = dtypes.as_dtype(out.dtype)
    check_cast(name, result.dtype, dtype, casting)
    result = cast(result, dtype)
    if isinstance(out, Tensor):
        out[...] = result
    elif isinstance(out, np.ndarray):
        out[...] = result._on_host(f"{name}: storing in a NumPy array the numbers", is_deliberate=False)
    else:
        with out.device:
            out[...] = result.to_device(f"gpu:{out.device.id}").__cupy_get_ndarray__()
    return out  # type: ignore[no-any-return]


@contextlib.contextmanager
def editing(name: str, target: Any, *others: Any, writes_once: bool = False) -> Iterator[Tensor]:
    """A tensor to write to in place of `target`, which gets all of the writes or none. Flattening it gives a view."""
    check_target(name, target)
    if writes_once and isinstance(target, Tensor) and target.shape and layout_of(target).is_dense:
        # With no draft, the time does not grow with the target.
        yield target
        return
    draft = laid_out(name, fresh(tensors(target, *others)[0]), "C")
    yield draft
    into(name, target, draft)
