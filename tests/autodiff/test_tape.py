import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import GradientCutError, NoGradientError, StateError
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def memory_of(tensor):
    """A weak reference to the array behind a tensor."""
    rt.synchronize()
    return weakref.ref(tensor._value.result())


def is_freed(memory):
    # An executor may hold its last op until it has taken another.
    with rt.Context(rt.current_context().device, inline_below=0):
        rt.zeros(1)
    return memory() is None


def test_a_tape_gives_one_gradient_unless_it_is_persistent():
    x = rt.Variable(3.0)
    with rt.GradientTape() as once, rt.GradientTape(persistent=True) as many:
        y = x * x
        z = y * y
    assert [many.gradient(z, x).item(), many.gradient(y, x).item(), many.gradient(z, y).item()] == [108, 6, 18]
    assert once.gradient(z, x).item() == 108
    with pytest.raises(StateError, match="persistent=True"):
        once.gradient(z, x)


def test_higher_orders_from_nested_tapes_and_from_a_persistent_one():
    x = rt.Variable(3.0)
    with rt.GradientTape(persistent=True) as outer:
        with rt.GradientTape() as inner:
            y = x**3
        first = inner.gradient(y, x)
        second = outer.gradient(first, x)
    assert [first.item(), second.item(), outer.gradient(second, x).item()] == [27, 18, 6]


def test_targets_are_summed_and_results_are_nested_as_the_sources_are():
    x, y = rt.Variable([1.0, 2.0]), rt.Variable(np.float32(3))
    with rt.GradientTape(persistent=True) as tape:
        product = x * y
    found = tape.gradient([product, product, x], {"x": x, "rest": (y, None, [x])})
    assert_equal(found["x"], [7.0, 7])
    assert_equal(found["rest"][0], np.float32(6))
    found["x"] += 1
    assert (found["rest"][1], found["rest"][2][0].tolist()) == (None, [7, 7])
    weighted = tape.gradient({"a": product, "b": x}, x, {"b": [1, 0], "a": np.array([2, 5])})
    assert_equal(weighted, [7.0, 15])


def test_a_gradient_is_a_writable_tensor_of_its_own():
    x, upstream = rt.Variable([1.0, 2.0]), rt.ones(2)
    with rt.GradientTape(persistent=True) as tape:
        same, total = x + 0, x.sum()
    for gradient in (tape.gradient(same, x, upstream), tape.gradient(total, x)):
        gradient[0] = 5
        assert (gradient.tolist(), upstream.tolist()) == ([5, 1], [1, 1])


@pytest.mark.parametrize(
    ("misuse", "kind"),
    [
        (lambda tape, x, y: tape.gradient(y, x, [1.0]), ValueError),
        (lambda tape, x, y: tape.gradient(y, x, [1j, 1j]), TypeError),
        (lambda tape, x, y: tape.gradient([y, y], x, [y]), ValueError),
        (lambda tape, x, y: tape.gradient([y], x, [None]), ValueError),
        (lambda tape, x, y: tape.gradient(None, x), TypeError),
        (lambda tape, x, y: tape.gradient(y, np.ones(2)), TypeError),
        (lambda tape, x, y: tape.gradient(y, x, unconnected_gradients="zeros"), ValueError),
        (lambda tape, x, y: tape.watch(1.0), TypeError),
        (lambda tape, x, y: tape.stop_recording().__enter__(), RuntimeError),
    ],
)
def test_misuse_raises_and_does_not_spend_the_tape(misuse, kind):
    x = rt.Variable([1.0, 2.0])
    with rt.GradientTape() as tape:
        y = x * x
    with pytest.raises(kind) as raised:
        misuse(tape, x, y)
    assert isinstance(raised.value, rt.errors.Error)
    assert tape.gradient(y, x).tolist() == [2, 4]


def test_entering_again_continues_and_reset_forgets():
    x = rt.asarray(2.0)
    tape = rt.GradientTape(persistent=True)
    tape.watch(x)
    with tape:
        y = x * x
        with pytest.raises(StateError, match="already recording"):
            tape.__enter__()
    unrecorded = y * x
    with tape:
        z = y * x + unrecorded
    assert tape.gradient(z, x).item() == 12
    with tape:
        tape.reset()
        forgotten = x * x
        tape.watch(x)
        z = y + forgotten + 5 * x
    assert tape.gradient(z, x).item() == 5


def test_stop_recording_pauses_one_tape():
    x = rt.Variable(2.0)
    with rt.GradientTape() as outer, rt.GradientTape() as inner:
        with inner.stop_recording():
            square = x * x
        y = square * x
    assert (inner.gradient(y, x).item(), outer.gradient(y, x).item()) == (4, 12)


def test_a_watched_tensors_gradient_is_for_the_watched_value():
    x = rt.asarray([1.0, 2.0])
    with rt.GradientTape() as tape:
        tape.watch(x)
        x *= x
        x[0] = 7
        y = (x * x).sum()
    x[...] = 0
    assert tape.gradient(y, x).tolist() == [0, 32]


def test_tapes_belong_to_their_threads():
    x, all_recording = rt.asarray(2.0), threading.Barrier(4, timeout=30)

    def slope(power):
        with rt.GradientTape() as tape:
            tape.watch(x)
            all_recording.wait()
            y = x**power
            all_recording.wait()
        return tape.gradient(y, x).item()

    with ThreadPoolExecutor(4) as pool, rt.GradientTape() as tape:
        tape.watch(x)
        assert list(pool.map(slope, range(1, 5))) == [1, 4, 12, 32]
        elsewhere = pool.submit(rt.square, x).result()
    assert tape.gradient(elsewhere, x, unconnected_gradients="none") is None


def test_a_gradient_has_its_sources_device_and_dtype(mode):
    x, y = rt.Variable(np.float32([1, 2]), device="cpu:1"), rt.Variable(np.float16(3))
    with rt.GradientTape() as tape:
        with rt.device("cpu:0"):
            product = x.astype(rt.float64) * y
        total = (product.to_device(y.device) * x).sum()
    with mode.context(placement="explicit"), rt.device("cpu:0"):
        by_x, by_y = tape.gradient(total, [x, y])
    assert_equal(by_x, np.float32([6, 12]))
    assert_equal(by_y, np.float16(5))
    assert (by_x.device, by_y.device) == (x.device, y.device)


@pytest.mark.parametrize(
    ("source", "compute", "reason"),
    [
        (lambda: rt.asarray(1.0), lambda x: x * 2, "not watched"),
        (lambda: rt.Variable(1), lambda x: x * 2.0, "dtype is int64"),
        (lambda: rt.Variable(1.0), lambda x: x > 0, "target's dtype is bool"),
        (lambda: rt.Variable(1.0, trainable=False), lambda x: x * 2, "only trainable"),
        (lambda: rt.Variable(1.0), lambda x: rt.ones(()), "not read inside"),
        (lambda: rt.Variable(1.0), lambda x: rt.stop_gradient(x) * 2, r"stop_gradient at \S*test_tape.py"),
        (lambda: rt.Variable(1.0), lambda x: rt.asarray((x * 2).numpy()), r"\.numpy\(\) at \S*test_tape.py"),
        (lambda: rt.Variable(1.0), lambda x: x.astype(rt.int32) * 1.0, "conversion to int32"),
    ],
)
def test_a_missing_gradient_is_explained(source, compute, reason):
    x = source()
    with rt.GradientTape(persistent=True) as tape:
        y = compute(x)
    with pytest.raises(NoGradientError, match=rf"sources\['x'\].*{reason}"):
        tape.gradient(y, {"x": x})
    assert tape.gradient(y, x, unconnected_gradients="none") is None
    assert_equal(tape.gradient(y, x, unconnected_gradients="zero"), np.zeros((), x.dtype))


def store(x):
    np.zeros(2)[:] = x


@pytest.mark.parametrize("leave", [float, complex, math.sin, np.asarray, np.float64, store, lambda x: np.array([x, x])])
def test_an_implicit_way_out_raises_only_while_it_would_cut_a_gradient(leave):
    x = rt.Variable(2.0)
    with rt.GradientTape() as tape:
        y = x * 2
        for tensor in (x, y):
            with pytest.raises(GradientCutError):
                leave(tensor)
        leave(rt.stop_gradient(y))
        with tape.stop_recording():
            leave(y)
        assert (y.item(), y.numpy(), y.tolist(), bool(y), f"{y:.0f}") == (4, 4, 4, True, "4")
    leave(y)


def test_storing_one_element_into_an_array_raises():
    with rt.GradientTape(), pytest.raises((GradientCutError, ValueError)):
        np.zeros(2)[0] = rt.Variable(2.0) * 2


@pytest.mark.parametrize(
    ("compute", "is_read"),
    [(lambda a: a + 1, False), (lambda a: a * 2, False), (rt.exp, False), (rt.sum, False), (rt.sin, True)],
)
def test_only_what_a_rule_reads_is_kept(compute, is_read, no_collector):
    x = rt.Variable([1.0, 2.0])
    with rt.GradientTape() as tape:
        a = x + 1
        y, memory = compute(a), memory_of(a)
        del a
        assert is_freed(memory) != is_read
    assert_close(tape.gradient(y, x), rt.grad(lambda a: compute(a).sum())(x + 1))
    assert is_freed(memory)


def test_what_cannot_reach_a_target_is_freed_while_recording(no_collector):
    x = rt.Variable([1.0, 2.0])
    with rt.GradientTape(persistent=True):
        own_output = rt.exp(x)
        end, memory = rt.sin(own_output + 1), memory_of(own_output)
        del own_output
        assert not is_freed(memory)
        del end
        assert is_freed(memory)


@pytest.mark.parametrize("how", ["reset", "drop"])
def test_a_result_that_lives_on_does_not_keep_a_finished_tapes_memory(how, no_collector):
    x = rt.Variable([1.0, 2.0])
    with rt.GradientTape(persistent=True) as tape:
        a = x + 1
        y, memory = rt.sin(a), memory_of(a)
    del a
    assert not is_freed(memory)
    if how == "reset":
        tape.reset()
    else:
        del tape
    assert is_freed(memory)
    assert_close(y, np.sin([2.0, 3.0]))


def test_a_long_chain_is_differentiated_and_freed_without_recursion(mode):
    count = 100_000 if mode.name == "default" else 2_000
    x = rt.asarray(1.0)
    with rt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = x
        for _ in range(count // 2):
            y = y * 1.0 + x
    assert tape.gradient(y, x).item() == count // 2 + 1
    del y
