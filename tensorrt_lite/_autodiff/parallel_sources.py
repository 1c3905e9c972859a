"""The gradients of plain sources, when the target is parallel and each component has a loss of its own."""

from collections.abc import Sequence
from operator import attrgetter

from tensorrt_lite._autodiff.backward import Seed, ancestors, backpropagate
from tensorrt_lite._autodiff.recording import TapeNode
from tensorrt_lite._core.notes import Note, note_on, set_note
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._runtime.device import Device


def is_summed(x: object) -> bool:
    """Whether this is a gradient that the components have been summed for."""
    return (note := note_on(x)) is not None and note.is_summed


def _is_plain(node: TapeNode) -> bool:
    return node.device is not None and node.device._width == 1


def backpropagate_to_replicas(
    seeds: Sequence[Seed], sources: Sequence[Tensor], nodes: Sequence[TapeNode | None], parallel: Device, release: bool
) -> list[Tensor | None]:
    """Let plain variables, and what was computed from them on plain devices, count as lying on `parallel`.

    Each component then keeps its own gradient, as it would for a replica.
    """
    variables = [node for node, x in zip(nodes, sources, strict=True) if node and isinstance(x, Variable)]
    targets = [node for node, _, _ in seeds]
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
        gradients = backpropagate(seeds, nodes, release=release)
        for gradient, source in zip(gradients, nodes, strict=True):
            if gradient is not None and source is not None and _is_plain(source):
                set_note(gradient._value, Note(is_summed=True))
        return gradients
    finally:
        for node, home in homes.items():
            node.device = home
