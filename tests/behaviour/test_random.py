from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import tensorrt_lite as rt
from tensorrt_lite._ops.philox import philox
from tensorrt_lite.random import _default_generator, default_rng
from tests.behaviour.test_gradients import eager_and_traced
from tests.support import assert_close, assert_equal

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
    ],
)
def test_a_refused_draw_does_not_move_the_stream(misuse):
    rng = default_rng(9)
    with pytest.raises(rt.errors.Error):
        misuse(rng)
    assert_equal(rng.random(), default_rng(9).random())
