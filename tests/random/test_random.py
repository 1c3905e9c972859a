import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import tensorrt_lite as rt
from tensorrt_lite._ops.philox import philox
from tensorrt_lite.errors import ArgumentError, NoGradientError
from tensorrt_lite.numpy import random as dropin
from tensorrt_lite.random import _default_generator, default_rng
from tests.autodiff.test_gradients import eager_and_traced
from tests.support import assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

COUNT = 20_000
# The seeds are fixed, so a test of fit cannot fail by chance from one run to the next.
UNLIKELY = 1e-4


@eager_and_traced
def test_philox_gives_the_known_answers_of_random123(run):
    # Each number holds two 32-bit words, the first in its low half.
    key = np.uint64([0, 0xFFFFFFFF_FFFFFFFF, 0x299F31D0_A4093822])
    position = np.uint64([0, 0xFFFFFFFF_FFFFFFFF, 0x85A308D3_243F6A88])
    draw = np.uint64([0, 0xFFFFFFFF_FFFFFFFF, 0x03707344_13198A2E])
    expected = np.uint64([0xE169C58D_6627E8D5, 0x41C83B0E_408F276D, 0x94FDCCEB_D16CFE09])
    assert_equal(run(lambda *words: philox(*words))(key, draw, position), expected)


def test_the_stream_is_philox_of_the_seed_the_draw_and_the_position():
    rng = default_rng(0)
    first, second = (rng.integers(1 << 64, size=COUNT, dtype=rt.uint64) for _ in range(2))
    assert first[0].item() == 0xE169C58D_6627E8D5
    assert_equal(second[-3:], philox(0, 1, np.arange(COUNT - 3, COUNT)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_follow_their_distributions(dtype):
    rng = default_rng(1)
    draws = [
        (rng.random(COUNT, dtype), stats.uniform()),
        (rng.standard_normal(COUNT, dtype), stats.norm()),
        (rng.uniform(-1, 3, COUNT, dtype=dtype), stats.uniform(-1, 4)),
        (rng.normal(2, 3, COUNT, dtype=dtype), stats.norm(2, 3)),
    ]
    samples = [draw.numpy().astype(float) for draw, _ in draws]
    for sample, (draw, law) in zip(samples, draws, strict=True):
        assert draw.dtype == dtype
        assert stats.kstest(sample, law.cdf).pvalue > UNLIKELY
        assert abs(sample.mean() - law.mean()) < 4 * law.std() / COUNT**0.5
        assert abs(sample.var() / law.var() - 1) < 4 * (2 / COUNT) ** 0.5
    assert 0 <= samples[0].min() < samples[0].max() < 1
    correlations = np.corrcoef([*samples, np.roll(samples[0], 1), default_rng(2).random(COUNT).numpy()])
    assert np.abs(correlations - np.eye(6)).max() < 4 / COUNT**0.5


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 3, "int64"), (-128, 124, "int8"), (0, 3 << 62, "uint64"), (-(3 << 61), 3 << 61, "int64")],
)
def test_integers_are_uniform(low, high, dtype):
    sample = default_rng(3).integers(low, high, COUNT, dtype)
    offsets = [number - low for number in sample.tolist()]
    assert sample.dtype == dtype
    assert 0 <= min(offsets) < max(offsets) < high - low
    # Bias shows in the leading digits or in the last ones.
    for bins in ([6 * offset // (high - low) for offset in offsets], [offset % 6 for offset in offsets]):
        assert stats.chisquare(np.bincount(bins, minlength=6)).pvalue > UNLIKELY


def test_shapes_and_ends():
    rng = default_rng(4)
    assert set(rng.integers(2, size=100, endpoint=True).tolist()) == {0, 1, 2}
    assert [x.shape for x in (rng.random(), rng.integers(5), rng.normal(size=(0, 2)))] == [(), (), (0, 2)]
    assert_equal(rt.floor(rng.uniform([0, 10], np.array([[1, 11]] * 3))), [[0.0, 10]] * 3)


def draws(rng):
    return [rng.integers(-5, 1 << 40, 9), rng.random((2, 3), rt.float32), rng.normal(1.0, 2.0, 5)]


def test_the_stream_is_the_same_traced_and_on_every_device():
    reference, rng = default_rng(5), default_rng(5)
    traced = rt.function(draws)
    for make, device in [(draws, None), (traced, None), (draws, "cpu:1"), (traced, None), (draws, None)]:
        with rt.device("cpu:0"):
            expected = draws(reference)
        with rt.device(device or rt.current_context().device):
            actual = make(rng)
        assert_equal(actual[0], expected[0])
        assert_equal(actual[1], expected[1])
        assert_close(actual[2], expected[2])


def test_threads_never_share_a_draw():
    rng, reference = default_rng(6), default_rng(6)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: rng.random().item(), range(60)))
    assert sorted(found) == sorted(reference.random().item() for _ in range(60))


def test_seeding():
    rng = default_rng()
    assert default_rng(rng) is rng
    assert rng.random().item() != default_rng().random().item()
    rt.random.seed(7)
    assert_equal(_default_generator().random(3), default_rng(np.int8(7)).random(3))


def test_gradients_reach_a_distributions_parameters():
    rt.check_gradients(lambda a, b: [default_rng(8).normal(a, b, 3), default_rng(8).uniform(a, b, 3)], [1.0, 2.0])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda rng: default_rng(-1),
        lambda rng: default_rng(1.5),
        lambda rng: rng.random(-1),
        lambda rng: rng.random(2, rt.int32),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(257, dtype=rt.uint8),
        lambda rng: rng.integers(2, dtype=rt.float32),
        lambda rng: rng.normal(np.zeros(3), size=2),
        lambda rng: rng.normal(0, [1, -1]),
        lambda rng: rng.integers([0, 3], 3),
        lambda rng: rng.integers([0.5], 3),
        lambda rng: rng.integers([1, 257], dtype=rt.uint8),
        lambda rng: rng.exponential(-1),
        lambda rng: rng.exponential(1j),
        lambda rng: rng.gamma(1, dtype=rt.int8),
        lambda rng: rng.beta(0, 1),
        lambda rng: rng.dirichlet([[1, 1]]),
        lambda rng: rng.poisson(np.nan),
        lambda rng: rng.poisson([1e19]),
        lambda rng: rng.binomial(2.5, 0.5),
        lambda rng: rng.binomial(2, 1.5),
        lambda rng: rng.choice(0),
        lambda rng: rng.choice(2.5),
        lambda rng: rng.choice(["a", "b"]),
        lambda rng: rng.choice(3, 4, replace=False),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice(2, p=[1.5, -0.5]),
        lambda rng: rng.choice(3, p=[0.5, 0.5]),
        lambda rng: rng.choice(2, 2, False, [1, 0]),
        lambda rng: rng.permutation([1, 2], axis=1),
        lambda rng: rng.permuted([1, 2], out=rt.zeros(3)),
        lambda rng: rng.shuffle((1, 2)),
        lambda rng: rng.multivariate_normal([0, 0], np.eye(3)),
        lambda rng: rng.multivariate_normal([0], [[1]], method="qr"),
        lambda rng: rng.spawn(-1),
    ],
)
def test_a_refused_draw_does_not_move_the_stream(misuse):
    rng = default_rng(9)
    with pytest.raises(rt.errors.Error):
        misuse(rng)
    assert_equal(rng.random(), default_rng(9).random())


def other_draws(rng, rate, weights):
    rows = rt.reshape(rt.arange(12), (3, 4))
    return [
        *(rng.exponential(rate, 2), rng.laplace(rate), rng.gamma(weights, rate), rng.standard_t(rate, 3)),
        *(rng.dirichlet(weights, 2), rng.poisson(rate * weights), rng.binomial(9, weights), rng.integers([1, 5], 9)),
        *(rng.choice(rows, 4, p=weights), rng.choice(10**9, 2, False), rng.permuted(rows, axis=1), rng.permutation(5)),
        *(rng.multivariate_normal(weights, rate * rt.eye(3)), rng.spawn(2)[1].random()),
    ]


def test_every_kind_of_draw_is_the_same_traced_and_on_every_device():
    reference, rng, traced = default_rng(10), default_rng(10), rt.function(other_draws)
    for make, rate in [(other_draws, 2.0), (traced, 30.0), (traced, 0.5), (traced, 7.0)]:
        with rt.device("cpu:0"):
            expected = other_draws(reference, rate, rt.asarray([0.2, 0.5, 0.3]))
        assert_all_close(make(rng, rate, rt.asarray([0.2, 0.5, 0.3])), expected, ulps=64)
    assert traced.trace_count <= 2


def test_a_draw_goes_where_its_parameters_lie():
    with rt.Context(rt.current_context().device, placement="explicit", logical_cpus=2):
        rng, p = default_rng(11), rt.asarray([0.25, 0.75], device="cpu:1")
        made = [rng.gamma([1, 2], p), rng.poisson(p), rng.binomial([3, 4], p), rng.choice([5, 6], p=p)]
        made += [rng.integers(0, p.astype(rt.int64) + 2), rng.permuted(p), rng.multivariate_normal(p, np.eye(2))]
        made += [rng.beta(1, 2, device="cpu:1"), rng.permutation([1, 2], device="cpu:1")]
    assert {str(x.device) for x in made} == {"cpu:1"}


@eager_and_traced
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, x: rng.poisson(x),
        lambda rng, x: rng.gamma(x),
        lambda rng, x: rng.choice(2, p=x),
        lambda rng, x: rng.integers(0, x.astype(rt.int64)),
        lambda rng, x: rng.multivariate_normal([0, 0], x * rt.eye(2)),
    ],
)
def test_a_bad_parameter_in_a_tensor_fails_the_result(run, draw):
    with pytest.raises(ArgumentError):
        run(draw)(default_rng(12), rt.asarray([2.0, -1])).numpy()


def test_a_discrete_draw_refuses_a_parameter_that_is_being_differentiated():
    rng, p = default_rng(13), rt.asarray([0.5, 0.5])
    for draw in (rng.poisson, lambda p: rng.binomial(3, p), lambda p: rng.choice(2, p=p)):
        with pytest.raises(NoGradientError, match="stop_gradient"):
            rt.grad(lambda p, draw=draw: (p * draw(p)).sum())(p)
        with pytest.raises(NoGradientError, match="stop_gradient"):
            rt.jvp(draw, (p,), (p,))
    assert_equal(rt.grad(lambda p: (p + rng.poisson(rt.stop_gradient(p))).sum())(p), [1.0, 1])


def test_shuffling_writes_in_place_and_permuting_does_not():
    rows = np.arange(24).reshape(2, 12)
    expected, tensor, array, items = (
        default_rng(14).permutation(rows, 1),
        rt.asarray(rows),
        rows.copy(),
        rows[0].tolist(),
    )
    assert sorted(expected[0].tolist()) == items != expected[0].tolist()
    default_rng(14).permuted(tensor)[...] = 0
    for shuffled, axis in [(tensor[:], -1), (array, 1), (items, 0)]:
        default_rng(14).shuffle(shuffled, axis)
    assert [tensor.tolist(), array.tolist(), items] == [expected.tolist(), expected.tolist(), expected[0].tolist()]
    assert default_rng(14).permuted(rows, axis=1, out=tensor) is tensor
    assert_equal(rt.sort(tensor), rows)
    assert not (tensor[1] - tensor[0] == 12).all()


@pytest.mark.parametrize("make", [default_rng, dropin.RandomState])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda rng: pickle.loads(pickle.dumps(rng))])
def test_a_duplicate_goes_on_alone_from_the_same_place(make, duplicate):
    rng = make([15, 2**70])
    rng.random()
    other = duplicate(rng)
    assert type(other) is type(rng)
    assert_equal(other.random(3), rng.random(3))


def test_the_drop_in_draws_from_the_default_generator():
    rng = default_rng(16)
    rt.random.seed(16)
    assert_equal(dropin.rand(2, 3), rng.random((2, 3)))
    assert_equal(dropin.randint(2, 9, 4), rng.integers(2, 9, 4))
    state, traced = dropin.get_state(), rt.function(lambda: dropin.randn(2))
    first, second = traced(), traced()
    assert_all_close([first, second], [rng.standard_normal(2), rng.standard_normal(2)])
    dropin.set_state(state)
    assert_close(dropin.normal(size=2), first)
    dropin.seed(17)
    assert_equal(_default_generator().poisson(3, 5), dropin.RandomState(17).poisson(3, 5))


@eager_and_traced
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_uniform_numbers_stay_in_their_half_open_range(run, dtype):
    rng, step, top = default_rng(0), rt.finfo(dtype).eps, rt.finfo(dtype).max
    low, high = np.array([[1, 1 + 0.4 * step, -1 - 4 * step, 1 + 4 * step, -top], [1 + 4 * step] * 2 + [-1, 1, top]])
    drawn = run(lambda: rng.uniform(low, high, (500, 5), dtype=dtype))().numpy().astype(float)
    assert drawn.min(0)[:4].tolist() == [1, 1 + step * (dtype != "float64"), -1 - 4 * step, 1 + step]
    assert drawn.max(0)[:4].tolist() == [1 + 3 * step, 1 + 3 * step, -1 - step, 1 + 4 * step]
    assert stats.kstest(drawn[:, 4] / top, "uniform", (-1, 2)).pvalue > UNLIKELY
    assert rng.uniform(2, 2, dtype=dtype) == 2
    assert rt.nn.init.uniform(500, 1, 1 + 2 * step, dtype=dtype).max() == 1 + step


def test_no_integers_need_no_range():
    for low, high in [(0, None), (5, 2), (rt.zeros(0, dtype="int8"), 1000)]:
        assert_equal(default_rng(0).integers(low, high, (3, 0), "int8"), np.zeros((3, 0), "int8"))
