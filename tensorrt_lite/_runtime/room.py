"""How much more of the host's memory this process can fill.

The system grants more than it has, and kills the process that then uses it. So large requests are weighed first.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tensorrt_lite.errors import OutOfMemoryError

# Asking takes a fraction of a millisecond, and filling this many bytes takes a hundred times as long.
WEIGHED_FROM_BYTES = 1 << 27
# In elements of the widest dtype.
WEIGHED_FROM_SIZE = WEIGHED_FROM_BYTES // 16

_GROUPS = Path("/sys/fs/cgroup")
# A control group's limit, its use, and the name in its statistics of the cached files, which give way. By version.
_GROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _left_in_container() -> Iterator[int]:
    for limit, used, cached in _GROUP_FILES:
        # A group with no limit has the word "max" for it.
        with contextlib.suppress(OSError, ValueError, KeyError):
            left = int((_GROUPS / limit).read_text()) - int((_GROUPS / used).read_text())
            statistics = dict(map(str.split, (_GROUPS / used).with_name("memory.stat").read_text().splitlines()))
            yield left + sum(int(statistics[name]) for name in cached)


def free_bytes(*, with_swap: bool = False) -> int:
    """The least that the machine, a container and the limit on address space allow."""
    import psutil

    machine = psutil.virtual_memory()
    # Other systems make swap as they need it.
    swap = 0 if not with_swap else psutil.swap_memory().free if psutil.LINUX else machine.total
    limits = [machine.available + swap, *_left_in_container()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(cap - process.memory_info().vms)
    return max(int(min(limits)), 0)


def shortage(needed: int, free: int) -> MemoryError:
    return MemoryError(f"it needs {needed / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB are free")


def weigh(needed: int) -> None:
    """Raise if that many more bytes do not fit."""
    if needed >= WEIGHED_FROM_BYTES and needed > free_bytes() and needed > (free := free_bytes(with_swap=True)):
        raise shortage(needed, free)


def check_room(what: str, needed: int) -> None:
    """`weigh`, for a call that would make that many bytes of Python's objects."""
    try:
        weigh(needed)
    except MemoryError as error:
        raise OutOfMemoryError(f"{what}: {error}. Ask for fewer at a time.") from None
