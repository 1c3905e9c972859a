"""Undo a detector's afterglow, with the afterglow as a custom op: a NumPy kernel, a CUDA kernel and an adjoint.

Each pixel keeps a share of the one that was read before it. That is a recurrence along each row, which array
functions express badly and a kernel of one's own expresses well.
"""

import argparse
import functools

import matplotlib.pyplot as plt
import numpy as np

import tensorrt_lite as rt

SOURCE = """
extern "C" __global__ void afterglow(const float* x, float* y, int rows, int columns, float decay) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    float glow = 0;
    for (int column = 0; row < rows && column < columns; column++) {
        glow += (1 - decay) * (x[row * columns + column] - glow);
        y[row * columns + column] = glow;
    }
}
"""


def on_cpu(x, decay):
    y, glow = np.empty_like(x), np.zeros_like(x[:, 0])
    for column in range(x.shape[1]):
        glow += (1 - decay) * (x[:, column] - glow)
        y[:, column] = glow
    return y


def on_gpu(x, decay):
    import cupy

    x = x.astype(np.float32, order="C", copy=False)
    y, (rows, columns) = cupy.empty_like(x), x.shape
    kernel = cupy.RawKernel(SOURCE, "afterglow")
    kernel((-(-rows // 64),), (64,), (x, y, np.int32(rows), np.int32(columns), np.float32(decay)))
    return y


def backwards(kernel, g, decay):
    """The adjoint of a filter is the same filter, run from the other end."""
    return kernel(g[:, ::-1], decay)[:, ::-1]


adjoints = functools.partial(backwards, on_cpu), functools.partial(backwards, on_gpu)
afterglow = rt.define_op("afterglow", cpu=on_cpu, gpu=on_gpu, adjoint=adjoints)


def make_scene(size):
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    disc, bar = np.hypot(x + 0.4, y + 0.3) < 0.35, (abs(x - 0.3) < 0.1) & (abs(y - 0.2) < 0.6)
    return (disc + 0.6 * bar).astype(np.float32)


def restore(measured, decay, steps):
    image = rt.Variable(measured)
    optimizer = rt.optim.Adam([image], lr=lambda step: 0.05 * 0.985**step)

    def loss(image):
        across, down = image[:-1, 1:] - image[:-1, :-1], image[1:, :-1] - image[:-1, :-1]
        edges = rt.sum(rt.sqrt(across**2 + down**2 + 1e-5))
        return rt.sum((afterglow(image, decay=decay) - measured) ** 2) + 0.01 * edges

    step = rt.function(lambda: optimizer.update([rt.grad(loss)(image)]))
    for _ in range(steps):
        step()
    return image


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="custom_op.png")
    picture, decay = parser.parse_args().picture, 0.9

    scene = rt.asarray(make_scene(64))
    measured = afterglow(scene, decay=decay) + rt.random.default_rng(0).normal(0, 0.01, scene.shape, dtype=rt.float32)
    images = {"scene": scene, "measured": measured, "restored": restore(measured, decay, steps=200)}

    figure, panels = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
    for panel, (name, image) in zip(panels, images.items(), strict=True):
        error = rt.sqrt(rt.mean((image - scene) ** 2)).item()
        print(f"{name} on {image.device}: error {error:.4f}")
        panel.imshow(image.numpy(), cmap="gray", vmin=0, vmax=1)
        panel.set(title=name, xticks=[], yticks=[])
    figure.savefig(picture)


if __name__ == "__main__":
    main()
