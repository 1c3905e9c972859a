"""The NumPy emitter: a graph of eager code, written out as one Python function of bare NumPy calls.

A recipe gives the bits that its ops would, so nobody can tell from a result whether one has run. It serves only
where dispatch could decide nothing: on one CPU, with nobody looking on.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply_placed
from tensorrt_lite._core.op import Op
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, part_of, without_dead_nodes
from tensorrt_lite._ir.recorder import GraphRecorder
from tensorrt_lite._runtime.backend import HostArray, quietly
from tensorrt_lite._runtime.device import Device

# Many signatures come up only once, and are not worth a recipe.
_WRITTEN_AT_CALL = 2
# For fewer elements, NumPy takes longer to rule out an overlap than to allocate.
_MIN_REUSED_SIZE = 1 << 10
# For fewer elements, a call of compiled code costs more than the passes that it saves.
_MIN_FUSED_SIZE = 1 << 14
# A stretch is compiled once it has cost about what the compiler will, in elements, and has proved to recur.
_COMPILED_AFTER_WORK, _COMPILED_AFTER_CALLS = 1 << 26, 8
# In these, an op that `is_exact` gives the same bits in C as in NumPy.
_EXACT_DTYPES = "?fd"
# Stands for an argument or a result that is None.
_ABSENT = Symbol(Spec((), np.dtype(bool)), None)
_compile = functools.lru_cache(maxsize=512)(compile)


def work_limit() -> int:
    """A recipe of less work may run on its caller, if its device is idle. With 0, none may stand in for its ops."""
    scope = peek_scope()
    for tape in scope.recorders:
        if tape.is_recording:
            return 0
    return scope.shortcut_below


@final
class RecipeRecorder(GraphRecorder):
    """Records the ops that eager code would run, which are not always those of a trace. Variables are out of reach."""

    is_tracing = False

    def read(self, cell: Cell) -> Value:
        raise NotImplementedError


class Recipe:
    """`run` takes and gives values. Call it `quietly`, and only if `work`, its largest op or result, is small enough.

    It gives None if an input is not a finished array. Then, or if it raises, run the code itself, which words the
    error and knows when to raise it.
    """

    __slots__ = ("_calls", "_queued", "name", "run", "work")
    run: Callable[..., list[Any] | None]

    def __init__(self, name: str, *, is_wanted: bool = True) -> None:
        self.name, self.work = name, math.inf
        self._calls = 0 if is_wanted else _WRITTEN_AT_CALL
        self._queued: Op | None = None

    def is_due(self) -> bool:
        """Count a call, and say whether it is time to write the recipe."""
        self._calls += 1
        return self._calls == _WRITTEN_AT_CALL

    def write(self, code: Callable[..., Sequence[Any]], inputs: Sequence[Shaped | None], device: Device) -> None:
        """`code` takes a tensor or None for each of `inputs`, of which the first is there, and gives such a list."""
        recorder = RecipeRecorder()
        arguments = [None if like is None else recorder.placeholder(like, device) for like in inputs]
        with contextlib.suppress(Exception):
            with Override(interpreter=recorder, device=device):
                results = [x if x is None else x._value for x in code(*[x and wrap(x) for x in arguments])]
            given, returned = ([x.data if x else _ABSENT for x in values] for values in (arguments, results))
            self.emit(OpGraph(given, recorder.nodes, returned), device)

    def emit(self, graph: OpGraph, device: Device) -> None:
        """Raises at whatever a recipe could not repeat."""
        graph = without_dead_nodes(graph)
        if any(node.op.many_outputs or node.op.moves_data or node.device is not device for node in graph.nodes):
            raise NotImplementedError
        self.run = _function_of(graph, list(_statements(graph)))
        if not any(node.can_fail for node in graph.nodes):
            self._queued = _QueuedRecipe(self.name, self.run, graph.outputs)
        # A view is free to take, but not to add to another gradient.
        sizes = [node.op.work(node.inputs, node.outputs, node.params) for node in graph.nodes]
        self.work = max([*sizes, *[symbol.size for symbol in graph.outputs]])

    def attempt(self, inputs: Sequence[Value], device: Device, limit: int, *, may_queue: bool) -> list[Value] | None:
        """The results for inputs on `device`, or None. Those of a recipe that is queued fail together."""
        if self.work < limit and not device._backlog:
            try:
                if (results := quietly().run(self.run, *inputs)) is not None:
                    return results
            except Exception:
                return None
        return apply_placed(self._queued, inputs, {}, device) if may_queue and self._queued is not None else None


@final
class _QueuedRecipe(Op):
    """A whole recipe as one task of an executor."""

    def __init__(self, name: str, run: Callable[..., Any], results: Sequence[Shaped]) -> None:
        def kernel(xp: object, *arrays: HostArray) -> list[HostArray]:
            return _on_arrays(run, arrays)

        super().__init__(name, inputs="*inputs", infer=lambda *_: results, kernel=kernel, many_outputs=True)

    def _register(self) -> None:
        pass


def _on_arrays(run: Callable[..., Any], arrays: Sequence[HostArray]) -> list[HostArray]:
    return [value.data for value in run(*[Value(array, None) for array in arrays])]


@final
class _FusedStretch:
    """Large, exact, elementwise ops. They are NumPy's passes at first, and one pass of C once that would pay."""

    def __init__(self, graph: OpGraph) -> None:
        self._graph, self._on_numpy = graph, _function_of(graph, list(map(_statement, graph.nodes)))
        work = sum(node.outputs[0].size for node in graph.nodes)
        self._calls_left = max(_COMPILED_AFTER_CALLS, _COMPILED_AFTER_WORK // work)
        self._compiled: Any = None
        # The operands' strides for which NumPy's results are in C's order too. The bits of later sums depend on that.
        self._layouts: set[tuple[Any, ...]] = set()

    def __call__(self, *arrays: HostArray) -> Sequence[HostArray]:
        layout = tuple([array.strides for array in arrays])
        if layout in self._layouts:
            return self._compiled(arrays)  # type: ignore[no-any-return]
        results = _on_arrays(self._on_numpy, arrays)
        if all(array.flags.c_contiguous for array in results):
            self._calls_left -= 1
            if self._calls_left == 0:
                self._compile()
            if self._compiled is not None:
                self._layouts.add(layout)
        return results

    def _compile(self) -> None:
        from tensorrt_lite._compiler.cpu.program import CpuProgram
        from tensorrt_lite._compiler.cpu.toolchain import BuildError

        # Nobody asked for a compiler. One thread, since a pool would spin while the next product needs the cores.
        with contextlib.suppress(BuildError):
            self._compiled = CpuProgram(self._graph, threads=1)


class _Statement(NamedTuple):
    kernel: Callable[..., Any]
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]


def _statement(node: OpNode) -> _Statement:
    return _Statement(node.op.on_host(node.inputs, node.params), node.inputs, node.outputs)


def _is_fused(node: OpNode) -> bool:
    is_exact = node.op.is_exact and all(x.dtype.char in _EXACT_DTYPES for x in (*node.inputs, *node.outputs))
    return is_exact and node.outputs[0].size >= _MIN_FUSED_SIZE


def _statements(graph: OpGraph) -> Iterator[_Statement]:
    """Each node goes to the earliest stage of its kind: the odd ones are fused, and the even ones are NumPy's."""
    stages: defaultdict[int, list[OpNode]] = defaultdict(list)
    stage_of: dict[Symbol, int] = {}
    for node in graph.nodes:
        stage = max([stage_of.get(x, 0) for x in node.inputs], default=0)
        stage_of[node.outputs[0]] = stage = stage + (stage % 2 != _is_fused(node))
        stages[stage].append(node)
    for stage, nodes in sorted(stages.items()):
        if stage % 2 == 0 or len(nodes) == 1:
            yield from map(_statement, nodes)
            continue
        later = {*graph.outputs, *[x for node in graph.nodes if node not in nodes for x in node.inputs]}
        part = part_of(nodes, later)
        yield _Statement(_FusedStretch(part), part.inputs, part.outputs)


def _function_of(graph: OpGraph, steps: Sequence[_Statement]) -> Callable[..., Any]:
    symbols = [*graph.inputs, *[x for step in steps for x in step.outputs]]
    names = {symbol: f"x{number}" for number, symbol in enumerate(symbols)}
    known: dict[str, Any] = {"asarray": np.asarray, "ndarray": np.ndarray, "Value": Value}

    def constant(thing: Any) -> str:
        known[name := f"k{len(known)}"] = thing
        return name

    last_use = {x: step for step in steps for x in step.inputs}
    # A ufunc's result has memory of its own. Any other kernel may keep a view of what it is given.
    private = {step.outputs[0] for step in steps if type(step.kernel) is np.ufunc}
    private -= {x for step in steps if type(step.kernel) is not np.ufunc for x in step.inputs}
    given = {symbol: f"v{number}" for number, symbol in enumerate(graph.inputs) if symbol is not _ABSENT}
    lines = [f"def recipe({', '.join(f'v{number}' for number in range(len(graph.inputs)))}):"]
    lines += [f"if type({names[x]} := {value}.data) is not ndarray: return None" for x, value in given.items()]
    for step in steps:
        kernel, inputs, outputs = step
        # A value from outside has no name here, and leaves the code without a recipe.
        operands = [names[x] if x.constant is None or x.shape else constant(x.constant) for x in inputs]
        spent = [x for x in dict.fromkeys(inputs) if x in names and last_use[x] is step and x not in graph.outputs]
        spare = [names[x] for x in spent if x in private and _can_hold(x, outputs[0])]
        # Only an operand in C order settles the order that NumPy would choose, on which later sums' bits depend.
        operands += [f"out={x} if {x}.flags.c_contiguous else None" for x in spare[:1]]
        call, results = f"{constant(kernel)}({', '.join(operands)})", ", ".join(names[x] for x in outputs)
        if type(kernel) is _FusedStretch:
            lines.append(f"[{results}] = {call}")
        else:
            # NumPy answers with a scalar where the result has no axes.
            lines.append(f"{results} = {call if outputs[0].shape else f'asarray({call})'}")
        lines += [f"del {names[x]}" for x in spent]
    returned = ["None" if x is _ABSENT else given.get(x) or f"Value({names[x]}, v0.device)" for x in graph.outputs]
    lines.append(f"return [{', '.join(returned)}]")
    exec(_compile("\n    ".join(lines), __file__, "exec"), known)
    return known.pop("recipe")  # type: ignore[no-any-return]


def _can_hold(spent: Symbol, output: Symbol) -> bool:
    return spent.shape == output.shape and spent.dtype == output.dtype and output.size >= _MIN_REUSED_SIZE
