"""`vmap` against a loop. `tests/ops/test_rules.py` does so for each op."""

from collections import namedtuple

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.ops.test_views import play
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

RUNS = pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
Pair = namedtuple("Pair", "left right")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def test_axes_are_nested_as_arguments_and_results():
    x, y, z = noise(4, 3), noise(3, 4, seed=1), noise(3, seed=2)

    def f(pair, table, label, scale):
        return {"sum": (pair.left + pair.right + table["z"]) * scale, "shared": (table["z"], len(label))}

    axes = [Pair(0, -1), {"z": None}, None]
    result = rt.vmap(f, axes, {"sum": 1, "shared": (None, 0)})(Pair(x, y), {"z": z}, "ab", scale=np.arange(4))
    assert_close(result["sum"], (x.T + y + z[:, None]) * np.arange(4))
    assert_equal(result["shared"][0], z)
    assert result["shared"][1].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda x: rt.vmap(rt.add)(x, x.T), errors.ShapeError, r"2 in args\[0\] and 3 in args\[1\]"),
        (lambda x: rt.vmap(rt.add)(x, 1.0), errors.AxisError, r"args\[1\]"),
        (lambda x: rt.vmap(rt.sin, None)(x), errors.ArgumentError, "no argument is mapped"),
        (lambda x: rt.vmap(rt.sin, (0, 0))(x), errors.ArgumentError, "in_axes"),
        (lambda x: rt.vmap(rt.sin, 0, None)(x), errors.ArgumentError, "depends on a mapped"),
        (lambda x: rt.vmap(rt.sin, 0, 2)(x), errors.AxisError, "result"),
        (lambda x: rt.vmap(rt.sin, randomness="diferent"), errors.ArgumentError, "different"),
        (lambda x: rt.vmap(lambda row: row + rt.ones(2))(x), errors.ShapeError, r"\(3,\) and \(2,\)"),
        (lambda x: rt.vmap(lambda row: row[row > 0])(x), TypeError, "under vmap"),
        (lambda x: rt.vmap(lambda row: row if row.sum() > 0 else -row)(x), TypeError, "use where"),
        (lambda x: rt.vmap(rt.Variable(0.0).assign_add)(x[0]), TypeError, "variable"),
        (lambda x: rt.vmap(lambda row: row * rt.random.default_rng(0).random())(x), TypeError, "randomness="),
    ],
)
def test_misuse_is_explained(call, kind, text):
    with pytest.raises(kind, match=text):
        call(rt.ones((2, 3)))


@RUNS
def test_a_value_that_escapes_raises_when_it_is_used(run):
    kept = []
    rt.vmap(lambda row: kept.append(row * 2) or row)(rt.ones((2, 3)))
    with pytest.raises(TypeError, match="outside the call that mapped it"):
        run(lambda x: x + 1)(kept[0])


def test_writes_stay_inside_and_results_are_tensors_of_their_own():
    def f(row, shared):
        row[0], shared[1] = 5, row[1]
        return row, shared

    x, shared = rt.ones((2, 2)), rt.zeros(2)
    rows, copies = rt.vmap(f, (0, None))(x, shared)
    same, repeated = rt.vmap(lambda row: (row, shared))(x)
    same[...], repeated[0] = 7, 8
    assert (rows.tolist(), copies.tolist(), repeated.tolist()) == ([[5, 1]] * 2, [[0, 1]] * 2, [[8, 8], [0, 0]])
    assert (x.tolist(), shared.tolist()) == ([[1, 1]] * 2, [0, 0])


@pytest.mark.sampled(without={"sync"})
def test_random_writes_through_views_under_vmap():
    for seed in range(15):
        starts = np.random.default_rng(seed).random((2, 2, 3, 4))
        expected = zip(*[play(np, start.copy(), seed, 12) for start in starts], strict=True)
        for actual, wanted in zip(rt.vmap(lambda x, seed=seed: play(rt, x, seed, 12))(starts), expected, strict=True):
            np.testing.assert_allclose(actual.numpy(), np.stack(wanted), rtol=0, atol=1e-11)


@RUNS
def test_nested_maps_and_closures(run):
    a, b = noise(3, 2), noise(4, 2, seed=1)
    distances = rt.vmap(lambda x: rt.vmap(run(lambda y: ((x - y) ** 2).sum()))(b))(a)
    assert_close(distances, ((a[:, None] - b) ** 2).sum(-1))


@pytest.mark.parametrize("where", ["nowhere", "inside", "between", "outside"])
def test_gradients_for_each_example(where):
    x, labels, w = noise(5, 3), np.array([0, 1, 3, 3, 2]), rt.Variable(noise(3, 4, seed=1))
    inside, between, outside = (
        rt.function if where == name else lambda f: f for name in ("inside", "between", "outside")
    )

    def loss(w, x, label):
        return -rt.nn.log_softmax(rt.tanh(x @ w))[label]

    expected = rt.stack([rt.grad(loss)(w, *example) for example in zip(x, labels, strict=True)])
    each = outside(rt.vmap(between(rt.grad(inside(loss))), (None, 0, 0)))
    assert_close(each(w, x, labels), expected)
    total = outside(rt.grad(lambda w: between(rt.vmap(inside(loss), (None, 0, 0)))(w, x, labels).sum()))
    assert_close(total(w), expected.sum(0))


def test_a_bad_index_in_any_member_is_an_error():
    with pytest.raises(IndexError, match="Index 3"):
        rt.vmap(lambda row, i: row[i])(rt.ones((2, 3)), np.array([0, 3])).numpy()


@RUNS
def test_a_custom_gradient_survives(run):
    @rt.custom_gradient
    def scaled(x, shared):
        y = rt.exp(x)
        return y * shared, lambda g: (2 * g * y, (g * y).sum() * 3)

    x = noise(2, 3)
    by_x, by_shared = rt.grad(lambda x, s: rt.vmap(run(scaled), (0, None))(x, s).sum(), (0, 1))(x, 7.0)
    assert_close(by_x, 2 * np.exp(x))
    assert_close(by_shared, 3 * np.exp(x).sum())
    traced = rt.function(lambda x: rt.vmap(scaled, (0, None))(x, rt.asarray(7.0)).sum())
    assert_close(rt.grad(lambda x: rt.grad(traced)(x).sum())(x), 2 * np.exp(x))


@RUNS
def test_randomness(run):
    def draws(randomness, seed=0):
        rng = rt.random.default_rng(seed)
        mapped = rt.vmap(rt.vmap(run(lambda x: rng.random(2)), randomness=randomness[1]), randomness=randomness[0])
        return mapped(rt.zeros((3, 4))), rng.random()

    def plain(*shape):
        rng = rt.random.default_rng(0)
        return rt.broadcast_to(rng.random(shape), (3, 4, 2)), rng.random()

    for randomness, shape in [
        (("different", "different"), (3, 4, 2)),
        (("same", "different"), (4, 2)),
        (("different", "same"), (3, 1, 2)),
        (("same", "same"), (2,)),
    ]:
        for actual, expected in zip(draws(randomness), plain(*shape), strict=True):
            assert_equal(actual, expected)


def test_a_shared_update_happens_once():
    calls = rt.Variable(0)
    rt.vmap(lambda x: x * calls.assign_add(1))(rt.ones(3))
    assert calls == 1


def test_results_lie_where_their_ops_ran():
    moved = rt.vmap(rt.function(lambda row: row.to_device("cpu:1") * 2))(rt.ones((2, 3)))
    assert (str(moved.device), moved.tolist()) == ("cpu:1", [[2] * 3] * 2)


def test_a_mapped_tensor_can_be_written_to_inside_a_traced_function():
    def f(x):
        y, total = x * 2, x.sum()
        y[::-1][0] *= x[0]
        x[0] = 1
        total += 1
        return x + y + total

    rows = rt.asarray([[1.0, 2.0], [3.0, 4.0]])
    assert rt.function(rt.vmap(f))(rows).tolist() == [[7, 10], [15, 36]]
    assert rt.function(rt.vmap(rt.vmap(f)))(rows[None]).tolist() == [[[7, 10], [15, 36]]]
