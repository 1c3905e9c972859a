"""The data of a tensor on a proxy."""

import math
from collections.abc import Sequence
from typing import Any

from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._core.op import Op, Params


class Held:
    """`content` is whatever its backend needs to find the numbers."""

    __slots__ = ("__weakref__", "content", "dtype", "shape", "size")

    def __init__(self, like: Shaped, content: Any) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.size = math.prod(like.shape)
        self.content = content

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def specs_of(op: Op, inputs: Sequence[Shaped], params: Params) -> Sequence[Shaped]:
    specs = op.infer(*inputs, **params)
    return specs if op.many_outputs else (specs,)
