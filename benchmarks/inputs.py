"""Random float32 inputs, the same for every contender. Weights are laid out (inputs, outputs)."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]
Inputs = dict[str, Any]


def _normal(rng: Generator, *shape: int, scale: float = 1.0) -> Array:
    values = rng.standard_normal(shape, dtype=np.float32)
    values *= scale
    return values


def _dense(rng: Generator, fan_in: int, fan_out: int) -> list[Array]:
    return [_normal(rng, fan_in, fan_out, scale=fan_in**-0.5), _normal(rng, fan_out, scale=0.1)]


def _norm(rng: Generator, width: int) -> list[Array]:
    return [1 + _normal(rng, width, scale=0.1), _normal(rng, width, scale=0.1)]


def chain(rng: Generator, elements: int, steps: int) -> Inputs:
    # Near y = -1 the map contracts slowly, so the gradient for x does not underflow in 100 steps.
    y = rng.uniform(-1.2, -0.8, elements).astype(np.float32)
    return {"x": _normal(rng, elements), "y": y, "steps": steps}


def elements(rng: Generator, shape: tuple[int, int], count: int) -> Inputs:
    return {"x": _normal(rng, *shape), "places": rng.integers(shape, size=(count, 2)).tolist()}


def matrix(rng: Generator, shape: tuple[int, int]) -> Inputs:
    return {"x": _normal(rng, *shape)}


def scalars(rng: Generator, steps: int) -> Inputs:
    return {"x": _normal(rng, 2), "steps": steps}


def mlp(rng: Generator, widths: tuple[int, ...], batch: int) -> Inputs:
    return {
        "params": [p for pair in pairwise(widths) for p in _dense(rng, *pair)],
        "x": _normal(rng, batch, widths[0]),
        "labels": rng.integers(widths[-1], size=batch),
        "lr": 0.01,
    }


def pointwise(rng: Generator, elements: int) -> Inputs:
    return {"x": _normal(rng, elements)}


def multiply_add(rng: Generator, elements: int) -> Inputs:
    return {name: _normal(rng, elements) for name in "xyz"}


def product(rng: Generator, shape: tuple[int, ...], dtype: str = "float32") -> Inputs:
    return {"x": _normal(rng, *shape), "y": _normal(rng, *shape), "dtype": dtype}


def mixed_ops(rng: Generator, width: int, steps: int) -> Inputs:
    # An orthogonal matrix neither shrinks rounding errors nor swells them.
    return {"x": _normal(rng, width, width), "y": np.linalg.qr(_normal(rng, width, width))[0], "steps": steps}


def attention(rng: Generator, shape: tuple[int, ...], dtype: str) -> Inputs:
    return {name: _normal(rng, *shape) for name in ("q", "k", "v", "mix")} | {"dtype": dtype}


def convolution(rng: Generator, shape: tuple[int, ...], dtype: str) -> Inputs:
    weight = _normal(rng, shape[1], shape[1], 3, 3, scale=(9 * shape[1]) ** -0.5)
    return {"x": _normal(rng, *shape), "weight": weight, "mix": _normal(rng, *shape), "dtype": dtype}


def stencil(rng: Generator, shape: tuple[int, int], steps: int) -> Inputs:
    return {"field": _normal(rng, *shape), "steps": steps}


def rows(rng: Generator, count: int, width: int) -> Inputs:
    weight, bias = _norm(rng, width)
    x, mix = _normal(rng, count, width), _normal(rng, count, width)
    return {"x": x, "weight": weight, "bias": bias, "mix": mix}


def wave(rng: Generator, shape: tuple[int, int], steps: int) -> Inputs:
    # The velocity is in cells a step; the scheme is stable below 1 / sqrt(2).
    velocity = rng.uniform(0.3, 0.5, shape).astype(np.float32)
    return {"field": _normal(rng, *shape), "velocity": velocity, "steps": steps}


def transformer(rng: Generator, batch: int, length: int, width: int, heads: int) -> Inputs:
    params = {
        "norm1": _norm(rng, width),
        "qkv": _dense(rng, width, 3 * width),
        "out": _dense(rng, width, width),
        "norm2": _norm(rng, width),
        "up": _dense(rng, width, 4 * width),
        "down": _dense(rng, 4 * width, width),
    }
    return {"params": params, "x": _normal(rng, batch, length, width), "heads": heads}
