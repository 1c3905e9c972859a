"""How much of its machine each task gets."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorrt_lite.errors import ConfigError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Enough to keep a task off a node that offers no CPUs, and little enough to leave room for tasks that come later.
_TOKEN_CPUS = 0.01

Nodes = Sequence[Mapping[str, float]]


def equal_share(nodes: Nodes, resource: str, tasks: int) -> int:
    """The most of a resource, in whole units, that each of `tasks` can have."""
    amounts = [node.get(resource, 0) for node in nodes]
    shares = range(int(max(amounts, default=0)), 0, -1)
    return next((share for share in shares if sum(amount // share for amount in amounts) >= tasks), 0)


def actor_options(nodes: Nodes, tasks: int, cpus: float | None, gpus: float) -> dict[str, Any]:
    threads = max(1, int(cpus or equal_share(nodes, "CPU", tasks)))
    # BLAS reads these when it is loaded, so they must be there when the process starts.
    variables = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    return {"num_cpus": cpus or _TOKEN_CPUS, "num_gpus": gpus, "runtime_env": {"env_vars": variables}}


def describe(nodes: Nodes, tasks: int, cpus: float | None, gpus: float) -> str:
    have = [sum(node.get(resource, 0) for node in nodes) for resource in ("CPU", "GPU")]
    return (
        f"{tasks} tasks need {cpus or _TOKEN_CPUS:g} CPUs and {gpus:g} GPUs each, "
        f"and Ray has {have[0]:g} CPUs and {have[1]:g} GPUs in all, on {len(nodes)} node(s)"
    )


def check_room(nodes: Nodes, tasks: int, cpus: float | None, gpus: float) -> None:
    needs = {"CPU": cpus or _TOKEN_CPUS} | ({"GPU": gpus} if gpus else {})
    if tasks > sum(min(math.floor(node.get(key, 0) / need + 1e-9) for key, need in needs.items()) for node in nodes):
        raise ConfigError(
            f"The tasks do not fit: {describe(nodes, tasks, cpus, gpus)}. "
            "Ask for fewer, or lower cpus_per_task or gpus_per_task."
        )
