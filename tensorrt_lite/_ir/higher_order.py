"""What the transforms ask of an op that holds graphs."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.tensor import Tensor

# What a value is to a function's arguments: zero, linear in them, independent of them, or anything else.
# A value that may have either of two roles has their bitwise or.
Role: TypeAlias = int
ZERO, STRAIGHT, CONSTANT, CURVED = range(4)


class Batch(NamedTuple):
    """One call of `vmap`. Batches are told apart by identity."""

    size: int
    randomness: str


class HigherOrderOp(Op):
    """Its rules replace the op, and are not computed beside it, since each would repeat all of its work."""

    def roles(self, roles: Sequence[Role], params: Params) -> list[Role]:
        """The roles of the outputs, given those of the inputs."""
        raise NotImplementedError

    def with_tangents(
        self, inputs: Sequence[Tensor], tangents: Sequence[Tensor | None], params: Params
    ) -> tuple[Sequence[Tensor], Sequence[Tensor | None]] | None:
        """The outputs and their tangents, or None to have those derived from the gradient."""
        return None

    def for_batch(
        self, batch: Batch, inputs: Sequence[Tensor], mapped: Sequence[bool], params: Params
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        """The outputs, and which of them have the batch as their first axis, as the `mapped` inputs do."""
        raise NotImplementedError
