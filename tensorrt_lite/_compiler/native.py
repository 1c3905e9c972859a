"""A graph as compiled C: each run of generated steps is one native call, on planned buffers."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._compiler import c_kernels, c_products, memory, toolchain
from tensorrt_lite._compiler.c_kernels import Launch
from tensorrt_lite._compiler.fusion import Kernel, Step, fuse
from tensorrt_lite._compiler.graph import Graph
from tensorrt_lite._compiler.lowering import Access, Buffer, Fallback, lower
from tensorrt_lite._compiler.replay import run_node
from tensorrt_lite._runtime.backend import HostArray

_RUNNER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def _launch(step: Step) -> Launch | Fallback:
    if isinstance(step, Fallback):
        return step
    return c_kernels.generate(step) if isinstance(step, Kernel) else c_products.generate(step)


def c_sources(graph: Graph) -> list[str]:
    launches = [launch for launch in map(_launch, fuse(lower(graph))) if isinstance(launch, Launch)]
    return [f"{toolchain.prelude()}\n#define RT_KERNEL kernel\n{launch.source}" for launch in launches]


def _object_offsets() -> tuple[int, int]:
    """Where a tuple keeps its items and an array its address, which `c/pool.c` reads without Python."""
    probe = (np.zeros(1),)
    items, address = tuple.__basicsize__, object.__basicsize__
    found = [ctypes.c_size_t.from_address(at).value for at in (id(probe) + items, id(probe[0]) + address)]
    if found != [id(probe[0]), probe[0].ctypes.data]:
        raise toolchain.BuildError("this Python lays out its objects in an unknown way")
    return items, address


class _Batch(NamedTuple):
    table: HostArray
    address: int


@final
class Native:
    """Calling it gives the outputs, or None if a kernel met a bad value.

    A call has a list of slots: the workspace, the inputs, the constants, the outputs, and what fallbacks
    return. Every other buffer lies in the workspace.
    """

    def __init__(self, graph: Graph) -> None:
        lowered = lower(graph)
        fused = fuse(lowered)
        steps = [_launch(step) for step in fused]
        uses = [dict.fromkeys(_buffers(step)) for step in steps]
        constants = [
            b
            for b in dict.fromkeys(itertools.chain(*uses, (x.buffer for x in lowered.outputs)))
            if b.constant is not None
        ]
        returned = [buffer for step in steps if isinstance(step, Fallback) for buffer in step.results]
        given = {*lowered.inputs, *constants, *returned}
        self._made = [buffer for buffer in dict.fromkeys(x.buffer for x in lowered.outputs) if buffer not in given]
        self._slots = {b: slot for slot, b in enumerate([*lowered.inputs, *self._made, *constants, *returned], start=1)}
        self._tail = [buffer.constant for buffer in (*constants, *returned)]
        self._outputs = [(self._slots[x.buffer], x.layout.shape) for x in lowered.outputs]
        launches = [step for step in steps if isinstance(step, Launch)]
        scratch_bytes = memory.aligned(max((launch.scratch_bytes for launch in launches), default=0))
        temporaries = [[buffer for buffer in used if buffer not in self._slots] for used in uses]
        self._offsets, self._workspace_bytes = memory.plan_offsets(temporaries, scratch_bytes)

        pool = toolchain.read_source("pool.c")
        sources = [
            (isinstance(a, Kernel), b.source) for a, b in zip(fused, steps, strict=True) if isinstance(b, Launch)
        ]
        standalone = [source for is_fused, source in sources if not is_fused]
        addresses = toolchain.load([s for is_fused, s in sources if is_fused], [*standalone, pool]) if launches else {}
        self._run: Callable[[int, int], int] = _RUNNER(addresses.get(pool, 0))
        header = [toolchain.thread_count(), scratch_bytes, *_object_offsets()]

        last_use = {buffer: number for number, used in enumerate(uses) for buffer in used}
        droppable = set(returned) - {output.buffer for output in lowered.outputs}
        self._stages: list[tuple[_Batch | Fallback, list[int]]] = []
        numbered = itertools.groupby(enumerate(steps), key=lambda pair: isinstance(pair[1], Launch) or pair[1])
        for _, group in numbered:
            numbers, run = zip(*group, strict=True)
            done = [self._slots[b] for n in numbers for b in uses[n] if b in droppable and last_use[b] == n]
            stage = run[0] if isinstance(run[0], Fallback) else self._batch(run, header, addresses)
            self._stages.append((stage, done))

    def _place(self, buffer: Buffer, start: int) -> tuple[int, int]:
        """The slot and the byte offset of an element."""
        return self._slots.get(buffer, 0), self._offsets.get(buffer, 0) + start * buffer.dtype.itemsize

    def _batch(self, launches: Sequence[Launch], header: list[int], addresses: dict[str, int]) -> _Batch:
        numbers = [len(launches), *header]
        for launch in launches:
            numbers += [addresses[launch.source], launch.chunks, launch.has_finish, len(launch.args)]
            for buffer, start in launch.args:
                numbers += self._place(buffer, start)
        table = np.array(numbers, np.int64)
        return _Batch(table, table.ctypes.data)

    def __call__(self, inputs: Sequence[HostArray]) -> list[HostArray] | None:
        workspace = memory.take_workspace(self._workspace_bytes)
        slots: list[Any] = [workspace]
        for array in inputs:
            flags = array.flags
            slots.append(array if flags.c_contiguous and flags.aligned else array.copy())
        for buffer in self._made:
            is_small = buffer.size * buffer.dtype.itemsize < memory.MIN_RECYCLED_BYTES
            slots.append(np.empty(buffer.size, buffer.dtype) if is_small else memory.recycled(buffer))
        slots += self._tail
        try:
            for stage, done in self._stages:
                if isinstance(stage, Fallback):
                    self._fall_back(stage, slots)
                elif self._run(stage.address, id(frozen := tuple(slots))):
                    return None
                else:
                    del frozen
                for slot in done:
                    slots[slot] = None
        finally:
            memory.return_workspace(workspace)
        return [slots[slot].reshape(shape) for slot, shape in self._outputs]

    def _view(self, access: Access, slots: list[Any]) -> HostArray:
        buffer, layout = access
        if not buffer.size:
            return np.empty(layout.shape, buffer.dtype)
        slot, start = self._place(buffer, layout.offset)
        strides = [axis.stride * buffer.dtype.itemsize for axis in layout.axes]
        return np.ndarray(layout.shape, buffer.dtype, slots[slot], start, strides)

    def _fall_back(self, step: Fallback, slots: list[Any]) -> None:
        operands = [self._view(access, slots) for access in step.operands]
        for buffer, array in zip(step.results, run_node(step.node, operands), strict=True):
            # A view of the workspace would be overwritten.
            is_safe = array.flags.c_contiguous and not np.may_share_memory(array, slots[0])
            slots[self._slots[buffer]] = array if is_safe else array.copy()


def _buffers(step: Launch | Fallback) -> list[Buffer]:
    if isinstance(step, Launch):
        return [buffer for buffer, _ in step.args]
    return [*(access.buffer for access in step.operands), *step.results]
