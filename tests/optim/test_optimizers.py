"""Optimizers, against PyTorch."""

import numpy as np
import pytest
import torch

import tensorrt_lite as rt
from tensorrt_lite.optim import SGD, Adam
from tests.autodiff.test_gradients import eager_and_traced
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


@eager_and_traced
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.3}),
        ("SGD", {"momentum": 0.5, "nesterov": True, "weight_decay": 0.3}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
    ids=str,
)
def test_steps_equal_pytorchs(name, options, run):
    random = np.random.default_rng(0)

    def draw():
        wide, narrow, real, imaginary = random.standard_normal((4, 2, 3))
        return [wide, narrow[0].astype(np.float32), real + 1j * imaginary]

    start = draw()
    ours = [rt.Variable(x, device=device) for x, device in zip(start, [None, "cpu:1", None], strict=True)]
    theirs = [torch.tensor(x) for x in start]
    optimizer = getattr(rt.optim, name)(ours, 0.1, **options)
    oracle = getattr(torch.optim, name)(theirs, 0.1, **options)
    update = run(lambda grads: optimizer.update(grads))
    for step in range(6):
        grads = draw()
        if step == 3:
            optimizer.lr = oracle.param_groups[0]["lr"] = 0.03
        if step == 1:
            grads[0] = None
            optimizer.update(grads)
        else:
            update(grads)
        for param, g in zip(theirs, grads, strict=True):
            param.grad = None if g is None else torch.tensor(g)
        oracle.step()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected.numpy())
    assert str(ours[1].device) == "cpu:1"


@eager_and_traced
def test_a_schedule_gets_the_number_of_steps_taken(run):
    params = {"a": rt.Variable(0.0), "b": [rt.Variable(0.0)]}
    optimizer = SGD(params, lambda step: 0.5**step)
    step = run(lambda: optimizer.update({"b": (2.0,), "a": -1.0}))
    for _ in range(3):
        step()
    assert (params["a"].item(), params["b"][0].item()) == (1.75, -3.5)


def test_halves_keep_their_state_in_single_precision():
    v = rt.Variable(np.float16([1, 1]))
    Adam(v, 0.25).update(np.float16([1e-4, 0]))
    assert_equal(v, np.float16([0.75, 1]))


@eager_and_traced
def test_a_step_with_a_failed_gradient_changes_nothing(run):
    a, b = rt.Variable([0.0]), rt.Variable([0.0], device="cpu:1")
    optimizer = SGD({"a": a, "b": b}.values(), lambda step: 1 + step, momentum=0.5)
    step = run(lambda g, rows: optimizer.update([g, g[rows]]))
    with pytest.raises(IndexError):
        step(rt.ones(1), np.array([5]))
        rt.synchronize()
    step(rt.ones(1), np.array([0]))
    assert (a.tolist(), b.tolist()) == ([-1], [-1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda v: SGD([], 0.1), "no variables"),
        (lambda v: SGD([v, v], 0.1), "twice"),
        (lambda v: SGD({"w": rt.ones(2)}, 0.1), r"params\['w'\] is a Tensor"),
        (lambda v: SGD(rt.Variable(1), 0.1), "int64"),
        (lambda v: SGD(v, -0.1), "lr"),
        (lambda v: Adam(v, betas=(0.9, 1)), "betas"),
        (lambda v: Adam(v).update(np.ones(1)), "shape"),
        (lambda v: Adam([v]).update([]), "1 items"),
        (lambda v: Adam(v).update(np.ones(2) * 1j), "imaginary"),
        (lambda v: SGD(v, lambda step: np.ones((3, 1))).update(np.ones(2)), "one learning rate"),
    ],
)
def test_misuse_changes_nothing(misuse, message):
    v = rt.Variable([1.0, 2.0])
    with pytest.raises(rt.errors.Error, match=message):
        misuse(v)
    assert v.tolist() == [1, 2]
