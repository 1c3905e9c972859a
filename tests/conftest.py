import gc
import os
import signal
import sys

import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import failures, manager
from tests.doubles import cupy_double
from tests.support import MODES, Mode

pytest_plugins = ["tests.plugins.on_card", "tests.plugins.core", "tests.plugins.sampling"]


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and isinstance(item.callspec.params.get("mode"), Mode):
        item.add_marker("every_mode")


def pytest_collection_finish():
    # Or each full collection would walk the tests themselves, and all of PyTorch.
    gc.freeze()


def pytest_sessionstart(session):
    # A shell's background jobs ignore Ctrl-C, and so would the processes of the tests that send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if session.config.getoption("--gpu") and not (search := manager.find_gpus()).devices:
        pytest.exit(f"These tests need a GPU, and there is none. {search.problem}", returncode=1)


@pytest.fixture(scope="session")
def real_gpus(request):
    return manager.find_gpus() if request.config.getoption("--gpu") else None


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
def default_context(monkeypatch, real_gpus):
    """Each test starts on the CPU of a machine with no GPU, and must leave no unseen error behind."""
    monkeypatch.setattr(manager, "_gpu_search", manager.GpuSearch({}, "No NVIDIA driver was found.", False))
    # Its state may lie on an earlier test's GPU.
    monkeypatch.setattr(rt.random, "_default", None)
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


@pytest.fixture
def gpu(request, monkeypatch, real_gpus, default_context):
    """CuPy, with gpu:0 as the default device: the real ones under --gpu, or else the double."""
    if real_gpus is None or "cupy" in request.fixturenames:
        request.getfixturevalue("cupy")
    else:
        monkeypatch.setattr(manager, "_gpu_search", real_gpus)
    rt.set_default_context(rt.Context("gpu:0"))
    yield sys.modules["cupy"]
    manager.drain()


@pytest.fixture(params=MODES)
def mode(request, default_context):
    """Makes each executor mode in turn the default context's, with two logical CPUs."""
    if request.param.on_gpu:
        if request.node.get_closest_marker("cpu_only"):
            pytest.skip("about the CPU alone")
        request.getfixturevalue("gpu")
    rt.set_default_context(request.param.context())
    return request.param


def pytest_make_parametrize_id(val):
    return getattr(val, "name", None) if not isinstance(val, type) else None
