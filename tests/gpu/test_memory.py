"""Copies, sharing and running out of memory. The double's streams are lazy, so a missing wait gives junk."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime.gpu import backend, streams
from tests.support import assert_equal

pytestmark = pytest.mark.not_core

LARGE = streams.MIN_OVERLAPPED_BYTES // 8 + 5


def round_trips():
    """Each array is changed, and each tensor dropped, while the copies are still queued."""
    source, results = np.arange(float(LARGE)), []
    for number in range(4):
        results.append(rt.asarray(source) + number)
        source += 1
    for number, result in enumerate(results):
        assert_equal((result * 2)[::-1], (2 * (np.arange(float(LARGE)) + 2 * number))[::-1])


def peer_copies():
    results = [(rt.arange(600.0, device="gpu:0") * number)[::2].to_device("gpu:1") + 1 for number in range(4)]
    rt.synchronize([rt.full(300, -1.0, device="gpu:0") for _ in range(8)])
    for number, result in enumerate(results):
        assert_equal(result, np.arange(600.0)[::2] * number + 1)


def borrow_from_cupy(cupy, take):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.arange(500.0) * 2
        result = take(array) + 1
        del array
        unrelated = rt.ones(1) + 1
        cupy.full(500, -1.0), cupy.full(500, -1.0)
        stream.synchronize()
    assert_equal(result, np.arange(500.0) * 2 + 1)
    assert unrelated.item() == 2


def lend_to_cupy(cupy, give):
    with cupy.cuda.Stream(non_blocking=True):
        result = give(rt.arange(500.0) * 2) + 1
        rt.synchronize([rt.full(500, -1.0) for _ in range(4)])
        np.testing.assert_array_equal(result.get(), np.arange(500.0) * 2 + 1)


@pytest.mark.parametrize("piece", [streams.PIECE_BYTES, streams.MIN_OVERLAPPED_BYTES, 4096])
def test_large_copies_to_and_from_the_host(gpu, piece, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", piece)
    monkeypatch.setattr(backend, "PIECE_BYTES", piece)
    round_trips()


def test_copies_between_gpus_stay_off_the_host(cupy, gpu):
    peer_copies()
    x = rt.ones(4, device="gpu:0")
    cupy.double.reset_counters()
    x.to_device("gpu:1")
    assert (cupy.double.syncs, cupy.double.event_waits, cupy.double.uploads) == ([0, 0],) * 3


def test_pinned_staging_is_bounded(cupy, gpu, monkeypatch):
    monkeypatch.setattr(streams, "MAX_HELD_BYTES", 3 * 8 * LARGE)
    monkeypatch.setattr(streams.Streams, "has_happened", lambda self, event: False)
    kept = [rt.asarray(np.zeros(LARGE)) for _ in range(10)]
    assert len(kept[0].device._backend.streams.held) == 3


@pytest.mark.parametrize(
    "take",
    [rt.asarray, lambda x: rt.asarray(x, copy=False), rt.from_dlpack, lambda x: rt.from_dlpack(x, copy=True)],
    ids=["copy", "share", "dlpack", "dlpack-copy"],
)
def test_an_array_comes_in_after_its_streams_work_and_outlives_its_owner(gpu, take):
    borrow_from_cupy(gpu, take)


@pytest.mark.parametrize("how", ["copy", "share", "dlpack", "asarray"])
def test_a_tensor_goes_out_after_our_work_and_outlives_its_handle(gpu, how):
    ways = {"copy": lambda x: x.cupy(), "share": lambda x: x.cupy(copy=False), "dlpack": gpu.from_dlpack}
    lend_to_cupy(gpu, ways.get(how, gpu.asarray))


def test_sharing_copies_nothing_and_copying_shares_nothing(gpu):
    array = gpu.arange(12.0).reshape(3, 4)[:, 1::2]
    for tensor in (rt.asarray(array, copy=False), rt.from_dlpack(array)):
        for shared in (tensor.cupy(copy=False), gpu.from_dlpack(tensor)):
            assert (shared.data.ptr, shared.strides) == (array.data.ptr, array.strides)
    tensor = rt.asarray(array)
    array[...] = -1
    tensor.cupy()[...] = -2
    assert tensor.tolist() == [[1, 3], [5, 7], [9, 11]]


def test_dlpack_reaches_the_cpu_by_a_copy(gpu):
    x = rt.arange(3.0)
    assert x.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="only be exported as a copy"):
        np.from_dlpack(x, device="cpu", copy=False)


@pytest.mark.parametrize("name", ["asarray", "from_dlpack"])
def test_cupy_cannot_cut_a_gradient_unseen(gpu, name):
    with pytest.raises(rt.errors.GradientCutError):
        rt.grad(lambda x: rt.sum(rt.asarray(getattr(gpu, name)(x)) * x))(rt.ones(2))


def test_dlpack_to_and_from_pytorch_on_the_card(gpu, real_gpus):
    torch = pytest.importorskip("torch")
    if real_gpus is None or not torch.cuda.is_available():
        pytest.skip("needs a real GPU that PyTorch can use")
    with torch.cuda.stream(torch.cuda.Stream()):
        doubled = rt.from_dlpack(torch.arange(1 << 24, device="cuda") + 1) * 2
        assert (torch.from_dlpack(doubled) - 2).sum().item() == (1 << 24) * ((1 << 24) - 1)


def test_nothing_is_reserved_ahead_and_the_figures_follow_the_tensors(cupy, gpu):
    before = rt.memory_stats()
    assert before["bytes_reserved"] < 1 << 14
    x = rt.zeros(1 << 17)
    rt.synchronize()
    assert rt.memory_stats("gpu:0")["bytes_in_use"] - before["bytes_in_use"] == 1 << 20
    del x
    after = rt.memory_stats("gpu:0")
    assert after["bytes_in_use"] == before["bytes_in_use"]
    assert after["bytes_reserved"] >= 1 << 20
    assert after["bytes_free"] < after["bytes_total"]


@pytest.mark.parametrize("way", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_running_out_of_memory_gives_the_sizes_and_leaves_the_device_usable(gpu, way):
    x = rt.arange(3.0)
    huge = way(lambda x: rt.full((1 << 36, 3), x[1]))(x)
    with pytest.raises(
        rt.errors.OutOfMemoryError, match=r"(?s)gpu:0 .* bytes are in use.*1,649,267,441,664.*test_memory"
    ):
        huge.numpy()
    assert way(lambda x: x + 1)(x).tolist() == [1, 2, 3]


def test_the_workspace_gives_way_to_a_tensor_that_needs_its_room(cupy, gpu):
    f = rt.function(lambda x: rt.sum(rt.roll(x + 1, 1, axis=0) * x))
    x = rt.ones(1 << 17)
    assert f(x).item() == 1 << 18
    cupy.double.memory_limit = rt.memory_stats()["bytes_in_use"] + (1 << 19)
    assert (x + 1)[0].item() == 2
    assert f(x).item() == 1 << 18


def test_a_stream_that_the_user_chose_stays_current(gpu):
    stream = gpu.cuda.Stream(non_blocking=True).use()
    try:
        x = rt.asarray(gpu.arange(3.0)) + rt.asarray(np.zeros((LARGE, 1)))
        assert x[0].cupy().tolist() == [0, 1, 2]
        assert gpu.cuda.get_current_stream() == stream
    finally:
        gpu.cuda.Stream.null.use()
