import os
import sys

import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import failures, manager
from tests import cupy_double
from tests.support import MODES


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """No setting of the developer's reaches the tests, and no kernel of the tests reaches their cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORRT_LITE_")]:
            patch.delenv(name)
        base = tmp_path_factory.getbasetemp()
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("TENSORRT_LITE_CACHE", str(shared / "kernel-cache"))
        yield


@pytest.fixture(autouse=True)
def default_context(monkeypatch):
    """Each test starts on the CPU of a machine with no GPU, and must leave no unseen error behind."""
    monkeypatch.setattr(manager, "_gpu_search", manager.GpuSearch({}, "No NVIDIA driver was found.", False))
    rt.set_default_context(rt.Context("cpu"))
    yield
    try:
        rt.synchronize()
    finally:
        failures.forget_unseen()


@pytest.fixture
def cupy(monkeypatch, default_context):
    """Two GPUs, played by the strict double."""
    modules = cupy_double.modules(devices=2)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(manager, "_gpu_search", None)
    yield modules["cupy"]
    manager.drain()
    assert modules["cupy"].double.early_frees == [0, 0]


@pytest.fixture(params=MODES)
def mode(request, default_context):
    """Makes each executor mode in turn the default context's, with two logical CPUs."""
    if request.param.on_gpu:
        if request.node.get_closest_marker("cpu_only"):
            pytest.skip("about the CPU alone")
        request.getfixturevalue("cupy")
    rt.set_default_context(request.param.context())
    return request.param


def pytest_make_parametrize_id(val):
    return getattr(val, "name", None) if not isinstance(val, type) else None
