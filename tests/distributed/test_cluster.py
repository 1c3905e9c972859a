"""A real cluster: remote devices, coordination, membership, and what happens when its processes die."""

import ctypes
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorrt_lite as rt
from tensorrt_lite import distributed, errors
from tensorrt_lite._compiler.cpu.toolchain import cores, thread_count
from tensorrt_lite._devices.remote import recover
from tests.distributed.support import HEARTBEAT_SECS, TASKS, another_client, ask_server, eventually, folder_of, host_of
from tests.support import ROOT, assert_close, assert_equal, code_of

pytestmark = pytest.mark.not_core

FIRST, SECOND = TASKS


def held(cluster, task=FIRST):
    """How many tensors each context on a task holds."""
    return sorted(ask_server(cluster, task, "contexts").values())


def states(cluster):
    return [state.state for state in cluster.coordinator.task_states().values()]


def test_nothing_but_loopback_is_reached_or_listened_on(cluster, home):
    # Ray reads this file just before it would ask the clouds' metadata servers, and does not ask if it is there.
    eventually((home / "contacts.txt").exists)
    assert set((home / "contacts.txt").read_text().splitlines()) == {"read True"}
    processes = host_of(psutil.Process()).children(recursive=True)
    sockets = [end for process in processes for end in process.net_connections()]
    assert {end.laddr.ip.removeprefix("::ffff:") for end in sockets} == {"127.0.0.1"}


def test_workers_have_the_users_home_and_path_and_share_the_cores(cluster, home):
    (home / "module_of_the_user.py").write_text("ANSWER = 42")

    def look():
        import module_of_the_user

        return distributed.coordinator().task, Path.home(), module_of_the_user.ANSWER

    assert cluster.run(look) == [(task, home, 42) for task in TASKS]
    assert sum(cluster.run(thread_count)) <= max(cores(), 2)
    assert (cluster.tasks, [str(device) for device in cluster.devices]) == (TASKS, [f"{t}/device:cpu:0" for t in TASKS])
    assert (distributed.coordinator(), cluster.coordinator.task) == (cluster.coordinator, None)
    with pytest.raises(errors.StateError, match="connected already"):
        distributed.connect()


def test_remote_ops_run_in_order_and_tensors_go_with_their_handles(cluster):
    with rt.device(f"{FIRST}/device:cpu:0"):
        total, expected = rt.Variable(np.int64(1)), 1
        for step in range(500):
            total.assign((total * 3 + step) % 1009)
            expected = (expected * 3 + step) % 1009
        kept = [rt.ones(50_000) * step for step in range(20)]
    assert (total.item(), total.device) == (expected, cluster.devices[0])
    assert_equal(kept[-1], np.full(50_000, 19.0))
    assert held(cluster)[0] >= 21
    del kept, total
    eventually(lambda: held(cluster) == [0])


def test_a_traced_function_is_sent_once(cluster, monkeypatch):
    actor, sizes = cluster._membership.members[FIRST].actor, []
    send = actor.send
    monkeypatch.setattr(actor, "send", lambda *args: (sizes.append(size_of(args)), send(*args))[1])

    def size_of(args):
        import cloudpickle

        return len(cloudpickle.dumps(args))

    def chain(x, xp):
        for _ in range(100):
            x = xp.sin(x) + 0.5
        return x

    traced, x = rt.function(lambda x: chain(x, rt)), np.linspace(0, 1, 5)
    remote = rt.asarray(x, device=cluster.devices[0])
    for _ in range(4):
        result = traced(remote)
        assert_close(result, chain(x, np))
    assert result.device is cluster.devices[0]
    assert len([size for size in sizes if size > 3000]) == 1


def test_a_gradient_crosses_tasks(cluster):
    def loss(x):
        with rt.device(cluster.devices[0]):
            y = rt.sin(x)
        with rt.device(cluster.devices[1]):
            return rt.sum(y * y)

    x = np.linspace(0, 1, 7)
    assert_close(rt.grad(loss)(rt.asarray(x)), np.sin(2 * x))


def test_an_all_reduce_gives_each_task_the_sum(cluster):
    both, parts = rt.ParallelDevice(cluster.devices), np.random.default_rng(0).normal(size=(2, 100_001))
    for total in both.unpack(distributed.all_reduce(both.pack(list(parts)))):
        assert_equal(total, parts[0] + parts[1])


def test_run_gives_results_in_order_and_errors_with_their_task(cluster):
    def fail_on_second(error):
        if distributed.coordinator().task == SECOND:
            raise error

    assert cluster.run(lambda: distributed.coordinator().task, tasks=TASKS[::-1]) == TASKS[::-1]
    with pytest.raises(ZeroDivisionError, match=f"(?s)^mine.*raised on {SECOND}.*fail_on_second"):
        cluster.run(fail_on_second, ZeroDivisionError("mine"))
    with pytest.raises(errors.KernelError, match=f"(?s)SystemExit: 3.*{SECOND}"):
        cluster.run(fail_on_second, SystemExit(3))
    with pytest.raises(errors.ArgumentTypeError, match="must be picklable"):
        cluster.run(lambda: cluster.tasks)
    with pytest.raises(errors.ArgumentError, match="no task '/job:worker/task:2'"):
        cluster.run(print, tasks=["/job:worker/task:2"])
    assert states(cluster) == ["connected"] * 2


def test_tasks_meet_at_barriers_and_share_keys_with_the_client(cluster):
    def take_turns():
        agent, seen = distributed.coordinator(), []
        for turn in range(3):
            agent.set(f"/turns//{turn}{agent.task}/", b"here")
            agent.barrier("turn", timeout_secs=30)
            seen.append(len(agent.get_directory(f"turns/{turn}")))
        return seen

    agent = cluster.coordinator
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(agent.get, f"turns/2{SECOND}", timeout_secs=math.inf)
        assert cluster.run(take_turns) == [[2, 2, 2]] * 2
        assert reader.result() == b"here"
    agent.delete("turns")
    with pytest.raises(errors.DeadlineExceededError, match=r"within 0\.1 s"):
        agent.get(f"turns/2{SECOND}", timeout_secs=0.1)
    with pytest.raises(errors.DeadlineExceededError, match=f"{SECOND} did not arrive"):
        cluster.run(lambda: distributed.coordinator().barrier("alone", timeout_secs=0.1), tasks=[FIRST])
    for call, kind, message in [
        (lambda: agent.try_get("turns"), errors.NotFoundError, "no key 'turns'"),
        (lambda: agent.set("big", "é" * (2**19 + 1)), errors.ArgumentError, "at most 1048576 bytes"),
        (lambda: agent.set("number", 1), errors.ArgumentTypeError, "str or bytes"),
        (lambda: agent.delete("//"), errors.ArgumentError, "expected a name"),
        (lambda: agent.get("a", timeout_secs=0), errors.ArgumentError, "math.inf"),
        (lambda: agent.barrier("turn"), errors.StateError, "a client is none"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_ctrl_c_ends_a_wait(cluster):
    main = threading.main_thread().ident
    for wait in (lambda: cluster.coordinator.get("never", timeout_secs=20), lambda: cluster.run(time.sleep, 5)):
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
    assert cluster.run(abs, -1) == [1, 1]


def test_a_report_aborts_collectives_and_barriers_until_the_update(cluster, monkeypatch):
    from tensorrt_lite.distributed import _membership  # It imports Ray.

    both = rt.ParallelDevice(cluster.devices)
    x = both.pack([np.ones(3), np.ones(3)])
    cluster.run(lambda: distributed.coordinator().report_error("bad shard"), tasks=[SECOND])
    assert states(cluster) == ["connected", "error"]
    with pytest.raises(errors.AbortedError, match=f"{SECOND} reported an error: bad shard"):
        both.unpack(distributed.all_reduce(x))[0].numpy()
    with pytest.raises(errors.AbortedError, match="bad shard"):
        cluster.run(lambda: distributed.coordinator().barrier("next"), tasks=[FIRST])
    assert_equal(both.unpack(x + x)[1], np.full(3, 2.0))
    cluster.update()
    assert_equal(both.unpack(distributed.all_reduce(x))[0], np.full(3, 2.0))

    def recover_late():
        cluster.run(lambda: distributed.coordinator().report_error("meanwhile"), tasks=[FIRST])
        recover()

    monkeypatch.setattr(_membership, "recover", recover_late)
    cluster.update()
    monkeypatch.setattr(_membership, "recover", recover)
    with pytest.raises(errors.AbortedError, match="meanwhile"):
        both.unpack(distributed.all_reduce(x))[0].numpy()


def test_the_manual_runs_and_its_update_keeps_the_survivors_state_which_a_reset_does_not(cluster, monkeypatch):
    kept, called = rt.arange(3, device=cluster.devices[0]) * 2, []
    with monkeypatch.context() as patch:
        # Starting a Ray and a task is slow, so the page gets this cluster, and leaves it with a third task.
        patch.setattr(distributed, "connect", lambda: cluster)
        patch.setattr(cluster, "reset", lambda: called.append("reset"))
        patch.setattr(cluster, "close", lambda: called.append("close"))
        exec(code_of(ROOT / "docs" / "distributed.md"), {"__name__": "__main__"})
    assert called == ["reset", "close"]
    assert cluster.tasks == [*TASKS, "/job:ps/task:0"]
    moved, (pid,) = kept.to_device("/job:ps/task:0/device:cpu:0") + 1, cluster.run(os.getpid, tasks=["/job:ps/task:0"])
    assert_equal(moved, np.array([1, 3, 5]))
    cluster.update(2)
    eventually(lambda: not psutil.pid_exists(pid))
    assert_equal(kept + 1, np.array([1, 3, 5]))
    cluster.reset()
    eventually(lambda: held(cluster) == [0])
    with pytest.raises(errors.DeviceLostError, match=FIRST):
        (kept + 1).numpy()


@pytest.mark.parametrize(("blow", "limit"), [(signal.SIGKILL, 5), (signal.SIGSTOP, HEARTBEAT_SECS)])
def test_a_dead_or_frozen_task_is_named_in_every_wait_and_can_be_replaced(cluster, blow, limit):
    both, before = rt.ParallelDevice(cluster.devices), cluster.coordinator.task_states()
    x, kept = both.pack([np.ones(3), np.ones(3)]), rt.arange(3, device=cluster.devices[0]) * 2
    rt.synchronize()
    victim = psutil.Process(cluster.run(os.getpid)[1])
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(cluster.run, lambda: distributed.coordinator().barrier("never"), tasks=[FIRST])]
        victim.send_signal(blow)
        waits += [
            pool.submit(cluster.run, time.sleep, 1),
            pool.submit(lambda: both.unpack(distributed.all_reduce(x))[0].numpy()),
            pool.submit(lambda: (rt.ones(3, device=cluster.devices[1]) + 1).numpy()),
        ]
        for wait in waits:
            # The limit is the promise, and the rest is for a machine that is busy with other tests.
            with pytest.raises(errors.DeviceLostError, match=SECOND):
                wait.result(timeout=limit + 3)
    assert states(cluster) == ["connected", "lost"]
    cluster.update()
    after = cluster.coordinator.task_states()
    assert [before[task] == after[task] for task in TASKS] == [True, False]
    assert_equal(both.unpack(distributed.all_reduce(both.pack([kept, kept])))[1], np.array([0, 4, 8]))
    eventually(lambda: not victim.is_running())


def test_another_clients_context_lasts_as_long_as_it_pings_and_a_busy_worker_is_not_taken_for_dead(cluster):
    script = """
        try:
            distributed.connect(sys.argv[1], jobs=3)
        except rt.errors.ConfigError as error:
            say(error)
        cluster = distributed.connect(sys.argv[1], keep_alive_secs=2)
        x = rt.ones(3, device=cluster.devices[0]) + 1
        for _ in range(2):
            say(rt.sum(x).item())
        try:
            rt.sum(x).item()
        except rt.errors.Error as error:
            say(error)
        cluster.update()
        x = rt.ones(3, device=cluster.devices[0])
        say(rt.sum(x).item())
    """
    with another_client(script, cluster.address) as (client, step):
        assert "is running with {'worker': 2}" in step()
        assert (step(), len(held(cluster))) == ("6.0", 2)
        # This holds Python's lock for longer than the heartbeat timeout, and than the client's keep_alive_secs.
        assert cluster.run(lambda: ctypes.PyDLL(None).sleep(HEARTBEAT_SECS + 1), tasks=[SECOND]) == [0]
        assert (step(), states(cluster)) == ("6.0", ["connected"] * 2)
        client.send_signal(signal.SIGSTOP)
        eventually(lambda: held(cluster) == [0])
        client.send_signal(signal.SIGCONT)
        assert "keep_alive_secs" in step()
        assert (step(), len(held(cluster))) == ("3.0", 2)
        client.kill()
        eventually(lambda: held(cluster) == held(cluster, SECOND) == [0])
    assert states(cluster) == ["connected"] * 2


def test_a_named_cluster_outlives_its_client_and_a_frozen_coordinator_is_an_error(cluster):
    script = """
        import ray
        try:
            distributed.connect(sys.argv[1], name="other", gpus_per_task=64, start_timeout_secs=4)
        except rt.errors.DeadlineExceededError as error:
            say(type(error).__name__)
        with distributed.connect(sys.argv[1], name="other", jobs=1, heartbeat_timeout_secs=2) as cluster:
            pids = cluster.run(os.getpid)
        cluster = distributed.connect(sys.argv[1], name="other")
        leader = ray.get(cluster._leader.handle.__ray_call__.remote(lambda _: os.getpid()))
        say(cluster.run(os.getpid) == pids, leader, *pids)
        if os.fork() == 0:
            try:
                cluster.run(print)
            except rt.errors.StateError as error:
                say(error)
            os._exit(0)
        os.wait()
        os.kill(leader, signal.SIGSTOP)
        for wait in (lambda: cluster.run(time.sleep, 60), lambda: cluster.coordinator.get("a"), cluster.update):
            try:
                wait()
            except rt.errors.DeviceLostError as error:
                say(error)
        os.kill(leader, signal.SIGCONT)
        cluster.shutdown()
        say("closed")
    """
    with another_client(script, cluster.address) as (_, step):
        assert step() == "DeadlineExceededError"
        is_same, *pids = step().split()
        assert is_same == "True"
        assert "forked child" in step()
        for _ in range(3):
            assert "coordinator is lost" in step()
        assert step() == "closed"
    eventually(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids))


def test_a_killed_client_leaves_nothing_of_its_private_ray(home):
    script = """
        import threading
        # Ray's processes would end with the thread that started them.
        clusters = []
        (thread := threading.Thread(target=lambda: clusters.append(distributed.connect(jobs=1)))).start()
        thread.join()
        say(*clusters[0].run(os.getpid))
    """
    with another_client(script) as (client, step):
        worker = psutil.Process(int(step()))
        host = host_of(psutil.Process(client.pid))
        folder, processes = Path(folder_of(host)), host.children(recursive=True)
        assert (worker in processes, folder.is_dir()) == (True, True)
        worker.suspend()
    eventually(lambda: not host.is_running() or host.status() == "zombie")
    assert ([process for process in processes if process.is_running()], folder.exists()) == ([], False)
