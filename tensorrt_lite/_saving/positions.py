"""Keeping the positions that tensors give in range, whatever a file computes them from.

Our own code also indexes with positions that it knows to be right, such as `argsort`'s, so an index that has
not passed `check_index` is no sign of damage. It gets a check here.
"""

import dataclasses
from collections.abc import Sequence
from typing import final

import numpy as np

from tensorrt_lite._core.op import Op
from tensorrt_lite._ir.graph import OpNode, Symbol
from tensorrt_lite._ops.creation import IOTA
from tensorrt_lite._ops.elementwise.arithmetic import CLIP
from tensorrt_lite._ops.indexing.gather_scatter import CHECK_INDEX


@final
class BoundsChecker:
    """Its `nodes` are those that it is given, with the checks that they lack."""

    def __init__(self, nodes: Sequence[OpNode]) -> None:
        self.nodes: list[OpNode] = []
        # The symbols whose numbers are known to be from 0 up to a bound.
        self._bounds: dict[Symbol, int] = {}
        for node in nodes:
            lengths = node.op.indexes(*node.inputs, **node.params) if node.op.indexes else ()
            if lengths and all(x.size for x in node.inputs[-len(lengths) :]):
                pairs = zip(node.inputs[-len(lengths) :], lengths, strict=True)
                node.inputs = (*node.inputs[: -len(lengths)], *[self._in_range(node, *pair) for pair in pairs])
            self._keep(node)

    def _keep(self, node: OpNode) -> None:
        self.nodes.append(node)
        op, inputs, output = node.op, node.inputs, node.outputs[0]
        if op is CHECK_INDEX:
            self._bounds[output] = node.params["length"]
        elif op is IOTA:
            self._bounds[output] = output.size
        elif op is CLIP and output.dtype == np.int32 and None not in map(self._bound, inputs[1:]):
            self._bounds[output] = self._bounds[inputs[2]]
        elif op.view is not None and inputs[0] in self._bounds:
            self._bounds[output] = self._bounds[inputs[0]]

    def _bound(self, x: Symbol) -> int | None:
        if x not in self._bounds and x.constant is not None and x.constant.min(initial=0) >= 0:
            self._bounds[x] = int(x.constant.max(initial=0)) + 1
        return self._bounds.get(x)

    def _before(self, node: OpNode, op: Op, *inputs: Symbol, **params: int) -> Symbol:
        output = Symbol(inputs[0], node.device)
        self._keep(dataclasses.replace(node, op=op, inputs=inputs, params=params, outputs=(output,)))
        return output

    def _in_range(self, node: OpNode, positions: Symbol, length: int) -> Symbol:
        if (bound := self._bound(positions)) is not None and bound <= length:
            return positions
        if positions.dtype == np.int64:
            return self._before(node, CHECK_INDEX, positions, lowest=-length, length=length)
        # On a GPU a check only reports a bad index, which CuPy then wraps into range. Narrower positions are for a
        # library, such as LAPACK, which follows them without looking. So they have to be in range whatever happens.
        ends = [np.array(end, positions.dtype) for end in (0, length - 1)]
        return self._before(node, CLIP, positions, *[Symbol(end, None, constant=end) for end in ends])
