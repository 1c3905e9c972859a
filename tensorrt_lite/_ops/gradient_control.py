"""Ops that pass values through and redirect their gradients."""

from collections.abc import Callable

from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import BROADCASTS, LINEAR, Op, example
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.shape.shaping import spread_all

STOP_GRADIENT = Op(
    "stop_gradient",
    infer=lambda x: Spec(x.shape, x.dtype),
    kernel=lambda xp, x: x,
    batch=BROADCASTS,
    view=lambda layout: layout,
    is_free=True,
    is_opaque=True,
    examples=[example((2, 3))],
)

# Has the numbers of `x`, and gives its gradient to `original`, which has the same shape and dtype.
STAND_IN: Op = Op(
    "stand_in",
    inputs="x original",
    infer=lambda x, original: Spec(x.shape, x.dtype),
    kernel=lambda xp, x, original: x,
    vjp=[None, lambda g: g],
    jvp=[None, lambda t: t],
    batch=lambda *inputs: apply(STAND_IN, *spread_all(*inputs)),
    is_free=True,
    is_opaque=True,
    examples=[example((2, 3), (2, 3))],
)

# The identity. It keeps a compiler from merging what is computed from it with equal, earlier work.
BARRIER = Op(
    "barrier",
    infer=lambda x: Spec(x.shape, x.dtype),
    kernel=lambda xp, x: x,
    vjp=[lambda g: g],
    jvp=LINEAR,
    batch=BROADCASTS,
    view=lambda layout: layout,
    is_free=True,
    is_opaque=True,
    examples=[example((2, 3))],
)


def may_be_differentiated(*tensors: Tensor) -> bool:
    """Now, or later as part of a traced graph."""
    interpreter = current_scope().interpreter
    return interpreter.is_tracing or any(interpreter.is_differentiating(x._value) for x in tensors)


def with_derivatives_of(smooth: Callable[[], Tensor], compute: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The numbers of `compute(*operands)`, with the derivatives of `smooth()`, another formula for the same."""
    if not may_be_differentiated(*operands):
        return compute(*operands)
    return apply(STAND_IN, compute(*[apply(STOP_GRADIENT, x) for x in operands]), smooth())
