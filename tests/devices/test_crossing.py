"""Plain and parallel tensors in one branch, loop or custom gradient."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._compiler import executable
from tensorrt_lite._devices.collectives import all_reduce
from tests.support import assert_close, assert_equal

ROWS = np.array([[0.3, 0.7], [-0.4, 1.1], [0.9, 0.2]])


@pytest.fixture
def parallel(monkeypatch):
    # Compiling would take most of the time, and has no part in this.
    monkeypatch.setattr(executable, "_for_cpu", lambda graph: None)
    return rt.ParallelDevice(["cpu:0", "cpu:1", "cpu:2"], timeout_secs=20)


@rt.custom_gradient
def sine(a):
    return rt.sin(a), lambda g: g * rt.cos(a)


@rt.custom_gradient
def sine_and_product(a, b):
    return (rt.sin(a), a * b), lambda g, h: (g * rt.cos(a) + h * b, h * a)


def counted(x, limit):
    return rt.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, rt.sin(s[1] * x)), (0, x))[1]


# Each takes a plain tensor, a component's row and its rank.
CASES = {
    "state passed on": lambda x, row, _: rt.scan(lambda s, _: ((s[0] * row, s[0]), None), (x, x), length=3)[0][1],
    "results of steps": lambda x, row, _: rt.scan(lambda s, _: (rt.sin(s * row), s * x), x, length=3)[1],
    "one parallel branch": lambda x, row, _: rt.cond(x[0] < 0, lambda: rt.sin(x), lambda: x * row * x),
    "plain branches": lambda x, _, rank: rt.cond(rank > 0, lambda: rt.sin(x), lambda: x * x),
    "agreed branches": lambda x, _, rank: rt.cond(rank >= 0, lambda: rt.sin(x), lambda: x * x),
    "plain state": lambda x, _, rank: counted(x, rank),
    "agreed count": lambda x, _, rank: counted(x, rank * 0 + 2),
    "custom gradient in a loop": lambda x, row, _: rt.scan(lambda s, _: (s * sine(x), None), row, length=2)[0],
    "custom gradient of both kinds": lambda x, row, _: rt.multiply(*sine_and_product(x, row * x)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_values_and_derivatives_are_the_sum_of_the_components(parallel, case):
    rows, x = parallel.pack(list(ROWS)), rt.asarray([0.5, -1.2])

    def together(x):
        return all_reduce(rt.sum(case(x, rows, parallel.device_ids))).to_device("cpu:0")

    def in_turn(x):
        return sum(rt.sum(case(x, rt.asarray(row), rt.asarray(rank))) for rank, row in enumerate(ROWS))

    for transform in (
        lambda f: f(x),
        lambda f: rt.grad(f)(x),
        lambda f: rt.vmap(rt.grad(f))(rt.stack([x, x * 2])),
        lambda f: rt.jvp(rt.grad(f), (x,), (x,))[1],
    ):
        for f in (together, rt.function(together)):
            assert_close(transform(f), transform(in_turn))


@pytest.mark.parametrize("count", [1, 3])
def test_a_jacobian_is_summed_over_the_components_whatever_its_shape(parallel, count):
    jacobian = rt.jacobian(lambda x: rt.concat([x.to_device(parallel)] * count))(rt.ones(2))
    assert_equal(jacobian, 3 * np.tile(np.eye(2), (count, 1)))


def test_unpacking_can_be_computed_again_in_a_trace(parallel):
    first = rt.recompute_grad(lambda y: rt.exp(parallel.unpack(y)[0]) ** 2)
    rows = parallel.pack(list(ROWS))
    gradient = rt.function(rt.grad(lambda x: rt.sum(first(x * rows))))(rt.ones(2))
    assert_close(gradient, 2 * ROWS[0] * np.exp(2 * ROWS[0]))


def test_a_generator_goes_on_from_the_component_that_drew_most(parallel):
    ours, alone = rt.random.default_rng(1), rt.random.default_rng(1)

    def step(s):
        return s[0] + 1, rt.cond(s[0] >= 0, ours.random, lambda: s[1])

    with parallel:
        last = rt.while_loop(lambda s: s[0] <= parallel.device_ids, step, (0, 0.0))[1]
    assert [x.item() for x in parallel.unpack(last)] == [alone.random((3,))[rank].item() for rank in range(3)]
    assert ours.random().item() == alone.random().item()
