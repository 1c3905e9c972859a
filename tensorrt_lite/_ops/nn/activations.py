"""The primitives of neural networks."""

from types import ModuleType

import numpy as np

from tensorrt_lite._ops.elementwise.logic import keep_where
from tensorrt_lite._ops.families import Elementwise, promote
from tensorrt_lite._runtime.backend import Array


def _relu(xp: ModuleType, x: Array) -> Array:
    if xp is np:
        # NumPy's vector loop needs two whole arrays, and is four times as fast.
        result = np.empty_like(x)
        result.fill(0)
        np.maximum(x, result, out=result)
    else:
        result = xp.maximum(x, False)
    # Which of two zeros `maximum` picks depends on the dtype and the processor.
    result += False
    return result


RELU = Elementwise(
    "relu",
    "{x} <= 0 ? 0 : {x}",
    lambda g, out: keep_where(out != 0, g),
    compute=_relu,
    loop=lambda x: np.floor.resolve_dtypes((promote(x), None)),
    is_exact=True,
)
