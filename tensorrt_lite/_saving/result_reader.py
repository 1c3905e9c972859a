"""What a loaded function returns, and the views among that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, final

from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ops.handles.views import Origin
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._saving.fields import MAX_PYTREE_DEPTH, flag, items, need, pick, record, tagged, text, within
from tensorrt_lite._saving.graph_reader import GraphReader
from tensorrt_lite._saving.literals import read_literal, read_pytree
from tensorrt_lite._saving.validation import checked_outputs, find_op
from tensorrt_lite._tracing.call.results import Results, Source, View

MAX_VIEW_DEPTH = 2 * MAX_PYTREE_DEPTH


@final
class ResultReader:
    """`pools` holds what a result may be, by its tag: "tensor", "output", "number" and "container"."""

    def __init__(self, pools: dict[str, Sequence[Any]], graphs: GraphReader, device: Device) -> None:
        self._taken: list[Spec] = []
        self._depths: list[int] = []
        self._pools = pools | {"view": self._taken}
        self._graphs = graphs
        self._device = device

    def read(
        self, views: Any, pytree: Any, with_no_axes: Any, arrays: Sequence[HostArray], variable: Callable[[Any], Any]
    ) -> Results:
        taken = list(map(self._view, items(views)))
        readers: dict[str, Callable[[Any], Source]] = {
            "constant": lambda literal: ("object", read_literal(literal)),
            "variable": lambda number: ("object", variable(number)),
            "array": lambda number: ("array", pick(arrays, number, "arrays")),
        }
        readers |= {tag: functools.partial(self._source, tag) for tag in self._pools}
        sources, structure = read_pytree(pytree, readers)
        for position in items(with_no_axes):
            need(not pick(self._pools["output"], position, "outputs").shape, "an output with axes is said to have none")
        return Results(structure, sources, taken, with_no_axes, [])

    def _source(self, tag: str, number: Any) -> Source:
        pick(self._pools[tag], number, f"{tag}s")
        return "handle" if tag == "tensor" else tag, number

    def _view(self, view: Any) -> View:
        of, name, positions, params, writable = record(view, "of", "op", "operands", "params", "writable")
        tag, number = tagged(of, ("tensor", "output", "view"))
        parent, op, params = self._source(tag, number), find_op(text(name)), self._graphs.params(params)
        need(op.write_back or (op.view and op.is_free), f"{name} takes no view")
        operands: list[Any] = [pick(self._pools["output"], position, "outputs") for position in items(positions)]
        self._taken += checked_outputs(op, [Symbol(self._pools[tag][number], None), *operands], params)
        self._depths.append(1 + (self._depths[number] if tag == "view" else 0))
        within("the depth of views of views", self._depths[-1], MAX_VIEW_DEPTH)
        need(not flag(writable) or op.write_back, f"the result of {name} cannot be written to")
        origin = Origin(None, op, params, op.write_back if writable else None, None)  # type: ignore[arg-type]
        return View(parent, positions, origin, self._device)
