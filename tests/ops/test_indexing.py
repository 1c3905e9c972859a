"""Random indices, read and written, against NumPy."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


def random_slice(random, length):
    ends = [None if random.random() < 0.5 else int(random.integers(-length - 1, length + 2)) for _ in range(2)]
    return slice(*ends, [None, 1, 2, -1, -2][random.integers(5)])


def random_key(random, shape):
    parts, axis, has_ellipsis = [], 0, False
    while random.random() < 0.85 and len(parts) < 5:
        kind = random.choice(
            ["int", "slice", "array", "mask", "new", "ellipsis", "flag"], p=[0.2] * 3 + [0.12] * 3 + [0.04]
        )
        if kind == "new":
            parts.append(None)
        elif kind == "flag":
            parts.append(bool(random.random() < 0.8))
        elif kind == "ellipsis" and not has_ellipsis:
            parts.append(...)
            axis, has_ellipsis = int(random.integers(axis, len(shape) + 1)), True
        elif axis < len(shape):
            length, taken = shape[axis], 1
            if kind == "mask":
                taken = min(int(random.integers(1, 3)), len(shape) - axis)
                parts.append(random.random(shape[axis : axis + taken]) < 0.6)
            elif kind == "int" and length:
                parts.append(int(random.integers(-length, length)))
            elif kind == "array" and length:
                index = random.integers(-length, length, [(), (2,), (1,), (3, 1), (0,)][random.integers(5)])
                parts.append(np.asarray(index, random.choice(["int8", "int64"])))
            else:
                parts.append(random_slice(random, length))
            axis += taken
    return parts[0] if len(parts) == 1 and random.random() < 0.7 else tuple(parts)


def spelled_otherwise(random, key):
    """The same index, with each array as it is, as a tensor or as a list."""
    if isinstance(key, tuple):
        return tuple(spelled_otherwise(random, part) for part in key)
    if not isinstance(key, np.ndarray):
        return key
    return [key, rt.asarray(key), key.tolist() if key.size else key][random.integers(3)]


def cases(seed, count=120):
    random = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(random.choice(5, random.integers(5), p=[0.03, 0.17, 0.3, 0.3, 0.2]).tolist())
        x, key = np.asarray(random.standard_normal(shape)), random_key(random, shape)
        ours = spelled_otherwise(random, key)
        try:
            x[key]
        except IndexError:
            with pytest.raises(rt.errors.IndexingError):
                rt.asarray(x)[ours].numpy()
        else:
            yield random, x, key, ours


def whole_numbers(random, shape):
    """Floats whose sums are exact in any order."""
    return random.integers(1, 1000, shape).astype(float)


def sums_by_origin(origins, upstream, count):
    """The gradient of moving elements about, given which of `count` each element of the result came from."""
    return np.bincount(np.ravel(origins), np.ravel(upstream), count).astype(float)


@pytest.mark.parametrize("seed", range(2))
def test_reads_and_their_gradients(seed):
    for random, array, key, ours in cases(seed):
        x = rt.asarray(array)
        with rt.GradientTape() as tape:
            tape.watch(x)
            result = x[ours]
        assert_equal(result, array[key])
        upstream = whole_numbers(random, result.shape)
        expected = sums_by_origin(np.arange(array.size).reshape(array.shape)[key], upstream, array.size)
        assert_equal(tape.gradient(result, x, upstream), expected.reshape(array.shape))


@pytest.mark.parametrize("seed", range(2, 4))
def test_writes_and_their_gradients(seed):
    for random, array, key, ours in cases(seed):
        selected = np.shape(array[key])
        shape = [n if random.random() < 0.8 else 1 for n in selected[random.integers(len(selected) + 1) :]]
        values = np.asarray(random.standard_normal(shape))
        x, new = rt.asarray(array), rt.asarray(values)
        with rt.GradientTape() as tape:
            tape.watch([x, new])
            x[ours] = new
        origins = np.arange(array.size).reshape(array.shape)
        origins[key] = array.size + np.arange(values.size).reshape(shape)
        array[key] = values
        assert_equal(x, array)
        upstream = whole_numbers(random, array.shape)
        gradients = tape.gradient(x, [x, new], upstream, "zero")
        assert_equal(rt.concat(gradients, axis=None), sums_by_origin(origins, upstream, array.size + values.size))


@pytest.mark.parametrize(
    "key",
    [
        3,
        -4,
        (0, 0, 0),
        (..., ...),
        1.0,
        "a",
        [0.5],
        [0, 3],
        [True, False],
        ([0, 1], [0, 1, 1]),
        np.s_[::0],
        np.s_[:1.5],
    ],
    ids=str,
)
def test_a_bad_index_raises_what_numpy_raises(key):
    with pytest.raises((IndexError, ValueError, TypeError)) as expected:
        np.zeros((3, 2))[key]
    with pytest.raises(expected.type):
        rt.zeros((3, 2))[key].numpy()
    x = rt.zeros((3, 2))
    with pytest.raises(expected.type):
        x[key] = 1
        x.numpy()


def test_positions_that_select_nothing_are_not_checked():
    x = rt.ones((3, 2))
    x[[9], []] = 5
    assert_equal(x[[9], []], np.ones((3, 2))[[9], []])
    assert_equal(x, np.ones((3, 2)))


def test_writes_cast_as_numpys_do():
    for dtype, new in [("int8", 2.9), ("bool", 0.5), ("uint8", np.array([-1, 256])), ("float16", [1e9, 1])]:
        x, expected = rt.zeros(3, dtype=dtype), np.zeros(3, dtype)
        x[1:] = new
        with np.errstate(over="ignore"):
            expected[1:] = new
        assert_equal(x, expected)
    x = rt.zeros(3, dtype=rt.int8)
    for new, kind in [(300, OverflowError), (1j, TypeError), ([1, 2, 3], ValueError)]:
        with pytest.raises(kind):
            x[1:] = new
    assert x.tolist() == [0, 0, 0]


def test_adding_at_repeated_positions_counts_once():
    x = rt.zeros(3)
    x[[0, 0, 2]] += 1
    assert x.tolist() == [1, 0, 1]


@pytest.mark.parametrize("shape", [(7, 60), (7, 5, 8, 3)])
def test_many_rows_add_up_as_numpy_adds_them(shape):
    random = np.random.default_rng(0)
    key = (random.integers(-7, 7, (20, 1)), random.integers(5, size=3))[: len(shape) // 2]
    expected = random.standard_normal(shape)
    values = random.standard_normal((*expected[key].shape[:-1], 1))
    result = rt.scatter_add(expected, key, values)
    np.add.at(expected, key, values)
    assert_close(result, expected)
