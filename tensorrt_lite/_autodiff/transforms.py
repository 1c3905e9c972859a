"""Derivatives of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorrt_lite._autodiff.arguments import as_argument, check_callable, keep_writes_inside, ones_for, private_handle
from tensorrt_lite._autodiff.backward import pull_back
from tensorrt_lite._autodiff.forward import ForwardAccumulator
from tensorrt_lite._autodiff.labels import labelled, note_sources
from tensorrt_lite._autodiff.reverse import Tape
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._autodiff.watching import watch_private
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import as_integers, describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import apply_values, to_value
from tensorrt_lite._core.order import like
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError


def _as_sources(transform: str, position: int, argument: Any) -> Any:
    if type(argument) is Tensor and argument.dtype.kind in dtypes.INEXACT_KINDS:
        return private_handle(argument)
    leaves, structure = tree.flatten(argument)
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, tree.Model):
            leaves[place] = source = as_argument(leaf)
            if source.dtype.kind not in dtypes.INEXACT_KINDS:
                raise DTypeError(
                    f"{transform}: {tree.leaf_paths(structure, f'args[{position}]')[place]} is {describe(source)}, "
                    "and only floats and complex numbers have gradients. Convert it, or leave it out of what is "
                    "differentiated."
                )
    return tree.unflatten(structure, leaves)


@functools.lru_cache(maxsize=256)
def _positions(transform: str, argnums: int | tuple[int, ...], count: int) -> list[int]:
    numbers = as_integers("argnums", argnums)
    positions = [number % count for number in numbers if -count <= number < count]
    if len(set(positions)) != len(numbers):
        raise ArgumentError(f"{transform}: argnums {argnums} must name distinct positional arguments, of {count}.")
    return positions


def _checked_argnums(argnums: int | Sequence[int]) -> int | tuple[int, ...]:
    numbers = as_integers("argnums", argnums)
    return numbers if isinstance(argnums, Sequence) or len(numbers) != 1 else numbers[0]


class _Differentiated:
    """A call's arguments as private tensors, with the leaves of those that `argnums` names as `sources`."""

    def __init__(self, transform: str, argnums: int | tuple[int, ...], args: Sequence[Any]) -> None:
        positions = _positions(transform, argnums, len(args))
        self.arguments = arguments = list(args)
        for position, x in enumerate(args):
            is_source = position in positions
            arguments[position] = _as_sources(transform, position, x) if is_source else keep_writes_inside(x)
        chosen = arguments[positions[0]] if type(argnums) is int else tuple(map(arguments.__getitem__, positions))
        self.sources: list[Any] = [chosen]
        self.structure: tree.Structure = None
        if type(chosen) is not Tensor:
            # The function may change the containers that it is given, so the sources are listed first.
            self.sources, structure = tree.flatten(tree.opened(chosen))
            self.structure = labelled(structure, self.sources)


def _without_aux(transform: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentTypeError(f"{transform}: with has_aux, return a pair (value, aux); got {type(result).__name__}.")
    return result[0], result[1]


def _scalar_result(f: Callable[..., Any], has_aux: bool, args: Sequence[Any], kwargs: Any) -> tuple[Tensor, Any]:
    result, aux = f(*args, **(kwargs and keep_writes_inside(kwargs))), None
    if has_aux:
        result, aux = _without_aux("grad", result, has_aux)
    if type(result) is not Tensor and isinstance(result, float | Variable):
        result = asarray(result)
    if not isinstance(result, Tensor) or (data := result._value.data).shape or not dtypes.is_float(data.dtype):
        got = describe(result) if isinstance(result, Tensor) else type(result).__name__
        raise ArgumentTypeError(
            f"grad: the function must return a real scalar, got {got}. Reduce it with sum or mean, or pass "
            "has_aux=True to return more."
        )
    return result, aux


def _reverse_mode(f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, with_value: bool) -> Any:
    check_callable("grad", f)
    numbers = _checked_argnums(argnums)

    @functools.wraps(f, updated=())
    @entry_point
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call, tape = _Differentiated("grad", numbers, args), Tape()
        sources = call.sources
        try:
            nodes = watch_private(tape, sources)
            result, aux = tape.call(_scalar_result, f, has_aux, call.arguments, kwargs)
            value = result._value
            gradients = pull_back([(tape.mark_on(value), value)], sources, nodes, [ones_for(value)], release=True)
        finally:
            tape.release()
        for position, x in enumerate(sources):
            if gradients[position] is None:
                gradients[position] = full(x.shape, 0, dtype=x.dtype, device=x.device)
        if Variable in map(type, sources):
            note_sources(gradients, sources)
        gradient = gradients[0] if call.structure is None else tree.unflatten(call.structure, gradients)
        if with_value:
            return (result, aux) if has_aux else result, gradient
        return (gradient, aux) if has_aux else gradient

    return differentiated


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the function gives `(value, gradient)`, or `((value, aux), gradient)`."""
    return _reverse_mode(f, argnums, has_aux, with_value=True)  # type: ignore[no-any-return]


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, which returns a real scalar.

    The gradient is nested as the argument `argnums` is, or is a tuple if `argnums` is one. With `has_aux`,
    `f` returns `(value, aux)` and the result is `(gradient, aux)`. The gradient for a variable covers
    every read of it during the call.
    """
    return _reverse_mode(f, argnums, has_aux, with_value=False)  # type: ignore[no-any-return]


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative along `tangents`, in one forward pass. With `has_aux`, also the aux."""
    check_callable("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentTypeError("jvp: primals and tangents are tuples, with an entry for each argument of f.")
    call = _Differentiated("jvp", tuple(range(len(primals))), primals)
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
    call = _Differentiated("vjp", tuple(range(len(primals))), primals)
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
    numbers = _checked_argnums(argnums)

    @functools.wraps(f, updated=())
    @entry_point
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = _Differentiated("jacobian", numbers, args)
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
        node.tag.note_cut("stop_gradient")
    return like(wrap(apply_values(STOP_GRADIENT, (leaf,), [value], {})[0]), leaf)


def stop_gradient(x: Any) -> Any:
    """The same numbers as `x`, a tensor or a pytree of them, through which no gradient flows."""
    return tree.map_leaves(_stop, x)
