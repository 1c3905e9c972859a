import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import manager
from tests.doubles.devices import Boxing, Tasks


@pytest.fixture(autouse=True)
def no_named_devices(monkeypatch, default_context):
    monkeypatch.setattr(manager, "named", {})
    monkeypatch.setattr(manager, "_closers", [])
    rt.set_default_context(rt.Context("cpu", logical_cpus=3))


@pytest.fixture
def tasks(no_named_devices):
    tasks = Tasks(3)
    yield tasks
    try:
        rt.synchronize()
    finally:
        tasks.close()


@pytest.fixture(params=["cpus", "queued", "remote", "gpus", "mixed"])
def names(request, no_named_devices):
    """Three components of each kind, or two GPUs."""
    if request.param == "remote":
        request.getfixturevalue("tasks")
        return [f"/job:worker/task:{index}" for index in range(3)]
    if request.param in ("gpus", "mixed"):
        request.getfixturevalue("gpu")
        rt.set_default_context(rt.Context("cpu"))
        if request.param == "mixed":
            return ["cpu:0", "gpu:0", rt.register_device("box", Boxing())]
        if len(manager.gpus()) < 2:
            pytest.skip("needs two GPUs")
        return ["gpu:0", "gpu:1"]
    if request.param == "queued":
        rt.set_default_context(rt.Context("cpu", logical_cpus=3, inline_below=0))
    return ["cpu:0", "cpu:1", "cpu:2"]


@pytest.fixture
def parallel(names):
    # Only a failing test waits this long.
    return rt.ParallelDevice(names, timeout_secs=20)
