"""The data-parallel example and the profiler, on real workers."""

import json

import pytest

import tensorrt_lite as rt
from examples import data_parallel as example
from tests.devices.test_data_parallel import STEPS, assert_follows_one_device, batches
from tests.distributed.support import TASKS

pytestmark = pytest.mark.not_core


def test_training_follows_one_device_and_ends_the_same_after_a_worker_is_replaced(cluster, tmp_path, capsys):
    parallel = rt.ParallelDevice(cluster.devices)
    undisturbed = example.train(parallel, batches(), STEPS, tmp_path / "undisturbed", cluster)
    assert_follows_one_device(undisturbed)
    assert example.train(parallel, batches(), STEPS, tmp_path / "killed", cluster, kill_at=27) == undisturbed
    printed = capsys.readouterr().out
    assert f"{TASKS[1]} is lost" in printed
    assert "Resuming from step 20." in printed


@pytest.mark.sampled(0)
def test_a_profile_gathers_the_workers_tracks(cluster, tmp_path):
    x = rt.ones((64, 64), device=rt.ParallelDevice(cluster.devices))
    with rt.profile(tmp_path / "trace.json") as profile, rt.trace_range("all"):
        rt.synchronize(rt.distributed.all_reduce(x @ x))
    rows = [row for row in profile.rows if row.op == "matmul" and row.device.startswith("/job")]
    assert sorted(row.device for row in rows) == list(map(str, cluster.devices))
    assert all("all_reduce(x @ x)" in row.source for row in rows)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {x["args"]["name"]: x["pid"] for x in events if x["name"] == "process_name"}
    assert (list(processes), len(set(processes.values()))) == (["tensorrt_lite", *TASKS], 3)
    (whole,) = [x for x in events if x["name"] == "all"]
    for task in TASKS:
        (meeting,) = [x for x in events if x["name"] == "all_reduce" and x["pid"] == processes[task]]
        # In microseconds. A clock that was not aligned would be off by the worker's age.
        assert abs(meeting["ts"] - whole["ts"]) < whole["dur"] + 1e6
    # The workers have stopped recording, and can start again.
    with rt.profile(tmp_path / "again.json") as profile:
        pass
    assert profile.rows == []
