"""A kernel as a loop nest, for any target: merged axes, and the passes that each row needs."""

import math
from collections.abc import Sequence
from typing import final

from tensorrt_lite._base.layout import Axis, Layout, can_merge
from tensorrt_lite._compiler.loops.ir import Access, Fold, MemRef
from tensorrt_lite._compiler.passes.fusion import FusedLoop, Kernel


@final
class LoopNest:
    """`axes[access]` gives an access's axes: `split` that number the rows, then at least one within a row.

    A row is visited in `passes`. The members of `before[n]` are computed once a row, ahead of pass `n`;
    the last entry comes after the last pass.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.members = kernel.members
        self.loads = kernel.operands
        self.reused = kernel.reused
        self.makers = {member.loop.result: member for member in kernel.members}
        self.stored = [member.loop.result for member in kernel.members if member.loop.result in kernel.results]
        self.has_row_values = any(member.is_row_value for member in kernel.members)
        self._merge_axes(kernel)
        self._assign_passes()

    def _merge_axes(self, kernel: Kernel) -> None:
        layouts = [access.layout for access in self.loads]
        runs: list[list[int]] = []
        for axis in range(len(kernel.domain)):
            if runs and axis != kernel.split and all(can_merge(at.axes[axis - 1], at.axes[axis]) for at in layouts):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        self.shape = tuple(math.prod(kernel.domain[axis] for axis in run) for run in runs) or (1,)
        self.split = len(self.shape) - 1 if kernel.split is None else sum(run[0] < kernel.split for run in runs)
        self.rows = math.prod(self.shape[: self.split])
        self.row_length = math.prod(self.shape[self.split :])

        def merged(layout: Layout) -> Sequence[Axis]:
            pairs = zip(runs, self.shape, strict=False)
            return [layout.axes[run[-1]]._replace(length=length) for run, length in pairs] or [Axis(1, 0)]

        self.axes: dict[Access, Sequence[Axis]] = {access: merged(access.layout) for access in self.loads}

    def _assign_passes(self) -> None:
        # The first pass in which each result is known.
        ready: dict[MemRef, int] = {}
        self.pass_of: dict[MemRef, int] = {}
        for member in self.members:
            earliest = max((ready.get(buffer, 0) for buffer, _ in member.operands), default=0)
            self.pass_of[member.loop.result] = earliest
            ready[member.loop.result] = earliest + (member.loop.fold is Fold.TRAILING)
        # An element's value waits for the first pass that reads it, so that fewer are carried between passes.
        first_read: dict[MemRef, int] = {}
        self.carried: dict[MemRef, None] = {}
        for member in reversed(self.members):
            result = member.loop.result
            if not member.is_row_value and member.loop.fold is None:
                self.pass_of[result] = first_read.get(result, self.pass_of[result])
            for buffer, _ in member.operands:
                first_read[buffer] = min(first_read.get(buffer, self.pass_of[result]), self.pass_of[result])
        in_passes = [member for member in self.members if member.loop.fold or not member.is_row_value]
        count = 1 + max(self.pass_of[member.loop.result] for member in in_passes)
        self.passes: list[list[FusedLoop]] = [[] for _ in range(count)]
        self.before: list[list[FusedLoop]] = [[] for _ in range(count + 1)]
        self.last_read: dict[MemRef, int] = {}
        for member in self.members:
            number = self.pass_of[member.loop.result]
            (self.before if member.is_row_value and not member.loop.fold else self.passes)[number].append(member)
            for buffer, _ in member.operands:
                self.last_read[buffer] = max(self.last_read.get(buffer, 0), number)
                if buffer in self.makers and not self.makers[buffer].is_row_value and self.pass_of[buffer] < number:
                    self.carried[buffer] = None
