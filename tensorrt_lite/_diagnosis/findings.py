"""Whether an op made a NaN or an infinity, as opposed to passing one on, and the words for it."""

from collections.abc import Sequence

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.eager import run_kernel
from tensorrt_lite._core.op import REGISTRY, Op, Params
from tensorrt_lite._ops.creation import FULL
from tensorrt_lite._ops.families import Elementwise, Reduction
from tensorrt_lite._runtime.backend import Array, HostArray, Proxy, quietly
from tensorrt_lite._runtime.device import Device

MAX_INPUTS_SHOWN = 8

# An array, and the device that it lies on unless it is the host's.
Placed = tuple[Array, Device | None]


def is_finite(array: Array, device: Device) -> bool:
    if not dtypes.is_differentiable(array.dtype) or not array.size:
        return True
    if isinstance(device._backend, Proxy):
        return all(np.isfinite(copy).all() for copy in device._backend.copies(array).values())
    (finite,) = run_kernel(REGISTRY["isfinite"], [array], {}, device)
    return bool(device._backend.download(device._backend.run(finite.all)))


def _on_host(array: Array, device: Device | None) -> list[HostArray]:
    """The numbers of each component."""
    if device is None or type(array) is np.ndarray:
        return [array]
    backend = device._backend
    return list(backend.copies(array).values()) if isinstance(backend, Proxy) else [backend.download(array)]


def _reach(op: Op, params: Params, flags: Sequence[HostArray], shape: tuple[int, ...]) -> HostArray:
    """The elements of a result that depend on a flagged element of an input. Where that is not known, all do."""
    reached = np.zeros(shape, bool)
    for flagged in flags:
        if isinstance(op, Elementwise):
            reached |= flagged
        elif isinstance(op, Reduction):
            reached |= flagged.any(params["axes"], keepdims=params["keepdims"])
        else:
            reached |= flagged.any()
    return reached


def _made(op: Op, params: Params, inputs: Sequence[HostArray], output: HostArray) -> HostArray:
    """A NaN is passed on from a NaN, and an infinity from either. So `inf - inf` makes one."""
    nans = _reach(op, params, list(map(np.isnan, inputs)), output.shape)
    infinities = _reach(op, params, list(map(np.isinf, inputs)), output.shape)
    made: HostArray = ~nans & (np.isnan(output) | (np.isinf(output) & ~infinities))
    return made


def _cause(op: Op, inputs: Sequence[HostArray], shape: tuple[int, ...], index: tuple[int, ...]) -> str:
    if isinstance(op, Elementwise):
        there = [f"{name} = {np.broadcast_to(x, shape)[index]!s}" for name, x in zip(op.input_names, inputs)]  # noqa: B905
        return f", from {', '.join(there)}. Its inputs are {', '.join(map(describe, inputs))}"
    shown = [describe(x) + _extent(x) for x in inputs[:MAX_INPUTS_SHOWN]] + ["..."] * (len(inputs) > MAX_INPUTS_SHOWN)
    return f". Its inputs are {', '.join(shown) or 'none'}"


def _extent(x: HostArray) -> str:
    if not x.size:
        return ""
    if x.dtype.kind == "c":
        return f" of sizes {abs(x).min()!s} to {abs(x).max()!s}"
    return f" from {x.min()!s} to {x.max()!s}"


def _examine(
    op: Op, params: Params, inputs: Sequence[HostArray], outputs: Sequence[HostArray], site: CallSite
) -> str | None:
    for output in outputs:
        # Our rules fill in NaN where a derivative does not exist.
        made = np.isnan(output) if op is FULL and site.is_derivative else _made(op, params, inputs, output)
        if count := np.count_nonzero(made):
            index = tuple(map(int, np.unravel_index(np.argmax(made), output.shape)))
            place = f" at index {list(index)} of" if index else " as"
            more = f" It made {count:,} such elements." if count > 1 else ""
            return (
                f"check_numerics: {op.name} made {output[index]!s}{place} its result {describe(output)}"
                f"{_cause(op, inputs, output.shape, index)}.{more}\n{site.sentence()}"
            )
    return None


def finding(op: Op, params: Params, inputs: Sequence[Placed], outputs: Sequence[Placed], site: CallSite) -> str | None:
    """The message for the first element of `outputs` that `op` made non-finite, if there is one."""
    given, results = ([_on_host(*placed) for placed in group] for group in (inputs, outputs))
    for rank in range(len(results[0])):
        read, made = ([copies[rank % len(copies)] for copies in group] for group in (given, results))
        if (message := quietly().run(_examine, op, params, read, made, site)) is not None:
            return message
    return None
