"""What is kept, copied and overwritten. The tests count bytes and buffers, and never time."""

import gc
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._compiler.passes import donation as in_place_pass
from tensorrt_lite._core import overwriting
from tensorrt_lite._ops.indexing import subscripts
from tests.ops.test_indexing import random_slice
from tests.ops.test_views import play
from tests.support import assert_close, assert_equal

ROWS, COLUMNS = 64, 256
RUNS = pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the arrays that ops have copied in order to change a part of them."""
    sizes = []
    for op in rt._core.op.REGISTRY.values():
        if isinstance(op, overwriting.Overwriting):

            def counting(xp, x, *others, kernel=op.kernel, **params):
                sizes.append(x.size)
                return kernel(xp, x, *others, **params)

            monkeypatch.setattr(op, "kernel", counting)

    def generated(source, target, copy_of=in_place_pass.copy_of):
        sizes.append(source.size)
        return copy_of(source, target)

    monkeypatch.setattr(in_place_pass, "copy_of", generated)
    return sizes


@pytest.fixture
def reuse_everything(monkeypatch):
    monkeypatch.setattr(overwriting, "MIN_REUSED_SIZE", 0)


def by_rows(xp, u, w):
    for i in range(1, 12):
        u[i] = xp.sin(u[i - 1] * w)


def by_elements(xp, u, w):
    previous = u[0, 0]
    for i in range(1, 12):
        u[0, i] = previous * w[i]
        previous = u[0, i]


def in_place(xp, u, w):
    first = u[0]
    for i in range(1, 12):
        u[i] += first * w
        u[i + 20] = first


def through_views(xp, u, w):
    inner, flat = u[1:-1].T, u.reshape(-1)
    for i in range(12):
        inner[:, i] = w * i
        u[i][3] = w[i]
        flat[i * 300 : i * 300 + COLUMNS] = w


def at_indices(xp, u, w):
    for i in range(12):
        u[[i, i + 20, i]] = w * i
        u[:, xp.asarray(i)] = w[i]


def by_numpys_functions(xp, u, w):
    for i in range(12):
        np.put(u, [i * 300, 5], w[i : i + 2])
        np.put_along_axis(u, np.full((1, COLUMNS), i + 30), w, 0)


FILLS = [by_numpys_functions, by_rows, by_elements, in_place, through_views, at_indices]


def filled(fill, xp, start, w):
    u = start * 1
    fill(xp, u, w)
    return u


@pytest.mark.sampled(4)
@RUNS
@pytest.mark.parametrize("fill", FILLS, ids=lambda fill: fill.__name__)
def test_filling_an_array_copies_it_a_few_times_at_most(fill, run, mode, copies):
    random = np.random.default_rng(0)
    start, w, weights, direction = (random.random(shape) for shape in [(ROWS, COLUMNS), COLUMNS] * 2)
    weights, direction = random.random((ROWS, COLUMNS)), random.random(COLUMNS)
    assert_close(
        run(lambda start, w: filled(fill, rt, start, w))(rt.asarray(start), rt.asarray(w)), filled(fill, np, start, w)
    )
    assert copies.count(ROWS * COLUMNS) <= 2
    copies.clear()
    gradient = run(rt.grad(lambda w, start: (filled(fill, rt, start, w) * weights).sum()))(w, rt.asarray(start)).numpy()
    slope = (filled(fill, np, start + 0j, w + 1e-100j * direction) * weights).sum().imag * 1e100
    assert gradient @ direction == pytest.approx(slope)
    assert copies.count(ROWS * COLUMNS) <= 4


@RUNS
@pytest.mark.parametrize("dtype", ["float64", "float16", "complex64"])
def test_lookups_share_one_table_for_their_gradient(run, dtype, mode, copies):
    rows = np.random.default_rng(0).integers(0, ROWS, (12, 5))

    def loss(table):
        return sum(table[row].real.sum() + table[:, row].real.sum() + table[int(row[0])].real.sum() for row in rows)

    counts = np.bincount(rows.ravel(), minlength=COLUMNS)
    expected = (counts[:ROWS] + np.bincount(rows[:, 0], minlength=ROWS))[:, None] + counts
    assert_equal(run(rt.grad(loss))(rt.zeros((ROWS, COLUMNS), dtype=dtype)), expected.astype(dtype))
    assert len(copies) <= 1


def kept_by_a_tape(x):
    with rt.GradientTape() as tape:
        tape.watch(scale := rt.ones(()))
        y = x * scale
    return lambda: tape.gradient(y, scale) / x.size


HOLDERS = {
    "copy": lambda x: x.copy().mean,
    "stop_gradient": lambda x: rt.stop_gradient(x).mean,
    "copy of a view": lambda x: x.T[::2].copy().mean,
    "broadcast": lambda x: rt.broadcast_to(x, (2, *x.shape)).copy().mean,
    "shared array": lambda x: x.numpy(copy=False)[:1].mean,
    "dlpack": lambda x: np.from_dlpack(x, device="cpu").mean,
    "variable": lambda x: rt.Variable(x).mean,
    "queued op": lambda x: (x + 0).mean,
    "traced identity": lambda x: rt.function(lambda x: x.copy())(x).mean,
    "tape": kept_by_a_tape,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_write_never_reaches_what_else_holds_the_buffer(holder, mode):
    x = rt.zeros((ROWS, COLUMNS))
    x[0] = 0
    read = HOLDERS[holder](x)
    x[0] = 1
    x[[1]] = 1
    assert (float(read()), x.sum().item()) == (0, 2 * COLUMNS)


def test_a_write_never_reaches_an_array_that_is_shared_on_request(gpu):
    host, device = np.zeros((ROWS, COLUMNS)), gpu.zeros((ROWS, COLUMNS))
    ours = rt.zeros((ROWS, COLUMNS))
    lent = ours.cupy(copy=False)
    for x in (rt.asarray(host, device="cpu", copy=False), rt.from_dlpack(host), rt.asarray(device, copy=False), ours):
        x[0] = 1
        assert x.sum() == COLUMNS
    assert not host.any() and not device.get().any() and not lent.get().any()


def test_an_output_that_a_rule_reads_is_not_overwritten(mode):
    def loss(x):
        y = rt.exp(x)
        y[1] = 0
        y.reshape(-1)[100:400] *= 2
        return y.sum()

    expected = np.ones((ROWS, COLUMNS))
    expected[1] = 0
    expected.reshape(-1)[100:400] *= 2
    assert_equal(rt.grad(loss)(rt.zeros((ROWS, COLUMNS))), expected)


@pytest.mark.sampled(6, without={"sync"})
@RUNS
def test_random_writes_and_their_gradients_when_every_buffer_is_reused(run, mode, reuse_everything):
    for seed in range(8 if run is rt.function else 40):
        start, direction = np.random.default_rng(seed).random((2, 2, 3, 4))

        def loss(xp, x, seed=seed):
            handles = play(xp, x * 1, seed, 16)
            return sum(xp.sin(handle + i).sum() for i, handle in enumerate(handles)), handles

        gradient, handles = run(rt.grad(lambda x: loss(rt, x), has_aux=True))(rt.asarray(start))
        alone = run(lambda x: loss(rt, x)[1])(rt.asarray(start))
        for with_tape, without, expected in zip(handles, alone, loss(np, start)[1], strict=True):
            for actual in (with_tape, without):
                np.testing.assert_allclose(
                    actual.numpy(), expected, rtol=1e-12, atol=1e-12, strict=True, err_msg=str(seed)
                )
        slope = loss(np, start + 1e-100j * direction)[0].imag * 1e100
        assert np.vdot(gradient.numpy(), direction) == pytest.approx(slope, rel=1e-9)


def test_a_layout_is_found_as_a_window_or_not_at_all():
    found = 0
    for seed in range(2000):
        random = np.random.default_rng(seed)
        shape = tuple(random.integers(1, 6, random.integers(1, 4)).tolist())
        view = base = np.arange(np.prod(shape)).reshape(shape)
        for _ in range(2):
            view = view.reshape(-1) if view.flags.c_contiguous and random.random() < 0.3 else view
            view = view[tuple(random_slice(random, n) for n in view.shape)].transpose(random.permutation(view.ndim))
        if view.size:
            axes = tuple(rt._base.layout.Axis(n, step // 8) for n, step in zip(view.shape, view.strides, strict=True))
            if (answer := Layout(axes, int(view.flat[0])).as_window(Layout.dense(shape))) is not None:
                window = base[np.ix_(*[start + step * np.arange(count) for start, count, step in answer[0]])]
                np.testing.assert_array_equal(window.squeeze(), view.squeeze().transpose(answer[1]))
                found += 1
    assert found > 300


def test_a_few_elements_of_a_large_view_are_reached_without_a_copy_of_it(mode, monkeypatch):
    sizes = []
    for op in (rt._core.op.REGISTRY["update_slice"], rt._core.op.REGISTRY["add_to_slice"]):
        monkeypatch.setattr(op, "overwrite", lambda xp, x, new, window: sizes.append(new.size))

    def loss(x):
        u = x * 1
        for i in range(3):
            u[[i, i + 9], 1:] = 2 * x[[i, i + 20], :-1]
        return u.sum()

    assert rt.grad(loss)(rt.zeros((ROWS, COLUMNS)))[[0, 9, 20, 30], 5].tolist() == [2, 0, 3, 1]
    assert not sizes


def test_elements_that_are_named_on_every_axis_are_those_that_numpy_picks(mode, reuse_everything, monkeypatch):
    monkeypatch.setattr(subscripts, "_SPARSE", 1)
    start = np.arange(360.0).reshape(4, 5, 3, 6)
    for seed in range(120):
        random, key = np.random.default_rng(seed), []
        for length in start.shape:
            kinds = [random_slice(random, length), -2, random.integers(-length, length, [2, (2, 1)][seed % 2])]
            key += [None] * (random.random() < 0.2) + [kinds[random.integers(3)]]
        key, expected, x = tuple(key), start.copy(), rt.asarray(start)
        assert_equal(x[key], start[key])
        new = random.random(start[key].shape)
        for target in (expected, x):
            target[key] = new
            np.add.at(target, key, new)
        assert_close(x, expected)


@pytest.mark.parametrize(
    "place",
    [
        lambda x, row: (x, row),
        lambda x, row: (x, ([row], slice(None, None, -1))),
        lambda x, row: (x.reshape(-1), np.arange(2000) + 2000 * row),
        lambda x, row: (x, np.arange(4) == row),
    ],
    ids=["row", "list and slice", "reshaped", "mask"],
)
def test_threads_that_write_to_parts_of_one_tensor_lose_nothing(place, request):
    x, interval = rt.zeros((4, 2000)), sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)

    def count(row):
        for _ in range(100):
            target, key = place(x, row)
            target[key] = x[row, 0] + 1

    threads = [threading.Thread(target=count, args=(row,)) for row in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (x == 100).all()


def peak_bytes(call):
    gc.collect()
    tracemalloc.start()
    try:
        rt.synchronize(call())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def deep(keep):
    def block(x):
        for _ in range(8):
            x = rt.sin(x @ rt.eye(64))
        return x

    def loss(x):
        for _ in range(8):
            x = keep(block)(x)
        return x.sum()

    return rt.grad(loss)


def test_recompute_grad_keeps_a_block_at_a_time():
    x = rt.ones((2048, 64))
    with rt.Context("cpu", execution="sync"):
        assert peak_bytes(lambda: deep(rt.recompute_grad)(x)) < peak_bytes(lambda: deep(lambda f: f)(x)) / 2.5


def test_recompute_grad_shrinks_the_workspace_of_a_traced_gradient():
    def workspace(keep):
        f, x = rt.function(deep(keep)), rt.ones((2048, 64))
        rt.synchronize(f(x))
        return f.lower(x)._routine.runner.stages[0].executable._compiled._plan.workspace_bytes

    assert workspace(rt.recompute_grad) < workspace(lambda f: f) / 2.5


def test_a_variable_that_a_tape_follows_is_filled_in_its_own_buffer():
    v, x, buffers = rt.Variable(np.zeros(ROWS * COLUMNS)), rt.asarray(1.5), set()
    with rt.GradientTape() as tape:
        tape.watch(x)
        for i in range(1, 6):
            v[i] = v[i - 1] * 2 + x
            buffers.add(v._value.result().ctypes.data)
        y = v[5]
    assert len(buffers) == 1 and y.item() == 31 * 1.5 and tape.gradient(y, x).item() == 31


@pytest.mark.parametrize(
    "call",
    [
        lambda: rt.random.default_rng(0).spawn(10**12),
        lambda: rt.zeros((10**12, 0)).tolist(),
        lambda: rt.broadcast_to(rt.ones(1), (10**6, 10**6)).tolist(),
        lambda: np.array_split(rt.ones(3), 10**12),
    ],
)
def test_more_objects_than_memory_holds_are_refused_at_once(call):
    with pytest.raises(rt.errors.OutOfMemoryError, match="Ask for fewer"):
        call()
