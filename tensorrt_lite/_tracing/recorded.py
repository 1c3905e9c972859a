"""The different graphs that a function has recorded, so that none is compiled twice."""

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, final

from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, Symbol
from tensorrt_lite._tracing.comparison import are_alike, constants_in, outline

MAX_SEGMENTS = 64


def _lines(graph: OpGraph) -> list[Any]:
    """Errors name them."""
    return [node.site[:2] for node in graph.nodes]


def _with_inputs_for(graph: OpGraph, varying: set[int]) -> OpGraph:
    """A copy, with symbols that hold no numbers, in which the constants at these places are further inputs."""
    twins = {x: Symbol(x, x.device) for x in (*graph.inputs, *(y for node in graph.nodes for y in node.outputs))}
    inputs, nodes, place = [twins[x] for x in graph.inputs], [], 0
    for node in graph.nodes:
        operands = []
        for x in node.inputs:
            if x.constant is not None and place in varying:
                inputs.append(Symbol(x, None))
            operands.append(twins[x] if x.constant is None else inputs[-1] if place in varying else x)
            place += x.constant is not None
        nodes.append(replace(node, inputs=tuple(operands), outputs=tuple(twins[y] for y in node.outputs)))
    return OpGraph(inputs, nodes, [twins[x] for x in graph.outputs])


@final
@dataclass(eq=False)
class Segment:
    """The ops between two places where a body needs numbers. A constant that differs from run to run is an input."""

    outline: list[Any]
    # None where it varies.
    constants: list[Any]
    runner: Runner | None = None

    def prepare(self, graph: OpGraph) -> tuple[Runner, list[Value]]:
        """What runs `graph`, and the inputs that it takes after the graph's own."""
        given, runner = [x.constant for x in constants_in(graph)], self.runner
        constants = [
            old if old is None or are_alike(old, new) else None for old, new in zip(self.constants, given, strict=True)
        ]
        varying = [place for place, constant in enumerate(constants) if constant is None]
        if runner is None or len(runner.graph.inputs) != len(graph.inputs) + len(varying):
            self.constants, self.runner = constants, (runner := Runner(_with_inputs_for(graph, set(varying))))
        return runner, [Value(given[place], None) for place in varying]


@final
class Recorded:
    def __init__(self) -> None:
        self._lock = new_lock()
        # Each with the variables that it has been used with.
        self._whole: weakref.WeakKeyDictionary[Runner, set[Hashable]] = weakref.WeakKeyDictionary()
        self._segments: deque[Segment] = deque(maxlen=MAX_SEGMENTS)

    def runner_for(self, graph: OpGraph, variables: Hashable) -> tuple[Runner, bool]:
        """For the graph of a whole call. The second says whether it makes a new program with these variables."""
        with self._lock:
            alike = (x for x in list(self._whole) if are_alike(x.graph, graph) and _lines(x.graph) == _lines(graph))
            used = self._whole.setdefault(runner := next(alike, None) or Runner(graph), set())
            if len(used) >= MAX_SEGMENTS:
                used.clear()
            is_new = variables not in used
            used.add(variables)
            return runner, is_new

    def segment_for(self, graph: OpGraph) -> tuple[Segment, bool]:
        wanted = [_lines(graph), outline(graph)]
        with self._lock:
            for segment in self._segments:
                if segment.outline[0] == wanted[0] and are_alike(segment.outline[1], wanted[1]):
                    return segment, False
            self._segments.append(segment := Segment(wanted, [x.constant for x in constants_in(graph)]))
            return segment, True

    def prepare(self, segment: Segment, graph: OpGraph) -> tuple[Runner, list[Value]]:
        with self._lock:
            return segment.prepare(graph)
