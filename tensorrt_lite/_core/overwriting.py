"""Ops that change a part of their first input, and reuse its buffer when nothing else needs it."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, final

from tensorrt_lite._core.dispatch import MIN_REUSED_SIZE as MIN_REUSED_SIZE
from tensorrt_lite._core.dispatch import apply_placed
from tensorrt_lite._core.eager import arrive, execute, observed, unfinished
from tensorrt_lite._core.op import LINEAR, Op, Params
from tensorrt_lite._core.scope import Scope, current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.ownership import is_exclusive


@final
class Overwriting(Op):
    """`overwrite(xp, x, *others, **params)` changes `x` in place, in as many elements as its `extent` has.

    As a primitive it is as pure as any: its kernel works on a copy.
    """

    extent: Callable[..., Sequence[int]]

    def __init__(self, name: str, *, overwrite: Callable[..., None], **rest: Any) -> None:
        self.overwrite = overwrite
        super().__init__(name, kernel=self._on_a_copy, jvp=LINEAR, **rest)

    def _on_a_copy(self, xp: ModuleType, x: Array, *others: Array, **params: Any) -> Array:
        result = x.copy()
        self.overwrite(xp, result, *others, **params)
        return result

    def on_holdings(
        self, holdings: list[Any], others: Sequence[Array], params: Params, device: Device, vouched: Sequence[int] = ()
    ) -> Array:
        """Run on the first of `holdings`, in place if `is_exclusive` allows it."""
        is_ours, backend = is_exclusive(holdings, vouched), device._backend
        x = arrive(holdings[0], device, device, self)
        if not is_ours:
            return backend.run(lambda: self.kernel(backend.xp, x, *others, **params))
        backend.run(lambda: self.overwrite(backend.xp, x, *others, **params))
        return x


class Patch(NamedTuple):
    """A gradient that is `op(onto, *operands)`. With no `onto` it adds to a few elements, and the rest is zero.

    A rule returns this in place of the dense tensor, so that the backward pass can work in place.
    """

    op: Op
    operands: tuple[Any, ...]
    params: Params
    onto: Tensor | None = None


def _holders(handle: Any) -> int:
    return sys.getrefcount(handle._value)


_HANDLE_ALONE = _holders(wrap(Value(None, None)))


def _is_needed_later(handle: Any) -> bool:
    # A tape keeps an op's output from the moment that it is first used.
    return _holders(handle) > _HANDLE_ALONE or any(mark.reads_output for mark in handle._value.marks)


def overwrite(op: Op, target: Tensor, operands: Sequence[Value], params: Params, family: Sequence[Any]) -> Value:
    """`op` on `target` and `operands`. It and each handle or cell of `family` are about to get a new value."""
    scope, device = current_scope(), target.device
    is_direct = scope.interpreter.recorders is not None and not any(x.keeps_inputs for x in scope.observers)
    is_direct = is_direct and not (device is not None and device._is_proxy)
    if not is_direct or not isinstance(op, Overwriting) or target.size < MIN_REUSED_SIZE or _is_needed_later(target):
        return apply_placed(op, [target._value, *operands], params, device)[0]
    given_up = [handle._value for handle in family if handle is not target and not _is_needed_later(handle)]
    inputs = [target._value, *operands]
    outputs = observed(functools.partial(_run_in_place, given_up), scope)(op, inputs, params, device, scope)
    for recorder in scope.recorders:
        recorder.record(op, inputs, params, outputs)
    return outputs[0]


def _run_in_place(
    given_up: list[Value], op: Any, inputs: Sequence[Value], params: Params, device: Device, scope: Scope
) -> list[Value]:
    needs = unfinished(inputs)
    spec = op.infer(*inputs, **params)
    given = [(value.data, value.device) for value in inputs[1:]]
    given_up.insert(0, inputs[0])

    def compute() -> Sequence[Array]:
        # Only now are the ops that were queued before done with the buffer.
        others = [arrive(data, source, device, op) for data, source in given]
        holdings = [value.data for value in given_up]
        return (op.on_holdings(holdings, others, params, device, [*map(id, holdings), *map(id, needs[:waits])]),)

    waits = int(bool(needs) and needs[0] is inputs[0].data)
    traffic = [data for data, _ in given], [spec]
    return execute(op, compute, needs, traffic, math.prod(op.extent(*inputs, **params)), device, scope)
