"""Models and optimizers that the first release pickled. `training()` made the fixture, on that release."""

import pickle

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import nn, optim
from tests.support import ROOT, assert_close

OPTIMIZERS = {
    "sgd": lambda model: optim.SGD(model, 0.1, momentum=0.8, nesterov=True, weight_decay=0.3),
    "adamw": lambda model: optim.AdamW(model, 0.1, betas=(0.7, 0.8), eps=0.01, weight_decay=0.5, no_decay=is_bias),
    "scaler": lambda model: optim.LossScaler(optim.Adam(model, 0.1), growth_factor=4, growth_interval=2),
}
STORED = ROOT / "tests/fixtures/training-v1.pickle"


def is_bias(name, _):
    return name.endswith("bias")


def step(model, optimizer):
    scale = getattr(optimizer, "scale", lambda loss: loss)
    optimizer.update(rt.grad(lambda model: scale(rt.sin(model(np.float32([1, -2]))).sum()))(model))


def training(name):
    rt.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = OPTIMIZERS[name](model)
    step(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_if_unbroken(name):
    stored, unbroken = pickle.loads(STORED.read_bytes())[name], training(name)
    for _ in range(3):
        step(*stored), step(*unbroken)
    for actual, expected in zip(stored[0].parameters().values(), unbroken[0].parameters().values(), strict=True):
        assert_close(actual, expected)
    assert getattr(stored[1], "loss_scale", None) == getattr(unbroken[1], "loss_scale", None)


def test_a_frozen_layer_stays_frozen():
    model = pickle.loads(STORED.read_bytes())["frozen"]
    assert list(model.parameters()) == ["1.weight", "1.bias"]
    assert len(model.unfreeze().parameters()) == 4


def test_a_manager_keeps_its_setting():
    assert repr(pickle.loads(STORED.read_bytes())["manager"]) == "CheckpointManager('memory://run', keep=5)"
