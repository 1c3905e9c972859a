"""The distributions against `scipy.stats`. The seeds are fixed, so no test of fit can fail by chance."""

import collections
import itertools
import math

import mpmath
import numpy as np
import pytest
from scipy import stats

import tensorrt_lite as rt
from tensorrt_lite.random import _quantiles, default_rng
from tests.support import assert_close, assert_equal, run_python

COUNT, UNLIKELY = 20_000, 1e-4
CONTINUOUS = [
    ("standard_exponential", (), stats.expon()),
    ("exponential", (3.0,), stats.expon(scale=3)),
    ("laplace", (1.0, 2.0), stats.laplace(1, 2)),
    ("logistic", (1.0, 2.0), stats.logistic(1, 2)),
    ("gumbel", (1.0, 2.0), stats.gumbel_r(1, 2)),
    ("lognormal", (1.0, 0.5), stats.lognorm(0.5, scale=math.e)),
    ("rayleigh", (2.0,), stats.rayleigh(scale=2)),
    ("standard_cauchy", (), stats.cauchy()),
    *[("standard_gamma", (shape,), stats.gamma(shape)) for shape in (0.03, 1.0, 250.0, 3e5)],
    ("gamma", (2.5, 3.0), stats.gamma(2.5, scale=3)),
    ("chisquare", (3.0,), stats.chi2(3)),
    *[("beta", shapes, stats.beta(*shapes)) for shapes in [(0.02, 0.7), (40.0, 3.0)]],
    *[("standard_t", (df,), stats.t(df)) for df in (0.5, 12.0)],
]


def assert_fits(counts, chances):
    chances = np.asarray(chances, float)
    assert stats.chisquare(counts, chances * sum(counts) / chances.sum()).pvalue > UNLIKELY


@pytest.mark.parametrize(("name", "parameters", "law"), CONTINUOUS)
def test_continuous_draws_fit(name, parameters, law):
    sample = getattr(default_rng(0), name)(*parameters, COUNT)
    assert stats.kstest(sample.numpy(), law.cdf).pvalue > UNLIKELY
    assert_equal(getattr(default_rng(0), name)(*parameters, 9, dtype=rt.float32), sample[:9].astype(rt.float32))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "parameters"), [row[:2] for row in CONTINUOUS if row[1]])
def test_gradients_are_those_of_the_draw_with_its_seed_held(name, parameters):
    def draw(*factors):
        return getattr(default_rng(1), name)(*[x * y for x, y in zip(factors, parameters, strict=True)], 4)

    rt.check_gradients(draw, [1.0] * len(parameters))


def test_the_mean_gradient_of_gamma_draws_is_that_of_their_mean():
    for shape in (0.2, 30.0):
        slope = rt.grad(lambda shape: (default_rng(2).gamma(shape, size=COUNT) ** 2).mean())(shape)
        assert slope.item() == pytest.approx(2 * shape + 1, rel=0.08 / max(shape, 1) ** 0.5)


def test_degenerate_parameters():
    rng = default_rng(3)
    assert_equal(rng.gamma([0, 1], [1, 0]), [0.0, 0])
    assert_equal(rng.poisson(0, 99), np.zeros(99, int))
    assert_equal(rng.binomial([0, 7, 7, 2**62 + 1], [0.5, 0, 1, 1]), [0, 0, 7, 2**62 + 1])
    assert_equal(rng.dirichlet([0, 2]), [0.0, 1])
    assert rng.beta(1e-6, 3e-6, COUNT).mean().item() == pytest.approx(0.25, abs=0.015)
    assert [x.shape for x in (rng.choice(0, 0), rng.choice([], (0, 2), False), rng.poisson([]))] == [(0,), (0, 2), (0,)]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *[("poisson", (rate,)) for rate in (0.02, 1, 9.5, 700, 99_999, 100_001.5)],
        *[("binomial", pair) for pair in [(1, 0.3), (12, 0.9), (1000, 0.5), (10**12, 3e-12), (10**8, 0.8)]],
    ],
)
def test_counts_fit(name, parameters):
    sample, law = getattr(default_rng(4), name)(*parameters, COUNT), getattr(stats, name.removesuffix("ial"))
    edges = np.unique(law.ppf(np.linspace(0.002, 0.998, 30), *parameters))
    chances = np.diff([0, *law.cdf(edges, *parameters), 1])
    counts = np.bincount(np.searchsorted(edges, sample.numpy()), minlength=chances.size)
    assert sample.dtype == rt.int64
    assert not counts[chances == 0].any()
    assert_fits(counts[chances > 0], chances[chances > 0])


def test_huge_counts_keep_their_last_digits():
    sample = default_rng(5).poisson(4e18, COUNT).numpy() - 4 * 10**18
    assert stats.kstest(sample / 2e9, stats.norm.cdf).pvalue > UNLIKELY
    assert_fits(np.bincount(sample % 8), [1] * 8)


LEVELS = np.array([2.0**-53, *stats.norm.cdf(np.linspace(-8, 8, 33)), 1 - 2.0**-53])[:, None]


def assert_are_quantiles(counts, law):
    """Each level lies on its count's step of the distribution function, as far as a double resolves it."""
    slack = 3e-16 + 1e-9 * np.minimum(LEVELS, 1 - LEVELS)
    assert (law.cdf(counts - 1) - slack <= LEVELS).all()
    assert (law.cdf(counts) + slack >= LEVELS).all()


def test_the_search_for_a_count_reaches_the_farthest_tails():
    rates = np.geomspace(1e-18, 3e5, 300)
    assert_are_quantiles(_quantiles.poisson(rt.asarray(rates), rt.asarray(LEVELS)).numpy(), stats.poisson(rates))
    grids = np.meshgrid([1, 2, 4, 7, 12, 20, 35, 60, 200, 5000, 10**6], np.geomspace(1e-7, 0.5, 30))
    trials, chances = (grid.ravel() for grid in grids)
    counts = _quantiles.binomial(*map(rt.asarray, (trials, chances, LEVELS)))
    assert_are_quantiles(counts.numpy(), stats.binom(trials, chances))


@pytest.mark.parametrize("z", [-4, -1, 0, 2.5])
def test_the_expansion_for_wide_distributions_is_exact_to_twelve_digits(z):
    def assert_steps_at(quantile, count, level):
        assert quantile(rt.asarray([level - 1e-12, level + 1e-12])).tolist() == [count, count + 1]

    with mpmath.workdps(30):
        count = round(1e5 + z * 316)
        level = float(mpmath.gammainc(count + 1, 1e5, mpmath.inf, regularized=True))
    assert_steps_at(lambda u: _quantiles.poisson(rt.asarray(1e5), u), count, level)
    assert_close(_quantiles.gamma(rt.asarray(count + 2001.0), rt.asarray(0.3)), stats.gamma(count + 2001).ppf(0.3))
    count = round(125_000 + z * 316)
    level = stats.binom.cdf(count, 625_100, 0.2)
    assert_steps_at(lambda u: _quantiles.binomial(rt.asarray(625_100), rt.asarray(0.2), u), count, level)


def test_integers_with_arrays_as_bounds():
    rng = default_rng(6)
    sample = rng.integers(np.array([-3, 10], np.int8), rt.asarray([[2], [12]]) + 12, (COUNT, 2, 2), rt.int16).numpy()
    for (row, high), (column, low) in itertools.product(enumerate([14, 24]), enumerate([-3, 10])):
        assert_fits(np.bincount(sample[:, row, column] - low), [1] * (high - low))
    whole = rng.integers([-(2**63)], [2**63 - 1], COUNT, endpoint=True).numpy()
    assert_fits(np.bincount((whole >> 61) + 4), [1] * 8)
    assert_fits(np.bincount(rng.integers(2, size=COUNT, dtype=bool).numpy()), [1, 1])


def tally(draw, outcomes):
    """How often each outcome came among many members of a batch."""
    rows = rt.vmap(lambda _: draw(), randomness="different")(rt.zeros(6000)).tolist()
    counts = collections.Counter(map(tuple, rows))
    assert counts.keys() <= set(outcomes)
    return [counts[outcome] for outcome in outcomes]


def test_every_order_and_every_sample_has_its_chance():
    rng, p = default_rng(7), np.array([0.5, 0, 0.2, 0.3])
    orders = list(itertools.permutations(range(4)))
    assert_fits(tally(lambda: rng.permutation(4), orders), [1] * 24)
    assert_fits(tally(lambda: rng.permuted([[0, 1], [2, 3]]).reshape(4), orders), [1] * 24)
    assert_fits(tally(lambda: rng.choice(4, 2, False), list(itertools.permutations(range(4), 2))), [1] * 12)
    pairs = list(itertools.product([0, 2, 3], repeat=2))
    assert_fits(tally(lambda: rng.choice(4, 2, p=p), pairs), [p[a] * p[b] for a, b in pairs])
    pairs = list(itertools.permutations([0, 2, 3], 2))
    assert_fits(tally(lambda: rng.choice(4, 2, False, p), pairs), [p[a] * p[b] / (1 - p[a]) for a, b in pairs])


def test_a_sample_of_a_large_population_has_no_repeats_and_no_order():
    sample = default_rng(8).choice(200_000, 5000, replace=False).numpy()
    assert np.unique(sample).size == 5000
    assert_fits(np.bincount(sample // 20_000), [1] * 10)
    assert stats.pearsonr(sample, np.arange(5000)).pvalue > UNLIKELY
    assert default_rng(8).choice(np.zeros((2, 3, 4)), (5, 6), axis=1).shape == (2, 5, 6, 4)


def test_dirichlet():
    alpha = np.array([0.3, 2, 5])
    sample = default_rng(9).dirichlet(alpha, COUNT)
    assert_close(sample.sum(-1), np.ones(COUNT))
    for column, a in zip(sample.numpy().T, alpha, strict=True):
        assert stats.kstest(column, stats.beta(a, alpha.sum() - a).cdf).pvalue > UNLIKELY
    rt.check_gradients(lambda alpha: default_rng(9).dirichlet(alpha, 2), [alpha])


@pytest.mark.parametrize(("rank", "method"), [(4, "cholesky"), (4, "svd"), (2, "eigh")])
def test_multivariate_normal(rank, method):
    factor = np.random.default_rng(0).standard_normal((4, rank)) * [[1e-6], [1], [1e4], [rank == 4]]
    mean = np.arange(4.0)
    sample = default_rng(10).multivariate_normal(mean, factor @ factor.T, COUNT, method=method).numpy() - mean
    scales = np.abs(factor).max(axis=1, keepdims=True) + 1e-300
    white = np.linalg.lstsq(factor / scales, sample.T / scales)[0]
    assert np.abs((factor @ white - sample.T) / scales).max() < 1e-5
    assert np.abs(np.cov(white) - np.eye(rank)).max() < 5 / COUNT**0.5
    assert stats.kstest((white**2).sum(0), stats.chi2(rank).cdf).pvalue > UNLIKELY


def test_multivariate_normal_has_a_gradient_at_repeated_eigenvalues():
    draw = lambda mean, root: default_rng(11).multivariate_normal(mean, root @ root.mT, 2)  # noqa: E731
    rt.check_gradients(draw, [np.zeros(3), np.eye(3)])


def test_children_are_independent_and_repeatable():
    rng = default_rng(12)
    samples = [each.random(COUNT).numpy() for each in [*rng.spawn(2), *rng.spawn(1), rng]]
    assert np.abs(np.corrcoef(samples) - np.eye(4)).max() < 4 / COUNT**0.5
    assert_equal(default_rng(12).spawn(2)[1].random(COUNT), samples[1])


def test_the_default_generator_may_first_be_used_inside_a_traced_function():
    result = run_python("""
        import tensorrt_lite as rt
        from tensorrt_lite.numpy import random
        assert rt.random._default is None
        draw = rt.function(lambda: random.rand())
        print(len({draw().item() for _ in range(4)} | {random.rand().item()}))
    """)
    assert (result.stdout, result.stderr) == ("5\n", "")
