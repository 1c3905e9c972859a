"""`Graph`, whose tensors can be the keys of a dict of feeds."""

from tensorrt_lite._compiler.graph import OfUsersGraph
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._tracing.graph import Graph

__all__ = ["Graph"]


def _hash(tensor: Tensor) -> int:
    """A graph's tensor has no numbers to be compared by, so it goes by its identity. Others stay unhashable."""
    if not isinstance(getattr(tensor._value.data, "trace", None), OfUsersGraph):
        raise TypeError("unhashable type: 'Tensor'")
    return object.__hash__(tensor)


Tensor.__hash__ = _hash  # type: ignore[assignment]
