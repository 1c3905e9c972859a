"""Derivatives of the special functions against mpmath's, at removable singularities, seams and far out."""

import mpmath
import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import special
from tests.support import run_python


def derivatives(function, x, orders):
    """Elementwise, of orders 1 and up."""
    found = []
    for _ in range(orders):
        function = rt.grad(lambda x, inner=function: inner(x).sum())
        found.append(function(rt.asarray(x)).numpy())
    return np.array(found)


def exact_derivatives(function, points, orders):
    with mpmath.workdps(50):
        # The tiny offset keeps the oracle's formulas from 0 / 0.
        rows = [list(mpmath.diffs(function, mpmath.mpmathify(x) + mpmath.mpf("1e-45"), orders))[1:] for x in points]
    return np.array(rows, complex if np.iscomplexobj(points) else float).T


def scaled(order):
    return lambda x: mpmath.besseli(order, x) * mpmath.exp(-abs(x))


AROUND_ZERO = [0, 1e-9, -1e-3, 0.47, 0.48, -0.99, 1.01, 1.49, -1.51, 7.3, -40.2]
CASES = {
    "sinc": (special.sinc, mpmath.sincpi, AROUND_ZERO),
    "exprel": (special.exprel, lambda x: mpmath.expm1(x) / x, [*AROUND_ZERO, -1e6, 712]),
    "j0": (special.j0, lambda x: mpmath.besselj(0, x), AROUND_ZERO),
    "j1": (special.j1, lambda x: mpmath.besselj(1, x), AROUND_ZERO),
    "i0": (special.i0, lambda x: mpmath.besseli(0, x), AROUND_ZERO),
    "i1": (special.i1, lambda x: mpmath.besseli(1, x), AROUND_ZERO),
    "i0e": (special.i0e, scaled(0), [1e-9, -1.4, 1.6, 24.9, -25.1, 1e3, 1e8]),
    "i1e": (special.i1e, scaled(1), [1e-9, -1.4, 1.6, 24.9, -25.1, 1e3, 1e8]),
    "erfc": (special.erfc, mpmath.erfc, [0, -3, 20]),
    "erfcx": (special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [0, -9, 3, 7.9, 8.1, 1e3, 1e8]),
    "erfinv": (special.erfinv, mpmath.erfinv, [0, -0.999]),
    "log_ndtr": (special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), [0, 9, -3, -11.9, -12.1, -50, -1e8]),
    "gamma": (special.gamma, mpmath.gamma, [1e-3, 1, -2.5, -7.1, 100]),
    "gammaln": (special.gammaln, lambda x: mpmath.log(abs(mpmath.gamma(x))), [1e-3, 2, -0.5, -100.3, 1e9]),
    "betaln": (lambda a: special.betaln(a, 2.5), lambda a: mpmath.log(mpmath.beta(a, 2.5)), [0.1, 9999, 10001, 1e12]),
    "logit": (special.logit, lambda x: mpmath.log(x / (1 - x)), [1e-9, 0.5, 0.999]),
    "softplus": (special.softplus, lambda x: mpmath.log1p(mpmath.exp(x)), [0, -300, 40]),
    "log_expit": (special.log_expit, lambda x: -mpmath.log1p(mpmath.exp(-x)), [0, 300, -40]),
    "kl_div": (lambda y: special.kl_div(0, y) * y, lambda y: y * y, [0, 2]),
    "xlogy": (lambda x: special.xlogy(x, 2 + x), lambda x: x * mpmath.log(2 + x), [0, -1]),
    "logsumexp": (
        lambda x: special.logsumexp(rt.stack([x, 2 * x, 0 * x]), axis=0),
        lambda x: mpmath.log(mpmath.exp(x) + mpmath.exp(2 * x) + 1),
        [0, -60, 2],
    ),
    "gammainc": (lambda x: special.gammainc(3, x), lambda x: 1 - mpmath.exp(-x) * (1 + x + x * x / 2), [0, 1.5, 60]),
    "betainc": (lambda x: special.betainc(2, 3, x), lambda x: 6 * x**2 - 8 * x**3 + 3 * x**4, [0, 0.3, 1]),
    "stdtr": (lambda t: special.stdtr(1, t), lambda t: mpmath.atan(t) / mpmath.pi, [0, 2, -1e6]),
    "stdtr-normal": (lambda t: special.stdtr(np.inf, t), mpmath.ncdf, [0, -9]),
}


@pytest.mark.parametrize("name", CASES)
def test_four_derivatives_keep_their_digits(name):
    ours, exact, points = CASES[name]
    points = np.array(points, float)
    actual, expected = derivatives(ours, points, 4), exact_derivatives(exact, points, 4)
    for order, rtol in enumerate([1e-10, 1e-10, 1e-8, 1e-6]):
        # Where the oracle is 0 but for its offset, the terms of a formula need not cancel exactly.
        floor = 1e-13 * (abs(expected[order]) < 1e-40) * (abs(points) <= 2)
        np.testing.assert_array_less(abs(actual - expected)[order], rtol * abs(expected[order]) + floor + 1e-300)


@pytest.mark.parametrize("name", ["sinc", "exprel", "j1", "i0e", "i1e", "erfcx", "log_ndtr"])
def test_slopes_in_single_precision(name):
    ours, exact, points = CASES[name]
    points = np.array([x for x in points if x not in (712, -9)], np.float32)
    expected = exact_derivatives(exact, points.astype(float), 1).astype(np.float32)
    np.testing.assert_allclose(derivatives(ours, points, 1), expected, rtol=2e-5, atol=1e-37, strict=True)


def test_derivatives_of_the_complex_digamma():
    points = np.array([0.3 + 0.1j, -4.5 + 0.5j, -300.2 - 3j, -12 + 21j, -14 + 30j, 1e6j, 2 + 0j])
    function = special.digamma
    for expected in exact_derivatives(mpmath.digamma, points, 3):
        function = lambda z, inner=function: rt.jvp(inner, (z,), (rt.ones_like(z),))[1]  # noqa: E731
        np.testing.assert_allclose(function(rt.asarray(points)).numpy(), expected, rtol=1e-7)


@pytest.mark.parametrize("a", [1e-3, 0.5, 1, 2.5, 9, 120, 3000])
def test_the_incomplete_gamma_function_by_its_shape(a):
    near = [x for z in (-5, -1, 0, 0.01, 6) if (x := a + z * a**0.5) > 0]
    points = np.array(near + ([1e-30, 0.3, 1.99, 2.01, 30, 300] if a < 10 else []))
    shapes = np.full(points.shape, float(a))
    actual = derivatives(lambda a: special.gammainc(a, points), shapes, 2)
    for x, found in zip(points, actual.T, strict=True):
        ends, sign = ((0, x), 1) if x < a + 1 else ((x, mpmath.inf), -1)
        expected = exact_derivatives(lambda a, ends=ends: mpmath.gammainc(a, *ends, regularized=True), [a], 2)[:, 0]
        np.testing.assert_allclose(found[0], sign * expected[0], rtol=1e-10)
        np.testing.assert_allclose(found[1], sign * expected[1], rtol=1e-6)
    assert derivatives(lambda a: special.gammainc(a, np.array([0, np.inf])), shapes[:2], 1).tolist() == [[0, 0]]


def test_slopes_at_infinity_and_where_a_factor_is_zero():
    ends = np.array([-np.inf, np.inf])
    assert derivatives(special.log_ndtr, ends, 1).tolist() == [[np.inf, 0]]
    assert derivatives(special.log_ndtr, [50.0], 3).tolist() == [[0]] * 3
    assert derivatives(special.softplus, ends, 1).tolist() == [[0, 1]]
    assert [x.item() for x in rt.grad(special.xlogy, (0, 1))(0.0, 0.0)] == [0, 0]
    assert [x.item() for x in rt.grad(special.xlog1py, (0, 1))(0.0, -1.0)] == [0, 0]


def test_scipy_hands_tensors_over_and_keeps_their_gradients():
    code = """
        import numpy as np, scipy.fft, scipy.special, tensorrt_lite as rt
        x = np.random.default_rng(0).uniform(0.2, 0.8, (3, 4))
        calls = [getattr(scipy.fft, name) for name in "fft irfft rfft2 irfft2 ifftn hfft ihfft hfftn fftshift".split()]
        calls += [getattr(scipy.special, name) for name in "erfc gammaln psi log_ndtr ndtri j1 i0e sinc".split()]
        calls += [lambda x: scipy.fft.rfftn(x, s=(5,)), lambda x: scipy.special.polygamma(2, x)]
        calls += [lambda x: scipy.special.chdtrc(x, x), lambda x: scipy.special.stdtr(3, x)]
        for call in calls:
            result, tangent = rt.jvp(call, [rt.asarray(x)], [rt.asarray(x)])
            np.testing.assert_allclose(result.numpy(), call(x), atol=1e-13)
            np.testing.assert_allclose(tangent.numpy(), (call(x * 1.000001) - call(x * 0.999999)) / 2e-6, 1e-6, 1e-8)
    """
    result = run_python(code, env={"SCIPY_ARRAY_API": "1"})
    assert (result.returncode, result.stderr) == (0, "")
