"""The gradient tape."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, final

from tensorrt_lite._autodiff.arguments import as_gradient, check_unconnected, ones_for, tensors_in
from tensorrt_lite._autodiff.backward import Ends, backpropagate, pull_back
from tensorrt_lite._autodiff.jacobians import jacobian_blocks, row_jacobian
from tensorrt_lite._autodiff.labels import labelled, note_sources
from tensorrt_lite._autodiff.levels import Tag
from tensorrt_lite._autodiff.reverse import Reverse, Tape, TapeNode
from tensorrt_lite._autodiff.watching import watch_all, watch_slices
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.scope import ScopeBlock, open_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite.errors import ArgumentTypeError, NoGradientError, ShapeError, StateError


@final
class GradientTape(ScopeBlock):
    """Records the ops of a `with` block that use trainable variables or watched tensors.

    A tape gives one gradient and then frees what it saved, unless it is `persistent`. A gradient that is
    taken inside another tape's block, or inside a persistent tape's own, can be differentiated in turn.
    """

    @entry_point
    def __init__(self, persistent: bool = False, *, watch_accessed_variables: bool = True) -> None:
        self._tape = Tape(watches_variables=watch_accessed_variables, is_persistent=persistent)
        self._is_open = False
        self._watched: dict[int, tuple[Tensor, TapeNode]] = {}
        self._tape.release_with(self)

    def __repr__(self) -> str:
        return f"GradientTape(persistent={self._tape.is_persistent})"

    @entry_point
    def __enter__(self) -> Self:
        if self._is_open:
            raise StateError("This tape is already recording. To nest tapes, make a second one.")
        self._check_not_spent()
        self._watch_slices()
        open_scope(self, interpreter=Reverse(self._tape, peek_scope().interpreter))
        self._is_open = self._tape.is_recording = True
        return self

    def _watch_slices(self) -> None:
        if self._tape.watches_variables:
            watch_slices(self._tape, lambda x: x.trainable and dtypes.is_differentiable(x.dtype), self._watched)

    def _closed(self) -> None:
        self._is_open = self._tape.is_recording = False

    def _check_not_spent(self) -> None:
        if self._tape.tag.is_over:
            raise StateError("This tape has given its one gradient. Use GradientTape(persistent=True) for more.")

    @entry_point
    def watch(self, tensors: Any) -> None:
        """Record, from now on, the ops that use these tensors or variables. Any pytree of them will do."""
        watch_all(self._tape, tensors_in("watch", tensors)[0], self._watched)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """A `with` block that this tape does not record. Other tapes go on."""
        if not self._tape.is_recording:
            raise StateError("stop_recording: this tape is not recording.")
        self._tape.is_recording = False
        try:
            yield
        finally:
            self._tape.is_recording = self._is_open and not self._tape.tag.is_over

    @entry_point
    def reset(self) -> None:
        """Forget all that was recorded and watched."""
        tape = self._tape
        records = tape.is_recording or (self._is_open and tape.tag.is_over)
        tape.release()
        tape.tag, tape.is_recording, tape.has_given_gradient = Tag(), records, False
        tape.release_with(self)
        self._watched.clear()
        if records:
            self._watch_slices()

    @entry_point
    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "raise"
    ) -> Any:
        """The gradient of the sum of `target` with respect to each source, nested as `sources` is.

        `output_gradients`, nested as `target` is, weights the sum. For a source that the target does not
        depend on, `unconnected_gradients` chooses between an error, "zero" and "none".
        """
        check_unconnected(unconnected_gradients)
        targets, target_structure = self._targets(target)
        leaves, structure = tensors_in("sources", sources)
        if output_gradients is None:
            weights = [ones_for(y._value) for y in targets]
        else:
            given = zip(tree.flatten_like(target_structure, output_gradients, "output_gradients"), targets, strict=True)
            weights = [as_gradient("output_gradients", weight, y) for weight, y in given]
        nodes = [self._node_of(source) for source in leaves]
        try:
            gradients = pull_back(self._ends(targets), leaves, nodes, weights, release=not self._tape.is_persistent)
        finally:
            self._spend()
        for position, (source, node) in enumerate(zip(leaves, nodes, strict=True)):
            if gradients[position] is None:
                name = tree.leaf_paths(structure, "sources")[position] if unconnected_gradients == "raise" else ""
                gradients[position] = self._missing(unconnected_gradients, source.shape, name, source, node, targets)
        note_sources(gradients, leaves)
        return tree.unflatten(labelled(structure, leaves), gradients)

    @entry_point
    def jacobian(
        self, target: Any, sources: Any, unconnected_gradients: str = "raise", *, holomorphic: bool = False
    ) -> Any:
        """The derivative of each element of `target` by each of a source, of shape `target.shape + source.shape`.

        The result is nested as `target` is, and within that as `sources` is. A complex source needs `holomorphic`,
        the promise that the target has a complex derivative.
        """
        check_unconnected(unconnected_gradients)
        targets, target_structure = self._targets(target)
        leaves, structure = tensors_in("sources", sources)
        names, nodes = tree.leaf_paths(structure, "sources"), [self._node_of(source) for source in leaves]
        try:
            ends = self._ends(targets)
            pullback = functools.partial(backpropagate, ends, nodes)
            blocks = jacobian_blocks(pullback, targets, leaves, holomorphic, ends)
        finally:
            self._spend()
        for y, row in zip(targets, blocks, strict=True):
            for position, (name, x, node) in enumerate(zip(names, leaves, nodes, strict=True)):
                if row[position] is None:
                    row[position] = self._missing(unconnected_gradients, y.shape + x.shape, name, x, node, [y])
        return tree.unflatten(target_structure, [tree.unflatten(structure, row) for row in blocks])

    @entry_point
    def batch_jacobian(
        self, target: Tensor, source: Tensor, unconnected_gradients: str = "raise", *, holomorphic: bool = False
    ) -> Any:
        """The Jacobian of `target[i]` by `source[i]` for each `i`, of shape `target.shape + source.shape[1:]`.

        It is quick if no row depends on another. If one does, each takes a pass of its own, which a trace refuses.
        """
        check_unconnected(unconnected_gradients)
        self._check_not_spent()
        if not isinstance(target, Tensor) or not isinstance(source, Tensor):
            raise ArgumentTypeError("batch_jacobian: expected one tensor as the target and one as the source.")
        if not target.shape or target.shape[:1] != source.shape[:1]:
            raise ShapeError(
                f"batch_jacobian: expected one batch as the first axis of both, got {target.shape} and {source.shape}."
            )
        node = self._node_of(source)
        try:
            pullback = functools.partial(backpropagate, self._ends([target]), [node])
            result = row_jacobian(pullback, target, source, holomorphic)
        finally:
            self._spend()
        if result is None:
            shape = target.shape + source.shape[1:]
            return self._missing(unconnected_gradients, shape, "the source", source, node, [target])
        return result

    def _targets(self, target: Any) -> tuple[list[Tensor], tree.Structure]:
        self._check_not_spent()
        targets, structure = tensors_in("target", target)
        if not targets:
            raise ArgumentTypeError(f"Expected a tensor as the target, got {target!r}.")
        return targets, structure

    def _ends(self, targets: Sequence[Tensor]) -> Ends:
        """The tape's one gradient begins with this, and ends with `_spend`."""
        tape, ends = self._tape, []
        for y in targets:
            if isinstance(y, Variable):
                ends.append((tape.assigned_to(y._cell, peek_scope().interpreter) or self._node_of(y), y._value))
            else:
                ends.append((tape.mark_on(value := y._value), value))
        tape.is_recording &= tape.is_persistent
        return ends

    def _spend(self) -> None:
        self._tape.has_given_gradient = True
        if not self._tape.is_persistent:
            self._tape.release()
            self._watched.clear()

    def _missing(
        self, choice: str, shape: Shape, name: str, source: Tensor, node: TapeNode | None, targets: Sequence[Tensor]
    ) -> Tensor | None:
        if choice == "raise":
            raise NoGradientError(
                f"The target has no gradient with respect to {name} ({describe(source)}): "
                f"{self._why_unconnected(source, node, targets)}. "
                "If that is expected, pass unconnected_gradients='zero' or 'none'."
            )
        return full(shape, 0, dtype=source.dtype, device=source.device) if choice == "zero" else None

    def _node_of(self, tensor: Tensor) -> TapeNode | None:
        if isinstance(tensor, Variable):
            return self._tape.variables.get(tensor._cell)
        watched = self._watched.get(id(tensor))
        return watched[1] if watched else self._tape.mark_on(tensor._value)

    def _why_unconnected(self, source: Tensor, node: TapeNode | None, targets: Sequence[Tensor]) -> str:
        if not dtypes.is_differentiable(source.dtype):
            return f"its dtype is {source.dtype}, and only floats and complex numbers have gradients"
        if not any(dtypes.is_differentiable(target.dtype) for target in targets):
            return f"the target's dtype is {targets[0].dtype}, and only floats and complex numbers have gradients"
        if node is not None:
            return f"no recorded op leads from it to the target{self._tape.tag.possible_cuts()}"
        if not isinstance(source, Variable):
            return "it was not watched. Call tape.watch on it before it is used"
        if source.trainable and self._tape.watches_variables:
            return "the variable was not read inside the tape's block"
        return "the variable was not watched (only trainable ones are by default). Call tape.watch on it"
