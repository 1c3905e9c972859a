"""The backward pass. It calls ordinary ops, so it is queued, recorded and traced like any other code."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from tensorrt_lite._autodiff.ledger import Node
from tensorrt_lite._base.callsite import OnBehalf
from tensorrt_lite._core.dispatch import apply_placed, copy_value, to_value
from tensorrt_lite._core.op import BROADCASTS, REGISTRY
from tensorrt_lite._core.overwriting import Patch, overwrite
from tensorrt_lite._core.scope import close_scope, open_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.arithmetic import add, real
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.reductions import sum_to_shape
from tensorrt_lite._runtime.device import Device

_ADD: Any = REGISTRY["add"]
_DIVIDE: Any = REGISTRY["divide"]


def backpropagate(
    seeds: Sequence[tuple[Node, Value, Tensor]], sources: Sequence[Node | None], *, release: bool
) -> list[Tensor | None]:
    """Each source's gradient, given each target's node, value and upstream gradient."""
    requested = {source for source in sources if source is not None}
    outputs = {node: value for node, value, _ in seeds if node.reads_output}
    order = _between([node for node, _, _ in seeds], requested, outputs)
    needed = set(order)
    # Values and not tensors, so that a reference count tells whether a total may be changed in place.
    totals: dict[Node, Any] = {}
    results: dict[Node, Value] = {}
    device: Device | None = None
    open_scope(totals, device=None, placement="silent")
    behalf = OnBehalf(is_derivative=True)
    try:
        for node, _, seed in seeds:
            _accumulate(totals, node, seed, None)
        with behalf:
            while order:
                node = order.pop()
                output = outputs.pop(node, None)
                if node not in totals:
                    continue
                if node in requested:
                    results[node] = totals[node]
                if not node.parents or node.op is None:
                    for hub in node.parents:
                        totals.setdefault(hub, [None] * hub.position)[node.position] = totals[node]  # type: ignore[arg-type, union-attr]
                    del totals[node]
                    continue
                if node.device is not device:
                    device = node.device
                    close_scope(totals)
                    open_scope(totals, device=device, placement="silent")
                behalf.place = node.place
                likes = [parent if parent in needed else None for parent in node.parents]
                gradients = _by_rules(node, totals.pop(node), output, likes)
                if release:
                    node.release()
                for parent, gradient in zip(likes, gradients, strict=True):
                    if parent is not None and gradient is not None:
                        _accumulate(totals, parent, gradient, device)
                # A gradient that is passed on must be held by its total alone.
                gradients = gradient = None  # type: ignore[assignment]
        # Rules pass tensors on and take views of them, but each result must be a tensor of its own.
        return [wrap(copy_value(results[node])) if node in results else None for node in sources]
    except Exception as error:
        if not getattr(error, "_names_its_line", False) and (site := behalf.site()).line:
            error.add_note(site.sentence())
            error.__dict__["_names_its_line"] = True
        raise
    finally:
        close_scope(totals, unwinding=True)


def _by_rules(node: Node, upstream: Any, output: Value | None, likes: Sequence[Node | None]) -> Sequence[Any]:
    op: Any = node.op
    inputs: Any = node.inputs and [value and wrap(value) for value in node.inputs]
    if not op.many_outputs:
        return op.backward((wrap(upstream),), inputs, (wrap(output),) if output else (), likes, node.params)  # type: ignore[no-any-return]
    inputs, outputs = inputs[: len(likes)], inputs[len(likes) :]
    values: Any = node.inputs[: len(likes)]
    if outputs and any(_is_followed(value, node) for value in values):
        # The kept outputs are constants, and a higher order needs to know where they came from.
        outputs = list(map(wrap, apply_placed(op, values, node.params, node.device)))  # type: ignore[arg-type]
    return op.backward([g and wrap(g) for g in upstream], inputs, outputs, likes, node.params)  # type: ignore[no-any-return]


def _is_followed(value: Value, node: Node) -> bool:
    is_on_another = any(mark.page is not node.page and not mark.page.is_over for mark in value.marks)
    return is_on_another or peek_scope().interpreter.is_differentiating(value)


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


def nonlinear_op(targets: Sequence[Node], sources: set[Node]) -> str | None:
    """The name of an op between the two whose slope depends on the sources, if one is plain to see."""
    for node in _between(targets, sources, {}):
        if node.op is not None and node.op.batch is BROADCASTS:
            pairs = zip(node.inputs, node.parents, strict=False)
            if node.reads_output or any(kept is not None and parent is not None for kept, parent in pairs):
                return node.op.name
    return None


def _accumulate(totals: dict[Node, Any], node: Node, gradient: Any, here: Device | None) -> None:
    if type(gradient) is Patch:
        if gradient.onto is None and here is node.device:
            base = wrap(totals.pop(node)) if node in totals else full(node.shape, 0, dtype=node.dtype)
            totals[node] = _patched(base, gradient)
            return
        base = full(node.shape, 0, dtype=node.dtype) if gradient.onto is None else gradient.onto
        gradient = wrap(_patched(base, gradient))
    value = gradient._value
    if value.data.shape != node.shape or value.data.dtype != node.dtype or value.device is not node.device:
        gradient = _fit(gradient, node, here)
    total = totals.get(node)
    if total is not None:
        gradient = (
            add(wrap(total), gradient) if here is node.device else _ADD(wrap(total), gradient, device=node.device)
        )
    totals[node] = gradient._value


def _patched(base: Tensor, patch: Patch) -> Value:
    return overwrite(patch.op, base, list(map(to_value, patch.operands)), patch.params, [base])


def _fit(gradient: Tensor, node: Node, here: Device | None) -> Tensor:
    """Give a gradient the shape, dtype and device of what it is the gradient of. Its op ran `here`."""
    if gradient.dtype.kind == "c" and node.dtype.kind != "c":
        gradient = real(gradient)
    if gradient.shape != node.shape:
        gradient = sum_to_shape(gradient, node.shape)
    gradient = cast(gradient, node.dtype, gradient.device)
    source: Any = gradient.device
    if source is node.device:
        return gradient
    if here not in (None, node.device):
        # Each component of a parallel device got a copy of the value, and one that leaves is all of theirs.
        if source._width > 1:
            gradient = source._total(gradient)
        if node.device is not None and node.device._width > 1:
            gradient = _DIVIDE(gradient, node.device._width, device=gradient.device)
    return wrap(copy_value(gradient._value, node.device))
