"""When an error is raised, what it says, and what it leaves behind."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core import cell
from tensorrt_lite._runtime.failures import MAX_UNSEEN
from tensorrt_lite.errors import CancelledError, DeviceLostError, KernelError, OutOfMemoryError, ShapeError
from tests.support import assert_equal
from tests.support.gates import hook

pytestmark = pytest.mark.usefixtures("mode")

eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "traced"])


def pick(position):
    return rt.take(rt.arange(3.0), rt.asarray([position]))


@pytest.fixture
def deferring(mode):
    if mode.name == "sync":
        pytest.skip("every error is raised at the call")


@eager_and_traced
def test_shape_and_dtype_errors_are_raised_at_the_call(wrap):
    with pytest.raises(ShapeError, match=r"\(2,\).*\(3,\)"):
        wrap(lambda a, b: a + b)(rt.ones(2), rt.ones(3))
    with pytest.raises(rt.errors.DTypeError, match="float64"):
        wrap(lambda a: a & a)(rt.ones(2))


@eager_and_traced
def test_a_bad_index_is_an_index_error_on_every_device(mode, wrap):
    function, x = wrap(lambda x, at: rt.take(x, at) * 2), rt.arange(3.0)
    with pytest.raises(IndexError, match="Index 9") as caught:
        result = function(x, rt.asarray([9]))
        assert mode.name != "sync"
        result.numpy()
    assert f"{__file__}:" in str(caught.value)
    assert_equal(function(x, rt.asarray([-1])), [4.0])


def test_an_error_fails_what_depends_on_it_and_nothing_else(deferring):
    before, bad = pick(1), pick(9)
    dependent, after = (bad.to_device("cpu:1") + before).sum(), before + 1
    assert (dependent.shape, dependent.dtype) == ((), rt.float64)
    assert_equal(after, [2.0])
    for read in (dependent.item, bad.numpy, bad.numpy, lambda: repr(bad), lambda: rt.synchronize({"a": [before, bad]})):
        with pytest.raises(IndexError, match=r"test_errors.py:\d+: return rt.take\(rt.arange"):
            read()
    assert bad.is_ready()


def test_synchronize_gives_each_error_once_to_the_thread_that_called_its_op(deferring):
    pick(7) + 1, pick(8)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rt.synchronize).result()
    for position in (7, 8):
        with pytest.raises(IndexError, match=f"Index {position}"):
            rt.synchronize()
    rt.synchronize()


def test_leaving_a_context_raises_its_own_error_however_many_others_are_pending(mode, deferring):
    for _ in range(MAX_UNSEEN):
        pick(7)
    with mode.context():
        pick(0)
    with pytest.raises(IndexError, match="Index 8"), mode.context():
        pick(8)
    for _ in range(MAX_UNSEEN):
        with pytest.raises(IndexError, match="Index 7"):
            rt.synchronize()


def test_a_pending_error_does_not_replace_the_exception_that_leaves_a_context(mode, deferring):
    with pytest.raises(KeyError), mode.context():
        pick(9)
        raise KeyError
    with pytest.raises(IndexError):
        rt.synchronize()


def test_leaving_a_context_waits_for_its_work(mode):
    with mode.context():
        result = rt.ones(3) + 1
    assert result.is_ready()


def test_sync_mode_waits_for_each_op(mode):
    with mode.context(execution="sync"):
        assert (rt.ones(3) + 1).is_ready()


def test_ready_returns_its_pytree_or_raises():
    pytree = {"a": [rt.ones(3) + 1], "b": "text"}
    assert asyncio.run(rt.ready(pytree)) is pytree
    assert pytree["a"][0].is_ready()
    with pytest.raises(IndexError):
        asyncio.run(rt.ready(pick(9)))


def test_a_kernels_exception_is_the_cause():
    with pytest.raises(KernelError, match="ZeroDivisionError") as caught:
        hook(lambda: 1 / 0, rt.ones(1)).numpy()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_running_out_of_memory_leaves_the_device_usable(mode, cupy):
    cupy.double.memory_limit = 1 << 20
    with pytest.raises(OutOfMemoryError, match="Free some tensors"):
        rt.zeros(1 << (20 if mode.on_gpu else 58)).numpy()
    assert_equal(rt.ones(1) + 1, [2.0])


def test_a_lost_gpu_does_not_stop_the_other_devices(cupy):
    x = rt.ones(3, device="gpu:0")
    rt.synchronize()
    cupy.double.inject_fault(0)
    for _ in range(2):
        with pytest.raises(DeviceLostError, match="gpu:0"):
            (x + 1).numpy()
    with rt.Context():
        result = rt.ones(1) + 1
    assert str(result.device) == "gpu:1"
    assert_equal(result, [2.0])


@pytest.mark.parametrize("use", [rt.Variable.numpy, lambda v: v.assign(5), lambda v: v.assign_add(5)])
def test_a_failed_update_is_raised_once_and_keeps_the_last_good_value(deferring, use):
    variable = rt.Variable([1.0])
    variable.assign_add(1)
    variable.assign_add(pick(9))
    with pytest.raises(IndexError):
        use(variable)
    assert_equal(variable, [2.0])
    assert_equal(variable.assign_add(1), [3.0])


@eager_and_traced
def test_an_optimizer_step_commits_all_or_none(wrap):
    def train(positions):
        params = [rt.Variable([1.0]), rt.Variable([1.0], device="cpu:1")]
        optimizer = rt.optim.Adam(params, 0.1)
        step = wrap(lambda at: optimizer.update([rt.take(params[0], [0]), rt.take(rt.arange(3.0), at)]))
        for position in positions:
            with pytest.raises(IndexError) if position == 9 else contextlib.nullcontext():
                step(rt.asarray([position]))
                rt.synchronize()
        return params

    for actual, expected in zip(train([1, 9, 2]), train([1, 2]), strict=True):
        assert_equal(actual, expected)


def test_a_traced_call_commits_all_or_none():
    count, total = rt.Variable(0), rt.Variable([0.0], device="cpu:1")

    @rt.function
    def step(at):
        count.assign_add(1)
        total.assign_add(rt.take(rt.arange(3.0), at))

    step(rt.asarray([2]))
    with pytest.raises(IndexError):
        step(rt.asarray([9]))
        count.item()
    assert (count.item(), total.item()) == (1, 2.0)


def test_ctrl_c_between_two_variables_does_not_split_a_step(monkeypatch):
    params = [rt.Variable(1.0) for _ in range(3)]
    optimizer, interrupts = rt.optim.SGD(params, 1.0), [KeyboardInterrupt]

    def cut_short(assign, cells, *rest):
        assign(cells[:1] if interrupts else cells, *rest)
        if interrupts:
            raise interrupts.pop()

    for name in ("_set_states", "_set_arrays"):
        monkeypatch.setattr(cell, name, functools.partial(cut_short, getattr(cell, name)))
    with pytest.raises(KeyboardInterrupt):
        optimizer.update([1.0] * 3)
    assert [param.item() for param in params] in ([0, 0, 0], [1, 1, 1])


@eager_and_traced
def test_an_op_that_is_called_after_a_cancellation_raises_at_once(wrap):
    function, x = wrap(lambda x: x + 1), rt.ones(1)
    with rt.CancellationManager() as outer, rt.CancellationManager():
        finished = function(x)
        rt.synchronize()
        outer.cancel()
        with pytest.raises(CancelledError):
            function(x)
    assert_equal(function(finished), np.array([3.0]))
