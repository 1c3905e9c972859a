"""CUDA graphs of traced functions, and index checks that cost no wait."""

import threading

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._compiler.cuda import schedule
from tests.gpu.training import Trainer, on_the_cpu
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.not_core

GATHERS = pytest.mark.parametrize("gathers", [False, True], ids=["one-graph", "around-a-gather"])
BOTH_WAYS = pytest.mark.parametrize("way", [lambda f: f, rt.function], ids=["eager", "traced"])


@GATHERS
@pytest.mark.parametrize("staged_bytes", [schedule.MAX_STAGED_BYTES, 0], ids=["staged", "in-place"])
def test_replayed_training_follows_the_cpu(gpu, gathers, staged_bytes, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_STAGED_BYTES", staged_bytes)
    trainer = Trainer(gathers=gathers)
    step = rt.function(trainer.step)
    losses = [step(*trainer.batch(number)) for number in range(12)]
    expected_losses, expected_params = on_the_cpu(12, gathers=gathers)
    assert step.trace_count == 1
    for actual, expected in zip([*losses, *trainer.params], [*expected_losses, *expected_params], strict=True):
        assert_close(actual, expected, ulps=64)


def test_a_warm_step_is_one_upload_and_one_graph_launch(cupy, gpu):
    trainer = Trainer(gathers=False)
    step, batches = rt.function(trainer.step), [trainer.batch(number) for number in range(8)]
    kept = [step(*batch) for batch in batches[:3]]
    cupy.double.reset_counters()
    kept += [step(*batch) for batch in batches[3:]]
    counts = cupy.double
    assert (counts.graph_launches[0], counts.uploads[0], counts.kernel_launches[0], counts.captures[0]) == (5, 5, 0, 0)


def test_large_factors_are_not_copied_and_replay_while_they_stay_put(cupy, gpu, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_STAGED_BYTES", 100)
    weight, x = rt.asarray(np.arange(64.0).reshape(8, 8)), rt.ones((1, 8))
    layers = rt.function(lambda x, weight: (x * 2 @ weight + 1) @ weight - 1)
    assert len(layers.lower(x, weight).kernels("cuda")) == 3
    rt.synchronize(layers(x, weight), layers(x, weight))
    cupy.double.reset_counters()
    results = [layers(x, weight), layers(x, weight + 1), layers(x, weight)]
    assert cupy.double.graph_launches[0] == 2
    for result, extra in zip(results, (0, 1, 0), strict=True):
        numbers = weight.numpy() + extra
        assert_equal(result, (np.full((1, 8), 2.0) @ numbers + 1) @ numbers - 1)


def three_launches(x, step):
    for _ in range(3):
        x = rt.roll(x + step, 1, axis=0)
    return x


def test_programs_take_turns_in_a_workspace_that_grows(gpu):
    f, results = rt.function(three_launches), []
    for step, size in enumerate([4, 4, 4, 5000, 4, 5000, 4, 5000, 4]):
        results.append((f(rt.zeros(size), float(step)), np.full(size, 3.0 * step)))
    for result, expected in results:
        assert_equal(result, expected)


def test_threads_launch_while_others_capture(gpu):
    results = {}

    def work(number):
        f = rt.function(three_launches)
        results[number] = [f(rt.zeros(4) + number, float(step)) * 2 for step in range(10)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {n: [x[0].item() for x in xs] for n, xs in results.items()} == {
        number: [2 * (number + 3 * step) for step in range(10)] for number in range(4)
    }


@BOTH_WAYS
@GATHERS
def test_a_training_step_never_waits_for_its_own_work(cupy, gpu, way, gathers):
    trainer = Trainer(gathers=gathers)
    step = way(trainer.step)
    for number in range(3):
        step(*trainer.batch(number))
    rt.synchronize()
    cupy.double.reset_counters()
    loss = step(*trainer.batch(3))
    assert (cupy.double.syncs[0], cupy.double.event_waits[0]) == (0, 0)
    assert not loss.is_ready()
    # An update waits for the verdict on the one before it, once its own work is queued.
    step(*trainer.batch(4))
    assert cupy.double.syncs[0] == 0
    assert cupy.double.event_waits[0] <= 1 + gathers


@BOTH_WAYS
@pytest.mark.parametrize("position", [0, 1], ids=["bad-row", "bad-label"])
def test_a_bad_index_during_replay_names_its_line_and_commits_nothing(gpu, way, position):
    trainer = Trainer(gathers=True)
    step = way(trainer.step)
    for number in range(4):
        step(*trainer.batch(number))
    before, batch = [param.numpy() for param in trainer.params], list(trainer.batch(4))
    batch[position][3] = 77
    loss = step(*batch)
    with pytest.raises(IndexError, match=r"(?s)Index 77 .*training\.py.*" + ("images", "cross_entropy")[position]):
        loss.item()
    for param, old in zip(trainer.params, before, strict=True):
        assert_equal(param, old)
    assert np.isfinite(step(*trainer.batch(5)).item())


@BOTH_WAYS
def test_a_bad_index_fails_what_depends_on_it_on_any_device_and_nothing_else(gpu, way):
    table = rt.arange(3)
    pick = way(lambda index: table[index])
    bad, good = pick(rt.asarray([9])), pick(rt.asarray([2]))
    again, moved = pick(bad + 50), bad.to_device("cpu") + 1
    assert good.tolist() == [2]
    with pytest.raises(IndexError, match="Index 9 "):
        rt.synchronize()
    rt.synchronize()
    for tensor in (bad, again, moved):
        with pytest.raises(IndexError, match="Index 9 "):
            tensor.numpy()


@BOTH_WAYS
@pytest.mark.parametrize("settings", [{}, {"inline_below": 0}, {"execution": "sync"}], ids=str)
def test_a_negative_integer_power_is_refused_in_every_mode(gpu, way, settings):
    is_sync = "execution" in settings
    with pytest.raises(ValueError, match="negative power -2"), rt.Context("gpu:0", **settings):
        way(rt.pow)(rt.asarray([2, 3]), rt.asarray([1, -2]))
        assert not is_sync


@BOTH_WAYS
def test_the_last_of_repeated_writes_wins(gpu, way):
    def write(x, index, values):
        x[index] = values
        return x

    index = np.random.default_rng(0).integers(0, 7, 5000)
    expected = [float(np.flatnonzero(index == slot)[-1]) for slot in range(7)]
    assert way(write)(rt.zeros(7), rt.asarray(index), rt.arange(5000.0)).tolist() == expected


def test_garbage_from_a_bad_index_raises_no_second_error(gpu):
    garbage = rt.asarray([99, 99])[rt.asarray([5])].to_device("cpu")
    with pytest.raises(IndexError, match="Index 5 "):
        rt.ones(3, device="cpu")[garbage].numpy()
    rt.synchronize()
