"""A traced computation: pure ops on symbols, in an order in which they can run."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, final

from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._base.locks import cached_property, new_lock
from tensorrt_lite._base.shapes import Shaped, Spec, describe
from tensorrt_lite._core import overwriting
from tensorrt_lite._core.dispatch import COPY
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.value import Abstract
from tensorrt_lite._runtime.backend import Array, HostArray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError

Made = TypeVar("Made")
MAX_DERIVED = 64


@final
class OfUsersGraph:
    """The `trace` of the symbols of a public `Graph`, which outlive the block that made them."""


@final
class Symbol(Abstract):
    """An input, a constant or an op's result. `trace` stands for the trace that made it."""

    __slots__ = ("constant", "device", "dtype", "known", "outcome", "shape", "size", "trace")

    def __init__(
        self, like: Shaped, device: Device | None, trace: object = None, constant: HostArray | None = None
    ) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.size = math.prod(like.shape)
        self.device = device
        self.trace = trace
        self.constant = constant
        # The numbers of one that is made of constants alone, once Python has asked for them.
        self.known: Array = None
        self.outcome = None

    def numbers(self) -> Array:
        return super().numbers() if self.known is None else self.known

    def is_feedable(self) -> bool:
        return isinstance(self.trace, OfUsersGraph)

    def misuse(self) -> TracingError:
        if self.is_feedable():
            return TracingError(
                f"A tensor of a Graph ({describe(self)}) is used outside it. Compute with it inside `with graph:`, "
                "and get its numbers from Session.run."
            )
        return TracingError(
            f"A traced value ({describe(self)}) is used outside the call that traced it. Return it from the "
            "function, or assign it to a Variable, instead of storing it in a Python object."
        )


@final
@dataclass(slots=True, eq=False)
class OpNode:
    op: Op
    inputs: tuple[Symbol, ...]
    params: Params
    outputs: tuple[Symbol, ...]
    device: Device
    site: CallSite
    # Whether an earlier program has run this op on the same numbers, and reported any error.
    has_run: bool = False

    @property
    def overwrites(self) -> bool:
        """Whether it is worth trying to reuse the buffer of the first input."""
        is_local = isinstance(self.op, overwriting.Overwriting) and not self.device._is_proxy
        return is_local and self.outputs[0].size >= overwriting.MIN_REUSED_SIZE

    @property
    def can_fail(self) -> bool:
        return not self.has_run and self.op.can_fail is not None and self.op.can_fail(*self.inputs, **self.params)


@final
@dataclass(slots=True, eq=False, repr=False)
class OpGraph:
    inputs: Sequence[Symbol]
    nodes: Sequence[OpNode]
    outputs: Sequence[Symbol]


class Subgraph:
    """A param that holds a graph. It may give all that the one which it `extends` does, and then more."""

    def __init__(self, graph: OpGraph, device: Device, extends: "Subgraph | None" = None) -> None:
        self.graph = graph
        self.device = device
        self.extends = extends
        self._derived: dict[Hashable, Any] = {}
        self._lock = new_lock()

    def like(self, graph: OpGraph) -> Self:
        """Another graph, which runs as this one does."""
        raise NotImplementedError

    @cached_property
    def has_users_rules(self) -> bool:
        return any(node.op.has_users_rules for node in all_nodes(self.graph))

    def derived(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What `make` gives, such as a derivative of this graph, made once for each key."""
        if self.has_users_rules:
            return make()
        with self._lock:
            if key not in self._derived:
                if len(self._derived) >= MAX_DERIVED:
                    self._derived.clear()
                self._derived[key] = make()
            return self._derived[key]  # type: ignore[no-any-return]


def specs_of(likes: Iterable[Shaped]) -> list[Spec]:
    return [Spec(like.shape, like.dtype) for like in likes]


def bodies_in(params: Params) -> list[Subgraph]:
    return [param for param in params.values() if isinstance(param, Subgraph)]


def all_nodes(graph: OpGraph) -> Iterator[OpNode]:
    """Its own, and those of its branches and loops."""
    for node in graph.nodes:
        yield node
        for body in bodies_in(node.params) if node.op.many_outputs else ():
            yield from all_nodes(body.graph)


def part_of(nodes: Sequence[OpNode], needed: Container[Symbol]) -> OpGraph:
    """Some nodes as a graph of their own, which gives those of their results that are `needed`."""
    made = dict.fromkeys(y for node in nodes for y in node.outputs)
    inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x not in made and x.constant is None)
    # A part that only checks indices still needs an output to fail.
    return OpGraph(list(inputs), nodes, [y for y in made if y in needed] or nodes[-1].outputs)


def finished(inputs: Sequence[Symbol], nodes: Sequence[OpNode], outputs: Sequence[Symbol], fallback: Device) -> OpGraph:
    """The graph of what `outputs` need, in which each output is the result of a node of its own."""
    nodes, distinct, unused = list(nodes), list(outputs), {y for node in nodes for y in node.outputs}
    for place, output in enumerate(outputs):
        if output not in unused:
            distinct[place] = copy = Symbol(output, device := output.device or fallback, output.trace)
            nodes.append(OpNode(COPY, (output,), {}, (copy,), device, call_site(with_callers=True)))
        unused.discard(output)
    return without_dead_nodes(OpGraph(list(inputs), nodes, distinct))


def without_dead_nodes(graph: OpGraph, *, keeps_errors: bool = True) -> OpGraph:
    """Drop what no output needs. An op that can fail stays, so that its error is not lost."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs) or (keeps_errors and node.can_fail):
            kept.append(node)
            live.update(node.inputs)
    return OpGraph(graph.inputs, kept[::-1], graph.outputs)


def without_unread_inputs(graph: OpGraph) -> OpGraph:
    read = {symbol for node in graph.nodes for symbol in node.inputs}.union(graph.outputs)
    return OpGraph([symbol for symbol in graph.inputs if symbol in read], graph.nodes, graph.outputs)
