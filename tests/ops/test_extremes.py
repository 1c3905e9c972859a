"""Values and derivatives that are finite, although a step on the way to them need not be."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tests.support import assert_close, assert_equal
from tests.support.planted import eager_and_traced

pytestmark = pytest.mark.usefixtures("mode")

# In powers of ten, as shares of the dtype's range. None is a zero.
ROWS = [
    [-2, -1, 2, 2, 0],
    [2, 1, -2, -2, 0],
    [-2, -2, 0, 2, 2],
    [-2, -1, 2, 2, None],
    [2, None, -2, -2, 2],
    [None, 1, None, 2, -1],
    [0, 0, 0, 0, 0],
]


def slopes_of_running_products(row):
    factors = list(map(Fraction, row))
    return [[math.prod(factors[:i] + factors[i + 1 : k + 1]) * (i <= k) for i in range(5)] for k in range(5)]


@eager_and_traced
@pytest.mark.parametrize(("dtype", "unit"), [("float32", 12), ("float64", 100)])
def test_derivatives_of_products_have_the_range_of_their_dtype(wrap, dtype, unit):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = [[0 if power is None else 10.0 ** (unit * power) for power in row] for row in ROWS]
    x, w = (sizes * random.uniform(0.5, 1, (7, 5))).astype(dtype), random.uniform(0.5, 1, (7, 5)).astype(dtype)
    w[1, :4] = 0

    def derivatives(x, w):
        running, whole = (lambda x: rt.cumulative_prod(x, axis=1)), (lambda x: rt.prod(x, axis=1))
        pulled = rt.vjp(running, x)[1](w)[0], rt.vjp(whole, x)[1](w[:, -1])[0]
        return *pulled, rt.jvp(running, [x], [w])[1], rt.jvp(whole, [x], [w])[1]

    slopes = np.array([slopes_of_running_products(row) for row in x.tolist()])
    weights = np.vectorize(Fraction)(w.astype(float))
    pushed = (slopes * weights[:, None]).sum(2)
    exact = (slopes * weights[..., None]).sum(1), slopes[:, -1] * weights[:, -1:], pushed, pushed[:, -1]
    for actual, wanted in zip(wrap(derivatives)(x, w), exact, strict=True):
        rounded = np.where(wanted > float(limits.max), math.inf, wanted).astype(dtype)
        np.testing.assert_allclose(actual.numpy(), rounded, rtol=8 * limits.eps, atol=limits.tiny, strict=True)


def test_an_infinite_factor_leaves_its_own_slope_and_earlier_products_alone():
    x = rt.asarray([2, math.inf, 3])
    assert rt.grad(rt.prod)(x).tolist() == [math.inf, 6, math.inf]
    assert rt.grad(lambda x: rt.cumulative_prod(x).sum())(x).tolist() == [math.inf, 8, math.inf]
    assert rt.grad(lambda x: rt.cumulative_prod(x)[0])(x).tolist() == [1, 0, 0]
    assert rt.jvp(rt.cumulative_prod, [x], [np.array([0, 1.0, 0])])[1].tolist() == [0, 2, 6]


@eager_and_traced
@pytest.mark.parametrize("add", [tnp.logaddexp, tnp.logaddexp2])
def test_impossible_terms_add_nothing_to_a_sum_of_probabilities(wrap, add):
    def derivatives(f, x):
        return rt.grad(f)(x), rt.hessian(f)(x), rt.jvp(f, [x], [rt.ones(5)])[1]

    x = rt.asarray([-math.inf, -math.inf, -math.inf, 0.3, 0.3])
    gradient, hessian, tangent = wrap(lambda x: derivatives(lambda x: add.accumulate(x)[-1], x))(x)
    bend = 0.25 if add is tnp.logaddexp else math.log(2) / 4
    assert_close(gradient, [0, 0, 0, 0.5, 0.5])
    assert_close(hessian, np.pad([[bend, -bend], [-bend, bend]], (3, 0)))
    assert_close(tangent, 1.0)


@eager_and_traced
@pytest.mark.parametrize("gap", [math.nan, math.inf])
def test_interpolation_confines_what_is_missing(wrap, gap):
    def total(at, knots, values):
        result = tnp.interp(at, knots, values)
        return rt.where(rt.isfinite(result), result * np.array([3, 5, 7.0]), 0).sum()

    given = np.array([0.25, math.nan, 2.5]), np.arange(4.0), np.array([1, 3, 4, gap])
    assert_equal(tnp.interp(*given), np.interp(*given))
    gradients = wrap(rt.grad(total, (0, 1, 2)))(*given)
    assert [g.tolist() for g in gradients] == [[6, 0, 0], [-4.5, -1.5, 0, 0], [2.25, 0.75, 0, 0]]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_an_exponent_that_is_an_argument_gives_the_eager_power(dtype):
    x, traced = np.array([-math.inf, -0.0, 4, math.inf], dtype), rt.function(rt.pow)
    for exponent in (3.0, 0.5, 2.0):
        assert_equal(traced(x, exponent), rt.pow(x, exponent))
    with np.errstate(invalid="ignore"):
        assert_equal(traced(x, 0.5), x**0.5)


def test_slopes_that_vanish_at_infinity():
    assert rt.grad(rt.atan2, (0, 1))(2.0, -math.inf) == rt.grad(rt.pow, (0, 1))(math.inf, -2.0) == (0, 0)
    assert rt.grad(lambda x: rt.log(rt.reciprocal(x)))(1e-200).item() == pytest.approx(-1e200)
