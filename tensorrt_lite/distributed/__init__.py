"""Clusters of worker processes on Ray, their coordination service, and collectives."""

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._devices.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from tensorrt_lite.distributed._agent import Coordinator, coordinator
from tensorrt_lite.distributed._cluster import Cluster, connect

__all__ = [
    "Cluster",
    "Coordinator",
    "all_gather",
    "all_reduce",
    "broadcast",
    "connect",
    "coordinator",
    "reduce_scatter",
]

expose(globals())
