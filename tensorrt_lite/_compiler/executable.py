"""Choosing how a graph runs on its device."""

from collections.abc import Sequence
from typing import final

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._compiler.graph import Graph
from tensorrt_lite._compiler.native import Native, c_sources
from tensorrt_lite._compiler.replay import Replay
from tensorrt_lite._compiler.simplify import simplify
from tensorrt_lite._compiler.toolchain import BuildError
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import PerformanceWarning

_has_warned = False


def kernel_sources(graph: Graph, target: str) -> list[str]:
    return c_sources(simplify(graph))


@final
class Executable:
    def __init__(self, graph: Graph, device: Device) -> None:
        global _has_warned
        graph = simplify(graph)
        self._replay = Replay(graph, device)
        self._native: Native | None = None
        if device.kind == "cpu":
            try:
                self._native = Native(graph)
            except BuildError as error:
                if not _has_warned:
                    _has_warned = True
                    warn(
                        f"Traced functions run op by op on NumPy, because {error}. For fused kernels, install "
                        "GCC or Clang, or set CC.",
                        PerformanceWarning,
                    )

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        outputs = None if self._native is None else self._native(inputs)
        # Generated code only flags a bad value. Running the ops one by one finds it, and the user's line.
        return self._replay(inputs) if outputs is None else outputs
