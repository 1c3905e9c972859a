"""What the kernels of loops do between their steps."""

import itertools
from collections.abc import Iterable, Iterator

from tensorrt_lite._runtime import checks
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Executor, is_abandoned
from tensorrt_lite.errors import CancelledError


def is_true(predicate: Array, device: Device) -> bool:
    """Wait for a predicate. One that was computed from a bad index must not decide anything."""
    answer = bool(device._backend.download(predicate))
    if checks.has_begun():
        checks.raise_begun()
    return answer


def steps(positions: Iterable[int] | None = None) -> Iterator[int]:
    """The positions, or no end of them, for as long as somebody may want the result."""
    interruptions = Executor.interruptions
    for position in itertools.count() if positions is None else positions:
        if Executor.interruptions != interruptions or is_abandoned():
            raise CancelledError("A loop was stopped by Ctrl-C or by its CancellationManager.")
        if checks.count_begun() > checks.MAX_OPEN:
            checks.raise_begun()
        yield position
