"""Kernels that change their method on large arrays give exactly what NumPy does."""

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tests.support import assert_equal

SIZE = 20_011
RANDOM = np.random.default_rng(0)
TOP = np.finfo(np.float64).max
TABLES = {
    "even": np.linspace(-1, 3, 101),
    "random": np.sort(RANDOM.normal(size=300)),
    "skewed": np.geomspace(1e-30, 1, 200).astype(np.float32),
    "ties": np.repeat([-2.0, -0.0, 0.0, 0.5, 7.0], 9),
    "halves": np.linspace(0, 1, 33).astype(np.float16),
    "one": np.array([0.5]),
    "too wide": np.array([-TOP, 0, TOP]),
    "too narrow": np.arange(4) * 5e-324,
    "unbounded": np.array([-np.inf, 0, 1, np.inf, np.nan]),
    "bytes": np.array([-128, -3, -3, 100, 127], np.int8),
    "beyond floats": 2**62 + np.array([0, 1, 2, 3, 2**11, 2**11 + 1]),
    "unsigned": np.array([0, 5, 2**63, 2**64 - 2], np.uint64),
}


def around(table):
    """The table's own elements, their neighbours and the extremes, in any order."""
    if table.dtype.kind == "f":
        with np.errstate(over="ignore"):
            near = [np.nextafter(table, table.dtype.type(end)) for end in (-np.inf, np.inf)]
        others = [*near, np.array([np.nan, -np.inf, np.inf, *RANDOM.normal(size=50)], table.dtype)]
    else:
        others = [table - 1, table + 1, np.array([np.iinfo(table.dtype).min, np.iinfo(table.dtype).max], table.dtype)]
    return RANDOM.choice(np.concatenate([table, *others]), SIZE)


@pytest.mark.parametrize("name", TABLES)
def test_searching_and_sorting(name):
    table, x = TABLES[name], around(TABLES[name])
    for side in "left", "right":
        assert_equal(rt.searchsorted(table, x, side=side), np.searchsorted(table, x, side))
    assert_equal(rt.argsort(x), np.argsort(x, kind="stable"))
    options = {"return_index": True, "return_inverse": True, "return_counts": True}
    for ours, theirs in zip(tnp.unique(x, **options), np.unique(x, **options), strict=True):
        assert np.array_equal(ours.numpy(), theirs, equal_nan=True)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "float32"])
def test_a_stable_order_over_a_whole_range(dtype):
    x = (RANDOM.permutation(SIZE) * 3 - 30_000).astype(dtype)
    assert_equal(rt.argsort(x), np.argsort(x, kind="stable"))


def test_histograms_count_what_lies_on_an_edge():
    x = np.concatenate([RANDOM.uniform(-1, 3, SIZE), TABLES["even"]])
    for bins in 100, TABLES["random"]:
        assert_equal(tnp.histogram(x, bins)[0], np.histogram(x, bins)[0])


@pytest.mark.parametrize("places", [np.arange(SIZE), np.arange(SIZE) // 2, RANDOM.integers(-SIZE, SIZE, SIZE)])
def test_the_last_write_wins_and_an_index_is_not_kept(places):
    new, expected = RANDOM.normal(size=SIZE), np.zeros(SIZE)
    for place, number in zip(places, new, strict=True):
        expected[place] = number
    x, index = rt.zeros(SIZE), rt.asarray(places)
    x[index] = new
    assert_equal(x, expected)
    with rt.GradientTape() as tape:
        tape.watch(x)
        total = x[index].sum()
    index[:] = 0
    assert_equal(tape.gradient(total, x), np.bincount(places % SIZE, minlength=SIZE).astype(float))


@pytest.mark.parametrize("bounds", [(-0.5, 1), (0, 1), (-1, -0.0), (2, 1), (np.nan, 1), (-np.inf, np.nan)])
def test_clipping_does_not_depend_on_size(bounds):
    few = np.array([-np.inf, -3, -0.0, 0.0, 0.5, 1.5, np.inf, np.nan])
    small, large = (rt.clip(x, *bounds).numpy() for x in (few, np.tile(few, SIZE // 8)))
    assert large.tobytes() == small.tobytes() * (SIZE // 8)
    assert np.array_equal(small, np.clip(few, *bounds), equal_nan=True)


@pytest.mark.parametrize("k", [-(2**70), -3, -1, 0, 3, 4, 2**63 - 1])
def test_diagonals_far_outside_a_matrix(k):
    numbers = np.array([[column - row for column in range(4)] for row in range(3)], object)
    assert_equal(rt.eye(3, 4, k=k), (numbers == k).astype(float))
    assert_equal(rt.triu(rt.ones((3, 4)), k=k), (numbers >= k).astype(float))
    assert_equal(rt.tril(rt.ones((3, 4)), k=k), (numbers <= k).astype(float))
