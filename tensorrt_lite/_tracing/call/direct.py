"""Shortcuts for a traced call that is one small native call, and would spend most of its time on the way there.

Each gives None wherever the general path might do anything else, so that path alone words errors. The loops are
`map`s, which run in C.
"""

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, final

import numpy as np

from tensorrt_lite._core.cell import Cell, Locked, store_arrays
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.scope import Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._tracing.call.arguments import Arguments
from tensorrt_lite._tracing.guards.checks import Guards, signature
from tensorrt_lite._tracing.recording import InputSource
from tensorrt_lite._tracing.runner import Runner

_ONLY_ARRAYS, _ONLY_TENSORS = frozenset([np.ndarray]), frozenset([Tensor])
# Of a tensor or a cell.
_DATA = attrgetter("_value.data")


@final
class DirectRun:
    """Runs a routine's graph on finished arrays of an idle CPU, and commits its variables."""

    def __init__(self, runner: Runner, sources: Sequence[InputSource], written: list[Cell], lock: Locked) -> None:
        self._stage, self._written, self._lock = runner.whole, written, lock
        self._results = len(runner.graph.outputs) - len(written)
        self._inputs = len(sources)
        read = {id(source) for _, source in sources}
        # A variable that is only written must have no update under way either.
        unread: list[InputSource] = [("cell", cell) for cell in written if id(cell) not in read]
        sources = [*sources, *unread]
        # The holders of a call's inputs are, in order: these, its numbers and its handles.
        self._fixed = [x if kind == "cell" else wrap(x) for kind, x in sources if kind in ("cell", "value")]
        self._numbers = [x for kind, x in sources if kind == "number"]
        fixed, number, first = itertools.count(), itertools.count(len(self._fixed)), len(self._fixed + self._numbers)
        self._places = [
            first + x if kind == "handle" else next(number if kind == "number" else fixed) for kind, x in sources
        ]
        self._roaming = [cell for cell in written if self._stage is None or cell.device is not self._stage.device]

    def suits(self, scope: Scope) -> bool:
        stage = self._stage
        if stage is None or stage.executable is None or stage.executable.native is None:
            return False
        return stage.size < scope.shortcut_below and not scope.recorders

    def __call__(self, handles: list[Tensor], numbers: list[Any], scope: Scope) -> list[Value] | None:
        """The outputs, less the variables' new values."""
        stage: Any = self._stage
        if not self.suits(scope) or (device := stage.device)._backlog:
            return None
        native = stage.executable.native
        if self._numbers:
            handles = [wrap(to_value(numbers[place], dtype)) for place, dtype in self._numbers] + handles
        try:
            outputs = self._lock.call(self._under_lock, handles, native, device)
            if outputs is not None and not self._written:
                # With nothing to commit, other threads need not wait for the variables.
                outputs = native(outputs)
        except (AttributeError, MemoryError):  # A variable has no value yet, or there is no room.
            return None
        return None if outputs is None else [Value(array, device) for array in outputs[: self._results]]

    def _under_lock(self, handles: list[Tensor], native: Callable[..., Any], device: Any) -> Any:
        """The outputs, or just the inputs if no variable is written."""
        arrays = list(map(_DATA, map((self._fixed + handles).__getitem__, self._places)))
        if not _ONLY_ARRAYS.issuperset(map(type, arrays)):
            return None
        if not self._written:
            return arrays
        for cell in self._roaming:
            if cell.snapshot().device is not device:
                return None
        if (outputs := native(arrays[: self._inputs])) is not None:
            store_arrays(self._written, outputs[self._results :])
        return outputs


@final
class Repeat:
    """Matches a call whose arguments are all tensors against one like it, with no key to make and look up."""

    def __init__(self, first: Arguments, scope: Scope, guards: Guards, pinned: list[Tensor], run: DirectRun) -> None:
        self._setting = scope.settings.key, scope.device, scope.placement
        self._signature = list(map(signature, first.tensors))
        self._check: Callable[[], list[Tensor] | str] = guards.check
        self._pinned, self._run = pinned, run

    def __call__(self, args: tuple[Any, ...]) -> list[Value] | None:
        scope = peek_scope()
        if (
            not scope.shortcut_below
            or (scope.settings.key, scope.device, scope.placement) != self._setting
            or not _ONLY_TENSORS.issuperset(map(type, args))
            or list(map(signature, args)) != self._signature
            or isinstance(reached := self._check(), str)
        ):
            return None
        handles = [*args, *reached]
        return self._run(handles + self._pinned, [], scope) if len(set(map(id, handles))) == len(handles) else None
