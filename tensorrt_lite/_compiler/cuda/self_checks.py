"""First-use checks of generated kernels and of graph replay, on a small program with no side effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import call_site
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._compiler.cuda.schedule import build
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.gpu.features import GRAPHS, KERNELS, check_same

# Rows this long take shuffles, shared memory and 128-bit loads, and this many a second kernel.
_SHAPE = (24, 512)


def _reference(xp: Any, x: Any, scale: Any) -> Any:
    lowered = x * scale - x.max(axis=1, keepdims=True)
    return xp.matmul(x, xp.roll(lowered.sum(axis=0), 1).reshape(-1, 1))


def _graph(device: Device) -> OpGraph:
    nodes: list[OpNode] = []

    def add(name: str, *inputs: Symbol, **params: Any) -> Symbol:
        output = Symbol(REGISTRY[name].infer(*inputs, **params), device)
        nodes.append(OpNode(REGISTRY[name], inputs, params, (output,), device, call_site()))
        return output

    x, scale = Symbol(Spec(_SHAPE, dtypes.float32), device), Symbol(Spec((), dtypes.float32), None)
    lowered = add("subtract", add("multiply", x, scale), add("max", x, axes=(1,), keepdims=True, dtype=x.dtype))
    totals = add("reshape", add("sum", lowered, axes=(0,), keepdims=False, dtype=x.dtype), shape=(_SHAPE[1], 1))
    # With no direct cuBLAS the product falls outside the graph, and the launches before it must still make one.
    turned = add("roll", add("negative", totals), shifts=(1, 0))
    product = add("matmul", x, add("negative", turned), tf32=False)
    return OpGraph([x, scale], nodes, [product])


def _check(device: Device, backend: CuPyBackend, scales: Sequence[int], *, replays: bool) -> None:
    program = build(_graph(device), backend, uses_cublas=backend.has_cublas(), replays=replays)
    calls = [
        ((np.arange(np.prod(_SHAPE)) * n % 7).astype(np.float32).reshape(_SHAPE), np.array(n, np.float32))
        for n in scales
    ]
    # All are read at the end, to show that no call overwrites an earlier one's result.
    results = [program([backend.upload(x), scale])[0] for x, scale in calls]
    for result, inputs in zip(results, calls, strict=True):
        check_same(backend.download(result), backend.plain_result(_reference, *inputs))


def has_kernels(device: Device, backend: CuPyBackend) -> bool:
    return bool(backend.run(backend.features.works, KERNELS, lambda: _check(device, backend, [2], replays=False)))


def has_graphs(device: Device, backend: CuPyBackend) -> bool:
    """The calls are a rehearsal, as many captures as may fail, and a replay."""
    return bool(
        backend.run(backend.features.works, GRAPHS, lambda: _check(device, backend, [1, 2, 3, 1, 2], replays=True))
    )
