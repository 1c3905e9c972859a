import gc
import threading
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._devices.collectives import all_reduce
from tensorrt_lite._runtime import forking, manager
from tests.doubles.devices import Boxing
from tests.support import assert_close, assert_equal
from tests.support.gates import PATIENCE


def rows(parallel, *shape):
    """One row for each component."""
    return np.random.default_rng(0).standard_normal((len(parallel.components), *shape))


def stacked(parallel, x):
    return rt.asarray(np.stack([part.numpy() for part in parallel.unpack(x)]), device="cpu:0")


def test_each_component_computes_on_its_own_value(parallel):
    values = rows(parallel, 2, 3)
    y = rt.tanh(parallel.pack(list(values))) * 2 + parallel.device_ids
    assert (y.device, y.shape) == (parallel, (2, 3))
    assert tuple(part.device for part in parallel.unpack(y)) == parallel.components
    assert_close(stacked(parallel, y), np.tanh(values) * 2 + np.arange(len(values))[:, None, None])


def test_pytrees_are_packed_and_split(parallel):
    values = rows(parallel, 4, 2)
    packed = parallel.pack([{"x": row, "rank": (rank,)} for rank, row in enumerate(values)])
    assert [pytree["rank"][0].item() for pytree in parallel.unpack(packed)] == list(range(len(values)))
    by_rows, by_columns = parallel.split([np.concatenate(values)])[0], parallel.split(np.hstack(values), axis=-1)
    for x in (packed["x"], by_rows, by_columns):
        assert_equal(stacked(parallel, x), values)


def test_a_value_can_be_read_only_if_the_components_agree(parallel):
    with parallel:
        same = rt.asarray([1.5, np.nan]) * 2
    assert_equal(same.to_device("cpu:0"), [3, np.nan])
    different = parallel.device_ids * 1.0
    for read in (different.item, different.numpy, lambda: different.to_device("cpu:0").item()):
        with pytest.raises(errors.PlacementError, match="unpack"):
            read()
    first, second = parallel.components[:2]
    assert str(different).startswith(f"{{{first}: 0., {second}: 1.")


def test_variables_hold_a_value_for_each_component(parallel):
    with parallel:
        v = rt.Variable([1.0, 2.0])
    add = rt.function(lambda: v.assign_add(parallel.device_ids))
    add(), add()
    v[0] = -1
    assert_equal(stacked(parallel, v), [[-1.0, 2 + 2 * rank] for rank in range(len(parallel.components))])


def test_components_draw_what_one_device_would_for_all_of_them(parallel):
    ours, alone = rt.random.default_rng(5), rt.random.default_rng(5)
    draw = rt.function(lambda: ours.random((4,)))
    with parallel:
        drawn = [ours.random((4,)), draw(), draw()]
        batched = rt.vmap(lambda _: ours.random(()), randomness="different")(rt.arange(5))
    for x in drawn:
        assert_equal(stacked(parallel, x), alone.random((len(parallel.components), 4)))
    assert_equal(stacked(parallel, batched).T, alone.random((5, len(parallel.components))))
    assert ours.random().item() == alone.random().item()


@pytest.mark.parametrize("how", ["eager", "inside a trace", "of a trace"])
def test_gradients_cross_pack_unpack_and_copies(parallel, how):
    def on_parallel(xs, shared):
        y = rt.sin(parallel.pack(list(xs)) * shared)
        parts = [rt.sum(part).to_device("cpu:0") for part in parallel.unpack(y)]
        return parts[0] * parts[1] + all_reduce(rt.sum(y * y)).to_device("cpu:0")

    def on_one(xs, shared):
        y = rt.sin(xs * shared)
        return rt.sum(y[0]) * rt.sum(y[1]) + rt.sum(y * y)

    args = rt.asarray(rows(parallel, 3)), rt.asarray([0.5, -1.0, 2.0])
    gradient = rt.grad(rt.function(on_parallel) if how == "of a trace" else on_parallel, (0, 1))
    actual = (rt.function(gradient) if how == "inside a trace" else gradient)(*args)
    for one, other in zip(actual, rt.grad(on_one, (0, 1))(*args), strict=True):
        assert_close(one, other)
    if how == "eager" and str(parallel.components[1]) == "cpu:1":
        rt.check_gradients(on_parallel, args, order=2, traced=False)
        batch = rt.stack([args[1], args[1] * 2])
        for of in (lambda f: f, lambda f: rt.grad(f, 1)):
            assert_close(*(rt.vmap(of(f), (None, 0))(args[0], batch) for f in (on_parallel, on_one)))


def test_a_shared_input_of_a_batched_pack_gets_its_own_components_gradient():
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])

    def total(shared):
        each = rt.vmap(lambda x: parallel.unpack(parallel.pack([x, shared]) ** 2)[1])(rt.ones((4, 2)))
        return rt.sum(each)

    assert_equal(rt.grad(total)(rt.asarray([1.0, 3.0])), [8.0, 24.0])


def test_each_component_takes_its_own_way_through_a_branch_and_a_loop(parallel):
    @rt.function
    def f(rank):
        doubled = rt.while_loop(lambda s: s[0] < rank, lambda s: (s[0] + 1, s[1] * 2), (rank * 0, rank * 0 + 1.0))[1]
        return rt.cond(rank == 1, lambda: -doubled, lambda: doubled)

    assert stacked(parallel, f(parallel.device_ids)).tolist() == [1, -2, 4][: len(parallel.components)]


def test_a_failing_component_fails_the_op_with_its_own_error_and_changes_no_variable(parallel):
    with parallel:
        table, total = rt.asarray([1.0, 2.0, 3.0]), rt.Variable(0.0)
    step = rt.function(lambda i: all_reduce(total.assign_add(all_reduce(rt.take(table, i)))))
    ids = parallel.device_ids
    with pytest.raises(errors.IndexingError, match=r"(?s)70.*rt\.take\(table, i\)"):
        rt.synchronize(step(rt.where(ids == 1, 70, ids)))
    assert total.item() == 0
    step(ids)
    assert total.item() == sum([1, 2, 3][: len(parallel.components)])


def test_a_failing_component_stops_its_siblings_endless_loops(parallel):
    @rt.function
    def f(rank):
        def endless():
            return rt.while_loop(lambda x: x > 0, lambda x: x * 1, rank * 0 + 1)

        return rt.cond(rank == 1, lambda: rt.take(rt.arange(3), rank + 8), endless)

    with parallel, pytest.raises(errors.IndexingError, match="9"):
        rt.synchronize(f(parallel.device_ids))
    assert all_reduce(parallel.device_ids, "max").item() == len(parallel.components) - 1


def test_the_components_run_at_once_on_threads_of_their_own():
    parallel, barrier, threads = rt.ParallelDevice(["cpu:0", "cpu:1", "cpu:2"]), threading.Barrier(3), set()

    def kernel(x):
        threads.add(threading.current_thread())
        barrier.wait(PATIENCE)
        return x

    meet = rt.define_op("meet_the_others", cpu=kernel)
    rt.synchronize(meet(parallel.device_ids))
    assert len(threads - {threading.current_thread()}) == 3
    del parallel
    gc.collect()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_threads_that_share_a_device_keep_their_collectives_apart(parallel):
    count, totals = len(parallel.components), {}

    def work(number):
        totals[number] = [all_reduce(parallel.device_ids * 0 + number + i) for i in range(10)]

    threads = [threading.Thread(target=work, args=(100 * number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert {n: [x.item() for x in xs] for n, xs in totals.items()} == {
        n: [count * (n + i) for i in range(10)] for n in (0, 100, 200, 300)
    }


def test_check_numerics_looks_at_every_component(parallel):
    for f in (rt.log, rt.function(rt.log)):
        with rt.check_numerics(), pytest.raises(errors.NumericsError, match=r"log made -inf.*x = 0\.0"):
            f(abs(parallel.device_ids - 1.0))


def test_bad_arguments_are_refused(tasks):
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    for call, kind, message in [
        (lambda: rt.ParallelDevice("cpu:0"), errors.ArgumentTypeError, "a list"),
        (lambda: rt.ParallelDevice([]), errors.ArgumentError, "got none"),
        (lambda: rt.ParallelDevice(["cpu:0", "cpu"]), errors.ArgumentError, "distinct"),
        (lambda: rt.ParallelDevice([parallel, "cpu:2"]), errors.ArgumentError, "not parallel"),
        (lambda: rt.ParallelDevice(["cpu:0", "/job:worker/task:0"]), errors.ArgumentError, "all local or all remote"),
        (lambda: rt.ParallelDevice(["cpu:0", "cpu:9"]), errors.DeviceNotFoundError, "cpu:9"),
        (lambda: rt.ParallelDevice(["cpu:0"], timeout_secs=0), errors.ArgumentError, "timeout"),
        (lambda: parallel.pack([1.0]), errors.ArgumentError, "2 values"),
        (lambda: parallel.pack([{"a": 1.0}, {"a": 1}]), errors.DTypeError, r"values\[1\]\['a'\]"),
        (lambda: parallel.pack([np.ones(2), np.ones(3)]), errors.ShapeError, "one shape"),
        (lambda: parallel.pack([{"a": 1}, {"b": 1}]), errors.ArgumentError, "keys"),
        (lambda: parallel.pack([parallel.device_ids, 1]), errors.PlacementError, "already"),
        (lambda: parallel.unpack(rt.ones(2)), errors.PlacementError, "lies on cpu:0"),
        (lambda: parallel.split(np.ones(3)), errors.ShapeError, "2 equal parts"),
        (
            lambda: rt.function(lambda x: rt.cond(x > 0, *[lambda: parallel.pack([x, x])] * 2))(rt.ones(())),
            errors.TracingError,
            "pack",
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_generators_can_be_spawned_inside_the_block(parallel):
    with parallel:
        drawn = rt.random.default_rng(2).spawn(1)[0].random((2,))
    assert_equal(stacked(parallel, drawn), rt.random.default_rng(2).spawn(1)[0].random((len(parallel.components), 2)))


def test_a_device_of_one_component_attracts_ops_and_is_found_by_its_name():
    parallel, box = rt.ParallelDevice(["cpu:1"]), rt.register_device("box", Boxing())
    assert (rt.ones(1, device=box) + rt.ones(1, device=str(parallel))).device is parallel


def test_the_transfer_guard_passes_what_stays_on_its_component():
    parallel, twice = rt.ParallelDevice(["cpu:0", "cpu:1"]), rt.define_op("twice_in_place", cpu=lambda x: x * 2)
    with rt.transfer_guard("raise"):
        parts = parallel.unpack(twice(parallel.device_ids))
        parallel.pack(parts)
        with pytest.raises(errors.TransferError, match="from cpu:1"):
            parallel.pack(parts[::-1])


def test_a_fork_waits_for_the_components_kernels():
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    manager._before_fork()
    is_paused = parallel._executor.in_kernel.locked()
    forking.resume()
    assert is_paused


def test_cancelling_stops_a_running_loop(parallel):
    endless = rt.function(lambda x: rt.while_loop(lambda x: x >= 0, lambda x: x * 1, x))
    ids, cancellation = parallel.device_ids, rt.CancellationManager()
    rt.synchronize(endless(ids - 5))
    threading.Timer(0.1, cancellation.cancel).start()
    with pytest.raises(errors.CancelledError), cancellation:
        rt.synchronize(endless(ids))
    assert endless(ids * 0 - 1).item() == -1


def test_a_components_exception_is_the_cause():
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    fails_on_second = rt.define_op("fails_on_second", cpu=lambda x: x * (1 // (1 - int(x))))
    with pytest.raises(errors.KernelError, match="On cpu:1") as caught:
        rt.synchronize(fails_on_second(parallel.device_ids))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_aborted_collective_keeps_no_tensor():
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    x = parallel.device_ids * 1.0
    array = weakref.ref(x._value.result().content[0])
    parallel.abort()
    with pytest.raises(errors.AbortedError):
        rt.synchronize(all_reduce(x))
    del x
    gc.collect()
    assert array() is None


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_branches_that_draw_different_shapes_share_no_numbers(parallel, run):
    rng = rt.random.default_rng(0)

    def draw(rank):
        return rt.cond(rank == 0, lambda: rng.random(8), lambda: rt.concat([rng.random(4), rng.random(4)]))

    with parallel:
        drawn = [part.numpy() for _ in range(2) for part in parallel.unpack(run(draw)(parallel.device_ids))]
    assert len(np.unique(drawn)) == np.size(drawn)
