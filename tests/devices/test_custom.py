import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.doubles.devices import Box, Boxing
from tests.support import ROOT, assert_close, assert_equal, run_python, search_path

X = np.linspace(-1, 1, 6).reshape(2, 3)


@pytest.fixture
def box():
    box = Boxing()
    rt.register_device("box", box)
    return box


def test_a_users_op_is_told_from_the_primitive_of_its_name(box):
    assert_equal(rt.negative(rt.define_op("negative", np.sin)(rt.asarray(X, device="box"))), -np.sin(X))
    assert box.seen == ["user.negative", "negative"]


def test_it_is_found_by_name_and_attracts_ops(box):
    x = rt.asarray(X, device="/device:BOX:0")
    y = rt.asarray(X) + x
    assert (str(y.device), y.device.kind, box.seen) == ("box:0", "box", ["add"])
    assert y.device in rt.devices()
    assert_equal(y.to_device("cpu"), 2 * X)
    assert "device='box:0'" in repr(y)
    assert_equal(rt.asarray(np.from_dlpack(y)), 2 * X)
    with pytest.raises(errors.DeviceNotFoundError, match="box:0"):
        rt.zeros(1, device="box:1")
    with rt.Context("cpu", placement="explicit"), pytest.raises(errors.PlacementError):
        rt.asarray(X) + x


def test_numbers_that_leave_are_a_copy_and_those_that_enter_are_read_only(box):
    x = rt.asarray(X, device="box")
    x.numpy()[:] = 7
    assert_equal(x, X)
    assert not x._value.data.content.hidden.flags.writeable


def test_tapes_variables_and_traced_functions_work_on_it(box):
    with rt.device("box"):
        w = rt.Variable(X)

        @rt.function
        def step(x):
            w.assign_sub(0.1 * rt.grad(lambda w: rt.sum(rt.sin(w) * x))(w))
            return rt.scan(lambda total, row: (total + row, None), rt.zeros(3), w)[0]

        total = step(rt.asarray(X))
    expected = X - 0.1 * np.cos(X) * X
    assert_close(w, expected)
    assert_close(total, expected.sum(0))
    assert {"cos", "scan"} <= set(box.seen)


def test_a_gradient_comes_back_to_its_source(box):
    gradient = rt.grad(lambda x: rt.sum(x.to_device("box") ** 2))(rt.asarray(X))
    assert str(gradient.device) == "cpu:0"
    assert_close(gradient, 2 * X)


def test_a_write_to_a_large_tensor_leaves_its_old_handle_alone(box):
    x = rt.zeros(20_000, device="box")
    old = x._value.data.content
    x[3] = 1
    assert (x[3].item(), old.hidden[3]) == (1, 0)


def test_a_handle_goes_with_its_tensor(box):
    x = rt.ones(3, device="box") * 2
    handle = weakref.ref(x._value.data.content)
    del x
    gc.collect()
    assert handle() is None


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("execute", lambda op, inputs: 1 / 0, r"(?s)exp: the kernel raised ZeroDivisionError.*rt\.exp"),
        ("execute", lambda op, inputs: Box(X), "must give a list of 1 for exp, got a Box"),
        ("execute", lambda op, inputs: [], "must give a list of 1 for exp, got 0"),
        ("copy_out", lambda handle: X.T, "copy_out of box:0 gave"),
    ],
)
def test_a_faulty_device_is_named_and_stays_usable(box, monkeypatch, method, fault, message):
    x = rt.asarray(X, device="box")
    with monkeypatch.context() as patch, pytest.raises(errors.KernelError, match=message):
        patch.setattr(box, method, fault)
        (rt.exp(x) if method == "execute" else x).numpy()
    assert_close(rt.exp(x), np.exp(X))


@pytest.mark.parametrize("name", ["box", "BOX:0", "cpu:5", "cuda", "parallel", "", "a b", "box:x", 3])
def test_a_name_that_is_taken_or_malformed_is_refused(box, name):
    with pytest.raises(errors.ArgumentError):
        rt.register_device(name, Boxing())


def test_a_class_is_not_a_device():
    with pytest.raises(errors.ArgumentTypeError, match="the class Boxing"):
        rt.register_device("box", Boxing)


@pytest.mark.network
def test_the_example_installs_and_is_found_by_its_entry_point(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, ROOT / "devices" / "logging"], check=True, capture_output=True)
    code = """
        import logging, sys
        import tensorrt_lite as rt
        logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
        rt.ones(1) + 1
        assert "logging_device" not in sys.modules
        with rt.Context("logging"):
            print(rt.grad(rt.function(rt.sin))(rt.asarray(0.0)))
    """
    result = run_python(code, env={"PYTHONPATH": search_path(tmp_path)})
    lines = result.stdout.splitlines()
    assert (result.stderr, lines[-2:]) == ("", ["1.0", "close"])
    assert "cos(float64[]) -> float64[]" in lines


def test_a_broken_package_is_named(tmp_path, monkeypatch):
    (folder := tmp_path / "broken-1.dist-info").mkdir()
    (folder / "entry_points.txt").write_text("[tensorrt_lite.devices]\nnpu = no_such_module:Device\n")
    (folder / "METADATA").write_text("Name: broken\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(errors.LibraryError, match="no_such_module:Device"):
        rt.zeros(1, device="npu")


def test_one_instance_cannot_be_two_devices():
    rt.register_device("box:0", box := Boxing())
    with pytest.raises(errors.ArgumentError, match="has a name already"):
        rt.register_device("box:1", box)
