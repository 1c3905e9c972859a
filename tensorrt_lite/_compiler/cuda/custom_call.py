"""Ops whose CUDA is written by hand. Traced, their launches join the program's; eager, they make one of their own."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base.layout import Layout
from tensorrt_lite._compiler.cuda.geometry import PACK_BYTES
from tensorrt_lite._compiler.cuda.kernels import Launch
from tensorrt_lite._compiler.cuda.program import CudaProgram, Schedule
from tensorrt_lite._compiler.loops.ir import Access, LoopProgram, MemRef
from tensorrt_lite._core.lowering import Builder, Operand
from tensorrt_lite._core.op import Op
from tensorrt_lite._ops.families import on_device
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.gpu.features import KERNELS


class CudaOp(Op):
    """`launches(operands, results, **params)` does the work on accesses that are not empty, into dense buffers.

    They serve on a GPU that has passed `self_check(backend)` for `feature`, and `kernel` does everywhere else.
    """

    takes_host_scalars = True

    def __init__(
        self,
        name: str,
        *,
        launches: Callable[..., list[Launch]],
        feature: str,
        self_check: Callable[[Any], None],
        kernel: Callable[..., Any],
        **rest: Any,
    ) -> None:
        self.launches = launches
        self._feature, self._self_check = feature, self_check
        self._plain_kernel = kernel
        super().__init__(name, kernel=self._kernel, lower=self._lower, many_outputs=True, **rest)

    def _lower(self, to: Builder, *operands: Operand, **_: Any) -> Operand:
        return to.custom_call(self, *operands)

    def works_on(self, backend: Any) -> bool:
        features, check = backend.features, functools.partial(self._self_check, backend)
        return not features.problems.get(KERNELS) and backend.run(features.works, self._feature, check)

    def _kernel(self, xp: ModuleType, *arrays: Array, **params: Any) -> Any:
        if xp is not np and all(x.size for x in arrays) and self.works_on(xp.backend):
            return self.launch(xp.backend, *arrays, **params)
        return self._plain_kernel(xp, *[on_device(xp, x) for x in arrays], **params)

    def launch(self, backend: Any, *arrays: Array, **params: Any) -> list[Array]:
        program = _program(self, backend, tuple([_signature(x) for x in arrays]), *params.items())
        # Growing the workspace that traced calls share would wait for the GPU.
        workspace = backend.xp.empty(program.workspace_bytes, np.uint8)
        return program.run(arrays, workspace.data)


def _signature(x: Array) -> tuple[Any, ...]:
    """It ends with how far the array is from being aligned, or None if it is a number on the host."""
    return x.shape, x.strides, x.dtype, None if type(x) is np.ndarray else x.data.ptr % PACK_BYTES


@functools.lru_cache(256)
def _program(op: CudaOp, backend: Any, signatures: Any, *params: Any) -> CudaProgram:
    operands, on_host = [], []
    for shape, strides, dtype, misalignment in signatures:
        axes = Layout.of(shape, tuple(stride // dtype.itemsize for stride in strides)).axes
        buffer = MemRef(math.prod(shape), dtype)
        operands.append(Access(buffer, Layout(axes, (misalignment or 0) // dtype.itemsize)))
        on_host += [buffer] if misalignment is None else []
    specs = op.specs(operands, dict(params))
    results = [Access(MemRef(math.prod(spec.shape), spec.dtype), Layout.dense(spec.shape)) for spec in specs]
    launches = op.launches(operands, [x.buffer for x in results], **dict(params))
    on_host += dict.fromkeys(x for launch in launches for x, _ in launch.args if x.constant is not None)
    lowered = LoopProgram([x.buffer for x in operands], [], results)
    return CudaProgram(Schedule(lowered, launches, {}, on_host), backend, replays=False)
