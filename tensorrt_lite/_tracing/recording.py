"""One run of a function's Python body under a tracer and a watcher, and the verdict on whether it can be skipped."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn, final

from tensorrt_lite._base import tree
from tensorrt_lite._base.callsite import CallSite, call_site
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.library import Lookup, lookups
from tensorrt_lite._core.op import Op
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._core.value import Value
from tensorrt_lite._tracing.accesses import tensors_in
from tensorrt_lite._tracing.breaks import CallTracer
from tensorrt_lite._tracing.call.arguments import Arguments, Convention, convention_of, keys_of, unwrap
from tensorrt_lite._tracing.guards.handing import Follower
from tensorrt_lite._tracing.guards.outside import MISSING, Effect, Link, Outside, is_array, is_atom
from tensorrt_lite._tracing.guards.purity import IMMUTABLE
from tensorrt_lite._tracing.guards.rewriting import call_heard_by, original
from tensorrt_lite._tracing.planning import Makeable, RoutinePlan
from tensorrt_lite._tracing.recorded import Recorded
from tensorrt_lite._tracing.stand_ins import StandIns
from tensorrt_lite._tracing.watcher import Watcher
from tensorrt_lite.errors import Error, TracingError

THE_FUNCTION = "the function"
_HOLD_NO_STATE = (type, ModuleType, CodeType, FrameType, Tensor, Value, Interpreter, Scope, Op)


class Cause(NamedTuple):
    """Why a body has to run."""

    why: str
    site: CallSite
    # Whether it may well be the first call's alone, as lazy initialisation is.
    may_pass: bool = False

    def __str__(self) -> str:
        return f"{self.why}.\nThat is at {self.site}"


class Restart(BaseException):
    """The trace has gone past a point where eager code goes another way. All is taken back, for an eager call."""


class _Abandoned(BaseException):
    """Ends the tracing of a branch or a step."""


@final
class Recording:
    """It begins as a trace that later calls can replay. After a `cause`, it carries this call through to its end."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arguments: Arguments,
        scope: Scope,
        recorded: Recorded,
        *,
        strict: bool = False,
        dry: bool = False,
    ) -> None:
        self.function, self.name, self.arguments, self.scope = function, name, arguments, scope
        # A dry run is that of `lower`, which carries nothing out.
        self._is_strict, self._is_dry = strict or dry, dry
        self._turn: Any = None
        self._is_restarting = False
        self.cause: Cause | None = None
        self._refusal: TracingError | None = None
        # While a branch or a step is traced: what was there before it, by id.
        self._older: dict[int, Any] | None = None
        self._abandoned: Cause | None = None
        self._has_overlap = self.needs_drop_ins = self.is_constant = False
        # What recording the body again would gain over calling it, in the time that it takes to record an op.
        self.gain = 0.0
        # The function libraries that the body read.
        self.lookups: list[Lookup] = []
        # How many links there were by the time of the cause.
        self.links_before_cause = 0

        arguments.copy_arrays()
        self.uses_tensors = any(map(is_tensor, arguments.leaves))
        self.convention: Convention = convention_of(function, arguments, keeps_objects=False)
        self.outside, self.tracer = Outside(), CallTracer(scope, recorded, self)
        self.reader = Follower(function, self.outside)
        self.stand_ins = StandIns(arguments, self.tracer, self.outside)
        self.reader.stood_in, self.outside.on_meeting = self.tracer.foreign, self._meet
        self.reader.on_hidden_state = self.note_change
        self.roots = self._roots()
        self.watcher = Watcher(self)

    def _roots(self) -> list[Link]:
        arguments, outside = self.arguments, self.outside
        paths = {id(unwrap(x)): path for x, path in zip(arguments.leaves, self.convention.paths, strict=True)}
        roots = [outside.root(self.function, THE_FUNCTION)]
        roots += [outside.argument(thing, paths[id(thing)]) for thing in arguments.roots]
        # The key of the call keeps these.
        for node in tree.nodes(arguments.structure):
            factory = node[1][1] if issubclass(node[0], dict) else None
            for thing in (factory, *(keys_of(node) or ())):
                if not is_atom(thing) and not isinstance(thing, str):
                    outside.root(thing, "a key of an argument")
        return roots

    # What the tracer and the watcher ask for

    @property
    def is_skippable(self) -> bool:
        return self.cause is None

    @property
    def is_transformed(self) -> bool:
        return bool(peek_scope().interpreter.depth or self.scope.interpreter.depth)

    def give_up(self, why: str, site: CallSite | None = None, *, may_pass: bool = False) -> None:
        """The body cannot be skipped. This may come in the middle of an op, so `catch_up` does what follows."""
        if self._older is not None:
            self._abandon(why)
        if self.cause is not None:
            return
        cause = Cause(why, site or call_site(), may_pass)
        if self._is_strict and not may_pass:
            self._refusal = self._refusal or self.refusal(cause)
            raise self._refusal
        if not may_pass or not self._is_dry:
            self._check_can_go_on()
        self.cause, self.reader.knows_all, self.links_before_cause = cause, False, len(self.outside.links)
        if not may_pass and self._turn is not None:
            turn, self._turn = self._turn, None
            turn.release()

    def _check_can_go_on(self) -> None:
        """Up to here, all that the body has done can still be taken back."""
        tracer = self.tracer
        if self._is_restarting or tracer.misses_a_path or (tracer.may_have_failed and tracer.has_failed()):
            self._is_restarting = True
            raise Restart

    def refusal(self, cause: Cause) -> TracingError:
        return TracingError(f"{self.name} cannot run as one compiled program, since {cause}")

    def catch_up(self) -> bool:
        """Returns whether other objects are in use than before."""
        stand_ins = self.stand_ins
        is_due = self.cause is not None and not stand_ins.is_settled
        if is_due:
            stand_ins.settle()
        if self._has_overlap or (is_due and stand_ins.has_overlap):
            self._has_overlap, is_due = False, True
            self.tracer.flush()
            stand_ins.arrays.release(arguments_only=True)
        return is_due

    def leave_replay(self, why: str) -> None:
        self.give_up(why)
        self.catch_up()

    def pause(self, why: str) -> None:
        """Code is about to run that may read anything, so all that has been recorded runs first."""
        self.leave_replay(why)
        self.tracer.pause(why)
        self.stand_ins.arrays.release()

    def stop(self, why: str) -> None:
        self.pause(why)
        self.tracer.stop()

    def _meet(self, thing: Any) -> None:
        self.uses_tensors |= issubclass(type(thing), Tensor)
        if is_array(thing):
            self.stand_ins.arrays.pin(thing)
        if self.stand_ins.conflicts_with(thing, can_merge=self._older is None):
            self._note_overlap()

    def _note_overlap(self) -> None:
        self.give_up("it changes one of two inputs that share memory")
        self._has_overlap = True

    def note_write(self, tensor: Tensor) -> None:
        is_from_outside = id(tensor) in self.tracer.arguments or not self.tracer.owns(tensor._value)
        if is_from_outside and id(tensor) not in self.tracer.touched and self.stand_ins.write_is_missed(tensor):
            self._note_overlap()

    def note_change(self, thing: Any) -> None:
        if self._older is not None and (id(thing) in self._older or self.outside.get(thing)):
            self._abandon(f"it changes {self.reader.path_of(thing)}, which was there before it")

    def _abandon(self, why: str) -> NoReturn:
        self._abandoned = self._abandoned or Cause(why, call_site())
        raise _Abandoned

    def speculate(self, trace: Callable[[], Any], callbacks: Sequence[Any]) -> Any:
        if not self.tracer.is_tracing:
            return trace()
        before, promoted = self._older, len(self.stand_ins.arrays)
        try:
            self._older = (before or {}) | self._reachable(callbacks)
            return trace()
        finally:
            self._older = before
            self.stand_ins.arrays.forget_promoted_since(promoted)
            # A bare `except` of the user's may have swallowed it.
            if (cause := self._abandoned) is not None:
                self._abandoned = None
                raise TracingError(str(cause)) from None

    def _reachable(self, things: Sequence[Any]) -> dict[int, Any]:
        """What the call has made and these lead to."""
        found: dict[int, Any] = {}
        waiting = list(things)
        for x in waiting:
            kind = type(x)
            if kind in IMMUTABLE or id(x) in found or issubclass(kind, _HOLD_NO_STATE) or self.outside.get(x):
                continue
            found[id(x)] = x
            if kind is FunctionType:
                waiting += x.__closure__, x.__defaults__, x.__kwdefaults__
            else:
                waiting += [x.base] if is_array(x) else gc.get_referents(x)
        return found

    # The run

    def run(self, turn: Any = None) -> Any:
        """The body's result. If the body raises, what it has done is either carried out or taken back.

        `turn` is a lock that the caller holds. It is let go for as long as code runs that might wait for other threads.
        """
        self._turn = turn
        stand_ins, token = self.stand_ins, lookups.set(self.lookups)
        try:
            with Override(interpreter=self.tracer):
                try:
                    given = self.function, stand_ins.args, stand_ins.kwargs
                    f, args, kwargs = call_heard_by(None, self.watcher.hear, "call", None, given, None)
                    result = stand_ins.all_in_use(call_heard_by(self.watcher, f, *args, **kwargs))
                finally:
                    self.tracer.library = None
                    self.reader.swaps.restore()
                    lookups.reset(token)
                if self._refusal is not None:
                    raise self._refusal
                if self._is_restarting:
                    raise Restart
                if self.is_skippable:
                    self._judge(result)
            return result
        except BaseException as error:
            if isinstance(error, Exception) and self.is_skippable and not self._is_strict:
                self._is_restarting |= bool(self.tracer.may_have_failed) and self.tracer.has_failed()
            if self._is_restarting:
                self.take_back()[0].initialise_variables()
                raise Restart from None
            with contextlib.suppress(Error):
                self._unwind(error)
            raise
        finally:
            stand_ins.floats.tracer = None
            if self._turn is not turn:
                turn.acquire()
            self._turn = None

    def _definition(self) -> CallSite:
        function = getattr(self.function, "__func__", self.function)
        if type(function) is not FunctionType:
            return call_site()
        code = original(function.__code__)
        return CallSite(code.co_filename, code.co_firstlineno, code.co_name)

    def _judge(self, result: Any) -> None:
        outside, makeable = self.outside, Makeable(self.outside, self.stand_ins)
        outside.close()
        self._forget_local_variables()
        read = outside.lists_read() if outside.effects else ()
        for effect in outside.effects:
            is_first = effect.old is None or effect.old is MISSING
            if effect.read is None and effect.holder in read:
                return self.give_up(f"it appends to {effect.path}, which it reads", effect.site, may_pass=is_first)
            if (what := makeable.objection(self.stand_ins.all_in_use(effect.value), is_stored=True)) is not None:
                return self.give_up(f"it keeps {what} in {effect.path}", effect.site, may_pass=is_first)
        if (path := outside.changed_unseen()) is not None:
            return self.give_up(f"{path} changes while it runs", self._definition(), may_pass=True)
        if self.tracer.new_cells:
            return self.give_up("it makes a variable that outlives the call", self._definition(), may_pass=True)
        held = [[x for _, x in tree.items(twin)] for twin, _ in self.stand_ins.twins]
        if (what := makeable.objection((result, self.stand_ins.all_in_use(held)), is_stored=False)) is not None:
            return self.give_up(f"it returns {what}", self._definition())
        # With no op, a program would be no more than a copy of the answer.
        self.is_constant = makeable.has_arrays and not self.tracer.nodes

    def _forget_local_variables(self) -> None:
        """A variable that was made during the trace and is gone was a local one, and needs no output."""
        tracer = self.tracer
        if tracer.new_cells:
            tables: list[dict[Cell, Any]] = [tracer.new_cells, tracer.cell_writes, tracer.copied_cells, tracer.streams]
            tables.append(tracer.versions)
            survivors = [weakref.WeakKeyDictionary(table) for table in tables]
            for table in tables:
                table.clear()
            gc.collect()
            for table, kept in zip(tables, survivors, strict=True):
                table.update(kept)

    def take_back(self) -> tuple[RoutinePlan, list[Effect]]:
        """Undo what a routine can do again: the writes to tensors, and the stores. What was made for good stays."""
        makeable = Makeable(self.outside, self.stand_ins)
        plan = RoutinePlan(self.arguments, self.scope, self.tracer, self.outside, self.stand_ins)

        def stays(effect: Effect) -> bool:
            has_variable = any(getattr(x, "_cell", None) in self.tracer.new_cells for x in tensors_in(effect.value))
            return (
                has_variable or makeable.objection(self.stand_ins.all_in_use(effect.value), is_stored=True) is not None
            )

        effects = [effect for effect in self.outside.effects if not stays(effect)]
        for effect in reversed(effects):
            effect.undo()
        return plan, effects

    def _unwind(self, error: BaseException) -> None:
        """Tensors, arrays and Python's objects keep what eager code would have done to them by now."""
        if self.is_skippable and (self._refusal is not None or self._is_dry or not isinstance(error, Exception)):
            self.take_back()[0].initialise_variables()
        else:
            # While nothing has run, the variables get all of the call's updates or none.
            commits, self.cause = not self.is_skippable, self.cause or Cause("it raises", call_site())
            with Override(interpreter=self.tracer):
                self.stand_ins.merge()
                self.tracer.flush(commits=commits)
            if (args := self.finish(error.args)) is not error.args:
                error.args = args

    def finish(self, result: Any) -> Any:
        """Carry out what is left of a call that is not skippable, and give its result as eager code has it."""
        with Override(interpreter=self.tracer):
            self.catch_up()
            self.tracer.flush()
            self.gain = self.tracer.gain if self.tracer.is_tracing else 0.0
            result = self.stand_ins.exported(result)
            self.tracer.stop()
            self.stand_ins.arrays.close()
        return result
