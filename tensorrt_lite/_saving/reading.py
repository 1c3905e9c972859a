"""`load_function`."""

import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, final

from tensorrt_lite._autodiff.batching import draws_in
from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.cell import Cell, Itself
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, Symbol
from tensorrt_lite._ops.gradient_control import STAND_IN
from tensorrt_lite._ops.handles.variable import Variable, new_cell
from tensorrt_lite._ops.handles.views import Origin, as_array
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._runtime.device import Device, transfer
from tensorrt_lite._saving import container, fields
from tensorrt_lite._saving.earlier import with_assignments_followed
from tensorrt_lite._saving.fields import flag, inside, items, need, pick, read_spec, record, tagged, text, within
from tensorrt_lite._saving.graph_reader import GraphReader, printable, read_stacks
from tensorrt_lite._saving.literals import read_literal, read_pytree
from tensorrt_lite._saving.tensor_file import as_path, loading
from tensorrt_lite._saving.validation import GENERATOR_STATE, checked_outputs, find_op
from tensorrt_lite._tracing.call.arguments import Convention, Fixed, TensorInput
from tensorrt_lite._tracing.call.routine import InputSource, Results, Routine, Source, View
from tensorrt_lite._tracing.floats import ARITHMETIC, COMPARISONS, UNARY, FloatLog
from tensorrt_lite._tracing.program import Program
from tensorrt_lite.errors import FormatError, PlacementError

_PARTS = (
    *("name", "files", "frames", "stacks", "graphs", "state", "tensors", "arguments", "floats", "inputs"),
    *("writes", "scalars", "updates", "views", "results", "arrays_with_no_axes"),
)
MAX_VIEW_DEPTH = 2 * fields.MAX_PYTREE_DEPTH


def load_function(path: str | os.PathLike[str], *, device: str | Device | None = None) -> Program:
    """The program that `save_function` wrote, with variables of its own. All of the file is checked first.

    It runs on `device`, which by default is where a new tensor would lie, wherever it ran when it was saved.
    """
    path, scope = as_path("load_function", path), current_scope()
    home = resolve_device(device) or scope.device or scope.settings.device
    with loading("load_function", path), Override(interpreter=EAGER):
        document, arrays = container.read_file(path)
        reader = Reader(arrays, home)
        program = reader.program(document)
    if home._width > 1 and reader.draws:
        raise PlacementError(
            f"load_function: {program.name} draws random numbers, and would draw the same on every component of "
            f"{home}. Load it onto each component instead."
        )
    for op in reader.graphs.user_ops:
        if "cpu" not in op.by_kind and home.kind not in op.by_kind:
            raise PlacementError(
                f"load_function: {program.name} would run on {home}, but {op.name} has a kernel for GPUs only. "
                "Pass device='gpu', or give the op cpu=."
            )
    return program


@final
class Reader:
    """Makes a program of a document, of which it trusts nothing."""

    def __init__(self, arrays: Sequence[HostArray], device: Device) -> None:
        self._arrays = arrays
        self._device = device
        self._placed: set[int] = set()
        self._cells: list[Cell] = []
        self._variables: dict[Cell, Variable] = {}
        self._names: dict[str, Variable] = {}

    def program(self, document: Any) -> Program:
        part = dict(zip(_PARTS, record(document, *_PARTS), strict=True))
        with inside("debug info"):
            name, stacks = printable(part["name"]), read_stacks(part["files"], part["frames"], part["stacks"])
        self.graphs = GraphReader(self._arrays, stacks, self._device)
        graph = self.graphs.read(part["graphs"])
        with inside("state"):
            self._cells = list(map(self._cell, items(part["state"])))
            held = list(map(self._tensor, items(part["tensors"])))
        with inside("arguments"):
            convention = self._convention(*record(part["arguments"], "names", "nest"))
        with inside("floats"):
            log = _read_floats(*record(part["floats"], "arguments", "steps", "guards"))
            need(len(log.arguments()) == convention.leaves.count(float), "expected one for each float argument")
        handles = [*(convention.leaves[place] for place in convention.tensor_places), *held]
        with inside("inputs"):
            pairs = zip(items(part["inputs"], len(graph.inputs)), graph.inputs, strict=True)
            sources = [self._source(source, symbol, handles, log) for source, symbol in pairs]
        with inside("updates"):
            updated = [pick(self._cells, number, "states") for number in items(part["updates"])]
            need(len(set(updated)) == len(updated) <= len(graph.outputs), "each needs a state and an output of its own")
            outputs = graph.outputs[: len(graph.outputs) - len(updated)]
            require_alike("new values", graph.outputs[len(outputs) :], updated)
        with inside("writes"):
            writes = [_read_write(write, handles, outputs) for write in items(part["writes"])]
            scalars = [_read_scalar(pair, handles) for pair in items(part["scalars"])]
        with inside("results"):
            pools: dict[str, Sequence[Any]] = {"tensor": handles, "output": outputs, "number": log.numbers}
            pools |= {"container": convention.container_types}
            results = self._results(pools, part["views"], part["results"], part["arrays_with_no_axes"])
        graph, sources = with_assignments_followed(graph, sources, updated)
        read = _read_for_their_numbers(graph)
        for place, (symbol, (kind, source)) in enumerate(zip(graph.inputs, sources, strict=True)):
            if kind == "cell" and symbol not in read:
                sources[place] = kind, Itself(source.base)
        self.draws = draws_in(graph)
        routine = Routine(Runner(graph), convention, sources, log, results, writes, updated, scalars)
        return object.__new__(Program)._set_up(name, routine, held, list(self._names.items()), None)

    def _value(self, number: Any) -> Tensor:
        array = pick(self._arrays, number, "arrays")
        # Or a small file could ask for any amount of a GPU's memory.
        need(number not in self._placed, "two tensors have one array")
        self._placed.add(number)
        return wrap(Value(transfer(array, None, self._device), self._device))

    def _cell(self, thing: Any) -> Cell:
        kind, payload = tagged(thing, ("variable", "generator"))
        if kind == "generator":
            state = self._value(payload)
            require_alike("generators' states", [state], [GENERATOR_STATE])
            return new_cell(state, None, trainable=False)
        name, number, trainable = items(payload, 3)
        variable = Variable(self._value(number), flag(trainable), device=self._device)
        self._variables[variable._cell] = variable
        if name is not None:
            need(self._names.setdefault(text(name), variable) is variable, "two variables have one name")
        return variable._cell

    def _variable(self, number: Any) -> Variable:
        cell = pick(self._cells, number, "states")
        need(cell in self._variables, "expected a variable, got a generator")
        return self._variables[cell]

    def _tensor(self, thing: Any) -> Tensor:
        number, is_scalar = items(thing, 2)
        return self._value(number) if flag(is_scalar) else as_array(self._value(number))

    def _convention(self, names: Any, pytree: Any) -> Convention:
        readers = {
            "tensor": lambda spec: TensorInput(*read_spec(spec), self._device),
            "float": lambda _: float,
            "variable": lambda number: Fixed(self._variable(number)),
            "constant": lambda literal: Fixed(read_literal(literal)),
        }
        leaves, structure = read_pytree(pytree, readers)
        is_call = structure and structure[0] is tuple and [part and part[0] for part in structure[2]] == [tuple, dict]
        need(is_call, "expected a tuple of positional arguments and a dict of keywords")
        assert structure is not None
        positional, keywords = structure[2]
        need(all(type(key) is str for key in keywords[1][0]), "a keyword is not a string")
        return Convention(structure, leaves, list(map(printable, items(names, len(positional[2])))))

    def _source(self, thing: Any, symbol: Symbol, handles: Sequence[Shaped], log: FloatLog) -> InputSource:
        kind, number = tagged(thing, ("tensor", "state", "number"))
        if kind == "tensor":
            require_alike("inputs", [symbol], [pick(handles, number, "tensors")])
            return "handle", number
        if kind == "state":
            cell = pick(self._cells, number, "states")
            require_alike("inputs", [symbol], [cell])
            symbol.device = cell.device
            return "cell", cell
        need(type(pick(log.numbers, number, "numbers")) is float and not symbol.shape, "expected a float with no axes")
        # A GPU takes it by value.
        symbol.device = None
        return "number", (number, symbol.dtype)

    def _results(self, pools: dict[str, Sequence[Any]], views: Any, pytree: Any, with_no_axes: Any) -> Results:
        """`pools` holds what a result may be, by its tag. The views are one more of them."""
        taken: list[Spec] = []
        depths: list[int] = []
        pools["view"] = taken

        def source(tag: str, number: Any) -> Source:
            pick(pools[tag], number, f"{tag}s")
            return "handle" if tag == "tensor" else tag, number

        def read_view(view: Any) -> View:
            of, name, positions, params, writable = record(view, "of", "op", "operands", "params", "writable")
            tag, number = tagged(of, ("tensor", "output", "view"))
            parent, op, params = source(tag, number), find_op(text(name)), self.graphs.params(params)
            need(op.write_back or (op.view and op.is_free), f"{name} takes no view")
            operands = [pick(pools["output"], position, "outputs") for position in items(positions)]
            taken.extend(checked_outputs(op, [Symbol(pools[tag][number], None), *operands], params))
            depths.append(1 + (depths[number] if tag == "view" else 0))
            within("the depth of views of views", depths[-1], MAX_VIEW_DEPTH)
            need(not flag(writable) or op.write_back, f"the result of {name} cannot be written to")
            origin = Origin(None, op, params, op.write_back if writable else None, None)  # type: ignore[arg-type]
            return View(parent, positions, origin, self._device)

        views = list(map(read_view, items(views)))
        readers: dict[str, Callable[[Any], Source]] = {
            "constant": lambda literal: ("object", read_literal(literal)),
            "variable": lambda number: ("object", self._variable(number)),
            "array": lambda number: ("array", pick(self._arrays, number, "arrays")),
        }
        sources, structure = read_pytree(pytree, readers | {tag: functools.partial(source, tag) for tag in pools})
        for position in items(with_no_axes):
            need(not pick(pools["output"], position, "outputs").shape, "an output with axes is said to have none")
        return Results(structure, sources, views, with_no_axes, [])


def _read_for_their_numbers(graph: OpGraph) -> set[Symbol]:
    """A variable that is not among these is an input only to get the gradient of what is assigned to it."""
    read = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not read.isdisjoint(node.outputs):
            read.update(node.inputs[:1] if node.op is STAND_IN else node.inputs)
    return read


def _read_write(write: Any, handles: Sequence[Shaped], outputs: Sequence[Symbol]) -> tuple[int, int]:
    place, position = items(write, 2)
    require_alike("new values", [pick(outputs, position, "outputs")], [pick(handles, place, "tensors")])
    return place, position


def _read_scalar(pair: Any, handles: Sequence[Shaped]) -> tuple[int, bool]:
    place, is_scalar = items(pair, 2)
    need(not pick(handles, place, "tensors").shape, "a tensor with axes is said to have none")
    return place, flag(is_scalar)


def _read_floats(arguments: Any, steps: Any, guards: Any) -> FloatLog:
    """The steps are taken again, which gives the numbers that the guards compare with."""
    log = FloatLog(list(map(read_literal, items(arguments))), None)
    need(all(type(number) is float for number in log.numbers), "an argument is not a float")
    for step in items(steps):
        name, payload = tagged(step, ("constant", *UNARY, *ARITHMETIC, *COMPARISONS))
        if name == "constant":
            need(type(number := read_literal(payload)) in (float, int, bool), "a constant is not a real number")
            log.place_of(number)
            continue
        operands = [pick(log.numbers, place, "numbers") for place in items(payload, 1 if name in UNARY else 2)]
        # Among integers alone, a power could take for ever.
        kinds = set(map(type, operands))
        need(float in kinds and complex not in kinds, f"{name} should have a float among real operands")
        try:
            log.compute(getattr(operator, name), *map(log.stand_in, payload))
        except ArithmeticError as error:
            raise FormatError(f"{name} raises {type(error).__name__}") from None
    for place in items(guards):
        pick(log.numbers, place, "numbers")
        log.guarded.add(place)
    return log
