"""DLPack on the CPU, bfloat16, and memory figures."""

import numpy as np
import pytest
import torch

import tensorrt_lite as rt
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


@pytest.mark.cpu_only
def test_dlpack_shares_with_numpy_and_pytorch():
    source = torch.arange(6.0).reshape(2, 3)
    x = rt.from_dlpack(source)
    shared = np.from_dlpack(x)
    assert shared.ctypes.data == source.data_ptr() == torch.from_dlpack(x).data_ptr()
    assert not shared.flags.writeable
    assert torch.from_dlpack((x + 1)[::-1]).tolist() == [[4, 5, 6], [1, 2, 3]]


def test_from_dlpack_copies_on_request_and_to_another_device():
    source = np.zeros(3)
    copies = rt.from_dlpack(source, copy=True), rt.from_dlpack(source, device=rt.current_context().device, copy=True)
    source += 7
    assert [x.tolist() for x in copies] == [[0, 0, 0]] * 2
    assert copies[1].device is rt.current_context().device
    with pytest.raises(TypeError, match="does not support DLPack"):
        rt.from_dlpack([1.0])


@pytest.mark.parametrize("way", [lambda f: f, rt.function], ids=["eager", "traced"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_network_in_halves_follows_float32(way, dtype):
    random = np.random.default_rng(0)
    halves = [rt.asarray(random.standard_normal(shape) / 4, dtype=dtype) for shape in [(8, 16), (16, 5), (16,)]]
    labels = rt.asarray(random.integers(0, 5, 8))

    def loss(x, weight, scale):
        return rt.nn.cross_entropy(rt.nn.relu(rt.nn.layer_norm(x * 2.0, scale, None)) @ weight, labels)

    both = rt.value_and_grad(loss, (0, 1, 2))
    value, gradients = way(both)(*halves)
    exact_value, exact_gradients = both(*[x.astype(rt.float32) for x in halves])
    for actual, exact in zip((value, *gradients), (exact_value, *exact_gradients), strict=True):
        assert_close(actual, exact.astype(dtype), ulps=2)


@pytest.mark.parametrize("way", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_bfloat16_sums_in_float32_and_draws_below_one(way):
    totals = way(lambda x: (x.sum(axis=0), x.mean(), x.cumsum(axis=0)[-1], x.max()))(
        rt.ones((1024, 2), dtype="bfloat16")
    )
    for total, expected in zip(totals, ([1024] * 2, 1, [1024] * 2, 1), strict=True):
        assert_equal(total, np.array(expected, rt.bfloat16))
    draws = way(lambda: rt.random.default_rng(0).random(4096, rt.bfloat16))()
    assert (draws.min().item(), draws.max().item()) == (0, 1 - 2**-8)


def test_memory_stats_of_any_device():
    stats = rt.memory_stats()
    assert list(stats) == ["bytes_in_use", "bytes_reserved", "bytes_free", "bytes_total"]
    assert stats["bytes_in_use"] <= stats["bytes_reserved"] < stats["bytes_total"]
    assert 0 < stats["bytes_free"] <= stats["bytes_total"]
