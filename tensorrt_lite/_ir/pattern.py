"""What an input of a graph accepts: an argument under `input_signature`, or a session's feed."""

from typing import Any, NamedTuple

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import as_integer, describe
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite.errors import ArgumentTypeError, DTypeError, ScalarOverflowError, ShapeError

# A number can be converted to a dtype of its own rank or a higher one.
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}


def is_pair(thing: Any) -> bool:
    """Whether it is meant as `(shape, dtype)`."""
    return isinstance(thing, tuple | list) and len(thing) == 2 and isinstance(thing[1], str | np.dtype | type)


def is_shaped(thing: Any) -> bool:
    return hasattr(thing, "shape") and hasattr(thing, "dtype") and not isinstance(thing, type)


class Pattern(NamedTuple):
    """A dtype, and a shape in which None stands for any length."""

    shape: tuple[Any, ...]
    dtype: dtypes.DType

    @classmethod
    def of(cls, where: str, shape: Any, dtype: Any) -> "Pattern":
        if not isinstance(shape, tuple | list | int | np.integer) or dtype is None:
            raise ArgumentTypeError(
                f"{where}: expected a shape such as (2, 3) and a dtype, got {shape!r} and {dtype!r}. The number of "
                "axes and the dtype cannot be left open."
            )
        given = shape if isinstance(shape, tuple | list) else [shape]
        lengths = tuple(None if length is None else as_integer(where, "a length", length) for length in given)
        if any(length is not None and length < 0 for length in lengths):
            raise ShapeError(f"{where}: a shape cannot have a negative length, got {lengths}.")
        return cls(lengths, dtypes.as_dtype(dtype))

    def fit(self, where: str, given: Any) -> Tensor:
        """`given` as a tensor of this pattern. Lists and numbers are converted; what has a dtype must have this one."""
        if isinstance(given, Tensor | np.ndarray) or is_cupy_array(given):
            tensor = given if isinstance(given, Tensor) else asarray(given)
        else:
            tensor = self._converted(where, given)
        if tensor.dtype != self.dtype:
            raise self._mismatch(where, f"{describe(tensor)}. Convert it with astype")
        pairs = zip(self.shape, tensor.shape, strict=False)
        if len(self.shape) != len(tensor.shape) or any(wanted not in (None, length) for wanted, length in pairs):
            raise self._mismatch(where, describe(tensor))
        return tensor

    def _converted(self, where: str, given: Any) -> Tensor:
        try:
            natural = asarray(given)
            if not natural.size or _RANKS[natural.dtype.kind] <= _RANKS[self.dtype.kind]:
                # Python's integers are checked for overflow, and NumPy's are not.
                plain = given.item() if isinstance(given, np.integer) else given
                return wrap(asarray(plain, dtype=self.dtype)._value)
        except (DTypeError, ShapeError, ScalarOverflowError) as error:
            raise self._mismatch(where, f"a {type(given).__name__}. {str(error).rstrip('.')}") from None
        raise self._mismatch(where, f"{describe(natural)}, which that dtype cannot hold")

    def _mismatch(self, where: str, got: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{where} should be {describe(self)}, got {got}.")
