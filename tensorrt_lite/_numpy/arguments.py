"""The options that many of NumPy's functions share: `out`, `where`, `order` and `casting`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.order import fortran_if
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy.operands import beside, is_array, tensors
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.handles.views import as_array, is_fortran, layout_of, memory_of, origin_of
from tensorrt_lite._ops.shape.shaping import broadcast_to
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, UnsupportedError

_P = ParamSpec("_P")
_R = TypeVar("_R")

# That release made eigenvalues always complex, and dropped the cross product of 2-vectors.
BEFORE_NUMPY_2_5 = np.lib.NumpyVersion(np.__version__) < "2.5.0.dev0"


def named(name: str, function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For functions that one definition makes several of."""
    function.__name__ = function.__qualname__ = name
    return function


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


def as_mask(name: str, mask: Tensor) -> Tensor:
    if mask.dtype.kind != "b":
        raise DTypeError(f"{name}: `where` must hold bools, got {mask.dtype}. Pass a comparison.")
    return mask


def mask_for(name: str, x: Tensor, where: Any) -> Tensor:
    return broadcast_to(as_mask(name, beside(x, where)), x.shape)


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
    draft = as_array(laid_out(name, fresh(tensors(target, *others)[0]), "C"))
    yield draft
    into(name, target, draft)
