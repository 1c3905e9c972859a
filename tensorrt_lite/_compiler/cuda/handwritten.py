"""Ops whose CUDA is written by hand. Traced, their launches join the program's; eager, they are launched here."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base.layout import Layout
from tensorrt_lite._compiler.cuda import nvrtc
from tensorrt_lite._compiler.cuda.geometry import PACK_BYTES
from tensorrt_lite._compiler.cuda.kernels import Launch
from tensorrt_lite._compiler.loops.work import Access, Buffer
from tensorrt_lite._compiler.memory import aligned
from tensorrt_lite._core.lowering import Builder, Operand
from tensorrt_lite._core.op import Op
from tensorrt_lite._ops.families import on_device
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.gpu.features import KERNELS
from tensorrt_lite._runtime.gpu.streams import as_bytes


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
        results = [backend.xp.empty(spec.shape, spec.dtype) for spec in self.specs(arrays, params)]
        signature = tuple([_signature(x) for x in arrays]), tuple([(x.size, x.dtype) for x in results])
        buffers, launches = _planned(self, *signature, *params.items())
        _launch(backend, launches, dict(zip(buffers, [*arrays, *results], strict=True)))
        return results


def _signature(x: Array) -> tuple[Any, ...]:
    return x.shape, x.strides, x.dtype, 0 if type(x) is np.ndarray else x.data.ptr % PACK_BYTES


@functools.lru_cache(256)
def _planned(op: CudaOp, inputs: Any, outputs: Any, *params: Any) -> tuple[list[Buffer], list[Launch]]:
    operands = []
    for shape, strides, dtype, misalignment in inputs:
        axes = Layout.of(shape, tuple(stride // dtype.itemsize for stride in strides)).axes
        # A buffer starts aligned, so that the offset tells whether the array does.
        operands.append(Access(Buffer(0, dtype), Layout(axes, misalignment // dtype.itemsize)))
    results = [Buffer(*output) for output in outputs]
    return [*(x.buffer for x in operands), *results], op.launches(operands, results, **dict(params))


def _launch(backend: Any, launches: Sequence[Launch], arrays: dict[Buffer, Array]) -> None:
    """One upload holds the table of addresses, and then the constants and host numbers that it points to."""
    xp, args = backend.xp, [arg for launch in launches for arg in launch.args]
    kernels = nvrtc.load([launch.source for launch in launches], backend)
    pieces, places, used = [], {}, aligned(8 * len(args))
    for buffer in dict.fromkeys(buffer for buffer, _ in args):
        if buffer not in arrays:
            arrays[buffer] = xp.empty(buffer.size, buffer.dtype) if buffer.constant is None else buffer.constant
        if type(array := arrays[buffer]) is np.ndarray:
            pieces.append((used, as_bytes(array)))
            places[buffer], used = used, used + aligned(array.nbytes)
    header, table = np.zeros(used, np.uint8), xp.empty(used, np.uint8)
    for start, piece in pieces:
        header[start : start + piece.size] = piece
    address = table.data.ptr
    header[: 8 * len(args)].view(np.int64)[:] = [
        (address + places[x] if x in places else arrays[x].data.ptr // PACK_BYTES * PACK_BYTES) + at * x.dtype.itemsize
        for x, at in args
    ]
    backend.streams.send(address, header)
    for launch in launches:
        kernels[launch.source]((launch.blocks,), (launch.threads,), (np.uint64(address),))
        address += 8 * len(launch.args)
