"""Grouping loops into kernels, for any target.

A kernel visits a domain whose leading axes number its rows. It can hold elementwise work, totals of each
row and work on those totals (so a softmax and its gradient are one visit), totals of each column, and
totals of everything. Loops are placed from last to first, each with its first reader where it can be, so
a value is computed as late as possible and reaches memory only if another kernel reads it.
A cheap one does not even then: each kernel computes it again.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, final

from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._compiler.loops import ir
from tensorrt_lite._compiler.loops.ir import Access, Fold, Loop, LoopProgram, MemRef, Work, buffers_read

# Compile time grows faster than a kernel's length.
MAX_MEMBERS = 128
# A total takes as long to compile as dozens of maps. With this many, a kernel takes in only those that it reads.
MAX_FOLDS = 12
# A row that is visited twice is kept in the cache meanwhile.
MAX_REVISITED_ROW = 1 << 14
# The longest chain of cheap loops that a kernel computes again.
MAX_RECOMPUTED = 4
# A loop does not wait for its reader if that keeps more arrays than this alive, each of at least so many bytes.
MAX_HELD, MIN_HELD_BYTES = 3, 1 << 15
_COSTLY = re.compile(r"\w\(|[/%]")


class FusedLoop(NamedTuple):
    loop: Loop
    # The loop's operands over the kernel's whole domain.
    operands: list[Access]
    # Whether the result is one value for each row.
    is_row_value: bool


@final
@dataclass(slots=True, eq=False)
class Kernel:
    domain: Shape
    # How many leading axes number the rows, if any member cares.
    split: int | None = None
    members: list[FusedLoop] = field(default_factory=list)
    # The members' results that go to memory.
    results: list[MemRef] = field(default_factory=list)
    # Operands that are not needed again, and the results that overwrite them.
    reused: dict[Access, MemRef] = field(default_factory=dict)

    @property
    def operands(self) -> list[Access]:
        own = {member.loop.result for member in self.members}
        return list(dict.fromkeys(x for member in self.members for x in member.operands if x.buffer not in own))


Step: TypeAlias = Kernel | ir.Matmul | ir.CustomCall | ir.Fallback


def _over_rows(layout: Layout, domain: Shape) -> Layout:
    return Layout(layout.axes + tuple(Axis(length, 0) for length in domain[len(layout.axes) :]), layout.offset)


def fuse(lowered: LoopProgram) -> list[Step]:
    """The steps in the order in which they run."""
    return _Fusion(lowered).run()


# The layouts through which each step reads a buffer. A table has None.
_Reads: TypeAlias = dict[Step, list[Layout | None]]


class _Fusion:
    def __init__(self, lowered: LoopProgram) -> None:
        self.works = _with_totals_last(_with_scalars_first(lowered.work))
        self.returned = {output.buffer for output in lowered.outputs}
        self.sources = _large_sources(self.works)
        # The steps so far, last first. One of a higher rank runs earlier.
        self.ranks: dict[Step, int] = {}
        self.readers: dict[MemRef, _Reads] = defaultdict(dict)
        self.nearest: dict[Shape, Kernel] = {}
        self.rank_of_unfused = -1
        self.rank_of_write: dict[MemRef, int] = {}
        self.recomputed_after: Counter[MemRef] = Counter()

    def run(self) -> list[Step]:
        for work in reversed(self.works):
            if isinstance(work, Loop):
                self.place(work)
            else:
                self.ranks[work] = self.rank_of_unfused = len(self.ranks)
                self.note_reads(work, work.operands)
                if isinstance(work, ir.Fallback) and work.node.overwrites:
                    self.rank_of_write[work.operands[0].buffer] = self.ranks[work]
        for step in self.ranks:
            if isinstance(step, Kernel):
                step.members.reverse()
        return list(reversed(self.ranks))

    def note_reads(self, step: Step, operands: Iterable[tuple[MemRef, Layout | None]]) -> None:
        for buffer, layout in operands:
            self.readers[buffer].setdefault(step, []).append(layout)

    def place(self, loop: Loop) -> None:
        reads = self.readers.pop(loop.result, {})
        # It has to come before whatever overwrites an operand.
        lowest = 1 + max(self.rank_of_write.get(buffer, -1) for buffer in buffers_read(loop))
        if len(reads) > 1 and self.recompute(loop, reads, lowest):
            return
        for step in self.candidates(loop, reads, lowest):
            if fit := _fit(step, loop, reads.get(step, [])):
                break
        else:
            fit = _fit(Kernel(loop.domain), loop, [])
            assert fit
            self.ranks[fit.kernel] = len(self.ranks)
            self.nearest[loop.domain] = fit.kernel
        self.join(fit)
        kernel = fit.kernel
        is_read_elsewhere = any(reader is not kernel for reader in reads)
        if is_read_elsewhere or loop.result in self.returned or loop.fold in (Fold.LEADING, Fold.ALL) or loop.place:
            kernel.results.append(loop.result)
        if loop.place and loop.table:
            self.rank_of_write[loop.table] = self.ranks[kernel]

    def candidates(self, loop: Loop, reads: _Reads, lowest: int) -> list[Step]:
        """The steps that `loop` could be part of, best first."""
        first, sibling = max(reads, key=self.ranks.__getitem__, default=None), self.nearest.get(loop.domain)
        steps: list[Step] = [] if first is None else [first]
        if sibling and (first is None or self.ranks[sibling] > self.ranks[first]):
            steps.append(sibling)
        # A running total, such as the gradient of what each step of a loop reads, takes in its terms as they come.
        if sum(source not in self.readers for source in self.sources.get(loop.result, ())) > MAX_HELD:
            steps.reverse()
            lowest = max(lowest, self.rank_of_unfused)
        return [step for step in steps if self.ranks[step] >= lowest]

    def recompute(self, loop: Loop, reads: _Reads, lowest: int) -> bool:
        """Give `loop` to each of its readers, if that is cheaper than storing its result."""
        depth = self.recomputed_after[loop.result] + 1
        if depth > MAX_RECOMPUTED or loop.result in self.returned or not _is_cheap(loop):
            return False
        fits = [fit for step, at in reads.items() if self.ranks[step] >= lowest and (fit := _fit(step, loop, at))]
        if len(fits) < len(reads):
            return False
        for fit in fits:
            self.join(fit)
        for buffer, _ in loop.operands:
            self.recomputed_after[buffer] = max(self.recomputed_after[buffer], depth)
        return True

    def join(self, fit: "_Fit") -> None:
        kernel, split, member = fit
        kernel.split = split
        kernel.members.append(member)
        self.note_reads(kernel, member.operands)
        if member.loop.table:
            self.note_reads(kernel, [(member.loop.table, None)])


def _is_cheap(loop: Loop) -> bool:
    """Whether it is a few instructions, and reads in order no more memory than its result would take."""
    large = {x for x in loop.operands if x.buffer.size >= loop.result.size}
    is_simple = loop.domain and not (loop.fold or loop.check or loop.table or loop.place)
    is_light = len(large) <= 1 and all(x.is_whole and x.buffer.nbytes <= loop.result.nbytes for x in large)
    return bool(is_simple and is_light and not _COSTLY.search(loop.expression))


def _large_sources(works: Sequence[Work]) -> dict[MemRef, list[MemRef]]:
    """For each large map, a few of the temporaries of its size that it reads, itself or by maps that only it reads."""
    uses = Counter(buffer for work in works for buffer in set(buffers_read(work)))
    made: set[MemRef] = set()
    sources: dict[MemRef, list[MemRef]] = {}
    for work in works:
        if isinstance(work, Loop) and not work.fold and not work.place and work.result.nbytes >= MIN_HELD_BYTES:
            large = [x for x in buffers_read(work) if x in made and x.size == work.result.size]
            found = (source for x in large for source in (sources.get(x, [x]) if uses[x] == 1 else [x]))
            sources[work.result] = list(dict.fromkeys(found))[: 4 * MAX_HELD]
        made.update(work.results)
    return sources


class _Fit(NamedTuple):
    kernel: Kernel
    split: int | None
    member: FusedLoop


def _fit(kernel: Step, loop: Loop, reads: list[Layout | None]) -> _Fit | None:
    """How `loop` would be part of `kernel`, whose members read it through `reads`, if it can."""
    if not isinstance(kernel, Kernel) or len(kernel.members) >= MAX_MEMBERS:
        return None
    # What takes turns would hold up the others.
    if kernel.members and (loop.may_collide or kernel.members[0].loop.may_collide):
        return None
    if loop.fold and not reads and sum(bool(member.loop.fold) for member in kernel.members) >= MAX_FOLDS:
        return None
    domain, size = kernel.domain, math.prod(loop.domain)
    is_smaller = size != math.prod(domain)
    if (loop.fold and is_smaller) or (reads and (loop.place or loop.fold in (Fold.LEADING, Fold.ALL))):
        return None
    split = kernel.split
    if is_smaller or loop.fold in (Fold.TRAILING, Fold.LEADING):
        rows = size // loop.result.size if loop.fold is Fold.LEADING else loop.result.size
        split = next((k for k in range(1, len(domain)) if math.prod(domain[:k]) == rows), None)
        if split is None or kernel.split not in (None, split):
            return None
        if is_smaller and kernel.split is None and not loop.is_per_row:
            return None
    is_row_value = is_smaller or loop.fold is Fold.TRAILING
    if is_row_value and reads and math.prod(domain[split:]) > MAX_REVISITED_ROW:
        return None
    operands = loop.operands if loop.domain == domain else []
    for buffer, layout in loop.operands[len(operands) :]:
        reshaped = layout.reshape(domain[:split] if is_smaller else domain)
        if reshaped is None:
            return None
        operands.append(Access(buffer, _over_rows(reshaped, domain)))
    # How the result lies over the domain.
    own = _over_rows(Layout.dense(domain[:split] if is_row_value else domain), domain)
    if any(layout != own for layout in reads):
        return None
    return _Fit(kernel, split, FusedLoop(loop, operands, is_row_value))


def _with_scalars_first(works: Sequence[Work]) -> list[Work]:
    """Arithmetic on scalar inputs, such as an optimizer's rates, then makes one kernel and not one for each user."""
    late: set[MemRef] = set()
    scalars: list[Work] = []
    others: list[Work] = []
    for work in works:
        is_early = isinstance(work, Loop) and not work.domain and not work.place and late.isdisjoint(buffers_read(work))
        (scalars if is_early else others).append(work)
        late.update(() if is_early else work.results)
    return scalars + others


def _with_totals_last(works: Sequence[Work]) -> list[Work]:
    """Work that turns column totals into outputs would else end the kernel that adds them up."""
    totals: set[MemRef] = set()
    movable: set[Work] = set()
    for work in works:
        if isinstance(work, Loop) and work.fold in (Fold.LEADING, Fold.ALL):
            totals.add(work.result)
        elif isinstance(work, Loop) and not work.fold and not work.place:
            reads = buffers_read(work)
            # What a write changes has to be read before it.
            if any(x in totals and x.size == work.result.size for x in reads) and not any(x.host for x in reads):
                totals.add(work.result)
                movable.add(work)
    needed_early: set[MemRef] = set()
    last: list[Work] = []
    others: list[Work] = []
    for work in reversed(works):
        is_last = work in movable and needed_early.isdisjoint(work.results)
        (last if is_last else others).append(work)
        needed_early.update(() if is_last else buffers_read(work))
    return (last + others)[::-1]
