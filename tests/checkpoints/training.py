"""A training run that resumes, and prints a digest of all that it ends with."""

import hashlib
import os
import signal

import tensorrt_lite as rt
from tensorrt_lite import nn
from tests.checkpoints.support import bits


def main(folder, seed, fatal_step=None):
    rt.random.seed(seed)
    model = nn.Sequential(nn.Linear(4, 128), nn.BatchNorm1d(128), nn.relu, nn.Dropout(0.3), nn.Linear(128, 128))
    optimizer = rt.optim.AdamW(model, lr=lambda step: 0.01 / (1 + step))
    state = {"model": model, "optimizer": optimizer, "data": rt.random.default_rng(seed), "losses": []}

    @rt.function
    def train():
        x = state["data"].standard_normal((16, 4), dtype=rt.float32)
        loss, grads = rt.value_and_grad(lambda model: nn.cross_entropy(model(x), rt.argmax(x, axis=1)))(model)
        optimizer.update(grads)
        return loss

    manager = rt.CheckpointManager(folder)
    start = manager.restore(state) or 0
    for step in range(start + 1, 21):
        state["losses"].append(train().item())
        if step % 3 == 0:
            manager.save(step, state)
        if step == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
    print(start, len(state["losses"]), hashlib.sha256(repr(bits(state)).encode()).hexdigest())
