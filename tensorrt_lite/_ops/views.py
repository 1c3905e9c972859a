"""Writes to handles, and the views through which they travel as they do in NumPy.

A view remembers its parent and how it was taken. A write becomes a new value of the root, from which every
live view is taken again. Ops know nothing of this, so tapes and traces see ordinary pure ops.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tensorrt_lite._base.layout import Layout
from tensorrt_lite._core.dispatch import apply_placed, copy_value
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._core.value import Value
from tensorrt_lite.errors import ArgumentError, GradientCutError

# Given the parent's value, the view's new value and the view's params: the op that gives the parent's new one.
Put: TypeAlias = Callable[[Value, Value, Params], tuple[Op, list[Value], Params]]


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
    # What is taken from a variable, from host data or from a scalar is taken from a copy.
    if type(parent) is not Tensor or parent.device is None or acts_as_scalar(parent):
        return view
    layout = None
    if op.view is not None and origin_of(parent) is not None:
        layout = op.view(layout_of(parent), **params)
        if layout is None:
            return view
    return tie(view, Origin(parent, op, params, put, layout))


def tie(view: Tensor, origin: Origin) -> Tensor:
    handle: Any = view
    handle._origin, parent = origin, origin.parent
    views = getattr(parent, "_views", None)
    if views is None:
        views = parent._views = {}  # type: ignore[attr-defined]
    key = id(view)
    # A callback in Python would swallow a Ctrl-C that landed in it.
    views[key] = weakref.ref(view, functools.partial(views.pop, key))
    return view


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
    family, values = _family(tensor), {id(tensor): value}
    for view in family[1:]:
        parent, op, params, _, _, operands = view._origin  # type: ignore[attr-defined]
        (values[id(view)],) = apply_placed(op, [values[id(parent)], *operands], params, view.device)
    interpreter = peek_scope().interpreter
    for handle in family:
        interpreter.note_write(handle)
        handle._value = values[id(handle)]
