"""Writes to handles, and the views through which they travel as they do in NumPy.

A view remembers its parent and how it was taken. A write becomes a new value of the root, from which every
live view is taken again. Ops know nothing of this, so tapes and traces see ordinary pure ops.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from tensorrt_lite._base.callsite import CallSite, mark
from tensorrt_lite._base.layout import Layout, Window
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape, Spec
from tensorrt_lite._core import overwriting
from tensorrt_lite._core.dispatch import apply_placed, copy_value
from tensorrt_lite._core.op import BROADCASTS, LINEAR, REGISTRY, Op, Params, example
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._core.value import Value
from tensorrt_lite.errors import ArgumentError, GradientCutError


class Change(NamedTuple):
    """A handle's new value: `op` on the operands, after the old value if `is_partial`. With no op, the operand."""

    op: Op | None
    operands: Sequence[Value]
    params: Params
    is_partial: bool = True


# Given the parent's shape, the view's new value and the view's params: how the parent changes.
Put: TypeAlias = Callable[[Shape, Value, Params], Change]

# Threads that write to different parts of one tensor take turns, or one of the writes would be lost.
_LOCKS = [new_lock() for _ in range(31)]
_first_view = new_lock()

# The same numbers in a buffer of their own, so that the one beneath a slice is free to be overwritten.
COMPACT = Op(
    "compact",
    infer=lambda x: Spec(x.shape, x.dtype),
    kernel=lambda xp, x: x.copy(),
    vjp=[lambda g: g],
    jvp=LINEAR,
    batch=BROADCASTS,
    examples=[example((2, 3))],
)


class _Views(dict[int, "weakref.ref[Tensor]"]):
    """A handle's live views, by their ids."""

    # Whether a part of the handle has been written to, as will probably happen again.
    is_filled = False
    # Another object after each write to a root, and None during one.
    epoch: object = 0


class Origin(NamedTuple):
    parent: Tensor
    op: Op
    params: Params
    put: Put | None
    # Where NumPy would keep the elements, which decides whether a later reshape is a view or a copy.
    layout: Layout | None
    # The op's inputs after the parent, such as a position that is only known as a tensor.
    operands: tuple[Value, ...] = ()


def origin_of(tensor: Tensor) -> Origin | None:
    return getattr(tensor, "_origin", None)


def as_view(parent: TensorLike, view: Tensor, op: Op, params: Params, put: Put | None) -> Tensor:
    """Tie `view`, which `op` took, to `parent`. With no `put` it is read-only."""
    # What is taken from host data or from a scalar is taken from a copy.
    if not isinstance(parent, Tensor) or parent.device is None or acts_as_scalar(parent):
        return view
    layout = None
    if op.view is not None and origin_of(parent) is not None:
        layout = op.view(layout_of(parent), **params)
        if layout is None:
            return view
    return tie(view, Origin(parent, op, params, put, layout))


def _views_of(tensor: Tensor) -> _Views:
    if not hasattr(tensor, "_views"):
        with _first_view:
            tensor._views = getattr(tensor, "_views", _Views())  # type: ignore[attr-defined]
    return tensor._views  # type: ignore[attr-defined, no-any-return]


def write_lock(tensor: Tensor) -> AbstractContextManager[Any]:
    """Hold this from reading `tensor` to writing it, if the write puts back elements that it does not change."""
    return _LOCKS[id(root_of(tensor)) % len(_LOCKS)]


def up_to_date(parent: Tensor, take: Callable[[], Tensor]) -> Tensor:
    """The view that `take` ties to `parent`. One that missed another thread's write would later undo it."""
    views = _views_of(root_of(parent))
    epoch, view = views.epoch, take()
    if epoch is not None and views.epoch is epoch:
        return view
    with write_lock(parent):
        return take()


def tie(view: Tensor, origin: Origin) -> Tensor:
    handle: Any = view
    if type(origin.parent) is not Tensor:  # A variable gives snapshots.
        handle._taken_at = mark(1)
        return view
    handle._origin = origin
    views, key = _views_of(origin.parent), id(view)
    # A callback in Python would swallow a Ctrl-C that landed in it.
    views[key] = weakref.ref(view, functools.partial(views.pop, key))
    return view


def check_not_chained(tensor: Tensor) -> None:
    """Refuse `v[0][1] = 5`, whose target begins with the very expression that took a snapshot of a variable."""
    taken: Any = getattr(root_of(tensor), "_taken_at", None)
    if taken is None or isinstance(here := mark(1), CallSite) or here[0] is not taken[0] or here[1] == taken[1]:
        return
    spans = list(here[0].co_positions())
    # An instruction has two bytes, and its span is two lines and two columns.
    start, start_here = spans[taken[1] // 2][::2], spans[here[1] // 2][::2]
    if start == start_here and None not in start:
        raise ArgumentError(
            "This write would be lost, since a part of a Variable is a snapshot. Write to the variable with one "
            "index, as in v[0, 1] = 5, or use assign."
        )


def layout_of(tensor: Tensor) -> Layout:
    origin = origin_of(tensor)
    if origin is not None and origin.layout is not None:
        return origin.layout
    if origin is None or origin.op.view is None:
        return Layout.dense(tensor.shape)
    return origin.op.view(Layout.dense(origin.parent.shape), **origin.params)  # type: ignore[no-any-return]


def root_of(tensor: Tensor) -> Tensor:
    while (origin := origin_of(tensor)) is not None:
        tensor = origin.parent
    return tensor


def as_array(tensor: Tensor) -> Tensor:
    """Make `+=` write to this tensor even if it has no axes, as with an array of NumPy's."""
    if not tensor.shape:
        tensor._is_array = True  # type: ignore[attr-defined]
    return tensor


def acts_as_scalar(tensor: Tensor) -> bool:
    return not tensor.shape and not hasattr(tensor, "_is_array") and origin_of(tensor) is None


def note_watched(tensor: Tensor) -> None:
    """A tape follows this tensor's own value, whether or not it follows what the tensor is a view of."""
    if origin_of(tensor) is not None:
        tensor._is_watched = True  # type: ignore[attr-defined]


def _family(root: Tensor) -> list[Tensor]:
    """`root` and its live views, each after its parent."""
    members = [root]
    for parent in members:
        references = list(getattr(parent, "_views", {}).values())
        members += [view for reference in references if (view := reference()) is not None]
    return members


def prepare_write(tensor: Tensor) -> None:
    """Call this before computing a new value for `tensor` from its old one.

    It makes the root's value depend on its watched views, whose gradient would else be cut when they are
    taken again.
    """
    interpreter = peek_scope().interpreter
    if interpreter.recorders == ():
        return
    watched = [(view, view._value) for view in _family(root_of(tensor)) if getattr(view, "_is_watched", False)]
    for view, value in watched:
        if interpreter.is_differentiating(value):
            try:
                write(view, value)
            except ArgumentError:
                raise GradientCutError(
                    "This write would cut the gradient of a watched, read-only view of the same tensor. "
                    "Watch a .copy() of the view instead."
                ) from None
        view._is_watched = False  # type: ignore[attr-defined]


def detached(part: Value, source: Tensor) -> Value:
    """A slice of `source`. A small one of a tensor that is being filled is copied, so as not to hold its buffer."""
    root = root_of(source)
    if not getattr(getattr(root, "_views", None), "is_filled", False) or 4 * part.data.size > root.size:
        return part
    return apply_placed(COMPACT, [part], {}, root.device if part.device is None else part.device)[0]


def check_writable(tensor: Tensor) -> None:
    while (origin := origin_of(tensor)) is not None:
        if origin.put is None:
            raise ArgumentError(f"The result of {origin.op.name} is a read-only view. Write to its .copy().")
        tensor = origin.parent


def place_in_root(tensor: Tensor) -> Layout | None:
    """Where the elements lie in a dense root, if strides can tell."""
    view = tensor
    while (origin := origin_of(view)) is not None:
        if origin.op.view is None:
            return None
        view = origin.parent
    return layout_of(tensor)


def write(tensor: Tensor, value: Value) -> None:
    """Give `tensor` a value of its own shape and dtype that no other handle holds."""
    modify(tensor, Change(None, [value], {}, is_partial=False))


def modify(tensor: Tensor, change: Change) -> None:
    """Carry a change of `tensor` to its root, and from there to every live view."""
    check_writable(tensor)
    root = root_of(tensor)
    with write_lock(root):
        views = _views_of(root)
        try:
            views.epoch = None
            _carry(tensor, root, change)
        finally:
            views.epoch = object()


def _carry(tensor: Tensor, root: Tensor, change: Change) -> None:
    family = _family(root)
    if tensor is not root and (direct := _on_the_root(tensor, root, change)) is not None:
        tensor, change = root, direct
    while True:
        op, operands, params, is_partial = change
        if op is None:
            (value,) = operands
        elif is_partial:
            _views_of(root).is_filled = root.size >= overwriting.MIN_REUSED_SIZE
            value = overwriting.overwrite(op, tensor, operands, params, family)
        else:
            (value,) = apply_placed(op, operands, params, tensor.device)
        if (origin := origin_of(tensor)) is None:
            break
        tensor, change = origin.parent, origin.put(origin.parent.shape, value, origin.params)  # type: ignore[misc]
    _rebind(family, value if value.device is root.device else copy_value(value, root.device))


def _on_the_root(view: Tensor, root: Tensor, change: Change) -> Change | None:
    """A write to a window of a view as one to a window of the root, which leaves the views between alone."""
    update, layout = REGISTRY["update_slice"], place_in_root(view)
    if layout is None or change.op not in (None, update):
        return None
    window: Window | None = change.params.get("window")
    layout = layout if window is None else layout.slice(window)
    if layout is None or not 0 < math.prod(layout.shape) < root.size or (found := layout.as_window(root.shape)) is None:
        return None
    (new,), (window, order) = change.operands, found
    steps: list[tuple[str, Params]] = []
    if new.shape and list(order) != sorted(order):
        steps += [("reshape", {"shape": layout.squeeze().shape}), ("permute_dims", {"order": order})]
    if new.shape:
        steps.append(("reshape", {"shape": tuple(count for _, count, _ in window)}))
    for name, params in steps:
        (new,) = apply_placed(REGISTRY[name], [new], params, root.device)
    return Change(update, [new], {"window": window})


def _rebind(family: Sequence[Tensor], value: Value) -> None:
    # Every op comes first, so that an error leaves all handles as they were.
    values, scope = {id(family[0]): value}, peek_scope()
    for view in family[1:]:
        parent, op, params, _, _, operands = view._origin  # type: ignore[attr-defined]
        (taken,) = apply_placed(op, [values[id(parent)], *operands], params, view.device)
        # A tape may keep the view's value, which then must not hold the root's buffer.
        values[id(view)] = detached(taken, parent) if taken.marks and op.name == "slice" else taken
    for handle in family:
        scope.interpreter.note_write(handle)
        handle._value = values[id(handle)]
