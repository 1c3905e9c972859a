"""The kernels of the collectives, through host memory. Sums run in the order of ranks, so all get the same bits."""

from collections.abc import Sequence

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._devices.rendezvous import GroupMember
from tensorrt_lite._runtime.backend import HostArray, quietly

# Below this, a second exchange costs more than the copies that it saves.
MIN_SCATTERED_BYTES = 1 << 18


def _total(parts: Sequence[HostArray]) -> HostArray:
    first, *rest = parts
    if not rest:
        return first
    total = np.empty(first.shape, dtypes.accumulator(first.dtype))
    for number, part in enumerate(rest):
        quietly().run(np.add, total if number else first, part, out=total, dtype=total.dtype)
    return quietly().run(total.astype, first.dtype, copy=False)


def all_reduce(member: GroupMember, what: str, x: HostArray) -> HostArray:
    count = len(member.seat.peers)
    if count <= 2 or x.nbytes < MIN_SCATTERED_BYTES:
        return _total(member.share(what, x))
    own = _total(member.exchange(what, np.array_split(x.reshape(-1), count)))
    return np.concatenate(member.share(what, own)).reshape(x.shape)


def all_gather(member: GroupMember, what: str, x: HostArray) -> HostArray:
    return np.stack(member.share(what, x))


def reduce_scatter(member: GroupMember, what: str, x: HostArray) -> HostArray:
    return _total(member.exchange(what, [x[rank, ...] for rank in range(len(x))]))


def broadcast(member: GroupMember, what: str, x: HostArray, root: int) -> HostArray:
    is_root = member.seat.rank == root
    sent: HostArray = member.share(what, x if is_root else None)[root]
    # What comes from another process lies in the transport's memory, which is scarce.
    return x if is_root else sent.copy()
