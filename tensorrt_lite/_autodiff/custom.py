"""Functions that bring their own gradient."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

from tensorrt_lite._autodiff.arguments import as_gradient, private_handle
from tensorrt_lite._base import tree
from tensorrt_lite._base.dtypes import INEXACT_KINDS
from tensorrt_lite._base.shapes import Shaped, Spec, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply_placed, copy_value, to_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Like, Op, Params
from tensorrt_lite._core.scope import Override, Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._runtime.device import Device, widest
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, GradientCutError

# From the outputs' gradients, the saved inputs and which sources are wanted, to each source's gradient.
Pullback: TypeAlias = Callable[[Sequence[Tensor | None], Sequence[Tensor], tuple[bool, ...]], Sequence[Tensor | None]]


@final
class _CustomGradient(Op):
    """The inputs are, in order: the results, which pass through; `sources`, which `pullback` gives
    gradients for; `strays`, which the body used and `pullback` leaves out; and what `pullback` is handed.
    """

    def reads(self, params: Params) -> int | None:
        return len(params["results"])

    def differentiates(self, position: int) -> bool:
        return True

    def keeps(self, wanted: tuple[bool, ...], params: Params) -> tuple[tuple[bool, ...], bool]:
        saved_from = len(params["results"]) + params["sources"] + params["strays"]
        return tuple(position >= saved_from for position in range(len(wanted))), False

    def backward(
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence[Tensor | None]:
        strays_from = len(upstream) + params["sources"]
        saved_from = strays_from + params["strays"]
        for like in likes[strays_from:saved_from]:
            if like is not None:
                raise GradientCutError(
                    f"A function with a custom gradient uses a tensor or variable ({describe(like)}) that is being "
                    "differentiated and is not a positional argument. Pass it as one, use stop_gradient on it, "
                    "or, for a variable, let the gradient function take `variables=`."
                )
        wanted = tuple(like is not None for like in likes[len(upstream) : strays_from])
        gradients = params["pullback"](upstream, inputs[saved_from:], wanted)
        return [*[None] * len(upstream), *gradients, *[None] * (len(likes) - strays_from)]


CUSTOM_GRADIENT = _CustomGradient(
    "custom_gradient",
    inputs="*inputs",
    infer=lambda *inputs, results, **_: results,
    kernel=lambda xp, *inputs, results, **_: inputs[: len(results)],
    many_outputs=True,
    is_free=True,
    is_opaque=True,
)
CUSTOM_GRADIENT.has_gradient = True


def attach_gradient(
    results: Sequence[Value],
    pullback: Pullback,
    sources: Sequence[Value],
    *,
    strays: Sequence[Value] = (),
    saved: Sequence[Value] = (),
) -> list[Value]:
    """`results`, which no tape follows, as values whose gradient `pullback` takes to `sources`."""
    specs = tuple(Spec(value.shape, value.dtype) for value in results)
    params = {"results": specs, "sources": len(sources), "strays": len(strays), "pullback": pullback}
    home = widest(*(value.device for value in results))
    here = [result if result.device is home else copy_value(result, home) for result in results]
    outputs = apply_placed(CUSTOM_GRADIENT, [*here, *sources, *strays, *saved], params, home)
    pairs = zip(outputs, results, strict=True)
    return [output if result.device is home else copy_value(output, result.device) for output, result in pairs]


def with_zeros(upstream: Sequence[Tensor | None], specs: Sequence[Shaped]) -> list[Tensor]:
    pairs = zip(upstream, specs, strict=True)
    return [full(spec.shape, 0, dtype=spec.dtype) if g is None else private_handle(g) for g, spec in pairs]


@final
class _Observer(Interpreter):
    """Notes what a body takes from outside, which its gradient function could silently leave out."""

    def __init__(self, parent: Interpreter, arguments: Sequence[Value]) -> None:
        super().__init__(parent)
        self.inside = set(arguments)
        self.strays: dict[Value, None] = {}
        self.reads: dict[Value, Cell] = {}
        self.cells: dict[Cell, Value] = {}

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

    def is_differentiating(self, value: Value) -> bool:
        # The body may leave for NumPy with its arguments, since its gradient is given.
        return value not in self.inside and self.parent.is_differentiating(value)


def _variables_parameter(grad_fn: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether `grad_fn` takes `variables=`, and whether it cannot do without."""
    parameters = inspect.signature(grad_fn).parameters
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
    name = f"The gradient function of {getattr(f, '__name__', 'a function')}"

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
        observer = _Observer(peek_scope().interpreter, [leaf._value for leaf in doubles if isinstance(leaf, Tensor)])
        with Override(interpreter=observer):
            returned = f(*tree.unflatten(structure, doubles), **kwargs)
            if not isinstance(returned, tuple) or len(returned) != 2 or not callable(returned[1]):
                raise ArgumentTypeError(f"custom_gradient: expected (result, grad_fn), got {returned!r}.")
            leaves, result_structure = tree.flatten(returned[0])
            results = [to_value(leaf if isinstance(leaf, Tensor) and leaf.device else asarray(leaf)) for leaf in leaves]
        for value in results:
            observer.note_use(value)
        grad_fn = returned[1]
        takes_variables, needs_variables = _variables_parameter(grad_fn)
        # Every read counts, also one behind `stop_gradient`: giving that a gradient is what `grad_fn` is for.
        reads = {cell: value for value, cell in observer.reads.items() if takes_variables and cell.trainable}
        reads = {cell: value for cell, value in reads.items() if cell.handle() is not None}
        variables = [cell.handle() for cell in reads]
        sources += reads.values()
        strays = [*observer.strays, *[value for cell, value in observer.cells.items() if cell not in reads]]
        likes = [value and Spec(value.shape, value.dtype) for value in values]
        specs = [Spec(value.shape, value.dtype) for value in results]

        def pullback(given: Sequence[Tensor | None], *_: Any) -> list[Tensor | None]:
            upstream = with_zeros(given, specs)
            if not variables and not needs_variables:
                return _for_arguments(name, grad_fn(*upstream), structure, likes)
            answer = grad_fn(*upstream, variables=list(variables))
            if not isinstance(answer, tuple | list) or len(answer) != 2 or len(answer[1]) != len(variables):
                raise ArgumentError(f"{name} must return (argument gradients, {len(variables)} variable gradients).")
            return _for_arguments(name, answer[0], structure, likes) + _checked(name, answer[1], variables)

        if not results:
            return returned[0]
        detached = [apply_placed(STOP_GRADIENT, [value], {}, value.device)[0] for value in results]  # type: ignore[arg-type]
        outputs = attach_gradient(detached, pullback, sources, strays=strays)
        return tree.unflatten(result_structure, map(wrap, outputs))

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
