"""The terms in which an op says what its params and its inputs may be."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorrt_lite._base.shapes import MAX_AXES, Shaped, describe
from tensorrt_lite.errors import DTypeError, ShapeError

# Integers are written into generated C, where this leaves room to add two.
_MAX_INTEGER = 1 << 62


class Param(NamedTuple):
    """`accepts(value, x, params)` also gets the op's first input, and its params, of which earlier ones have passed."""

    wanted: str
    accepts: Callable[[Any, Any, Mapping[str, Any]], object]

    def where(self, wanted: str, test: Callable[[Any, Any, Mapping[str, Any]], object]) -> "Param":
        """Those of its values that also pass `test`."""
        return Param(wanted, lambda *given: self.accepts(*given) and test(*given))


Schema: TypeAlias = Mapping[str, Param]


def instance_of(kind: type, wanted: str) -> Param:
    return Param(wanted, lambda value, *_: isinstance(value, kind))


def one_of(*options: Any) -> Param:
    wanted = " or ".join(map(str, options))
    return Param(wanted, lambda value, *_: type(value) is type(options[0]) and value in options)


def between(lowest: int, highest: int, wanted: str | None = None) -> Param:
    wanted = wanted or f"an integer from {lowest} to {highest}"
    return Param(wanted, lambda value, *_: type(value) is int and lowest <= value <= highest)


def tuple_of(part: Param, wanted: str, count: int | None = None) -> Param:
    tuples = Param(wanted, lambda value, *_: type(value) is tuple and count in (None, len(value)))
    return tuples.where(wanted, lambda value, *rest: all(part.accepts(each, *rest) for each in value))


def for_each_axis(part: Param, noun: str) -> Param:
    wanted = f"{noun} for each axis of its input"
    return tuple_of(part, wanted).where(wanted, lambda value, x, _: len(value) == len(x.shape))


FLAG = instance_of(bool, "true or false")
TEXT = instance_of(str, "a string")
DTYPE = instance_of(np.dtype, "a dtype")
INTEGER = between(1 - _MAX_INTEGER, _MAX_INTEGER - 1, "an integer")
COUNT = between(0, _MAX_INTEGER - 1, "an integer from 0 up")
COUNTS = tuple_of(COUNT, "integers from 0 up")
SHAPE = COUNTS.where("a shape", lambda shape, *_: len(shape) <= MAX_AXES)
AXIS = COUNT.where("an axis of its input", lambda axis, x, _: axis < len(x.shape))
AXES = tuple_of(AXIS, "axes").where("distinct axes of its input", lambda axes, *_: len(set(axes)) == len(axes))


def require(condition: object, problem: str, *values: Any) -> None:
    """For `infer`. The `values` fill the braces of `problem`, which costs nothing unless there is one."""
    if not condition:
        raise ShapeError(problem.format(*[describe(x) if hasattr(x, "dtype") else x for x in values]))


def require_alike(what: str, got: Sequence[Shaped], wanted: Sequence[Shaped]) -> None:
    require(len(got) == len(wanted), "expected {} {}, got {}", len(wanted), what, len(got))
    for x, like in zip(got, wanted, strict=True):
        require(x.shape == like.shape and x.dtype == like.dtype, "expected {} among the {}, got {}", like, what, x)


def one_dtype(first: Shaped, *others: Shaped) -> np.dtype[Any]:
    """The dtype of inputs that have to share it."""
    for x in others:
        if x.dtype != first.dtype:
            raise DTypeError(f"expected inputs of one dtype, got {first.dtype} and {x.dtype}")
    return first.dtype
