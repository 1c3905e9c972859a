"""Taking a graph that was traced for a proxy to a device that can run it."""

import dataclasses
from collections.abc import Callable, Sequence

from tensorrt_lite._compiler.body import CALL, Body
from tensorrt_lite._compiler.passes.simplify import simplify
from tensorrt_lite._core.op import Params
from tensorrt_lite._devices.collectives import Collective
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, bodies_in, part_of
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array, Proxy
from tensorrt_lite._runtime.device import Device


def as_one_op(graph: OpGraph, backend: Proxy) -> Callable[[Sequence[Array]], Sequence[Array]]:
    params = {"body": Body(graph, manager.cpu(0))}
    return lambda inputs: backend.execute(CALL, inputs, params)


def moved_params(params: Params, device: Device) -> Params:
    """With each graph among them made ready, once, to run on `device`."""
    if not bodies_in(params):
        return params
    return {key: moved_body(x, device) if isinstance(x, Body) else x for key, x in params.items()}


def moved_body(body: Body, device: Device) -> Body:
    def make() -> Body:
        graph = simplify(body.graph)
        nodes = [dataclasses.replace(node, params=moved_params(node.params, device)) for node in graph.nodes]
        return Body(_cut_at_collectives(OpGraph(graph.inputs, nodes, graph.outputs), body.device), device)

    return body.derived(("moved", device), make)


def _meets(node: OpNode) -> bool:
    inner = (x for body in bodies_in(node.params) for x in body.graph.nodes)
    return isinstance(node.op, Collective) or any(map(_meets, inner))


def _cut_at_collectives(graph: OpGraph, device: Device) -> OpGraph:
    """Compile what lies between collectives apart from them.

    A compiler may reorder its graph, and runs it a second time to find a bad value. Components would then fall out
    of step. Each op goes as late as it can, where it fuses with its readers.
    """
    meetings = [node for node in graph.nodes if _meets(node)]
    if not meetings:
        return graph
    # Odd turns are the collectives', in their order.
    turns = {node: 2 * number + 1 for number, node in enumerate(meetings)}
    last = 2 * len(meetings)
    first_read: dict[Symbol, int] = {}
    last_read = dict.fromkeys(graph.outputs, last + 1)
    groups: dict[int, list[OpNode]] = {}
    for node in reversed(graph.nodes):
        turn = turns.get(node) or min(first_read.get(x, last) for x in node.outputs) // 2 * 2
        groups.setdefault(turn, []).append(node)
        for x in node.inputs:
            first_read[x], last_read[x] = min(first_read.get(x, last), turn), max(last_read.get(x, 0), turn)
    nodes = []
    for turn, group in sorted(groups.items()):
        group.reverse()
        if turn % 2:
            nodes += group
            continue
        part = part_of(group, {y for node in group for y in node.outputs if last_read.get(y, 0) > turn})
        params = {"body": Body(part, device)}
        nodes.append(OpNode(CALL, tuple(part.inputs), params, tuple(part.outputs), device, group[0].site))
    return OpGraph(graph.inputs, nodes, graph.outputs)
