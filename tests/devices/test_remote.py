"""Remote devices without Ray, whose part `tests/distributed` covers."""

import sys
import threading
import time
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._devices import channel, remote
from tensorrt_lite._devices.collectives import all_reduce
from tests.devices.test_collectives import lonely
from tests.doubles.devices import Tasks
from tests.support import assert_close, assert_equal, run_python

FIRST, SECOND = (f"/job:worker/task:{index}/device:cpu:0" for index in range(2))
X = np.linspace(-1, 1, 6).reshape(2, 3)


@pytest.mark.parametrize(
    ("outer", "name", "expected"),
    [
        (None, "/job:worker/task:1", SECOND),
        (None, "/job:worker", FIRST),
        (None, "/JOB:worker/replica:0/task:1/device:CPU:0", SECOND),
        (FIRST, "/task:1", SECOND),
        (SECOND, "cpu", SECOND),
        (SECOND, "/job:worker", SECOND),
        (SECOND, "cpu:0", "cpu:0"),
        (SECOND, "/job:localhost", "cpu:0"),
    ],
)
def test_a_partial_name_keeps_the_enclosing_task(tasks, outer, name, expected):
    with rt.device(outer), rt.device(name) as device:
        assert str(device) == expected


@pytest.mark.parametrize("name", ["/job:worker/task:7", "/job:ps", "/task:1", "/job:worker/device:gpu:0"])
def test_a_missing_device_lists_the_remote_ones(tasks, name):
    with pytest.raises(errors.DeviceNotFoundError, match=SECOND):
        rt.zeros(1, device=name)


def test_ops_go_in_order_and_in_batches_and_their_results_stay_remote(tasks, monkeypatch):
    monkeypatch.setattr(channel, "WINDOW_BYTES", 1 << 22)
    x, expected = rt.ones(4, dtype=rt.uint64, device=FIRST), np.ones(4, np.uint64)
    for step in range(1000):
        x, expected = x * 3 + step, expected * 3 + step
    rt.synchronize()
    traffic = tasks.workers[0].traffic
    assert traffic["download"] == 0
    assert traffic["batches"] < traffic["execute"] / 10
    assert_equal(x, expected)


def test_tensors_and_functions_are_freed_with_their_handles(tasks):
    xs = [rt.ones(3, device=FIRST) * i for i in range(5)]
    assert tasks.held(0) == 5
    del xs[1:]
    assert tasks.held(0) == 1


def test_a_traced_function_is_sent_once(tasks):
    f, x = rt.function(lambda x, rate: rt.sum(rt.tanh(x) * rate)), rt.asarray(X, device=FIRST)
    for rate in (1.0, 2.0, 3.0):
        assert_close(f(x, rate), np.sum(np.tanh(X) * rate))
    assert [tasks.workers[0].traffic[name] for name in ("define", "execute")] == [1, 3]


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_cross_tasks_and_no_data_passes_the_client(tasks, traced):
    def f(x):
        with rt.device(SECOND):
            return rt.sum(rt.sin(x) ** 2)

    big = np.tile(X, 1000)
    x = rt.asarray(big, device=FIRST)
    rt.synchronize()
    before = sum(worker.traffic["bytes"] for worker in tasks.workers.values())
    gradient = rt.synchronize(g := (rt.function(rt.grad(f)) if traced else rt.grad(f))(x)) or g
    assert sum(worker.traffic["bytes"] for worker in tasks.workers.values()) - before < 100
    assert str(gradient.device) == FIRST
    assert_close(gradient, np.sin(2 * big))


def test_an_error_fails_only_what_depends_on_it_and_names_the_line(tasks):
    x, v = rt.asarray(X[0], device=FIRST), rt.Variable(1.0, device=SECOND)
    bad = rt.take(x, rt.asarray(9, device=FIRST))
    good = x + 1
    v.assign_add(bad)
    assert_equal(good, X[0] + 1)
    with pytest.raises(errors.IndexingError, match=r"(?s)9.*bad = rt\.take"):
        rt.synchronize()
    assert v.item() == 1
    with pytest.raises(np.linalg.LinAlgError):
        rt.linalg.inv(rt.zeros((2, 2), device=FIRST))


def test_a_users_op_is_sent_by_value(tasks):
    factor, lock = 3, threading.Lock()
    triple = rt.define_op("times_factor", cpu=lambda x: x * factor, adjoint=lambda g: g * factor)
    x = rt.asarray(X, device=FIRST)
    for f in (triple, rt.function(triple)):
        assert_equal(f(x), 3 * X)
        assert_equal(rt.grad(lambda x, f=f: rt.sum(f(x)))(x), np.full_like(X, 3))
    with pytest.raises(errors.UnsupportedError, match="cannot be sent"):
        rt.define_op("holds_a_lock", cpu=lambda x: lock and x)(x).numpy()


def test_a_workers_gpu_is_its_default_device(gpu):
    tasks = Tasks(2)
    with rt.device("/job:worker/task:1") as device:
        y = rt.function(lambda x: rt.take(x * 2, rt.asarray([1]), axis=0))(rt.asarray(X))
        with pytest.raises(errors.IndexingError):
            rt.take(y, rt.asarray([5]), axis=0).numpy()
    assert str(device) == "/job:worker/task:1/device:gpu:0"
    assert_equal(y.to_device(FIRST) + 1, X[1:] * 2 + 1)
    tasks.close()


def test_a_lost_task_wakes_every_waiter_and_its_replacement_takes_over(tasks):
    parallel = rt.ParallelDevice([FIRST, SECOND], timeout_secs=20)
    v, kept = rt.Variable(1.0, device=parallel), rt.asarray(X, device=FIRST)
    step, old = rt.function(lambda: v.assign(all_reduce(v))), rt.ones(2, device=SECOND)
    assert step().item() == 2
    tasks.workers[1].is_frozen = True
    step()
    moved = old.to_device(FIRST)
    threading.Timer(0.05, tasks.lose, [1]).start()
    for call in (moved.numpy, v.item, step):
        with pytest.raises(errors.DeviceLostError, match="/job:worker/task:1"):
            call()
    tasks.start(1)
    remote.recover()
    with pytest.raises(errors.DeviceLostError, match="checkpoint"):
        old.numpy()
    v.assign(5.0)
    assert (step().item(), step.trace_count) == (10, 1)
    assert_equal(kept, X)


def test_an_idle_context_is_dropped_and_its_loop_ends(tasks, monkeypatch):
    parallel = rt.ParallelDevice([FIRST, SECOND], timeout_secs=20)
    waiting = lonely(parallel)
    server, now = tasks.workers[0].server, time.monotonic()
    for idle, count in ((590, 1), (610, 0)):
        with monkeypatch.context() as patch:
            patch.setattr(
                "tensorrt_lite._devices.serving.time", type("Clock", (), {"monotonic": lambda i=idle: now + i})
            )
            server.expire()
        assert len(server.contexts()) == count
    with pytest.raises(errors.DeviceLostError, match="keep_alive_secs"):
        rt.synchronize(waiting)


def test_a_closed_context_is_not_kept_by_the_thread_that_served_it(tasks):
    server = tasks.workers[0].server
    server.open("other", 0)
    server.run("other", "cpu:0", [("upload", [1], X)])
    array = weakref.ref(server._contexts["other"].runners["cpu:0"].stored[1])
    server.close("other")
    assert array() is None


def test_a_copy_between_tasks_cannot_slip_into_the_launch_of_a_collective(tasks, monkeypatch):
    parallel, x = rt.ParallelDevice([FIRST, SECOND], timeout_secs=2), rt.asarray(X, device=FIRST)
    ids, second, copies = parallel.device_ids, parallel.components[1]._backend, []
    copier, execute = threading.Thread(target=lambda: copies.append(x.to_device(SECOND))), second.execute

    def late(*args):
        copier.start()
        copier.join(0.1)
        return execute(*args)

    with monkeypatch.context() as patch:
        patch.setattr(second, "execute", late)
        assert all_reduce(ids).item() == 1
    copier.join()
    assert_equal(copies[0], X)


def test_a_new_generator_outlives_the_task_that_it_was_made_under(tasks):
    with rt.device(SECOND):
        generator = rt.random.default_rng(3)
    tasks.lose(1)
    assert generator.random().item() == rt.random.default_rng(3).random().item()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_ends_a_process_whose_worker_has_several_endless_loops():
    result = run_python(
        """
        import signal
        import tensorrt_lite as rt
        from tests.doubles.devices import Tasks

        endless = rt.function(lambda x: rt.while_loop(lambda x: x > 0, lambda x: x * 1, x))
        x = rt.ones((), device=Tasks(1).links[0].devices[0])
        endless(-x).item()
        results = [endless(x) for _ in range(3)]
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        rt.synchronize()
        """,
        timeout=30,
    )
    assert "KeyboardInterrupt" in result.stderr
