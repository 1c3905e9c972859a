"""The workloads in PyTorch, eager or under `torch.compile`. Its CPU ops are synchronous."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..inputs import Array
from . import Case, Function


def _read(results: Any) -> list[Array]:
    return [result.detach().numpy().copy() for result in results]


def _parameter(array: Array) -> Tensor:
    # PyTorch lays weights out (outputs, inputs).
    return torch.tensor(array.T.copy(), requires_grad=True)


def _compile(traced: bool, f: Function) -> Function:
    # With fullgraph, a graph break is an error instead of a quietly slower peer.
    return torch.compile(f, fullgraph=True) if traced else f


def _gradient(traced: bool, loss: Function, sources: list[Tensor], *constants: Tensor) -> Case:
    """Differentiate `loss(*sources, *constants)` for the sources."""
    if traced:
        # One graph for both passes lets the compiler fuse across them and drop the unused loss.
        gradient = _compile(traced, torch.func.grad(loss, tuple(range(len(sources)))))
        return Case(partial(gradient, *(source.detach() for source in sources), *constants), _read)
    sources = [source.requires_grad_() for source in sources]
    return Case(lambda: torch.autograd.grad(loss(*sources, *constants), sources), _read)


def _chain(x: Tensor, y: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        x = torch.tanh(x * y + y)
    return x


def chain(traced: bool, x: Array, y: Array, steps: int) -> Case:
    run = partial(_compile(traced, _chain), torch.tensor(x), torch.tensor(y), steps)
    return Case(run, lambda x: _read([x]))


def chain_gradient(traced: bool, x: Array, y: Array, steps: int) -> Case:
    return _gradient(traced, lambda x, y: _chain(x, y, steps).sum(), [torch.tensor(x), torch.tensor(y)])


def sgd_step(traced: bool, params: list[Array], x: Array, labels: Array, lr: float) -> Case:
    tensors = [_parameter(p).requires_grad_(not traced) for p in params]

    def loss(params: list[Tensor], x: Tensor, labels: Tensor) -> Tensor:
        for i in range(0, len(params) - 2, 2):
            x = F.relu(F.linear(x, params[i], params[i + 1]))
        return F.cross_entropy(F.linear(x, params[-2], params[-1]), labels)

    def step(x: Tensor, labels: Tensor) -> Tensor:
        if traced:
            grads, value = torch.func.grad_and_value(loss)(tensors, x, labels)
        else:
            value = loss(tensors, x, labels)
            grads = torch.autograd.grad(value, tensors)
        # The update of torch.optim.SGD, without its bookkeeping.
        with torch.no_grad():
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.sub_(grad, alpha=lr)
        return value

    run = partial(_compile(traced, step), torch.tensor(x), torch.tensor(labels))
    return Case(run, lambda value: [array.T for array in _read([value, *tensors])])


def pointwise(traced: bool, x: Array) -> Case:
    def loss(x: Tensor) -> Tensor:
        return (x * torch.tanh(x) + torch.exp(-x * x) + torch.sqrt(x * x + 1)).sum()

    return _gradient(traced, loss, [torch.tensor(x)])


def rows(traced: bool, x: Array, weight: Array, bias: Array, mix: Array) -> Case:
    def loss(x: Tensor, weight: Tensor, bias: Tensor, mix: Tensor) -> Tensor:
        return (F.softmax(F.layer_norm(x, weight.shape, weight, bias), dim=-1) * mix).sum()

    return _gradient(traced, loss, [torch.tensor(a) for a in (x, weight, bias)], torch.tensor(mix))


def wave(traced: bool, field: Array, velocity: Array, steps: int) -> Case:
    def loss(u: Tensor, velocity: Tensor) -> Tensor:
        previous, c2 = u, velocity * velocity
        for _ in range(steps):
            vertical = u.roll(1, 0) + u.roll(-1, 0)
            horizontal = u.roll(1, 1) + u.roll(-1, 1)
            previous, u = u, 2 * u - previous + c2 * (vertical + horizontal - 4 * u)
        return (u * u).sum()

    return _gradient(traced, loss, [torch.tensor(field), torch.tensor(velocity)])


def transformer(traced: bool, params: dict[str, list[Array]], x: Array, heads: int) -> Case:
    batch, length, width = x.shape
    names = sorted(params)

    def loss(*args: Tensor) -> Tensor:
        p, x = {name: args[2 * i : 2 * i + 2] for i, name in enumerate(names)}, args[-1]
        qkv = F.linear(F.layer_norm(x, (width,), *p["norm1"]), *p["qkv"])
        q, k, v = (t.view(batch, length, heads, -1).transpose(1, 2) for t in qkv.split(width, dim=-1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.linear(mixed.transpose(1, 2).reshape(x.shape), *p["out"])
        x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (width,), *p["norm2"]), *p["up"])), *p["down"])
        return (x * x).mean()

    case = _gradient(traced, loss, [_parameter(p) for name in names for p in params[name]], torch.tensor(x))
    return Case(case.run, lambda grads: [array.T for array in _read(grads)])
