"""Writes in place: tensors pass between bare arrays and values at any point, and stay NumPy's arrays throughout."""

import functools
import gc
import itertools
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._ops.handles import buffers, views, writes
from tests.support import assert_equal


def random_key(random, shape):
    key = []
    for length in shape[: random.integers(0, len(shape) + 1)]:
        if random.random() < 0.15:
            key.append(None)
        if length and random.random() < 0.3:
            key.append(int(random.integers(-length, length)))
        else:
            ends = [None if random.random() < 0.5 else int(random.integers(-length - 1, length + 2)) for _ in "ab"]
            key.append(slice(*ends, int(random.choice([1, 1, 1, 2, -1, -2, 3]))))
    return (*key, ...) if random.random() < 0.3 else tuple(key)


class Program:
    """Takes each step on tensors and on arrays."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        start = self.random.integers(-9, 9, self.random.integers(1, 7, self.random.integers(1, 4))).astype(float)
        start = np.asfortranarray(start) if seed % 3 == 0 else start
        self.pairs = [(rt.asarray(start), start.copy("K"))]
        # What was taken from them and must never change, and what was promised of gradients.
        self.kept, self.tapes = [], []

    def pick(self):
        return self.pairs[self.random.integers(len(self.pairs))]

    def add(self, tensor, array):
        (self.pairs if isinstance(array, np.ndarray) else self.kept).append((tensor, array))

    def take(self, x, a):
        key = random_key(self.random, a.shape)
        self.add(x[key], a[key])

    def rearrange(self, x, a):
        f = [lambda z: z.T, lambda z: z.reshape(-1), lambda z: z.ravel("K"), lambda z: z * 2, lambda z: z.copy()]
        f += [lambda z: z.reshape(z.shape[::-1]), lambda z: z.ravel(), lambda z: z.reshape(2 - z.size % 2, -1)]
        f = f[self.random.integers(len(f))]
        self.add(f(x), f(a))

    def assign(self, x, a):
        key = random_key(self.random, a.shape)
        new = self.random.integers(-9, 9, np.shape(a[key])).astype(float)
        x[key], a[key] = [rt.asarray(new), new, 3][choice := self.random.integers(3)], 3 if choice == 2 else new

    def assign_an_alias(self, x, a):
        for _ in range(20):
            (y, b), key = self.pick(), random_key(self.random, a.shape)
            if np.shape(b[other := random_key(self.random, b.shape)]) == np.shape(a[key]):
                x[key], a[key] = y[other], b[other].copy()
                return

    def update(self, x, a):
        key = random_key(self.random, a.shape)
        x[key] += 1
        a[key] += 1

    def update_whole(self, x, a):
        x -= 1
        a -= 1

    def mask(self, x, a):
        x[x > 2] = -1
        a[a > 2] = -1

    def scatter(self, x, a):
        if a.ndim and len(a):
            places = self.random.integers(0, len(a), 2)
            x[rt.asarray(places)] = a[places] = 7

    def set_shape(self, x, a):
        shape = [(-1,), (1, *a.shape), a.shape[::-1]][self.random.integers(3)]
        # A tape's gradient has the shape that was watched.
        if a.size and not any(x is watched for _, _, watched, _ in self.tapes):
            try:
                b = a.reshape(shape, copy=False)
            except ValueError:
                with pytest.raises(AttributeError, match="in place"):
                    x.shape = shape
            else:
                x.shape = shape
                self.pairs = [(y, b if y is x else c) for y, c in self.pairs]

    def keep(self, x, a):
        self.kept.append(([rt.stop_gradient, rt.Variable, tnp.array][self.random.integers(3)](x), a.copy()))

    def lend(self, x, a):
        self.kept.append((x.numpy(copy=False), a.copy()))

    def record(self, x, a):
        key = random_key(self.random, a.shape)
        earlier, slope = x[key], np.zeros_like(a)
        with rt.GradientTape() as tape:
            tape.watch(x)
            loss = (x * x).sum() + (earlier.sum() if isinstance(a[key], np.ndarray) else 0)
        slope[key] = isinstance(a[key], np.ndarray)
        self.tapes.append((tape, loss, x, 2 * a + slope))

    def drop(self, x, a):
        if len(self.pairs) > 1:
            self.pairs.pop(self.random.integers(len(self.pairs)))

    def run(self, count):
        steps = [*[self.take] * 3, *[self.assign, self.update] * 2, self.rearrange, self.assign_an_alias, self.mask]
        steps += [self.update_whole, self.scatter, self.keep, self.lend, self.record, self.drop, self.set_shape]
        for _ in range(count):
            # A cancellation manager closes the shortcut.
            with rt.CancellationManager() if self.random.random() < 0.2 else rt.device(None):
                steps[self.random.integers(len(steps))](*self.pick())
            if self.random.random() < 0.2:
                assert_equal(*self.pick())
        for tensor, array in self.pairs + self.kept:
            assert np.array_equal(tensor, array)
        for tape, loss, x, expected in self.tapes:
            assert_equal(tape.gradient(loss, x), expected)


@pytest.mark.parametrize("batch", range(4))
def test_random_views_and_writes_on_both_paths(batch, monkeypatch):
    monkeypatch.setattr(buffers, "_MIN_SWEPT", -4 if batch % 2 else 99)
    for seed in range(50 * batch, 50 * batch + 50):
        try:
            Program(seed).run(40)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_a_view_keeps_its_place_when_a_bound_of_its_slice_changes():
    x, start = rt.arange(6.0), rt.asarray(1)
    part = x[start : start + 2]
    start += 3
    with rt.GradientTape():
        part[...] = -1
    assert x.tolist() == [0, -1, -1, 3, 4, 5]


def test_element_and_slice_writes_run_no_op(monkeypatch):
    x, rows = rt.zeros((40, 40)), []
    x[0, 0] = 1
    monkeypatch.setattr(writes, "_carry", None)
    for i in range(1, 40):
        rows.append(x[i])
        x[i, i] = x[i - 1, i - 1] + 1
        x[i, :i] += x[i - 1, :i]
    assert rows[-1].tolist() == list(range(1, 41))


@pytest.mark.parametrize("keep", [lambda x: x[5], lambda x: x[5:7].copy(), lambda x: rt.stop_gradient(x[5:7]), rt.sum])
def test_what_is_kept_of_a_large_tensor_does_not_make_writes_copy_it(keep):
    x, kept = rt.zeros(1 << 20), []
    x[0] = 0
    rt.synchronize()
    tracemalloc.start()
    try:
        for i in range(20):
            kept.append(keep(x))
            rt.synchronize()
            x[5] = i + 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [rt.sum(part).item() for part in kept] == list(range(20))
    assert peak < x.nbytes // 2


@pytest.mark.parametrize(
    "keep",
    [
        lambda part: rt.Variable(part).copy,
        lambda part: rt.reshape(part, (2, 1), copy=True).copy,
        lambda part: functools.partial(rt.vjp(lambda w: w * part, rt.ones_like(part))[1], rt.ones_like(part)),
    ],
)
@pytest.mark.parametrize("step", [1, 1000])
def test_parts_that_are_kept_without_a_copy_hold_few_buffers(keep, step):
    x, kept = rt.zeros(1 << 17), []
    tracemalloc.start()
    try:
        for i in range(20):
            kept.append(keep(x[5 : 5 + 2 * step : step]))
            x[5] = i + 1
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert [np.sum(np.asarray(read())) for read in kept] == list(range(20))
    assert held < 4 * x.nbytes


def test_a_compiled_result_is_not_taken_for_a_part_of_its_block():
    y = rt.function(lambda x: x + 1)(rt.ones(1 << 15))
    assert np.shares_memory(rt.stop_gradient(y).numpy(copy=False), y.numpy(copy=False))


@pytest.mark.parametrize(
    "write",
    [
        lambda xp, x: xp.put(x, 0, 5),
        lambda xp, x: xp.putmask(x, True, 5),
        lambda xp, x: xp.place(x, True, [5]),
        lambda xp, x: x.flat.__setitem__(0, 5),
    ],
)
def test_a_flat_write_reaches_a_view_with_no_axes(write):
    x, a = tnp.arange(3.0), np.arange(3.0)
    write(tnp, x[1, ...])
    write(np, a[1, ...])
    assert_equal(x, a)


@pytest.mark.parametrize(
    "take",
    [
        lambda xp, z: z.real.ravel(),
        lambda xp, z: xp.ascontiguousarray(z.imag),
        lambda xp, z: z.real.reshape(-1),
        lambda xp, z: z[:, :2].imag.reshape(-1),
        lambda xp, z: z.T.real.T[1],
    ],
)
def test_a_part_of_complex_numbers_is_copied_where_numpy_copies_it(take):
    a = np.arange(6.0).reshape(2, 3) * (1 + 2j)
    z = tnp.array(a)
    take(tnp, z)[1] = take(np, a)[1] = -1
    assert_equal(z, a)


def test_a_failed_write_leaves_a_tensor_on_its_tape():
    x = rt.ones(3)
    with rt.GradientTape() as tape:
        tape.watch(x)
        y = 2 * x
    with pytest.raises(IndexError):
        y[9] = 0
    assert tape.gradient(y, x).tolist() == [2, 2, 2]


def test_dead_views_are_forgotten():
    x = rt.arange(5000.0)
    rest = x
    for _ in range(4000):
        rest = rest[1:]
    gc.collect()
    assert len(x._buffer.members) < 300
    rest[0] = -1
    assert x[4000] == -1 and rt.argmin(x) == 4000


def set_shape(x):
    x.shape = x.shape[::-1]
    return x


@pytest.mark.parametrize("step", [lambda x: x[1:], lambda x: x.T, lambda x: x.reshape(x.shape[::-1]), set_shape])
def test_views_of_views_build_no_chain_while_writes_and_ops_take_turns(step):
    whole = np.zeros((60, 3))
    root = rt.asarray(whole)
    x, a = root[...], whole[...]
    for i in range(50):
        x, a = step(x), a.reshape(a.shape[::-1]) if step is set_shape else step(a)
        rt.stop_gradient(x)
        x[0, 1] = a[0, 1] = i
    assert_equal(root, whole)
    assert_equal(x, a)
    assert len(views.wake_views(root)) < 6


def test_threads_lose_no_write_whichever_path_each_takes():
    x, rounds = rt.zeros((4, 600)), 150

    def work(row):
        part = x[row]
        for step in range(rounds):
            with rt.CancellationManager() if (step + row) % 7 == 0 else rt.device(None):
                if step % 2:
                    part += 1
                else:
                    x[row, :] += 1
            if step % 5 == 0:
                copy = tnp.array(part)
                results.append((copy, step + 1))

    results, threads = [], [threading.Thread(target=work, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(x, np.full((4, 600), float(rounds)))
    assert len(results) == 4 * rounds // 5 and all((copy == count).all() for copy, count in results)


def test_a_write_to_the_double_of_a_strided_argument():
    doubles = []
    rt.grad(lambda x: doubles.append(x) or x.sum())(rt.ones((4, 6)).T[::2, ::-1])
    for number in range(3):
        doubles[0][0, 1] = number
    assert_equal(doubles[0], np.array([[1.0, 2, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]))


@pytest.mark.parametrize("run", [lambda f: f, rt.function])
def test_setting_a_shape_is_differentiable(run):
    def loss(x):
        y = x * x
        row = y[1]
        y.shape = 3, 2
        row *= 2
        return (y * rt.asarray([1.0, 10.0])).sum()

    slope = 2 * np.array([[1, 10, 1], [20, 2, 20]]) * (x := np.arange(6.0).reshape(2, 3))
    assert_equal(run(rt.grad(loss))(rt.asarray(x)), slope)


def test_what_keeps_its_shape():
    outside = rt.ones(4)
    for f in [lambda x: setattr(x, "shape", (2, 2)), lambda x: setattr(outside, "shape", (2, 2))]:
        with pytest.raises(rt.errors.TracingError, match="sets the shape"):
            rt.function(f, strict=True)(rt.ones(4))
    for x in [rt.Variable(outside), rt.Variable(outside)[:], outside.sum()]:
        with pytest.raises(AttributeError):
            x.shape = (-1, 1)
    with pytest.raises(ValueError, match="cannot take shape"):
        outside.shape = 3
    assert outside.shape == (4,)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
def test_a_write_casts_alike_on_both_paths(dtype):
    numbers = [
        True,
        -1,
        300,
        2**70,
        2.7,
        -2.7,
        1e300,
        1j,
        np.int64(-1),
        np.int64(300),
        np.float32(2.7),
        np.complex64(1j),
    ]

    def written(key, new):
        x = rt.zeros(3, dtype=dtype)
        x[2] = 0
        try:
            x[key] = new()
        except rt.errors.Error as error:
            return type(error)
        return x.tolist()

    for number, key in itertools.product(numbers, [0, slice(2), rt.asarray([0, 1])]):
        given = [lambda number=number: number]
        if number != 2**70:
            given += [lambda number=number, at=at: rt.asarray([number] * 2)[at] for at in (0, slice(2), slice(1))]
        for new in given:
            with rt.CancellationManager():
                expected = written(key, new)
            assert written(key, new) == expected, (number, key, new())


def test_a_tensor_of_an_unpickled_array_has_numpys_own_dtype():
    x = rt.asarray(pickle.loads(pickle.dumps(np.arange(3.0))))
    x[0] = x[2]
    assert x.dtype is rt.float64 and x.tolist() == [2, 1, 2]
