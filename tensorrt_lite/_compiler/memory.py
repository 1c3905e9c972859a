"""Memory for compiled programs: places in one workspace, and the reuse of large blocks between calls."""

import bisect
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._compiler.loops.ir import MemRef
from tensorrt_lite._runtime import room
from tensorrt_lite._runtime.backend import HostArray

ALIGNMENT = 64
# The allocator gives smaller blocks back without touching the operating system, so they need no help.
MIN_RECYCLED_BYTES = 1 << 16
MAX_RECYCLED_BYTES = 1 << 28
MAX_RECYCLED_OF_A_SIZE = 256
# While a program with large results lives, up to this much more is kept.
MAX_EXTRA_BYTES = 1 << 31


def aligned(nbytes: int, unit: int = ALIGNMENT) -> int:
    return -(-nbytes // unit) * unit


def plan_offsets(uses: Sequence[Collection[MemRef]], start: int) -> tuple[dict[MemRef, int], int]:
    """Give each buffer an offset for the steps from its first use to its last. Also returns the end."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[MemRef, int] = {}
    gaps: list[tuple[int, int]] = []
    end = start
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in offsets:
                continue
            size = aligned(buffer.nbytes)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= size]
            if fitting:
                low, high = min(fitting, key=lambda gap: gap[1] - gap[0])
                gaps.remove((low, high))
                if low + size < high:
                    bisect.insort(gaps, (low + size, high))
            else:
                low = gaps.pop()[0] if gaps and gaps[-1][1] == end else end
                end = low + size
            offsets[buffer] = low
        for buffer in buffers:
            if last_use[buffer] == step:
                _free(gaps, offsets[buffer], offsets[buffer] + aligned(buffer.nbytes))
    return offsets, end


def _free(gaps: list[tuple[int, int]], low: int, high: int) -> None:
    place = bisect.bisect(gaps, (low, high))
    if place < len(gaps) and gaps[place][0] == high:
        high = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == low:
        place -= 1
        low = gaps.pop(place)[0]
    gaps.insert(place, (low, high))


def _new_block(nbytes: int) -> tuple[HostArray, int]:
    """An array, and the offset in it of an aligned run of `nbytes`."""
    room.weigh(nbytes)
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block, -block.ctypes.data % ALIGNMENT


# One for each call that has run at the same time as others. All programs share them.
_workspaces: list[HostArray] = []


def take_workspace(nbytes: int) -> HostArray:
    try:
        workspace = _workspaces.pop()
        if workspace.size >= nbytes:
            return workspace
        del workspace
    except IndexError:
        pass
    block, start = _new_block(nbytes)
    return block[start : start + nbytes]


def return_workspace(workspace: HostArray) -> None:
    if workspace.size <= 4 * MAX_RECYCLED_BYTES:
        _workspaces.append(workspace)


def _holders(entry: tuple[HostArray, int]) -> int:
    return sys.getrefcount(entry[0])


class _Recycler:
    """Hands out results whose pages are already mapped: a fresh page costs more than most kernels.

    Every view of a block refers to it, so one that only this object refers to is free.
    """

    def __init__(self) -> None:
        self._lock = new_lock()
        self._blocks: dict[int, list[tuple[HostArray, int]]] = defaultdict(list)
        self._bytes = 0
        self._extras: dict[int, int] = {}
        self._unheld = _holders(_new_block(0))

    def expect(self, program: object, nbytes: int) -> None:
        """Make room for the results of two calls, since a training step's new state is made beside the old."""
        if 2 * nbytes > MAX_RECYCLED_BYTES:
            self._extras[id(program)] = min(2 * nbytes, MAX_EXTRA_BYTES)
            weakref.finalize(program, self._forget, id(program))

    def _forget(self, program: int) -> None:
        # The garbage collector may call this while the lock is held.
        del self._extras[program]
        self._blocks, self._bytes = defaultdict(list), 0

    def empty(self, buffer: MemRef) -> HostArray:
        nbytes = buffer.size * buffer.dtype.itemsize
        with self._lock:
            for entry in self._blocks.get(nbytes, ()):
                if _holders(entry) == self._unheld:
                    break
            else:
                entry = self._add(nbytes)
            return np.ndarray(buffer.size, buffer.dtype, *entry)

    def _add(self, nbytes: int) -> tuple[HostArray, int]:
        limit = MAX_RECYCLED_BYTES + max(self._extras.copy().values(), default=0)
        if self._bytes + nbytes > limit or len(self._blocks[nbytes]) >= MAX_RECYCLED_OF_A_SIZE:
            self._blocks.clear()
            self._bytes = 0
        entry = _new_block(nbytes)
        if nbytes <= limit:
            self._blocks[nbytes].append(entry)
            self._bytes += nbytes
        return entry


_recycler = _Recycler()
recycled, expect_results = _recycler.empty, _recycler.expect
