"""Graphs from JSON. A graph can name only earlier graphs, and a node only earlier values, so there is no cycle."""

from collections.abc import Sequence
from typing import Any, final

from tensorrt_lite._base.callsite import MAX_CALLERS, CallSite
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.fields import inside, items, need, pick, read_spec, record, text, within
from tensorrt_lite._saving.literals import read_literal
from tensorrt_lite._saving.validation import BoundsChecker, checked_outputs, checked_user_op, find_op

GRAPH_FIELDS = ("inputs", "constants", "nodes", "outputs", "extends")
_NODE_FIELDS = ("op", "inputs", "params", "outputs", "stack", "marks")
_MARKS = ("user_op", "has_run", "derivative")
_MAX_LINE = (1 << 31) - 1


def printable(thing: Any) -> str:
    """Text for messages, without what a terminal would take for a command or could not encode."""
    return "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text(thing))


def read_stacks(files: Any, frames: Any, stacks: Any) -> list[CallSite]:
    names, sites, result = list(map(printable, items(files))), [], []
    for frame in items(frames):
        file, line, function, source = items(frame, 4)
        place = pick(names, file, "files"), fields.integer(line, 0, _MAX_LINE), printable(function)
        sites.append(CallSite(*place, text=printable(source)))
    for stack in items(stacks):
        need(1 <= len(items(stack)) <= 1 + MAX_CALLERS, f"a stack has from 1 to {1 + MAX_CALLERS} frames")
        site, *callers = [pick(sites, number, "frames") for number in stack]
        result.append(site._replace(callers=tuple(callers)))
    return result


@final
class GraphReader:
    """Everything runs on `device`."""

    def __init__(self, arrays: Sequence[HostArray], stacks: Sequence[CallSite], device: Device) -> None:
        self._arrays = arrays
        self._stacks = stacks
        self._device = device
        self.user_ops: set[UserOp] = set()
        self._bodies: list[Body] = []
        # For each graph, its number of nodes and its depth, with all the graphs that it holds.
        self._extents: list[tuple[int, int]] = []
        self._held: list[int] = []

    def read(self, graphs: Any) -> OpGraph:
        """The last graph, which is the function's."""
        records = [record(graph, *GRAPH_FIELDS) for graph in items(graphs)]
        need(records, "it has no graph")
        within("the number of nodes", sum(len(items(nodes)) for _, _, nodes, _, _ in records), fields.MAX_NODES)
        for number, parts in enumerate(records):
            with inside(f"graph {number}"):
                self._bodies.append(self._graph(*parts))
        return self._bodies[-1].graph

    def _graph(self, inputs: Any, constants: Any, nodes: Any, outputs: Any, extends: Any) -> Body:
        given = [Symbol(read_spec(spec), self._device) for spec in items(inputs)]
        arrays = [pick(self._arrays, number, "arrays") for number in items(constants)]
        values = [*given, *[Symbol(array, None, constant=array) for array in arrays]]
        first_made, made, self._held = len(values), [], []
        for number, node in enumerate(nodes):
            with inside(f"node {number}"):
                made.append(self._node(node, values))
            values += made[-1].outputs
        size = len(made) + sum(self._extents[held][0] for held in self._held)
        base = None if extends is None else self._body(extends)
        depth = 1 + max((self._extents[held][1] for held in self._held), default=0)
        within("the number of nodes, with each use of a body", size, fields.MAX_NODES)
        within("the depth of graphs within graphs", depth, fields.MAX_GRAPH_DEPTH)
        results = [pick(values, number, "values") for number in items(outputs)]
        is_own = len(set(outputs)) == len(outputs) and min(outputs, default=first_made) >= first_made
        need(is_own, "its outputs should be distinct results of its nodes")
        if base is not None:
            require_alike("inputs of a graph that extends another", given, base.graph.inputs)
            require_alike("outputs that it shares with another", results[: len(base.graph.outputs)], base.graph.outputs)
        self._extents.append((size, depth))
        return Body(OpGraph(given, BoundsChecker(made).nodes, results), self._device, base)

    def _node(self, node: Any, values: Sequence[Symbol]) -> OpNode:
        name, inputs, written, outputs, stack, marks = record(node, *_NODE_FIELDS)
        marks = [fields.choice(mark, _MARKS) for mark in items(marks)]
        op: Op
        with inside(printable(name)):
            operands = tuple(pick(values, number, "values before it") for number in items(inputs))
            specs, params = list(map(read_spec, items(outputs))), self.params(written)
            if "user_op" in marks:
                op, params = checked_user_op(name, params, operands, specs)
                self.user_ops.add(op)
            else:
                op = find_op(name)
                require_alike("outputs", specs, checked_outputs(op, operands, params))
        site = pick(self._stacks, stack, "stacks")._replace(is_derivative="derivative" in marks)
        results = tuple(Symbol(spec, self._device) for spec in specs)
        return OpNode(op, operands, params, results, self._device, site, "has_run" in marks)

    def params(self, written: Any) -> Params:
        if type(written) is not dict:
            raise fields.unexpected("an object as the params", written)
        return {text(name): self._param(param) for name, param in written.items()}

    def _param(self, param: Any) -> Any:
        tag, payload = items(param, 2) if type(param) is list else (None, None)
        if tag == "body":
            return self._body(payload)
        if tag == "specs":
            return tuple(map(read_spec, items(payload)))
        if tag != "gradient":
            return read_literal(param)
        number, flags, *refusal = items(payload, 3 if len(items(payload)) > 2 else 2)
        has_gradient = tuple(map(fields.flag, items(flags)))
        return TracedPullback(self._body(number).graph, has_gradient, text(refusal[0]) if refusal else None)

    def _body(self, number: Any) -> Body:
        body = pick(self._bodies, number, "earlier graphs")
        self._held.append(number)
        return body
