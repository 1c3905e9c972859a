"""A graph that is a param of an op: a branch, or the step of a loop."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

from tensorrt_lite._base.locks import cached_property, new_lock
from tensorrt_lite._compiler.executable import Executable
from tensorrt_lite._ir.graph import Graph, Node, Subgraph, Symbol
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError

Made = TypeVar("Made")
MAX_DERIVED = 32


@final
class Body(Subgraph):
    """All of it runs on `device`, wherever its ops were traced, so that a step is one call."""

    def __init__(self, graph: Graph, device: Device, extends: "Body | None" = None) -> None:
        for node in graph.nodes:
            if node.op.moves_data:
                raise TracingError(f"{node.op.name} cannot be part of a branch or a loop, which runs on one device.")
        self.graph = _moved(graph, device)
        self.device = device
        self.extends = extends
        self._derived: dict[Any, Any] = {}
        self._lock = new_lock()

    @cached_property
    def run(self) -> Callable[[Sequence[Array]], Sequence[Array]]:
        return Executable(self.graph, self.device)

    def derived(self, key: Any, make: Callable[[], Made]) -> Made:
        """What `make` gives, such as a derivative of this body, made once for each key."""
        with self._lock:
            if key not in self._derived:
                if len(self._derived) >= MAX_DERIVED:
                    self._derived.clear()
                self._derived[key] = make()
            return self._derived[key]  # type: ignore[no-any-return]


def _moved(graph: Graph, device: Device) -> Graph:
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
        nodes.append(
            Node(node.op, twins_of(node.inputs), params, twins_of(node.outputs), device, node.site, node.has_run)
        )
    return Graph(twins_of(graph.inputs), nodes, twins_of(graph.outputs))
