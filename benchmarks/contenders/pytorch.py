"""The workloads in PyTorch, eager or under `torch.compile`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..inputs import Array
from . import Case, Function, Mode, sources


def _read(results: Any) -> list[Array]:
    return [(x.float() if x.element_size() == 2 else x).detach().cpu().numpy().copy() for x in results]


def _load(mode: Mode, array: Array) -> Tensor:
    return torch.tensor(array, device="cuda" if mode.gpu else "cpu")


def _parameter(mode: Mode, array: Array) -> Tensor:
    # PyTorch lays weights out (outputs, inputs).
    tensor = _load(mode, array.T.copy())
    if mode.traced and mode.graphs:
        # As for an nn.Parameter, a graph may then use it in place instead of copying it on each call.
        torch._dynamo.mark_static_address(tensor)
    return tensor


def _compile(mode: Mode, f: Function) -> Function:
    # With fullgraph, a graph break is an error instead of a quietly slower peer.
    return torch.compile(f, fullgraph=True, mode="reduce-overhead" if mode.graphs else None) if mode.traced else f


def _case(mode: Mode, work: Function, read: Function = _read) -> Case:
    if not mode.gpu:
        return Case(work, read)  # Ops on the CPU are synchronous.
    replayed = mode.traced and mode.graphs

    def run() -> Any:
        if replayed:
            torch.compiler.cudagraph_mark_step_begin()
        results = work()
        torch.cuda.synchronize()
        return results

    return Case(run, read)


def _gradient(mode: Mode, loss: Function, leaves: list[Tensor], *constants: Tensor) -> Case:
    """Differentiate `loss(*leaves, *constants)` for the leaves."""
    if mode.traced:
        # One graph for both passes lets the compiler fuse across them and drop the unused loss.
        gradient = _compile(mode, torch.func.grad(loss, tuple(range(len(leaves)))))
        return _case(mode, partial(gradient, *leaves, *constants))
    leaves = [source.requires_grad_() for source in leaves]
    return _case(mode, lambda: torch.autograd.grad(loss(*leaves, *constants), leaves))


def _chain(x: Tensor, y: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        x = torch.tanh(x * y + y)
    return x


def chain(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _one_result(mode, _chain, _load(mode, x), _load(mode, y), steps)


def chain_gradient(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _gradient(mode, lambda x, y: _chain(x, y, steps).sum(), [_load(mode, x), _load(mode, y)])


def element_reads(mode: Mode, x: Array, places: list[list[int]]) -> Case:
    return _case(mode, partial(sources.element_reads, _load(mode, x), places))


def element_writes(mode: Mode, x: Array, places: list[list[int]]) -> Case:
    return _one_result(mode, sources.element_writes, _load(mode, x), places)


def slice_updates(mode: Mode, x: Array) -> Case:
    return _one_result(mode, sources.slice_updates, _load(mode, x))


def scalar_steps(mode: Mode, x: Array, steps: int) -> Case:
    return _one_result(mode, sources.scalar_steps, _load(mode, x), steps)


def tiny_gradient(mode: Mode, x: Array) -> Case:
    return _gradient(mode, lambda x: (x * x).sum(), [_load(mode, x)])


def sgd_step(mode: Mode, params: list[Array], x: Array, labels: Array, lr: float) -> Case:
    tensors = [_parameter(mode, p).requires_grad_(not mode.traced) for p in params]

    def loss(params: list[Tensor], x: Tensor, labels: Tensor) -> Tensor:
        for i in range(0, len(params) - 2, 2):
            x = F.relu(F.linear(x, params[i], params[i + 1]))
        return F.cross_entropy(F.linear(x, params[-2], params[-1]), labels)

    def step(x: Tensor, labels: Tensor) -> Tensor:
        if mode.traced:
            grads, value = torch.func.grad_and_value(loss)(tensors, x, labels)
        else:
            value = loss(tensors, x, labels)
            grads = torch.autograd.grad(value, tensors)
        # The update of torch.optim.SGD, without its bookkeeping.
        with torch.no_grad():
            for tensor, grad in zip(tensors, grads, strict=True):
                tensor.sub_(grad, alpha=lr)
        return value

    run = partial(_compile(mode, step), _load(mode, x), _load(mode, labels))
    return _case(mode, run, lambda value: [array.T for array in _read([value, *tensors])])


def pointwise(mode: Mode, x: Array) -> Case:
    def loss(x: Tensor) -> Tensor:
        return (x * torch.tanh(x) + torch.exp(-x * x) + torch.sqrt(x * x + 1)).sum()

    return _gradient(mode, loss, [_load(mode, x)])


def rows(mode: Mode, x: Array, weight: Array, bias: Array, mix: Array) -> Case:
    def loss(x: Tensor, weight: Tensor, bias: Tensor, mix: Tensor) -> Tensor:
        return (F.softmax(F.layer_norm(x, weight.shape, weight, bias), dim=-1) * mix).sum()

    return _gradient(mode, loss, [_load(mode, a) for a in (x, weight, bias)], _load(mode, mix))


def wave(mode: Mode, field: Array, velocity: Array, steps: int) -> Case:
    def loss(u: Tensor, velocity: Tensor) -> Tensor:
        previous, c2 = u, velocity * velocity
        for _ in range(steps):
            vertical = u.roll(1, 0) + u.roll(-1, 0)
            horizontal = u.roll(1, 1) + u.roll(-1, 1)
            previous, u = u, 2 * u - previous + c2 * (vertical + horizontal - 4 * u)
        return (u * u).sum()

    return _gradient(mode, loss, [_load(mode, field), _load(mode, velocity)])


def multiply_add(mode: Mode, x: Array, y: Array, z: Array) -> Case:
    return _one_result(mode, torch.addcmul, *(_load(mode, a) for a in (z, x, y)))


def _cast(mode: Mode, dtype: str, *arrays: Array) -> list[Tensor]:
    return [_load(mode, array).to(getattr(torch, dtype)) for array in arrays]


def _one_result(mode: Mode, f: Function, *args: Any) -> Case:
    return _case(mode, partial(_compile(mode, f), *args), lambda result: _read([result]))


def product(mode: Mode, x: Array, y: Array, dtype: str) -> Case:
    return _one_result(mode, torch.matmul, *_cast(mode, dtype, x, y))


def mixed_ops(mode: Mode, x: Array, y: Array, steps: int) -> Case:
    return _one_result(mode, sources.mixed_ops, _load(mode, x), _load(mode, y), steps)


def stencil(mode: Mode, field: Array, steps: int) -> Case:
    return _one_result(mode, sources.stencil, _load(mode, field), steps)


def _pulled_back(mode: Mode, f: Function, mix: Tensor, *inputs: Tensor) -> Case:
    leaves = [x.requires_grad_() for x in inputs]
    return _case(mode, lambda: torch.autograd.grad(f(*leaves), leaves, mix))


def attention(mode: Mode, q: Array, k: Array, v: Array, mix: Array, dtype: str) -> Case:
    return _pulled_back(
        mode, partial(F.scaled_dot_product_attention, is_causal=True), *_cast(mode, dtype, mix, q, k, v)
    )


def convolution(mode: Mode, x: Array, weight: Array, mix: Array, dtype: str) -> Case:
    return _pulled_back(mode, partial(F.conv2d, padding=1), *_cast(mode, dtype, mix, x, weight))


def transformer(mode: Mode, params: dict[str, list[Array]], x: Array, heads: int) -> Case:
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

    case = _gradient(mode, loss, [_parameter(mode, p) for name in names for p in params[name]], _load(mode, x))
    return Case(case.run, lambda grads: [array.T for array in _read(grads)])
