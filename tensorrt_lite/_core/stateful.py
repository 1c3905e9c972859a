"""Objects whose state lies in cells, such as modules, optimizers and generators."""

from abc import ABC, abstractmethod

from tensorrt_lite._core.cell import Cell


class Stateful(ABC):
    __slots__ = ()

    @abstractmethod
    def _cells(self) -> dict[str, Cell]:
        """All that a checkpoint must hold. Stored files have these names, and a shared cell may have several."""
