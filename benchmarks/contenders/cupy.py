"""The workloads in bare CuPy: array expressions, with the backward passes written by hand."""

from typing import Any

import cupy as cp
import ml_dtypes  # noqa: F401 (it gives NumPy the name "bfloat16")

from ..inputs import Array
from . import Case, Function, Mode, sources


def _case(f: Function, *args: Array) -> Case:
    arrays, stream = [cp.asarray(arg) for arg in args], cp.cuda.get_current_stream()

    def run() -> Any:
        results = f(*arrays)
        stream.synchronize()
        return results

    return Case(run, lambda results: [cp.asnumpy(x.astype("float32") if x.itemsize == 2 else x) for x in results])


def copy(mode: Mode, x: Array) -> Case:
    def run(x: cp.ndarray, out: cp.ndarray) -> list[cp.ndarray]:
        cp.copyto(out, x)  # For contiguous arrays this is CUDA's own copy, not a kernel.
        return [out]

    return _case(run, x, 0 * x)


def multiply_add(mode: Mode, x: Array, y: Array, z: Array) -> Case:
    return _case(lambda x, y, z: [x * y + z], x, y, z)


def product(mode: Mode, x: Array, y: Array, dtype: str) -> Case:
    return _case(lambda x, y: [x @ y], x.astype(dtype), y.astype(dtype))


def mixed_ops(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _case(lambda x, y: [sources.mixed_ops(x, y, steps)], x, y)


def stencil(mode: Mode, field: Array, steps: int) -> Case:
    return _case(lambda field: [sources.stencil(field, steps)], field)


def chain(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    def run(x: cp.ndarray, y: cp.ndarray) -> list[cp.ndarray]:
        for _ in range(steps):
            x = cp.tanh(x * y + y)
        return [x]

    return _case(run, x, y)


def chain_gradient(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    def gradient(x: cp.ndarray, y: cp.ndarray) -> list[cp.ndarray]:
        xs = [x]
        for _ in range(steps):
            xs.append(cp.tanh(xs[-1] * y + y))
        dx, dy = cp.ones_like(x), cp.zeros_like(y)
        for i in reversed(range(steps)):
            inner = dx * (1 - xs[i + 1] * xs[i + 1])
            dy += inner * (xs[i] + 1)
            dx = inner * y
        return [dx, dy]

    return _case(gradient, x, y)


def sgd_step(mode: Mode, params: list[Array], x: Array, labels: Array, lr: float) -> Case:
    classes = cp.arange(len(params[-1]))

    def step(x: cp.ndarray, labels: cp.ndarray, *params: cp.ndarray) -> list[cp.ndarray]:
        layers, inputs = list(zip(params[::2], params[1::2], strict=True)), [x]
        for weight, bias in layers[:-1]:
            inputs.append(cp.maximum(inputs[-1] @ weight + bias, 0))
        logits = inputs[-1] @ params[-2] + params[-1]
        logits -= logits.max(axis=1, keepdims=True)
        logits -= cp.log(cp.exp(logits).sum(axis=1, keepdims=True))
        chosen = labels[:, None] == classes
        loss = (logits * chosen).sum() * (-1 / len(x))
        # Scaling here, once, spares each parameter a product with the learning rate.
        change = (cp.exp(logits) - chosen) * (lr / len(x))
        for (weight, bias), below in zip(layers[::-1], inputs[::-1], strict=True):
            onward = None if below is x else (change @ weight.T) * (below > 0)
            weight -= below.T @ change
            bias -= change.sum(axis=0)
            change = onward
        return [loss, *params]

    return _case(step, x, labels, *params)


def pointwise(mode: Mode, x: Array) -> Case:
    def gradient(x: cp.ndarray) -> list[cp.ndarray]:
        tanh, square = cp.tanh(x), x * x
        return [tanh + x * (1 - tanh * tanh - 2 * cp.exp(-square) + 1 / cp.sqrt(square + 1))]

    return _case(gradient, x)


def rows(mode: Mode, x: Array, weight: Array, bias: Array, mix: Array) -> Case:
    def gradient(x: cp.ndarray, weight: cp.ndarray, bias: cp.ndarray, mix: cp.ndarray) -> list[cp.ndarray]:
        normal = x - x.mean(axis=1, keepdims=True)
        scale = 1 / cp.sqrt((normal * normal).mean(axis=1, keepdims=True) + 1e-5)
        normal *= scale
        logits = normal * weight + bias
        shares = cp.exp(logits - logits.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        d_logits = shares * (mix - (shares * mix).sum(axis=1, keepdims=True))
        d_normal = d_logits * weight
        dx = d_normal - d_normal.mean(axis=1, keepdims=True) - normal * (d_normal * normal).mean(axis=1, keepdims=True)
        return [dx * scale, (d_logits * normal).sum(axis=0), d_logits.sum(axis=0)]

    return _case(gradient, x, weight, bias, mix)


def _laplacian(u: cp.ndarray) -> cp.ndarray:
    return (cp.roll(u, 1, 0) + cp.roll(u, -1, 0)) + (cp.roll(u, 1, 1) + cp.roll(u, -1, 1)) - 4 * u


def wave(mode: Mode, field: Array, velocity: Array, steps: int) -> Case:
    def gradient(u: cp.ndarray, velocity: cp.ndarray) -> list[cp.ndarray]:
        previous, c2, laplacians = u, velocity * velocity, []
        for _ in range(steps):
            laplacians.append(_laplacian(u))
            previous, u = u, 2 * u - previous + c2 * laplacians[-1]
        # The stencil is its own transpose, so the gradient obeys the same scheme backwards in time.
        du, later, dc2 = 2 * u, cp.zeros_like(u), cp.zeros_like(u)
        for laplacian in reversed(laplacians):
            dc2 += du * laplacian
            later, du = du, 2 * du - later + _laplacian(c2 * du)
        return [du - later, 2 * velocity * dc2]

    return _case(gradient, field, velocity)
