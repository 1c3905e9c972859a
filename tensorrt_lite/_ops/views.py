"""Writes to handles, and the views through which they travel as they do in NumPy.

A view remembers its parent and how it was taken. A write becomes a new value of the root, from which every
live view is taken again. Ops know nothing of this, so tapes and traces see ordinary pure ops.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tensorrt_lite._base.layout import Layout
from tensorrt_lite._core.dispatch import apply_placed, copy_value
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._core.value import Value
from tensorrt_lite.errors import ArgumentError

# Given the parent's value, the view's new value and the view's params: the op that gives the parent's new one.
Put: TypeAlias = Callable[[Value, Value, Params], tuple[Op, list[Value], Params]]


class Origin(NamedTuple):
    parent: Tensor
    op: Op
    params: Params
    put: Put | None
    # Where NumPy would keep the elements, which decides whether a later reshape is a view or a copy.
    layout: Layout | None


def origin_of(tensor: Tensor) -> Origin | None:
    return getattr(tensor, "_origin", None)


def as_view(parent: TensorLike, view: Tensor, op: Op, params: Params, put: Put | None) -> Tensor:
    """Tie `view`, which `op` took, to `parent`. With no `put` it is read-only."""
    if type(parent) is not Tensor:
        return view
    layout = None
    if op.view is not None and (origin := origin_of(parent)) is not None:
        layout = op.view(_layout(parent, origin), **params)
        if layout is None:
            return view
    handle: Any = view
    handle._origin = Origin(parent, op, params, put, layout)
    views = getattr(parent, "_views", None)
    if views is None:
        views = parent._views = {}  # type: ignore[attr-defined]
    key = id(view)
    views[key] = weakref.ref(view, lambda _: views.pop(key, None))
    return view


def _layout(view: Tensor, origin: Origin) -> Layout:
    if origin.layout is not None:
        return origin.layout
    if origin.op.view is None:
        return Layout.dense(view.shape)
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


def write(tensor: Tensor, value: Value) -> None:
    """Give `tensor` a value of its own shape and dtype that no other handle holds."""
    while (origin := origin_of(tensor)) is not None:
        if origin.put is None:
            raise ArgumentError(f"The result of {origin.op.name} is a read-only view. Write to its .copy().")
        tensor = origin.parent
        op, inputs, params = origin.put(tensor._value, value, origin.params)
        (value,) = apply_placed(op, inputs, params, tensor.device)
    if value.device is not tensor.device:
        value = copy_value(value, tensor.device)
    # Every op comes first, so that an error leaves all handles as they were.
    updates = [(tensor, value)]
    for parent, parent_value in updates:
        for reference in list(getattr(parent, "_views", {}).values()):
            if (view := reference()) is not None:
                _, op, params, _, _ = view._origin
                updates.append((view, apply_placed(op, [parent_value], params, view.device)[0]))
    interpreter = peek_scope().interpreter
    for handle, new_value in updates:
        interpreter.note_write(handle)
        handle._value = new_value
