"""The C spelling of one element's work, which every target shares."""

import functools
import math
from collections.abc import Mapping, Sequence

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Axis


def is_generated(dtype: DType) -> bool:
    return dtype.kind != "c"


@functools.cache
def stored_type(dtype: DType) -> str:
    return {"b": "u8", "V": "bf16"}.get(dtype.kind) or f"{dtype.kind}{8 * dtype.itemsize}"


@functools.cache
def local_type(dtype: DType) -> str:
    """A half is held as a float. So wide is a bool, too, or vector loops would keep packing and unpacking it."""
    return "i32" if dtype == dtypes.bool_ else stored_type(dtypes.accumulator(dtype))


def from_memory(text: str, dtype: DType) -> str:
    if dtypes.is_half(dtype):
        return f"rt_from_{stored_type(dtype)}({text})"
    return f"({text} != 0)" if dtype == dtypes.bool_ else text


def to_memory(text: str, dtype: DType) -> str:
    return f"rt_to_{stored_type(dtype)}({text})" if dtypes.is_half(dtype) else text


def convert(text: str, dtype: DType) -> str:
    """A cast. Each result is rounded to its own dtype, so fused halves have the digits of eager ones."""
    if dtypes.is_half(dtype):
        return from_memory(to_memory(f"(f32)({text})", dtype), dtype)
    return f"(({text}) != 0)" if dtype == dtypes.bool_ else f"(({local_type(dtype)})({text}))"


def stored(text: str, dtype: DType) -> str:
    return to_memory(convert(text, dtype), dtype)


def narrowing(source: DType, target: DType) -> str | None:
    """The scalar expression of a cast that `convert` alone would get wrong, or else None."""
    if dtypes.is_float(source) and target.kind in "iu":
        # GCC 12 makes `trunc` of a cast to an integer and back, which would give -0.0 for -0.5.
        return "trunc{f}({x}) + 0"
    # On its way to a half, a number with more digits than float32 has would be rounded twice.
    if not dtypes.is_half(target) or source.itemsize < 4 or source == dtypes.float32:
        return None
    return f"rt_narrow_{local_type(source) if source.itemsize == 8 else 'f64'}({{x}})"


def expand(template: str, dtype: DType, names: Mapping[str, str]) -> str:
    """Fill in an op's scalar expression, for operands of `dtype`."""
    wrapping = "" if dtype.kind not in "iu" else "(u64)" if dtype.itemsize == 8 else "(u32)"
    return template.format(**names, T=local_type(dtype), f="f" if local_type(dtype) == "f32" else "", W=wrapping)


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
