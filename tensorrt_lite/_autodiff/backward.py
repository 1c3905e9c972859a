"""The backward pass. It calls ordinary ops, so it is queued, recorded and traced like any other code."""

from collections.abc import Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any, TypeAlias, final

from numpy import asarray, ndarray

from tensorrt_lite._autodiff.arguments import distinct
from tensorrt_lite._autodiff.reverse import TapeNode
from tensorrt_lite._base.callsite import OnBehalf
from tensorrt_lite._compiler.recipes import work_limit
from tensorrt_lite._core.dispatch import apply_placed, copy_value, to_value
from tensorrt_lite._core.notes import Note, note_on, set_note
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.overwriting import Patch, overwrite
from tensorrt_lite._core.scope import ScopeBlock, close_scope, open_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.arithmetic import add, real
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.statistics.reductions import sum_to_shape
from tensorrt_lite._runtime.backend import quietly
from tensorrt_lite._runtime.device import Device

_ADD: Any = REGISTRY["add"]
_DIVIDE: Any = REGISTRY["divide"]
_SERIAL = attrgetter("serial")

# Each target's node and its value, if it has them.
Ends: TypeAlias = Sequence[tuple[TapeNode | None, Any]]
# A tensor for each place of a function's arguments or results, where None stands for zeros.
Vector: TypeAlias = Sequence[Tensor | None]
_Seed: TypeAlias = tuple[TapeNode, Value, Tensor]


def backpropagate(
    ends: Ends, sources: Sequence[TapeNode | None], cotangents: Vector, *, release: bool = False
) -> list[Tensor | None]:
    """Each source's gradient, or None if no path leads to it from a target that has a cotangent."""
    pairs = zip(ends, cotangents, strict=True)
    seeds = [(node, value, g) for (node, value), g in pairs if node is not None and g is not None]
    backward = _BackwardPass(seeds, sources, release)
    if not backward.run_recipes_alone():
        backward.run()
    results = backward.results
    # Rules pass tensors on and take views of them, but each result must be a tensor of its own.
    return [wrap(distinct(results[node])) if node in results else None for node in sources]


@final
class _BackwardPass(ScopeBlock):
    def __init__(self, seeds: Sequence[_Seed], sources: Sequence[TapeNode | None], release: bool) -> None:
        self._seeds, self._releases, self._limit = seeds, release, work_limit()
        self._requested = requested = set(filter(None, sources))
        # Every node stems from something watched. If all of that is asked for, no path is wasted.
        asks_for_all = not seeds or seeds[0][0].tag.roots.issubset(map(_SERIAL, requested))
        self._needed = None if asks_for_all else _between([node for node, _, _ in seeds], requested)
        self._outputs: dict[TapeNode, Value] = {}
        # Values and not tensors, so that a reference count tells whether a total may be changed in place.
        # A node's is dropped at its turn, so those of the sources are what is left in the end.
        self.results: dict[Any, Any] = {}
        # A heap of the nodes that have a total and parents. All uses of a node are newer, and come before it.
        self._turns: list[tuple[int, TapeNode]] = []
        # What a recipe gave for a node whose total is queued or has failed.
        self._unsummed: list[tuple[TapeNode, Tensor]] = []

    def __enter__(self) -> None:
        open_scope(self, device=None, placement="silent")

    def _needs(self, node: TapeNode | None) -> bool:
        """Whether a node is on a path from a source to a target."""
        return node is not None and (self._needed is None or node in self._needed)

    def run_recipes_alone(self) -> bool:
        """Begin without a scope or a line for ops, and say whether none has been needed."""
        if len(self._seeds) != 1 or self._needed is not None:
            return False
        node, output, seed = self._seeds[0]
        value, device = seed._value, node.device
        if value.device is not device or value.data.shape != node.shape or value.data.dtype != node.dtype:
            return False
        if node.rules.work >= self._limit or not node.parents or not device._is_host or device._backlog:  # type: ignore[union-attr]
            return False
        self._seeds, self.results[node], self._outputs[node] = (), value, output
        self._turns.append((node.serial, node))
        quietly().run(self._follow_recipes, device)
        return not self._turns and not self._unsummed

    def run(self) -> None:
        behalf = OnBehalf(is_derivative=True)
        try:
            with self:
                for node, output, seed in self._seeds:
                    if self._needs(node):
                        self._outputs[node] = output
                        self._accumulate(node, seed, None)
                with behalf:
                    self._take_turns(behalf)
        except Exception as error:
            if not getattr(error, "_names_its_line", False) and (site := behalf.site()).line:
                error.add_note(site.sentence())
                error.__dict__["_names_its_line"] = True
            raise

    def _take_turns(self, behalf: OnBehalf) -> None:
        totals, turns = self.results, self._turns
        device: Any = None
        while turns or self._unsummed:
            if self._unsummed:
                parent, gradient = self._unsummed.pop(0)
                self._accumulate(parent, gradient, None)
                continue
            node = turns[0][1]
            if node.op is not None and self._limit and node.device._is_host:  # type: ignore[union-attr]
                if node.rules.is_due():
                    _write_recipe(node, self._outputs.get(node) if node.reads_output else None)
                if node.rules.work < self._limit and not node.device._backlog:  # type: ignore[union-attr]
                    quietly().run(self._follow_recipes, node.device)
                    if not turns or turns[0][1] is not node:
                        continue
            heappop(turns)
            if node.op is None:
                if (hub := node.parents[0]) and self._needs(hub):
                    self._enlist(hub)
                    totals.setdefault(hub, [None] * hub.position)[node.position] = totals[node]
                if node not in self._requested:
                    del totals[node]
                continue
            if node.device is not device:
                close_scope(self)
                open_scope(self, device=(device := node.device), placement="silent")
            behalf.place = node.place
            self._follow_rules(node)

    def _follow_recipes(self, device: Any) -> None:
        """Take turns on bare arrays, until one needs more."""
        totals, turns, outputs, needed = self.results, self._turns, self._outputs, self._needed
        requested, releases, limit = self._requested, self._releases, self._limit
        while turns:
            node = turns[0][1]
            rules, parents = node.rules, node.parents
            if rules.work >= limit or node.device is not device:
                return
            if needed is not None and not needed.issuperset(filter(None, parents)):
                return
            try:
                gradients = rules.run(totals[node], outputs.get(node), *node.inputs)
            except Exception:
                return
            if gradients is None:
                return
            heappop(turns)
            if node not in requested:
                del totals[node]
            if rules.reads_output:
                del outputs[node]
            if node.pins:
                outputs.update(node.pins)
            if releases:
                node.parents = node.inputs = node.pins = ()
            for parent, gradient in zip(parents, gradients):  # noqa: B905
                if gradient is None or parent is None:
                    continue
                if parent not in totals:
                    totals[parent] = gradient
                    if parent.parents:
                        heappush(turns, (parent.serial, parent))
                elif type(total := totals[parent].data) is ndarray:
                    totals[parent] = Value(asarray(total + gradient.data), device)
                else:
                    self._unsummed.append((parent, wrap(gradient)))
                    limit = 0

    def _follow_rules(self, node: TapeNode) -> None:
        needed, device, totals = self._needed, node.device, self.results
        likes = node.parents if needed is None else [parent if parent in needed else None for parent in node.parents]
        self._outputs.update([pin for pin in node.pins if needed is None or pin[0] in needed])
        take = totals.get if node in self._requested else totals.pop
        gradients = _by_rules(node, take(node), self._outputs.pop(node, None), likes)
        if self._releases:
            node.parents = node.inputs = node.pins = ()
            node.params = {}
        for parent, gradient in zip(likes, gradients, strict=True):
            if parent is not None and gradient is not None:
                self._accumulate(parent, gradient, device)

    def _enlist(self, node: TapeNode) -> None:
        if node not in self.results and node.parents:
            heappush(self._turns, (node.serial, node))

    def _accumulate(self, node: TapeNode, gradient: Any, here: Device | None) -> None:
        """Add to a node's total what an op that ran `here` gives it."""
        totals = self.results
        self._enlist(node)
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
        if (total := totals.get(node)) is not None:
            is_here = here is not None and here is node.device
            gradient = add(wrap(total), gradient) if is_here else _ADD(wrap(total), gradient, device=node.device)
        totals[node] = gradient._value


def _write_recipe(node: TapeNode, output: Value | None) -> None:
    op: Any = node.op
    device: Any = node.device

    def rules(upstream: Tensor, out: Tensor | None, *inputs: Tensor | None) -> list[Tensor | None]:
        pairs = zip(op.backward([upstream], inputs, [out], node.parents, node.params), node.parents, strict=True)
        return [None if g is None or like is None else _fit(g, like, device) for g, like in pairs]

    node.rules.write(rules, [node, output, *node.inputs], device)


def _by_rules(node: TapeNode, upstream: Any, output: Value | None, likes: Sequence[TapeNode | None]) -> Sequence[Any]:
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


def _is_followed(value: Value, node: TapeNode) -> bool:
    is_on_another = any(mark.tag is not node.tag and not mark.tag.is_over for mark in value.marks)
    return is_on_another or peek_scope().interpreter.is_differentiating(value)


def ancestors(targets: Sequence[TapeNode]) -> set[TapeNode]:
    """The targets, and all that they stem from."""
    reached, stack = set(targets), list(targets)
    while stack:
        node = stack.pop()
        for parent in node.parents:
            if parent is not None and parent not in reached:
                reached.add(parent)
                stack.append(parent)
    return reached


def _between(targets: Sequence[TapeNode], sources: set[TapeNode]) -> set[TapeNode | None]:
    """The nodes on a path from a source to a target."""
    needed: set[TapeNode | None] = set()
    for node in sorted(ancestors(targets), key=_SERIAL, reverse=True):
        if node in sources or not needed.isdisjoint(node.parents):
            needed.add(node)
    return needed


def _patched(base: Tensor, patch: Patch) -> Value:
    return overwrite(patch.op, base, list(map(to_value, patch.operands)), patch.params, [base])


def _fit(gradient: Tensor, node: TapeNode, here: Device | None) -> Tensor:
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


def is_summed(x: object) -> bool:
    """Whether this is a gradient that the components have been summed for."""
    return (note := note_on(x)) is not None and note.is_summed


def _is_plain(node: TapeNode) -> bool:
    return node.device is not None and node.device._width == 1


def pull_back(
    ends: Ends, sources: Sequence[Tensor], nodes: Sequence[TapeNode | None], cotangents: Vector, release: bool
) -> list[Tensor | None]:
    """`backpropagate`, to `sources`, whose `nodes` are given too.

    If the targets are parallel, each component has a loss of its own. Plain variables, and what was computed from them
    on plain devices, then count as lying there, so that each component keeps its own gradient, as for a replica.
    """
    parallel: Any = ends[0][1].device
    if parallel._width == 1 or any(value.device is not parallel for _, value in ends):
        return backpropagate(ends, nodes, cotangents, release=release)
    variables = [node for node, x in zip(nodes, sources, strict=True) if node and isinstance(x, Variable)]
    targets = [node for node, _ in ends if node is not None]
    moved = dict.fromkeys(filter(_is_plain, variables))
    for node in sorted(ancestors(targets), key=_SERIAL, reverse=True) if moved else ():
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
