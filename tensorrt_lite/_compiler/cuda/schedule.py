"""A graph as a list of CUDA launches, which takes no GPU to make, and the checks that a GPU runs such lists right."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.lists import chosen
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._compiler.cuda import kernels
from tensorrt_lite._compiler.cuda.custom_call import CudaOp
from tensorrt_lite._compiler.cuda.kernels import Launch
from tensorrt_lite._compiler.cuda.program import CudaProgram, Multiplication, Schedule
from tensorrt_lite._compiler.loops import ir
from tensorrt_lite._compiler.loops.ir import Access, Fallback, Loop, LoopProgram, Matmul, MemRef, Work, copy_of
from tensorrt_lite._compiler.loops.lowering import Target, lower
from tensorrt_lite._compiler.passes.fusion import Kernel, fuse
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._ir.graph import OpGraph, Symbol
from tensorrt_lite._ir.recorder import GraphRecorder
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu import cublas
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.gpu.features import GRAPHS, KERNELS, check_same

# Copying this much takes about as long as the launches that a replay saves.
MAX_STAGED_BYTES = 1 << 22
# Rows this long take shuffles, shared memory and 128-bit loads, and this many a second kernel.
_SHAPE = (24, 512)


def schedule(
    graph: OpGraph, *, uses_cublas: bool = True, replays: bool = True, trusts: Callable[[CudaOp], bool] = bool
) -> Schedule:
    target = Target(
        takes_product=lambda x, y: uses_cublas and cublas.takes(x.dtype, x.shape, y.shape),
        takes_layout=lambda layout: bool(cublas.as_matrices(layout)),
        has_routine=lambda routine, node: isinstance(routine, CudaOp) and trusts(routine),
        takes_turns=False,
    )
    lowered = lower(graph, target)
    if replays:
        _stage_products(lowered)
    flags = {work: MemRef(1, dtypes.int64) for work in lowered.work if isinstance(work, Loop) and work.check}
    steps: list[Launch | Multiplication | Fallback] = []
    for step in fuse(lowered):
        if isinstance(step, Kernel):
            steps += kernels.generate(step, flags)
        elif isinstance(step, Matmul):
            (left, right), (result,) = step.operands, step.results
            args = [(left.buffer, left.layout.offset), (right.buffer, right.layout.offset), (result, 0)]
            gemm = cublas.Gemm.of(left.layout, right.layout, result.dtype, result.dtype, step.tf32)
            steps.append(Multiplication(gemm, args))
        elif isinstance(step, ir.CustomCall):
            steps += step.routine.launches(step.operands, step.results, **step.node.params)
        else:
            steps.append(step)
    numbers = chosen(lowered.inputs, [x.device is None and not x.shape for x in graph.inputs])
    returned = {output.buffer for output in lowered.outputs}
    return Schedule(lowered, steps, flags, [x for x in numbers if x not in returned])


def build(graph: OpGraph, backend: CuPyBackend, *, uses_cublas: bool, replays: bool) -> CudaProgram:
    scheduled = schedule(graph, uses_cublas=uses_cublas, replays=replays, trusts=lambda op: op.works_on(backend))
    return CudaProgram(scheduled, backend, replays=replays)


def _stage_products(lowered: LoopProgram) -> None:
    """Keep small products inside the workspace.

    A captured product is tied to its addresses, while a call's inputs and outputs have new ones each time.
    Generated kernels look theirs up in a table, so one of those copies the data in or out.
    """
    outside = {*lowered.inputs, *(output.buffer for output in lowered.outputs if output.buffer.constant is None)}
    outside.update(result for work in lowered.work if isinstance(work, Fallback) for result in work.results)
    to_stage = {buffer for buffer in outside if buffer.nbytes <= MAX_STAGED_BYTES}
    twins: dict[MemRef, MemRef] = {}
    staged: list[Work] = []
    for work in lowered.work:
        if not isinstance(work, Matmul):
            staged.append(work)
            continue
        for buffer, _ in work.operands:
            if buffer in to_stage and buffer not in twins:
                twins[buffer] = MemRef(buffer.size, buffer.dtype)
                staged.append(copy_of(buffer, twins[buffer]))
        work.operands = [Access(twins.get(buffer, buffer), layout) for buffer, layout in work.operands]
        staged.append(work)
        if (result := work.results[0]) in to_stage:
            work.results = [twins.setdefault(result, MemRef(result.size, result.dtype))]
            staged.append(copy_of(twins[result], result))
    lowered.work = staged


def _reference(xp: Any, x: Any, scale: Any) -> Any:
    lowered = x * scale - x.max(axis=1, keepdims=True)
    return xp.matmul(x, xp.roll(lowered.sum(axis=0), 1).reshape(-1, 1))


def _trial_graph(device: Device) -> OpGraph:
    """A small program with no side effects, on which generated kernels and graph replay are tried at first use."""
    recorder = GraphRecorder()

    def add(name: str, *inputs: Symbol, **params: Any) -> Symbol:
        return recorder.add(REGISTRY[name], inputs, params, device)[0]

    x, scale = Symbol(Spec(_SHAPE, dtypes.float32), device), Symbol(Spec((), dtypes.float32), None)
    lowered = add("subtract", add("multiply", x, scale), add("max", x, axes=(1,), keepdims=True, dtype=x.dtype))
    totals = add("reshape", add("sum", lowered, axes=(0,), keepdims=False, dtype=x.dtype), shape=(_SHAPE[1], 1))
    # With no direct cuBLAS the product falls outside the graph, and the launches before it must still make one.
    turned = add("roll", add("negative", totals), shifts=(1, 0))
    product = add("matmul", x, add("negative", turned), tf32=False)
    return OpGraph([x, scale], recorder.nodes, [product])


def _check(device: Device, backend: CuPyBackend, scales: Sequence[int], *, replays: bool) -> None:
    program = build(_trial_graph(device), backend, uses_cublas=backend.has_cublas(), replays=replays)
    counting = np.arange(np.prod(_SHAPE)).reshape(_SHAPE)
    calls = [((counting * n % 7).astype(np.float32), np.array(n, np.float32)) for n in scales]
    # All are read at the end, to show that no call overwrites an earlier one's result.
    results = [program([backend.upload(x), scale])[0] for x, scale in calls]
    for result, inputs in zip(results, calls, strict=True):
        check_same(backend.download(result), backend.plain_result(_reference, *inputs))


def has_kernels(device: Device, backend: CuPyBackend) -> bool:
    return bool(backend.run(backend.features.works, KERNELS, lambda: _check(device, backend, [2], replays=False)))


def has_graphs(device: Device, backend: CuPyBackend) -> bool:
    """The calls are a rehearsal, as many captures as may fail, and a replay."""
    scales = [1, 2, 3, 1, 2]
    return bool(backend.run(backend.features.works, GRAPHS, lambda: _check(device, backend, scales, replays=True)))
