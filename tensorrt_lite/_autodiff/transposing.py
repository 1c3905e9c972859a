"""The derivative in one mode from a rule for the other, which is the transpose of the linear map that the rule is."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from contextvars import ContextVar
from typing import Any, TypeAlias

from tensorrt_lite._autodiff.backward import Ends, Vector, backpropagate
from tensorrt_lite._autodiff.batching import vmap
from tensorrt_lite._autodiff.linearity import Linearity
from tensorrt_lite._autodiff.reverse import Tape
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ops.creation import full, iota
from tensorrt_lite._ops.elementwise.arithmetic import conj, real
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.elementwise.transcendental import sin
from tensorrt_lite._ops.inspection import finfo
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape.shaping import reshape, stack
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._ops.statistics.reductions import sum_to_shape
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import GradientCutError, PerformanceWarning, PlacementError, TracingError

Map: TypeAlias = Callable[[list[Any]], Sequence[Any]]

# Off where the caller has a better way than calling a rule once for each element.
may_go_by_rows = ContextVar("tensorrt_lite.may_go_by_rows", default=True)
_MANY_ROWS = 10_000
# An iterative solve is only as linear as it is accurate.
_LINEAR_WITHIN = 1e-2


def _home(like: Any) -> Device | None:
    return peek_scope().device or getattr(like, "device", None)


def zeros_for(like: Any) -> Tensor:
    return full(like.shape, 0, dtype=like.dtype, device=_home(like))


def _for_each(make: Callable[[int, Any], Tensor], likes: Sequence[Any]) -> list[Tensor | None]:
    return [
        make(place, like) if like is not None and dtypes.is_differentiable(like.dtype) else None
        for place, like in enumerate(likes)
    ]


def noise_for(likes: Sequence[Any], seed: int, scale: Any = 1.0) -> list[Tensor | None]:
    """Numbers of about `scale`, with no pattern that a rule could treat specially. No generator is advanced."""

    def noise(place: int, like: Any) -> Tensor:
        with Override(device=_home(like)):
            phase = sin(iota(like.shape, None) * 12.9898 + (78.233 * seed + 37.719 * place + 1)) * 43758.5453
            numbers = sin(phase) / 2 + where(sin(phase) < 0, -0.5, 0.5)
            numbers = numbers + 1j * sin(1.7 * phase) if like.dtype.kind == "c" else numbers
            return cast(numbers * scale, like.dtype)

    return _for_each(noise, likes)


def plus(one: Vector, other: Vector, factor: float = 1) -> list[Tensor | None]:
    pairs = zip(one, other, strict=True)
    return [a if b is None else factor * b if a is None else a + factor * b for a, b in pairs]


def largest(vector: Vector) -> Tensor:
    sizes = [cast(reductions.max(abs(x)), dtypes.float64) for x in vector if x is not None and x.size]
    return reductions.max(stack([*sizes, full((), 0.0)]))


def differs(one: Vector, other: Vector, tolerance: float, beside: Vector | None = None) -> Tensor:
    """Whether some tensor of `one` is not that of `other`, each going by its own size, or that of `beside`."""
    verdict = full((), False)
    for gap, *rest in zip(plus(one, other, -1), one, other, beside or one, strict=True):
        verdict = verdict | (largest([gap]) > tolerance * largest(rest))
    return verdict


def precision(likes: Sequence[Any]) -> float:
    inexact = [x.dtype for x in likes if x is not None and dtypes.is_differentiable(x.dtype)]
    return max((finfo(dtype).eps for dtype in inexact), default=0.0)


def known(verdict: Tensor) -> bool | None:
    """None in a trace or a batch, and where the components of a parallel device disagree."""
    try:
        return None if isinstance(verdict._value.recalled(), Abstract) else bool(verdict)
    except PlacementError:
        return None


def is_not_linear(function: Map, likes: Sequence[Any], seen: Linearity, size: Any = 1.0) -> Tensor:
    """Try `function` on numbers of about `size`, and on far larger ones if that can keep no loop from ending."""
    has_room = seen.exit is None and not seen.has_doubts and precision(likes) < 1e-6
    verdict = full((), False)
    for scale in (4.0, 2.0**30)[: 1 + has_room]:
        one, other = noise_for(likes, 1, size * scale), noise_for(likes, 2, size * scale)
        first, second = function(one), function(other)
        tolerance = max(_LINEAR_WITHIN, 16 * precision(likes))
        verdict = verdict | differs(function(plus(one, other, 0.75)), plus(first, second, 0.75), tolerance, first)
        # A few numbers may all have one sign.
        blank = [None] * len(one), [None] * len(first)
        verdict = verdict | differs(function(plus(blank[0], one, -2.5)), plus(blank[1], first, -2.5), tolerance)
    return verdict


def dot(one: Vector, other: Vector) -> Tensor:
    """The real inner product, under which a gradient rule is the transpose of the derivative."""
    pairs = [(a, b) for a, b in zip(one, other, strict=True) if a is not None and b is not None]
    return sum((real(reductions.sum(conj(a) * b)) for a, b in pairs), full((), 0, dtype=dtypes.float32))


def linearize(tape: Tape, function: Map, point: Vector, *, is_ours: bool = False) -> tuple[Linearity | None, Ends]:
    """Record `function` at `point`. Gives what its ops showed, unless they proved it linear, and its results."""

    def run() -> tuple[Linearity | None, list[Value | None]]:
        arguments = [x._value for x in point if x is not None]
        with closing(Linearity(peek_scope().interpreter, arguments)) as seen:
            with Override(interpreter=seen.parent if is_ours else seen):
                values = [None if y is None else y._value for y in function(list(point))]
            return None if is_ours or seen.finds_linear(list(filter(None, values))) else seen, values

    seen, values = tape.call(run)
    return seen, [(value and tape.mark_on(value), value) for value in values]


def transpose(name: str, linear: Map, likes: Sequence[Any], given: Vector, *, is_ours: bool = False) -> list[Any]:
    """The adjoint of a function that should be linear in tensors like `likes`, applied to `given`.

    Its slope is that adjoint if its ops are all linear, as they are if it `is_ours`. Any other function is tried
    on numbers. If it passes, its slope is checked, or the adjoint is put together from its values on a basis.
    """

    def function(arguments: list[Any]) -> list[Tensor | None]:
        # A rule may leave the sum over a broadcast to the engine.
        pairs = zip(linear(arguments), given, strict=True)
        return [
            None if y is None or g is None else y if y.shape == g.shape else sum_to_shape(y, g.shape) for y, g in pairs
        ]

    tape = Tape()
    probes = _for_each(lambda _, like: zeros_for(like), likes) if is_ours else noise_for(likes, 0)
    nodes = [None if probe is None else tape.watch(probe._value) for probe in probes]
    try:
        seen, ends = linearize(tape, function, probes, is_ours=is_ours)
        slope = functools.partial(backpropagate, ends, nodes, release=True)
        return slope(given) if seen is None else _by_trial(name, function, likes, given, seen, slope)
    finally:
        tape.release()


def _by_trial(
    name: str, function: Map, likes: Sequence[Any], given: Vector, seen: Linearity, slope: Callable[..., Any]
) -> list[Any]:
    problem = f"The other mode of {name} is derived from the rule that it has, but that rule"
    culprit = f", to which it applies {seen.culprit}" if seen.culprit else ""
    not_linear = f"{problem} is not linear in the gradient or tangent{culprit}. Use the mode that the rule is for."
    # The slope of an iteration is not that of its limit, and there is none through NumPy.
    needs_rows = seen.exit is not None or seen.has_loops
    if needs_rows and not may_go_by_rows.get():
        raise GradientCutError(f"{problem} iterates, or leaves by {seen.exit}.")
    is_bad = is_not_linear(function, likes, seen)
    verdict = known(is_bad)
    if verdict or (verdict is None and seen.culprit and not seen.has_doubts):
        raise GradientCutError(not_linear)
    if not needs_rows:
        point, weights = noise_for(likes, 3), noise_for(given, 4)
        images, pulled = function(point), slope(weights, release=False)
        gap = abs(dot(images, weights) - dot(point, pulled))
        is_off = ~(gap <= precision(likes) ** 0.6 * (dot(images, images) ** 0.5 + dot(pulled, pulled) ** 0.5))
        needs_rows = bool(known(is_off))
        if needs_rows and not may_go_by_rows.get():
            raise GradientCutError(f"{problem} has another slope than its values say.")
        is_bad = is_bad if needs_rows else is_bad | is_off
    try:
        results = None if needs_rows else slope(given)
    except TracingError:
        # The rule calls a function whose own rule takes no batch.
        if not may_go_by_rows.get():
            raise
        results = None
    results = results or _by_rows(name, function, likes, given, verdict is None)
    return [y if y is None or verdict is not None else refusing(y, is_bad, not_linear) for y in results]


def _by_rows(name: str, function: Map, likes: Sequence[Any], given: Vector, is_traced: bool) -> list[Tensor | None]:
    zeros = _for_each(lambda _, like: zeros_for(like), likes)
    if (count := sum(x.size for x in zeros if x is not None)) >= _MANY_ROWS:
        warn(
            f"The rule of {name} iterates or computes in NumPy, so its other mode calls it for each of {count} "
            "elements. The mode that the rule is for calls it once.",
            PerformanceWarning,
        )

    def adjoint(place: int, like: Any) -> Tensor:
        positions = iota(like.shape, _home(like))

        def row(position: Any) -> Tensor:
            def along(unit: Tensor) -> Tensor:
                return dot(function([*zeros[:place], unit, *zeros[place + 1 :]]), given)

            unit = cast(positions == position, like.dtype)
            return along(unit) + 1j * along(unit * 1j) if like.dtype.kind == "c" else along(unit)

        if not (size := math.prod(like.shape)):
            return zeros_for(like)
        rows = vmap(row, randomness="same")(reshape(positions, -1)) if is_traced else stack(list(map(row, range(size))))
        return cast(reshape(rows, like.shape), like.dtype)

    return _for_each(adjoint, likes)
