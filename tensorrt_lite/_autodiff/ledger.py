"""What a tape records.

A value holds its node, and a node holds the nodes of its inputs. A node's reference count is therefore its
usage count: one for a live value and one for each recorded use. It is freed, with all that it saved, as
soon as it can no longer reach a target.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, final

from tensorrt_lite._base.callsite import CallSite, Mark, call_site, mark
from tensorrt_lite._base.dtypes import INEXACT_KINDS, DType
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.device import Device

_serials = itertools.count()
_marking = new_lock()


@final
class Page:
    """Stands for a ledger on its nodes. A reset starts a new one, which disowns them all at once."""

    __slots__ = ("cuts", "is_over")

    def __init__(self) -> None:
        self.is_over = False
        # How values were taken off the tape, to explain a missing gradient.
        self.cuts: dict[str, CallSite] = {}

    def note_cut(self, how: str) -> None:
        if how not in self.cuts:
            self.cuts[how] = call_site()

    def possible_cuts(self) -> str:
        cuts = "; ".join(f"{how} at {site}" for how, site in self.cuts.items())
        return f". The path may be cut by {cuts}" if cuts else ""


def add_mark(value: Value, new: Any) -> None:
    # Threads may watch one tensor at once, and a long-lived one meets many tapes.
    with _marking:
        value.marks = (*[other for other in value.marks if not other.page.is_over], new)


@final
class Holders:
    """The marks that keep values alive, which must let go even if the tensors that bear them live on."""

    __slots__ = ("_references", "_sweep_at")

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []
        self._sweep_at = 1024

    def add(self, holder: Any) -> None:
        self._references.append(weakref.ref(holder))
        if len(self._references) > self._sweep_at:
            self._references = [reference for reference in self._references if reference() is not None]
            self._sweep_at = 2 * len(self._references) + 1024

    def release(self) -> None:
        for reference in self._references:
            if (holder := reference()) is not None:
                holder.release()
        self._references.clear()


@final
class Node:
    """A value on a tape, and the op that made it. With no op it is watched, or one of many outputs."""

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "inputs",
        "op",
        "page",
        "params",
        "parents",
        "pins",
        "place",
        "position",
        "reads_output",
        "serial",
        "shape",
    )

    params: Params
    place: CallSite | Mark
    # For the node of an op with many outputs, their number; for the node of one of them, its place.
    position: int

    def __init__(self, page: Page, shape: Shape, dtype: DType, device: Device | None) -> None:
        self.page = page
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.serial = next(_serials)
        self.op: Op | None = None
        self.parents: Sequence[Node | None] = ()
        self.inputs: Sequence[Value | None] = ()
        self.reads_output = False
        # The outputs that the parents' rules read. A node that held its own would never be freed.
        self.pins: tuple[tuple[Node, Value], ...] = ()

    def release(self) -> None:
        self.parents = self.inputs = self.pins = ()
        self.params = {}


@final
class Ledger:
    def __init__(self, *, watches_variables: bool) -> None:
        self.is_recording = False
        self.page = Page()
        self.watches_variables = watches_variables
        self.variables: dict[Cell, Node] = {}
        self._holders = Holders()
        self._tape: weakref.ref[object] | None = None

    def node_of(self, value: Value) -> Node | None:
        for node in value.marks:
            if node.page is self.page:
                return node  # type: ignore[no-any-return]
        return None

    def watch(self, value: Value) -> Node:
        node = self.node_of(value)
        if node is None:
            node = Node(self.page, value.shape, value.dtype, value.device)
            add_mark(value, node)
        return node

    def watch_variable(self, cell: Cell) -> Node:
        node = self.variables.get(cell)
        if node is None:
            node = self.variables[cell] = Node(self.page, cell.shape, cell.dtype, cell.device)
        return node

    def record(self, op: Op, inputs: Sequence[Value], params: Params, outputs: Sequence[Value]) -> None:
        if not self.is_recording or not op.has_gradient:
            return
        parents: list[Node | None] = []
        pins: tuple[tuple[Node, Value], ...] = ()
        for value in inputs:
            for parent in value.marks:
                if parent.page is self.page:
                    if parent.reads_output:
                        pins += ((parent, value),)
                    break
            else:
                parent = None
            parents.append(parent)
        wanted = tuple([parent is not None for parent in parents])
        if True not in wanted:
            return
        first = outputs[0]
        data = first.data
        node = Node(self.page, data.shape, data.dtype, first.device)
        node.op, node.params, node.parents, node.pins, node.place = op, params, parents, pins, mark()
        kept, node.reads_output = op.keeps(wanted, params)
        if True in kept:
            node.inputs = [value if keep else None for value, keep in zip(inputs, kept, strict=True)]
        if op.many_outputs:
            self._record_outputs(node, inputs, outputs)
        elif data.dtype.kind in INEXACT_KINDS:
            first.marks += (node,)
        else:
            self.page.note_cut(f"a conversion to {data.dtype}")
        if pins or node.inputs or op.many_outputs:
            self._holders.add(node)

    def _record_outputs(self, hub: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        hub.position = len(outputs)
        if hub.reads_output:
            # A rule may read an output that nothing else uses. Its numbers are kept without the marks, which
            # would form a cycle.
            hub.inputs = [*inputs, *[Value(value.data, value.device) for value in outputs]]
        for position, value in enumerate(outputs):
            if value.dtype.kind in INEXACT_KINDS:
                node = Node(self.page, value.shape, value.dtype, value.device)
                node.parents, node.position = (hub,), position
                value.marks += (node,)

    def release_with(self, tape: object) -> None:
        # Unlike `__del__`, this runs no Python when a spent tape goes, where it could swallow a Ctrl-C.
        self._tape = weakref.ref(tape, lambda _: self.release())

    def release(self) -> None:
        """Free what was saved, even if tensors that were recorded live on."""
        self.is_recording, self.page.is_over = False, True
        self._holders.release()
        self._tape = None
        self.variables.clear()


@final
class Recording(Interpreter):
    """A ledger's place in the chain. It wraps no value, so it works on tensors that already exist."""

    def __init__(self, ledger: Ledger, parent: Interpreter) -> None:
        super().__init__(parent)
        self._ledger = ledger
        self.recorders = None if parent.recorders is None else (*parent.recorders, ledger)

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        outputs = self.parent.apply(op, inputs, params, device, scope)
        self._ledger.record(op, inputs, params, outputs)
        return outputs

    def read(self, cell: Cell) -> Value:
        value, ledger = self.parent.read(cell), self._ledger
        is_followed = cell in ledger.variables or (ledger.watches_variables and cell.trainable)
        if ledger.is_recording and is_followed and cell.dtype.kind in INEXACT_KINDS:
            value.marks += (ledger.watch_variable(cell),)
        return value

    def _follows(self, value: Value) -> bool:
        return self._ledger.is_recording and self._ledger.node_of(value) is not None

    def is_differentiating(self, value: Value) -> bool:
        return self._follows(value) or self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        if self._follows(value):
            self._ledger.page.note_cut(how)
        self.parent.note_exit(value, how)
