"""Grouping loops into kernels, for any target.

A kernel visits a domain whose leading axes number its rows. It can hold elementwise work, totals of each
row and work on those totals (so a softmax and its gradient are one visit), totals of each column, and
totals of everything. Loops are placed from last to first, each with its first reader where it can be, so
a value is computed as late as possible and reaches memory only if another kernel reads it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, final

from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._compiler.work import Access, Buffer, Fallback, Fold, Handwritten, Loop, Lowered, Product, Work

# Compile time grows faster than a kernel's length.
MAX_MEMBERS = 128
# A row that is visited twice is kept in the cache meanwhile.
MAX_REVISITED_ROW = 1 << 14


class Member(NamedTuple):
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
    members: list[Member] = field(default_factory=list)
    # The members' results that go to memory.
    results: list[Buffer] = field(default_factory=list)

    @property
    def operands(self) -> list[Access]:
        own = {member.loop.result for member in self.members}
        return list(dict.fromkeys(x for member in self.members for x in member.operands if x.buffer not in own))

    def own_layout(self, is_row_value: bool) -> Layout:
        """How a member's result lies over the domain."""
        return (
            per_row(Layout.dense(self.domain[: self.split]), self.domain) if is_row_value else Layout.dense(self.domain)
        )


Step: TypeAlias = Kernel | Product | Handwritten | Fallback


def per_row(layout: Layout, domain: Shape) -> Layout:
    return Layout(layout.axes + tuple(Axis(length, 0) for length in domain[len(layout.axes) :]), layout.offset)


def fuse(lowered: Lowered) -> list[Step]:
    """The steps in the order in which they run."""
    steps: list[Step] = []
    ranks: dict[Step, int] = {}
    readers: dict[Buffer, list[tuple[Step, Layout]]] = defaultdict(list)
    nearest: dict[Shape, Kernel] = {}
    returned = {output.buffer for output in lowered.outputs}
    for work in reversed(_with_scalars_first(lowered)):
        step: Step
        if isinstance(work, Loop):
            reads = readers.pop(work.result, [])
            first = max((reader for reader, _ in reads), key=ranks.__getitem__, default=None)
            sibling = nearest.get(work.domain)
            if isinstance(first, Kernel) and _join(first, work, [at for reader, at in reads if reader is first]):
                step = first
            elif sibling and (first is None or ranks[sibling] > ranks[first]) and _join(sibling, work, []):
                step = sibling
            else:
                step = nearest[work.domain] = Kernel(work.domain)
                _join(step, work, [])
            is_read_elsewhere = any(reader is not step for reader, _ in reads)
            if is_read_elsewhere or work.result in returned or work.fold in (Fold.LEADING, Fold.ALL):
                step.results.append(work.result)
            operands = step.members[-1].operands
        else:
            step, operands = work, work.operands
        if step not in ranks:
            ranks[step] = len(steps)
            steps.append(step)
        for buffer, layout in operands:
            readers[buffer].append((step, layout))
    for step in steps:
        if isinstance(step, Kernel):
            step.members.reverse()
    return steps[::-1]


def _with_scalars_first(lowered: Lowered) -> list[Work]:
    """Arithmetic on scalar inputs, such as an optimizer's rates, then makes one kernel and not one for each user."""
    late: set[Buffer] = set()
    scalars: list[Work] = []
    others: list[Work] = []
    for work in lowered.work:
        is_early = isinstance(work, Loop) and not work.domain and late.isdisjoint(x.buffer for x in work.operands)
        (scalars if is_early else others).append(work)
        late.update(() if is_early else work.results)
    return scalars + others


def _join(kernel: Kernel, loop: Loop, reads: list[Layout]) -> bool:
    """Add `loop` to `kernel`, whose members read it through `reads`, unless it does not fit."""
    domain, size = kernel.domain, math.prod(loop.domain)
    is_smaller = size != math.prod(domain)
    if len(kernel.members) >= MAX_MEMBERS or (loop.fold and is_smaller):
        return False
    if reads and loop.fold in (Fold.LEADING, Fold.ALL):
        return False
    split = kernel.split
    if is_smaller or loop.fold in (Fold.TRAILING, Fold.LEADING):
        rows = size // loop.result.size if loop.fold is Fold.LEADING else loop.result.size
        split = next((k for k in range(1, len(domain)) if math.prod(domain[:k]) == rows), None)
        if split is None or kernel.split not in (None, split):
            return False
        if is_smaller and kernel.split is None and not loop.is_per_row:
            return False
    is_row_value = is_smaller or loop.fold is Fold.TRAILING
    if is_row_value and reads and math.prod(domain[split:]) > MAX_REVISITED_ROW:
        return False
    operands = []
    for buffer, layout in loop.operands:
        reshaped = layout.reshape(domain[:split] if is_smaller else domain)
        if reshaped is None:
            return False
        operands.append(Access(buffer, per_row(reshaped, domain)))
    own = Kernel(domain, split).own_layout(is_row_value)
    if any(layout != own for layout in reads):
        return False
    kernel.split = split
    kernel.members.append(Member(loop, operands, is_row_value))
    return True
