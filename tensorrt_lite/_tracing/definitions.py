"""Whether two programs are one definition, which the function library asks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_lite._core.cell import Itself
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import OpGraph, Subgraph, Symbol
from tensorrt_lite._tracing.call.arguments import Receiver
from tensorrt_lite._tracing.call.convention import Convention, Fixed, TensorInput
from tensorrt_lite._tracing.call.results import Results
from tensorrt_lite._tracing.call.routine import Routine
from tensorrt_lite._tracing.floats import is_same_number


def parts_of(routine: Routine, convention: Convention) -> list[Any]:
    """All that settles what a program does with its tensors. Its name and its source lines do not."""
    floats = routine.floats
    # The other numbers are only those of the call that was traced.
    constants = [place for place, (f, _) in enumerate(floats.steps, len(floats.arguments())) if f is None]
    numbers = {place: floats.numbers[place] for place in sorted({*constants, *floats.guarded})}
    state = [routine.writes, routine.written_cells, routine.scalars, routine.seen_values, routine.identities]
    call = [convention.structure, convention.leaves, floats.steps, numbers]
    return [routine.runner.graph, routine.sources, routine.results, state, call]


def _outline(graph: OpGraph) -> list[Any]:
    """A graph with numbers in place of its symbols."""
    symbols = [*graph.inputs, *(output for node in graph.nodes for output in node.outputs)]
    places = {symbol: place for place, symbol in enumerate(symbols)}

    def used(among: Sequence[Symbol]) -> list[Any]:
        return [places[x] if x.constant is None else x.constant for x in among]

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
        return are_alike(_outline(one), _outline(other))
    if isinstance(one, Itself):
        return one.base is other.base
    if isinstance(one, Receiver):
        return one.instance is other.instance
    if isinstance(one, Results | Fixed | TensorInput):
        return all(are_alike(getattr(one, x.name), getattr(other, x.name)) for x in dataclasses.fields(one))
    return is_same_number(one, other) if isinstance(one, float | complex | np.generic) else (one == other) is True
