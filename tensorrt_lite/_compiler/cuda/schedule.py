"""A graph as a list of CUDA launches. Making that needs no GPU."""

from collections.abc import Callable

from tensorrt_lite._base import dtypes
from tensorrt_lite._compiler.cuda import kernels
from tensorrt_lite._compiler.cuda.custom_call import CudaOp
from tensorrt_lite._compiler.cuda.kernels import Launch
from tensorrt_lite._compiler.cuda.program import CudaProgram, Multiplication, Schedule
from tensorrt_lite._compiler.loops.ir import (
    Access,
    Buffer,
    CustomCall,
    Fallback,
    Loop,
    LoopProgram,
    Matmul,
    Work,
    copy_of,
)
from tensorrt_lite._compiler.loops.lowering import Target, lower
from tensorrt_lite._compiler.passes.fusion import Kernel, fuse
from tensorrt_lite._ir.graph import OpGraph, Symbol
from tensorrt_lite._runtime.gpu import cublas
from tensorrt_lite._runtime.gpu.backend import CuPyBackend

# Copying this much takes about as long as the launches that a replay saves.
MAX_STAGED_BYTES = 1 << 22


def _is_number(x: Symbol) -> bool:
    return x.device is None and not x.shape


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
    flags = {work: Buffer(1, dtypes.int64) for work in lowered.work if isinstance(work, Loop) and work.check}
    steps: list[Launch | Multiplication | Fallback] = []
    for step in fuse(lowered):
        if isinstance(step, Kernel):
            steps += kernels.generate(step, flags)
        elif isinstance(step, Matmul):
            (left, right), (result,) = step.operands, step.results
            args = [(left.buffer, left.layout.offset), (right.buffer, right.layout.offset), (result, 0)]
            gemm = cublas.Gemm.of(left.layout, right.layout, result.dtype, result.dtype, step.tf32)
            steps.append(Multiplication(gemm, args))
        elif isinstance(step, CustomCall):
            steps += step.routine.launches(step.operands, step.results, **step.node.params)
        else:
            steps.append(step)
    numbers = [x for symbol, x in zip(graph.inputs, lowered.inputs, strict=True) if _is_number(symbol)]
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
    twins: dict[Buffer, Buffer] = {}
    staged: list[Work] = []
    for work in lowered.work:
        if not isinstance(work, Matmul):
            staged.append(work)
            continue
        for buffer, _ in work.operands:
            if buffer in to_stage and buffer not in twins:
                twins[buffer] = Buffer(buffer.size, buffer.dtype)
                staged.append(copy_of(buffer, twins[buffer]))
        work.operands = [Access(twins.get(buffer, buffer), layout) for buffer, layout in work.operands]
        staged.append(work)
        if (result := work.results[0]) in to_stage:
            work.results = [twins.setdefault(result, Buffer(result.size, result.dtype))]
            staged.append(copy_of(twins[result], result))
    lowered.work = staged
