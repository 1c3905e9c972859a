"""The CPU's workloads as a GPU runs them, and the large ones that its targets need."""

from dataclasses import replace
from functools import partial

from .. import workloads
from ..contenders import GPU_CONTENDERS, OURS
from ..workloads import Workload

COPY = "copy"
# For each memory-bound workload, how many full-sized arrays any implementation must read or write.
ARRAYS_MOVED = {COPY: 2, "large-multiply-add": 4, "large-pointwise": 2, "large-rows": 3}

_EAGER = (OURS, "cupy", "torch")
_large = partial(Workload, gpu=True, entrants=_EAGER)


def _from_cpu(name: str) -> Workload:
    workload = workloads.select(name)
    entrants = _EAGER if workload.eager else GPU_CONTENDERS
    # Nobody would write a transformer's backward pass in bare CuPy.
    entrants = tuple(entrant for entrant in entrants if (entrant, name) != ("cupy", "transformer"))
    graphs = not workload.eager and workload.program in ("sgd_step", "transformer")
    return replace(workload, gpu=True, graphs=graphs, entrants=entrants, reach=None, aim=None)


# Workloads that have a target come first, so that a slow machine's deadlines fall on the others.
_TABLE = [
    _from_cpu("small-ops"),
    # Each moves about 1 GiB, which is many times any L2 cache and far outlasts a launch.
    _large(COPY, "copy", {"elements": 2**27}, {"elements": 2**27 - 39}, entrants=("cupy",)),
    _large("large-multiply-add", "multiply_add", {"elements": 2**26}, {"elements": 2**26 - 5}),
    _large("large-pointwise", "pointwise", {"elements": 2**27}, {"elements": 2**27 - 39}),
    _large("large-rows", "rows", {"count": 81920, "width": 1024}, {"count": 81919, "width": 1031}),
    _large("product", "product", {"shape": (4096, 4096)}, {"shape": (4099, 4099)}, eager=True),
    _large("batched-product", "product", {"shape": (32, 1024, 1024)}, {"shape": (31, 1031, 1031)}, eager=True),
    *map(_from_cpu, ["mlp", "transformer", "tiny-mlp", "small-tape", "eager-mlp", "pointwise", "rows", "wave"]),
]
NAMES = [workload.name for workload in _TABLE]


def select(names: list[str], *, odd: bool = False) -> list[Workload]:
    """The named workloads, and the copy if one of them is measured against it."""
    wanted = {*names, COPY} if ARRAYS_MOVED.keys() & names else set(names)
    return [w.resized(**w.odd_sizes) if odd else w for w in _TABLE if w.name in wanted]
