"""Gathers, joins and writes to parts as generated code, against NumPy."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._compiler.loops.ir import Fallback
from tests.compiler.support import steps
from tests.support import assert_equal


def add_at(x, index, values):
    result = x.copy()
    np.add.at(result, index, values)
    return result


def random_writes(seed):
    """A function that reads and writes parts of square matrices, and returns many of their versions."""

    def program(xp, x, y, index):
        choose, side = np.random.default_rng(seed), x.shape[0]
        pool = [x.copy(), y.T.copy(), xp.zeros_like(x)]

        def window(length):
            start = int(choose.integers(side - length + 1))
            return slice(start, start + length) if choose.random() < 0.7 else slice(None, side - 1 - length, -1)

        for _ in range(12):
            a, b = (pool[i] for i in choose.integers(len(pool), size=2))
            rows, columns = map(int, choose.integers(1, side, 2))
            here, there = ((window(rows), window(columns)) for _ in range(2))
            match choose.integers(9):
                case 0:
                    a[here] = b[there].copy()
                case 1:
                    a[here] += b[there] * 2
                case 2:
                    a[index] = b[: index.size].copy()
                case 3:
                    a[:, index[0]] = xp.sum(b, axis=1, dtype=b.dtype)
                case 4:
                    pool.append((rt.scatter_add if xp is rt else add_at)(a, (slice(None), index), b[:, : index.size]))
                case 5:
                    pool.append(xp.concat([a[:, :columns], b.T[:, columns:]], axis=1).T + 1)
                case 6:
                    pool.append(xp.pad(a[here], ((side - rows, 0), (0, side - columns))))
                case 7:
                    pool.append(xp.take(xp.roll(a, 1, axis=0), xp.arange(side) * 3 % side, axis=int(rows % 2)) - b)
                case 8:
                    pool.append(a + b[index[0], index[1]])
        return pool

    return program


def check_random_writes(seed):
    random, side = np.random.default_rng(seed), (5, 8, 301)[seed % 3]
    dtype = ("float32", "int8", "float64", "int64")[seed % 4]
    x, y = random.integers(-3, 4, (2, side, side)).astype(dtype)
    program, arrays = random_writes(seed), (x, y, np.array([3, -1, 3, 0]))
    tensors = list(map(rt.asarray, arrays))
    for result, expected in zip(rt.function(lambda *xs: program(rt, *xs))(*tensors), program(np, *arrays), strict=True):
        assert_equal(result, expected)
    assert_equal(tensors[0], x)


@pytest.mark.parametrize("seed", range(6))
def test_random_writes(seed):
    check_random_writes(seed)


@pytest.mark.parametrize("seed", [0, 1])
def test_random_writes_in_cuda(seed, gpu):
    check_random_writes(seed)


def test_embeddings_slices_and_joins_and_their_gradients_need_no_fallback():
    def loss(table, index):
        x = rt.nn.embedding(index, table)
        joined = rt.pad(rt.concat([x[:, 1:] * x[:, :-1], x], axis=1), 1)
        return rt.sum(rt.take_along_axis(joined, index[:1, None], axis=1) ** 2)

    arguments = rt.reshape(rt.arange(20.0), (5, 4)), rt.asarray([1, 4, 1])
    assert not any(isinstance(step, Fallback) for step in steps(rt.grad(loss), *arguments))
    assert_equal(rt.function(rt.grad(loss))(*arguments), rt.grad(loss)(*arguments))


def test_filling_an_array_copies_it_once():
    def fill(x):
        x = x.copy()
        for i in range(1, 30):
            x[i] = x[i - 1] * 2 + x[i]
        return x

    x = np.ones((30, 7))
    assert sum(step.domain == (210,) for step in steps(fill, x)) == 1
    assert_equal(rt.function(fill)(x), fill(x))


def test_a_fallbacks_view_of_an_array_keeps_its_numbers_when_that_is_written_to():
    def f(x):
        x = x * 2
        before = rt.cond(x[0] > 0, lambda x: x, lambda x: -x, x)
        x[1] = 7
        return before, x

    assert [part.tolist() for part in rt.function(f)(rt.ones(3))] == [[2, 2, 2], [2, 7, 2]]


@pytest.mark.parametrize("bad", [5, -6, 1 << 60])
def test_a_bad_index_is_reported_and_reaches_no_memory(bad):
    f = rt.function(lambda x, index: rt.scatter_add(x, index, x[index]))
    with pytest.raises(IndexError, match=f"Index {bad} is out of range"):
        f(rt.ones((5, 3)), rt.asarray([0, bad])).numpy()


@pytest.mark.parametrize("dtype", [rt.float16, rt.bfloat16])
def test_a_half_nan_keeps_its_sign_when_it_is_moved(dtype):
    x = np.array([0xFFC0, 0x7FC0, 0x8000], np.uint16).view(dtype)
    moved = rt.function(lambda x, index: rt.concat([x[index], rt.pad(x, (0, 1))]))(x, np.array([1, 0]))
    assert rt.signbit(moved).tolist() == [False, True, True, False, True, False]
