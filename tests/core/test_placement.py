"""Which device an op runs on, and what happens to inputs that lie elsewhere."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.cell import COPIES_BEFORE_WARNING
from tensorrt_lite.errors import DeviceNotFoundError, PlacementError, PlacementWarning, StateError
from tests.support import assert_equal
from tests.support.gates import PATIENCE

pytestmark = pytest.mark.usefixtures("mode")

eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "traced"])


def here():
    return str(rt.zeros(1).device)


def on(device, dtype=rt.float64, size=3):
    return rt.ones(size, dtype=dtype, device=device)


def test_names_in_every_spelling(cupy):
    spellings = {
        "cpu:0": ["cpu:0", "CPU", " /cpu:0 ", "/device:CPU:*", "/physical_device:CPU:0"],
        "cpu:1": ["Cpu:1", "/device:cpu:1", "/job:localhost/replica:0/task:0/device:CPU:1", "/cpu:1/task:0"],
        "gpu:0": ["gpu", "cuda", "CUDA:0", "/GPU:0", "auto"],
        "gpu:1": ["cuda:1", "/device:GPU:1"],
    }
    assert list(map(str, rt.devices())) == list(spellings)
    for device, names in zip(rt.devices(), spellings.values(), strict=True):
        for name in [*names, device]:
            assert on(name).device is device, name


@pytest.mark.parametrize("name", ["tpu:0", "cpu:x", "cpu:-1", "/cpu:0/gpu:0", "/task:*", "gpu 0"])
def test_a_malformed_name_is_an_error_even_with_soft_placement(mode, name):
    with mode.context(soft_placement=True), pytest.raises(DeviceNotFoundError, match="not a device name"):
        on(name)


@pytest.mark.parametrize("name", ["cpu:2", "gpu:7", "/job:worker/task:1/device:cpu:0"])
def test_a_missing_device_is_an_error_that_lists_the_others(name):
    with pytest.raises(DeviceNotFoundError, match="cpu:0, cpu:1"), rt.device(name):
        pass


def test_soft_placement_falls_back_with_one_warning(mode):
    with mode.context(soft_placement=True), pytest.warns(PlacementWarning, match="gpu:7") as caught:
        found = {str(on("gpu:7").device) for _ in range(3)}
    assert found == {"gpu:0" if mode.on_gpu else "cpu:0"}
    assert [warning.filename for warning in caught] == [__file__]


def test_logical_cpus_belong_to_the_process(mode):
    with mode.context(logical_cpus=3):
        third = on("cpu:2")
    assert (third + 1).device is third.device
    with mode.context(logical_cpus=4):
        assert on("cpu:2").device is third.device


def test_scopes_nest_and_partial_names_keep_the_enclosing_device(cupy):
    default = here()
    with rt.device("cpu:1"):
        for name, expected in [("cpu", "cpu:1"), ("", "cpu:1"), ("cpu:0", "cpu:0"), ("gpu", "gpu:0"), (None, default)]:
            with rt.device(name):
                assert here() == expected, name
            assert here() == "cpu:1"
        with pytest.raises(KeyError), rt.device("gpu:1"):
            raise KeyError
        assert here() == "cpu:1"
    assert here() == default


def test_ctrl_c_just_as_a_scope_is_opened_does_not_leave_it_open():
    def interrupt(frame, event, function):
        if event == "c_return" and frame.f_code.co_name == "open_scope" and function.__name__ == "set":
            raise KeyboardInterrupt

    default, variable = here(), rt.Variable(0, device="cpu:1")
    for enter in (rt.device("cpu:1").__enter__, lambda: variable.assign(1)):
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                enter()
            finally:
                sys.setprofile(None)
        assert here() == default


def test_leaving_scopes_out_of_order_is_an_error():
    with rt.device("cpu:0"), pytest.raises(StateError, match="out of order"):
        rt.device("cpu:1").__exit__(None, None, None)


def test_argument_beats_scope_beats_rule_beats_input_beats_default(mode):
    with mode.context(logical_cpus=5, rules=[{"device": "cpu:2", "op": ["exp", "full"]}]) as context:
        x = on("cpu:1")
        with rt.device("cpu:3"):
            assert str(on("cpu:4").device) == "cpu:4"
            assert str(rt.exp(x).device) == "cpu:3"
        assert str(rt.exp(x).device) == "cpu:2"
        assert str(rt.sin(x).device) == "cpu:1"
        assert rt.sin([1.0]).device is context.device


@eager_and_traced
def test_an_accelerator_wins_and_then_the_first_input(cupy, wrap):
    add = wrap(lambda a, b: a + b)
    for first, second, expected in [("cpu:1", "cpu:0", 0), ("cpu:1", "gpu:1", 1), ("gpu:1", "gpu:0", 0)]:
        result = add(on(first), on(second))
        assert str(result.device) == (first, second)[expected]
        assert_equal(result, np.full(3, 2.0))


@eager_and_traced
def test_a_rule_matches_by_op_dtype_and_the_largest_operand(mode, wrap):
    rules = [
        {"device": "cpu:1", "op": "add", "dtype": rt.float32, "min_size": 4, "max_size": 6},
        {"device": "cpu:2", "op": "add", "min_size": 4},
    ]
    with mode.context(logical_cpus=3, rules=rules):
        for dtype, size, expected in [("f4", 3, 0), ("f4", 4, 1), ("f4", 6, 1), ("f4", 7, 2), ("f8", 5, 2)]:
            add = wrap(lambda a, b: a + b)
            assert add(on("cpu:0", dtype, 1), on("cpu:0", dtype, size)).device.index == expected, (dtype, size)


def test_a_rule_sizes_a_new_tensor_by_its_result(mode):
    with mode.context(rules=[{"device": "cpu:1", "min_size": 6}]) as context:
        for make in [rt.zeros, rt.arange, lambda n: rt.asarray(np.ones(n)), lambda n: rt.linspace(0, 1, n)]:
            assert (make(5).device, str(make(6).device)) == (context.device, "cpu:1")


@eager_and_traced
@pytest.mark.parametrize("policy", ["explicit", "warn", "silent", "silent_for_int32"])
def test_the_policy_decides_about_inputs_that_lie_elsewhere(mode, wrap, policy):
    add = wrap(lambda a, b: a + b)
    with mode.context(placement=policy) as context:
        for dtype in (rt.int32, rt.int64, rt.float32):
            near, far, expected = on(None, dtype), on("cpu:1", dtype), np.full(3, 2, dtype)
            if policy == "warn":
                with pytest.warns(PlacementWarning, match="input 1 .* lies on cpu:1") as caught:
                    assert_equal(add(near, far), expected)
                assert [warning.filename for warning in caught] == [__file__]
            elif policy == "silent" or (policy == "silent_for_int32" and dtype == rt.int32):
                assert_equal(add(near, far), expected)
            else:
                with pytest.raises(PlacementError, match=f"add runs on {context.device}.*input 1 .*cpu:1.*to_device"):
                    add(near, far)


@eager_and_traced
def test_host_data_to_device_and_gradients_need_no_permission(mode, wrap):
    def loss(x):
        return (x.to_device("cpu:1") * np.arange(3.0) * [1, 2, 3] + 1).sum()

    with mode.context(placement="explicit") as context:
        value, gradient = wrap(rt.value_and_grad(loss))(on(None, rt.float32))
    assert (str(value.device), gradient.device) == ("cpu:1", context.device)
    assert_equal(gradient, np.float32([0, 2, 6]))


def test_a_cupy_array_lies_on_its_gpu(cupy):
    with cupy.cuda.Device(1):
        array = cupy.asarray(np.ones(3))
    result = on("cpu:0") + array
    assert str(result.device) == "gpu:1"
    assert_equal(result, np.full(3, 2.0))


@eager_and_traced
def test_an_update_runs_on_its_variables_device(mode, wrap):
    variable = rt.Variable(np.zeros(3), device="cpu:1")
    with mode.context(placement="explicit"), rt.device("cpu:0"):
        wrap(lambda: variable.assign_add(1))()
    assert str(rt.asarray(variable).device) == "cpu:1"
    assert_equal(variable, np.ones(3))


@eager_and_traced
def test_a_variable_that_is_copied_again_and_again_warns_once(wrap):
    variable, x = rt.Variable(np.ones(3), device="cpu:1"), on(None)
    use = wrap(lambda x: x * variable)
    for _ in range(COPIES_BEFORE_WARNING - 1):
        use(x)
        variable.to_device(x.device)
    with pytest.warns(PlacementWarning, match=f"Create it on {x.device}") as caught:
        for _ in range(2 * COPIES_BEFORE_WARNING):
            use(x)
    assert [warning.filename for warning in caught] == [__file__]


@eager_and_traced
def test_placement_does_not_depend_on_dtype(cupy, wrap):
    with rt.device("gpu:1"):
        cupy.double.reset_counters()
        result = wrap(lambda: rt.asarray([1], dtype=rt.int32) + 1)()
    assert str(result.device) == "gpu:1"
    assert_equal(result, np.int32([2]))
    assert cupy.double.allocations[0] == cupy.double.launches[0] == 0 < cupy.double.allocations[1]


def test_a_new_thread_starts_from_the_default_context(mode):
    default = rt.current_context()
    with mode.context(device="cpu:1") as context, rt.device("cpu:1"), ThreadPoolExecutor(1) as pool:
        assert rt.current_context() is context
        assert pool.submit(lambda: (rt.current_context(), here())).result() == (default, str(default.device))


@pytest.mark.parametrize("make", [rt.device, lambda name: rt.Context(name, logical_cpus=3)], ids=["device", "context"])
def test_two_threads_share_one_scope_object_and_leave_interleaved(mode, make):
    rt.set_default_context(mode.context(logical_cpus=3))
    shared, step = make("cpu:2"), threading.Barrier(2, timeout=PATIENCE)

    def work(index):
        with make(f"cpu:{index}"):
            if index == 1:
                step.wait()
            with shared:
                inside = here()
                for _ in range(2):
                    step.wait()
            if index == 0:
                step.wait()
            return inside, here()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [0, 1])) == [("cpu:2", "cpu:0"), ("cpu:2", "cpu:1")]


def test_each_asyncio_task_has_its_own_scope():
    async def work(name):
        with rt.device(name):
            await asyncio.sleep(0)
            return str((await rt.ready(rt.zeros(1))).device)

    async def both():
        return await asyncio.gather(work("cpu:0"), work("cpu:1"))

    assert asyncio.run(both()) == ["cpu:0", "cpu:1"]
