"""How a fused kernel's elements are cut up for the CPU.

Chunks go to the thread pool: blocks of rows and, where rows need not be seen whole, blocks of each row's tiles. A
tile is run in strips of a constant length. The cuts depend on the shape alone, so sums repeat on any number of threads.
"""

import re
from collections.abc import Sequence
from typing import final

from tensorrt_lite._compiler.loops.ir import Access, Fold, MemRef
from tensorrt_lite._compiler.loops.loop_nest import LoopNest
from tensorrt_lite._compiler.passes.fusion import FusedLoop

# A tile's sum is taken in the elements' dtype. A line's last tile also takes in what would be too short for another.
TILE, MIN_TILE = 1024, 128
# The floats in the widest vector, which is the shortest strip.
VECTOR = 16
# Scalar operations that make a chunk worth handing to another thread, and the most chunks.
CHUNK_COST = 1 << 17
MAX_CHUNKS = 256
# Each block of rows has its own column totals, which one thread adds up at the end.
MAX_COLUMN_BLOCKS = 32
# A kernel of fewer elements finds them in the cache. Others ask for those that lie at least so far ahead.
MIN_PREFETCHED, MIN_LEAD = 1 << 17, 512
_LONG_CALL = re.compile(r"\b(?!fabs|copysign|floor|ceil|rint|trunc)\w+\(")


def long_functions(members: Sequence[FusedLoop]) -> int:
    return sum(bool(_LONG_CALL.search(member.loop.expression)) for member in members)


def _cost(members: Sequence[FusedLoop]) -> int:
    return len(members) + 11 * long_functions(members)


@final
class Tiling:
    def __init__(self, nest: LoopNest) -> None:
        self._nest = nest
        self.last = nest.shape[-1]
        self.strip = 2 * VECTOR if self.last >= 4 * VECTOR else VECTOR
        self.tiles = max((self.last - MIN_TILE) // TILE + 1, 1)
        self.segments = nest.row_length // self.last * self.tiles
        self.takes_turns = nest.members[0].loop.may_collide
        cost = nest.rows * nest.row_length * (_cost(nest.members) + len(nest.loads))
        wanted = 1 if self.takes_turns else max(1, min(cost // CHUNK_COST, MAX_CHUNKS))
        # Kernels of like cost then cut alike, so each thread meets the rows that its cache holds.
        wanted = 1 << wanted.bit_length() - 1
        if any(member.loop.fold is Fold.LEADING for member in nest.members):
            self.segment_blocks = 1 if nest.has_row_values else min(wanted, self.segments)
            self.row_blocks = max(1, min(wanted // self.segment_blocks, nest.rows // 16, MAX_COLUMN_BLOCKS))
        else:
            self.row_blocks = min(wanted, nest.rows)
            self.segment_blocks = 1 if nest.has_row_values else min(wanted // self.row_blocks, self.segments)
        self.chunks = self.row_blocks * self.segment_blocks
        self.lead = max(nest.row_length if len(nest.passes) > 1 else 0, MIN_LEAD)

    def carriers(self) -> dict[MemRef, MemRef]:
        """For each carried value, the first that had its array. Sharing them keeps a row in the first-level cache."""
        nest = self._nest
        carriers: dict[MemRef, MemRef] = {}
        busy_until: dict[MemRef, int] = {}
        for buffer in sorted(nest.carried, key=nest.pass_of.__getitem__):
            free = (x for x, end in busy_until.items() if end < nest.pass_of[buffer] and x.dtype == buffer.dtype)
            carriers[buffer] = carrier = next(free, buffer)
            busy_until[carrier] = nest.last_read[buffer]
        return carriers

    def prefetched(self, number: int) -> list[Access | MemRef]:
        """The operands and results that a pass asks for in advance, so that memory is busy while it computes."""
        nest, size = self._nest, self._nest.rows * self._nest.row_length
        if size < MIN_PREFETCHED or (len(nest.passes) == 1 and not long_functions(nest.members)):
            return []
        loads = [x for x in nest.loads if x.is_whole and x not in nest.reused]
        stores = [x for x in nest.stored if x.size == size and not nest.makers[x].loop.place]
        costliest_first = sorted(range(len(nest.passes)), key=lambda n: -_cost(nest.passes[n]))
        streams: list[Access | MemRef] = [*loads, *stores]
        return streams[costliest_first.index(number) :: len(nest.passes)]
