"""No `with` block stays open after a Ctrl-C, wherever that lands."""

import contextlib
import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._runtime import timeline

BLOCKS = {
    "device": lambda: rt.device("cpu:1"),
    "context": lambda: rt.Context("cpu"),
    "cancellation": rt.CancellationManager,
    "parallel": lambda: rt.ParallelDevice(["cpu:0", "cpu:1"]),
    "graph": rt.Graph,
    "tape": lambda: rt.GradientTape(persistent=True),
    "accumulator": lambda: rt.ForwardAccumulator(rt.ones(1), rt.ones(1)),
    "numerics": rt.check_numerics,
    "guard": lambda: rt.transfer_guard("raise"),
    "profile": lambda: rt.profile("trace.json"),
    "override": lambda: Override(placement="explicit"),
}


@contextlib.contextmanager
def interrupted(at):
    """Python looks for signals as a function starts, and as one of C's returns."""
    chances = itertools.count()

    def hook(frame, event, _):
        # The closing of a generator looks like a call, and Python would drop the interrupt.
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        if event in ("call", "c_return") and "tensorrt_lite" in frame.f_globals["__name__"] and next(chances) == at:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


# An interrupt as `open` returns drops the file.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)
def test_a_block_is_closed_and_can_be_used_again(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rt.Context("cpu", logical_cpus=2):
        block, before = make(), peek_scope()
        for at in range(60):
            try:
                with interrupted(at), block:
                    pass
            except KeyboardInterrupt:
                assert (peek_scope(), before.observers, timeline.current) == (before, (), None), at
            else:
                break
        assert at > 2


def test_a_step_of_training_leaves_nothing_open():
    variable = rt.Variable(1.0)
    optimizer, before = rt.optim.SGD(variable, 0.1), peek_scope()
    for at in itertools.count():
        try:
            with interrupted(at):
                optimizer.update(rt.grad(rt.square)(variable))
        except KeyboardInterrupt:
            assert peek_scope() is before, at
        else:
            break
    assert at > 100 and variable.item() == pytest.approx(0.8 ** optimizer.step_count.item())


def test_a_block_that_is_entered_and_left_by_hand_stays_open_until_then():
    with rt.Context("cpu", logical_cpus=2), contextlib.ExitStack() as stack:
        (block := rt.device("cpu:1")).__enter__()
        assert callable(block.__exit__) and str(rt.ones(1).device) == "cpu:1"
        block.__exit__(None, None, None)
        assert str(rt.ones(1).device) == "cpu:0"
        stack.enter_context(block)
        assert str(rt.ones(1).device) == "cpu:1"


def is_free(lock):
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_no_variable_stays_locked(run):
    variables = [rt.Variable(1.0), rt.Variable(2.0)]
    optimizer = rt.optim.SGD(variables, 0.1)
    step = run(lambda g: optimizer.update([g, g]))
    for _ in range(3):
        step(gradient := rt.asarray(1.0))
    for at in itertools.count():
        try:
            with interrupted(at):
                step(gradient)
        except KeyboardInterrupt:
            assert all(is_free(x._cell.lock) for x in variables), at
        else:
            break
    assert at > 5


@pytest.mark.parametrize("name", ["tape", "accumulator"])
def test_a_derivative_that_is_dropped_runs_no_python_to_swallow_an_interrupt(name):
    x = rt.ones(2)
    block = rt.GradientTape() if name == "tape" else rt.ForwardAccumulator(x, x)
    with block:
        if name == "tape":
            block.watch(x)
        y = rt.sin(x * x)
    (mark,), calls = y._value.marks, []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del block
    sys.setprofile(None)
    assert not calls and mark.tag.is_over and not (mark.inputs if name == "tape" else mark.value)


@pytest.mark.parametrize("use", [lambda part: part * 2, rt.stop_gradient, lambda part: part.__setitem__(0, 0)])
@pytest.mark.parametrize("is_dormant", [False, True])
def test_a_view_still_follows_its_tensor(use, is_dormant):
    for at in itertools.count():
        x = rt.zeros((2, 3)) * 2
        part = x[1][1:]
        if is_dormant:
            rt.stop_gradient(x)
            x[0] = 1
        try:
            with interrupted(at):
                use(part)
                rt.astype(x[:1], rt.int32)
                x[0] = 2
        except KeyboardInterrupt:
            rt.stop_gradient(x)
            x[1] = 3
            assert part.tolist() == [3, 3], at
        else:
            break
    assert at > 10
