"""The queues. Order is proved with events, never with the clock."""

import asyncio
import functools
import gc
import sys
import threading
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import executor, failures
from tensorrt_lite.errors import CancelledError, KernelError
from tests.support import assert_equal
from tests.support.gates import PATIENCE, Gate, hook, on_wait

eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "traced"])


def configure(**changes):
    rt.set_default_context(rt.Context(**{"device": "cpu:0", "logical_cpus": 2, "inline_below": 0, **changes}))


@pytest.fixture(autouse=True)
def everything_is_queued(default_context):
    configure()


def made(size=1, device="cpu:0"):
    tensor = rt.ones(size, device=device)
    rt.synchronize()
    return tensor


def thread_of(x):
    threads = []
    hook(lambda: threads.append(threading.current_thread().name), x).numpy()
    return threads[0]


def test_a_call_returns_at_once_and_ops_run_in_the_order_of_their_calls():
    x, order = made(3), []
    with Gate() as gate:
        result = gate.hold(x).sum() > 0
        for number in range(20):
            hook(functools.partial(order.append, number), x)
        assert (result.shape, result.dtype, result.is_ready(), order) == ((), rt.bool, False, [])
    rt.synchronize()
    assert order == list(range(20))
    assert result.is_ready()


@pytest.mark.parametrize("names", [("cpu:0", "cpu:1"), ("cpu:0", "gpu:0"), ("gpu:0", "gpu:1")])
def test_two_devices_work_at_the_same_time_as_the_caller(cupy, names):
    # Nobody passes the barrier until both kernels and the caller are all inside it.
    meeting = threading.Barrier(3, timeout=PATIENCE)
    results = [hook(meeting.wait, x) for x in [made(2, name) for name in names]]
    meeting.wait()
    assert_equal(results[0] + results[1], [2.0, 2.0])


def test_an_op_waits_for_its_input_on_another_device():
    with Gate() as gate:
        result = gate.hold(rt.ones(1)).to_device("cpu:1") + 1
        assert not result.is_ready()
    assert_equal(result, [2.0])


def test_a_small_op_runs_on_its_caller_unless_the_queue_is_busy():
    configure(inline_below=4)
    small, large, elsewhere, caller = made(3), made(4), made(3, "cpu:1"), threading.current_thread().name
    assert [thread_of(x) for x in (small, large, small)] == [caller, "executor cpu:0", caller]
    with Gate() as gate:
        gate.hold(large)
        assert not any(result.is_ready() for result in (small + small, small + 1, -small, small.sum()))
        assert thread_of(elsewhere) == caller


def test_an_op_that_is_called_from_a_kernel_runs_inline():
    x, results = made(), []
    hook(lambda: results.append((x + 1).item()), x).numpy()
    assert results == [2.0]


@pytest.mark.parametrize("bound", ["ops", "bytes"])
def test_a_full_queue_holds_up_the_caller(monkeypatch, bound):
    x, calls, waited_at = made(100), [], []
    if bound == "ops":
        configure(max_in_flight=4)
    else:
        monkeypatch.setattr(executor, "MAX_BYTES_IN_FLIGHT", 4 * 2 * 800)
    with Gate() as gate, on_wait(lambda: (waited_at.append(len(calls)), gate.open())):
        calls.append(gate.hold(x))
        for _ in range(6):
            calls.append(-x)
    assert waited_at[0] == 4
    assert_equal(calls[-1], np.full(100, -1.0))


def test_an_op_that_is_larger_than_the_bound_still_runs(monkeypatch):
    monkeypatch.setattr(executor, "MAX_BYTES_IN_FLIGHT", 1)
    assert (rt.ones(100) + 1).sum().item() == 200


def test_the_backward_pass_is_queued_where_the_forward_op_ran():
    x, threads = made(2), []

    def note_thread():
        threads.append(threading.current_thread().name)

    with Gate() as gate:
        with rt.GradientTape() as tape:
            tape.watch(x)
            near = hook(int, x * 3, backward=note_thread)
            far = hook(int, near.to_device("cpu:1"), backward=lambda: (gate.block(), note_thread()))
            loss = far.sum()
        gradient = tape.gradient(loss, x)
        assert not gradient.is_ready()
    assert_equal(gradient, [3.0, 3.0])
    assert threads == ["executor cpu:1", "executor cpu:0"]


@eager_and_traced
@pytest.mark.parametrize("device", ["cpu:0", "gpu:0"])
def test_a_later_write_to_the_source_reaches_no_tensor_and_no_queued_op(cupy, wrap, device):
    source, x, add = np.zeros(3), made(3, device), wrap(lambda a, b: a + b)
    # Loading a GPU's kernels takes its turn with the running one.
    rt.synchronize(add(x, source))
    with Gate() as gate:
        gate.hold(x)
        tensor, variable, total = rt.asarray(source, device=device), rt.Variable(source, device=device), add(x, source)
        source[:] = 7
    tensor.numpy()[:] = 7
    assert_equal(tensor + variable, np.zeros(3))
    assert_equal(total, np.ones(3))


def test_threads_lose_no_update_through_a_short_queue():
    configure(max_in_flight=2)
    total = rt.Variable(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: total.assign_add(rt.asarray(n, device=f"cpu:{n % 2}") * 2), range(200)))
    assert total.item() == 199 * 200


def test_a_finished_op_keeps_no_array():
    source = np.ones(3)
    result, reference = rt.asarray(source, copy=False) + 1, weakref.ref(source)
    del source
    rt.synchronize(result, rt.ones(1))
    assert reference() is None


@pytest.mark.sampled(4)
@eager_and_traced
@pytest.mark.parametrize("inline_below", [0, None])
def test_memory_stays_flat_over_many_different_floats(wrap, inline_below):
    configure(inline_below=inline_below)
    scale, x, count = wrap(lambda x, factor: x * factor), made(3), 2000

    def used_after(start):
        for number in range(start, start + count):
            scale(x, number + 0.5)
        rt.synchronize()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    scale(x, 0.25)
    tracemalloc.start()
    try:
        before = used_after(0)
        # A float alone takes 24 bytes.
        assert used_after(count) - before < 8 * count
    finally:
        tracemalloc.stop()


def test_cancelling_fails_the_blocks_queued_ops_and_no_others():
    x, ran, variable = made(), [], rt.Variable([1.0])
    rt.synchronize()
    with Gate() as gate:
        with rt.CancellationManager() as manager:
            running = gate.hold(x)
            queued = hook(lambda: ran.append(True), x)
            variable.assign_add(1)
        unrelated, dependent = x + 1, queued.to_device("cpu:1")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(manager.cancel).result()
        assert manager.is_cancelled and queued.is_ready()
    with pytest.raises(CancelledError):
        rt.synchronize()
    rt.synchronize()
    with pytest.raises(CancelledError):
        dependent.numpy()
    assert (ran, running.item(), unrelated.item(), variable.item()) == ([], 1, 2, 1)


def test_cancelling_reaches_a_call_that_waits_for_room():
    configure(max_in_flight=1)
    near, far = made(), made(1, "cpu:1")
    with Gate() as first, Gate() as second:
        first.hold(near)
        held = second.hold(far)
        with rt.CancellationManager() as manager, on_wait(lambda: (manager.cancel(), first.open())):
            result = held.to_device("cpu:0")
        with pytest.raises(CancelledError):
            result.numpy()


def test_errors_come_in_the_order_of_the_calls_and_not_of_the_failures():
    near, far = made(), made(1, "cpu:1")
    with Gate() as gate:
        hook(lambda: (gate.block(), 1 / 0), near)
        hook(lambda: {}["key"], far)
        (far + 1).numpy()
    for name in ("ZeroDivisionError", "KeyError"):
        with pytest.raises(KernelError, match=name):
            rt.synchronize()


@pytest.mark.parametrize("is_seen_first", [True, False])
def test_an_error_that_was_seen_is_not_raised_again_by_an_update_that_is_still_queued(is_seen_first):
    x, variable = made(), rt.Variable([1.0])
    bad = hook(lambda: 1 / 0, x)
    with Gate() as gate:
        gate.hold(x)
        if not is_seen_first:
            variable.assign_add(bad * 2)
        with pytest.raises(KernelError):
            bad.numpy()
        if is_seen_first:
            variable.assign_add(bad * 2)
        with on_wait(gate.open):
            assert variable.item() == 1


def test_an_error_that_nobody_saw_is_printed_after_the_notebook_cell(monkeypatch, capsys):
    hooks = {}
    shell = types.SimpleNamespace(events=types.SimpleNamespace(register=hooks.__setitem__))
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(failures, "_hooked_shells", set())
    hook(lambda: 1 / 0, made())
    rt.ones(1).numpy()
    for _ in range(2):
        hooks["post_run_cell"](None)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_ready_blocks_neither_the_loop_nor_its_threads():
    near, far = made(), made(1, "cpu:1")

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        with Gate() as gate:
            waiting = asyncio.create_task(rt.ready([gate.hold(near)]))
            await asyncio.sleep(0)
            assert (await rt.ready(far + 1)).item() == await asyncio.to_thread(int, 2)
            assert not waiting.done()
        return (await waiting)[0].item()

    assert asyncio.run(main()) == 1


def test_an_await_that_is_given_up_does_not_swallow_the_error():
    async def give_up(tensor):
        waiting = asyncio.create_task(rt.ready(tensor))
        await asyncio.sleep(0)
        waiting.cancel()

    with Gate() as gate:
        asyncio.run(give_up(hook(lambda: 1 / 0, gate.hold(made()))))
    with pytest.raises(KernelError, match="ZeroDivisionError"):
        rt.synchronize()


@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_while_an_executor_starts_leaves_it_one_thread(monkeypatch, has_started):
    queue, start, threads = executor.Executor("test"), threading.Thread.start, []

    def interrupted_start(thread):
        if has_started:
            start(thread)
            threads.append(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted_start)
        queue.start()
    queue.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert sum(thread.name == "executor test" for thread in threading.enumerate()) == 1
    queue._thread.name = "retired"


def test_a_large_op_does_not_send_the_small_ones_after_it_through_the_queue(monkeypatch):
    configure(inline_below=100)
    monkeypatch.setattr(executor, "CATCH_UP_SECONDS", PATIENCE)
    x = rt.ones(1000)
    assert thread_of(x[:3]) == threading.current_thread().name


def test_small_ops_wait_once_for_a_kernel_that_does_not_end(monkeypatch):
    configure(inline_below=100)
    x, waits, when_done = made(1000), [], executor.Task.when_done
    monkeypatch.setattr(executor.Task, "when_done", lambda *args: waits.append(when_done(*args)))
    with Gate() as gate:
        total = gate.hold(x)[0]
        for _ in range(20):
            total = total + 1
        assert len(waits) == 1 and not total.is_ready()
    assert total.item() == 21
