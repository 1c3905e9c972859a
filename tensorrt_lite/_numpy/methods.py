"""A tensor's methods whose arguments are not those of the function of the same name."""

import operator
from collections.abc import Iterator
from typing import Any, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.sequences import is_sequence
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy import elementwise, indexing, shaping, sorting
from tensorrt_lite._numpy.arguments import check_cast, laid_out
from tensorrt_lite._numpy.operands import positions
from tensorrt_lite._ops.creation import fresh
from tensorrt_lite._ops.elementwise import logic
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array
from tensorrt_lite._ops.shortcut.functions import like_numpy
from tensorrt_lite.errors import ArgumentError


def astype(
    x: Tensor,
    /,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: Any = None,
) -> Tensor:
    if casting != "unsafe":
        check_cast("astype", x.dtype, dtypes.as_dtype(dtype), casting)
    return laid_out("astype", logic.astype(x, dtype, copy=copy, device=device), order, x)


def clip(x: Tensor, /, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Tensor:
    return elementwise.clip(x, min, max, out, **kwargs)


def compress(x: Tensor, /, condition: Any, axis: int | None = None, out: Any = None) -> Tensor:
    return indexing.compress(condition, x, axis, out)


@like_numpy(lambda x: x.copy() if x.ndim else None)
def copy(x: Tensor, /, order: str = "C") -> Tensor:
    result = fresh(x)
    return laid_out("copy", result if acts_as_scalar(x) else as_array(result), order, x)


def fill(x: Tensor, /, value: Any) -> None:
    if getattr(value, "ndim", is_sequence(value)):
        raise ArgumentError("fill: expected one number. To fill with an array, assign to x[...].")
    x[...] = value


def flatten(x: Tensor, /, order: str = "C") -> Tensor:
    return fresh(shaping.ravel(x, order))


def partition(
    x: Tensor, kth: Any, /, axis: int = -1, kind: Any = "introselect", order: Any = None, descending: Any = None
) -> None:
    x[...] = sorting.partition(x, kth, operator.index(axis), kind, order, descending)


def _spread(arguments: tuple[Any, ...]) -> Any:
    """Read both `f(2, 3)` and `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def reshape(x: Tensor, /, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
    return shaping.reshape(x, _spread(shape), order, copy=copy)


def sort(
    x: Tensor, /, axis: int = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> None:
    x[...] = sorting.sort(x, operator.index(axis), kind, order, stable=stable, descending=descending)


def tobytes(x: Tensor, /, order: str = "C") -> bytes:
    return shaping.ravel(x, "C" if order in ("K", "k") else order)._on_host(".tobytes()", is_deliberate=True).tobytes()


def tofile(x: Tensor, fid: Any, /, sep: str = "", format: str = "%s") -> None:
    x.numpy(copy=False).tofile(fid, sep, format)


def transpose(x: Tensor, /, *axes: Any) -> Tensor:
    return shaping.transpose(x, _spread(axes) if axes else None)


def rounded(x: Tensor, ndigits: int | None = None, /) -> Any:
    """As with a float, `round(x)` is an int. With digits it is a tensor."""
    return round(x._element("round()", is_deliberate=True)) if ndigits is None else elementwise.round(x, ndigits)


@final
class Flat:
    """A tensor's elements in C's order, to iterate over, to index and to write to."""

    def __init__(self, base: Tensor) -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Tensor]:
        return iter(flatten(self.base))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return flatten(self.base).__array__(dtype)

    def __getitem__(self, key: Any) -> Tensor:
        return fresh(shaping.reshape(self.base, -1)[key])

    def __setitem__(self, key: Any, values: Any) -> None:
        indexing.put(self.base, positions(len(self), self.base)[key], values)

    def copy(self) -> Tensor:
        return flatten(self.base)


flat = property(Flat, lambda x, values: Flat(x).__setitem__(..., values))
