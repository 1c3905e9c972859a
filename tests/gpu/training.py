"""A training step with everything that could hide a wait: gathers, labels, random numbers and a float."""

import numpy as np

import tensorrt_lite as rt


class Trainer:
    def __init__(self, *, gathers):
        random = np.random.default_rng(0)
        self.params = [rt.Variable(random.standard_normal(s, np.float32)) for s in [(16, 24), (24,), (24, 5)]]
        self.optimizer = rt.optim.Adam(self.params, lr=0.01)
        self.rng = rt.random.default_rng(0)
        self.images = rt.asarray(random.standard_normal((50, 16), np.float32))
        self.gathers = gathers

    def step(self, x, labels, keep):
        x = self.images[x] if self.gathers else x
        with rt.GradientTape() as tape:
            hidden = rt.nn.gelu(x @ self.params[0] + self.params[1])
            hidden = rt.where(self.rng.random(hidden.shape, rt.float32) < keep, hidden / keep, 0)
            loss = rt.nn.cross_entropy(hidden @ self.params[2], labels)
        self.optimizer.update(tape.gradient(loss, self.params))
        return loss

    def batch(self, number):
        random = np.random.default_rng(number)
        x = random.integers(0, 50, 12) if self.gathers else random.standard_normal((12, 16), np.float32)
        return rt.asarray(x), rt.asarray(random.integers(0, 5, 12)), 0.9 - 0.01 * number


def on_the_cpu(steps, *, gathers):
    """The losses and the last parameters of an eager run."""
    with rt.Context("cpu"):
        trainer = Trainer(gathers=gathers)
        return [trainer.step(*trainer.batch(number)) for number in range(steps)], trainer.params
