"""Objects whose state lies in cells, such as modules, optimizers and generators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from tensorrt_lite._core.cell import Cell


class AttributeName(str):
    """The name of a tensor or an array that a module holds. Unlike a variable, it may come, go and change shape."""

    __slots__ = ()


class Stateful(ABC):
    __slots__ = ()

    @abstractmethod
    def _cells(self) -> dict[str, Cell]:
        """All that a checkpoint must hold. Stored files have these names, and a shared cell may have several."""

    def _indirect_cells(self) -> set[Cell]:
        """Those that belong to layers in functions and other objects, which files of the first release lack."""
        return set()

    def _attributes(self) -> dict[AttributeName, Any]:
        """The tensors and arrays that a checkpoint holds too."""
        return {}

    def _plan_attributes(self, state: Mapping[str, Any]) -> tuple[list[Callable[[], None]], list[str]]:
        """The writes that restore attributes from `state`, and the names in it that there is no place for."""
        return [], list(state)
