"""A graph as compiled C: each run of generated steps is one native call, on planned buffers."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._compiler import memory
from tensorrt_lite._compiler.cpu import convolution, kernels, matmul, toolchain
from tensorrt_lite._compiler.cpu.kernels import KernelCall
from tensorrt_lite._compiler.loops.ir import Buffer, CustomCall, Fallback, LoopProgram
from tensorrt_lite._compiler.loops.lowering import Target, lower
from tensorrt_lite._compiler.loops.writer import read_source
from tensorrt_lite._compiler.passes.donation import reuse_operands
from tensorrt_lite._compiler.passes.fusion import Kernel, Step, fuse
from tensorrt_lite._compiler.passes.liveness import BufferAssignment
from tensorrt_lite._ir.graph import Graph
from tensorrt_lite._runtime.backend import HostArray

_RUNNER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
# Contiguous, aligned and writeable.
_IS_PLAIN = operator.attrgetter("flags.carray")
TARGET = Target(
    takes_product=lambda x, y: x.dtype in (dtypes.float32, dtypes.float64),
    takes_layout=lambda layout: True,
    has_routine=convolution.has_routine,
    takes_turns=True,
)


def _schedule(graph: Graph) -> tuple[LoopProgram, list[Step]]:
    lowered = lower(graph, TARGET)
    return lowered, reuse_operands(fuse(lowered), lowered)


def _launch(step: Step) -> KernelCall | Fallback:
    if isinstance(step, Fallback):
        return step
    if isinstance(step, CustomCall):
        return convolution.ROUTINES[step.routine](step)
    return kernels.generate(step) if isinstance(step, Kernel) else matmul.generate(step)


def c_sources(graph: Graph) -> list[str]:
    launches = [x for x in map(_launch, _schedule(graph)[1]) if isinstance(x, KernelCall)]
    return [f"{toolchain.prelude()}\n#define RT_KERNEL rt_kernel\n{launch.source}" for launch in launches]


def _object_offsets() -> tuple[int, int]:
    """Where a tuple keeps its items and an array its address, which `pool.c` reads without Python."""
    probe = (np.zeros(1),)
    items, address = tuple.__basicsize__, object.__basicsize__
    found = [ctypes.c_size_t.from_address(at).value for at in (id(probe) + items, id(probe[0]) + address)]
    if found != [id(probe[0]), probe[0].ctypes.data]:
        raise toolchain.BuildError("this Python lays out its objects in an unknown way")
    return items, address


def _maker(buffer: Buffer, shape: Shape) -> Callable[[], HostArray]:
    if buffer.size * buffer.dtype.itemsize < memory.MIN_RECYCLED_BYTES:
        return functools.partial(np.empty, shape, buffer.dtype)
    return lambda: memory.recycled(buffer).reshape(shape)


class _Batch(NamedTuple):
    table: HostArray
    address: int


@final
class CpuProgram:
    """Calling it gives the outputs, or None if a kernel met a bad value."""

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        lowered, steps = _schedule(graph)
        launches = {step: _launch(step) for step in steps}
        generated = {step: launch for step, launch in launches.items() if isinstance(launch, KernelCall)}
        scratch_bytes = max((launch.scratch_bytes for launch in generated.values()), default=0)
        self._plan = BufferAssignment(lowered, list(launches.values()), {}, scratch_bytes)
        self._tail = [buffer.constant for buffer in (*self._plan.constants, *self._plan.returned)]

        pool = read_source("cpu/pool.c")
        fused = [launch.source for step, launch in generated.items() if isinstance(step, Kernel)]
        standalone = [launch.source for step, launch in generated.items() if not isinstance(step, Kernel)]
        addresses = toolchain.load(fused, [*standalone, pool]) if generated else {}
        self._run: Callable[[int, int], int] = _RUNNER(addresses.get(pool, 0))
        header = [threads or toolchain.thread_count(), scratch_bytes, *_object_offsets()]
        self._stages = [
            (work if isinstance(work, Fallback) else self._batch(work, header, addresses), finished)
            for work, finished in self._plan.stages
        ]
        batches = [work for work, _ in self._stages if isinstance(work, _Batch)]
        # The table of the one native call, if that is all there is to do.
        self._whole = batches[0].address if len(batches) == len(self._stages) == 1 else None
        self.is_one_call = self._whole is not None

        # A result is made in the shape of the first output that shows it.
        made = {self._plan.slots[buffer]: buffer for buffer in self._plan.made}
        shapes: dict[int, Shape] = {}
        self._outputs: list[tuple[int, Shape | None]] = []
        for slot, shape in self._plan.outputs:
            self._outputs.append((slot, None if slot in made and slot not in shapes else shape))
            shapes.setdefault(slot, shape)
        memory.expect_results(self, sum(buffer.nbytes for buffer in made.values()))
        self._makers = [_maker(buffer, shapes[slot]) for slot, buffer in made.items()]

    def _batch(self, launches: Sequence[KernelCall], header: list[int], addresses: dict[str, int]) -> _Batch:
        numbers = [len(launches), *header]
        for launch in launches:
            numbers += [addresses[launch.source], launch.chunks, launch.has_finish, len(launch.args)]
            for buffer, start in launch.args:
                numbers += self._plan.place(buffer, start)
        table = np.array(numbers, np.int64)
        return _Batch(table, table.ctypes.data)

    def __call__(self, inputs: Sequence[HostArray]) -> list[HostArray] | None:
        if not all(map(_IS_PLAIN, inputs)):
            inputs = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in inputs]
        workspace = memory.take_workspace(self._plan.workspace_bytes)
        slots: Any = (workspace, *inputs, *map(operator.call, self._makers), *self._tail)
        try:
            if self._whole is not None:
                if self._run(self._whole, id(slots)):
                    return None
            elif not self._run_stages(slots := list(slots)):
                return None
        finally:
            memory.return_workspace(workspace)
        return [slots[slot] if shape is None else slots[slot].reshape(shape) for slot, shape in self._outputs]

    def _run_stages(self, slots: list[Any]) -> bool:
        for work, finished in self._stages:
            if isinstance(work, Fallback):
                self._fall_back(work, slots)
            elif not self._launch(work, tuple(slots)):
                return False
            for slot in finished:
                slots[slot] = None
        return True

    def _launch(self, batch: _Batch, arrays: tuple[Any, ...]) -> bool:
        return not self._run(batch.address, id(arrays))

    def _fall_back(self, step: Fallback, slots: list[Any]) -> None:
        for slot, array in self._plan.fall_back(step, slots, np, lambda slot, start: (slots[slot], start)):
            # A view of the workspace would be overwritten.
            is_safe = array.flags.c_contiguous and not np.may_share_memory(array, slots[0])
            slots[slot] = array if is_safe else array.copy()
