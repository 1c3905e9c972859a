"""Find a velocity field from the waves that cross it, by differentiating a simulation of 2,000 steps.

The steps are one checkpointed `scan`: they are traced once, and the gradient keeps under a hundred of their states.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import tensorrt_lite as rt

SIZE, MARGIN, STEPS, DT = 48, 8, 2000, 0.06
ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE]


def blob(row, column, radius):
    return np.exp(-((ROWS - row) ** 2 + (COLUMNS - column) ** 2) / radius**2)


def make_survey():
    """Where the four shots are, their pulse, and a margin that soaks the waves up."""
    near, far, middle = MARGIN, SIZE - 1 - MARGIN, SIZE // 2
    shots = [blob(*place, 1) for place in [(near, middle), (far, middle), (middle, near), (middle, far)]]
    phase = (np.pi * (np.arange(STEPS) * DT - 12) / 10) ** 2
    edge = np.minimum.reduce([ROWS, COLUMNS, SIZE - 1 - ROWS, SIZE - 1 - COLUMNS])
    damping = DT * 0.6 * np.maximum(1 - edge / MARGIN, 0) ** 2
    return [rt.asarray(array, dtype=rt.float32) for array in (shots, (1 - 2 * phase) * np.exp(-phase), damping)]


def record(velocity, shot, pulse, damping):
    """The field at the edges of the inner square, at each step."""
    stiffness = (velocity * DT) ** 2

    def step(state, amplitude):
        u, change = state
        laplacian = rt.roll(u, 1, 0) + rt.roll(u, -1, 0) + rt.roll(u, 1, 1) + rt.roll(u, -1, 1) - 4 * u
        change = (1 - damping) * change + stiffness * laplacian + DT**2 * amplitude * shot
        u = u + change
        receivers = slice(MARGIN, -MARGIN, SIZE - 1 - 2 * MARGIN)
        return (u, change), (u[receivers], u[:, receivers].T)

    still = rt.zeros_like(velocity)
    return rt.stack(rt.scan(step, (still, still), pulse, checkpoint=True)[1])


def invert(truth, iterations):
    shots, pulse, damping = make_survey()
    survey = rt.vmap(lambda velocity, shot: record(velocity, shot, pulse, damping), in_axes=(None, 0))
    observed = rt.function(survey)(rt.asarray(truth, dtype=rt.float32), shots)
    misfit = rt.function(rt.value_and_grad(lambda velocity: rt.sum((survey(velocity, shots) - observed) ** 2)))

    def objective(flat):
        value, gradient = misfit(rt.asarray(flat.reshape(SIZE, SIZE), dtype=rt.float32))
        return value.item(), gradient.numpy().ravel().astype(float)

    limits, options = [(0.7, 1.3)] * SIZE**2, {"maxiter": iterations}
    fit = scipy.optimize.minimize(objective, np.ones(SIZE**2), jac=True, bounds=limits, options=options)
    return fit.x.reshape(SIZE, SIZE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="wave_inversion.png")
    parser.add_argument("--iterations", type=int, default=20)
    arguments = parser.parse_args()

    truth = 1 + 0.12 * blob(19, 20, 4) - 0.1 * blob(29, 28, 5)
    found = invert(truth, arguments.iterations)
    print(f"error of the first guess: {np.linalg.norm(1 - truth):.4f}")
    print(f"error of the result: {np.linalg.norm(found - truth):.4f}")

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained")
    for panel, title, field in zip(panels, ("true velocity", "found velocity"), (truth, found), strict=True):
        image = panel.imshow(field, cmap="RdBu_r", vmin=0.88, vmax=1.12)
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=panels)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
