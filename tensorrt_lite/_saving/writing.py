"""`save_function`."""

import os
from collections.abc import Hashable, Iterator
from pathlib import PureWindowsPath
from typing import Any, final

import numpy as np

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._ir.graph import OpGraph, OpNode, Subgraph, Symbol
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._saving import container
from tensorrt_lite._saving.fields import MAX_GRAPH_DEPTH, MAX_TEXT, within, write_spec
from tensorrt_lite._saving.graph_reader import GRAPH_FIELDS
from tensorrt_lite._saving.literals import cannot_save, write_literal, write_pytree
from tensorrt_lite._saving.reading import Reader
from tensorrt_lite._saving.tensor_file import as_path
from tensorrt_lite._tracing.call.arguments import TensorInput
from tensorrt_lite._tracing.call.routine import View
from tensorrt_lite._tracing.program import Program
from tensorrt_lite.errors import ArgumentTypeError, FormatError, TracingError

# Equal constants up to this size are stored once. Larger ones are if they are one array.
_MAX_COMPARED_BYTES = 1 << 10


def save_function(path: str | os.PathLike[str], program: Program, *, with_source: bool = False) -> None:
    """Write `program` to one file, with its variables as they are now. A failure leaves an earlier file whole.

    Errors name each op's line by its file's name and its number. `with_source` adds the file's path and the text.
    """
    path = as_path("save_function", path)
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"save_function: expected a Program, got {type(program).__name__}. Pass function(f).lower(*args)."
        )
    program._check_can_run()
    try:
        with Override(interpreter=EAGER):
            writer = _Writer(program, with_source)
            document = writer.document()
            # What would not load is better refused now, while the source is at hand.
            Reader(writer.graphs.arrays, manager.cpu(0)).program(document)
        container.write_file(path, document, writer.graphs.arrays)
    except FormatError as error:
        raise FormatError(f"save_function: {program.name} does not fit in a file: {error}.") from None


@final
class _Writer:
    def __init__(self, program: Program, with_source: bool) -> None:
        self._program = program
        self._routine, self._convention = program._routine, program._routine.convention
        self._arguments = len(self._convention.tensor_places)
        self.graphs = _GraphWriter(with_source)
        # The tensors that the function holds, by their ids. Those that it reaches and does not use are left out.
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._names = {variable._cell: name for name, variable in program.variables.items()}
        cells = sorted({*self._names, *self._routine.cells}, key=lambda cell: cell.serial)
        self._cells = {cell: number for number, cell in enumerate(cells)}

    def document(self) -> dict[str, Any]:
        routine, results = self._routine, self._routine.results
        self._check_stands_alone()
        self.graphs.graph(routine.runner.graph)
        with Locked(self._cells):
            snapshots = [cell.snapshot() for cell in self._cells]
        document = {
            "name": str(self._program.name)[:MAX_TEXT],
            "arguments": self._signature(),
            "floats": self._floats(),
            "state": list(map(self._state, self._cells, snapshots)),
            "inputs": [self._input(*source) for source in routine.sources],
            "writes": [[self._handle(place), position] for place, position in routine.writes],
            "scalars": [[place, is_scalar] for place, is_scalar in routine.scalars if place < self._arguments],
            "updates": [self._cells[cell] for cell in routine.written_cells],
            "views": list(map(self._view, results.views)),
            "results": write_pytree(results.structure, (self._result(*source) for source in results.sources)),
            "arrays_with_no_axes": list(results.arrays_with_no_axes),
        }
        tensors = [[self._array(x._value), acts_as_scalar(x)] for _, x in self._tensors.values()]
        return document | {"tensors": tensors} | self.graphs.tables()

    def _check_stands_alone(self) -> None:
        routine, name, held = self._routine, self._program.name, self._program._held
        for place, first in enumerate(routine.aliases):
            if first != place and first < self._arguments:
                path = self._convention.paths[self._convention.tensor_places[first]]
                raise cannot_save(
                    f"{name} was lowered with a tensor as {path} that is also another argument, or is reached by "
                    "name. Lower it with a tensor of its own for each argument."
                )
        if routine.results.changed_containers:
            raise cannot_save(f"{name} changes a list, dict or dataclass that it is given. Return a new one instead.")
        if routine.stores:
            raise TracingError(
                f"save_function: {name} stores in Python objects, which a file does not hold. Return those values, or "
                "keep them in variables."
            )
        if routine.identities:
            raise cannot_save(
                f"{name} writes to a tensor that it reaches by name, and that is a view or has views. Pass that "
                "tensor as an argument, or make it a Variable."
            )
        for place, value, _ in routine.seen_values:
            if held[place - self._arguments]._value is not value or place in dict(routine.writes):
                raise cannot_save(f"{name} has read the numbers of a tensor in Python, and that tensor changes.")

    def _array(self, value: Value) -> int:
        return self.graphs.array(wrap(value).numpy())

    def _state(self, cell: Cell, value: Value) -> list[Any]:
        if cell.device is None:
            return ["generator", self._array(value)]
        name = self._names.get(cell)
        return ["variable", [name and name[-MAX_TEXT:], self._array(value), cell.trainable]]

    def _held(self, tensor: Tensor) -> int:
        return self._arguments + self._tensors.setdefault(id(tensor), (len(self._tensors), tensor))[0]

    def _handle(self, place: int) -> int:
        return place if place < self._arguments else self._held(self._program._held[place - self._arguments])

    def _signature(self) -> dict[str, Any]:
        convention = self._convention
        skipped = len(convention.receiver)
        leaves: Iterator[Any] = map(self._argument, convention.leaves[skipped:], convention.paths[skipped:])
        (_, _, positional), keywords = convention.structure[2]
        pytree = write_pytree((tuple, None, ((tuple, None, positional[skipped:]), keywords)), leaves)
        return {"names": convention.names[skipped:], "nest": pytree}

    def _argument(self, leaf: Any, path: str) -> list[Any]:
        if type(leaf) is TensorInput:
            return ["tensor", write_spec(leaf)]
        return ["float", None] if leaf is float else self._object(leaf.value, f"the argument {path}")

    def _object(self, thing: Any, where: str) -> list[Any]:
        if type(thing) is Variable:
            return ["variable", self._cells[thing._cell]]
        if isinstance(thing, Stateful):
            raise cannot_save(
                f"{where} is a {type(thing).__name__}, of which a file holds only the variables. Let the function "
                "close over it, as in function(lambda x: f(model, x)).lower(x), or lower function(model) itself."
            )
        return ["constant", write_literal(thing, where)]

    def _floats(self) -> dict[str, Any]:
        log = self._routine.floats
        arguments = [write_literal(number, "a float") for number in log.arguments()]
        steps = [
            ["constant", write_literal(number, "a number")] if function is None else [function.__name__, list(places)]
            for number, (function, places) in zip(log.numbers[len(arguments) :], log.steps, strict=True)
        ]
        return {"arguments": arguments, "steps": steps, "guards": sorted(log.guarded)}

    def _input(self, kind: str, source: Any) -> list[Any]:
        if kind == "cell":
            return ["state", self._cells[source.base]]
        if kind == "number":
            return ["number", source[0]]
        return ["tensor", self._handle(source) if kind == "handle" else self._held(wrap(source))]

    def _result(self, kind: str, source: Any) -> list[Any]:
        if kind == "object":
            return self._object(source, "a result")
        if kind == "array":
            return ["array", self._array(to_value(source))]
        if kind == "argument":
            return ["tensor", self._convention.tensor_places.index(source)]
        return ["tensor", self._handle(source)] if kind == "handle" else [kind, source]

    def _view(self, view: View) -> dict[str, Any]:
        return {
            "of": self._result(*view.parent),
            "op": view.origin.op.name,
            "operands": list(view.operands),
            "params": self.graphs.params(view.origin.params),
            "writable": view.origin.put is not None,
        }


def _number(table: dict[Any, int], key: Hashable) -> int:
    return table.setdefault(key, len(table))


def _plain(param: Any) -> Any:
    if isinstance(param, tuple):
        return tuple(map(_plain, param))
    return param.item() if isinstance(param, np.generic) else param


@final
class _GraphWriter:
    """Graphs as JSON, with the tables that they share: arrays, files, frames and stacks."""

    def __init__(self, with_source: bool) -> None:
        self._with_source = with_source
        self.arrays: list[HostArray] = []
        self._constants: dict[Any, int] = {}
        self._graphs: list[Any] = []
        self._written: dict[OpGraph, int] = {}
        self._files: dict[str, int] = {}
        self._frames: dict[tuple[int, int, str, str], int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._sites: dict[CallSite, int] = {}
        self._depth = 0

    def tables(self) -> dict[str, Any]:
        frames, stacks = list(map(list, self._frames)), list(map(list, self._stacks))
        return {"files": list(self._files), "frames": frames, "stacks": stacks, "graphs": self._graphs}

    def array(self, array: HostArray) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _constant(self, array: HostArray) -> int:
        key = (array.shape, array.dtype, array.tobytes() if array.nbytes <= _MAX_COMPARED_BYTES else id(array))
        if key not in self._constants:
            self._constants[key] = self.array(array)
        return self._constants[key]

    def graph(self, graph: OpGraph, extends: Subgraph | None = None) -> int:
        """Its number, which comes after those of the graphs that it holds."""
        if graph in self._written:
            return self._written[graph]
        self._depth += 1
        within("the depth of graphs within graphs", self._depth, MAX_GRAPH_DEPTH)
        base = None if extends is None else self.graph(extends.graph, extends.extends)
        read = [x for node in graph.nodes for x in node.inputs]
        constants = {x: self._constant(x.constant) for x in read if x.constant is not None}
        symbols = [*graph.inputs, *constants, *(y for node in graph.nodes for y in node.outputs)]
        numbers = {symbol: number for number, symbol in enumerate(symbols)}
        nodes = [self._node(node, numbers) for node in graph.nodes]
        self._depth -= 1
        inputs, outputs = list(map(write_spec, graph.inputs)), [numbers[output] for output in graph.outputs]
        parts = inputs, list(constants.values()), nodes, outputs, base
        self._graphs.append(dict(zip(GRAPH_FIELDS, parts, strict=True)))
        return _number(self._written, graph)

    def _node(self, node: OpNode, numbers: dict[Symbol, int]) -> dict[str, Any]:
        is_users = isinstance(node.op, UserOp)
        if is_users:
            keywords = node.params["options"].keywords.items()
            params = {key: write_literal(value, f"{node.op.name}({key}=)") for key, value in keywords}
        else:
            params = self.params(node.params, node.site)
        marks = {"user_op": is_users, "has_run": node.has_run, "derivative": node.site.is_derivative}
        return {
            "op": node.op.name,
            "inputs": [numbers[x] for x in node.inputs],
            "params": params,
            "outputs": list(map(write_spec, node.outputs)),
            "stack": self._stack(node.site),
            "marks": [mark for mark, has in marks.items() if has],
        }

    def params(self, params: Params, site: CallSite | None = None) -> dict[str, Any]:
        written: dict[str, Any] = {}
        for name, param in params.items():
            if isinstance(param, Subgraph):
                written[name] = ["body", self.graph(param.graph, param.extends)]
            elif isinstance(param, TracedPullback):
                if param.problem is not None:
                    raise cannot_save(
                        f"a file holds a custom gradient as a graph, and the one at {site} has none. Write its "
                        f"gradient function with ops, or use define_op. {param.problem}"
                    )
                refusal = [param.refusal] if param.refusal else []
                written[name] = ["gradient", [self.graph(param.graph), list(param.has_gradient), *refusal]]
            elif name == "results":
                written[name] = ["specs", list(map(write_spec, param))]
            else:
                written[name] = write_literal(_plain(param), f"the param {name}")
        return written

    def _frame(self, site: CallSite) -> int:
        # A site of a loaded function may be from any system, and a path of Windows has either separator.
        file, source = (site.file, site.source()) if self._with_source else (PureWindowsPath(site.file).name, "")
        frame = _number(self._files, file[-MAX_TEXT:]), site.line or 0, site.function[:MAX_TEXT], source[:MAX_TEXT]
        return _number(self._frames, frame)

    def _stack(self, site: CallSite) -> int:
        if site not in self._sites:
            self._sites[site] = _number(self._stacks, tuple(map(self._frame, (site, *site.callers))))
        return self._sites[site]
