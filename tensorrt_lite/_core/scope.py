"""What the `with` blocks around the running code have chosen. It is private to a thread or task."""

from typing import Any, final

from tensorrt_lite._base.blocks import Block, block_variable
from tensorrt_lite._core.config import load_settings
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.settings import Settings
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import StateError


@final
class Scope:
    __slots__ = (
        "cancellations",
        "device",
        "interpreter",
        "journal",
        "numerics",
        "opener",
        "outer",
        "placement",
        "recorders",
        "settings",
        "shortcut_below",
    )

    settings: Settings
    device: Device | None
    placement: str
    interpreter: Interpreter
    cancellations: tuple[Any, ...]
    # Told of each op that reaches the bottom of the chain, under `recompute_grad`.
    journal: Any
    # Runs each such op, under `check_numerics`.
    numerics: Any
    opener: object
    outer: "Scope | None"
    # An op below this size may skip dispatch, if it tells `recorders`. It is 0 when dispatch has a say.
    shortcut_below: int
    recorders: tuple[Any, ...]

    def derive_shortcut(self) -> None:
        recorders = self.interpreter.recorders
        has_rules = self.device is None and self.settings.rules
        is_watched = self.journal is not None or self.numerics is not None
        is_plain = recorders is not None and not self.cancellations and not has_rules and not is_watched
        self.recorders = recorders or ()
        self.shortcut_below = self.settings.inline_below if is_plain else 0


_ROOT = Scope()
_ROOT.device = _ROOT.journal = _ROOT.numerics = _ROOT.opener = _ROOT.outer = None
_ROOT.interpreter = EAGER
_ROOT.cancellations = _ROOT.recorders = ()
_ROOT.shortcut_below = 0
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
    _ROOT.derive_shortcut()
    _root_is_configured = True


def open_scope(opener: object, **changes: Any) -> None:
    # A context brings its own settings, so a broken default config does not stand in its way.
    outer = _scope.get() if "settings" in changes else current_scope()
    scope = Scope()
    # A root that is not configured has no settings.
    scope.settings = changes.get("settings") or outer.settings
    scope.placement = changes.get("placement") or outer.placement
    scope.device, scope.interpreter, scope.cancellations = outer.device, outer.interpreter, outer.cancellations
    scope.journal, scope.numerics = outer.journal, outer.numerics
    for name in changes:
        setattr(scope, name, changes[name])
    scope.opener, scope.outer = opener, outer
    scope.derive_shortcut()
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
