"""The terms in which an op says how it becomes generated code. The compiler carries them out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Layout, Window
from tensorrt_lite._base.shapes import Shaped

# A C expression in `{x}`, `{y}`, ..., or one for each group of dtype kinds ("f", "iu", "b").
# Under "e" and "V", float16 and bfloat16 may have their own.
# `{f}` is the suffix of C's math functions, and `{T}` the type that the operands have. `{W}` casts an
# integer to an unsigned type, in which C defines wrap-around, and leaves a float alone.
Scalar: TypeAlias = str | Mapping[str, str]
# An array of the program that is being built. A rule may read its `shape` and its `dtype`.
Operand: TypeAlias = Any


def for_kind(scalar: Scalar | None, dtype: DType) -> str | None:
    if scalar is None or isinstance(scalar, str):
        return scalar
    own = scalar.get("e" if dtype == dtypes.float16 else dtype.kind)
    return own or next((text for kinds, text in scalar.items() if dtypes.kind(dtype) in kinds), None)


class Builder(Protocol):
    """What an op's `lower` builds its result with. If the target cannot do a step, the op runs its kernel instead.

    `view`, `copy` and `map` take their shapes from their operands. The others make an array like the op's `result`.
    """

    result: Shaped

    def view(self, x: Operand, change: Callable[[Layout], Layout | None]) -> Operand:
        """`x` through other strides. Where `change` gives None, it is asked again of a dense copy."""

    def copy(self, x: Operand) -> Operand: ...

    def map(
        self,
        scalar: Scalar | None,
        operands: Mapping[str, Operand | int],
        casts: Sequence[DType] = (),
        refused: Scalar | None = None,
    ) -> Operand:
        """`scalar` at each element. The arrays broadcast, and are read as `casts`, by default in the result's dtype.

        Where the condition `refused` holds, the op fails.
        """

    def cast(self, x: Operand) -> Operand: ...

    def iota(self) -> Operand: ...

    def full(self, number: float) -> Operand: ...

    def reduce(self, combine: Scalar, identity: float, x: Operand, axes: Sequence[int]) -> Operand: ...

    def gather(self, x: Operand, indices: Sequence[Operand], axis: int) -> Operand: ...

    def scatter(self, x: Operand, new: Operand, indices: Sequence[Operand], axis: int, *, adds: bool) -> Operand: ...

    def update(self, x: Operand | None, new: Operand, window: Window, *, adds: bool = False) -> Operand:
        """With no `x`, the elements outside the window are left for later updates."""

    def matmul(self, x: Operand, y: Operand, tf32: bool) -> Operand: ...

    def custom_call(self, routine: object, *operands: Operand, is_strided: bool = False) -> Operand:
        """A routine that is written by hand for a target. Unless it `is_strided`, it reads and writes dense arrays."""
