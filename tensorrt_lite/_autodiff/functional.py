"""A function of modules as a pure function of their parameters, which finite differences need."""

import copy
from collections.abc import Callable
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.handles.variable import Variable


@final
class _Substituting(Interpreter):
    """Gives other values for some variables."""

    def __init__(self, values: dict[Cell, Value], parent: Interpreter) -> None:
        super().__init__(parent)
        self._values = values

    def read(self, cell: Cell) -> Value:
        if cell not in self._values:
            return self.parent.read(cell)
        with Override(interpreter=self.parent):
            return copy_value(self._values[cell])


def by_parameters(f: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`f` as a function of its modules' parameters, and those. It runs on copies in double precision."""
    leaves, structure = tree.flatten(args)
    models = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, tree.Model)}
    twins: dict[int, Any] = {
        id(x): Variable(x, x.trainable, dtype=np.promote_types(x.dtype, np.float64), device=x.device)
        for model in models.values()
        for x in model._variables().values()
        if dtypes.is_differentiable(x.dtype)
    }
    copies = copy.deepcopy(models, twins)

    def of_parameters(*given: Any) -> Any:
        arguments = tree.flatten_like(structure, given, "args")
        values: dict[Cell, Value] = {}
        for place, parameters in tree.opened(copies).items():
            values |= {variable._cell: arguments[place][name]._value for name, variable in parameters.items()}
            arguments[place] = copies[place]
        with Override(interpreter=_Substituting(values, peek_scope().interpreter)):
            return tree.map_leaves(asarray, f(*tree.unflatten(structure, arguments)))

    return of_parameters, tree.opened(args)
