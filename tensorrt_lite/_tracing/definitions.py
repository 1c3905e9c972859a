"""What the function library needs of tracing: whether two programs are one definition, and guards on look-ups."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._core.cell import Itself
from tensorrt_lite._core.context import current_context
from tensorrt_lite._core.library import Lookup
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import Graph, Subgraph, Symbol
from tensorrt_lite._tracing.call.arguments import Receiver
from tensorrt_lite._tracing.call.convention import Convention, Fixed, TensorInput
from tensorrt_lite._tracing.call.results import Results
from tensorrt_lite._tracing.call.routine import Routine
from tensorrt_lite._tracing.floats import is_same_number


class Definition(NamedTuple):
    """All that settles what a program does. Its name and its source lines do not."""

    routine: Routine
    convention: Convention
    held: Sequence[Tensor]
    aliases: Sequence[int]

    def is_same_as(self, other: "Definition") -> bool:
        return _alike(self._parts(), other._parts())

    def _parts(self) -> list[Any]:
        routine, floats, convention = self.routine, self.routine.floats, self.convention
        # The other numbers are only those of the call that was traced.
        constants = [place for place, (f, _) in enumerate(floats.steps, len(floats.arguments())) if f is None]
        numbers = {place: floats.numbers[place] for place in sorted({*constants, *floats.guarded})}
        state = [routine.writes, routine.written_cells, routine.scalars, routine.seen_values, routine.identities]
        call = [convention.structure, convention.leaves, self.held, self.aliases]
        return [routine.runner.graph, routine.sources, routine.results, floats.steps, numbers, state, call]


def _outline(graph: Graph) -> list[Any]:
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


def _alike(one: Any, other: Any) -> bool:
    """Equality by parts and by bits. Tensors and variables are alike only to themselves."""
    if one is other:
        return True
    if type(one) is not type(other) or isinstance(one, Tensor):
        return False
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_alike(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
    if isinstance(one, Subgraph):
        return _alike(one.graph, other.graph)
    if isinstance(one, Graph):
        return _alike(_outline(one), _outline(other))
    if isinstance(one, Itself):
        return one.base is other.base
    if isinstance(one, Receiver):
        return one.instance is other.instance
    if isinstance(one, Results | Fixed | TensorInput):
        return all(_alike(getattr(one, x.name), getattr(other, x.name)) for x in dataclasses.fields(one))
    return is_same_number(one, other) if isinstance(one, float | complex | np.generic) else (one == other) is True


@final
class LibraryGuard:
    """Holds while the libraries that a trace read, and the tensors of the programs that it got, are as they were."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self._versions = {(library, version) for library, version, _ in lookups}
        self._values = [(x, x._value) for *_, program in lookups if program is not None for x in program._held]
        current = current_context().functions
        self._current = current if any(lookup.library is current for lookup in lookups) else None

    def objection(self) -> str | None:
        if self._current is not None and self._current is not current_context().functions:
            return "it reads the function library of another context"
        if any(library._version != version for library, version in self._versions):
            return "a function library that it reads has changed"
        if any(tensor._value is not value for tensor, value in self._values):
            return "a tensor that a function of the library holds has changed"
        return None
