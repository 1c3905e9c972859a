"""What a tape records.

A value holds its node, and a node holds the nodes of its inputs. A node's reference count is therefore its
usage count: one for a live value and one for each recorded use. It is freed, with all that it saved, as
soon as it can no longer reach a target.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from sys import _getframe
from typing import Any, ClassVar, final

from tensorrt_lite._autodiff.levels import Level, Marking, Tag, add_marks
from tensorrt_lite._base.callsite import PACKAGE_FOLDER, CallSite, Mark, mark
from tensorrt_lite._base.dtypes import INEXACT_KINDS, DType
from tensorrt_lite._base.shapes import Shape, Shaped
from tensorrt_lite._compiler.recipes import Recipe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import MAX_SIGNATURES
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import REGISTRY, Op, Params
from tensorrt_lite._core.scope import Scope, call_under, peek_scope
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.device import Device

# Falling, so that a heap gives the newest node first.
_serials = itertools.count(0, -1)
_new = object.__new__


@final
class SharedRules(Recipe):
    """What the nodes of like calls share: what their rules read, and the recipe of those rules."""

    __slots__ = ("dtype", "is_inexact", "keep", "reads_output", "shape")

    def __init__(self, op: Op, params: Params, wanted: tuple[bool, ...], first: Value, is_shared: bool) -> None:
        super().__init__(op.name, is_wanted=is_shared)
        self.shape, self.dtype = first.shape, first.dtype
        self.is_inexact = not op.many_outputs and first.dtype.kind in INEXACT_KINDS
        kept, self.reads_output = op.keeps(wanted, params)
        # Given the inputs and a None, this gives those that the rules read, and None for the others.
        places = [place if keep else -1 for place, keep in enumerate(kept)]
        self.keep: Any = itemgetter(*places if len(places) > 1 else [slice(1)]) if True in kept else ()


_shared: dict[Hashable, SharedRules] = {}
_NO_RULES: Any = Recipe("", is_wanted=False)


def _new_rules(signature: Hashable, op: Op, params: Params, parents: Sequence[object], first: Value) -> SharedRules:
    rules = SharedRules(op, params, tuple([parent is not None for parent in parents]), first, signature is not None)
    if signature is not None:
        if len(_shared) >= MAX_SIGNATURES:
            _shared.clear()
        _shared[signature] = rules
    return rules


@final
@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class TapeNode:
    """A value on a tape, and the op that made it. With no op it is watched, or one of many outputs."""

    tag: Tag
    shape: Shape
    dtype: DType
    device: Device | None
    serial: int = field(default_factory=_serials.__next__)
    op: Op | None = None
    params: Params = field(init=False)
    place: CallSite | Mark = field(init=False)
    rules: SharedRules = _NO_RULES
    parents: Sequence["TapeNode | None"] = ()
    inputs: Sequence[Value | None] = ()
    reads_output: bool = False
    # The outputs that the parents' rules read. A node that held its own would never be freed.
    pins: tuple[tuple["TapeNode", Value], ...] = ()
    # For the node of an op with many outputs, their number; for the node of one of them, its place.
    position: int = field(init=False)
    # A variable that it is known to stem from, once it has been assigned to that.
    variable: "TapeNode" = field(init=False)


def _stems_from(node: TapeNode, source: TapeNode) -> bool:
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
class Tape(Level[TapeNode]):
    """A `persistent` one may record its own backward pass."""

    _emptied: ClassVar = {"parents": (), "inputs": (), "pins": (), "params": {}}
    is_recording = False
    # After a gradient, an update of a followed variable is a training step.
    has_given_gradient = False

    def __init__(self, *, watches_variables: bool = False, is_persistent: bool = False) -> None:
        super().__init__()
        self.watches_variables, self.is_persistent = watches_variables, is_persistent

    def call(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of `f`."""
        self.is_recording = True
        try:
            return call_under(Reverse(self, peek_scope().interpreter), f, args, kwargs)
        finally:
            self.is_recording = False

    def new_root(self, like: Shaped, device: Device | None) -> TapeNode:
        node = TapeNode(self.tag, like.shape, like.dtype, device)
        self.tag.roots.add(node.serial)
        return node

    def watch(self, value: Value) -> TapeNode:
        node = self.mark_on(value)
        if node is None:
            add_marks(value, node := self.new_root(value.data, value.device))
        return node

    def watch_variable(self, cell: Cell) -> TapeNode:
        node = self.variables.get(cell)
        if node is None:
            node = self.variables[cell] = self.new_root(cell, cell.device)
        return node

    def record(
        self, op: Op, inputs: Sequence[Value], params: Params, outputs: Sequence[Value], signature: Hashable = None
    ) -> None:
        if not self.is_recording or not op.has_gradient:
            return
        tag, is_used = self.tag, False
        parents: list[TapeNode | None] = []
        pins: tuple[tuple[TapeNode, Value], ...] = ()
        for value in inputs:
            for parent in value.marks:
                if parent.tag is tag:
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
        rules = _shared.get(signature) or _new_rules(signature, op, params, parents, first)
        # This runs at every op, so it sets each field once.
        node = _new(TapeNode)
        node.tag = tag
        node.rules = rules
        node.shape = rules.shape
        node.dtype = rules.dtype
        node.reads_output = rules.reads_output
        node.device = first.device
        node.serial = next(_serials)
        node.op = op
        node.params = params
        node.parents = parents
        node.pins = pins
        frame = _getframe(2)
        code = frame.f_code
        node.place = mark(2) if code.co_filename.startswith(PACKAGE_FOLDER) else (code, frame.f_lasti)
        node.inputs = kept = rules.keep and rules.keep((*inputs, None))
        if rules.is_inexact:
            first.marks += (node,)
        elif op.many_outputs:
            self._record_outputs(node, inputs, outputs)
        else:
            tag.note_cut(f"a conversion to {rules.dtype}")
        if kept or pins or op.many_outputs:
            self.hold(node)

    def link(self, op: Op, inputs: Sequence[Value], params: Params, output: Value) -> None:
        """Take `output`, which exists, for what `op` makes of `inputs`, in place of what it was taken for."""
        double, was_recording, self.is_recording = Value(output.data, output.device), self.is_recording, True
        try:
            self.record(op, inputs, params, [double])
        finally:
            self.is_recording = was_recording
        add_marks(output, *double.marks, replacing=self.tag)

    def link_to_both(self, one: Value, other: TapeNode, output: Value) -> None:
        """Give the gradient of `output` in full to each of the two."""
        self.link(REGISTRY["add"], [one, Value(output.data, output.device, (other,))], {}, output)

    def _record_outputs(self, hub: TapeNode, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        hub.position = len(outputs)
        if hub.reads_output:
            # A rule may read an output that nothing else uses. Its numbers are kept without the marks, which
            # would form a cycle.
            hub.inputs = [*inputs, *[Value(value.data, value.device) for value in outputs]]
        for position, value in enumerate(outputs):
            if value.dtype.kind in INEXACT_KINDS:
                node = TapeNode(self.tag, value.shape, value.dtype, value.device)
                node.parents, node.position = (hub,), position
                value.marks += (node,)


@final
class Reverse(Marking):
    """A tape's link of the chain."""

    level: Tape

    def __init__(self, tape: Tape, parent: Interpreter) -> None:
        super().__init__(parent)
        self.level, self.tapes = tape, (*parent.tapes, tape)
        self.recorders = None if parent.recorders is None else (*parent.recorders, tape)

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        outputs = self.parent.apply(op, inputs, params, device, scope)
        self.level.record(op, inputs, params, outputs)
        return outputs

    def read(self, cell: Cell) -> Value:
        value, tape = self.parent.read(cell), self.level
        if not tape.is_recording or cell.dtype.kind not in INEXACT_KINDS:
            return value
        base = cell.base
        is_followed = base in tape.variables or (tape.watches_variables and base.trainable)
        own = tape.watch_variable(base) if is_followed else None
        if tape.assigned and (node := tape.assigned_to(cell, self)) is not None:
            # A gradient goes to what was assigned. If that does not lead on to the variable, it goes there as well.
            if own is None or _stems_from(node, own):
                value.marks += (node,)
            else:
                tape.link_to_both(Value(value.data, value.device, (*value.marks, node)), own, value)
        elif own is not None:
            value.marks += (own,)
        return value

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        self.parent.write(cells, values, scope)
        tape = self.level
        for cell, value in zip(cells, values, strict=True):
            flows = self.follows(value) and not (tape.has_given_gradient and cell in tape.variables)
            tape.note_assignment(cell, tape.mark_on(value) if flows else None, self)
