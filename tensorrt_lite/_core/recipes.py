"""Code made of ops, boiled down to its calls of NumPy for one signature.

A recipe runs the very kernels that dispatch would, so it gives the same bits. It serves only where dispatch could
decide nothing and nobody looks on: small ops on finished arrays of one idle CPU.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._runtime.backend import quietly
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import TracingError

# Many signatures come up only once, and are not worth a recipe.
_WRITTEN_AT_CALL = 2
# For fewer elements, NumPy takes longer to rule out an overlap than to allocate.
_MIN_REUSED_SIZE = 1 << 10


def work_limit() -> int:
    """A recipe of less work may stand in for its ops here, if its device is idle."""
    scope = peek_scope()
    return 0 if any(recorder.is_recording for recorder in scope.recorders) else scope.shortcut_below


class Recipe:
    """`run` takes and gives values. Call it `quietly`, and only if `work`, its largest op or result, is small enough.

    It gives None if an input is not a finished array. Then, or if it raises, run the code itself, which words the
    error and knows when to raise it.
    """

    __slots__ = ("_calls", "run", "work")
    run: Callable[..., list[Any] | None]

    def __init__(self, *, is_wanted: bool = True) -> None:
        self.work = math.inf
        self._calls = 0 if is_wanted else _WRITTEN_AT_CALL

    def is_due(self) -> bool:
        """Count a call, and say whether it is time to write the recipe."""
        self._calls += 1
        return self._calls == _WRITTEN_AT_CALL

    def attempt(
        self, code: Callable[..., Sequence[Any]], inputs: Sequence[Value], device: Device, limit: int
    ) -> list[Value] | None:
        """What `code` gives for inputs on `device`, or None if it must be run itself."""
        if not device._is_host or device._backlog:
            return None
        if self.is_due():
            self.write(code, inputs, device)
        try:
            return quietly().run(self.run, *inputs) if self.work < limit else None
        except Exception:
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of its owner writes its own.
        return Recipe, ()

    def write(self, code: Callable[..., Sequence[Any]], inputs: Sequence[Shaped | None], device: Device) -> None:
        """`code` takes a tensor or None for each of `inputs`, of which the first is there, and gives such a list."""
        scribe = _Scribe(device)
        arguments = [None if like is None else _Slot(like) for like in inputs]
        with contextlib.suppress(Exception):
            with Override(interpreter=scribe, device=device):
                results = code(*[slot and wrap(Value(slot, device)) for slot in arguments])
            returned = [x if x is None else x._value.data for x in results]
            self.run = scribe.write_up(arguments, returned)
            # A view is free to take, but not to add to another gradient.
            self.work = max([scribe.work, *[slot.size for slot in returned if slot is not None]])


@final
class _Slot(Abstract):
    __slots__ = ("dtype", "shape", "size")

    def __init__(self, like: Shaped) -> None:
        self.shape, self.dtype, self.size = like.shape, like.dtype, math.prod(like.shape)

    def misuse(self) -> TracingError:
        return TracingError("A recipe has no numbers while it is written.")


class _Step(NamedTuple):
    kernel: Callable[..., Any]
    inputs: list[Any]
    output: _Slot


@final
class _Scribe(Interpreter):
    """Notes ops and runs none. It raises at whatever a recipe could not repeat."""

    def __init__(self, device: Device) -> None:
        super().__init__(peek_scope().interpreter)
        self._device, self.work = device, 0
        self._steps: list[_Step] = []

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        operands = [value.data for value in inputs]
        is_closed = all(type(x.data) is _Slot or (x.device is None and not x.shape) for x in inputs)
        if op.many_outputs or op.moves_data or device is not self._device or not is_closed:
            raise NotImplementedError
        output = _Slot(op.infer(*operands, **params))
        self.work = max(self.work, op.work(operands, [output], params))
        self._steps.append(_Step(op.on_host(operands, params), operands, output))
        return [Value(output, device)]

    def read(self, cell: Cell) -> Value:
        raise NotImplementedError

    def write(self, cells: Sequence[Cell], values: Sequence[Value], scope: Scope) -> None:
        raise NotImplementedError

    def write_up(self, arguments: Sequence[_Slot | None], returned: Sequence[Any]) -> Callable[..., Any]:
        slots = [*filter(None, arguments), *[step.output for step in self._steps]]
        names = {id(slot): f"x{number}" for number, slot in enumerate(slots)}
        known: dict[str, Any] = {"asarray": np.asarray, "ndarray": np.ndarray, "Value": Value}

        def name(thing: Any) -> str:
            if id(thing) not in names:
                names[id(thing)] = f"k{len(known)}"
                known[names[id(thing)]] = thing
            return names[id(thing)]

        last_use = {id(x): step for step in self._steps for x in step.inputs}
        # A ufunc's result has memory of its own. Any other kernel may keep a view of what it is given.
        private = {id(step.output) for step in self._steps if type(step.kernel) is np.ufunc} - set(map(id, returned))
        private -= {id(x) for step in self._steps if type(step.kernel) is not np.ufunc for x in step.inputs}
        given = {slot: f"v{number}" for number, slot in enumerate(arguments) if slot}
        lines = [f"def recipe({', '.join(f'v{number}' for number in range(len(arguments)))}):"]
        lines += [f"if type({name(slot)} := {value}.data) is not ndarray: return None" for slot, value in given.items()]
        for step in self._steps:
            kernel, inputs, output = step
            spent = [x for x in inputs if type(x) is _Slot and last_use[id(x)] is step and x not in returned]
            spare = [name(x) for x in spent if id(x) in private and _can_hold(x, output)]
            # Only an operand in C order settles the order that NumPy would choose, on which later sums' bits depend.
            into = [f"out={x} if {x}.flags.c_contiguous else None" for x in spare[:1]]
            call = f"{name(kernel)}({', '.join([*map(name, inputs), *into])})"
            # NumPy answers with a scalar where the result has no axes.
            lines.append(f"{name(output)} = {call if output.shape else f'asarray({call})'}")
            lines += [f"del {name(x)}" for x in dict.fromkeys(spent)]
        results = ["None" if x is None else given.get(x) or f"Value({names[id(x)]}, v0.device)" for x in returned]
        lines.append(f"return [{', '.join(results)}]")
        exec(_compiled("\n    ".join(lines)), known)
        return known.pop("recipe")  # type: ignore[no-any-return]


def _can_hold(spent: _Slot, output: _Slot) -> bool:
    return spent.shape == output.shape and spent.dtype == output.dtype and output.size >= _MIN_REUSED_SIZE


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> Any:
    return compile(source, __file__, "exec")
