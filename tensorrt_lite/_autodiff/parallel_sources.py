"""The gradients of plain sources, when the target is parallel and each component has a loss of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

from tensorrt_lite._autodiff.backward import ancestors
from tensorrt_lite._autodiff.recording import Node
from tensorrt_lite._core.notes import Note, note_on, set_note
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._runtime.device import Device


def note_summed(gradient: Tensor) -> None:
    set_note(gradient._value, Note(is_summed=True))


def is_summed(x: object) -> bool:
    """Whether this is a gradient that the components have been summed for."""
    return (note := note_on(x)) is not None and note.is_summed


def is_plain(node: Node) -> bool:
    return node.device is not None and node.device._width == 1


@contextmanager
def as_replicas(targets: Sequence[Node], variables: Sequence[Node], parallel: Device) -> Iterator[None]:
    """Let plain variables, and what was computed from them on plain devices, count as lying on `parallel`.

    Each component then keeps its own gradient, as it would for a replica.
    """
    moved = dict.fromkeys(filter(is_plain, variables))
    for node in sorted(ancestors(targets), key=attrgetter("serial"), reverse=True) if moved else ():
        if not moved.keys().isdisjoint(node.parents):
            if node.op is not None and node.op.moves_data:
                # They are packed, so each is meant for one component.
                moved.clear()
            elif is_plain(node):
                moved[node] = None
    homes = {node: node.device for node in moved}
    try:
        for node in homes:
            node.device = parallel
        yield
    finally:
        for node, home in homes.items():
            node.device = home
