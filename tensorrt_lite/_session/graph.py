"""The public `Graph`: one that a user builds op by op, or the finished one of a program."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, final

from tensorrt_lite._base.arguments import among
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._compiler.passes.simplify import simplify
from tensorrt_lite._core.scope import ScopeBlock, current_scope, open_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Subgraph, Symbol
from tensorrt_lite._ir.pattern import Pattern
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._session import printing
from tensorrt_lite._session.builder import GraphBuilder, Update, open_update
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, NotFoundError, ShapeError, StateError, TracingError


class TensorInfo(NamedTuple):
    """A tensor of a graph. A constant's `name` is a short text of its numbers."""

    name: str
    shape: Shape
    dtype: DType


@final
class Node:
    """One op of a graph."""

    __slots__ = ("_graph", "_node")

    def __init__(self, graph: "Graph", node: OpNode) -> None:
        self._graph, self._node = graph, node

    def __repr__(self) -> str:
        return f"<node {printing.call_of(self)}>"

    @property
    def name(self) -> str:
        """It is unique in its graph."""
        return self._graph._builder.names[self._node]

    @property
    def op(self) -> str:
        """The name of the primitive, or of the custom op."""
        return self._node.op.name

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The tensors that it reads."""
        return tuple(map(self._graph._info, self._node.inputs))

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The tensors that it makes."""
        return tuple(map(self._graph._info, self._node.outputs))

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._node.device

    @property
    def bodies(self) -> dict[str, "Graph"]:
        """The branches of a `cond`, or the step of a loop."""
        return {key: readable(x.graph) for key, x in self._node.params.items() if isinstance(x, Subgraph)}

    @property
    def stack(self) -> traceback.StackSummary:
        """The user's frames that made this node, outermost first."""
        sites = reversed((self._node.site, *self._node.site.callers))
        frames = [traceback.FrameSummary(site.file, site.line, site.function, line=site.source()) for site in sites]
        return traceback.StackSummary.from_list(frames)


@final
class Graph(ScopeBlock):
    """Ops that are called inside `with graph:` are recorded and not run. A `Session` runs them.

    The graph of a `Program` is one too, and is finalized.
    """

    def __init__(self) -> None:
        self._builder = GraphBuilder()

    def __repr__(self) -> str:
        return self.to_text()

    # Building

    @entry_point
    def __enter__(self) -> Self:
        scope = current_scope()
        bottom = scope.interpreter.bottom
        if bottom is self._builder:
            open_scope(self)  # The tapes that are open stay so.
        elif bottom.is_tracing and not isinstance(bottom, GraphBuilder):
            raise TracingError("A Graph is entered inside a traced function, branch or loop. Enter it outside.")
        else:
            open_scope(self, interpreter=self._builder)
        return self

    def as_default(self) -> Self:
        """`with graph.as_default():` is TensorFlow's spelling of `with graph:`."""
        return self

    @entry_point
    def placeholder(self, shape: Any, dtype: Any, name: str | None = None) -> Tensor:
        """A tensor that gets its numbers from the feeds of each run."""
        like = Pattern.of("placeholder", shape, dtype)
        if None in like.shape:
            raise ShapeError(
                f"placeholder: a graph's shapes are static, so every length must be known, got {like.shape}. Pad "
                "the data to one length, or use function(f, input_signature), which traces again for each."
            )
        scope = current_scope()
        device = scope.device or scope.settings.device
        symbol = self._builder.add_input(like, device, _checked("placeholder", "placeholder" if name is None else name))
        handle = wrap(Value(symbol, device))
        self._builder.placeholders[id(handle)] = handle, symbol
        return handle

    @contextlib.contextmanager
    def update(self, name: str | None = None) -> Iterator[Update]:
        """A `with` block of this graph that may change variables. Fetch what it gives to make those changes."""
        builder, wish = self._builder, _checked("update", "update" if name is None else name)
        if (outer := open_update.get()) is not None and not outer._is_complete:
            raise StateError(f"update: the block of {outer.name!r} is still open, and updates do not nest.")
        with self:
            with builder.lock:
                builder.check_open()
                update = Update(builder, builder.free_name(wish))
                builder.named[update.name] = update
            token = open_update.set(update)
            try:
                yield update
            finally:
                open_update.reset(token)
        with builder.lock:
            update._is_complete = True
            builder.updates.append(update)

    def finalize(self) -> None:
        """Refuse any further change, such as the ops that a training loop adds by mistake."""
        with self._builder.lock:
            self._builder.is_finalized = True

    @property
    def is_finalized(self) -> bool:
        """Whether ops can no longer be added."""
        return self._builder.is_finalized

    # Names

    @entry_point
    def set_name(self, tensor: Tensor, name: str) -> str:
        """Name a tensor of this graph. The result is `name`, with a suffix such as `_1` if that is taken."""
        builder = self._builder
        with builder.lock:
            builder.check_open()
            symbol = self._symbol_of("set_name", tensor)
            if builder.named.get(_checked("set_name", name)) is not symbol:
                return builder.give_name(symbol, name)
            builder.names[symbol] = name
            return name

    @entry_point
    def name_of(self, tensor: Tensor) -> str:
        """The name of a tensor of this graph."""
        return self._builder.names[self._symbol_of("name_of", tensor)]

    @entry_point
    def tensor(self, name: str) -> Tensor:
        """The tensor of this name."""
        found = self._look_up("tensor", name)
        if isinstance(found, Update):
            raise ArgumentError(f"tensor: {name!r} is an update. Fetch it by that name.")
        return wrap(Value(found, found.device))

    @entry_point
    def node(self, name: str) -> Node:
        """The node of this name, or the one that makes the tensor of this name."""
        builder, found = self._builder, self._named("node", name)
        if isinstance(found, Symbol) and found in builder.makers:
            found = builder.nodes[builder.makers[found]]
        if not isinstance(found, OpNode):
            raise NotFoundError(f"node: {name!r} is an input or an update of the graph, and no op makes it.")
        return Node(self, found)

    def _named(self, where: str, name: str) -> Symbol | OpNode | Update:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"{where}: expected a name, got {type(name).__name__}.")
        with self._builder.lock:
            named = self._builder.named
            if name not in named:
                raise NotFoundError(f"{where}: the graph has nothing named {name!r}. {among(name, list(named))}")
            return named[name]

    def _look_up(self, where: str, name: str) -> Symbol | Update:
        found = self._named(where, name)
        if isinstance(found, OpNode):
            first = self._builder.names[found.outputs[0]]
            raise ArgumentError(f"{where}: {name!r} has {len(found.outputs)} results. Name one, such as {first!r}.")
        return found

    def _symbol_of(self, where: str, tensor: Any) -> Symbol:
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{where}: expected a tensor of the graph, got {type(tensor).__name__}.")
        builder = self._builder
        symbol = builder.variables.get(tensor._cell) if isinstance(tensor, Variable) else tensor._value.recalled()
        if type(symbol) is not Symbol or symbol not in builder.names:
            raise ArgumentError(
                f"{where}: this tensor ({describe(tensor)}) is not of this graph. Compute it inside `with graph:`."
            )
        return symbol

    # Reading

    def _info(self, symbol: Symbol) -> TensorInfo:
        name = self._builder.names[symbol] if symbol.constant is None else printing.constant(symbol.constant)
        return TensorInfo(name, symbol.shape, symbol.dtype)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Placeholders or arguments, and the variables, random states and outside tensors that it uses."""
        return tuple(map(self._info, self._builder.snapshot().inputs))

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The ops, each after those that it depends on."""
        return tuple(Node(self, node) for node in self._builder.snapshot().nodes)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What a program or a body gives. A graph that was built in a `with` block has none."""
        return tuple(map(self._info, self._builder.outputs))

    def to_text(self, *, sources: bool = False) -> str:
        """A line for each op, with bodies beneath theirs. `sources` adds the line of yours that called each."""
        with self._builder.lock:
            return "\n".join(printing.text_lines(self, "graph", sources))

    def to_dot(self, *, sources: bool = False) -> str:
        """The graph in Graphviz's language, with each body as a cluster."""
        with self._builder.lock:
            return printing.dot(self, sources)


def readable(graph: OpGraph) -> Graph:
    """What is left of a compiler's graph after simplification, for users to read."""
    public = Graph()
    public._builder.hold(simplify(graph))
    return public


def _checked(where: str, name: Any) -> str:
    if not isinstance(name, str) or not name:
        kind = ArgumentError if isinstance(name, str) else ArgumentTypeError
        raise kind(f"{where}: expected a string that is not empty as the name, got {name!r}.")
    return name
