"""How GPUs agree on NCCL, give it up and take it up again. `tests/gpu/test_two_gpus.py` has every dtype."""

import gc
import inspect
import re
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._devices import nccl, remote
from tensorrt_lite._devices.collectives import all_gather, all_reduce
from tensorrt_lite._devices.rendezvous import GroupMember, Mailbox, Peer, Seat
from tensorrt_lite._runtime import manager
from tests.doubles import cupy_double
from tests.doubles.cupy_double import nccl as double
from tests.gpu.test_two_gpus import every_collective, outcome
from tests.support.gates import PATIENCE, Gate

LOCAL = [f"gpu:{index}" for index in range(3)]
# These workers share a process, and so their GPUs.
REMOTE = [f"/job:worker/task:{index}/device:gpu:{index}" for index in range(3)]


@pytest.fixture
def machine(monkeypatch, no_named_devices):
    modules = cupy_double.modules(devices=3)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(manager, "_gpu_search", None)
    machine = modules["cupy"].double
    yield machine
    manager.drain()
    assert (machine.nccl.misuses, machine.early_frees) == ([], [0, 0, 0])


@pytest.fixture(params=[LOCAL, REMOTE], ids=["local", "remote"])
def names(request, machine):
    if request.param is REMOTE:
        request.getfixturevalue("tasks")
    return request.param


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def alive(machine):
    return sum(not each.is_closed for each in machine.nccl.communicators)


def total(parallel):
    return all_reduce(parallel.device_ids + 1).item()


def fail_midway(machine, parallel, action, kind, message):
    """Do `action` once all three kernels are running. No communicator outlives that, and the GPUs go on."""
    assert total(parallel) == 6
    network, before = machine.nccl, len(machine.nccl.calls)
    network.is_stalled = True
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(lambda: eventually(lambda: len(network.calls) == before + 3) or action())
        with pytest.raises(kind, match=message):
            total(parallel)
        acting.result()
    eventually(lambda: not alive(machine))
    network.is_stalled = False


def test_three_gpus_give_the_hosts_bits_with_one_set_of_communicators(machine, parallel):
    cpus = rt.ParallelDevice(["cpu:0", "cpu:1", "cpu:2"])
    whole = np.random.default_rng(0).integers(0, 2000, (3, 4, 6))
    # The sums of halves are exact in float32, and not in their own type.
    for values in (whole.astype("f2"), whole.astype(rt.bfloat16), (30 * whole).astype("u2"), whole * (1 + 2j)):
        assert outcome(parallel, every_collective, values) == outcome(cpus, every_collective, values)
    assert len(machine.nccl.communicators) == alive(machine) == 3
    last = [("allGather", 384, "u1"), ("broadcast", 384, "u1"), ("allReduce", 48, "f8"), ("reduceScatter", 16, "f8")]
    assert machine.nccl.calls[-12::3] == last


def test_no_data_reaches_the_host_and_no_buffer_is_kept(machine, monkeypatch):
    parallel = rt.ParallelDevice(LOCAL)
    x = rt.ones(1000, dtype="float16", device=parallel)
    rt.synchronize(all_reduce(x))
    before = machine.used_bytes
    monkeypatch.delattr(type(manager.gpus()[0]._backend), "_download")
    rt.synchronize(all_reduce(x), all_gather(x))
    eventually(lambda: machine.used_bytes == before)


def test_a_group_with_a_cpu_uses_the_host_and_says_nothing(machine):
    assert total(rt.ParallelDevice(["gpu:0", "cpu:0", "gpu:1"])) == 6
    assert not machine.nccl.cliques


def test_an_abort_ends_running_kernels_until_a_reset(machine, parallel):
    fail_midway(machine, parallel, lambda: parallel.abort("Enough."), errors.AbortedError, "Enough")
    with pytest.raises(errors.AbortedError, match="Enough"):
        total(parallel)
    parallel.reset()
    assert (total(parallel), alive(machine)) == (6, 3)


def test_a_time_out_ends_running_kernels(machine, parallel):
    assert total(parallel) == 6
    machine.nccl.is_stalled, parallel._components.timeout = True, 0.1
    with pytest.raises(errors.DeadlineExceededError, match=r"waited 0\.1 s"):
        total(parallel)
    eventually(lambda: not alive(machine))
    machine.nccl.is_stalled, parallel._components.timeout = False, PATIENCE
    parallel.reset()
    assert total(parallel) == 6


def test_after_an_error_of_nccls_the_next_collective_connects_anew(machine, parallel):
    def lose_a_link():
        machine.nccl.communicators[1].async_error = double.REMOTE_ERROR

    fail_midway(machine, parallel, lose_a_link, errors.AbortedError, r"failed in NCCL \(on .*gpu:\d.*REMOTE_ERROR")
    assert (total(parallel), alive(machine)) == (6, 3)


def test_a_member_keeps_no_result_that_an_aborted_peer_has_spoilt(machine, tasks):
    parallel = rt.ParallelDevice(REMOTE, timeout_secs=PATIENCE)
    assert total(parallel) == 6
    machine.nccl.is_stalled, before = True, len(machine.nccl.calls)
    result = parallel.unpack(all_reduce(parallel.device_ids))[0]
    eventually(lambda: len(machine.nccl.calls) == before + 3)
    # The others hear of it only from this member, after their kernels have finished.
    tasks.links[2].tell("end", parallel._components.group, errors.AbortedError("Enough."))
    with pytest.raises(errors.AbortedError, match="Enough"):
        result.item()


def test_a_replaced_worker_gets_new_communicators(machine, tasks):
    parallel = rt.ParallelDevice(REMOTE, timeout_secs=PATIENCE)

    def kill():
        tasks.lose(1)
        tasks.workers[1].server.close(tasks.links[1].context)

    fail_midway(machine, parallel, kill, errors.DeviceLostError, "task:1")
    tasks.start(1)
    remote.recover()
    assert (total(parallel), alive(machine)) == (6, 3)


def test_a_member_leaves_a_launch_that_blocks(machine, monkeypatch):
    monkeypatch.setattr(nccl, "ABORT_SECONDS", 0.01)
    parallel = rt.ParallelDevice(LOCAL, timeout_secs=PATIENCE)
    assert total(parallel) == 6
    with Gate() as gate:
        machine.nccl.hooks["launch"] = lambda rank: rank == 1 and (parallel.abort("Enough."), gate.block())
        with pytest.raises(errors.AbortedError, match="Enough"):
            total(parallel)
        machine.nccl.hooks.clear()
        parallel.reset()
        assert total(parallel) == 6
    eventually(lambda: alive(machine) == 3)
    assert total(parallel) == 6


def test_after_a_siblings_failure_all_connect_anew_with_no_reset(machine, parallel, monkeypatch):
    """Those that were waiting have given up their communicators, and the one that failed still has its own."""

    def run(member, *args):
        if member.seat.rank == 0:
            raise ValueError("Bad data.")
        return as_usual(member, *args)

    assert total(parallel) == 6
    as_usual = nccl.run
    with monkeypatch.context() as patch, pytest.raises(errors.KernelError, match="Bad data"):
        patch.setattr(nccl, "run", run)
        total(parallel)
    eventually(lambda: alive(machine) == 1)
    assert (total(parallel), alive(machine), len(machine.nccl.communicators)) == (6, 3, 6)


def test_a_fault_during_a_collective_loses_the_gpu(machine):
    parallel = rt.ParallelDevice(LOCAL, timeout_secs=PATIENCE)
    fail_midway(machine, parallel, lambda: machine.inject_fault(2), errors.DeviceLostError, "gpu:2 was lost")
    assert total(rt.ParallelDevice(LOCAL[:2])) == 3


def refuse(rank):
    raise double.NcclError(double.SYSTEM_ERROR)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda machine: machine.nccl.missing.add(1), r"cannot be loaded \(on .*gpu:1.*Install nvidia-nccl"),
        (lambda machine: machine.bus_ids.__setitem__(2, machine.bus_ids[0]), "gpu:0 and .*gpu:2 are the same card"),
        (lambda machine: machine.nccl.hooks.update(start=refuse), "SYSTEM_ERROR.*NCCL_DEBUG"),
        (lambda machine: machine.nccl.hooks.update(launch=lambda rank: rank == 2 and refuse(2)), "gpu:2.*SYSTEM_ERROR"),
        (lambda machine: setattr(machine.nccl, "is_wrong", True), "a test sum came out wrong"),
    ],
    ids=["missing", "shared", "start", "connection", "wrong"],
)
def test_all_fall_back_together_with_one_warning(machine, parallel, spoil, message):
    spoil(machine)
    with pytest.warns(errors.PerformanceWarning, match=message) as caught:
        assert [total(parallel), total(parallel)] == [6, 6]
    assert (len(caught), alive(machine)) == (1, 0)
    assert len(machine.nccl.cliques) <= 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_start_that_blocks_is_left_behind_and_a_reset_tries_again(machine, monkeypatch, fails):
    """The others are inside NCCL, waiting for a rank that is late or has failed."""
    monkeypatch.setattr(nccl, "ABORT_SECONDS", 0.01)
    parallel = rt.ParallelDevice(LOCAL, timeout_secs=PATIENCE)
    with Gate() as gate, monkeypatch.context() as patch:
        patch.setattr(nccl, "START_SECONDS", PATIENCE if fails else 0.01)
        machine.nccl.hooks["start"] = lambda rank: refuse(rank) if fails and rank == 1 else gate.block()
        with pytest.warns(errors.PerformanceWarning, match="SYSTEM_ERROR" if fails else "in time"):
            assert total(parallel) == 6
        machine.nccl.hooks["start"] = int
    if not fails:
        eventually(lambda: len(machine.nccl.communicators) == 3 and not alive(machine))
    parallel.reset()
    assert (total(parallel), alive(machine)) == (6, 3)


def test_communicators_go_with_their_group_their_device_or_their_context(machine, tasks):
    local, far = rt.ParallelDevice(LOCAL), rt.ParallelDevice(REMOTE)
    assert (total(local), total(far), alive(machine)) == (6, 6, 6)
    far.reset()
    eventually(lambda: alive(machine) == 3)
    del local
    eventually(lambda: gc.collect() is not None and not alive(machine))
    assert (total(far), alive(machine)) == (6, 3)
    remote.recover()
    eventually(lambda: not alive(machine))
    other = rt.ParallelDevice(REMOTE)
    assert (total(far), total(other), alive(machine)) == (6, 6, 6)
    del other
    eventually(lambda: gc.collect() is not None and alive(machine) == 3)
    # A worker's idle threads may still refer to a context that was dropped.
    _contexts = [dict(worker.server._contexts) for worker in tasks.workers.values()]
    tasks.close()
    eventually(lambda: not alive(machine))


def test_two_clients_with_equal_ids_keep_apart():
    seat = Seat(0, 0, 0, (Peer("gpu:0", "gpu"),), PATIENCE)
    first, second = (GroupMember(seat, None, Mailbox(), None) for _ in range(2))
    assert first.kept(list) is first.kept(list) is not second.kept(list)


@pytest.fixture
def ranks():
    """The double on its own, with each rank's communicator, stream and buffer."""
    modules = cupy_double.modules()
    cupy, library = modules["cupy"], modules["cupy.cuda.nccl"]
    unique_id = library.get_unique_id()

    def start(rank):
        cupy.cuda.Device(rank).use()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            return library.NcclCommunicator(2, unique_id, rank), stream, cupy.ones(128, "f4")

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(start, 0)
        eventually(lambda: cupy.double.nccl.cliques[unique_id])
        assert not first.done()
        second = pool.submit(start, 1)
        yield cupy, pool, first.result(), second.result()


def test_the_double_refuses_misuse(ranks):
    cupy, pool, (own, stream, x), (peer, their_stream, y) = ranks
    good = {"sendbuf": x.data.ptr, "recvbuf": x.data.ptr, "count": 128, "datatype": 7, "op": 0, "stream": stream.ptr}
    theirs = {**good, "sendbuf": y.data.ptr, "recvbuf": y.data.ptr, "stream": their_stream.ptr}
    launch = pool.submit(peer.allReduce, **theirs)
    eventually(lambda: cupy.double.nccl.calls)
    assert not launch.done() and not any(their_stream.done for _ in range(5))
    for wrong in [
        {"sendbuf": y.data.ptr},
        {"recvbuf": x.data.ptr + 4},
        {"count": 127},
        {"datatype": 2},
        {"datatype": 10},
        {"stream": their_stream.ptr},
        {"stream": 0},
    ]:
        with pytest.raises(double.NcclError):
            own.allReduce(**{**good, **wrong})
    with pytest.raises(double.NcclError):
        peer.abort()
    with pytest.raises(double.NcclError):
        type(own)(2, *cupy.double.nccl.cliques, 1)
    own.allReduce(**good)
    launch.result()
    assert x.get(stream).tolist() == [2] * 128
    own.abort()
    with pytest.raises(double.NcclError):
        own.allReduce(**good)


def test_the_double_has_cupys_signatures_and_constants():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        real = pytest.importorskip("cupy.cuda.nccl")
    if not real.available:
        pytest.skip("NCCL is not installed")
    assert {name: getattr(real, name) for name in double.CONSTANTS} == double.CONSTANTS
    for name, method in vars(double.NcclCommunicator).items():
        if name == "__init__" or not name.startswith("_"):
            theirs = real.NcclCommunicator if name == "__init__" else getattr(real.NcclCommunicator, name)
            # Cython puts the signature, with C types, on the first line.
            listed = re.findall(r"(\w+)(?:=\w+)?[,)]", theirs.__doc__.splitlines()[0])
            assert [x for x in listed if x != "self"] == list(inspect.signature(method).parameters)[1:]


def test_two_groups_over_the_same_gpus_take_turns(machine):
    groups = [rt.ParallelDevice(names, timeout_secs=PATIENCE) for names in (LOCAL, LOCAL[::-1])]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda group: {total(group) for _ in range(15)}, groups)) == [{6}, {6}]


def test_a_call_that_runs_out_of_memory_after_a_collective_is_not_run_again(machine):
    parallel, failures = rt.ParallelDevice(LOCAL, timeout_secs=PATIENCE), [MemoryError("no room")]

    def kernel(x):
        if x.device.id == 1 and failures:
            raise failures.pop()
        return x + 0

    hungry = rt.define_op("hungry", gpu=kernel)
    with pytest.raises(errors.OutOfMemoryError, match="gpu:1"):
        rt.function(lambda x: all_reduce(hungry(all_reduce(x))))(parallel.device_ids).item()
    assert total(parallel) == 6
