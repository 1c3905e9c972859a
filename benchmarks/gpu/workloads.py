"""The CPU's workloads as a GPU runs them, and the large ones that its targets need."""

from dataclasses import replace
from functools import partial
from typing import Any

from .. import workloads
from ..contenders import GPU_CONTENDERS, OURS
from ..workloads import Workload

Shape = tuple[int, ...]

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


def _cast(name: str, program: str, dtype: str, shape: Shape, odd_shape: Shape, **rest: Any) -> Workload:
    sizes = [{"shape": own, "dtype": dtype} for own in (shape, odd_shape)]
    return _large(name, program, *sizes, **{"entrants": (OURS, "torch")} | rest)


# Workloads that have a target come first, so that a slow machine's deadlines fall on the others.
_TABLE = [
    _from_cpu("small-ops"),
    _large("large-ops", "chain", {"elements": 2**19, "steps": 100}, {"elements": 2**19 + 3, "steps": 101}, eager=True),
    _large("mixed-ops", "mixed_ops", {"width": 64, "steps": 50}, {"width": 67, "steps": 51}, eager=True),
    # Each moves about 1 GiB, which is many times any L2 cache and far outlasts a launch.
    _large(COPY, "copy", {"elements": 2**27}, {"elements": 2**27 - 39}, entrants=("cupy",)),
    _large("large-multiply-add", "multiply_add", {"elements": 2**26}, {"elements": 2**26 - 5}),
    _large("large-pointwise", "pointwise", {"elements": 2**27}, {"elements": 2**27 - 39}),
    _large("large-rows", "rows", {"count": 81920, "width": 1024}, {"count": 81919, "width": 1031}),
    _large("product", "product", {"shape": (4096, 4096)}, {"shape": (4099, 4099)}, eager=True),
    _large("batched-product", "product", {"shape": (32, 1024, 1024)}, {"shape": (31, 1031, 1031)}, eager=True),
    _cast("float16-product", "product", "float16", (8192, 8192), (8199, 8199), eager=True, entrants=_EAGER),
    _cast("bfloat16-product", "product", "bfloat16", (8192, 8192), (8199, 8199), eager=True, entrants=_EAGER),
    # CuPy has no such product.
    _cast("batched-bfloat16-product", "product", "bfloat16", (64, 2048, 2048), (63, 2051, 2051), eager=True),
    _large("stencil", "stencil", {"shape": (1024, 1024), "steps": 50}, {"shape": (1021, 1031), "steps": 51}),
    *map(_from_cpu, ["mlp", "transformer", "tiny-mlp"]),
    _cast("attention", "attention", "bfloat16", (8, 12, 1024, 64), (7, 11, 1031, 64)),
    _cast("long-attention", "attention", "bfloat16", (2, 16, 4096, 64), (3, 11, 4099, 72)),
    _cast("float32-attention", "attention", "float32", (8, 12, 1024, 64), (7, 11, 1031, 64)),
    _cast("convolution", "convolution", "bfloat16", (32, 128, 28, 28), (31, 131, 29, 27)),
    *map(_from_cpu, ["small-tape", "eager-mlp", "pointwise", "rows", "wave"]),
]
NAMES = [workload.name for workload in _TABLE]


def select(names: list[str], *, odd: bool = False) -> list[Workload]:
    """The named workloads, and the copy if one of them is measured against it."""
    wanted = {*names, COPY} if ARRAYS_MOVED.keys() & names else set(names)
    return [w.resized(**w.odd_sizes) if odd else w for w in _TABLE if w.name in wanted]
