"""Checking the numbers of an argument without waiting for them."""

from typing import Any, TypeVar

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import example
from tensorrt_lite._core.schema import TEXT
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.elementwise.logic import where
from tensorrt_lite._ops.families import Elementwise, Kind, Loop, Refusal, promote
from tensorrt_lite.errors import ArgumentError

Checked = TypeVar("Checked")


def _loop(x: Kind, verdict: Kind, **_: Any) -> Loop:
    if promote(verdict).kind != "i":
        raise TypeError
    return promote(x), promote(verdict), promote(x)


# Gives `x`, and fails if any verdict is negative.
_CHECK_ARGUMENT = Elementwise(
    "check_argument",
    "{x}",
    lambda g: g,
    None,
    inputs="x verdict",
    params={"message": TEXT},
    compute=lambda xp, x, verdict, message: xp.where(verdict < 0, x, x),
    loop=_loop,
    refuses=Refusal("{verdict} < 0", lambda verdict, message: verdict < 0, lambda _, message: ArgumentError(message)),
    holomorphic=False,
    examples=[example((2, 3), np.zeros(3, dtypes.int64), message="")],
)


def refusing(x: Checked, is_bad: Any, message: str) -> Checked | Tensor:
    """`x`, unless any of `is_bad` holds. If that is a tensor, the error is the result's, as a bad index's is."""
    if isinstance(is_bad, Tensor):
        return _CHECK_ARGUMENT(x, where(is_bad, -1, 0), message=message)
    if np.any(is_bad):
        raise ArgumentError(message)
    return x
