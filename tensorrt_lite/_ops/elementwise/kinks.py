"""Higher derivatives at the zero of a length: `abs`, `hypot`, a Euclidean norm or `std`.

The slope there is taken to be 0, so the chain rule would drop the term `f''(0)` of a smooth `f(length)`. The first ops
here make that term NaN wherever they see that it may be missing. For powers, the rest supply it: where second
derivatives may be taken, the value of a length notes what it is the root of, and so do its multiples. A power or a
product of such values then has, at zero alone, the derivatives of that sum of squares.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Like, Params, Rule, always, example
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ops.creation import full, zeros_like
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.families import Elementwise, promote
from tensorrt_lite._ops.gradient_control import STAND_IN, may_be_differentiated, with_derivatives_of

# Gives the mask of a length's zeros, and a tensor of zeros that has the derivatives of its square there.
AtZero: TypeAlias = Callable[[], tuple[Tensor, Tensor]]
Step: TypeAlias = Callable[[Tensor], Tensor]

# A longer chain of products is not followed, since it keeps its factors alive.
_MAX_FACTORS = 4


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
            loop=lambda weight, slope, *rest: ((both := promote(weight, slope)), both, *map(promote, rest), both),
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
            by_weight = where((inputs[3] == 0) & (inputs[0] == 0) & (upstream[0] != 0), math.nan, by_weight)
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
    return Elementwise(
        name,
        "{x}",
        lambda g: g,
        jvp=[tangent],
        compute=lambda xp, x: x.copy(),
        loop=lambda x: (promote(x), promote(x)),
        holomorphic=False,
        forwards=always,
    )


# For a length on a tape. At zero its tangent is a trifle, by which that of its gradient shows `f''(0)`.
stirred = _identity("stirred", _stirred_tangent)
# For one in a graph that may yet be run on a tape, whose mark it would then bear beside its tangent.
stirred_later = _identity("stirred_later", lambda t, x: _stirred_tangent(t, x) if len(x._value.marks) > 1 else t)


def _square_gradient(g: Tensor, is_zero: Tensor, x: Tensor) -> Tensor:
    def zeros(x: Tensor) -> Tensor:
        # Negative ones, since the compiler knows that adding those changes nothing.
        shape = np.broadcast_shapes(g.shape, is_zero.shape, x.shape)
        return full(shape, np.negative(np.zeros((), x.dtype)), dtype=x.dtype, device=g.device)

    return with_derivatives_of(lambda: keep_where(is_zero, g * (2 * x)), zeros, x)


# `abs(x) ** 2` where `x` is known to be zero, and 0 elsewhere. So only a second derivative has to be computed.
square_at_zero = Elementwise(
    "square_at_zero",
    "0",
    None,
    _square_gradient,
    inputs="is_zero x",
    compute=lambda xp, is_zero, x: xp.zeros(np.broadcast_shapes(is_zero.shape, x.shape), dtypes.real_part(x.dtype)),
    loop=lambda is_zero, x: (dtypes.bool_, promote(x), dtypes.real_part(promote(x))),
    holomorphic=False,
    examples=[example(np.zeros((2, 1), bool), (3,))],
)


class _Length(NamedTuple):
    # Equal for two lengths of the same thing.
    source: Hashable
    at_zero: AtZero
    scalings: tuple[Step, ...]
    # Under any other, what the length was taken of may not be followed.
    interpreter: Interpreter


def _snapshot(operand: TensorLike) -> Any:
    is_number = type(operand) in (int, float) or isinstance(operand, WeakFloat)
    return operand if is_number else wrap(as_tensor(operand)._value)


def as_root(length: Tensor, how: Hashable, at_zero: Callable[..., tuple[Tensor, Tensor]], *parts: TensorLike) -> Tensor:
    """`length`, which `how` makes of `parts`. `at_zero(*parts)` is as `AtZero`."""
    interpreter = peek_scope().interpreter
    if interpreter.depth < 2 and not interpreter.is_tracing:
        return length
    if not dtypes.is_float(length.dtype) or not may_be_differentiated(length):
        return length
    if interpreter.tapes and interpreter.recorders is None:
        length = stirred(length)
    elif interpreter.is_tracing:
        length = stirred_later(length)
    kept = list(map(_snapshot, parts))
    source = (how, *[x._value if isinstance(x, Tensor) else id(x) for x in kept])
    length._value.root = _Length(source, lambda: at_zero(*kept), (), interpreter)
    return length


def after_length(result: Tensor, *coordinates: TensorLike) -> Tensor:
    def at_zero(*parts: Any) -> tuple[Tensor, Tensor]:
        is_zero = size == 0
        first, *rest = [square_at_zero(is_zero, x) for x in parts]
        return is_zero, sum(rest, first)

    # Another value, or the result would refer to itself.
    size = wrap(Value(result._value.data, result._value.device))
    return as_root(result, None, at_zero, *coordinates)


def _root_of(x: TensorLike) -> _Length | None:
    root = getattr(x._value, "root", None) if type(x) is Tensor else None
    return root if root is not None and root.interpreter is peek_scope().interpreter else None


def _scaled(result: Tensor, root: _Length | None, step: Callable[[Tensor, Any], Tensor], factor: TensorLike) -> Tensor:
    if root is not None and len(root.scalings) < _MAX_FACTORS:
        kept = _snapshot(factor)
        result._value.root = root._replace(scalings=(*root.scalings, lambda x: step(x, kept)))
    return result


def _smoothed(result: Tensor, root: _Length, more: tuple[Step, ...], elsewhere: Callable[[Step], Tensor]) -> Tensor:
    """`result`, which at zero is the square of `root` after `more` steps. `elsewhere(mask)` computes it again."""
    is_zero, smooth = root.at_zero()
    for step in (*root.scalings, *more):
        smooth = step(smooth)
    total = elsewhere(lambda x: keep_where(~is_zero, x)) + keep_where(is_zero, smooth)
    return apply(STAND_IN, result, cast(total, result.dtype))


def after_multiply(result: Tensor, x: Any, y: Any) -> Tensor:
    left, right = _root_of(x), _root_of(y)
    if left is None or right is None or left.source != right.source:
        return result if left is right else _scaled(result, left or right, lambda a, b: a * b, y if left else x)
    return _smoothed(result, left, right.scalings, lambda mask: mask(x) * mask(y))


def after_divide(result: Tensor, x: TensorLike, y: TensorLike) -> Tensor:
    return _scaled(result, _root_of(x), lambda a, b: a / b, y)


def after_negative(result: Tensor, x: TensorLike) -> Tensor:
    return _scaled(result, _root_of(x), lambda a, b: a * b, -1)


def after_power(result: Tensor, x: Any, y: Any = 2) -> Tensor:
    root = _root_of(x)
    if root is None or not isinstance(y, int | float | np.integer | np.floating) or not y >= 2:
        return result
    # An odd power is flat for as long as it has derivatives.
    last: Step = (lambda square: square if y == 2 else square ** (y / 2)) if y % 2 == 0 else zeros_like
    return _smoothed(result, root, (*root.scalings, last), lambda mask: mask(x) ** y)
