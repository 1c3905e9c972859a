"""Letting writes to parts change their table, which is copied first only if something else needs it."""

from tensorrt_lite._compiler.work import Access, Buffer, Fallback, Loop, Lowered, Work, buffers_read, copy_of


def write_in_place(lowered: Lowered) -> None:
    """Afterwards no work reads a table later than the write to it, and the two lie in the same memory."""
    fallbacks = [work for work in lowered.work if isinstance(work, Fallback)]
    # What a fallback returns may be a view of anything.
    needed = {*lowered.inputs, *(x.buffer for x in lowered.outputs), *(x for work in fallbacks for x in work.results)}
    backwards: list[Work] = []
    for work in reversed(lowered.work):
        backwards.append(work)
        reads = buffers_read(work)
        if isinstance(work, Loop) and work.place and (table := work.table):
            if table in needed or table.constant is not None:
                work.table = Buffer(table.size, table.dtype)
                backwards.append(copy_of(table, work.table))
            work.table.host = work.result.home
        needed.update(reads)
    lowered.work = backwards[::-1]
    # Only in the workspace is a fallback's view of its operand noticed, and copied before the next write.
    exposed = {x.buffer.host for work in fallbacks for x in work.operands}
    for position, (buffer, layout) in enumerate(lowered.outputs):
        if buffer in exposed:
            lowered.work.append(copy := copy_of(buffer, Buffer(buffer.size, buffer.dtype)))
            lowered.outputs[position] = Access(copy.result, layout)
