"""`CheckpointManager`."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any, ClassVar, final

import numpy as np

from tensorrt_lite import io
from tensorrt_lite._base.arguments import Tunable, as_count
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import as_integer
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._checkpoints import background, sources
from tensorrt_lite._checkpoints.pytrees import refuse_tracing
from tensorrt_lite._checkpoints.restoring import Restoration
from tensorrt_lite._checkpoints.snapshot import Snapshot
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._saving.fields import need
from tensorrt_lite._saving.tensor_file import NewerVersionError, as_path, loading, open_to_read
from tensorrt_lite.errors import ArgumentError, FormatError
from tensorrt_lite.io._paths import locate
from tensorrt_lite.random import _default_generator

_CHECKPOINT = re.compile(r"checkpoint-([0-9]{8}|[1-9][0-9]{8,18})\.safetensors")
_TEMPORARY = re.compile(rf"\.{_CHECKPOINT.pattern}\.[0-9a-f]+\.tmp")

# One for each folder, whichever managers use it.
_locks: dict[str, Any] = {}


@final
class CheckpointManager(Tunable):
    """Saves in the background, keeps the `keep` newest whole checkpoints in `folder`, and resumes from the newest.

    A checkpoint also holds the default generator. Only one process may save to a folder at a time.
    """

    keep: int
    _checks: ClassVar = {"keep": functools.partial(as_count, "CheckpointManager")}
    _pickled_as: ClassVar = {"_keep": "keep"}

    @entry_point
    def __init__(self, folder: str | os.PathLike[str], keep: int = 3) -> None:
        self._folder = locate("CheckpointManager", as_path("CheckpointManager", folder)).identity()
        self.keep = keep
        # What each checkpoint looked like when it was read through and found whole.
        self._verified: dict[int, io.Stat] = {}

    def __repr__(self) -> str:
        return f"CheckpointManager({self._folder!r}, keep={self.keep})"

    @entry_point
    def save(self, step: int, tree: Any) -> None:
        """Take a snapshot of `tree`, and start to write it. This first waits for the previous save, as `wait` does."""
        step = as_integer("CheckpointManager.save", "step", step)
        if not 0 <= step < 2**63:
            raise ArgumentError(f"CheckpointManager.save: step must be from 0 to 2**63 - 1, got {step}.")
        with self._turn():
            snapshot = Snapshot("CheckpointManager.save", tree, step)
            io.makedirs(self._folder)
            if later := next((other for other in self._steps() if other > step and self._is_whole(other)), None):
                raise ArgumentError(
                    f"CheckpointManager.save: step {step} is before {self._path(later)!r}, so it would never be "
                    "restored. Resume with restore(), use another folder, or remove the later checkpoints."
                )
            note = f"This happened in the background, while saving step {step} to {self._folder!r}."
            background.start(self._folder, lambda: self._write(step, snapshot), note)

    @entry_point
    def wait(self) -> None:
        """Wait until the last save is durable, or raise the error that it met."""
        with self._turn():
            pass

    @entry_point
    def restore(self, tree: Any) -> int | None:
        """Restore all of `tree` in place from the newest whole checkpoint. Returns its step, or None if there are none.

        A damaged one is skipped with a warning. If all are damaged, or `tree` does not fit, nothing changes.
        """
        refuse_tracing(caller := "CheckpointManager.restore")
        with self._turn():
            steps = self._steps() if io.exists(self._folder) else []
            for step in steps:
                try:
                    with loading(caller, self._path(step)), self._opened(step) as contents:
                        restoration = Restoration(caller, self._path(step), contents, tree, None, in_place=True)
                except NewerVersionError:
                    raise
                except FormatError as error:
                    warn(f"{error} It is skipped.", RuntimeWarning)
                    continue
                assert contents.progress is not None
                state = asarray(np.array(contents.progress.generator, np.uint64))
                restoration.apply(dict.fromkeys(_default_generator()._cells().values(), state))
                return step
        if steps:
            raise FormatError(
                f"{caller}: every checkpoint in {self._folder!r} is damaged (steps {', '.join(map(str, steps))}). "
                "To start again, move them away or use another folder."
            )
        return None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with _locks.setdefault(self._folder, new_lock()):
            background.finish(self._folder)
            yield

    def _path(self, step: int) -> str:
        return f"{self._folder}/checkpoint-{step:08}.safetensors"

    def _steps(self) -> list[int]:
        """Newest first."""
        matches = map(_CHECKPOINT.fullmatch, io.listdir(self._folder))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    @contextlib.contextmanager
    def _opened(self, step: int) -> Iterator[sources.Contents]:
        with open_to_read(self._path(step)) as file:
            contents = sources.read_safetensors(file)
            need(contents.progress and contents.progress.step == step, f"it is not a checkpoint of step {step}")
            yield contents

    def _is_whole(self, step: int) -> bool:
        if self._verified.get(step) != (status := io.stat(self._path(step))):
            try:
                with self._opened(step) as contents:
                    for array in sorted(contents.arrays, key=lambda array: array.start):
                        array.check()
            except FormatError as error:
                return isinstance(error, NewerVersionError)
            self._verified[step] = status
        return True

    def _write(self, step: int, snapshot: Snapshot) -> None:
        # First, since they may be what fills the disk.
        for name in filter(_TEMPORARY.fullmatch, io.listdir(self._folder)):
            io.remove(f"{self._folder}/{name}")
        snapshot.write(self._path(step))
        older = [other for other in self._steps() if other < step]
        room = self.keep - 1
        while room and len(older) > room:
            room -= self._is_whole(older.pop(0))
        for other in older[room:]:
            self._verified.pop(other, None)
            if not io.isdir(self._path(other)):
                io.remove(self._path(other))
