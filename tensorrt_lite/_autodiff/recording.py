"""What a tape records.

A value holds its node, and a node holds the nodes of its inputs. A node's reference count is therefore its
usage count: one for a live value and one for each recorded use. It is freed, with all that it saved, as
soon as it can no longer reach a target.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import call, itemgetter
from sys import _getframe
from typing import Any, final

from tensorrt_lite._autodiff.assignments import Assignments
from tensorrt_lite._base.callsite import PACKAGE_FOLDER, CallSite, Mark, call_site, mark
from tensorrt_lite._base.dtypes import INEXACT_KINDS, DType
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import MAX_SIGNATURES
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import REGISTRY, Op, Params
from tensorrt_lite._core.recipes import Recipe
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.device import Device

# Falling, so that a heap gives the newest node first.
_serials = itertools.count(0, -1)
_new = object.__new__
_marking = new_lock()
_RELEASED: dict[str, Any] = {"parents": (), "inputs": (), "pins": (), "params": {}}
# The fields of a released ledger, and last that of its page.
_ENDED = {"is_recording": False, "has_given_gradient": False, "_release": None, "is_over": True}


@final
class Page:
    """Stands for a ledger on its nodes. A reset starts a new one, which disowns them all at once."""

    __slots__ = ("cuts", "is_over", "roots")

    def __init__(self) -> None:
        self.is_over = False
        # The serials of what has been watched.
        self.roots: set[int] = set()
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
    """The marks that keep values alive, which must let go even if the tensors that bear them live on.

    `emptied` has what their fields are then set to.
    """

    __slots__ = ("_emptied", "_references", "_sweep_at")

    def __init__(self, emptied: dict[str, Any]) -> None:
        self._emptied = emptied
        self._references: list[weakref.ref[Any]] = []
        self._sweep_at = 1024

    def add(self, holder: Any) -> None:
        self._references.append(weakref.ref(holder))
        if len(self._references) > self._sweep_at:
            self._references[:] = [reference for reference in self._references if reference() is not None]
            self._sweep_at = 2 * len(self._references) + 1024

    def releaser(self, steps: Iterator[None], *tables: dict[Any, Any]) -> Callable[[object], object]:
        """A callback for a weak reference, which takes `steps` and empties `tables` and the marks, once.

        With steps in C it runs no Python. A Ctrl-C that landed in a callback would be swallowed.
        No step may drop the weak reference itself, which Python does not hold during the call.
        """
        work = [steps, map(dict.clear, tables)]
        for field, empty in self._emptied.items():
            work.append(map(setattr, filter(None, map(call, self._references)), repeat(field), repeat(empty)))
        return partial(next, filter(None, itertools.chain(*work, map(list.clear, [self._references]))))


@final
class Form(Recipe):
    """What the nodes of like calls share, among it the recipe of their rules."""

    __slots__ = ("dtype", "is_inexact", "keep", "reads_output", "shape")

    def __init__(self, op: Op, params: Params, wanted: tuple[bool, ...], first: Value, is_shared: bool) -> None:
        super().__init__(is_wanted=is_shared)
        self.shape, self.dtype = first.shape, first.dtype
        self.is_inexact = not op.many_outputs and first.dtype.kind in INEXACT_KINDS
        kept, self.reads_output = op.keeps(wanted, params)
        # Given the inputs and a None, this gives those that the rules read, and None for the others.
        places = [place if keep else -1 for place, keep in enumerate(kept)]
        self.keep: Any = itemgetter(*places if len(places) > 1 else [slice(1)]) if True in kept else ()


_forms: dict[Hashable, Form] = {}
_FORMLESS: Any = Recipe(is_wanted=False)


def _new_form(signature: Hashable, op: Op, params: Params, parents: Sequence[object], first: Value) -> Form:
    form = Form(op, params, tuple([parent is not None for parent in parents]), first, signature is not None)
    if signature is not None:
        if len(_forms) >= MAX_SIGNATURES:
            _forms.clear()
        _forms[signature] = form
    return form


@final
class Node:
    """A value on a tape, and the op that made it. With no op it is watched, or one of many outputs."""

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "form",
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
        "variable",
    )

    form: Form
    params: Params
    place: CallSite | Mark
    # For the node of an op with many outputs, their number; for the node of one of them, its place.
    position: int
    # A variable that it is known to stem from, once it has been assigned to that.
    variable: "Node"

    def __init__(self, page: Page, shape: Shape, dtype: DType, device: Device | None) -> None:
        self.page = page
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.serial = next(_serials)
        self.op: Op | None = None
        self.form = _FORMLESS
        self.parents: Sequence[Node | None] = ()
        self.inputs: Sequence[Value | None] = ()
        self.reads_output = False
        # The outputs that the parents' rules read. A node that held its own would never be freed.
        self.pins: tuple[tuple[Node, Value], ...] = ()

    def release(self) -> None:
        self.parents = self.inputs = self.pins = ()
        self.params = {}


def _stems_from(node: Node, source: Node) -> bool:
    seen, queue = {node}, [node]
    for each in queue:
        # The one before, in a series of updates, is near and knows already.
        if each is source or getattr(each, "variable", None) is source:
            node.variable = source
            return True
        queue += (parents := {parent for parent in each.parents if parent is not None} - seen)
        seen |= parents
    return False


@final
class Ledger:
    def __init__(self, *, watches_variables: bool) -> None:
        self.is_recording = False
        self.page = Page()
        self.watches_variables = watches_variables
        self.variables: dict[Cell, Node] = {}
        # The nodes of what variables hold. After a gradient, an update of a followed one is a training step.
        self.assigned: Assignments[Node] = Assignments()
        self.has_given_gradient = False
        self._holders = Holders(_RELEASED)
        self._release: Callable[[object], object] | None = None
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
            self.page.roots.add(node.serial)
            add_mark(value, node)
        return node

    def watch_variable(self, cell: Cell) -> Node:
        node = self.variables.get(cell)
        if node is None:
            node = self.variables[cell] = Node(self.page, cell.shape, cell.dtype, cell.device)
            self.page.roots.add(node.serial)
        return node

    def record(
        self, op: Op, inputs: Sequence[Value], params: Params, outputs: Sequence[Value], signature: Hashable = None
    ) -> None:
        if not self.is_recording or not op.has_gradient:
            return
        page, is_used = self.page, False
        parents: list[Node | None] = []
        pins: tuple[tuple[Node, Value], ...] = ()
        for value in inputs:
            for parent in value.marks:
                if parent.page is page:
                    if parent.reads_output:
                        pins += ((parent, value),)
                    is_used = True
                    break
            else:
                parent, signature = None, signature and (signature, len(parents))
            parents.append(parent)
        if not is_used:
            return
        first = outputs[0]
        form = _forms.get(signature) or _new_form(signature, op, params, parents, first)
        # This runs at every op, so it sets each field once.
        node = _new(Node)
        node.page = page
        node.form = form
        node.shape = form.shape
        node.dtype = form.dtype
        node.reads_output = form.reads_output
        node.device = first.device
        node.serial = next(_serials)
        node.op = op
        node.params = params
        node.parents = parents
        node.pins = pins
        frame = _getframe(2)
        code = frame.f_code
        node.place = mark(2) if code.co_filename.startswith(PACKAGE_FOLDER) else (code, frame.f_lasti)
        node.inputs = kept = form.keep and form.keep((*inputs, None))
        if form.is_inexact:
            first.marks += (node,)
        elif op.many_outputs:
            self._record_outputs(node, inputs, outputs)
        else:
            page.note_cut(f"a conversion to {form.dtype}")
        if kept or pins or op.many_outputs:
            self._holders.add(node)

    def link(self, op: Op, inputs: Sequence[Value], params: Params, output: Value) -> None:
        """Take `output`, which exists, for what `op` makes of `inputs`, in place of what it was taken for."""
        double, was_recording, self.is_recording = Value(output.data, output.device), self.is_recording, True
        try:
            self.record(op, inputs, params, [double])
        finally:
            self.is_recording = was_recording
        with _marking:
            output.marks = (*[other for other in output.marks if other.page is not self.page], *double.marks)

    def link_to_both(self, one: Value, other: Node, output: Value) -> None:
        """Give the gradient of `output` in full to each of the two."""
        self.link(REGISTRY["add"], [one, Value(output.data, output.device, (other,))], {}, output)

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

    def _releaser(self) -> Callable[[object], object]:
        ends = map(setattr, (self, self, self, self.page), _ENDED, _ENDED.values())
        return self._holders.releaser(ends, self.variables, self.assigned)

    def release_with(self, tape: object) -> None:
        self._release = self._releaser()
        self._tape = weakref.ref(tape, self._release)

    def release(self) -> None:
        """Free what was saved, even if tensors that were recorded live on."""
        (self._release or self._releaser())(None)


@final
class Recording(Interpreter):
    """A ledger's place in the chain. It wraps no value, so it works on tensors that already exist."""

    def __init__(self, ledger: Ledger, parent: Interpreter) -> None:
        super().__init__(parent)
        self._ledger, self.tapes = ledger, (*parent.tapes, ledger)
        self.recorders = None if parent.recorders is None else (*parent.recorders, ledger)

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        outputs = self.parent.apply(op, inputs, params, device, scope)
        self._ledger.record(op, inputs, params, outputs)
        return outputs

    def read(self, cell: Cell) -> Value:
        value, ledger = self.parent.read(cell), self._ledger
        if not ledger.is_recording or cell.dtype.kind not in INEXACT_KINDS:
            return value
        base = cell.base
        is_followed = base in ledger.variables or (ledger.watches_variables and base.trainable)
        own = ledger.watch_variable(base) if is_followed else None
        if ledger.assigned and (node := ledger.assigned.find(cell, self)) is not None:
            # A gradient goes to what was assigned. If that does not lead on to the variable, it goes there as well.
            if own is None or _stems_from(node, own):
                value.marks += (node,)
            else:
                ledger.link_to_both(Value(value.data, value.device, (*value.marks, node)), own, value)
        elif own is not None:
            value.marks += (own,)
        return value

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        self.parent.write(cells, values, scope)
        ledger = self._ledger
        for cell, value in zip(cells, values, strict=True):
            flows = self._follows(value) and not (ledger.has_given_gradient and cell in ledger.variables)
            ledger.assigned.leave(cell, ledger.node_of(value) if flows else None, self)

    @property
    def is_recording(self) -> bool:
        return self._ledger.is_recording

    def _follows(self, value: Value) -> bool:
        return self._ledger.is_recording and self._ledger.node_of(value) is not None

    def is_differentiating(self, value: Value) -> bool:
        return self._follows(value) or self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        if self._follows(value):
            self._ledger.page.note_cut(how)
        self.parent.note_exit(value, how)
