"""What the `with` blocks around the running code have chosen. It is private to a thread or task."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import Any, final

from tensorrt_lite._base.blocks import Block, block_variable
from tensorrt_lite._core.config import load_settings
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Cancellation, Interpreter, Observer
from tensorrt_lite._core.settings import Settings
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import StateError


@final
@dataclass(slots=True, weakref_slot=True, init=False, eq=False, repr=False)
class Scope:
    settings: Settings
    device: Device | None
    placement: str
    interpreter: Interpreter
    # Those of this thread or task, outermost first. `observers` adds the ones that watch every thread.
    own_observers: tuple[Observer, ...]
    observers: tuple[Observer, ...]
    opener: object
    outer: "Scope | None"
    # The one test of every shortcut: on an idle device, an op of less work than this may skip the chain if it tells
    # `recorders`. It is 0 unless the chain holds nothing but those tapes, and no placement rule applies.
    shortcut_below: int
    # The CPU whose tensors then need no placing, or else False.
    host: Any
    recorders: tuple[Any, ...]

    def derive(self) -> None:
        """Work out the fields that follow from the others."""
        recorders = self.interpreter.recorders
        self.recorders = recorders or ()
        self.observers = self.own_observers + _everywhere
        has_rules = self.device is None and self.settings.rules
        is_plain = recorders is not None and not self.observers and not has_rules
        self.shortcut_below = self.settings.inline_below if is_plain else 0
        device = self.device or _FIRST_CPU
        self.host = device if self.shortcut_below and device._is_host else False

    def without(self, kind: type[Observer] | UnionType) -> tuple[Observer, ...]:
        """The `own_observers` of a block in which those of one kind are lifted."""
        return tuple(observer for observer in self.own_observers if not isinstance(observer, kind))

    @property
    def cancellations(self) -> tuple[Any, ...]:
        return tuple([observer.manager for observer in self.own_observers if type(observer) is Cancellation])


_FIRST_CPU = manager.cpu(0)
_everywhere: tuple[Observer, ...] = ()
# The scopes of all threads, for when that changes.
_alive: set["weakref.ref[Scope]"] = set()

_ROOT = Scope()
_ROOT.device = _ROOT.opener = _ROOT.outer = None
_ROOT.interpreter = EAGER
_ROOT.own_observers = _ROOT.observers = _ROOT.recorders = ()
_ROOT.shortcut_below, _ROOT.host = 0, False
_root_is_configured = False

_scope = block_variable("scope", _ROOT)
# For callers that do not need `settings`, which the root gets at first use.
peek_scope = _scope.get


def current_scope() -> Scope:
    if not _root_is_configured and _scope.get() is _ROOT:
        configure_root(load_settings({}))
    return _scope.get()


def configure_root(settings: Settings) -> None:
    global _root_is_configured
    _ROOT.settings, _ROOT.placement = settings, settings.placement
    _alive.add(weakref.ref(_ROOT))
    _ROOT.derive()
    _root_is_configured = True


def observe_everywhere(*observers: Observer) -> None:
    """Make these the last links of every thread's chain, in blocks that are open too."""
    global _everywhere
    _everywhere = observers
    for held in _alive.copy():
        if (scope := held()) is not None:
            scope.derive()


def read_out(value: Value, how: str = "Printing or reading a tensor") -> Array:
    """Wait for the array of `value`, on behalf of Python code that wants its numbers."""
    for observer in _scope.get().observers:
        observer.note_read(value, how)
    return value.result()


def open_scope(opener: object, **changes: Any) -> None:
    # A context brings its own settings, so a broken default config does not stand in its way.
    outer = _scope.get() if "settings" in changes else current_scope()
    scope = Scope()
    # A root that is not configured has no settings.
    scope.settings = changes.get("settings") or outer.settings
    scope.placement = changes.get("placement") or outer.placement
    scope.device, scope.interpreter, scope.own_observers = outer.device, outer.interpreter, outer.own_observers
    for name in changes:
        setattr(scope, name, changes[name])
    scope.opener, scope.outer = opener, outer
    _alive.add(weakref.ref(scope, _alive.discard))
    scope.derive()
    try:
        _scope.set(scope)
    except KeyboardInterrupt:
        # The block will never be entered, so nobody else would close it.
        _scope.set(outer)
        raise


def close_scope(opener: object, *, unwinding: bool = False) -> None:
    """Leave the block that `opener` opened. While an exception unwinds, inner blocks may be dropped."""
    scope: Scope | None = _scope.get()
    while unwinding and scope is not None and scope.opener is not opener:
        scope = scope.outer
    if scope is None or scope.outer is None or scope.opener is not opener:
        if unwinding:
            return
        raise StateError(
            f"{opener!r} is left out of order. Leave blocks in the reverse order of entering them, "
            "in the same thread or task."
        )
    _scope.set(scope.outer)


def call_under(interpreter: Interpreter, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `f` with another chain. That costs half of what a `with` block does, and no Ctrl-C leaves it open either."""
    outer = _scope.get()
    try:
        open_scope(interpreter, interpreter=interpreter)
        return f(*args, **kwargs)
    finally:
        _scope.set(outer)


class ScopeBlock(Block):
    """A `with` block whose `__enter__` opens a scope for it."""

    __slots__ = ()

    _before = staticmethod(peek_scope)

    def _leave(self, kind: type[BaseException] | None) -> None:
        close_scope(self, unwinding=kind is not None)
        self._closed()

    def _undo(self, before: Scope, _: object) -> None:
        scope = _scope.get()
        while scope.outer is not None and scope is not before:
            if scope.opener is self and scope.outer is before:
                _scope.set(before)
            scope = scope.outer
        while scope.outer is not None and scope.opener is not self:
            scope = scope.outer
        if scope.opener is not self:
            self._closed()

    def _closed(self) -> None:
        """What else there is to do once the block is not open. It may be called again."""


@final
class Override(ScopeBlock):
    """A `with` block that changes fields of the scope."""

    __slots__ = ("_changes", "_outer")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._outer = _scope.get()
        open_scope(self, **self._changes)

    def _leave(self, kind: type[BaseException] | None) -> None:
        _scope.set(self._outer)
