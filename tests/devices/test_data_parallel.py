"""The example on local devices. `tests/distributed` runs it on a cluster."""

import functools

import numpy as np
import pytest

import tensorrt_lite as rt
from examples import data_parallel as example
from tests.support import assert_equal

STEPS = 45
batches = functools.cache(example.load_batches)


@functools.cache
def losses_on_one_device():
    """Plain eager code, on whole batches."""
    model, losses = example.make_model(), []
    optimizer = rt.optim.SGD(model, lr=0.05, momentum=0.9)
    for number in range(STEPS):
        images, labels = (rt.asarray(x[number % len(x)]) for x in batches())
        loss, grads = rt.value_and_grad(example.loss_of)(model, images, labels)
        optimizer.update(grads)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    return losses


def assert_follows_one_device(losses):
    assert list(losses) == list(range(STEPS))
    np.testing.assert_allclose(list(losses.values()), losses_on_one_device(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("names", [["cpu:0", "cpu:1"], ["gpu:0", "gpu:1"]], ids=str)
def test_two_devices_follow_one_at_the_same_total_batch(names, tmp_path, request):
    if "gpu:0" in names:
        request.getfixturevalue("cupy")
    assert_follows_one_device(example.train(rt.ParallelDevice(names), batches(), STEPS, tmp_path))


def test_no_tensor_passes_through_the_client_in_a_step(tasks, tmp_path):
    parallel = rt.ParallelDevice([link.devices[0] for link in tasks.links.values()])

    def bytes_sent_in(steps):
        before = sum(worker.traffic["bytes"] for worker in tasks.workers.values())
        example.train(parallel, batches(), steps, tmp_path / str(steps))
        return sum(worker.traffic["bytes"] for worker in tasks.workers.values()) - before

    # Each worker gets the state of the generator, and gives the loss.
    assert (bytes_sent_in(11) - bytes_sent_in(1)) / 10 == 3 * (16 + 4)


def test_replicas_are_saved_once_and_restored_to_any_devices(parallel, tmp_path):
    model = example.make_model()
    rt.save(tmp_path / "replicas", model.to_device(parallel))
    other = rt.nn.Sequential(rt.nn.Linear(784, 128), rt.nn.relu, rt.nn.Dropout(0.2), rt.nn.Linear(128, 10))
    for like in (other, other.to_device(parallel)):
        rt.load(tmp_path / "replicas", like=like)
        assert_equal(like.state_dict()["3.weight"], model.state_dict()["3.weight"])
    with pytest.raises(rt.errors.PlacementError, match=r"'ids'.*differ"):
        rt.save(tmp_path / "different", {"ids": parallel.device_ids})


def test_all_replicas_skip_a_step_when_one_overflows():
    parallel = rt.ParallelDevice(["cpu:0", "cpu:1"])
    w = rt.Variable(np.ones(2, np.float32), device=parallel)
    scaler = rt.optim.LossScaler(rt.optim.SGD([w], lr=0.5), init_scale=2.0)
    for other, is_taken, expected in [(np.inf, False, 1), (1, True, 0)]:
        gradient = parallel.pack([np.ones(2, np.float32), np.full(2, other, np.float32)])
        assert scaler.update([gradient], transform=rt.distributed.all_reduce).item() is is_taken
        assert w.tolist() == [expected] * 2


def test_a_saved_function_that_draws_is_not_loaded_onto_a_parallel_device(tmp_path):
    parallel, rng = rt.ParallelDevice(["cpu:0", "cpu:1"]), rt.random.default_rng(0)
    for name, function in {"plain": lambda x: x + 1, "noisy": lambda x: x + rng.random()}.items():
        rt.save_function(tmp_path / name, rt.function(function).lower(rt.ones(())))
    assert rt.load_function(tmp_path / "plain", device=parallel)(rt.ones((), device=parallel)).item() == 2
    with pytest.raises(rt.errors.PlacementError, match="draws"):
        rt.load_function(tmp_path / "noisy", device=parallel)
