"""What the ops of branches and loops have in common."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorrt_lite._autodiff.graph_transforms import call, check_refusals, has_refusals, vmap_graph
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.lists import Flags
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.dispatch import apply, apply_placed, copy_value
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.schema import instance_of, require
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ir.graph import bodies_in
from tensorrt_lite._ir.higher_order import Batch, HigherOrderOp, Tensors
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.shape.shaping import with_rank
from tensorrt_lite._ops.statistics.reductions import argmax
from tensorrt_lite._runtime import checks
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Executor, is_abandoned
from tensorrt_lite.errors import CancelledError

BODY = instance_of(Body, "a body")
PREDICATE = Spec((), dtypes.bool_)
READING = "read its predicate"


class ControlFlowOp(HigherOrderOp):
    """An op whose params hold bodies, on whose device it runs."""

    def __init__(self, name: str, **rest: Any) -> None:
        super().__init__(name, can_fail=_can_fail, **rest)

    def keeps(self, wanted: Flags, params: Params) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def __call__(self, inputs: Iterable[Tensor], **params: Any) -> list[Tensor]:
        bodies = bodies_in(params)
        device = bodies[0].device
        if device._width > 1:
            # The rules differentiate by these, and would sum over the components once more.
            inputs = [at(x, x.device and device) for x in inputs]
        values, run = [x._value for x in inputs], functools.partial(apply_placed, self, params=params, device=device)
        if any(has_refusals(body.graph) for body in bodies):
            moving = list(map(peek_scope().interpreter.is_differentiating, values))
            if any(moving):
                check_refusals(run, values, moving)
        return list(map(wrap, run(values)))


def _can_fail(*inputs: Shaped, **params: Any) -> bool:
    return any(node.can_fail for body in bodies_in(params) for node in body.graph.nodes)


def require_streams(streams: Sequence[int], outputs: Sequence[Shaped]) -> None:
    is_sound = all(place < len(outputs) and outputs[place].dtype == dtypes.uint64 for place in streams)
    require(is_sound, "its streams are not the places of generators' states")


def at(x: Tensor, device: Device | None) -> Tensor:
    """`x` where eager code would have left it."""
    return x if device in (None, x.device) else wrap(copy_value(x._value, device))


# For batches whose members go different ways


def call_for_active(
    body: Body, batch: Batch, active: Tensor, inputs: Tensors, mapped: Flags, wanted: Flags
) -> list[Tensor]:
    """Call `body` on a batch in which an active member stands in for each of the others.

    On their own numbers those might fail, run for ever, or spoil the gradient with a NaN.
    """
    picks = where(active, iota(active.shape, None), argmax(active))
    given = [apply(GATHER, x, picks, axis=0) if m else x for x, m in zip(inputs, mapped, strict=True)]
    return call(vmap_graph(body, batch, mapped, wanted)[0], given)


def select(active: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return where(with_rank(active, new.ndim), new, old)


# For kernels


def is_true(predicate: Array, device: Device) -> bool:
    """Wait for a predicate. One that was computed from a bad index must not decide anything."""
    answer = bool(device._backend.download(predicate))
    if checks.has_begun():
        checks.raise_begun()
    return answer


def while_wanted(positions: Iterable[int] | None = None) -> Iterator[int]:
    """The positions, or no end of them, for as long as somebody may want the result."""
    interruptions = Executor.interruptions
    for position in itertools.count() if positions is None else positions:
        if Executor.interruptions != interruptions or is_abandoned():
            raise CancelledError("A loop was stopped by Ctrl-C or by its CancellationManager.")
        if checks.count_begun() > checks.MAX_OPEN:
            checks.raise_begun()
        yield position
