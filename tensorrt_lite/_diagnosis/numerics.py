"""`check_numerics`.

One call of the user's may be many ops, and may make a NaN only to mask it. So what an op makes is at first only
suspect, as is what the ops of the same call, and of its gradient, pass on from it. The error comes when a suspect
gets out of that call: it is returned, stored in a variable, or read by an op of another call.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._autodiff.rematerialisation import values_beneath
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.callsite import CallSite, Mark, call_site, mark, warn
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.tracebacks import result_checks
from tensorrt_lite._compiler.body import CALL
from tensorrt_lite._compiler.replay import Replay, run_node
from tensorrt_lite._core.eager import run_kernel
from tensorrt_lite._core.interpreter import Observer, Run
from tensorrt_lite._core.op import REGISTRY, Op, Params
from tensorrt_lite._core.scope import Override, Scope, ScopeBlock, open_scope, peek_scope
from tensorrt_lite._core.tensor import is_tensor
from tensorrt_lite._core.value import Forgotten, Value
from tensorrt_lite._ir.graph import OpNode, Subgraph
from tensorrt_lite._ops.creation import FULL
from tensorrt_lite._ops.families import Elementwise, Reduction
from tensorrt_lite._runtime import checks
from tensorrt_lite._runtime.backend import Array, HostArray, Proxy, quietly
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending
from tensorrt_lite.errors import NumericsError, TracingWarning

MAX_INPUTS_SHOWN = 8

# An array, and the device that it lies on unless it is the host's.
Placed = tuple[Array, Device | None]


def _is_finite(array: Array, device: Device) -> bool:
    if not dtypes.is_differentiable(array.dtype) or not array.size:
        return True
    if isinstance(device._backend, Proxy):
        return all(np.isfinite(copy).all() for copy in device._backend.copies(array).values())
    (finite,) = run_kernel(REGISTRY["isfinite"], [array], {}, device)
    return bool(device._backend.download(device._backend.run(finite.all)))


def _on_host(array: Array, device: Device | None) -> list[HostArray]:
    """The numbers of each component."""
    if device is None or type(array) is np.ndarray:
        return [array]
    backend = device._backend
    return list(backend.copies(array).values()) if isinstance(backend, Proxy) else [backend.download(array)]


def _reach(op: Op, params: Params, flags: Sequence[HostArray], shape: tuple[int, ...]) -> HostArray:
    """The elements of a result that depend on a flagged element of an input. Where that is not known, all do."""
    reached = np.zeros(shape, bool)
    for flagged in flags:
        if isinstance(op, Elementwise):
            reached |= flagged
        elif isinstance(op, Reduction):
            reached |= flagged.any(params["axes"], keepdims=params["keepdims"])
        else:
            reached |= flagged.any()
    return reached


def _made(op: Op, params: Params, inputs: Sequence[HostArray], output: HostArray) -> HostArray:
    """A NaN is passed on from a NaN, and an infinity from either. So `inf - inf` makes one."""
    nans = _reach(op, params, list(map(np.isnan, inputs)), output.shape)
    infinities = _reach(op, params, list(map(np.isinf, inputs)), output.shape)
    made: HostArray = ~nans & (np.isnan(output) | (np.isinf(output) & ~infinities))
    return made


def _cause(op: Op, inputs: Sequence[HostArray], shape: tuple[int, ...], index: tuple[int, ...]) -> str:
    if isinstance(op, Elementwise):
        there = [f"{name} = {np.broadcast_to(x, shape)[index]!s}" for name, x in zip(op.input_names, inputs)]  # noqa: B905
        return f", from {', '.join(there)}. Its inputs are {', '.join(map(describe, inputs))}"
    shown = [describe(x) + _extent(x) for x in inputs[:MAX_INPUTS_SHOWN]] + ["..."] * (len(inputs) > MAX_INPUTS_SHOWN)
    return f". Its inputs are {', '.join(shown) or 'none'}"


def _extent(x: HostArray) -> str:
    if not x.size:
        return ""
    if x.dtype.kind == "c":
        return f" of sizes {abs(x).min()!s} to {abs(x).max()!s}"
    return f" from {x.min()!s} to {x.max()!s}"


def _examine(node: OpNode, inputs: Sequence[HostArray], outputs: Sequence[HostArray]) -> str | None:
    op, params, site = node.op, node.params, node.site
    for output in outputs:
        # Our rules fill in NaN where a derivative does not exist.
        made = np.isnan(output) if op is FULL and site.is_derivative else _made(op, params, inputs, output)
        if count := np.count_nonzero(made):
            index = tuple(map(int, np.unravel_index(np.argmax(made), output.shape)))
            place = f" at index {list(index)} of" if index else " as"
            more = f" It made {count:,} such elements." if count > 1 else ""
            return (
                f"check_numerics: {op.name} made {output[index]!s}{place} its result {describe(output)}"
                f"{_cause(op, inputs, output.shape, index)}.{more}\n{site.sentence()}"
            )
    return None


def _finding(node: OpNode, inputs: Sequence[Placed], outputs: Sequence[Placed]) -> str | None:
    """The message for the first element of `outputs` that `node` made non-finite, if there is one."""
    given, results = ([_on_host(*placed) for placed in group] for group in (inputs, outputs))
    for rank in range(len(results[0])):
        read, made = ([copies[rank % len(copies)] for copies in group] for group in (given, results))
        if (message := quietly().run(_examine, node, read, made)) is not None:
            return message
    return None


class _Suspect(NamedTuple):
    array: "weakref.ref[Array]"
    call: CallSite | Mark
    message: str


def _call_at(place: CallSite | Mark) -> CallSite | Mark:
    """What the ops of one call and of its gradient have in common."""
    return place._replace(callers=(), is_derivative=False) if isinstance(place, CallSite) else place


def _finished(value: Value) -> Array | None:
    """Wait for a value's array. An error stays where it is, to be raised when it would be without the check."""
    data = value.data
    if type(data) is not Pending:
        return data
    data.wait()
    data.settle(wait=True)
    return data.array if data.failure is None else None


@final
class _Checker(Observer):
    def __init__(self) -> None:
        # By the ids of their arrays. A tape may keep a masked one for the gradient, which may then get out.
        self._suspects: dict[int, _Suspect] = {}
        result_checks.add(weakref.ref(self, result_checks.discard))

    def _among(self, arrays: Iterable[Array]) -> list[_Suspect]:
        return [suspect for array in arrays if (suspect := self._suspects.get(id(array))) is not None]

    def refuse(self, arrays: Iterable[Array], unless_in: CallSite | Mark | None = None) -> None:
        for suspect in self._among(arrays):
            if suspect.call != unless_in:
                # Each is reported once. From here on its numbers count as the user's.
                self._suspects.clear()
                error = NumericsError(suspect.message)
                error._names_its_line = True
                raise error

    def note_store(self, values: Iterable[Value]) -> None:
        if self._suspects:
            self.refuse(map(_finished, values))

    def note_result(self, result: Any) -> None:
        if self._suspects and self in peek_scope().observers:
            handles = [leaf for leaf in tree.flatten(result)[0] if is_tensor(leaf)]
            self.note_store(value for handle in handles for value in values_beneath(handle._value))

    def examine(self, node: OpNode, call: CallSite | Mark, inputs: Sequence[Placed], outputs: Sequence[Array]) -> None:
        """Note which outputs of an op that has just run are suspect."""
        spoiled = [array for array in outputs if not _is_finite(array, node.device)]
        if not spoiled:
            return
        inherited, results = self._among(array for array, _ in inputs), [(array, node.device) for array in spoiled]
        if (message := inherited[0].message if inherited else _finding(node, inputs, results)) is not None:
            for array in spoiled:
                self._suspect(array, call, message)

    def _suspect(self, array: Array, call: CallSite | Mark, message: str) -> None:
        key, suspects = id(array), self._suspects
        suspects[key] = _Suspect(weakref.ref(array, lambda _: suspects.pop(key, None)), call, message)

    def apply(
        self, run: Run, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope
    ) -> list[Value]:
        if any(type(value.data) is Forgotten for value in inputs):
            # What `recompute_grad` computes again has been checked, under the calls that it belongs to.
            with Override(own_observers=scope.without(_Checker)):
                for value in inputs:
                    value.recalled()
        given, call = [(_finished(value), value.device) for value in inputs], _call_at(mark())
        stepwise = _stepwise_params(op, params, self, {})
        if stepwise is None:
            self.refuse((array for array, _ in given), unless_in=call)
        values = run(op, inputs, stepwise or params, device, scope)
        outputs = list(map(_finished, values))
        if outputs[0] is None:
            if issubclass((failure := values[0].data.failure).kind, NumericsError):
                raise failure.error()
            return values
        if stepwise is None:
            self.examine(OpNode(op, (), params, (), device, call_site()), call, given, outputs)
        return values


@final
class _Stepwise:
    """Stands in for the stage of a traced call or for a body, and runs its graph op by op, as it was traced."""

    # The caller waits for it in any case, so it need not be queued.
    size = 0

    def __init__(self, op: Op, body: Subgraph, checker: _Checker, made: dict[Any, "_Stepwise"]) -> None:
        self.graph = graph = body.graph
        self.device = body.device
        self._checker, self._made = checker, made
        self._replay = Replay(graph, body.device, self._run_node)
        # An output that a call reads too may be masked there, and be an output only for the gradient's sake.
        read = {symbol for node in graph.nodes for symbol in node.inputs} if op is CALL else ()
        self._final = [place for place, symbol in enumerate(graph.outputs) if symbol not in read]

    def _run_node(self, node: OpNode, arrays: Sequence[Array]) -> Sequence[Array]:
        checker, call = self._checker, _call_at(node.site)
        operands = arrays[: node.op.reads(node.params)]
        checker.refuse(operands, unless_in=call)
        stepwise = _stepwise_params(node.op, node.params, checker, self._made)
        outputs = run_node(node if stepwise is None else dataclasses.replace(node, params=stepwise), operands)
        # What was computed from a bad index has nothing of its own to report.
        checks.raise_begun()
        if stepwise is None:
            checker.examine(node, call, [(array, self.device) for array in operands], outputs)
        return outputs

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        outputs = self._replay(inputs)
        self._checker.refuse(outputs[place] for place in self._final)
        return outputs


def _stepwise_params(op: Op, params: Params, checker: _Checker, made: dict[Any, _Stepwise]) -> Params | None:
    """The params with which `op` runs its graphs op by op, if it has any."""
    # A branch or a loop on a proxy runs elsewhere, and is checked as one op.
    holders = {k: x for k, x in params.items() if op is CALL or (isinstance(x, Subgraph) and not x.device._is_proxy)}
    for holder in holders.values():
        if holder not in made:
            made[holder] = _Stepwise(op, holder, checker, made)
    return params | {name: made[holder] for name, holder in holders.items()} if holders else None


def warn_if_tracing(name: str) -> None:
    if peek_scope().interpreter.is_tracing:
        warn(
            f"{name} is entered while a function is traced, so it does not cover the ops of that function. "
            "Put the block around the call.",
            TracingWarning,
        )


@final
class NumericsCheck(ScopeBlock):
    def __repr__(self) -> str:
        return "check_numerics()"

    def __enter__(self) -> None:
        warn_if_tracing("check_numerics")
        observers = peek_scope().own_observers
        is_checked = any(type(observer) is _Checker for observer in observers)
        open_scope(self, own_observers=observers if is_checked else (*observers, _Checker()))


def check_numerics() -> NumericsCheck:
    """A `with` block that raises `NumericsError` at the first call that makes a NaN or an infinity.

    It covers derivatives and traced functions, which run op by op. Each op is waited for, so it is slow.
    """
    return NumericsCheck()
