"""The data of a tensor on a proxy."""

import math
from typing import Any

from tensorrt_lite._base.shapes import Shaped


class ProxyArray:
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
