"""Send a wave through two slits, with a stencil that updates slices in place.

This is plain NumPy. To run it on tensors, on the GPU if there is one, change only the import of NumPy to
`import tensorrt_lite.numpy as np`.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

ROWS, COLUMNS, STEPS = 121, 160, 420
COURANT, WAVELENGTH = 0.5, 8
WALL, SCREEN, SLITS = 40, 130, (45, 75)


def simulate():
    """The last field, and its mean intensity over the last third of the time."""
    y, x = np.mgrid[:ROWS, :COLUMNS]
    # A sponge along the borders swallows what would come back.
    depth = np.minimum(np.minimum(y, ROWS - 1 - y), np.minimum(x, COLUMNS - 1 - x))
    damping = 1 - 0.15 * np.clip(1 - depth / 16, 0, None) ** 2
    is_wall = x == WALL
    for slit in SLITS:
        is_wall[slit - 2 : slit + 3, WALL] = False

    now, before, intensity = (np.zeros((ROWS, COLUMNS)) for _ in range(3))
    for step in range(STEPS):
        centre, following = now[1:-1, 1:-1], before[1:-1, 1:-1]
        following *= -1
        following += 2 * centre
        following += COURANT**2 * (now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * centre)
        now, before = before, now
        now[1:-1, 20] += 0.2 * np.sin(2 * np.pi * COURANT * step / WAVELENGTH)
        now[is_wall] = 0
        np.multiply(now, damping, out=now)
        before *= damping
        if 3 * step >= 2 * STEPS:
            intensity += now**2 * (3 / STEPS)
    return now, intensity


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="stencil.png")
    picture = parser.parse_args().picture

    field, intensity = simulate()
    fringes = intensity[:, SCREEN]
    print(f"brightest row on the screen: {np.argmax(fringes)}, with intensity {fringes.max():.6f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 4), width_ratios=(3, 1), sharey=True, layout="constrained")
    limit = np.abs(field[:, WALL:]).max()
    left.imshow(field, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    left.set(title="field")
    right.plot(fringes, np.arange(ROWS))
    right.set(title="on the screen")
    figure.savefig(picture)
    return field, intensity


if __name__ == "__main__":
    main()
