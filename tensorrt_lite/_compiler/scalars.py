"""The C spelling of one element's work, which every target shares."""

import math
from collections.abc import Sequence

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Axis
from tensorrt_lite._compiler.lowering import C_TYPES, Loop


def local_type(dtype: DType) -> str:
    # A bool in a register is as wide as a float, or vector loops would keep packing and unpacking it.
    return "i32" if dtype == dtypes.bool_ else C_TYPES[dtype]


def convert(text: str, dtype: DType) -> str:
    return f"(({text}) != 0)" if dtype == dtypes.bool_ else f"(({C_TYPES[dtype]})({text}))"


def operands_of(loop: Loop, names: Sequence[str]) -> list[str]:
    triples = zip(names, loop.operands, loop.casts, strict=True)
    return [name if access.buffer.dtype == cast else convert(name, cast) for name, access, cast in triples]


def literal(number: float, dtype: DType) -> str:
    if math.isinf(number):
        return "RT_INFINITY" if number > 0 else "-RT_INFINITY"
    return f"({local_type(dtype)}){int(number) % (1 << 64)}ULL"


def offset(flat: str, axes: Sequence[Axis]) -> str:
    """Where the element numbered `flat` among `axes` lies in its buffer."""
    terms, inner, total = [], 1, math.prod(axis.length for axis in axes)
    for length, stride, shift in reversed(axes):
        if stride:
            index = flat if inner == 1 else f"{flat} / {inner}"
            if shift:
                index = f"({index} + {shift}) % {length}"
            elif inner * length != total:
                index = f"{index} % {length}"
            terms.append(f"({index})" if stride == 1 else f"({index}) * {stride}")
        inner *= length
    return " + ".join(reversed(terms)) or "0"
