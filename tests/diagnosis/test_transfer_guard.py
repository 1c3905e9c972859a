"""`transfer_guard` gives the same reports on a CPU as on a GPU."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import ArgumentError, TransferError
from tests.support.planted import assert_names_planted_line, eager_and_traced, planted_place

pytestmark = pytest.mark.usefixtures("mode")


def refusal_of(function, *args):
    with rt.transfer_guard("raise"), pytest.raises(TransferError) as caught:
        function(*args)
    return caught.value


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[0].item(), ".item() waits"),
        (lambda x: x.numpy(), ".numpy() waits"),
        (lambda x: x.tolist(), ".tolist() waits"),
        (lambda x: bool(x[0]), "bool() waits"),
        (lambda x: float(x[0]), "float() waits"),
        (lambda x: np.asarray(x), "np.asarray() waits"),
        (lambda x: repr(x), "Printing"),
        (lambda x: f"{x[0]:.2f}", "Printing"),
        (lambda x: x[x > 0], "Indexing with a mask waits"),
        (lambda x: rt.nonzero(x), "depends on data"),
        (lambda x: rt.linalg.inv(rt.eye(2) * x), "to learn whether it has failed"),
        (lambda x: rt.asarray(np.ones(4)), "float64[4] (32 bytes) is copied from the host"),
        (lambda x: x + np.ones(2), "for add"),
        (lambda x: x.to_device("cpu:1"), "to cpu:1"),
        (lambda x: rt.function(lambda x: x + 1)(np.ones(2)), "from the host"),
    ],
)
def test_each_wait_and_copy_is_refused_by_its_line(function, words):
    message = str(refusal_of(function, rt.asarray([1.0, 2.0])))
    assert words in message
    assert f"{__file__}:{function.__code__.co_firstlineno}:" in message


def test_an_upload_for_a_write_in_place_is_refused():
    x = rt.zeros(10_000) + 0
    assert "from the host" in str(refusal_of(x.__setitem__, slice(3), np.ones(3)))
    assert x.sum().item() == 0


@eager_and_traced
def test_an_implicit_copy_names_the_op_that_needs_it(wrap):
    steps = rt.Variable(0)

    def mixed(x, y):
        doubled = x * 2
        total = doubled + y  # planted
        steps.assign_add(1)
        return total

    function, x, y = wrap(mixed), rt.ones(3), rt.ones(3, device="cpu:1")
    function(x, y)
    error = refusal_of(function, x, y)
    assert f"float64[3] (24 bytes) is copied from cpu:1 to {x.device}" in str(error)
    assert_names_planted_line(error, mixed)
    assert steps.item() == 1


def test_the_copy_of_a_gradient_names_the_forward_line():
    def moved(x):
        return rt.sum(x.to_device("cpu:1"))  # planted

    x = rt.ones(3)
    with rt.GradientTape() as tape:
        tape.watch(x)
        y = moved(x)
    assert_names_planted_line(refusal_of(tape.gradient, y, x), moved)


@eager_and_traced
def test_a_predicate_is_a_wait_also_inside_a_scan(wrap):
    def step(x, _):
        return rt.while_loop(lambda x: x < 10, lambda x: x * 2, x), None  # planted

    function, x = wrap(lambda x: rt.scan(step, x, length=2)), rt.asarray(1.0)
    function(x)
    assert_names_planted_line(refusal_of(function, x), step)


@eager_and_traced
def test_a_step_that_stays_on_its_device_passes(wrap):
    weights, x, random = rt.Variable([1.0, 2.0]), rt.ones((3, 2)), rt.random.default_rng(0)
    optimizer = rt.optim.Adam([weights], lr=0.1)
    random.random(1)

    def loss(weights, scale):
        last, _ = rt.scan(lambda total, row: (total + row * weights, None), rt.zeros(2), x)
        return rt.sum(rt.nn.softmax(last + random.normal(size=2)) * last) * scale + np.float64(2)

    step = wrap(lambda scale: optimizer.update([rt.grad(loss)(weights, scale)]))
    with rt.transfer_guard("raise"):
        step(0.5)
        x[0, 1] = 3.0
        rt.synchronize(weights)
        asyncio.run(rt.ready(x))
        rt.synchronize()
    assert weights.tolist() != [1, 2]


def test_log_reports_each_line_once_and_then_the_counts(caplog):
    def read(x):
        return x.item()  # planted

    x = rt.ones(())
    with rt.transfer_guard("log"):
        assert [read(x) for _ in range(5)] == [1] * 5
        x.numpy()
        assert len(caplog.records) == 2
    first, second, counts = caplog.messages
    assert planted_place(read) in first
    assert "x.numpy()" in second
    assert counts.splitlines()[1:] == [f"       5  {planted_place(read)} return x.item()  # planted"]
    assert {(record.name, record.levelname) for record in caplog.records} == {("tensorrt_lite.transfers", "WARNING")}


def test_the_innermost_block_of_the_thread_or_task_decides(caplog):
    x = rt.ones(())

    async def guarded(entered):
        with rt.transfer_guard("raise"):
            entered.set()
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    async def both():
        task = asyncio.create_task(guarded(entered := asyncio.Event()))
        await entered.wait()
        assert not task.done() and x.item() == 1
        await task

    asyncio.run(both())
    with rt.transfer_guard("raise"), ThreadPoolExecutor() as pool:
        assert pool.submit(x.item).result() == 1
        with rt.transfer_guard("allow"):
            assert x.item() == 1
        assert not caplog.records
        with rt.transfer_guard("log"):
            assert x.item() == 1
        with pytest.raises(TransferError):
            x.item()
    assert x.item() == 1 and len(caplog.records) == 1


def test_handing_a_tensor_over_on_its_device_is_no_transfer(mode):
    x = rt.ones(2)
    with rt.transfer_guard("raise"):
        assert (x.cupy() if mode.on_gpu else np.from_dlpack(x)).shape == (2,)
    if mode.on_gpu:
        assert "DLPack" in str(refusal_of(lambda: np.from_dlpack(x, device="cpu")))


@pytest.mark.parametrize("level", ["disallow", None, ["log"]])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(ArgumentError, match="log"):
        rt.transfer_guard(level)
