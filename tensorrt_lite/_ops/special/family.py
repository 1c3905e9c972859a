"""What the special functions share: their declaration, and the means to write derivatives that keep their digits."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import Rule
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.families import Elementwise, Kind, Loop, promote
from tensorrt_lite._runtime.backend import Array, special_functions
from tensorrt_lite.errors import NoGradientError

# A formula, and a point at which it and its derivatives are finite.
Branch: TypeAlias = tuple[Callable[[Tensor], Tensor], float]


def special(
    name: str, *partials: Rule, scalar: str | None = None, takes_complex: bool = False, **options: Any
) -> Elementwise:
    """Declare an op. Unless `compute` is given, its kernel is the function of this name in SciPy and in CuPy."""

    def loop(*kinds: Kind, **_: Any) -> Loop:
        dtype = dtypes.accumulator(dtypes.inexact(promote(*kinds)))
        if dtype.kind == "c" and not takes_complex:
            raise TypeError
        return (dtype,) * (len(kinds) + 1)

    def from_library(xp: ModuleType, *arrays: Array) -> Array:
        return getattr(special_functions(xp), name)(*arrays)

    return Elementwise(name, scalar, *partials, loop=loop, **{"compute": from_library, **options})


def no_derivative(name: str, parameter: str) -> Rule:
    def refuse() -> Tensor:
        raise NoGradientError(f"{name} has no derivative by {parameter} here. Pass stop_gradient({parameter}).")

    return refuse


def double(x: Tensor) -> Tensor:
    """For formulas that cancel more digits than single precision can spare."""
    return cast(x, dtypes.float64)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Of a tensor or an array, with the constant term first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def piecewise(x: Tensor, condition: Tensor, inside: Branch, outside: Branch) -> Tensor:
    """Each formula sees its own elements only, since a NaN in the other one would reach the next derivative."""
    (first, first_safe), (second, second_safe) = inside, outside
    return where(condition, first(where(condition, x, first_safe)), second(where(condition, second_safe, x)))
