"""Moving small work out of the way of fusion."""

from collections.abc import Sequence

from tensorrt_lite._compiler.loops.ir import Buffer, Fold, Loop, Work, buffers_read


def reordered(works: Sequence[Work]) -> list[Work]:
    return _with_totals_last(_with_scalars_first(works))


def _with_scalars_first(works: Sequence[Work]) -> list[Work]:
    """Arithmetic on scalar inputs, such as an optimizer's rates, then makes one kernel and not one for each user."""
    late: set[Buffer] = set()
    scalars: list[Work] = []
    others: list[Work] = []
    for work in works:
        is_early = isinstance(work, Loop) and not work.domain and not work.place and late.isdisjoint(buffers_read(work))
        (scalars if is_early else others).append(work)
        late.update(() if is_early else work.results)
    return scalars + others


def _with_totals_last(works: Sequence[Work]) -> list[Work]:
    """Work that turns column totals into outputs would else end the kernel that adds them up."""
    totals: set[Buffer] = set()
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
    needed_early: set[Buffer] = set()
    last: list[Work] = []
    others: list[Work] = []
    for work in reversed(works):
        is_last = work in movable and needed_early.isdisjoint(work.results)
        (last if is_last else others).append(work)
        needed_early.update(() if is_last else buffers_read(work))
    return (last + others)[::-1]
