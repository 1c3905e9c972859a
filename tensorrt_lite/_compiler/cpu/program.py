"""A graph as compiled C: each run of generated steps is one native call, on planned buffers."""

import ctypes
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._compiler import memory
from tensorrt_lite._compiler.cpu import convolution, matmul, toolchain
from tensorrt_lite._compiler.cpu.kernels import CWriter, KernelCall
from tensorrt_lite._compiler.loops.ir import CustomCall, Fallback, LoopProgram, MemRef
from tensorrt_lite._compiler.loops.lowering import Target, lower
from tensorrt_lite._compiler.loops.writer import read_source
from tensorrt_lite._compiler.passes.donation import reuse_operands
from tensorrt_lite._compiler.passes.fusion import Kernel, Step, fuse
from tensorrt_lite._compiler.passes.liveness import BufferAssignment
from tensorrt_lite._ir.graph import OpGraph
from tensorrt_lite._runtime.backend import HostArray

_RUNNER = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
# What `pool.c` answers, before it does anything, to an input with gaps or in another order.
_NOT_PACKED = 2
# Those of `struct array` there.
_ARRAY_FIELDS = "PiPPPPi"
TARGET = Target(
    takes_product=lambda x, y: x.dtype in (dtypes.float32, dtypes.float64),
    takes_layout=lambda layout: True,
    has_routine=convolution.has_routine,
    takes_turns=True,
)


def c_schedule(graph: OpGraph) -> tuple[LoopProgram, list[Step]]:
    lowered = lower(graph, TARGET)
    return lowered, reuse_operands(fuse(lowered), lowered)


def _launch(step: Step) -> KernelCall | Fallback:
    if isinstance(step, Fallback):
        return step
    if isinstance(step, CustomCall):
        return convolution.ROUTINES[step.routine](step)
    return CWriter(step).launch() if isinstance(step, Kernel) else matmul.generate(step)


def c_sources(graph: OpGraph) -> list[str]:
    launches = [x for x in map(_launch, c_schedule(graph)[1]) if isinstance(x, KernelCall)]
    return [f"{toolchain.prelude()}\n#define RT_KERNEL rt_kernel\n{launch.source}" for launch in launches]


def _python_interface() -> list[Any]:
    """What `pool.c` needs to read a list of arrays, and to let other threads run. It is built with no headers."""
    probe, offset = np.zeros(1), object.__basicsize__
    fields = struct.unpack(_ARRAY_FIELDS, ctypes.string_at(id(probe) + offset, struct.calcsize(_ARRAY_FIELDS)))
    if (fields[0], fields[-1]) != (probe.ctypes.data, probe.flags.num):
        raise toolchain.BuildError("this NumPy lays out its arrays in an unknown way")
    names = "PyList_GetItem", "PyEval_SaveThread", "PyEval_RestoreThread"
    return [offset, *(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in names)]


def _packed(arrays: Sequence[HostArray]) -> list[HostArray]:
    return [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in arrays]


def _maker(buffer: MemRef, shape: Shape) -> Callable[[], HostArray]:
    if buffer.size * buffer.dtype.itemsize < memory.MIN_RECYCLED_BYTES:
        return functools.partial(np.empty, shape, buffer.dtype)
    return lambda: memory.recycled(buffer).reshape(shape)


class _LaunchTable(NamedTuple):
    table: HostArray
    address: int


@final
class CpuProgram:
    """Calling it gives the outputs, or None if a kernel met a bad value."""

    def __init__(self, graph: OpGraph, threads: int | None = None) -> None:
        lowered, steps = c_schedule(graph)
        launches = {step: _launch(step) for step in steps}
        generated = {step: launch for step, launch in launches.items() if isinstance(launch, KernelCall)}
        scratch_bytes = max((launch.scratch_bytes for launch in generated.values()), default=0)
        self._plan = BufferAssignment(lowered, list(launches.values()), {}, scratch_bytes)
        self._tail = [buffer.constant for buffer in (*self._plan.constants, *self._plan.returned)]

        pool = read_source("cpu/pool.c")
        fused = [launch.source for step, launch in generated.items() if isinstance(step, Kernel)]
        standalone = [launch.source for step, launch in generated.items() if not isinstance(step, Kernel)]
        addresses = toolchain.load(fused, [*standalone, pool]) if generated else {}
        self._run: Callable[[int, list[Any]], int] = _RUNNER(addresses.get(pool, 0))
        header = [len(lowered.inputs), threads or toolchain.thread_count(), scratch_bytes, *_python_interface()]
        self._stages = [
            (work if isinstance(work, Fallback) else self._batch(work, header, addresses), finished)
            for work, finished in self._plan.stages
        ]
        self.is_one_call = [type(work) for work, _ in self._stages] == [_LaunchTable]

        # A result is made in the shape of the first output that shows it.
        made = {self._plan.slots[buffer]: buffer for buffer in self._plan.made}
        shapes: dict[int, Shape] = {}
        self._outputs: list[tuple[int, Shape | None]] = []
        for slot, shape in self._plan.outputs:
            self._outputs.append((slot, None if slot in made and slot not in shapes else shape))
            shapes.setdefault(slot, shape)
        memory.expect_results(self, sum(buffer.nbytes for buffer in made.values()))
        self._makers = [_maker(buffer, shapes[slot]) for slot, buffer in made.items()]

    def _batch(self, launches: Sequence[KernelCall], header: list[int], addresses: dict[str, int]) -> _LaunchTable:
        places = [(0, 0), *(self._plan.place(*arg) for launch in launches for arg in launch.args)]
        steps = [(addresses[x.source], x.chunks, x.has_finish, len(x.args)) for x in launches]
        table = np.array([len(steps), len(places), *header, *itertools.chain(*places, *steps)], np.int64)
        return _LaunchTable(table, table.ctypes.data)

    def __call__(self, inputs: Sequence[HostArray]) -> list[HostArray] | None:
        if not self.is_one_call:
            # A fallback may be the first to read them.
            inputs = _packed(inputs)
        workspace = memory.take_workspace(self._plan.workspace_bytes)
        slots: list[Any] = [workspace, *inputs, *map(operator.call, self._makers), *self._tail]
        try:
            for work, finished in self._stages:
                if isinstance(work, Fallback):
                    self._fall_back(work, slots)
                elif status := self._run(work.address, slots):
                    slots[1 : 1 + len(inputs)] = _packed(inputs)
                    if status != _NOT_PACKED or self._run(work.address, slots):
                        return None
                for slot in finished:
                    slots[slot] = None
        finally:
            memory.return_workspace(workspace)
        return [slots[slot] if shape is None else slots[slot].reshape(shape) for slot, shape in self._outputs]

    def _fall_back(self, step: Fallback, slots: list[Any]) -> None:
        for slot, array in self._plan.fall_back(step, slots, np, lambda slot, start: (slots[slot], start)):
            # A view of the workspace would be overwritten.
            is_safe = array.flags.c_contiguous and not np.may_share_memory(array, slots[0])
            slots[slot] = array if is_safe else array.copy()
