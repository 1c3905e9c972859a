"""`function`: for each call it replays a trace, runs the body again, or records it."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, final, overload

from tensorrt_lite._base.callsite import call_site, first_line, warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._base.tracebacks import call_checked, entry_point, result_checks, trim, trims
from tensorrt_lite._core.scope import Scope, current_scope
from tensorrt_lite._runtime import timeline
from tensorrt_lite._tracing.breaks import gain_from_fusing
from tensorrt_lite._tracing.call.arguments import Arguments, Receiver, unwrap
from tensorrt_lite._tracing.call.signature import Signature
from tensorrt_lite._tracing.guards.checks import Mismatch
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.recorded import Recorded
from tensorrt_lite._tracing.recording import Cause, Recording, Restart
from tensorrt_lite._tracing.reruns import Rerun, Reruns, Way, as_tensors, fallback_of, gives_tensors, way_of
from tensorrt_lite._tracing.trace import Trace
from tensorrt_lite._tracing.tracer import UnfollowedError
from tensorrt_lite.errors import ArgumentTypeError, PerformanceWarning, TracingError

MAX_TRACES = 64
# Each one that fails its guards slows the call down.
MAX_TRACES_OF_A_SIGNATURE = 8
# This many traces within so many calls give a warning.
RETRACES, RETRACE_WINDOW = 5, 20

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@final
class Function(Generic[Parameters, Result]):
    """A traced function. `trace_count` is the number of different programs that it has recorded."""

    _python_state = ("_body",)

    def __init__(
        self,
        f: Callable[Parameters, Result],
        input_signature: Sequence[Any] | None = None,
        name: str | None = None,
        *,
        strict: bool = False,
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
        self._is_strict, self._recorded, self._reruns = bool(strict), Recorded(), Reruns()
        # The key of the latest call, if that could not be skipped for a cause that may pass.
        self._initialised_for: Any = None
        self._lock = new_lock()
        self._calls = 0
        self._traced_at: deque[int] = deque(maxlen=RETRACES)
        self._previous: dict[str, tuple[Any, str]] = {}
        self._shapes: list[Shape] = []
        self._has_warned = False

    def __repr__(self) -> str:
        return f"<traced function {self.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function[Parameters, Result]":
        # The traces know the original's objects, so a copied model starts without any.
        twin: Function[Parameters, Result] = Function(copy.deepcopy(self._body, memo), name=self.name)
        twin._signature, twin._is_strict = self._signature, self._is_strict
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
            fitted.carry_writes_back()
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
        if type(trace := self._find(arguments, scope)) is Trace:
            if trace.is_plain:
                return trace.routine.results.build(trace.routine.compute(arguments, scope), arguments)  # type: ignore[no-any-return]
            return self._replay(trace, arguments, scope)  # type: ignore[no-any-return]
        if self._reruns and (rerun := self._reruns.find(self._body, arguments, scope)) is not None:
            return self._rerun(rerun, arguments, scope)  # type: ignore[no-any-return]
        return self._record(arguments, scope)  # type: ignore[no-any-return]

    def _inlined(self) -> tuple[Any, ...] | None:
        """What a call inside another traced call comes to: a function, and its first arguments."""
        return (self._body,) if self._signature is None else None

    def _find(self, arguments: Arguments, scope: Scope) -> Trace | Mismatch | str | None:
        """A trace that holds, or else why the latest one of this signature does not."""
        reason = None
        for trace in self._traces.get(arguments.key, ()):
            if arguments.has_arrays:
                arguments.copy_arrays()
            if (objection := trace.match(self._body, arguments, scope)) is None:
                return trace
            reason = reason or objection
        return reason

    # The three ways of a call

    def _replay(self, trace: Trace, arguments: Arguments, scope: Scope) -> Any:
        routine = trace.routine
        if routine.changes_inputs and routine.writes_to_shared_memory(arguments):
            return self._in_spite_of("it changes one of two inputs that share memory", trace, arguments, scope)
        if trace.problem and any(scope.interpreter.is_differentiating(x) for x in routine.inputs(arguments, scope)):
            return self._in_spite_of(first_line(TracingError(trace.problem)), trace, arguments, scope)
        if not (routine.raises_at_call and routine.changes_inputs) or routine.written_cells or self._is_strict:
            return routine.run(arguments, scope)
        try:
            outputs = routine.compute(arguments, scope)
        except Exception:
            outputs = None
        # Eager code does all that comes before the error.
        return (
            self._rerun(trace.fallback, arguments, scope) if outputs is None else routine.conclude(outputs, arguments)
        )

    def _in_spite_of(self, why: str, trace: Trace, arguments: Arguments, scope: Scope) -> Any:
        """Run the body for one call, which has a trace that it cannot use."""
        self._report_cause(Cause(why, call_site()))
        return self._rerun(trace.fallback, arguments, scope)

    def _rerun(self, rerun: Rerun, arguments: Arguments, scope: Scope) -> Any:
        if rerun.way is Way.CALL:
            args, kwargs = arguments.pytree
            holder = [self._body(*map(unwrap, args), **kwargs)]
        else:
            recording = Recording(self._body, self.name, arguments, scope, self._recorded)
            recording.give_up("it could not be skipped before")
            if rerun.way is Way.ADAPT:
                recording.tracer.stop()
            holder = [recording.finish(recording.run())]
            if rerun.way is Way.RECORD:
                self.trace_count += recording.tracer.has_new_segment
                rerun.way = way_of(recording, recording.gain)
            del recording
        return as_tensors(holder, arguments, scope) if rerun.gives_tensors else holder[0]

    def _record(self, arguments: Arguments, scope: Scope) -> Any:
        found: Any
        # Threads take turns, so that they trace once and make one variable.
        with self._lock:
            if type(found := self._find(arguments, scope)) is not Trace:
                recording = Recording(self._body, self.name, arguments, scope, self._recorded, strict=self._is_strict)
                try:
                    with timeline.span("trace", f"trace {self.name}"):
                        holder = [recording.run(self._lock)]
                    if recording.is_constant:
                        recording.give_up("it computes on constants alone", may_pass=True)
                    if not recording.is_skippable:
                        return self._finish(recording, holder)
                    found = self._keep(recording, holder.pop(), found)
                except (Restart, UnfollowedError) as error:
                    if recording.cause is not None or (self._is_strict and type(error) is UnfollowedError):
                        raise
                    found = self._after_restart(recording)
                del recording
        return self._replay(found, arguments, scope) if type(found) is Trace else self._rerun(found, arguments, scope)

    def _after_restart(self, recording: Recording) -> Rerun:
        if not recording.tracer.misses_a_path:
            return fallback_of(recording)
        why = "it differentiates by a variable, and uses a slice of it that was taken outside"
        self._report_cause(Cause(why, call_site()))
        return self._reruns.add(recording, way_of(recording, 0))

    def _finish(self, recording: Recording, holder: list[Any]) -> Any:
        """The rest of a call that could not be skipped."""
        cause, arguments, scope = recording.cause, recording.arguments, recording.scope
        assert cause is not None
        is_settled = not cause.may_pass or self._initialised_for == arguments.key
        if is_settled and self._is_strict and not recording.is_constant:
            recording.take_back()[0].initialise_variables()
            raise recording.refusal(cause)
        holder = [recording.finish(holder.pop())]
        self.trace_count += recording.tracer.has_new_segment or not self.trace_count
        self._initialised_for = None if is_settled else arguments.key
        if is_settled or recording.is_constant:
            self._reruns.add(recording, way_of(recording, recording.gain))
        if is_settled and not recording.is_constant:
            self._report_cause(cause)
        elif not is_settled and not recording.is_constant:
            self._note_trace(arguments, recording.convention.paths, cause.why)
        return as_tensors(holder, arguments, scope) if gives_tensors(recording) else holder[0]

    def _keep(self, recording: Recording, result: Any, reason: Mismatch | str | None) -> Trace:
        arguments = recording.arguments
        trace = Trace(recording, result, self._recorded, functools.partial(self._traces.pop, key := arguments.key))
        self.trace_count += trace.is_new
        if recording.is_skippable:
            self._initialised_for = None
            self._traces[key] = (trace, *self._traces.get(key, ()))[:MAX_TRACES_OF_A_SIGNATURE]
            for other in [other for other in list(self._traces) if other != key]:
                if sum(map(len, list(self._traces.values()))) > MAX_TRACES:
                    self._traces.pop(other, None)
            self._reruns.note_skippable(recording)
            is_frequent = self._note_trace(arguments, recording.convention.paths, reason)
            if reason and not self._is_strict and (is_frequent or self._reruns.is_waiting(recording)):
                gain = gain_from_fusing(trace.routine.runner.graph)
                self._reruns.add_for_a_while(recording, way_of(recording, gain))
        return trace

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
            if type(found := self._find(arguments, scope)) is Trace:
                return found.program(self._body, arguments, None)
            recording = Recording(self._body, self.name, arguments, scope, self._recorded, dry=True)
            with timeline.span("trace", f"trace {self.name}"):
                result = recording.run()
            trace = self._keep(recording, result, found)
            return trace.program(self._body, arguments, recording.cause and recording.cause.why)

    # Warnings

    def _report_cause(self, cause: Cause) -> None:
        if self._is_strict:
            raise TracingError(f"{self.name} cannot run as one compiled program, since {cause}")
        self._warn_once(f"{self.name} runs its Python body at each call, since {cause}")

    def _note_trace(self, arguments: Arguments, paths: Sequence[str], reason: Mismatch | str | None) -> bool:
        """Returns whether traces come too often."""
        previous, self._previous = self._previous, arguments.descriptions(paths)
        shapes, self._shapes = self._shapes, [tensor.shape for tensor in arguments.tensors]
        if self._signature is not None and reason is None and shapes != self._shapes:
            return False  # The signature says that lengths vary.
        self._traced_at.append(self._calls)
        if len(self._traced_at) < RETRACES or self._calls - self._traced_at[0] >= RETRACE_WINDOW:
            return False
        absent = (None, "absent")
        changes = [
            f"{path} was {previous.get(path, absent)[1]} and is now {self._previous.get(path, absent)[1]}"
            for path in previous | self._previous
            if previous.get(path, absent)[0] != self._previous.get(path, absent)[0]
        ]
        why = reason or "; ".join(changes[:3]) or "the context, the device scope or the arguments' nesting changed"
        self._warn_once(
            f"{self.name} has been traced {RETRACES} times within {RETRACE_WINDOW} calls, which is slow. This time "
            f"{why}. Keep shapes fixed, and pass what changes as a tensor or a float argument."
        )
        return True

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message, PerformanceWarning)


@final
class _Method:
    """A traced method of one instance. All instances share the function's traces and their count."""

    _python_state = ("__wrapped__",)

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

    def _inlined(self) -> tuple[Any, ...] | None:
        return self._function._inlined() and (self._function._body, self._receiver.instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


@overload
def function(
    f: Callable[Parameters, Result],
    input_signature: Sequence[Any] | None = None,
    name: str | None = None,
    *,
    strict: bool = False,
) -> Function[Parameters, Result]: ...
@overload
def function(
    f: None = None, input_signature: Sequence[Any] | None = None, name: str | None = None, *, strict: bool = False
) -> Callable[[Callable[Parameters, Result]], Function[Parameters, Result]]: ...
def function(
    f: Any = None, input_signature: Sequence[Any] | None = None, name: str | None = None, *, strict: bool = False
) -> Any:
    """Trace `f` to a graph at its first call with each signature, and run that as fused kernels.

    Each call gives what `f` gives eagerly: values, errors and effects. Where that takes running the body of `f`
    again, there is one `PerformanceWarning`, or with `strict` a `TracingError`.
    `input_signature` has a `(shape, dtype)` pair, or a pytree of them, for each positional argument but `self`.
    Calls are held to it, and a length of None accepts any.
    """
    if f is None:
        return functools.partial(Function, input_signature=input_signature, name=name, strict=strict)
    return Function(f, input_signature, name, strict=strict)
