"""The gradients of plain sources, when the target is parallel and each component has a loss of its own."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from tensorrt_lite._autodiff.backward import Ends, Vector, ancestors, backpropagate
from tensorrt_lite._autodiff.reverse import TapeNode
from tensorrt_lite._core.notes import Note, note_on, set_note
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.variable import Variable


def is_summed(x: object) -> bool:
    """Whether this is a gradient that the components have been summed for."""
    return (note := note_on(x)) is not None and note.is_summed


def _is_plain(node: TapeNode) -> bool:
    return node.device is not None and node.device._width == 1


def pull_back(
    ends: Ends, sources: Sequence[Tensor], nodes: Sequence[TapeNode | None], cotangents: Vector, release: bool
) -> list[Tensor | None]:
    """`backpropagate`, to `sources`, whose `nodes` are given too.

    If the targets are parallel, plain variables and what was computed from them on plain devices count as lying there.
    Each component then keeps its own gradient, as it would for a replica.
    """
    parallel: Any = ends[0][1].device
    if parallel._width == 1 or any(value.device is not parallel for _, value in ends):
        return backpropagate(ends, nodes, cotangents, release=release)
    variables = [node for node, x in zip(nodes, sources, strict=True) if node and isinstance(x, Variable)]
    targets = [node for node, _ in ends if node is not None]
    moved = dict.fromkeys(filter(_is_plain, variables))
    for node in sorted(ancestors(targets), key=attrgetter("serial"), reverse=True) if moved else ():
        if not moved.keys().isdisjoint(node.parents):
            if node.op is not None and node.op.moves_data:
                # They are packed, so each is meant for one component.
                moved.clear()
            elif _is_plain(node):
                moved[node] = None
    homes = {node: node.device for node in moved}
    try:
        for node in homes:
            node.device = parallel
        gradients = backpropagate(ends, nodes, cotangents, release=release)
        for gradient, source in zip(gradients, nodes, strict=True):
            if gradient is not None and source is not None and _is_plain(source):
                set_note(gradient._value, Note(is_summed=True))
        return gradients
    finally:
        for node, home in homes.items():
            node.device = home
