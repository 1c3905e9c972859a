"""`Graph` and `Session`."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors

pytestmark = pytest.mark.usefixtures("mode")

DATA = np.array([1.0, 2.0, 3.0])


def same(actual, expected):
    assert type(actual) is np.ndarray
    np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


@pytest.fixture
def graph(mode):
    return rt.Graph()


@pytest.fixture
def x(graph):
    return graph.placeholder((3,), "float64", "x")


@pytest.fixture
def run(graph):
    with rt.Session(graph) as session:
        yield session.run


def test_fetches_are_nested_arrays_of_their_own(graph, x, run):
    outside = rt.asarray(DATA)
    with graph.as_default():
        y = x * outside
        same(run(y, {x: DATA}), DATA**2)
    outside += 1
    got = run({"y": (y, y), "x": ["x", None]}, {"x": [1, 2, 3]})
    got["y"][0][:] = 0
    same(got["y"][1], DATA**2)
    same(got["x"][0], DATA)
    assert got["x"][1] is None
    assert run([]) == []


def test_a_fed_tensor_prunes_what_lies_behind_it(graph, x, run):
    with graph:
        hidden = x * 2
        y = hidden + 1
        z = y + x
        picked = x[graph.placeholder((1,), "int64", "index")]
    same(run(y, {hidden: DATA}), DATA + 1)
    same(run(z, {hidden: DATA, x: -DATA, "index": [7]}), np.ones(3))
    with pytest.raises(errors.ArgumentError, match=r"placeholder 'x' \(float64\[3\]\), which is not fed"):
        run(z, {hidden: DATA})
    with pytest.raises(IndexError, match="picked = x"):
        run(picked, {x: DATA, "index": [7]})


def test_one_result_of_a_loop_can_be_fed_while_another_is_computed(graph, x, run):
    with graph:
        total, sums = rt.scan(lambda total, item: (total + item, total + item), 0.0, x)
        y = sums + total
    same(run(y, {x: DATA}), np.cumsum(DATA) + 6)
    same(run(y, {x: DATA, total: 10}), np.cumsum(DATA) + 10)


def test_a_placeholder_that_is_written_to_is_fed_before_the_write(graph, x, run):
    with graph:
        x[1:] += 1
    same(run(x, {x: DATA}), [1.0, 3.0, 4.0])


def test_transforms_and_control_flow_give_what_eager_code_gives(graph, x, run):
    @rt.custom_gradient
    def steep(x):
        return x * 1, lambda g: g * 4

    square = rt.function(lambda x: x * x)
    program = square.lower(rt.ones(3))

    def model(x):
        def loss(a):
            a = rt.cond(a.sum() > 0, lambda: square(a), lambda: -steep(a))
            a = rt.scan(lambda a, _: (a * x, None), a, length=2)[0]
            return rt.recompute_grad(lambda a: program(a) * a)(a).sum()

        halved = rt.while_loop(lambda a: a.max() > 1, lambda a: a / 2, x)
        return [*rt.value_and_grad(loss)(x), halved, rt.vmap(square)(x), rt.jvp(square, (x,), (x,))[1]]

    with graph:
        fetches = model(x)
    for data in (DATA, -DATA):
        for got, expected in zip(run(fetches, {x: data}), model(rt.asarray(data)), strict=True):
            same(got, expected.numpy())


def test_only_a_fetched_update_changes_a_variable(graph, x, run):
    v = rt.Variable(np.zeros(3))
    with graph.update("bump") as bump:
        v.assign_add(x)
        v *= 2
        inside = v + 0
    with graph:
        after = v + 0
    same(run(inside, {x: DATA}), 2 * DATA)
    same(run(v), np.zeros(3))
    assert run("bump", {x: DATA}) is None
    before, again, nothing = run([v, after, bump], {x: DATA})
    same(before, 2 * DATA)
    same(again, 2 * DATA)
    same(v.numpy(), 6 * DATA)
    v.assign(1)
    same(run(after), np.ones(3))
    same(run(after, {v: DATA}), DATA)
    same(run(after, {graph.name_of(v): DATA}), DATA)
    assert nothing is None


def test_a_change_that_nothing_could_fetch_is_refused(graph, x):
    v, outside, rng = rt.Variable(DATA), rt.ones(3), rt.random.default_rng(0)
    with graph:
        with pytest.raises(errors.TracingError, match=r"graph.update\(\)"):
            v.assign(x)
        with pytest.raises(errors.TracingError, match="made outside it"):
            outside += x
        with pytest.raises(errors.TracingError, match="Seed it before"):
            rng.__setstate__((1, 2, 3))
        with pytest.raises(errors.ArgumentError, match="depends on the placeholder 'x'"):
            rt.Variable(x + 1)
    same(outside.numpy(), np.ones(3))
    same(v.numpy(), DATA)


def test_updates_commit_together_or_not_at_all(graph, x, run):
    a, b = rt.Variable(1.0), rt.Variable(2.0)
    with graph.update() as first:
        a.assign(b)
    with graph.update() as second:
        b.assign(a * x[graph.placeholder((), "int64", "index")])
    with graph.update() as third:
        a.assign(0)
    with pytest.raises(IndexError):
        run([first, second], {x: DATA, "index": 5})
    with pytest.raises(errors.ArgumentError, match="'update' and 'update_2' change the same variable"):
        run([first, third])
    assert (a.item(), b.item()) == (1, 2)
    run([first, second, first], {x: DATA, "index": 2})
    assert (a.item(), b.item()) == (2, 3)


@pytest.mark.parametrize("is_made_in_update", [False, True])
def test_training_matches_eager_code(graph, x, run, is_made_in_update):
    def make():
        w = rt.Variable(rt.random.default_rng(1).normal(size=3))
        return w, rt.optim.Adam([w], lr=0.1)

    def step(w, optimizer, x):
        with rt.GradientTape() as tape:
            loss = ((w - x) ** 2).sum()
        optimizer.update(tape.gradient(loss, [w]))
        return loss

    with graph:
        made = None if is_made_in_update else make()
        with graph.update() as train:
            made = made or make()
            loss = rt.function(step)(*made, x)
    eager = make()
    for rate in (0.1, 0.1, 0.5):
        np.testing.assert_allclose(run([loss, train], {x: DATA})[0], step(*eager, DATA).item(), rtol=1e-14)
        made[1].lr = eager[1].lr = rate * 2
    np.testing.assert_allclose(run(made[0]), eager[0].numpy(), rtol=1e-14)


def test_each_run_draws_what_eager_code_would_from_the_draws_it_needs(graph, run):
    rng, twin = rt.random.default_rng(3), rt.random.default_rng(3)
    with graph:
        first = rng.random(2)
        flag = graph.placeholder((), "bool")
        maybe = rt.cond(flag, lambda: rng.random(2), lambda: rt.zeros(2))
        last = rng.random(2)
    drawn = [run(last), run(last), *run([first, last]), *run([maybe, last], {flag: True}), run(first)]
    same(run(last, {last: [0, 0]}), np.zeros(2))
    for got in [*drawn, rng.random(2).numpy()]:
        same(got, twin.random(2).numpy())


def test_ops_on_two_devices_run_together(graph, x, run):
    with graph:
        with rt.device("cpu:1"):
            other = graph.placeholder((3,), "float64")
            y = x + other
        z = y * x
    same(run(z, {x: DATA, other: rt.asarray(DATA)}), 2 * DATA**2)
    assert str(graph.node("add").device) == "cpu:1"
