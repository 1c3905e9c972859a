"""Tracing a user's rule. A graph's derivative has no inputs but the graph's, so the rule must bring none."""

import contextlib
from collections.abc import Sequence
from typing import Any, final

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError


@final
class _Sealed(Interpreter):
    """Closed-over tensors become constants, as a kernel's closed-over arrays are."""

    def __init__(self, name: str, parent: Interpreter) -> None:
        super().__init__(parent)
        self._name = name

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        # No number is lost to a derivative here, so those who look out for that are not told.
        with Override(interpreter=self.bottom):
            inputs = [
                x if x.device is None or isinstance(x.recalled(), Abstract) else Value(wrap(x).numpy(), None)
                for x in inputs
            ]
        return self.parent.apply(op, inputs, params, device, scope)

    def read(self, cell: Cell) -> Value:
        raise TracingError(
            f"A rule of {self._name} reads a variable or a generator ({describe(cell)}), which it cannot do in traced "
            "code. Pass the variable, or the draw, to the op as an input."
        )


def sealed(name: str) -> contextlib.AbstractContextManager[Any]:
    """The block in which a rule of the op `name` runs."""
    current = peek_scope().interpreter
    return Override(interpreter=_Sealed(name, current)) if current.is_tracing else contextlib.nullcontext()
