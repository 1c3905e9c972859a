"""Derivatives of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorrt_lite._autodiff.arguments import as_argument, check_callable, keep_writes_inside, private_handle
from tensorrt_lite._autodiff.forward import ForwardAccumulator
from tensorrt_lite._autodiff.labels import labelled
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import as_integers, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import apply_values, to_value
from tensorrt_lite._core.order import like
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError


def _as_sources(transform: str, name: str, argument: Any) -> Any:
    leaves, structure = tree.flatten(argument)
    sources = [leaf if isinstance(leaf, tree.Model) else as_argument(leaf) for leaf in leaves]
    for position, source in enumerate(sources):
        if isinstance(source, Tensor) and not dtypes.is_differentiable(source.dtype):
            raise DTypeError(
                f"{transform}: {tree.leaf_paths(structure, name)[position]} is {describe(source)}, and only floats "
                "and complex numbers have gradients. Convert it, or leave it out of what is differentiated."
            )
    return tree.unflatten(structure, sources)


class _Call:
    """A call's arguments as private tensors, with the leaves of those that `argnums` names as `sources`."""

    def __init__(self, transform: str, argnums: int | Sequence[int], args: Sequence[Any]) -> None:
        numbers = as_integers("argnums", argnums)
        positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(positions)) != len(numbers):
            raise ArgumentError(
                f"{transform}: argnums {argnums} must name distinct positional arguments, of {len(args)}."
            )
        self.arguments = [
            _as_sources(transform, f"args[{position}]", argument)
            if position in positions
            else keep_writes_inside(argument)
            for position, argument in enumerate(args)
        ]
        chosen = tuple(self.arguments[position] for position in positions)
        # The function may change the containers that it is given, so the sources are listed first.
        self.sources, structure = tree.flatten(tree.opened(chosen if isinstance(argnums, Sequence) else chosen[0]))
        self.structure = labelled(structure, self.sources)


def _without_aux(transform: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentTypeError(f"{transform}: with has_aux, return a pair (value, aux); got {type(result).__name__}.")
    return result[0], result[1]


def _split_result(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    result, aux = _without_aux("grad", result, has_aux)
    if isinstance(result, float | Variable):
        result = asarray(result)
    if not isinstance(result, Tensor) or result.shape or not dtypes.is_float(result.dtype):
        got = describe(result) if isinstance(result, Tensor) else type(result).__name__
        raise ArgumentTypeError(
            f"grad: the function must return a real scalar, got {got}. Reduce it with sum or mean, or pass "
            "has_aux=True to return more."
        )
    return result, aux


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the function gives `(value, gradient)`, or `((value, aux), gradient)`."""
    check_callable("grad", f)
    as_integers("argnums", argnums)

    @functools.wraps(f, updated=())
    @entry_point
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = _Call("grad", argnums, args)
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(call.sources)
            value, aux = _split_result(f(*call.arguments, **keep_writes_inside(kwargs)), has_aux)
        gradients = tree.unflatten(call.structure, tape.gradient(value, call.sources, unconnected_gradients="zero"))
        return (value, aux) if has_aux else value, gradients

    return differentiated


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, which returns a real scalar.

    The gradient is nested as the argument `argnums` is, or is a tuple if `argnums` is one. With `has_aux`,
    `f` returns `(value, aux)` and the result is `(gradient, aux)`. The gradient for a variable covers
    every read of it during the call.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    @entry_point
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative along `tangents`, in one forward pass. With `has_aux`, also the aux."""
    check_callable("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentTypeError("jvp: primals and tangents are tuples, with an entry for each argument of f.")
    call = _Call("jvp", range(len(primals)), primals)
    with ForwardAccumulator(tree.unflatten(call.structure, call.sources), tangents) as accumulator:
        result, aux = _without_aux("jvp", f(*call.arguments), has_aux)
        result = tree.map_leaves(asarray, result)
    both = result, accumulator.jvp(result, "zero")
    return (*both, aux) if has_aux else both


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from a gradient of that to a tuple of the primals'. With `has_aux`, also the aux.

    The function can be called any number of times, and keeps what the backward pass reads for as long as it lives.
    """
    check_callable("vjp", f)
    call = _Call("vjp", range(len(primals)), primals)
    with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(call.sources)
        result, aux = _without_aux("vjp", f(*call.arguments), has_aux)
        result = tree.map_leaves(asarray, result)
        # Later writes to the result must not reach these.
        targets = tree.map_leaves(private_handle, result)

    @entry_point
    def pullback(gradient: Any) -> tuple[Any, ...]:
        return tree.unflatten(call.structure, tape.gradient(targets, call.sources, gradient, "zero"))  # type: ignore[no-any-return]

    return (result, pullback, aux) if has_aux else (result, pullback)


def jacobian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, *, holomorphic: bool = False
) -> Callable[..., Any]:
    """A function that gives the derivative of each element of `f`'s result by each of an argument's.

    It is nested as the result is, and within that as the gradient would be. Each block has the result's axes first.
    A complex argument needs `holomorphic`, the promise that `f` has a complex derivative.
    """
    check_callable("jacobian", f)
    as_integers("argnums", argnums)

    @functools.wraps(f, updated=())
    @entry_point
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = _Call("jacobian", argnums, args)
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(call.sources)
            result, aux = _without_aux("jacobian", f(*call.arguments, **keep_writes_inside(kwargs)), has_aux)
            targets, structure = tree.flatten(tree.map_leaves(asarray, result))
        rows = tape.jacobian(targets, call.sources, "zero", holomorphic=holomorphic)
        blocks = tree.unflatten(structure, [tree.unflatten(call.structure, row) for row in rows])
        return (blocks, aux) if has_aux else blocks

    return differentiated


def hessian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, *, holomorphic: bool = False
) -> Callable[..., Any]:
    """The `jacobian` of the `jacobian` of `f`."""
    first = jacobian(f, argnums, has_aux, holomorphic=holomorphic)
    return jacobian(first, argnums, has_aux, holomorphic=holomorphic)


def identity_n(tensors: Any) -> Any:
    """New tensors with the numbers of a pytree of them. Each passes its gradient on to its own original alone."""
    return tree.map_leaves(lambda leaf: private_handle(asarray(leaf)), tensors)


def _stop(leaf: Any) -> Tensor:
    value = to_value(leaf)
    for node in value.marks:
        node.page.note_cut("stop_gradient")
    return like(wrap(apply_values(STOP_GRADIENT, (leaf,), [value], {})[0]), leaf)


def stop_gradient(x: Any) -> Any:
    """The same numbers as `x`, a tensor or a pytree of them, through which no gradient flows."""
    return tree.map_leaves(_stop, x)
