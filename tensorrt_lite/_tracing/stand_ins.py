"""What a body is given in place of its arguments, and how it gets the real ones back if it cannot be skipped."""

import copy
import functools
import gc
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.handles.views import (
    Origin,
    acts_as_scalar,
    as_array,
    become_view,
    dormant_on,
    layout_of,
    root_of,
    share_memory,
)
from tensorrt_lite._ops.handles.writes import check_writable, write
from tensorrt_lite._ops.shape.shaping import RESHAPE
from tensorrt_lite._tracing.arrays import Arrays
from tensorrt_lite._tracing.breaks import CallTracer
from tensorrt_lite._tracing.call.arguments import Arguments, unwrap
from tensorrt_lite._tracing.call.arrays import is_foreign_array, steps_of
from tensorrt_lite._tracing.floats import FloatLog, TracedFloat, plain
from tensorrt_lite._tracing.guards.authors import is_ours
from tensorrt_lite._tracing.guards.outside import MISSING, Outside, is_array, read_attribute, read_field
from tensorrt_lite._tracing.guards.purity import IMMUTABLE
from tensorrt_lite._tracing.guards.reading import UnknownError

_ENDS = (type, ModuleType, CodeType, FrameType, GeneratorType)


def _has_changed(container: Any, held: list[Any]) -> bool:
    return list(map(id, tree.contents(container))) != list(map(id, held))


@final
class StandIns:
    """A tensor has a double with no views, so that the trace suits any. A container has a twin that holds those."""

    def __init__(self, arguments: Arguments, tracer: CallTracer, outside: Outside) -> None:
        self._tracer, self._outside = tracer, outside
        self.floats, self.arrays = FloatLog(arguments.floats, tracer), Arrays(tracer)
        # By the ids of doubles and twins, which `doubles` and `twins` keep alive.
        self._originals: dict[int, Any] = {}
        self._merged: set[int] = set()
        self._first_values: dict[int, Value] = {}
        leaves, made = list(map(unwrap, arguments.leaves)), {}
        for place, handle in zip(arguments.tensor_places, arguments.tensors, strict=True):
            if id(handle) not in made:
                made[id(handle)] = self._double(handle, leaves[place])
            if not is_foreign_array(leaves[place]) or is_array(leaves[place]):
                leaves[place] = made[id(handle)]
        self.doubles = [made[id(handle)] for handle in arguments.tensors]
        for number, place in enumerate(arguments.float_places):
            leaves[place] = self.floats.stand_in(number)
        self.args, self.kwargs = tree.unflatten(arguments.structure, leaves)
        # Each with what it held at first.
        self.twins = tree.containers((self.args, self.kwargs), arguments.structure)
        self._originals |= {id(twin): real for (twin, _), real in zip(self.twins, arguments.containers, strict=True)}
        self.met: list[Any] = []
        self.is_settled = self.has_overlap = False

    def _double(self, handle: Tensor, leaf: Any) -> Tensor:
        tracer = self._tracer
        double = wrap(tracer.argument(handle._value))
        double._strides = steps_of(leaf) if is_array(leaf) else layout_of(handle).strides
        double = double if acts_as_scalar(handle) else as_array(double)
        tracer.arguments.add(id(double))
        tracer.passed.add(handle._value)
        self._originals[id(double)], self._first_values[id(double)] = leaf, double._value
        if is_array(leaf) or isinstance(leaf, np.generic):
            self.arrays.add_argument(leaf, double)
            if is_array(leaf):
                double._is_array = True
        elif leaf is not handle:
            tracer.foreign[id(leaf)] = double._value
            self._outside.root(leaf, "an argument")
        return double

    def original_of(self, thing: Any) -> Any:
        return self._originals.get(id(thing), self.arrays.array_of(thing))

    def double_of(self, thing: Any) -> Any:
        """Of another library's array."""
        is_foreign = id(thing) in self._tracer.foreign
        return next(x for x in self.doubles if self._originals[id(x)] is thing) if is_foreign else thing

    def is_copy(self, thing: Any) -> bool:
        """Whether it stands for an argument whose identity is no guard."""
        return id(thing) in self._originals and not is_tensor(self._originals[id(thing)])

    # An argument that the body also comes to in another way

    def _is_written(self, double: Tensor) -> bool:
        return double._value is not self._first_values[id(double)]

    def _apart(self) -> Iterator[tuple[Tensor, Any]]:
        pairs = ((double, self._originals[id(double)]) for double in self.doubles if id(double) not in self._merged)
        return ((double, real) for double, real in pairs if is_tensor(real) or is_array(real))

    def conflicts_with(self, thing: Any, *, can_merge: bool) -> bool:
        """The body has come to `thing`. Returns whether that misses a change to a stand-in."""
        if not is_tensor(thing) and not is_array(thing):
            return any(_has_changed(twin, held) for twin, held in self.twins if self._originals[id(twin)] is thing)
        self.met.append(thing)
        if type(thing) is Tensor and id(thing) not in self._tracer.touched and dormant_on(thing) is None:
            self._first_values[id(thing)] = thing._value
        conflicts = False
        for double, real in list(self._apart()):
            if real is thing and is_tensor(real) and (can_merge or not self._is_written(double)):
                self._merge([double])
            elif share_memory(real, thing):
                self.has_overlap = True
                conflicts |= self._is_written(double) or self.is_settled
        return conflicts

    def values_met(self, tensors: list[Tensor]) -> Iterator[tuple[int, Value]]:
        """Another thread may have given a tensor another value since."""
        return ((place, self._first_values[id(x)]) for place, x in enumerate(tensors) if id(x) in self._first_values)

    def write_is_missed(self, tensor: Tensor) -> bool:
        """Whether a write to a double or to a tensor from outside should show in another."""
        real = self._originals.get(id(tensor), tensor)
        others = [x for double, x in self._apart() if double is not tensor]
        if id(tensor) in self._originals and id(tensor) not in self._merged:
            if is_tensor(real):
                check_writable(real)
            others += self.met
            others += (
                [root_of(real)] if hasattr(is_tensor(real) and root_of(real), "_cell") and self._uses(real) else []
            )
        is_missed = (is_tensor(real) or is_array(real)) and any(share_memory(real, other) for other in others)
        self.has_overlap |= is_missed
        return is_missed

    def _uses(self, part: Tensor) -> bool:
        cell = root_of(part)._cell  # type: ignore[attr-defined]
        return cell in self._tracer.cell_inputs or cell in self._tracer.cell_writes

    def is_seen_twice(self, container: Any) -> bool:
        real = self._originals.get(id(container), container)
        twins = sum(self._originals[id(twin)] is real for twin, _ in self.twins)
        return twins + bool(self._outside.get(real)) > 1

    def _merge(self, doubles: list[Tensor]) -> None:
        """From now on the real tensors are used, and the doubles' views are theirs."""
        written = [(x, Value(x._value.recalled(), x.device, x._value.marks)) for x in doubles if self._is_written(x)]
        self._tracer.track([value for _, value in written])
        for double in doubles:
            real, first = self._originals[id(double)], self._first_values[id(double)]
            self._merged.add(id(double))
            # A tape of the body may have watched the double.
            tags = [mark.tag for mark in real._value.marks]
            real._value.marks += tuple(mark for mark in first.marks if mark.tag not in tags)
            if not acts_as_scalar(real):
                become_view(double, Origin(real, RESHAPE, {"shape": real.shape}, RESHAPE.write_back, layout_of(real)))
        for double, value in written:
            write(self._originals[id(double)], value)

    def merge(self) -> None:
        self._merge(list({id(double): double for double, real in self._apart() if is_tensor(real)}.values()))

    def settle(self) -> None:
        """The body is not going to be skipped, so what it does from now on has to reach the real arguments."""
        self.is_settled, self.floats.tracer = True, None
        self.merge()
        for twin, held in self.twins:
            if _has_changed(twin, held):
                tree.overwrite(self._originals[id(twin)], self.exported(copy.copy(twin)))
        for effect in self._outside.effects:
            if effect.read is not None and effect.count is not None:
                effect.value = effect.read(effect.holder.found, effect.key)
            if (value := self.exported(effect.value)) is not effect.value:
                effect.amend(value)

    # Putting one thing in place of another

    @property
    def is_idle(self) -> bool:
        """Whether everything is in use as the body has it."""
        return not (self.is_settled or self._merged or self.arrays.has_promoted)

    def in_use(self, thing: Any) -> Any:
        """What is in use for one object."""
        kind = type(thing)
        if kind in IMMUTABLE or self.is_idle:
            return thing
        if id(thing) in self._merged or (self.is_settled and kind is not Tensor and id(thing) in self._originals):
            return self._originals[id(thing)]
        if kind is TracedFloat:
            return plain(thing) if self.is_settled else thing
        if kind is Tensor:
            is_over = self.arrays.is_released(thing) or (
                not self._tracer.is_tracing and self.arrays.library_of(thing) and not self.arrays.is_promoted(thing)
            )
            return self.arrays.array_for(thing) if is_over else thing
        return self.arrays.tensor_for(thing, with_arguments=self.is_settled) if is_array(thing) else thing

    def all_in_use(self, thing: Any) -> Any:
        return thing if self.is_idle or type(thing) in IMMUTABLE else self._replaced(thing, self.in_use, {})

    def exported(self, thing: Any, *, pins: bool = True) -> Any:
        """As eager code would have it, for the caller or for code that is not known.

        With `pins` somebody may keep its arrays, so no tensor will stand for them again.
        """

        def export(x: Any) -> Any:
            x = self.in_use(x)
            if self.arrays.library_of(x):
                x = self.arrays.array_for(x)
            if pins and is_array(x):
                self.arrays.pin(x)
            return x

        return self._replaced(thing, export, {}, is_leaving=True)

    def _replaced(self, thing: Any, leaf: Callable[[Any], Any], done: dict[int, Any], is_leaving: bool = False) -> Any:
        """What the call has made is changed in place, unless it is a tuple."""
        kind = type(thing)
        if kind in IMMUTABLE:
            return thing
        if id(thing) in done:
            return done[id(thing)][1]
        new = leaf(thing)
        done[id(thing)] = thing, new
        if new is not thing or issubclass(kind, (Tensor, *_ENDS)) or is_array(thing) or self._outside.get(thing):
            return new
        inner = functools.partial(self._replaced, leaf=leaf, done=done, is_leaving=is_leaving)
        if kind is slice or issubclass(kind, tuple):
            old = (thing.start, thing.stop, thing.step) if kind is slice else thing
            parts = list(map(inner, old))
            if any(x is not y for x, y in zip(old, parts, strict=True)):
                new = slice(*parts) if kind is slice else tuple.__new__(kind, parts)
                done[id(thing)] = thing, new
        elif issubclass(kind, list | deque | dict):
            pairs = list(dict.items(thing) if isinstance(thing, dict) else enumerate(thing))
            for key, old in pairs:
                if type(old) not in IMMUTABLE and (part := inner(old)) is not old:
                    (dict if isinstance(thing, dict) else list if isinstance(thing, list) else deque).__setitem__(
                        thing, key, part
                    )
        elif kind is CellType:
            if (old := read_attribute(thing, "cell_contents")) is not MISSING and (part := inner(old)) is not old:
                thing.cell_contents = part
        elif kind is FunctionType:
            # While it is rewritten, a function looks after itself.
            if is_leaving and not is_ours(thing):
                inner(thing.__closure__)
                thing.__defaults__ = inner(thing.__defaults__)
        elif (
            kind is MethodType
            or kind is functools.partial
            or isinstance(thing, Iterator)
            or kind.__module__ == "builtins"
        ):
            self._check_holds_none(thing, inner, is_leaving)
        elif type(own := read_field(thing, "__dict__")) is dict and not (
            is_ours(thing) and not isinstance(thing, tree.Model)
        ):
            inner(own)
        return new

    def _check_holds_none(self, thing: Any, inner: Callable[[Any], Any], is_leaving: bool) -> None:
        """Nothing can be put into an iterator or a view of a dict."""
        for part in gc.get_referents(thing):
            if inner(part) is not part and not is_leaving:
                raise UnknownError(f"it passes on a {type(thing).__name__} that holds an array to which it has written")
