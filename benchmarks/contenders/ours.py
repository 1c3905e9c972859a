"""The workloads in tensorrt_lite, eager or under `rt.function`."""

import warnings
from typing import Any

import tensorrt_lite as rt

from ..inputs import Array
from . import Case, Function, Mode, sources

# A time taken without the compiler, or with retracing, would not be the one that the table claims.
warnings.simplefilter("error", rt.errors.PerformanceWarning)


def _read(results: Any) -> list[Array]:
    if isinstance(results, dict):
        results = [results[name] for name in sorted(results)]
    if isinstance(results, tuple | list):
        return [array for result in results for array in _read(result)]
    return [(results.astype(rt.float32) if results.dtype.itemsize == 2 else results).numpy()]


def _case(mode: Mode, f: Function, *args: Any) -> Case:
    f = rt.function(f) if mode.traced else f

    def run() -> Any:
        results = f(*args)
        rt.synchronize()
        return results

    return Case(run, _read)


def _chain(x: rt.Tensor, y: rt.Tensor, steps: int) -> rt.Tensor:
    for _ in range(steps):
        x = rt.tanh(x * y + y)
    return x


def chain(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _case(mode, _chain, rt.asarray(x), rt.asarray(y), steps)


def chain_gradient(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    def gradient(x: rt.Tensor, y: rt.Tensor) -> Any:
        with rt.GradientTape() as tape:
            tape.watch(x)
            tape.watch(y)
            loss = rt.sum(_chain(x, y, steps))
        return tape.gradient(loss, [x, y])

    return _case(mode, gradient, rt.asarray(x), rt.asarray(y))


def element_reads(mode: Mode, x: Array, places: list[list[int]]) -> Case:
    return _case(mode, sources.element_reads, rt.asarray(x), places)


def element_writes(mode: Mode, x: Array, places: list[list[int]]) -> Case:
    return _case(mode, sources.element_writes, rt.asarray(x), places)


def slice_updates(mode: Mode, x: Array) -> Case:
    return _case(mode, sources.slice_updates, rt.asarray(x))


def scalar_steps(mode: Mode, x: Array, steps: int) -> Case:
    return _case(mode, sources.scalar_steps, rt.asarray(x), steps)


def tiny_gradient(mode: Mode, x: Array) -> Case:
    return _case(mode, rt.grad(lambda x: (x * x).sum()), rt.asarray(x))


def sgd_step(mode: Mode, params: list[Array], x: Array, labels: Array, lr: float) -> Case:
    variables = [rt.Variable(p) for p in params]
    *hidden, (last_weight, last_bias) = zip(variables[::2], variables[1::2], strict=True)
    optimizer = rt.optim.SGD(variables, lr=lr)

    def step(x: rt.Tensor, labels: rt.Tensor) -> rt.Tensor:
        with rt.GradientTape() as tape:
            for weight, bias in hidden:
                x = rt.nn.relu(x @ weight + bias)
            loss = rt.nn.cross_entropy(x @ last_weight + last_bias, labels)
        optimizer.update(tape.gradient(loss, variables))
        return loss

    case = _case(mode, step, rt.asarray(x), rt.asarray(labels))
    return Case(case.run, lambda loss: _read([loss, variables]))


def pointwise(mode: Mode, x: Array) -> Case:
    def loss(x: rt.Tensor) -> rt.Tensor:
        return rt.sum(x * rt.tanh(x) + rt.exp(-x * x) + rt.sqrt(x * x + 1))

    return _case(mode, rt.grad(loss), rt.asarray(x))


def rows(mode: Mode, x: Array, weight: Array, bias: Array, mix: Array) -> Case:
    def loss(x: rt.Tensor, weight: rt.Tensor, bias: rt.Tensor, mix: rt.Tensor) -> rt.Tensor:
        return rt.sum(rt.nn.softmax(rt.nn.layer_norm(x, weight, bias)) * mix)

    return _case(mode, rt.grad(loss, (0, 1, 2)), *map(rt.asarray, (x, weight, bias, mix)))


def _wave_step(previous: rt.Tensor, u: rt.Tensor, c2: rt.Tensor) -> tuple[rt.Tensor, rt.Tensor]:
    vertical = rt.roll(u, 1, axis=0) + rt.roll(u, -1, axis=0)
    horizontal = rt.roll(u, 1, axis=1) + rt.roll(u, -1, axis=1)
    return u, 2 * u - previous + c2 * (vertical + horizontal - 4 * u)


def wave(mode: Mode, field: Array, velocity: Array, steps: int) -> Case:
    def loss(u: rt.Tensor, velocity: rt.Tensor) -> rt.Tensor:
        previous, c2 = u, velocity * velocity
        for _ in range(steps):
            previous, u = _wave_step(previous, u, c2)
        return rt.sum(u * u)

    return _case(mode, rt.grad(loss, (0, 1)), rt.asarray(field), rt.asarray(velocity))


def scanned_wave(mode: Mode, field: Array, velocity: Array, steps: int, checkpoint: bool) -> Case:
    def loss(u: rt.Tensor, velocity: rt.Tensor) -> rt.Tensor:
        c2 = velocity * velocity
        (_, u), _ = rt.scan(lambda state, _: (_wave_step(*state, c2), None), (u, u), None, steps, checkpoint)
        return rt.sum(u * u)

    return _case(mode, rt.grad(loss, (0, 1)), rt.asarray(field), rt.asarray(velocity))


def multiply_add(mode: Mode, x: Array, y: Array, z: Array) -> Case:
    return _case(mode, lambda x, y, z: x * y + z, *map(rt.asarray, (x, y, z)))


def _load(dtype: str, *arrays: Array) -> list[rt.Tensor]:
    return [rt.asarray(array).astype(dtype) for array in arrays]


def product(mode: Mode, x: Array, y: Array, dtype: str) -> Case:
    return _case(mode, rt.matmul, *_load(dtype, x, y))


def mixed_ops(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _case(mode, sources.mixed_ops, rt.asarray(x), rt.asarray(y), steps)


def stencil(mode: Mode, field: Array, steps: int) -> Case:
    return _case(mode, sources.stencil, rt.asarray(field), steps)


def _pulled_back(mode: Mode, f: Function, mix: rt.Tensor, *inputs: rt.Tensor) -> Case:
    return _case(mode, lambda mix, *inputs: rt.vjp(f, *inputs)[1](mix), mix, *inputs)


def attention(mode: Mode, q: Array, k: Array, v: Array, mix: Array, dtype: str) -> Case:
    return _pulled_back(mode, lambda q, k, v: rt.nn.attention(q, k, v, causal=True), *_load(dtype, mix, q, k, v))


def convolution(mode: Mode, x: Array, weight: Array, mix: Array, dtype: str) -> Case:
    return _pulled_back(mode, lambda x, weight: rt.nn.conv2d(x, weight, padding=1), *_load(dtype, mix, x, weight))


def transformer(mode: Mode, params: dict[str, list[Array]], x: Array, heads: int) -> Case:
    batch, length, width = x.shape

    def dense(x: rt.Tensor, weight: rt.Tensor, bias: rt.Tensor) -> rt.Tensor:
        return x @ weight + bias

    def loss(p: dict[str, list[rt.Tensor]], x: rt.Tensor) -> rt.Tensor:
        qkv = dense(rt.nn.layer_norm(x, *p["norm1"]), *p["qkv"])
        qkv = rt.permute_dims(rt.reshape(qkv, (batch, length, 3, heads, width // heads)), (2, 0, 3, 1, 4))
        mixed = rt.nn.attention(qkv[0], qkv[1], qkv[2], causal=True)
        x = x + dense(rt.reshape(rt.permute_dims(mixed, (0, 2, 1, 3)), x.shape), *p["out"])
        x = x + dense(rt.nn.gelu(dense(rt.nn.layer_norm(x, *p["norm2"]), *p["up"])), *p["down"])
        return rt.mean(x * x)

    tensors = {name: [rt.asarray(p) for p in layer] for name, layer in params.items()}
    return _case(mode, rt.grad(loss), tensors, rt.asarray(x))
