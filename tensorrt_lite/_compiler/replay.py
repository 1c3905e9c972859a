"""Running a graph op by op with the kernels that eager code uses."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, final

import numpy as np

from tensorrt_lite._core.eager import run_kernel
from tensorrt_lite._core.overwriting import Overwriting
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol
from tensorrt_lite._runtime import checks, timeline
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.failures import explain

Watcher: TypeAlias = Callable[[OpNode, Sequence[Array]], Sequence[Array]]


def run_node(node: OpNode, arrays: Sequence[Array], spent: list[Array] | None = None) -> Sequence[Array]:
    """If the node `overwrites` an input that is not needed again, `spent` holds that, and `arrays` the others."""
    if timeline.current is None:
        return _run_node(node, arrays, spent)
    with timeline.span("unfused", node.op.name, node.site):
        return _run_node(node, arrays, spent)


def _run_node(node: OpNode, arrays: Sequence[Array], spent: list[Array] | None) -> Sequence[Array]:
    try:
        if spent and isinstance(node.op, Overwriting):
            results: Sequence[Array] = [node.op.on_holdings(spent, arrays, node.params, node.device)]
        else:
            results = run_kernel(node.op, arrays, node.params, node.device)
    except Exception as error:
        raise explain(error, node.op.name, node.site) from error.__cause__
    checks.label(node.op.name, node.site)
    return results


@final
class Replay:
    """`watcher`, if there is one, runs each node in place of `run_node`, and no input is overwritten."""

    def __init__(self, graph: OpGraph, device: Device, watcher: Watcher | None = None) -> None:
        self._graph, self._device, self._watcher = graph, device, watcher
        self._constants: dict[Symbol, Array] | None = None
        last_use = {symbol: node for node in graph.nodes for symbol in (*node.outputs, *node.inputs)}
        for output in graph.outputs:
            last_use.pop(output, None)
        self._freed_after: dict[OpNode, list[Symbol]] = {node: [] for node in graph.nodes}
        for symbol, node in last_use.items():
            self._freed_after[node].append(symbol)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        graph = self._graph
        if self._constants is None:
            used = {*graph.outputs, *(symbol for node in graph.nodes for symbol in node.inputs)}
            self._constants = {s: self._device._backend.upload(s.constant) for s in used if s.constant is not None}
        # A Python number is still on the host.
        placed = [self._device._backend.upload(x) if type(x) is np.ndarray else x for x in inputs]
        arrays = self._constants | dict(zip(graph.inputs, placed, strict=True))
        for node in graph.nodes:
            freed, symbols = self._freed_after[node], node.inputs
            if self._watcher is not None:
                results = self._watcher(node, [arrays[x] for x in symbols])
            else:
                is_spent = node.overwrites and symbols[0] in freed and symbols[0] not in symbols[1:]
                spent = [arrays.pop(symbols[0])] if is_spent else []
                results = run_node(node, [arrays[x] for x in symbols[is_spent:]], spent)
            arrays.update(zip(node.outputs, results, strict=True))
            # Or the next node could not overwrite one of them.
            del results
            for symbol in freed:
                arrays.pop(symbol, None)
        return [arrays[output] for output in graph.outputs]
