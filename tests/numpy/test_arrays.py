"""The drop-ins' views of NumPy and CuPy arrays."""

import array as typed
import copy
import importlib
import pickle
import re
import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.cupy as cp
import tensorrt_lite.numpy as tnp
from tensorrt_lite import errors
from tensorrt_lite._ops.handles import borrowing
from tests.core.test_memory_order import axes_in_memory
from tests.numpy.calls import CALLS
from tests.numpy.test_functions import assert_same_numbers, by_numpy, for_each, is_writable, leaves
from tests.ops.test_views import play
from tests.support import assert_close, assert_equal


def test_every_call_gives_a_view_of_an_array_where_numpy_does():
    def check(call):
        (expected, arrays), given = by_numpy(call), {name: array.copy() for name, array in call.arrays.items()}
        pairs = list(zip(leaves(call.run(tnp, given)), leaves(expected), strict=True))
        for array in (*given.values(), *arrays.values()):
            array[...] = np.flip(array)
        pairs = [(x, y) for x, y in pairs if isinstance(x, rt.Tensor) and isinstance(y, np.ndarray)]
        for ours, theirs in pairs:
            assert_close(ours, theirs, ulps=4 if ours.itemsize == 2 else 64)
        for ours, theirs in pairs:
            if any(np.shares_memory(theirs, array) for array in arrays.values()):
                assert is_writable(ours) == theirs.flags.writeable
            if theirs.flags.writeable:
                ours[...] = theirs[...] = 1
        for name, array in arrays.items():
            np.testing.assert_allclose(given[name], array, rtol=1e-3)

    for_each([call for call in CALLS if re.match(r"\w{2,}[(\[.]", call.name) and "up." not in call.name], check)


# NumPy's order follows from how it happens to compute these, or it refuses the call.
OTHERWISE = ("choose(i", "dot(q, a, b", "dot(s", "kron", "logspace(0, s", "put_along_axis(a, k", "unique(s", "unwrap")


@pytest.mark.parametrize("order", "CF")
def test_every_call_gives_numpys_order(order):
    def check(call):
        arrays = {name: array.copy(order) for name, array in call.arrays.items()}
        tensors = {name: rt.asarray(array) for name, array in arrays.items()}
        with warnings.catch_warnings(action="ignore"):
            expected, actual = call.run(np, arrays), call.run(tnp, tensors)
        assert_same_numbers([actual, *tensors.values()], [expected, *arrays.values()])
        for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
            if isinstance(ours, rt.Tensor) and isinstance(theirs, np.ndarray) and theirs.size:
                assert axes_in_memory(ours) == axes_in_memory(theirs)

    for_each([call for call in CALLS if not call.name.startswith(OTHERWISE)], check)


@pytest.mark.parametrize("lay_out", [np.copy, np.asfortranarray, lambda x: np.repeat(x, 2, 1)[::-1, ::2]])
def test_random_writes_reach_the_array(lay_out, mode):
    for seed in range(8):
        ours, theirs = (lay_out(np.random.default_rng(seed).random((2, 3, 4))) for _ in range(2))
        pairs = zip(play(tnp, tnp.asarray(ours), seed, 14), play(np, theirs, seed, 14), strict=True)
        for actual, expected in [(ours, theirs), *pairs]:
            np.testing.assert_allclose(actual, expected, atol=1e-11, err_msg=str(seed))


def test_what_was_computed_from_a_view_does_not_change_with_the_array(mode):
    array, w = np.ones(1 << 17), rt.Variable(2.0)
    view = tnp.asarray(array)
    with rt.GradientTape() as tape:
        kept = [view + 0, view.copy(), copy.copy(view), rt.Variable(view), view[[0]], view[0], tnp.array(view)]
        total = (w * view).mean()
    array[...] = 5
    assert [x.max().item() for x in kept] == [1] * len(kept)
    assert (tape.gradient(total, w).item(), view.min().item()) == (1, 5)
    assert pickle.loads(pickle.dumps(view[:2])).tolist() == [5, 5]


def test_a_view_can_be_watched_with_the_parts_that_were_taken_from_it():
    array = np.array([[1.0, 2], [3, 4]])
    view = tnp.asarray(array)
    early = view.T[1]
    with rt.GradientTape() as tape:
        tape.watch(view)
        total = (view[0] ** 2).sum() + early.sum()
        with pytest.raises(errors.GradientCutError):
            early[0] = 0
    assert tape.gradient(total, view).tolist() == [[2, 5], [0, 1]]
    assert rt.grad(lambda x: (x * x).sum())(view).tolist() == (2 * array).tolist()


@pytest.mark.parametrize(
    ("transform", "error"),
    [
        (rt.grad, errors.GradientCutError),
        (lambda f: lambda x: rt.jvp(f, (x,), (x,)), errors.GradientCutError),
        (rt.function(strict=True), errors.TracingError),
        (rt.vmap, errors.TracingError),
    ],
)
def test_a_write_that_an_array_cannot_hold_raises_unless_nobody_has_the_array(transform, error):
    def fill(target, x):
        target[1:] += x.sum()
        return target.sum()

    array = np.zeros((2, 2))
    with pytest.raises(error):
        transform(lambda x: fill(tnp.ravel(array), x))(rt.ones(2))
    assert not array.any()
    expected = transform(lambda x: fill(rt.zeros(4), x))(rt.ones(2))
    for make in (lambda: tnp.asarray(np.zeros(4)), lambda: tnp.ravel(np.zeros((2, 2)))):
        actual = transform(lambda x, make=make: fill(make(), x))(rt.ones(2))
        assert [x.tolist() for x in leaves(actual)] == [x.tolist() for x in leaves(expected)]


@pytest.mark.parametrize("take", [tnp.asarray, tnp.ravel, tnp.flip, lambda x: x[0], lambda x: tnp.split(x.T, 2)[1]])
def test_a_traced_write_through_a_view_of_an_array_argument_reaches_it(take):
    array, expected = np.ones((2, 2)), np.ones((2, 2))
    rt.function(lambda x: take(x).__setitem__(0, 5))(array)
    take(expected)[0] = 5
    assert array.tolist() == expected.tolist()
    assert_equal(rt.function(lambda x: take(x) * 2)(array), take(array) * 2)


def test_traced_functions_read_and_write_views_that_they_are_given():
    array = np.zeros(4)
    view = tnp.asarray(array)
    reached, inner = rt.function(lambda: view[1:].sum()), rt.function(lambda: tnp.ravel(array)[1:].sum())
    bump = rt.function(lambda x, y: (x.__iadd__(1), y.sum())[1])
    for count in (1, 2):
        bump(view[2:], rt.zeros(()))
        assert reached().item() == inner().item() == array.sum() == 2 * count
    assert reached.trace_count == 1
    for other in (array, tnp.asarray(array)):
        with pytest.warns(errors.PerformanceWarning, match="share memory"):
            assert rt.function(bump.__wrapped__)(view, other).item() == array.sum()


def test_other_memory_that_numpy_would_share():
    numbers, raw, record = typed.array("d", [0, 0]), bytearray(2), np.zeros(2, "i1,>f8")
    tnp.asarray(numbers)[1] = tnp.frombuffer(raw, "uint8")[1] = tnp.asarray(record["f1"], float)[::-1][0] = 7
    assert list(numbers) == list(raw) == record["f1"].tolist() == [0, 7]
    with pytest.raises(errors.ArgumentError, match="read-only"):
        tnp.asarray(np.broadcast_to(0.0, 3))[0] = 1


def test_a_part_of_a_view_is_read_and_written_without_a_look_at_the_rest(monkeypatch):
    array, sizes = np.zeros((50, 10)), []
    view, copied = tnp.asarray(array), borrowing.Borrowed._copy
    monkeypatch.setattr(borrowing.Borrowed, "_copy", lambda x: sizes.append(x.size) or copied(x))
    for i, row in enumerate(view):
        row += view[i - 1, 0] + view[rt.asarray([i - 1])][0] + 1
    assert not sizes and array[3, 5] == 15


def test_only_the_drop_in_for_numpy_shares_a_host_array():
    array = np.zeros((2, 2))
    copiers = [rt.asarray, tnp.array, cp.array, cp.asarray, cp.asanyarray, cp.ascontiguousarray, cp.asfortranarray]
    for make in (*copiers, lambda x: cp.array(x, copy=False), lambda x: cp.asarray(tnp.asarray(x))):
        make(array)[0] = 1
    assert not array.any()
    x = cp.zeros(2)
    assert cp.asarray(x) is x and tnp.may_share_memory(tnp.ravel(array), array)


def test_writes_reach_a_cupy_array(gpu):
    array = gpu.zeros((2, 3))
    view = cp.asarray(array)
    view[0] = 1
    array[1] = 2
    cp.split(array, 3, axis=1)[2][...] *= 5
    cp.ravel(array)[[0]] += 1
    assert array.get().tolist() == view.get().tolist() == [[2, 1, 5], [2, 2, 10]]
    assert_equal(rt.grad(lambda x: (x * view).sum())(rt.ones(3)), [4.0, 3, 15])


def test_the_drop_in_for_cupy_has_the_names_of_the_other():
    assert set(cp.__all__) - set(tnp.__all__) == {"asnumpy", "get_array_module"}
    assert all(hasattr(cp, name) for name in cp.__all__) and cp.ndarray is rt.Tensor
    for name in ("fft", "linalg", "random", "testing"):
        assert importlib.import_module(f"tensorrt_lite.cupy.{name}").__all__ == getattr(tnp, name).__all__
    assert cp.linalg.norm(cp.asarray([3, 4])).get() == 5
    with pytest.raises(AttributeError, match="synchronize"):
        cp.cuda  # noqa: B018


@pytest.mark.parametrize("take", [tnp.asarray, tnp.ravel, lambda a: tnp.reshape(a, (1, 3))[0]])
def test_an_array_that_a_traced_function_makes_is_new_at_each_call(take):
    def directly(x):
        total = take(np.ones(3))
        total += x
        return total

    def in_a_loop(x):
        total = take(np.ones(3))
        rt.scan(lambda state, row: (state, total.__iadd__(row)), 0.0, x[None])
        return total

    inputs = np.random.default_rng(0).normal(size=(3, 3))
    for traced in map(rt.function, (directly, in_a_loop)):
        assert_close(rt.stack([traced(x) for x in inputs]), inputs + 1)
        assert traced.trace_count == 1
