"""A tensor has the memory order that NumPy would give it, so the same reshapes are views and sums are as accurate."""

import copy
import pickle

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._ops.handles.views import layout_of
from tests.core.test_memory import RUNS
from tests.ops.test_views import random_view


def axes_in_memory(x):
    steps = x.strides if isinstance(x, np.ndarray) else [axis.stride for axis in layout_of(x).axes]
    return [axis for axis in np.argsort(-np.abs(steps), kind="stable") if x.shape[axis] > 1]


def random_result(random, shape):
    """A function of (library, array) that makes a new array."""
    axis, turn = int(random.integers(len(shape))), random.permutation(len(shape))
    order = "CFAK"[random.integers(4)]
    other = random.random(np.take(shape, turn)).transpose(np.argsort(turn))
    options = [
        lambda xp, x: x + 1,
        lambda xp, x: x * other,
        lambda xp, x: xp.where(other > 0.5, xp.broadcast_to(x.sum(axis, keepdims=True), shape), x),
        lambda xp, x: x.copy(order),
        lambda xp, x: x.astype(x.dtype, order),
        lambda xp, x: xp.ones_like(x, order=order),
        lambda xp, x: xp.asarray(x, order=order),
        lambda xp, x: x.ravel(order),
        lambda xp, x: x.reshape(shape[::-1], order=order.replace("K", "C")),
        lambda xp, x: x.mean(axis)[..., None],
        lambda xp, x: x.cumsum(axis),
        lambda xp, x: xp.concatenate([x, x], axis),
        lambda xp, x: xp.stack([x, other], axis),
        lambda xp, x: xp.roll(x, 1, axis),
        lambda xp, x: xp.sort(x, axis),
        lambda xp, x: x[(*[slice(None)] * axis, [0, -1])],
        lambda xp, x: xp.pad(x, 1),
        lambda xp, x: xp.einsum(x, list(range(len(shape))), x, list(range(len(shape))), turn.tolist()),
    ]
    return options[random.integers(len(options))]


def play(xp, x, seed):
    """Make views and new arrays at random, and write through a reshape of each. Returns them all."""
    random, handles = np.random.default_rng(seed), [x]
    for step in range(8):
        source = handles[random.integers(len(handles))]
        is_view = random.random() < 0.5 or not source.shape or not source.size
        handles.append((random_view if is_view else random_result)(random, source.shape)(xp, source))
        if handles[-1].shape:
            handles[-1].reshape(-1)[:1] = step + 2
    return handles


def random_start(seed):
    random = np.random.default_rng(seed)
    return random.random((3, 4, 2)).transpose(random.permutation(3))


def assert_alike(ours, theirs, seed):
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-11, strict=True, err_msg=str(seed))


def test_random_reshapes_are_views_where_numpys_are(mode):
    for seed in range(40):
        assert_alike(play(tnp, rt.asarray(random_start(seed)), seed), play(np, random_start(seed), seed), seed)


def test_traced_reshapes_are_views_where_numpys_are():
    for seed in range(5):
        f = rt.function(lambda x, seed=seed: play(tnp, x, seed))
        for part in (np.s_[...], np.s_[:, ::-1]):
            x, array = rt.asarray(random_start(seed)), random_start(seed)
            ours, theirs = [x, *f(x[part])], [array, *play(np, array[part], seed)]
            for handle in (ours[-1], theirs[-1]):
                handle.reshape(-1)[-1:] = -1
            assert_alike(ours, theirs, seed)


def test_a_trace_is_not_used_for_an_argument_that_reshapes_otherwise():
    clear = rt.function(lambda x: x.reshape(-1).fill(0))
    for take in (lambda x: x[:, :2], lambda x: x.reshape(4, 2)[:2], lambda x: x.reshape(4, 2)[:2].T) * 2:
        ours, theirs = rt.ones((2, 4)), np.ones((2, 4))
        clear(take(ours))
        clear.__wrapped__(take(theirs))
        assert ours.tolist() == theirs.tolist()
    # Two of the three come to one program.
    assert clear.trace_count == 2


KEEPERS = {
    "variable": rt.Variable,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "stop_gradient": rt.stop_gradient,
    "function": rt.function(lambda x: x + 1),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_the_order_is_kept_by(name):
    assert axes_in_memory(KEEPERS[name](rt.zeros((2, 3)).T)) == [1, 0]


SUMS = {
    "columns": lambda xp, x: x.sum(0),
    "rows of a transpose": lambda xp, x: x.T.sum(1),
    "rows of a copy": lambda xp, x: x.T.copy().sum(1),
    "after an op": lambda xp, x: (x * 1).mean(0),
    "two axes": lambda xp, x: x.reshape(2, -1, 3, order="F").sum((0, 1)),
    "with gaps in the data": lambda xp, x: xp.nanmean(x, 0),
    "spread": lambda xp, x: xp.std(x + np.resize(np.float32([1, -1]), len(x))[:, None], 0),
}


@RUNS
@pytest.mark.parametrize("name", SUMS)
def test_sums_are_as_accurate_as_numpys(name, run):
    data, total = np.full((3, 1 << 15), 100.1, np.float32).T, SUMS[name]
    exact = total(np, data.astype(float))
    numpys = np.abs(total(np, data) / exact - 1).max()
    for given in (rt.asarray(data), rt.asarray(data.T).T, tnp.asarray(data)):
        ours = np.abs(run(lambda x: total(tnp, x))(given).numpy() / exact - 1).max()
        assert ours <= max(numpys, 4 * np.finfo(np.float32).eps)


def test_eager_sums_on_a_gpu_follow_the_order(gpu):
    for name in SUMS:
        test_sums_are_as_accurate_as_numpys(name, lambda f: f)


def test_a_traced_sum_down_the_columns_of_a_transposed_array():
    data = np.full((256, 256), 0.1, np.float32)
    total = rt.function(lambda x: x.T.sum(axis=0))(data)
    np.testing.assert_allclose(total.numpy(), 256 * float(data[0, 0]), rtol=4 * np.finfo(np.float32).eps)


@RUNS
def test_sums_keep_their_accuracy_under_transforms(run):
    data = np.full((2, 3, 1 << 15), 100.1, np.float32).transpose(0, 2, 1)
    means = [
        run(rt.vmap(lambda x: x.mean(0)))(data),
        run(lambda x: rt.grad(lambda x: (x.sum(), x.mean(1)), has_aux=True)(x)[1])(data),
        *run(lambda x: rt.jvp(lambda x: x.mean(1), (x,), (x,)))(data),
        run(lambda x: rt.scan(lambda _, row: (None, row.mean(0)), None, x)[1])(data),
        run(lambda x: rt.scan(lambda x, _: (x * 1, x.mean(1)), x, length=1)[1])(data),
        run(lambda x: rt.cond(x.sum() > 0, rt.abs, rt.negative, x).mean(1))(data),
        run(lambda x: rt.while_loop(lambda x: x.sum() < 0, rt.negative, -x).mean(1))(data),
    ]
    for mean in means:
        np.testing.assert_allclose(mean.numpy(), data[0, 0, 0], rtol=4 * np.finfo(np.float32).eps)


COMPOSITES = {
    "kron": lambda xp, x: xp.kron(x, 2.0),
    "kron of a row": lambda xp, x: xp.kron(x[0], x),
    "choose": lambda xp, x: xp.choose((x > 0.5).astype(int), [x, x + 1]),
    "logspace": lambda xp, x: xp.logspace(0, 1, 3, base=x + 1),
    "unwrap": lambda xp, x: xp.unwrap(x * 9, axis=0),
    "unique": lambda xp, x: xp.unique(x, axis=1),
    "dot": lambda xp, x: xp.dot(x, 2.0),
    "inner": lambda xp, x: xp.inner(2, (x * 9).astype(int)),
}


@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.parametrize("turn", [(1, 0), (0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_composites_give_numpys_order(name, turn):
    x = np.random.default_rng(0).random((2, 3, 4)[: len(turn)]).transpose(turn)
    ours, theirs = COMPOSITES[name](tnp, rt.asarray(x)), COMPOSITES[name](np, x)
    np.testing.assert_allclose(ours.numpy(), theirs)
    assert axes_in_memory(ours) == axes_in_memory(theirs)


def test_the_spread_of_long_columns_has_numpys_value_order_and_slope():
    x = np.asfortranarray(np.random.default_rng(0).normal(size=(4000, 2, 3)))
    spread = rt.std(rt.asarray(x), axis=0)
    np.testing.assert_allclose(spread.numpy(), x.std(0))
    assert axes_in_memory(spread) == axes_in_memory(x.std(0))
    np.testing.assert_allclose(rt.grad(lambda x: rt.var(x, axis=0).sum())(x).numpy(), (x - x.mean(0)) / 2000)
