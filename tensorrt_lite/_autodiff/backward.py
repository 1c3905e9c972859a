"""The backward pass. It calls ordinary ops, so it is queued, recorded and traced like any other code."""

from collections.abc import Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any, final

from numpy import asarray, ndarray

from tensorrt_lite._autodiff.recording import Node
from tensorrt_lite._base.callsite import OnBehalf
from tensorrt_lite._core.dispatch import apply_placed, copy_value, to_value
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.overwriting import Patch, overwrite
from tensorrt_lite._core.recipes import work_limit
from tensorrt_lite._core.scope import ScopeBlock, close_scope, open_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.arithmetic import add, real
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.statistics.reductions import sum_to_shape
from tensorrt_lite._runtime.backend import quietly
from tensorrt_lite._runtime.device import Device

_ADD: Any = REGISTRY["add"]
_DIVIDE: Any = REGISTRY["divide"]


def backpropagate(
    seeds: Sequence[tuple[Node, Value, Tensor]], sources: Sequence[Node | None], *, release: bool
) -> list[Tensor | None]:
    """Each source's gradient, given each target's node, value and upstream gradient."""
    sweep = _Sweep(seeds, {source for source in sources if source is not None}, release)
    behalf = OnBehalf(is_derivative=True)
    try:
        with sweep:
            for node, _, seed in seeds:
                if sweep.needs(node):
                    sweep.accumulate(node, seed, None)
            with behalf:
                sweep.run(behalf)
            # Rules pass tensors on and take views of them, but each result must be a tensor of its own.
            return [wrap(copy_value(sweep.results[node])) if node in sweep.results else None for node in sources]
    except Exception as error:
        if not getattr(error, "_names_its_line", False) and (site := behalf.site()).line:
            error.add_note(site.sentence())
            error.__dict__["_names_its_line"] = True
        raise


@final
class _Sweep(ScopeBlock):
    def __init__(self, seeds: Sequence[tuple[Node, Value, Tensor]], requested: set[Node], release: bool) -> None:
        targets = [node for node, _, _ in seeds]
        # Every node stems from something watched. If all of that is asked for, no path is wasted.
        asks_for_all = not targets or targets[0].page.roots <= {source.serial for source in requested}
        self._needed = None if asks_for_all else set(_between(targets, requested))
        self.results: dict[Node, Value] = {}
        self._requested, self._releases = requested, release
        self._outputs = {node: value for node, value, _ in seeds if node.reads_output}
        # Values and not tensors, so that a reference count tells whether a total may be changed in place.
        self._totals: dict[Node, Any] = {}
        # A heap of the nodes that have a total. All uses of a node are newer, and so have their turn before it.
        self._turns: list[tuple[int, Node]] = []
        # What a recipe gave for a node whose total is queued or has failed.
        self._unsummed: list[tuple[Node, Tensor]] = []

    def __enter__(self) -> None:
        open_scope(self, device=None, placement="silent")

    def needs(self, node: Node | None) -> bool:
        """Whether a node is on a path from a source to a target."""
        return node is not None and (self._needed is None or node in self._needed)

    def run(self, behalf: OnBehalf) -> None:
        totals, turns = self._totals, self._turns
        device: Any = None
        limit = 0
        while turns:
            node = turns[0][1]
            if node.parents and node.op is not None:
                if node.device is not device:
                    device = node.device
                    close_scope(self)
                    open_scope(self, device=device, placement="silent")
                    limit = work_limit() if device is not None and device._is_host else 0
                if limit and node.form.is_due():
                    _write_recipe(node, self._outputs.get(node))
                if node.form.work < limit and not device._backlog:
                    quietly().run(self._follow_recipes, device, limit)
                    while self._unsummed:
                        self.accumulate(*self._unsummed.pop(0), device)
                    if not turns or turns[0][1] is not node:
                        continue
            heappop(turns)
            if node in self._requested:
                self.results[node] = totals[node]
            if node.parents and node.op is not None:
                behalf.place = node.place
                self._follow_rules(node)
                continue
            if node.parents and (hub := node.parents[0]) and self.needs(hub):
                self._enlist(hub)
                totals.setdefault(hub, [None] * hub.position)[node.position] = totals[node]
            del totals[node]

    def _follow_recipes(self, device: Device, limit: int) -> None:
        """Take turns on bare arrays, until one needs more."""
        totals, turns, outputs, needed = self._totals, self._turns, self._outputs, self._needed
        requested, releases = self._requested, self._releases
        while turns:
            node = turns[0][1]
            form, parents = node.form, node.parents
            if form.work >= limit or node.device is not device or node in requested or not parents:
                return
            if needed is not None and not needed.issuperset(filter(None, parents)):
                return
            try:
                gradients = form.run(totals[node], outputs.get(node), *node.inputs)
            except Exception:
                return
            if gradients is None:
                return
            heappop(turns)
            del totals[node]
            if form.reads_output:
                del outputs[node]
            if node.pins:
                outputs.update(node.pins)
            if releases:
                node.parents = node.inputs = node.pins = ()
            for parent, gradient in zip(parents, gradients):  # noqa: B905
                if gradient is None or parent is None:
                    continue
                if parent not in totals:
                    heappush(turns, (parent.serial, parent))
                    totals[parent] = gradient
                    continue
                total = totals[parent]
                if type(total.data) is not ndarray:
                    self._unsummed.append((parent, wrap(gradient)))
                    limit = 0
                    continue
                totals[parent] = Value(asarray(total.data + gradient.data), device)

    def _follow_rules(self, node: Node) -> None:
        needed, device = self._needed, node.device
        likes = node.parents if needed is None else [parent if parent in needed else None for parent in node.parents]
        self._outputs.update([pin for pin in node.pins if needed is None or pin[0] in needed])
        gradients = _by_rules(node, self._totals.pop(node), self._outputs.pop(node, None), likes)
        if self._releases:
            node.release()
        for parent, gradient in zip(likes, gradients, strict=True):
            if parent is not None and gradient is not None:
                self.accumulate(parent, gradient, device)

    def _enlist(self, node: Node) -> None:
        if node not in self._totals:
            heappush(self._turns, (node.serial, node))

    def accumulate(self, node: Node, gradient: Any, here: Device | None) -> None:
        self._enlist(node)
        _accumulate(self._totals, node, gradient, here)


def _write_recipe(node: Node, output: Value | None) -> None:
    op: Any = node.op
    device: Any = node.device

    def rules(upstream: Tensor, out: Tensor | None, *inputs: Tensor | None) -> list[Tensor | None]:
        pairs = zip(op.backward([upstream], inputs, [out], node.parents, node.params), node.parents, strict=True)
        return [None if g is None or like is None else _fit(g, like, device) for g, like in pairs]

    node.form.write(rules, [node, output, *node.inputs], device)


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


def ancestors(targets: Sequence[Node]) -> set[Node]:
    """The targets, and all that they stem from."""
    reached, stack = set(targets), list(targets)
    while stack:
        node = stack.pop()
        for parent in node.parents:
            if parent is not None and parent not in reached:
                reached.add(parent)
                stack.append(parent)
    return reached


def _between(targets: Sequence[Node], sources: set[Node]) -> list[Node]:
    """The nodes on a path from a source to a target, oldest first."""
    needed: dict[Node | None, None] = {}
    for node in sorted(ancestors(targets), key=attrgetter("serial"), reverse=True):
        if node in sources or not needed.keys().isdisjoint(node.parents):
            needed[node] = None
    return list(needed)  # type: ignore[arg-type]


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
