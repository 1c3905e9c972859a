"""Rewrites that come before fusion. None changes a NaN, an infinity, a signed zero or a wrap-around."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import last_two_swapped
from tensorrt_lite._core.dispatch import COPY
from tensorrt_lite._core.op import REGISTRY, Op, Params
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, bodies_in, without_dead_nodes
from tensorrt_lite._ops.elementwise.kinks import TimesSlope
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._ops.linalg.products import MATMUL
from tensorrt_lite._ops.shape.shaping import PERMUTE, RESHAPE
from tensorrt_lite._runtime.backend import quietly

_ADD, _MULTIPLY, _POWER = REGISTRY["add"], REGISTRY["multiply"], REGISTRY["power"]


def simplify(graph: OpGraph) -> OpGraph:
    """Merge equal nodes, fold constants and drop dead code."""
    graph = without_dead_nodes(_Simplifier().run(_with_extended_loops(graph)))
    return _with_transposed_products(graph)


def _with_extended_loops(graph: OpGraph) -> OpGraph:
    """A loop that a gradient runs again, to keep its states, keeps them the first time. The two then merge."""

    def key(node: OpNode, body: Any) -> Any:
        return node.op, node.inputs, tuple((node.params | {"body": body}).items())

    later = {key(node, body.extends): node for node in graph.nodes for body in bodies_in(node.params) if body.extends}
    if not later:
        return graph
    nodes = []
    for node in graph.nodes:
        if (twin := later.get(key(node, node.params.get("body")))) is not None:
            more = [Symbol(like, node.device) for like in twin.outputs[len(node.outputs) :]]
            node = dataclasses.replace(node, params=twin.params, outputs=(*node.outputs, *more))
        nodes.append(node)
    return OpGraph(graph.inputs, nodes, graph.outputs)


class _Simplifier:
    def __init__(self) -> None:
        self.nodes: list[OpNode] = []
        self.known: dict[Any, tuple[Symbol, ...]] = {}
        self.makers: dict[Symbol, OpNode] = {}
        # The one number that a broadcast constant holds.
        self.fillings: dict[Symbol, Any] = {}
        self.replaced: dict[Symbol, Symbol] = {}

    def run(self, graph: OpGraph) -> OpGraph:
        for node in graph.nodes:
            results = self.rewrite(node, tuple(map(self.current, node.inputs)))
            self.replaced.update(zip(node.outputs, results, strict=True))
        return OpGraph(graph.inputs, self.nodes, [self.current(output) for output in graph.outputs])

    def current(self, symbol: Symbol) -> Symbol:
        symbol = self.replaced.get(symbol, symbol)
        if symbol.constant is not None and symbol.size == 1:
            # By bits, since 0.0 equals -0.0.
            return self.known.setdefault((symbol.shape, symbol.dtype, symbol.constant.tobytes()), (symbol,))[0]
        return symbol

    def rewrite(self, node: OpNode, inputs: tuple[Symbol, ...]) -> Sequence[Symbol]:
        op, output = node.op, node.outputs[0]
        # On one device such an op matters to gradients alone, which are settled by now.
        if op.forwards is not None and op.forwards(*inputs, **node.params):
            passed = inputs[: len(node.outputs)]
            return [x if x.device in (None, node.device) else self.emit(node, COPY, (x,), {})[0] for x in passed]
        if op is RESHAPE:
            if (maker := self.makers.get(inputs[0])) is not None and maker.op is RESHAPE:
                inputs = maker.inputs
            if inputs[0].shape == output.shape and inputs[0].device is node.device:
                return inputs
        is_scalar_work = output.size == 1 and (isinstance(op, Elementwise) or op.view is not None)
        if is_scalar_work and not node.can_fail and all(x.constant is not None for x in inputs):
            folded = quietly().run(op.kernel, np, *[x.constant for x in inputs], **node.params)
            return [Symbol(output, None, constant=np.array(folded))]
        if isinstance(op, TimesSlope) and _MULTIPLY.infer(*inputs[:2]).shape == output.shape:
            op, inputs = _MULTIPLY, inputs[:2]
        if op is _ADD or op is _MULTIPLY:
            for x, other in (inputs, inputs[::-1]):
                is_alike = (x.shape, x.dtype, x.device) == (output.shape, output.dtype, node.device)
                if is_alike and _is_neutral(op, self.filling(other), output.dtype):
                    return [x]
        if op is _POWER and (power := _small_power(inputs[0], inputs[1], output)):
            result = inputs[0]
            for _ in range(power - 1):
                (result,) = self.emit(node, _MULTIPLY, (result, inputs[0]), {})
            return [result]
        return self.emit(node, op, inputs, node.params)

    def emit(self, node: OpNode, op: Op, inputs: tuple[Symbol, ...], params: Params) -> tuple[Symbol, ...]:
        key = (op, inputs, tuple(params.items()), node.device)
        if key not in self.known:
            likes = inputs if op is COPY else node.outputs
            self.known[key] = outputs = tuple(Symbol(like, node.device) for like in likes)
            self.nodes.append(OpNode(op, inputs, params, outputs, node.device, node.site, node.has_run))
            self.makers[outputs[0]] = self.nodes[-1]
            if op.view is not None and (number := self.filling(inputs[0])) is not None:
                self.fillings[outputs[0]] = number
        return self.known[key]

    def filling(self, symbol: Symbol) -> Any:
        return symbol.constant.item() if symbol.constant is not None and symbol.size == 1 else self.fillings.get(symbol)


def _is_neutral(op: Op, number: Any, dtype: dtypes.DType) -> bool:
    if op is _MULTIPLY:
        # Most backward passes start by multiplying with ones, which changes no real number.
        return bool(number == 1 and dtype.kind != "c")
    # Only a negative zero leaves the sign of every zero alone.
    return bool(number == 0 and np.signbit(number.real) and (dtype.kind != "c" or np.signbit(number.imag)))


def _small_power(base: Symbol, exponent: Symbol, output: Symbol) -> int | None:
    if exponent.constant is None or exponent.size != 1 or (base.shape, base.dtype) != (output.shape, output.dtype):
        return None
    power = exponent.constant.item()
    return int(power) if output.dtype in (dtypes.float32, dtypes.float64) and power in (1, 2, 3, 4) else None


def _with_transposed_products(graph: OpGraph) -> OpGraph:
    """Compute `(x @ y).mT` as `y.mT @ x.mT`, which writes it in the order in which it will be read."""
    uses = Counter([*graph.outputs, *(symbol for node in graph.nodes for symbol in node.inputs)])
    products = {node.outputs[0]: node for node in graph.nodes if node.op is MATMUL and uses[node.outputs[0]] == 1}
    nodes = []
    for node in graph.nodes:
        product = products.get(node.inputs[0]) if node.op is PERMUTE else None
        if product is None or node.params["order"] != last_two_swapped(len(node.inputs[0].shape)):
            nodes.append(node)
            continue
        factors = []
        for factor in reversed(product.inputs):
            params = {"order": last_two_swapped(len(factor.shape))}
            factors.append(Symbol(PERMUTE.infer(factor, **params), node.device))
            nodes.append(OpNode(PERMUTE, (factor,), params, (factors[-1],), node.device, product.site))
        nodes.append(OpNode(MATMUL, tuple(factors), product.params, node.outputs, node.device, product.site))
    return without_dead_nodes(OpGraph(graph.inputs, nodes, graph.outputs))
