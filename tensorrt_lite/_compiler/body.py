"""A graph as a param of an op, and the op that runs one: a traced call, a branch, or the step of a loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, final

from tensorrt_lite._base.locks import cached_property
from tensorrt_lite._compiler.executable import Executable
from tensorrt_lite._core.op import Op, Params, always
from tensorrt_lite._core.schema import require
from tensorrt_lite._ir.graph import OpGraph, Subgraph, Symbol
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError


class Body(Subgraph):
    """A graph that runs on `device` in one call, and so `moves` there whole. It is compiled at its first."""

    def __init__(self, graph: OpGraph, device: Device, extends: Subgraph | None = None, *, moves: bool = True) -> None:
        super().__init__(_moved(graph, device) if moves else graph, device, extends)
        self.executable: Executable | None = None

    @property
    def run(self) -> Executable:
        if self.executable is None:
            with self._lock:
                self.executable = self.executable or Executable(self.graph, self.device)
        return self.executable

    @cached_property
    def size(self) -> int:
        """Of its largest value."""
        return max((x.size for node in self.graph.nodes for x in (*node.inputs, *node.outputs)), default=0)

    def like(self, graph: OpGraph) -> Self:
        return type(self)(graph, self.device)


def _moved(graph: OpGraph, device: Device) -> OpGraph:
    for node in graph.nodes:
        if node.op.moves_data:
            raise TracingError(f"{node.op.name} cannot be part of a branch or a loop, which runs on one device.")
    if all(part.device is device for part in (*graph.inputs, *graph.nodes)):  # type: ignore[attr-defined]
        return graph
    twins = {x: Symbol(x, device) for x in (*graph.inputs, *(y for node in graph.nodes for y in node.outputs))}

    def twins_of(symbols: Sequence[Symbol]) -> tuple[Symbol, ...]:
        return tuple(twins.get(symbol, symbol) for symbol in symbols)

    nodes = []
    for node in graph.nodes:
        params = {
            key: Body(x.graph, device) if isinstance(x, Body) and x.device is not device else x
            for key, x in node.params.items()
        }
        inputs, outputs = twins_of(node.inputs), twins_of(node.outputs)
        nodes.append(replace(node, inputs=inputs, params=params, outputs=outputs, device=device))
    return OpGraph(twins_of(graph.inputs), nodes, twins_of(graph.outputs))


@final
class _CallOp(Op):
    takes_host_scalars = True

    def work(self, inputs: Sequence[Any], outputs: Sequence[Any], params: Params) -> int:
        return params["body"].size  # type: ignore[no-any-return]


CALL = _CallOp(
    "call",
    inputs="*inputs",
    infer=lambda *inputs, body: body.graph.outputs,
    kernel=lambda xp, *inputs, body: body.run(inputs),
    many_outputs=True,
    is_opaque=True,
    can_fail=always,
    admit=lambda *inputs: require(False, "a call is made of a graph, and is never part of one"),
)
