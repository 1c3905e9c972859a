"""Following a tensor that has views already. They are its elements under other names, so they are followed too."""

from collections.abc import Container

from tensorrt_lite._autodiff.ledger import Ledger, Node
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.views import Origin, origin_of, wake_views


def views_beneath(tensor: Tensor) -> list[tuple[Tensor, Origin]]:
    """The live views of `tensor`, and theirs, each after its parent."""
    found, parents = [], {id(tensor)}
    for view in wake_views(tensor):
        if (origin := origin_of(view)) is not None and id(origin.parent) in parents:
            found.append((view, origin))
            parents.add(id(view))
    return found


def watch_with_views(ledger: Ledger, tensor: Tensor, watched: Container[int]) -> Node:
    """`watched` has the ids of the tensors that are sources in their own right."""
    if (node := ledger.node_of(tensor._value)) is not None:
        return node
    views, node = views_beneath(tensor), ledger.watch(tensor._value)
    for view, origin in views:
        value = view._value
        own = ledger.node_of(value) if id(view) in watched else None
        taken = value if own is None else Value(value.data, value.device)
        ledger.link(origin.op, [origin.parent._value, *origin.operands], origin.params, taken)
        if own is not None:
            ledger.link_to_both(taken, own, value)
    return node
