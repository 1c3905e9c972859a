"""The backward pass. It calls ordinary ops, so it is queued, recorded and traced like any other code."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from tensorrt_lite._autodiff.ledger import Node
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.scope import close_scope, open_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.arithmetic import add, real
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.reductions import sum_to_shape
from tensorrt_lite._runtime.device import Device

_ADD: Any = REGISTRY["add"]


def backpropagate(
    seeds: Sequence[tuple[Node, Value, Tensor]], sources: Sequence[Node | None], *, release: bool
) -> list[Tensor | None]:
    """Each source's gradient, given each target's node, value and upstream gradient."""
    requested = {source for source in sources if source is not None}
    outputs = {node: value for node, value, _ in seeds if node.reads_output}
    order = _between([node for node, _, _ in seeds], requested, outputs)
    needed = set(order)
    totals: dict[Node, Any] = {}
    results: dict[Node, Tensor] = {}
    device: Device | None = None
    open_scope(totals, device=None, placement="silent")
    try:
        for node, _, seed in seeds:
            _accumulate(totals, node, seed, None)
        while order:
            node = order.pop()
            upstream, output = totals.pop(node, None), outputs.pop(node, None)
            if upstream is not None and node in requested:
                results[node] = upstream
            if upstream is None or not node.parents:
                continue
            if node.op is None:
                hub: Any = node.parents[0]
                totals.setdefault(hub, [None] * hub.position)[node.position] = upstream
                continue
            if node.device is not device:
                device = node.device
                close_scope(totals)
                open_scope(totals, device=device, placement="silent")
            likes = [parent if parent in needed else None for parent in node.parents]
            gradients = node.op.backward(
                upstream if node.op.many_outputs else (upstream,),
                [None if value is None else wrap(value) for value in node.inputs],
                () if output is None else (wrap(output),),
                likes,
                node.params,
            )
            if release:
                node.release()
            for parent, gradient in zip(likes, gradients, strict=True):
                if parent is not None and gradient is not None:
                    _accumulate(totals, parent, gradient, device)
        # Rules pass tensors on and take views of them, but each result must be a tensor of its own.
        return [wrap(copy_value(results[node]._value)) if node in results else None for node in sources]
    finally:
        close_scope(totals, unwinding=True)


def _between(targets: Sequence[Node], sources: set[Node], outputs: dict[Node, Value]) -> list[Node]:
    """The nodes on a path from a source to a target, oldest first. Collects the outputs that they read."""
    reached, stack = set(targets), list(targets)
    while stack:
        node = stack.pop()
        if node.pins:
            outputs.update(node.pins)
        for parent in node.parents:
            if parent is not None and parent not in reached:
                reached.add(parent)
                stack.append(parent)
    needed: dict[Node | None, None] = {}
    for node in sorted(reached, key=attrgetter("serial")):
        if node in sources or not needed.keys().isdisjoint(node.parents):
            needed[node] = None
    return list(needed)  # type: ignore[arg-type]


def _accumulate(totals: dict[Node, Any], node: Node, gradient: Tensor, here: Device | None) -> None:
    value = gradient._value
    if value.data.shape != node.shape or value.data.dtype != node.dtype or value.device is not node.device:
        gradient = _fit(gradient, node)
    total = totals.get(node)
    if total is not None:
        gradient = add(total, gradient) if here is node.device else _ADD(total, gradient, device=node.device)
    totals[node] = gradient


def _fit(gradient: Tensor, node: Node) -> Tensor:
    """Give a gradient the shape, dtype and device of what it is the gradient of."""
    if gradient.dtype.kind == "c" and node.dtype.kind != "c":
        gradient = real(gradient)
    if gradient.shape != node.shape:
        gradient = sum_to_shape(gradient, node.shape)
    gradient = cast(gradient, node.dtype, gradient.device)
    return gradient if gradient.device is node.device else wrap(copy_value(gradient._value, node.device))
