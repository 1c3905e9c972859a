"""Running a schedule on a GPU: each run of launches is captured once, and then replayed as a CUDA graph.

The workspace starts with a header that the host writes at each call: the flags, the run-time scalars, and a
table of every generated kernel's addresses. A graph is therefore tied to nothing but the workspace and the
operands of large products, and results are ordinary new arrays that no later call touches.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._compiler.cuda import nvrtc
from tensorrt_lite._compiler.cuda.geometry import PACK_BYTES
from tensorrt_lite._compiler.cuda.kernels import Launch
from tensorrt_lite._compiler.loops.ir import Fallback, Loop, LoopProgram, MemRef
from tensorrt_lite._compiler.memory import aligned
from tensorrt_lite._compiler.passes.liveness import BufferAssignment
from tensorrt_lite._ir.graph import OpNode
from tensorrt_lite._runtime.backend import Array, HostArray
from tensorrt_lite._runtime.failures import explain
from tensorrt_lite._runtime.gpu import cublas
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.gpu.features import GRAPHS
from tensorrt_lite._runtime.gpu.streams import as_bytes

# Fewer launches are no slower one by one.
MIN_REPLAYED_LAUNCHES = 3
# For one run of launches: the sets of addresses that are remembered, and the captures before it gives up.
MAX_GRAPHS, MAX_CAPTURES = 8, 64
MAX_SPOILED_CAPTURES = 3
_WORD = 8


class Multiplication(NamedTuple):
    gemm: cublas.Gemm
    # The left factor, the right factor and the result, each a buffer and an offset in elements.
    args: list[tuple[MemRef, int]]


class Schedule(NamedTuple):
    lowered: LoopProgram
    steps: Sequence[Launch | Multiplication | Fallback]
    # The word in which each loop with a check leaves a refused number.
    flags: dict[Loop, MemRef]
    # The inputs and constants that travel from the host in the header.
    on_host: list[MemRef]


@final
class _Run:
    """Launches with no fallback between them. Their addresses fill the header from `start` to `end`."""

    def __init__(self, launches: Sequence[Launch | Multiplication], plan: BufferAssignment[Any], start: int) -> None:
        places = [plan.place(*arg) for launch in launches for arg in launch.args]
        self.slots, self.offsets = np.array(places, np.int64).reshape(-1, 2).T.copy()
        self.start, self.end = start, start + _WORD * len(places)
        firsts = itertools.accumulate((len(launch.args) for launch in launches), initial=0)
        self.launches = list(zip(launches, firsts, strict=False))
        products = [first for launch, first in self.launches if isinstance(launch, Multiplication)]
        self.frozen = np.array([first + operand for first in products for operand in range(3)], np.int64)
        self.graphs: dict[tuple[int, bytes], Any] = {}
        self.captures = 0


@final
class CudaProgram:
    def __init__(self, scheduled: Schedule, backend: CuPyBackend, *, replays: bool) -> None:
        self._backend, self._replays = backend, replays
        self._spoiled_captures = 0
        lowered, steps, flags, on_host = scheduled
        self._errors = [functools.partial(_refusal, loop.check.node) for loop in flags if loop.check]
        fixed = {flag: _WORD * number for number, flag in enumerate(flags.values())}
        used = aligned(_WORD * len(fixed), PACK_BYTES)
        for buffer in on_host:
            fixed[buffer], used = used, used + aligned(buffer.nbytes, PACK_BYTES)
        self._tables_start = used
        self._header = np.zeros(used + _WORD * sum(len(x.args) for x in steps if not isinstance(x, Fallback)), np.uint8)
        for buffer in on_host:
            if buffer.constant is not None:
                self._header[fixed[buffer] :][: buffer.nbytes] = as_bytes(buffer.constant)
        # For each input, its place in the header if it has one.
        self._scalars = list(map(fixed.get, lowered.inputs))
        self._plan = BufferAssignment(lowered, steps, fixed, self._header.size)
        self.workspace_bytes = self._plan.workspace_bytes
        self._stages: list[tuple[_Run | Fallback, list[int]]] = []
        for work, finished in self._plan.stages:
            stage = work if isinstance(work, Fallback) else _Run(work, self._plan, used)
            used = stage.end if isinstance(stage, _Run) else used
            self._stages.append((stage, finished))
        self._kernels = nvrtc.load([step.source for step in steps if isinstance(step, Launch)], backend)
        self._constants: list[Array] | None = None

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The backend is running this, so its device and stream are current and its lock is held."""
        inputs = [self._aligned(x) if place is None else x for x, place in zip(inputs, self._scalars, strict=True)]
        return self.run(inputs, self._backend.workspace(self.workspace_bytes))

    def run(self, inputs: Sequence[Array], workspace: Any) -> list[Array]:
        """An input's buffer starts at the last aligned address that is not past its first element."""
        backend, plan, header = self._backend, self._plan, self._header.copy()
        if self._constants is None:
            self._constants = [backend.upload(x.constant) for x in plan.constants if x.constant is not None]
        slots: list[Array] = [None]
        for array, place in zip(inputs, self._scalars, strict=True):
            if place is not None:
                number = array if type(array) is np.ndarray else backend.download(array)
                header[place : place + array.itemsize] = as_bytes(number)
            slots.append(array if place is None else None)
        slots += [backend.xp.empty(buffer.size, buffer.dtype) for buffer in plan.made]
        slots += [*self._constants, *[None] * len(plan.returned)]
        bases = np.array([workspace.ptr if array is None else array.data.ptr for array in slots], np.int64)
        bases &= -PACK_BYTES
        sent = 0
        for stage, finished in self._stages:
            end = stage.end if isinstance(stage, _Run) else max(sent, self._tables_start)
            if isinstance(stage, _Run):
                addresses = bases[stage.slots] + stage.offsets
                header[stage.start : end] = addresses.view(np.uint8)
            backend.streams.send(workspace.ptr + sent, header[sent:end])
            sent = end
            if isinstance(stage, _Run):
                self._replay(stage, workspace.ptr, addresses)
            else:
                self._fall_back(stage, slots, bases, workspace)
            for slot in finished:
                slots[slot] = None
        if self._errors:
            backend.watch_flags(workspace.ptr, self._errors)
        return [slots[slot].reshape(shape) for slot, shape in plan.outputs]

    def _aligned(self, array: Array) -> Array:
        if type(array) is np.ndarray:
            return self._backend.upload(array)
        return array if array.flags.c_contiguous and array.data.ptr % PACK_BYTES == 0 else array.copy()

    def _launch(self, run: _Run, workspace: int, addresses: HostArray) -> None:
        for launch, first in run.launches:
            if isinstance(launch, Launch):
                table = np.uint64(workspace + run.start + _WORD * first)
                self._kernels[launch.source]((launch.blocks,), (launch.threads,), (table,))
            else:
                assert self._backend.cublas is not None
                self._backend.cublas.multiply(launch.gemm, *addresses[first : first + 3].tolist())

    def _replay(self, run: _Run, workspace: int, addresses: HostArray) -> None:
        launch = functools.partial(self._launch, run, workspace, addresses)
        is_worth_it = self._replays and len(run.launches) >= MIN_REPLAYED_LAUNCHES
        graph = self._graph_for(run, (workspace, addresses[run.frozen].tobytes()), launch) if is_worth_it else None
        if graph is None:
            launch()
        else:
            graph.launch(self._backend.streams.compute)

    def _graph_for(self, run: _Run, key: tuple[int, bytes], launch: Callable[[], None]) -> Any:
        if key not in run.graphs:
            # Only addresses that come a second time are worth a capture, and cuBLAS needs the rehearsal.
            if len(run.graphs) >= MAX_GRAPHS:
                del run.graphs[next(iter(run.graphs))]
            run.graphs[key] = None
        elif run.graphs[key] is None and run.captures < MAX_CAPTURES:
            run.captures += 1
            run.graphs[key] = self._capture(launch)
        return run.graphs[key]

    def _capture(self, launch: Callable[[], None]) -> Any:
        stream = self._backend.streams.compute
        try:
            stream.begin_capture()
            try:
                launch()
            finally:
                # Even a capture that went wrong has to be ended, or the stream stays unusable.
                graph = stream.end_capture()
        except (RuntimeError, MemoryError) as error:
            # Another thread's device-wide wait spoils a capture, so one failure proves nothing.
            self._spoiled_captures += not self._backend.features.is_blameless(error)
            if self._spoiled_captures == MAX_SPOILED_CAPTURES:
                self._replays = False
                self._backend.features.turn_off(GRAPHS, error)
            return None
        return graph

    def _fall_back(self, step: Fallback, slots: list[Array], bases: HostArray, workspace: Any) -> None:
        backend, depth = self._backend, self._backend.depth
        try:
            # The op may run programs in turn, while this one's workspace is in use.
            backend.depth = depth + 1
            results = self._plan.fall_back(
                step, slots, backend.xp, lambda slot, start: [(slots[slot].data if slot else workspace) + start]
            )
        finally:
            backend.depth = depth
        for slot, array in results:
            # A view of the workspace would be overwritten.
            is_view = 0 <= array.data.ptr - workspace.ptr < self.workspace_bytes
            slots[slot] = array.copy() if is_view else self._aligned(array)
            bases[slot] = slots[slot].data.ptr


def _refusal(node: OpNode, number: int) -> Exception:
    error = node.op.refuses.error(number, **node.params)  # type: ignore[attr-defined]
    return explain(error, node.op.name, node.site)
