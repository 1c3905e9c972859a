"""`function`: the cache of a Python function's traces."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, final, overload

from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._base.tracebacks import call_checked, entry_point, result_checks, trim, trims
from tensorrt_lite._core.library import Lookup, lookups
from tensorrt_lite._core.scope import Scope, current_scope
from tensorrt_lite._runtime import timeline
from tensorrt_lite._tracing.call.arguments import Arguments, Receiver, unwrap
from tensorrt_lite._tracing.call.signature import Signature
from tensorrt_lite._tracing.program import Program
from tensorrt_lite._tracing.recording import Recording
from tensorrt_lite._tracing.trace import Trace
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
        noted: list[Lookup] = []
        token = lookups.set(noted)
        try:
            with timeline.span("trace", f"trace {self.name}"):
                recording = Recording(self._body, self.name, arguments, scope)
        finally:
            lookups.reset(token)
        trace = Trace(recording, noted)
        self.trace_count += 1
        if not trace.single_use:
            self._store(arguments.key, trace)
        self._report(arguments, trace.convention.paths, trace.single_use or reason)
        return trace, recording

    def _store(self, key: Any, trace: Trace) -> None:
        self._traces[key] = (trace, *self._traces.get(key, ()))[:MAX_TRACES_OF_A_SIGNATURE]
        while sum(map(len, self._traces.values())) > MAX_TRACES:
            del self._traces[next(other for other in self._traces if other != key)]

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
