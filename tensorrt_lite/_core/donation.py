"""A queued ufunc writes its result over an operand that nothing else holds.

By the time it runs, its caller's temporaries are gone, so `a * b + c` takes one new buffer, as it does in NumPy.
The result has the bits and the layout of a plain call.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._runtime.backend import Array, HostArray, quietly
from tensorrt_lite._runtime.executor import Pending, array_of
from tensorrt_lite._runtime.ownership import is_exclusive

# A new buffer for fewer elements costs less than the search for a donor.
MIN_DONATED_SIZE = 1 << 19


def _is_in_c_order(x: HostArray) -> bool:
    strides = [stride for length, stride in zip(x.shape, x.strides, strict=True) if length > 1 and stride]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))


def _fits(x: HostArray, result: Shaped) -> bool:
    # A part of an array would keep all of it alive.
    is_whole = x.base is None or getattr(x.base, "nbytes", None) == x.nbytes
    return x.shape == result.shape and x.dtype == result.dtype and is_whole


def run_over_donor(
    op: Op, given: Sequence[tuple[Any, Any]], needs: Sequence[Pending], params: Params, result: Shaped
) -> Array | None:
    """The result of an op on the host, or None if it needs a buffer of its own.

    `given` pairs each input's data with its device. It and `needs` must be all that the op itself holds of them.
    """
    if not all(type(array_of(data)) is np.ndarray for data, _ in given) or op.many_outputs:
        return None
    ufunc = op.on_host([array_of(data) for data, _ in given], params)
    if type(ufunc) is not np.ufunc or ufunc.signature or not all(_is_in_c_order(array_of(x)) for x, _ in given):
        return None
    ours = [id(data) for data, _ in given] + list(map(id, needs))
    for pair in given:
        if _fits(array_of(pair[0]), result) and is_exclusive([pair[0]], ours):
            arrays = [array_of(data) for data, _ in given]
            return quietly().run(ufunc, *arrays, out=array_of(pair[0]))
    return None
