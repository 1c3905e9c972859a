"""Following a tensor or a variable that has views already. They are its elements under other names."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from tensorrt_lite._autodiff.recording import Ledger, Node
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles import snapshots
from tensorrt_lite._ops.handles.views import Origin, origin_of, wake_views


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


def watch_with_views(ledger: Ledger, tensor: Tensor, watched: Container[int]) -> Node:
    """`watched` has the ids of the tensors that are sources in their own right."""
    if (node := ledger.node_of(tensor._value)) is not None:
        return node
    views, node = views_beneath(tensor), ledger.watch(tensor._value)
    _link(ledger, tensor._value, views, watched)
    return node


def watch_slices(ledger: Ledger, is_new: Callable[[Cell], bool], watched: Container[int]) -> None:
    """Follow the slices of the variables that the ledger begins to follow."""
    for cell, family in slices_of(is_new):
        head = family[0][0]
        node = ledger.node_of(head._value)
        if node is None or (id(head) in watched and node.op is None):
            # The rules of views read no numbers, and a real read would keep the variable's buffer from being reused.
            _link(ledger, Value(cell, cell.device, (ledger.watch_variable(cell),)), family, watched)


def _link(ledger: Ledger, top: Value, views: Sequence[tuple[Tensor, Origin]], watched: Container[int]) -> None:
    for view, origin in views:
        value = view._value
        own = ledger.node_of(value) if id(view) in watched else None
        taken = value if own is None else Value(value.data, value.device)
        parent = top if origin.parent is views[0][1].parent else origin.parent._value
        ledger.link(origin.op, [parent, *origin.operands], origin.params, taken)
        if own is not None:
            ledger.link_to_both(taken, own, value)
