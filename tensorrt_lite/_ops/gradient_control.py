"""Ops that pass values through and redirect their gradients."""

from collections.abc import Callable

from tensorrt_lite._core.dispatch import apply, kept
from tensorrt_lite._core.op import Op, always, example, identity
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.shape.shaping import spread_all

STOP_GRADIENT = identity("stop_gradient", kernel=kept, vjp=(), jvp=(), forwards=always)


# Has the numbers of `x`, and gives its gradient to `original`, which has the same shape and dtype.
STAND_IN: Op = Op(
    "stand_in",
    inputs="x original",
    admit=lambda x, original: require_alike("inputs", [original], [x]),
    kernel=lambda xp, x, original: x,
    vjp=[None, lambda g: g],
    jvp=[None, lambda t: t],
    batch=lambda *inputs: apply(STAND_IN, *spread_all(*inputs)),
    forwards=always,
    is_free=True,
    is_opaque=True,
    examples=[example((2, 3), (2, 3))],
    is_stepped=True,
)

# It keeps a compiler from merging what is computed from it with equal, earlier work.
BARRIER = identity("barrier")


def constant(x: Tensor) -> Tensor:
    return apply(STOP_GRADIENT, x)


def may_be_differentiated(*tensors: Tensor) -> bool:
    """Now, or later as part of a traced graph."""
    interpreter = current_scope().interpreter
    return interpreter.is_tracing or any(interpreter.is_differentiating(x._value) for x in tensors)


def with_derivatives_of(smooth: Callable[[], Tensor], compute: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The numbers of `compute(*operands)`, with the derivatives of `smooth()`, another formula for the same."""
    if not may_be_differentiated(*operands):
        return compute(*operands)
    return apply(STAND_IN, compute(*map(constant, operands)), smooth())
