"""Views: handles that remember their parent and how they were taken, so that writes show in both as in NumPy.

A write leaves the live views dormant, and each is taken again at its next use. Ops know nothing of this, so tapes and
traces see ordinary pure ops.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, TypeVar, final

from tensorrt_lite._base.layout import Layout, Window
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._core import overwriting
from tensorrt_lite._core.dispatch import apply_placed
from tensorrt_lite._core.interpreter import Cancellation, Interpreter
from tensorrt_lite._core.op import Op, Params, identity
from tensorrt_lite._core.order import strides_in
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, handover, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.ownership import overlap

Result = TypeVar("Result")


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
COMPACT = identity(
    "compact", kernel=lambda xp, x: x.copy(), view=None, lower=lambda to, x: to.copy(x), is_free=False, is_opaque=False
)


_References: TypeAlias = dict[int, "weakref.ref[Tensor]"]


class Store(Tensor):
    """A tensor whose numbers are kept elsewhere, and may change without its views hearing of it.

    Each view that is taken straight from it is a snapshot, and the head of a family of its own.
    """

    __slots__ = ()
    _array = _buffer = _held = _home = _origin = None

    def _lock(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def _carry_out(self, change: Change) -> None:
        raise NotImplementedError

    def _changed(self, target: Tensor, change: Change, family: Sequence[Tensor]) -> Value:
        """`changed`, for a snapshot of this."""
        return changed(target, change, family)

    def _expect_write(self) -> None:
        pass

    def _view(self, origin: "Origin") -> Tensor | None:
        """A view that is no snapshot, if there can be one."""
        return None

    def _note_snapshot(self, view: Tensor) -> None:
        """`view` has just been taken from this, or will be at its next use."""

    def _bare_array(self) -> Array:
        """A NumPy array of the numbers, if the shortcut may read one at once. It must not keep it."""
        return None

    def _memory(self) -> Array:
        """The caller's array that holds the numbers, if one does."""
        return None


class _Dormancy(NamedTuple):
    """What a view has in place of a value, from a write to its next use."""

    device: Device

    def wake(self, view: Tensor) -> Value:
        with write_lock(view):
            views, chain = family_of(head_of(view)), [view]
            while dormant_on(chain[-1]) is not None:
                shorten(chain[-1])
                chain.append(chain[-1]._origin.parent)
            for link in reversed(chain[:-1]):
                views.wake(link)
            return view._value


def dormant_on(view: Tensor) -> Device | None:
    is_dormant = type(view) is Tensor and view._held is None and view._home is None
    return view._dormancy.device if is_dormant else None


def _enrol(references: _References, view: Tensor) -> None:
    # A callback in Python would swallow a Ctrl-C that landed in it.
    references[id(view)] = weakref.ref(view, functools.partial(references.pop, id(view)))


def note_taken(view: Any) -> None:
    if isinstance(parent := view._origin.parent, Store):
        parent._note_snapshot(view)


def _alive(references: _References) -> list[Tensor]:
    return [view for reference in list(references.values()) if (view := reference()) is not None]


@final
class Family:
    """The live views beneath one head. Among those that are awake, each comes after its parent."""

    __slots__ = ("awake", "dormant", "epoch", "is_filled", "was_copied", "writer")

    def __init__(self) -> None:
        self.awake: _References = {}
        # Some of these may have woken since.
        self.dormant: _References = {}
        # The chain under which the dormant ones would have been taken again.
        self.writer: Interpreter | None = None
        # Whether a part of the root has been written to, as will probably happen again.
        self.is_filled = False
        # Whether the shortcut has had to copy a large root in order to write to it.
        self.was_copied = False
        # Another object after each write to the root, and None during one.
        self.epoch: object = 0

    def expect_write(self) -> None:
        """A trace has to hear of each view from outside that it changes, in order to put it back."""
        if self.dormant and (interpreter := peek_scope().interpreter).is_tracing and interpreter is not self.writer:
            self.wake_all()

    def suspend(self) -> None:
        self.expect_write()
        views, writer = self.settled(), peek_scope().interpreter
        for view in views:
            writer.note_write(view)
        self.writer = writer if views or self.dormant else None
        for view in reversed(views):
            view._dormancy = _Dormancy(view.device)
            _enrol(self.dormant, view)
            view._value = None  # type: ignore[assignment]
            del self.awake[id(view)]

    def settled(self) -> list[Tensor]:
        """Those that are awake, with the ones that the shortcut has taken from them."""
        for view in _alive(self.awake):
            _settle(view)
        return _alive(self.awake)

    def wake(self, view: Tensor) -> None:
        origin = origin_of(view)
        assert self.writer is not None and origin is not None
        # A tape that saw the write must see this too, even if its block has ended.
        paused = [tape for tape in self.writer.tapes if not tape.is_recording]
        try:
            for tape in paused:
                tape.is_recording = True
            with Override(interpreter=self.writer, own_observers=peek_scope().without(Cancellation)):
                parent, op, params, _, _, operands = origin
                (value,) = apply_placed(op, [parent._value, *operands], params, view._dormancy.device)
                # A tape may keep the view's value, and a snapshot keeps its own. Neither must hold the root's buffer.
                if op.name == "slice" and (value.marks or isinstance(parent, Store)):
                    value = detached(value, parent)
                note_taken(view)
        finally:
            for tape in paused:
                tape.is_recording = False
        note_waking(view)
        view._value = value

    def wake_all(self) -> None:
        for view in _alive(self.dormant):
            view._value  # noqa: B018
        self.dormant.clear()
        self.writer = None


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
    if type(tensor._origin) is Tensor:
        _settle(tensor)
    return tensor._origin  # type: ignore[no-any-return]


def _settle(tensor: Tensor) -> None:
    """See `buffers.py`."""
    with handover:
        if tensor._buffer is not None:
            tensor._buffer.settle()
        elif tensor._home is not None:
            tensor._value = tensor._value


def settled_family(head: Tensor) -> list[Tensor]:
    """`head` and the views beneath it that are awake, each after its parent, and none of them a bare array."""
    _settle(head)
    views = head._views.settled() if hasattr(head, "_views") else []
    return [head, *views] if head._origin is None else views


def note_waking(view: Tensor) -> None:
    """Call this first. A view that Ctrl-C left awake and unlisted would miss every later write."""
    _enrol(family_of(head_of(view)).awake, view)


def step_aside(tensor: Tensor) -> Tensor:
    """A new handle that takes the place of `tensor` among its views and its parent's, which is left with no tie."""
    views, twin, head = wake_views(tensor), wrap(tensor._value), head_of(tensor)
    for name in ("_strides", "_origin", "_views", "_is_array", "_is_watched"):
        if hasattr(tensor, name):
            setattr(twin, name, getattr(tensor, name))
            delattr(tensor, name)
    tensor._strides = tensor._origin = None
    awake = family_of(twin if head is tensor else head).awake
    awake.clear()
    for view in views:
        if view is not tensor and view._origin.parent is tensor:
            view._origin = view._origin._replace(parent=twin)
        _enrol(awake, twin if view is tensor else view)
    return twin


def become_view(tensor: Tensor, origin: Origin) -> None:
    """Tie a tensor that has been a root, and with it all its views, to a parent with the same numbers."""
    views, is_own_head = wake_views(tensor), isinstance(origin.parent, Store)
    if hasattr(tensor, "_views"):
        del tensor._views
    tensor._origin = origin
    awake = family_of(tensor if is_own_head else head_of(origin.parent)).awake
    for view in (tensor, *views):
        _enrol(awake, view)


def as_view(parent: TensorLike, view: Tensor, op: Op, params: Params, put: Put | None) -> Tensor:
    """Tie `view`, which `op` took, to `parent`. With no `put` it is read-only."""
    if not isinstance(parent, Tensor) or (type(parent) is Tensor and acts_as_scalar(parent)):
        return view
    layout = None
    if op.view is not None and (parent._strides or op.reorders or origin_of(parent) is not None):
        layout = op.view(layout_of(parent), **params)
        if layout is None:
            return view
    # What is taken from host data, as from a scalar, is taken from a copy. A trace's stand-in for an array is none.
    if parent.device is None and not hasattr(parent, "_is_array") and not isinstance(parent._value.data, Abstract):
        view._strides = layout and strides_in(layout)
        return view
    return tie(view, Origin(parent, op, params, put, layout))


def family_of(tensor: Tensor) -> Family:
    if not hasattr(tensor, "_views"):
        with _first_view:
            tensor._views = getattr(tensor, "_views", Family())
    return tensor._views  # type: ignore[no-any-return]


def write_lock(tensor: Tensor) -> AbstractContextManager[Any]:
    """Hold this from reading `tensor` to writing it, if the write puts back elements that it does not change."""
    root = root_of(tensor)
    return root._lock() if isinstance(root, Store) else _LOCKS[id(root) % len(_LOCKS)]


def writing(root: Tensor, write: Callable[..., Result], *args: Any) -> Result:
    """Call `write` in its turn among the threads, and have those that take a view meanwhile take it again."""
    with write_lock(root):
        views = family_of(root)
        try:
            views.epoch = None
            return write(*args)
        finally:
            views.epoch = object()


def is_being_written(tensor: Tensor) -> bool:
    return hasattr(root := root_of(tensor), "_views") and root._views.epoch is None


def up_to_date(parent: Tensor, take: Callable[[], Tensor]) -> Tensor:
    """The view that `take` ties to `parent`. One that missed another thread's write would later undo it."""
    views = family_of(root_of(parent))
    epoch, view = views.epoch, take()
    if epoch is not None and views.epoch is epoch:
        return view
    with write_lock(parent):
        return take()


def tie(view: Tensor, origin: Origin) -> Tensor:
    if isinstance(origin.parent, Store) and (live := origin.parent._view(origin)) is not None:
        return live
    # The head of a store's family is among its own views.
    _enrol(family_of(view if isinstance(origin.parent, Store) else head_of(origin.parent)).awake, view)
    view._origin = origin
    if origin.layout is not None:
        shorten(origin.parent)
        view._strides = strides_in(origin.layout)
    note_taken(view)
    return view


def _parents_references(origin: Origin) -> int:
    return sys.getrefcount(origin.parent)


_HELD_BY_ITS_VIEW = _parents_references(Origin(object(), *[None] * 4))  # type: ignore[arg-type]


def _within(outer: Window, inner: Window) -> Window:
    pairs = zip(outer, inner, strict=True)
    return tuple((at + start * by if n else 0, n, step * by) for (at, _, by), (start, n, step) in pairs)


# The params of one step that does what two of these ops do.
_COMPOSED: dict[str, Callable[[Params, Params], Params]] = {
    "slice": lambda outer, inner: {"window": _within(outer["window"], inner["window"])},
    "permute_dims": lambda outer, inner: {"order": tuple(outer["order"][axis] for axis in inner["order"])},
    "reshape": lambda outer, inner: inner,
}


def shorten(view: Tensor) -> None:
    """Skip a parent that the same op took and that nobody else holds, so `rest = rest[1:]` builds no chain."""
    while (inner := origin_of(view)) and inner.op.name in _COMPOSED and _parents_references(inner) == _HELD_BY_ITS_VIEW:
        outer = origin_of(inner.parent)
        if outer is None or outer.op is not inner.op or isinstance(outer.parent, Store):
            return
        view._origin = inner._replace(parent=outer.parent, params=_COMPOSED[inner.op.name](outer.params, inner.params))
        # It would count as a holder of the new parent.
        del outer


def layout_of(tensor: Tensor) -> Layout:
    origin = origin_of(tensor)
    if origin is not None and origin.layout is not None:
        return origin.layout
    if origin is not None and origin.parent.itemsize > tensor.itemsize:
        # Real and imaginary parts take turns.
        return Layout(tuple(axis._replace(stride=2 * axis.stride) for axis in layout_of(origin.parent).axes))
    if origin is None or origin.op.view is None:
        return Layout.of(tensor.shape, tensor._strides)
    return origin.op.view(Layout.dense(origin.parent.shape), **origin.params)  # type: ignore[no-any-return]


def is_fortran(tensor: Tensor) -> bool:
    """Whether it is dense in Fortran's order and not in C's, so that NumPy's `order="A"` keeps that."""
    return tensor._strides is not None and layout_of(tensor).permute(range(tensor.ndim)[::-1]).is_dense


def root_of(tensor: Tensor) -> Tensor:
    while (origin := origin_of(tensor)) is not None:
        tensor = origin.parent
    return tensor


def memory_of(tensor: Tensor) -> Array:
    """The caller's array that writes to `tensor` reach, or None."""
    root = root_of(tensor)
    return root._memory() if isinstance(root, Store) else None


def share_memory(x: Any, y: Any) -> bool:
    """Whether a write to one tensor or array may show in another."""
    if isinstance(x, Tensor) and isinstance(y, Tensor) and root_of(x) is root_of(y):
        return True
    first, second = (memory_of(z) if isinstance(z, Tensor) else z for z in (x, y))
    return first is not None and second is not None and overlap(first, second)


def head_of(tensor: Tensor) -> Tensor:
    while (origin := origin_of(tensor)) is not None and not isinstance(origin.parent, Store):
        tensor = origin.parent
    return tensor


def is_snapshot(tensor: Tensor) -> bool:
    """Whether this is a view of a store."""
    return origin_of(head_of(tensor)) is not None


def as_array(tensor: Tensor) -> Tensor:
    """Make `+=` write to this tensor even if it has no axes, as with an array of NumPy's."""
    if not tensor.shape and not isinstance(tensor, Store):
        tensor._is_array = True
        _settle(tensor)
    return tensor


def acts_as_scalar(tensor: Tensor) -> bool:
    return not tensor.shape and not hasattr(tensor, "_is_array") and tensor._origin is None


def note_watched(tensor: Tensor) -> None:
    """A tape follows this tensor's own value, whether or not it follows what the tensor is a view of."""
    if origin_of(tensor) is not None:
        tensor._is_watched = True


def wake_views(tensor: Tensor) -> list[Tensor]:
    """The live views that share a head with `tensor`, each after its parent, and none of them dormant."""
    head = head_of(tensor)
    if head._buffer is None and not hasattr(head, "_views"):
        return []
    with write_lock(tensor):
        _settle(head)
        family_of(head).wake_all()
        return head._views.settled()  # type: ignore[no-any-return]


def is_unwatched(device: Device | None) -> bool:
    """Whether the shortcut could take this view or make this write too, in which case both must do alike."""
    chain = peek_scope().interpreter
    return chain.recorders == () and device is not None and device._is_host


def is_filled(tensor: Tensor) -> bool:
    while tensor._origin is not None:
        tensor = tensor._origin if type(tensor._origin) is Tensor else tensor._origin.parent
    return hasattr(tensor, "_views") and tensor._views.is_filled


def detached(part: Value, source: Tensor) -> Value:
    """A slice of `source`. A small one of a tensor that is being filled is copied, so as not to hold its buffer."""
    root, size = root_of(source), part.data.size
    is_copied = is_filled(root) and 4 * size <= root.size
    if size == 1 and is_unwatched(part.device) and type(root) is Tensor:
        is_copied = root.size >= overwriting.MIN_REUSED_SIZE
    return apply_placed(COMPACT, [part], {}, part.device or root.device)[0] if is_copied else part


def changed(tensor: Tensor, change: Change, family: Sequence[Any]) -> Value:
    """The value that `change` leads to. All of `family` are about to give theirs up."""
    op, operands, params, is_partial = change
    if op is None:
        return operands[0]
    if is_partial:
        return overwriting.overwrite(op, tensor, operands, params, family)
    return apply_placed(op, operands, params, tensor.device)[0]
