"""Giving values a gradient other than that of the ops which made them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.dispatch import apply_placed, copy_value
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.higher_order import CUSTOM_GRADIENT
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._runtime.device import widest
from tensorrt_lite.errors import NoGradientError

# From the outputs' gradients, the saved inputs and which sources are wanted, to each source's gradient.
Pullback: TypeAlias = Callable[[Sequence[Tensor | None], Sequence[Tensor], tuple[bool, ...]], Sequence[Tensor | None]]


def attach_gradient(
    results: Sequence[Value],
    pullback: Pullback,
    sources: Sequence[Value],
    *,
    strays: Sequence[Value] = (),
    saved: Sequence[Value] = (),
) -> list[Value]:
    """`results`, which no tape follows, as values whose gradient `pullback` takes to `sources`."""
    specs = tuple(Spec(value.shape, value.dtype) for value in results)
    params = {"results": specs, "sources": len(sources), "strays": len(strays), "pullback": pullback}
    home = widest(*(value.device for value in results))
    here = [result if result.device is home else copy_value(result, home) for result in results]
    outputs = apply_placed(CUSTOM_GRADIENT, [*here, *sources, *strays, *saved], params, home)
    pairs = zip(outputs, results, strict=True)
    return [output if result.device is home else copy_value(output, result.device) for output, result in pairs]


def refusing_gradient(value: Value, message: str) -> Value:
    """`value`, which must not be differentiated. A graph remembers that, since it may be so later."""
    interpreter = peek_scope().interpreter
    if interpreter.is_differentiating(value):
        raise NoGradientError(message)
    if not interpreter.is_tracing or value.device is None or value.dtype.kind not in INEXACT_KINDS:
        return value

    def pullback(*_: Any) -> list[None]:
        return [None]

    pullback.refusal = message  # type: ignore[attr-defined]
    return attach_gradient(apply_placed(STOP_GRADIENT, [value], {}, value.device), pullback, [value])[0]
