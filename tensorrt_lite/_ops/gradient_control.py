"""Ops that pass values through and redirect their gradients."""

from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import BROADCASTS, LINEAR, Op, example
from tensorrt_lite._ops.shaping import spread_all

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
