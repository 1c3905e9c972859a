"""The oracle's derivatives are the true ones, and its bounds are as tight as it says."""

import numpy as np
import pytest

from tests.generated import drawing, generator, oracle
from tests.generated.bounds import Bounded
from tests.generated.elementwise import RULES
from tests.generated.targets import difference

pytestmark = pytest.mark.not_core

STEP = 1e-6


def slopes(f, arrays, random):
    """The oracle's slope in a random direction, and the two one-sided finite differences."""
    directions = [random.normal(size=array.shape) for array in arrays]

    def moved(step):
        return [oracle.asarray(array + step * direction) for array, direction in zip(arrays, directions, strict=True)]

    with np.errstate(all="ignore"):
        middle, pull = oracle.vjp(f, *moved(0))
        upstream = random.normal(size=middle.shape)
        gradients = pull(Bounded(upstream))
        sides = [np.vdot(f(*moved(step)).value - middle.value, upstream) / step for step in (STEP, -STEP)]
    is_known = not any(x.is_unknown.any() for x in gradients)
    return sum(np.vdot(x.value, d) for x, d in zip(gradients, directions, strict=True)) if is_known else np.nan, sides


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.slopes])
def test_each_slope_matches_finite_differences(name):
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.1, 0.9, 5) + (name == "acosh") for _ in range(RULES[name].arity)]
    slope, sides = slopes(getattr(oracle, name), arrays, random)
    assert slope == pytest.approx(np.mean(sides), rel=1e-6, abs=1e-8)


def test_gradients_of_whole_programs_match_finite_differences(monkeypatch):
    monkeypatch.setattr(drawing, "DTYPES", ["float64"])
    monkeypatch.delitem(generator._NESTING, "gradient")
    monkeypatch.setattr(drawing, "shape", lambda random: tuple(random.choices([2, 3, 4], k=random.randint(1, 3))))
    compared = 0
    for seed in range(80):
        program, random = generator.generate(seed), np.random.default_rng(seed)
        given = dict(enumerate(program.given))
        floats = {i: x for i, x in given.items() if getattr(x, "dtype", None) == np.float64}

        def last(*moved, function=program.function(oracle), given=given, floats=floats):  # noqa: B008
            return function(*(given | dict(zip(floats, moved, strict=True))).values())[-1]

        try:
            slope, sides = slopes(last, [random.uniform(0.1, 0.9, x.shape) for x in floats.values()], random)
        except (TypeError, ValueError):
            continue
        # The sides differ at a kink.
        if np.isfinite(slope) and slope != 0 and sides[0] == pytest.approx(sides[1], rel=1e-3):
            assert slope == pytest.approx(np.mean(sides), rel=1e-5, abs=1e-7), str(program)
            compared += 1
    assert compared >= 40


def test_arithmetic_is_exact_until_something_may_round_differently():
    x = oracle.asarray(np.float32([0.1, -0.0, 3]))
    assert (x * x + 1 / 3).is_exact and oracle.sum(oracle.asarray(np.full(70_000, 0.25, np.float32))).is_exact
    assert difference(np.float32([0.1, 0.0, 3]), x).startswith("is wrong in 1 of 3 places")
    grown = oracle.exp(x)
    assert (grown.error < 1e-6 * grown.value).all()
    assert (grown > 1).is_unknown.tolist() == [False, True, False]
    with np.errstate(all="ignore"):
        assert (1 / (grown - 1)).is_unknown.tolist() == [False, True, False]
