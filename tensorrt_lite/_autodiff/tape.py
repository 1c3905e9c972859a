"""The gradient tape."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, final

from tensorrt_lite._autodiff.backward import backpropagate
from tensorrt_lite._autodiff.ledger import Ledger, Node, Page, Recording
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.suggest import choices
from tensorrt_lite._core.scope import close_scope, open_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.variable import Variable
from tensorrt_lite._ops.views import note_watched
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, NoGradientError, ShapeError, StateError

_UNCONNECTED = ("raise", "zero", "none")


@final
class GradientTape:
    """Records the ops of a `with` block that use trainable variables or watched tensors.

    A tape gives one gradient and then frees what it saved, unless it is `persistent`. A gradient that is
    taken inside another tape's block, or inside a persistent tape's own, can be differentiated in turn.
    """

    def __init__(self, persistent: bool = False, *, watch_accessed_variables: bool = True) -> None:
        self._ledger = Ledger(watches_variables=watch_accessed_variables)
        self._persistent = persistent
        self._is_open = False
        self._watched: dict[int, tuple[Tensor, Node]] = {}
        self._ledger.release_with(self)

    def __repr__(self) -> str:
        return f"GradientTape(persistent={self._persistent})"

    def __enter__(self) -> Self:
        if self._is_open:
            raise StateError("This tape is already recording. To nest tapes, make a second one.")
        self._check_not_spent()
        open_scope(self, interpreter=Recording(self._ledger, peek_scope().interpreter))
        self._is_open = self._ledger.is_recording = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        close_scope(self, unwinding=kind is not None)
        self._is_open = self._ledger.is_recording = False

    def _check_not_spent(self) -> None:
        if self._ledger.page.is_over:
            raise StateError("This tape has given its one gradient. Use GradientTape(persistent=True) for more.")

    def watch(self, tensors: Any) -> None:
        """Record, from now on, the ops that use these tensors or variables. Any nest of them will do."""
        for tensor in _tensors("watch", tensors)[0]:
            if not dtypes.is_differentiable(tensor.dtype):
                continue  # `gradient` explains this, or gives zeros if asked to.
            if isinstance(tensor, Variable):
                self._ledger.watch_variable(tensor._cell)
            else:
                self._watched[id(tensor)] = tensor, self._ledger.watch(tensor._value)
                note_watched(tensor)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """A `with` block that this tape does not record. Other tapes go on."""
        if not self._ledger.is_recording:
            raise StateError("stop_recording: this tape is not recording.")
        self._ledger.is_recording = False
        try:
            yield
        finally:
            self._ledger.is_recording = self._is_open and not self._ledger.page.is_over

    def reset(self) -> None:
        """Forget all that was recorded and watched."""
        ledger = self._ledger
        records = ledger.is_recording or (self._is_open and ledger.page.is_over)
        ledger.release()
        ledger.page, ledger.is_recording = Page(), records
        ledger.release_with(self)
        self._watched.clear()

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "raise"
    ) -> Any:
        """The gradient of the sum of `target` with respect to each source, nested as `sources` is.

        `output_gradients`, nested as `target` is, weights the sum. For a source that the target does not
        depend on, `unconnected_gradients` chooses between an error, "zero" and "none".
        """
        if unconnected_gradients not in _UNCONNECTED:
            raise ArgumentError(
                f"unconnected_gradients cannot be {unconnected_gradients!r}. "
                f"{choices(unconnected_gradients, _UNCONNECTED)}"
            )
        self._check_not_spent()
        targets, target_structure = _tensors("target", target)
        if not targets:
            raise ArgumentTypeError(f"gradient: expected a tensor as the target, got {target!r}.")
        leaves, structure = _tensors("sources", sources)
        seeds = self._seeds(targets, target_structure, output_gradients)
        nodes = [self._node_of(source) for source in leaves]
        if self._persistent:
            gradients = backpropagate(seeds, nodes, release=False)
        else:
            self._ledger.is_recording = False
            try:
                gradients = backpropagate(seeds, nodes, release=True)
            finally:
                self._ledger.release()
                self._watched.clear()
        for position, source in enumerate(leaves):
            if gradients[position] is None and unconnected_gradients == "zero":
                gradients[position] = full(source.shape, 0, dtype=source.dtype, device=source.device)
            elif gradients[position] is None and unconnected_gradients == "raise":
                name = tree.leaf_paths(structure, "sources")[position]
                raise NoGradientError(
                    f"The target has no gradient with respect to {name} ({describe(source)}): "
                    f"{self._why_unconnected(source, nodes[position], targets)}. "
                    "If that is expected, pass unconnected_gradients='zero' or 'none'."
                )
        return tree.unflatten(structure, gradients)

    def _node_of(self, tensor: Tensor) -> Node | None:
        if isinstance(tensor, Variable):
            return self._ledger.variables.get(tensor._cell)
        watched = self._watched.get(id(tensor))
        return watched[1] if watched else self._ledger.node_of(tensor._value)

    def _seeds(
        self, targets: Sequence[Tensor], structure: tree.Structure, given: Any
    ) -> list[tuple[Node, Value, Tensor]]:
        weights = None if given is None else tree.flatten_like(structure, given, "output_gradients")
        seeds = []
        for position, target in enumerate(targets):
            value = target._value
            node = self._node_of(target) if isinstance(target, Variable) else self._ledger.node_of(value)
            if weights is None:
                seed = node and full(target.shape, 1, dtype=target.dtype, device=target.device)
            else:
                seed = as_gradient("output_gradients", weights[position], target)
            if node is not None and seed is not None:
                seeds.append((node, value, seed))
        return seeds

    def _why_unconnected(self, source: Tensor, node: Node | None, targets: Sequence[Tensor]) -> str:
        if not dtypes.is_differentiable(source.dtype):
            return f"its dtype is {source.dtype}, and only floats and complex numbers have gradients"
        if not any(dtypes.is_differentiable(target.dtype) for target in targets):
            return f"the target's dtype is {targets[0].dtype}, and only floats and complex numbers have gradients"
        if node is None and not isinstance(source, Variable):
            return "it was not watched. Call tape.watch on it before it is used"
        if node is None and isinstance(source, Variable):
            if source.trainable and self._ledger.watches_variables:
                return "the variable was not read inside the tape's block"
            return "the variable was not watched (only trainable ones are by default). Call tape.watch on it"
        cuts = "; ".join(f"{how} at {site}" for how, site in self._ledger.page.cuts.items())
        return "no recorded op leads from it to the target" + (f". The path may be cut by {cuts}" if cuts else "")


def _tensors(name: str, nest: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(nest)
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise ArgumentTypeError(
                f"{tree.leaf_paths(structure, name)[position]}: expected a tensor or a variable, got "
                f"{type(leaf).__name__}. Make it one with asarray before computing with it."
            )
    return leaves, structure


def as_gradient(name: str, given: Any, like: Any) -> Tensor:
    """Check a gradient that the user supplies for `like`."""
    if given is None:
        raise ArgumentError(f"{name}: expected a gradient for {describe(like)}, got None.")
    gradient = wrap(given._value) if isinstance(given, Tensor) else asarray(given, device=like.device)
    if gradient.shape != like.shape:
        raise ShapeError(f"{name}: expected a gradient of shape {like.shape}, got {gradient.shape}.")
    if gradient.dtype.kind == "c" and like.dtype.kind != "c":
        raise DTypeError(f"{name}: expected a real gradient for {describe(like)}, got {gradient.dtype}.")
    return gradient
