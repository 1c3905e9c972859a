"""Writes beside many live views, and through the slices of a variable. Work is counted, and never timed."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._ops.handles import views
from tests.core.test_memory import COLUMNS, ROWS, RUNS, copies  # noqa: F401
from tests.ops.test_views import play
from tests.support import assert_close, assert_equal


@pytest.fixture
def slices(monkeypatch):
    taken = []
    monkeypatch.setattr(views.Family, "wake", lambda *args, wake=views.Family.wake: taken.append(None) or wake(*args))
    return taken


def to_each_row(u, parts, w):
    for i, row in enumerate(parts):
        row[...] = w[0] * i


def in_each_part(u, parts, w):
    for i, part in enumerate(parts):
        part += w[i]


def across_all(u, parts, w):
    for i in range(ROWS):
        u[:, i] = w[i]


@pytest.mark.parametrize("take", [list, lambda u: list(u.T)[:ROWS], lambda u: np.split(u.reshape(-1), ROWS)])
@pytest.mark.parametrize("fill", [to_each_row, in_each_part, across_all])
def test_writes_and_their_gradient_take_each_view_again_a_few_times(take, fill, slices, copies):  # noqa: F811
    random = np.random.default_rng(0)
    start, weights, (w, way) = random.random((ROWS, COLUMNS)), random.random(ROWS), random.random((2, ROWS))

    def loss(w, u):
        u = u * 1
        fill(u, parts := take(u), w)
        return sum(weight * (part * part).sum() for weight, part in zip(weights, parts, strict=True))

    assert loss(rt.asarray(w), rt.asarray(start)).item() == pytest.approx(loss(w, start))
    assert len(slices) <= 6 * ROWS and copies.count(start.size) <= 2
    slices.clear()
    slope = loss(w + 1e-100j * way, start + 0j).imag * 1e100
    assert rt.grad(loss)(w, rt.asarray(start)).numpy() @ way == pytest.approx(slope)
    assert len(slices) <= 6 * ROWS


@pytest.mark.parametrize("keeps_all", [False, True])
def test_writes_through_slices_of_slices(keeps_all, slices):
    def fill(u):
        rest, kept = u[::-1], []
        for i in range(1200 if keeps_all else 100):
            kept.append(rest if keeps_all else None)
            if not keeps_all or i == 1199:
                rest[0, :1] = i
            rest = rest[1:, ::-1]
        return rest

    ours, theirs = rt.zeros((1300, 2)), np.zeros((1300, 2))
    assert (fill(ours).tolist(), ours.tolist()) == (fill(theirs).tolist(), theirs.tolist())
    assert len(slices) < (1300 if keeps_all else 500)


def test_dormant_views_under_every_transform():
    for seed in range(6):
        start, way = np.random.default_rng(seed).random((2, 2, 3, 4))

        def handles(x, xp=rt, seed=seed):
            return play(xp, x * 1, seed, 14)

        def loss(x, xp=rt):
            return sum(xp.sin(handle + i).sum() for i, handle in enumerate(handles(x, xp)))

        expected = handles(start + 1e-100j * way, np)
        results, tangents = rt.jvp(handles, (start,), (way,))
        members = [x[1] for x in rt.vmap(handles)(np.stack([way, start]))]
        for ours in (results, members, handles(rt.asarray(start)), rt.function(handles)(start)):
            for x, theirs in zip(ours, expected, strict=True):
                np.testing.assert_allclose(x, theirs.real, atol=1e-11)
        for t, theirs in zip(tangents, expected, strict=True):
            np.testing.assert_allclose(t, theirs.imag * 1e100, atol=1e-10)
        slope = loss(start + 1e-100j * way, np).imag * 1e100
        for gradient in (rt.grad(loss), rt.grad(rt.recompute_grad(loss))):
            assert np.vdot(gradient(start).numpy(), way) == pytest.approx(slope)


def test_a_view_that_is_first_used_after_its_tape_has_closed():
    u, w = rt.ones((2, 3)), rt.Variable(3.0)
    row = u[1]
    with rt.GradientTape() as tape:
        u *= w * w
    assert tape.gradient(row, w).item() == 3 * 6


def test_a_view_that_is_first_used_after_its_forward_derivative():
    kept = []

    def double(x):
        u = x * 1
        kept.append(u[1:])
        u *= 2
        return u

    rt.jvp(double, (np.ones(3),), (np.ones(3),))
    assert kept[0].tolist() == [2, 2]


@RUNS
def test_dormant_views_from_outside_follow_traced_writes(run):
    u = rt.zeros((3, 2))
    first, hidden = u[0], {"last": u[2]}
    u += 1

    def bump(_, __):
        first[...] *= 2
        u[2] += first
        return _, hidden["last"].sum()

    step = run(lambda: rt.scan(bump, rt.zeros(()), rt.zeros(2))[1])
    assert (step().tolist(), step().tolist()) == ([6, 14], [30, 62])
    assert (first.tolist(), hidden["last"].tolist()) == ([16, 16], [31, 31])


def test_a_dormant_view_is_a_tensor_like_any():
    u = rt.zeros((2, 2))
    row, twice = u[0], rt.function(lambda x: 2 * x)
    uses = [rt.asarray, rt.real, lambda x: x.to_device(x.device), rt.function(lambda x: x)]
    for use in uses:
        u += 1
        assert use(row) is row
    for count in (10, 12):
        u += 1
        assert twice(row).tolist() == [count] * 2
    assert twice.trace_count == 1


@pytest.mark.sampled(without={"sync"})
@RUNS
def test_random_writes_through_a_slice_reach_the_variable(run, mode):
    for seed in range(1 if run is rt.function else 12):
        start = np.random.default_rng(seed).random((2, 2, 3, 4))
        variable = rt.Variable(start)
        ours = run(lambda variable=variable, seed=seed: play(rt, variable[1], seed, 12))()
        for actual, expected in zip([variable, *ours], [start, *play(np, start[1], seed, 12)], strict=True):
            np.testing.assert_allclose(actual.numpy(), expected, atol=1e-11, err_msg=str(seed))


@pytest.mark.parametrize(
    "write",
    [
        "v[0][1] = 5",
        "v[0][1:] += 5",
        "v.T[0] = 5",
        "v.reshape(-1)[3] = 5",
        "v[np.argmax(v[0])][0] = 5",
        "v.real[1] = 5",
        "row = v[1]; v += 1; row *= 2",
        "row = v[1]; v += 1; row[v[1] > 3] = 0",
        "flat = v.reshape(-1); v[0] = 9; flat[1::2][[1]] = 0",
        "a, b = v[0], v[0]; a[0] = 7; b[1] = 8",
        "for row in v: row -= row.mean()",
        "for part in np.split(v, 2, axis=1): part.fill(part.sum())",
        "np.einsum('ii->i', v)[...] = 7",
        "np.negative(v[1], out=v[0])",
        "np.ravel(v)[::-1].sort()",
    ],
)
@RUNS
def test_a_write_through_a_slice_is_numpys(write, run):
    expected, variable = np.arange(4.0).reshape(2, 2), rt.Variable(np.arange(4.0).reshape(2, 2))
    exec(write, {"v": expected, "np": np})
    exec(f"def f():\n global v\n {write}", names := {"v": variable, "np": tnp})
    run(names["f"])()
    assert_equal(variable, expected)


def test_slices_of_a_variable_go_in_and_out_of_traced_functions():
    variable = rt.Variable(np.zeros((2, 2)))
    row = rt.function(lambda i: variable[i.argmax()])(rt.arange(2))
    row[0] = 3
    variable += 1
    rt.function(lambda x: x.__imul__(2))(row)
    assert variable.tolist() == [[1, 1], [8, 2]]
    with pytest.warns(rt.errors.PerformanceWarning, match="share memory"):
        assert rt.function(lambda x: (x.fill(0), variable.sum())[1])(row) == 2
    with pytest.raises(rt.errors.TracingError, match="taken outside"):
        rt.function(lambda: row.fill(5), strict=True)()


@RUNS
def test_gradients_flow_through_a_write_to_a_slice(run):
    variable = rt.Variable(np.ones((2, 2)), trainable=False)

    def loss(x):
        row = variable[1]
        row *= x * x
        return (variable * np.array([[1, 2], [3, 4]])).sum() + row[0]

    assert run(rt.grad(loss))(rt.asarray(5.0)).item() == 10 * (3 + 4 + 1)
    assert variable.tolist() == [[1, 1], [25, 25]]


def test_threads_lose_no_write_through_their_rows(request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)

    def count(row):
        for _ in range(15):
            row += 1
            row[[0]] += 1

    for whole in (rt.zeros((12, 1000)), rt.Variable(np.zeros((12, 1000)))):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, list(whole)))
        assert (whole[:, 0] == 30).all() and (whole[:, 1:] == 15).all()


def test_an_earlier_slice_can_be_written_back():
    variable = rt.Variable([[1, 2], [3, 4]])
    before = variable[0]
    variable[0], variable[1] = variable[1], variable[0]
    variable[0] = before
    assert variable.tolist() == [[1, 2], [1, 2]]


def by_index(v):
    for i in range(ROWS):
        v[i] = i


def from_the_last_row(v):
    for i in range(1, ROWS):
        v[i] += v[i - 1]


def through_kept_rows(v):
    for i, row in enumerate(rows := list(v)):
        row[i] = len(rows)


def through_kept_columns(v):
    for i, column in enumerate([v.T[i] for i in range(ROWS)]):
        column *= i


def through_uneven_parts(v):
    for i, part in enumerate(np.array_split(v.ravel(), ROWS - 1)):
        part += i


@pytest.mark.parametrize(
    "fill", [by_index, from_the_last_row, through_kept_rows, through_kept_columns, through_uneven_parts]
)
def test_filling_a_variable_copies_it_a_few_times_and_spares_what_was_read(fill, mode, copies):  # noqa: F811
    start = np.random.default_rng(0).random((ROWS, COLUMNS))
    variable, expected = rt.Variable(start), start.copy()
    before = rt.asarray(variable)
    for target in (variable, expected):
        fill(target)
    assert_close(variable, expected)
    assert_equal(before, start)
    assert copies.count(start.size) <= 3


def test_a_bad_index_leaves_a_large_variable_as_it_was(mode):
    variable = rt.Variable(np.zeros((ROWS, COLUMNS)))
    variable[0] = 0
    with pytest.raises(IndexError):
        variable[rt.asarray([0, ROWS])] = 1
        variable.numpy()
    assert not variable.any()


@pytest.mark.parametrize("how", ["function", "lowered", "loaded"])
@pytest.mark.parametrize("take", [lambda x: x[1:], lambda x: x.T[::2], lambda x: x.reshape(-1), lambda x: x[:, 1][:2]])
def test_a_traced_function_returns_a_view_of_an_array(take, how, tmp_path):
    f = rt.function(take)
    if how != "function":
        f = f.lower(np.zeros((3, 4)))
    if how == "loaded":
        rt.save_function(tmp_path / "f", f)
        f = rt.load_function(tmp_path / "f")
    for make in (lambda x: x[:, :4].copy(), lambda x: x[:, :4]):
        ours, theirs = (make(np.arange(15.0).reshape(3, 5)) for _ in range(2))
        for view in (f(ours), take(theirs)):
            view += 100
        np.testing.assert_array_equal(ours, theirs)
