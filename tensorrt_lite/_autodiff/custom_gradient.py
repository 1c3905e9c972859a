"""Functions that bring their own gradient."""

import functools
import gc
import inspect
import itertools
import types
import weakref
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._autodiff.arguments import as_gradient, or_zeros, private_handle
from tensorrt_lite._autodiff.custom import Pullback, attach_gradient
from tensorrt_lite._autodiff.higher_order import CaptureTracker, call_rule, detached, is_differentiated_again
from tensorrt_lite._autodiff.transposing import Map
from tensorrt_lite._base import tree
from tensorrt_lite._base.arguments import parameters_of
from tensorrt_lite._base.callsite import PACKAGE_FOLDER
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ir.higher_order import HigherOrderOp
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError

# Objects by their ids.
Inventory: TypeAlias = dict[int, Any]

# Each array's checksum when it was first listed. One that has another by now may be a buffer that a body fills.
_first_sums: dict[int, int] = {}

_HARMLESS = (int, np.integer, np.bool_, str, type, np.dtype, np.ufunc, range, Device, types.ModuleType, types.NoneType)
_CONTAINERS = (tuple, list, dict, set, frozenset, slice, types.CellType, types.EllipsisType)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _holders(root: Any) -> Iterator[Any]:
    """What `root` leads to that may hold floats: numbers, arrays, tensors, and objects that cannot be looked into."""
    seen, waiting = {}, [root]
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or isinstance(thing, _HARMLESS):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, types.FunctionType):
            if not thing.__code__.co_filename.startswith(PACKAGE_FOLDER):
                waiting += [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
            waiting += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, thing.__dict__]
        elif isinstance(thing, Tensor | np.ndarray):
            if thing.dtype.kind in INEXACT_KINDS or thing.dtype.hasobject:
                yield thing
        elif parts := [part for part in gc.get_referents(thing) if part is not type(thing)]:
            waiting += parts
        elif not isinstance(thing, _CONTAINERS):
            yield thing


def _is_unchanged(thing: Any) -> bool:
    if not isinstance(thing, np.ndarray):
        return True
    if id(thing) not in _first_sums:
        weakref.finalize(thing, _first_sums.pop, id(thing), None).atexit = False
    checksum = zlib.crc32(thing.tobytes())
    return _first_sums.setdefault(id(thing), checksum) == checksum


def _inventory(root: Any) -> Inventory:
    return {id(thing): thing for thing in _holders(root) if _is_unchanged(thing)}


def _has_hidden_residuals(rule: Any, before: Inventory, suspects: Container[Any]) -> bool:
    """Whether `rule` reaches floats that were not there `before`, or a tensor whose value is among the `suspects`.

    Numbers that a body took out of its arguments are on no tape, so they are looked for among Python's objects.
    """
    for thing in _holders(rule):
        if is_tensor(thing) and thing._value in suspects:
            return True
        if not isinstance(thing, Tensor) and (id(thing) not in before or not _is_unchanged(thing)):
            return True
    return False


@final
class _BodyTracker(CaptureTracker):
    """Also notes what could keep a higher order from following the body's ops."""

    def __init__(self, parent: Interpreter, arguments: Sequence[Value], call: Any, exits: Iterator[int]) -> None:
        super().__init__(parent, arguments)
        # What can be reached from the `call` is listed when floats first leave, if there is a higher order to come.
        # The function's first `exits` is listed too, which tells its buffers from its constants.
        self._call, self._exits, self.answers_for = call, exits, self.inside
        self.before: Inventory = {}
        # The values that may stem from floats that have left.
        self.suspects: weakref.WeakSet[Value] = weakref.WeakSet()
        # Whether it iterates, branches, leaves, or compares or detaches floats, as a bisection does.
        self.is_opaque = False

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        is_suspect = self.exit is not None and any(x not in self.inside or x in self.suspects for x in inputs)
        outputs = super().apply(op, inputs, params, device, scope)
        self.is_opaque |= op.many_outputs and isinstance(op, HigherOrderOp)
        self.is_opaque |= not op.has_gradient and any(x.device and x.dtype.kind in INEXACT_KINDS for x in inputs)
        if is_suspect:
            self.suspects.update(outputs)
        return outputs

    def is_differentiating(self, value: Value) -> bool:
        # The body may leave for NumPy with its arguments, since its gradient is given.
        return value not in self.inside and self.parent.is_differentiating(value)

    def note_exit(self, value: Value, how: str) -> None:
        is_first, self.is_opaque = self.exit is None, True
        if value not in self.inside and value not in self.reads and not self.parent.is_differentiating(value):
            self.parent.note_exit(value, how)
            return
        super().note_exit(value, how)
        levels = sum(not mark.tag.is_over for mark in value.marks)
        if is_first and self.exit is not None and (not next(self._exits) or levels > 1):
            self.before = _inventory(self._call)


def _pull_back(title: str, rule: Map, given: Sequence[Tensor | None], *_: Any) -> Sequence[Tensor | None]:
    return call_rule(title, rule, given)


@final
class _OpaqueBody:
    """The pullback of a body whose own ops do not show the derivative of its results.

    Where the rule uses a result, a higher order goes through the rule again.
    """

    def __init__(
        self,
        title: str,
        rule: Map,
        grad_fn: Any,
        tracker: _BodyTracker,
        handles: Sequence[Tensor | None],
        results: Sequence[Value],
        inputs: tuple[Sequence[Value], Sequence[Value]],
    ) -> None:
        self._title, self._rule, self._grad_fn = title, rule, grad_fn
        self._has_left, self._before, self._suspects = tracker.exit is not None, tracker.before, tracker.suspects
        self._handles, self._results, (self._sources, self._strays) = handles, results, inputs
        self._suspects -= {x._value for x in handles if x is not None}

    def __call__(self, given: Sequence[Tensor | None], *_: Any) -> Sequence[Tensor | None]:
        if not is_differentiated_again():
            return self._rule(list(given))
        # A trace takes each rule's own rule at once, and would never end.
        again: Pullback = functools.partial(_pull_back, self._title, self._rule)
        again = again if peek_scope().interpreter.is_tracing else self
        followed = attach_gradient(self._results, again, self._sources, strays=self._strays)
        pairs = [(x, value) for x, value in zip(self._handles, followed, strict=True) if x is not None]

        def rule(upstream: list[Any]) -> Sequence[Any]:
            originals = [(x, x._value) for x, _ in pairs]
            try:
                for x, value in pairs:
                    x._value = value
                return self._rule(upstream)
            finally:
                for x, value in originals:
                    x._value = value

        is_hiding = self._has_left and _has_hidden_residuals(self._grad_fn, self._before, self._suspects)
        return call_rule(self._title, rule, given, [*self._sources, *self._strays] if is_hiding else ())


def _variables_parameter(grad_fn: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether `grad_fn` takes `variables=`, and whether it cannot do without."""
    parameters = parameters_of(grad_fn)
    if "variables" in parameters:
        return True, parameters["variables"].default is inspect.Parameter.empty
    return any(p.kind is p.VAR_KEYWORD for p in parameters.values()), False


def _checked(name: str, given: Sequence[Any], likes: Sequence[Shaped | None]) -> list[Tensor | None]:
    pairs = zip(given, likes, strict=True)
    return [None if g is None else as_gradient(name, g, like) for g, like in pairs if like is not None]


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns `(result, grad_fn)`, so that it returns `result` with that gradient.

    `grad_fn` gets the gradient of each tensor in `result`, and returns one (or None) for each tensor
    in the positional arguments, in order. If it takes `variables=`, it gets the trainable
    variables that `f` read, and returns `(argument_gradients, variable_gradients)`.
    """
    title = getattr(f, "__name__", "a function")
    name, exits = f"The gradient function of {title}", itertools.count()

    @functools.wraps(f, updated=())
    @entry_point
    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten(args, none_is_leaf=True)
        values = [leaf._value if isinstance(leaf, Tensor) else None for leaf in leaves]
        sources = [value for value in values if value is not None]
        doubles = [
            leaf if value is None else private_handle(leaf if is_tensor(leaf) else wrap(value))
            for leaf, value in zip(leaves, values, strict=True)
        ]
        arguments = [leaf._value for leaf in doubles if isinstance(leaf, Tensor)]
        tracker = _BodyTracker(peek_scope().interpreter, arguments, (f, args, kwargs), exits)
        with Override(interpreter=tracker):
            returned = f(*tree.unflatten(structure, doubles), **kwargs)
            if not isinstance(returned, tuple) or len(returned) != 2 or not callable(returned[1]):
                raise ArgumentTypeError(f"custom_gradient: expected (result, grad_fn), got {returned!r}.")
            leaves, result_structure = tree.flatten(returned[0])
            results = [to_value(leaf if isinstance(leaf, Tensor) and leaf.device else asarray(leaf)) for leaf in leaves]
        for value in results:
            tracker.note_use(value)
        grad_fn = returned[1]
        takes_variables, needs_variables = _variables_parameter(grad_fn)
        # Every read counts, also one behind `stop_gradient`: giving that a gradient is what `grad_fn` is for.
        reads = {cell: value for value, cell in tracker.reads.items() if takes_variables and cell.trainable}
        reads = {cell: value for cell, value in reads.items() if cell.handle() is not None}
        variables = [cell.handle() for cell in reads]
        sources += reads.values()
        strays = [*tracker.strays, *[value for cell, value in tracker.cells.items() if cell not in reads]]
        likes = [value and Spec(value.shape, value.dtype) for value in values]
        specs = [Spec(value.shape, value.dtype) for value in results]

        def rule(given: Sequence[Tensor | None]) -> list[Tensor | None]:
            upstream = or_zeros(map(private_handle, given), specs)
            if not variables and not needs_variables:
                return _for_arguments(name, grad_fn(*upstream), structure, likes)
            answer = grad_fn(*upstream, variables=list(variables))
            if not isinstance(answer, tuple | list) or len(answer) != 2 or len(answer[1]) != len(variables):
                raise ArgumentError(f"{name} must return (argument gradients, {len(variables)} variable gradients).")
            return _for_arguments(name, answer[0], structure, likes) + _checked(name, answer[1], variables)

        if not results:
            return returned[0]
        plain = list(map(detached, results))
        if tracker.is_opaque:
            made = [x if is_tensor(x) and x._value not in arguments else None for x in leaves]
            pullback: Pullback = _OpaqueBody(title, rule, grad_fn, tracker, made, plain, (sources, strays))
        else:
            pullback = functools.partial(_pull_back, title, rule)
        return tree.unflatten(result_structure, map(wrap, attach_gradient(plain, pullback, sources, strays=strays)))

    return with_gradient


def _for_arguments(
    name: str, answer: Any, structure: tree.Structure, likes: Sequence[Spec | None]
) -> list[Tensor | None]:
    """Match a gradient function's answer with the leaves of the arguments, or with the tensors among them."""
    given = tree.leaves_in_order_of(structure, answer)
    tensors = [like for like in likes if like is not None]
    if len(given) not in (len(likes), len(tensors)):
        raise ArgumentError(f"{name} must return a gradient for each of {len(tensors)} tensors, got {len(given)}.")
    return _checked(name, given, likes if len(given) == len(likes) else tensors)
