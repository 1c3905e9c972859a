"""Keeping the positions that tensors give in range, whatever a file computes them from.

Our own code also indexes with positions that it knows to be right, such as `argsort`'s, so an index that has
not passed `check_index` is no sign of damage. It gets a check here.
"""

import dataclasses
from collections.abc import Sequence
from typing import final

import numpy as np

from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.op import REGISTRY, Params
from tensorrt_lite._ir.graph import Node, Symbol

# Where an op's indices start among its inputs.
_FIRST_INDEX = {"gather": 1, "scatter": 2, "scatter_add": 2, "is_last_write": 0}


def with_positions_in_range(nodes: Sequence[Node]) -> list[Node]:
    guard = _Guard()
    for node in nodes:
        guard.add(node)
    return guard.nodes


def _primitive(node: Node) -> str:
    """A user's op may have any name."""
    return node.op.name if REGISTRY.get(node.op.name) is node.op else ""


@final
class _Guard:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # The symbols whose numbers are known to be from 0 up to a bound. On a GPU a check only reports a bad
        # index, which CuPy then wraps into range, so pivots need more: to be in range whatever happens.
        self._checked: dict[Symbol, int] = {}
        self._certain: dict[Symbol, int] = {}

    def add(self, node: Node) -> None:
        name, inputs = _primitive(node), node.inputs
        if name in _FIRST_INDEX and all(index.size for index in inputs[_FIRST_INDEX[name] :]):
            first = _FIRST_INDEX[name]
            lengths: Shape = inputs[0].shape[node.params["axis"] :] if first else node.params["lengths"]
            indices = [self._index(node, x, length) for x, length in zip(inputs[first:], lengths, strict=False)]
            inputs = (*inputs[:first], *indices)
        elif name in ("solve", "solve_or_nan") and len(inputs) > 2 and inputs[-1].size:
            inputs = (*inputs[:-1], self._pivots(node, inputs[-1]))
        self._keep(dataclasses.replace(node, inputs=inputs))

    def _keep(self, node: Node) -> None:
        self.nodes.append(node)
        name, inputs, output = _primitive(node), node.inputs, node.outputs[-1]
        if name == "check_index":
            self._checked[output] = node.params["length"]
        elif name == "iota":
            self._certain[output] = output.size
        elif name == "lu_factor":
            self._certain[output] = output.shape[-1]
        elif name == "clip" and all(x.dtype == np.int32 for x in inputs) and None not in map(self._bound, inputs[1:]):
            self._certain[output] = self._bound(inputs[2]) or 0
        elif node.op.view is not None:
            for bounds in (self._checked, self._certain):
                if inputs[0] in bounds:
                    bounds[output] = bounds[inputs[0]]

    def _bound(self, x: Symbol) -> int | None:
        if x not in self._certain and x.constant is not None and x.constant.min(initial=0) >= 0:
            self._certain[x] = int(x.constant.max(initial=0)) + 1
        return self._certain.get(x)

    def _before(self, node: Node, name: str, inputs: tuple[Symbol, ...], params: Params) -> Symbol:
        output = Symbol(inputs[0], node.device)
        self._keep(dataclasses.replace(node, op=REGISTRY[name], inputs=inputs, params=params, outputs=(output,)))
        return output

    def _index(self, node: Node, index: Symbol, length: int) -> Symbol:
        bound = self._checked.get(index) or self._bound(index)
        if bound is not None and bound <= length:
            return index
        return self._before(node, "check_index", (index,), {"lowest": -length, "length": length})

    def _pivots(self, node: Node, pivots: Symbol) -> Symbol:
        """LAPACK exchanges rows at these without looking."""
        bound, length = self._bound(pivots), pivots.shape[-1]
        if bound is not None and bound <= length:
            return pivots
        ends = [np.array(end, np.int32) for end in (0, length - 1)]
        return self._before(node, "clip", (pivots, *[Symbol(end, None, constant=end) for end in ends]), {})
