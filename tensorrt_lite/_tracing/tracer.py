"""The recorder of a user's function, which may also read and write variables and the tensors around it."""

from collections.abc import Sequence

from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.cell import Cell, Itself
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, without_unread_inputs
from tensorrt_lite._ir.recorder import GraphRecorder
from tensorrt_lite._ops.gradient_control import STAND_IN, STOP_GRADIENT
from tensorrt_lite._ops.handles.views import is_snapshot, origin_of, wake_views
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError


class UnfollowedError(TracingError):
    """The graph's gradient would miss a path that eager code's follows."""


class Tracer(GraphRecorder):
    def __init__(self, outer: Interpreter) -> None:
        super().__init__(outer)
        self.cell_inputs: dict[Cell, Symbol] = {}
        self.cell_writes: dict[Cell, Symbol] = {}
        # All that has been written to each cell, and the node of each result among the first `_indexed`.
        self._contents: dict[Cell, set[Symbol]] = {}
        self._makers: dict[Symbol, OpNode] = {}
        self._indexed = 0
        # Cells that were made here, with their first values, and the random streams as they stood by then.
        self.new_cells: dict[Cell, Symbol] = {}
        self.streams: dict[Cell, Symbol] = {}
        self.copied_cells: dict[Cell, Device] = {}
        # Outside values whose numbers Python has seen, and those among them that left implicitly.
        self.exits: set[Value] = set()
        self.implicit_exits: set[Value] = set()
        # Handles that exist outside the trace and were written to, with the values that they had before.
        self.touched: dict[int, tuple[Tensor, Value]] = {}
        self.arguments: set[int] = set()
        # The outside values that those stand for.
        self.passed: set[Value] = set()
        self._unfollowed: set[Value] = set()

    def read(self, cell: Cell) -> Value:
        return self._read(cell, self.cell_writes.get(cell))

    def content_of(self, cell: Cell) -> object:
        return self.cell_writes.get(cell)

    def _read(self, cell: Cell, written: Symbol | None) -> Value:
        if written is None and cell.base in self.new_cells:
            (written,) = self.add(STOP_GRADIENT, [self.new_cells[cell.base]], {}, cell.device)  # type: ignore[arg-type]
        if written is not None:
            return Value(written, written.device)
        if cell not in self.cell_inputs:
            self.cell_inputs[cell] = self.placeholder(cell, cell.device).data
        return Value(self.cell_inputs[cell], cell.device)

    def _stems_from(self, symbol: Symbol, cell: Cell) -> bool:
        """Whether a derivative flows to `symbol` from a read of `cell`."""
        reads = self._contents.get(cell, set()) | {self.cell_inputs.get(cell)} - {None}
        for node in self.nodes[self._indexed :] if reads else ():
            self._makers.update(dict.fromkeys(node.outputs, node))
            self._indexed += 1
        seen, queue = {symbol}, [symbol] if reads else []
        for each in queue:
            if each in reads:
                return True
            if (maker := self._makers.get(each)) is not None and each.dtype.kind in INEXACT_KINDS:
                moving = {x for place, x in enumerate(maker.inputs) if maker.op.differentiates(place)}
                queue += moving - seen
                seen |= moving
        return False

    def _as_content(self, symbol: Symbol, cell: Cell) -> Symbol:
        """A gradient goes to what was assigned. If that does not lead on to the variable, it goes there as well."""
        if cell.dtype.kind not in INEXACT_KINDS or cell.device is None or cell.is_empty:
            return symbol
        if not self._stems_from(symbol, cell):
            both = self.add(REGISTRY["add"], [symbol, self._read(Itself(cell), None).data], {}, cell.device)
            (symbol,) = self.add(STAND_IN, [symbol, *both], {}, cell.device)
        self._contents.setdefault(cell, set()).add(symbol)
        return symbol

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        for cell, value in zip(cells, values, strict=True):
            self.cell_writes[cell] = self._as_content(self.symbol_of(value), cell)
            if cell.is_empty and not self.has_made(cell):
                self.new_cells[cell] = self.cell_writes[cell]
                self.streams = {other: symbol for other, symbol in self.cell_writes.items() if other.device is None}

    def has_made(self, cell: Cell) -> bool:
        """Here, or in a trace around this one."""
        outer = self._outer.bottom
        return cell in self.new_cells or (isinstance(outer, Tracer) and outer.has_made(cell))

    def is_differentiating(self, value: Value) -> bool:
        if not self.owns(value):
            self.implicit_exits.add(value)
        return super().is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        super().note_exit(value, how)
        self.exits.add(value)

    def note_write(self, tensor: Tensor) -> None:
        if id(tensor) in self.arguments or not self.owns(tensor._value):
            if is_snapshot(tensor):
                return self._refuse(
                    "it writes through a slice of a variable that was taken outside it. Take the slice inside, or "
                    "pass it to the function as an argument"
                )
            self.touched.setdefault(id(tensor), (tensor, tensor._value))

    def note_reshape(self, tensor: Tensor) -> None:
        if id(tensor) in self.arguments or id(tensor) in self.touched or not self.owns(tensor._value):
            self._refuse("it sets the shape of a tensor that it did not make. Use reshape")

    def _refuse(self, why: str) -> None:
        self.stop_tracing(why)
        if self.is_tracing:
            raise TracingError(f"This code cannot be traced, since {why}.")

    def undo_writes(self) -> list[tuple[Tensor, Value, Value]]:
        """Give the handles from outside their old values back. Returns each with that and its last value."""
        for handle, _ in self.touched.values():
            if origin_of(handle) is None:
                wake_views(handle)
        changes = [(handle, old, handle._value) for handle, old in self.touched.values()]
        for handle, old, _ in changes:
            handle._value = old
        return changes

    def note_unfollowed(self, slices: Sequence[Value]) -> None:
        self._unfollowed.update(slices)
        super().note_unfollowed(slices)

    def note_copy(self, cell: Cell, destination: Device) -> None:
        self.copied_cells[cell] = destination

    def finish(self, outputs: Sequence[Symbol], fallback: Device) -> OpGraph:
        """The graph of what `outputs` need, with only the inputs that it reads."""
        self.check_followed()
        return without_unread_inputs(super().finish(outputs, fallback))

    @property
    def misses_a_path(self) -> bool:
        return any(value in self.captures or value in self.passed for value in self._unfollowed)

    def check_followed(self) -> None:
        if self.misses_a_path:
            raise UnfollowedError(
                "Traced code differentiates by a variable, and uses a slice of it that was taken outside, which "
                "later calls may find out of date. Take the slice inside, or use its .copy() as a constant."
            )
