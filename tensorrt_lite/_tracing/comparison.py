"""Whether two graphs, or two whole programs, are one definition."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_lite._core.cell import Itself
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import OpGraph, Subgraph, Symbol
from tensorrt_lite._tracing.call.arguments import Fixed, Receiver, TensorInput
from tensorrt_lite._tracing.call.routine import Results
from tensorrt_lite._tracing.floats import is_same_number


def constants_in(graph: OpGraph) -> list[Symbol]:
    return [x for node in graph.nodes for x in node.inputs if x.constant is not None]


def outline(graph: OpGraph) -> list[Any]:
    """A graph with numbers in place of its symbols, and with only the shapes and dtypes of its constants."""
    symbols = [*graph.inputs, *(output for node in graph.nodes for output in node.outputs)]
    places = {symbol: place for place, symbol in enumerate(symbols)}

    def used(among: Sequence[Symbol]) -> list[Any]:
        return [places[x] if x.constant is None else (x.shape, x.dtype) for x in among]

    nodes = []
    for node in graph.nodes:
        # A custom gradient is an object that holds its graph.
        params = {key: getattr(x, "__dict__", None) or x if key == "pullback" else x for key, x in node.params.items()}
        nodes.append((node.op, node.device, used(node.inputs), params))
    return [[(x.shape, x.dtype, x.device) for x in graph.inputs], nodes, used(graph.outputs)]


def are_alike(one: Any, other: Any) -> bool:
    """Equality by parts and by bits. Tensors and variables are alike only to themselves."""
    if one is other:
        return True
    if type(one) is not type(other) or isinstance(one, Tensor):
        return False
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(are_alike, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_alike(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
    if isinstance(one, Subgraph):
        return are_alike(one.graph, other.graph)
    if isinstance(one, OpGraph):
        if len(one.nodes) != len(other.nodes) or not are_alike(outline(one), outline(other)):
            return False
        return all(
            are_alike(x.constant, y.constant) for x, y in zip(constants_in(one), constants_in(other), strict=True)
        )
    if isinstance(one, Itself):
        return one.base is other.base
    if isinstance(one, Receiver):
        return one.instance is other.instance
    if isinstance(one, Results | Fixed | TensorInput):
        return all(are_alike(getattr(one, x.name), getattr(other, x.name)) for x in dataclasses.fields(one))
    return is_same_number(one, other) if isinstance(one, float | complex | np.generic) else (one == other) is True
