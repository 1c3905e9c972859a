"""What the steps of a program read: earlier results, new inputs, Python numbers and indices."""

from random import Random

import numpy as np

from tests.generated import drawing, oracle
from tests.generated.program import CONSTANTS, argument
from tests.generated.tape import Unfit


class Operands:
    """The methods give text, and `values` has the oracle's value of each name in it."""

    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.values, self.inputs, self.count = {"xp": oracle, **CONSTANTS}, {}, 0
        self.dtype = self.random.choice(drawing.DTYPES)
        # The names that a step may read, and the kinds of step that it lies within.
        self.visible, self.within = [], []

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def given(self, given):
        self.inputs[name := self.name("a")] = given
        self.values[name] = argument(oracle, given)
        return name

    def input(self, shape, dtype):
        stored, view = drawing.view(self.random, shape)
        is_tame = "gradient" in self.within and self.chance(0.8)
        return self.given((drawing.numbers(self.random, stored, drawing.dtype_named(str(dtype)), is_tame), view))

    def partner(self, shape, dtype, may_grow=True):
        """A tensor that broadcasts with `shape`, or without `may_grow` to it."""

        def fits(other):
            pairs = zip(reversed(other), reversed(shape), strict=False)
            return all(a in (b, 1) or (may_grow and b == 1) for a, b in pairs) and (
                may_grow or len(other) <= len(shape)
            )

        if (known := [name for name in self.visible if fits(self.values[name].shape)]) and self.chance(0.5):
            return self.random.choice(known)
        if self.chance(0.5):
            shape = tuple(1 if self.chance(0.3) else n for n in shape[self.random.randint(0, len(shape)) // 2 :])
        if may_grow and self.chance(0.1) and np.prod(shape) < 1000:
            shape = (self.random.randint(2, 5), *shape)
        return self.input(shape, dtype if self.chance(0.7) else self.random.choice([self.dtype, *drawing.DTYPES]))

    def operand(self, shape, dtype, may_grow=True):
        if self.chance(0.7):
            return self.partner(shape, dtype, may_grow)
        number = self.random.choice(drawing.LITERALS)
        # With 0.5, a power that is traced differs as documented.
        is_argument = type(number) is float and number != 0.5 and self.chance(0.4)
        return self.given(number) if is_argument else f"({number!r})" if repr(number)[0] == "-" else repr(number)

    def axis(self, x):
        return self.random.choice([-1, self.random.randrange(x.ndim)])

    def positions(self, shape, length):
        """Indices that repeat and count from either end. Some are computed, so that they fuse."""
        if not length:
            raise Unfit("there is nothing to pick")
        if self.chance(0.25):
            return f"{self.input(shape, self.random.choice(['int32', 'int64', 'uint32']))} % {length}"
        array = np.random.default_rng(self.random.getrandbits(64)).integers(-length, length, shape)
        return self.given((array.astype(self.random.choice(["int64", "int32"])), "x"))

    def key(self, x, gathers):
        parts = [drawing.subscript(self.random, n) if self.chance(0.3 if gathers else 0.7) else ":" for n in x.shape]
        shape = tuple(self.random.choices([1, 2, 3, 5, 40], k=self.random.choice([0, 1, 1, 1, 2])))
        for axis in self.random.sample(range(x.ndim), self.random.choice([1, 1, 2]) if gathers else 0):
            parts[axis] = self.positions(tuple(1 if self.chance(0.2) else n for n in shape), x.shape[axis])
        if self.chance(0.15):
            parts.insert(self.random.randint(0, x.ndim), "None")
        return ", ".join(parts) or "..."
