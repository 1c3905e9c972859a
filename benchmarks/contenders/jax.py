"""The workloads in JAX, eager or under `jax.jit`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..inputs import Array
from . import Case, Function, Mode, sources


def _read(results: Any) -> list[Array]:
    return [np.array(leaf) for leaf in jax.tree.leaves(results)]


def _case(mode: Mode, f: Function, *args: Any) -> Case:
    f, args = jax.jit(f) if mode.traced else f, jax.tree.map(jnp.array, args)
    return Case(lambda: jax.block_until_ready(f(*args)), _read)


def _dense(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ weight + bias


def _layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * weight + bias


def _chain(x: jax.Array, y: jax.Array, steps: int) -> jax.Array:
    for _ in range(steps):
        x = jnp.tanh(x * y + y)
    return x


def chain(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _case(mode, partial(_chain, steps=steps), x, y)


def chain_gradient(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _case(mode, jax.grad(lambda x, y: _chain(x, y, steps).sum(), (0, 1)), x, y)


def element_reads(mode: Mode, x: Array, places: list[list[int]]) -> Case:
    return _case(mode, partial(sources.element_reads, places=places), x)


def element_writes(mode: Mode, x: Array, places: list[list[int]]) -> Case:
    def write(x: jax.Array) -> jax.Array:
        for i, j in places:
            x = x.at[i, j].set(0.5 * i - j)
        return x

    return _case(mode, write, x)


def slice_updates(mode: Mode, x: Array) -> Case:
    def update(u: jax.Array) -> jax.Array:
        for i in range(1, len(u)):
            u = u.at[i, 1:-1].add(0.5 * u[i - 1, 2:])
        return u

    return _case(mode, update, x)


def scalar_steps(mode: Mode, x: Array, steps: int) -> Case:
    return _case(mode, partial(sources.scalar_steps, steps=steps), x)


def tiny_gradient(mode: Mode, x: Array) -> Case:
    return _case(mode, jax.grad(lambda x: (x * x).sum()), x)


def sgd_step(mode: Mode, params: list[Array], x: Array, labels: Array, lr: float) -> Case:
    def loss(params: list[jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
        for i in range(0, len(params) - 2, 2):
            x = jax.nn.relu(_dense(x, params[i], params[i + 1]))
        log_probabilities = jax.nn.log_softmax(_dense(x, params[-2], params[-1]))
        return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()

    def step(params: list[jax.Array], x: jax.Array, labels: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, labels)
        return value, [p - lr * grad for p, grad in zip(params, grads, strict=True)]

    update = jax.jit(step, donate_argnums=0) if mode.traced else step
    state, *batch = jax.tree.map(jnp.array, (params, x, labels))

    def run() -> jax.Array:
        nonlocal state
        value, state = update(state, *batch)
        # The outputs of one compiled call are ready together, so waiting for each would only cost time.
        return value.block_until_ready() if mode.traced else jax.block_until_ready((value, state))[0]

    return Case(run, lambda value: _read([value, state]))


def pointwise(mode: Mode, x: Array) -> Case:
    def loss(x: jax.Array) -> jax.Array:
        return (x * jnp.tanh(x) + jnp.exp(-x * x) + jnp.sqrt(x * x + 1)).sum()

    return _case(mode, jax.grad(loss), x)


def rows(mode: Mode, x: Array, weight: Array, bias: Array, mix: Array) -> Case:
    def loss(x: jax.Array, weight: jax.Array, bias: jax.Array, mix: jax.Array) -> jax.Array:
        return (jax.nn.softmax(_layer_norm(x, weight, bias)) * mix).sum()

    return _case(mode, jax.grad(loss, (0, 1, 2)), x, weight, bias, mix)


def wave(mode: Mode, field: Array, velocity: Array, steps: int) -> Case:
    def loss(u: jax.Array, velocity: jax.Array) -> jax.Array:
        c2 = velocity * velocity

        def step(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            previous, u = state
            vertical = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0)
            horizontal = jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
            return u, 2 * u - previous + c2 * (vertical + horizontal - 4 * u)

        _, u = jax.lax.fori_loop(0, steps, step, (u, u))
        return (u * u).sum()

    return _case(mode, jax.grad(loss, (0, 1)), field, velocity)


def transformer(mode: Mode, params: dict[str, list[Array]], x: Array, heads: int) -> Case:
    batch, length, _ = x.shape

    def loss(p: dict[str, list[jax.Array]], x: jax.Array) -> jax.Array:
        qkv = _dense(_layer_norm(x, *p["norm1"]), *p["qkv"])
        q, k, v = (t.reshape(batch, length, heads, -1) for t in jnp.split(qkv, 3, axis=-1))
        x = x + _dense(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), *p["out"])
        hidden = jax.nn.gelu(_dense(_layer_norm(x, *p["norm2"]), *p["up"]), approximate=False)
        x = x + _dense(hidden, *p["down"])
        return (x * x).mean()

    return _case(mode, jax.grad(loss), params, x)
