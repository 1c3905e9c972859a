"""`benchmark`, on a made-up clock that only the timed work advances."""

import threading
import time
import types

import pytest

import tensorrt_lite as rt
from tensorrt_lite._diagnosis import timing


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, calls=0)

    def work(*costs):
        clock.now += costs[min(clock.calls, len(costs) - 1)]
        clock.calls += 1

    clock.work = work
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize(
    ("costs", "calls", "text"),
    [
        ((2, 4), 3, "4.00 s a call (median; best 4.00 s; 3 timed), first call 2.00 s"),
        ((90, 60), 1, "60.00 s a call (median; best 60.00 s; 1 timed), first call 90.00 s"),
        # A second trace, as after lazy initialisation, is outvoted.
        ((0.9, 0.8, 0.03, 0.02), 3, "30 ms a call (median; best 20 ms; 3 timed), first call 900 ms"),
    ],
)
def test_the_first_call_is_apart_and_long_calls_are_few(clock, costs, calls, text):
    result = rt.benchmark(clock.work, *costs)
    assert (result.first, result.calls, clock.calls, str(result)) == (costs[0], calls, 1 + calls, text)


def test_short_calls_share_the_cost_of_a_wait(clock, monkeypatch):
    monkeypatch.setattr(timing, "synchronize", lambda: setattr(clock, "now", clock.now + 2e-5))
    result = rt.benchmark(clock.work, 3e-6)
    assert (result.median, result.best, clock.now) == pytest.approx((3e-6, 3e-6, 0.5), rel=0.02)


def test_queued_work_counts_on_every_device_and_earlier_work_does_not(clock):
    def kernel(x, cost):
        assert threading.current_thread() is not threading.main_thread()
        time.sleep(0.01)
        clock.work(cost)
        return x

    slow = rt.define_op("slow", cpu=kernel)
    with rt.Context("cpu", logical_cpus=2, inline_below=0):
        x = rt.ones(3, device="cpu:1")
        slow(x, cost=100)
        result = rt.benchmark(lambda: [slow(x, cost=1), None][1])
    assert (result.first, result.median) == (1, 1)


def test_what_would_give_a_wrong_time_is_an_error():
    async def later():
        pass

    for f in rt.ones(2), later, lambda: (yield):
        with pytest.raises(rt.errors.ArgumentTypeError, match="works when it is called"):
            rt.benchmark(f)
    with pytest.raises(rt.errors.TracingError, match="benchmark"):
        rt.function(lambda x: rt.benchmark(rt.sin, x), strict=True)(rt.ones(2))
    with pytest.raises(IndexError):
        rt.benchmark(rt.take, rt.ones(2), rt.asarray([5]))
