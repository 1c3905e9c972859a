"""Letting results have the memory of operands that are not needed again."""

from collections import Counter
from collections.abc import Sequence

from tensorrt_lite._compiler.loops.ir import Access, Fallback, Loop, LoopProgram, MemRef, Work, buffers_read, copy_of
from tensorrt_lite._compiler.loops.loop_nest import LoopNest
from tensorrt_lite._compiler.passes.fusion import Kernel, Step

# A smaller operand stays in the cache anyway.
MIN_REUSED_SIZE = 1 << 10


def _never_overwritten(lowered: LoopProgram) -> set[MemRef]:
    # What a fallback returns may be a view of anything.
    returned = (x for work in lowered.work if isinstance(work, Fallback) for x in work.results)
    return {*lowered.inputs, *(x.buffer for x in lowered.outputs), *returned}


def write_in_place(lowered: LoopProgram) -> None:
    """Let each write to a part change its table, which is copied first if later work needs it."""
    fallbacks = [work for work in lowered.work if isinstance(work, Fallback)]
    needed = _never_overwritten(lowered)
    backwards: list[Work] = []
    for work in reversed(lowered.work):
        backwards.append(work)
        reads = buffers_read(work)
        if isinstance(work, Loop) and work.place and (table := work.table):
            if table in needed or table.constant is not None:
                work.table = MemRef(table.size, table.dtype)
                backwards.append(copy_of(table, work.table))
            work.table.host = work.result.home
        needed.update(reads)
    lowered.work = backwards[::-1]
    # Only in the workspace is a fallback's view of its operand noticed, and copied before the next write.
    exposed = {x.buffer.host for work in fallbacks for x in work.operands}
    for position, (buffer, layout) in enumerate(lowered.outputs):
        if buffer in exposed:
            lowered.work.append(copy := copy_of(buffer, MemRef(buffer.size, buffer.dtype)))
            lowered.outputs[position] = Access(copy.result, layout)


def reuse_operands(steps: list[Step], lowered: LoopProgram) -> list[Step]:
    """Let kernels store results over what they have just read, which saves fetching other memory into the cache."""
    needed = _never_overwritten(lowered)
    needed.update(x.buffer.home for step in steps if isinstance(step, Fallback) for x in step.operands)
    for step in reversed(steps):
        operands = step.operands
        reads = Counter(x.buffer for x in operands)
        if isinstance(step, Kernel):
            reads.update(member.loop.table for member in step.members if member.loop.table)
            spent = [x for x in operands if x.is_whole and reads[x.buffer] == 1 and x.buffer not in needed]
            if spent := [x for x in spent if x.buffer.constant is None and x.buffer.size >= MIN_REUSED_SIZE]:
                _pair(step, spent)
        needed.update(reads)
    return steps


def _pair(kernel: Kernel, spent: Sequence[Access]) -> None:
    # With no row values there is one pass.
    nest = LoopNest(kernel) if any(member.is_row_value for member in kernel.members) else None
    results = [x.loop.result for x in kernel.members if not (x.is_row_value or x.loop.fold or x.loop.place)]
    free = [result for result in results if result in kernel.results]
    for operand in spent:
        buffer = operand.buffer
        late_enough = (x for x in free if not nest or nest.pass_of[x] >= nest.last_read[buffer])
        if result := next((x for x in late_enough if x.dtype == buffer.dtype), None):
            free.remove(result)
            kernel.reused[operand], buffer.host = result, result.home
