"""Pure functions made of several ops, which in eager code run as one recipe and leave one node on a tape.

This is a shortcut, with the bits of the ops. Wherever a transform other than one plain tape looks on, the function
itself runs, so it needs no rules of its own.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, TypeVar, final

from tensorrt_lite._autodiff.backward import ancestors, backpropagate
from tensorrt_lite._autodiff.reverse import Tape, TapeNode
from tensorrt_lite._compiler.recipes import Recipe, RecipeRecorder
from tensorrt_lite._core.dispatch import MAX_SIGNATURES, apply_values
from tensorrt_lite._core.op import Like, Op, Params
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.graph import OpGraph, OpNode, Symbol, without_dead_nodes
from tensorrt_lite._ops.handles.views import acts_as_scalar, origin_of
from tensorrt_lite._runtime.device import Device

Function = TypeVar("Function", bound=Callable[..., Tensor])

# Their `repr` tells them all apart, where `==` would take 1 for True and -0.0 for 0.0.
_STATIC = frozenset({type(None), bool, int, float, str})
_NO_PARAMS: Params = {}


def composite(f: Function) -> Function:
    """Decorate a function whose one result depends on its arguments alone."""
    specialised: dict[Hashable, _Specialisation] = {}

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        scope = peek_scope()
        limit, device, tapes = scope.shortcut_below, scope.device, scope.recorders
        # A persistent tape may differentiate its own gradient, and would need the nodes within.
        if not limit or len(tapes) > 1 or (tapes and tapes[0].is_persistent):
            return f(*args, **kwargs)
        tape = tapes[0] if tapes and tapes[0].is_recording else None
        signature: list[Any] = [*kwargs]
        values, watched = [], []
        for x in (*args, *kwargs.values()):
            if isinstance(x, Tensor):
                value = x._value
                device = device or value.device
                if value.device is not device or device is None or not device._is_host:
                    return f(*args, **kwargs)
                values.append(value)
                watched.append(tape is not None and tape.mark_on(value) is not None)
                signature.append((value.data.shape, value.data.dtype, x._strides))
            elif type(x) in _STATIC or (type(x) is tuple and _STATIC.issuperset(map(type, x))):
                signature.append(repr(x))
            else:
                return f(*args, **kwargs)
        if device is None or not values:
            return f(*args, **kwargs)
        if (found := specialised.get(key := (*signature, *watched))) is None:
            if len(specialised) >= MAX_SIGNATURES:
                specialised.clear()
            found = specialised[key] = _Specialisation(f.__name__.lstrip("_"))
        if found.is_due():
            with contextlib.suppress(Exception):
                found.record(f, args, kwargs, watched, device)
        if (outputs := found.attempt(values, device, limit, may_queue=found.pullback is None)) is None:
            return f(*args, **kwargs)
        if tape is not None and (op := found.pullback) is not None:
            tape.record(op, [*map(values.__getitem__, op.uses), *outputs[1:]], _NO_PARAMS, outputs[:1], op)
        result = wrap(outputs[0])
        result._strides = found.strides
        return result

    return call  # type: ignore[return-value]


@final
class _Specialisation(Recipe):
    """A composite for one signature. The recipe gives the result, and then the residuals of its `pullback`."""

    pullback: "CompositePullback | None" = None

    def record(
        self, f: Callable[..., Tensor], args: Sequence[Any], kwargs: Params, watched: Sequence[bool], device: Device
    ) -> None:
        recorder, tape = RecipeRecorder(), Tape()
        roots: dict[TapeNode, int] = {}

        def stand_in(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            position, double = len(recorder.inputs), wrap(value := recorder.placeholder(x, device))
            double._strides = x._strides
            if watched[position]:
                roots[tape.watch(value)] = position
            return double

        with Override(interpreter=recorder, device=device):
            given, named = list(map(stand_in, args)), {name: stand_in(x) for name, x in kwargs.items()}
            result, inputs = tape.call(f, *given, **named), list(recorder.inputs)
            nodes, recorder.nodes, output = recorder.nodes, [], result._value.data
            is_new = origin_of(result) is None and output not in inputs
            if not is_new or len(inputs) != len(watched) or not (result.shape or acts_as_scalar(result)):
                raise NotImplementedError
            if (end := tape.mark_on(result._value)) is not None:
                self.pullback = _pullback_of(self.name, result._value, end, roots, recorder)
        self.strides = result._strides
        self.emit(OpGraph(inputs, nodes, [output, *(self.pullback.residuals if self.pullback else ())]), device)


def _pullback_of(
    name: str, result: Value, end: TapeNode, roots: dict[TapeNode, int], recorder: RecipeRecorder
) -> "CompositePullback":
    # Each use of an input gets a cotangent of its own, so that the caller's tape adds them up in the ops' order.
    uses: dict[TapeNode, int] = {}
    for node in sorted(ancestors([end]), key=attrgetter("serial")):
        node.parents = parents = list(node.parents)
        for place, parent in enumerate(parents):
            if parent is not None and parent in roots:
                parents[place] = use = copy.copy(parent)
                uses[use] = roots[parent]
    upstream = recorder.placeholder(result, result.device)
    gradients = backpropagate([(end, result)], list(uses), [wrap(upstream)])
    found = [(g._value.data, position) for g, position in zip(gradients, uses.values(), strict=True) if g is not None]
    return CompositePullback(name, upstream.data, result.data, recorder.nodes, dict(found))


@final
class CompositePullback(Op):
    """A composite as a tape sees it. Its inputs are the arguments, once for each of their `uses`, and the residuals."""

    def __init__(
        self, name: str, upstream: Symbol, result: Symbol, nodes: Sequence[OpNode], cotangents: dict[Symbol, int]
    ) -> None:
        super().__init__(name, inputs="*inputs", infer=lambda *_: result, kernel=NotImplemented)
        self.has_gradient, self.uses = True, list(cotangents.values())
        nodes = without_dead_nodes(OpGraph((), nodes, list(cotangents))).nodes
        read = dict.fromkeys(x for node in nodes for x in node.inputs if x.constant is None)
        others = {upstream, result, *[x for node in nodes for x in node.outputs]}
        self.residuals, self._reads_output = [x for x in read if x not in others], result in read
        self._graph = OpGraph([upstream, result, *self.residuals], nodes, list(cotangents))

    def _register(self) -> None:
        pass

    def keeps(self, wanted: tuple[bool, ...], params: Params) -> tuple[tuple[bool, ...], bool]:
        return tuple(position >= len(self.uses) for position in range(len(wanted))), self._reads_output

    def backward(
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence[Tensor | None]:
        graph = self._graph
        given = [upstream[0], outputs[0] if outputs else None, *inputs[len(self.uses) :]]
        values = {symbol: x._value for symbol, x in zip(graph.inputs, given, strict=True) if x is not None}
        wanted = [symbol for symbol, like in zip(graph.outputs, likes, strict=False) if like is not None]
        nodes = without_dead_nodes(OpGraph((), graph.nodes, wanted)).nodes
        last_use = {x: node for node in nodes for x in node.inputs if x.constant is None}
        # As any rule's ops do, these run where the backward pass says, on behalf of the line that it names.
        for node in nodes:
            operands = [values[x] if x.constant is None else Value(x.constant, None) for x in node.inputs]
            values[node.outputs[0]] = apply_values(node.op, operands, operands, node.params)[0]
            for x in {x for x in node.inputs if last_use.get(x) is node}:
                del values[x]
        return [wrap(values[x]) if x in wanted else None for x in graph.outputs] + [None] * len(self.residuals)
