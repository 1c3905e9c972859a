"""`function`: the cache of a Python function's traces."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, final, overload

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.layout import Strides
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._base.tracebacks import call_checked, entry_point, result_checks, trim, trims
from tensorrt_lite._core.scope import Scope, current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.views import layout_of, origin_of
from tensorrt_lite._runtime import timeline
from tensorrt_lite._tracing.call.arguments import Arguments, Receiver, unwrap
from tensorrt_lite._tracing.call.routine import aliases_among
from tensorrt_lite._tracing.call.signature import Signature
from tensorrt_lite._tracing.guards.checks import library_guard
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.recording import Recording
from tensorrt_lite.errors import ArgumentTypeError, PerformanceWarning, TracingError

MAX_TRACES = 64
# Each one that fails its guards slows the call down.
MAX_TRACES_OF_A_SIGNATURE = 8
# This many traces within so many calls give a warning.
RETRACES, RETRACE_WINDOW = 5, 20

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@final
class Trace:
    """A routine, and when it holds."""

    def __init__(self, recording: Recording) -> None:
        # The key knows the fixed arguments by their ids, which stay theirs while the routine's convention holds them.
        self.routine = routine = recording.make_routine()
        self._guards, self._pinned, self._variables = recording.guards, recording.pinned, recording.variables
        self._name, self._single_use, self._aliases = recording.name, recording.single_use, routine.aliases
        # What else must hold, beyond the guards. Each takes the handles and the scope, and says why it does not.
        self._conditions = [library_guard(recording.lookups)] if recording.lookups else []
        # Gaps decide whether a reshape is a view. With none, and nothing written or shared, the trace suits any.
        layouts = _layouts(recording.handles)
        if layouts != [x._strides for x in recording.handles] or routine.writes or routine.results.views:
            self._conditions.append(
                lambda handles, _: None if _layouts(handles) == layouts else "a tensor is a view with other strides"
            )
        if routine.seen_values or routine.identities or routine.scalars:
            self._conditions.append(routine.objection_to)

    @property
    def program(self) -> Program:
        """The trace on its own. It holds the tensors that are reached now, and guards no Python state."""
        reached = self._guards.check()
        flaw = self._single_use or ("it changes Python state that it also reads" if self.routine.stores else None)
        if isinstance(reached, str):
            flaw, reached = flaw or reached, []
        held = [*reached, *self._pinned]
        return object.__new__(Program)._set_up(self._name, self.routine, held, self._variables, flaw)

    def match(self, arguments: Arguments, scope: Scope) -> str | None:
        """Give the call its handles and numbers, or say why this trace does not hold for it."""
        reached = self._guards.check()
        if isinstance(reached, str):
            return reached
        handles = arguments.tensors + reached
        if len(handles) > 1 and aliases_among(handles) != self._aliases:
            return "other arguments are now one and the same tensor"
        numbers = self.routine.floats.evaluate(arguments.floats) if arguments.floats else []
        if numbers is None:
            old, new = self.routine.floats.arguments(), arguments.floats
            return f"it needs the values of its float arguments, which were {old} and are now {new}"
        handles += self._pinned
        for objection in self._conditions:
            if (reason := objection(handles, scope)) is not None:
                return reason
        arguments.handles, arguments.numbers = handles, numbers
        return None


def _layouts(handles: list[Tensor]) -> list[Strides]:
    return [x._strides if origin_of(x) is None else layout_of(x).strides for x in handles]


@final
class Function(Generic[Parameters, Result]):
    """A traced function. `trace_count` is the number of times that its Python body has been traced."""

    def __init__(
        self, f: Callable[Parameters, Result], input_signature: Sequence[Any] | None = None, name: str | None = None
    ) -> None:
        if not callable(f):
            raise ArgumentTypeError(f"function: expected something to call, got {type(f).__name__}.")
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"function: expected a string as the name, got {type(name).__name__}.")
        functools.update_wrapper(self, f, updated=())
        self._body: Callable[..., Any] = f
        self.name: str = name or getattr(f, "__name__", type(f).__name__)
        self._signature = None if input_signature is None else Signature(f, self.name, input_signature)
        self.trace_count = 0
        self._traces: dict[Any, tuple[Trace, ...]] = {}
        self._lock = new_lock()
        self._calls = 0
        self._traced_at: deque[int] = deque(maxlen=RETRACES)
        self._previous: dict[str, tuple[Any, str]] = {}
        self._shapes: list[Shape] = []
        self._warnings: set[str] = set()

    def __repr__(self) -> str:
        return f"<traced function {self.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function[Parameters, Result]":
        # The traces know the original's objects, so a copied model starts without any.
        twin: Function[Parameters, Result] = Function(copy.deepcopy(self._body, memo), name=self.name)
        twin._signature = self._signature
        return twin

    def __set_name__(self, owner: type, name: str) -> None:
        if self._signature is not None and not isinstance(self._body, MethodType):
            self._signature.is_of_method = True

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, Receiver(instance))

    @trims
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            if self._signature is None:
                return call_checked(self._call, args, kwargs) if result_checks else self._call(args, kwargs)
            fitted = self._signature.fit(args, kwargs)
            given = tuple(fitted.args), fitted.kwargs
            result = call_checked(self._call, *given) if result_checks else self._call(*given)
            fitted.check_copies()
            return result
        except Exception as error:
            trim(error)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        scope = current_scope()
        if scope.interpreter.is_tracing:
            # Inside another trace the body joins that graph, and fuses with it.
            return self._body(*map(unwrap, args), **kwargs)  # type: ignore[no-any-return]
        arguments = Arguments(args, kwargs, scope)
        self._calls += 1
        if not isinstance(trace := self._find(arguments, scope), Trace):
            with self._lock:
                if not isinstance(trace := self._find(arguments, scope), Trace):
                    trace, recording = self._trace(arguments, scope, trace)
                    # The guards may no longer hold, since the body can change what they read.
                    arguments.handles, arguments.numbers = recording.handles, recording.numbers()
                    # Another thread must not trace until any variables that were made have their values.
                    if recording.tracer.new_cells and not trace.routine.writes_to_shared_memory(arguments):
                        return trace.routine.run(arguments, scope)  # type: ignore[no-any-return]
                    recording.initialise_variables()
        if not (trace.routine.changes_inputs and trace.routine.writes_to_shared_memory(arguments)):
            return trace.routine.run(arguments, scope)  # type: ignore[no-any-return]
        self._warn_once("views", f"{self.name} runs eagerly, since it writes to one of two inputs that share memory.")
        return self._body(*map(unwrap, args), **kwargs)  # type: ignore[no-any-return]

    @entry_point
    def lower(self, *args: Any, **kwargs: Any) -> Program:
        """The program that a call with these arguments would run. It is neither compiled nor run.

        The arguments may be left out if `input_signature` gives all their lengths.
        """
        scope = current_scope()
        if scope.interpreter.is_tracing:
            raise TracingError(f"{self.name}.lower is called inside a traced function. Call it outside.")
        if self._signature is not None:
            fitted = self._signature.for_lowering(args, kwargs)
            args, kwargs = tuple(fitted.args), fitted.kwargs
        arguments = Arguments(args, kwargs, scope)
        with self._lock:
            if not isinstance(trace := self._find(arguments, scope), Trace):
                trace, recording = self._trace(arguments, scope, trace)
                recording.initialise_variables()
            return trace.program

    def _find(self, arguments: Arguments, scope: Scope) -> Trace | str | None:
        """A trace that holds, or else why the latest one of this signature does not."""
        reason = None
        for trace in self._traces.get(arguments.key, ()):
            if (objection := trace.match(arguments, scope)) is None:
                return trace
            reason = reason or objection
        return reason

    def _trace(self, arguments: Arguments, scope: Scope, reason: str | None) -> tuple[Trace, Recording]:
        with timeline.span("trace", f"trace {self.name}"):
            recording = Recording(self._body, self.name, arguments, scope)
        trace, key = Trace(recording), arguments.key
        self.trace_count += 1
        if not recording.single_use:
            self._traces[key] = (trace, *self._traces.get(key, ()))[:MAX_TRACES_OF_A_SIGNATURE]
            while sum(map(len, self._traces.values())) > MAX_TRACES:
                del self._traces[next(other for other in self._traces if other != key)]
        self._report(arguments, trace.routine.convention.paths, recording.single_use or reason)
        return trace, recording

    def _report(self, arguments: Arguments, paths: Sequence[str], reason: str | None) -> None:
        previous, self._previous = self._previous, arguments.descriptions(paths)
        shapes, self._shapes = self._shapes, [tensor.shape for tensor in arguments.tensors]
        if self._signature is not None and reason is None and shapes != self._shapes:
            return  # The signature says that lengths vary.
        self._traced_at.append(self._calls)
        if len(self._traced_at) < RETRACES or self._calls - self._traced_at[0] >= RETRACE_WINDOW:
            return
        absent = (None, "absent")
        changes = [
            f"{path} was {previous.get(path, absent)[1]} and is now {self._previous.get(path, absent)[1]}"
            for path in previous | self._previous
            if previous.get(path, absent)[0] != self._previous.get(path, absent)[0]
        ]
        why = reason or "; ".join(changes[:3]) or "the context, the device scope or the arguments' nesting changed"
        self._warn_once(
            "retracing",
            f"{self.name} has been traced {self.trace_count} times, which is slow. This time {why}. Keep shapes "
            "fixed, and pass what changes as a tensor or a float argument.",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            warn(message, PerformanceWarning)


@final
class _Method:
    """A traced method of one instance. All instances share the function's traces and their count."""

    def __init__(self, function: Function[..., Any], receiver: Receiver) -> None:
        self._function = function
        self._receiver = receiver
        self.__wrapped__ = MethodType(function, receiver.instance)

    @trims
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._function(self._receiver, *args, **kwargs)
        except Exception as error:
            trim(error)
            raise

    @entry_point
    def lower(self, *args: Any, **kwargs: Any) -> Program:
        return self._function.lower(self._receiver, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


@overload
def function(
    f: Callable[Parameters, Result], input_signature: Sequence[Any] | None = None, name: str | None = None
) -> Function[Parameters, Result]: ...
@overload
def function(
    f: None = None, input_signature: Sequence[Any] | None = None, name: str | None = None
) -> Callable[[Callable[Parameters, Result]], Function[Parameters, Result]]: ...
def function(f: Any = None, input_signature: Sequence[Any] | None = None, name: str | None = None) -> Any:
    """Trace `f` to a graph at its first call with each signature, and run that as fused kernels.

    The result gives what `f` gives eagerly, with the same effects on variables, random state and tensors.
    `input_signature` has a `(shape, dtype)` pair, or a pytree of them, for each positional argument but `self`.
    Calls are held to it, and a length of None accepts any.
    """
    if f is None:
        return functools.partial(Function, input_signature=input_signature, name=name)
    return Function(f, input_signature, name)
