"""Following a tensor or a variable that has views already. They are its elements under other names."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from tensorrt_lite._autodiff.reverse import Tape, TapeNode
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles import snapshots
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import Origin, note_watched, origin_of, wake_views


def views_beneath(tensor: Tensor) -> list[tuple[Tensor, Origin]]:
    """The live views of `tensor`, and theirs, each after its parent."""
    found, parents = [], {id(tensor)}
    for view in wake_views(tensor):
        if (origin := origin_of(view)) is not None and id(origin.parent) in parents:
            found.append((view, origin))
            parents.add(id(view))
    return found


def slices_of(is_followed: Callable[[Cell], bool]) -> list[tuple[Cell, list[tuple[Tensor, Origin]]]]:
    """Each slice that a followed variable has not changed since, and then its views. An older one is a constant."""
    found = []
    for head, cell, is_outside in snapshots.unchanged():
        if is_followed(cell):
            family: Any = [(head, origin_of(head)), *views_beneath(head)]
            if is_outside:
                peek_scope().interpreter.bottom.note_unfollowed([view._value for view, _ in family])
            else:
                found.append((cell, family))
    return found


def watch_all(tape: Tape, tensors: Sequence[Tensor], watched: dict[int, tuple[Tensor, TapeNode]]) -> None:
    """`watched` has the tensors that are sources in their own right, by their ids, and gets these too."""
    cells = set()
    for tensor in tensors:
        if tensor.dtype.kind not in INEXACT_KINDS:
            continue  # `gradient` explains this, or gives zeros if asked to.
        if type(tensor) is Variable:
            tape.watch_variable(tensor._cell)
            cells.add(tensor._cell)
            continue
        if (node := tape.mark_on(value := tensor._value)) is None:
            views, node = views_beneath(tensor), tape.watch(value)
            _link(tape, value, views, watched)
        watched[id(tensor)] = tensor, node
        note_watched(tensor)
    if cells:
        watch_slices(tape, cells.__contains__, watched)


def watch_private(tape: Tape, sources: Sequence[Tensor]) -> list[TapeNode]:
    """The nodes of variables, and of tensors that no view and no other thread can know of."""
    nodes = []
    for x in sources:
        if type(x) is Variable:
            node = tape.watch_variable(x._cell)
        else:
            value = x._value
            value.marks += (node := tape.new_root(value.data, value.device),)
        nodes.append(node)
    if tape.variables:
        watch_slices(tape, tape.variables.__contains__, ())
    return nodes


def watch_slices(tape: Tape, is_new: Callable[[Cell], bool], watched: Container[int]) -> None:
    """Follow the slices of the variables that the tape begins to follow."""
    for cell, family in slices_of(is_new):
        head = family[0][0]
        node = tape.mark_on(head._value)
        if node is None or (id(head) in watched and node.op is None):
            # The rules of views read no numbers, and a real read would keep the variable's buffer from being reused.
            _link(tape, Value(cell, cell.device, (tape.watch_variable(cell),)), family, watched)


def _link(tape: Tape, top: Value, views: Sequence[tuple[Tensor, Origin]], watched: Container[int]) -> None:
    for view, origin in views:
        value = view._value
        own = tape.mark_on(value) if id(view) in watched else None
        taken = value if own is None else Value(value.data, value.device)
        parent = top if origin.parent is views[0][1].parent else origin.parent._value
        tape.link(origin.op, [parent, *origin.operands], origin.params, taken)
        if own is not None:
            tape.link_to_both(taken, own, value)
