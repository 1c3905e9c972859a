"""How a fused kernel's elements are shared out among CUDA threads.

A group of threads in one block works on one tile of one row at a time, each thread on a pack of adjacent
elements. Groups stride over the rows, and within a row over its tiles. A kernel in which nothing depends on
rows has a single row. The shares depend on the shape alone, so sums repeat from run to run and card to card.
"""

import math
from typing import final

from tensorrt_lite._base import dtypes
from tensorrt_lite._compiler.loops.ir import POSITIONS, Access, Fold, MemRef
from tensorrt_lite._compiler.loops.loop_nest import LoopNest
from tensorrt_lite._compiler.passes.fusion import MAX_REVISITED_ROW

BLOCK = 256
WARP = 32
PACK_BYTES = 16
MAX_BLOCKS = 1 << 16
# Enough to fill the largest card. Where each block leaves a partial total, more would only cost.
FILLING_BLOCKS = 1024
# A thread has 255 registers of 4 bytes. This many may go to packs, and again to what it keeps of a row.
REGISTER_BUDGET = 96
# Past this, a position plus a stride may not fit 32 bits.
MAX_NARROW_INDEX = 1 << 30


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


def _registers(buffers: list[MemRef]) -> int:
    return sum(max(buffer.dtype.itemsize // 4, 1) for buffer in buffers)


@final
class LaunchGeometry:
    def __init__(self, nest: LoopNest) -> None:
        self._nest = nest
        folds = [member.loop for member in nest.members if member.loop.fold]
        columns = [loop.result for loop in folds if loop.fold is Fold.LEADING]
        has_total = any(loop.fold is Fold.ALL for loop in folds)
        self.split = nest.split if nest.has_row_values or columns else 0
        self.rows = math.prod(nest.shape[: self.split])
        self.row_length = math.prod(nest.shape[self.split :])
        self.pack = self._pack_length()
        packs = max(self.row_length // self.pack, 1)
        most_blocks = FILLING_BLOCKS if has_total or columns else MAX_BLOCKS

        if not self.split:
            self.group = BLOCK
            self.tiles = min(math.ceil(packs / (BLOCK * (8 if has_total else 1))), most_blocks)
        elif not nest.has_row_values:
            self.group = min(_power_of_two(packs), BLOCK)
            self.tiles = math.ceil(packs / self.group)
        elif self.row_length <= MAX_REVISITED_ROW:
            self.group, self.tiles = min(_power_of_two(self.row_length / 8), BLOCK), 1
        else:
            self.group = BLOCK
            self.tiles = min(math.ceil(packs / (4 * BLOCK)), math.ceil(FILLING_BLOCKS / self.rows))
        per_block = BLOCK // self.group
        self.row_groups = min(self.rows, max(most_blocks * per_block // self.tiles, 1))
        if columns:
            # Each group writes a whole row of partial totals, which should stay small beside what it reads.
            spread = FILLING_BLOCKS // 8 * per_block // self.tiles if nest.has_row_values else 1
            self.row_groups = min(self.row_groups, max(self.rows // 8, spread, 1))
        self.blocks = math.ceil(self.row_groups * self.tiles / per_block)
        self.turns = math.ceil(packs / (self.group * self.tiles))
        # Otherwise each pass computes again what it needs, and column totals build up in memory.
        kept, share = _registers([*nest.carried, *columns]), self.turns * self.pack
        self.keeps_row = 0 < kept * share <= REGISTER_BUDGET and share <= 32

        sizes = [self.rows * self.row_length, self.row_groups * self.tiles * self.group * self.pack]
        sizes += [sum(abs(axis.stride) * axis.length for axis in axes) for axes in nest.axes.values()]
        self.index_type = "i32" if max(sizes) <= MAX_NARROW_INDEX else "i64"

    def _pack_length(self) -> int:
        nest = self._nest
        streamed = [x.buffer for x in nest.loads if x.buffer is not POSITIONS and nest.axes[x][-1].stride == 1]
        streamed += [x for x in nest.stored if not nest.makers[x].is_row_value and nest.makers[x].loop.fold is None]
        narrowest = min((buffer.dtype.itemsize for buffer in streamed if buffer.dtype != dtypes.bool_), default=4)
        pack = min(PACK_BYTES // narrowest, 8)
        # Only a single axis can leave a few elements over, since other lines would start out of alignment.
        must_divide = len(nest.shape) > 1 or nest.shape[-1] < pack
        while pack > 1 and ((must_divide and nest.shape[-1] % pack) or pack * _registers(streamed) > REGISTER_BUDGET):
            pack //= 2
        return pack

    def is_packed(self, access: Access, pack: int) -> bool:
        """Whether each pack of an operand is adjacent and aligned in memory. Every buffer starts aligned."""
        *others, last = self._nest.axes[access]
        steps = [access.layout.offset, *(axis.stride for axis in others)]
        is_adjacent = access.buffer is not POSITIONS and last.stride == 1 and not last.shift
        return pack > 1 and is_adjacent and all(step % pack == 0 for step in steps)

    def partial_count(self, fold: Fold | None) -> int:
        """How many partial totals the threads leave for each element of a reduction's result."""
        return self.blocks if fold is Fold.ALL else self.row_groups if fold is Fold.LEADING else self.tiles
