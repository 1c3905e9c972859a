"""The effects of a traced call on tensors, containers, variables and random state."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorrt_lite as rt
from tensorrt_lite._compiler import body
from tensorrt_lite.errors import PerformanceWarning
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


def vector():
    return rt.asarray([1.0, 2.0, 3.0])


def like_eager(scenario):
    """`scenario(wrap)` gives the same tensors whether `wrap` traces its function or leaves it alone."""
    actual, expected = scenario(rt.function), scenario(lambda f: f)
    assert expected
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted)


def increment(a):
    a += 1


def test_a_write_to_an_argument_reaches_the_caller_and_its_views():
    f, x = rt.function(increment), vector()
    tail, earlier = x[1:], x.copy()
    f(x)
    f(x)
    assert_equal(x, [3.0, 4.0, 5.0])
    assert_equal(tail, [4.0, 5.0])
    assert_equal(earlier, vector())
    u = rt.zeros(5)
    f(u[1:-1])
    assert_equal(u, [0.0, 1.0, 1.0, 1.0, 0.0])
    assert f.trace_count == 1


def test_a_scalar_is_rebound_and_an_array_with_no_axes_is_written():
    f, scalar, array = rt.function(increment), vector().sum(), rt.asarray(6.0)
    for x in (scalar, array, scalar, array):
        f(x)
    made = rt.function(lambda: rt.zeros(()))()
    increment(made)
    assert (scalar.item(), array.item(), made.item()) == (6, 8, 1)


def test_one_tensor_passed_twice_or_also_reached():
    def scenario(wrap):
        x, y, w = vector(), vector(), vector()

        @wrap
        def f(a, b):
            a += 1
            return b * w

        return [f(x, y), f(x, x), f(w, y), f(x, w), f(x, y), x, y, w]

    like_eager(scenario)


def test_overlapping_inputs_run_eagerly_with_a_warning():
    @rt.function
    def f(a, b):
        a += 1
        return b * 2

    u = rt.zeros(4)
    f(vector(), vector())
    with pytest.warns(PerformanceWarning, match="share memory"):
        assert_equal(f(u[:-1], u[1:]), [2.0, 2.0, 0.0])
    assert_equal(u, [1.0, 1.0, 1.0, 0.0])


def test_a_reached_tensor_is_written_even_after_it_is_replaced():
    state = types.SimpleNamespace()

    @rt.function
    def step():
        state.u += 1

    for _ in range(3):
        state.u = mine = vector()
        step()
        step()
        assert_equal(mine, [3.0, 4.0, 5.0])
    assert step.trace_count == 1


@pytest.mark.parametrize("written", ["u", "inner"])
def test_writes_travel_between_reached_views(written):
    def scenario(wrap):
        state, seen = {}, []

        @wrap
        def step():
            state[written] += 1
            return state["u"] * 2, state["inner"] * 2

        for _ in range(2):
            state["u"] = rt.zeros(5)
            state["inner"] = state["u"][1:-1]
            seen += [*step(), *step(), *state.values()]
        return seen

    like_eager(scenario)


def test_results_share_memory_as_eager_ones_do():
    def scenario(wrap):
        @wrap
        def f(a, position):
            doubled = a * 2
            return a, a[1:][:1], a[position, ...], doubled[:2], doubled[1:], a * 2, a.copy()

        seen = []
        for position in (0, 2):
            x = vector()
            results = f(x, rt.asarray(position))
            assert results[0] is x
            for result in results:
                increment(result)
            seen += results
        return seen

    like_eager(scenario)


def test_changes_to_containers_reach_the_caller():
    @rt.function
    def step(state, log):
        state["w"] = state["w"] * 2
        log.append(state["w"])
        return state

    names = ["a"]
    state = {"w": vector(), "names": names}
    for _ in range(2):
        assert step(state, log := []) is state
        assert log[0] is state["w"]
    assert state["names"] is names
    assert_equal(state["w"], vector() * 4)
    assert step.trace_count == 1


@pytest.mark.parametrize("is_passed_twice", [True, False])
def test_a_changed_container_that_is_seen_by_two_names(is_passed_twice):
    state = {"w": vector()}

    @rt.function
    def f(first, second):
        first["w"] = first["w"] * 2
        return (second or state)["w"]

    with pytest.warns(PerformanceWarning, match="share memory"):
        assert_equal(f(state, state if is_passed_twice else None), vector() * 2)
    assert_equal(state["w"], vector() * 2)


def test_a_write_to_a_read_only_argument_commits_nothing():
    count = rt.Variable(0)
    f = rt.function(lambda a: (count.assign_add(1), increment(a)))
    with pytest.raises(ValueError, match="read-only"):
        f(rt.broadcast_to(rt.ones(1), (3,)))
    assert count.item() == 0


def test_a_python_error_commits_no_variable_and_keeps_the_writes_to_tensors():
    w, v = vector(), rt.Variable(vector())

    @rt.function
    def f(a):
        for target in (a, w, v):
            increment(target)
        raise KeyError("late")

    with pytest.raises(KeyError):
        f(x := vector())
    assert [target.tolist() for target in (x, w, v)] == [[2, 3, 4], [2, 3, 4], [1, 2, 3]]


def test_an_update_happens_on_every_call():
    count = rt.Variable(0)

    @rt.function
    def step():
        count.assign_add(1)
        return "something else"

    assert [step() for _ in range(5)] == ["something else"] * 5
    assert (count.item(), step.trace_count) == (5, 1)


def test_reads_of_a_variable_are_snapshots_in_program_order():
    def scenario(wrap):
        v, other = rt.Variable(vector()), rt.Variable(vector() * 2)

        @wrap
        def f(target):
            before = rt.asarray(v)
            target.assign_add(1)
            return before, rt.asarray(v)

        return [*f(v), *f(other), *f(v), v, other]

    like_eager(scenario)


def test_a_local_variable_starts_afresh_at_each_call():
    f = rt.function(lambda a: rt.Variable(a).assign_add(1) * 2)
    for _ in range(2):
        assert_equal(f(vector()), [4.0, 6.0, 8.0])
    assert f.trace_count == 1


def test_each_call_returns_a_variable_of_its_own():
    make = rt.function(lambda a: rt.Variable(a))
    with pytest.warns(PerformanceWarning, match="makes a variable"):
        first, second = make(vector()), make(vector() * 2)
    assert_equal(first, vector())
    assert_equal(second, vector() * 2)


class Lazy:
    total = None

    def step(self, a, fails=False):
        if self.total is None:
            self.total = rt.Variable(a * 2)
        self.total.assign_add(1)
        if fails:
            raise KeyError("late")


@pytest.mark.parametrize("first", ["call", "lower", "error"])
def test_a_lazily_made_variable_is_initialised_once(first):
    model = Lazy()
    step = rt.function(model.step)
    if first == "lower":
        step.lower(vector())
    elif first == "error":
        with pytest.raises(KeyError):
            step(vector(), True)
    for _ in range(3):
        step(vector())
    assert_equal(model.total, [5.0, 7.0, 9.0])


def test_draws_for_a_lowered_variable_do_not_come_again():
    rng, model = rt.random.default_rng(0), Lazy()
    rt.function(lambda: model.step(rng.random(3))).lower()
    twin = rt.random.default_rng(0)
    assert_equal(model.total, twin.random(3) * 2)
    assert_equal(rng.random(3), twin.random(3))


@pytest.mark.parametrize("optimizer", [rt.optim.SGD, rt.optim.Adam])
def test_an_optimizer_follows_its_rate_and_its_schedule(optimizer):
    def scenario(wrap):
        w, decay, seen = rt.Variable(vector()), types.SimpleNamespace(start=0.5), []
        opt = optimizer([w], lr=0.1)
        step = wrap(lambda: opt.update([w * 2]))
        for opt.lr in (0.1, 0.2, lambda n: decay.start / (n + 1)):
            step()
            step()
            seen.append(rt.asarray(w))
        decay.start = 0.25
        step()
        assert getattr(step, "trace_count", 3) == 3
        return [*seen, w]

    like_eager(scenario)


def test_random_state_advances_as_in_eager_code():
    def scenario(wrap):
        rng = rt.random.default_rng(0)
        draw, unused = wrap(lambda: rng.random(3)), wrap(lambda: rng.random(3).shape)
        return [draw(), draw(), rng.random(3), unused() and draw()]

    like_eager(scenario)


@pytest.mark.parametrize("other_device", [None, "cpu:1"])
def test_a_failed_call_commits_nothing(other_device):
    v, count, rng = rt.Variable(vector()), rt.Variable(0, device=other_device), rt.random.default_rng(0)

    @rt.function
    def step(positions):
        count.assign_add(1)
        rng.random(3)
        v.assign(v[positions])

    with pytest.raises(IndexError, match=r"v\[positions\]"):
        step(rt.asarray([0, 1, 9]))
        rt.synchronize()
    assert count.item() == 0
    assert_equal(v, vector())
    assert_equal(rng.random(3), rt.random.default_rng(0).random(3))
    step(rt.asarray([2, 1, 0]))
    assert (count.item(), v.tolist()) == (1, [3, 2, 1])


def in_threads(work, threads=4):
    barrier = threading.Barrier(threads, timeout=60)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(start, range(threads)))


def test_concurrent_calls_trace_and_compile_once_and_lose_no_update(monkeypatch):
    built, build = [], body.Executable
    monkeypatch.setattr(body, "Executable", lambda *args: built.append(1) or build(*args))
    count = rt.Variable(0)

    @rt.function
    def step(a):
        count.assign_add(1)
        return a * 2

    results = in_threads(lambda number: [step(vector() + number) for _ in range(25)])
    for number, mine in enumerate(results):
        for result in mine:
            assert_equal(result, (vector() + number) * 2)
    assert (count.item(), step.trace_count, len(built)) == (100, 1, 1)


def test_concurrent_first_calls_make_one_variable():
    model = Lazy()
    step = rt.function(model.step)
    in_threads(lambda _: step(vector()))
    assert_equal(model.total, [6.0, 8.0, 10.0])
