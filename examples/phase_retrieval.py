"""Recover a phase that no camera sees, from the intensities of a few diffraction patterns.

The model and the loss are plain NumPy. Given a tensor, NumPy's functions stay on its device and on the tape, so
`value_and_grad` has the gradient that SciPy's L-BFGS-B asks for.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import tensorrt_lite as rt

SIZE, PHOTONS = 48, 1e7
Y, X = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
PUPIL = np.hypot(X, Y) < 0.95
# The same pupil at several distances from focus. One pattern alone would fit many phases.
DEFOCUS = np.array([-8.0, -3.0, 3.0, 8.0])[:, None, None] * (X**2 + Y**2)


def amplitudes(phase):
    field = np.pad(PUPIL * np.exp(1j * (phase + DEFOCUS)), ((0, 0), (0, SIZE), (0, SIZE)))
    return np.abs(np.fft.fftshift(np.fft.fft2(field, norm="ortho"), axes=(1, 2)))


def loss(phase, measured):
    roughness = sum(np.sum(np.diff(phase, 2, axis) ** 2) for axis in (0, 1))
    return np.sum((amplitudes(phase) - measured) ** 2) + 0.5 * roughness


def retrieve(measured):
    measured = rt.asarray(measured)

    def objective(flat):
        value, gradient = rt.value_and_grad(loss)(rt.asarray(flat).reshape(SIZE, SIZE), measured)
        return value.item(), gradient.numpy().ravel()

    fit = scipy.optimize.minimize(objective, np.zeros(SIZE**2), jac=True, method="L-BFGS-B", options={"maxiter": 80})
    return fit.x.reshape(SIZE, SIZE)


def in_pupil(phase):
    """A constant phase changes no intensity, so it is taken out."""
    return np.where(PUPIL, phase - phase[PUPIL].mean(), np.nan)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="phase_retrieval.png")
    picture = parser.parse_args().picture

    # Coma, astigmatism and a bump.
    truth = 1.2 * (3 * (X**2 + Y**2) - 2) * X + 1.5 * X * Y + np.exp(-((X + 0.3) ** 2 + (Y - 0.4) ** 2) / 0.04)
    gain = PHOTONS / PUPIL.sum()
    measured = np.sqrt(np.random.default_rng(0).poisson(gain * amplitudes(truth) ** 2) / gain)
    truth, found = in_pupil(truth), in_pupil(retrieve(measured))
    print(f"phase: {np.nanstd(truth):.4f} rad rms, error: {np.nanstd(found - truth):.4f} rad rms")

    images = {"a measured pattern": measured[1], "true phase": truth, "retrieved phase": found, "error": found - truth}
    figure, panels = plt.subplots(1, 4, figsize=(12, 2.8), layout="constrained")
    for panel, (name, image) in zip(panels, images.items(), strict=True):
        figure.colorbar(panel.imshow(image))
        panel.set(title=name, xticks=[], yticks=[])
    figure.savefig(picture)


if __name__ == "__main__":
    main()
