import threading

import ml_dtypes
import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._devices import exchanging
from tensorrt_lite._devices.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from tensorrt_lite._devices.rendezvous import Mailbox
from tests.devices.test_parallel import rows, stacked
from tests.support import assert_close, assert_equal
from tests.support.gates import PATIENCE

# Each with what it does to the components' values stacked, written with plain ops.
COLLECTIVES = {
    "sum": (all_reduce, lambda xs: rt.stack([rt.sum(xs, 0)] * len(xs))),
    "mean": (lambda x: all_reduce(x, "mean"), lambda xs: rt.stack([rt.mean(xs, 0)] * len(xs))),
    "max": (lambda x: all_reduce(x, "max"), lambda xs: rt.stack([rt.max(xs, 0)] * len(xs))),
    "min": (lambda x: all_reduce(x, "min"), lambda xs: rt.stack([rt.min(xs, 0)] * len(xs))),
    "gather": (lambda x: all_gather(x, 1), lambda xs: rt.stack([rt.concat(list(xs), axis=1)] * len(xs))),
    "scatter": (
        lambda x: reduce_scatter(x, "mean", axis=-1),
        lambda xs: rt.moveaxis(rt.mean(xs, 0).reshape(2, len(xs), -1), 1, 0),
    ),
    "broadcast": (lambda x: broadcast(x, 1), lambda xs: rt.stack([xs[1]] * len(xs))),
}


def on_rows(parallel, function):
    def of(xs):
        return rt.stack([part.to_device("cpu:0") for part in parallel.unpack(function(parallel.pack(list(xs))))])

    return of


def test_values_and_derivatives_are_those_of_plain_ops(parallel):
    xs, batch = rt.asarray(rows(parallel, 2, 6)), rt.asarray(rows(parallel, 2, 6, 2))
    for name, (collective, plain) in COLLECTIVES.items():
        ours, outcomes = on_rows(parallel, collective), []
        for f in (ours, plain):
            y, pull = rt.vjp(f, xs)
            weights = np.random.default_rng(1).standard_normal(y.shape)
            outcomes.append([y, *pull(weights), rt.jvp(f, (xs,), (xs**2,))[1], rt.vmap(f, 3)(batch)])
        for actual, expected in zip(*outcomes, strict=True):
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-14, 1e-14, err_msg=name, strict=True)


def test_they_are_traced_and_differentiated_in_loops(parallel):
    def f(x, total):
        def step(state, _):
            return rt.tanh(total(state * x)) + state, None

        return rt.sum(rt.scan(step, x, length=3)[0] * total(x))

    xs = rows(parallel, 4)
    expected = rt.grad(lambda xs: f(xs, lambda y: rt.sum(y, 0, keepdims=True)))(rt.asarray(xs))
    actual = rt.function(rt.grad(lambda x: f(x, all_reduce)))(parallel.pack(list(xs)))
    assert_close(stacked(parallel, actual), expected)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (7, 5)])
@pytest.mark.parametrize("scatters", [False, True])
def test_sums_of_every_dtype_have_the_same_bits_everywhere(monkeypatch, tasks, shape, scatters):
    monkeypatch.setattr(exchanging, "MIN_SCATTERED_BYTES", 0 if scatters else 1 << 30)
    parallel = rt.ParallelDevice([link.devices[0] for link in tasks.links.values()])
    for dtype in (np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32, np.complex128):
        xs = abs(rows(parallel, *shape) * 50).astype(dtype)
        wide = xs.astype(np.float32) if xs.dtype.itemsize == 2 else xs
        with np.errstate(over="ignore"):
            expected = np.asarray(wide[0] + wide[1] + wide[2]).astype(dtype)
        assert_equal(all_reduce(parallel.pack(list(xs))), expected)


def test_a_mean_of_halves_does_not_overflow_and_one_of_integers_is_a_float():
    with rt.ParallelDevice(["cpu:0", "cpu:1"]) as parallel:
        assert_equal(all_reduce(rt.asarray(np.float16(60_000)), "mean"), np.float16(60_000))
        assert_equal(all_reduce(parallel.device_ids, "mean"), 0.5)
        assert_equal(all_gather(parallel.device_ids == 1), [False, True])


@pytest.mark.parametrize(("limit", "expected"), [(0, 4), (64, 3), (1 << 20, 2)])
def test_the_leaves_of_a_pytree_travel_in_buckets(limit, expected):
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    pytree = {
        "a": rows(parallel, 2, 2),
        "b": rows(parallel, 3).astype("f4"),
        "c": rows(parallel),
        "d": rows(parallel, 9),
    }
    packed = {name: parallel.pack(list(x)) for name, x in pytree.items()}
    reduce = rt.function(lambda x: all_reduce(x, bucket_bytes=limit))
    for name, total in reduce(packed).items():
        assert_equal(total, pytree[name].sum(0))
    assert str(reduce.lower(packed).graph).count("= all_reduce") == expected


def test_a_plain_device_is_a_group_of_one():
    x = rt.asarray([[1.0, 2.0]])
    for result in (all_reduce(x, "mean"), all_reduce([x, x], "max")[1], all_gather(x), reduce_scatter(x), broadcast(x)):
        assert_equal(result, x)
        result += 1
    assert_equal(x, [[1.0, 2.0]])


def lonely(parallel):
    """The first component waits for the others, which never come."""
    return rt.function(lambda i: rt.cond(i == 0, lambda: all_reduce(i), lambda: i))(parallel.device_ids)


def test_a_time_out_aborts_the_group_until_it_is_rebuilt(names):
    parallel = rt.ParallelDevice(names, timeout_secs=0.1)
    with pytest.raises(errors.DeadlineExceededError, match=rf"waited 0\.1 s for {parallel.components[1]}"):
        rt.synchronize(lonely(parallel))
    with pytest.raises(errors.AbortedError, match="reset"):
        all_reduce(parallel.device_ids).item()
    assert parallel.unpack(parallel.device_ids + 1)[1].item() == 2
    parallel.reset()
    parallel._components.timeout = PATIENCE
    assert all_reduce(parallel.device_ids * 0 + 1).item() == len(names)


def test_an_abort_wakes_every_waiter(parallel, monkeypatch):
    take, waiting = Mailbox.take, threading.Semaphore(0)
    monkeypatch.setattr(Mailbox, "take", lambda *args: waiting.release() or take(*args))
    thread = threading.Thread(target=lambda: waiting.acquire(timeout=PATIENCE) and parallel.abort("Enough."))
    thread.start()
    with pytest.raises(errors.AbortedError, match="Enough"):
        rt.synchronize(lonely(parallel))
    thread.join()
    parallel.reset()
    assert broadcast(parallel.device_ids, 1).item() == 1


def test_components_that_call_different_collectives_are_told(parallel):
    f = rt.function(lambda i: rt.cond(i == 0, lambda: all_reduce(i), lambda: broadcast(i)))
    with pytest.raises(errors.AbortedError, match=r"called (all_reduce|broadcast).* where .* called"):
        rt.synchronize(f(parallel.device_ids))


def test_bad_arguments_are_refused(tmp_path):
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    x = rt.ones(3, device=parallel)
    for call, kind, message in [
        (lambda: all_reduce(x, "avg"), errors.ArgumentError, "mean"),
        (lambda: all_reduce(x > 0), errors.DTypeError, "integers"),
        (lambda: all_reduce(x, bucket_bytes=-1), errors.ArgumentError, "negative"),
        (lambda: reduce_scatter(x), errors.ShapeError, "2 equal parts"),
        (lambda: reduce_scatter(x, "max"), errors.ArgumentError, "max"),
        (lambda: all_gather(x, 1), errors.AxisError, "axis"),
        (lambda: broadcast(x, 2), errors.ArgumentError, "from 0 to 1"),
        (lambda: rt.save_function(tmp_path / "f", rt.function(all_reduce).lower(x)), errors.Error, "all_reduce"),
    ]:
        with pytest.raises(kind, match=message):
            call()
