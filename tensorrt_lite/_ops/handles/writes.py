"""Writes by way of ops: a change of a view becomes a new value of its root."""

import math

from tensorrt_lite._base.layout import Layout, Window
from tensorrt_lite._core import overwriting
from tensorrt_lite._core.dispatch import apply_placed, copy_value
from tensorrt_lite._core.op import REGISTRY, Params
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles.views import (
    Change,
    Store,
    changed,
    family_of,
    head_of,
    is_snapshot,
    is_unwatched,
    layout_of,
    note_taken,
    origin_of,
    root_of,
    settled_family,
    write_lock,
    writing,
)
from tensorrt_lite.errors import ArgumentError, GradientCutError


def prepare_write(tensor: Tensor) -> None:
    """Call this before computing a new value for `tensor` from its old one.

    It makes the root's value depend on its watched views, whose gradient would else be cut when they are
    taken again. It also brings a snapshot up to date, which would else undo what has been written since.
    """
    if type(tensor) is not Tensor and isinstance(tensor, Store):
        tensor._expect_write()
    interpreter, head = peek_scope().interpreter, head_of(tensor)
    if head.device is None and head._origin is None:
        # A trace's stand-in for an array lies nowhere until it is written to.
        interpreter.note_write(head)
        head._value = copy_value(head._value)
    if (views := getattr(head, "_views", None)) is None:
        return
    if interpreter.recorders != ():
        for view, value in [(x, x._value) for x in views.settled() if getattr(x, "_is_watched", False)]:
            if interpreter.is_differentiating(value):
                _pass_to_root(view, value)
            view._is_watched = False
    if origin_of(head) is not None:
        with write_lock(head):
            views.suspend()


def _pass_to_root(watched: Tensor, value: Value) -> None:
    try:
        if not is_snapshot(watched):
            return write(watched, value)
    except ArgumentError:
        pass
    raise GradientCutError(
        "This write would cut the gradient of a watched view of the same tensor, which is read-only or a part of a "
        "variable. Watch a .copy() of the view instead."
    )


def check_writable(tensor: Tensor) -> None:
    while (origin := origin_of(tensor)) is not None:
        if origin.put is None:
            raise ArgumentError(f"The result of {origin.op.name} is a read-only view. Write to its .copy().")
        tensor = origin.parent


def place_in_root(tensor: Tensor) -> Layout | None:
    """Where the elements lie in a packed root, if strides can tell."""
    view = tensor
    while (origin := origin_of(view)) is not None:
        if origin.op.view is None:
            return None
        view = origin.parent
    return layout_of(tensor) if view._strides is None or layout_of(view).is_packed else None


def write(tensor: Tensor, value: Value) -> None:
    """Give `tensor` a value of its own shape and dtype that no other handle holds."""
    modify(tensor, Change(None, [value], {}, is_partial=False))


def modify(tensor: Tensor, change: Change) -> None:
    """Carry a change of `tensor` to its root, and from there to every live view."""
    check_writable(tensor)
    root, head = root_of(tensor), head_of(tensor)
    writing(root, _carry, tensor, root, head, change)


def _carry(tensor: Tensor, root: Tensor, head: Tensor, change: Change) -> None:
    settled_family(head)
    views = family_of(head)
    if tensor is not root and (direct := _on_the_root(tensor, root, change)) is not None:
        tensor, change = root, direct
    if head is root:
        views.expect_write()
    else:
        views.suspend()
    while True:
        if change.is_partial and (type(root) is not Tensor or not is_unwatched(root.device)):
            family_of(root).is_filled = root.size >= overwriting.MIN_REUSED_SIZE
        if isinstance(tensor, Store):
            views.suspend()
            tensor._carry_out(change)
            if head is not root:
                note_taken(head)
            return
        # Waking it adds to the family.
        tensor._value  # noqa: B018
        family = [root, *views.settled()] if head is root else views.settled()
        value = (root._changed if isinstance(root, Store) else changed)(tensor, change, family)
        if (origin := origin_of(tensor)) is None:
            value = value if value.device is root.device else copy_value(value, root.device)
            peek_scope().interpreter.note_write(root)
            views.suspend()
            root._value = value
            return
        tensor, change = origin.parent, origin.put(origin.parent.shape, value, origin.params)  # type: ignore[misc]


def _on_the_root(view: Tensor, root: Tensor, change: Change) -> Change | None:
    """A write to a window of a view as one to a window of the root, which leaves the views between alone."""
    update, layout = REGISTRY["update_slice"], place_in_root(view)
    if layout is None or change.op not in (None, update):
        return None
    window: Window | None = change.params.get("window")
    layout = layout if window is None else layout.slice(window)
    if (
        layout is None
        or not 0 < math.prod(layout.shape) < root.size
        or (found := layout.as_window(layout_of(root))) is None
    ):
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
