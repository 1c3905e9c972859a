"""Finding GPUs, saying why one cannot be used, and `python -m tensorrt_lite info`."""

import re
import sys

import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import manager
from tensorrt_lite.errors import DeviceNotFoundError, PlacementWarning
from tests.doubles import cupy_double
from tests.support import run_python


@pytest.fixture
def machine(monkeypatch, tmp_path, default_context):
    """Sets up a machine whose CuPy is 'missing', 'unimportable', or the double with these options."""

    def set_up(cupy, *, has_driver):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(manager, "_has_nvidia_driver", lambda: has_driver)
        monkeypatch.setattr(manager, "_gpu_search", None)
        monkeypatch.setattr(manager, "_warned_of_fault", False)
        monkeypatch.setitem(sys.modules, "cupy", None)
        if cupy == "unimportable":
            (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.12: no such file')")
            monkeypatch.syspath_prepend(tmp_path)
            del sys.modules["cupy"]
        elif cupy != "missing":
            for name, module in cupy_double.modules(**cupy).items():
                monkeypatch.setitem(sys.modules, name, module)

    return set_up


@pytest.mark.parametrize("cupy", ["missing", "unimportable", {"devices": 0}, {"device_count_error": 35}], ids=str)
def test_a_machine_with_no_gpu_uses_the_cpu_without_a_word(machine, cupy):
    machine(cupy, has_driver=False)
    assert [rt.Context().device] == rt.devices() == [manager.cpu(0)]
    with pytest.raises(DeviceNotFoundError, match="No NVIDIA driver"):
        rt.ones(1, device="gpu")


@pytest.mark.parametrize(
    ("cupy", "cause"),
    [
        ("missing", "CuPy is not installed. Install the 'cuda12'"),
        ("unimportable", "libcudart"),
        ({"device_count_error": 35}, "driver version is insufficient"),
        ({"broken": "nvrtc"}, "gpu:0 failed .*nvrtc"),
        ({"broken": "cublas"}, "gpu:0 failed .*cublas"),
    ],
    ids=str,
)
def test_an_unusable_gpu_gets_one_warning_with_the_cause(machine, cupy, cause):
    machine(cupy, has_driver=True)
    with pytest.warns(PlacementWarning, match=cause) as caught:
        assert [str(rt.Context().device) for _ in range(2)] == ["cpu:0", "cpu:0"]
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(DeviceNotFoundError, match=cause):
        rt.Context("gpu")


def test_auto_is_the_first_gpu_that_works(machine):
    machine({"devices": 3}, has_driver=True)
    sys.modules["cupy"].double.inject_fault(0)
    with pytest.warns(PlacementWarning, match="gpu:0"):
        assert str(rt.Context().device) == "gpu:1"
    assert list(map(str, rt.devices())) == ["cpu:0", "gpu:1", "gpu:2"]


def test_gpus_that_are_hidden_on_purpose_get_no_warning(machine, monkeypatch):
    machine({"devices": 0}, has_driver=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceNotFoundError, match="CUDA_VISIBLE_DEVICES='' hides"):
        rt.Context("gpu")


def test_cupy_is_not_imported_where_it_could_find_no_gpu():
    code = "import sys, tensorrt_lite as rt; print(rt.ones(1).device, 'cupy' in sys.modules)"
    result = run_python(code, env={"TENSORRT_LITE_DEVICE": None, "CUDA_VISIBLE_DEVICES": ""})
    assert (result.stdout, result.stderr) == ("cpu:0 False\n", "")


def info(double, **env):
    code = f"""
        import runpy, sys
        from tests.doubles import cupy_double
        cupy_double.install({double})
        sys.argv[1:] = ["info"]
        runpy.run_module("tensorrt_lite", run_name="__main__")
    """
    return run_python(code, env={"TENSORRT_LITE_DEVICE": None, **env})


def test_info_prints_the_devices_the_compiler_and_where_each_setting_came_from():
    result = info("devices=2", TENSORRT_LITE_CONFIG="two-cpus", TENSORRT_LITE_DEVICE="gpu:1")
    assert (result.returncode, result.stderr) == (0, "")
    for line in [
        r"cpu:1 +NumPy",
        r"gpu:1 .*CuPy.*\(default\)",
        r"compiler +\S",
        r"device +gpu:1 +\(TENSORRT_LITE_DEVICE\)",
        r"logical_cpus +2 .*two-cpus\.toml",
        r"placement +silent +\(default\)",
    ]:
        assert re.search(line, result.stdout), line


def test_info_says_why_the_gpu_and_the_config_are_unusable():
    result = info("broken='nvrtc'", TENSORRT_LITE_CONFIG="gpu")
    assert result.returncode == 1
    assert re.search("No GPU is usable: .*nvrtc", result.stdout)
    assert "gpu.toml" in result.stderr and "Traceback" not in result.stderr
