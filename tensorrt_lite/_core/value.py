"""The immutable thing that a tensor is a handle to."""

import math
from collections.abc import Callable
from typing import Any, final

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shape, Shaped
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending
from tensorrt_lite.errors import TracingError


@final
class Value:
    """Data and the device that it lies on.

    `data` is an array, a `Pending`, a `Forgotten` or an `Abstract`; each has a shape, a dtype and a size. Python
    and NumPy data have no device. `marks` holds this value's node on each tape that follows it, and its tangents.
    No two handles share a `Value`, because tapes and tracers tell their inputs apart by it.
    """

    __slots__ = ("__weakref__", "data", "device", "marks", "root")
    # Seldom set. See `_ops/elementwise/kinks.py`.
    root: Any

    def __init__(self, data: Any, device: Device | None, marks: tuple[Any, ...] = ()) -> None:
        self.data = data
        self.device = device
        self.marks = marks

    @property
    def shape(self) -> Shape:
        return self.data.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self.data.dtype  # type: ignore[no-any-return]

    def recalled(self) -> Any:
        """The data, which is computed again if it was forgotten, or taken over if a trace has run since."""
        data = self.data
        if type(data) is Forgotten:
            data = self.data = data.recall()
        if isinstance(data, Abstract) and (outcome := data.outcome) is not None:
            data = self.data = outcome.data
            self.marks += outcome.marks
        return data

    def result(self) -> Array:
        """Return the array, or raise the error that its op met."""
        data = self.recalled()
        if type(data) is Pending:
            data.wait()
            data.settle(wait=True)
            if data.failure is not None:
                raise data.failure.error()
            self.data = data = data.array
        elif isinstance(data, Abstract):
            return data.numbers()
        return data


@final
class Forgotten:
    """Stands in for data that was dropped to save memory. `restore` computes it, and its like, again."""

    __slots__ = ("__weakref__", "data", "dtype", "restore", "shape", "size")

    def __init__(self, like: Shaped, restore: Callable[[], None]) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.size = math.prod(like.shape)
        self.restore: Callable[[], None] | None = restore
        self.data: Any = None

    def recall(self) -> Any:
        if (restore := self.restore) is not None:
            restore()
        return self.data


class Abstract:
    """Data that only the interpreter that made it understands, such as a symbol of a trace."""

    __slots__ = ()
    # What it has turned out to be, if the ops up to it have been run.
    outcome: Value | None = None

    def numbers(self) -> Array:
        raise self.misuse()

    def misuse(self) -> TracingError:
        """The error for asking this for its numbers, or for using it outside its interpreter."""
        raise NotImplementedError

    def is_feedable(self) -> bool:
        """Whether a session can be fed this. Its tensor then hashes by identity, to be a key of the feeds."""
        return False


class WeakFloat:
    """A stand-in for a Python float, which like one takes the dtype of the tensor that it meets."""

    __slots__ = ()

    def _as_value(self, dtype: DType) -> Value:
        raise NotImplementedError
