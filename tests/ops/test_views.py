"""Writes travel between a tensor and its views as they do in NumPy."""

import copy
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.ops.test_indexing import random_slice
from tests.support import assert_equal

pytestmark = pytest.mark.usefixtures("mode")


def random_view(random, shape):
    """A function of (library, array) that NumPy may answer with a view."""
    key = tuple(int(random.integers(n)) if n and random.random() < 0.2 else random_slice(random, n) for n in shape)
    order, size, new_axis = (
        random.permutation(len(shape)).tolist(),
        int(np.prod(shape)),
        random.integers(len(shape) + 1),
    )
    divisor = int(random.choice([n for n in range(1, 7) if size % n == 0]))
    options = [
        lambda xp, x: x[(*key, ...)],
        lambda xp, x: x[(*key[:1], ..., None)],
        lambda xp, x: xp.permute_dims(x, order),
        lambda xp, x: x.reshape(divisor, size // divisor),
        lambda xp, x: x.ravel(),
        lambda xp, x: x.flatten(),
        lambda xp, x: xp.expand_dims(x, new_axis),
        lambda xp, x: xp.flip(x[None]).squeeze(),
        lambda xp, x: x[xp.argmax(xp.arange(shape[0])), ...] if size and shape else x,
    ]
    return options[random.integers(len(options))]


def play(xp, x, seed, steps):
    """Take views and write to them at random. Returns every handle."""
    random, handles = np.random.default_rng(seed), [x]
    for _ in range(steps):
        target, action = handles[random.integers(len(handles))], random.random()
        if action < 0.6:
            handles.append(random_view(random, target.shape)(xp, target))
        elif action < 0.7:
            target *= xp.cos(handles[-1].sum())
        elif action < 0.8:
            target += xp.sin(xp.flip(target))
        elif action < 0.9 or not target.size or not target.shape:
            target[target > 0.5] = random.random()
        else:
            target[[0, -1, 0]] = random.random((3, *target.shape[1:])) * handles[-1].sum()
    return handles


@pytest.mark.sampled(without={"sync"})
def test_random_writes_through_views():
    for seed in range(100):
        start = np.random.default_rng(seed).random((2, 3, 4))
        for actual, expected in zip(play(rt, rt.asarray(start), seed, 16), play(np, start, seed, 16), strict=True):
            np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=1e-11, strict=True, err_msg=str(seed))


def test_gradients_of_random_writes_through_views():
    for seed in range(30):
        random = np.random.default_rng(seed)
        start, direction = random.random((2, 2, 3, 4))

        def loss(xp, x, seed=seed):
            return sum(xp.sin(handle + i).sum() for i, handle in enumerate(play(xp, x, seed, 12)))

        # A complex step gives the slope to full precision.
        slope = loss(np, start + 1e-100j * direction).imag * 1e100
        gradient = rt.grad(loss, 1)(rt, start).numpy()
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-9)


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_a_write_through_a_view_is_not_lost(run):
    def bump(u):
        inner = u[1:-1]
        inner += 1

    u = rt.zeros(4)
    tail = u[2:]
    run(bump)(u)
    assert (u.tolist(), tail.tolist()) == ([0, 1, 1, 0], [1, 0])


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_a_computed_position_gives_a_view(run):
    def clear_peak(x):
        row = x[rt.argmax(x[:, 0])]
        row[1] = 0

    clear_peak = run(clear_peak)
    for start, expected in [([[1, 2], [3, 4]], [[1, 2], [3, 0]]), ([[5, 2], [3, 4]], [[5, 0], [3, 4]])]:
        x = rt.asarray(start)
        clear_peak(x)
        assert x.tolist() == expected


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.copy(),
        copy.copy,
        copy.deepcopy,
        lambda x: x[[0, 1]],
        lambda x: x[rt.asarray(0)],
        lambda x: x[0, rt.argmax(x)],
        lambda x: rt.take(x, rt.argmax(x), axis=0),
        lambda x: x[0, ::2].ravel(),
        lambda x: x.T.reshape(-1),
        lambda x: x.astype(x.dtype),
        lambda x: rt.roll(x, 0),
        lambda x: rt.concat([x]),
        lambda x: rt.asarray(x, copy=True),
        lambda x: rt.reshape(x, -1, copy=True),
        lambda x: x.sum(()),
        lambda x: x.mean(()),
        rt.stop_gradient,
    ],
)
def test_a_copy_is_not_tied(take):
    x = rt.zeros((2, 3))
    taken = take(x)
    taken[...] = 1
    assert not x.any()
    x[...] = 2
    assert (taken == 1).all()


def test_scalars_are_never_written_to_by_an_operator():
    x = rt.ones(3)
    for scalar in (x[0], x.max()):
        alias, vector = scalar, scalar.reshape(1)
        alias += 1
        vector += 1
        assert (scalar.item(), alias.item(), x.tolist()) == (1, 2, [1, 1, 1])
    for array in (rt.ones(()), rt.ones(()).copy(), rt.ones(()).to_device("cpu:1"), x[0, ...]):
        alias = array
        alias += 1
        assert array.item() == 2
    assert x.tolist() == [2, 1, 1]


def test_an_array_with_no_axes_stays_one_through_astype():
    x = rt.ones(()).astype(rt.float32)
    vector = x[None]
    vector += 1
    assert x.item() == 2


def test_a_write_that_cannot_be_carried_back_raises():
    x, z = rt.zeros(3), rt.zeros(3, dtype=rt.complex64)
    wide, part = rt.broadcast_to(x, (2, 3)), z.imag
    for view in (wide, wide[0], x.imag):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    x += 2
    z += 3j
    assert (wide.tolist(), part.tolist()) == ([[2] * 3] * 2, [3] * 3)
    with pytest.raises(ValueError, match="without a copy"):
        rt.reshape(rt.zeros((2, 3)).T, 6, copy=False)


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_writes_to_the_parts_of_complex_numbers(run):
    def mix(z):
        z.real[1:] *= z.imag[:-1]
        z[::2].imag[...] = z.real[1]
        return z

    z = np.array([1 + 2j, 3 + 4j, complex(5, np.inf)])
    assert_equal(run(mix)(rt.asarray(z)), mix(z.copy()))
    rt.check_gradients(run(mix), [np.array([1 + 2j, 3 + 4j, 5 + 6j])], traced=False)


def test_a_view_of_host_data_is_a_tensor_of_its_own():
    source = np.zeros(4)
    square = rt.reshape(source, (2, 2))
    square[0] = 1
    assert_equal(square, [[1.0, 1], [0, 0]])
    assert not source.any()


def test_a_write_keeps_each_handle_on_its_device():
    x = rt.zeros(3, device="cpu:1")
    with rt.device("cpu:0"):
        tail = x[1:]
        x += 1
    tail += rt.ones(2)
    assert (x.tolist(), str(x.device), str(tail.device)) == ([1, 2, 2], "cpu:1", "cpu:0")


def test_a_base_does_not_keep_its_views():
    x = rt.zeros(3)
    view = weakref.ref(x[1:])
    assert view() is None


@pytest.mark.parametrize("written", ["base", "sibling"])
def test_a_write_elsewhere_does_not_cut_a_watched_view(written):
    flat = rt.asarray([1.0, 2, 3, 4])
    a, b = flat[:2], flat[2:]
    with rt.GradientTape() as tape:
        tape.watch([a, b])
        before = b.sum()
        if written == "base":
            flat[:2] = 2 * a
        else:
            a *= 2
        total = before + (a * b).sum()
    assert [g.tolist() for g in tape.gradient(total, [a, b])] == [[6, 8], [3, 5]]
