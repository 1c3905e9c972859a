"""The values of the special functions against SciPy's, in each mode. `test_derivatives.py` has the derivatives."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.special

import tensorrt_lite as rt
from tensorrt_lite.errors import ArgumentError, DTypeError, NoGradientError
from tests.autodiff.test_gradients import eager_and_traced
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

INF, NAN = np.inf, np.nan
SIZES = [0, 1e-30, 1e-6, 0.1, 0.4999, 0.5, 0.9, 1, 1.0001, 1.5, 2, 5.3, 12, 26, 80.5, 91, 800.25, 1e7, INF]
POINTS = [NAN, *SIZES, *(-size for size in SIZES[1:])]
OPERANDS = {"betainc": 3} | dict.fromkeys(
    ["beta", "betaln", "gammainc", "gammaincc", "gammaincinv", "xlogy", "xlog1py", "rel_entr", "kl_div"], 2
)
ELEMENTWISE = sorted(set(rt.special.__all__) - {"polygamma", "stdtr", "logsumexp", "softmax", "log_softmax"})


def scipys(name, *arrays, **options):
    with np.errstate(all="ignore"):
        return getattr(scipy.special, name)(*arrays, **options)


def assert_each_close(actual, expected, rtol, atol=0):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=rtol, atol=atol, strict=True)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-13), (np.float32, 1e-6)])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_at_edges_and_in_tails(name, dtype, rtol):
    grids = np.meshgrid(*[np.array(POINTS, dtype)] * OPERANDS.get(name, 1))
    actual, expected = getattr(rt.special, name)(*grids), scipys(name, *grids)
    if name == "kl_div":
        # Its terms cancel in SciPy too, so they are the measure of the error.
        with np.errstate(all="ignore"):
            scale = np.nan_to_num(abs(grids[0]) + abs(grids[1]), nan=1, posinf=1) + 1e-30
        actual, expected = actual / scale, expected / scale
    floor = rtol if name == "kl_div" else np.finfo(dtype).tiny
    assert_each_close(actual, expected, rtol, floor)


def test_students_distribution():
    # SciPy's own has only 10 digits in places, so it is the oracle for the edges alone.
    edges = np.meshgrid([NAN, -1, 0, 3, INF], [NAN, -INF, 0, INF])
    assert_equal(rt.special.stdtr(*edges), scipys("stdtr", *edges))
    df, t = np.meshgrid([1e-6, 0.1, 1, 7.5, 200, 9e5, 2e6, 1e13], [-26, -5, -1.1, -0.9, -1e-6, 0.3, 2, 40])

    @np.vectorize
    def exact(df, t):
        with mpmath.workdps(200 if t < -9 else 30):
            square = mpmath.mpf(t) ** 2
            middle = mpmath.betainc(0.5, df / 2, 0, square / (df + square), regularized=True)
            return float((1 + np.sign(t) * middle) / 2)

    assert_each_close(rt.special.stdtr(df, t), exact(df, t), 1e-12)


@pytest.mark.parametrize("name", ["gamma", "digamma", "sinc", "xlogy", "xlog1py", "softmax", "log_softmax"])
def test_complex_values(name):
    z = np.array([0.5 + 1j, -2.5 - 0.25j, 1e-9 - 1e-9j, 7 + 0j])
    operands = [z, z[::-1]][: OPERANDS.get(name, 1)]
    assert_close(getattr(rt.special, name)(*operands), scipys(name, *operands))


@pytest.mark.parametrize("name", ["erf", "erfc", "expit", "gammaln", "j1", "softplus"])
def test_other_functions_refuse_complex_numbers(name):
    with pytest.raises(DTypeError, match=f"{name}: expected real"):
        getattr(rt.special, name)(rt.asarray(1j))


def test_dtypes():
    for name, dtype in itertools.product(["erf", "expit", "gamma", "softmax"], ["bool", "int8", "float16", "bfloat16"]):
        x = rt.asarray([1, 1]).astype(dtype)
        expected = scipys(name, np.ones(2)).astype(x.dtype if "float" in dtype else np.float64)
        assert_close(getattr(rt.special, name)(x), expected, ulps=1)
    single = rt.ones(2, dtype=rt.float32)
    assert [rt.special.xlogy(x, single).dtype for x in (2, 2.0, [2.0])] == [rt.float32, rt.float32, rt.float64]


def test_host_data_follows_the_tensor_beside_it():
    with rt.Context(rt.current_context().device, placement="explicit", logical_cpus=2):
        x = rt.asarray([0.5, 2.0], device="cpu:1")
        results = [rt.special.beta([1, 2], x), rt.special.kl_div(x, 2), rt.special.logsumexp([1, 2], b=x)]
    assert {str(result.device) for result in results} == {"cpu:1"}


def test_polygamma():
    x, orders = np.array([-7.5, -2.2, -1, 0, 1e-3, 0.7, 30, 1e9, INF, NAN]), np.array([[0], [1], [2], [5]])
    assert_each_close(rt.special.polygamma(orders, x), scipys("polygamma", orders, x), 1e-9)
    assert_each_close(rt.special.polygamma(rt.asarray(3), x), scipys("polygamma", 3, x), 1e-13)
    assert rt.special.polygamma(1, -1e15 + 0.5).item() == pytest.approx(np.pi**2)
    for order in (-1, 0.5, 101):
        with pytest.raises(ArgumentError, match="polygamma"):
            rt.special.polygamma(order, x)


ROWS = np.array([[0, -40, -50], [3, 3, 3], [-INF, -INF, -INF], [-INF, 1000, 1000], [INF, 0, 1], [NAN, 0, 1]])


@pytest.mark.parametrize("b", [None, 2, [0, 1, 0.5], [1, -3, 1], [-1, 0, 1]])
@pytest.mark.parametrize("a", [ROWS, ROWS[:2] + np.array([0.5j, 1j, 4j])], ids=["real", "complex"])
def test_logsumexp(a, b):
    assert_each_close(rt.special.logsumexp(a, -1, b), scipys("logsumexp", a, -1, b), 1e-14, 1e-15 * (a is not ROWS))
    both = rt.special.logsumexp(a, 1, b, True, True), scipys("logsumexp", a, 1, b, True, True)
    for actual, expected in zip(*both, strict=True):
        assert_each_close(actual, expected, 1e-14, 1e-15 * (a is not ROWS))


def test_the_axes_of_sums_of_exponentials():
    x = np.random.default_rng(0).standard_normal((2, 3, 4))
    for name, axis in itertools.product(["logsumexp", "softmax", "log_softmax"], [None, 1, (0, -1)]):
        assert_close(getattr(rt.special, name)(x, axis), scipys(name, x, axis))
    assert_equal(rt.special.logsumexp(np.zeros((2, 0)), 1), [-INF, -INF])
    assert_equal(rt.special.logsumexp(3.0), 3.0)


@eager_and_traced
def test_masked_terms_and_ties_of_logsumexp_have_their_gradients(run):
    nested = run(rt.grad(lambda x: 3 * rt.special.logsumexp(rt.special.logsumexp(x, axis=1))))
    assert_close(nested(np.array([[-INF, -INF], [900, 900], [-INF, 900]])), [[0.0, 0], [1, 1], [0, 1]], ulps=1024)
    by_weight = run(rt.grad(lambda b: rt.special.logsumexp(np.log([2, 6, INF]), b=b)))
    assert_close(by_weight(np.array([1.0, 0, 0]))[:2], [1.0, 3])


@eager_and_traced
def test_a_missing_derivative_raises_in_both_modes(run):
    x = rt.asarray(0.5)
    for function in (lambda a, x: rt.special.betainc(a, 2, x), rt.special.stdtr):
        with pytest.raises(NoGradientError, match="no derivative by"):
            rt.grad(run(function))(x, x)
        with pytest.raises(NoGradientError, match="no derivative by"):
            rt.jvp(run(function), (x, x), (x, x))
    assert_close(rt.grad(run(rt.special.stdtr), 1)(rt.asarray(1.0), x), 0.8 / np.pi)
