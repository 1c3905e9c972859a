"""The public `with` blocks that choose settings, a device or a cancellation."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, final

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.config import load_settings
from tensorrt_lite._core.interpreter import Cancellation
from tensorrt_lite._core.library import FunctionLibrary
from tensorrt_lite._core.scope import ScopeBlock, configure_root, current_scope, open_scope, peek_scope
from tensorrt_lite._core.settings import DEFAULTS, Settings
from tensorrt_lite._runtime import failures, manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentTypeError

_making_context = new_lock()


def _setting(name: str) -> Any:
    return property(lambda context: getattr(context._settings, name), doc="The setting that is in force.")


@final
class Context(ScopeBlock):
    """Settings for placing and running ops. They cannot be changed; make another context instead.

    An argument that is left out comes from `TENSORRT_LITE_DEVICE`, then from the file or profile that
    `TENSORRT_LITE_CONFIG` names, then from the defaults: `device="auto"`, `placement="silent"`,
    `execution="async"`, `soft_placement=False`, `logical_cpus=1`, `inline_below=1048576`,
    `max_in_flight=256`, `tf32=False` and no rules.
    """

    __slots__ = ("_functions", "_settings")

    @entry_point
    def __init__(
        self,
        device: str | Device | None = None,
        *,
        placement: str | None = None,
        execution: str | None = None,
        soft_placement: bool | None = None,
        logical_cpus: int | None = None,
        inline_below: int | None = None,
        max_in_flight: int | None = None,
        tf32: bool | None = None,
        rules: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        given = locals()
        self._hold(load_settings({key: given[key] for key in DEFAULTS}))

    def _hold(self, settings: Settings) -> Self:
        self._settings, self._functions = settings, FunctionLibrary()
        settings.context = self
        return self

    @classmethod
    @entry_point
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> "Context":
        """Read a TOML file, or the shipped profile of that name. `overrides` beat what it says."""
        return object.__new__(Context)._hold(load_settings(overrides, path))

    device: Device = _setting("device")
    placement: str = _setting("placement")
    execution: str = _setting("execution")
    soft_placement: bool = _setting("soft_placement")
    logical_cpus: int = _setting("logical_cpus")
    inline_below: int = _setting("inline_below")
    max_in_flight: int = _setting("max_in_flight")
    tf32: bool = _setting("tf32")

    @property
    def rules(self) -> tuple[dict[str, Any], ...]:
        """A copy of the placement rules, as they were given."""
        return copy.deepcopy(self._settings.rules_as_given)

    @property
    def functions(self) -> FunctionLibrary:
        """This context's programs by name, with `add`, `get`, `list` and `remove`."""
        return self._functions

    def __repr__(self) -> str:
        shown = {key: getattr(self, key) for key in DEFAULTS} | {"device": str(self.device)}
        return f"Context({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    @entry_point
    def __enter__(self) -> Self:
        open_scope(self, settings=self._settings, placement=self._settings.placement)
        return self

    def _leave(self, kind: type[BaseException] | None) -> None:
        super()._leave(kind)
        if kind is None or issubclass(kind, Exception):
            manager.drain(self._settings)
        if kind is None:
            failures.raise_unseen(self._settings)
            manager.wait_for_streams()


def current_context() -> Context:
    """The context of the innermost `with` block in this thread or task, or else the default one."""
    settings = current_scope().settings
    # Two threads that each made one would have a library each.
    with _making_context:
        return settings.context or object.__new__(Context)._hold(settings)


def set_default_context(ctx: Context) -> None:
    """Use `ctx` in every thread, wherever no `with` block says otherwise."""
    if not isinstance(ctx, Context):
        raise ArgumentTypeError(f"set_default_context: expected a Context, got {type(ctx).__name__}.")
    configure_root(ctx._settings)


def resolve_device(name: str | Device | None) -> Device | None:
    if name is None or isinstance(name, Device):
        return name
    scope = current_scope()
    return scope.settings.resolve(name, scope.device)


@final
class DeviceScope(ScopeBlock):
    def __init__(self, name: str | Device | None) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"device({self._name!r})"

    def __enter__(self) -> Device | None:
        chosen = resolve_device(self._name)
        open_scope(self, device=chosen)
        return chosen


def device(name: str | Device | None) -> DeviceScope:
    """A `with` block whose ops run on the named device. None lifts the enclosing block's choice."""
    return DeviceScope(name)


def devices() -> list[Device]:
    """The current context's logical CPUs, then the working GPUs, then the custom and remote devices."""
    return current_scope().settings.devices()


def memory_stats(device: str | Device | None = None) -> dict[str, int]:
    """`bytes_in_use`, `bytes_reserved`, `bytes_free` and `bytes_total` of a device, by default the current one.

    On a GPU the first two count CuPy's pool, which the user's own arrays share, and the workspace of traced
    calls. On a CPU both are the resident memory of the process.
    """
    scope = current_scope()
    return (resolve_device(device) or scope.device or scope.settings.device)._backend.memory_stats()


@final
class CancellationManager(ScopeBlock):
    """A `with` block whose queued ops can be called off, from any thread."""

    def __init__(self) -> None:
        self._is_cancelled = False

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._is_cancelled

    def cancel(self) -> None:
        """Fail the block's ops that have not started, and those that it calls from now on."""
        self._is_cancelled = True
        manager.cancel(lambda task: self in task.group)

    def __enter__(self) -> Self:
        open_scope(self, own_observers=(*peek_scope().own_observers, Cancellation(self)))
        return self
