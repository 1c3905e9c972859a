"""Higher derivatives at the zero of a length: `abs`, `hypot`, a Euclidean norm or `std`.

The slope there is taken to be 0, so the chain rule would drop the term `f''(0)` of a smooth `f(length)`. The ops here
make that term NaN wherever they see that it may be missing. For powers, `roots.py` supplies it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import Like, Params, Rule, always, example
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.families import Elementwise, Kind, Loop, promote
from tensorrt_lite._ops.gradient_control import may_be_differentiated


def _unknown_where(mask: Tensor, x: Tensor) -> Tensor:
    return where(mask, math.nan, x)


def _loop(weight: Kind, slope: Kind, x: Kind, length: Kind) -> Loop:
    return promote(weight, slope), promote(weight, slope), promote(x), promote(length), promote(weight, slope)


@final
class TimesSlope(Elementwise):
    """`weight * slope`, the chain rule's product for the `length` of `x`. The weight is a gradient or a tangent."""

    def __init__(self, name: str, is_gradient: bool) -> None:
        self._is_gradient = is_gradient
        super().__init__(
            name,
            "({T}){weight} * {slope}",
            lambda g, slope: g * slope,
            lambda g, weight: g * weight,
            # It has no derivative by `x`, but has to be told whether that moves.
            lambda: None,
            None,
            inputs="weight slope x length",
            compute=lambda xp, weight, slope, x, length: xp.broadcast_arrays(weight * slope, x, length)[0],
            loop=_loop,
            is_stepped=True,
            examples=[example((2, 3), (3,), (2, 3), (2, 1))],
        )

    def keeps(self, wanted: tuple[bool, ...], params: Params) -> tuple[tuple[bool, ...], bool]:
        return ((True, True, False, True), False) if wanted[2] else super().keeps(wanted, params)

    def backward(
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence[Tensor | None]:
        by_weight, *others = super().backward(upstream, inputs, outputs, likes, params)
        if self._is_gradient and by_weight is not None and likes[2] is not None:
            # A gradient other than 0 means a true kink. The NaN reaches `x` only if the gradient depends on it.
            by_weight = _unknown_where((inputs[3] == 0) & (inputs[0] == 0) & (upstream[0] != 0), by_weight)
        return [by_weight, *others]

    def forward(
        self, tangents: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], params: Params
    ) -> list[Sequence[Any]]:
        (of_weight, of_slope, of_x, _), (weight, _, _, length) = tangents, inputs
        terms = super().forward([of_weight, of_slope, None, None], inputs, outputs, params)
        if of_x is None or (self._is_gradient and of_weight is None):
            return terms
        matters = (weight == 0) & (of_weight != 0) if self._is_gradient else weight != 0
        return [*terms, [keep_where((length == 0) & (of_x != 0) & matters, math.nan)]]


def _times_slope(op: TimesSlope) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    return lambda weight, slope, x, length: op(weight, slope, x, length) if may_be_differentiated(x) else weight * slope


gradient_along = _times_slope(TimesSlope("gradient_along", is_gradient=True))
tangent_along = _times_slope(TimesSlope("tangent_along", is_gradient=False))


def _stirred_tangent(t: Tensor, x: Tensor) -> Tensor:
    if dtypes.is_half(x.dtype) or x.dtype.kind == "c":
        return t
    return t + cast(x == 0, x.dtype) * 2.0 ** (-100 if x.dtype == dtypes.float32 else -600)


def _identity(name: str, tangent: Rule) -> Elementwise:
    def loop(x: Kind) -> Loop:
        return promote(x), promote(x)

    return Elementwise(
        name,
        "{x}",
        lambda g: g,
        jvp=[tangent],
        compute=lambda xp, x: x.copy(),
        loop=loop,
        holomorphic=False,
        forwards=always,
    )


# For a length on a tape. At zero its tangent is a trifle, by which that of its gradient shows `f''(0)`.
stirred = _identity("stirred", _stirred_tangent)
# For one in a graph that may yet be run on a tape, whose mark it would then bear beside its tangent.
stirred_later = _identity("stirred_later", lambda t, x: _stirred_tangent(t, x) if len(x._value.marks) > 1 else t)
