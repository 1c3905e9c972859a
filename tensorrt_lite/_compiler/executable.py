"""Choosing how a graph runs on its device."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, final

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._compiler.cpu.program import CpuProgram, c_schedule, c_sources
from tensorrt_lite._compiler.cpu.toolchain import BuildError
from tensorrt_lite._compiler.cuda import kernels
from tensorrt_lite._compiler.cuda.schedule import build, has_graphs, has_kernels, schedule
from tensorrt_lite._compiler.passes.simplify import simplify
from tensorrt_lite._compiler.replay import Replay
from tensorrt_lite._ir.graph import OpGraph, bodies_in
from tensorrt_lite._ops.linalg.products import MATMUL
from tensorrt_lite._runtime import timeline
from tensorrt_lite._runtime.backend import Array, Proxy
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite.errors import PerformanceWarning

Compiled: TypeAlias = Callable[[Sequence[Array]], Sequence[Array] | None]

_has_warned = False


def steps_of(graph: OpGraph, target: str) -> Sequence[object]:
    """Its kernels, products and fallbacks in their order. Nothing is compiled."""
    return c_schedule(simplify(graph))[1] if target == "c" else schedule(simplify(graph)).steps


def kernel_sources(graph: OpGraph, target: str) -> list[str]:
    """The graph's own kernels, and then those of its branches and loops."""
    graph = simplify(graph)
    if target == "c":
        own = c_sources(graph)
    else:
        own = [step.source for step in schedule(graph).steps if isinstance(step, kernels.Launch)]
    bodies = dict.fromkeys(body for node in graph.nodes for body in bodies_in(node.params))
    return own + [source for body in bodies for source in kernel_sources(body.graph, target)]


def _for_cpu(graph: OpGraph) -> Compiled | None:
    global _has_warned
    try:
        return CpuProgram(graph)
    except BuildError as error:
        if not _has_warned:
            _has_warned = True
            warn(
                f"Traced functions run op by op on NumPy, because {error}. For fused kernels, install "
                "GCC or Clang, or set CC.",
                PerformanceWarning,
            )
        return None


def _for_gpu(graph: OpGraph, device: Device, backend: CuPyBackend) -> Compiled | None:
    if not has_kernels(device, backend):
        return None
    uses_cublas = any(node.op is MATMUL for node in graph.nodes) and backend.has_cublas()
    try:
        return build(graph, backend, uses_cublas=uses_cublas, replays=has_graphs(device, backend))
    except BuildError as error:
        warn(f"A traced function runs op by op on CuPy, because {error}.", PerformanceWarning)
        return None


@final
class Executable:
    def __init__(self, graph: OpGraph, device: Device) -> None:
        with timeline.span("compile", "compile", device=str(device), ops=len(graph.nodes)):
            graph, backend = simplify(graph), device._backend
            self._replay = Replay(graph, device)
            self._compiled: Compiled | None
            if isinstance(backend, Proxy):
                self._compiled = backend.compile(graph)
            elif isinstance(backend, CuPyBackend):
                self._compiled = _for_gpu(graph, device, backend)
            else:
                self._compiled = _for_cpu(graph)
        # This has no effects and calls no Python, so after a failure the whole can be run again.
        self.native = self._compiled if isinstance(self._compiled, CpuProgram) and self._compiled.is_one_call else None

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        outputs = None if self._compiled is None else self._compiled(inputs)
        # Generated C only flags a bad value. Running the ops one by one finds it, and the user's line.
        return self._replay(inputs) if outputs is None else outputs
