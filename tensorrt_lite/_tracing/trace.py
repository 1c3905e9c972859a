"""A routine, and when it holds."""

import dataclasses
import weakref
from collections.abc import Callable
from types import MappingProxyType, MethodType
from typing import Any, final

from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.tree import Model
from tensorrt_lite._core.scope import Scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ir.graph import all_nodes
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import layout_of, origin_of
from tensorrt_lite._tracing.call.arguments import Arguments, convention_of
from tensorrt_lite._tracing.call.routine import aliases_among
from tensorrt_lite._tracing.guards.checks import Guards, Mismatch, is_replaceable, library_guard
from tensorrt_lite._tracing.guards.outside import Link, is_array, is_atom
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.recorded import Recorded
from tensorrt_lite._tracing.recording import THE_FUNCTION, Recording
from tensorrt_lite._tracing.reruns import fallback_of


def _layouts(handles: list[Tensor]) -> list[Strides]:
    return [x._strides if origin_of(x) is None else layout_of(x).strides for x in handles]


def _can_be_changed(link: Link) -> bool:
    found = link.found
    is_first = link.first is None and link.test is None and not is_atom(found)
    return is_first and is_replaceable(found) and type(found) not in (tuple, MethodType, MappingProxyType)


def _is_outermost(link: Link) -> bool:
    return link.holder is None or (not issubclass(type(link.holder.found), Model) and _is_outermost(link.holder))


@final
class Trace:
    """It keeps no object alive that could lead to a model. `on_death` is called when one that it needs is gone."""

    def __init__(self, recording: Recording, result: Any, recorded: Recorded, on_death: Callable[[Any], Any]) -> None:
        outside, arguments = recording.outside, recording.arguments
        plan, effects = recording.take_back()
        try:
            self.routine, self.is_new = routine, _ = plan.routine(result, effects, recording.convention, recorded)
        finally:
            plan.initialise_variables()
        # The trace takes two objects for two, which matters if it changes one or compares them.
        is_changing = bool(effects or routine.results.changed_containers or outside.tells_apart)
        for link in outside.links if is_changing or routine.writes else ():
            if _can_be_changed(link) and (is_changing or is_array(link.found)):
                plan.place_of(link)
        self._guards = Guards(outside.links, recording.roots, outside.tensors, list(plan.objects), on_death)
        self._name, self._pinned, self._aliases = recording.name, plan.pinned, routine.aliases
        self._control, self._rereads = recording.watcher.control, outside.rereads()
        self._named = [(x.path, weakref.ref(x.found)) for x in outside.links if _is_named(x)]
        # What else must hold, beyond the guards. Each takes the handles and the scope, and says why it does not.
        self._conditions = [library_guard(recording.lookups)] if recording.lookups else []
        # Gaps decide whether a reshape is a view. With none, and nothing written or shared, the trace suits any.
        layouts = _layouts(plan.handles)
        if layouts != [x._strides for x in plan.handles] or routine.writes or routine.results.views:
            self._conditions.append(
                lambda handles, _: None if _layouts(handles) == layouts else "a tensor is a view with other strides"
            )
        if routine.seen_values or routine.identities or routine.scalars:
            self._conditions.append(routine.objection_to)
        # Why no derivative can go through it from outside.
        pullbacks = (node.params.get("pullback") for node in all_nodes(routine.runner.graph))
        self.problem = next(filter(None, (getattr(pullback, "problem", None) for pullback in pullbacks)), None)
        # Whether a call has only to compute, and to put its results together.
        self.is_plain = not (routine.changes_inputs or self.problem)
        # For a call that it holds for and cannot serve.
        self.fallback = fallback_of(recording)
        arguments.handles, arguments.numbers = plan.handles, plan.numbers
        arguments.objects = tuple(link.found for link in plan.objects)

    def match(self, function: Callable[..., Any], arguments: Arguments, scope: Scope) -> Mismatch | str | None:
        """Give the call its handles, numbers and objects, or say why this trace does not hold for it."""
        reached = self._guards.check(function, *arguments.roots)
        if type(reached) is Mismatch:
            return reached
        handles, objects = arguments.tensors + reached[0], reached[1]  # type: ignore[operator]
        if len(handles) > 1 and aliases_among(handles) != self._aliases:
            return "other arguments are now one and the same tensor"
        if objects and len(set(map(id, objects))) != len(objects):
            return "two objects that it reaches are now one"
        numbers = self.routine.floats.evaluate(arguments.floats) if self.routine.floats.numbers else []
        if numbers is None:
            old, new = self.routine.floats.arguments(), arguments.floats
            return f"it needs the values of its float arguments, which were {old} and are now {new}"
        handles += self._pinned
        for objection in self._conditions:
            if (reason := objection(handles, scope)) is not None:
                return reason
        arguments.handles, arguments.numbers, arguments.objects = handles, numbers, objects  # type: ignore[assignment]
        return None

    def program(self, function: Callable[..., Any], arguments: Arguments, flaw: str | None) -> Program:
        """The trace on its own, for a call that it has been matched with. It guards no Python state."""
        routine, objects = self.routine, arguments.objects
        sources = [("object", objects[at]) if kind == "reached" else (kind, at) for kind, at in routine.results.sources]
        routine = dataclasses.replace(
            routine,
            convention=convention_of(function, arguments, keeps_objects=True),
            results=dataclasses.replace(routine.results, sources=sources),
        )
        flaw = flaw or ("it changes Python state that it also reads" if self._rereads else None)
        named = [(path, thing) for path, held in self._named if (thing := held()) is not None]
        variables = [
            (prefix + name, x)
            for path, model in named
            if isinstance(model, Model)
            for prefix in ["" if path == THE_FUNCTION else f"{path}."]
            for name, x in model._variables().items()
        ]
        variables += [(path, thing) for path, thing in named if type(thing) is Variable]
        held = arguments.handles[len(arguments.tensors) :]
        program = object.__new__(Program)._set_up(self._name, routine, held, variables, flaw)
        program._objects, program._control = objects, self._control
        return program


def _is_named(link: Link) -> bool:
    """Whether a program's variables take their names from it."""
    return link.test is None and (
        type(link.found) is Variable or (issubclass(type(link.found), Model) and _is_outermost(link))
    )
