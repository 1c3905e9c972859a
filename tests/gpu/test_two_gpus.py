"""Collectives between two GPUs: real ones with NCCL under --gpu, or else the double's."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._base import dtypes
from tensorrt_lite._devices import nccl
from tensorrt_lite._devices.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from tensorrt_lite._runtime import manager
from tests.support import assert_equal
from tests.support.gates import PATIENCE

pytestmark = pytest.mark.not_core


@pytest.fixture
def pair(gpu):
    if len(manager.gpus()) < 2:
        pytest.skip("needs two GPUs")
    rt.set_default_context(rt.Context("cpu", logical_cpus=2))
    # A fallback to the host would warn, which fails the test.
    return rt.ParallelDevice(["gpu:0", "gpu:1"], timeout_secs=3 * PATIENCE)


def every_collective(x):
    moved = [all_gather(x), broadcast(x, 1)]
    if x.dtype == dtypes.bool_:
        return moved
    return [*moved, all_reduce(x), *([reduce_scatter(x, axis=1)] if x.ndim == 2 else [])]


def outcome(parallel, function, values):
    """The shape, dtype and bytes of each component's results, and of its input afterwards."""
    x = parallel.pack(list(values))
    parts = parallel.unpack([*function(x), x])
    return [(y.shape, y.dtype, y.numpy().tobytes()) for part in parts for y in part]


@pytest.mark.parametrize("name", dtypes.NAMES)
def test_the_bits_are_those_of_the_host(pair, name):
    """A sum of two has no order. The integers use all their bits, so some of their sums wrap."""
    cpus, dtype = rt.ParallelDevice(["cpu:0", "cpu:1"]), dtypes.as_dtype(name)
    random = np.random.default_rng(0)
    for shape in [(), (0, 2), (3, 6)]:
        real, imaginary = random.standard_normal((2, 2, *shape))
        values = {"b": real > 0, "c": real + 1j * imaginary}.get(dtype.kind, real)
        values = (real.view(np.int64) * 12345 if dtype.kind in "iu" else values).astype(dtype)
        assert outcome(pair, every_collective, values) == outcome(cpus, every_collective, values)


def test_large_and_strided_inputs(pair):
    values = np.random.default_rng(0).standard_normal((2, 514, 301), np.float32)
    x = pair.pack(list(values))
    assert_equal(all_reduce(x.T), values.sum(0).T)
    assert_equal(all_gather(x[::-2, 1:]), np.concatenate(values[:, ::-2, 1:]))
    assert_equal(broadcast(rt.broadcast_to(x[1], (3, 301))), np.broadcast_to(values[0, 1], (3, 301)))


def test_they_run_between_the_pieces_of_a_traced_function(pair):
    step = rt.function(lambda x: all_reduce(x @ x @ x @ x) - x)
    for seed in range(4):
        values = np.random.default_rng(seed).integers(-2, 3, (2, 4, 4)).astype(np.float32)
        for part, own in zip(pair.unpack(step(pair.pack(list(values)))), values, strict=True):
            assert_equal(part, np.linalg.matrix_power(values, 4).sum(0) - own)


def test_a_time_out_frees_a_gpu_whose_peer_never_launched(pair, monkeypatch):
    ids, launch = pair.device_ids, nccl._Transfer.launch
    assert all_reduce(ids).item() == 1

    def on_the_first_alone(transfer, *args):
        if transfer._source.device.id == 0:
            launch(transfer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(nccl._Transfer, "launch", on_the_first_alone)
        patch.setattr(pair._components, "timeout", 0.2)
        with pytest.raises(errors.DeadlineExceededError):
            all_reduce(ids).item()
    assert [part.item() for part in pair.unpack(ids + 1)] == [1, 2]
    pair.reset()
    assert all_reduce(ids + 1).item() == 3
