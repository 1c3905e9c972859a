"""The calls whose body has to run, and the cheapest way to run it.

Recording an op costs far more than running a small one. So a body is recorded again only where its fused kernels more
than pay for that, and is otherwise just called.
"""

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np

from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor, bare
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._runtime.ownership import is_exclusive
from tensorrt_lite._tracing.call.arguments import Arguments
from tensorrt_lite._tracing.call.arrays import is_plain_array
from tensorrt_lite._tracing.guards import outside as links
from tensorrt_lite._tracing.guards.checks import Guards, Mismatch
from tensorrt_lite._tracing.guards.outside import is_array
from tensorrt_lite._tracing.recording import Recording

MAX_RERUNS = 64
# With so many verdicts for calls that differ only in lengths, integers and identities, the next such call gets one too.
_ENOUGH_ALIKE = 3
_MAX_VOLATILE = 8
# Watching so many instructions takes about as long as recording one op.
_EVENTS_OF_AN_OP = 8


class Way(enum.Enum):
    # As it is.
    CALL = enum.auto()
    # With nothing traced, but with the drop-ins where a derivative needs them.
    ADAPT = enum.auto()
    RECORD = enum.auto()


@final
@dataclass(eq=False)
class Rerun:
    way: Way
    # Whether the call is NumPy's or CuPy's alone, and so gives tensors for its arrays as a compiled call does.
    gives_tensors: bool
    # While these hold, the body comes to the same cause.
    guards: Guards | None = None
    # The paths that have been seen to change with no bearing on that.
    volatile: set[str] = field(default_factory=set)
    # Where guards never hold: the calls until the body is traced again, and the last such wait.
    wait: int | None = None
    last_wait: int = 0


def way_of(recording: Recording, gain: float) -> Way:
    if gain > recording.watcher.events / _EVENTS_OF_AN_OP:
        return Way.RECORD
    return Way.ADAPT if recording.needs_drop_ins else Way.CALL


def gives_tensors(recording: Recording) -> bool:
    return not recording.uses_tensors and any(map(is_array, recording.arguments.leaves))


def fallback_of(recording: Recording) -> Rerun:
    """For a call that the trace cannot serve, under any transform."""
    is_adapted = recording.needs_drop_ins or recording.stand_ins.arrays.has_promoted
    return Rerun(Way.ADAPT if is_adapted else Way.CALL, gives_tensors(recording))


@final
class Reruns:
    def __init__(self) -> None:
        self._by_key: dict[Any, Rerun] = {}
        self._alike: dict[Any, tuple[int, Rerun]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_key or self._alike)

    def find(self, function: Callable[..., Any], arguments: Arguments, scope: Scope) -> Rerun | None:
        is_transformed = scope.interpreter.depth > 0
        if (rerun := self._by_key.get((arguments.key, is_transformed))) is None:
            count, rerun = self._alike.get((arguments.outline(), is_transformed), (0, None))
            return rerun if count >= _ENOUGH_ALIKE else None
        if rerun.wait is not None:
            rerun.wait -= 1
            return rerun if rerun.wait >= 0 else None
        if rerun.guards is not None and type(change := rerun.guards.check(function, *arguments.roots)) is Mismatch:
            rerun.volatile.add(change.path)
            return None
        return rerun

    def _keep(self, recording: Recording, way: Way) -> Rerun:
        key = recording.arguments.key, recording.scope.interpreter.depth > 0
        old = self._by_key.pop(key, None)
        self._by_key[key] = rerun = Rerun(way, gives_tensors(recording))
        if old is not None:
            rerun.volatile, rerun.last_wait = old.volatile, old.last_wait
        for stale in list(self._by_key)[:-MAX_RERUNS]:
            self._by_key.pop(stale, None)
        return rerun

    def add(self, recording: Recording, way: Way) -> Rerun:
        """For a call that could not be skipped."""
        arguments, is_transformed = recording.arguments, recording.scope.interpreter.depth > 0
        is_new = (arguments.key, is_transformed) not in self._by_key
        rerun = self._keep(recording, way)
        if len(rerun.volatile) < _MAX_VOLATILE:
            before = recording.outside.links[: recording.links_before_cause or None]
            for link in before:
                is_costly = link.read in (links.read_contents, links.read_values) or isinstance(link.found, Tensor)
                link.is_guarded &= not is_costly and link.test is None and link.path not in rerun.volatile
            rerun.guards = Guards(before, recording.roots, (), (), id)
        if len(self._alike) >= MAX_RERUNS:
            self._alike.clear()
        count, _ = self._alike.get(outline := (arguments.outline(), is_transformed), (0, None))
        self._alike[outline] = (
            count + is_new,
            Rerun(Way.ADAPT if recording.needs_drop_ins else Way.CALL, rerun.gives_tensors),
        )
        return rerun

    def add_for_a_while(self, recording: Recording, way: Way) -> None:
        """For a call whose traces are never used again. Each wait is twice the last."""
        rerun = self._keep(recording, way)
        rerun.wait = rerun.last_wait = max(2 * rerun.last_wait, 16)

    def is_waiting(self, recording: Recording) -> bool:
        rerun = self._by_key.get((recording.arguments.key, recording.scope.interpreter.depth > 0))
        return rerun is not None and rerun.wait is not None

    def note_skippable(self, recording: Recording) -> None:
        self._alike.pop((recording.arguments.outline(), recording.scope.interpreter.depth > 0), None)


def _references(holder: list[Any]) -> int:
    return sys.getrefcount(holder[0])


_OF_A_NEW_ONE = _references([[]])


def as_tensors(holder: list[Any], arguments: Arguments, scope: Scope) -> Any:
    """The result that `holder` alone has, with tensors for its arrays. The caller's own objects stay as they are."""
    kind = type(holder[0])
    if isinstance(holder[0], np.generic):
        return asarray(holder[0])[()] if is_plain_array(np.asarray(holder[0])) else holder[0]
    if is_plain_array(holder[0]):
        if any(holder[0] is leaf for leaf in arguments.leaves):
            return holder[0]
        is_free = kind is np.ndarray and scope.host and holder[0].dtype.isnative and is_exclusive(holder)
        if (
            is_free
            and scope.settings.device is scope.host
            and holder[0].flags.c_contiguous
            and holder[0].dtype.kind != "V"
        ):
            return bare(holder[0], scope.host, None)
        return viewed(holder[0])
    is_new = _references(holder) == _OF_A_NEW_ONE
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")) or (kind is list and is_new):
        parts = [[part] for part in holder.pop()]
        converted = [as_tensors(part, arguments, scope) for part in parts]
        return converted if kind is list else tuple.__new__(kind, converted)
    if kind is dict and is_new:
        table = {key: [part] for key, part in holder.pop().items()}
        return {key: as_tensors(part, arguments, scope) for key, part in table.items()}
    return holder[0]
