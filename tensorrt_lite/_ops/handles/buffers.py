"""Tensors as bare NumPy arrays, which is how the shortcut reads and writes them.

A tensor on the CPU may show its array beside its value, or have no value yet. While no value of a tensor or of its
views has been handed out, their buffer is private: they are NumPy's views of each other, and a write needs nothing but
NumPy. Whatever else touches them first `settle`s the buffer, which gives each handle the value and the origin that
`views.py` would have given it.
"""

import sys
import weakref
from typing import Any, final

import numpy as np
from numpy import ndarray

from tensorrt_lite._base.layout import Layout, Strides, is_reshaped, steps_between
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._core.dispatch import MIN_REUSED_SIZE, kept
from tensorrt_lite._core.eager import unfinished
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, handover, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles import views
from tensorrt_lite._ops.handles.views import Origin
from tensorrt_lite._runtime.executor import Pending
from tensorrt_lite._runtime.ownership import is_exclusive

_MIN_SWEPT = 128
# Nothing is waited for under these, so no two threads can hold each other up for good.
_LOCKS = [new_lock() for _ in range(31)]


@final
class Buffer:
    """The handles whose arrays are views of one another, each after its parent.

    Until it is settled, the `_origin` of a view that the shortcut took is only its parent. Write under `lock`.
    """

    __slots__ = ("is_private", "lock", "members", "sweep_at")

    def __init__(self, head: Tensor, *, is_private: bool) -> None:
        self.is_private = is_private
        self.lock = _LOCKS[id(head) % len(_LOCKS)]
        self.members: Any = [weakref.ref(head)]
        self.sweep_at = _MIN_SWEPT

    def share(self) -> None:
        with self.lock:
            self.is_private = False

    def lend(self, x: Tensor) -> Any:
        """The array for a member's value. Whoever keeps that must not make each write copy the buffer."""
        self.share()
        return kept(np, x._array) if views.is_filled(x) else x._array

    def sweep(self) -> None:
        """Forget the dead, and skip parents that nobody else holds, so that `rest = rest[1:]` builds no chain."""
        with handover:
            if (members := self.members) is not None:
                # Other threads go on appending.
                count = len(members)
                alive = [held for held in members[:count] if held() is not None]
                for held in alive:
                    _skip_parent(held())
                members[:count] = alive = [held for held in alive if held() is not None]
                self.sweep_at = 2 * len(alive) + _MIN_SWEPT

    def settle(self) -> None:
        with handover:
            self.share()
            members, self.members = self.members or (), None
            try:
                alive = [x for held in members if (x := held()) is not None]
                for x in alive:
                    if type(x._origin) is Tensor:
                        _describe(x, x._origin)
                for x in alive:
                    x._held, x._home, x._array, x._buffer = x._value, None, None, None
            except BaseException:
                # Ctrl-C leaves the rest to the next call.
                self.members = [held for held in members if getattr(held(), "_buffer", None) is self]
                raise


def _references_to_parent(view: Any) -> int:
    return sys.getrefcount(view._origin)


_HELD_BY_ITS_VIEW = _references_to_parent(type("View", (), {"_origin": object()}))


def _skip_parent(view: Any) -> None:
    is_grandchild = view is not None and type(view._origin) is Tensor and type(view._origin._origin) is Tensor
    if is_grandchild and _references_to_parent(view) == _HELD_BY_ITS_VIEW:
        inner, middle, outer = (_layout(x._array) for x in (view, view._origin, view._origin._origin))
        # A slice of a reshape is neither of the two.
        if is_reshaped(outer, middle) == is_reshaped(middle, inner):
            view._origin = view._origin._origin


def _layout(array: Any) -> Layout:
    """In bytes, from the start of memory."""
    return Layout(Layout.of(array.shape, array.strides).axes, array.ctypes.data)


def _describe(view: Tensor, parent: Tensor) -> None:
    """Tie `view` to `parent` by ops. Its key would not do, since a bound may be a tensor that has changed."""
    array, device = parent._array, parent._home
    *leading, (last, last_params) = steps_between(_layout(array), _layout(view._array))
    for name, params in leading:
        array = REGISTRY[name].kernel(np, array, **params)
        parent = views.as_view(parent, wrap(Value(array, device)), REGISTRY[name], params, REGISTRY[name].write_back)
    views.as_view(parent, view, REGISTRY[last], last_params, REGISTRY[last].write_back)


def open_buffer(x: Tensor) -> Buffer | None:
    """The buffer that views of an uncovered `x` join. It is None while another thread writes by way of ops."""
    with handover:
        if x._buffer is None and type(x._array) is ndarray and not views.is_being_written(x):
            x._buffer = Buffer(x, is_private=x._held is None)
        return x._buffer  # type: ignore[no-any-return]


def _finished(value: Value) -> Any:
    """The array of a value on the CPU that has one. NumPy does not know the rules of bfloat16."""
    if type(value.data) is Pending:
        unfinished([value])
    array, device = value.data, value.device
    return array if type(array) is ndarray and device and device._is_host and array.dtype.kind != "V" else None


def _lies_in_order(x: Tensor, array: Any) -> bool:
    """Whether the strides are those that NumPy's array would have, so that NumPy takes the right views of it."""
    if x._origin is None and x._strides is None:
        return array.flags.c_contiguous  # type: ignore[no-any-return]
    pairs = zip(views.layout_of(x).axes, array.strides, strict=True)
    return all(axis.length == 1 or 0 != step == axis.stride * array.itemsize for axis, step in pairs)


def uncover(x: Any) -> bool:
    """Let a tensor that shows no array show its own, if it can. Returns whether that changed anything."""
    if type(x) is not Tensor or x._home is not None:
        return False
    if x._held is None and _rejoin(x):
        return True
    value = x._value
    if (array := _finished(value)) is None or not _lies_in_order(x, array):
        return False
    array = array[()] if views.acts_as_scalar(x) else array
    with handover:
        if x._held is value:
            x._array, x._home = array, value.device
    return x._home is not None


def _is_strided(origin: Any) -> bool:
    return type(origin) is Origin and bool(origin.op.view and origin.op.write_back) and type(origin.parent) is Tensor


def _rejoin(view: Tensor) -> bool:
    """Take a dormant view again from a private buffer, which so stays private."""
    with views.write_lock(view), handover:
        parent, chain = view, []
        while parent._home is None and _is_strided(parent._origin):
            views.shorten(parent)
            chain.append(parent)
            parent = parent._origin.parent
        buffer, home = parent._buffer, parent._home
        if buffer is None or not buffer.is_private or any(views.dormant_on(x) is not home for x in chain):
            return False
        for x in reversed(chain):
            parent, op, params, *_ = x._origin
            buffer.members.append(weakref.ref(x))
            views.note_waking(x)
            x._array, x._buffer, x._home = op.kernel(np, parent._array, **params), buffer, home
        return True


def claim(x: Tensor, scope: Scope, *, copies_below: float) -> bool:
    """Make the buffer of `x` private, if a write may take the shortcut. If it is shared, that takes a copy."""
    if not scope.host or scope.recorders or type(x) is not Tensor:
        return False
    uncover(x)
    if x.device is not scope.host:
        return False
    if x._held is None and (buffer := open_buffer(x)) is not None and buffer.is_private:
        return True
    root = x
    while _is_strided(origin := views.origin_of(root)):
        root = origin.parent  # type: ignore[union-attr]
    if type(root) is not Tensor or origin is not None or views.acts_as_scalar(root):
        return False
    if root._strides is not None and not views.layout_of(root).is_packed:
        return False
    return views.writing(root, _take_back, root, copies_below) and (x is root or _rejoin(x))


def _take_back(root: Tensor, copies_below: float) -> bool:
    with handover:
        # A write that fails must leave a tape's marks where they are.
        if any(x._value.marks for x in views.settled_family(root)):
            return False
        holdings, device = [_finished(root._value)], root.device
        if holdings[0] is None or device._backlog:
            return False
        family = views.family_of(root)
        family.suspend()
        is_in_order = _lies_in_order(root, holdings[0])
        try:
            root._held = None
            if not is_in_order or not is_exclusive(holdings):
                if holdings[0].size >= copies_below:
                    return False
                device._backend.weigh(holdings[0].nbytes)
                holdings[0] = _copy(holdings[0], root._strides)
                # One copy is usual. More suggest that its parts are being kept, as by tapes or variables.
                family.is_filled |= family.was_copied
                family.was_copied = holdings[0].size >= MIN_REUSED_SIZE
            root._array, root._buffer, root._home = holdings[0], Buffer(root, is_private=True), device
            return True
        finally:
            if root._home is None:
                root._held = Value(holdings[0], device)


def _copy(array: Any, strides: Strides) -> Any:
    copy = ndarray(array.shape, array.dtype, strides=strides and [stride * array.itemsize for stride in strides])
    copy[...] = array
    return copy
