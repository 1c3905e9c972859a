"""Gradients of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import as_integers, describe
from tensorrt_lite._core.dispatch import apply_values, copy_value, to_value
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.variable import Variable
from tensorrt_lite._ops.views import acts_as_scalar, as_array
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError


def private_handle(leaf: Any) -> Any:
    """A tensor's double, which can be written to and watched without touching the original."""
    if type(leaf) is not Tensor:
        return leaf
    double = wrap(copy_value(leaf._value))
    return double if acts_as_scalar(leaf) else as_array(double)


def as_argument(leaf: Any) -> Tensor:
    """A private tensor for an argument. A number becomes a scalar, so that `+=` leaves its other names alone."""
    if isinstance(leaf, Tensor):
        return private_handle(leaf)  # type: ignore[no-any-return]
    tensor = asarray(leaf)
    return wrap(tensor._value) if isinstance(leaf, float | complex | np.generic) else tensor


def _as_sources(name: str, argument: Any) -> Any:
    leaves, structure = tree.flatten(argument)
    sources = [as_argument(leaf) for leaf in leaves]
    for position, source in enumerate(sources):
        if not dtypes.is_differentiable(source.dtype):
            raise DTypeError(
                f"grad: {tree.leaf_paths(structure, name)[position]} is {describe(source)}, and only floats and "
                "complex numbers have gradients. Convert it, or leave it out of argnums."
            )
    return tree.unflatten(structure, sources)


def _split_result(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    aux = None
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentTypeError(f"grad: with has_aux, return a pair (value, aux); got {type(result).__name__}.")
        result, aux = result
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
    if not callable(f):
        raise ArgumentTypeError(f"grad: expected a function, got {type(f).__name__}.")
    numbers = as_integers("argnums", argnums)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(positions)) != len(numbers):
            raise ArgumentError(f"grad: argnums {argnums} must name distinct positional arguments, of {len(args)}.")
        arguments = [
            _as_sources(f"args[{position}]", argument) if position in positions else _keep_writes_inside(argument)
            for position, argument in enumerate(args)
        ]
        # The function may change the containers that it is given, so the sources are listed first.
        sources, structure = tree.flatten(tuple(arguments[position] for position in positions))
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            value, aux = _split_result(f(*arguments, **_keep_writes_inside(kwargs)), has_aux)
        gradients = tree.unflatten(structure, tape.gradient(value, sources, unconnected_gradients="zero"))
        return (value, aux) if has_aux else value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return differentiated


def _keep_writes_inside(argument: Any) -> Any:
    leaves, structure = tree.flatten(argument)
    if not any(type(leaf) is Tensor for leaf in leaves):
        return argument
    return tree.unflatten(structure, map(private_handle, leaves))


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, which returns a real scalar.

    The gradient is nested as the argument `argnums` is, or is a tuple if `argnums` is one. With `has_aux`,
    `f` returns `(value, aux)` and the result is `(gradient, aux)`. The gradient for a variable covers
    every read of it during the call.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _stop(leaf: Any) -> Tensor:
    value = to_value(leaf)
    for node in value.marks:
        node.page.note_cut("stop_gradient")
    return wrap(apply_values(STOP_GRADIENT, (leaf,), [value], {})[0])


def stop_gradient(x: Any) -> Any:
    """The same numbers as `x`, a tensor or a nest of them, through which no gradient flows."""
    return tree.map_leaves(_stop, x)
