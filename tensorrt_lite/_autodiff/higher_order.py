"""Calling a user's derivative rule so that a higher order finds all of its terms, or an error.

The ops of a rule need not show its derivative. A solver that is given zeros takes no step, and numbers that went
through NumPy come back as constants.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, final

from tensorrt_lite._autodiff import transposing
from tensorrt_lite._autodiff.backward import Vector, ancestors, backpropagate
from tensorrt_lite._autodiff.custom import attach_gradient
from tensorrt_lite._autodiff.levels import Marking
from tensorrt_lite._autodiff.linearity import Linearity, is_answered_for
from tensorrt_lite._autodiff.reverse import Tape, TapeNode
from tensorrt_lite._autodiff.transposing import Map, differs, dot, known, largest, noise_for, plus, precision
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply_placed, copy_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import GradientCutError


class CaptureTracker(Interpreter):
    """Notes what a user's function takes from outside, and whether numbers leave it."""

    def __init__(self, parent: Interpreter, arguments: Sequence[Value]) -> None:
        super().__init__(parent)
        self.inside = set(arguments)
        self.strays: dict[Value, None] = {}
        self.reads: dict[Value, Cell] = {}
        self.cells: dict[Cell, Value] = {}
        # How floats last went to Python, and all that it had taken from outside by then.
        self.exit: str | None = None
        self.exposed: list[Value] = []

    @property
    def taken(self) -> list[Value]:
        return [*self.strays, *self.cells.values()]

    def note_use(self, value: Value) -> None:
        if value in self.reads:
            self.cells.setdefault(self.reads[value], value)
        elif value not in self.inside and value.device is not None and value.dtype.kind in INEXACT_KINDS:
            self.strays[value] = None

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        outputs = self.parent.apply(op, inputs, params, device, scope)
        if op.has_gradient:
            for value in inputs:
                self.note_use(value)
        self.inside.update(outputs)
        return outputs

    def read(self, cell: Cell) -> Value:
        value = self.parent.read(cell)
        if cell.dtype.kind in INEXACT_KINDS:
            self.reads[value] = cell
        return value

    def note_exit(self, value: Value, how: str) -> None:
        self.parent.note_exit(value, how)
        if value.dtype.kind in INEXACT_KINDS and not is_answered_for(value, self):
            self.note_use(value)
            self.exit, self.exposed = how, self.taken


def is_differentiated_again() -> bool:
    """Whether the ops that run now may be differentiated. Those of a trace may be so later."""
    link: Any = peek_scope().interpreter
    while link is not None and not link.is_tracing:
        if isinstance(link, Marking) and link.level.is_recording:
            return True
        link = getattr(link, "parent", None)
    return link is not None


def detached(value: Value) -> Value:
    return apply_placed(STOP_GRADIENT, [value], {}, value.device)[0]  # type: ignore[arg-type]


def call_rule(name: str, rule: Map, given: Vector, hidden: Sequence[Value] = ()) -> Sequence[Tensor | None]:
    """`rule(given)`. It also depends on `hidden`, by numbers that are no tensors."""
    if not is_differentiated_again():
        return rule(list(given))
    arguments = [None if g is None or g.dtype.kind not in INEXACT_KINDS else copy_value(g._value) for g in given]
    tracker = CaptureTracker(peek_scope().interpreter, list(filter(None, arguments)))
    with closing(Linearity(tracker, list(filter(None, arguments)))) as seen:
        with Override(interpreter=seen):
            answers = rule([g if value is None else wrap(value) for g, value in zip(given, arguments, strict=True)])
            results = [None if y is None else y._value for y in answers]
        is_plain = seen.finds_linear(list(filter(None, results)))
    # In a trace there are no numbers to try it on, so only a rule with a loop is expected to be linear all the same.
    is_hopeful = seen.has_loops or not tracker.is_tracing
    # Whoever else is following the arguments has seen the same, and sees to it.
    if not is_plain and is_hopeful and any(results) and not isinstance(tracker.parent, Linearity):
        results = _LinearMap(name, rule, arguments, tracker, seen).attached_to(results)
    if lost := [*hidden, *tracker.exposed]:
        one = _one_without_gradient(name, lost)
        return [None if y is None else cast(wrap(y) * one, y.dtype) for y in results]
    return [None if y is None else wrap(y) for y in results]


def _one_without_gradient(name: str, sources: Sequence[Value]) -> Tensor:
    def refuse(*_: Any) -> Any:
        raise GradientCutError(
            f"The rule of {name} computes with numbers that were taken out of a tensor, so a higher derivative "
            "would miss their part. Let the rule compute with tensors alone: the arguments, the result, or functions "
            "of them that have custom gradients of their own."
        )

    return wrap(attach_gradient([full((), 1, dtype="float16")._value], refuse, sources)[0])


@final
class _LinearMap:
    """The derivative of a rule whose ops are not all linear, by its arguments and by what else it uses."""

    def __init__(
        self, name: str, rule: Map, arguments: Sequence[Value | None], tracker: CaptureTracker, seen: Linearity
    ) -> None:
        self._name, self._rule, self._seen = name, rule, seen
        self._arguments = [None if value is None else wrap(value) for value in arguments]
        self._strays, self._cells, self._exit = list(tracker.strays), dict(tracker.cells), tracker.exit
        self._others = tracker.taken
        seen.parent = tracker.parent  # The tracker holds every value that the rule made.

    def attached_to(self, results: Sequence[Value | None]) -> list[Value | None]:
        self._present = [y is not None for y in results]
        computed = list(filter(None, results))
        sources = [*computed, *[g._value for g in self._arguments if g is not None], *self._others]
        self._attaching_on: Interpreter | None = peek_scope().interpreter.bottom
        outputs = iter(attach_gradient(list(map(detached, computed)), self._pull_back, sources))
        self._attaching_on = None
        return [next(outputs) if has else None for has in self._present]

    def _function(self, arguments: list[Any]) -> list[Tensor | None]:
        return [y for y, has in zip(self._rule(arguments), self._present, strict=True) if has]

    def _pull_back(self, upstream: Vector, _: Any, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        if self._attaching_on not in (None, peek_scope().interpreter.bottom):
            # A tracer asks for every pullback at once. This one is costly, and seldom wanted.
            raise GradientCutError(
                f"The rule of {self._name} has a loop, so its derivative has to be taken inside the traced function. "
                "Put rt.function outermost."
            )
        given, first = self._arguments, len(upstream)
        last = first + sum(g is not None for g in given)
        size = largest([g if g is None else wrap(detached(g._value)) for g in given])
        is_bad = transposing.is_not_linear(self._function, given, self._seen, where(size > 1, size, 1.0))
        verdict = known(is_bad)
        if verdict or (verdict is None and not self._seen.has_loops and self._seen.exit is None):
            if self._exit is not None:
                raise GradientCutError(
                    f"The rule of {self._name} is not linear, and is cut by {self._exit}, so it has no higher "
                    "derivative. Write it with tensor ops."
                )
            # It means what its ops say, as a rule that clips does.
            return [*upstream, *[None] * (len(wanted) - first)]
        by_arguments: Sequence[Any] = [None] * (last - first)
        if any(wanted[first:last]):
            pulled = transposing.transpose(self._name, self._guarded, given, upstream)
            by_arguments = [y for y, g in zip(pulled, given, strict=True) if g is not None]
        by_others: Sequence[Any] = [None] * (len(wanted) - last)
        if any(wanted[last:]):
            by_others = self._by_others(upstream, where(size > 0, size, 1.0), is_bad, wanted[last:])
        return [*[None] * first, *by_arguments, *by_others]

    def _guarded(self, arguments: list[Any]) -> Sequence[Any]:
        return call_rule(self._name, self._function, arguments)

    def _by_others(self, upstream: Vector, size: Tensor, is_bad: Tensor, wanted: Sequence[bool]) -> list[Any]:
        """The iterations follow the solution only from a right-hand side that has some of everything in it.

        So the rule is differentiated as `rule(given + noise) - rule(noise)`, which must not depend on the noise.
        """
        unit = [None if g is None else cast(g / size, g.dtype) for g in self._arguments]
        weights = noise_for(upstream, 5)
        slopes = []
        for seed, each in ((6, [weights, upstream]), (7, [weights])):
            noise = noise_for(unit, seed)
            slopes += [self._slopes(point, each, wanted) for point in (plus(unit, noise), noise)]
        results = plus(slopes[0][1], slopes[1][1], -1)
        trials = [plus(slopes[0][0], slopes[1][0], -1), plus(slopes[2][0], slopes[3][0], -1), slopes[1][0]]
        tolerance = precision(unit) ** 0.35
        is_off = differs(trials[0], trials[1], tolerance, trials[2])
        if known(is_off) is not False:
            # Only the ways in which they can move count. Conjugate gradients are right along symmetric matrices.
            one, other, scale = (_at_the_sources(self._others, trial) for trial in trials)
            is_off = differs(one, other, tolerance, scale)
        is_bad = is_bad | is_off
        problem = (
            f"The rule of {self._name} iterates, and the derivative of its iterations is not that of their limit, so "
            "a higher derivative would be wrong. Tighten its tolerance, or let it call a function with a custom "
            "gradient to solve."
        )
        if verdict := known(is_bad):
            raise GradientCutError(problem)
        scaled = [None if y is None else y * size for y in results]
        return [y if y is None or verdict is not None else refusing(y, is_bad, problem) for y in scaled]

    def _slopes(self, point: Vector, weights: Sequence[Vector], wanted: Sequence[bool]) -> list[list[Tensor | None]]:
        tape = Tape()
        nodes = [*map(tape.watch, self._strays), *map(tape.watch_variable, self._cells)]
        sources = [node if want else None for node, want in zip(nodes, wanted, strict=True)]
        try:
            _, ends = transposing.linearize(tape, self._function, point)
            return [backpropagate(ends, sources, each) for each in weights]
        finally:
            tape.release()


def _at_the_sources(values: Sequence[Value], gradients: Vector) -> list[Tensor | None]:
    """What the gradients of `values` come to for each derivative that follows them."""
    found: list[Tensor | None] = []
    for value, gradient in zip(values, gradients, strict=True):
        marks = [mark for mark in value.marks if not mark.tag.is_over and gradient is not None]
        nodes = [mark for mark in marks if isinstance(mark, TapeNode)]
        tangents = [wrap(mark.value) for mark in marks if getattr(mark, "value", None) is not None]
        for node in nodes:
            roots = sorted((each for each in ancestors([node]) if not each.parents), key=lambda root: root.serial)
            found += backpropagate([(node, value)], roots, [gradient])
        found += [dot([gradient], [tangent]) for tangent in tangents] if nodes or tangents else [gradient]
    return found
