"""Python floats that stay variable in a trace.

Arithmetic among them is logged, and done again in Python at each call. A comparison becomes a guard on its
outcome, and any other use of the number a guard on the number.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value, WeakFloat
from tensorrt_lite._ir.graph import Symbol

# The functions of `operator` that are logged.
UNARY = ("neg", "pos", "abs", "truth")
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def is_same_number(old: Any, new: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN equal to itself."""
    if type(old) is not type(new):
        return False
    if isinstance(old, np.generic):
        return bool(old.tobytes() == new.tobytes())
    if isinstance(old, float | complex):
        return struct.pack("dd", old.real, old.imag) == struct.pack("dd", new.real, new.imag)
    return bool(old == new)


class TakesArguments(Protocol):
    def argument(self, value: Value) -> Value: ...


@final
class FloatLog:
    """Numbers are known by their place: first the arguments, then each step's result."""

    def __init__(self, arguments: Sequence[float], tracer: TakesArguments | None) -> None:
        self.tracer = tracer
        self.numbers: list[Any] = list(arguments)
        self._first_step = len(arguments)
        self.steps: list[tuple[Callable[..., Any] | None, tuple[int, ...]]] = []
        self.guarded: set[int] = set()
        self.inputs: dict[tuple[int, DType], Symbol] = {}

    def stand_in(self, place: int) -> "TracedFloat":
        return TracedFloat(self, place, self.numbers[place])

    def place_of(self, number: Any) -> int:
        if type(number) is TracedFloat and number._log is self:
            return number._place
        self.steps.append((None, ()))
        self.numbers.append(plain(number))
        return len(self.numbers) - 1

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        places = tuple(map(self.place_of, operands))
        try:
            result = function(*[self.numbers[place] for place in places])
        except ArithmeticError:
            # The function may catch this, and go a way that depends on these numbers.
            self.guarded.update(places)
            raise
        self.steps.append((function, places))
        self.numbers.append(result)
        place = len(self.numbers) - 1
        return self.stand_in(place) if type(result) is float else self.guard(place)

    def guard(self, place: int) -> Any:
        if self.tracer is not None:
            self.guarded.add(place)
        return self.numbers[place]

    def evaluate(self, arguments: Sequence[float]) -> list[Any] | None:
        """All the numbers for other arguments, or None if the trace does not hold for them.

        They may be the floats of another trace, whose log then takes the same steps.
        """
        numbers = list(arguments)
        for traced, (function, places) in zip(self.numbers[self._first_step :], self.steps, strict=True):
            try:
                numbers.append(traced if function is None else function(*[numbers[place] for place in places]))
            except ArithmeticError:
                return None
            if numbers[-1].__class__ is not type(traced):
                return None
        holds = all(is_same_number(self.numbers[place], plain(numbers[place])) for place in self.guarded)
        return numbers if holds else None

    def arguments(self) -> list[float]:
        return self.numbers[: self._first_step]


def plain(thing: Any) -> Any:
    return thing._log.guard(thing._place) if type(thing) is TracedFloat else thing


@final
class TracedFloat(WeakFloat):
    """Not a subclass of float, or C code would read its number unseen. After its trace it is a constant."""

    __slots__ = ("_log", "_number", "_place")

    def __init__(self, log: FloatLog, place: int, number: float) -> None:
        self._log = log
        self._place = place
        self._number = number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def _as_value(self, dtype: DType) -> Value:
        log = self._log
        if log.tracer is None:
            return Value(np.array(self._number).astype(dtype), None)
        if (self._place, dtype) not in log.inputs:
            log.inputs[self._place, dtype] = log.tracer.argument(to_value(self._number, dtype)).data
        return Value(log.inputs[self._place, dtype], None)

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented
        if self._log.tracer is None or any(type(x) not in (TracedFloat, float, int, bool) for x in operands):
            return function(*map(plain, operands))
        return self._log.compute(function, *operands)

    def __getattr__(self, name: str) -> Any:
        getattr(float, name)
        return getattr(plain(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in args):
            # The tensor takes this as a run-time value.
            return NotImplemented
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        return function(*tree.map_leaves(plain, args), **tree.map_leaves(plain, kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (plain(self),)


def _logged(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: self._compute(function, other, self)
    return lambda self, *other: self._compute(function, self, *other)


def _guarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(plain(self), f"__{name}__")(*map(plain, args))


for _name in (*UNARY, *ARITHMETIC, *COMPARISONS):
    setattr(TracedFloat, "__bool__" if _name == "truth" else f"__{_name}__", _logged(getattr(operator, _name)))
for _name in ARITHMETIC:
    setattr(TracedFloat, f"__r{_name}__", _logged(getattr(operator, _name), reflected=True))
for _name in ("float", "int", "round", "floor", "ceil", "trunc", "divmod", "rdivmod", "hash", "repr", "str", "format"):
    setattr(TracedFloat, f"__{_name}__", _guarded(_name))
