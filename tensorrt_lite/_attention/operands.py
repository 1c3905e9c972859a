"""What attention takes beside queries, keys and values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrt_lite._base.shapes import Shaped

_DROPOUT_INPUTS = 4
# The leading bits of a draw that are compared with the rate, as a float32.
DIGITS = 24


class DropoutInputs(NamedTuple):
    """What is dropped depends on one draw and on a weight's place, so any block can find it again."""

    seed: Any
    # The number of each member of the batch, from which places are counted.
    members: Any
    rate: Any
    # What the weights that stay are multiplied by.
    gain: Any


def mask_and_dropout(others: Sequence[Any]) -> tuple[Any, DropoutInputs | None]:
    """`others` is the mask, if there is one, and then the fields of the dropout, if there is one."""
    mask = others[0] if len(others) % _DROPOUT_INPUTS else None
    return mask, DropoutInputs(*others[-_DROPOUT_INPUTS:]) if len(others) >= _DROPOUT_INPUTS else None


def saved_width(v: Shaped) -> int:
    """For each query the gradient is left two normalisers, and a result in halves as it was before rounding."""
    return 2 + (v.shape[-1] if v.dtype.itemsize == 2 else 0)
