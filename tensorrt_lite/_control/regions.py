"""Tracing users' branches and steps: what they close over becomes inputs, and their effects become state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

from tensorrt_lite._base import tree
from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._control.bodies import LATEST, at
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import Graph, Symbol
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.handles.views import origin_of, prepare_write, write
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device, preferred, widest
from tensorrt_lite._tracing.tracer import Tracer

# A variable's cell, or a value that a function closed over.
Outside = Cell | Value


class Piece(NamedTuple):
    """One traced function. Its graph's outputs are its results, and then the new values of what it `writes`."""

    graph: Graph
    arguments: list[Symbol]
    reads: dict[Symbol, Outside]
    results: Sequence[Symbol]
    writes: list[Outside]
    structure: tree.Structure


@final
class Region:
    """The functions of one branch or loop. Trace them all, then `close` it, build bodies with `call`, and `run`."""

    def __init__(self) -> None:
        self._scope = current_scope()
        self._pieces: list[Piece] = []
        # Tensors from outside that are written to, by the values that they have now.
        self._handles: dict[Value, Tensor] = {}

    def trace(self, function: Callable[[list[Tensor]], Any], likes: Sequence[tuple[Shaped, Device]]) -> Piece:
        """`function` returns a pytree of tensors."""
        tracer = Tracer(self._scope.interpreter)
        arguments = [tracer.placeholder(*like) for like in likes]
        symbols = [value.data for value in arguments]
        new: dict[Outside, Symbol] = {}
        try:
            with Override(interpreter=tracer):
                leaves, structure = tree.flatten(function(list(map(wrap, arguments))))
                results = [tracer.symbol_of(leaf._value) for leaf in leaves]
        finally:
            for handle, old, last in tracer.undo_writes():
                if last is not old:
                    self._handles[old], new[old] = handle, tracer.symbol_of(last)
        new |= {cell: symbol for cell, symbol in tracer.cell_writes.items() if cell not in tracer.new_cells}
        for cell, destination in tracer.copied_cells.items():
            self._scope.interpreter.note_copy(cell, destination)
        graph = tracer.finish([*results, *new.values()], self._scope.device or self._scope.settings.device)
        outside: dict[Any, Symbol] = {**tracer.captures, **tracer.cell_inputs}
        reads = {symbol: thing for thing, symbol in outside.items() if symbol in graph.inputs}
        self._pieces.append(Piece(graph, symbols, reads, results, list(new), structure))
        return self._pieces[-1]

    def trace_step(
        self,
        function: Callable[[list[Tensor]], Any],
        likes: Sequence[tuple[Shaped, Device]],
        states: int,
        skipped: int = 0,
    ) -> tuple[Piece, list[Any]]:
        """Trace a loop's step, whose new state follows `skipped` results. Also gives the devices from there on.

        A state that becomes parallel is so from the start.
        """
        while True:
            piece = self.trace(function, likes)
            old, new = [device for _, device in likes[:states]], [y.device for y in piece.results[skipped:]]
            if (devices := list(map(widest, old, new))) == old:
                return piece, [*map(widest, new, old), *new[states:]]
            likes = [*((x, device) for (x, _), device in zip(likes, devices, strict=False)), *likes[states:]]
            self._pieces.pop()

    def close(self, operands: Sequence[Tensor]) -> None:
        pieces = self._pieces
        # What the functions write to is passed from step to step.
        self.effects: list[Outside] = list(dict.fromkeys(x for piece in pieces for x in piece.writes))
        reads = dict.fromkeys(x for piece in pieces for x in piece.reads.values())
        self.constants: list[Outside] = [x for x in reads if x not in self.effects]
        devices = [node.device for piece in pieces for node in piece.graph.nodes]
        self.device: Device = widest(preferred(devices) or self._scope.settings.device, *(x.device for x in operands))

    def streams(self, start: int) -> tuple[int, ...]:
        """Where the random generators' states are, if the effects begin at `start`."""
        return tuple(i for i, x in enumerate(self.effects, start) if isinstance(x, Cell) and x.device is None)

    def call(
        self, piece: Piece, constants: Sequence[Tensor], effects: Sequence[Tensor], arguments: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The piece's results, and the effects after it."""
        state = dict(zip(self.effects, effects, strict=True))
        known = dict(zip(self.constants, constants, strict=True)) | state
        given = dict(zip(piece.arguments, arguments, strict=True)) | {s: known[x] for s, x in piece.reads.items()}
        outputs = list(map(wrap, interpret(piece.graph, [given[symbol]._value for symbol in piece.graph.inputs])))
        state.update(zip(piece.writes, outputs[len(piece.results) :], strict=True))
        return outputs[: len(piece.results)], list(state.values())

    def run(self, op: Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]) -> list[Tensor]:
        """Call `op(constants, effects)`, which gives the results and the effects after it, and carry those out."""
        interpreter = self._scope.interpreter
        cells = [x for x in self.effects if isinstance(x, Cell)]
        for handle in self._handles.values():
            prepare_write(handle)

        def now(x: Outside) -> Tensor:
            return wrap(
                interpreter.read(x) if isinstance(x, Cell) else self._handles[x]._value if x in self._handles else x
            )

        with Locked(cells):
            constants, effects = list(map(now, self.constants)), list(map(now, self.effects))
            with Override(device=self.device, placement="silent"):
                results, effects = op(constants, effects)
            after = {x: self._brought_home(x, new)._value for x, new in zip(self.effects, effects, strict=True)}
            if cells:
                interpreter.write(cells, [after[cell] for cell in cells], self._scope)
        for old, handle in self._handles.items():
            if origin_of(handle) is None:
                write(handle, after[old])
        return results

    def _brought_home(self, x: Outside, new: Tensor) -> Tensor:
        if x.device is not None or not isinstance(x, Cell):
            return at(new, x.device)
        home = manager.home_of_streams(self.device)
        return apply(LATEST, new, device=home) if self.device._width > 1 else at(new, home)
