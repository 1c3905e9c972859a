"""Ops that change a part of their first input, and reuse its buffer when nothing else needs it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, final

from tensorrt_lite._core.op import LINEAR, Op, Params
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._runtime.backend import Array


@final
class Overwriting(Op):
    """`overwrite(xp, x, *others, **params)` changes `x` in place, in as many elements as `touches` gives.

    As a primitive it is as pure as any: its kernel works on a copy.
    """

    def __init__(self, name: str, *, overwrite: Callable[..., None], touches: Callable[..., int], **rest: Any) -> None:
        self.overwrite = overwrite
        self.touches = touches
        super().__init__(name, kernel=self._on_a_copy, jvp=LINEAR, **rest)

    def _on_a_copy(self, xp: ModuleType, x: Array, *others: Array, **params: Any) -> Array:
        result = x.copy()
        self.overwrite(xp, result, *others, **params)
        return result


class Patch(NamedTuple):
    """A gradient that is `op(onto, *operands)`. With no `onto` it adds to a few elements, and the rest is zero.

    A rule returns this in place of the dense tensor, so that the backward pass can work in place.
    """

    op: Op
    operands: tuple[Any, ...]
    params: Params
    onto: Tensor | None = None
